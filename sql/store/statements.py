"""What the daemon itself says in a session that runs jobs' statements."""

from collections.abc import Mapping

from sql.session import Query, Rejected, Session, WhileWaiting, deadline

# Stops a statement whose daemon was killed.
_CHECK_FOR_LOST_CLIENT = {"client_connection_check_interval": "1000"}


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
    backend_pid = Query("backend_pid")
    session.run([Query("apply_settings", settings=ours), backend_pid], while_waiting)
    session.backend_pid = backend_pid.answer


def reset(session: Session) -> bool:
    """Leave nothing of its past in the session. Returns whether that worked."""
    if session.in_transaction():
        session.ask(Query("rollback"), deadline())
    return session.discard()
