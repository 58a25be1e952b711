"""One thread that does the work of many workers while their actions are brief.

Threads that take turns at the interpreter spend more on the turns than on a short statement.
"""

import os
import select
import threading
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from enum import Enum, auto
from io import DEFAULT_BUFFER_SIZE
from queue import SimpleQueue
from time import monotonic
from typing import NoReturn, TypeVar

from handlers.framework.threads import spawn
from sql.steps import Wait, wait_and_resume

T = TypeVar("T")

# After this a worker goes on in its own thread, which alone heeds deadlines and cancellations.
_LONGEST_STAY, _LOOK_EVERY = 0.05, 0.01
_MS_PER_SECOND = 1000


class Move(Enum):
    """Where the steps that follow are to be taken."""

    TO_OWN_THREAD = auto()  # they may block
    TO_SHARED_THREAD = auto()  # they wait only by yielding, and should be over in a moment


Work = Generator[Wait | Move, None, T]


@dataclass(slots=True)
class _Worker:
    work: Work[NoReturn]
    home: SimpleQueue[Wait | Move]  # where its own thread waits for what it has last yielded
    leaves_at: float = 0.0


class SharedThread:
    """Workers call `do`. The rest is its own."""

    def __init__(self) -> None:
        self._starting = threading.Lock()
        self._started = False
        self._wakeup, self._wakeup_sender = os.pipe()  # now, while descriptors cannot be short
        self._arrivals: deque[_Worker] = deque()
        self._waiting: dict[int, tuple[_Worker, Wait]] = {}  # by socket
        self._poll = select.poll()
        self._look_at = 0.0

    def do(self, work: Work[NoReturn]) -> NoReturn:
        worker = _Worker(work, SimpleQueue())
        step = next(work)
        while True:
            if isinstance(step, Wait):
                step = wait_and_resume(work, step)
            elif step is Move.TO_OWN_THREAD:
                step = next(work)
            else:
                self._start()
                self._arrivals.append(worker)
                os.write(self._wakeup_sender, b"!")
                step = worker.home.get()

    def _start(self) -> None:
        with self._starting:
            if not self._started:
                spawn("shared", self._serve)
                self._started = True

    def _serve(self) -> None:
        self._poll.register(self._wakeup, select.POLLIN)
        while True:
            timeout = _LOOK_EVERY * _MS_PER_SECOND if self._waiting else None
            for socket, _ in self._poll.poll(timeout):
                if socket == self._wakeup:
                    os.read(socket, DEFAULT_BUFFER_SIZE)
                else:
                    worker, _ = self._stop_waiting(socket)
                    self._resume(worker, next(worker.work))
            while self._arrivals:
                self._resume(self._arrivals.popleft(), Move.TO_SHARED_THREAD)
            self._send_slow_ones_home()

    def _send_slow_ones_home(self) -> None:
        now = monotonic()
        if now >= self._look_at:
            self._look_at = now + _LOOK_EVERY
            for socket, (worker, wait) in list(self._waiting.items()):
                if now >= worker.leaves_at:
                    self._stop_waiting(socket)
                    worker.home.put(wait)

    def _resume(self, worker: _Worker, step: Wait | Move) -> None:
        while step is Move.TO_SHARED_THREAD:
            worker.leaves_at = monotonic() + _LONGEST_STAY
            step = next(worker.work)
        if isinstance(step, Wait):
            self._waiting[step.socket] = worker, step
            self._poll.register(step.socket, step.events)
        else:
            worker.home.put(step)

    def _stop_waiting(self, socket: int) -> tuple[_Worker, Wait]:
        self._poll.unregister(socket)
        return self._waiting.pop(socket)
