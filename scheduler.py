"""When: the next occurrence of a schedule, the loop that claims what is due, and the thread pool.

`python scheduler.py` runs the daemon from environment settings.
"""

import gc
import logging
import os
import secrets
import signal
import socket
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from math import ceil, floor, inf
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import NoReturn

import psycopg
from croniter import CroniterBadDateError, croniter

from handlers import BatchHandler, Busy, Handler, SteppedAction, registry
from handlers.framework.agenda import Agenda
from handlers.framework.batch_runner import BatchRunner
from handlers.framework.context import Context
from handlers.framework.firing import IN_FLIGHT, PREPARING, QUEUED, ClaimedFiring
from handlers.framework.lines import WaitingLines
from handlers.framework.log import Outage, log, log_outcomes, start_logging
from handlers.framework.messages import (
    Cancellations,
    Fatal,
    LinkState,
    MustWait,
    Prepared,
    Started,
    Stop,
    ToLoop,
    ToMain,
)
from handlers.framework.outbox import Outbox
from handlers.framework.runner import Runner
from handlers.framework.settings import Settings, read_switch
from handlers.framework.shared_thread import Move, SharedThread, Work
from handlers.framework.status import LoopStatus, Observer, Phase
from handlers.framework.threads import THREAD_PREFIX, Inbox, spawn
from handlers.framework.watch import QUEUE_LIMIT, Watch
from handlers.framework.worker_queue import WorkerQueue
from jobs.errors import BadInput
from jobs.schedule import (
    PACES,
    Cron,
    Every,
    Once,
    Pace,
    Pattern,
    Trouble,
    pace_of,
    read_schedule,
    refuse,
)
from jobs.text import detail_text, storable
from jobs.zones import clock_change, forget_zones, parse_zone, passes, wall_time
from sql import Unusable
from sql.clock import Clock, Intervals
from sql.foresight import Foresight
from sql.housekeeping import Housekeeping
from sql.session import Rejected
from sql.store.cycle import (
    DueGroup,
    Heartbeat,
    Note,
    OpenCycle,
    Outcome,
    Plan,
    StartedGroup,
    Upcoming,
    pace_of_line,
)
from sql.store.daemon import BATCH, Store

VERSION = "0.1.0"

# Next occurrences. Instants are whole seconds since the epoch.

_SECOND, _DAY = timedelta(seconds=1), timedelta(days=1)
_MOST_GAPS = 100  # ends the search of a schedule that only ever falls into clock changes
_MOST_DAYS = 20_000  # and that of a pattern whose further condition never holds


class Schedule:
    """A schedule in its zone."""

    def __init__(self, text: str, timezone: str = "UTC") -> None:
        self.zone = parse_zone(timezone)
        self.form = read_schedule(text, self.zone)
        self._patterns = self.form.patterns if isinstance(self.form, Cron) else ()

    def after(self, instant: float) -> int | None:
        """The first occurrence later than `instant`, if there is one."""
        instant, form = floor(instant), self.form
        if isinstance(form, Every):
            return instant - instant % form.seconds + form.seconds
        if isinstance(form, Trouble):
            return None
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
        """In wall time: given a zone, croniter mishandles clock changes."""
        for _ in range(_MOST_GAPS):
            wall = self._wall_time_after(cron, start)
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

    def _wall_time_after(self, cron: Cron, wall: datetime) -> datetime | None:
        today, later_today = wall.date(), cron.times.after(wall.time())
        day = self._first_day(today if later_today else today + _DAY)
        if later_today and day == today:
            return datetime.combine(today, later_today)
        return datetime.combine(day, cron.times.first()) if day else None

    def _first_day(self, earliest: date) -> date | None:
        found = {pattern: _first_day_of(pattern, earliest) for pattern in self._patterns}
        if None in found.values():  # 50 years were searched, which takes too long to do again
            self._patterns = tuple(pattern for pattern, day in found.items() if day)
        return min(filter(None, found.values()), default=None)


