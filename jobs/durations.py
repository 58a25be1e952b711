"""Durations as people write them, such as 90s, 1h30m or 30 days."""

import re

from jobs.errors import BadInput

MINUTE, HOUR, DAY, WEEK = 60, 3600, 86400, 604800
CENTURY = 36525 * DAY
MICROSECONDS = 1_000_000  # in a second; PostgreSQL's intervals are no finer

_UNITS = {"w": WEEK, "d": DAY, "h": HOUR, "m": MINUTE, "s": 1, "ms": 0.001}
_PART = re.compile(
    r"(\d{1,12}(?:\.\d+)?) *(ms|w(?:eeks?)?|d(?:ays?)?|h(?:ours?)?"
    r"|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) *",
    re.ASCII,
)
_LONGEST_TEXT = 100


def parse_duration(field: str, text: str) -> float:
    """In seconds."""
    lower = text.strip().lower()
    if not lower or len(lower) > _LONGEST_TEXT or _PART.sub("", lower):
        raise BadInput(
            f"{text[:40]!r} is no duration", "write it like 90s, 1h30m or 7d", field=field
        )
    parts = _PART.findall(lower)
    seconds = sum(float(number) * _UNITS.get(unit, _UNITS[unit[0]]) for number, unit in parts)
    if seconds > CENTURY:
        raise BadInput("longer than 100 years", field=field)
    return round(seconds, 6)


def format_duration(seconds: float) -> str:
    """Exactly, in the form that parse_duration reads."""
    rest, text = round(seconds * MICROSECONDS), ""
    for unit in ("d", "h", "m"):
        count, rest = divmod(rest, int(_UNITS[unit]) * MICROSECONDS)
        if count:
            text += f"{count}{unit}"
    if rest or not text:
        text += f"{rest / MICROSECONDS:f}".rstrip("0").rstrip(".") + "s"
    return text
