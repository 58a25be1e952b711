"""When jobs will run, if each takes its usual time and the daemon keeps its rules."""

from collections import defaultdict
from functools import cache
from heapq import heapify, heappop, heappush, heapreplace
from math import ceil, inf
from typing import NamedTuple

from interfaces.commands.times import occurrences_between
from jobs.errors import BadInput
from scheduler import Schedule
from sql.store.timeline import Bar, JobPlan, Window

EXPECTED = "expected"
_MOST_OCCURRENCES = 150  # of one job; with more, it is drawn as a band
_BAND_SAMPLES = 48
_WILL_FIRE = ("active", "pending", "waiting")


class _Due(NamedTuple):
    at: float
    name: str


class _Band(NamedTuple):
    start: float
    end: float


class _Occurrences(NamedTuple):
    """Listed, or else as the stretches of time in which there are some."""

    listed: list[int]
    bands: list[_Band]


def forecast(plans: dict[str, JobPlan], window: Window) -> dict[str, list[Bar]]:
    now, end = window.until, window.ahead_until
    bars: dict[str, list[Bar]] = defaultdict(list)
    due: list[_Due] = []
    occurrences = cache(_occurrences)
    for plan in plans.values():
        if plan.state not in _WILL_FIRE:
            continue
        offset, usual = plan.start_offset, _duration(plan)
        listed, bands = occurrences(plan.schedule, plan.timezone, now - offset, end - offset)
        starts = {at + offset for at in listed}
        # It is waiting or overdue, or an alert that has something to tell.
        if plan.next_at is not None and plan.next_at <= end and not bands:
            starts = {plan.next_at, *(at for at in starts if at > plan.next_at)}
        due += [_Due(at, plan.name) for at in starts]
        for band in bands:
            start = band.start + offset
            bars[plan.name].append(Bar(EXPECTED, start, band.end + offset, start, None, 0, usual))
    turns = _Turns(plans, now)
    for at, name in sorted(due):
        began = turns.take(plans[name], at)
        if began is not None and began <= end:
            usual = _duration(plans[name])
            bars[name].append(Bar(EXPECTED, began, began + usual, at, 1, usual, usual))
    for plan in plans.values():
        rest = [finish - now for finish in _running_until(plan, now) if finish > now]
        bars[plan.name][:0] = [Bar(EXPECTED, now, now + s, now, 1, s, s) for s in rest]
    return bars


def _duration(plan: JobPlan) -> float:
    return min(plan.usual or 0, plan.timeout or inf)


def _running_until(plan: JobPlan, now: float) -> list[float]:
    return [max(now, since + _duration(plan)) for since in plan.running_since]


def _occurrences(text: str, zone: str, after: float, last: float) -> _Occurrences:
    try:
        schedule = Schedule(text, zone)
    except (BadInput, OSError):  # `status` tells of that
        return _Occurrences([], [])
    listed = occurrences_between(schedule, after, last, _MOST_OCCURRENCES + 1)
    if len(listed) <= _MOST_OCCURRENCES:
        return _Occurrences(listed, [])
    bands: list[_Band] = []
    sample = ceil((last - after) / _BAND_SAMPLES)
    start = at = listed[0]
    while True:
        following = schedule.after(at + sample)
        if following is None or following > min(last, at + 2 * sample):
            end, following = schedule.latest(at, min(last, at + sample))
            bands.append(_Band(start, end))
            if following is None or following > last:
                return _Occurrences([], bands)
            start = following
        at = following


class _Turns:
    """The daemon's rules on groups, grace and overlap. It is asked in order of time."""

    def __init__(self, plans: dict[str, JobPlan], now: float) -> None:
        self._now = now
        self._busy_until = {
            p.name: max(_running_until(p, now), default=now) for p in plans.values()
        }
        self._places: dict[str, list[float]] = defaultdict(list)  # when each will be free
        for plan in plans.values():
            if plan.group:
                self._places[plan.group] += _running_until(plan, now)
                heapify(self._places[plan.group])

    def take(self, plan: JobPlan, due: float) -> float | None:
        """When it starts. None if it will be skipped."""
        places = self._places[plan.group] if plan.group else []
        while plan.places and len(places) > plan.places:  # the limit was lowered
            heappop(places)
        full = len(places) == plan.places
        start = max(due, self._now, places[0] if full else due)
        if plan.grace is not None and start - due > plan.grace:
            return None
        if not plan.overlap and start < self._busy_until[plan.name]:
            return None
        end = self._busy_until[plan.name] = start + _duration(plan)
        (heapreplace if full else heappush)(places, end)
        return start
