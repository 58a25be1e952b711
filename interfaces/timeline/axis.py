"""The time axis, in this machine's zone."""

import time
from datetime import UTC, datetime
from math import ceil
from typing import NamedTuple

from jobs.durations import DAY, HOUR, MINUTE, WEEK
from sql.store.timeline import Window

_INTERVALS = (
    *(1, 2, 5, 10, 15, 30),
    *(minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * HOUR for hours in (1, 2, 3, 6, 12)),
    *(DAY, 2 * DAY, WEEK, 2 * WEEK, 4 * WEEK, 13 * WEEK),
)
_ZONES_DIFFER_BY = 15 * MINUTE
_SECONDS_MATTER_WITHIN = 2 * HOUR


class Tick(NamedTuple):
    at: int
    label: str


def ticks(window: Window, most: int) -> list[Tick]:
    """At round times of the wall clock, through its changes too."""
    interval = next((i for i in _INTERVALS if window.length / i <= most), _INTERVALS[-1])
    stride = _ZONES_DIFFER_BY if interval > _ZONES_DIFFER_BY else interval
    found = []
    for at in range(ceil(window.since / stride) * stride, ceil(window.ahead_until), stride):
        local = time.localtime(at)
        wall = at + local.tm_gmtoff
        if wall % interval == 0:
            form = "%H:%M:%S" if interval < MINUTE else "%H:%M" if wall % DAY else "%b %-d"
            found.append(Tick(at, time.strftime(form, local)))
    return found


def clock(at: float, window: Window) -> str:
    """As much of an instant as tells it from the others of the window."""
    form = "%a %H:%M" if window.length < WEEK - DAY else "%b %-d %H:%M"
    if window.length <= _SECONDS_MATTER_WITHIN:
        form = "%H:%M:%S"
    return time.strftime(form, time.localtime(at))


def iso(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat()


def share(at: float, window: Window) -> float:
    """Where an instant is on the axis, from 0 to 1."""
    return min(1, max(0, (at - window.since) / window.length))
