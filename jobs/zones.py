"""Time zones and their clock changes.

An instant is whole seconds since the epoch, so that no comparison depends on a zone. A wall time is
a naive datetime: what a clock in the zone shows.
"""

import os
import re
import zoneinfo
from bisect import bisect_left
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache, lru_cache
from importlib.resources import files
from typing import NamedTuple

from jobs.errors import BadInput

# Beside the zones lie their sources, and copies with leap seconds, which PostgreSQL refuses.
_NO_ZONE = re.compile(r"right/.*|.*\..*|leapseconds|SECURITY|\+VERSION")
_LEAST_LIKENESS = 0.55  # Berlni is like Berlin, and IST is not like EST


def parse_zone(name: str) -> tzinfo:
    """In any case. BadInput means that there is no such zone, and OSError that it may be there."""
    spelling = zone_spelling(name)
    try:
        return UTC if spelling == "UTC" else zoneinfo.ZoneInfo(spelling)
    except (LookupError, ValueError) as error:
        _names.cache_clear()  # it may have gone since it was listed
        raise OSError(f"cannot load the zone {spelling}: {error}") from error


def zone_spelling(name: str) -> str:
    """As it is stored: Europe/Berlin for europe/berlin. It raises as `parse_zone` does."""
    # As scheduler.zone_fault() has it, whatever the database's encoding.
    plain = re.sub("[^ -~]+", "?", name)[:60]
    if plain.lower() == "utc":
        return "UTC"
    if plain.lower() not in _names():
        _names.cache_clear()  # it may have come since the zones were listed
    if spelling := _names().get(plain.lower()):
        return spelling
    closest = _closest(plain)
    remedy = f"did you mean {closest!r}?" if closest else "use an IANA name such as Europe/Berlin"
    raise BadInput(f"unknown zone {plain!r}", remedy, field="timezone")


def forget_zones() -> None:
    """Read the zones afresh from now on. Whoever holds one that is parsed keeps its old rules."""
    _names.cache_clear()
    _closest.cache_clear()
    zoneinfo.ZoneInfo.clear_cache()


@cache
def _names() -> dict[str, str]:
    """By their lower case. zoneinfo.available_timezones() silently omits what it cannot open."""

    def unless_absent(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise error

    names = []
    for root in zoneinfo.TZPATH:
        for folder, _, entries in os.walk(root, onerror=unless_absent, followlinks=True):
            names += [os.path.join(folder, entry)[len(root) :].lstrip("/") for entry in entries]
    with suppress(ModuleNotFoundError):
        names += files("tzdata").joinpath("zones").read_text("ascii").split()
    return {name.lower(): name for name in names if not _NO_ZONE.fullmatch(name)}


@lru_cache  # a jobs file may repeat one slip in every job
def _closest(word: str) -> str | None:
    """By its city first: for a city that has no zone, another on its continent is no help."""
    if re.search(r"\d", word):  # an offset; the sign of Etc/GMT+1 is the opposite of what is meant
        return None

    def likeness(name: str) -> tuple[float, float]:
        return _likeness(word.rpartition("/")[2], name.rpartition("/")[2]), _likeness(word, name)

    # Those in lower case, such as posix/ and localtime, are the machine's own.
    names = sorted(name for name in _names().values() if name[0].isupper())
    return max((n for n in names if likeness(n)[0] >= _LEAST_LIKENESS), key=likeness, default=None)


def _likeness(one: str, other: str) -> float:
    """From 0 to 1, by the pairs of letters that they share, which SQL can count too."""
    ones, others = _letter_pairs(one), _letter_pairs(other)
    return 2 * len(ones & others) / (len(ones) + len(others))


def _letter_pairs(word: str) -> set[str]:
    padded = f" {word.lower().replace('_', ' ')} "
    return {padded[at : at + 2] for at in range(len(padded) - 1)}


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
