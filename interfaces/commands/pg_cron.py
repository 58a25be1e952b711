"""import-pg-cron: copies pg_cron's jobs, paused, and says how to cut over. pg_cron is only read."""

import re
import shlex
from collections import Counter, defaultdict
from typing import NamedTuple

import psycopg

from interfaces import validation
from interfaces.commands import output
from interfaces.commands.command import (
    Args,
    Commands,
    add_command,
    database_url,
    environment,
    reach,
)
from interfaces.commands.connection import connect
from interfaces.commands.output import Styled
from interfaces.commands.pg_cron_schedules import misread
from jobs.drafts import Draft, read_draft
from jobs.errors import BadInput
from jobs.zones import parse_zone
from sql import Unusable
from sql.client import Client
from sql.store.pg_cron import CronAccess, CronJob, DaemonIdentity, Extension, PgCronStore, Server

_THIS_HOST = re.compile(r"|localhost|127\.0\.0\.1|::1|/.*")
_FIRST_WITH_TIMEZONE = [1, 5]  # of pg_cron's versions
# The fields that pg_cron has. Others may have been tuned since an earlier import.
_CARRIED = {"schedule", "timezone", "action", "payload"}


class Source(NamedTuple):
    """What pg_cron's database tells."""

    server: Server
    access: CronAccess
    timezone: str
    jobs: list[CronJob]


class ImportResult(NamedTuple):
    jobid: int
    name: str
    result: str  # imported, present or left
    reasons: list[str]
    active_in_pg_cron: bool


class CutOver(NamedTuple):
    sql: list[str]
    command: str | None


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "import-pg-cron",
        import_pg_cron,
        "copy pg_cron's jobs, paused, and print how to cut over",
        "scheduler import-pg-cron --from postgresql://postgres@localhost/postgres --dry-run",
        json=True,
    )
    parser.add_argument(
        "--from", dest="source", metavar="URL", help="pg_cron's database (the scheduler's)"
    )
    parser.add_argument("--dry-run", action="store_true", help="list the jobs and change nothing")
    parser.add_argument(
        "--adopt",
        metavar="ROLE",
        action="append",
        default=[],
        help="take this role's jobs too, to run with the daemon's privileges; may be repeated",
    )
    parser.add_argument("--timezone", metavar="ZONE", help="in place of cron.timezone")
    parser.add_argument(
        "--run-here",
        action="store_true",
        help="take the jobs of another server, to run on the scheduler's from now on",
    )


def import_pg_cron(args: Args) -> None:
    notes: list[str] = []
    if args.timezone is not None:
        parse_zone(args.timezone)
    with connect(args) as db:
        here = PgCronStore(db.client)
        source = _read_source(args, notes)
        daemon = here.daemon_identity()
        elsewhere = _elsewhere(source.server, here.server(), args.run_here)
        for role in sorted(set(args.adopt) - {job.username for job in source.jobs}):
            notes.append(f"--adopt {role}: pg_cron shows no job of that role.")
        drafts = [_draft(job, source.timezone, elsewhere) for job in source.jobs]
        pairs = list(zip(drafts, source.jobs, strict=True))
        for draft, job in pairs:
            _note_obstacles(draft, job, source.server, daemon, args.adopt)
        earlier = _give_names(here, pairs, daemon.role)
        validator = validation.Validator(db, environment(args))
        validator.validate(drafts, output.job_progress("checking"))
        verdicts = [_verdict(draft, job, draft.name in earlier, notes) for draft, job in pairs]
        if not args.dry_run:
            new = [draft for draft in drafts if not draft.faults and not draft.version]
            with db.transaction():
                validation.store(db.jobs, new, output.job_progress("writing"))

    cut_over = _cut_over(verdicts, source.access)
    if args.json:
        listed = [verdict._asdict() for verdict in verdicts]
        output.json({"jobs": listed, "notes": notes, "cut_over": cut_over._asdict()}, depth=2)
    else:
        _print(verdicts, cut_over, source.server.database + elsewhere, args.dry_run)
    if args.dry_run:
        notes.append("This was a dry run; nothing changed.")
    for note in notes:
        output.say(note)


def _read_source(args: Args, notes: list[str]) -> Source:
    url = database_url(args) if args.source is None else args.source
    with reach(url, "--from") as conn:
        cron = PgCronStore(Client(conn))
        server, extension = cron.server(), cron.extension()
        if not extension:
            raise BadInput(
                f"database {server.database!r} has no pg_cron",
                "name the one in cron.database_name with --from URL",
            )
        try:
            access, jobs = cron.access(), cron.jobs()
        except psycopg.errors.InsufficientPrivilege as error:
            remedy = "name a superuser, or a role that uses pg_cron, in --from URL"
            raise Unusable(str(error.diag.message_primary), remedy) from None
        timezone = args.timezone or _timezone(cron, extension, notes)
    if access.hidden:
        notes.append(
            f"Row security shows {access.role} only its own jobs, so there may be more. "
            "To see all, name a superuser in --from."
        )
    return Source(server, access, timezone, jobs)