@lru_cache(maxsize=4096)  # croniter takes 0.1 ms, and most schedules share their days
def _first_day_of(pattern: Pattern, earliest: date) -> date | None:
    eve = datetime.combine(earliest - _DAY, datetime.min.time(), UTC).timestamp()
    midnights = croniter(f"0 0 {pattern.fields}", eve, day_or=False)
    with suppress(CroniterBadDateError):
        for _ in range(_MOST_DAYS):
            day = datetime.fromtimestamp(midnights.get_next(float), UTC).date()
            if not pattern.only_on or pattern.only_on(day):
                return day
    return None


parse_schedule = lru_cache(maxsize=1024)(Schedule)


def _forget_zones() -> None:
    forget_zones()
    parse_schedule.cache_clear()


def plan(group: DueGroup, now: float) -> Plan:
    """What becomes of a group of locked jobs. Raises OSError if their zone cannot be read now."""
    planned = _plan(group, now)
    if group.limited and "invalid" not in planned:
        planned["limited"] = True
    return planned


def _plan(group: DueGroup, now: float) -> Plan:
    if group.request:
        return Plan(jobs=group.jobs, request=group.request)
    try:
        schedule = parse_schedule(group.schedule, group.timezone)
        planned = _plan_by(schedule, group, now)
    except OSError:
        raise
    except Exception as error:  # whatever a row holds, the other jobs go on
        reason = str(error) if isinstance(error, BadInput) else f"schedule: {error!r}"
        return Plan(jobs=group.jobs, occurrence=now, invalid=storable(reason))
    if pace := pace_of(schedule.form):
        planned["pace"] = pace
    return planned


def _plan_by(schedule: Schedule, group: DueGroup, now: float) -> Plan:
    if isinstance(schedule.form, Trouble):
        # The database makes it due. It reports all up to now, however long it has waited.
        return Plan(jobs=group.jobs, occurrence=None if group.pending else floor(now))
    if group.pending:
        return _first_plan(group, schedule)
    occurrence, following = schedule.latest(group.at, now - group.delay)
    due_since = group.at if occurrence != group.at else None
    return Plan(jobs=group.jobs, occurrence=occurrence, due_since=due_since, next_at=following)


def _first_plan(group: DueGroup, schedule: Schedule) -> Plan:
    form = schedule.form
    if not isinstance(form, Once) or form.instant > group.at:
        return Plan(jobs=group.jobs, next_at=schedule.first(group.at))
    if group.last_claimed is not None and group.last_claimed >= form.instant:
        return Plan(jobs=group.jobs)
    # It has no later occurrence to make up for this one, so the loss gets a record.
    return Plan(jobs=group.jobs, occurrence=form.instant, lapsed=True)


# The thread pool. From here on, times are those of monotonic() unless they are the database's.

_WARM_UP_AHEAD = 0.25
_SAME_OCCURRENCE = 0.5  # they are whole seconds
# The queue is to hold this much work: enough to outlast a cycle, and not be handed back.
_QUEUED_WORK = QUEUE_LIMIT * 0.75


