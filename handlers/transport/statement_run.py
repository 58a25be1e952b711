"""Sending a job's statements, and telling from the server's answers what became of them."""

import re
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGresult

from handlers import Failed, Firing, Unknown
from jobs.text import RECORD_BYTES, exception_text, storable
from sql.session import Rejected, Session
from sql.statement_count import first_words

_LAST_NOTICES = 10
_FIRST_WARNINGS = _LAST_WARNINGS = 5
_ROOM_FOR_NOTICES = RECORD_BYTES - 200  # the rest is for the command tag and the count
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

    def lines(self) -> list[str]:
        kept = sorted([*self._first_warnings, *self._last_warnings, *self._notices])
        lines = [storable(notice.text, _ROOM_FOR_NOTICES // len(kept)) for notice in kept]
        if self.warnings > _FIRST_WARNINGS + _LAST_WARNINGS:
            shown = f"the first {_FIRST_WARNINGS} and the last {_LAST_WARNINGS}"
            lines.insert(0, f"{self.warnings} warnings; these are {shown}")
        return lines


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
        end_session: Callable[[], None] | None,
    ) -> None:
        """`end_session` is called if a statement goes on in spite of its cancellation."""
        self._session, self._firing, self._texts = session, firing, texts
        self._end_session = end_session
        self._tag = b""
        self._has_committed = False  # as far as the server's answers show
        self._notices: _Notices | None = None  # most statements have none

    def perform(self) -> str | None:
        session, firing = self._session, self._firing
        session.pgconn.notice_handler = self._on_notice
        try:
            for done, text in enumerate(self._texts):
                if done and firing.cancelled:
                    raise self._failed(f"cancelled by {firing.cancelled} after statement {done}")
                self._send(text)
                self._has_committed |= not session.in_transaction()
            if session.in_transaction():
                raise self._failed("it left a transaction open, which was rolled back; add COMMIT")
        except (Failed, Unknown) as verdict:
            verdict.detail = self._detail()
            raise
        except psycopg.Error as error:
            raise Unknown(f"the connection was lost: {error}", self._detail()) from None
        except Exception as error:  # a fault of ours proves nothing about the statement
            raise Unknown(exception_text(error), self._detail()) from None
        finally:
            session.pgconn.notice_handler = None
        return self._detail()

    def _send(self, text: bytes) -> None:
        session, firing, completed = self._session, self._firing, 0
        try:
            while_waiting = session.cancelling(lambda: firing.cancelled, self._end_session)
            for result in session.results(text, while_waiting, rows=False):
                self._tag = result.command_status or self._tag
                self._has_committed |= self._tag == b"COMMIT"
                completed += 1
        except Rejected as error:
            by = f"cancelled by {firing.cancelled}: " if firing.cancelled else ""
            if session.in_transaction() or not error.may_follow_a_commit:
                raise self._failed(f"{by}{error}") from None
            match _was_done(text, completed, error):
                case None:
                    raise Unknown(f"{by}{error}; it may have been committed by then") from None
                case False:
                    raise self._failed(f"{by}{error}") from None

    def _failed(self, problem: str) -> Failed:
        """Whoever fires the job again must know that a part of it is done."""
        stays = "\nWhat it had committed before that stays." if self._has_committed else ""
        return Failed(problem + stays)

    def _on_notice(self, result: PGresult) -> None:
        level = (result.error_field(pq.DiagnosticField.SEVERITY) or b"").decode(errors="replace")
        warning = result.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) == b"WARNING"
        self._notices = self._notices or _Notices()
        self._notices.add(f"{level}: {self._session.message(result)}", warning=warning)
        self._firing.warnings = self._notices.warnings

    def _detail(self) -> str | None:
        lines = [self._tag.decode()] if self._tag else []
        if self._notices:
            lines += self._notices.lines()
        return "\n".join(lines) or None
