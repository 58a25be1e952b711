"""The records of firings, and starting and stopping firings by hand."""

from typing import Any, NamedTuple

from jobs.selection import EVERY_JOB, Selection
from sql.client import Client, Instant


class FiringRecord(NamedTuple):
    """A row of the view `firings`."""

    id: int
    job_name: str
    job_version: int
    action: str
    scheduled_for: Instant
    started_at: Instant | None
    ended_at: Instant | None
    status: str
    error: str | None
    detail: str | None
    daemon: str | None
    manual: bool
    warnings: int | None
    tenant: str | None
    due_at: Instant


class FiringFilter(NamedTuple):
    jobs: Selection = EVERY_JOB
    failed: bool = False  # only what ended and did not succeed

    def parameters(self) -> dict[str, Any]:
        return {"failed": self.failed, **self.jobs._asdict()}


class News(NamedTuple):
    """What one snapshot tells of the firings that a follower asked about."""

    oldest_transaction: int
    next_transaction: int
    ended: list[int]
    unfinished: list[int]
    firings: list[FiringRecord]


def _news(firings: list[dict[str, Any]], **plain: Any) -> News:
    return News(firings=[FiringRecord(**firing) for firing in firings], **plain)


class FiringStore:
    def __init__(self, client: Client) -> None:
        self._client = client

    def fire(self, name: str, scheduled_for: Instant | None = None) -> int:
        """Returns the id that the record will have."""
        return self._client.value(int, "fire_job", name=name, scheduled_for=scheduled_for)

    def is_requested(self, id: int) -> bool:
        return self._client.value(bool, "is_requested", id=id)

    def cancel(self, name: str) -> int:
        """Returns how many firings were asked to stop."""
        return self._client.value(int, "cancel_job", name=name)

    def find(self, name: str, id: int) -> FiringRecord | None:
        return self._client.first(FiringRecord, "one_firing", name=name, id=id)

    def newest(
        self,
        only: FiringFilter,
        *,
        limit: int | None,
        since: float | None = None,
        until: float | None = None,
    ) -> list[FiringRecord]:
        """Those that were under way at some time of that period. By id; with `until`, by start."""
        params = {"limit": limit, "since": since, "until": until, **only.parameters()}
        if until is None and (since is None or limit is not None):
            newest = self._client.rows(FiringRecord, "newest_firings", **params)
            # Otherwise some of the newest had ended by then, and so few others match.
            if since is None or len(newest) == limit:
                return newest
        return self._client.rows(FiringRecord, "firings_between", **params)

    def usual_seconds(self, name: str) -> float | None:
        """None if it has not succeeded yet."""
        return self._client.value(float, "usual_duration", name=name)

    def longest(self, name: str, *, among: int) -> FiringRecord | None:
        """Among so many of its latest."""
        return self._client.first(FiringRecord, "longest_firing", name=name, among=among)

    def last_error(self, name: str) -> FiringRecord | None:
        return self._client.first(FiringRecord, "last_error", name=name)

    def known_outcomes(self, ids: list[int]) -> list[FiringRecord]:
        """Those of these records that say succeeded or failed."""
        return self._client.rows(FiringRecord, "known_outcomes", ids=ids)

    def running(self, name: str) -> list[FiringRecord]:
        return self._client.rows(FiringRecord, "running_firings", name=name)

    def newest_id(self) -> int:
        """0 if there is no record."""
        return max(self._client.values(int, "newest_firing"), default=0)

    def news(self, only: FiringFilter, *, after: int, awaited: list[int], records: bool) -> News:
        """Of the ids above `after` and those in `awaited`. Without `records`, only their ids."""
        return self._client.row(
            _news,
            "firings_since",
            after=after,
            awaited=awaited,
            records=records,
            **only.parameters(),
        )