class WorkerPool(Runner):
    """Runs a blocking handler. The workers share only the queue; the rest is the loop's."""

    handler: Handler
    first_state = QUEUED

    def __init__(self, handler: Handler, size: int, tell_loop: Callable[[MustWait], None]) -> None:
        super().__init__(handler)
        self._size, self._tell_loop = size, tell_loop
        self._queue = WorkerQueue(size)
        self._shared_thread = SharedThread()
        self._held_at = dict.fromkeys(PACES, 0)
        self._workers = 0
        self._withdrawn = 0  # each may have left a worker in its handler's `prepare` for a while
        # Two batches: the next is claimed while the workers have one.
        self._finish_times = {pace: deque[float](maxlen=2 * BATCH) for pace in PACES}
        self._queued_work = _QUEUED_WORK
        self._warmed_up_at = -inf
        self._lines = WaitingLines(longest=size, retry=self._queue.put)

    def admit(
        self, group: StartedGroup, clock: Clock, tell_loop: Callable[[ClaimedFiring], None]
    ) -> list[ClaimedFiring]:
        self._held_at[Pace(group.pace)] += len(group.ids)
        # What finishes while a claim is under way is room too.
        self._queued_work = _QUEUED_WORK + min(clock.quickest_cycle, QUEUE_LIMIT)
        return super().admit(group, clock, tell_loop)

    def expect(self, paces: Collection[Pace]) -> None:
        self._queue.keep_workers_for(paces)

    def rooms(self, lines: Collection[str]) -> dict[str, int]:
        """The lines that are moving share the room."""
        moving = [line for line in lines if not self._lines.has(line)]
        return {line: ceil(self._room(line) / len(moving)) for line in moving}

    def worth_claiming(self, line: str) -> bool:
        """While more are queued, the workers have enough, and a later claim is larger."""
        queued = self._queue.length_for(pace_of_line(line))
        return not self._lines.has(line) and self._room(line) > queued

    def _room(self, line: str) -> int:
        """One per free worker, and as many as have just finished."""
        horizon = monotonic() - self._queued_work
        rooms, taken = {}, -len(self._lines)
        for pace, finish_times in self._finish_times.items():
            while finish_times and finish_times[0] < horizon:
                finish_times.popleft()
            taken += self._held_at[pace] - len(finish_times)
            rooms[pace] = self._queue.limits[pace] - taken
        return max(0, min(BATCH, *(rooms[pace] for pace in pace_of_line(line).and_faster())))

    def start(self, firings: list[ClaimedFiring]) -> None:
        self._queue.put(firings)
        while self._workers < min(self._size, len(self.held) + self._withdrawn):
            self._workers += 1
            spawn("worker", self._shared_thread.do, self._work())

    def release(self, firing: ClaimedFiring) -> None:
        self.held.discard(firing)
        self._held_at[firing.claim.pace] -= 1
        if firing.began_at:
            self._finish_times[firing.claim.pace].append(firing.ended_at)
        else:
            self._withdrawn += 1
        if self._lines.retry_at < inf:  # what it has let go of may be what some wait for
            self._lines.retry_first()

    def must_wait(self, firing: ClaimedFiring, line: str) -> None:
        self._lines.join(firing, line)

    def chore_at(self, next_occurrence: float) -> float:
        return min(self._lines.retry_at, self._warm_up_at(next_occurrence))

    def do_chores(self, next_occurrence: float, upcoming: Callable[[int], list[Upcoming]]) -> None:
        now = monotonic()
        if now >= self._lines.retry_at:
            self._lines.retry_first()
        if self.handler.warm_up and now >= self._warm_up_at(next_occurrence):
            self._warmed_up_at = now
            self.handler.warm_up(upcoming(self._size))

    def _warm_up_at(self, next_occurrence: float) -> float:
        if not self.handler.warm_up or next_occurrence < self._warmed_up_at + _SAME_OCCURRENCE:
            return inf
        return next_occurrence - _WARM_UP_AHEAD

    def _work(self) -> Work[NoReturn]:
        firing = None
        while True:
            yield Move.TO_OWN_THREAD
            following = self._queue.take(instead_of=firing, wait=True)
            while following:
                firing = following
                following = yield from self._perform(firing)

    def _perform(self, firing: ClaimedFiring) -> Work[ClaimedFiring | None]:
        """Returns this worker's next firing, if it has taken one."""
        following = None
        if not firing.take_up():
            return None
        try:
            action = yield from self.handler.prepare_in_steps(firing)
            try:
                firing.backend_pid = action.backend_pid
                began = firing.begin()
                result = (yield from action.perform()) if began else None
            finally:
                if action.looks_ahead:
                    following = self._queue.take(instead_of=firing, wait=False)
                # Before it ends, so that its job's next meets none of its locks.
                yield from _release(action, following)
            if began:
                firing.end("succeeded", None, detail_text(result))
        except BaseException as error:  # even SystemExit fails only its own firing
            if isinstance(error, Busy) and firing.state is PREPARING:
                self._tell_loop(MustWait(firing, error.line))
            else:
                firing.fail(error)
        return following


def _release(action: SteppedAction, following: ClaimedFiring | None) -> Work[None]:
    try:
        yield from action.release(following)
    except Exception:  # it says nothing about the action, so it stays out of the record
        log.exception("a handler could not let go of what its action needed")


