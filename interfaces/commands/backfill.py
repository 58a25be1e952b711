"""`scheduler backfill`: firing a job's past occurrences, one after another."""

import time
from math import ceil
from typing import NamedTuple

from interfaces.commands import output, records
from interfaces.commands.command import Args, Commands, add_command
from interfaces.commands.connection import connect, poll
from interfaces.commands.output import counted
from interfaces.commands.status import NO_DAEMON
from interfaces.commands.times import in_zone, occurrences_between, parse_period, span, stamp
from interfaces.lookup import existing_job
from jobs.errors import BadInput
from jobs.schedule import Trouble
from scheduler import Schedule
from sql.store.database import Database
from sql.store.firings import FiringRecord

_MOST_OCCURRENCES = 10_000
_FIRST_POLL_SECONDS, _POLL_SECONDS = 0.004, 0.25
_QUIET_SECONDS = 1  # a shorter wait is not worth a word


class Plan(NamedTuple):
    job: str
    schedule: Schedule
    to_fire: list[int]
    left_out: list[int]
    after_id: int  # it has judged the job's records up to this one

    def iso(self, occurrence: float) -> str:
        return in_zone(occurrence, self.schedule)

    def stamp(self, occurrence: float) -> str:
        return stamp(self.iso(occurrence), str(self.schedule.zone))


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "backfill",
        backfill,
        "fire the past occurrences that a job lacks, oldest first",
        "scheduler backfill daily-load --from 2025-01-02 --to 2025-01-05 --dry-run",
        json=True,
    )
    parser.add_argument("name", metavar="NAME")
    for option, dest, meaning in (
        ("--from", "start", "an instant or a date, in the job's zone if it has no offset"),
        ("--to", "end", "likewise, or now; both ends count, and a date is its whole day"),
    ):
        parser.add_argument(option, dest=dest, metavar="WHEN", required=True, help=meaning)
    parser.add_argument("--dry-run", action="store_true", help="list them and fire nothing")
    parser.add_argument(
        "--again", action="store_true", help="fire them all, whatever history has or has lost"
    )


def backfill(args: Args) -> int:
    firings: list[FiringRecord] = []
    with connect(args) as db:
        plan = _plan(args, db)
        _announce(args, plan)
        try:
            if not args.dry_run:
                _fire_all(args, db, plan, firings)
        finally:  # Ctrl-C and a removed job too leave an account of what was done
            remaining = plan.to_fire[sum(firing.status == "succeeded" for firing in firings) :]
            _conclude(args, plan, firings, remaining)
    return 1 if remaining and not args.dry_run else 0


def _plan(args: Args, db: Database) -> Plan:
    job = existing_job(db.jobs, db.jobs.full_name(args.name))
    schedule = Schedule(job.definition["schedule"], job.definition["timezone"])
    if isinstance(schedule.form, Trouble):
        raise BadInput(f"job {job.name!r} is an alert, which has no past occurrences to fire")
    wanted = _span(args, schedule, db.status.now())
    past = db.missed.past(job.name, wanted)
    fired = set() if args.again else set(past.fired)
    to_fire = [at for at in wanted if at not in fired]
    plan = Plan(job.name, schedule, to_fire, [at for at in wanted if at in fired], past.newest_id)
    if to_fire and to_fire[0] < past.whole_from and not args.again:
        raise BadInput(
            f"history reaches back only to {plan.stamp(ceil(past.whole_from))}, "
            "so it cannot tell what fired before",
            "start later, or pass --again to fire every occurrence of the span",
            field="--from",
        )
    return plan


