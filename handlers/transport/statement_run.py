"""Sending a job's statements, and telling from the server's answers what became of them."""

import re
from collections import deque
from collections.abc import Callable
from heapq import nlargest
from time import monotonic
from typing import NamedTuple

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGresult

from handlers import Failed, Firing, Unknown
from jobs.text import RECORD_BYTES, exception_text, storable
from sql.session import Rejected, Session
from sql.statement_count import first_words
from sql.steps import Steps, WhileWaiting
from sql.store.statements import Label, run_in_one_trip

_LAST_NOTICES = 10
_FIRST_WARNINGS = _LAST_WARNINGS = 5
_ROOM_FOR_NOTICES = RECORD_BYTES - 200  # the rest is for line ends and the count
_LISTED_ITEMS = 30
_PROGRESS_BYTES = 500  # of a notice, while its statement runs
# In an error's context, whatever its language: a statement in quotes or guillemets, or its line.
_NAMES_A_STATEMENT = re.compile(rb'[\d"]|\xc2\xab')
_MAY_COMMIT = re.compile(rb"\b(COMMIT|CALL)\b")


class _Notice(NamedTuple):
    number: int
    text: str


class _Notices:
    """The last notices, and the first and the last warnings, in the order in which they came."""

    def __init__(self) -> None:
        self.warnings = 0
        self._count = 0
        self._notices: deque[_Notice] = deque(maxlen=_LAST_NOTICES)
        self._first_warnings: list[_Notice] = []
        self._last_warnings: deque[_Notice] = deque(maxlen=_LAST_WARNINGS)

    def add(self, text: str, *, warning: bool) -> None:
        self._count += 1
        notice = _Notice(self._count, text)
        if not warning:
            self._notices.append(notice)
            return
        self.warnings += 1
        if self.warnings <= _FIRST_WARNINGS:
            self._first_warnings.append(notice)
        else:
            self._last_warnings.append(notice)

    def lines(self, room: int) -> list[str]:
        kept = sorted([*self._first_warnings, *self._last_warnings, *self._notices])
        lines = [storable(notice.text, room // len(kept)) for notice in kept]
        if self.warnings > _FIRST_WARNINGS + _LAST_WARNINGS:
            shown = f"the first {_FIRST_WARNINGS} and the last {_LAST_WARNINGS}"
            lines.insert(0, f"{self.warnings} warnings; these are {shown}")
        return lines


class _Item(NamedTuple):
    """What became of one text of a list."""

    number: int
    outcome: str
    seconds: float


def _item_lines(items: list[_Item]) -> list[str]:
    lines = []
    if len(items) > _LISTED_ITEMS:
        lines.append(f"{len(items)} statements; these are the slowest and the last")
        *earlier, last = items
        items = [*sorted(nlargest(_LISTED_ITEMS - 1, earlier, key=lambda i: i.seconds)), last]
    return lines + [f"statement {i.number}: {i.outcome} after {i.seconds:.3f}s" for i in items]


def _was_done(text: bytes, completed: int, cancellation: Rejected) -> bool | None:
    """Whether all of a text had been committed when it was cancelled. None if nothing tells."""
    statements = first_words(text)
    if statements is None:
        return None if completed else False
    if completed == len(statements):  # the server commits before it sends the last tag
        return True
    if statements[completed:] in ([b"CALL"], [b"DO"]):
        # It commits by itself, so only a statement of its own that was cut short proves anything.
        where = cancellation.context
        return False if _NAMES_A_STATEMENT.search(where) and not _MAY_COMMIT.search(where) else None
    return False


class StatementRun:
    def __init__(
        self,
        session: Session,
        firing: Firing,
        texts: list[bytes],
        end_session: Callable[[], None] | None = None,
        *,
        in_one_trip_with: Label | None = None,
    ) -> None:
        """`end_session` is called if a statement goes on in spite of its cancellation."""
        self._in_one_trip_with = in_one_trip_with
        self._session, self._firing, self._texts = session, firing, texts
        self._end_session = end_session
        self._tag = b""
        self._completed = 0  # statements of the text that is being sent
        self._has_committed = False  # as far as the server's answers show
        self._notices: _Notices | None = None  # most statements have none
        self._items: list[_Item] = []  # only for a list
        self._position = ""  # of the item that is being sent
        self._latest_notice = ""

    def perform(self) -> Steps[str | None]:
        session = self._session
        session.pgconn.notice_handler = self._on_notice
        try:
            if self._in_one_trip_with:
                yield from self._send_in_one_trip(self._in_one_trip_with)
            elif len(self._texts) == 1:
                yield from self._send(self._texts[0])
            else:
                yield from self._send_list()
            if not self._in_one_trip_with and session.in_transaction():
                raise self._failed("it left a transaction open, which was rolled back; add COMMIT")
        except (Failed, Unknown) as verdict:
            verdict.error, verdict.detail = self._placed(verdict.error), self._detail()
            raise
        except psycopg.Error as error:
            lost = self._placed(f"the connection was lost: {error}")
            raise Unknown(lost, self._detail()) from None
        except Exception as error:  # a fault of ours proves nothing about the statement
            raise Unknown(self._placed(exception_text(error)), self._detail()) from None
        finally:
            session.pgconn.notice_handler = None
        return self._detail()

    def _send_in_one_trip(self, label: Label) -> Steps[None]:
        session = self._session
        try:
            yield from run_in_one_trip(
                session, label, self._texts[0], self._cancelling(), self._take
            )
        except Rejected as error:
            if self._completed and error.may_follow_a_commit:
                raise self._in_doubt(error) from None
            self._tag = b""  # it came before the commit that failed
            raise self._rejected(error) from None

    def _send_list(self) -> Steps[None]:
        for done, text in enumerate(self._texts):
            if done and (by := self._firing.cancelled):
                raise self._failed(f"cancelled by {by} after statement {done}")
            self._position = f"statement {done + 1} of {len(self._texts)}"
            self._tell_progress()
            outcome, began = "error", monotonic()
            try:
                statements = yield from self._send(text)
                outcome = self._tag.decode() if statements else "empty"
            finally:
                self._items.append(_Item(done + 1, outcome, monotonic() - began))
            self._position = ""
            self._has_committed |= not self._session.in_transaction()

    def _send(self, text: bytes) -> Steps[int]:
        """Returns how many statements the text had."""
        session, self._completed = self._session, 0
        try:
            yield from session.exchange(text, self._cancelling(), self._take, rows=False)
        except Rejected as error:
            if session.in_transaction() or not error.may_follow_a_commit:
                raise self._rejected(error) from None
            match _was_done(text, self._completed, error):
                case None:
                    raise self._in_doubt(error) from None
                case False:
                    raise self._rejected(error) from None
        return self._completed

    def _cancelling(self) -> WhileWaiting:
        firing = self._firing
        return self._session.cancelling(lambda: firing.cancelled, self._end_session)

    def _take(self, result: PGresult) -> None:
        if tag := result.command_status:
            self._tag = tag
            self._completed += 1
            self._has_committed |= tag == b"COMMIT"

    def _rejected(self, error: Rejected) -> Failed:
        return self._failed(self._with_canceller(error))

    def _in_doubt(self, error: Rejected) -> Unknown:
        return Unknown(f"{self._with_canceller(error)}; it may have been committed by then")

    def _with_canceller(self, error: Rejected) -> str:
        by = self._firing.cancelled
        return f"cancelled by {by}: {error}" if by else str(error)

    def _placed(self, error: str) -> str:
        return f"{self._position}: {error}" if self._position else error

    def _failed(self, problem: str) -> Failed:
        """Whoever fires the job again must know that a part of it is done."""
        stays = "\nWhat it had committed before that stays." if self._has_committed else ""
        return Failed(problem + stays)

    def _on_notice(self, result: PGresult) -> None:
        level = (result.error_field(pq.DiagnosticField.SEVERITY) or b"").decode(errors="replace")
        warning = result.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) == b"WARNING"
        self._notices = self._notices or _Notices()
        text = f"{level}: {self._session.message(result)}"
        self._notices.add(text, warning=warning)
        self._firing.warnings = self._notices.warnings
        self._latest_notice = storable(text.partition("\n")[0], _PROGRESS_BYTES)
        self._tell_progress()

    def _tell_progress(self) -> None:
        """This writes nothing: the Watch reads it when it sees fit."""
        self._firing.progress = f"{self._position}\n{self._latest_notice}".strip()

    def _detail(self) -> str | None:
        """The last tag comes first, where cron.job_run_details looks for it."""
        lines = [self._tag.decode()] if self._tag else []
        if self._items and (self._tag or self._position):
            lines += _item_lines(self._items)
        if self._notices:
            lines += self._notices.lines(_ROOM_FOR_NOTICES - len("\n".join(lines)))
        return "\n".join(lines) or None
