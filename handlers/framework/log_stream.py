"""Writing the log from a thread of its own, so that a reader who stops holds up nobody."""

import logging
import os
import select
import threading
from collections import deque
from contextlib import suppress

from handlers.framework.threads import spawn
from jobs.text import exception_text

_MOST_CHARACTERS = 4 << 20
_LONGEST_FLUSH = 1.0


class LogStream(logging.Handler):
    """Beyond _MOST_CHARACTERS that wait, lines are counted and dropped."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._changed = threading.Condition()
        self._lines: deque[str] = deque()  # the first is being written
        self._characters = self._dropped = 0
        self._writer: threading.Thread | None = None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record)
        except Exception as error:  # raised in a handler, it would fail work that is done
            place = f"{record.pathname}:{record.lineno}"
            line = self._warning(f"cannot log the line at {place}: {exception_text(error)}")
        with self._changed:
            # Not before it is needed: local servers must be started before any thread.
            self._writer = self._writer or spawn("log", self._write_lines)
            if self._characters < _MOST_CHARACTERS:
                self._add(line)
                self._changed.notify_all()
            else:
                self._dropped += 1

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._lines, _LONGEST_FLUSH)

    def _add(self, line: str) -> None:
        self._lines.append(line)
        self._characters += len(line)

    def _write_lines(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                line = self._lines[0]
            self._write(f"{line}\n".encode(errors="backslashreplace"))
            with self._changed:
                self._characters -= len(self._lines.popleft())
                if self._dropped:
                    loss = "lines of this log were dropped, since nobody was reading it"
                    self._add(self._warning(f"{self._dropped} {loss}"))
                    self._dropped = 0
                self._changed.notify_all()

    def _write(self, data: bytes) -> None:
        with suppress(OSError):  # the reader has left, or the disk is full
            while data:
                select.select([], [self._descriptor], [])  # it may be set not to block
                data = data[os.write(self._descriptor, data) :]

    def _warning(self, message: str) -> str:
        return self.format(logging.makeLogRecord({"levelname": "WARNING", "msg": message}))
