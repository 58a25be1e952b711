"""What the daemon itself says in a session that runs jobs' statements."""

from collections.abc import Mapping
from typing import NamedTuple

from sql.session import Query, Rejected, Session, WhileWaiting, deadline

# Stops a statement whose daemon was killed.
_CHECK_FOR_LOST_CLIENT = {"client_connection_check_interval": "1000"}


class LoginRights(NamedTuple):
    role: str  # that the session is logged in as
    daemon_is_member: bool
    grant: str  # the statement that would make it one


def apply_settings(session: Session, settings: Mapping[str, str]) -> None:
    session.ask(Query("apply_settings", settings=settings), deadline())


def check_for_lost_client(session: Session) -> dict[str, str]:
    """Returns the settings that this took: none on a server that cannot do it."""
    try:
        apply_settings(session, _CHECK_FOR_LOST_CLIENT)
    except Rejected:
        return {}
    return _CHECK_FOR_LOST_CLIENT


def set_up_behind_pooler(
    session: Session, settings: Mapping[str, str], while_waiting: WhileWaiting
) -> None:
    """In place of start-up options: PgBouncer refuses some, and DISCARD ALL undoes the rest."""
    ours = {"application_name": session.name, "client_encoding": "UTF8", **settings}
    session.run([Query("apply_settings", settings=ours), session.marking()], while_waiting)


def login_rights(session: Session, daemons_role: str) -> LoginRights:
    rights = Query("login_rights", daemons_role=daemons_role)
    session.run([Query("own_search_path"), rights], deadline())
    return LoginRights(**rights.answer)


def reset(session: Session, *, trusted: bool) -> bool:
    """Leave nothing of its past in the session. Returns whether that worked.

    A statement can make this wait, so only a trusted one gets the quick way, with no time limit.
    """
    if session.in_transaction():
        session.ask(Query("rollback"), deadline())
    if trusted:
        return session.discard()
    session.ask(Query("discard"), deadline())
    return True
