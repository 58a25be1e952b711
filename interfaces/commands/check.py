"""`scheduler check`: the installation's health, in the manner of a Nagios plugin."""

import shlex
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import psycopg

from interfaces.commands import output
from interfaces.commands.command import Args, Commands, add_command, database_url, require_schema
from interfaces.commands.output import counted
from interfaces.commands.times import span
from jobs.durations import parse_duration
from jobs.errors import BadInput
from sql import Unusable
from sql.session import Rejected, Session, patience

VERDICTS = OK, WARNING, CRITICAL = "OK", "WARNING", "CRITICAL"  # in the order of their exit codes
OVERDUE = 60.0
LISTED = 10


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
    parser.add_argument(
        "--overdue", metavar="TIME", help="how long a due job may wait to start; default 1m"
    )


def ask(session: Session, seconds: float, **queries: tuple[Any, ...]) -> list[Any]:
    """The answers to named queries. Gives up on a server that is slow, locked or hung."""
    text = session.query("health_limits", int(seconds * 1000))
    text += b"".join(session.query(name, *values) for name, values in queries.items())
    return [session.parse(answer) for answer in session.run(text, patience(seconds + 1))[1:]]


def check(args: Args) -> int:
    summary, problems = _examine(args)
    problems.sort(key=lambda problem: problem.level != CRITICAL)
    verdict = problems[0].level if problems else OK
    summary = ", ".join(dict.fromkeys(problem.kind for problem in problems)) or summary
    if args.json:
        listed = [problem._asdict() for problem in problems]
        output.json({"verdict": verdict, "summary": summary, "problems": listed}, 2)
    else:
        lines = [f"{p.level.lower()}: {p.problem}; {p.remedy}" for p in problems]
        for line in f"SCHEDULER {verdict}: {summary}", *lines:
            output.line(line.replace("|", "\\x7c"))  # Nagios takes what follows a | for figures
    return VERDICTS.index(verdict)


def _examine(args: Args) -> tuple[str, list[Problem]]:
    try:
        overdue = parse_duration("overdue", args.overdue) if args.overdue else OVERDUE
        with closing(Session(database_url(args), "scheduler check")) as session:
            require_schema(_schema_version(session))
            (health,) = ask(session, 5, health=(overdue, LISTED))
    except BadInput as error:
        problem = Problem(CRITICAL, "cannot check", *_split(error))
    except Unusable as error:
        problem = Problem(CRITICAL, "wrong schema", *_split(error))
    except Rejected as error:
        denied = str(error).startswith("42501")
        remedy = "run `scheduler grant ROLE read`" if denied else "look for locks, and at its log"
        problem = Problem(CRITICAL, "cannot check", f"the database refused: {error}", remedy)
    except psycopg.Error as error:
        cause = " ".join(str(error).split())
        remedy = "start PostgreSQL, or correct SCHEDULER_DATABASE_URL"
        problem = Problem(CRITICAL, "database unreachable", cause, remedy)
    else:
        daemons = counted(len(health["daemons"]), "live daemon")
        return f"{daemons}, {counted(health['jobs'], 'job')}", list(_problems(health))
    return "", [problem]


def _schema_version(session: Session) -> int:
    try:
        return int(ask(session, 5, schema_version=())[0])
    except Rejected as error:
        if not str(error).startswith("42P01"):  # no such table
            raise
        return 0


def _split(error: Exception) -> tuple[str, str]:
    """Our own errors read "cause; remedy"."""
    problem, _, remedy = str(error).partition("; ")
    return problem, remedy or "see `scheduler check --help`"


def _problems(health: dict[str, Any]) -> Iterator[Problem]:
    if not health["daemons"]:
        remedy = "start the service or `scheduler run`, and read its log"
        yield Problem(CRITICAL, "no live daemon", "no daemon is alive, so nothing fires", remedy)
    for daemon in health["daemons"]:
        for server, cause in daemon["links"].items():
            if cause:
                problem = f"daemon {daemon['id']} on {daemon['host']} has no {server}: {cause}"
                remedy = f"start {server}, or correct that daemon's settings for it"
                yield Problem(CRITICAL, f"{server} down", problem, remedy)
    for kind, count in health["counts"].items():
        word = "troubled" if kind == "failing" else kind  # "failing" is the metric's name
        level, words = CRITICAL if kind == "overdue" else WARNING, f"{counted(count, 'job')} {word}"
        for job in health[kind]:
            yield Problem(level, words, *_describe(kind, job))
        if more := count - len(health[kind]):
            yield Problem(level, words, f"{more:,} more {word}", "see `scheduler status`")
    if frozen := health["frozen"]:
        problem = f"frozen by {frozen['by']} for {span(frozen['seconds'])}, so no occurrence fires"
        yield Problem(WARNING, "frozen", problem, "end it with `scheduler thaw`")


def _describe(kind: str, job: dict[str, Any]) -> tuple[str, str]:
    name = shlex.quote(job["name"])
    if kind == "overdue":
        return (
            f"job {name} has waited {span(job['seconds'])} to start",
            "it needs a live daemon, a free worker, and no open transaction that changed the job",
        )
    if kind == "invalid":
        return f"job {name} is invalid ({job['reason']})", f"correct it: scheduler edit {name}"
    words = {"unknown": "has an unknown outcome", "skipped": "was skipped"}
    outcome = words.get(job["status"], "failed")
    return f"the latest firing of job {name} {outcome}", f"see why: scheduler show {name}"
