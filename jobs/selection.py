"""Some of the jobs: all, the one with a name, or those whose names match a pattern."""

import re
from typing import NamedTuple, Self

_WILDCARD = re.compile(r"[*?\[]")
# What follows such a character is the same in every encoding of a database.
_PRINTABLE_ASCII = re.compile(r"[ -~]*")


def is_pattern(word: str) -> bool:
    return _WILDCARD.search(word) is not None


class Selection(NamedTuple):
    """With neither a name nor a pattern, it is every job. Both are in full, with any tenant."""

    name: str | None = None
    pattern: str | None = None
    # The arguments of scheduler.is_selected(). The range lets an index find the names.
    first: str = ""
    last: str | None = None
    regex: str | None = None

    @classmethod
    def of_name(cls, name: str) -> Self:
        return cls(name=name, first=name, last=name)

    @classmethod
    def of_pattern(cls, pattern: str, regex: str) -> Self:
        first = _WILDCARD.split(pattern)[0]
        plain = _PRINTABLE_ASCII.findall(first)[0]
        last = plain[:-1] + chr(ord(plain[-1]) + 1) if plain else None
        return cls(pattern=pattern, first=first, last=last, regex=regex)


EVERY_JOB = Selection()
