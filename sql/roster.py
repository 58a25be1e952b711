"""The server processes that work for this daemon. Other daemons go by them if it falls silent."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from sql.session import Session
from sql.steps import WhileWaiting

_ASK_WHETHER_TO_WAIT_EVERY = 0.1


class Backend(NamedTuple):
    """What tells a session's process from any other, and no statement can change."""

    pid: int
    started: int  # in microseconds: a process id is used again
    role: int  # the oid of the role that logged in
    tenant: str | None
    # Behind a pooler a process outlives its client. While it is ours, it holds an advisory lock
    # with this as its first key.
    mark: int | None


class Roster:
    """Any thread may call it. The loop stores it in the daemon's row."""

    def __init__(self, wake_loop: Callable[[], None]) -> None:
        self._wake_loop = wake_loop
        self._changed = threading.Condition()
        self._backends: dict[Session, Backend] = {}
        self._unstored: set[Session] = set()
        self._to_end: dict[Session, Backend] = {}

    def enter(self, session: Session, backend: Backend, while_waiting: WhileWaiting) -> None:
        """Returns once that is stored: only then may the session act. It leaves as it closes."""
        session.on_close = self._leave
        with self._changed:
            self._backends[session] = backend
            self._unstored.add(session)
        self._wake_loop()
        while True:
            with self._changed:
                if self._changed.wait_for(
                    lambda: session not in self._unstored, _ASK_WHETHER_TO_WAIT_EVERY
                ):
                    return
            while_waiting()

    def have_ended(self, session: Session) -> None:
        """Ask the loop to end an open session's process, which is ours whatever its mark."""
        with self._changed:
            self._to_end[session] = self._backends[session]._replace(mark=None)
        self._wake_loop()

    def lost(self, session: Session, backend: Backend) -> None:
        """The process of a closed session may live on, holding locks."""
        with self._changed:
            self._to_end[session] = backend

    def awaits_the_loop(self) -> bool:
        return bool(self._unstored or self._to_end)

    def current(self) -> dict[Session, Backend]:
        with self._changed:
            return dict(self._backends)

    def stored(self, backends: dict[Session, Backend]) -> None:
        with self._changed:
            self._unstored.difference_update(backends)
            self._changed.notify_all()

    def to_end(self) -> dict[Session, Backend]:
        with self._changed:
            return dict(self._to_end)

    def ended(self, backends: dict[Session, Backend]) -> None:
        with self._changed:
            for session in backends:
                self._to_end.pop(session, None)

    def _leave(self, session: Session) -> None:
        with self._changed:
            backend = self._backends.pop(session, None)
            self._to_end.pop(session, None)
            # Before its firing is recorded, and gives its place to the next.
            if backend and session.may_be_at_work():
                self._to_end[session] = backend
            self._unstored.discard(session)
