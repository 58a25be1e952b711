"""`scheduler check`: the installation's health, in the manner of a Nagios plugin."""

import shlex
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import psycopg

import sql
from interfaces.commands import output
from interfaces.commands.command import Args, Commands, add_command, add_pattern, database_url
from interfaces.commands.connection import require_schema
from interfaces.commands.output import counted
from interfaces.commands.times import span
from interfaces.lookup import select_jobs
from jobs.durations import parse_duration
from jobs.errors import BadInput, Explained
from jobs.text import one_line
from sql import Unusable, schema
from sql.client import Client
from sql.store.health import (
    OVERDUE_SECONDS,
    FailingJob,
    Health,
    HealthStore,
    InvalidJob,
    OverdueJob,
    WarnedJob,
)
from sql.store.jobs import JobStore

VERDICTS = OK, WARNING, CRITICAL = "OK", "WARNING", "CRITICAL"  # in the order of their exit codes
_LISTED_JOBS = 10  # of each kind of problem
_TIME_LIMIT_SECONDS = 5


class Problem(NamedTuple):
    level: str
    kind: str  # a few words for the verdict
    problem: str
    remedy: str


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "check",
        check,
        "report health for monitoring: exit 0 fine, 1 warning, 2 critical",
        "scheduler check --overdue 5m",
        json=True,
    )
    add_pattern(parser)
    parser.add_argument(
        "--overdue", metavar="TIME", help="how long a due job may wait to start; default 1m"
    )


def check(args: Args) -> int:
    summary, problems = _examine(args)
    problems.sort(key=lambda problem: problem.level != CRITICAL)
    verdict = problems[0].level if problems else OK
    summary = ", ".join(dict.fromkeys(problem.kind for problem in problems)) or summary
    if args.json:
        listed = [problem._asdict() for problem in problems]
        output.json({"verdict": verdict, "summary": summary, "problems": listed}, depth=2)
    else:
        lines = [f"{p.level.lower()}: {p.problem}; {p.remedy}" for p in problems]
        for line in f"SCHEDULER {verdict}: {summary}", *lines:
            output.line(line.replace("|", "\\x7c"))  # Nagios takes what follows a | for figures
    return VERDICTS.index(verdict)


def _examine(args: Args) -> tuple[str, list[Problem]]:
    """A summary for when all is well, and the problems."""
    try:
        health = _read_health(args)
    except BadInput as error:
        return "", [_explained("cannot check", error)]
    except Unusable as error:
        return "", [_explained("wrong schema", error)]
    except psycopg.Error as error:
        return "", [_database_problem(error)]
    summary = f"{counted(len(health.daemons), 'live daemon')}, {counted(health.jobs, 'job')}"
    return summary, list(_problems(health))


def _read_health(args: Args) -> Health:
    overdue = parse_duration("overdue", args.overdue) if args.overdue else OVERDUE_SECONDS
    with closing(sql.connect(database_url(args), "scheduler check")) as conn:
        client = Client(conn)
        with client.time_limit(_TIME_LIMIT_SECONDS):
            require_schema(schema.installed(conn))
            jobs = select_jobs(JobStore(client), args.pattern)
            return HealthStore(client).read(jobs, listed=_LISTED_JOBS, overdue_seconds=overdue)


def _explained(kind: str, error: BadInput | Unusable) -> Problem:
    return Problem(CRITICAL, kind, error.cause, error.remedy or "see `scheduler check --help`")


def _database_problem(error: psycopg.Error) -> Problem:
    if error.diag.severity_nonlocalized != "ERROR":  # anything worse ends the session
        remedy = "start PostgreSQL, or correct SCHEDULER_DATABASE_URL"
        return Problem(CRITICAL, "database unreachable", one_line(error), remedy)
    remedy = "look for locks, and at its log"
    if isinstance(error, psycopg.errors.InsufficientPrivilege):
        remedy = "run `scheduler grant ROLE read`"
    problem = f"the database refused: {error.sqlstate}: {error.diag.message_primary}"
    return Problem(CRITICAL, "cannot check", problem, remedy)


def _problems(health: Health) -> Iterator[Problem]:
    if not health.daemons:
        remedy = "start the service or `scheduler run`, and read its log"
        yield Problem(CRITICAL, "no live daemon", "no daemon is alive, so nothing fires", remedy)
    elif all(daemon.draining for daemon in health.daemons):
        problem = "every live daemon is stopping, so jobs that are not known to be quick wait"
        remedy = "start another, or wait for the running firings or `scheduler cancel` them"
        yield Problem(WARNING, "draining", problem, remedy)
    for daemon in health.daemons:
        for server, cause in daemon.links.items():
            if cause:
                problem = f"daemon {daemon.id} on {daemon.host} has no {server}: {cause}"
                remedy = f"start {server}, or correct that daemon's settings for it"
                yield Problem(CRITICAL, f"{server} down", problem, remedy)
    yield from _of_jobs(CRITICAL, "overdue", health.overdue_count, map(_overdue, health.overdue))
    yield from _of_jobs(WARNING, "invalid", health.invalid_count, map(_invalid, health.invalid))
    yield from _of_jobs(WARNING, "troubled", health.failing_count, map(_failing, health.failing))
    yield from _of_jobs(WARNING, "with warnings", health.warned_count, map(_warned, health.warned))
    if health.is_copy:
        problem = "this database is a copy, and frozen so that no occurrence fires twice"
        remedy = "if its jobs are to fire here, adopt it with `scheduler thaw`"
        yield Problem(WARNING, "frozen copy", problem, remedy)
    elif health.frozen_seconds is not None:
        lasted = span(health.frozen_seconds)
        problem = f"frozen by {health.frozen_by} for {lasted}, so no occurrence fires"
        yield Problem(WARNING, "frozen", problem, "end it with `scheduler thaw`")


def _of_jobs(level: str, word: str, count: int, listed: Iterator[Explained]) -> Iterator[Problem]:
    kind = f"{counted(count, 'job')} {word}"
    for job in listed:
        yield Problem(level, kind, job.problem, job.remedy)
    if count > _LISTED_JOBS:
        more = count - _LISTED_JOBS
        yield Problem(level, kind, f"{more:,} more {word}", "see `scheduler status`")


def _overdue(job: OverdueJob) -> Explained:
    return Explained(
        f"job {shlex.quote(job.name)} has waited {span(job.seconds)} to start",
        "it needs a live daemon, a free worker, and no open transaction that changed the job",
    )


def _invalid(job: InvalidJob) -> Explained:
    name = shlex.quote(job.name)
    return Explained(f"job {name} is invalid ({job.reason})", f"correct it: scheduler edit {name}")


def _failing(job: FailingJob) -> Explained:
    name = shlex.quote(job.name)
    words = {"unknown": "has an unknown outcome", "skipped": "was skipped"}
    outcome = words.get(job.status or "", "failed")
    return Explained(
        f"the latest firing of job {name} {outcome}", f"see why: scheduler show {name}"
    )


def _warned(job: WarnedJob) -> Explained:
    name = shlex.quote(job.name)
    return Explained(
        f"the latest firing of job {name} succeeded with {counted(job.warnings, 'warning')}",
        "fix the cause, or silence them with settings.client_min_messages=error in its payload; "
        f"see them: scheduler show {name}",
    )
