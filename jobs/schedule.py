"""Reading a schedule's text. `scheduler.Schedule` computes occurrences from the result.

sql/api/10_schedules.sql refuses the same schedules, in the same words.
"""

import re
from collections.abc import Callable
from datetime import date, tzinfo
from enum import StrEnum
from functools import lru_cache
from math import ceil
from typing import NamedTuple, NoReturn

from jobs import durations
from jobs.cron_fields import (
    DAY,
    MONTH,
    WEEKDAY,
    MovingDay,
    Times,
    Weekdays,
    read_days,
    read_times,
    read_weekdays,
)
from jobs.durations import DURATION, parse_duration
from jobs.errors import BadInput
from jobs.instants import read_instant
from jobs.mistakes import MISTAKES

LONGEST = 1000
_LONGEST_PATTERN = 200  # as a job's name
# What word processors and web pages make of the character before the colon.
LOOKALIKES = {
    " ": "\u00a0\u2002\u2003\u2007\u2009\u202f\u3000",
    "-": "\u2010\u2011\u2012\u2013\u2014\u2212",
    "'": "\u2018\u2019",
    '"': "\u201c\u201d",
}
_TO_PLAIN = {ord(odd): plain for plain, odds in LOOKALIKES.items() for odd in odds}
_MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
# Less than ISO 8601 allows, since SQL must read it too. The year 9999 overflows in some zones.
_AT = re.compile(
    r"(?!9999)[1-9]\d{3}-\d\d-\d\d"
    r"([t ]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d{1,6})?)?(z|[-+](0\d|1[0-4])(:?[0-5]\d)?)?)?"
)
_WEEKS_OF_A_MONTH = ("1-7", "8-14", "15-21", "22-28")
_EVERY_KIND_OF_YEAR = range(2001, 2029)  # leap or not, and starting on any weekday


class Every(NamedTuple):
    seconds: int


class Once(NamedTuple):
    instant: int


class Pattern(NamedTuple):
    """Some days of the calendar."""

    # For croniter: day, month and weekday, of which all must match.
    fields: str
    # A further condition, for what croniter cannot say.
    only_on: Callable[[date], bool] | None = None


class Cron(NamedTuple):
    """It occurs at these times, on each day that one of its patterns has."""

    times: Times
    patterns: tuple[Pattern, ...]
    follows_wall_clock: bool
    either_day: bool  # both day fields are given, and one match is enough


class Trouble(NamedTuple):
    """It occurs when a job whose name matches turns troubled or recovers."""

    pattern: str


Form = Every | Once | Cron | Trouble


class Pace(StrEnum):
    """How close together a schedule's occurrences can be. A value ends the name of a line."""

    RARE = ""
    MINUTES = "\tpace minutes"
    SECONDS = "\tpace seconds"

    def and_faster(self) -> tuple["Pace", ...]:
        return PACES[PACES.index(self) :]


PACES = tuple(Pace)  # the slowest first


def pace_of(form: Form) -> Pace:
    match form:
        case Every(seconds) if seconds < durations.HOUR:
            return Pace.SECONDS if seconds < durations.MINUTE else Pace.MINUTES
        case Cron(times) if len(times.seconds) > 1:
            return Pace.SECONDS
        case Cron(times) if len(times.minutes) > 1:
            return Pace.MINUTES
        case Trouble():
            return Pace.MINUTES
    return Pace.RARE


def is_alert(text: str) -> bool:
    """Of a schedule that can be read, without reading it."""
    return "@trouble" in text.lower()


def schedule_spelling(text: str) -> str:
    """As it is stored: as typed, but with plain spaces and dashes, which every encoding has."""
    return text.translate(_TO_PLAIN)


def read_schedule(text: str, zone: tzinfo) -> Form:
    text = schedule_spelling(text)
    if odd := re.search(r"[^\t-\r -~]", text[:LONGEST]):
        refuse(f"character {odd.end()} is not plain ASCII", "type the schedule afresh")
    if len(text) > LONGEST:
        refuse("longer than 1,000 characters")
    text = " ".join(text.split())
    try:
        return _form(text, zone)
    except BadInput:
        for mistake in MISTAKES:
            if found := re.fullmatch(mistake.pattern, text.lower()):
                refuse(mistake.problem, found.expand(mistake.remedy))
        raise


def schedule_note(form: Form) -> str:
    """What to tell the writer of a schedule that is often misread, or nothing."""
    if isinstance(form, Cron) and form.either_day:
        return "Both the day of month and the weekday are given: it fires when either matches."
    if isinstance(form, Trouble):
        jobs = "a job" if form.pattern == "*" else f"a job that matches {form.pattern}"
        return f"It has no fixed times: it fires when {jobs} turns troubled or recovers."
    return ""


def refuse(problem: str, remedy: str = "") -> NoReturn:
    raise BadInput(problem, remedy, field="schedule") from None


