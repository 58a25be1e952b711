"""`scheduler timeline`: what ran when, and what is to come."""

from pathlib import Path

from interfaces.commands import output
from interfaces.commands.command import Args, Commands, add_command, add_pattern, count
from interfaces.commands.connection import connect
from interfaces.commands.times import parse_past
from interfaces.lookup import select_jobs
from interfaces.timeline import page, terminal
from interfaces.timeline.as_json import as_json
from interfaces.timeline.chart import USUAL_JOBS, gather, usual_ahead
from jobs.durations import DAY, parse_duration
from jobs.errors import BadInput
from sql.store.timeline import MOST_JOBS, Window

_TERMINAL_ROWS = 30
_MOST_DAYS = 366


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "timeline",
        timeline,
        "draw what ran long, overlapped or failed, and what is to come",
        "scheduler timeline --since 8h\nscheduler timeline 'billing/*' --html night.html",
        json=True,
    )
    add_pattern(parser)
    parser.add_argument("--since", metavar="WHEN", help="8h ago, or an instant; default 24h")
    parser.add_argument("--until", metavar="WHEN", help="the same; default now")
    parser.add_argument(
        "--ahead", metavar="TIME", help="0 for none; default half of the past, at most 12h"
    )
    parser.add_argument("--html", metavar="FILE", help="write one self-contained page; - is stdout")
    parser.add_argument(
        "-n",
        "--limit",
        metavar="N",
        type=count,
        help=f"draw at most N jobs ({_TERMINAL_ROWS}; on a page, {USUAL_JOBS})",
    )


def timeline(args: Args) -> None:
    if args.json and args.html is not None:
        raise BadInput("--json and --html are two forms", "give one")
    most_rows = args.limit or (_TERMINAL_ROWS if args.html is None else USUAL_JOBS)
    if most_rows > MOST_JOBS:
        raise BadInput(f"at most {MOST_JOBS}", "choose jobs with a PATTERN", field="limit")
    with connect(args) as db:
        window = _window(args, db.status.now())
        selection = select_jobs(db.jobs, args.pattern, removed_too=True)
        chart = gather(db, selection, window, most_rows=most_rows, with_errors=True)
    if args.json:
        output.json(as_json(chart), depth=2)
    elif args.html is None:
        terminal.draw(chart)
    else:
        _write(args.html, page.render(chart))


def _window(args: Args, now: float) -> Window:
    end = now if args.until is None else parse_past("until", args.until, now)
    until = min(end, now)
    since = until - DAY if args.since is None else parse_past("since", args.since, now)
    if until - since < 1:
        problem = "must be at least a second before " + ("now" if until == now else "--until")
        raise BadInput(problem, "a duration counts back from now", field="since")
    if args.until is None:
        end += usual_ahead(until - since) if args.ahead is None else _ahead(args.ahead)
    elif args.ahead is not None:
        raise BadInput("--until and --ahead each say where it ends", "give one")
    if end - since > _MOST_DAYS * DAY:
        raise BadInput(f"a timeline may span {_MOST_DAYS} days")
    return Window(since, until, end)


def _ahead(text: str) -> float:
    return 0 if text.strip() in ("0", "none") else parse_duration("ahead", text)


def _write(file: str, text: str) -> None:
    if file == "-":
        output.verbatim(text)
        return
    try:
        Path(file).write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"cannot write {file!r}: {error.strerror}", field="html") from None
    output.say(f"Wrote {file}.")