def _timezone(cron: PgCronStore, extension: Extension, notes: list[str]) -> str:
    try:
        zone = cron.timezone()
    except psycopg.errors.InsufficientPrivilege:
        raise BadInput(
            "this role may not read cron.timezone",
            "give its value with --timezone (GMT unless it was set), or name a superuser in --from",
        ) from None
    version = max(_numbers(extension.installed_version), _numbers(extension.default_version))
    if zone and version < _FIRST_WITH_TIMEZONE:
        notes.append(
            f"cron.timezone is {zone}, but pg_cron before 1.5 ignores it and runs in UTC. "
            "So do these jobs, unless you give --timezone."
        )
        return "UTC"
    return "UTC" if not zone or zone.upper() == "GMT" else zone


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _elsewhere(source: Server, ours: Server, run_here: bool) -> str:
    """Words that name pg_cron's server, if it is not the scheduler's."""
    if source.started_at == ours.started_at:
        return ""
    if not run_here:
        raise BadInput(
            f"pg_cron is on another server, {source.address}, but its jobs would run on the "
            "scheduler's, against the databases there",
            "if you are moving them, pass --run-here",
        )
    return f" on {source.address}"


def _draft(job: CronJob, timezone: str, elsewhere: str) -> Draft:
    return read_draft(
        job.jobname or f"pg-cron-{job.jobid}",
        {
            "schedule": job.schedule,
            "timezone": timezone,
            "action": "execute_sql",
            "payload": {"statement": job.command, "database": job.database},
            "active": False,
            "description": f"From pg_cron job {job.jobid} of {job.username}{elsewhere}",
        },
    )


def _note_obstacles(
    draft: Draft, job: CronJob, server: Server, daemon: DaemonIdentity, adopted: list[str]
) -> None:
    """What would make the job do something else here than in pg_cron."""
    if job.username not in (daemon.role, *adopted):
        problem = f"it runs as {job.username}, but here would run as {daemon.role}"
        draft.faults.append(BadInput(problem, f"--adopt {shlex.quote(job.username)} takes it"))
    if not _THIS_HOST.fullmatch(job.nodename) or job.nodeport != server.port:
        draft.faults.append(BadInput(f"it runs on another server, {job.nodename}:{job.nodeport}"))
    elif job.database not in daemon.databases:
        draft.faults.append(
            BadInput(f"{daemon.role} cannot connect to a database {job.database!r}")
        )
    if difference := misread(job.schedule):
        draft.refuse("schedule", BadInput(f"schedule {job.schedule!r}: {difference}"))


def _give_names(here: PgCronStore, pairs: list[tuple[Draft, CronJob]], role: str) -> set[str]:
    """Give each draft its name here. Returns the names of those that were imported earlier."""
    copies = defaultdict(list)
    for copy in here.imported([draft.definition["description"] for draft, _ in pairs]):
        copies[copy.description].append(copy)
    earlier = {}
    for draft, job in pairs:
        # An id alone proves nothing: they start again when the extension is created again.
        usual = (draft.name, f"{draft.name}-{job.jobid}")
        for copy in copies[draft.definition["description"]]:
            if copy.name in usual or copy.statement == job.command:
                earlier[job.jobid] = copy.name
    # Each of pg_cron's users has names of its own.
    taken, uses = set(earlier.values()), Counter(draft.name for draft, _ in pairs)
    for draft, job in pairs:
        if job.jobid in earlier:
            draft.name = earlier[job.jobid]
        elif draft.name in taken or (uses[draft.name] > 1 and job.username != role):
            draft.name += f"-{job.jobid}"
    return taken


def _verdict(draft: Draft, job: CronJob, earlier: bool, notes: list[str]) -> ImportResult:
    differing = ", ".join(name for name in draft.changes if name in _CARRIED)
    if earlier:
        draft.faults.clear()
        if differing:
            notes.append(f"{draft.name} differs from pg_cron's in {differing}, and stays as it is.")
    elif draft.version and differing:
        problem = "a different job of that name exists here"
        draft.faults.append(BadInput(problem, "remove or rename one of them"))
    if draft.faults:
        result = "left"
    elif draft.version:
        result = "present"
    else:
        result = "imported"
    return ImportResult(
        jobid=job.jobid,
        name=draft.name,
        result=result,
        reasons=[str(fault) for fault in draft.faults],
        active_in_pg_cron=job.active,
    )


def _cut_over(verdicts: list[ImportResult], access: CronAccess) -> CutOver:
    # A job that was off in pg_cron stays paused.
    live = [job for job in verdicts if job.result != "left" and job.active_in_pg_cron]
    if not live:
        return CutOver(sql=[], command=None)
    call = "alter_job({}, active := false)" if access.may_alter else "unschedule({})"
    words = [job.name for job in live]
    if any(name.startswith("-") for name in words):
        words.insert(0, "--")
    return CutOver(
        sql=[f"SELECT cron.{call.format(job.jobid)};" for job in live],
        command=shlex.join(["scheduler", "resume", *words]),
    )


def _print(verdicts: list[ImportResult], cut_over: CutOver, database: str, dry_run: bool) -> None:
    results = {
        "imported": Styled("would import" if dry_run else "imported, paused", "green"),
        "present": Styled("imported earlier"),
        "left": Styled("left", "yellow"),
    }
    for job in verdicts:
        off = "" if job.active_in_pg_cron else ", inactive there"
        output.line(f"{job.name} (pg_cron job {job.jobid}{off}): ", results[job.result])
        for reason in job.reasons:
            output.line(f"  {reason}")
    if not verdicts:
        output.say("pg_cron shows no jobs.")
    if cut_over.command and not dry_run:
        output.line()
        output.line(f"To cut over, first stop them in pg_cron, in database {database}:")
        for statement in cut_over.sql:
            output.line(f"  {statement}")
        output.line("Then start them here:")
        output.line(f"  {cut_over.command}")
