"""Errors that are meant for people. Their parts are attributes, so nobody parses their text."""

from collections.abc import Collection
from difflib import get_close_matches

# Comparing a longer word with each candidate would take long, and it is no slip of the hand.
_LONGEST_SLIP = 200


class Explained(Exception):
    """Reads "field: problem; remedy", without the parts that it lacks."""

    def __init__(self, problem: str, remedy: str = "", *, field: str = "") -> None:
        self.problem, self.remedy, self.field = problem, remedy, field
        text = f"{field}: {problem}" if field else problem
        super().__init__(f"{text}; {remedy}" if remedy else text)


class BadInput(Explained, ValueError):
    """A user's mistake."""


def suggestion(word: str, known: Collection[str]) -> str:
    """A remedy that names the closest of `known`, or nothing if none is close."""
    close = get_close_matches(word[:_LONGEST_SLIP], known, n=1)
    return f"did you mean {close[0]!r}?" if close else ""
