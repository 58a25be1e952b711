"""For handlers that take batches: a thread that runs one of our queries for each batch."""

from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

import psycopg

from handlers import BACKLOG, Context, Failed, Firing, spawn
from handlers.transport.connections import Connections
from sql.session import Session

T = TypeVar("T")


class Errand(Generic[T]):
    def __init__(
        self, context: Context, purpose: str, work: Callable[[Session, dict[Firing, T]], None]
    ) -> None:
        """If `work` loses its connection, the firings that had begun are unknown; others failed."""
        self.purpose, self.work, self.wake = purpose, work, context.wake
        self.connections = context.shared(Connections)
        self.connections.set_up[purpose] = lambda session, waiting: session.own(10, waiting)
        self.batches: SimpleQueue[dict[Firing, T]] = SimpleQueue()
        self.sizes: deque[int] = deque()
        spawn(purpose, self._serve)

    def accepting(self) -> bool:
        return sum(list(self.sizes)) < BACKLOG and not self.connections.starved(self.purpose)

    def submit(self, batch: dict[Firing, T], size: int) -> None:
        if batch:
            self.sizes.append(size)
            self.batches.put(batch)

    def _serve(self) -> None:
        while True:
            self._do(self.batches.get())

    def _do(self, batch: dict[Firing, T]) -> None:
        self.sizes.popleft()
        self.wake()
        use, session, reusable = (self.purpose, None), None, False
        try:
            session = self.connections.take(use, lambda: not all(f.status for f in batch))
            self.work(session, batch)
            reusable = not any(firing.cancelled for firing in batch)
        except Failed as error:
            for firing in batch:
                firing.fail(error)
        except psycopg.Error as error:
            for firing in batch:
                if not firing.withdraw("failed", f"never sent: {error}"):
                    firing.end("unknown", f"no answer from the database: {error}")
        if session:
            self.connections.give(use, session, reusable=reusable)
