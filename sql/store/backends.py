"""Identifying the daemons' server processes, and ending them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from sql.roster import Backend
from sql.session import Query, Rejected, Session, deadline
from sql.steps import WhileWaiting


class Unwanted(NamedTuple):
    """A process that is to be ended."""

    backend: Backend
    even_at_work: bool
    daemon: str | None = None
    seen_at: float | None = None  # when it was last known to be that daemon's


class AtWork(NamedTuple):
    """A statement of this tenant, or of none, still executes for this daemon."""

    daemon: str
    tenant: str | None


def identify(
    session: Session, while_waiting: WhileWaiting, *, tenant: str | None = None, marked: bool
) -> Backend:
    own = Query("own_backend")
    session.run([Query("own_search_path"), Query("as_login"), own], while_waiting)
    session.backend_pid = own.answer["pid"]
    return Backend(**own.answer, tenant=tenant, mark=session.mark if marked else None)


def end(session: Session, unwanted: Iterable[Unwanted], timeout: float) -> list[AtWork]:
    """As far as we may. One role at a time, so that one that we may not signal spares no other."""
    by_role = defaultdict(list)
    for each in unwanted:
        fields = each._asdict()
        by_role[each.backend.role].append(fields.pop("backend")._asdict() | fields)
    at_work = []
    for role, backends in by_role.items():
        query = Query("end_backends", backends=backends, may_signal=True)
        try:
            session.run([Query("as_overseer", role=role), query], deadline(timeout))
        except Rejected:
            query = Query("end_backends", backends=backends, may_signal=False)
            session.run([Query("as_login"), query], deadline(timeout))
        at_work += [AtWork(**row) for row in query.answer]
    return at_work
