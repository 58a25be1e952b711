"""The database's clock as a daemon sees it, and how long its last heartbeat is good for."""

from dataclasses import dataclass
from math import inf
from time import monotonic

# A larger change of the difference between the two clocks is a step, and no drift.
_STEP = 1.0
# A job that was planned by a clock no further ahead than this simply waits for it.
WORTH_WAITING = 30.0
# An occurrence is claimed ahead by the round trips of a cycle and of a statement's settings, and by
# the work between them.
_LEAD_PER_CYCLE, _LEAD_FOR_WORK, _LONGEST_LEAD = 1.5, 0.005, 0.1


@dataclass(frozen=True)
class Intervals:
    """The daemon's times, in seconds. Only tests change them."""

    # A daemon that is silent for this long may be taken for dead. The view `daemons` has it too.
    silence: float = 15.0
    # A later ALTER ROLE reaches only new sessions.
    connection_age: float = 50.0
    # A drain that has lasted this long goes on firing the jobs that are known to be quick.
    long_drain: float = 30.0
    between_zone_checks: float = 60.0
    # An alert waits this long, less a part of a second, so that jobs that fail together are one.
    alert_delay: float = 3.0
    between_alerts: float = 60.0
    # How soon a job is found that came due earlier than any other, with no notification.
    between_full_searches: float = 30.0

    @property
    def heartbeat(self) -> float:
        return self.silence / 5

    @property
    def lease(self) -> float:
        """How long after a heartbeat a firing may still begin: well short of the silence."""
        return self.silence * 2 / 3

    @property
    def between_liveness_checks(self) -> float:
        return self.silence / 10

    @property
    def longest_planning(self) -> float:
        """How long one cycle may compute occurrences, while it holds its locks."""
        return self.silence / 30


@dataclass(slots=True)
class Lease:
    """Until when no other daemon can take this one for dead. Once lapsed, it is never renewed."""

    until: float


class Clock:
    """Its times are those of monotonic(), unless they are said to be the database's."""

    def __init__(self, intervals: Intervals) -> None:
        self._intervals = intervals
        self.offset = 0.0  # the database's time, less monotonic()
        self.lead = 0.0  # how long before an occurrence it is claimed
        self.lease = Lease(inf)
        self.beat_at = 0.0
        self._least_offset = 0.0  # by the last reading alone, so no drift is in it
        self.quickest_cycle = inf  # which is little but its round trips
        self._trusted_from = 0.0
        self._started_at = monotonic()

    def age(self) -> float:
        return monotonic() - self._started_at

    def has_been_read(self) -> bool:
        return bool(self.offset)

    def local(self, database_time: float) -> float:
        return database_time - self.offset

    def surely_passed(self, database_time: float) -> float:
        """For what was just claimed. A clock that has since been put back must not hold it."""
        return min(database_time - self._least_offset, monotonic() + self.lead)

    def time_to_claim(self, occurrence: float) -> float:
        return self.local(occurrence) - self.lead

    def database_now(self) -> float:
        return monotonic() + self.offset

    def trusts_silence(self) -> bool:
        """Not after an outage or a step of the clock, until the others have had time to beat."""
        return monotonic() >= self._trusted_from

    def beat_now(self) -> None:
        self.beat_at = 0.0

    def lost_touch(self) -> None:
        self._trusted_from = self.quickest_cycle = inf  # the next server may be further away

    def cycle_took(self, seconds: float) -> None:
        self.quickest_cycle = min(self.quickest_cycle, seconds)
        self.lead = min(_LONGEST_LEAD, self.quickest_cycle * _LEAD_PER_CYCLE + _LEAD_FOR_WORK)

    def beaten(self, asked_at: float, first_reading: float, last_reading: float) -> bool:
        """After a heartbeat. The clock was read once after `asked_at`, and once before now.

        Returns whether it has been stepped.
        """
        now = monotonic()
        self._least_offset = last_reading - now
        offset = min(max(self.offset, self._least_offset), first_reading - asked_at)
        stepped = self.has_been_read() and abs(offset - self.offset) > _STEP
        lapsed = now >= self.lease.until
        if stepped or lapsed or self._trusted_from == inf:
            self._trusted_from = now + self._intervals.silence
        if lapsed:
            self.lease = Lease(0)
        self.lease.until = asked_at + self._intervals.lease
        self.offset = offset
        self.beat_at = asked_at + self._intervals.heartbeat
        return stepped
