"""Installing and upgrading the schema."""

from typing import Any

import psycopg

from sql import QUERIES, Unusable, read_folder

MIGRATIONS = list(read_folder("migrations").values())
API = "\n".join(read_folder("api").values())
VERSION = len(MIGRATIONS)


def too_new(version: int) -> str | None:
    if version <= VERSION:
        return None
    return (
        f"the database has schema version {version}, newer than this program's {VERSION}; "
        "upgrade the scheduler"
    )


def installed(conn: psycopg.Connection[Any]) -> int:
    """The schema's version, 0 if there is none. A newer one than ours is refused."""
    cursor = psycopg.Cursor(conn, row_factory=psycopg.rows.scalar_row)
    if not cursor.execute(QUERIES["schema_exists"]).fetchone():
        return 0
    version: int = cursor.execute(QUERIES["schema_version"]).fetchone() or 0
    if problem := too_new(version):
        raise Unusable(problem)
    return version


def _steps(version: int) -> str:
    return (
        "".join(
            f"{text}\n{QUERIES['note_migration'].format(version=number)}\n\n"
            for number, text in enumerate(MIGRATIONS[version:], version + 1)
        )
        + API
    )


def script(version: int = 0) -> str:
    """The SQL that brings a schema from `version` to ours, for a DBA to read or run."""
    return f"{QUERIES['begin_migration']}\n\n{_steps(version)}{QUERIES['commit']}\n"


def migrate(conn: psycopg.Connection[Any]) -> int:
    """Bring the schema up to date, all or nothing. Returns the version it had."""
    version = installed(conn)
    if version < VERSION:
        try:
            conn.execute(QUERIES["begin_migration"])
            version = installed(conn)
            conn.execute(_steps(version) + QUERIES["commit"])
        except psycopg.ProgrammingError as error:
            raise Unusable(
                f"cannot install the schema: {error.diag.message_primary}; connect as the role "
                "that owns the database, or one with CREATE on it"
            ) from None
    return version
