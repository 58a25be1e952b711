"""The installation's health, for `scheduler check` and /metrics."""

from typing import Any, NamedTuple

from jobs.selection import EVERY_JOB, Selection
from sql.client import Client

OVERDUE_SECONDS = 60.0  # how long a due job may wait to start, unless the caller says otherwise


class LiveDaemon(NamedTuple):
    id: str
    host: str
    links: dict[str, str | None]  # for each server, why it is not connected
    draining: bool


class OverdueJob(NamedTuple):
    name: str
    seconds: float


class InvalidJob(NamedTuple):
    name: str
    reason: str


class FailingJob(NamedTuple):
    name: str
    status: str | None


class WarnedJob(NamedTuple):
    name: str
    warnings: int


class Health(NamedTuple):
    """Of each kind of problem: how many jobs have it, and the first few."""

    jobs: int
    frozen_by: str | None
    frozen_seconds: float | None
    is_copy: bool
    daemons: list[LiveDaemon]
    overdue_count: int
    invalid_count: int
    failing_count: int
    warned_count: int
    overdue: list[OverdueJob]
    invalid: list[InvalidJob]
    failing: list[FailingJob]
    warned: list[WarnedJob]


class LastSuccess(NamedTuple):
    name: str
    epoch: float  # 0 is never


def _health(
    daemons: Any, overdue: Any, invalid: Any, failing: Any, warned: Any, **plain: Any
) -> Health:
    return Health(
        daemons=[LiveDaemon(**daemon) for daemon in daemons],
        overdue=[OverdueJob(**job) for job in overdue],
        invalid=[InvalidJob(**job) for job in invalid],
        failing=[FailingJob(**job) for job in failing],
        warned=[WarnedJob(**job) for job in warned],
        **plain,
    )


class HealthStore:
    def __init__(self, client: Client) -> None:
        self._client = client

    def read(
        self, jobs: Selection = EVERY_JOB, *, listed: int, overdue_seconds: float = OVERDUE_SECONDS
    ) -> Health:
        return self._client.row(
            _health, "health", overdue=overdue_seconds, listed=listed, **jobs._asdict()
        )

    def last_successes(self, limit: int) -> list[LastSuccess]:
        return self._client.rows(LastSuccess, "last_successes", limit=limit)