def _form(text: str, zone: tzinfo) -> Form:
    lower = text.lower()
    word, _, rest = lower.partition(" ")
    if word == "@every" or (word == "every" and DURATION.fullmatch(rest)):
        return _every(text.partition(" ")[2])  # in its own case, which tells M from m
    if DURATION.fullmatch(lower):
        return _every(text)
    if word == "@at":
        return _once(rest, zone)
    if word == "@trouble":
        return _trouble(text.partition(" ")[2])
    if word.startswith("@") and lower not in _MACROS:
        problem = "@reboot is not a time" if word == "@reboot" else f"{lower[:40]!r} is no macro"
        refuse(problem, f"use {', '.join(_MACROS)}, @every, @at or @trouble")
    return _cron(_MACROS.get(lower, lower).split())


def _every(duration: str) -> Every:
    seconds = parse_duration("schedule", duration, for_months="use @monthly or five fields")
    if seconds < 1 or seconds % 1:
        refuse("an interval must be whole seconds, 1 s at least")
    return Every(int(seconds))


def _once(text: str, zone: tzinfo) -> Once:
    instant = read_instant(text, zone) if _AT.fullmatch(text) else None
    if instant is None:
        refuse("write @at like @at 2030-03-01T03:00")
    return Once(ceil(instant))


def _trouble(pattern: str) -> Trouble:
    """What is refused here would match no job, and so never tell of any."""
    if " " in pattern or pattern.startswith(("'", '"')):
        refuse("@trouble takes one pattern, with no quotes", "write ? for a space in a name")
    if len(pattern) > _LONGEST_PATTERN:
        refuse("the pattern is longer than 200 characters")
    return Trouble(pattern or "*")


def _cron(fields: list[str]) -> Cron:
    second, minute, hour, day, month, weekday = _six_fields(fields)
    times = read_times(second, minute, hour)
    # Debian's rule: both must match if either starts with *, and otherwise one is enough.
    either_day = not (day.startswith("*") or weekday.startswith("*"))
    patterns = _patterns(day, month, weekday, either_day)
    if len(fields) > 5:
        _refuse_week_of_month(day, weekday)
    follows_wall_clock = minute.startswith("*") or hour.startswith("*")
    return Cron(times, patterns, follows_wall_clock, either_day)


@lru_cache(maxsize=1024)  # schedules differ far more in their times than in their days
def _patterns(day: str, month: str, weekday: str, either_day: bool) -> tuple[Pattern, ...]:
    days, months, weekdays = read_days(day), MONTH.values(month), read_weekdays(weekday)

    def pattern(day: str, weekday: str, only_on: Callable[[date], bool] | None = None) -> Pattern:
        return Pattern(f"{day} {MONTH.spell(months)} {weekday}", only_on)

    patterns = [pattern("*", w) for w in weekdays.spellings()] if either_day else []
    required = read_weekdays("*") if either_day else weekdays
    patterns += [pattern(d, w) for d in days.spellings() for w in required.spellings()]
    for moving in sorted(days.moving):
        if condition := _condition(moving, months, required):
            patterns.append(pattern(DAY.spell(moving.candidates()), "*", condition))
    return tuple(patterns)


def _six_fields(fields: list[str]) -> list[str]:
    """Second, minute, hour, day, month and weekday, with * for ?."""
    if len(fields) not in (5, 6, 7):
        refuse(
            f"{len(fields)} fields",
            "write five (minute hour day month weekday), or six with seconds first",
        )
    if len(fields) == 5:
        fields = ["0", *fields]
    second, minute, hour, day, month, weekday, *year = fields
    if year and year != ["*"]:
        refuse("the seventh field is the year, which can only be *", "for one instant, use @at")
    if (day == "?" or year) and re.search(r"(^|[,-])\d", weekday):
        WEEKDAY.refuse(
            "is a number beside ? or a year, and Quartz numbers days differently", "use a name"
        )
    day, weekday = ("*" if field == "?" else field for field in (day, weekday))
    return [second, minute, hour, day, month, weekday]


def _refuse_week_of_month(day: str, weekday: str) -> None:
    """With seconds first, 1-7 beside mon is how Spring says "the first Monday"."""
    if day in _WEEKS_OF_A_MONTH and re.fullmatch(r"[a-z\d]+(?<!l)", weekday):
        nth = _WEEKS_OF_A_MONTH.index(day) + 1
        listed = DAY.spell(DAY.values(day))
        refuse(
            f"{day} beside {weekday} means both to Spring, and either to cron",
            f"for both, write * and {weekday}#{nth}; for either, write {listed} and {weekday}",
        )


def _condition(
    moving: MovingDay, months: set[int], weekdays: Weekdays
) -> Callable[[date], bool] | None:
    """None if it never holds, which a search would take long to find out."""
    dates = (moving.date_in(year, month) for year in _EVERY_KIND_OF_YEAR for month in months)
    if not any(day and weekdays.include(day) for day in dates):
        return None
    return lambda day: day == moving.date_in(day.year, day.month) and weekdays.include(day)
