"""What the daemon itself says in a session that runs jobs' statements."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from psycopg.errors import QueryCanceled, UntranslatableCharacter
from psycopg.pq.abc import PGresult

from sql.session import CAN_PIPELINE, Query, Rejected, Session, deadline, no_deadline
from sql.steps import Steps, WhileWaiting

# Stops a statement whose daemon was killed.
_CHECK_FOR_LOST_CLIENT = {"client_connection_check_interval": "1000"}
# The colon keeps any job's session from passing for one of the daemon's own in 80_guards.sql.
_APPLICATION = "scheduler: "
_LONGEST_APPLICATION = 63  # bytes; the server cuts a longer one, with a notice
# One statement, of a kind that does the same in a transaction that has only been labelled.
_PLAIN_STATEMENT = re.compile(
    rb"\s*(?:SELECT|INSERT|UPDATE|DELETE|MERGE|WITH)\s[^;]*+;?\s*", re.IGNORECASE
)
_PARAMETER = re.compile(rb"\$\d")  # in a pipeline its error would blame the protocol
_DISCARD = Query("discard")


class Label(NamedTuple):
    """What a statement can read about its firing."""

    firing_id: int
    job_name: str
    scheduled_for: datetime
    report: str | None = None

    def of_the_firing(self) -> Query:
        return Query(
            "label",
            application_name=_in_ascii(_APPLICATION + self.job_name)[:_LONGEST_APPLICATION],
            job_name=self.job_name,
            firing_id=str(self.firing_id),
            scheduled_for=self.scheduled_for.isoformat(),
        )

    def queries(self) -> list[Query]:
        label = self.of_the_firing()
        if self.report is None:
            return [label]
        return [label, Query("apply_settings", settings={"scheduler.report": self.report})]

    def in_ascii(self) -> "Label":
        report = self.report and _in_ascii(self.report)
        return self._replace(job_name=_in_ascii(self.job_name), report=report)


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
    ours = {"client_encoding": "UTF8", **settings}
    if session.labelled_for is None:
        ours["application_name"] = session.name
    session.run([Query("apply_settings", settings=ours), session.marking()], while_waiting)


def has_label(session: Session, label: Label) -> bool:
    return session.labelled_for == label.firing_id and not label.report


def set_label(session: Session, label: Label) -> None:
    """In a session of the daemon's own role. As a rule, `reset` has done it in a burst."""
    if not has_label(session, label):
        _send_label(label, lambda queries: session.run(queries, no_deadline))


def set_label_and_read_rights(session: Session, label: Label, daemons_role: str) -> LoginRights:
    """In a session of a tenant's role."""
    rights = Query("login_rights", daemons_role=daemons_role)
    first = [Query("own_search_path"), rights]
    _send_label(label, lambda queries: session.run(first + queries, deadline()))
    return LoginRights(**rights.answer)


def fits_one_trip(label: Label, texts: list[bytes]) -> bool:
    if len(texts) > 1 or not _PLAIN_STATEMENT.fullmatch(texts[0]) or _PARAMETER.search(texts[0]):
        return False
    return CAN_PIPELINE and not label.report and label.job_name.isascii()


def run_in_one_trip(
    session: Session,
    label: Label,
    text: bytes,
    while_waiting: WhileWaiting,
    take: Callable[[PGresult], None],
) -> Steps[None]:
    """Label the session, run the statement and reset the session."""
    session.labelled_for = None
    return session.exchange_between(label.of_the_firing(), text, _DISCARD, while_waiting, take)


def reset(session: Session, *, trusted: bool, following: Label | None) -> Steps[None]:
    """Leave nothing of its past in the session, or raise.

    A statement can make this wait, so only a trusted one has no time limit. That one is also
    labelled for the firing that is likely to follow, which spares a round trip.
    """
    session.labelled_for = None
    if session.in_transaction():
        yield from session.run_in_steps([Query("rollback")], deadline())
    # The text is read in whichever client_encoding the last statement has left.
    if trusted and following and following.job_name.isascii():
        with suppress(Rejected):
            queries = [Query("discard_in_steps"), *following.queries()]
            yield from session.run_in_steps(queries, no_deadline)
            session.labelled_for = following.firing_id
            return
    yield from session.run_in_steps([_DISCARD], no_deadline if trusted else deadline())


def _send_label(label: Label, send: Callable[[list[Query]], None]) -> None:
    try:
        send(label.queries())
    except Rejected as error:
        if error.sqlstate == UntranslatableCharacter.sqlstate:
            # Only the server knows which characters its database's encoding lacks.
            send(label.in_ascii().queries())
        elif error.sqlstate == QueryCanceled.sqlstate:
            # The last job's statement_timeout ran out as DISCARD ALL ended, and is raised only now.
            send(label.queries())
        else:
            raise


def _in_ascii(text: str) -> str:
    return text.encode("ascii", "replace").decode()
