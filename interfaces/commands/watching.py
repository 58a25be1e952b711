"""Seeing how jobs are: status and show."""

import shutil
import time
from itertools import groupby, pairwise

from interfaces.commands import definition, history, output
from interfaces.commands.command import (
    Args,
    Commands,
    Connection,
    Row,
    add_command,
    add_limit,
    connect,
    poll,
    rows,
)
from interfaces.commands.output import Styled, Text
from interfaces.commands.times import occurrences, relative, span, when
from jobs.errors import BadInput
from jobs.payload import body_text, dumps
from scheduler import Schedule

NO_DAEMON = "No daemon is alive, so nothing fires. Start one with `scheduler run`."
_MARKS = {"succeeded": ".", "failed": "F", "unknown": "?", "skipped": "s", "running": ">"}
_STATE_COLOURS = {"paused": "yellow", "invalid": "red", "done": "dim"}
_BARS = "▁▂▃▄▅▆▇█"
_CHANGES = 10


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "status",
        status,
        "list the jobs and their last outcomes, troubled ones first",
        "scheduler status --watch",
        json=True,
    )
    parser.add_argument("--watch", action="store_true", help="refresh every two seconds")
    add_limit(parser)
    parser = add_command(
        commands,
        "show",
        show,
        "print one job: its definition, changes, durations and last error",
        "scheduler show nightly-vacuum",
        json=True,
    )
    parser.add_argument("name", metavar="NAME")


def situation(conn: Connection) -> Row:
    return rows(conn, "situation")[0]


def hindrances(now: Row) -> list[str]:
    """Why scheduled jobs do not fire."""
    found = [] if now["daemons"] else [NO_DAEMON]
    if now["frozen_at"]:
        since = f"{now['frozen_by']} since {when(now['frozen_at'], brief=True)}"
        found.append(f"Frozen by {since}, until `scheduler thaw`.")
    return found


def _strip(outcomes: list[str]) -> list[Styled]:
    return [history.painted(s, _MARKS.get(s, "?") * len([*run])) for s, run in groupby(outcomes)]


def _state(job: Row) -> Styled:
    return Styled(job["state"], _STATE_COLOURS.get(job["state"], ""))


def _cells(job: Row, frozen: bool) -> list[Text]:
    last = job["last_status"]
    upcoming = when(job["next_at"], job["timezone"], brief=output.is_terminal())
    return [
        job["name"],
        _state(job),
        job["schedule"],
        "frozen" if frozen and upcoming else upcoming,
        _strip(job["outcomes"]),
        [history.painted(last), Styled(f" {relative(job['last_at'])}")] if last else "",
    ]


def status(args: Args) -> None:
    with connect(args) as conn:
        if args.watch:
            poll(args, conn, 2, lambda conn: _status(args, conn))
        else:
            _status(args, conn)


def _status(args: Args, conn: Connection) -> None:
    redraw = args.watch and output.is_terminal() and not args.json
    limit = args.limit
    if redraw:
        limit = min(limit or 1000, max(1, shutil.get_terminal_size().lines - 8))
    now = situation(conn) | rows(conn, "job_counts")[0]
    jobs = rows(conn, "job_states", limit=limit)
    if redraw:
        output.clear()
    if args.json:
        output.json(now | {"jobs": jobs}, depth=0 if args.watch else 2)
    else:
        for hindrance in hindrances(now):
            output.line(Styled(hindrance, "red"))
        output.line(
            f"{output.counted(now['total'], 'job')}, {now['troubled']:,} troubled, "
            f"{now['running']:,} running; {output.counted(now['daemons'], 'daemon')}"
        )
        if jobs:
            output.table(
                ("job", "state", "schedule", "next", "last 20", "last"),
                [_cells(job, bool(now["frozen_at"])) for job in jobs],
                drop=("schedule", "last"),
                cut=("job", "schedule"),
            )
        else:
            output.say("Define one with `scheduler add` or `scheduler apply`.")
        if output.is_terminal() and any(job["outcomes"] for job in jobs):
            legend = "  ".join(f"{mark} {status}" for status, mark in _MARKS.items())
            output.line(Styled(f"{legend}  (newest last)", "dim"))
    if len(jobs) == limit and limit < now["total"]:
        more = "" if redraw else "; -n N or --all shows more"
        output.say(f"These are {limit:,} of {now['total']:,} jobs{more}.")


