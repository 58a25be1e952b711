"""What happened in a period, summed up for drawing. Instants are seconds since the epoch."""

import json
from typing import NamedTuple

from jobs.selection import Selection
from sql.client import Client

MOST_JOBS = 500  # that are compared with their usual duration, and so that can be drawn
_MOST_BARS = 9000
_STEPS = 480


class Window(NamedTuple):
    """Records are drawn up to `until`, and from there on what is to come."""

    since: float
    until: float
    ahead_until: float

    @property
    def length(self) -> float:
        return self.ahead_until - self.since

    @property
    def step(self) -> float:
        """The stretch of time for which firings that ran at once are counted."""
        return self.length / _STEPS


class Bar(NamedTuple):
    """One firing, or several of one job and kind that are close together."""

    kind: str
    start: float
    end: float
    due: float
    firings: int | None  # None for occurrences to come that are too many to count
    busy: float  # their durations, added up
    longest: float
    slow: bool = False
    firing_id: int | None = None  # of the latest
    error: str | None = None


class JobFigures(NamedTuple):
    name: str
    firings: int
    longest: float | None
    usual: float | None


class Step(NamedTuple):
    """How many firings ran after each start or end within one step."""

    step_number: int
    most: int
    least: int
    rise: int  # starts less ends


class JobPlan(NamedTuple):
    """What decides when a job will run."""

    name: str
    state: str
    schedule: str
    timezone: str
    next_at: float | None
    start_offset: float
    overlap: bool
    grace: float | None
    timeout: float | None
    group: str | None
    places: int | None  # of its group
    usual: float | None
    running_since: list[float]


class Survey(NamedTuple):
    total_jobs: int
    total_firings: int
    troubled_jobs: int
    slow_jobs: int
    all_compared: bool  # no job that may have been slow was passed over
    jobs: list[JobFigures]  # the most telling first
    bars: dict[str, list[Bar]]
    steps: list[Step]  # of all selected jobs, drawn or not
    plans: dict[str, JobPlan]  # of the jobs that still exist, and of the others in their groups


class TimelineStore:
    def __init__(self, client: Client) -> None:
        self._client = client

    def survey(
        self, window: Window, selection: Selection, *, most_jobs: int, with_errors: bool
    ) -> Survey:
        text = self._client.value(
            str,
            "timeline_survey",
            **window._asdict(),
            **selection._asdict(),
            step=window.step,
            most_jobs=most_jobs,
            most_compared=MOST_JOBS,
            most_bars=_MOST_BARS,
            with_errors=with_errors,
        )
        found = json.loads(text)
        jobs = [JobFigures(**job) for job in found.pop("jobs")]
        bars: dict[str, list[Bar]] = {job.name: [] for job in jobs}
        for bar in found.pop("bars"):
            bars[bar.pop("name")].append(Bar(**bar))
        steps = [Step(**step) for step in found.pop("steps")]
        plans = {plan["name"]: JobPlan(**plan) for plan in found.pop("plans")}
        return Survey(jobs=jobs, bars=bars, steps=steps, plans=plans, **found)
