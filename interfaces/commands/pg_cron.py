"""import-pg-cron: copies pg_cron's jobs, paused, and says how to cut over. pg_cron is only read."""

import re
import shlex
from collections import Counter, defaultdict

import psycopg

from interfaces.commands import definition, output
from interfaces.commands.command import (
    Args,
    Commands,
    Connection,
    Row,
    add_command,
    connect,
    database_url,
    environment,
    reach,
    rows,
)
from interfaces.commands.output import Styled
from jobs.errors import BadInput
from jobs.zones import parse_zone
from sql import Unusable

_THIS_HOST = re.compile(r"|localhost|127\.0\.0\.1|::1|/.*")
# What pg_cron reads to its end. It passes over the rest of a field, such as the #2 of fri#2.
_ITEM = re.compile(r"(\*|([0-9]+|[a-z]{3})-([0-9]+|[a-z]{3}))(/[0-9]+)?|[0-9]+|[a-z]{3}|\$")
_NAMES = {
    name: number
    for names, first in (
        ("sun mon tue wed thu fri sat", 0),
        ("jan feb mar apr may jun jul aug sep oct nov dec", 1),
    )
    for number, name in enumerate(names.split(), first)
}
# The fields that pg_cron has. Others may have been tuned since an earlier import.
_CARRIED = {"schedule", "timezone", "action", "payload"}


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


def misread(schedule: str) -> str | None:
    """How a schedule that pg_cron accepts would mean something else here, if it would."""
    fields = schedule.lower().split()
    if len(fields) > 5:
        return "pg_cron ignores what follows five fields, and here six start with seconds"
    for item in ",".join(fields).split(",") if len(fields) == 5 else ():
        if not (found := _ITEM.fullmatch(item)):
            return f"pg_cron reads only the start of {item!r}"
        if found[2] and _number(found[2]) > _number(found[3]):
            return f"in pg_cron the range {item!r} does not wrap around"
    return None


def _number(word: str) -> int:
    return int(word) if word.isdigit() else _NAMES.get(word, 0)


def _timezone(source: Connection, extension: Row, notes: list[str]) -> str:
    try:
        zone = rows(source, "pg_cron_timezone")[0]["timezone"]
    except psycopg.errors.InsufficientPrivilege:
        raise BadInput(
            "this role may not read cron.timezone; give its value with --timezone "
            "(GMT unless it was set), or name a superuser in --from"
        ) from None
    version = max([*map(int, re.findall(r"\d+", text))] for text in extension.values())
    if zone and version < [1, 5]:
        notes.append(
            f"cron.timezone is {zone}, but pg_cron before 1.5 ignores it and runs in UTC. "
            "So do these jobs, unless you give --timezone."
        )
        return "UTC"
    return "UTC" if not zone or zone.upper() == "GMT" else str(zone)


def _read_source(args: Args, notes: list[str]) -> tuple[Row, list[Row]]:
    url = database_url(args) if args.source is None else args.source
    with reach(url, "--from") as source:
        [about] = rows(source, "which_server")
        about["address"] = f"{source.info.host}:{source.info.port}"
        extension = rows(source, "pg_cron_extension")
        if not extension:
            raise BadInput(
                f"database {about['database']!r} has no pg_cron; "
                "name the one in cron.database_name with --from URL"
            )
        try:
            about |= rows(source, "pg_cron_access")[0]
            entries = rows(source, "pg_cron_jobs")
        except psycopg.errors.InsufficientPrivilege as error:
            remedy = "name a superuser, or a role that uses pg_cron, in --from URL"
            raise Unusable(f"{error.diag.message_primary}; {remedy}") from None
        about["timezone"] = args.timezone or _timezone(source, extension[0], notes)
    if about["hidden"]:
        notes.append(
            f"Row security shows {about['role']} only its own jobs, so there may be more. "
            "To see all, name a superuser in --from."
        )
    return about, entries


def _job(entry: Row, about: Row, daemon: Row, adopted: list[str]) -> definition.Job:
    job = definition.read(
        entry.get("jobname") or f"pg-cron-{entry['jobid']}",
        {
            "schedule": entry["schedule"],
            "timezone": about["timezone"],
            "action": "execute_sql",
            "payload": {"statement": entry["command"], "database": entry["database"]},
            "active": False,
            "description": f"From pg_cron job {entry['jobid']} of {entry['username']}"
            + about["elsewhere"],
        },
    )
    if (owner := entry["username"]) not in (daemon["role"], *adopted):
        job.faults.append(
            f"it runs as {owner}, but here would run as {daemon['role']}; "
            f"--adopt {shlex.quote(owner)} takes it"
        )
    if not _THIS_HOST.fullmatch(entry["nodename"]) or entry["nodeport"] != about["port"]:
        job.faults.append(f"it runs on another server, {entry['nodename']}:{entry['nodeport']}")
    elif entry["database"] not in daemon["databases"]:
        job.faults.append(f"{daemon['role']} cannot connect to a database {entry['database']!r}")
    if problem := misread(entry["schedule"]):
        job.faults.append(f"schedule {entry['schedule']!r}: {problem}")
        job.unreadable.add("schedule")
    return job


