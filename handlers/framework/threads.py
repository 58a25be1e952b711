"""The daemon's threads, and how one of them gets messages while it waits for a socket."""

import select
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from io import DEFAULT_BUFFER_SIZE
from time import sleep
from typing import Generic, TypeVar

T = TypeVar("T")

THREAD_PREFIX = "scheduler "
_POLL_RESOLUTION = 0.001
# poll() may overshoot by a thousandth of its timeout, so it is given two thousandths less.
_POLL_MS_PER_SECOND = 998


def spawn(name: str, target: Callable[..., object], *args: object) -> threading.Thread:
    """Start one of the daemon's threads. If it dies, so does the daemon; it never delays exit."""
    thread = threading.Thread(target=target, args=args, name=THREAD_PREFIX + name, daemon=True)
    thread.start()
    return thread


class Inbox(Generic[T]):
    """Any thread may `put`; only the owner takes and waits."""

    def __init__(self) -> None:
        self._messages: deque[T] = deque()
        self._wakeup, self._wakeup_sender = socket.socketpair()
        self._wants_wakeup = False

    def put(self, message: T) -> None:
        self._messages.append(message)
        if self._wants_wakeup:
            self._wants_wakeup = False
            self._wakeup_sender.send(b"!")

    def take(self) -> Iterator[T]:
        while self._messages:
            yield self._messages.popleft()

    def wait(self, seconds: float, other_socket: int, *, for_messages: bool) -> None:
        """Until the time is over, the other socket is readable or, if wanted, a message is in."""
        if seconds < _POLL_RESOLUTION:
            sleep(seconds)
            return
        poll = select.poll()
        poll.register(other_socket, select.POLLIN)
        poll.register(self._wakeup, select.POLLIN)
        self._wants_wakeup = for_messages
        if not (for_messages and self._messages):
            ready = dict(poll.poll(max(1, int(seconds * _POLL_MS_PER_SECOND))))
            if self._wakeup.fileno() in ready:
                self._wakeup.recv(DEFAULT_BUFFER_SIZE)
        self._wants_wakeup = False
