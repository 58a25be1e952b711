"""What each field of a cron schedule stands for. sql/api/11_cron_fields.sql reads them alike."""

import re
from bisect import bisect_left
from calendar import SATURDAY, SUNDAY, monthrange
from datetime import date, time
from functools import lru_cache
from typing import NamedTuple, NoReturn

from jobs.errors import BadInput

DAYS_IN_WEEK = 7
_SHORTEST_MONTH, _LONGEST_MONTH = 28, 31
_FARTHEST_MOVE = 2  # of W: from a Saturday the 1st to Monday the 3rd


class Field(NamedTuple):
    label: str
    low: int
    high: int
    size: int  # how many different values there are: weekdays 0 and 7 are one
    unit: str = ""
    names: str = ""

    def value(self, word: str) -> int:
        if word.isdigit():
            if not self.low <= int(word) <= self.high:
                self.refuse(f"{word[:20]} is out of range", f"use {self.low}-{self.high}")
            return int(word)
        for number, name in enumerate(self.names.split(), self.low):
            if word in (name, name[:3]):
                return number
        if re.fullmatch(r"[rh](\(.*)?|.*~.*", word):
            self.refuse("is random, and random forms are not supported", "pick a value")
        self.refuse(
            f"{word[:20]!r} is not understood", "use numbers, names, *, lists, ranges, steps"
        )

    def values(self, text: str) -> set[int]:
        """Of a list of values, ranges and steps."""
        return {
            (value - self.low) % self.size + self.low
            for item in text.split(",")
            for value in self._range(item)
        }

    def spell(self, values: set[int]) -> str:
        """For croniter, one by one: it misreads some short forms."""
        return "*" if len(values) == self.size else ",".join(map(str, sorted(values)))

    def _range(self, item: str) -> range:
        span, slash, step = item.partition("/")
        if slash and not (step.isdigit() and int(step)):
            self.refuse(f"step {step[:20]!r} must be a number, 1 or more")
        if slash and int(step) > self.size:
            remedy = f"use @every {step[:20]}{self.unit}" if self.unit else "use a list"
            self.refuse(f"step {step[:20]} is larger than the field", remedy)
        start, dash, end = span.partition("-")
        if span == "*":
            first, last = self.low, self.high
        elif dash:
            first, last = self.value(start), self.value(end)
        elif slash:
            first, last = self.value(start), self.high
        else:
            first = last = self.value(start)
        if last < first:  # the range wraps
            last += self.size
        return range(first, last + 1, int(step or 1))

    def refuse(self, problem: str, remedy: str = "") -> NoReturn:
        raise BadInput(f"{self.label} {problem}", remedy, field="schedule")


_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "sunday monday tuesday wednesday thursday friday saturday"
SECOND = Field("second", low=0, high=59, size=60, unit="s")
MINUTE = Field("minute", low=0, high=59, size=60, unit="m")
HOUR = Field("hour", low=0, high=23, size=24, unit="h")
DAY = Field("day of month", low=1, high=31, size=31, unit="d")
MONTH = Field("month", low=1, high=12, size=12, names=_MONTHS)
WEEKDAY = Field("weekday", low=0, high=7, size=7, names=_WEEKDAYS)


class Times(NamedTuple):
    """Of a day. Each field is in order."""

    hours: tuple[int, ...]
    minutes: tuple[int, ...]
    seconds: tuple[int, ...]

    def first(self) -> time:
        return time(self.hours[0], self.minutes[0], self.seconds[0])

    def after(self, now: time) -> time | None:
        for hour in _from(self.hours, now.hour):
            this_hour = hour == now.hour
            for minute in _from(self.minutes, now.minute if this_hour else 0):
                this_minute = this_hour and minute == now.minute
                if seconds := _from(self.seconds, now.second + 1 if this_minute else 0):
                    return time(hour, minute, seconds[0])
        return None


def _from(values: tuple[int, ...], least: int) -> tuple[int, ...]:
    return values[bisect_left(values, least) :]


