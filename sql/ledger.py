"""The loop's own connection: the queries of loop.sql, prepared, several to a round trip."""

from contextlib import closing
from typing import Any

from sql import QUERIES, QUERY_FILES, Unusable, schema
from sql.session import Session, patience

_PREPARED = {name: text for name, text in QUERY_FILES["loop.sql"].items() if name != "loop_session"}
_POOLED = (
    "the database is behind a pooler in transaction or statement mode, where the scheduler can "
    "neither hear of changes nor keep jobs' settings apart; use session mode or connect directly"
)


class Ledger:
    def __init__(self, url: str, daemon: str, silence: float) -> None:
        """Connect, and install or upgrade the schema. Later calls give up after `silence`."""
        self.silence = silence
        self.session = session = Session(url, f"scheduler {daemon} loop")
        try:
            self.backend = self._backend(session)
            pooled = self.backend != session.pgconn.backend_pid
            # The start-up options in force, for other connections to add to. A pooler takes none.
            self.options = None if pooled else session.conn.info.options
            if pooled:
                self._refuse_shared_backends(url)
            schema.migrate(session.conn)
            session.own(silence * 2 / 3, patience(silence))
            prepare = "".join(f"PREPARE {name} AS {text}" for name, text in _PREPARED.items())
            answers = session.run((prepare + QUERIES["loop_session"]).encode(), patience(silence))
        except BaseException:
            session.close()
            raise
        self.socket = session.pgconn.socket
        self.facts: dict[str, Any] = session.parse(answers[-1])

    def close(self) -> None:
        self.session.close()

    def problem(self, beat: dict[str, Any]) -> str | None:
        """Why the daemon must stop, going by the answer to a heartbeat."""
        return _POOLED if beat["backend"] != self.backend else schema.too_new(beat["schema"])

    def run(self, **steps: tuple[Any, ...]) -> dict[str, Any]:
        """Run the named queries in order, each with its arguments. Returns the answer of each."""
        query = b"".join(self._call(name, values) for name, values in steps.items())
        answers = self.session.run(query, patience(self.silence))
        return {name: self.session.parse(raw) for name, raw in zip(steps, answers, strict=True)}

    def heard(self) -> bool:
        """Whether a change was announced since the last call. Raises if the connection is lost."""
        pgconn = self.session.pgconn
        pgconn.consume_input()
        return bool(list(iter(pgconn.notifies, None)))

    def _call(self, name: str, values: tuple[Any, ...]) -> bytes:
        if name not in _PREPARED:
            return self.session.query(name, *values)
        arguments = b",".join(map(self.session.literal, values))
        return b"EXECUTE %s%s;" % (name.encode(), arguments and b"(%s)" % arguments)

    def _backend(self, session: Session) -> int:
        return int(session.run(session.query("backend_pid"), patience(self.silence))[0] or 0)

    def _refuse_shared_backends(self, url: str) -> None:
        """Behind a pooler, two clients must each keep a backend of their own.

        The uneven order defeats a pooler that happens to deal its backends out in turn.
        """
        with closing(Session(url, self.session.name)) as other:
            turns = (other, other, self.session, other, self.session, self.session)
            seen = {(session, self._backend(session)) for session in turns}
        backends = {backend for _, backend in seen}
        if len(seen) != 2 or len(backends) != 2 or (self.session, self.backend) not in seen:
            raise Unusable(_POOLED)
