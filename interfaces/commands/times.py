"""Instants and durations, as people read and type them."""

import time
from datetime import UTC, date, datetime, timedelta, tzinfo
from math import ceil, floor, inf
from typing import NamedTuple

from jobs.durations import DAY, HOUR, MINUTE, parse_duration
from jobs.errors import QUOTED_VALUE, BadInput
from jobs.instants import read_instant
from jobs.schedule import Trouble
from jobs.zones import parse_zone
from scheduler import Schedule

PREVIEWED = 3  # how many of a job's next occurrences are printed

_MILLISECOND = 0.001
_ROUNDS_TO_A_SECOND = 0.9995
_TENTHS_BELOW_SECONDS = 10
_ROUNDS_TO_TWO = 1.95  # a unit is used from two of it: 90s says more than 2m
_UNITS = (("d", DAY), ("h", HOUR), ("m", MINUTE), ("s", 1))
_EARLIEST, _LATEST = 0, datetime(9001, 1, 1, tzinfo=UTC).timestamp()


class Period(NamedTuple):
    """From one instant to another, both included."""

    first: float
    last: float


def span(seconds: float) -> str:
    """Roughly: 12ms, 4.5s, 4m, 2h."""
    if seconds < _MILLISECOND:
        return f"{seconds / _MILLISECOND:.1f}ms"
    if seconds < _ROUNDS_TO_A_SECOND:
        return f"{seconds / _MILLISECOND:.0f}ms"
    if seconds < _TENTHS_BELOW_SECONDS:
        return f"{seconds:.2g}s"
    unit, size = next((unit, size) for unit, size in _UNITS if seconds >= _ROUNDS_TO_TWO * size)
    return f"{seconds / size:.0f}{unit}"


def relative(instant: str) -> str:
    ahead = round(datetime.fromisoformat(instant).timestamp() - time.time())
    if ahead == 0:
        return "now"
    return f"in {span(ahead)}" if ahead > 0 else f"{span(-ahead)} ago"


def stamp(instant: str, zone: str | None = None, *, brief: bool = False) -> str:
    """An ISO 8601 instant in `zone`, or else in this machine's. `brief` leaves out today's date."""
    try:
        at = datetime.fromisoformat(instant).astimezone(parse_zone(zone) if zone else None)
    except (BadInput, OSError):  # a zone that the database has and this machine lacks
        return stamp(instant, "UTC")
    today = brief and at.date() == datetime.now(at.tzinfo).date()
    return at.strftime("%H:%M:%S %Z" if today else "%Y-%m-%d %H:%M:%S %Z")


def when(instant: str | None, zone: str | None = None, *, brief: bool = False) -> str:
    return f"{stamp(instant, zone, brief=brief)} ({relative(instant)})" if instant else ""


def in_zone(instant: float, schedule: Schedule) -> str:
    """In ISO 8601, with the offset of the schedule's zone."""
    return datetime.fromtimestamp(instant, schedule.zone).isoformat()


def occurrences_between(schedule: Schedule, first: float, last: float, most: int) -> list[int]:
    found: list[int] = []
    after = ceil(first) - 1
    while len(found) < most and (at := schedule.after(after)) is not None and at <= last:
        found.append(at)
        after = at
    return found


def occurrences(schedule: Schedule, after: float, most: int, offset: float = 0) -> list[str]:
    """With a spread job's `offset`, when it starts for each."""
    found = occurrences_between(schedule, floor(after) + 1, inf, most)
    return [in_zone(at + offset, schedule) for at in found]


def parse_instant(field: str, text: str, zone: tzinfo | None = None) -> float:
    """ISO 8601. Without an offset it is in `zone`, or else in this machine's."""
    instant = read_instant(text, zone)
    if instant is None or not _EARLIEST <= instant < _LATEST:
        raise BadInput(
            f"{text[:QUOTED_VALUE]!r} is no instant from 1970 to 9000",
            "write it like 2030-03-01T03:00 or 2030-03-01T03:00+01:00",
            field=field,
        )
    return instant


def parse_period(field: str, text: str, zone: tzinfo, now: float) -> Period:
    """An instant, `now`, or a date, which is its whole day in `zone`."""
    if text.strip().lower() == "now":
        return Period(now, now)
    first = parse_instant(field, text, zone)
    try:
        next_day = date.fromisoformat(text.strip()) + timedelta(days=1)
    except ValueError:
        return Period(first, first)
    return Period(first, parse_instant(field, next_day.isoformat(), zone) - 1)


def parse_past(field: str, text: str, now: float | None = None) -> float:
    """An instant, `now`, or a duration that counts back from now."""
    now = now or time.time()
    if text.strip().lower() == "now":
        return now
    if "-" in text:
        return parse_instant(field, text)
    try:
        return now - parse_duration(field, text.removesuffix("ago"))
    except BadInput as error:
        remedy = "or give an instant such as 2030-03-01T03:00"
        if error.remedy:
            remedy = f"{error.remedy}; {remedy}"
        raise BadInput(error.problem, remedy, field=field) from None


def preview(schedule: Schedule, after: float, count: int, *, field: str) -> list[str]:
    """Its next occurrences. Refuses one that could not be set, or a `count` that is too large."""
    try:
        if not isinstance(schedule.form, Trouble):
            schedule.first(after)
        return occurrences(schedule, after, count)
    except BadInput:
        raise
    except (ValueError, OverflowError):
        raise BadInput("that many reach past the year 9999", field=field) from None
