"""How much waits for a sender's thread, so that the loop claims no more than it can send."""

import threading

from handlers import Context
from handlers.framework.messages import MoreRoom

_MOST_BYTES = 2 << 20


class Backlog:
    """Any thread may call it."""

    def __init__(self, context: Context) -> None:
        self._tell_loop = context.tell_loop
        self._lock = threading.Lock()
        self._bytes = 0

    def has_room(self) -> bool:
        return self._bytes < _MOST_BYTES

    def add(self, size: int) -> None:
        with self._lock:
            self._bytes += size

    def remove(self, size: int) -> None:
        self.add(-size)
        self._tell_loop(MoreRoom())
