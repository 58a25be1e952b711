"""Durations as people write them, such as 90s, 1h30m or 30 days."""

import re
from fractions import Fraction

from jobs.errors import BadInput

MINUTE, HOUR, DAY, WEEK = 60, 3600, 86400, 604800
CENTURY = 36525 * DAY
MICROSECONDS = 1_000_000  # in a second; PostgreSQL's intervals are no finer

_UNITS = {"w": WEEK, "d": DAY, "h": HOUR, "m": MINUTE, "s": 1}
_PART = re.compile(
    r"(\d{1,12}(?:\.\d+)?) *(ms|w(?:eeks?)?|d(?:ays?)?|h(?:ours?)?"
    r"|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) *",
    re.ASCII,
)
DURATION = re.compile(f"(?:{_PART.pattern})+", re.ASCII)  # in lower case
# A capital M where months would stand: first, and not just before seconds.
_MINUTES_OR_MONTHS = re.compile(r"([\d.]+) *M(?![A-Za-z]| *[\d.]+ *[Ss])")
_LONGEST_TEXT = 100


def parse_duration(field: str, text: str, *, for_months: str = "count in days, as 30d") -> float:
    """In seconds. `for_months` is the remedy for one who may have meant months."""
    lower = text.strip().lower()
    if len(lower) > _LONGEST_TEXT or not DURATION.fullmatch(lower):
        raise BadInput(
            f"{text[:40]!r} is no duration", "write it like 90s, 1h30m or 7d", field=field
        )
    if unclear := _MINUTES_OR_MONTHS.match(text.strip()):
        raise BadInput(
            "M could mean minute or month",
            f"for minutes, write {unclear[1]}m; for months, {for_months}",
            field=field,
        )
    # In fractions, so that it is rounded exactly as in SQL.
    exact = sum(Fraction(number) * _length(unit) for number, unit in _PART.findall(lower))
    seconds = round(exact * MICROSECONDS) / MICROSECONDS
    if seconds > CENTURY:
        raise BadInput("longer than 100 years", field=field)
    return seconds


def _length(unit: str) -> Fraction:
    return Fraction(1, 1000) if unit == "ms" else Fraction(_UNITS[unit[0]])


def format_duration(seconds: float) -> str:
    """Exactly, in the form that parse_duration reads."""
    rest, text = round(seconds * MICROSECONDS), ""
    for unit in ("d", "h", "m"):
        count, rest = divmod(rest, _UNITS[unit] * MICROSECONDS)
        if count:
            text += f"{count}{unit}"
    if rest or not text:
        text += f"{rest / MICROSECONDS:f}".rstrip("0").rstrip(".") + "s"
    return text
