"""What a daemon gives its handlers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar, cast

from handlers.framework.messages import RosterChanged, ToLoop
from handlers.framework.settings import Settings
from sql.roster import Roster
from sql.store.daemon import Installation

T = TypeVar("T")


@dataclass
class Context:
    daemon: str
    settings: Settings
    tell_loop: Callable[[ToLoop], None]
    # The main thread calls each about once a second. Add to it only in `open`. None may block.
    every_second: list[Callable[[], object]] = field(default_factory=list)
    # The loop replaces it each time that it connects, and so before anything fires.
    installation: Installation = field(init=False)
    _shared: dict[object, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.roster = Roster(wake_loop=lambda: self.tell_loop(RosterChanged()))

    def shared(self, make: Callable[["Context"], T]) -> T:
        """The daemon's one instance of something that several handlers use."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return cast(T, self._shared[make])
