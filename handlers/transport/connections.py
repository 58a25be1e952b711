"""The database connections that actions run on: opened on need, reused while young."""

import re
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from time import monotonic, sleep
from typing import NamedTuple

import psycopg
from psycopg.errors import TooManyConnections

from handlers import Busy, Context, Failed
from handlers.framework.log import log
from handlers.framework.threads import spawn
from jobs.text import one_line
from sql.connecting import CannotConnect
from sql.session import Session, WhileWaiting
from sql.store.cycle import USUAL_LINE
from sql.store.statements import set_up_behind_pooler

_MAX_IDLE = 3.0  # DROP DATABASE waits 5 s for an idle connection
_IDLE_IN_A_SHORTAGE = 0.05
_NEARLY_RETIRED = 2.0  # a connection with less to live is not kept for a coming firing
_OPENING_AT_ONCE = 4
_RETRY_REFUSED = 0.2
_RECENT = 1.0  # how long a refusal, or a firing's wish for a connection, counts
_POOLER_SILENCE = 1.0  # a new connection that gets no answer for this long has found no backend
# A pooler has no SQLSTATE for a shortage, but its words are always English.
_POOLER_IS_FULL = re.compile(
    "too many (clients|connections)|connection slots|no more connections|query_wait_timeout"
    "|max(imum)? (number of )?client|client connections exceeded|connection from the pool",
    re.IGNORECASE,
)
# The function of the server that keeps a database's own limit.
_DATABASE_LIMIT = "CheckMyDatabase"


@dataclass(eq=False)
class Purpose:
    name: str  # ends the session's application_name
    set_up: Callable[[Session, WhileWaiting], None] | None = None


class Use(NamedTuple):
    """A connection serves one use for all its life."""

    purpose: Purpose
    database: str | None = None  # if not the scheduler's


@dataclass(slots=True, eq=False)
class _Idle:
    use: Use
    session: Session
    since: float


class _Failure(NamedTuple):
    tried_at: float
    error: str


