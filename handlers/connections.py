"""The database connections that actions run on: opened on need, reused while young."""

import re
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from time import monotonic, sleep
from typing import Generic, TypeVar

import psycopg

from handlers import Context, Failed, Firing, spawn
from handlers.report import log
from sql.session import Session, Waiting, patience

T = TypeVar("T")

# A later ALTER ROLE reaches only new sessions, and DROP DATABASE waits 5 s for an idle one.
MAX_AGE = 50.0
MAX_IDLE = 3.0
_OPENING_AT_ONCE = 4
# libpq gives no SQLSTATE for a refused connection. These are PostgreSQL's and PgBouncer's words.
_NO_SLOT = re.compile(
    "too many clients|too many connections|connection slots|no more connections|query_wait_timeout"
)


class Connections:
    """Connections open in threads of their own, and a firing takes whichever is free first.

    So when slots are short, or a pooler keeps a new client waiting, firings share what there is.
    """

    def __init__(
        self, context: Context, purpose: str, size: int, set_up: Callable[[Session, Waiting], None]
    ) -> None:
        self.context, self.size, self.set_up = context, size, set_up
        self.name = f"scheduler {context.daemon} {purpose}"
        self.lock = threading.Lock()
        self.changed = threading.Condition(self.lock)
        self.idle: list[tuple[str | None, Session, float]] = []
        self.total = 0
        self.waiting: Counter[str | None] = Counter()
        self.opening: Counter[str | None] = Counter()
        self.errors: dict[str | None, tuple[float, str]] = {}
        self.refused_at = -MAX_AGE

    def starved(self) -> bool:
        """Whether a firing is waiting for a slot that the server refused."""
        return bool(self.waiting) and monotonic() - self.refused_at < 1

    def take(self, database: str | None, wanted: Callable[[], bool]) -> Session:
        """A sound connection. Waits as long as it is `wanted`; raises Failed if there is none."""
        asked_at = monotonic()
        while True:
            with self.lock:
                session = self._pop(database) or self._wait(database, wanted, asked_at)
            if session.is_sound():
                return session
            self.give(database, session, reusable=False)

    def give(self, database: str | None, session: Session, *, reusable: bool) -> None:
        now = monotonic()
        with self.lock:
            # While slots are short, one that another database waits for is not kept.
            in_the_way = self.starved() and any(other != database for other in self.waiting)
            if reusable and now - session.opened < MAX_AGE and not in_the_way:
                self.idle.append((database, session, now))
            else:
                self._close(session)
            if self.waiting:
                self.changed.notify(1 if set(self.waiting) == {database} else self.size)

    def warm(self, database: str | None) -> None:
        """Have a connection ready a moment from now."""
        with self.lock:
            if session := self._pop(database):
                if monotonic() - session.opened < MAX_AGE - 2:
                    self.idle.append((database, session, monotonic()))
                    return
                self._close(session)
            if not self.opening[database] and self.total < self.size:
                self._open(database)

    def tidy(self, max_idle: float = MAX_IDLE) -> None:
        now = monotonic()
        with self.lock:
            for entry in self.idle.copy():
                if now - entry[2] >= max_idle:
                    self.idle.remove(entry)
                    self._close(entry[1])

    def _pop(self, database: str | None) -> Session | None:
        for index in range(len(self.idle) - 1, -1, -1):
            if self.idle[index][0] == database:
                return self.idle.pop(index)[1]
        return None

    def _wait(self, database: str | None, wanted: Callable[[], bool], asked_at: float) -> Session:
        self.waiting[database] += 1
        try:
            while not (session := self._pop(database)):
                failed_at, error = self.errors.get(database, (0.0, ""))
                if failed_at > asked_at or not wanted():
                    raise Failed(f"never sent: {error}")
                if self.opening[database] < min(self.waiting[database], _OPENING_AT_ONCE):
                    if self.total >= self.size and self.idle:
                        self._close(self.idle.pop(0)[1])
                    self._open(database)
                self.changed.wait(0.1)
            return session
        finally:
            self.waiting -= Counter([database])
            if not self.waiting:
                self.context.wake()

    def _close(self, session: Session) -> None:
        session.close()
        self.total -= 1

    def _open(self, database: str | None) -> None:
        self.opening[database] += 1
        self.total += 1
        spawn("connect", self._connect, database)

    def _connect(self, database: str | None) -> None:
        began, session = monotonic(), None
        try:
            session = Session(self.context.database_url, self.name, database)
            self.set_up(session, self._kept_waiting(database))
        except (psycopg.Error, OSError, UnicodeError) as error:
            if session:
                session.close()
            if _NO_SLOT.search(str(error)):
                self._refused(str(error))
                self.tidy(0)
                sleep(0.2)
            else:
                self.errors[database] = began, str(error)
            session = None
        with self.lock:
            self.opening -= Counter([database])
            if session:
                self.errors.pop(database, None)
                self.idle.append((database, session, monotonic()))
            else:
                self.total -= 1
            self.changed.notify_all()

    def _kept_waiting(self, database: str | None) -> Waiting:
        """A pooler with no backend free lets a client in, then holds its first query."""
        since = monotonic()

        def waiting() -> None:
            if monotonic() - since > 1:
                self._refused("a new connection gets no answer")
                if database not in self.waiting:
                    raise psycopg.OperationalError("too many connections, and none is needed now")

        return waiting

    def _refused(self, reason: str) -> None:
        if monotonic() - self.refused_at > MAX_AGE:
            log.warning("out of connection slots, so firings wait: %s", " ".join(reason.split()))
        self.refused_at = monotonic()


def cancelling(session: Session, cancelled: Callable[[], object]) -> Waiting:
    """A `waiting` that cancels the running statement once `cancelled`.

    It asks again each second, since a cancel that comes before the statement is ignored. The
    session must not be reused, since one that comes after it would hit the next.
    """
    asked_at = 0.0

    def waiting() -> None:
        nonlocal asked_at
        if cancelled() and monotonic() - asked_at > 1:
            with suppress(psycopg.Error):
                session.conn.cancel_safe(timeout=2)
            asked_at = monotonic()

    return waiting


class Errand(Generic[T]):
    """A thread and a connection that run one of our queries for each batch of firings."""

    def __init__(
        self, context: Context, purpose: str, work: Callable[[Session, dict[Firing, T]], None]
    ) -> None:
        """If `work` raises, each of its firings that had begun is unknown; the others failed."""
        self.work = work
        self.wake = context.wake
        self.connections = Connections(context, purpose, 1, lambda s, wait: s.own(10, wait))
        self.batches: SimpleQueue[dict[Firing, T]] = SimpleQueue()
        spawn(purpose, self._serve)

    def _serve(self) -> None:
        while True:
            batch = self.batches.get()
            self.wake()
            self._do(batch)
            del batch

    def _do(self, batch: dict[Firing, T]) -> None:
        session, reusable = None, False
        try:
            session = self.connections.take(None, lambda: not all(f.status for f in batch))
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
            self.connections.give(None, session, reusable=reusable)


def briefly() -> Waiting:
    """The patience for a statement of ours that has no reason to take long."""
    return patience(5)
