"""What the timeline says in words, the same in the terminal and on the page."""

from typing import NamedTuple

from interfaces.commands.output import counted
from interfaces.commands.times import span, stamp
from interfaces.timeline.axis import clock, iso
from interfaces.timeline.chart import TROUBLE, Chart, Row
from interfaces.timeline.forecast import EXPECTED
from jobs.durations import HOUR, MICROSECONDS, MINUTE, format_duration
from jobs.text import one_line
from sql.store.timeline import MOST_JOBS, Bar

SLOW = "slow"
_FINDINGS_OF_A_KIND = 4
_NAMES_LISTED = 3
_SECONDS_MATTER_BELOW = 10 * MINUTE
_MINUTES_MATTER_BELOW = 24 * HOUR
_VERBS = {"failed": "failed", "unknown": "had an unknown outcome", "skipped": "was skipped"}


class Finding(NamedTuple):
    kind: str  # SLOW, a status, or EXPECTED
    subject: str
    text: str


def length(seconds: float | None) -> str:
    """As 4.5s, 1m20s or 2h30m: bars are compared, so "2h" is too rough."""
    if seconds is None:
        return ""
    if seconds < MINUTE:
        return span(seconds)
    unit = MINUTE if seconds < _MINUTES_MATTER_BELOW else HOUR
    if seconds < _SECONDS_MATTER_BELOW:
        unit = 1
    return format_duration(round(seconds / unit) * unit)


def times_usual(row: Row, bar: Bar) -> str:
    factor = bar.longest / max(row.usual or 0, 1 / MICROSECONDS)
    return f"{factor:,.1f}".removesuffix(".0") + "x"


def heading(chart: Chart) -> str:
    since, until, ahead_until = chart.window
    start, end = (stamp(iso(at)) for at in (since, until))
    ahead = f", and {length(ahead_until - until)} ahead" if ahead_until > until else ""
    return (
        f"{start} to {end}{ahead}: "
        f"{counted(chart.total_jobs, 'job')}, {counted(chart.total_firings, 'firing')}"
    )


def omissions(chart: Chart) -> list[str]:
    notes = []
    if chart.left_out:
        notes.append(f"Left out: {chart.left_out:,} of {counted(chart.total_jobs, 'job')}.")
    if not chart.is_whole:
        notes.append(f"Named overlaps and what is to come count only {len(chart.telling)} jobs.")
    if not chart.all_compared:
        notes.append(f"Beyond the {MOST_JOBS} longest, a slow job may go unnoticed.")
    return notes


def findings(chart: Chart) -> list[Finding]:
    rows = chart.rows
    slow = [(row, bar) for row in rows if (bar := row.slowest)][:_FINDINGS_OF_A_KIND]
    troubled = [row for row in rows if any(map(row.count, TROUBLE))]
    troubled.sort(key=lambda row: not row.count("failed"))
    del troubled[_FINDINGS_OF_A_KIND:]
    found = [_slow(chart, row, bar) for row, bar in slow]
    if more := chart.slow_jobs - len(slow):
        found.append(Finding(SLOW, counted(more, "more job"), "took over twice the usual time"))
    found += [_trouble(chart, row) for row in troubled]
    if more := chart.troubled_jobs - len(troubled):
        text = "had a failed, unknown or skipped firing"
        found.append(Finding("failed", counted(more, "more job"), text))
    if worst := chart.collision:
        text = f"are set to overlap at {clock(worst.start, chart.window)}"
        found.append(Finding(EXPECTED, _listed(worst.names), text))
    return found


def _listed(names: list[str]) -> str:
    if len(names) > _NAMES_LISTED + 1:
        names = [*names[:_NAMES_LISTED], f"{len(names) - _NAMES_LISTED:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _slow(chart: Chart, row: Row, bar: Bar) -> Finding:
    verb = "has been running for" if bar.kind == "running" else "took"
    text = (
        f"{verb} {length(bar.longest)} from {clock(bar.start, chart.window)}, "
        f"{times_usual(row, bar)} its usual {length(row.usual)}"
    )
    if others := chart.overlapping(row, bar):
        text += f", and overlapped {_listed(others)}"
    return Finding(SLOW, row.name, text)


def _trouble(chart: Chart, row: Row) -> Finding:
    kind = next(kind for kind in TROUBLE if row.count(kind))
    last = max((bar for bar in row.bars if bar.kind == kind), key=lambda bar: bar.end)
    often = f" {row.count(kind):,} times, last" if row.count(kind) > 1 else ""
    error = f": {one_line(last.error)}" if last.error else ""
    return Finding(
        kind, row.name, f"{_VERBS[kind]}{often} at {clock(last.end, chart.window)}{error}"
    )
