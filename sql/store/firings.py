"""The records of firings, and starting and stopping firings by hand."""

from typing import Any, NamedTuple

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
    name: str | None = None  # None is every job
    failed: bool = False  # only what ended and did not succeed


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
        self, only: FiringFilter, *, limit: int | None, since: float | None = None
    ) -> list[FiringRecord]:
        """By id. With `since`, those that have ended since then or still run."""
        params = {"limit": limit, "since": since, **only._asdict()}
        if since is None or limit is not None:
            newest = self._client.rows(FiringRecord, "newest_firings", **params)
            if since is None or len(newest) == limit:
                return newest
        # All are wanted, or else some of the newest had ended by then, and so few others match.
        return self._client.rows(FiringRecord, "firings_ended_since", **params)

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
            _news, "firings_since", after=after, awaited=awaited, records=records, **only._asdict()
        )
