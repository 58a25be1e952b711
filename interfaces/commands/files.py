"""Jobs in git: apply and export."""

import gc
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

import psycopg

from interfaces import validation
from interfaces.commands import jobs_file, output
from interfaces.commands.command import Args, Commands, add_command, add_unchecked, environment
from interfaces.commands.connection import connect
from interfaces.commands.jobs_file import JobsFile
from interfaces.commands.output import Styled
from interfaces.commands.tenants import warn_of_refused
from jobs.drafts import MAY_HAVE_PASSED, Draft
from jobs.errors import QUOTED_NAME, BadInput
from jobs.fields import exported
from jobs.tenants import Tenant
from sql import Unusable
from sql.store.database import Database
from sql.store.jobs import JobStore

_EXPORT_DEPTH = 4  # the file, its jobs, a job's fields and its payload's keys each get lines


class Differences(NamedTuple):
    added: list[str]
    modified: dict[str, list[str]]  # the fields that differ
    removed: list[str]
    unchanged: list[str]
    added_tenants: list[str]
    modified_tenants: dict[str, list[str]]
    added_groups: list[str]
    modified_groups: dict[str, list[str]]

    @property
    def changed(self) -> bool:
        return any(self._replace(unchanged=[]))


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
    parser.add_argument(
        "--may-have-passed",
        action="store_true",
        help="add a one-time job whose time has passed as done, even if the file does not say so",
    )
    add_unchecked(parser)
    add_command(
        commands,
        "export",
        export,
        "print every job, tenant and group as a JSON jobs file",
        "scheduler export > jobs.json",
        json=True,
    )


def apply(args: Args) -> None:
    gc.disable()  # all that it builds lives until the exit
    file = jobs_file.load(args.file, pruning=bool(args.prune))
    drafts, tenants = file.jobs, file.tenants
    for draft in drafts:
        draft.may_have_passed |= args.may_have_passed
    with connect(args) as db, db.transaction():
        validator = validation.Validator(db, environment(args), unchecked=args.unchecked)
        validator.validate_tenants(tenants)
        validator.validate_groups(file.groups)
        validator.validate(drafts, output.job_progress("checking"))
        plan = _plan(file, _pruned(db.jobs, drafts, args.prune))
        validator.validate_room(drafts, set(plan.removed))
        _refuse_faults(args.file, file)
        refused = validator.newly_refused(tenants, leaving_out={*plan.removed, *plan.modified})
        if not args.dry_run:
            _write(db, file, plan.removed)
    if args.json:
        output.json({"changed": plan.changed, **plan._asdict()})
    else:
        _print(plan)
    warn_of_refused(refused)
    for draft in drafts:
        if draft.has_passed:
            output.say(f"The time of job {draft.name!r} has passed: it is done, and will not fire.")
    if args.dry_run:
        output.say("This was a dry run; nothing changed.")


def _write(db: Database, file: JobsFile, gone: list[str]) -> None:
    """What goes makes room for what comes: under a tenant's prefix, and within its max_jobs."""
    if gone:
        db.jobs.remove(gone, if_exists=True)
    if changed := [tenant for tenant in file.tenants if tenant.changes]:
        try:
            db.tenants.put(changed)
        except psycopg.errors.InsufficientPrivilege:
            raise Unusable(
                f"only the schema's owner may define tenant {changed[0].name!r}",
                "leave it out of the file, or write it as `scheduler export` does",
            ) from None
    validation.store(db.jobs, file.jobs, output.job_progress("writing"))
    # Last, since a group starts nothing from the change of its limit until the commit.
    if limits := {group.name: group.max_running for group in file.groups if group.differs}:
        db.groups.put(limits)


def _refuse_faults(path: str, file: JobsFile) -> None:
    faults = [
        f"{kind} {draft.name[:QUOTED_NAME]!r}: {fault}"
        for kind, drafts in (("tenant", file.tenants), ("group", file.groups), ("job", file.jobs))
        for draft in drafts
        for fault in draft.faults
    ]
    if faults:
        output.say(*faults)
        if any(draft.has_passed and not draft.version for draft in file.jobs):
            output.say("To add one-time jobs that have passed as done, pass --may-have-passed.")
        raise BadInput(output.counted(len(faults), "fault"), "nothing changed", field=path)


def _pruned(jobs: JobStore, drafts: list[Draft], globs: list[str]) -> list[str]:
    if not globs:
        return []
    kept, globs = {draft.name for draft in drafts}, jobs.full_names(globs)
    others = [name for name in jobs.prunable_names() if name not in kept]
    return [name for name in others if any(fnmatchcase(name, glob) for glob in globs)]


def _plan(file: JobsFile, removed: list[str]) -> Differences:
    drafts, tenants = file.jobs, file.tenants
    groups = [group for group in file.groups if group.differs]
    return Differences(
        added=[draft.name for draft in drafts if not draft.version],
        modified={draft.name: draft.changes for draft in drafts if draft.version and draft.changes},
        removed=removed,
        unchanged=[draft.name for draft in drafts if not draft.changes],
        added_tenants=[tenant.name for tenant in tenants if tenant.is_new],
        modified_tenants={t.name: t.changes for t in tenants if t.changes and not t.is_new},
        added_groups=[group.name for group in groups if not group.stored_limit],
        modified_groups={group.name: ["max_running"] for group in groups if group.stored_limit},
    )


def _print(plan: Differences) -> None:
    others = (
        ("tenant", plan.added_tenants, plan.modified_tenants),
        ("group", plan.added_groups, plan.modified_groups),
    )
    for kind, added, modified in others:
        _print_changes(added, modified, prefix=f"{kind} ")
    _print_changes(plan.added, plan.modified)
    for name in plan.removed:
        output.line(Styled(f"- {name}", "red"))
    for kind, added, modified in others:
        if added or modified:
            output.line(f"{kind.title()}s: {len(added)} added, {len(modified)} changed")
    output.line(
        f"{len(plan.added)} added, {len(plan.modified)} changed, {len(plan.removed)} removed, "
        f"{len(plan.unchanged)} unchanged"
    )


def _print_changes(added: list[str], modified: dict[str, list[str]], prefix: str = "") -> None:
    for name in added:
        output.line(Styled(f"+ {prefix}{name}", "green"))
    for name, fields in modified.items():
        output.line(Styled(f"~ {prefix}{name}", "yellow"), f": {', '.join(fields)}")


def export(args: Args) -> None:
    with connect(args) as db:
        jobs = db.jobs.all()
        groups = {name: {"max_running": g.max_running} for name, g in db.groups.all().items()}
        listed = db.tenants.all()  # last, so that nothing lacks its tenant
    judge = cache(validation.judge_schedule)  # many jobs share a schedule
    entries, warnings = {}, []
    for job in jobs:
        entries[job.name] = exported(job.definition)
        verdict = judge(job.definition["schedule"], job.definition["timezone"])
        if verdict.one_time:
            # Even if it is still to come: the file may be applied long after.
            entries[job.name][MAY_HAVE_PASSED] = True
        elif verdict.fault:
            warnings.append(
                f"Mend job {job.name!r} before applying this elsewhere: {verdict.fault}"
            )
    tenants = {t.name: Tenant(t.name, t.allow, t.max_jobs, t.max_running).written() for t in listed}
    document = {key: table for key, table in (("tenants", tenants), ("groups", groups)) if table}
    output.json(document | {"jobs": entries}, depth=_EXPORT_DEPTH)
    for warning in warnings:
        output.say(warning)
