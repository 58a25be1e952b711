"""Jobs in git: apply and export."""

import gc
import time
from fnmatch import fnmatchcase
from functools import cache

from interfaces.commands import definition, jobs_file, output
from interfaces.commands.command import (
    Args,
    Commands,
    Connection,
    Row,
    add_command,
    add_unchecked,
    connect,
    environment,
    rows,
)
from interfaces.commands.output import Styled
from jobs.errors import BadInput
from scheduler import parse_schedule


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "apply",
        apply,
        "make the jobs match a TOML or JSON file, all or nothing",
        "scheduler apply jobs.toml --prune 'reports.*' --dry-run",
        json=True,
    )
    parser.add_argument("file", metavar="FILE", help="- reads standard input")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and change nothing")
    parser.add_argument(
        "--prune",
        metavar="GLOB",
        action="append",
        default=[],
        help="remove the jobs that match and are not in the file; may be repeated",
    )
    add_unchecked(parser)
    add_command(
        commands,
        "export",
        export,
        "print every job as a JSON jobs file",
        "scheduler export > jobs.json",
        json=True,
    )


def _pruned(conn: Connection, globs: list[str], kept: set[str]) -> list[str]:
    names = rows(conn, "job_names")[0]["names"] if globs else []
    return [n for n in names if n not in kept and any(fnmatchcase(n, glob) for glob in globs)]


def apply(args: Args) -> None:
    gc.disable()  # all that it builds lives until the exit
    jobs = jobs_file.load(args.file)
    with connect(args) as conn, conn.transaction():
        definition.Reviewer(conn, environment(args), args.unchecked).review(jobs)
        if faults := [f"job {job.name[:200]!r}: {fault}" for job in jobs for fault in job.faults]:
            output.say(*faults)
            raise BadInput(f"{args.file}: {output.counted(len(faults), 'fault')}; nothing changed")
        added = [job.name for job in jobs if not job.version]
        changed = {job.name: job.changes for job in jobs if job.version and job.changes}
        unchanged = [job.name for job in jobs if not job.changes]
        removed = _pruned(conn, args.prune, {job.name for job in jobs})
        if not args.dry_run:
            definition.write(conn, jobs)
            if removed:
                rows(conn, "remove_jobs", names=removed)

    if args.json:
        plan = {"added": added, "modified": changed, "removed": removed, "unchanged": unchanged}
        output.json({"changed": len(unchanged) < len(jobs) + len(removed), **plan})
    else:
        for name in added:
            output.line(Styled(f"+ {name}", "green"))
        for name, fields in changed.items():
            output.line(Styled(f"~ {name}", "yellow"), f": {', '.join(fields)}")
        for name in removed:
            output.line(Styled(f"- {name}", "red"))
        output.line(
            f"{len(added)} added, {len(changed)} changed, {len(removed)} removed, "
            f"{len(unchanged)} unchanged"
        )
    if args.dry_run:
        output.say("This was a dry run; nothing changed.")


def _exported(job: Row) -> Row:
    # With `active` true in the file, applying it would resume a job that was paused since.
    unsaid = {"active": True, "timeout": "none", "description": None}
    fields = definition.written(job)
    return {k: v for k, v in fields.items() if k not in unsaid or v != unsaid[k]}


def export(args: Args) -> None:
    with connect(args) as conn:
        jobs = rows(conn, "stored_jobs", name=None)
    output.json({"jobs": {job["name"]: _exported(job) for job in jobs}}, depth=4)
    refusal = cache(_refusal)  # many jobs share a schedule
    for job in jobs:
        if why := refusal(job["schedule"], job["timezone"]):
            output.say(f"Take job {job['name']!r} out before applying this elsewhere: {why}")


def _refusal(schedule: str, zone: str) -> str | None:
    try:
        parse_schedule(schedule, zone).first(time.time())
    except BadInput as error:
        return str(error)
    return None
