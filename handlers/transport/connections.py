"""The database connections that actions run on: opened on need, reused while young."""

import threading
from math import inf
from time import monotonic

import psycopg

from handlers import Busy, Context, Failed
from handlers.framework.log import log
from handlers.framework.threads import spawn
from handlers.transport import logins
from handlers.transport.logins import Shortage
from handlers.transport.supply import RECENT, SLOW, Failure, Idle, Supply, Use
from jobs.text import one_line
from sql.session import Session
from sql.steps import WhileWaiting

_MAX_IDLE = 3.0  # DROP DATABASE waits 5 s for an idle connection
_IDLE_IN_A_SHORTAGE = 0.05
_NEARLY_RETIRED = 2.0  # a connection with less to live is not kept for a coming firing
_OPENING_AT_ONCE = 4
_RETRY_REFUSED = 0.2
_LOOK_FOR_ROOM = 0.1  # an attempt that turns slow gives up its place with no signal


class _NotWanted(Exception):
    """Ends an attempt that is kept waiting, by a pooler or by our own loop."""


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
        self._supplies: dict[Use, Supply] = {}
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

    def take_idle(self, use: Use) -> Session | None:
        """As `take`, if that would not wait."""
        with self._lock:
            idle = self._supply(use).idle
            return idle.pop().session if idle and idle[-1].session.is_sound() else None

    def give(self, use: Use, session: Session, *, reusable: bool) -> None:
        now = monotonic()
        with self._lock:
            supply = self._supplies[use]
            young = now - session.opened_at < self._max_age
            if reusable and young and not self._owes_a_slot(now) and not self._is_surplus(supply):
                supply.idle.append(Idle(session, now))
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
            ready: list[Idle] = []
            while supply.idle and len(ready) < wanted:
                session = supply.idle.pop().session
                if now - session.opened_at < self._max_age - _NEARLY_RETIRED:
                    ready.append(Idle(session, now))
                else:
                    supply.close(session)
            supply.idle += ready
            if now - max(supply.refused_at, self._short_at) < self._max_age:
                wanted = 1
            elif use.login:  # few of its firings may run at once, and its login may be slow
                wanted = min(wanted, _OPENING_AT_ONCE)
            while len(ready) + supply.opening < wanted and self._room(now) > 0:
                self._start_opening(supply)

    def _tidy(self) -> None:
        now = monotonic()
        with self._lock:
            for supply in list(self._supplies.values()):
                supply.retire_idle(since=now - _MAX_IDLE)
                in_use = supply.open or supply.opening or supply.is_wanted(now)
                if not in_use and now - supply.refused_at > self._max_age:
                    del self._supplies[supply.use]

    # The rest, up to _connect, is called with the lock held.

    def _supply(self, use: Use) -> Supply:
        return self._supplies.get(use) or self._supplies.setdefault(use, Supply(use))

    def _wait(self, supply: Supply) -> None:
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
                wanted = 1 if held_up else min(supply.waiting, _OPENING_AT_ONCE)
                may_try = supply.opening < wanted and now - supply.refused_at > _RETRY_REFUSED
                if may_try and self._make_room(supply, now):
                    self._start_opening(supply)
                if held_up or (not supply.opening and now - asked_at > SLOW):
                    supply.wanted_at = now
                    raise Busy(supply.use.line)
                slow_in = max(0, supply.opening_since + SLOW - now)
                self._changed.wait(slow_in if supply.opening else _LOOK_FOR_ROOM)
        finally:
            supply.waiting -= 1
            self._waiting -= 1

    def _owes_a_slot(self, now: float) -> bool:
        """Whether slots are short, and a use that has none wants one."""
        return now - self._short_at < RECENT and any(
            supply.is_wanted(now) and not supply.open for supply in self._supplies.values()
        )

    def _for_workers(self) -> list[Supply]:
        return [supply for supply in self._supplies.values() if supply.use.purpose.for_workers]

    def _room(self, now: float) -> int:
        """Slow attempts have as many places again, so that they hold up no other use."""
        supplies, workers = self._for_workers(), self._context.settings.workers
        slow = sum(supply.opening for supply in supplies if supply.is_slow(now))
        taken = sum(supply.open + supply.opening for supply in supplies)
        return workers - taken + min(slow, workers)

    def _is_surplus(self, supply: Supply) -> bool:
        """Whether a slow attempt has since made one connection too many."""
        if len(self._supplies) == 1 or not supply.use.purpose.for_workers:
            return False
        return sum(each.open for each in self._for_workers()) > self._context.settings.workers

    def _make_room(self, supply: Supply, now: float) -> bool:
        """If need be by closing idle connections, but none that a thread is about to take."""
        while supply.use.purpose.for_workers and self._room(now) <= 0:
            spare = [each for each in self._for_workers() if len(each.idle) > each.waiting]
            if not spare:
                return False
            oldest = min(spare, key=lambda each: (each.is_wanted(now), each.idle[0].since))
            oldest.close(oldest.idle.pop(0).session)
        return True

    def _start_opening(self, supply: Supply) -> None:
        spawn("connect", self._connect, supply)
        if not supply.opening:
            supply.opening_since = monotonic()
        supply.opening += 1

    def _connect(self, supply: Supply) -> None:
        tried_at, session, failure = monotonic(), None, None
        try:
            session = self._new_session(supply)
        except _NotWanted:
            pass
        except (psycopg.Error, OSError, UnicodeError) as error:
            if shortage := logins.shortage(supply.use, error):
                self._refuse(supply, str(error), shortage)
            else:
                now, reason = monotonic(), logins.explain(supply.use, error)
                was_slow = now - tried_at > SLOW
                failure = Failure(reason, tried_at, now + RECENT if was_slow else 0)
        with self._lock:
            supply.opening -= 1
            supply.opening_since = monotonic()
            if session or failure:
                supply.failure, supply.refused_at = failure, -inf
            if session:
                supply.open += 1
                supply.idle.append(Idle(session, monotonic()))
            self._changed.notify_all()

    def _new_session(self, supply: Supply) -> Session:
        session = logins.log_in(self._context, supply.use)
        try:
            backend = logins.set_up(
                self._context, supply.use, session, self._while_kept_waiting(supply)
            )
            self._context.roster.enter(session, backend, self._while_wanted(supply))
        except BaseException:
            session.close()
            raise
        return session

    def _while_kept_waiting(self, supply: Supply) -> WhileWaiting:
        """A pooler with no backend free lets a client in, then holds its first query."""
        since, while_wanted = monotonic(), self._while_wanted(supply)
        shortage = Shortage.OF_ITS_ROLE if supply.use.login else Shortage.ANY

        def while_waiting() -> None:
            if monotonic() - since > SLOW:
                self._refuse(supply, "a new connection gets no answer", shortage)
                while_wanted()

        return while_waiting

    def _while_wanted(self, supply: Supply) -> WhileWaiting:
        since = monotonic()

        def while_waiting() -> None:
            if monotonic() - since > SLOW and not supply.is_wanted(monotonic()):
                raise _NotWanted

        return while_waiting

    def _refuse(self, supply: Supply, reason: str, shortage: Shortage) -> None:
        with self._lock:
            now = monotonic()
            is_news = now - self._refused_at > self._max_age
            self._refused_at = supply.refused_at = now
            if shortage is Shortage.ANY:
                self._short_at = now
            owed = self._owes_a_slot(now)
            for each in self._supplies.values():
                if owed or (shortage is Shortage.OF_ITS_ROLE and each.use.role == supply.use.role):
                    each.retire_idle(since=now - _IDLE_IN_A_SHORTAGE)
            self._changed.notify_all()
        if is_news:
            log.warning("out of connection slots, so firings wait: %s", one_line(reason))