def _changes(conn: Connection, name: str) -> list[Row]:
    """The latest versions, each with what sets it apart from the one before."""
    changes = []
    versions = rows(conn, "job_changes", name=name, limit=_CHANGES + 1)
    for new, old in pairwise([*versions, {"removed": True}]):
        if new["removed"] or old["removed"]:
            what = "removed" if new["removed"] else "created"
        else:
            before, after = definition.written(old), definition.written(new)
            differing = [key for key in after if dumps(before[key]) != dumps(after[key])]
            what = ", ".join(_change(key, before[key], after[key]) for key in differing)
        changes.append(
            {k: new[k] for k in ("version", "changed_at", "changed_by")} | {"what": what}
        )
    return changes[:_CHANGES]


def _change(key: str, before: object, after: object) -> str:
    if key == "active":
        return "resumed" if after else "paused"
    if isinstance(before, dict) and isinstance(after, dict):
        keys = [k for k in before | after if dumps(before.get(k, {})) != dumps(after.get(k, {}))]
        return f"payload ({', '.join(keys)})"
    return key if key == "description" else f"{key} {body_text(before)} -> {body_text(after)}"


def _upcoming(job: Row) -> list[str]:
    if job["state"] not in ("active", "pending"):
        return []
    try:
        return occurrences(Schedule(job["schedule"], job["timezone"]), time.time(), 3)
    except BadInput as error:  # no daemon has seen it yet
        job["invalid_reason"] = str(error)
        return []


def show(args: Args) -> None:
    with connect(args) as conn:
        stored = definition.stored(conn, args.name)
        job = stored | definition.written(stored)
        for state in rows(conn, "job_state", name=args.name):
            job |= state
        recent = history.newest(conn, args.name, 40, failed=False)[::-1]
        errors = rows(conn, "last_error", name=args.name, read=history.SEARCHED)
        job |= {
            "next": _upcoming(job),
            "durations": [s for firing in recent if (s := history.took(firing)) is not None],
            "running_firings": rows(conn, "running_firings", name=args.name),
            "last_error": errors[0] if errors else None,
            "changes": _changes(conn, args.name),
        }
        now = situation(conn)
    if args.json:
        return output.json(job, depth=2)
    for hindrance in hindrances(now):
        output.line(Styled(hindrance, "red"))
    _print_definition(job)
    output.line()
    _print_firings(job)
    output.line()
    output.table(
        ("version", "changed", "by", "what"),
        [
            (str(c["version"]), when(c["changed_at"]), c["changed_by"], c["what"])
            for c in job["changes"]
        ],
        cut=("by", "what"),
    )
    if len(job["changes"]) == _CHANGES < job["version"]:
        output.say("Earlier versions are in scheduler.job_versions.")


def _print_definition(job: Row) -> None:
    output.labelled("name", job["name"])
    if job["description"]:
        output.labelled("description", job["description"])
    output.labelled("state", _state(job))
    if job["invalid_reason"]:
        output.labelled("", Styled(job["invalid_reason"], "red"))
    for key in ("schedule", "timezone", "action"):
        output.labelled(key, job[key])
    for key, value in job["payload"].items():
        output.labelled(f"  {key}", body_text(value))
    output.labelled("timeout", "the handler's" if job["timeout"] == "none" else job["timeout"])
    output.labelled("overlap", "allowed" if job["overlap"] else "no")
    output.labelled("grace", job["grace"])


def _print_firings(job: Row) -> None:
    output.labelled("next", "\n".join(when(at, job["timezone"]) for at in job["next"]) or "none")
    if durations := job["durations"]:
        longest = max(durations)
        bars = "".join(_BARS[round(7 * s / longest) if longest else 0] for s in durations)
        output.labelled("durations", f"{bars}  {span(min(durations))} to {span(longest)}")
    output.labelled("last success", when(job["last_success_at"]) or "none")
    for firing in job["running_firings"]:
        history.describe("now", firing)
    if job["last_error"]:
        history.describe("last error", job["last_error"])
