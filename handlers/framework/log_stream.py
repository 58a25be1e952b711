"""Writing the log from a thread of its own, so that a reader who stops holds up nobody."""

import logging
import os
import select
import threading
from collections import deque
from contextlib import suppress

from handlers.framework.threads import spawn

_MOST_LINES = 10_000
_LONGEST_FLUSH = 1.0


class LogStream(logging.Handler):
    """Beyond _MOST_LINES that wait, lines are counted and dropped."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._changed = threading.Condition()
        self._lines: deque[str] = deque()  # the first is being written
        self._dropped = 0
        self._writer: threading.Thread | None = None

    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record)
        with self._changed:
            # Not before it is needed: local servers must be started before any thread.
            self._writer = self._writer or spawn("log", self._write_lines)
            if len(self._lines) < _MOST_LINES:
                self._lines.append(line)
                self._changed.notify_all()
            else:
                self._dropped += 1

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._lines, _LONGEST_FLUSH)

    def _write_lines(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                line = self._lines[0]
            self._write(f"{line}\n".encode(errors="backslashreplace"))
            with self._changed:
                self._lines.popleft()
                if self._dropped:
                    self._lines.append(self._loss())
                    self._dropped = 0
                self._changed.notify_all()

    def _write(self, data: bytes) -> None:
        with suppress(OSError):  # the reader has left, or the disk is full
            while data:
                select.select([], [self._descriptor], [])  # it may be set not to block
                data = data[os.write(self._descriptor, data) :]

    def _loss(self) -> str:
        message = f"{self._dropped} lines of this log were dropped, since nobody was reading it"
        return self.format(logging.makeLogRecord({"levelname": "WARNING", "msg": message}))