class Connections:
    """Connections open in threads of their own, and a firing takes whichever is free first.

    So when slots are short, or a pooler keeps a new client waiting, firings share what there is.
    Any thread may call it: all its state is under one lock.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._max_age = context.settings.intervals.connection_age
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._idle: list[_Idle] = []
        self._open: Counter[Use] = Counter()
        self._opening: Counter[Use] = Counter()
        self._waiting: Counter[Use] = Counter()
        self._failures: dict[Use, _Failure] = {}
        # The uses that find no slot: when each was last refused one, and last asked for one.
        self._refused_at: dict[Use, float] = {}
        self._wanted_at: dict[Use, float] = {}
        self._short_at = -inf  # the last refusal that closing one of ours could have prevented
        self._told_at = -inf
        context.every_second.append(self._tidy)

    def take(self, use: Use) -> Session:
        """A sound connection. Raises Busy while there is no slot, or else Failed."""
        while True:
            with self._lock:
                session = self._pop(use) or self._wait(use)
            if session.is_sound():
                return session
            self.give(use, session, reusable=False)

    def give(self, use: Use, session: Session, *, reusable: bool) -> None:
        now = monotonic()
        with self._lock:
            if reusable and now - session.opened_at < self._max_age and not self._owes_a_slot(now):
                self._idle.append(_Idle(use, session, now))
            else:
                self._close(use, session)
            if len(self._waiting) > 1:
                self._changed.notify_all()
            elif use in self._waiting:
                self._changed.notify()

    def warm(self, use: Use, wanted: int) -> None:
        """Have that many connections ready a moment from now, or one if slots have been short."""
        now = monotonic()
        with self._lock:
            ready: list[_Idle] = []
            while len(ready) < wanted and (session := self._pop(use)):
                if now - session.opened_at < self._max_age - _NEARLY_RETIRED:
                    ready.append(_Idle(use, session, now))
                else:
                    self._close(use, session)
            self._idle += ready
            if use in self._refused_at or now - self._short_at < self._max_age:
                wanted = 1
            while len(ready) + self._opening[use] < wanted and not self._full():
                self._start_opening(use)

    def apply_settings(self, session: Session, while_waiting: WhileWaiting) -> None:
        """Those that a new or discarded session lacks behind a pooler."""
        installation = self._context.installation
        if installation.options is None:
            set_up_behind_pooler(session, installation.session_settings, while_waiting)

    def _tidy(self) -> None:
        now = monotonic()
        with self._lock:
            self._retire_idle(_MAX_IDLE)
            for times in (self._refused_at, self._wanted_at):
                for use in [use for use, at in times.items() if now - at > self._max_age]:
                    del times[use]

    # The rest, up to _connect, is called with the lock held.

    def _wait(self, use: Use) -> Session:
        asked_at = monotonic()
        self._waiting[use] += 1
        try:
            while not (session := self._pop(use)):
                failure = self._failures.get(use)
                if failure and failure.tried_at > asked_at:
                    raise Failed(f"never sent: {failure.error}")
                refused = _is_recent(self._refused_at, use)
                at_once = 1 if refused else min(self._waiting[use], _OPENING_AT_ONCE)
                if self._opening[use] < at_once:
                    self._start_opening(use)
                if refused:
                    self._wanted_at[use] = monotonic()
                    raise Busy(use.database or USUAL_LINE)
                self._changed.wait(_RECENT)
            return session
        finally:
            _one_less(self._waiting, use)

    def _owes_a_slot(self, now: float) -> bool:
        """Whether slots are short, and a use that has none wants one."""
        return now - self._short_at < _RECENT and any(
            _is_recent(self._wanted_at, use) and not self._open[use] for use in self._wanted_at
        )

    def _full(self) -> bool:
        return self._open.total() + self._opening.total() >= self._context.settings.workers

    def _pop(self, use: Use) -> Session | None:
        for index in reversed(range(len(self._idle))):
            if self._idle[index].use == use:
                return self._idle.pop(index).session
        return None

    def _retire_idle(self, longest: float) -> None:
        now = monotonic()
        for idle in [idle for idle in self._idle if now - idle.since >= longest]:
            self._idle.remove(idle)
            self._close(idle.use, idle.session)

    def _close(self, use: Use, session: Session) -> None:
        session.close()
        _one_less(self._open, use)

    def _start_opening(self, use: Use) -> None:
        if self._full() and self._idle:
            oldest = self._idle.pop(0)
            self._close(oldest.use, oldest.session)
        self._opening[use] += 1
        spawn("connect", self._connect, use)

    def _connect(self, use: Use) -> None:
        tried_at, session = monotonic(), None
        try:
            session = self._new_session(use)
        except (psycopg.Error, OSError, UnicodeError) as error:
            refusals = error.refusals if isinstance(error, CannotConnect) else ()
            no_slot = any(refusal.sqlstate == TooManyConnections.sqlstate for refusal in refusals)
            if no_slot or _POOLER_IS_FULL.search(str(error)):
                # Another database's own limit is no reason to hold back the jobs of this one.
                own_limit = use.database and any(r.routine == _DATABASE_LIMIT for r in refusals)
                self._refuse(use, str(error), ours_count=not own_limit)
                sleep(_RETRY_REFUSED)
            else:
                with self._lock:
                    self._failures[use] = _Failure(tried_at, str(error))
                    self._refused_at.pop(use, None)
        with self._lock:
            _one_less(self._opening, use)
            if session:
                self._failures.pop(use, None)
                self._refused_at.pop(use, None)
                self._open[use] += 1
                self._idle.append(_Idle(use, session, monotonic()))
            self._changed.notify_all()

    def _new_session(self, use: Use) -> Session:
        context = self._context
        options = context.installation.options
        if options is not None:  # as start-up options, they outlast DISCARD ALL
            for name, value in context.installation.session_settings.items():
                options += f" -c {name}={value}"
        session = Session(
            context.settings.database_url,
            f"scheduler {context.daemon} {use.purpose.name}",
            dbname=use.database,
            options=options,
            **context.installation.server,
        )
        try:
            while_waiting = self._while_kept_waiting(use)
            self.apply_settings(session, while_waiting)
            if use.purpose.set_up:
                use.purpose.set_up(session, while_waiting)
        except BaseException:
            session.close()
            raise
        return session

    def _while_kept_waiting(self, use: Use) -> WhileWaiting:
        """A pooler with no backend free lets a client in, then holds its first query."""
        since = monotonic()

        def while_waiting() -> None:
            if monotonic() - since > _POOLER_SILENCE:
                needed = use in self._waiting or _is_recent(self._wanted_at, use)
                self._refuse(use, "a new connection gets no answer", ours_count=True)
                if not needed:
                    raise psycopg.OperationalError("too many connections, and none is needed now")

        return while_waiting

    def _refuse(self, use: Use, reason: str, *, ours_count: bool) -> None:
        """`ours_count`: whether the limit is one that our other connections count towards."""
        with self._lock:
            now = self._refused_at[use] = monotonic()
            if use in self._waiting:
                self._wanted_at[use] = now
            if ours_count:
                self._short_at = now
            if self._owes_a_slot(now):
                self._retire_idle(_IDLE_IN_A_SHORTAGE)
            is_news, self._told_at = now - self._told_at > self._max_age, now
            self._changed.notify_all()
        if is_news:
            log.warning("out of connection slots, so firings wait: %s", one_line(reason))


def _is_recent(times: dict[Use, float], use: Use) -> bool:
    return monotonic() - times.get(use, -inf) < _RECENT


def _one_less(counter: Counter[Use], use: Use) -> None:
    counter[use] -= 1
    if not counter[use]:
        del counter[use]