def read_times(second: str, minute: str, hour: str) -> Times:
    return Times(
        seconds=_in_order(SECOND, second),
        minutes=_in_order(MINUTE, minute),
        hours=_in_order(HOUR, hour),
    )


@lru_cache(maxsize=1024)
def _in_order(field: Field, text: str) -> tuple[int, ...]:
    return tuple(sorted(field.values(text)))


class MovingDay(NamedTuple):
    """A day of the month that croniter cannot be trusted with: 16W, LW, L-4 or L-4W."""

    number: int  # 0 is the last day, and -4 the fourth before it
    to_weekday: bool

    def date_in(self, year: int, month: int) -> date | None:
        length = monthrange(year, month)[1]
        day = self._counted(length)
        if not 1 <= day <= length:
            return None
        found = date(year, month, day)
        if self.to_weekday and found.weekday() == SATURDAY:
            return found.replace(day=day - 1 if day > 1 else day + _FARTHEST_MOVE)
        if self.to_weekday and found.weekday() == SUNDAY:
            return found.replace(day=day + 1 if day < length else day - _FARTHEST_MOVE)
        return found

    def candidates(self) -> set[int]:
        """Days among which it is in any month."""
        first = self._counted(_SHORTEST_MONTH) - _FARTHEST_MOVE
        last = self._counted(_LONGEST_MONTH) + _FARTHEST_MOVE
        return set(range(max(first, DAY.low), min(last, DAY.high) + 1))

    def _counted(self, length: int) -> int:
        return self.number if self.number > 0 else length + self.number


class Days(NamedTuple):
    plain: set[int]
    last: bool
    moving: set[MovingDay]

    def spellings(self) -> list[str]:
        """For croniter, the alternatives that do not move."""
        spellings = [DAY.spell(self.plain)] if self.plain else []
        if self.last:
            spellings.append("L")
        return spellings


def read_days(text: str) -> Days:
    plain, last, moving = set(), False, set()
    for item in text.split(","):
        if item in ("l", "$"):
            last = True
        elif from_end := re.fullmatch(r"l(?:-(\d+))?w?", item):
            back = int(from_end[1] or 0)
            if back >= _LONGEST_MONTH:
                DAY.refuse("may have only L-1 to L-30")
            moving.add(MovingDay(-back, to_weekday=item.endswith("w")))
        elif re.fullmatch(r"\d+w", item):
            moving.add(MovingDay(DAY.value(item[:-1]), to_weekday=True))
        else:
            plain |= DAY.values(item)
    return Days(plain, last, moving)


class Weekdays(NamedTuple):
    plain: set[int]
    nth: set[tuple[int, int]]  # a weekday, and which of them in the month
    last: set[int]

    def spellings(self) -> list[str]:
        """For croniter, the alternatives."""
        spellings = [WEEKDAY.spell(self.plain)] if self.plain else []
        spellings += [f"{weekday}#{nth}" for weekday, nth in sorted(self.nth)]
        return spellings + [f"L{weekday}" for weekday in sorted(self.last)]

    def include(self, day: date) -> bool:
        weekday = day.isoweekday() % DAYS_IN_WEEK
        nth = (day.day - 1) // DAYS_IN_WEEK + 1
        is_last = day.day + DAYS_IN_WEEK > monthrange(day.year, day.month)[1]
        return (
            weekday in self.plain
            or (weekday, nth) in self.nth
            or (is_last and weekday in self.last)
        )


def read_weekdays(text: str) -> Weekdays:
    found = Weekdays(plain=set(), nth=set(), last=set())
    for item in text.split(","):
        if nth := re.fullmatch(r"(\w+)#(.*)", item):
            if not re.fullmatch("[1-5]", nth[2]):
                WEEKDAY.refuse("may have only #1 to #5")
            found.nth.add((WEEKDAY.value(nth[1]) % DAYS_IN_WEEK, int(nth[2])))
        elif re.fullmatch(r"\w+l", item):
            found.last.add(WEEKDAY.value(item[:-1]) % DAYS_IN_WEEK)
        else:
            found.plain.update(WEEKDAY.values(item))
    return found
