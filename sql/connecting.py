"""Opening a connection: to the primary among the hosts, and with the reason if it is refused."""

import ctypes
import os
import re
import select
import sys
from collections.abc import Callable
from functools import cache
from time import monotonic
from typing import Any, NamedTuple

import psycopg
from psycopg import pq
from psycopg.abc import ConnDict
from psycopg.conninfo import (
    conninfo_attempts,
    conninfo_to_dict,
    make_conninfo,
    timeout_from_conninfo,
)
from psycopg.pq.abc import PGconn
from psycopg.pq.misc import find_libpq_full_path
from psycopg.rows import RowFactory, tuple_row

from jobs.errors import BadInput
from sql.files import QUERIES
from sql.home import ignore_closed_home

# Keepalives notice a dead peer while we wait, tcp_user_timeout while we send.
_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "3",
    "keepalives_count": "3",
    "tcp_user_timeout": "20000",
}
_WHICH_SERVER = ("host", "hostaddr", "port", "target_session_attrs")
_SECRETS = {"password", "scram_client_key", "scram_server_key"}
_PQERRORS_DEFAULT, _PQERRORS_VERBOSE = 1, 2
# The parts of a verbose error that no lc_messages translates.
_SQLSTATE = re.compile(r":  ([0-9A-Z]{5}): ")
_LOCATION = re.compile(r"^.*:  (?P<routine>\w+), \w+\.c:\d+$\n?", re.MULTILINE)
_POLL_FOR = {pq.PollingStatus.READING: select.POLLIN, pq.PollingStatus.WRITING: select.POLLOUT}


class Refusal(NamedTuple):
    text: str
    sqlstate: str = ""
    routine: str = ""  # the server's function that refused


class CannotConnect(psycopg.OperationalError):
    def __init__(self, *refusals: Refusal) -> None:
        super().__init__("\n".join(dict.fromkeys(refusal.text for refusal in refusals)))
        self.refusals = refusals


def parameters(url: str) -> ConnDict:
    """Those of the user's URL or conninfo."""
    try:
        given = conninfo_to_dict(url)
    except (psycopg.ProgrammingError, UnicodeError):
        # libpq's own message may quote the password.
        raise BadInput(
            "cannot be read",
            "write postgresql://USER:PASSWORD@HOST:PORT/DATABASE "
            "(special characters percent-encoded) or 'host=... dbname=...'",
            field="database URL",
        ) from None
    host, port = str(given.get("host", "")), str(given.get("port", ""))
    if "@" in host.lstrip("@") or not re.fullmatch(r"[\d,]*", port):
        raise BadInput(
            "bad host or port", "in a password, write @ as %40 and / as %2F", field="database URL"
        )
    return given


def _completed(given: ConnDict) -> ConnDict:
    """With what we must know of a service file and the environment, and then with our defaults.

    libpq merges those only as it starts to connect. A bad sslmode stops it right after that.
    """
    probe = pq.PGconn.connect_start(make_conninfo("", **given | {"sslmode": "none"}).encode())
    merged = {each.keyword.decode(): os.fsdecode(each.val) for each in probe.info if each.val}
    probe.finish()
    if merged.get("target_session_attrs") == "any" and not os.environ.get("PGTARGETSESSIONATTRS"):
        del merged["target_session_attrs"]  # libpq's default, and no choice of the user's
    found = {key: merged[key] for key in (*_WHICH_SERVER, *_DEFAULTS) if key in merged}
    return {**_DEFAULTS, **found, **given}


def without_password(url: str) -> str:
    """For a login as another role. libpq then looks in the password file alone.

    An empty password, unlike none, is not filled in from PGPASSWORD or a service file.
    """
    kept = {key: value for key, value in parameters(url).items() if key not in _SECRETS}
    return make_conninfo("", **kept, password="")


