"""Computing next occurrences again, after the clock was corrected or the zones' rules changed."""

import os
import zoneinfo
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic

from sql.store.daemon import Store, Swept

_LARGEST_PAGE = 2000
_LONGEST_STEP = 0.02
_AGAIN_FOR_LOCKED = 5.0


class Sweep:
    """Goes through all jobs by name, a page at a time, so that the loop is never held up."""

    def __init__(self, query: Callable[[Store, str, int], Swept]) -> None:
        self._query = query
        self.due_at = inf
        self._after_name = ""
        self._page_size = 1
        self._again_in = inf

    def request(self) -> None:
        if self._after_name:  # the part that it has passed must be seen again
            self._again_in = 0.0
        else:
            self.due_at = 0.0

    def step(self, store: Store) -> None:
        began = monotonic()
        swept = self._query(store, self._after_name, self._page_size)
        now = monotonic()
        # What a job costs depends on its history, so the size of a page follows its time.
        if now - began < _LONGEST_STEP or not swept.changed:
            self._page_size = min(2 * self._page_size, _LARGEST_PAGE)
        else:
            self._page_size = max(self._page_size // 2, 1)
        if swept.locked:
            self._again_in = min(self._again_in, _AGAIN_FOR_LOCKED)
        self._after_name = swept.last_name or ""
        if self._after_name:
            self.due_at = now + (now - began)
        else:
            self.due_at, self._again_in = now + self._again_in, inf


class ZoneWatch:
    """Notices an update of this machine's time zone rules, also one made while no daemon ran."""

    def __init__(self, every: float, forget_zones: Callable[[], None], rezoning: Sweep) -> None:
        self._every, self._forget_zones, self._rezoning = every, forget_zones, rezoning
        self._dated: float | None = None
        self.due_at = 0.0

    def step(self, store: Store) -> None:
        dated = _zones_dated()
        if dated and dated != self._dated:
            if store.note_zones(dated) or self._dated:
                self._forget_zones()
                self._rezoning.request()
            self._dated = dated
        self.due_at = monotonic() + self._every


def _zones_dated() -> float:
    """When the newest of this machine's zone files was written."""
    newest = 0.0
    for root in zoneinfo.TZPATH:
        for folder, _, names in os.walk(root):
            for name in names:
                with suppress(OSError):  # an update is under way
                    newest = max(newest, os.lstat(os.path.join(folder, name)).st_mtime)
    return newest
