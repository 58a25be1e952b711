"""Acting on jobs: pause, resume, remove, fire and cancel."""

from collections.abc import Callable

from interfaces.commands import output, records
from interfaces.commands.command import Args, Commands, add_command, count
from interfaces.commands.connection import connect, poll
from interfaces.commands.status import NO_DAEMON
from interfaces.commands.times import in_zone, occurrences_between, parse_period
from interfaces.lookup import existing_job, require_all, require_known, select_names
from jobs.errors import QUOTED_NAME, BadInput
from jobs.selection import Selection, is_pattern
from scheduler import Schedule
from sql.store.database import Database
from sql.store.firings import FiringRecord
from sql.store.jobs import JobStore, StoredJob

_NAMES_LISTED = 20
_UNCHANGED = "Nothing changed."
_OUTCOME_POLL_SECONDS = 0.05


def register(commands: Commands) -> None:
    for name, run, summary in (
        ("pause", pause, "stop jobs from firing on their schedules"),
        ("resume", resume, "let paused jobs fire again, from their next occurrence"),
    ):
        parser = add_command(commands, name, run, summary, f"scheduler {name} reindex 'billing/*'")
        parser.add_argument(
            "words", metavar="PATTERN", nargs="+", help="a job's name, or a pattern"
        )

    parser = add_command(
        commands,
        "remove",
        remove,
        "remove jobs; their firings and versions stay",
        "scheduler remove reindex rollup",
    )
    parser.add_argument("words", metavar="NAME", nargs="+")
    parser.add_argument("--if-exists", action="store_true", help="pass over a name that no job has")
    parser.add_argument(
        "--if-version", metavar="N", type=count, help="refuse unless the job is at this version"
    )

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
        "--for",
        dest="scheduled_for",
        metavar="INSTANT",
        help="the past occurrence that it stands for; in the job's zone if it has no offset",
    )
    parser.add_argument(
        "--wait", action="store_true", help="print the outcome, and exit 0 only if it succeeded"
    )
    parser = add_command(
        commands, "cancel", cancel, "stop a job's running firings", "scheduler cancel reindex"
    )
    parser.add_argument("name", metavar="NAME")


def pause(args: Args) -> None:
    _change(args, JobStore.pause, "Paused")


def resume(args: Args) -> None:
    _change(args, JobStore.resume, "Resumed")


def remove(args: Args) -> None:
    with connect(args) as db:
        names = sorted(set(db.jobs.full_names(args.words)))
        if args.if_version is not None and len(names) > 1:
            raise BadInput("is the version of one job", "name only one", field="--if-version")
        _refuse_patterns(db.jobs, names)
        if not args.if_exists:
            require_all(db.jobs, names, _UNCHANGED)
        removed = db.jobs.remove(names, if_version=args.if_version, if_exists=args.if_exists)
    output.say(f"Removed {_listed(removed)}." if removed else "There was nothing to remove.")


def _refuse_patterns(jobs: JobStore, names: list[str]) -> None:
    for name in filter(is_pattern, names):
        if not jobs.has_any(Selection.of_name(name), removed_too=True):
            raise BadInput(
                f"no job named {name[:QUOTED_NAME]!r}, and `remove` takes no patterns",
                "name each job; `scheduler status PATTERN` lists them",
            )


def _change(args: Args, change: Callable[[JobStore, list[str]], None], done: str) -> None:
    """All of the jobs or none. In order of name, so that two writers cannot deadlock."""
    with connect(args) as db:
        names = select_names(db.jobs, args.words, _UNCHANGED)
        change(db.jobs, names)
    output.say(f"{done} {_listed(names)}.")


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_LISTED
    return ", ".join(names[:_NAMES_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def fire(args: Args) -> int:
    def outcome(db: Database) -> FiringRecord | None:
        firing = db.firings.find(name, firing_id)
        return firing if firing and firing.status != "running" else None

    with connect(args) as db:
        job = existing_job(db.jobs, db.jobs.full_name(args.name))
        name, instant = job.name, None
        if args.scheduled_for is not None:
            instant = _past_instant(args.scheduled_for, job, db.status.now())
        firing_id = db.firings.fire(name, scheduled_for=instant)
        if instant and not args.json:
            output.say(f"It stands for {instant}.")
        if not db.status.situation().daemons:
            output.say(NO_DAEMON, f"Firing {firing_id} waits for it, within the job's grace.")
        if args.wait:
            firing = poll(args, db, outcome, every=_OUTCOME_POLL_SECONDS)
            if args.json:
                output.json(firing._asdict())
            else:
                records.print_record("outcome", firing)
            return 0 if firing.status == "succeeded" else 1
    if args.json:
        output.json({"id": firing_id})
    else:
        output.say(f"Asked for firing {firing_id}; `scheduler history` will have its outcome.")
    return 0


def _past_instant(text: str, job: StoredJob, now: float) -> str:
    """A date means the job's occurrence on that day, if it has just one, and else midnight."""
    schedule = Schedule(job.definition["schedule"], job.definition["timezone"])
    period = parse_period("--for", text, schedule.zone, now)
    within = occurrences_between(schedule, period.first, period.last, most=2)
    instant = within[0] if len(within) == 1 else period.first
    if instant > now:
        raise BadInput(f"{in_zone(instant, schedule)} is yet to come", field="--for")
    return in_zone(instant, schedule)


def cancel(args: Args) -> None:
    with connect(args) as db:
        name = db.jobs.full_name(args.name)
        require_known(db.jobs, name)
        asked = db.firings.cancel(name)
    if asked:
        output.say(f"Asked {output.counted(asked, 'firing')} of {name} to stop.")
    else:
        output.say(f"{name} is not running.")