def connect(
    url: str,
    name: str = "scheduler",
    row_factory: RowFactory[Any] = tuple_row,
    **overrides: str | None,
) -> psycopg.Connection[Any]:
    """An autocommit connection that shows as `name` in pg_stat_activity."""
    ignore_closed_home()
    wanted = parameters(url) | {"application_name": name, "client_encoding": "UTF8"}
    wanted |= {key: value for key, value in overrides.items() if value is not None}
    wanted = _completed(wanted)
    user_chooses = wanted.get("target_session_attrs")
    attempts = conninfo_attempts(wanted)
    several_hosts = len({(attempt.get("host"), attempt.get("port")) for attempt in attempts}) > 1
    refusals: list[Refusal] = []
    for attempt in attempts:
        until = monotonic() + timeout_from_conninfo(attempt)
        pgconn = pq.PGconn.connect_start(make_conninfo("", **attempt).encode())
        try:
            _establish(pgconn, until)
            # Not target_session_attrs: it believes in_hot_standby, which PgBouncer never updates.
            in_doubt = several_hosts or pgconn.parameter_status(b"in_hot_standby") == b"on"
            if in_doubt and not user_chooses:
                _refuse_standby(pgconn, until)
        except psycopg.OperationalError as error:
            pgconn.finish()
            refusals.append(_refusal(str(error)))
            continue
        conn = psycopg.Connection(pgconn, row_factory)
        conn.autocommit, conn.prepare_threshold = True, None
        return conn
    raise CannotConnect(*refusals)


def _establish(pgconn: PGconn, until: float) -> None:
    """In place of psycopg's connect(), which gives no SQLSTATE when the server refuses."""
    _set_error_verbosity()(pgconn.pgconn_ptr, _PQERRORS_VERBOSE)
    status = pq.PollingStatus.WRITING
    while pgconn.status != pq.ConnStatus.BAD and status in _POLL_FOR:
        _wait(pgconn, _POLL_FOR[status], until)
        status = pq.PollingStatus(pgconn.connect_poll())
    if status != pq.PollingStatus.OK:
        raise psycopg.OperationalError(pgconn.error_message.decode(errors="replace").strip())
    _set_error_verbosity()(pgconn.pgconn_ptr, _PQERRORS_DEFAULT)
    pgconn.nonblocking = True


def _refuse_standby(pgconn: PGconn, until: float) -> None:
    pgconn.send_query(QUERIES["in_recovery"].encode())
    answers = []
    while True:
        while pgconn.is_busy():
            _wait(pgconn, select.POLLIN, until)
            pgconn.consume_input()
        if not (result := pgconn.get_result()):
            break
        if not result.ntuples:
            raise psycopg.OperationalError(result.error_message.decode(errors="replace").strip())
        answers.append(result.get_value(0, 0))
    if answers != [b"f"]:
        raise psycopg.OperationalError(f"{_server(pgconn)} is in hot standby mode")


def _wait(pgconn: PGconn, event: int, until: float) -> None:
    poll = select.poll()
    poll.register(pgconn.socket, event)
    if not poll.poll(max(0, until - monotonic()) * 1000):
        raise psycopg.OperationalError(f"{_server(pgconn)}: connection timeout expired")


def _server(pgconn: PGconn) -> str:
    return f"the server at {os.fsdecode(pgconn.host)}, port {os.fsdecode(pgconn.port)}"


def _refusal(verbose: str) -> Refusal:
    sqlstate, location = _SQLSTATE.search(verbose), _LOCATION.search(verbose)
    return Refusal(
        text=_LOCATION.sub("", verbose).strip(),
        sqlstate=sqlstate[1] if sqlstate else "",
        routine=location["routine"] if location else "",
    )


@cache
def _set_error_verbosity() -> Callable[[int | None, int], object]:
    """psycopg does not wrap PQsetErrorVerbosity. It must come from the libpq that psycopg uses."""
    if pq.__impl__ == "python":
        library = find_libpq_full_path()
    else:
        library = sys.modules[pq.PGconn.__module__].__file__
    function = ctypes.CDLL(library).PQsetErrorVerbosity
    function.argtypes = [ctypes.c_void_p, ctypes.c_int]
    return function
