"""A maintenance window: freeze and thaw."""

from functools import cache
from typing import NamedTuple

from interfaces.commands import output
from interfaces.commands.command import Args, Commands, add_command, add_limit
from interfaces.commands.connection import connect, poll
from interfaces.commands.times import in_zone
from jobs.errors import BadInput
from scheduler import parse_schedule
from sql import Unusable
from sql.store.database import Database
from sql.store.missed import HeldJob

_QUIET_POLL_SECONDS = 0.1


class Miss(NamedTuple):
    occurrence: int  # the job's first that the freeze held back
    job: HeldJob

    def iso(self) -> str:
        return in_zone(self.occurrence, parse_schedule(self.job.schedule, self.job.timezone))


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "freeze",
        freeze,
        "let nothing fire on its schedule until thaw",
        "scheduler freeze --wait && ./upgrade.sh && scheduler thaw",
    )
    parser.add_argument("--wait", action="store_true", help="return once nothing is running")
    parser = add_command(
        commands,
        "thaw",
        thaw,
        "end a freeze or adopt a copy, and list what was missed; nothing is caught up",
        "scheduler thaw",
        json=True,
    )
    add_limit(parser)


def freeze(args: Args) -> None:
    with connect(args) as db:
        db.status.freeze()
        output.say("Frozen: nothing fires on its schedule until `scheduler thaw`.")
        if args.wait:
            poll(args, db, _quiet, every=_QUIET_POLL_SECONDS)
            output.say("Nothing is running.")
        elif running := db.status.situation().running:
            output.say(f"Still running: {output.counted(running, 'firing')}; --wait waits.")


def _quiet(db: Database) -> bool | None:
    """True once nothing runs or is about to, and until then None."""
    situation = db.status.situation()
    if situation.running and not situation.daemons:
        raise Unusable(
            "frozen, but firings are recorded as running and no daemon is alive to close them",
            "start one with `scheduler run`",
        )
    busy = situation.running
    if situation.daemons:
        busy += situation.requested  # a manual firing starts in a freeze too
    output.progress(f"waiting for {output.counted(busy, 'firing')}" if busy else "")
    return None if busy else True


def thaw(args: Args) -> None:
    with connect(args) as db:
        before = db.status.situation()
        held = db.missed.held_jobs() if before.frozen_at else []  # a thaw moves them on
        thawed_at = db.status.thaw()
    if before.is_copy:
        output.say("Adopted this copy of the database.")
    output.say(
        "Thawed: jobs go on from their next occurrences."
        if before.frozen_at
        else "It was not frozen."
    )
    misses = _misses(held, thawed_at)
    shown = misses[: args.limit]
    if args.json:
        jobs = [{"name": miss.job.name, "first_missed": miss.iso()} for miss in shown]
        output.json({"was_frozen": bool(before.frozen_at), "missed": len(misses), "jobs": jobs}, 2)
    elif misses:
        output.table(("job", "first missed"), [(m.job.name, m.iso()) for m in shown], cut=("job",))
        part = f"; these are {len(shown):,} of them" if len(shown) < len(misses) else ""
        output.say(
            f"{output.counted(len(misses), 'job')} missed an occurrence{part}.",
            "`scheduler backfill NAME --from FIRST_MISSED --to now` catches one up.",
        )


def _misses(held: list[HeldJob], thawed_at: float) -> list[Miss]:
    """The latest first: those of rare jobs, which matter most, would be lost among the rest."""
    first_after = cache(_first_after)  # many jobs share a schedule
    misses = []
    for job in held:
        if job.since <= thawed_at:
            after = job.since if job.pending else job.since - job.start_offset - 1
            first = first_after(job.schedule, job.timezone, int(after))
            if first is not None and first <= thawed_at:
                misses.append(Miss(first, job))
    return sorted(misses, key=lambda miss: (-miss.occurrence, miss.job.name))


def _first_after(schedule: str, zone: str, instant: int) -> int | None:
    try:
        return parse_schedule(schedule, zone).after(instant)
    except (BadInput, OSError):  # `status` tells of that
        return None
