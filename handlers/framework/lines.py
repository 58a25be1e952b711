"""Firings that wait for something other than a worker, such as a connection slot."""

from bisect import insort
from collections.abc import Callable
from math import inf
from operator import attrgetter
from time import monotonic

from handlers.framework.firing import PREPARING, ClaimedFiring
from jobs.schedule import PACES
from sql.store.cycle import USUAL_LINE

_RETRY_EVERY = 0.02


class WaitingLines:
    """One line for each thing that is waited for. It belongs to the loop thread.

    The first of each line tries again now and then, and whenever a firing has ended.
    """

    def __init__(self, longest: int, retry: Callable[[list[ClaimedFiring]], None]) -> None:
        self._longest, self._retry = longest, retry
        self._lines: dict[str, list[ClaimedFiring]] = {}
        self.retry_at = inf

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def has(self, line: str) -> bool:
        """What the usual line waits for, its jobs of every pace need."""
        return line in self._lines or (line in PACES and USUAL_LINE in self._lines)

    def join(self, firing: ClaimedFiring, line: str) -> None:
        """Beyond `longest` it is handed back. The usual line needs no limit: it stops claims."""
        if line != USUAL_LINE and len(self._lines.get(line, ())) >= self._longest:
            firing.line = line
            firing.hand_back("skipped", "what it needs was not free in time")
        elif firing.state is PREPARING:
            insort(self._lines.setdefault(line, []), firing, key=attrgetter("since"))
            self.retry_at = min(self.retry_at, monotonic() + _RETRY_EVERY)

    def retry_first(self) -> None:
        """Also drops those that have ended while they waited."""
        for line, firings in list(self._lines.items()):
            firings[:] = [firing for firing in firings if firing.state is PREPARING]
            if firings:
                self._retry([firings.pop(0)])
            else:
                del self._lines[line]
        self.retry_at = monotonic() + _RETRY_EVERY if self._lines else inf
