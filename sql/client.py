"""The connection of a command, or of /metrics. The stores in sql/store/ run their queries on it."""

import os
import re
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, TypeVar

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.rows import RowFactory, kwargs_row, scalar_row

from jobs.durations import DAY, HOUR, MINUTE
from jobs.payload import loads
from sql import QUERIES

Row = TypeVar("Row")
Instant = str  # ISO 8601 in UTC, as --json prints it

# How long after the server should have given up on a statement we give up on the server.
_HUNG_AFTER_SECONDS = 1
# Years and months count as in PostgreSQL's date_part('epoch', ...).
_DATE_UNITS = {"Y": 365.25 * DAY, "M": 30 * DAY, "D": DAY}
_TIME_UNITS = {"H": HOUR, "M": MINUTE, "S": 1}
_INTERVAL_PART = re.compile(r"(-?[\d.]+)([A-Z])")


class _InstantLoader(Loader):
    def load(self, data: Buffer) -> Instant:
        return str(data, "ascii").replace(" ", "T", 1).replace("+00", "+00:00")


class _SecondsLoader(Loader):
    """An interval, which arrives like P1DT2H30M."""

    def load(self, data: Buffer) -> float:
        date, _, time = str(data, "ascii").partition("T")
        return sum(
            float(number) * units[unit]
            for text, units in ((date, _DATE_UNITS), (time, _TIME_UNITS))
            for number, unit in _INTERVAL_PART.findall(text)
        )


@lru_cache  # many jobs share a duration
def interval_text(seconds: float) -> str:
    """As hours:minutes:seconds, since PostgreSQL 14 refuses over 68 years of bare seconds."""
    minutes, rest = divmod(seconds, MINUTE)
    hours, minutes = divmod(int(minutes), HOUR // MINUTE)
    return f"{hours}:{minutes}:{rest:f}"


class _ExactJsonLoader(Loader):
    def load(self, data: Buffer) -> Any:
        return loads(str(data, "utf-8"))


_LOADERS: dict[str, type[Loader]] = {
    "timestamptz": _InstantLoader,
    "interval": _SecondsLoader,
    "json": _ExactJsonLoader,
    "jsonb": _ExactJsonLoader,
}


class Client:
    """Runs named queries. Instants arrive as text, intervals as seconds, and JSON unrounded."""

    def __init__(self, conn: psycopg.Connection[Any]) -> None:
        self._plans = QUERIES["command_plans"]
        self.use(conn)

    def use(self, conn: psycopg.Connection[Any]) -> None:
        """From now on, as in place of a connection that was lost."""
        self.conn = conn
        for sql_type, loader in _LOADERS.items():
            conn.adapters.register_loader(sql_type, loader)

    def rows(self, row: Callable[..., Row], query: str, /, **params: object) -> list[Row]:
        """`row` is called with each row's columns, by name."""
        return self._execute(kwargs_row(row), query, params).fetchall()

    def row(self, row: Callable[..., Row], query: str, /, **params: object) -> Row:
        [only] = self.rows(row, query, **params)
        return only

    def first(self, row: Callable[..., Row], query: str, /, **params: object) -> Row | None:
        return self._execute(kwargs_row(row), query, params).fetchone()

    def values(self, kind: type[Row], query: str, /, **params: object) -> list[Row]:
        """The values of a query that has one column, of type `kind`."""
        return self._execute(scalar_row, query, params).fetchall()

    def value(self, kind: type[Row], query: str, /, **params: object) -> Row:
        [only] = self.values(kind, query, **params)
        return only

    def run(self, query: str, /, **params: object) -> None:
        self._execute(scalar_row, query, params)

    def run_with_secret(self, query: str, /, **params: object) -> None:
        """The server binds the values, so they are in no statement's text."""
        self.conn.execute(QUERIES[query], params)

    @contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        """One transaction for monitoring, which gives up on a slow, locked or hung server."""
        usual_plans, self._plans = self._plans, QUERIES["monitoring_plans"]
        try:
            with self._hanging_up_after(seconds + _HUNG_AFTER_SECONDS), self.conn.transaction():
                self.run("limit_statements", timeout=f"{seconds}s")
                yield
        finally:
            self._plans = usual_plans

    @contextmanager
    def _hanging_up_after(self, seconds: float) -> Iterator[None]:
        expired = threading.Event()

        def hang_up() -> None:
            expired.set()
            with suppress(OSError):  # the server has hung up already
                line.shutdown(socket.SHUT_RDWR)

        # A copy of the descriptor: libpq may close its own, and the number be used again.
        with socket.socket(fileno=os.dup(self.conn.fileno())) as line:
            timer = threading.Timer(seconds, hang_up)
            timer.start()
            try:
                yield
            except psycopg.OperationalError:
                if not expired.is_set():
                    raise
                problem = f"no answer from the database in {seconds:g} s"
                raise psycopg.OperationalError(problem) from None
            finally:
                timer.cancel()
                timer.join()

    def _execute(
        self, rows: RowFactory[Row], query: str, params: dict[str, object]
    ) -> psycopg.ClientCursor[Row]:
        """Values are bound here, so that the settings and the query go in one round trip."""
        cursor = psycopg.ClientCursor(self.conn, row_factory=rows)
        cursor.execute("\n".join([QUERIES["client_formats"], self._plans, QUERIES[query]]), params)
        while cursor.nextset():
            pass
        return cursor
