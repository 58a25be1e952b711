"""A firing from its claim to its record: the one place that decides whether its action may begin.

    QUEUED -> PREPARING -> ACTING -> ENDED -> RECORDED
       |          |                    ^         ^
       +----------+--------------------+         |
       +----------+-------> HANDED_BACK ---------+

Any thread may move a firing on. Each move is made under a lock, so that only one of two wins.
"""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from time import monotonic, sleep

from jobs.errors import BadInput
from jobs.reports import News
from jobs.schedule import Pace
from jobs.text import exception_text, storable, text_of
from sql.clock import Lease
from sql.store.cycle import USUAL_LINE


class State(Enum):
    QUEUED = auto()  # for a worker; its timeout does not count yet
    PREPARING = auto()
    ACTING = auto()  # from here on it may have had an effect
    ENDED = auto()
    HANDED_BACK = auto()  # its claim is to be undone; its outcome is stored only if that fails
    RECORDED = auto()


QUEUED, PREPARING, ACTING, ENDED, HANDED_BACK, RECORDED = State
NOT_BEGUN = QUEUED, PREPARING
IN_FLIGHT = ACTING, PREPARING, QUEUED

_moving = threading.Lock()


class _Stated(Exception):
    def __init__(self, error: object = "", detail: object = None, *_: object) -> None:
        super().__init__(error)
        self.error = text_of(error) or type(self).__name__
        self.detail = None if detail is None else text_of(detail)


class Failed(_Stated):
    """The action was refused or never sent. The text is the record's error."""


class Unknown(_Stated):
    """The action was sent and no answer came."""


@dataclass(frozen=True, slots=True)
class Claim:
    """What the firings of one type and instant share."""

    action: str
    scheduled_for: datetime
    occurrence: float  # the same, in seconds
    due_at: float  # when it should have started, by the database's clock
    manual: bool
    pace: Pace
    allowed: Mapping[str, str | None] | None  # as in StartedGroup
    news: Mapping[int, News]  # likewise
    timeout: float
    confirms_within: float
    start_from: float  # by monotonic(); it may have been claimed a moment ahead
    start_by: float  # the end of its grace, by monotonic()
    lease: Lease
    tell_loop: Callable[["ClaimedFiring"], None]  # that one has ended


class ClaimedFiring:
    """Its times are those of monotonic()."""

    __slots__ = (
        "backend_pid",
        "began_at",
        "cancelled",
        "claim",
        "detail",
        "ended_at",
        "error",
        "id",
        "job_name",
        "line",
        "on_cancel",
        "payload_text",
        "progress",
        "since",
        "state",
        "status",
        "warnings",
    )
    # Its outcome, once it has ended.
    status: str
    error: str | None
    detail: str | None
    ended_at: float

    def __init__(
        self, claim: Claim, id: int, job_name: str, payload_text: str, state: State, now: float
    ) -> None:
        self.claim = claim
        self.id = id
        self.job_name = job_name
        self.payload_text = payload_text
        self.state = state
        self.since = now  # it was queued, or else its timeout began to count
        self.began_at: float | None = None
        self.backend_pid: int | None = None
        self.on_cancel: Callable[[ClaimedFiring], None] | None = None
        self.cancelled = ""  # by whom
        self.progress = ""
        self.warnings = 0
        self.line = USUAL_LINE  # where it is to wait if it is handed back

    @property
    def due_in(self) -> float:
        """Seconds, if it was claimed ahead; otherwise 0."""
        return max(0.0, self.claim.start_from - monotonic())

    def take_up(self) -> bool:
        """For a worker: whether it is still to be prepared."""
        with _moving:
            if self.state is QUEUED:
                self.state, self.since = PREPARING, max(self.since, monotonic())
            return self.state is PREPARING

    def begin(self) -> bool:
        """The last thing before acting. If it says no, the firing has ended: do nothing."""
        while (now := monotonic()) < self.claim.start_from:
            sleep(self.claim.start_from - now)
        self.withdraw_if_stale(now)
        with _moving:
            if self.state is not PREPARING:
                return False
            self.state, self.began_at = ACTING, now
        return True

    def end(self, status: str, error: str | None = None, detail: str | None = None) -> None:
        """State the outcome. The first one stands."""
        self._leave(IN_FLIGHT, ENDED, status, error, detail)

    def fail(self, error: BaseException) -> None:
        """End it with what its handler raised."""
        if isinstance(error, Failed):
            self.end("failed", error.error, error.detail)
        elif isinstance(error, Unknown):
            self.end("unknown", error.error, error.detail)
        elif isinstance(error, BadInput):
            self.end("failed", f"bad payload: {text_of(error)}")
        else:
            self.end("failed", exception_text(error))

    def withdraw(self, status: str, error: str) -> bool:
        """End it only if its action has not begun; then it never will."""
        return self._leave(NOT_BEGUN, ENDED, status, error)

    def hand_back(self, status: str, error: str) -> None:
        """As `withdraw`, but its occurrence becomes due again if it can."""
        self._leave(NOT_BEGUN, HANDED_BACK, status, error)

    def withdraw_if_stale(self, now: float) -> None:
        if now >= self.claim.lease.until:
            self.hand_back("failed", "never started: its daemon was out of touch")
        elif now > self.claim.start_by:
            self.withdraw("skipped", "grace: it could not start in time")

    def cancel(self, by: str) -> None:
        """Ask it to stop. What comes of that is for its handler to say."""
        if self.cancelled or self.withdraw("failed", f"cancelled by {by} before it started"):
            return
        self.cancelled = by
        if self.on_cancel:
            self.on_cancel(self)

    def mark_recorded(self) -> None:
        """For the loop, once it has ended: no other move is left then."""
        self.state = RECORDED

    def _leave(
        self,
        allowed: tuple[State, ...],
        state: State,
        status: str,
        error: str | None,
        detail: str | None = None,
    ) -> bool:
        # Cut at once, so that the outcomes that wait to be stored hold little memory.
        error, detail = error and storable(error), detail and storable(detail)
        with _moving:
            if self.state not in allowed:
                return False
            self.status, self.error, self.detail = status, error, detail
            self.ended_at = max(monotonic(), self.claim.start_from)
            self.state = state
        self.claim.tell_loop(self)
        return True
