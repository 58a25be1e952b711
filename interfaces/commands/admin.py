"""Setting up: queue, receiver-key and grant."""

import sys

from interfaces.commands import output
from interfaces.commands.command import (
    Args,
    Commands,
    add_command,
    connect,
    rows,
)
from interfaces.commands.times import span
from jobs.errors import BadInput
from sql import QUERIES

# HS256 asks for a key as long as its hash, and one captured token gives a short key away.
_KEY_LENGTHS = range(32, 1025)
_LEVELS = {
    "read": "read every job, payloads included, and every firing",
    "manage": "define and run jobs. A job runs as the daemon, so this role now has all of the "
    "daemon's privileges, the receivers' keys included",
    "queue": "create, send to and consume every built-in queue",
}


def register(commands: Commands) -> None:
    example = "scheduler queue create orders"
    parser = add_command(commands, "queue", list_queues, "create or list built-in queues", example)
    verbs = parser.add_subparsers(metavar="create|list", required=True)
    parser = add_command(verbs, "create", create_queue, "create a queue if it is new", example)
    parser.add_argument("name", metavar="NAME")
    summary = "list the queues, their depths and oldest messages"
    add_command(verbs, "list", list_queues, summary, "scheduler queue list", json=True)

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

    parser = add_command(
        commands, "grant", grant, "give a database role access", "scheduler grant grafana read"
    )
    parser.add_argument("role", metavar="ROLE")
    parser.add_argument("level", metavar="LEVEL", choices=_LEVELS, help=", ".join(_LEVELS))


def create_queue(args: Args) -> None:
    with connect(args) as conn:
        new = rows(conn, "create_queue", name=args.name)[0]["new"]
    output.say(f"Created queue {args.name}." if new else f"Queue {args.name} exists already.")


def list_queues(args: Args) -> None:
    with connect(args) as conn:
        queues = rows(conn, "list_queues")
    if args.json:
        output.json(queues)
    elif queues:
        ages = ["" if q["oldest_age"] is None else span(q["oldest_age"]) for q in queues]
        cells = [(q["queue"], str(q["depth"]), age) for q, age in zip(queues, ages, strict=True)]
        output.table(("queue", "depth", "oldest"), cells, cut=("queue",))
    else:
        output.say("No queues yet; `scheduler queue create NAME` makes one.")


def _new_key() -> str:
    from getpass import getpass

    try:
        key = getpass("New key: ") if sys.stdin.isatty() else sys.stdin.read(_KEY_LENGTHS.stop + 2)
    except (UnicodeError, EOFError):
        key = ""
    key = key.rstrip("\r\n")
    if len(key) not in _KEY_LENGTHS or not key.isprintable() or key != key.strip():
        raise BadInput(
            "key: must be one line of 32 to 1,024 printable characters with no space around it; "
            "`openssl rand -hex 32` makes one"
        )
    return key


def receiver_key(args: Args) -> None:
    from handlers.nats_publish import check_receiver

    check_receiver(args.name)
    with connect(args) as conn:
        if args.set:
            # Bound by the server, so that the key is in no statement's text.
            conn.execute(QUERIES["set_receiver_key"], {"name": args.name, "key": _new_key()})
            return output.say(
                f"Replaced the key of {args.name}; the next request is signed with it."
            )
        [found] = rows(conn, "receiver_key", name=args.name)
    if args.json:
        output.json(found)
    else:
        output.line(found["key"])


def grant(args: Args) -> None:
    with connect(args) as conn:
        rows(conn, "grant_access", role=args.role, level=args.level)
    output.say(f"{args.role} may now {_LEVELS[args.level]}.")
