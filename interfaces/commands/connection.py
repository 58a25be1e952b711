"""A command's connection to the database, and waiting for something to happen there."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import psycopg

from interfaces.commands import output
from interfaces.commands.command import Args, database_url, reach
from jobs.errors import BadInput
from sql import Unusable, schema
from sql.store.database import Database

Answer = TypeVar("Answer")

_RECONNECT_SECONDS = 1


def connect(args: Args) -> Database:
    """To a database whose schema is this program's."""
    conn = reach(database_url(args))
    # A role with only `queue` cannot read the version; the server refuses what else it may not do.
    with suppress(psycopg.errors.InsufficientPrivilege):
        require_schema(schema.installed(conn), f"database {conn.info.dbname!r}")
    return Database(conn)


def require_schema(version: int, database: str = "the database") -> None:
    """`version` is what schema.installed gave, which refuses a newer one itself."""
    if version < schema.VERSION:
        state = "an older schema" if version else "no scheduler schema"
        raise Unusable(f"{database} has {state}", "run `scheduler init`")


def poll(
    args: Args, db: Database, ask: Callable[[Database], Answer | None], *, every: float
) -> Answer:
    """Ask until there is an answer, through a restart of the database too."""
    while True:
        try:
            if (answer := ask(db)) is not None:
                return answer
        except psycopg.OperationalError:
            if not db.closed:
                raise
            output.say("Lost the database; waiting for it.")
        if not output.flush():  # --watch and --follow end with their reader
            sys.exit(0)
        time.sleep(every)
        while db.closed:
            try:
                db = Database(reach(database_url(args)))
            except (Unusable, BadInput):  # --local finds no server while it is down
                time.sleep(_RECONNECT_SECONDS)
