"""import-pg-cron: copies pg_cron's jobs, paused, and says how to cut over. pg_cron is only read."""

from collections import Counter
from typing import NamedTuple

from interfaces import validation
from interfaces.commands import output
from interfaces.commands.command import Args, Commands, add_command, database_url, environment
from interfaces.commands.connection import connect
from interfaces.commands.output import Styled
from interfaces.commands.pg_cron.cut_over import cut_over, print_steps, takes_all
from interfaces.commands.pg_cron.notes import notes_on
from interfaces.commands.pg_cron.plan import Move, Plan, make_plan
from interfaces.commands.pg_cron.source import Source, read_source
from jobs.errors import BadInput
from jobs.tenants import USUAL_MAX_JOBS, Tenant
from jobs.zones import parse_zone
from sql import Unusable
from sql.store.database import Database
from sql.store.pg_cron import ImportStore, PgCronStore, Server

# The fields that pg_cron has. Others may have been tuned since an earlier import.
_CARRIED = {"schedule", "timezone", "action", "payload"}


class ImportResult(NamedTuple):
    jobid: int
    name: str
    tenant: str | None
    result: str  # imported, present or left
    reasons: list[str]
    active_in_pg_cron: bool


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
        help="run this role's jobs with the daemon's privileges, in no tenant; may be repeated",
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
        here, ours = ImportStore(db.client), PgCronStore(db.client).server()
        if not here.acts_as_owner():
            raise Unusable("only the schema's owner may import", f"connect as {here.daemon_role()}")
        url = database_url(args) if args.source is None else args.source
        source = read_source(url, args.timezone, notes)
        elsewhere = _elsewhere(source.server, ours, args.run_here)
        for role in sorted(set(args.adopt) - {job.username for job in source.jobs}):
            notes.append(f"--adopt {role}: pg_cron shows no job of that role.")
        plan = make_plan(here, source, args.adopt, elsewhere)
        validator = validation.Validator(db, environment(args))
        validator.validate([move.draft for move in plan.moves], output.job_progress("checking"))
        results = [_judge(move, notes) for move in plan.moves]
        notes += notes_on(plan, source, ours)
        steps = cut_over(plan, source, ours, elsewhere)
        if not takes_all(plan, source):
            notes.append("pg_cron may keep some jobs, so the steps do not drop the extension.")
        if not args.dry_run:
            with db.transaction():
                _store(db, plan, source, notes)

    if args.json:
        listed = [result._asdict() for result in results]
        told = steps._asdict() | {"steps": [step._asdict() for step in steps.steps]}
        output.json({"jobs": listed, "notes": notes, "cut_over": told}, depth=2)
    else:
        _print(results, args.dry_run)
        if not args.dry_run:
            print_steps(steps.steps)
    if args.dry_run:
        notes.append("This was a dry run; nothing changed.")
    for note in notes:
        output.say(note)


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


def _judge(move: Move, notes: list[str]) -> ImportResult:
    """Settles a validated job that is here already. Nothing is overwritten."""
    draft = move.draft
    differing = ", ".join(name for name in draft.changes if name in _CARRIED)
    if move.earlier:
        draft.faults.clear()
        if differing:
            notes.append(f"{draft.name} differs from pg_cron's in {differing}, and stays as it is.")
    elif draft.version and differing:
        problem = "a different job of that name exists here"
        draft.faults.append(BadInput(problem, "remove or rename one of them"))
    return ImportResult(
        jobid=move.job.jobid,
        name=draft.name,
        tenant=move.tenant,
        result=move.result,
        reasons=[str(fault) for fault in draft.faults],
        active_in_pg_cron=move.job.active,
    )


def _store(db: Database, plan: Plan, source: Source, notes: list[str]) -> None:
    here = ImportStore(db.client)
    new = [move for move in plan.moves if move.result == "imported"]
    db.tenants.put(_new_tenants(new, plan))
    here.set_cron_defaults(source.timezone, source.match_dom_and_dow, replace=bool(new))
    here.skip_jobids(source.last_jobid)
    # Before the jobs: where the schema cron is there already, a new job would get a new id.
    for move in plan.moves:
        name, schedule = move.draft.name, move.draft.definition["schedule"]
        if move.result != "left" and not here.keep_jobid(name, schedule, move.job):
            notes.append(f"{name} cannot keep its jobid {move.job.jobid}, and has another here.")
    validation.store(db.jobs, [move.draft for move in new], output.job_progress("writing"))


def _new_tenants(moves: list[Move], plan: Plan) -> list[Tenant]:
    sizes = Counter((move.tenant, move.job.username) for move in moves)
    return [
        # With room to grow, as it had in pg_cron.
        Tenant(name, {"execute_sql": {"role": role}}, max_jobs=max(USUAL_MAX_JOBS, 2 * jobs))
        for (name, role), jobs in sizes.items()
        if name and name not in plan.tenant_roles
    ]


def _print(results: list[ImportResult], dry_run: bool) -> None:
    words = {
        "imported": Styled("would import" if dry_run else "imported, paused", "green"),
        "present": Styled("imported earlier"),
        "left": Styled("left", "yellow"),
    }
    for job in results:
        off = "" if job.active_in_pg_cron else ", inactive there"
        output.line(f"{job.name} (pg_cron job {job.jobid}{off}): ", words[job.result])
        for reason in job.reasons:
            output.line(f"  {reason}")
    if not results:
        output.say("pg_cron shows no jobs.")