def _name(conn: Connection, jobs: list[definition.Job], entries: list[Row], role: str) -> set[str]:
    """Give each job its name here. Returns the names of those that were imported earlier."""
    copies = defaultdict(list)
    for copy in rows(conn, "imported_jobs", descriptions=[j.values["description"] for j in jobs]):
        copies[copy["description"]].append(copy)
    earlier = {}
    for job, entry in zip(jobs, entries, strict=True):
        # An id alone proves nothing: they start again when the extension is created again.
        usual = (job.name, f"{job.name}-{entry['jobid']}")
        for copy in copies[job.values["description"]]:
            if copy["name"] in usual or copy["statement"] == entry["command"]:
                earlier[entry["jobid"]] = copy["name"]
    # Each of pg_cron's users has names of its own.
    taken, uses = set(earlier.values()), Counter(job.name for job in jobs)
    for job, entry in zip(jobs, entries, strict=True):
        if job.name in taken or (uses[job.name] > 1 and entry["username"] != role):
            job.name += f"-{entry['jobid']}"
        job.name = job.values["name"] = earlier.get(entry["jobid"], job.name)
    return taken


def import_pg_cron(args: Args) -> None:
    notes: list[str] = []
    if args.timezone is not None:
        parse_zone(args.timezone)
    with connect(args) as conn:
        about, entries = _read_source(args, notes)
        [daemon] = rows(conn, "daemon_identity")
        same = rows(conn, "which_server")[0]["started_at"] == about["started_at"]
        if not same and not args.run_here:
            raise BadInput(
                f"pg_cron is on another server, {about['address']}, but its jobs would run on the "
                "scheduler's, against the databases there; if you are moving them, pass --run-here"
            )
        about["elsewhere"] = "" if same else f" on {about['address']}"
        for role in sorted({*args.adopt} - {entry["username"] for entry in entries}):
            notes.append(f"--adopt {role}: pg_cron shows no job of that role.")
        jobs = [_job(entry, about, daemon, args.adopt) for entry in entries]
        earlier = _name(conn, jobs, entries, daemon["role"])
        definition.Reviewer(conn, environment(args)).review(jobs)
        report = [
            _verdict(job, entry, job.name in earlier, notes)
            for job, entry in zip(jobs, entries, strict=True)
        ]
        if not args.dry_run:
            with conn.transaction():
                definition.write(conn, [job for job in jobs if not job.faults and not job.version])

    # A job that was off in pg_cron stays paused.
    live = [job for job in report if job["result"] != "left" and job["active_in_pg_cron"]]
    call = "alter_job({}, active := false)" if about["may_alter"] else "unschedule({})"
    resumed = [job["name"] for job in live]
    words = ["scheduler", "resume", *["--"] * any(n.startswith("-") for n in resumed), *resumed]
    cut_over = {
        "sql": [f"SELECT cron.{call.format(job['jobid'])};" for job in live],
        "command": shlex.join(words) if live else None,
    }
    if args.json:
        output.json({"jobs": report, "notes": notes, "cut_over": cut_over}, depth=2)
    else:
        _print(report, cut_over, about["database"] + about["elsewhere"], args.dry_run)
    if args.dry_run:
        notes.append("This was a dry run; nothing changed.")
    for note in notes:
        output.say(note)


def _verdict(job: definition.Job, entry: Row, earlier: bool, notes: list[str]) -> Row:
    differing = ", ".join(key for key in job.changes if key in _CARRIED)
    if earlier:
        job.faults.clear()
        if differing:
            notes.append(f"{job.name} differs from pg_cron's in {differing}, and stays as it is.")
    elif job.version and differing:
        job.faults.append("a different job of that name exists here; remove or rename one of them")
    return {
        "jobid": entry["jobid"],
        "name": job.name,
        "result": "left" if job.faults else "present" if job.version else "imported",
        "reasons": job.faults,
        "active_in_pg_cron": entry.get("active", True),
    }


def _print(report: list[Row], cut_over: Row, database: str, dry_run: bool) -> None:
    results = {
        "imported": Styled("would import" if dry_run else "imported, paused", "green"),
        "present": Styled("imported earlier"),
        "left": Styled("left", "yellow"),
    }
    for job in report:
        off = "" if job["active_in_pg_cron"] else ", inactive there"
        output.line(f"{job['name']} (pg_cron job {job['jobid']}{off}): ", results[job["result"]])
        for reason in job["reasons"]:
            output.line(f"  {reason}")
    if not report:
        output.say("pg_cron shows no jobs.")
    if cut_over["command"] and not dry_run:
        output.line()
        output.line(f"To cut over, first stop them in pg_cron, in database {database}:")
        for statement in cut_over["sql"]:
            output.line(f"  {statement}")
        output.line("Then start them here:")
        output.line(f"  {cut_over['command']}")
