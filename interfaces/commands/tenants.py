"""`scheduler tenant`: put, list, remove and key."""

from typing import Any

from interfaces import validation
from interfaces.commands import output
from interfaces.commands.admin import read_new_key
from interfaces.commands.command import Args, Commands, add_command, add_unchecked, environment
from interfaces.commands.connection import connect
from interfaces.commands.words import read_words
from jobs.errors import QUOTED_NAME, BadInput, Faults
from jobs.payload import dumps
from jobs.tenants import USUAL_MAX_JOBS, USUAL_MAX_RUNNING, TenantDraft, read_tenant
from sql.store.database import Database
from sql.store.tenants import ListedTenant

_REFUSED_LISTED = 10


def register(commands: Commands) -> None:
    example = (
        "scheduler tenant put billing execute_sql.role=billing_app \\\n"
        "    nats_publish.subjects:='[\"billing.*\"]' send_mq_message.queues:='[\"invoices\"]'"
    )
    summary = "define, list or remove tenants, or print their keys"
    parser = add_command(commands, "tenant", list_tenants, summary, example)
    verbs = parser.add_subparsers(metavar="put|list|remove|key", required=True)

    parser = add_command(verbs, "put", put, "create or replace a tenant", example, json=True)
    parser.add_argument("name", metavar="NAME")
    parser.add_argument(
        "words",
        metavar="TYPE.KEY=TEXT",
        nargs="*",
        default=[],
        help="all that it is allowed; or TYPE.KEY:=JSON, or TYPE:=JSON",
    )
    for option, usual, meaning in (
        ("--max-jobs", USUAL_MAX_JOBS, "how many jobs it may have"),
        ("--max-running", USUAL_MAX_RUNNING, "how many blocking actions it may run at once"),
    ):
        parser.add_argument(
            option, metavar="N", type=int, default=usual, help=f"{meaning} (%(default)s)"
        )
    add_unchecked(parser)

    summary = "list the tenants, their limits and what they are allowed"
    add_command(verbs, "list", list_tenants, summary, "scheduler tenant list", json=True)

    summary = "remove a tenant that has no jobs, with its grants and its key"
    parser = add_command(verbs, "remove", remove, summary, "scheduler tenant remove billing")
    parser.add_argument("name", metavar="NAME")

    parser = add_command(
        verbs,
        "key",
        key,
        "print or replace a tenant's key",
        "scheduler tenant key billing > billing.key\nscheduler tenant key billing --set < new.key",
        json=True,
    )
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--set", action="store_true", help="replace it from standard input")


def _allow(words: list[str]) -> dict[str, Any]:
    allow: dict[str, Any] = {}
    for path, value in read_words("allow", words).items():
        action, dot, last = path.rpartition(".")
        if dot and action and last:
            keys = {last: value}
        elif not dot and isinstance(value, dict):
            action, keys = path, value
        else:
            remedy = "write it as in execute_sql.role=billing_app"
            raise BadInput(f"{path[:QUOTED_NAME]!r} is not TYPE.KEY", remedy, field="allow")
        if repeated := allow.setdefault(action, {}).keys() & keys.keys():
            raise BadInput(f"'{action}.{min(repeated)}' is given twice", field="allow")
        allow[action] |= keys
    return allow


def put(args: Args) -> None:
    limits = {"max_jobs": args.max_jobs, "max_running": args.max_running}
    draft = read_tenant(args.name, {"allow": _allow(args.words), **limits})
    with connect(args) as db, db.transaction():
        validator = validation.Validator(db, environment(args), unchecked=args.unchecked)
        validator.validate_tenants([draft])
        notes = review_roles(db, [draft])
        if draft.faults:
            raise Faults(draft.faults)
        db.tenants.put([draft])
        refused = validator.newly_refused([draft])
    if args.json:
        output.json({"name": draft.name, "new": draft.is_new, "changes": draft.changes})
    else:
        output.say(_what_changed(draft))
    for note in notes:
        output.say(note)
    warn_of_refused(refused)


def review_roles(db: Database, drafts: list[TenantDraft]) -> list[str]:
    """Of validated tenants whose `allow` changes: adds faults, and returns warnings.

    A superuser is no fault, since import-pg-cron makes such tenants and their export must apply.
    """
    notes = []
    for draft in drafts:
        if draft.faults or "allow" not in draft.changes or "execute_sql" not in draft.allow:
            continue
        name = draft.allow["execute_sql"]["role"]
        role, subject = db.tenants.role(name), f"role {name!r} of tenant {draft.name}"
        if role is None:
            notes.append(f"The {subject} does not exist; its statements fail until it is created.")
        elif role.is_owner:
            problem = (
                f"{name!r} owns the schema, so members could change every job and read every key"
            )
            remedy = "give the tenant a role of its own"
            draft.faults.append(BadInput(problem, remedy, field="allow.execute_sql.role"))
        elif role.is_superuser or role.may_become:
            power = "is a superuser" if role.is_superuser else f"may become {role.may_become!r}"
            notes.append(
                f"Warning: {subject} {power}, so whoever manages its jobs "
                "can change every job and read every key. Give it a role of its own."
            )
    return notes


def _what_changed(draft: TenantDraft) -> str:
    if draft.is_new:
        grant = f"scheduler grant ROLE manage --tenant {draft.name}"
        allowed = ", ".join(draft.allow) or "nothing"
        return f"Created tenant {draft.name}, which may use {allowed}. `{grant}` lets a role in."
    if draft.changes:
        return f"Changed {', '.join(draft.changes)} of tenant {draft.name}."
    return f"Tenant {draft.name} is already so."


def warn_of_refused(refused: dict[str, BadInput]) -> None:
    for name, fault in list(refused.items())[:_REFUSED_LISTED]:
        output.say(f"Job {name!r} is not allowed by that, and would fail: {fault.problem}")
    if len(refused) > _REFUSED_LISTED:
        output.say(f"So would {len(refused) - _REFUSED_LISTED:,} more.")


def list_tenants(args: Args) -> None:
    with connect(args) as db:
        tenants = db.tenants.all()
    if args.json:
        output.json([tenant._asdict() for tenant in tenants])
    elif tenants:
        headings = ("tenant", "jobs", "max jobs", "max running", "allow")
        output.table(headings, map(_cells, tenants), cut=("allow",))
    else:
        output.say("No tenants; `scheduler tenant put NAME` makes one.")


def _cells(tenant: ListedTenant) -> list[str]:
    words = [word for action in tenant.allow for word in _words(action, tenant.allow[action])]
    numbers = (tenant.jobs, tenant.max_jobs, tenant.max_running)
    return [tenant.name, *map(str, numbers), " ".join(words) or "nothing"]


def _words(action: str, allowed: Any) -> list[str]:
    """As `put` takes them."""
    if not allowed or not isinstance(allowed, dict):
        return [f"{action}:={dumps(allowed)}"]
    return [
        f"{action}.{name}={value}" if isinstance(value, str) else f"{action}.{name}:={dumps(value)}"
        for name, value in allowed.items()
    ]


def remove(args: Args) -> None:
    with connect(args) as db:
        db.tenants.remove(args.name)
    output.say(f"Removed tenant {args.name}.")


def key(args: Args) -> None:
    with connect(args) as db:
        if args.set:
            db.tenants.set_key(args.name, read_new_key())
            output.say(f"Replaced the key of tenant {args.name}.")
            return
        text = db.tenants.key(args.name)
    if args.json:
        output.json({"tenant": args.name, "key": text})
    else:
        output.line(text)
