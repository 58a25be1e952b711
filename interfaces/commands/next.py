"""`scheduler next`: trying a schedule before a job gets it."""

import time
from datetime import datetime

from interfaces.commands import output
from interfaces.commands.command import Args, Commands, add_command, count
from interfaces.commands.times import parse_instant, preview, when
from jobs.errors import BadInput
from jobs.schedule import schedule_note
from scheduler import Schedule

_USUAL_COUNT = 5
_LARGEST_COUNT = 100_000


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "next",
        list_occurrences,
        "list a schedule's occurrences; needs no database",
        "scheduler next '0 9 * * fri#2' --timezone Europe/Berlin -n 3",
        json=True,
        servers=False,
    )
    parser.add_argument("schedule", metavar="SCHEDULE")
    parser.add_argument("--timezone", metavar="ZONE", default="UTC", help="IANA name (UTC)")
    parser.add_argument("--after", metavar="INSTANT", help="ISO 8601; in ZONE if it has no offset")
    parser.add_argument("-n", type=count, default=_USUAL_COUNT, help="how many (%(default)s)")


def list_occurrences(args: Args) -> None:
    schedule = Schedule(args.schedule, args.timezone)
    after = time.time() if args.after is None else parse_instant("after", args.after, schedule.zone)
    if args.n > _LARGEST_COUNT:
        raise BadInput(f"{_LARGEST_COUNT} at most", field="-n")
    found = preview(schedule, after, args.n, field="-n")
    if args.json:
        output.json(found)
    else:
        for instant in found:
            day = datetime.fromisoformat(instant).strftime("%a ")
            output.line(day, when(instant, args.timezone))
    if note := schedule_note(schedule.form):
        output.say(note)
