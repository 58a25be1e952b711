"""`scheduler history`: the records of firings."""

from typing import NamedTuple

from interfaces.commands import output, records
from interfaces.commands.command import Args, Commands, add_command, add_limit, add_pattern
from interfaces.commands.connection import connect, poll
from interfaces.commands.output import Styled
from interfaces.commands.times import parse_past, relative, span, stamp
from interfaces.follower import Follower
from interfaces.lookup import select_jobs
from jobs.errors import BadInput
from jobs.text import one_line
from sql.store.database import Database
from sql.store.firings import FiringFilter, FiringRecord

_FOLLOW_SECONDS = 0.25
_HEADINGS = ("firing", "job", "started", "when", "status", "took", "error or detail")


class Cells(NamedTuple):
    firing: str
    job: str
    started: str
    when: str
    status: Styled
    took: str
    remark: str


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "history",
        history,
        "list firings, the newest first",
        "scheduler history nightly-vacuum --failed --since 7d",
        json=True,
    )
    add_pattern(parser, "; removed ones too")
    parser.add_argument("--failed", action="store_true", help="only failed, unknown and skipped")
    parser.add_argument("--since", metavar="WHEN", help="running or ended since: 2h, or an instant")
    end = parser.add_mutually_exclusive_group()
    end.add_argument("--until", metavar="WHEN", help="started by then: 1h, or an instant")
    end.add_argument(
        "-f", "--follow", action="store_true", help="oldest first, then each firing as it ends"
    )
    add_limit(parser)


def history(args: Args) -> None:
    since = None if args.since is None else parse_past("since", args.since)
    until = None if args.until is None else parse_past("until", args.until)
    if since is not None and until is not None and until < since:
        raise BadInput("is earlier than since", "a duration counts back from now", field="until")
    with connect(args) as db:
        only = FiringFilter(select_jobs(db.jobs, args.pattern, removed_too=True), args.failed)
        if args.follow:
            _follow(args, db, only, since)
            return
        # One more than is shown tells whether there are more.
        limit = None if args.limit is None else args.limit + 1
        firings = db.firings.newest(only, limit=limit, since=since, until=until)
    shown = firings[: args.limit]
    if args.json:
        output.json([firing._asdict() for firing in shown])
    elif shown:
        drop = ["firing", "took", "started"]
        if only.jobs.name is not None:
            drop.insert(0, "job")
        output.table(_HEADINGS, map(_cells, shown), drop=drop, cut=("job", "error or detail"))
    else:
        narrowed = args.failed or args.since or args.until
        output.say("No such firings." if narrowed else "No firings yet.")
    if len(firings) > len(shown):
        output.say(f"These are the newest {len(shown)}; -n N or --all shows more.")


def _cells(firing: FiringRecord) -> Cells:
    seconds = records.took(firing)
    remark = one_line(firing.error or firing.detail or "")
    if firing.manual:
        stands_for = f", for {stamp(firing.scheduled_for)}"
        remark = f"(manual{'' if firing.scheduled_for == firing.due_at else stands_for}) {remark}"
    return Cells(
        firing=str(firing.id),
        job=firing.job_name,
        started=stamp(records.instant(firing), brief=output.is_terminal()),
        when=relative(records.instant(firing)),
        status=records.outcome(firing.status, firing.warnings),
        took="" if seconds is None else span(seconds),
        remark=remark,
    )


def _follow(args: Args, db: Database, only: FiringFilter, since: float | None) -> None:
    def tell(firings: list[FiringRecord]) -> None:
        for firing in firings:
            if args.json:
                output.json(firing._asdict(), depth=0)
            else:
                cells = _cells(firing)
                start = f"{stamp(records.instant(firing))}  {cells.firing}  {cells.job}  "
                output.line(start, cells.status, f"  {cells.took}  {cells.remark}")

    follower = Follower(db.firings, only)
    earlier = db.firings.newest(only, limit=args.limit, since=since)
    tell(follower.catch_up(earlier[::-1]))
    poll(args, db, lambda db: tell(follower.step(db.firings)), every=_FOLLOW_SECONDS, endless=True)
