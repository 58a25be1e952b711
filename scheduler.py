"""When: the next occurrence of a schedule, the loop that claims what is due, and the thread pool.

`python scheduler.py` runs the daemon from environment settings.
"""

import gc
import os
import re
import secrets
import select
import signal
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import count
from math import floor, inf
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import Any, NoReturn

import psycopg
from croniter import CroniterBadDateError, croniter

from handlers import THREAD_PREFIX, Claim, Context, Firing, Handler, Lease, registry, spawn
from handlers.framework.log import Outage, Outcome, log, log_outcomes, start_logging
from jobs.durations import parse_duration
from jobs.errors import BadInput
from jobs.schedule import Cron, Every, Once, Pattern, read_schedule, refuse
from jobs.text import storable, text_of
from jobs.zones import clock_change, parse_zone, passes, wall_time
from sql import Unusable, conninfo
from sql.ledger import Ledger

VERSION = "0.1.0"

# Next occurrences. Instants are whole seconds since the epoch.

_EPOCH = datetime(1970, 1, 1)
_SECOND = timedelta(seconds=1)
_MOST_GAPS = 100  # ends the search of a schedule that only ever falls into clock changes
_MOST_DAYS = 20_000  # and that of a pattern whose further condition never holds


class Schedule:
    """A schedule in its zone. Not for use by two threads at once."""

    def __init__(self, text: str, timezone: str = "UTC") -> None:
        self.zone = parse_zone(timezone)
        self.form = read_schedule(text, self.zone)
        self._crons = {
            pattern: croniter(pattern.fields, 0, day_or=False, second_at_beginning=True)
            for pattern in (self.form.patterns if isinstance(self.form, Cron) else ())
        }

    def after(self, instant: float) -> int | None:
        """The first occurrence later than `instant`, if there is one."""
        instant, form = floor(instant), self.form
        if isinstance(form, Every):
            return instant - instant % form.seconds + form.seconds
        if isinstance(form, Once):
            return form.instant if form.instant > instant else None
        found = [self._search(form, start, instant) for start in self._starts(form, instant)]
        return min((at for at in found if at is not None), default=None)

    def first(self, instant: float) -> int:
        """As `after`, for a schedule that is being set: it must have an occurrence."""
        found = self.after(instant)
        if found is None and isinstance(self.form, Once):
            refuse("that instant is in the past", "name one to come")
        if found is None:
            refuse("it can never fire", "check the day of month, month and weekday")
        return found

    def latest(self, due: int, now: float) -> tuple[int, int | None]:
        """The last occurrence from `due` up to `now`, and the one after it.

        By bisection, so a month's outage costs a few dozen steps whatever the schedule.
        """
        bound = int(now)
        while (following := self.after(due)) is not None and following <= now:
            middle = (following + bound) // 2
            probe = self.after(middle)
            if probe is not None and probe <= now:
                due = probe
            else:
                due, bound = following, middle
        return due, following

    def _starts(self, cron: Cron, instant: int) -> list[datetime]:
        """The wall times after which to search."""
        zone, wall = self.zone, wall_time(instant, self.zone)
        shown = passes(wall, zone)
        if cron.follows_wall_clock and instant < shown.second:
            # The clock is about to go back, and earlier wall times will come again.
            return [wall, wall_time(clock_change(instant, shown.second, zone), zone) - _SECOND]
        if not cron.follows_wall_clock and instant > shown.first:
            # Nothing fires until the second pass is over.
            return [wall_time(clock_change(shown.first, instant, zone) - 1, zone)]
        return [wall]

    def _search(self, cron: Cron, start: datetime, instant: int) -> int | None:
        """croniter sees only wall time: given a zone, it mishandles clock changes."""
        for _ in range(_MOST_GAPS):
            matches = [self._match(pattern, start) for pattern in list(self._crons)]
            wall = min(filter(None, matches), default=None)
            if wall is None:
                break
            shown = passes(wall, self.zone)
            first, start = shown.first, wall
            if shown.in_gap:
                first = clock_change(shown.second, shown.first, self.zone)
                if cron.follows_wall_clock:
                    start = wall_time(first, self.zone) - _SECOND
                    continue
            if first > instant:
                return first
            if cron.follows_wall_clock and shown.second > instant:
                return shown.second
        return None

    def _match(self, pattern: Pattern, wall: datetime) -> datetime | None:
        """The pattern's first wall time after `wall`."""
        with suppress(CroniterBadDateError):
            for _ in range(_MOST_DAYS):
                found = self._crons[pattern].get_next(float, (wall - _EPOCH).total_seconds())
                wall = _EPOCH + timedelta(seconds=found)
                if not pattern.only_on or pattern.only_on(wall.date()):
                    return wall
                wall = wall.replace(hour=23, minute=59, second=59)
        del self._crons[pattern]  # 50 years were searched, which takes too long to do again
        return None


