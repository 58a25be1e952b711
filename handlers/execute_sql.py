"""execute_sql: a statement, sent unchanged, as `psql -c` would send it."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import psycopg

from handlers import Action, Context, Failed, Firing, Handler
from handlers.transport.connections import Connections, Purpose, Use
from handlers.transport.statement_run import StatementRun
from jobs.errors import BadInput
from jobs.payload import Payload, body_text, read_stored, refuse_unknown, text_at
from sql.session import Rejected, Session, deadline
from sql.store import statements

ACTION = "execute_sql"

_KEYS = frozenset({"statement", "database", "settings"})
# The daemon finds its sessions, writes to them and stops its orphans through these.
_OUR_SETTINGS = {"application_name", "client_encoding", "client_connection_check_interval"}
_LONGEST_DATABASE = 63  # bytes; the server cuts a longer name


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
        self._connections = context.shared(Connections)
        self._purpose = Purpose("job")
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
        return Action(
            StatementRun(session, firing, work.texts).perform, release, session.backend_pid
        )

    def _reset(self, session: Session, firing: Firing) -> bool:
        """Returns whether the session may be used again."""
        with suppress(psycopg.Error):
            if statements.reset(session) and not firing.cancelled:
                self._connections.restore_settings(session, deadline())
                return True
        return False

    def _connect_ahead(self, payloads: list[str]) -> None:
        databases: Counter[str | None] = Counter()
        for text in payloads:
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


HANDLER = ExecuteSql
