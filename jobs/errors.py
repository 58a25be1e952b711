"""Errors that are meant for people. Their parts are attributes, so nobody parses their text."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches

# Comparing a longer word with each candidate would take long, and it is no slip of the hand.
_LONGEST_SLIP = 200
# How many characters of a user's text an error repeats.
QUOTED_NAME = 200
QUOTED_VALUE = 40


class Explained(Exception):
    """Reads "field: problem; remedy", without the parts that it lacks."""

    def __init__(self, problem: str, remedy: str = "", *, field: str = "") -> None:
        self.problem, self.remedy, self.field = problem, remedy, field
        super().__init__(f"{self.cause}; {remedy}" if remedy else self.cause)

    @property
    def cause(self) -> str:
        """All but the remedy."""
        return f"{self.field}: {self.problem}" if self.field else self.problem


class BadInput(Explained, ValueError):
    """A user's mistake."""


class NotAllowed(BadInput):
    """It is beyond what the tenant was given."""


class Faults(BadInput):
    """Several mistakes that were found together. Reads one to a line, and then `outcome`."""

    def __init__(self, faults: Sequence[BadInput], outcome: str = "") -> None:
        self.faults = faults
        lines = [str(fault) for fault in faults]
        if outcome:
            lines.append(outcome)
        super().__init__("\n".join(lines))


def suggestion(word: str, known: Collection[str]) -> str:
    """A remedy that names the closest of `known`, or nothing if none is close."""
    close = get_close_matches(word[:_LONGEST_SLIP], known, n=1)
    return f"did you mean {close[0]!r}?" if close else ""
