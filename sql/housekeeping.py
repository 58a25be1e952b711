"""What the loop does to the database between its cycles, in small steps."""

from collections.abc import Callable
from math import inf
from operator import attrgetter
from time import monotonic

from jobs.durations import DAY, MINUTE
from sql.clock import Clock, Intervals
from sql.foresight import Foresight
from sql.replanning import Sweep, ZoneWatch
from sql.store.cycle import Outcome
from sql.store.daemon import Store

# No step starts this shortly before an occurrence.
_LENGTH_OF_A_STEP = 0.03
# The rest after a step of pruning, as a multiple of its length.
_REST_WHEN_IDLE, _REST_WHEN_BUSY = 1, 4
_PRUNINGS_PER_RETENTION = 10
_BETWEEN_GATHERINGS = 0.25


class Housekeeping:
    def __init__(
        self,
        clock: Clock,
        intervals: Intervals,
        forget_zones: Callable[[], None],
        foresight: Foresight,
    ) -> None:
        self._clock, self._intervals = clock, intervals
        self._liveness_at = self._not_before = 0.0
        self._pruning = _Pruning()
        # For jobs that were planned by a clock that was ahead, perhaps before this daemon started.
        self.rewinding = Sweep(Store.rewind_jobs)
        self.rewinding.request()
        rezoning = Sweep(Store.rezone_jobs)
        zones = ZoneWatch(intervals.between_zone_checks, forget_zones, rezoning)
        self.gathering = _Gathering(intervals)
        self._tasks: tuple[_Gathering | _Pruning | Sweep | ZoneWatch | Foresight, ...] = (
            foresight,
            self.gathering,
            self._pruning,
            self.rewinding,
            zones,
            rezoning,
        )

    def due_at(self) -> float:
        task_at = min(task.due_at for task in self._tasks)
        return min(self._liveness_at, max(task_at, self._not_before))

    def step(self, store: Store, *, free_until: float, busy: bool) -> list[Outcome]:
        """Do some of what is due. Returns the firings that this has closed."""
        now = monotonic()
        closed = self.close_dead_daemons(store) if now >= self._liveness_at else []
        task = min(self._tasks, key=attrgetter("due_at"))
        if now >= max(task.due_at, self._not_before):
            if free_until < now + _LENGTH_OF_A_STEP:
                self._not_before = now + _LENGTH_OF_A_STEP
            else:
                self._pruning.loop_is_busy = busy
                task.step(store)
        return closed

    def close_dead_daemons(self, store: Store) -> list[Outcome]:
        silence = self._intervals.silence
        self._liveness_at = monotonic() + self._intervals.between_liveness_checks
        store.drop_cancellations()
        silent = store.silent_daemons(self._clock.database_now(), silence)
        if silent and self._clock.trusts_silence():
            return store.close_dead_daemons(silent, silence)
        return []


class _Gathering:
    """Brings changes to the alerts. It runs only once a cycle has found that some wait."""

    def __init__(self, intervals: Intervals) -> None:
        self._intervals = intervals
        self.due_at = inf
        self._rests_until = 0.0

    def request(self) -> None:
        self.due_at = min(self.due_at, max(monotonic(), self._rests_until))

    def step(self, store: Store) -> None:
        began = monotonic()
        left = store.gather_changes(self._intervals.alert_delay, self._intervals.between_alerts)
        now = monotonic()
        self._rests_until = now + (now - began) + (0 if left.more else _BETWEEN_GATHERINGS)
        self.due_at = self._rests_until if left.waits else inf


class _Pruning:
    def __init__(self) -> None:
        self.due_at = 0.0
        self.loop_is_busy = False
        self._after_id = 0
        self._started_over_at = monotonic()

    def step(self, store: Store) -> None:
        began = monotonic()
        retention = store.retention()  # each time, since another daemon may have set it
        pruned = store.prune(self._after_id, retention)
        self._after_id, now = pruned.after_id, monotonic()
        if pruned.more:
            rest = _REST_WHEN_BUSY if self.loop_is_busy else _REST_WHEN_IDLE
            self.due_at = now + (now - began) * rest
            return
        self.due_at = now + min(retention / _PRUNINGS_PER_RETENTION, MINUTE)
        if now >= self._started_over_at + min(retention, DAY):
            # For those that were kept as a job's latest.
            self._after_id, self._started_over_at = 0, now
            store.prune_fired_early()
