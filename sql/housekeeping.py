"""What the loop does to the database between its cycles, in small steps."""

from time import monotonic

from jobs.durations import DAY, MINUTE
from sql.clock import Clock, Intervals
from sql.store.cycle import Outcome
from sql.store.daemon import Store

# No step of pruning starts this shortly before an occurrence.
_PRUNING_STEP = 0.03
# The rest after a step, as a multiple of its length.
_REST_WHEN_IDLE, _REST_WHEN_BUSY = 1, 4
_PRUNINGS_PER_RETENTION = 10


class Housekeeping:
    def __init__(self, clock: Clock, intervals: Intervals, retention: float) -> None:
        self._clock, self._intervals, self._retention = clock, intervals, retention
        self._liveness_at = self._prune_at = 0.0
        self._pruned_to = 0
        self._start_over_at = monotonic() + min(retention, DAY)

    def due_at(self) -> float:
        return min(self._liveness_at, self._prune_at)

    def step(self, store: Store, *, free_until: float, busy: bool) -> list[Outcome]:
        """Do what is due. Returns the firings that this has closed."""
        now = monotonic()
        closed = self.close_dead_daemons(store) if now >= self._liveness_at else []
        if now >= self._prune_at:
            if free_until < now + _PRUNING_STEP:
                self._prune_at = now + _PRUNING_STEP
            else:
                self._prune(store, busy)
        return closed

    def close_dead_daemons(self, store: Store) -> list[Outcome]:
        silence = self._intervals.silence
        self._liveness_at = monotonic() + self._intervals.between_liveness_checks
        store.drop_cancellations()
        silent = store.silent_daemons(self._clock.database_now(), silence)
        if silent and self._clock.trusts_silence():
            return store.close_dead_daemons(silent, silence)
        return []

    def _prune(self, store: Store, busy: bool) -> None:
        began = monotonic()
        pruned = store.prune(self._pruned_to, self._retention)
        self._pruned_to, now = pruned.after_id, monotonic()
        if pruned.more:
            self._prune_at = now + (now - began) * (_REST_WHEN_BUSY if busy else _REST_WHEN_IDLE)
            return
        self._prune_at = now + min(self._retention / _PRUNINGS_PER_RETENTION, MINUTE)
        if now >= self._start_over_at:  # for those that were kept as a job's latest
            self._pruned_to, self._start_over_at = 0, now + min(self._retention, DAY)