parse_schedule = lru_cache(maxsize=1024)(Schedule)


def plan(group: list[Any], now: float) -> dict[str, Any]:
    """What becomes of a group of locked jobs: the "claim" query's input, from a row of "due"."""
    jobs, text, timezone, at, request, pending, last_claimed = group
    if request:
        return {"jobs": jobs, "request": request}
    try:
        schedule = parse_schedule(text, timezone)
        if pending and isinstance(schedule.form, Once) and schedule.form.instant <= at:
            # It has no later occurrence to make up for this one, so the loss gets a record.
            lost = last_claimed is None or last_claimed < schedule.form.instant
            return {
                "jobs": jobs,
                "occurrence": schedule.form.instant if lost else None,
                "lapsed": True,
            }
        if pending:
            return {"jobs": jobs, "next_at": schedule.first(at)}
        occurrence, following = schedule.latest(at, now)
    except Exception as error:  # whatever a row holds, the other jobs go on
        reason = str(error) if isinstance(error, BadInput) else f"schedule: {error!r}"
        return {"jobs": jobs, "occurrence": now, "invalid": storable(reason)}
    due_since = at if occurrence != at else None
    return {"jobs": jobs, "occurrence": occurrence, "due_since": due_since, "next_at": following}


# Settings


@dataclass(frozen=True)
class Settings:
    env: Mapping[str, str]
    database_url: str
    workers: int
    drain: float
    retention: float
    log_format: str

    @classmethod
    def read(cls, env: Mapping[str, str]) -> "Settings":
        """From SCHEDULER_* variables; the command line passes its options as such."""

        def get(name: str, default: str) -> str:
            return env.get(f"SCHEDULER_{name}", "").strip() or default

        url, workers, drain = get("DATABASE_URL", ""), get("WORKERS", "32"), get("DRAIN", "30s")
        conninfo(url)
        if not re.fullmatch(r"[0-9]{1,4}", workers) or not 1 <= int(workers) <= 1000:
            raise BadInput("workers: must be a number from 1 to 1000")
        # No bare number here: 30, meant as days and read as seconds, would delete the history.
        retention = parse_duration("retention", get("RETENTION", "30d"))
        if retention < 1:
            raise BadInput("retention: must be 1s or more")
        if (log_format := get("LOG_FORMAT", "text")) not in ("text", "json"):
            raise BadInput("log-format: must be text or json")
        seconds = parse_duration("drain", drain + "s" * drain[-1].isdigit())
        return cls(env, url, int(workers), seconds, retention, log_format)


# The thread pool. Times are monotonic() unless they are said to be the database's.

SILENCE = 15.0  # a daemon that is silent for this long may be taken for dead
BATCH = 1000  # the most firings of one type in a claim
BATCH_BYTES = 4 << 20  # and the most payload
LINGER = 0.05  # how long an outcome may wait for others, to be stored with them
TICK = 0.02  # how often firings in hand are looked at
QUEUE_LIMIT = 0.1 - TICK  # a firing that finds no worker in this time is handed back
AHEAD = 0.25  # how early a handler is told of the next occurrence
RETRY = 0.25  # how often to ask for due jobs that someone else has locked


