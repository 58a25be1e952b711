"""Installing and upgrading the schema."""

import logging
from collections.abc import Callable
from typing import Any

import psycopg
from psycopg import errors

from sql import QUERIES, Unusable, read_folder

MIGRATIONS = list(read_folder("migrations").values())
API = "\n".join(read_folder("api").values())
VERSION = len(MIGRATIONS)

_log = logging.getLogger("scheduler")
_UPGRADE = read_folder("upgrade")
# Trying again would end the same way.
_REFUSALS = (
    psycopg.ProgrammingError,
    psycopg.IntegrityError,
    psycopg.DataError,
    psycopg.NotSupportedError,
    errors.DependentObjectsStillExist,
)


def too_new(version: int) -> Unusable | None:
    if version <= VERSION:
        return None
    return Unusable(
        f"the database has schema version {version}, newer than this program's {VERSION}",
        "upgrade the scheduler",
    )


def installed(conn: psycopg.Connection[Any]) -> int:
    """The schema's version, 0 if there is none. A newer one than ours is refused."""
    cursor = psycopg.Cursor(conn, row_factory=psycopg.rows.scalar_row)
    if not cursor.execute(QUERIES["schema_exists"]).fetchone():
        return 0
    version: int = cursor.execute(QUERIES["schema_version"]).fetchone() or 0
    if problem := too_new(version):
        raise problem
    return version


def script(version: int = 0) -> str:
    """The SQL that brings a schema from `version` to ours, for a DBA to read or run."""
    if version == VERSION:
        return f"-- The scheduler's schema is up to date: version {VERSION}.\n"
    return f"{QUERIES['begin_migration']}\n\n{_upgrade(version)}\n{QUERIES['commit']}\n"


def migrate(conn: psycopg.Connection[Any], tell: Callable[[str], None] = _log.warning) -> int:
    """Bring the schema up to date, all or nothing. Returns the version it had.

    If it has to wait for other transactions, `tell` hears which.
    """

    def on_notice(notice: errors.Diagnostic) -> None:
        if notice.sqlstate == errors.LockNotAvailable.sqlstate:
            tell(notice.message_primary or "")

    version = installed(conn)
    if version == VERSION:
        return version
    conn.add_notice_handler(on_notice)
    try:
        conn.execute(QUERIES["begin_migration"])
        version = installed(conn)  # another may have done it while this waited for its turn
        if version < VERSION:
            conn.execute(_upgrade(version))
        conn.execute(QUERIES["commit"])
    except _REFUSALS as error:
        conn.rollback()
        raise _refusal(error, version) from None
    finally:
        conn.remove_notice_handler(on_notice)
    return version


def _upgrade(version: int) -> str:
    steps = [QUERIES["create_schema"]] if version == 0 else []
    steps.append(_UPGRADE["before.sql"])
    for number, migration in enumerate(MIGRATIONS[version:], version + 1):
        steps += [migration, QUERIES["note_migration"].format(version=number)]
    steps += [
        _UPGRADE["levels.sql"],
        _UPGRADE["api.sql"].format(api=API),
        _UPGRADE["grants.sql"].format(version=version),
        _UPGRADE["guards.sql"],
        _UPGRADE["after.sql"],
    ]
    return _UPGRADE["frame.sql"].format(version=version, target=VERSION, steps="\n".join(steps))


def _refusal(error: psycopg.Error, version: int) -> Unusable:
    if version:
        verb, whom = "upgrade", "the schema's owner"
    else:
        verb, whom = "install", "the role that owns the database, or one with CREATE on it"
    cause = ": ".join(filter(None, (error.diag.message_primary, error.diag.message_detail)))
    remedy = error.diag.message_hint or ""
    if isinstance(error, errors.InsufficientPrivilege):
        remedy = f"connect as {whom}"
    return Unusable(f"cannot {verb} the schema: {cause}", remedy)
