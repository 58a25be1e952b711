"""One of the daemon's connections, driven at libpq's level.

That is what lets a caller give up or cancel while it waits, discard rows as they stream, and send
several statements in one round trip.
"""

import json
import re
import select
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGresult

from sql import QUERIES, connect

Waiting = Callable[[], None]

_Field = pq.DiagnosticField
_ERROR_PARTS = {
    "": _Field.MESSAGE_PRIMARY,
    "DETAIL: ": _Field.MESSAGE_DETAIL,
    "HINT: ": _Field.MESSAGE_HINT,
    "CONTEXT: ": _Field.CONTEXT,
}
_FAILED, _COPY_IN, _COPY_OUT, _ROW = map(
    int,
    (
        pq.ExecStatus.FATAL_ERROR,
        pq.ExecStatus.COPY_IN,
        pq.ExecStatus.COPY_OUT,
        pq.ExecStatus.SINGLE_TUPLE,
    ),
)
_DISCARD = QUERIES["discard"].encode()
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Rejected(psycopg.Error):
    """The server refused a statement and lives on: it is certain that it did not commit."""


def patience(seconds: float) -> Waiting:
    """A `waiting` that gives up on the connection after `seconds`."""
    deadline = time.monotonic() + seconds

    def waiting() -> None:
        if time.monotonic() > deadline:
            raise psycopg.OperationalError(f"no answer from the database in {seconds:g} s")

    return waiting


def briefly() -> Waiting:
    """The patience for a statement of ours that has no reason to take long."""
    return patience(5)


@cache
def _template(name: str) -> list[bytes]:
    return re.split(rb"\$(\d)", QUERIES[name].encode())


class Session:
    def __init__(self, url: str, name: str, **overrides: str | None) -> None:
        self.name = name
        self.conn = connect(url, name, **overrides)
        self.pgconn = self.conn.pgconn
        self.opened = time.monotonic()
        self.encoding = "utf-8"
        self.pid = self.pgconn.backend_pid
        self._socket = self.pgconn.socket
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._escape = pq.Escaping(self.pgconn).escape_literal

    def close(self) -> None:
        self.conn.close()

    def own(self, idle_limit: float, waiting: Waiting) -> None:
        """Set it up for the scheduler's own queries.

        It then speaks the database's encoding, so no stored text can fail a whole batch in a
        conversion. SQL_ASCII is any bytes, which we take for UTF-8.
        """
        self.run(self.query("own_session", str(int(idle_limit * 1000))), waiting)
        if self.conn.info.encoding != "ascii":
            self.encoding = self.conn.info.encoding

    def literal(self, value: Any) -> bytes:
        """Text as a quoted literal, anything else as JSON in one."""
        if value is None:
            return b"NULL"
        text = value if isinstance(value, str) else _to_json(value)
        # Stored bytes go back as they came; a character that the database lacks becomes "?".
        errors = "surrogateescape" if self.encoding == "utf-8" else "replace"
        return bytes(self._escape(text.encode(self.encoding, errors)))

    def query(self, name: str, *values: Any) -> bytes:
        """A named query with `values` in place of $1, $2, ..."""
        parts = _template(name).copy()
        parts[1::2] = [self.literal(values[int(number) - 1]) for number in parts[1::2]]
        return b"".join(parts)

    def run(self, query: bytes, waiting: Waiting) -> list[bytes | None]:
        """Run our own statements in one round trip. Returns the first value of each."""
        results = self.results(query, waiting)
        return [result.get_value(0, 0) if result.ntuples else None for result in results]

    def parse(self, value: bytes | None) -> Any:
        return value and json.loads(value.decode(self.encoding, "surrogateescape"))

    def results(self, query: bytes, waiting: Waiting, *, rows: bool = True) -> Iterator[PGresult]:
        """Send `query` as it is, and yield the result of each statement in it.

        `waiting` is called at least ten times a second. Raises Rejected if the server refused;
        after any other error, nobody knows what became of the query.
        """
        pgconn = self.pgconn
        pgconn.send_query(query)
        if not rows:
            pgconn.set_single_row_mode()
        self._flush(waiting)
        error = None
        while True:
            try:
                while pgconn.is_busy():
                    self._read(waiting)
            except psycopg.OperationalError as lost:
                raise error or lost from None
            result = pgconn.get_result()
            if result is None:
                break
            status = result.status
            if status == _ROW:
                continue
            if status == _FAILED:
                error = error or self._error(result)
            elif status == _COPY_OUT:
                while (size := pgconn.get_copy_data(1)[0]) >= 0:
                    if not size:
                        self._read(waiting)
            elif status == _COPY_IN:
                pgconn.put_copy_end()
                self._flush(waiting)
            else:
                yield result
        if error:
            raise error

    def discard(self) -> bool:
        """Leave nothing of its past in the session. Returns whether that worked.

        Every statement pays for this, so it is one call: each hands the interpreter to another
        thread. Only keepalives bound its wait.
        """
        return self.pgconn.exec_(_DISCARD).status != _FAILED

    def cancelling(self, cancelled: Callable[[], object]) -> Waiting:
        """A `waiting` that cancels the running statement once `cancelled`.

        It asks again each second, since a cancel that comes before the statement is ignored. The
        session must not be reused, since one that comes after it would hit the next.
        """
        asked_at = 0.0

        def waiting() -> None:
            nonlocal asked_at
            if cancelled() and time.monotonic() - asked_at > 1:
                with suppress(psycopg.Error):
                    self.conn.cancel_safe(timeout=2)
                asked_at = time.monotonic()

        return waiting

    def describe(self, result: PGresult) -> str:
        """An error or a notice in the server's own words."""
        parts = ((label, result.error_field(field)) for label, field in _ERROR_PARTS.items())
        text = "\n".join(label + self._text(value) for label, value in parts if value)
        return text or self._text(result.error_message).strip()

    def is_sound(self) -> bool:
        """Whether an idle connection may be used: one that died has something to read."""
        return not self._poll.poll(0)

    def _text(self, value: bytes) -> str:
        return value.decode(self.encoding, "replace")

    def _error(self, result: PGresult) -> psycopg.Error:
        state = result.error_field(_Field.SQLSTATE)
        text = (f"{state.decode()}: " if state else "") + self.describe(result)
        if result.error_field(_Field.SEVERITY_NONLOCALIZED) == b"ERROR":
            return Rejected(text)
        return psycopg.OperationalError(text)

    def _read(self, waiting: Waiting) -> None:
        waiting()
        if self._poll.poll(100):
            self.pgconn.consume_input()

    def _flush(self, waiting: Waiting) -> None:
        while self.pgconn.flush():
            writable = select.poll()
            writable.register(self._socket, select.POLLOUT)
            if not writable.poll(100):
                waiting()