class Lane:
    """One handler, the firings it holds, and its threads if it blocks."""

    def __init__(self, handler: Handler, workers: int) -> None:
        self.handler = handler
        self.workers = workers
        self.held: set[Firing] = set()
        self.queue: SimpleQueue[Firing] = SimpleQueue()
        self.threads = 0
        self.finishes: deque[float] = deque(maxlen=BATCH)

    def room(self) -> int:
        """How many more firings could start promptly."""
        if not self.handler.accepting():
            return 0
        # Besides one per worker, as many as the pool has just finished in half the queue limit.
        horizon = monotonic() - QUEUE_LIMIT / 2
        while self.finishes and self.finishes[0] < horizon:
            self.finishes.popleft()
        limit = self.handler.capacity or self.workers + len(self.finishes)
        return max(0, min(BATCH, limit - len(self.held)))

    def hungry(self) -> bool:
        """Whether a claim is worth its round trips now, rather than a larger one in a moment."""
        return self.room() > 2 * self.queue.qsize()

    def start(self, firings: list[Firing]) -> None:
        if self.handler.capacity:
            self.handler.start(firings)
            return
        for firing in firings:
            firing.queued = True
            self.queue.put(firing)
        while self.threads < min(self.workers, len(self.held)):
            self.threads += 1
            spawn("worker", self._work)

    def _work(self) -> None:
        while True:
            firing = self.queue.get()
            firing.since, firing.queued = monotonic(), False
            if firing.status:
                continue
            try:
                firing.payload = firing.take_payload()
                firing.end("succeeded", None, self.handler.run(firing))
            except BaseException as error:  # even SystemExit fails only its own firing
                firing.fail(error)
            self.finishes.append(monotonic())


# The loop


class Clock:
    """The database's clock as seen from here, and how long the last heartbeat is good for."""

    def __init__(self) -> None:
        self.offset = 0.0  # the database's time, less monotonic()
        self.lease = Lease(inf)
        self.beat_at = 0.0
        self.trusted_from = 0.0  # from when the silence of others means something

    def set(self, asked_at: float, first_reading: float, last_reading: float) -> None:
        """After a heartbeat. The clock was read once after `asked_at`, and once before now."""
        now = monotonic()
        offset = min(max(self.offset, last_reading - now), first_reading - asked_at)
        stepped = self.offset and abs(offset - self.offset) > 1
        if lapsed := now >= self.lease.until:
            self.lease = Lease(0)
        if stepped or lapsed or self.trusted_from == inf:
            self.trusted_from = now + SILENCE
        self.offset = offset
        self.lease.until = asked_at + SILENCE * 2 / 3
        self.beat_at = asked_at + SILENCE / 5


class Chores:
    """Closes dead daemons' firings and prunes old ones, in small steps between the cycles."""

    def __init__(self, retention: float) -> None:
        self.retention = retention
        self.bury_at = self.prune_at = 0.0
        self.pruned_to = 0
        self.sweep_at = monotonic() + min(retention, 86400)

    def bury(self, ledger: Ledger, clock: Clock) -> list[Outcome]:
        now = monotonic()
        self.bury_at = now + SILENCE / 10
        found = ledger.run(drop_cancellations=(), silent_daemons=(now + clock.offset, SILENCE))
        if not (silent := found["silent_daemons"]) or now < clock.trusted_from:
            return []
        ledger.run(as_login=(), fence=(silent,))
        closed = ledger.run(bury=(silent, SILENCE))["bury"]
        return [Outcome(*row) for row in closed or ()]

    def prune(self, ledger: Ledger, *, busy: bool) -> None:
        began = monotonic()
        self.pruned_to, more = ledger.run(prune=(self.pruned_to, self.retention, BATCH))["prune"]
        now = monotonic()
        if more:  # it takes half of an idle loop's time, and a fifth of a busy one's
            self.prune_at = now + (now - began) * (4 if busy else 1)
            return
        self.prune_at = now + min(self.retention / 10, 60)
        if now >= self.sweep_at:  # from the start again, for those kept as a job's latest
            self.pruned_to, self.sweep_at = 0, now + min(self.retention, 86400)


