"""One of the daemon's connections, driven at libpq's level.

That is what lets a caller give up or cancel while it waits, discard rows as they stream, and send
several statements in one round trip.
"""

import json
import re
import secrets
import select
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGresult

from jobs.text import RECORD_BYTES
from sql import QUERIES, connect
from sql.steps import Steps, Wait, WhileWaiting, complete

_BRIEF = 5.0  # seconds for a statement of ours that has no reason to take long
_MARK_BITS = 31  # an advisory lock takes two integers
_CANCEL_EVERY = 1.0
_CANCELS_TO_HEED = 2
_CANCEL_TIMEOUT = 2.0
_PARAMETER = re.compile(r"%\((\w+)\)s")
_Field = pq.DiagnosticField
_MESSAGE_PARTS = {
    "": _Field.MESSAGE_PRIMARY,
    "DETAIL: ": _Field.MESSAGE_DETAIL,
    "HINT: ": _Field.MESSAGE_HINT,
    "CONTEXT: ": _Field.CONTEXT,
}
# Plain integers: they are compared for every row, and an enum's members are slow to reach.
_FAILED = int(pq.ExecStatus.FATAL_ERROR)
_COPY_IN = int(pq.ExecStatus.COPY_IN)
_COPY_OUT = int(pq.ExecStatus.COPY_OUT)
_ROW = int(pq.ExecStatus.SINGLE_TUPLE)
_SYNC = int(pq.ExecStatus.PIPELINE_SYNC)
_IDLE = int(pq.TransactionStatus.IDLE)
_WITHOUT_WAITING = 1
CAN_PIPELINE = psycopg.capabilities.has_pipeline()  # from libpq 14 on
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Rejected(psycopg.Error):
    """The server answered with an error, and the session lives on."""

    context = b""  # the innermost line of it

    @property
    def may_follow_a_commit(self) -> bool:
        """A cancel that lands during COMMIT is raised after it if the statement is logged."""
        return self.sqlstate == psycopg.errors.QueryCanceled.sqlstate


def deadline(seconds: float = _BRIEF) -> WhileWaiting:
    """Gives up on the connection after `seconds`."""
    until = time.monotonic() + seconds

    def while_waiting() -> None:
        if time.monotonic() > until:
            raise psycopg.OperationalError(f"no answer from the database in {seconds:g} s")

    return while_waiting


def no_deadline() -> None:
    """Only keepalives bound the wait."""


class Query:
    """One use of a named query, which is one statement and answers with one JSON value or none."""

    def __init__(self, query: str, /, **parameters: object) -> None:
        self.name, self.parameters = query, parameters
        self.answer: Any = None


class _Template(NamedTuple):
    """A query's text around its parameters: one more of `texts` than of `parameters`."""

    texts: list[bytes]
    parameters: list[str]

    def filled(self, value: Callable[[str], bytes]) -> bytes:
        pieces = [self.texts[0]]
        for parameter, text in zip(self.parameters, self.texts[1:], strict=True):
            pieces += value(parameter), text
        return b"".join(pieces)


@cache
def _template(name: str) -> _Template:
    pieces = _PARAMETER.split(QUERIES[name])
    return _Template([text.replace("%%", "%").encode() for text in pieces[::2]], pieces[1::2])


class _Numbered(NamedTuple):
    """A query's text with $1, $2 and so on, and the parameters that those stand for."""

    text: bytes
    parameters: list[str]


@cache
def _numbered(name: str) -> _Numbered:
    template = _template(name)
    parameters = list(dict.fromkeys(template.parameters))
    return _Numbered(
        template.filled(lambda each: b"$%d" % (parameters.index(each) + 1)), parameters
    )


