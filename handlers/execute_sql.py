"""execute_sql: a statement, sent unchanged, as `psql -c` would send it."""

from collections import Counter, deque
from contextlib import suppress
from typing import NamedTuple

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGresult

from handlers import Context, Failed, Firing, Handler, Unknown
from handlers.transport.connections import Connections, Use
from jobs.errors import BadInput
from jobs.payload import Payload, body_text, loads, refuse_unknown, text_at
from sql.session import Rejected, Session, Waiting, briefly

ACTION = "execute_sql"

_KEYS = frozenset({"statement", "database", "settings"})
# The daemon finds its sessions, writes to them and stops its orphans through these.
_OUR_SETTINGS = {"application_name", "client_encoding", "client_connection_check_interval"}
_IDLE = int(pq.TransactionStatus.IDLE)


class Work(NamedTuple):
    statements: list[bytes]
    use: Use
    settings: dict[str, str]


class ExecuteSql(Handler):
    confirms_within = 5.0

    def check(self, payload: Payload) -> Work:
        refuse_unknown(payload, _KEYS)
        given = payload.get("statement")
        statements = given if given and isinstance(given, list) else [text_at(payload, "statement")]
        for statement in statements:
            if not isinstance(statement, str) or not statement.strip() or "\0" in statement:
                raise BadInput("'statement' must be SQL text, or a list of such, without NUL")
        database = text_at(payload, "database") if "database" in payload else None
        # libpq would take the first two for a connection string, and the server cuts a longer name.
        if database and ("=" in database or "://" in database or len(database.encode()) > 63):
            raise BadInput("'database' must be the name of a database, not a connection string")
        settings = payload.get("settings", {})
        if not isinstance(settings, dict):
            raise BadInput('\'settings\' must be an object, such as {"lock_timeout": "5s"}')
        for name, value in settings.items():
            if name.lower() in _OUR_SETTINGS:
                raise BadInput(f"'settings' may not change {name}: the scheduler relies on it")
            if not isinstance(value, str | int | float):
                raise BadInput(f"'settings': {name!r} must be text, a number or a boolean")
        return Work(
            [statement.encode() for statement in statements],
            ("job", database),
            {name: body_text(value) for name, value in settings.items()},
        )

    def open(self, context: Context) -> None:
        self.context = context
        self.connections = context.shared(Connections)
        self.connections.set_up["job"] = self._set_up
        self.prepare = self._warm

    def accepting(self) -> bool:
        return not self.connections.starved("job")

    def run(self, firing: Firing) -> str | None:
        work = self.check(firing.payload)
        session = self.connections.take(work.use, lambda: not firing.status)
        try:
            return self._execute(session, firing, work)
        finally:
            # Before the firing ends, so that the job's next one meets none of its locks.
            self.connections.give(work.use, session, reusable=self._reset(session, firing))

    def _execute(self, session: Session, firing: Firing, work: Work) -> str | None:
        notices: deque[str] = deque(maxlen=10)
        tag = b""

        def notice(result: PGresult) -> None:
            level = result.error_field(pq.DiagnosticField.SEVERITY) or b""
            notices.append(f"{level.decode(errors='replace')}: {session.describe(result)}"[:800])

        def detail() -> str | None:
            return "\n".join(filter(None, (tag.decode(), *notices))) or None

        session.pgconn.notice_handler = notice
        waiting = session.cancelling(lambda: firing.cancelled)
        try:
            if work.settings:
                session.run(session.query("apply_settings", work.settings), briefly())
            if not firing.begin():
                return None
            firing.progress = f"backend pid {session.pid}"
            for number, statement in enumerate(work.statements):
                if number and firing.cancelled:
                    raise Failed(
                        f"cancelled by {firing.cancelled} after statement {number}", detail()
                    )
                for result in session.results(statement, waiting, rows=False):
                    tag = result.command_status or tag
        except Rejected as error:
            by = f"cancelled by {firing.cancelled}: " if firing.cancelled else ""
            raise Failed(f"{by}{error}", detail()) from None
        except psycopg.Error as error:
            if not firing.began:
                raise Failed(f"never sent: {error}") from None
            raise Unknown(f"the connection was lost: {error}", detail()) from None
        if session.pgconn.transaction_status != _IDLE:
            raise Failed("it left a transaction open, which was rolled back; add COMMIT", detail())
        return detail()

    def _reset(self, session: Session, firing: Firing) -> bool:
        """Leave nothing of this firing in the session. Returns whether it may be used again."""
        session.pgconn.notice_handler = None
        with suppress(psycopg.Error):
            if session.pgconn.transaction_status != _IDLE:
                session.run(session.query("rollback"), briefly())
            if session.discard() and not firing.cancelled:
                if self.context.options is None:
                    self._set_up(session, briefly())
                return True
        return False

    def _set_up(self, session: Session, waiting: Waiting) -> None:
        if self.context.options is None:
            query = session.query("job_session", session.name) + session.query("backend_pid")
            session.pid = int(session.run(query, waiting)[-1] or 0)

    def _warm(self, payloads: list[str]) -> None:
        uses: Counter[Use] = Counter()
        for text in payloads:
            with suppress(Exception):  # a bad payload fails its own firing, in a moment
                uses[self.check(loads(text)).use] += 1
        for use, wanted in uses.items():
            self.connections.warm(use, wanted)


HANDLER = ExecuteSql
