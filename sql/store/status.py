"""How the installation and its jobs are now, and the freeze."""

from typing import NamedTuple

from jobs.selection import EVERY_JOB, Selection
from sql.client import Client, Instant


class Situation(NamedTuple):
    frozen_at: Instant | None
    frozen_by: str | None
    is_copy: bool  # and so frozen, until a thaw adopts it
    running: int
    requested: int
    daemons: int  # that are alive
    draining: int  # of those


class JobCounts(NamedTuple):
    total: int
    troubled: int
    warned: int


class JobSummary(NamedTuple):
    name: str
    tenant: str | None
    state: str
    troubled: bool
    schedule: str
    timezone: str
    action: str
    next_at: Instant | None
    running: bool
    last_status: str | None
    last_at: Instant | None
    last_warnings: int | None
    outcomes: list[str]  # the newest last
    warnings: list[int | None]  # of each of the outcomes


class JobState(NamedTuple):
    state: str
    next_at: Instant | None
    running: bool
    invalid_reason: str | None
    last_success_at: Instant | None


class StatusStore:
    def __init__(self, client: Client) -> None:
        self._client = client

    def situation(self, jobs: Selection = EVERY_JOB) -> Situation:
        """It counts the firings of these jobs."""
        return self._client.row(
            Situation, "situation", every_job=jobs == EVERY_JOB, **jobs._asdict()
        )

    def now(self) -> float:
        """By the database's clock, in seconds since the epoch."""
        return self._client.value(float, "now")

    def counts(self, jobs: Selection) -> JobCounts:
        return self._client.row(JobCounts, "job_counts", **jobs._asdict())

    def summaries(self, jobs: Selection, *, limit: int | None, outcomes: int) -> list[JobSummary]:
        """Troubled jobs first, each with so many of its latest outcomes."""
        return self._client.rows(
            JobSummary, "job_states", limit=limit, outcomes=outcomes, **jobs._asdict()
        )

    def of_job(self, name: str) -> JobState | None:
        return self._client.first(JobState, "job_state", name=name)

    def freeze(self) -> None:
        self._client.run("freeze")

    def thaw(self) -> float:
        """Returns when, as `now` does."""
        return self._client.value(float, "thaw")
