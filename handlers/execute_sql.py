"""execute_sql: a statement, sent unchanged, as `psql -c` would send it."""

from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGresult

from handlers import Action, Context, Failed, Firing, Handler, Unknown
from handlers.transport.connections import Connections, Purpose, Use
from jobs.errors import BadInput
from jobs.payload import Payload, body_text, read_stored, refuse_unknown, text_at
from jobs.text import exception_text
from sql.session import Rejected, Session, WhileWaiting, deadline
from sql.store import statements

ACTION = "execute_sql"

_KEYS = frozenset({"statement", "database", "settings"})
# The daemon finds its sessions, writes to them and stops its orphans through these.
_OUR_SETTINGS = {"application_name", "client_encoding", "client_connection_check_interval"}
_LONGEST_DATABASE = 63  # bytes; the server cuts a longer name
_NOTICES_KEPT, _NOTICE_CHARACTERS = 10, 800


@dataclass(slots=True)
class Work:
    texts: list[bytes]
    database: str | None
    settings: dict[str, str]


class ExecuteSql(Handler):
    confirms_within = 5.0

    def check(self, payload: Payload) -> Work:
        refuse_unknown(payload, _KEYS)
        return Work(_texts(payload), _database(payload), _settings(payload))

    def open(self, context: Context) -> None:
        self._context = context
        self._connections = context.shared(Connections)
        self._purpose = Purpose("job", self._set_up)
        self.warm_up = self._connect_ahead

    def prepare(self, firing: Firing) -> Action:
        work = self.check(firing.payload)
        use = Use(self._purpose, work.database)
        session = self._connections.take(use)

        def release() -> None:
            self._connections.give(use, session, reusable=self._reset(session, firing))

        try:
            if work.settings:
                statements.apply_settings(session, work.settings)
        except Exception as error:
            release()
            raise Failed(error if isinstance(error, Rejected) else f"never sent: {error}") from None
        return Action(lambda: _execute(session, firing, work.texts), release, session.backend_pid)

    def _reset(self, session: Session, firing: Firing) -> bool:
        """Returns whether the session may be used again."""
        session.pgconn.notice_handler = None
        with suppress(psycopg.Error):
            if statements.reset(session) and not firing.cancelled:
                self._set_up(session, deadline())
                return True
        return False

    def _set_up(self, session: Session, while_waiting: WhileWaiting) -> None:
        if self._context.installation.options is None:
            statements.set_up_behind_pooler(session, while_waiting)

    def _connect_ahead(self, payread_stored: list[str]) -> None:
        databases: Counter[str | None] = Counter()
        for text in payread_stored:
            with suppress(Exception):  # a bad payload fails its own firing, in a moment
                databases[self.check(read_stored(text)).database] += 1
        for database, wanted in databases.items():
            self._connections.warm(Use(self._purpose, database), wanted)


def _texts(payload: Payload) -> list[bytes]:
    given = payload.get("statement")
    texts = given if given and isinstance(given, list) else [text_at(payload, "statement")]
    for text in texts:
        if not isinstance(text, str) or not text.strip() or "\0" in text:
            raise BadInput("'statement' must be SQL text, or a list of such, without NUL")
    return [text.encode() for text in texts]


def _database(payload: Payload) -> str | None:
    if "database" not in payload:
        return None
    name = text_at(payload, "database")
    if "=" in name or "://" in name or len(name.encode()) > _LONGEST_DATABASE:
        raise BadInput("'database' must be the name of a database, not a connection string")
    return name


def _settings(payload: Payload) -> dict[str, str]:
    settings = payload.get("settings", {})
    if not isinstance(settings, dict):
        raise BadInput('\'settings\' must be an object, such as {"lock_timeout": "5s"}')
    for name, value in settings.items():
        if name.lower() in _OUR_SETTINGS:
            raise BadInput(f"'settings' may not change {name}: the scheduler relies on it")
        if not isinstance(value, str | int | float):
            raise BadInput(f"'settings': {name!r} must be text, a number or a boolean")
    return {name: body_text(value) for name, value in settings.items()}


def _execute(session: Session, firing: Firing, texts: list[bytes]) -> str | None:
    notices: deque[str] = deque(maxlen=_NOTICES_KEPT)
    tag = b""

    def on_notice(result: PGresult) -> None:
        level = (result.error_field(pq.DiagnosticField.SEVERITY) or b"").decode(errors="replace")
        notices.append(f"{level}: {session.message(result)}"[:_NOTICE_CHARACTERS])

    def detail() -> str | None:
        return "\n".join(filter(None, (tag.decode(), *notices))) or None

    session.pgconn.notice_handler = on_notice
    while_waiting = session.cancelling(lambda: firing.cancelled)
    try:
        for done, text in enumerate(texts):
            if done and firing.cancelled:
                raise Failed(f"cancelled by {firing.cancelled} after statement {done}", detail())
            for result in session.results(text, while_waiting, rows=False):
                tag = result.command_status or tag
    except Rejected as error:
        by = f"cancelled by {firing.cancelled}: " if firing.cancelled else ""
        raise Failed(f"{by}{error}", detail()) from None
    except psycopg.Error as error:
        raise Unknown(f"the connection was lost: {error}", detail()) from None
    except Failed:
        raise
    except Exception as error:  # a fault of ours proves nothing about the statement
        raise Unknown(exception_text(error), detail()) from None
    if session.in_transaction():
        raise Failed("it left a transaction open, which was rolled back; add COMMIT", detail())
    return detail()


HANDLER = ExecuteSql
