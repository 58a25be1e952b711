"""Defining one job: add, edit, and next to try a schedule first."""

import argparse
import time
from datetime import datetime

from interfaces.commands import definition, output
from interfaces.commands.command import (
    Args,
    Commands,
    Row,
    add_command,
    add_unchecked,
    connect,
    count,
    environment,
)
from interfaces.commands.jobs_file import parse_json
from interfaces.commands.times import occurrences, parse_instant, when
from jobs.errors import BadInput
from scheduler import Schedule


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "add",
        add,
        "define a new job",
        "scheduler add nightly-vacuum '30 2 * * *' execute_sql \\\n"
        "    statement='VACUUM ANALYZE' --timezone Europe/Berlin",
    )
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("schedule", metavar="SCHEDULE", help="such as '30 2 * * *' or '@every 90s'")
    parser.add_argument("action", metavar="ACTION", help="the action type, such as execute_sql")
    _add_fields(parser)
    parser.add_argument(
        "--paused", dest="active", action="store_false", default=None, help="do not fire it yet"
    )

    parser = add_command(
        commands,
        "edit",
        edit,
        "change what is named of a job, and keep the rest",
        "scheduler edit nightly-vacuum --schedule '0 3 * * *' statement=VACUUM",
    )
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--schedule")
    parser.add_argument("--action")
    _add_fields(parser)
    parser.add_argument(
        "--unset", metavar="KEY", action="append", default=[], help="take a key out of the payload"
    )
    parser.add_argument(
        "--if-version", metavar="N", type=count, help="refuse unless the job is at this version"
    )

    parser = add_command(
        commands,
        "next",
        next_,
        "list a schedule's occurrences; needs no database",
        "scheduler next '0 9 * * fri#2' --timezone Europe/Berlin -n 3",
        json=True,
        servers=False,
    )
    parser.add_argument("schedule", metavar="SCHEDULE")
    parser.add_argument("--timezone", metavar="ZONE", default="UTC", help="IANA name (UTC)")
    parser.add_argument("--after", metavar="INSTANT", help="ISO 8601; in ZONE if it has no offset")
    parser.add_argument("-n", type=count, default=5, help="how many (5)")


def _add_fields(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words", metavar="KEY=TEXT", nargs="*", default=[], help="the payload; or KEY:=JSON"
    )
    parser.add_argument("--timezone", metavar="ZONE", help="IANA name (UTC)")
    parser.add_argument(
        "--timeout", metavar="DURATION", help="longest the action may take; none: the handler's"
    )
    parser.add_argument(
        "--overlap",
        action=argparse.BooleanOptionalAction,
        help="whether it may fire while its last firing still runs (no)",
    )
    parser.add_argument("--grace", metavar="DURATION", help="how late it may start, or none (1h)")
    parser.add_argument("--description", metavar="TEXT")
    add_unchecked(parser)


def _named(args: Args) -> Row:
    return {k: v for k, v in vars(args).items() if k in definition.DEFAULTS and v is not None}


def _payload(words: list[str]) -> Row:
    payload: Row = {}
    for word in words:
        left, equals, text = word.partition("=")
        key = left.removesuffix(":")
        if not key or not equals:
            raise BadInput(
                f"payload: {word[:40]!r} is not KEY=TEXT or KEY:=JSON; quote what has spaces or *"
            )
        if key in payload:
            raise BadInput(f"payload: {key!r} is given twice")
        try:
            payload[key] = text if key == left else parse_json(text)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"payload: {key}:= needs JSON ({error}); for text, use {key}=") from None
    return payload


def add(args: Args) -> None:
    job = definition.read(args.name, _named(args) | {"payload": _payload(args.words)})
    with connect(args) as conn:
        definition.Reviewer(conn, environment(args), args.unchecked).review([job])
        if job.version:
            raise BadInput(f"a job named {job.name!r} already exists; `scheduler edit` changes it")
        job.raise_faults()
        definition.write(conn, [job])
    paused = args.active is False
    output.say(f"Added {job.name}. " + ("It is paused; it would fire at:" if paused else "Next:"))
    _preview(job.values)


def edit(args: Args) -> None:
    named, keys = _named(args), _payload(args.words)
    if not (named or keys or args.unset):
        raise BadInput("name something to change; see `scheduler edit --help`")
    with connect(args) as conn:
        old = definition.stored(conn, args.name)
        if args.if_version not in (None, old["version"]):
            raise BadInput(
                f"job {args.name!r} is at version {old['version']}, not {args.if_version}; "
                "`scheduler show` says who changed what"
            )
        if absent := set(args.unset) - old["payload"].keys():
            raise BadInput(
                f"payload: has no key {min(absent)!r}; its keys are {', '.join(old['payload'])}"
            )
        payload = {k: v for k, v in old["payload"].items() if k not in args.unset} | keys
        job = definition.read(args.name, definition.written(old) | named | {"payload": payload})
        definition.Reviewer(conn, environment(args), args.unchecked).review([job])
        job.raise_faults()
        job.version = old["version"]  # what it keeps was read at this version
        definition.write(conn, [job])
    if not job.changes:
        output.say(f"{job.name} is already so.")
        return
    output.say(f"Changed {', '.join(job.changes)} of {job.name}, now at version {job.version}.")
    if {"schedule", "timezone"} & {*job.changes}:
        _preview(job.values)


def _preview(job: Row) -> None:
    for instant in occurrences(Schedule(job["schedule"], job["timezone"]), time.time(), 3):
        output.line(when(instant, job["timezone"]))


def next_(args: Args) -> None:
    schedule = Schedule(args.schedule, args.timezone)
    after = time.time() if args.after is None else parse_instant("after", args.after, schedule.zone)
    if args.n > 100_000:
        raise BadInput("-n: 100000 at most")
    try:
        schedule.first(after)
        found = occurrences(schedule, after, args.n)
    except BadInput:
        raise
    except (ValueError, OverflowError):
        raise BadInput("-n: that many reach past the year 9999") from None
    if args.json:
        output.json(found)
    else:
        for instant in found:
            day = datetime.fromisoformat(instant).strftime("%a ")
            output.line(day, when(instant, args.timezone))
