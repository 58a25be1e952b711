"""Defining one job: add and edit."""

import argparse
import time
from typing import Any

from interfaces import validation
from interfaces.commands import output
from interfaces.commands.command import (
    Args,
    Commands,
    add_command,
    add_unchecked,
    count,
    environment,
)
from interfaces.commands.connection import connect
from interfaces.commands.times import PREVIEWED, occurrences, when
from interfaces.commands.words import read_words
from interfaces.lookup import existing_job
from jobs.drafts import Draft, read_draft
from jobs.errors import BadInput
from jobs.fields import FIELDS, FLAG, Definition, written
from jobs.payload import Payload
from jobs.schedule import is_alert, schedule_note
from scheduler import Schedule
from sql.store.database import Database


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "add",
        add,
        "define a new job",
        "scheduler add nightly-vacuum '30 2 * * *' execute_sql \\\n"
        "    statement='VACUUM ANALYZE orders' --timezone Europe/Berlin",
    )
    parser.add_argument("name", metavar="NAME")
    _add_fields(parser, new=True)
    parser.add_argument(
        "--paused", dest="active", action="store_false", default=None, help="do not fire it yet"
    )

    parser = add_command(
        commands,
        "edit",
        edit,
        "change what is named of a job, and keep the rest",
        "scheduler edit nightly-vacuum --schedule '0 3 * * *' statement='VACUUM orders'",
    )
    parser.add_argument("name", metavar="NAME")
    _add_fields(parser, new=False)
    parser.add_argument(
        "--unset", metavar="KEY", action="append", default=[], help="take a key out of the payload"
    )
    parser.add_argument(
        "--if-version", metavar="N", type=count, help="refuse unless the job is at this version"
    )


def _add_fields(parser: argparse.ArgumentParser, *, new: bool) -> None:
    for field in FIELDS.values():
        option = field.option
        if option is None:
            continue
        if field.required and new:
            parser.add_argument(field.name, metavar=option.metavar, help=option.help)
        elif field.kind is FLAG:
            either_way = argparse.BooleanOptionalAction
            parser.add_argument(option.flag, dest=field.name, action=either_way, help=option.help)
        else:
            parser.add_argument(
                option.flag, dest=field.name, metavar=option.metavar, help=option.help
            )
    parser.add_argument(
        "words", metavar="KEY=TEXT", nargs="*", default=[], help="the payload; or KEY:=JSON"
    )
    add_unchecked(parser)


def _named_fields(args: Args) -> dict[str, Any]:
    return {
        name: value for name, value in vars(args).items() if name in FIELDS and value is not None
    }


def _validate(args: Args, db: Database, draft: Draft) -> None:
    validation.Validator(db, environment(args), unchecked=args.unchecked).validate([draft])


def add(args: Args) -> None:
    payload = read_words("payload", args.words)
    draft = read_draft(args.name, _named_fields(args) | {"payload": payload})
    with connect(args) as db:
        _validate(args, db, draft)
        if draft.version:
            raise BadInput(
                f"a job named {draft.name!r} already exists", "`scheduler edit` changes it"
            )
        draft.raise_faults()
        validation.store(db.jobs, [draft])
        offset = db.jobs.start_offset(draft.name, draft.definition)
    paused = args.active is False
    if is_alert(draft.definition["schedule"]):
        output.say(f"Added {draft.name}." + (" It is paused." if paused else ""))
    else:
        heading = "It is paused; it would fire at:" if paused else "Next:"
        output.say(f"Added {draft.name}. {heading}")
    _preview(draft.definition, offset)


def edit(args: Args) -> None:
    named, keys = _named_fields(args), read_words("payload", args.words)
    if not (named or keys or args.unset):
        raise BadInput("name something to change", "see `scheduler edit --help`")
    with connect(args) as db:
        old = existing_job(db.jobs, db.jobs.full_name(args.name))
        if args.if_version not in (None, old.version):
            raise BadInput(
                f"job {old.name!r} is at version {old.version}, not {args.if_version}",
                "`scheduler show` says who changed what",
            )
        payload = _without(old.definition["payload"], args.unset) | keys
        draft = read_draft(old.name, written(old.definition) | named | {"payload": payload})
        _validate(args, db, draft)
        draft.raise_faults()
        draft.version = old.version  # what it keeps was read at this version
        validation.store(db.jobs, [draft])
        offset = db.jobs.start_offset(draft.name, draft.definition)
    if not draft.changes:
        output.say(f"{draft.name} is already so.")
        return
    changes = ", ".join(draft.changes)
    output.say(f"Changed {changes} of {draft.name}, now at version {draft.version}.")
    if {"schedule", "timezone", "spread"} & set(draft.changes):
        _preview(draft.definition, offset)


def _without(payload: Payload, keys: list[str]) -> Payload:
    if absent := set(keys) - payload.keys():
        remedy = f"its keys are {', '.join(payload)}"
        raise BadInput(f"has no key {min(absent)!r}", remedy, field="payload")
    return {key: value for key, value in payload.items() if key not in keys}


def _preview(definition: Definition, offset: float) -> None:
    zone = definition["timezone"]
    schedule = Schedule(definition["schedule"], zone)
    for instant in occurrences(schedule, time.time(), PREVIEWED, offset):
        output.line(when(instant, zone))
    if note := schedule_note(schedule.form):
        output.say(note)
