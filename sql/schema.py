"""Installing and upgrading the schema."""

import logging
from collections.abc import Callable
from typing import Any

import psycopg
from psycopg import errors

from sql import QUERIES, Unusable, read_folder

MIGRATIONS = list(read_folder("migrations").values())
API = "\n".join(read_folder("api").values())
CRON = "\n".join(read_folder("cron").values())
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


class WithoutRows(Unusable):
    """Our tables are there, and the rows that every install has are not."""

    def __init__(self, with_cron: bool) -> None:
        schemas = "scheduler, scheduler_mq, cron" if with_cron else "scheduler, scheduler_mq"
        super().__init__(
            "the scheduler's schema is there without its data, as after a schema-only dump "
            "or during a restore",
            f"restore the data too; or start afresh with `DROP SCHEMA {schemas} CASCADE` "
            f"and `scheduler init{' --pg-cron' if with_cron else ''}`",
        )


def too_new(version: int) -> Unusable | None:
    if version <= VERSION:
        return None
    return Unusable(
        f"the database has schema version {version}, newer than this program's {VERSION}",
        "upgrade the scheduler",
    )


def installed(conn: psycopg.Connection[Any]) -> int:
    """The schema's version, 0 if there is none. A newer one, or an empty one, is refused."""
    cursor = psycopg.Cursor(conn, row_factory=psycopg.rows.scalar_row)
    if not cursor.execute(QUERIES["schema_exists"]).fetchone():
        return 0
    version: int | None = cursor.execute(QUERIES["schema_version"]).fetchone()
    if version is None:
        raise WithoutRows(has_cron(conn))
    if problem := too_new(version):
        raise problem
    return version


def has_cron(conn: psycopg.Connection[Any]) -> bool:
    """Whether pg_cron's interface has been added."""
    cursor = psycopg.Cursor(conn, row_factory=psycopg.rows.scalar_row)
    return bool(cursor.execute(QUERIES["has_cron_schema"]).fetchone())


def script(version: int = 0, *, adding_cron: bool = False) -> str:
    """The SQL that brings a schema from `version` to ours, for a DBA to read or run."""
    if version == VERSION and not adding_cron:
        return f"-- The scheduler's schema is up to date: version {VERSION}.\n"
    upgrade = _upgrade(version, adding_cron)
    return f"{QUERIES['begin_migration']}\n\n{upgrade}\n{QUERIES['commit']}\n"


def migrate(
    conn: psycopg.Connection[Any],
    tell: Callable[[str], None] = _log.warning,
    *,
    with_cron: bool = False,
) -> int:
    """Bring the schema up to date, all or nothing. Returns the version it had.

    If it has to wait for other transactions, `tell` hears which. `with_cron` adds pg_cron's
    interface; once it is there, every upgrade keeps it current.
    """

    def on_notice(notice: errors.Diagnostic) -> None:
        if notice.sqlstate == errors.LockNotAvailable.sqlstate:
            tell(notice.message_primary or "")

    def lacks_cron() -> bool:
        return with_cron and not has_cron(conn)

    version = installed(conn)
    if version == VERSION and not lacks_cron():
        return version
    conn.add_notice_handler(on_notice)
    try:
        conn.execute(QUERIES["begin_migration"])
        version = installed(conn)  # another may have done it while this waited for its turn
        if version < VERSION or lacks_cron():
            conn.execute(_upgrade(version, lacks_cron()))
        conn.execute(QUERIES["commit"])
    except _REFUSALS as error:
        conn.rollback()
        raise _refusal(error, version) from None
    finally:
        conn.remove_notice_handler(on_notice)
    return version


def _upgrade(version: int, adding_cron: bool) -> str:
    steps = [QUERIES["create_schema"]] if version == 0 else []
    steps.append(_UPGRADE["before.sql"].format(adding_cron=adding_cron))
    for number, migration in enumerate(MIGRATIONS[version:], version + 1):
        steps += [migration, QUERIES["note_migration"].format(version=number)]
    steps += [
        _UPGRADE["levels.sql"],
        _UPGRADE["api.sql"].format(api=API, cron=CRON),
        _UPGRADE["grants.sql"].format(version=version),
        _UPGRADE["cron.sql"],
        _UPGRADE["guards.sql"],
        _UPGRADE["after.sql"],
    ]
    upgrade = _UPGRADE["frame.sql"].format(version=version, target=VERSION, steps="\n".join(steps))
    # Ahead of the frame, which acts as the owner: that role may lack CREATE on the database.
    return _UPGRADE["add_cron.sql"] + upgrade if adding_cron else upgrade


def _refusal(error: psycopg.Error, version: int) -> Unusable:
    if version == VERSION:
        what, whom = "add the schema cron", "the scheduler's owner, with CREATE on the database"
    elif version:
        what, whom = "upgrade the schema", "the schema's owner"
    else:
        what, whom = (
            "install the schema",
            "the role that owns the database, or one with CREATE on it",
        )
    cause = ": ".join(filter(None, (error.diag.message_primary, error.diag.message_detail)))
    remedy = error.diag.message_hint or ""
    if isinstance(error, errors.InsufficientPrivilege):
        remedy = f"connect as {whom}"
    return Unusable(f"cannot {what}: {cause}", remedy)
