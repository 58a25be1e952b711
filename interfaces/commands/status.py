"""`scheduler status`: how the jobs are, at a glance."""

import shutil
import textwrap
from collections.abc import Iterator
from itertools import groupby

from interfaces.commands import output, records
from interfaces.commands.command import Args, Commands, add_command, add_limit, add_pattern
from interfaces.commands.connection import connect, poll
from interfaces.commands.output import Styled, Text, counted
from interfaces.commands.times import relative, when
from interfaces.lookup import select_jobs
from jobs.selection import Selection
from sql.store.database import Database
from sql.store.status import JobCounts, JobSummary, Situation

NO_DAEMON = "No daemon is alive, so nothing fires. Start one with `scheduler run`."
_ALL_DRAINING = "Every daemon is stopping, so jobs that are not known to be quick wait."
_COPY = "This database is a copy, and frozen until `scheduler thaw` adopts it."
MARKS = {
    "succeeded": ".",
    records.WARNED: "w",
    "failed": "F",
    "unknown": "?",
    "skipped": "s",
    "running": ">",
}
_STATE_COLOURS = {"paused": "yellow", "invalid": "red", "done": "dim", "waiting": "cyan"}
_OUTCOMES_SHOWN = 20
_REFRESH_SECONDS = 2
_LINES_AROUND_TABLE = 8


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "status",
        status,
        "list the jobs and their last outcomes, troubled ones first",
        "scheduler status 'billing/*' --watch",
        json=True,
    )
    add_pattern(parser)
    parser.add_argument("--watch", action="store_true", help="refresh every two seconds")
    add_limit(parser)


def print_hindrances(situation: Situation) -> None:
    for hindrance in hindrances(situation):
        output.line(hindrance)


def hindrances(situation: Situation) -> Iterator[Styled]:
    """Why scheduled jobs do not fire."""
    if not situation.daemons:
        yield Styled(NO_DAEMON, "red")
    elif situation.draining == situation.daemons:
        yield Styled(_ALL_DRAINING, "yellow")
    if situation.is_copy:
        yield Styled(_COPY, "red")
    elif situation.frozen_at:
        since = f"{situation.frozen_by} since {when(situation.frozen_at, brief=True)}"
        yield Styled(f"Frozen by {since}, until `scheduler thaw`.", "red")


def painted_state(state: str) -> Styled:
    return Styled(state, _STATE_COLOURS.get(state, ""))


def status(args: Args) -> None:
    with connect(args) as db:
        selection = select_jobs(db.jobs, args.pattern)
        if args.watch:
            poll(
                args,
                db,
                lambda db: _report(args, db, selection),
                every=_REFRESH_SECONDS,
                endless=True,
            )
        else:
            _report(args, db, selection)


def _report(args: Args, db: Database, selection: Selection) -> None:
    redraw = args.watch and output.is_terminal() and not args.json
    limit = args.limit
    if redraw:
        room = max(1, shutil.get_terminal_size().lines - _LINES_AROUND_TABLE)
        limit = min(limit or room, room)
    situation, counts = db.status.situation(selection), db.status.counts(selection)
    jobs = db.status.summaries(selection, limit=limit, outcomes=_OUTCOMES_SHOWN)
    if redraw:
        output.clear()
    if args.json:
        listed = [job._asdict() for job in jobs]
        report = {**situation._asdict(), **counts._asdict(), "jobs": listed}
        output.json(report, depth=0 if args.watch else 2)
    else:
        _print(situation, counts, jobs)
    if len(jobs) == limit and limit < counts.total:
        more = "" if redraw else "; -n N or --all shows more"
        output.say(f"These are {limit:,} of {counts.total:,} jobs{more}.")


def _print(situation: Situation, counts: JobCounts, jobs: list[JobSummary]) -> None:
    print_hindrances(situation)
    warned = f", {counts.warned:,} with warnings" if counts.warned else ""
    draining = f", {situation.draining:,} draining" if situation.draining else ""
    output.line(
        f"{counted(counts.total, 'job')}, {counts.troubled:,} troubled{warned}, "
        f"{situation.running:,} running; {counted(situation.daemons, 'daemon')}{draining}"
    )
    if not jobs:
        output.say("Define one with `scheduler add` or `scheduler apply`.")
        return
    output.table(
        ("job", "state", "schedule", "next", f"last {_OUTCOMES_SHOWN}", "last"),
        [_cells(job, frozen=bool(situation.frozen_at)) for job in jobs],
        drop=("schedule", "last"),
        cut=("job", "schedule"),
    )
    if output.is_terminal() and any(job.outcomes for job in jobs):
        legend = "  ".join(f"{mark} {kind}" for kind, mark in MARKS.items())
        for line in textwrap.wrap(f"{legend}  (newest last)", shutil.get_terminal_size().columns):
            output.line(Styled(line, "dim"))


def _cells(job: JobSummary, *, frozen: bool) -> list[Text]:
    upcoming = when(job.next_at, job.timezone, brief=output.is_terminal())
    last = []
    if job.last_status and job.last_at:
        outcome = records.outcome(job.last_status, job.last_warnings)
        last = [outcome, Styled(f" {relative(job.last_at)}")]
    return [
        job.name,
        painted_state(job.state),
        job.schedule,
        "frozen" if frozen and upcoming else upcoming,
        _marks(job),
        last,
    ]


def _marks(job: JobSummary) -> list[Styled]:
    """A run of equal outcomes is painted in one piece."""
    return [
        records.painted(kind, "".join(MARKS.get(each, "?") for each in run))
        for kind, run in groupby(map(records.kind_of, job.outcomes, job.warnings))
    ]