# The loop

_RECONNECT_AT_ONCE, _RECONNECT_LATER = 0.05, 0.5
# With outcomes in hand the loop looks again this soon, and is not woken for each further one.
_LOOK_FOR_OUTCOMES = 0.002
# While something is due, for room that has come about with no message.
_LOOK_FOR_ROOM = 0.1


class Loop:
    """The thread that talks to the database: it sleeps, stores outcomes, claims, and starts."""

    def __init__(
        self,
        context: Context,
        handlers: Mapping[str, Handler | BatchHandler],
        observers: Sequence[Observer],
        inbox: Inbox[ToLoop],
        tell_main: Callable[[ToMain], None],
    ) -> None:
        self._context, self._observers = context, observers
        self._inbox, self._tell_main = inbox, tell_main
        settings = context.settings
        self._clock = Clock(settings.intervals)
        runners = {action: self._runner_for(handler) for action, handler in handlers.items()}
        self._blocking = [action for action in handlers if isinstance(handlers[action], Handler)]
        self._agenda = Agenda(runners, self._clock)
        self._foresight = Foresight(self._clock, plan)
        self._housekeeping = Housekeeping(
            self._clock, settings.intervals, _forget_zones, self._foresight
        )
        self._outbox = Outbox()
        self._zone_files = Outage("a time zone's file")
        self._phase = Phase.RUNNING  # as the main thread last told it
        self._links: dict[str, str | None] = {}
        self._claim_in_doubt: float | None = None  # the database's time of one not seen to commit

    def run(self) -> None:
        settings, outage = self._context.settings, Outage("the database")
        while not self._finished():
            self._tell_observers(connected=False)
            connected, starting = False, not self._clock.has_been_read()
            try:
                # A schema that goes away later is being restored, and a new one would spoil that.
                store = Store(
                    settings.database_url,
                    self._context.daemon,
                    self._context.roster,
                    settings.intervals,
                    self._blocking,
                    may_install=starting,
                )
                with closing(store):
                    self._sign_on(store)
                    connected = True
                    outage.ended()
                    self._serve(store)
            except Unusable as error:
                self._tell_main(Fatal(str(error)))
                return
            except psycopg.Error as error:
                if starting and error.sqlstate == psycopg.errors.InsufficientPrivilege.sqlstate:
                    self._tell_main(Fatal(f"{error}; connect as the schema's owner"))
                    return
                if isinstance(error, Rejected):
                    outage.began(str(error), retell=True, state="refuses the daemon's own queries")
                else:
                    # At start-up each new cause is news: a wrong password after "refused", say.
                    outage.began(str(error), retell=starting)
                self._clock.lost_touch()
                sleep(_RECONNECT_AT_ONCE if connected else _RECONNECT_LATER)
                self._read_inbox()

    def _sign_on(self, store: Store) -> None:
        if not self._clock.has_been_read():
            if store.installation.superuser:
                log.warning(
                    "connected as a superuser, so every job runs as one; use an ordinary role"
                )
            if retention := self._context.settings.retention:
                store.set_retention(retention)
        self._context.installation = store.installation
        asked_at, known_ids = monotonic(), [firing.id for firing in self._unrecorded()]
        now = store.sign_on(self._heartbeat(), known_ids, self._claim_in_doubt)
        self._claim_in_doubt = None
        if self._clock.beaten(asked_at, now, now):
            self._housekeeping.rewinding.request()
        # Before the first claim, or a daemon long dead would make its jobs overlap.
        self._report(self._housekeeping.close_dead_daemons(store))
        self._cycle(store)

    def _serve(self, store: Store) -> None:
        while not self._finished():
            self._tell_observers(connected=True)
            if self._sleep(store):
                self._cycle(store)
            self._agenda.do_chores(store)
            free_until, busy = self._agenda.next_occurrence(), self._agenda.anything_due()
            self._report(self._housekeeping.step(store, free_until=free_until, busy=busy))
        self._tell_observers(connected=True)  # an idle daemon stops between two turns
        store.sign_off()

    def _sleep(self, store: Store) -> bool:
        """Wait for something to do. Returns whether that is a cycle, rather than a chore."""
        while True:
            self._read_inbox()
            store_at = self._outbox.due_at(may_linger=self._agenda.outcomes_may_linger())
            cycle_at = min(self._clock.beat_at, store_at, self._agenda.claim_at(self._phase))
            chore_at = min(self._housekeeping.due_at(), self._agenda.chore_at())
            now = monotonic()
            if store.heard_of_change() or cycle_at <= now or self._context.roster.awaits_the_loop():
                return True
            if chore_at <= now:
                return False
            pause = min(cycle_at, chore_at) - now
            if self._outbox.ended:
                pause = min(pause, _LOOK_FOR_OUTCOMES)
            elif self._agenda.anything_due():
                pause = min(pause, _LOOK_FOR_ROOM)
            self._inbox.wait(pause, store.socket, for_messages=not self._outbox.ended)

    def _cycle(self, store: Store) -> None:
        """One transaction in two round trips: beat, store outcomes, lock what is due; claim it."""
        self._read_inbox()
        changes, rooms = self._outbox.changes(self._clock.offset), self._agenda.rooms(self._phase)
        asked_at = monotonic()
        cycle = store.open_cycle(self._heartbeat(), changes, rooms, self._clock.lead)
        if cycle.unusable:
            self._tell_main(Fatal(cycle.unusable))
        plans = self._plans(cycle)
        self._claim_in_doubt = cycle.now
        committed = store.commit_cycle(cycle, plans)
        self._claim_in_doubt = None

        stepped = self._clock.beaten(asked_at, cycle.now, committed.wakeups.clock)
        if stepped or any(group.ahead for group in cycle.due):
            self._housekeeping.rewinding.request()
        if committed.wakeups.alerts:
            self._housekeeping.gathering.request()
        self._outbox.committed(cycle, last_try=self._phase is Phase.STOPPED)
        got_any = bool(plans) or any(group.slow for group in cycle.due)
        self._agenda.update(committed.wakeups, rooms, cycle, asked_at, got_any)
        self._start(committed.started)
        self._foresight.expect(committed.wakeups.coming, busy=self._agenda.anything_due())
        self._clock.cycle_took(monotonic() - asked_at)
        if cycle.cancellations:
            self._tell_main(Cancellations(cycle.cancellations))
        self._report(committed.refused + changes.outcomes)

    def _plans(self, cycle: OpenCycle) -> list[Plan]:
        if cycle.unusable or not self._phase.claims:
            return []
        plans, until = [], monotonic() + self._context.settings.intervals.longest_planning
        for group in cycle.due:
            try:
                if not group.slow:
                    # An overdue job may still be running, and end before its next instant.
                    as_of = cycle.claiming_for if group.early else cycle.now
                    plans.append(self._foresight.plan(group, as_of))
            except OSError as error:  # out of file descriptors, say: its jobs stay due
                self._zone_files.began(str(error))
            if monotonic() > until:  # the rest are left for the next cycle
                break
        if plans and len(plans) == len(cycle.due):
            self._zone_files.ended()
        return plans

    def _start(self, groups: list[StartedGroup]) -> None:
        started: dict[str, list[ClaimedFiring]] = defaultdict(list)
        for group in groups:
            runner = self._agenda.runner(group.action)
            started[group.action] += runner.admit(group, self._clock, self._inbox.put)
        for action, firings in started.items():
            # In this order: either the main thread waits for them, or we see that it is stopping.
            self._tell_main(Started(firings))
            self._read_inbox()
            if self._phase.claims:
                self._agenda.runner(action).start(firings)
            else:
                for firing in firings:
                    firing.hand_back("failed", "never started: its daemon stopped")

    def _read_inbox(self) -> None:
        for message in self._inbox.take():
            match message:
                case ClaimedFiring():
                    self._agenda.runner(message.claim.action).release(message)
                    self._outbox.add(message)
                case MustWait(firing, line):
                    self._agenda.runner(firing.claim.action).must_wait(firing, line)
                case Prepared(action, by_line):
                    self._agenda.runner(action).prepared(by_line)
                case Note():
                    self._outbox.note(message)
                case LinkState(server, why_down) if self._links.get(server, "") != why_down:
                    self._links = self._links | {server: why_down}
                    self._clock.beat_now()
                case Phase():
                    self._phase = message
                    self._clock.beat_now()

    def _finished(self) -> bool:
        return self._phase is Phase.STOPPED and not self._unrecorded()

    def _unrecorded(self) -> list[ClaimedFiring]:
        return self._outbox.firings() + self._agenda.held()

    def _runner_for(self, handler: Handler | BatchHandler) -> Runner:
        if isinstance(handler, BatchHandler):
            return BatchRunner(handler, self._inbox.put)
        return WorkerPool(handler, self._context.settings.workers, self._inbox.put)

    def _heartbeat(self) -> Heartbeat:
        return Heartbeat(
            host=socket.gethostname(),
            pid=os.getpid(),
            version=VERSION,
            age=self._clock.age(),
            links=self._links,
            draining=self._phase is not Phase.RUNNING,
        )

    def _tell_observers(self, *, connected: bool) -> None:
        for observer in self._observers:
            in_flight = self._agenda.in_flight()
            observer.turned(LoopStatus(self._phase, connected, self._links, in_flight))

    def _report(self, outcomes: list[Outcome]) -> None:
        if outcomes:
            log_outcomes(outcomes)
            for observer in self._observers:
                observer.stored(outcomes)


