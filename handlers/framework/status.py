"""The daemon's life cycle, and what it tells those who watch it."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from sql.store.cycle import Outcome

if TYPE_CHECKING:
    from handlers.framework.context import Context


class Phase(Enum):
    """Only the main thread changes it."""

    RUNNING = auto()
    DRAINING = auto()  # it claims nothing more, and waits for the firings in flight
    DRAINING_LONG = auto()  # it still waits, and meanwhile fires what is known to be quick
    CANCELLING = auto()
    STOPPED = auto()  # every firing has ended; the loop stores what is left

    @property
    def claims(self) -> bool:
        return self in (Phase.RUNNING, Phase.DRAINING_LONG)


class LoopStatus(NamedTuple):
    phase: Phase
    connected: bool
    links: Mapping[str, str | None]  # each other server, and why it is not connected
    in_flight: Mapping[str, int]  # by action type


class Observer:
    """Such as the metrics. The loop calls it, so it must not block."""

    def open(self, context: "Context") -> None:
        """Once, in the main thread, before the loop starts."""

    def turned(self, status: LoopStatus) -> None:
        """At least once per heartbeat, also during an outage."""

    def stored(self, outcomes: Sequence[Outcome]) -> None:
        """These records have been committed."""
