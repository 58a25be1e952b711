"""The loop's own connection, with a method for each of its round trips."""

from collections.abc import Sequence
from contextlib import closing
from time import monotonic
from typing import Any, NamedTuple

import psycopg

from jobs.reports import News
from jobs.schedule import PACES, is_alert
from sql import QUERY_FILES, Unusable, schema
from sql.client import interval_text
from sql.clock import WORTH_WAITING, Intervals
from sql.roster import Backend, Roster
from sql.session import Query, Session, deadline
from sql.store import backends, statements
from sql.store.backends import Unwanted
from sql.store.cycle import (
    Changes,
    CommittedCycle,
    DueGroup,
    Heartbeat,
    Line,
    OpenCycle,
    Outcome,
    Plan,
    Room,
    StartedGroup,
    Timing,
    Upcoming,
    Wakeups,
)

# The most firings of one type in a claim, and the most payload.
BATCH = 1000
BATCH_BYTES = 4 << 20

# Where a draining daemon puts the jobs that it may not fire, for the next one.
SLOW_LINE = "\tslow"  # the tab keeps it apart from the lines that handlers name
_WORTH_FETCHING = 1 << 16  # bytes of a payload, to connect ahead for it
_OUTCOMES_PER_STEP = 500
_QUICK = "5 seconds"
_EVER = "-infinity"

_PREPARED = [
    name
    for file in ("claim", "outcomes", "liveness", "retention", "replanning", "alerts")
    for name in QUERY_FILES[f"{file}.sql"]
]
_SHARED_BACKENDS = Unusable(
    "the database is behind a pooler in transaction or statement mode, where the scheduler can "
    "neither hear of changes nor keep jobs' settings apart",
    "use session mode or connect directly",
)


class Installation(NamedTuple):
    """What the loop learns when it connects."""

    id: str
    superuser: bool
    role: str  # that the daemon logs in as
    database: str  # as the daemon names it when it connects
    # libpq's start-up options, for other connections to add to. None: a pooler, which takes none.
    options: str | None
    session_settings: dict[str, str]  # what each of the daemon's sessions is to have
    server: dict[str, str]  # libpq's parameters for the host that it has found to be the primary

    @property
    def is_pooled(self) -> bool:
        return self.options is None


class Pruned(NamedTuple):
    after_id: int
    more: bool


class AlertWork(NamedTuple):
    waits: bool  # perhaps only for another transaction
    more: bool  # that this daemon can go on with at once


class Swept(NamedTuple):
    last_name: str | None  # None once no job is left
    changed: int
    locked: bool  # whether some could not be changed


