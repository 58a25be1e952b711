"""A command's connection to the database, and waiting for something to happen there."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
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
    args: Args,
    db: Database,
    ask: Callable[[Database], Answer | None],
    *,
    every: float,
    at_first: float = inf,
    endless: bool = False,
) -> Answer:
    """Ask until there is an answer, through a restart of the database too.

    The pauses double from `at_first` up to `every`. What is `endless` ends with its reader.
    """
    pause = min(at_first, every)
    while True:
        try:
            if (answer := ask(db)) is not None:
                return answer
        except psycopg.OperationalError:
            if not db.closed:
                raise
            output.say("Lost the database; waiting for it.")
        if not output.flush() and endless:
            sys.exit(0)
        time.sleep(pause)
        pause = min(2 * pause, every)
        while db.closed:
            try:
                db.client.use(reach(database_url(args)))
            except (Unusable, BadInput):  # --local finds no server while it is down
                time.sleep(_RECONNECT_SECONDS)
