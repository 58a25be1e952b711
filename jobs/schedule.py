"""Reading a schedule's text. `scheduler.Schedule` computes occurrences from the result."""

import re
from collections.abc import Callable
from datetime import date, tzinfo
from math import ceil
from typing import NamedTuple, NoReturn

from jobs.durations import parse_duration
from jobs.errors import BadInput
from jobs.instants import read_instant

LONGEST = 1000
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
    r"(?!9999)\d{4}-\d\d-\d\d([t ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(z|[-+](0\d|1[0-4])(:?[0-5]\d)?)?)?"
)


class Every(NamedTuple):
    seconds: int


class Once(NamedTuple):
    instant: int


class Pattern(NamedTuple):
    # For croniter: six fields with seconds first, of which day and weekday must both match.
    fields: str
    # A further condition on the day, for what croniter cannot say.
    only_on: Callable[[date], bool] | None = None


class Cron(NamedTuple):
    """It occurs whenever one of its patterns does."""

    patterns: list[Pattern]
    follows_wall_clock: bool


def read_schedule(text: str, zone: tzinfo) -> Every | Once | Cron:
    if len(text) > LONGEST:
        refuse("longer than 1,000 characters")
    if odd := re.search(r"[^\t-\r -~]", text):
        refuse(f"{odd[0]!a} is not plain ASCII", "type the schedule afresh")
    text = " ".join(text.lower().split())
    word, _, rest = text.partition(" ")
    if word == "@every":
        return _every(rest)
    if re.fullmatch(r"\d+ seconds?", text):
        return _every(text)
    if word == "@at":
        return _once(rest, zone)
    if word.startswith("@") and text not in _MACROS:
        problem = "@reboot is not a time" if word == "@reboot" else f"{text[:40]!r} is no macro"
        refuse(problem, f"use {', '.join(_MACROS)}, @every or @at")
    return _cron(_MACROS.get(text, text).split())


def refuse(problem: str, remedy: str = "") -> NoReturn:
    raise BadInput(problem, remedy, field="schedule")


def _every(duration: str) -> Every:
    seconds = parse_duration("schedule", duration)
    if seconds < 1 or seconds % 1:
        refuse("an interval must be whole seconds, 1 s at least")
    return Every(int(seconds))


def _once(text: str, zone: tzinfo) -> Once:
    instant = read_instant(text, zone) if _AT.fullmatch(text) else None
    if instant is None:
        refuse("write @at like @at 2030-03-01T03:00")
    return Once(ceil(instant))


class _Field(NamedTuple):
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

    def expand(self, items: list[str]) -> str:
        """The values that `items` stand for, spelled out: croniter misreads some short forms."""
        values = {
            (v - self.low) % self.size + self.low for item in items for v in self._range(item)
        }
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
        refuse(f"{self.label} {problem}", remedy)


_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "sunday monday tuesday wednesday thursday friday saturday"
_SECOND = _Field("second", low=0, high=59, size=60, unit="s")
_MINUTE = _Field("minute", low=0, high=59, size=60, unit="m")
_HOUR = _Field("hour", low=0, high=23, size=24, unit="h")
_DAY = _Field("day of month", low=1, high=31, size=31, unit="d")
_MONTH = _Field("month", low=1, high=12, size=12, names=_MONTHS)
_WEEKDAY = _Field("weekday", low=0, high=7, size=7, names=_WEEKDAYS)


def _cron(fields: list[str]) -> Cron:
    if len(fields) == 5:
        fields = ["0", *fields]
    if len(fields) != 6:
        refuse(
            f"{len(fields)} fields",
            "write five (minute hour day month weekday), or six with seconds first",
        )
    second, minute, hour, day, month, weekday = fields
    if month == "?":
        _MONTH.refuse("cannot be ?", "six fields have seconds first and no year")
    if day == "?" and re.search(r"(^|[,-])\d", weekday):
        _WEEKDAY.refuse("is a number beside ?, and Quartz numbers days differently", "use a name")
    day, weekday = ("*" if field == "?" else field for field in (day, weekday))
    time = " ".join(
        field.expand(text.split(","))
        for field, text in ((_SECOND, second), (_MINUTE, minute), (_HOUR, hour))
    )
    months = _MONTH.expand(month.split(","))
    days, weekdays = _days(day), _weekdays(weekday)

    # Debian's rule: both must match if either starts with *, and otherwise one is enough.
    if day.startswith("*") or weekday.startswith("*"):
        dates = [(d, w) for d in days for w in weekdays]
    else:
        dates = [(d, "*") for d in days] + [("*", w) for w in weekdays]
    return Cron(
        patterns=[Pattern(f"{time} {d} {months} {w}") for d, w in dates],
        follows_wall_clock=minute.startswith("*") or hour.startswith("*"),
    )


def _days(field: str) -> list[str]:
    """The alternatives of a day-of-month field, as croniter spells them."""
    items = field.split(",")
    plain = [item for item in items if item not in ("l", "$")]
    alternatives = [_DAY.expand(plain)] if plain else []
    if plain != items:
        alternatives.append("L")
    return alternatives


def _weekdays(field: str) -> list[str]:
    """The alternatives of a weekday field, as croniter spells them."""
    plain, alternatives = [], []
    for item in field.split(","):
        special = re.fullmatch(r"(?P<day>\w+)(?:#(?P<nth>.*)|l)", item)
        if not special:
            plain.append(item)
            continue
        if special["nth"] not in (None, "1", "2", "3", "4", "5"):
            _WEEKDAY.refuse("may have only #1 to #5")
        number = _WEEKDAY.value(special["day"]) % _WEEKDAY.size
        alternatives.append(f"{number}#{special['nth']}" if special["nth"] else f"L{number}")
    if plain:
        alternatives.append(_WEEKDAY.expand(plain))
    return list(dict.fromkeys(alternatives))