class Session:
    def __init__(self, url: str, name: str, **overrides: Any) -> None:
        self.name = name
        self.conn = connect(url, name, **overrides)
        self.pgconn = self.conn.pgconn
        self.socket = self.pgconn.socket
        self.opened_at = time.monotonic()
        self.backend_pid = self.pgconn.backend_pid
        self.mark = secrets.randbits(_MARK_BITS)  # see `Backend`
        self.kept_for: int | None = None  # the firing that was waiting when its last one ended
        self.labelled_for: int | None = None  # the firing that its settings tell of
        self.on_close: Callable[[Session], None] | None = None
        self._encoding = "utf-8"
        self._prepared: set[str] = set()
        self._poll = select.poll()
        self._poll.register(self.socket, select.POLLIN)
        self._escape = pq.Escaping(self.pgconn).escape_literal

    def close(self) -> None:
        if self.on_close:
            self.on_close(self)
        self.conn.close()

    def marking(self) -> Query:
        """The lock's second key is new each time, so that nobody can hold it first."""
        return Query("mark_session", mark=self.mark, salt=secrets.randbits(_MARK_BITS))

    def set_up_for_bookkeeping(self, idle_limit: float, while_waiting: WhileWaiting) -> None:
        """Set it up for the scheduler's own queries.

        It then speaks the database's encoding, so no stored text can fail a whole batch in a
        conversion. SQL_ASCII is any bytes, which we take for UTF-8.
        """
        self.ask(Query("own_session", idle_ms=int(idle_limit * 1000)), while_waiting)
        if self.conn.info.encoding != "ascii":
            self._encoding = self.conn.info.encoding

    def prepare(self, names: Collection[str], while_waiting: WhileWaiting) -> None:
        """Have the server plan these queries once."""
        text = b"".join(
            b"PREPARE %s AS %s" % (name.encode(), _numbered(name).text) for name in names
        )
        complete(self.exchange(text, while_waiting))
        self._prepared.update(names)

    def ask(self, query: Query, while_waiting: WhileWaiting) -> Any:
        """Run one query, outside a transaction. If it has answered, it has committed."""
        try:
            self.run([query], while_waiting)
        except Rejected:
            if query.answer is None:
                raise
        return query.answer

    def run(self, queries: Sequence[Query], while_waiting: WhileWaiting) -> None:
        """Run them in order, in one round trip, and give each its answer."""
        unanswered = iter(queries)

        def answer(result: PGresult) -> None:
            query = next(unanswered)
            if result.ntuples and (value := result.get_value(0, 0)):
                query.answer = json.loads(value.decode(self._encoding, "surrogateescape"))

        complete(self.exchange(b"".join(map(self._statement, queries)), while_waiting, answer))

    def run_in_steps(self, queries: Sequence[Query], while_waiting: WhileWaiting) -> Steps[None]:
        """As `run`, but with no answers."""
        return self.exchange(b"".join(map(self._statement, queries)), while_waiting)

    def exchange(
        self,
        text: bytes,
        while_waiting: WhileWaiting,
        take: Callable[[PGresult], None] | None = None,
        *,
        rows: bool = True,
    ) -> Steps[None]:
        """Send `text` as it is, and give `take` the result of each statement in it.

        Raises Rejected if the server answers with an error. After any other error, nobody knows
        what became of the text.
        """
        pgconn, readable = self.pgconn, Wait(self.socket, select.POLLIN, while_waiting)
        pgconn.send_query(text)
        if not rows:
            pgconn.set_single_row_mode()
        yield from self._flush(while_waiting)
        yield from self._receive(readable, take)

    def exchange_between(
        self,
        before: Query,
        text: bytes,
        after: Query,
        while_waiting: WhileWaiting,
        take: Callable[[PGresult], None],
    ) -> Steps[None]:
        """As `exchange` with no rows, for one statement that cannot end or begin a transaction.

        In the same round trip, `before` runs in its transaction and `after` once that is over. They
        take only texts in ASCII. The statement's result comes before its commit, so only a return
        proves that. Unless `after` has succeeded, the session is left `in_pipeline` and of no use.
        """
        pgconn, readable = self.pgconn, Wait(self.socket, select.POLLIN, while_waiting)
        pgconn.enter_pipeline_mode()
        self._enqueue(before)
        pgconn.send_query_params(text, None)
        pgconn.pipeline_sync()
        self._enqueue(after)
        pgconn.pipeline_sync()
        yield from self._flush(while_waiting)
        yield from self._receive(readable)
        pgconn.set_single_row_mode()
        try:
            yield from self._receive(readable, take)
        except Rejected:
            with suppress(psycopg.Error):
                yield from self._end_transaction(readable)
                yield from self._leave_pipeline(readable)
            raise
        yield from self._end_transaction(readable)
        with suppress(psycopg.Error):
            yield from self._leave_pipeline(readable)

    def cancelling(
        self, cancelled: Callable[[], object], if_unheeded: Callable[[], None] | None = None
    ) -> WhileWaiting:
        """Cancels the running statement once `cancelled`.

        It asks again and again, since a cancel that comes before the statement is ignored. The
        session must not be reused, since one that comes after it would hit the next.
        """
        asked_at, asked = 0.0, 0

        def while_waiting() -> None:
            nonlocal asked_at, asked
            if cancelled() and time.monotonic() - asked_at > _CANCEL_EVERY:
                if if_unheeded and asked >= _CANCELS_TO_HEED:
                    if_unheeded()
                asked += 1
                with suppress(psycopg.Error):
                    self.conn.cancel_safe(timeout=_CANCEL_TIMEOUT)
                asked_at = time.monotonic()

        return while_waiting

    def message(self, result: PGresult) -> str:
        """An error or a notice in the server's own words."""
        parts = ((label, result.error_field(field)) for label, field in _MESSAGE_PARTS.items())
        text = "\n".join(label + self._text(value) for label, value in parts if value)
        return text or self._text(result.error_message).strip()

    def in_transaction(self) -> bool:
        return self.pgconn.transaction_status != _IDLE

    def in_pipeline(self) -> bool:
        return bool(self.pgconn.pipeline_status)

    def may_be_at_work(self) -> bool:
        """Whether an answer is still owed, or was lost with the connection."""
        status = pq.TransactionStatus
        return self.pgconn.transaction_status in (status.ACTIVE, status.UNKNOWN)

    def is_sound(self) -> bool:
        """Whether an idle connection may be used: one that died has something to read."""
        return not self._poll.poll(0)

    def was_notified(self) -> bool:
        """Since the last call. Raises if the connection is lost."""
        self.pgconn.consume_input()
        return bool(list(iter(self.pgconn.notifies, None)))

    def _statement(self, query: Query) -> bytes:
        def value(parameter: str) -> bytes:
            return self._literal(query.parameters[parameter])

        template = _template(query.name)
        if query.name not in self._prepared:
            return template.filled(value)
        if not template.parameters:
            return b"EXECUTE %s;" % query.name.encode()
        values = b",".join(map(value, _numbered(query.name).parameters))
        return b"EXECUTE %s(%s);" % (query.name.encode(), values)

    def _literal(self, value: object) -> bytes:
        """Text as a quoted literal, anything else as JSON in one."""
        if value is None:
            return b"NULL"
        text = value if isinstance(value, str) else _to_json(value)
        # Stored bytes go back as they came; a character that the database lacks becomes "?".
        errors = "surrogateescape" if self._encoding == "utf-8" else "replace"
        return bytes(self._escape(text.encode(self._encoding, errors)))

    def _text(self, value: bytes) -> str:
        """No more than a record keeps, and enough for it to be marked as cut."""
        return value[: RECORD_BYTES + 1].decode(self._encoding, "replace")

    def _error(self, result: PGresult) -> psycopg.Error:
        sqlstate = (result.error_field(_Field.SQLSTATE) or b"").decode()
        text = f"{sqlstate}: {self.message(result)}" if sqlstate else self.message(result)
        is_error = result.error_field(_Field.SEVERITY_NONLOCALIZED) == b"ERROR"
        error = Rejected(text) if is_error else psycopg.OperationalError(text)
        error.sqlstate = sqlstate
        if isinstance(error, Rejected):
            context = result.error_field(_Field.CONTEXT) or b""
            error.context = context[:RECORD_BYTES].partition(b"\n")[0]
        result.clear()  # it may be huge, and the error's traceback keeps it alive
        return error

    def _enqueue(self, query: Query) -> None:
        text, parameters = _numbered(query.name)
        values = [str(query.parameters[parameter]).encode() for parameter in parameters]
        self.pgconn.send_query_params(text, values)

    def _receive(
        self, readable: Wait, take: Callable[[PGresult], None] | None = None
    ) -> Steps[bool]:
        """The answer to one request. Returns whether it was a pipeline's end of a transaction."""
        pgconn, failure = self.pgconn, None
        while True:
            try:
                while pgconn.is_busy():
                    yield readable
                    pgconn.consume_input()
            except psycopg.OperationalError:
                if failure is None:
                    raise
                break
            result = pgconn.get_result()
            if result is None:
                break
            status = result.status
            if status == _ROW:
                continue
            if status == _SYNC and failure is None:
                return True
            if status == _FAILED:
                failure = failure or result
            elif status == _COPY_OUT:
                yield from self._discard_copy(readable)
            elif status == _COPY_IN:
                pgconn.put_copy_end()
                yield from self._flush(readable.while_waiting)
            elif take:
                take(result)
        if failure is not None:
            raise self._error(failure)
        return False

    def _end_transaction(self, readable: Wait) -> Steps[None]:
        if not (yield from self._receive(readable)):
            raise psycopg.OperationalError("the server did not confirm the end of the transaction")

    def _leave_pipeline(self, readable: Wait) -> Steps[None]:
        yield from self._receive(readable)
        yield from self._end_transaction(readable)
        self.pgconn.exit_pipeline_mode()

    def _flush(self, while_waiting: WhileWaiting) -> Steps[None]:
        while self.pgconn.flush():
            yield Wait(self.socket, select.POLLOUT, while_waiting)

    def _discard_copy(self, readable: Wait) -> Steps[None]:
        while True:
            size, _ = self.pgconn.get_copy_data(_WITHOUT_WAITING)
            if size < 0:
                return
            if not size:
                yield readable
                self.pgconn.consume_input()
