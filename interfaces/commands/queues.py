"""`scheduler queue`: the built-in queues and their messages."""

from interfaces.commands import output
from interfaces.commands.command import Args, Commands, add_command, add_limit
from interfaces.commands.connection import connect
from interfaces.commands.times import relative, span, stamp
from jobs.errors import QUOTED_NAME, BadInput
from jobs.text import one_line
from sql.store.admin import Queue, StoredMessage

_MESSAGE_HEADINGS = ("id", "sent", "deliveries", "visible", "job", "scheduled for", "type", "body")


def register(commands: Commands) -> None:
    example = "scheduler queue create orders"
    parser = add_command(commands, "queue", list_queues, "manage the built-in queues", example)
    verbs = parser.add_subparsers(metavar="create|list|messages|purge|drop", required=True)

    parser = add_command(verbs, "create", create, "create a queue if it is new", example)
    parser.add_argument("name", metavar="NAME")

    summary = "list the queues, their depths and oldest messages"
    add_command(verbs, "list", list_queues, summary, "scheduler queue list", json=True)

    summary = "list a queue's messages, the oldest first, without taking them"
    example = "scheduler queue messages orders -n 10"
    parser = add_command(verbs, "messages", list_messages, summary, example, json=True)
    parser.add_argument("name", metavar="NAME")
    add_limit(parser)

    summary = "delete all of a queue's messages, also those that a consumer holds"
    parser = add_command(verbs, "purge", purge, summary, "scheduler queue purge orders")
    parser.add_argument("name", metavar="NAME")

    summary = "remove a queue with its messages and its grants"
    parser = add_command(verbs, "drop", drop, summary, "scheduler queue drop orders")
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--if-exists", action="store_true", help="pass over a missing queue")


def create(args: Args) -> None:
    with connect(args) as db:
        new = db.admin.create_queue(args.name)
    output.say(f"Created queue {args.name}." if new else f"Queue {args.name} exists already.")


def list_queues(args: Args) -> None:
    with connect(args) as db:
        queues = db.admin.queues()
    if args.json:
        output.json([queue._asdict() for queue in queues])
    elif queues:
        output.table(("queue", "depth", "oldest"), map(_queue_cells, queues), cut=("queue",))
    else:
        output.say("No queues yet; `scheduler queue create NAME` makes one.")


def _queue_cells(queue: Queue) -> list[str]:
    return [
        queue.queue,
        str(queue.depth),
        "" if queue.oldest_age is None else span(queue.oldest_age),
    ]


def list_messages(args: Args) -> None:
    with connect(args) as db:
        # One more than is shown tells whether there are more.
        messages = db.admin.messages(args.name, None if args.limit is None else args.limit + 1)
        if not messages and not db.admin.has_queue(args.name):
            raise _no_such_queue(args.name)
    shown = messages[: args.limit]
    if args.json:
        output.json([message._asdict() for message in shown])
    elif shown:
        output.table(
            _MESSAGE_HEADINGS,
            map(_message_cells, shown),
            drop=("scheduled for", "job"),
            cut=("job", "type", "body"),
        )
    else:
        output.say(f"Queue {args.name} is empty.")
    if len(messages) > len(shown):
        output.say(f"These are the oldest {len(shown)}; -n N or --all shows more.")


def _message_cells(message: StoredMessage) -> list[str]:
    return [
        str(message.id),
        relative(message.sent_at),
        str(message.deliveries),
        _visible(message.hidden_until),
        message.job_name or "",
        stamp(message.scheduled_for) if message.scheduled_for else "",
        message.message_type,
        one_line(message.body),
    ]


def _visible(hidden_until: str | None) -> str:
    try:
        return relative(hidden_until) if hidden_until else "now"
    except ValueError:  # set aside until infinity, or a year that Python does not have
        return "never"


def purge(args: Args) -> None:
    with connect(args) as db:
        if not db.admin.has_queue(args.name):
            raise _no_such_queue(args.name)
        deleted = db.admin.purge_queue(args.name)
    output.say(f"Deleted {output.counted(deleted, 'message')} from queue {args.name}.")


def drop(args: Args) -> None:
    with connect(args) as db:
        existed = db.admin.drop_queue(args.name)
    if existed:
        output.say(f"Dropped queue {args.name}.")
    elif args.if_exists:
        output.say(f"There is no queue {args.name}; nothing changed.")
    else:
        raise _no_such_queue(args.name)


def _no_such_queue(name: str) -> BadInput:
    return BadInput(f"no such queue: {name[:QUOTED_NAME]!r}", "`scheduler queue list` shows them")
