"""Planning a burst just before it is due, so that its claims need not read each schedule."""

from collections.abc import Callable, Mapping
from math import inf
from time import monotonic

from jobs.schedule import Pace
from sql.clock import Clock
from sql.store.cycle import DueGroup, Line, Plan, Timing, pace_of_line
from sql.store.daemon import Store

_AHEAD = 1.5  # seconds: time to plan the most jobs, if all their schedules differ
_MOST_JOBS = 20_000
_LONGEST_STEP = 0.01  # the loop claims nothing meanwhile


class Foresight:
    """It looks only at rare jobs: the schedules of the others are few, and have just been read."""

    def __init__(self, clock: Clock, plan: Callable[[DueGroup, float], Plan]) -> None:
        self._clock, self._plan = clock, plan
        self.due_at = inf
        self._lines: list[Line] = []
        self._instant = self._last_instant = inf
        self._unplanned: list[Timing] = []
        self._plans: dict[Timing, Plan] = {}

    def expect(self, coming: Mapping[Line, float], *, busy: bool) -> None:
        """While the loop is busy, it may still need the plans that there are."""
        if self._unplanned:
            return
        rare = {line: at for line, at in coming.items() if pace_of_line(line.line) is Pace.RARE}
        self._instant = min(rare.values(), default=inf)
        self._lines = [line for line, at in rare.items() if at == self._instant]
        is_wanted = not busy and self._instant != self._last_instant
        self.due_at = self._clock.local(self._instant) - _AHEAD if is_wanted else inf

    def step(self, store: Store) -> None:
        if not self._unplanned:
            self._plans, self._last_instant = {}, self._instant
            self._unplanned = store.timings_due_at(self._instant, self._lines, _MOST_JOBS)
        until = monotonic() + _LONGEST_STEP
        try:
            while self._unplanned and monotonic() < until:
                timing = self._unplanned.pop()
                self._plans[timing] = self._plan(DueGroup("", *timing), timing.at)
        except OSError:  # the claim will meet it too, and tell of it
            self._unplanned = []
        if self._clock.database_now() > self._instant:
            self._unplanned = []
        self.due_at = monotonic() if self._unplanned else inf

    def plan(self, group: DueGroup, now: float) -> Plan:
        """The one made ahead stands if the group is claimed before its next occurrence."""
        if self._plans and not (group.pending or group.request or group.limited):
            ahead = self._plans.pop(Timing(group.schedule, group.timezone, group.at), None)
            if ahead and (ahead.get("next_at") or -inf) > now - group.delay:
                ahead["jobs"] = group.jobs
                return ahead
        return self._plan(group, now)
