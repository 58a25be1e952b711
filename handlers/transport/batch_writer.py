"""A sender with a thread of its own, which makes one round trip to the database for each batch."""

from queue import SimpleQueue
from time import sleep
from typing import Generic, NamedTuple, Protocol, TypeVar

import psycopg

from handlers import Busy, Context, Failed
from handlers.framework.firing import IN_FLIGHT, ClaimedFiring
from handlers.framework.threads import spawn
from handlers.transport.backlog import Backlog
from handlers.transport.connections import Connections
from handlers.transport.supply import Purpose, Use
from sql.session import Session
from sql.steps import WhileWaiting

_ASK_FOR_A_SLOT_EVERY = 0.02


class _Sized(Protocol):
    @property
    def size(self) -> int: ...


T = TypeVar("T", bound=_Sized)


class _Batch(NamedTuple, Generic[T]):
    messages: dict[ClaimedFiring, T]
    size: int


class BatchWriter(Generic[T]):
    def __init__(self, context: Context, name: str) -> None:
        self.line = name
        self._lease = context.settings.intervals.lease
        self._connections = context.shared(Connections)
        self._use = Use(Purpose(name, self._set_up))
        self._backlog = Backlog(context)
        self._inbox: SimpleQueue[_Batch[T]] = SimpleQueue()
        self._waits_for_a_slot = False
        spawn(name, self._serve)

    def write(self, session: Session, batch: dict[ClaimedFiring, T]) -> None:
        """If it loses its connection, the firings that had begun are unknown; others failed."""
        raise NotImplementedError

    def accepting(self) -> bool:
        return self._backlog.has_room() and not self._waits_for_a_slot

    def send(self, batch: dict[ClaimedFiring, T]) -> None:
        size = sum([message.size for message in batch.values()])
        self._backlog.add(size)
        self._inbox.put(_Batch(batch, size))

    def _set_up(self, session: Session, while_waiting: WhileWaiting) -> None:
        session.set_up_for_bookkeeping(self._lease, while_waiting)

    def _serve(self) -> None:
        while True:
            self._handle(self._inbox.get())

    def _handle(self, queued: _Batch[T]) -> None:
        self._backlog.remove(queued.size)
        batch = queued.messages
        session, reusable = None, False
        try:
            if session := self._connection(batch):
                self.write(session, batch)
                reusable = not any(firing.cancelled for firing in batch)
        except Failed as error:
            for firing in batch:
                firing.fail(error)
        except psycopg.Error as error:
            for firing in batch:
                if not firing.withdraw("failed", f"never sent: {error}"):
                    firing.end("unknown", f"no answer from the database: {error}")
        if session:
            self._connections.give(self._use, session, reusable=reusable)

    def _connection(self, batch: dict[ClaimedFiring, T]) -> Session | None:
        """None if the whole batch has ended before a slot is free."""
        try:
            while any(firing.state in IN_FLIGHT for firing in batch):
                try:
                    return self._connections.take(self._use)
                except Busy:
                    self._waits_for_a_slot = True
                    sleep(_ASK_FOR_A_SLOT_EVERY)
            return None
        finally:
            self._waits_for_a_slot = False
