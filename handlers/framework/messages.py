"""What the daemon's threads tell each other."""

from collections.abc import Mapping
from typing import NamedTuple

from handlers.framework.firing import ClaimedFiring
from handlers.framework.status import Phase
from sql.store.cycle import Note


class MustWait(NamedTuple):
    """Its handler was Busy."""

    firing: ClaimedFiring
    line: str


class Prepared(NamedTuple):
    """A batch has been passed on to its senders."""

    action: str
    by_line: dict[str, list[ClaimedFiring]]


class LinkState(NamedTuple):
    """For `scheduler check`: a server that a handler is set up for."""

    server: str
    why_down: str | None


class MoreRoom:
    """A sender may have begun to accept again."""


class RosterChanged:
    """A session waits for the loop: to be stored, or to be ended."""


# A firing is sent when it has ended.
ToLoop = ClaimedFiring | MustWait | Prepared | Note | LinkState | MoreRoom | RosterChanged | Phase


class Started(NamedTuple):
    firings: list[ClaimedFiring]


class Cancellations(NamedTuple):
    operators: Mapping[int, str]  # by firing


class Stop(NamedTuple):
    """Begins the drain. The second that insists ends it."""

    insists: bool


class Fatal(NamedTuple):
    """The daemon cannot go on, and will exit 1."""

    reason: str
    drain: bool = True


ToMain = Started | Cancellations | Stop | Fatal
