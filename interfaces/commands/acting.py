"""Acting on jobs: pause, resume, remove, fire, cancel, freeze and thaw."""

from interfaces.commands import definition, history, output
from interfaces.commands.command import (
    Args,
    Commands,
    Connection,
    Row,
    add_command,
    connect,
    poll,
    rows,
)
from interfaces.commands.watching import NO_DAEMON, situation
from jobs.errors import BadInput
from sql import Unusable


def register(commands: Commands) -> None:
    for name, summary in (
        ("pause", "stop jobs from firing on their schedules"),
        ("resume", "let paused jobs fire again, from their next occurrence"),
        ("remove", "remove jobs; their firings and versions stay"),
    ):
        parser = add_command(commands, name, change, summary, f"scheduler {name} reindex rollup")
        parser.add_argument("words", metavar="NAME", nargs="+")

    parser = add_command(
        commands,
        "fire",
        fire,
        "fire a job once now, even if it is paused",
        "scheduler fire nightly-vacuum --wait && echo succeeded",
        json=True,
    )
    parser.add_argument("name", metavar="NAME")
    parser.add_argument(
        "--wait", action="store_true", help="print the outcome, and exit 0 only if it succeeded"
    )
    parser = add_command(
        commands, "cancel", cancel, "stop a job's running firings", "scheduler cancel reindex"
    )
    parser.add_argument("name", metavar="NAME")
    parser = add_command(
        commands,
        "freeze",
        freeze,
        "let nothing fire on its schedule until thaw",
        "scheduler freeze --wait && ./upgrade.sh && scheduler thaw",
    )
    parser.add_argument("--wait", action="store_true", help="return once nothing is running")
    add_command(
        commands, "thaw", thaw, "end a freeze; nothing is caught up, pauses stay", "scheduler thaw"
    )


def change(args: Args) -> None:
    """All of the named jobs or none. In order of name, so that two writers cannot deadlock."""
    names = sorted(set(args.words))
    with connect(args) as conn:
        if missing := rows(conn, "missing_names", names=names):
            problems = [str(definition.no_such_job(conn, row["name"])) for row in missing[:10]]
            raise BadInput("\n".join([*problems, *["Nothing changed."] * (len(names) > 1)]))
        rows(conn, f"{args.command}_jobs", names=names)
    output.say(f"{args.command.title()}d {', '.join(names)}.")


def fire(args: Args) -> int:
    def outcome(conn: Connection) -> Row | None:
        found = rows(conn, "one_firing", name=args.name, id=asked["id"])
        return found[0] if found and found[0]["status"] != "running" else None

    with connect(args) as conn:
        definition.stored(conn, args.name)
        [asked] = rows(conn, "fire_job", name=args.name)
        if not situation(conn)["daemons"]:
            output.say(NO_DAEMON, f"Firing {asked['id']} waits for it, within the job's grace.")
        firing = poll(args, conn, 0.05, outcome) if args.wait else None
    if args.json:
        output.json(firing or asked)
    elif firing:
        history.describe("outcome", firing)
    else:
        output.say(f"Asked for firing {asked['id']}; `scheduler history` will have its outcome.")
    return int(firing is not None and firing["status"] != "succeeded")


def cancel(args: Args) -> None:
    with connect(args) as conn:
        definition.require_known(conn, args.name)
        count = rows(conn, "cancel_job", name=args.name)[0]["firings"]
    if count:
        output.say(f"Asked {output.counted(count, 'firing')} of {args.name} to stop.")
    else:
        output.say(f"{args.name} is not running.")


def freeze(args: Args) -> None:
    def quiet(conn: Connection) -> bool | None:
        now = situation(conn)
        if now["running"] and not now["daemons"]:
            raise Unusable(
                "frozen, but firings are recorded as running and no daemon is alive to close "
                "them; start one with `scheduler run`"
            )
        # A manual firing starts in a freeze too.
        busy = now["running"] + (now["requested"] if now["daemons"] else 0)
        output.progress(f"waiting for {output.counted(busy, 'firing')}" if busy else "")
        return None if busy else True

    with connect(args) as conn:
        rows(conn, "freeze")
        output.say("Frozen: nothing fires on its schedule until `scheduler thaw`.")
        if args.wait:
            poll(args, conn, 0.1, quiet)
            output.say("Nothing is running.")
        elif running := situation(conn)["running"]:
            output.say(f"Still running: {output.counted(running, 'firing')}; --wait waits.")


def thaw(args: Args) -> None:
    with connect(args) as conn:
        frozen = situation(conn)["frozen_at"]
        rows(conn, "thaw")
    output.say(
        "Thawed: jobs go on from their next occurrences." if frozen else "It was not frozen."
    )
