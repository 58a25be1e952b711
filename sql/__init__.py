"""What is stored: the schema, the named queries, and the Python that connects and runs them."""

import re
from importlib.resources import files
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from jobs.errors import BadInput, Explained


class Unusable(Explained):
    """The database answers but cannot be worked with, and waiting will not change that."""


def read_folder(name: str) -> dict[str, str]:
    entries = sorted(files(__name__).joinpath(name).iterdir(), key=lambda entry: entry.name)
    return {e.name: e.read_text("utf-8") for e in entries if e.name.endswith(".sql")}


def _named(text: str) -> dict[str, str]:
    """Split a file at its `-- name:` lines. Comments stay behind: they mention parameters."""
    parts = re.split(r"^-- name: (\w+)\n", text, flags=re.MULTILINE)
    return {
        name: re.sub(r"^ *--.*\n", "", body, flags=re.MULTILINE).strip()
        for name, body in zip(parts[1::2], parts[2::2], strict=True)
    }


# Read at import: the single file may be replaced under a running daemon.
QUERY_FILES = {name: _named(text) for name, text in read_folder("queries").items()}
QUERIES = {name: query for file in QUERY_FILES.values() for name, query in file.items()}

# Keepalives notice a dead peer while we wait, tcp_user_timeout while we send.
_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "3",
    "keepalives_count": "3",
    "tcp_user_timeout": "20000",
    "target_session_attrs": "primary",
}


def conninfo(url: str) -> str:
    """The user's URL or conninfo, with our defaults for what it leaves out."""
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
    if "@" in str(given.get("host", "")).lstrip("@") or not re.fullmatch(
        r"[\d,]*", str(given.get("port", ""))
    ):
        raise BadInput(
            "bad host or port", "in a password, write @ as %40 and / as %2F", field="database URL"
        )
    return make_conninfo("", **{**_DEFAULTS, **given})


def connect(url: str, name: str = "scheduler", **overrides: Any) -> psycopg.Connection[Any]:
    """An autocommit connection that shows as `name` in pg_stat_activity."""
    return psycopg.connect(
        conninfo(url),
        autocommit=True,
        prepare_threshold=None,
        application_name=name,
        client_encoding="UTF8",
        **overrides,
    )
