"""`scheduler export`: jobs as a jobs file, with few of them in memory at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from interfaces import validation
from interfaces.commands import output
from interfaces.commands.command import Args, Commands, add_command
from interfaces.commands.connection import connect
from interfaces.lookup import select_names
from jobs.drafts import MAY_HAVE_PASSED
from jobs.fields import exported
from jobs.tenants import Tenant
from sql.store.jobs import StoredJob

_DEPTH = 4  # the file, its jobs, a job's fields and its payload's keys each get lines
_SCHEDULES_REMEMBERED = 4096


@dataclass
class _Noted:
    """Of the jobs that have been written."""

    tenants: set[str | None] = field(default_factory=set)
    groups: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "export",
        export,
        "print jobs, with their tenants and groups, as a JSON jobs file",
        "scheduler export > jobs.json\nscheduler export 'billing/*' > billing.json",
        json=True,
    )
    parser.add_argument(
        "names", metavar="NAME", nargs="*", help="or a pattern; without one, all that there is"
    )


def export(args: Args) -> None:
    noted = _Noted()
    # Nothing is printed until all is read, so a slow reader keeps no transaction open.
    with output.LongTable("jobs", _DEPTH) as jobs:
        with connect(args) as db, db.snapshot():
            names = select_names(db.jobs, args.names) if args.names else None
            jobs.extend(_entries(db.jobs.each(names), noted))
            tenants = {
                t.name: Tenant(t.name, t.allow, t.max_jobs, t.max_running).written()
                for t in db.tenants.all()
                if names is None or t.name in noted.tenants
            }
            groups = {
                name: {"max_running": group.max_running}
                for name, group in db.groups.all().items()
                if names is None or name in noted.groups
            }
        tables = {"tenants": tenants, "groups": groups}
        jobs.print_after({key: table for key, table in tables.items() if table})
    for warning in noted.warnings:
        output.say(warning)


def _entries(jobs: Iterable[StoredJob], noted: _Noted) -> Iterator[tuple[str, dict[str, Any]]]:
    judge = lru_cache(_SCHEDULES_REMEMBERED)(validation.judge_schedule)  # many jobs share one
    for job in jobs:
        noted.tenants.add(job.tenant)
        if group := job.definition["concurrency_group"]:
            noted.groups.add(f"{job.tenant}/{group}" if job.tenant else group)
        entry = exported(job.definition)
        verdict = judge(job.definition["schedule"], job.definition["timezone"])
        if verdict.one_time:
            # Even if it is still to come: the file may be applied long after.
            entry[MAY_HAVE_PASSED] = True
        elif verdict.fault:
            warning = f"Mend job {job.name!r} before applying this elsewhere: {verdict.fault}"
            noted.warnings.append(warning)
        yield job.name, entry
