"""Work that yields wherever it would wait for a socket, so that one thread can do much of it."""

import select
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Yielded = TypeVar("Yielded")

# Called while a session waits for the server. It may raise, to give up on the connection.
WhileWaiting = Callable[[], None]

_POLL_MS = 100


class Wait(NamedTuple):
    """The work may be resumed at any time, whether the socket is ready or not."""

    socket: int
    events: int
    while_waiting: WhileWaiting


Steps = Generator[Wait, None, T]


def wait_and_resume(steps: Generator[Yielded, None, object], wait: Wait) -> Yielded:
    """In a thread that has nothing else to do."""
    try:
        wait.while_waiting()
        poll = select.poll()
        poll.register(wait.socket, wait.events)
        poll.poll(_POLL_MS)
    except Exception as error:
        return steps.throw(error)
    return next(steps)


def complete(steps: Steps[T]) -> T:
    try:
        wait = next(steps)
        while True:
            wait = wait_and_resume(steps, wait)
    except StopIteration as end:
        result: T = end.value
        return result
