"""The firings that wait for a worker."""

import threading
from collections import deque
from collections.abc import Collection
from math import ceil

from handlers.framework.firing import ClaimedFiring
from jobs.schedule import PACES, Pace

# One worker in so many is kept for each of the faster paces, in a pool that is large enough.
_KEPT_ONE_IN, _SMALLEST_POOL = 16, 4


class WorkerQueue:
    """First come, first served, except that a few workers are kept for more frequent jobs.

    Any thread may call it. Its state is under one lock.
    """

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._lock = threading.Lock()
        self._filled = threading.Condition(self._lock)
        self._queued: dict[Pace, deque[ClaimedFiring]] = {pace: deque() for pace in PACES}
        self._at_work = dict.fromkeys(PACES, 0)
        # How many workers the firings of a pace may have, together with the slower ones.
        self.limits = dict.fromkeys(PACES, workers)

    def length_for(self, pace: Pace) -> int:
        """Without the slower ones, which may be unable to move."""
        return sum(len(self._queued[each]) for each in pace.and_faster())

    def keep_workers_for(self, paces: Collection[Pace]) -> None:
        each = ceil(self._workers / _KEPT_ONE_IN) if self._workers >= _SMALLEST_POOL else 0
        limits, left = {}, self._workers
        for pace in reversed(PACES):
            limits[pace] = left
            left -= each if pace in paces else 0
        if limits != self.limits:
            with self._lock:
                self.limits = limits
                self._filled.notify_all()

    def put(self, firings: Collection[ClaimedFiring]) -> None:
        with self._lock:
            for firing in firings:
                self._queued[firing.claim.pace].append(firing)
            self._filled.notify(len(firings))

    def take(self, instead_of: ClaimedFiring | None, *, wait: bool) -> ClaimedFiring | None:
        """For a worker that is done with its last one, or with `wait` false is about to be."""
        with self._lock:
            if instead_of:
                self._at_work[instead_of.claim.pace] -= 1
            while not (firing := self._next()) and wait:
                self._filled.wait()
            if at_work := firing or (None if wait else instead_of):
                self._at_work[at_work.claim.pace] += 1
            if firing and instead_of and firing.claim.pace is not instead_of.claim.pace:
                self._filled.notify()  # one that had to wait may fit now
            return firing

    def _next(self) -> ClaimedFiring | None:
        best, slower_or_same = None, 0
        for pace, queued in self._queued.items():
            slower_or_same += self._at_work[pace]
            if slower_or_same >= self.limits[pace]:
                best = None  # this limit holds for the slower ones too
            elif queued and (not best or queued[0].since < best[0].since):
                best = queued
        return best.popleft() if best else None