class Loop:
    """The thread that talks to the database: it sleeps, stores outcomes, claims, and starts."""

    def __init__(self, daemon: "Daemon") -> None:
        self.daemon, self.id = daemon, daemon.id
        self.started = monotonic()
        self.clock = Clock()
        self.chores = Chores(daemon.settings.retention)
        self.outage = Outage("the database")
        self.bell, self.bell_push = socket.socketpair()
        self.rung = False
        # Filled by other threads: outcomes, and firings at work that have something to tell.
        self.ended: deque[Firing] = deque()
        self.noted: deque[Firing] = deque()
        self.unstored: list[Firing] = []
        self.returning: list[Firing] = []  # to hand back; one whose job is locked stays here
        self.notes: set[Firing] = set()
        self.links: dict[str, str | None] = {}  # as last stored
        self.in_doubt: float | None = None  # the database's time of a claim not seen to commit
        # What the last cycle left: the action types with something due, and their next occurrences
        # in the database's time.
        self.waiting: set[str] = set()
        self.next: dict[str, float] = {}
        self.prepared: dict[str, float] = {}
        self.pending = False
        self.retry_at = self.return_at = 0.0

    def wake(self) -> None:
        if not self.rung:
            self.rung = True
            self.bell_push.send(b"!")

    def report(self, firing: Firing) -> None:
        self.ended.append(firing)
        self.wake()

    def unrecorded(self) -> list[Firing]:
        lanes = (*self.daemon.lanes.values(), self.daemon.missing)
        return [*self.unstored, *self.returning, *(f for lane in lanes for f in list(lane.held))]

    def _done(self) -> bool:
        return self.daemon.drained and not self.unrecorded()

    def run(self) -> None:
        daemon = self.daemon
        while not self._done():
            daemon.turn()
            try:
                with closing(Ledger(daemon.settings.database_url, self.id, SILENCE)) as ledger:
                    self._serve(ledger)
            except Unusable as error:
                daemon.give_up(error)
                break
            except psycopg.Error as error:
                # At start-up each new cause is news: a wrong password after "refused", say.
                self.outage.began(str(error), retell=not daemon.context.installation)
                self.clock.trusted_from = inf
                was_connected, daemon.connected = daemon.connected, False
                sleep(0.05 if was_connected else 0.5)
        daemon.connected = False

    def _serve(self, ledger: Ledger) -> None:
        daemon, chores = self.daemon, self.chores
        if ledger.facts["superuser"] and not daemon.context.installation:
            log.warning("connected as a superuser, so every job runs as one; use an ordinary role")
        daemon.context.installation = ledger.facts["installation"]
        daemon.context.options = ledger.options
        ledger.run(as_login=(), end_own_session=(self.id,))
        self._close_own(ledger)
        # Before the first claim, or a daemon long dead would make its jobs overlap.
        daemon.tell(chores.bury(ledger, self.clock))
        self._cycle(ledger)
        daemon.connected = True
        self.outage.ended()
        while not self._done():
            daemon.turn()
            if self._sleep(ledger):
                self._cycle(ledger)
            self._prepare(ledger)
            now = monotonic()
            if now >= chores.bury_at:
                daemon.tell(chores.bury(ledger, self.clock))
            if now >= chores.prune_at:
                if min(self.next.values(), default=inf) - self.clock.offset < now + 0.03:
                    chores.prune_at = now + 0.03  # not at the cost of an occurrence's punctuality
                else:
                    chores.prune(ledger, busy=bool(self.waiting))
        ledger.run(sign_off=(self.id,))

    def _sleep(self, ledger: Ledger) -> bool:
        """Wait for something to do. Returns whether that is a cycle, rather than a chore."""
        poll = select.poll()
        poll.register(ledger.socket, select.POLLIN)
        poll.register(self.bell, select.POLLIN)
        while True:
            # With outcomes in hand it looks again shortly, and is not woken for each further one.
            self.rung = bool(self.unstored)
            self._collect()
            now = monotonic()
            cycle_at = self._next_cycle(now)
            chore_at = min(self.chores.bury_at, self.chores.prune_at, *self._to_prepare().values())
            if ledger.heard() or cycle_at <= now or self.daemon.drained:
                return True
            if chore_at <= now:
                return False
            longest = 0.002 if self.unstored else 0.1 if self.waiting else inf
            pause = min(cycle_at - now, chore_at - now, longest)
            if pause < 0.001:  # poll() counts in milliseconds, and may overshoot by a thousandth
                sleep(pause)
            elif self.bell.fileno() in dict(poll.poll(max(1, int(pause * 998)))):
                self.bell.recv(4096)

    def _collect(self) -> None:
        while self.ended:
            firing = self.ended.popleft()
            self.daemon.lane(firing.claim.action).held.discard(firing)
            if firing.handed_back:
                self.returning.append(firing)
                self.return_at = 0.0
            else:
                self.unstored.append(firing)
        while self.noted:
            self.notes.add(self.noted.popleft())

    def _next_cycle(self, now: float) -> float:
        daemon, times = self.daemon, [self.clock.beat_at]
        if self.notes or daemon.context.links != self.links:
            times.append(now)
        if self.returning:
            times.append(self.return_at)
        if self.unstored:
            times.append(self.unstored[0].ended + LINGER if daemon.busy() else now)
        if not daemon.stopping:
            times += [at - self.clock.offset for at in self.next.values()]
            if self.pending or any(daemon.lane(action).hungry() for action in self.waiting):
                times.append(self.retry_at)
        return min(times)

    def _cycle(self, ledger: Ledger) -> None:
        """One transaction in two round trips: beat, store outcomes, lock what is due; claim it."""
        daemon = self.daemon
        self._collect()
        steps = self._outcome_steps()
        actions = set() if daemon.stopping else {*daemon.lanes, *self.waiting, *self.next}
        rooms = {action: room for action in actions if (room := daemon.lane(action).room())}
        asked_at = monotonic()
        first = ledger.run(begin=(), beat=self._beat(), **steps, due=(rooms, BATCH, BATCH_BYTES))
        beat, now = first["beat"], first["beat"]["now"]
        if problem := ledger.problem(beat):
            daemon.give_up(problem)

        last: dict[str, tuple[Any, ...]] = {}
        if first.get("finish", 0) < len(self.unstored):
            last["correct"] = steps["finish"]
        if first["due"] and not daemon.stopping:
            plans, until = [], monotonic() + SILENCE / 30
            for group in first["due"]:
                plans.append(plan(group, now))
                if monotonic() > until:  # the rest are unlocked, for the next cycle
                    break
            last["claim"] = self.id, plans
        self.in_doubt = now
        second = ledger.run(**last, commit=(), outlook=(now,))
        self.in_doubt = None

        outlook, claimed = second["outlook"], second.get("claim", {})
        self.clock.set(asked_at, now, outlook["clock"])
        self._start(claimed.get("started") or [])
        self.waiting, self.next = set(outlook["waiting"]), outlook["next"]
        self.pending = bool(outlook["pending"])
        # What we asked for and did not get is locked by someone else: do not spin on it.
        locked = not first["due"] and (self.pending or self.waiting & rooms.keys())
        self.retry_at = asked_at + RETRY if locked else 0.0
        for firing in daemon.in_flight() if beat["cancel"] else ():
            if by := beat["cancel"].get(str(firing.id)):
                firing.cancel(f"operator {by}")
        self._stored(claimed.get("refused") or [])
        if self.returning:
            self._returned(*map(set, first["hand_back"]))

    def _beat(self) -> tuple[Any, ...]:
        self.links = self.daemon.context.links.copy()
        age = monotonic() - self.started
        return self.id, socket.gethostname(), os.getpid(), VERSION, age, self.links

    def _outcome_steps(self) -> dict[str, tuple[Any, ...]]:
        steps: dict[str, tuple[Any, ...]] = {}
        firings, offset = self.unstored, self.clock.offset
        if back := self.returning:
            steps["hand_back"] = self.id, [f.id for f in back], [f.job_name for f in back]
        if self.notes:
            notes = [{"id": f.id, "name": f.job_name, **f.note} for f in self.notes]
            steps["annotate"] = self.id, notes
        if firings:
            steps["finish"] = (
                self.id,
                [f.id for f in firings],
                [f.job_name for f in firings],
                [int((f.began + offset) * 1e6) if f.began else None for f in firings],
                [int((f.ended + offset) * 1e6) for f in firings],
                [f.status for f in firings],
                [f.error and storable(f.error) for f in firings],
                [f.detail and storable(f.detail) for f in firings],
            )
        return steps

    def _start(self, groups: list[list[Any]]) -> None:
        daemon, now, was_busy = self.daemon, monotonic(), self.daemon.busy()
        batches: dict[str, list[Firing]] = {}
        for action, occurrence, manual, timeout, grace, ids, names, payloads in groups:
            claim = Claim(
                action,
                occurrence,
                manual,
                float(timeout or daemon.lane(action).handler.timeout),
                occurrence + float(grace or inf) - self.clock.offset,
                self.clock.lease,
                self.report,
            )
            batches.setdefault(action, []).extend(
                [Firing(claim, i, n, p, now) for i, n, p in zip(ids, names, payloads, strict=True)]
            )
        for action, firings in batches.items():
            lane = daemon.lane(action)
            # Held first: either the main thread waits for them, or we see that it is stopping.
            lane.held.update(firings)
            if daemon.stopping:
                for firing in firings:
                    firing.withdraw("failed", "never started: its daemon stopped", hand_back=True)
            else:
                lane.start(firings)
        if batches and not was_busy:
            daemon.events.put("busy")

    def _stored(self, refused: list[list[Any]]) -> None:
        outcomes = [Outcome(*row) for row in refused]
        for f in self.unstored:
            claim, began = f.claim, f.began
            late = began + self.clock.offset - claim.instant if began else None
            took = f.ended - began if began else None
            outcomes.append(Outcome(f.id, f.job_name, claim.action, f.status, f.error, late, took))
        self.unstored, self.notes = [], set()
        self.daemon.tell(outcomes)

    def _returned(self, undone: set[int], locked: set[int]) -> None:
        """What could not be handed back gets a record, unless it is worth another try."""
        left = [f for f in self.returning if f.id not in undone]
        again = set() if self.daemon.drained else locked
        self.unstored += [f for f in left if f.id not in again]
        self.returning = [f for f in left if f.id in again]
        self.return_at = monotonic() + RETRY

    def _close_own(self, ledger: Ledger) -> None:
        """The beat comes first: it waits until a transaction that we lost has ended either way."""
        own, asked_at = (self.id, [f.id for f in self.unrecorded()], self.in_doubt), monotonic()
        now = ledger.run(begin=(), beat=self._beat(), close_own=own, commit=())["beat"]["now"]
        self.clock.set(asked_at, now, now)
        self.in_doubt = None

    def _to_prepare(self) -> dict[str, float]:
        return {
            action: at - self.clock.offset - AHEAD
            for action, at in self.next.items()
            if self.daemon.lane(action).handler.prepare and self.prepared.get(action) != at
        }

    def _prepare(self, ledger: Ledger) -> None:
        for action, at in self._to_prepare().items():
            lane = self.daemon.lane(action)
            if lane.handler.prepare and at <= monotonic():
                self.prepared[action] = self.next[action]
                lane.handler.prepare(ledger.run(upcoming=(action, lane.workers))["upcoming"] or [])