def _span(args: Args, schedule: Schedule, now: float) -> list[int]:
    start = parse_period("--from", args.start, schedule.zone, now)
    end = parse_period("--to", args.end, schedule.zone, now)
    for option, period in (("--from", start), ("--to", end)):
        if period.first > now:
            raise BadInput("is yet to come", "a backfill ends at `now` or before", field=option)
    if start.first > end.last:
        raise BadInput("is after --to", field="--from")
    found = occurrences_between(schedule, start.first, min(end.last, now), _MOST_OCCURRENCES + 1)
    if len(found) > _MOST_OCCURRENCES:
        last = in_zone(found[_MOST_OCCURRENCES - 1], schedule)
        raise BadInput(
            f"the span has more than {_MOST_OCCURRENCES:,} occurrences",
            f"split it: the first part can go --to {last}",
        )
    return found


def _announce(args: Args, plan: Plan) -> None:
    if not plan.to_fire and not plan.left_out:
        output.say(f"{plan.job} has no occurrence in that span.")
        return
    left_out = f"; {len(plan.left_out):,} left out as succeeded, unknown or running"
    output.say(
        f"{counted(len(plan.to_fire), 'occurrence')} of {plan.job} to fire"
        f"{left_out if plan.left_out else ''}."
    )
    if args.dry_run and not args.json:
        for occurrence in plan.to_fire:
            output.line(plan.stamp(occurrence))


def _fire_all(args: Args, db: Database, plan: Plan, firings: list[FiringRecord]) -> None:
    """Adds each record to `firings` as it ends."""
    for number, occurrence in enumerate(plan.to_fire, 1):
        label = f"{number:,}/{len(plan.to_fire):,}  {plan.stamp(occurrence)}  "
        output.progress(label)
        turn = _Turn(plan, occurrence)
        try:
            firing = poll(args, db, turn.outcome, every=_POLL_SECONDS, at_first=_FIRST_POLL_SECONDS)
        except KeyboardInterrupt:
            if turn.firing_id:
                output.say(f"Firing {turn.firing_id} goes on; `scheduler cancel` stops it.")
            raise
        finally:
            output.progress("")
        firings.append(firing)
        if not args.json:
            seconds = records.took(firing)
            took = "" if seconds is None else f" after {span(seconds)}"
            outcome = records.outcome(firing.status, firing.warnings)
            output.line(label, outcome, f"{took}, firing {firing.id}")
            output.flush()
        if firing.status != "succeeded":
            output.say(f"Firing {firing.id}: {firing.error}")
            return


class _Turn:
    """One occurrence's way to its outcome. A step that a lost connection cut short is repeated."""

    def __init__(self, plan: Plan, occurrence: int) -> None:
        self._plan, self._occurrence = plan, occurrence
        self._began = time.monotonic()
        self._said = ""
        self.firing_id: int | None = None

    def outcome(self, db: Database) -> FiringRecord | None:
        plan = self._plan
        firing = db.firings.find(plan.job, self.firing_id) if self.firing_id else None
        if firing and firing.status != "running":
            return firing
        if not db.status.situation().daemons:
            self._say_once(f"{NO_DAEMON} The backfill waits for it.")
        elif not firing and not (self.firing_id and db.firings.is_requested(self.firing_id)):
            # It has no firing yet, or had the daemon's own, and that was handed back.
            self.firing_id = db.missed.fire(plan.job, self._occurrence, after_id=plan.after_id)
            if not self.firing_id and time.monotonic() - self._began > _QUIET_SECONDS:
                self._say_once(f"Waiting for another firing of {plan.job} to end.")
        return None

    def _say_once(self, text: str) -> None:
        if text != self._said:
            output.progress("")
            output.say(text)
        self._said = text


def _conclude(args: Args, plan: Plan, firings: list[FiringRecord], remaining: list[int]) -> None:
    if args.json:
        report = {
            "job_name": plan.job,
            "left_out": list(map(plan.iso, plan.left_out)),
            "firings": [firing._asdict() for firing in firings],
            "remaining": list(map(plan.iso, remaining)),
        }
        output.json(report, depth=2)
    if args.dry_run:
        output.say("This was a dry run; nothing fired.")
    elif remaining:
        output.say(
            f"Stopped with {counted(len(remaining), 'occurrence')} to go, "
            f"--from {plan.iso(remaining[0])}."
        )
