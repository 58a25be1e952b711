"""The one set of data behind every form of the timeline."""

from collections.abc import Iterable
from datetime import datetime
from math import ceil, floor
from typing import NamedTuple

from interfaces.timeline.forecast import EXPECTED, forecast
from jobs.durations import HOUR
from jobs.schedule import is_alert
from jobs.selection import Selection
from sql.store.database import Database
from sql.store.status import Situation
from sql.store.timeline import Bar, JobPlan, Step, Window

USUAL_JOBS = 300
TROUBLE = ("failed", "unknown", "skipped")
_NOTICEABLE_SECONDS = 1  # a briefer overlap is not named


class Row(NamedTuple):
    name: str
    plan: JobPlan | None  # None once the job is removed
    firings: int
    longest: float | None
    usual: float | None
    bars: list[Bar]  # by their start

    @property
    def state(self) -> str:
        return self.plan.state if self.plan else "removed"

    @property
    def slowest(self) -> Bar | None:
        """Of the bars that took more than twice the usual time."""
        return max((b for b in self.bars if b.slow), key=lambda bar: bar.longest, default=None)

    @property
    def note(self) -> str:
        """What explains its bars, or their absence."""
        if self.state not in ("active", "pending"):
            return self.state
        return "alert" if self.plan and is_alert(self.plan.schedule) else ""

    def count(self, kind: str) -> int:
        return sum(bar.firings or 0 for bar in self.bars if bar.kind == kind)


class Level(NamedTuple):
    """How many firings ran at once, from one instant to another."""

    start: float
    end: float
    most: int
    throughout: int
    expected: bool


class Collision(NamedTuple):
    start: float
    names: list[str]


class Chart(NamedTuple):
    window: Window
    situation: Situation
    telling: list[Row]  # in the order in which they deserve their room
    most_rows: int  # the others still count in overlaps, and in what is expected
    at_once: list[Level]
    collision: Collision | None  # the worst one to come
    total_jobs: int
    total_firings: int
    troubled_jobs: int
    slow_jobs: int
    all_compared: bool

    @property
    def rows(self) -> list[Row]:
        """Those that took longest first."""
        drawn = self.telling[: self.most_rows]
        return sorted(drawn, key=lambda row: (-_size(row), not row.bars, row.name))

    @property
    def left_out(self) -> int:
        return max(0, self.total_jobs - self.most_rows)

    @property
    def is_whole(self) -> bool:
        """Whether every job counts in overlaps, and in what is expected."""
        return len(self.telling) == self.total_jobs

    @property
    def frozen_since(self) -> float | None:
        frozen_at = self.situation.frozen_at
        return datetime.fromisoformat(frozen_at).timestamp() if frozen_at else None

    def overlapping(self, of: Row, slow: Bar) -> list[str]:
        """The other jobs that were at work during a bar, those with the most of it first."""
        shares = {
            row.name: sum(
                max(0, min(slow.end, bar.end) - max(slow.start, bar.start))
                for bar in row.bars
                if is_solid(bar) and bar.kind != EXPECTED
            )
            for row in self.telling
            if row is not of
        }
        names = [name for name, share in shares.items() if share >= _NOTICEABLE_SECONDS]
        return sorted(names, key=lambda name: (-shares[name], name))


def is_solid(bar: Bar) -> bool:
    """False if its firings were at work for only a small part of it."""
    return bar.firings == 1 or 2 * bar.busy > bar.end - bar.start


def _size(row: Row) -> float:
    if row.longest is not None:
        return row.longest
    return max((bar.longest for bar in row.bars if bar.kind == EXPECTED), default=0)


def usual_ahead(past_seconds: float) -> float:
    return min(past_seconds / 2, 12 * HOUR)


def gather(
    db: Database,
    selection: Selection,
    window: Window,
    *,
    most_rows: int,
    with_errors: bool,
) -> Chart:
    situation, most_jobs = db.status.situation(), max(most_rows, USUAL_JOBS)
    survey = db.timeline.survey(window, selection, most_jobs=most_jobs, with_errors=with_errors)
    looks_ahead = window.ahead_until > window.until and not situation.frozen_at
    coming = forecast(survey.plans, window) if looks_ahead else {}
    rows = [
        Row(
            **job._asdict(),
            plan=survey.plans.get(job.name),
            bars=survey.bars[job.name] + coming.get(job.name, []),
        )
        for job in survey.jobs
    ]
    expected = [bar for row in rows for bar in row.bars if bar.kind == EXPECTED]
    return Chart(
        window=window,
        situation=situation,
        telling=rows,
        most_rows=most_rows,
        at_once=[
            *_levels(survey.steps, window.since, window.until, window.step, expected=False),
            *_levels(
                _steps(expected, window),
                window.until,
                window.ahead_until,
                window.step,
                expected=True,
            ),
        ],
        collision=_collision(rows, window.until),
        total_jobs=survey.total_jobs,
        total_firings=survey.total_firings,
        troubled_jobs=survey.troubled_jobs,
        slow_jobs=survey.slow_jobs,
        all_compared=survey.all_compared,
    )


def _collision(rows: list[Row], now: float) -> Collision | None:
    """The first start to come at which the most jobs are expected to be at work."""
    bars = sorted(
        (bar.start, bar.end, row.name)
        for row in rows
        for bar in row.bars
        if bar.kind == EXPECTED and bar.firings and bar.longest >= _NOTICEABLE_SECONDS
    )
    worst = None
    ends: dict[str, float] = {}
    for start, end, name in bars:
        ends = {other: at for other, at in ends.items() if at - start >= _NOTICEABLE_SECONDS}
        ends[name] = end
        if start > now and len(ends) > (len(worst.names) if worst else 1):
            worst = Collision(start, list(ends))
    return worst


def _steps(expected: list[Bar], window: Window) -> Iterable[Step]:
    """Of what is to come, as the database gives them of the past."""
    brief = window.step / 1000
    changes = []
    for bar in expected:
        # When a band's firings start is not known, so it is left out.
        if bar.firings:
            changes += [(bar.start, 1), (max(bar.end, bar.start + brief), -1)]
    steps: dict[int, Step] = {}
    level = 0
    for at, rise in sorted(changes):
        level += rise
        number = floor((at - window.until) / window.step) if at > window.until else -1
        step = steps.get(number, Step(number, level, level, 0))
        steps[number] = Step(
            number, max(step.most, level), min(step.least, level), step.rise + rise
        )
    return steps.values()


def _levels(
    steps: Iterable[Step], first: float, last: float, length: float, *, expected: bool
) -> list[Level]:
    """Steps with the same figures are joined, and those in which nothing ran are left out."""
    by_number = {step.step_number: step for step in steps}
    running = by_number[-1].rise if -1 in by_number else 0
    levels: list[Level] = []
    for number in range(ceil((last - first) / length)):
        step = by_number.get(number, Step(number, running, running, 0))
        start, end = first + number * length, min(last, first + (number + 1) * length)
        level = Level(start, end, max(running, step.most), min(running, step.least), expected)
        if levels and levels[-1]._replace(start=start, end=end) == level:
            levels[-1] = levels[-1]._replace(end=end)
        else:
            levels.append(level)
        running += step.rise
    return [level for level in levels if level.most]
