"""Jobs in git: apply and export."""

import gc
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

from interfaces import validation
from interfaces.commands import jobs_file, output
from interfaces.commands.command import Args, Commands, add_command, add_unchecked, environment
from interfaces.commands.connection import connect
from interfaces.commands.output import Styled
from jobs.drafts import MAY_HAVE_PASSED, Draft
from jobs.errors import QUOTED_NAME, BadInput
from jobs.fields import exported
from sql.store.jobs import JobStore

_EXPORT_DEPTH = 4  # the file, its jobs, a job's fields and its payload's keys each get lines


class Differences(NamedTuple):
    added: list[str]
    modified: dict[str, list[str]]  # the fields that differ
    removed: list[str]
    unchanged: list[str]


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
        "print every job as a JSON jobs file",
        "scheduler export > jobs.json",
        json=True,
    )


def apply(args: Args) -> None:
    gc.disable()  # all that it builds lives until the exit
    drafts = jobs_file.load(args.file)
    for draft in drafts:
        draft.may_have_passed |= args.may_have_passed
    with connect(args) as db, db.transaction():
        validator = validation.Validator(db.jobs, environment(args), unchecked=args.unchecked)
        validator.validate(drafts, output.job_progress("checking"))
        _refuse_faults(args.file, drafts)
        plan = _plan(db.jobs, drafts, args.prune)
        if not args.dry_run:
            validation.store(db.jobs, drafts, output.job_progress("writing"))
            if plan.removed:
                db.jobs.remove(plan.removed, if_exists=True)
    if args.json:
        changed = bool(plan.added or plan.modified or plan.removed)
        output.json({"changed": changed, **plan._asdict()})
    else:
        _print(plan)
    for draft in drafts:
        if draft.has_passed:
            output.say(f"The time of job {draft.name!r} has passed: it is done, and will not fire.")
    if args.dry_run:
        output.say("This was a dry run; nothing changed.")


def _refuse_faults(path: str, drafts: list[Draft]) -> None:
    faults = [
        f"job {draft.name[:QUOTED_NAME]!r}: {fault}" for draft in drafts for fault in draft.faults
    ]
    if faults:
        output.say(*faults)
        if any(draft.has_passed and not draft.version for draft in drafts):
            output.say("To add one-time jobs that have passed as done, pass --may-have-passed.")
        raise BadInput(output.counted(len(faults), "fault"), "nothing changed", field=path)


def _plan(jobs: JobStore, drafts: list[Draft], globs: list[str]) -> Differences:
    kept = {draft.name for draft in drafts}
    others = [name for name in jobs.names() if name not in kept] if globs else []
    return Differences(
        added=[draft.name for draft in drafts if not draft.version],
        modified={draft.name: draft.changes for draft in drafts if draft.version and draft.changes},
        removed=[name for name in others if any(fnmatchcase(name, glob) for glob in globs)],
        unchanged=[draft.name for draft in drafts if not draft.changes],
    )


def _print(plan: Differences) -> None:
    for name in plan.added:
        output.line(Styled(f"+ {name}", "green"))
    for name, fields in plan.modified.items():
        output.line(Styled(f"~ {name}", "yellow"), f": {', '.join(fields)}")
    for name in plan.removed:
        output.line(Styled(f"- {name}", "red"))
    output.line(
        f"{len(plan.added)} added, {len(plan.modified)} changed, {len(plan.removed)} removed, "
        f"{len(plan.unchanged)} unchanged"
    )


def export(args: Args) -> None:
    with connect(args) as db:
        jobs = db.jobs.all()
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
    output.json({"jobs": entries}, depth=_EXPORT_DEPTH)
    for warning in warnings:
        output.say(warning)
