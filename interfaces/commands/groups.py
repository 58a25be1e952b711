"""`scheduler group`: how many firings of a group may run at once."""

import argparse

from interfaces import validation
from interfaces.commands import output
from interfaces.commands.command import Args, Commands, add_command, count, environment
from interfaces.commands.connection import connect
from jobs.errors import QUOTED_NAME, BadInput, Faults, suggestion
from jobs.groups import USUAL_LIMIT, read_group
from sql.store.database import Database
from sql.store.groups import Group

_FORMS = "NAME N | list | remove NAME"


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "group",
        group,
        "set how many firings of a group run at once; list or remove groups",
        "scheduler group heavy 2\nscheduler group list\nscheduler group remove heavy",
        json=True,
    )
    parser.usage = f"%(prog)s [options] {_FORMS}"
    parser.add_argument("words", nargs="*", default=[], help=argparse.SUPPRESS)


def group(args: Args) -> None:
    match args.words:
        case [] | ["list"]:
            _list(args)
        case ["remove", name]:
            _remove(args, name)
        case [name, limit] if name != "remove":
            _put(args, name, limit)
        case _:
            args.parser.error(f"give {_FORMS}")


def _list(args: Args) -> None:
    with connect(args) as db:
        groups = db.groups.all().values()
    if args.json:
        output.json([each._asdict() for each in groups])
    elif groups:
        rows = [(g.name, str(g.max_running), str(g.running), str(g.jobs)) for g in groups]
        output.table(("group", "max running", "running", "jobs"), rows, cut=("group",))
    else:
        output.say("No groups; `scheduler edit NAME --group GROUP` puts a job in one.")


def _put(args: Args, name: str, limit: str) -> None:
    try:
        draft = read_group(name, {"max_running": count(limit)})
    except argparse.ArgumentTypeError as error:
        raise BadInput(str(error), field="N") from None
    with connect(args) as db:
        validation.Validator(db, environment(args)).validate_groups([draft])
        if draft.faults:
            raise Faults(draft.faults)
        db.groups.put({draft.name: draft.max_running})
        stored = db.groups.all().get(draft.name)
    if args.json:
        output.json(
            {"name": draft.name, "max_running": draft.max_running, "changed": draft.differs}
        )
        return
    output.say(f"Group {draft.name} runs {output.counted(draft.max_running, 'firing')} at a time.")
    if not stored or not stored.jobs:
        output.say("No job is in it yet; `add` and `edit` take --group.")


def _remove(args: Args, name: str) -> None:
    with connect(args) as db:
        found = _existing(db, db.jobs.full_name(name))
        if found.jobs:
            raise BadInput(
                f"group {found.name!r} has {output.counted(found.jobs, 'job')}",
                "`scheduler edit NAME --group ''` takes one out",
            )
        db.groups.put({found.name: USUAL_LIMIT})  # all that there is to a group with no jobs
    if args.json:
        output.json({"removed": found.name})
    else:
        output.say(f"Removed group {found.name}.")


def _existing(db: Database, name: str) -> Group:
    groups = db.groups.all()
    if name not in groups:
        remedy = suggestion(name, groups) or "`scheduler group list` lists them"
        raise BadInput(f"no group named {name[:QUOTED_NAME]!r}", remedy)
    return groups[name]
