"""Setting up: receiver-key, grant and revoke."""

import sys

from interfaces.commands import output
from interfaces.commands.command import Args, Commands, add_command
from interfaces.commands.connection import connect
from jobs.errors import BadInput
from sql.store.admin import Grant

# HS256 asks for a key as long as its hash, and one captured token gives a short key away.
_SHORTEST_KEY = 32
_LONGEST_KEY = 1024
_KEY_INPUT = _LONGEST_KEY + len("\r\n") + 1  # enough to tell that a key is too long
_LEVELS = {
    "read": "read every job, payloads included, and every firing",
    "manage": "define and run jobs. A job runs as the daemon, so this role now has all of the "
    "daemon's privileges, the receivers' keys included",
    "queue": "create, send to and consume every built-in queue",
}
_TENANT_LEVELS = {"read": "read the jobs and firings", "manage": "define and run the jobs"}


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "receiver-key",
        receiver_key,
        "print or replace the key that signs requests to a receiver",
        "scheduler receiver-key reporting > reporting.key\n"
        "scheduler receiver-key reporting --set < new.key",
        json=True,
    )
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--set", action="store_true", help="replace it from standard input")

    for name, run, summary in (
        ("grant", grant, "give a database role access"),
        ("revoke", revoke, "take back what `grant` gave"),
    ):
        example = (
            f"scheduler {name} grafana read\nscheduler {name} billing_app manage --tenant billing"
        )
        parser = add_command(commands, name, run, summary, example)
        parser.add_argument("role", metavar="ROLE")
        parser.add_argument("level", metavar="LEVEL", choices=_LEVELS, help=", ".join(_LEVELS))
        scope = parser.add_mutually_exclusive_group()
        scope.add_argument("--tenant", metavar="NAME", help="read or manage only its jobs")
        scope.add_argument("--queue", metavar="NAME", help="with the level queue: only this one")


def read_new_key() -> str:
    from getpass import getpass

    try:
        key = getpass("New key: ") if sys.stdin.isatty() else sys.stdin.read(_KEY_INPUT)
    except (UnicodeError, EOFError):
        key = ""
    key = key.rstrip("\r\n")
    if not _SHORTEST_KEY <= len(key) <= _LONGEST_KEY or not key.isprintable() or key != key.strip():
        raise BadInput(
            f"must be one line of {_SHORTEST_KEY} to {_LONGEST_KEY:,} printable characters "
            "with no space around it",
            "`openssl rand -hex 32` makes one",
            field="key",
        )
    return key


def receiver_key(args: Args) -> None:
    from handlers.nats_publish import check_receiver

    check_receiver(args.name)
    with connect(args) as db:
        if args.set:
            db.admin.set_receiver_key(args.name, read_new_key())
            output.say(f"Replaced the key of {args.name}; the next request is signed with it.")
            return
        key = db.admin.receiver_key(args.name)
    if args.json:
        output.json({"receiver": args.name, "key": key})
    else:
        output.line(key)


def grant(args: Args) -> None:
    with connect(args) as db:
        db.admin.grant(_grant(args))
    if args.tenant is not None:
        opened = f"{_TENANT_LEVELS[args.level]} of tenant {args.tenant}"
    elif args.queue is not None:
        opened = f"send to and consume queue {args.queue}"
    else:
        opened = _LEVELS[args.level]
    output.say(f"{args.role} may now {opened}.")


def revoke(args: Args) -> None:
    with connect(args) as db:
        existed = db.admin.revoke(_grant(args))
    what = "read or manage" if existed and args.level != "queue" else args.level
    what = f"a grant of {what}"
    if args.tenant is not None:
        what += f" on tenant {args.tenant}"
    elif args.queue is not None:
        what += f" on queue {args.queue}"
    else:
        what += " on every queue" if args.level == "queue" else " on every job"
    if existed:
        output.say(f"{args.role} no longer has {what}.")
    else:
        output.say(f"{args.role} did not have {what}; nothing changed.")


def _grant(args: Args) -> Grant:
    if args.tenant is not None and args.level not in _TENANT_LEVELS:
        raise BadInput("goes with read or manage", field="--tenant")
    if args.queue is not None and args.level != "queue":
        raise BadInput("goes with the level queue", field="--queue")
    return Grant(args.role, args.level, args.tenant, args.queue)
