"""The database connections that actions run on: opened on need, reused while young."""

import re
import threading
from collections import Counter
from collections.abc import Callable
from time import monotonic, sleep

import psycopg

from handlers import Context, Failed, spawn
from handlers.framework.log import log
from sql.session import Session, Waiting

Use = tuple[str, str | None]  # what a connection is for, and its database if not the scheduler's

# A later ALTER ROLE reaches only new sessions, and DROP DATABASE waits 5 s for an idle one.
MAX_AGE = 50.0
MAX_IDLE = 3.0
_OPENING_AT_ONCE = 4
# Stops a statement whose daemon was killed. As a start-up option, it outlasts DISCARD ALL.
_OPTIONS = " -c client_connection_check_interval=1000"
# libpq gives no SQLSTATE for a refused connection. These are PostgreSQL's and PgBouncer's words.
_NO_SLOT = re.compile(
    "too many clients|too many connections|connection slots|no more connections|query_wait_timeout"
)


class Connections:
    """Connections open in threads of their own, and a firing takes whichever is free first.

    So when slots are short, or a pooler keeps a new client waiting, firings share what there is.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        # For each purpose, what makes a new connection ready for it.
        self.set_up: dict[str, Callable[[Session, Waiting], None]] = {}
        self.lock = threading.Lock()
        self.changed = threading.Condition(self.lock)
        self.idle: list[tuple[Use, Session, float]] = []
        self.open: Counter[Use] = Counter()
        self.opening: Counter[Use] = Counter()
        self.waiting: Counter[Use] = Counter()
        self.errors: dict[Use, tuple[float, str]] = {}
        self.refused_at = -MAX_AGE
        context.chores.append(self._retire_idle)

    def starved(self, purpose: str) -> bool:
        """Whether a firing is waiting for a slot that the server refused."""
        return self._short() and any(use[0] == purpose for use in list(self.waiting))

    def take(self, use: Use, wanted: Callable[[], bool]) -> Session:
        """A sound connection. Waits as long as it is `wanted`; raises Failed if there is none."""
        while True:
            with self.lock:
                session = self._pop(use) or self._wait(use, wanted)
            if session.is_sound():
                return session
            self.give(use, session, reusable=False)

    def give(self, use: Use, session: Session, *, reusable: bool) -> None:
        now = monotonic()
        with self.lock:
            in_the_way = self._short() and any(not self.open[other] for other in self.waiting)
            if reusable and now - session.opened < MAX_AGE and not in_the_way:
                self.idle.append((use, session, now))
            else:
                self._close(use, session)
            if use in self.waiting:
                self.changed.notify(1 if len(self.waiting) == 1 else self.waiting.total())

    def warm(self, use: Use, wanted: int) -> None:
        """Have that many connections ready a moment from now, or one while slots are short."""
        now = monotonic()
        with self.lock:
            ready: list[tuple[Use, Session, float]] = []
            while len(ready) < wanted and (session := self._pop(use)):
                if now - session.opened < MAX_AGE - 2:
                    ready.append((use, session, now))
                else:
                    self._close(use, session)
            self.idle += ready
            wanted = 1 if now - self.refused_at < MAX_AGE else wanted
            while len(ready) + self.opening[use] < wanted and not self._full():
                self._open(use)

    def _short(self) -> bool:
        return monotonic() - self.refused_at < 1

    def _full(self) -> bool:
        return self.open.total() + self.opening.total() >= self.context.workers

    def _retire_idle(self, max_idle: float = MAX_IDLE) -> None:
        now = monotonic()
        with self.lock:
            for entry in self.idle.copy():
                if now - entry[2] >= max_idle:
                    self.idle.remove(entry)
                    self._close(*entry[:2])

    def _pop(self, use: Use) -> Session | None:
        for index in range(len(self.idle) - 1, -1, -1):
            if self.idle[index][0] == use:
                return self.idle.pop(index)[1]
        return None

    def _wait(self, use: Use, wanted: Callable[[], bool]) -> Session:
        asked_at = monotonic()
        self.waiting[use] += 1
        try:
            while not (session := self._pop(use)):
                failed_at, error = self.errors.get(use, (0.0, ""))
                if failed_at > asked_at or not wanted():
                    raise Failed(f"never sent: {error}")
                if self.opening[use] < min(self.waiting[use], _OPENING_AT_ONCE):
                    if self._full() and self.idle:
                        self._close(*self.idle.pop(0)[:2])
                    self._open(use)
                self.changed.wait(0.1)
            return session
        finally:
            _one_less(self.waiting, use)

    def _close(self, use: Use, session: Session) -> None:
        session.close()
        _one_less(self.open, use)

    def _open(self, use: Use) -> None:
        self.opening[use] += 1
        spawn("connect", self._connect, use)

    def _connect(self, use: Use) -> None:
        (purpose, database), began, session = use, monotonic(), None
        try:
            name = f"scheduler {self.context.daemon} {purpose}"
            options = None if self.context.options is None else self.context.options + _OPTIONS
            session = Session(self.context.database_url, name, dbname=database, options=options)
            self.set_up[purpose](session, self._kept_waiting(use))
        except (psycopg.Error, OSError, UnicodeError) as error:
            if session:
                session.close()
            session = None
            if _NO_SLOT.search(str(error)):
                # Another database's own limit is no reason to hold back the jobs of this one.
                if not (database and "for database" in str(error)):
                    self._refused(str(error))
                sleep(0.2)
            else:
                self.errors[use] = began, str(error)
        with self.lock:
            _one_less(self.opening, use)
            if session:
                self.errors.pop(use, None)
                self.open[use] += 1
                self.idle.append((use, session, monotonic()))
            self.changed.notify_all()

    def _kept_waiting(self, use: Use) -> Waiting:
        """A pooler with no backend free lets a client in, then holds its first query."""
        since = monotonic()

        def waiting() -> None:
            if monotonic() - since > 1:
                self._refused("a new connection gets no answer")
                if use not in self.waiting:
                    raise psycopg.OperationalError("too many connections, and none is needed now")

        return waiting

    def _refused(self, reason: str) -> None:
        with self.lock:
            last, self.refused_at = self.refused_at, monotonic()
        if monotonic() - last > MAX_AGE:
            log.warning("out of connection slots, so firings wait: %s", " ".join(reason.split()))
        if any(not self.open[use] for use in list(self.waiting)):
            self._retire_idle(0.05)


def _one_less(counter: Counter[Use], use: Use) -> None:
    counter[use] -= 1
    if not counter[use]:
        del counter[use]
