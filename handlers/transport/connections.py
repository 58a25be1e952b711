"""The database connections that actions run on: opened on need, reused while young."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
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
_SLOW = 1.0  # no worker waits longer for a connection to open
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
    # Ends the session's application_name. One that writes our tables is listed in 80_guards.sql.
    name: str
    set_up: Callable[[Session, WhileWaiting], None] | None = None


class Use(NamedTuple):
    """What a connection is for. It serves nothing else for all its life."""

    purpose: Purpose
    database: str | None = None  # if not the scheduler's


@dataclass(slots=True, eq=False)
class _Idle:
    session: Session
    since: float


class _Failure(NamedTuple):
    error: str
    tried_at: float
    # Firings that had stopped waiting for a slow attempt must hear of its end too.
    stands_until: float


@dataclass(eq=False)
class _Supply:
    """The connections of one use."""

    use: Use
    idle: list[_Idle] = field(default_factory=list)  # the oldest first
    open: int = 0
    opening: int = 0
    waiting: int = 0  # threads
    opening_since: float = 0.0  # with no attempt ending
    refused_at: float = -inf
    wanted_at: float = -inf  # by a firing that was told to wait
    failure: _Failure | None = None

    def is_held_up(self, now: float) -> bool:
        slow = self.opening > 0 and now - self.opening_since > _SLOW
        return slow or now - self.refused_at < _RECENT

    def is_wanted(self, now: float) -> bool:
        return self.waiting > 0 or now - self.wanted_at < _RECENT

    def close(self, session: Session) -> None:
        session.close()
        self.open -= 1

    def retire_idle(self, since: float) -> None:
        while self.idle and self.idle[0].since <= since:
            self.close(self.idle.pop(0).session)


class _NotWanted(Exception):
    """Ends an attempt that a pooler keeps waiting."""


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
        self._supplies: dict[Use, _Supply] = {}
        self._waiting = 0  # threads, of all uses
        self._short_at = -inf  # the last refusal that closing one of ours could have prevented
        self._refused_at = -inf  # the last of any kind
        context.every_second.append(self._tidy)

    def take(self, use: Use) -> Session:
        """A sound connection. Raises Busy while none is to be had, or else Failed."""
        while True:
            with self._lock:
                supply = self._supply(use)
                if not supply.idle:
                    self._wait(supply)
                session = supply.idle.pop().session
            if session.is_sound():
                return session
            self.give(use, session, reusable=False)

    def give(self, use: Use, session: Session, *, reusable: bool) -> None:
        now = monotonic()
        with self._lock:
            supply = self._supplies[use]
            if reusable and now - session.opened_at < self._max_age and not self._owes_a_slot(now):
                supply.idle.append(_Idle(session, now))
            else:
                supply.close(session)
            if self._waiting > supply.waiting:
                self._changed.notify_all()
            elif supply.waiting:
                self._changed.notify()

    def warm(self, use: Use, wanted: int) -> None:
        """Have that many connections ready a moment from now, or one if slots have been short."""
        now = monotonic()
        with self._lock:
            supply = self._supply(use)
            ready: list[_Idle] = []
            while supply.idle and len(ready) < wanted:
                session = supply.idle.pop().session
                if now - session.opened_at < self._max_age - _NEARLY_RETIRED:
                    ready.append(_Idle(session, now))
                else:
                    supply.close(session)
            supply.idle += ready
            if now - max(supply.refused_at, self._short_at) < self._max_age:
                wanted = 1
            while len(ready) + supply.opening < wanted and not self._full():
                self._start_opening(supply)

    def restore_settings(self, session: Session, while_waiting: WhileWaiting) -> None:
        """Those that a new or discarded session lacks behind a pooler."""
        installation = self._context.installation
        if installation.options is None:
            set_up_behind_pooler(session, installation.session_settings, while_waiting)

    def _tidy(self) -> None:
        now = monotonic()
        with self._lock:
            for supply in list(self._supplies.values()):
                supply.retire_idle(since=now - _MAX_IDLE)
                in_use = supply.open or supply.opening or supply.is_wanted(now)
                if not in_use and now - supply.refused_at > self._max_age:
                    del self._supplies[supply.use]

    # The rest, up to _connect, is called with the lock held.

    def _supply(self, use: Use) -> _Supply:
        return self._supplies.get(use) or self._supplies.setdefault(use, _Supply(use))

    def _wait(self, supply: _Supply) -> None:
        """Until it has an idle connection."""
        asked_at = monotonic()
        supply.waiting += 1
        self._waiting += 1
        try:
            while not supply.idle:
                now, failure = monotonic(), supply.failure
                if failure and (failure.tried_at > asked_at or now < failure.stands_until):
                    raise Failed(f"never sent: {failure.error}")
                held_up = supply.is_held_up(now)
                if supply.opening < (1 if held_up else min(supply.waiting, _OPENING_AT_ONCE)):
                    self._start_opening(supply)
                if held_up:
                    supply.wanted_at = now
                    raise Busy(supply.use.database or USUAL_LINE)
                self._changed.wait(max(0, supply.opening_since + _SLOW - now))
        finally:
            supply.waiting -= 1
            self._waiting -= 1

    def _owes_a_slot(self, now: float) -> bool:
        """Whether slots are short, and a use that has none wants one."""
        return now - self._short_at < _RECENT and any(
            supply.is_wanted(now) and not supply.open for supply in self._supplies.values()
        )

    def _full(self) -> bool:
        total = sum(supply.open + supply.opening for supply in self._supplies.values())
        return total >= self._context.settings.workers

    def _start_opening(self, supply: _Supply) -> None:
        if self._full() and (spare := [each for each in self._supplies.values() if each.idle]):
            oldest = min(spare, key=lambda each: each.idle[0].since)
            oldest.close(oldest.idle.pop(0).session)
        spawn("connect", self._connect, supply)
        if not supply.opening:
            supply.opening_since = monotonic()
        supply.opening += 1

    def _connect(self, supply: _Supply) -> None:
        tried_at, session, failure = monotonic(), None, None
        try:
            session = self._new_session(supply)
        except _NotWanted:
            pass
        except (psycopg.Error, OSError, UnicodeError) as error:
            refusals = error.refusals if isinstance(error, CannotConnect) else ()
            no_slot = any(refusal.sqlstate == TooManyConnections.sqlstate for refusal in refusals)
            if no_slot or _POOLER_IS_FULL.search(str(error)):
                # Another database's own limit is no reason to hold back the jobs of this one.
                own_limit = any(refusal.routine == _DATABASE_LIMIT for refusal in refusals)
                self._refuse(supply, str(error), ours_count=not (supply.use.database and own_limit))
                sleep(_RETRY_REFUSED)
            else:
                now = monotonic()
                was_slow = now - tried_at > _SLOW
                failure = _Failure(str(error), tried_at, now + _RECENT if was_slow else 0)
        with self._lock:
            supply.opening -= 1
            supply.opening_since = monotonic()
            if session or failure:
                supply.failure, supply.refused_at = failure, -inf
            if session:
                supply.open += 1
                supply.idle.append(_Idle(session, monotonic()))
            self._changed.notify_all()

    def _new_session(self, supply: _Supply) -> Session:
        context, purpose = self._context, supply.use.purpose
        options = context.installation.options
        if options is not None:  # as start-up options, they outlast DISCARD ALL
            for name, value in context.installation.session_settings.items():
                options += f" -c {name}={value}"
        session = Session(
            context.settings.database_url,
            f"scheduler {context.daemon} {purpose.name}",
            dbname=supply.use.database,
            options=options,
            **context.installation.server,
        )
        try:
            while_waiting = self._while_kept_waiting(supply)
            self.restore_settings(session, while_waiting)
            if purpose.set_up:
                purpose.set_up(session, while_waiting)
        except BaseException:
            session.close()
            raise
        return session

    def _while_kept_waiting(self, supply: _Supply) -> WhileWaiting:
        """A pooler with no backend free lets a client in, then holds its first query."""
        since = monotonic()

        def while_waiting() -> None:
            if monotonic() - since > _SLOW:
                self._refuse(supply, "a new connection gets no answer", ours_count=True)
                if not supply.is_wanted(monotonic()):
                    raise _NotWanted

        return while_waiting

    def _refuse(self, supply: _Supply, reason: str, *, ours_count: bool) -> None:
        """`ours_count`: whether the limit is one that our other connections count towards."""
        with self._lock:
            now = monotonic()
            is_news = now - self._refused_at > self._max_age
            self._refused_at = supply.refused_at = now
            if ours_count:
                self._short_at = now
            if self._owes_a_slot(now):
                for each in self._supplies.values():
                    each.retire_idle(since=now - _IDLE_IN_A_SHORTAGE)
            self._changed.notify_all()
        if is_news:
            log.warning("out of connection slots, so firings wait: %s", one_line(reason))