_UNCONFIRMED = "cancelled by {}, and not seen to stop"


class Daemon:
    """The main thread: it keeps time limits and stops the daemon, and never waits for a server."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.id = secrets.token_hex(6)
        self.loop = Loop(self)
        self.context = Context(
            self.id, settings.database_url, settings.workers, settings.env, self.loop.wake
        )
        handlers = registry.load(settings.env)
        self.lanes = {action: Lane(h, settings.workers) for action, h in handlers.items()}
        self.missing = Lane(registry.Missing(handlers), 0)
        # For the command line's metrics and service notifications; all are called by the loop.
        self.on_outcomes: list[Callable[[list[Outcome]], None]] = [log_outcomes]
        self.on_turn: list[Callable[[], None]] = []
        self.connected = self.stopping = self.drained = False
        self.exit_code = 0
        self.events: SimpleQueue[str] = SimpleQueue()

    def lane(self, action: str) -> Lane:
        return self.lanes.get(action, self.missing)

    def busy(self) -> bool:
        return any(lane.held for lane in self.lanes.values())

    def in_flight(self) -> list[Firing]:
        return [f for lane in self.lanes.values() for f in list(lane.held) if not f.status]

    def turn(self) -> None:
        for call in self.on_turn:
            call()

    def tell(self, outcomes: list[Outcome]) -> None:
        for call in self.on_outcomes if outcomes else ():
            call(outcomes)

    def give_up(self, reason: object) -> None:
        if not self.exit_code:
            log.critical("%s", reason)
            self.exit_code = 1
            if not self.stopping:  # a second "stop" would cut the drain short
                self.stopping = True
                self.events.put("stop")

    def run(self) -> int:
        """Work until stopped, and return the exit code. Threads may remain: end with `leave`."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.events.put("stop"))
        threading.excepthook = self._thread_died
        # A thread back from the network waits this long for the interpreter, at every call.
        sys.setswitchinterval(0.001)
        for lane in self.lanes.values():
            lane.handler.open(self.context)
        # Collections during a burst find nothing, so they go by the clock instead.
        gc.freeze()
        gc.set_threshold(20_000)
        seconds = count()
        self.context.chores.append(lambda: next(seconds) % 10 or gc.collect())
        log.info("daemon %s (version %s) performs %s", self.id, VERSION, ", ".join(self.lanes))
        loop = spawn("loop", self.loop.run)

        event = self._watch(inf)
        self.stopping = True
        if event == "stop":
            log.info("stopping; %d firings in flight", len(self.in_flight()))
            self._watch(self.settings.drain)
        for firing in self.in_flight():
            firing.cancel("shutdown")
        self._watch(3)
        for firing in self.in_flight():
            firing.end("unknown", _UNCONFIRMED.format(firing.cancelled))
        self.drained = True
        self.loop.wake()
        loop.join(3)
        for f in self.loop.unrecorded():
            log.error("%s: firing %d %s, which could not be stored", f.job_name, f.id, f.status)
        log.info("stopped")
        return self.exit_code

    def _watch(self, seconds: float) -> str:
        """Keep time limits until told to stop or, given `seconds`, until nothing is in flight."""
        deadline, chores_at = monotonic() + seconds, 0.0
        while (now := monotonic()) < deadline and (seconds == inf or self.in_flight()):
            for lane in self.lanes.values():
                for firing in [f for f in list(lane.held) if f.alarm <= now]:
                    self._look_at(firing, lane.handler, now)
            if now >= chores_at:
                chores_at = now + 1
                for chore in self.context.chores:
                    chore()
            with suppress(Empty):
                event = self.events.get(timeout=TICK if self.busy() else 1)
                if event in ("stop", "died"):
                    return event
        return ""

    def _look_at(self, firing: Firing, handler: Handler, now: float) -> None:
        if firing.queued:
            if now - firing.since > QUEUE_LIMIT:
                firing.withdraw("skipped", "no worker was free in time", hand_back=True)
            return
        deadline = firing.since + firing.claim.timeout
        firing.alarm = min(now + 0.25, deadline if deadline > now else inf)
        firing.withdraw_if_stale(now)
        if now >= deadline:
            firing.cancel("timeout")
        note = {}
        if firing.progress and now - firing.since > 0.2:
            note["detail"] = storable(text_of(firing.progress))
        if firing.cancelled and monotonic() - firing.cancelled_at >= handler.confirms_within:
            note["error"] = _UNCONFIRMED.format(firing.cancelled)
        if note != firing.note and not firing.status:
            firing.note = note
            self.loop.noted.append(firing)
            self.loop.wake()

    def _thread_died(self, death: threading.ExceptHookArgs) -> None:
        name = death.thread.name if death.thread else ""
        log.critical("thread %r died", name, exc_info=death.exc_value)
        if name.startswith(THREAD_PREFIX):
            self.exit_code = 1
            self.events.put("died")


def leave(code: int) -> NoReturn:
    """Exit at once: a stuck handler, or a thread that it started, must not hold the process."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(code)


def main() -> NoReturn:
    try:
        if sys.argv[1:] or os.environ.get("SCHEDULER_LOCAL") or os.environ.get("SCHEDULER_LISTEN"):
            raise BadInput("for options, --local and --listen, use `scheduler run`")
        settings = Settings.read(os.environ)
        start_logging(settings.log_format)
        leave(Daemon(settings).run())
    except BadInput as error:
        print(f"scheduler: {error}", file=sys.stderr)
        leave(2)


if __name__ == "__main__":
    main()
