"""Groups whose jobs take turns."""

from collections.abc import Mapping
from typing import NamedTuple

from jobs.payload import dumps
from sql.client import Client


class Group(NamedTuple):
    """A row of the view `groups`."""

    name: str
    tenant: str | None
    max_running: int
    jobs: int
    running: int


class GroupStore:
    def __init__(self, client: Client) -> None:
        self._client = client

    def all(self) -> dict[str, Group]:
        """By name, and in its order."""
        return {group.name: group for group in self._client.rows(Group, "all_groups")}

    def put(self, limits: Mapping[str, int]) -> None:
        # In order of name, so that two writers cannot deadlock.
        rows = [{"name": name, "max_running": limits[name]} for name in sorted(limits)]
        self._client.run("put_groups", groups=dumps(rows))