# Start and stop

_CONFIRM_CANCELLATIONS = _STORE_THE_REST = 3.0
_LAST_WORDS = 2.0
# A thread back from the network waits this long for the interpreter, at every call.
_SWITCH_INTERVAL = 0.001
# Collections during a burst find nothing, so they go by the clock rather than by allocations.
_COLLECT_EVERY, _ALLOCATIONS_PER_COLLECTION = 10.0, 20_000


class Daemon:
    """The main thread: it keeps time limits and stops the daemon, and never waits for a server."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.handlers = registry.load(settings.env)
        self.phase = Phase.RUNNING
        self._exit_code = 0
        self._told_to_stop = False
        self._phase_began_at = self._drain_ends_at = inf
        self._awaited: list[ClaimedFiring] = []  # what a long drain waits for
        self._second_at = self._collect_at = 0.0
        self._inbox: SimpleQueue[ToMain] = SimpleQueue()
        self._loop_inbox: Inbox[ToLoop] = Inbox()
        self._context = Context(secrets.token_hex(6), settings, self._loop_inbox.put)
        self._watch = Watch(self._loop_inbox.put)

    def tell(self, message: ToMain) -> None:
        """From any thread, or a signal handler."""
        self._inbox.put(message)

    def run(self, observers: Sequence[Observer] = ()) -> int:
        """Work until stopped, and return the exit code. Threads may remain: end with `leave`."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            under_nohup = number is signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
            if not under_nohup:
                signal.signal(number, self._on_signal)
        threading.excepthook = self._thread_died
        sys.setswitchinterval(_SWITCH_INTERVAL)
        for handler in self.handlers.values():
            handler.open(self._context)
        for observer in observers:
            observer.open(self._context)
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        actions = ", ".join(self.handlers)
        log.info("daemon %s (version %s) performs %s", self._context.daemon, VERSION, actions)
        loop = Loop(self._context, self.handlers, observers, self._loop_inbox, self.tell)
        loop_thread = spawn("loop", loop.run)

        while self.phase is not Phase.STOPPED:
            self._turn()
        loop_thread.join(_STORE_THE_REST)
        for firing in self._watch.unrecorded():
            what = firing.job_name, firing.id, firing.status
            log.error("%s: firing %d %s, which could not be stored", *what)
        log.info("stopped")
        return self._exit_code

    def _turn(self) -> None:
        wake_at = min(self._watch.tick(), self._every_second())
        with suppress(Empty):
            self._receive(self._inbox.get(timeout=max(0, wake_at - monotonic())))
        # Not while there is a message: it may tell of firings that have just started.
        while self._inbox.empty() and (phase := self._next_phase()):
            self._enter(phase)

    def _receive(self, message: ToMain) -> None:
        match message:
            case Started(firings):
                self._watch.add(firings)
                if self.phase is Phase.CANCELLING:
                    self._watch.cancel_all("shutdown")
            case Cancellations(operators):
                self._watch.cancel_for_operators(operators)
            case Stop(insists):
                self._drain(cut_short=insists and self._told_to_stop)
                self._told_to_stop |= insists
            case Fatal(reason, drain):
                if not self._exit_code:
                    log.critical("%s", reason)
                self._exit_code = 1
                self._drain(cut_short=not drain)

    def _drain(self, *, cut_short: bool) -> None:
        if self.phase is Phase.RUNNING:
            self._drain_ends_at = monotonic() + self.settings.drain
            self._enter(Phase.DRAINING)
            # Only now is it true that no later claim will start.
            log.info("stopping; %d firings in flight", len(self._watch.in_flight()))
        if cut_short:
            self._drain_ends_at = 0.0

    def _next_phase(self) -> Phase | None:
        now = monotonic()
        lasted = now - self._phase_began_at
        match self.phase:
            case Phase.DRAINING | Phase.DRAINING_LONG if now >= self._drain_ends_at:
                return Phase.CANCELLING
            case Phase.DRAINING | Phase.CANCELLING if not self._watch.in_flight():
                return Phase.STOPPED
            case Phase.DRAINING if lasted >= self.settings.intervals.long_drain:
                return None if self._exit_code else Phase.DRAINING_LONG
            case Phase.DRAINING_LONG if all(f.state not in IN_FLIGHT for f in self._awaited):
                return Phase.DRAINING
            case Phase.CANCELLING if lasted >= _CONFIRM_CANCELLATIONS:
                return Phase.STOPPED
        return None

    def _enter(self, phase: Phase) -> None:
        if phase is Phase.DRAINING_LONG:
            log.info("still stopping; meanwhile firing the jobs that are known to be quick")
            self._awaited = self._watch.in_flight()
        elif phase is Phase.CANCELLING:
            self._watch.cancel_all("shutdown")
        elif phase is Phase.STOPPED:
            self._watch.give_up()
        self.phase, self._phase_began_at = phase, monotonic()
        self._loop_inbox.put(phase)

    def _every_second(self) -> float:
        """Do what is done once a second. Returns when that is next."""
        now = monotonic()
        if now >= self._second_at:
            self._second_at = now + 1
            for chore in self._context.every_second:
                chore()
        if now >= self._collect_at:
            self._collect_at = now + _COLLECT_EVERY
            gc.collect()
        return self._second_at

    def _on_signal(self, number: int, _: object) -> None:
        # A hang-up often comes twice, or beside SIGTERM, and must not cut the drain short.
        self.tell(Stop(insists=number != signal.SIGHUP))

    def _thread_died(self, death: threading.ExceptHookArgs) -> None:
        name = death.thread.name if death.thread else ""
        log.critical("thread %r died", name, exc_info=death.exc_value)
        if name.startswith(THREAD_PREFIX):
            self.tell(Fatal("the daemon cannot go on without that thread", drain=False))


def leave(code: int) -> NoReturn:
    """Exit at once: a stuck handler, or a thread that it started, must not hold the process."""

    def flush() -> None:
        logging.shutdown()
        with suppress(OSError, ValueError, AttributeError):  # it may be closed, or None
            sys.stdout.flush()

    spawn("exit", flush).join(_LAST_WORDS)  # a pipe that nobody reads must not hold it either
    os._exit(code)


def main(intervals: Intervals | None = None) -> NoReturn:
    try:
        needs_command = os.environ.get("SCHEDULER_LOCAL") or os.environ.get("SCHEDULER_LISTEN")
        if sys.argv[1:] or needs_command or read_switch(os.environ, "SCHEDULER_SERVE_NATS"):
            raise BadInput("for options, --local, --listen and --serve-nats, use `scheduler run`")
        settings = Settings.read(os.environ, intervals)
        start_logging(settings.log_format)
        leave(Daemon(settings).run())
    except BadInput as error:
        print(f"scheduler: {error}", file=sys.stderr)
        leave(2)


if __name__ == "__main__":
    main()
