"""What a firing does: the contracts that a handler fulfils.

A handler only says what its action is and what came of it. When an action may begin, and what the
record says if it never does, is decided in `handlers.framework` for all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from math import inf
from typing import Any, Protocol

from handlers.framework.context import Context
from handlers.framework.firing import ClaimedFiring, Failed, Unknown
from handlers.framework.shared_thread import Move, Work
from jobs.payload import Payload, read_stored
from jobs.reports import report_of
from jobs.text import exception_text, storable, text_of
from sql.store.cycle import Upcoming

__all__ = [
    "Action",
    "BaseHandler",
    "BatchHandler",
    "Busy",
    "Context",
    "Delivery",
    "Failed",
    "Firing",
    "Handler",
    "Sender",
    "SteppedAction",
    "Unknown",
]

_LARGEST_COUNT = 2**31 - 1  # that its column holds


class Firing:
    """What a handler is told. docs/handlers.md has the meaning of each attribute."""

    __slots__ = ("_claimed", "id", "job_name", "manual", "payload", "scheduled_for", "tenant")

    def __init__(self, claimed: ClaimedFiring) -> None:
        self._claimed = claimed
        self.id: int = claimed.id
        self.job_name: str = claimed.job_name
        self.scheduled_for: datetime = claimed.claim.scheduled_for
        self.manual: bool = claimed.claim.manual
        self.payload: Payload = read_stored(claimed.payload_text)
        self.tenant: str | None = None
        if (allowed := claimed.claim.allowed) is not None:
            self.tenant = claimed.job_name.partition("/")[0]
            if not allowed.get(self.tenant):
                action = claimed.claim.action
                raise Failed(f"never sent: tenant {self.tenant!r} may not use {action!r}")

    @property
    def allowed_text(self) -> str | None:
        """`allowed` as JSON, for a handler that keeps what it has made of it."""
        allowed = self._claimed.claim.allowed
        return allowed[self.tenant] if allowed and self.tenant else None

    @property
    def allowed(self) -> Payload | None:
        return read_stored(text) if (text := self.allowed_text) else None

    @property
    def report(self) -> Payload | None:
        """What a `@trouble` job has to tell. None for any other job."""
        news = self._claimed.claim.news.get(self.id)
        return report_of(news) if news else None

    @property
    def cancelled(self) -> str:
        return self._claimed.cancelled

    @property
    def progress(self) -> str:
        return self._claimed.progress

    @progress.setter
    def progress(self, progress: object) -> None:
        self._claimed.progress = "" if progress is None else storable(text_of(progress))

    @property
    def warnings(self) -> int:
        return self._claimed.warnings

    @warnings.setter
    def warnings(self, count: int) -> None:
        self._claimed.warnings = max(0, min(int(count), _LARGEST_COUNT))


class BaseHandler:
    """What the two contracts, Handler and BatchHandler, have in common."""

    timeout: float = inf  # for a job that has none
    # How long it may take to confirm a cancellation before the record says `unknown`.
    confirms_within: float = 0.0

    def check(self, payload: Payload) -> object:
        """Raise BadInput, naming the key, if `payload` is wrong. Works without `open`."""
        return None

    def check_alert(self, payload: Payload) -> object:
        """As `check`, for a `@trouble` job: its report may stand in for a part of the payload."""
        return self.check(payload)

    def check_allow(self, allowed: Payload) -> None:
        """Raise BadInput if this value of a tenant's `allow` is malformed. Works without `open`."""

    def check_permitted(self, payload: Payload, allowed: Payload) -> None:
        """Raise BadInput if a tenant with that value may not fire this checked payload.

        It tells people early. The handler must refuse the same at every firing.
        """

    def open(self, context: Context) -> None:
        """Called once, before anything fires. Raises BadInput for a bad setting."""


@dataclass(slots=True)
class Action:
    """A blocking action that is ready, and has had no effect yet."""

    perform: Callable[[], object]  # as `Handler.run`
    release: Callable[[], None] | None = None  # called last, whether it was performed or not


@dataclass(slots=True)
class SteppedAction:
    """As an Action, for one that yields where it would wait."""

    perform: Callable[[], Work[object]]
    # Given the firing that its worker takes next, if it looks ahead and one is queued.
    release: Callable[[ClaimedFiring | None], Work[None]]
    backend_pid: int | None = None  # the database session that it will run in
    looks_ahead: bool = False


def _in_one_step(call: Callable[[], object] | None) -> Work[Any]:
    yield Move.TO_OWN_THREAD
    try:
        return call() if call else None
    except StopIteration as error:  # out of a generator it would come as a RuntimeError
        raise Failed(exception_text(error)) from error


class Busy(Exception):
    """Raised by `Handler.prepare`: what the action needs is not to be had just now.

    The firing waits with the others of its `line`, holding no worker, and is prepared again.
    """

    def __init__(self, line: str) -> None:
        self.line = line


class Handler(BaseHandler):
    """The blocking contract: each firing gets a thread of the pool. Define `run`."""

    # Given the payloads that are due in a moment, so that it can connect ahead. Must not block.
    warm_up: Callable[[list[Upcoming]], None] | None = None

    def run(self, firing: Firing) -> object:
        """Act, and return the record's detail; or raise Failed or Unknown."""
        raise NotImplementedError

    def prepare(self, firing: Firing) -> Action:
        """Define this in place of `run` if the action needs something, such as a connection.

        It must have no effect: the action may never be performed.
        """
        self.check(firing.payload)
        return Action(lambda: self.run(firing))

    def prepare_in_steps(self, claimed: ClaimedFiring) -> Work[SteppedAction]:
        """Define this in place of `prepare` if one thread can serve many of its firings."""
        action: Action = yield from _in_one_step(lambda: self.prepare(Firing(claimed)))
        return SteppedAction(
            perform=lambda: _in_one_step(action.perform),
            release=lambda _: _in_one_step(action.release),
        )


class Sender(Protocol):
    """One of the ways out, in `handlers.transport`. It begins and ends the firings given to it."""

    @property
    def line(self) -> str:
        """Where its jobs wait while it is stalled."""

    def accepting(self) -> bool:
        """False while more could not be sent promptly."""

    def send(self, batch: dict[ClaimedFiring, Any]) -> None:
        """Does not block."""


@dataclass(slots=True)
class Delivery:
    sender: Sender
    message: object


class BatchHandler(BaseHandler):
    """The contract for messages: it says what to send and by which way, and never acts itself."""

    def senders(self) -> list[Sender]:
        """Those that `prepare` may name."""
        raise NotImplementedError

    def prepare(self, firing: Firing) -> Delivery:
        """Must not block. Whatever it raises fails this firing only."""
        raise NotImplementedError
