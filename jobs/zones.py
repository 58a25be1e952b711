"""Time zones and their clock changes.

An instant is whole seconds since the epoch, so that no comparison depends on a zone. A wall time is
a naive datetime: what a clock in the zone shows.
"""

import zoneinfo
from bisect import bisect_left
from datetime import UTC, datetime, timedelta, tzinfo
from typing import NamedTuple

from jobs.errors import BadInput


def parse_zone(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else zoneinfo.ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        raise BadInput(
            f"unknown zone {name[:60]!r}",
            "use an IANA name such as Europe/Berlin",
            field="timezone",
        ) from None


class Passes(NamedTuple):
    """The instants at which a clock shows a wall time: the same, unless the clock changes."""

    first: int
    second: int

    @property
    def in_gap(self) -> bool:
        """Whether the clock skips that wall time. Then the two lie on either side of the change."""
        return self.first > self.second


def passes(wall: datetime, zone: tzinfo | None) -> Passes:
    """With no zone, in this machine's."""
    local = wall.replace(tzinfo=zone)
    return Passes(int(local.timestamp()), int(local.replace(fold=1).timestamp()))


def wall_time(instant: int, zone: tzinfo) -> datetime:
    return datetime.fromtimestamp(instant, zone).replace(tzinfo=None, fold=0)


def clock_change(before: int, after: int, zone: tzinfo | None) -> int:
    """The instant at which the clock changes, between two that lie on either side of it."""

    def offset(instant: int) -> timedelta | None:
        return datetime.fromtimestamp(instant, UTC).astimezone(zone).utcoffset()

    new = offset(after)
    return before + bisect_left(range(before, after), True, key=lambda at: offset(at) == new)
