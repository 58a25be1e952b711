"""What a firing does: the contract between the loop and a handler."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import inf
from time import monotonic
from typing import TypeVar, cast

from jobs.errors import BadInput
from jobs.payload import Payload, loads
from jobs.text import exception_text, text_of

T = TypeVar("T")

THREAD_PREFIX = "scheduler "
# With this many bytes waiting for their turn to be sent, no more of their kind are claimed.
BACKLOG = 2 << 20
_deciding = threading.Lock()


def spawn(name: str, target: Callable[..., object], *args: object) -> threading.Thread:
    """Start one of the daemon's threads. If it dies, so does the daemon; it never delays exit."""
    thread = threading.Thread(target=target, args=args, name=THREAD_PREFIX + name, daemon=True)
    thread.start()
    return thread


class Failed(Exception):
    """Raised by `run`: the action was refused or never sent. The text is the record's error."""


class Unknown(Exception):
    """Raised by `run`: the action was sent and no answer came."""


@dataclass(slots=True)
class Lease:
    """Until when no other daemon can take this one for dead. Once lapsed, it is never renewed."""

    until: float


@dataclass(slots=True)
class Claim:
    """What the firings of one type and instant share. `start_by` is a monotonic time."""

    action: str
    instant: float
    manual: bool
    timeout: float
    start_by: float
    lease: Lease
    report: Callable[["Firing"], None]
    scheduled_for: datetime = field(init=False)
    stamp: str = field(init=False)

    def __post_init__(self) -> None:
        self.scheduled_for = datetime.fromtimestamp(self.instant, UTC)
        self.stamp = self.scheduled_for.isoformat().replace("+00:00", "Z")


class Firing:
    """One claimed occurrence. Its methods may be called from any thread."""

    __slots__ = (
        "alarm",
        "began",
        "cancelled",
        "cancelled_at",
        "claim",
        "detail",
        "ended",
        "error",
        "handed_back",
        "id",
        "job_name",
        "note",
        "on_cancel",
        "payload",
        "progress",
        "queued",
        "since",
        "status",
        "text",
    )
    payload: Payload
    cancelled_at: float

    def __init__(self, claim: Claim, id: int, job_name: str, text: str, now: float) -> None:
        self.claim = claim
        self.id = id
        self.job_name = job_name
        self.text = text
        self.since = now  # the timeout counts from here
        self.alarm = now  # when the daemon next looks at it
        self.began = self.ended = 0.0
        self.status = self.cancelled = ""
        self.error: str | None = None
        self.detail: str | None = None
        self.progress = ""  # a handler may set it: the detail while it runs
        self.note: dict[str, str] = {}  # what its running record was last told
        self.queued = self.handed_back = False
        self.on_cancel: Callable[[Firing], None] | None = None

    @property
    def scheduled_for(self) -> datetime:
        return self.claim.scheduled_for

    def take_payload(self) -> Payload:
        """Parse the payload and let go of it, so that a waiting firing holds little memory."""
        text, self.text = self.text, ""
        payload = loads(text)
        if not isinstance(payload, dict):
            raise BadInput("must be a JSON object")
        return payload

    def begin(self) -> bool:
        """Call this last thing before acting. If it says no, the firing has ended: do nothing."""
        now = monotonic()
        self.withdraw_if_stale(now)
        with _deciding:
            if not self.status:
                self.began = now
            return not self.status

    def withdraw_if_stale(self, now: float) -> None:
        if now >= self.claim.lease.until:
            self.withdraw("failed", "never started: its daemon was out of touch", hand_back=True)
        elif now > self.claim.start_by:
            self.withdraw("skipped", "grace: it could not start in time")

    def end(self, status: str, error: str | None = None, detail: str | None = None) -> None:
        """State the outcome. The first one stands."""
        with _deciding:
            if self.status:
                return
            self.status = status
        self._report(error, detail)

    def fail(self, error: BaseException) -> None:
        """End it with what its handler raised."""
        if isinstance(error, Failed | Unknown):
            texts = [None if arg is None else text_of(arg) for arg in error.args[:2]]
            status = "failed" if isinstance(error, Failed) else "unknown"
            self.end(status, *texts or [exception_text(error)])
        elif isinstance(error, BadInput):
            self.end("failed", f"bad payload: {text_of(error)}")
        else:
            self.end("failed", exception_text(error))

    def withdraw(self, status: str, error: str, *, hand_back: bool = False) -> bool:
        """End it only if its action has not begun; then it never will."""
        with _deciding:
            if self.status or self.began:
                return False
            self.status = status
        self.handed_back = hand_back
        self._report(error, None)
        return True

    def cancel(self, by: str) -> None:
        """Ask it to stop. What comes of that is for its handler to say."""
        if self.cancelled or self.withdraw("failed", f"cancelled by {by} before it started"):
            return
        self.cancelled_at = self.alarm = monotonic()
        self.cancelled = by
        if self.on_cancel:
            self.on_cancel(self)

    def _report(self, error: str | None, detail: str | None) -> None:
        self.error, self.detail, self.ended, self.alarm = error, detail, monotonic(), inf
        self.claim.report(self)


@dataclass
class Context:
    """What a daemon gives its handlers."""

    daemon: str
    database_url: str
    workers: int
    env: Mapping[str, str]
    wake: Callable[[], None]  # call it when `accepting` may have turned true
    # Known before anything fires. The options are libpq's, or None behind a pooler.
    installation: str = ""
    options: str | None = None
    # For `scheduler check`: each server a handler is set up for, and why it is not connected.
    links: dict[str, str | None] = field(default_factory=dict)
    # Called about once a second. None may block.
    chores: list[Callable[[], object]] = field(default_factory=list)
    _shared: dict[object, object] = field(default_factory=dict)

    def shared(self, make: Callable[["Context"], T]) -> T:
        """The daemon's one instance of something that several handlers use."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return cast(T, self._shared[make])


class Handler:
    """Performs one action type: with a blocking `run`, or, if it has a `capacity`, with `start`."""

    timeout: float = inf
    # How many firings `start` may have in hand. None: `run` is called in the thread pool.
    capacity: int | None = None
    # How long it may take to confirm a cancellation before the record says `unknown`.
    confirms_within: float = 0.0
    # Given payloads that are due in a moment, so that it can connect ahead. Must not block.
    prepare: Callable[[list[str]], None] | None = None

    def check(self, payload: Payload) -> object:
        """Raise BadInput, naming the key, if `payload` is wrong. Works without `open`."""
        return None

    def open(self, context: Context) -> None:
        """Called once, before anything fires. Raises BadInput for a bad setting."""

    def accepting(self) -> bool:
        """False while more firings could not start promptly."""
        return True

    def run(self, firing: Firing) -> str | None:
        """Check `firing.payload`, act if `firing.begin()` allows, and return the detail."""
        raise NotImplementedError

    def start(self, firings: list[Firing]) -> None:
        """Must not block, and must see to it that each firing ends."""
        raise NotImplementedError
