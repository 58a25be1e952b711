"""`scheduler show`: everything about one job."""

import time
from datetime import datetime
from itertools import zip_longest
from typing import Any, NamedTuple

from interfaces.commands import output, records
from interfaces.commands.command import Args, Commands, add_command
from interfaces.commands.connection import connect
from interfaces.commands.output import Styled
from interfaces.commands.status import painted_state, print_hindrances
from interfaces.commands.times import PREVIEWED, occurrences, span, when
from interfaces.lookup import existing_job, no_such_job
from jobs.durations import format_duration
from jobs.errors import BadInput
from jobs.fields import FIELDS, Definition, Place, written
from jobs.payload import body_text, dumps
from jobs.schedule import is_alert
from jobs.selection import Selection
from scheduler import Schedule
from sql.store.database import Database
from sql.store.firings import FiringFilter, FiringRecord
from sql.store.jobs import StoredJob, Version
from sql.store.status import JobState

_BARS = "▁▂▃▄▅▆▇█"
_CHANGES_SHOWN = 10
_DURATIONS_SHOWN = 40
_WORST_AMONG = 1000  # of its latest firings


class Change(NamedTuple):
    version: int
    changed_at: str
    changed_by: str
    what: str


class Report(NamedTuple):
    job: StoredJob
    status: JobState
    start_offset: float
    upcoming: list[str]  # when it will start
    durations: list[float]
    usual: float | None
    worst: FiringRecord | None
    running: list[FiringRecord]
    last_error: FiringRecord | None
    warned: FiringRecord | None  # its latest success, if that is recent and gave warnings
    changes: list[Change]


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "show",
        show,
        "print one job: its definition, changes, durations and last error",
        "scheduler show nightly-vacuum",
        json=True,
    )
    parser.add_argument("name", metavar="NAME")


def show(args: Args) -> None:
    with connect(args) as db:
        report = _report(db, db.jobs.full_name(args.name))
        situation = db.status.situation()
    if args.json:
        output.json(_as_json(report), depth=2)
        return
    print_hindrances(situation)
    _print_definition(report.job, report.status)
    output.line()
    _print_firings(report)
    output.line()
    _print_changes(report)


def _report(db: Database, name: str) -> Report:
    job = existing_job(db.jobs, name)
    status = db.status.of_job(name)
    if status is None:  # it was removed just now
        raise no_such_job(db.jobs, name)
    offset, upcoming = db.jobs.start_offset(name, job.definition), []
    if is_alert(job.definition["schedule"]):
        upcoming = [status.next_at] if status.next_at else []
    elif status.state == "pending" or status.next_at:
        try:
            schedule = Schedule(job.definition["schedule"], job.definition["timezone"])
            upcoming = occurrences(schedule, _started_until(status, offset), PREVIEWED, offset)
        except BadInput as error:  # no daemon has seen it yet
            status = status._replace(invalid_reason=str(error))
    recent = db.firings.newest(FiringFilter(Selection.of_name(name)), limit=_DURATIONS_SHOWN)
    durations = [records.took(firing) for firing in reversed(recent)]
    success = next((firing for firing in recent if firing.status == "succeeded"), None)
    return Report(
        job=job,
        status=status,
        start_offset=offset,
        upcoming=upcoming,
        durations=[seconds for seconds in durations if seconds is not None],
        usual=db.firings.usual_seconds(name),
        worst=db.firings.longest(name, among=_WORST_AMONG),
        running=db.firings.running(name),
        last_error=db.firings.last_error(name),
        warned=success if success and success.warnings else None,
        changes=_changes(db.jobs.versions(name, limit=_CHANGES_SHOWN + 1)),
    )


def _started_until(status: JobState, offset: float) -> float:
    """Later occurrences are yet to start. With an offset, some of those may have passed."""
    now = time.time()
    if not status.next_at:
        return now
    before_next = datetime.fromisoformat(status.next_at).timestamp() - 1
    return min(now, max(now, before_next) - offset)