class Store:
    def __init__(
        self,
        url: str,
        daemon: str,
        roster: Roster,
        intervals: Intervals,
        blocking: list[str],
        *,
        may_install: bool,
    ) -> None:
        """Connect, and upgrade the schema or, if it may, install it.

        `blocking` are the action types that count towards a tenant's max_running.
        """
        self._daemon, self._timeout, self._blocking = daemon, intervals.silence, blocking
        self._roster = roster
        # No job is due before this. Searches skip the dead rows there, which a dump lets pile up.
        self._earliest = _EVER
        self._full_search_at, self._between_full_searches = 0.0, intervals.between_full_searches
        self._stored_backends: dict[Session, Backend] | None = None
        self._session = Session(url, f"scheduler {daemon} loop")
        self.socket = self._session.socket
        try:
            self.installation = self._set_up(url, intervals.lease, may_install)
        except BaseException:
            self._session.close()
            raise

    def close(self) -> None:
        self._session.close()
        self._roster.lost(self._session, self._backend)

    def heard_of_change(self) -> bool:
        """Since the last call. Raises if the connection is lost."""
        heard = self._session.was_notified()
        if heard:
            self._earliest = _EVER
        return heard

    def sign_on(
        self, heartbeat: Heartbeat, known_ids: list[int], claim_in_doubt: float | None
    ) -> float:
        """Tidy up after the connection before this one. Returns the database's time."""
        self._end_own_backends()
        # The beat comes first: it waits until a transaction that we lost has ended either way.
        beat, news = self._beat(heartbeat), Query("daemon_news", lead=0)
        close = self._query("close_forgotten", known_ids=known_ids, claim_in_doubt=claim_in_doubt)
        self._run(Query("begin"), beat, news, close, Query("commit"))
        return float(news.answer["now"])

    def sign_off(self) -> None:
        self._ask("sign_off")

    def open_cycle(
        self, heartbeat: Heartbeat, changes: Changes, rooms: list[Room], lead: float
    ) -> OpenCycle:
        """Begin a transaction: beat, store the changes, and lock what is due within `lead`."""
        if changes.hand_backs or monotonic() >= self._full_search_at:
            self._earliest, self._full_search_at = _EVER, monotonic() + self._between_full_searches
        if self._roster.awaits_the_loop():
            self._end_own_backends()
        beat, news = self._beat(heartbeat), Query("daemon_news", lead=lead)
        hand_back = self._query("hand_back", firings=_objects(changes.hand_backs))
        finish = self._outcomes("finish", changes.outcomes)
        lock_due = Query(
            "lock_due",
            rooms=_objects(rooms),
            earliest=self._earliest,
            lead=lead,
            blocking=self._blocking,
            most_pending=BATCH,
            most_bytes=BATCH_BYTES,
            slack=WORTH_WAITING,
            quick_within=_QUICK if heartbeat.draining else None,
        )
        queries = [Query("begin"), beat, news]
        if changes.hand_backs:
            queries.append(hand_back)
        if changes.notes:
            queries.append(self._query("annotate", notes=_objects(changes.notes)))
        if changes.outcomes:
            queries.append(finish)
        self._run(*queries, lock_due)

        if beat.answer:  # the row is new
            self._stored_backends = None
        cancellations = news.answer["cancellations"] or {}
        handed_back = hand_back.answer or {"undone": [], "locked": []}
        return OpenCycle(
            now=news.answer["now"],
            claiming_for=news.answer["claiming_for"],
            unusable=self._why_unusable(news.answer),
            cancellations={int(firing): by for firing, by in cancellations.items()},
            due=[DueGroup(**row) for row in lock_due.answer["due"] + lock_due.answer["pending"]],
            places=lock_due.answer["places"],
            undone=set(handed_back["undone"]),
            locked=set(handed_back["locked"]),
            to_correct=[] if finish.answer == len(changes.outcomes) else changes.outcomes,
        )

    def commit_cycle(self, cycle: OpenCycle, plans: list[Plan]) -> CommittedCycle:
        """Claim as planned, and commit. Locked jobs that have no plan are left as they were."""
        claim = self._query(
            "claim", plans=plans, blocking=self._blocking, claiming_for=cycle.claiming_for
        )
        alerts = self._locked_alerts(cycle)
        take_changes = self._query("take_changes", alerts=alerts)
        wakeups = Query("next_wakeups", claiming_for=cycle.claiming_for, earliest=self._earliest)
        queries = []
        # Read after the heartbeat, so that none of them had been closed by its time.
        roster = self._roster.current()
        if changed := roster != self._stored_backends:
            queries.append(self._query("store_backends", backends=_objects(list(roster.values()))))
        if cycle.to_correct:
            queries.append(self._outcomes("correct", cycle.to_correct))
        if slow := [group for group in cycle.due if group.slow]:
            queries.append(Query("set_aside", groups=_objects(slow), line=SLOW_LINE))
        if plans:
            if limited := [plan for plan in plans if plan.get("limited")]:
                offer = {"blocking": self._blocking, "places": cycle.places}
                queries.append(Query("take_places", plans=limited, **offer))
            queries.append(claim)
            if alerts:
                queries.append(take_changes)
        self._run(*queries, Query("commit"), wakeups)
        self._earliest = wakeups.answer.pop("earliest") or _EVER
        if changed:
            self._stored_backends = roster
            self._roster.stored(roster)
        claimed = claim.answer or {"started": [], "refused": []}
        news = {int(id): News(**row) for id, row in (take_changes.answer or {}).items()}
        return CommittedCycle(
            started=[StartedGroup(**row, news=news) for row in claimed["started"]],
            refused=[Outcome(**row) for row in claimed["refused"]],
            wakeups=_wakeups(**wakeups.answer),
        )

    def upcoming_payloads(self, action: str, most: int) -> list[Upcoming]:
        rows = self._ask(
            "upcoming_payloads",
            action=action,
            most=most,
            largest=_WORTH_FETCHING,
            paces=PACES,
            earliest=self._earliest,
        )
        return [Upcoming(**row) for row in rows]

    def timings_due_at(self, instant: float, lines: list[Line], most: int) -> list[Timing]:
        rows = self._ask("timings_due_at", instant=instant, lines=_objects(lines), most=most)
        return [Timing(**row) for row in rows]

    def gather_changes(self, delay: float, spacing: float) -> AlertWork:
        gather = Query("gather_changes", page_size=_OUTCOMES_PER_STEP, delay=delay, spacing=spacing)
        left = Query("alert_work")
        self._run(gather, left)
        return AlertWork(left.answer["waits"], more=gather.answer and left.answer["more"])

    def drop_cancellations(self) -> None:
        self._ask("drop_cancellations")

    def silent_daemons(self, expected_now: float, silence: float) -> list[str]:
        return list(self._ask("silent_daemons", expected_now=expected_now, silence=silence))

    def close_dead_daemons(self, silent: list[str], silence: float) -> list[Outcome]:
        """Returns the firings that this has closed."""
        rows = self._ask("backends_of_silent_daemons", daemons=silent, silence=silence)
        unwanted = [Unwanted(**row | {"backend": Backend(**row["backend"])}) for row in rows]
        at_work = _objects(backends.end(self._session, unwanted, self._timeout))
        closed = self._ask("close_dead_daemons", daemons=silent, silence=silence, at_work=at_work)
        return [Outcome(**row) for row in closed]

    def rewind_jobs(self, after_name: str, page_size: int) -> Swept:
        page = {"after_name": after_name, "page_size": page_size}
        return Swept(**self._ask("rewind_jobs", slack=WORTH_WAITING, **page))

    def rezone_jobs(self, after_name: str, page_size: int) -> Swept:
        return Swept(**self._ask("rezone_jobs", after_name=after_name, page_size=page_size))

    def note_zones(self, dated: float) -> bool:
        """Whether these rules are newer than those that the jobs were planned with."""
        return bool(self._ask("note_zones", dated=dated))

    def set_retention(self, seconds: float) -> None:
        self._ask("set_retention", retention=interval_text(seconds))

    def retention(self) -> float:
        return float(self._ask("retention"))

    def prune_fired_early(self) -> None:
        self._ask("prune_fired_early")

    def prune(self, after_id: int, retention: float) -> Pruned:
        page = {"retention": retention, "page_size": BATCH}
        pruned = Pruned(**self._ask("prune", after_id=after_id, **page))
        removed = self._ask("remove_done_jobs", **page)
        return pruned._replace(more=pruned.more or removed == BATCH)

    def _set_up(self, url: str, lease: float, may_install: bool) -> Installation:
        session = self._session
        self._backend_pid = self._ask("backend_pid")
        # A pooler tells its client a made-up process id.
        pooled = self._backend_pid != session.backend_pid
        if pooled:
            self._refuse_shared_backends(url)
        try:
            version = schema.installed(session.conn)
        except schema.WithoutRows as error:  # worth waiting, since a restore may be under way
            raise psycopg.OperationalError(str(error)) from None
        if not may_install and not version:
            raise psycopg.OperationalError(
                "the schema is gone; restore it, or run `scheduler init`"
            )
        schema.migrate(session.conn)
        session.set_up_for_bookkeeping(lease, deadline(self._timeout))
        session.prepare(_PREPARED, deadline(self._timeout))
        installation = Query("installation")
        self._run(Query("loop_session"), Query("listen"), session.marking(), installation)
        self._backend = backends.identify(session, deadline(self._timeout), marked=True)
        info = session.conn.info
        return Installation(
            **installation.answer,
            database=info.dbname,
            options=None if pooled else info.options,
            session_settings=statements.check_for_lost_client(session),
            server={
                "host": info.host,
                "hostaddr": info.hostaddr,
                "port": str(info.port),
                "target_session_attrs": "any",
            },
        )

    def _refuse_shared_backends(self, url: str) -> None:
        """Behind a pooler, two clients must each keep a backend of their own.

        The uneven order defeats a pooler that happens to deal its backends out in turn.
        """
        ours = self._session
        with closing(Session(url, ours.name)) as other:
            backends = {ours: {self._backend_pid}, other: set()}
            for session in (other, other, ours, other, ours, ours):
                backends[session].add(session.ask(Query("backend_pid"), deadline(self._timeout)))
        if len(backends[ours]) > 1 or len(backends[other]) > 1 or backends[ours] == backends[other]:
            raise _SHARED_BACKENDS

    def _locked_alerts(self, cycle: OpenCycle) -> list[str]:
        """Their names. Only a cycle that has any pays for this round trip."""
        jobs = [group.jobs for group in cycle.due if is_alert(group.schedule)]
        return list(self._ask("locked_names", jobs=jobs)) if jobs else []

    def _end_own_backends(self) -> None:
        to_end = self._roster.to_end()
        unwanted = [Unwanted(backend, even_at_work=True) for backend in to_end.values()]
        backends.end(self._session, unwanted, self._timeout)
        self._roster.ended(to_end)

    def _why_unusable(self, news: dict[str, Any]) -> str | None:
        if news["backend_pid"] != self._backend_pid:
            return str(_SHARED_BACKENDS)
        problem = schema.too_new(news["schema_version"])
        return str(problem) if problem else None

    def _beat(self, heartbeat: Heartbeat) -> Query:
        return self._query("beat", **heartbeat._asdict(), loop_backend=self._backend._asdict())

    def _outcomes(self, query: str, outcomes: list[Outcome]) -> Query:
        """One array per column: a large batch is quicker to write and to read that way."""
        return self._query(
            query,
            ids=[outcome.id for outcome in outcomes],
            job_names=[outcome.job_name for outcome in outcomes],
            starts=[outcome.started_us for outcome in outcomes],
            ends=[outcome.ended_us for outcome in outcomes],
            statuses=[outcome.status for outcome in outcomes],
            errors=[outcome.error for outcome in outcomes],
            details=[outcome.detail for outcome in outcomes],
            warnings={each.id: each.warnings for each in outcomes if each.warnings} or None,
        )

    def _query(self, name: str, /, **parameters: object) -> Query:
        return Query(name, daemon=self._daemon, **parameters)

    def _ask(self, name: str, /, **parameters: object) -> Any:
        return self._session.ask(self._query(name, **parameters), deadline(self._timeout))

    def _run(self, *queries: Query) -> None:
        self._session.run(queries, deadline(self._timeout))


def _wakeups(due: list[Any], full: list[Any], coming: list[Any], **plain: Any) -> Wakeups:
    return Wakeups(
        due=[Line(**row) for row in due],
        full=[Line(**row) for row in full],
        coming={Line(row["action"], row["line"]): row["at"] for row in coming},
        **plain,
    )


def _objects(rows: Sequence[NamedTuple]) -> list[dict[str, object]]:
    return [row._asdict() for row in rows]
