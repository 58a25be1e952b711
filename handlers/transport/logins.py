"""Opening a session for a use, as the daemon or as a tenant's role, and reading a refusal."""

import re
from enum import Enum, auto

from psycopg.errors import TooManyConnections

from handlers import Context
from handlers.transport.supply import Use
from sql.connecting import CannotConnect, Refusal, without_password
from sql.roster import Backend
from sql.session import Session
from sql.steps import WhileWaiting
from sql.store import backends, statements

# A pooler has no SQLSTATE for a shortage, but its words are always English.
_POOLER_IS_FULL = re.compile(
    "too many (clients|connections)|connection slots|no more connections|query_wait_timeout"
    "|max(imum)? (number of )?client|client connections exceeded|connection from the pool",
    re.IGNORECASE,
)
# The functions of the server that keep a database's own limit, and a role's.
_DATABASE_LIMIT, _ROLE_LIMIT = "CheckMyDatabase", "InitializeSessionUserId"


class Shortage(Enum):
    """Which of our other connections take up the slots that a use lacks."""

    ANY = auto()
    OF_ITS_ROLE = auto()
    NONE = auto()


def log_in(context: Context, use: Use) -> Session:
    installation, url = context.installation, context.settings.database_url
    options, database = installation.options, use.database
    if use.login:
        # Nothing of the daemon's identity: its options may set a role or a search_path, and libpq
        # would take the role's name for the database's.
        url, options, database = without_password(url), "", database or installation.database
    if installation.options is not None:  # as start-up options, they outlast DISCARD ALL
        settings = installation.session_settings.items()
        options = f"{options} " + " ".join(f"-c {name}={value}" for name, value in settings)
    name = f"scheduler {context.daemon} {use.purpose.name}"
    return Session(
        url, name, user=use.role, dbname=database, options=options, **installation.server
    )


def set_up(context: Context, use: Use, session: Session, while_waiting: WhileWaiting) -> Backend:
    restore_settings(context, session, while_waiting)
    if use.purpose.set_up:
        use.purpose.set_up(session, while_waiting)
    tenant = use.login.tenant if use.login else None
    pooled = context.installation.options is None
    return backends.identify(session, while_waiting, tenant=tenant, marked=pooled)


def restore_settings(context: Context, session: Session, while_waiting: WhileWaiting) -> None:
    """Those that a new or discarded session lacks behind a pooler."""
    installation = context.installation
    if installation.is_pooled:
        statements.set_up_behind_pooler(session, installation.session_settings, while_waiting)


def shortage(use: Use, error: Exception) -> Shortage | None:
    """None unless the error says that no slot is free."""
    routines = {
        refusal.routine
        for refusal in _refusals(error)
        if refusal.sqlstate == TooManyConnections.sqlstate
    }
    # An error may quote the database's name.
    in_words = _POOLER_IS_FULL.search(str(error)) and not _POOLER_IS_FULL.search(use.database or "")
    if not routines and not in_words:
        return None
    if use.database and _DATABASE_LIMIT in routines:
        return Shortage.NONE
    # A tenant can have words put in an error, and a pooler has a pool for each role.
    if use.login and (_ROLE_LIMIT in routines or not routines):
        return Shortage.OF_ITS_ROLE
    return Shortage.ANY


def explain(use: Use, error: Exception) -> str:
    if not use.login:
        return str(error)
    role = use.login.role
    return (
        f"cannot log in as {role}: {error}\n"
        "The role needs LOGIN, and CONNECT on the database. The daemon offers no password of its "
        f"own: put one for {role} in its password file (~/.pgpass or PGPASSFILE), or admit it in "
        "pg_hba.conf by certificate or peer map."
    )


def _refusals(error: Exception) -> tuple[Refusal, ...]:
    return error.refusals if isinstance(error, CannotConnect) else ()
