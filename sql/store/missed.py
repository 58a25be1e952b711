"""Occurrences that did not fire. Instants are seconds since the epoch."""

from datetime import UTC, datetime
from typing import NamedTuple

from sql.client import Client


class Past(NamedTuple):
    """What one job's history says."""

    fired: list[float]  # the occurrences with a succeeded, unknown or running record
    newest_id: int  # records with a higher id were not there yet
    whole_from: float  # no record of an occurrence from then on has been pruned


class HeldJob(NamedTuple):
    name: str
    schedule: str
    timezone: str
    pending: bool
    since: float  # its next start; if it is pending, from when its occurrences count
    start_offset: float


class MissedStore:
    def __init__(self, client: Client) -> None:
        self._client = client

    def past(self, name: str, occurrences: list[int]) -> Past:
        instants = [datetime.fromtimestamp(at, UTC) for at in occurrences]
        return self._client.row(Past, "past_of_job", name=name, occurrences=instants)

    def fire(self, name: str, occurrence: int, *, after_id: int) -> int | None:
        """The id of its one firing after `after_id`. None while another firing is in the way."""
        params = {"name": name, "occurrence": occurrence, "after_id": after_id}
        return self._client.value(int, "fire_missed", **params)

    def held_jobs(self) -> list[HeldJob]:
        return self._client.rows(HeldJob, "held_jobs")