def _changes(newest_first: list[Version]) -> list[Change]:
    changes = [
        Change(new.version, new.changed_at, new.changed_by, _difference(old, new))
        for new, old in zip_longest(newest_first, newest_first[1:])
    ]
    return changes[:_CHANGES_SHOWN]


def _difference(old: Version | None, new: Version) -> str:
    if new.removed:
        return "removed"
    if old is None or old.removed:
        return "created"
    before, after = written(old.definition), written(new.definition)
    differing = _differing_keys(before, after)
    return ", ".join(_field_difference(name, before[name], after[name]) for name in differing)


def _differing_keys(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Values are compared as JSON, in which 1.0 is not 1.00."""
    return [
        key
        for key in before | after
        if key not in before or key not in after or dumps(before[key]) != dumps(after[key])
    ]


def _field_difference(name: str, before: Any, after: Any) -> str:
    if name == "active":
        return "resumed" if after else "paused"
    if name == "description":
        return name
    if isinstance(before, dict) and isinstance(after, dict):
        return f"{name} ({', '.join(_differing_keys(before, after))})"
    return f"{name} {body_text(before)} -> {body_text(after)}"


def _as_json(report: Report) -> dict[str, Any]:
    return {
        "name": report.job.name,
        "tenant": report.job.tenant,
        **written(report.job.definition),
        "version": report.job.version,
        **report.status._asdict(),
        "start_offset": report.start_offset,
        "next": report.upcoming,
        "durations": report.durations,
        "usual_duration": report.usual,
        "worst_duration": records.took(report.worst) if report.worst else None,
        "running_firings": [firing._asdict() for firing in report.running],
        "last_error": report.last_error._asdict() if report.last_error else None,
        "warned": report.warned._asdict() if report.warned else None,
        "changes": [change._asdict() for change in report.changes],
    }


def _print_definition(job: StoredJob, status: JobState) -> None:
    output.labelled("name", job.name)
    if job.tenant:
        output.labelled("tenant", job.tenant)
    _print_fields(job.definition, Place.ABOVE_STATE)
    output.labelled("state", painted_state(status.state))
    if status.invalid_reason:
        output.labelled("", Styled(status.invalid_reason, "red"))
    _print_fields(job.definition, Place.BELOW_STATE)


def _print_fields(definition: Definition, place: Place) -> None:
    for field in FIELDS.values():
        if field.place is place:
            for label, text in field.shown(definition[field.name]):
                output.labelled(label, text)


def _print_firings(report: Report) -> None:
    zone = report.job.definition["timezone"]
    watches = report.job.definition["active"] and is_alert(report.job.definition["schedule"])
    no_time = "when a job turns troubled or recovers" if watches else "none"
    output.labelled("next", "\n".join(when(at, zone) for at in report.upcoming) or no_time)
    if report.start_offset:
        output.labelled("offset", f"{format_duration(report.start_offset)} after each occurrence")
    if durations := report.durations:
        extremes = f"{span(min(durations))} to {span(max(durations))}"
        output.labelled("durations", f"{_bars(durations)}  {extremes}")
    if report.usual is not None:
        output.labelled("usual", span(report.usual))
    if worst := report.worst:
        which = f"{worst.status}, firing {worst.id}, {when(worst.started_at)}"
        output.labelled("worst", f"{span(records.took(worst) or 0)}, {which}")
    output.labelled("last success", when(report.status.last_success_at) or "none")
    if report.warned:
        records.print_record("warned", report.warned)
    for firing in report.running:
        records.print_record("now", firing)
    if report.last_error:
        records.print_record("last error", report.last_error)


def _bars(durations: list[float]) -> str:
    longest = max(durations) or 1
    tallest = len(_BARS) - 1
    return "".join(_BARS[round(tallest * seconds / longest)] for seconds in durations)


def _print_changes(report: Report) -> None:
    output.table(
        ("version", "changed", "by", "what"),
        [(str(c.version), when(c.changed_at), c.changed_by, c.what) for c in report.changes],
        cut=("by", "what"),
    )
    if len(report.changes) == _CHANGES_SHOWN and report.job.version > _CHANGES_SHOWN:
        output.say("Earlier versions are in scheduler.job_versions.")
