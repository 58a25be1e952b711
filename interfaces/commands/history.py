"""The records of firings: history, and how one record is printed."""

from datetime import datetime

from interfaces.commands import definition, output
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
from interfaces.commands.times import parse_past, relative, span, stamp, when

_COLOURS = {
    "succeeded": "green",
    "failed": "red",
    "unknown": "red",
    "skipped": "yellow",
    "running": "cyan",
}
# How far below the newest id --follow looks for records that are yet to be committed.
_LOOK_BACK = 10_000
# No index has the time of a firing's end, so a search by it reads at most so many records.
SEARCHED = 100_000


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "history",
        history,
        "list firings, the newest first",
        "scheduler history nightly-vacuum --failed --since 7d",
        json=True,
    )
    parser.add_argument("name", metavar="NAME", nargs="?", help="only this job, removed or not")
    parser.add_argument("--failed", action="store_true", help="only failed, unknown and skipped")
    parser.add_argument("--since", metavar="WHEN", help="running or ended since: 2h, or an instant")
    parser.add_argument(
        "-f", "--follow", action="store_true", help="oldest first, then each firing as it ends"
    )
    add_limit(parser)


def painted(status: str, text: str = "") -> Styled:
    return Styled(text or status, _COLOURS.get(status, ""))


def took(firing: Row) -> float | None:
    if not firing["started_at"] or not firing["ended_at"]:
        return None
    start, end = (datetime.fromisoformat(firing[key]) for key in ("started_at", "ended_at"))
    return max(0, (end - start).total_seconds())


def describe(label: str, firing: Row) -> None:
    """One record in full."""
    status, seconds = firing["status"], took(firing)
    output.labelled(
        label,
        [
            painted(status),
            Styled("" if seconds is None else f" after {span(seconds)}"),
            Styled(f", firing {firing['id']}, {when(_instant(firing))}"),
        ],
    )
    for key in ("error", "detail"):
        if firing[key]:
            output.labelled(f"  {key}", firing[key])


def _instant(firing: Row) -> str:
    return str(firing["started_at"] or firing["ended_at"])


def _cells(firing: Row) -> list[Text]:
    seconds, status = took(firing), firing["status"]
    return [
        str(firing["id"]),
        firing["job_name"],
        stamp(_instant(firing), brief=output.is_terminal()),
        relative(_instant(firing)),
        painted(status),
        "" if seconds is None else span(seconds),
        "(manual) " * firing["manual"]
        + " ".join((firing["error"] or firing["detail"] or "").split()),
    ]


def newest(
    conn: Connection, name: str | None, limit: int | None, failed: bool, since: float | None = None
) -> list[Row]:
    query = "all_firings" if name is None else "job_firings"
    read = limit if since is None else limit and limit + SEARCHED
    return rows(conn, query, name=name, limit=limit, read=read, failed=failed, since=since)


def history(args: Args) -> None:
    since = None if args.since is None else parse_past("since", args.since)
    with connect(args) as conn:
        if args.name is not None:
            definition.require_known(conn, args.name)
        if args.follow:
            return _follow(args, conn, since)
        firings = newest(conn, args.name, args.limit and args.limit + 1, args.failed, since)
    shown = firings[: args.limit]
    if args.json:
        output.json(shown)
    elif shown:
        output.table(
            ("firing", "job", "started", "when", "status", "took", "error or detail"),
            map(_cells, shown),
            drop=("job",) * (args.name is not None) + ("firing", "took", "started"),
            cut=("job", "error or detail"),
        )
    else:
        output.say("No such firings." if args.failed or args.since else "No firings yet.")
    if len(firings) > len(shown):
        output.say(f"These are the newest {len(shown)}; -n N or --all shows more.")


class Follower:
    """Finds each record once, when it has ended. Ids neither appear nor end in order."""

    def __init__(self, conn: Connection, name: str | None, failed: bool) -> None:
        self.filter = {"name": name, "failed": failed}
        self.after = max([0, *(row["id"] - _LOOK_BACK for row in rows(conn, "newest_firing"))])
        # Each id that may yet end. If it has no record, a transaction below this may be writing it.
        self.awaited: dict[int, int] = {}
        self.step(conn, wanted=False)

    def step(self, conn: Connection, wanted: bool = True) -> list[Row]:
        [news] = rows(
            conn,
            "firings_since",
            after=self.after,
            awaited=list(self.awaited),
            wanted=wanted,
            **self.filter,
        )
        top = max([self.after, *news["ended"], *news["unfinished"]])
        fresh = [*range(max(self.after, top - 10 * _LOOK_BACK) + 1, top + 1), *news["unfinished"]]
        self.awaited = {k: v for k, v in self.awaited.items() if v > news["oldest_transaction"]}
        self.awaited |= dict.fromkeys(fresh, news["next_transaction"] + 1)
        for ended in news["ended"]:
            self.awaited.pop(ended, None)
        self.after = top
        return list(news["firings"])

    def has_passed(self, firing: Row) -> bool:
        return firing["id"] <= self.after and firing["id"] not in self.awaited


def _follow(args: Args, conn: Connection, since: float | None) -> None:
    def tell(firings: list[Row]) -> None:
        for firing in firings:
            if args.json:
                output.json(firing, depth=0)
            else:
                number, job, _, _, status, seconds, text = _cells(firing)
                at = stamp(_instant(firing))
                output.line(f"{at}  {number}  {job}  ", status, f"  {seconds}  {text}")

    follower = Follower(conn, args.name, args.failed)
    earlier = newest(conn, args.name, args.limit, args.failed, since)
    tell([firing for firing in reversed(earlier) if follower.has_passed(firing)])
    poll(args, conn, 0.25, lambda conn: tell(follower.step(conn)))
