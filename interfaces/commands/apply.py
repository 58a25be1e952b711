"""`scheduler apply`: making the jobs match some jobs files."""

import gc
from fnmatch import fnmatchcase
from typing import NamedTuple

import psycopg

from interfaces import validation
from interfaces.commands import changed_values, jobs_file, jobs_paths, output
from interfaces.commands.changed_values import Changes, Values
from interfaces.commands.command import Args, Commands, add_command, add_unchecked, environment
from interfaces.commands.connection import connect
from interfaces.commands.jobs_file import Definitions
from interfaces.commands.output import Styled
from interfaces.commands.tenants import review_roles, warn_of_refused
from jobs.drafts import Draft
from jobs.errors import QUOTED_NAME, BadInput
from sql import Unusable
from sql.store.database import Database
from sql.store.jobs import JobStore

_PASSED_OVER_LISTED = 10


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
        "make the jobs match TOML or JSON files, all or nothing",
        "scheduler apply jobs.toml --prune 'reports.*' --dry-run\nscheduler apply jobs.d",
        json=True,
    )
    parser.add_argument(
        "words",
        metavar="FILE",
        nargs="+",
        help="or a folder, with its subfolders; - reads standard input",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the plan with old and new values; change nothing",
    )
    parser.add_argument(
        "--prune",
        metavar="GLOB",
        action="append",
        default=[],
        help="remove the jobs that match and are in none of the files; may be repeated",
    )
    parser.add_argument(
        "--may-have-passed",
        action="store_true",
        help="add a one-time job whose time has passed as done, even if the file does not say so",
    )
    add_unchecked(parser)


def apply(args: Args) -> None:
    gc.disable()  # all that it builds lives until the exit
    found = jobs_paths.find(args.words)
    wanted = jobs_file.load(*found.files, pruning=bool(args.prune))
    drafts, tenants = wanted.jobs, wanted.tenants
    for draft in drafts:
        draft.may_have_passed |= args.may_have_passed
    with connect(args) as db, db.snapshot() if args.dry_run else db.transaction():
        validator = validation.Validator(db, environment(args), unchecked=args.unchecked)
        validator.validate_tenants(tenants)
        notes = review_roles(db, tenants)
        validator.validate_groups(wanted.groups)
        validator.validate(drafts, output.job_progress("checking"))
        plan = _plan(wanted, _pruned(db.jobs, drafts, args.prune))
        validator.validate_room(drafts, set(plan.removed))
        _refuse_faults(wanted)
        refused = validator.newly_refused(tenants, leaving_out={*plan.removed, *plan.modified})
        if args.dry_run:
            values = changed_values.compare(db, wanted)
        else:
            values = Values({}, {}, {})
            _write(db, wanted, plan.removed)
    if args.json:
        shown = {"values": values._asdict()} if args.dry_run else {}
        output.json({"changed": plan.changed, **plan._asdict(), **shown})
    else:
        _print(plan, values)
    if found.passed_over and (args.dry_run or plan.removed):
        notes.append(_passed_over(found.passed_over))
    for note in notes:
        output.say(note)
    warn_of_refused(refused)
    for draft in drafts:
        if draft.has_passed:
            output.say(f"The time of job {draft.name!r} has passed: it is done, and will not fire.")
    if args.dry_run:
        output.say("This was a dry run; nothing changed.")


def _passed_over(paths: list[str]) -> str:
    listed, others = paths[:_PASSED_OVER_LISTED], paths[_PASSED_OVER_LISTED:]
    more = f" and {len(others):,} more" if others else ""
    return f"Not read, being neither .toml nor .json: {', '.join(listed)}{more}"


def _write(db: Database, wanted: Definitions, gone: list[str]) -> None:
    """What goes makes room for what comes: under a tenant's prefix, and within its max_jobs."""
    if gone:
        db.jobs.remove(gone, if_exists=True)
    if changed := [tenant for tenant in wanted.tenants if tenant.changes]:
        try:
            db.tenants.put(changed)
        except psycopg.errors.InsufficientPrivilege:
            raise Unusable(
                f"only the schema's owner may define tenant {changed[0].name!r}",
                "leave it out of the file, or write it as `scheduler export` does",
            ) from None
    validation.store(db.jobs, wanted.jobs, output.job_progress("writing"))
    # Last, since a group starts nothing from the change of its limit until the commit.
    if limits := {group.name: group.max_running for group in wanted.groups if group.differs}:
        db.groups.put(limits)


def _refuse_faults(wanted: Definitions) -> None:
    faults = [
        f"{path}: {kind} {draft.name[:QUOTED_NAME]!r}: {fault}"
        for path, kind, draft in wanted.entries
        for fault in draft.faults
    ]
    if faults:
        output.say(*faults)
        if any(draft.has_passed and not draft.version for draft in wanted.jobs):
            output.say("To add one-time jobs that have passed as done, pass --may-have-passed.")
        raise BadInput(output.counted(len(faults), "fault"), "nothing changed")


def _pruned(jobs: JobStore, drafts: list[Draft], globs: list[str]) -> list[str]:
    if not globs:
        return []
    kept, globs = {draft.name for draft in drafts}, jobs.full_names(globs)
    others = [name for name in jobs.prunable_names() if name not in kept]
    return [name for name in others if any(fnmatchcase(name, glob) for glob in globs)]


def _plan(wanted: Definitions, removed: list[str]) -> Differences:
    drafts, tenants = wanted.jobs, wanted.tenants
    groups = [group for group in wanted.groups if group.differs]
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


def _print(plan: Differences, values: Values) -> None:
    _print_changes(plan.added_tenants, plan.modified_tenants, values.tenants, prefix="tenant ")
    _print_changes(plan.added_groups, plan.modified_groups, values.groups, prefix="group ")
    _print_changes(plan.added, plan.modified, values.jobs)
    for name in plan.removed:
        output.line(Styled(f"- {name}", "red"))
    for heading, added, modified in (
        ("Tenants", plan.added_tenants, plan.modified_tenants),
        ("Groups", plan.added_groups, plan.modified_groups),
    ):
        if added or modified:
            output.line(f"{heading}: {len(added)} added, {len(modified)} changed")
    output.line(
        f"{len(plan.added)} added, {len(plan.modified)} changed, {len(plan.removed)} removed, "
        f"{len(plan.unchanged)} unchanged"
    )


def _print_changes(
    added: list[str], modified: dict[str, list[str]], values: dict[str, Changes], prefix: str = ""
) -> None:
    for name in added:
        output.line(Styled(f"+ {prefix}{name}", "green"))
        changed_values.print_values(values.get(name, {}))
    for name, fields in modified.items():
        output.line(Styled(f"~ {prefix}{name}", "yellow"), f": {', '.join(fields)}")
        changed_values.print_values(values.get(name, {}))
