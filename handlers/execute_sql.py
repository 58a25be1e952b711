"""execute_sql: a statement, sent unchanged, as `psql -c` would send it."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import sleep

import psycopg

from handlers import Context, Failed, Firing, Handler, SteppedAction
from handlers.framework.firing import ClaimedFiring
from handlers.framework.shared_thread import Move, Work
from handlers.transport.connections import Connections
from handlers.transport.logins import restore_settings
from handlers.transport.statement_run import StatementRun
from handlers.transport.supply import Login, Purpose, Use
from jobs.errors import BadInput
from jobs.payload import Payload, body_text, dumps, read_stored, refuse_unknown, text_at
from sql.session import Rejected, Session, deadline
from sql.steps import Steps
from sql.store import statements
from sql.store.cycle import Upcoming
from sql.store.statements import Label

ACTION = "execute_sql"

_KEYS = frozenset({"statement", "database", "settings"})
# The daemon labels its sessions, writes to them and stops its orphans through these.
_OUR_SETTINGS = {"application_name", "client_encoding", "client_connection_check_interval"}
_ALLOW_KEYS = frozenset({"role"})
_LONGEST_NAME = 63  # bytes; the server cuts a longer one


@dataclass(slots=True)
class Statements:
    texts: list[bytes]
    database: str | None
    settings: dict[str, str]


class ExecuteSql(Handler):
    confirms_within = 5.0

    def check(self, payload: Payload) -> Statements:
        refuse_unknown(payload, _KEYS)
        return Statements(_texts(payload), _database(payload), _settings(payload))

    def check_allow(self, allowed: Payload) -> None:
        _role(allowed)

    def check_permitted(self, payload: Payload, allowed: Payload) -> None:
        """Any statement, database and settings: what the role may do is for the server to say."""
        _role(allowed)

    def open(self, context: Context) -> None:
        self._context = context
        self._connections = context.shared(Connections)
        self._purpose = Purpose("job", for_workers=True)
        self.warm_up = self._connect_ahead

    def prepare_in_steps(self, claimed: ClaimedFiring) -> Work[SteppedAction]:
        firing = Firing(claimed)
        work = self.check(firing.payload)
        use = self._use(work, firing.tenant, firing.allowed)
        report = None if firing.report is None else dumps(firing.report)
        label = Label(firing.id, firing.job_name, firing.scheduled_for, report)
        if use.login and claimed.due_in:  # its role's rights count as they are at its instant
            yield Move.TO_OWN_THREAD
            sleep(claimed.due_in)
        if not (session := self._connections.take_idle(use)):
            yield Move.TO_OWN_THREAD
            session = self._connections.take(use)
        needs_settings = work.settings or self._context.installation.is_pooled
        in_burst = session.kept_for == firing.id and not needs_settings and not claimed.due_in
        if in_burst and statements.fits_one_trip(label, work.texts):
            yield Move.TO_SHARED_THREAD
            run = StatementRun(session, firing, work.texts, in_one_trip_with=label)
            release = partial(self._release_after_one_trip, use, session, firing)
            return SteppedAction(run.perform, release, session.backend_pid, looks_ahead=True)
        release = partial(self._release, use, session, firing)
        if in_burst and statements.has_label(session, label):  # nothing is left to do that blocks
            yield Move.TO_SHARED_THREAD
        else:
            yield Move.TO_OWN_THREAD
            try:
                self._set_up(session, use, label, work.settings)
            except Exception as error:
                yield from release(None)
                problem = error if isinstance(error, Rejected) else f"never sent: {error}"
                raise Failed(problem) from None
            if due_in := claimed.due_in:
                sleep(due_in)
                if not session.is_sound():  # sending on it would make the outcome unknown
                    yield from release(None)
                    return (yield from self.prepare_in_steps(claimed))
        # A statement can catch a cancellation, and a tenant must not keep a worker that way.
        end_session = partial(self._context.roster.have_ended, session) if use.login else None
        run = StatementRun(session, firing, work.texts, end_session)
        return SteppedAction(run.perform, release, session.backend_pid, looks_ahead=not use.login)

    def _set_up(self, session: Session, use: Use, label: Label, settings: dict[str, str]) -> None:
        if use.login:
            self._label_and_check_login(session, label, use.login.role)
        else:
            statements.set_label(session, label)
        if settings:
            statements.apply_settings(session, settings)

    def _use(self, work: Statements, tenant: str | None, allowed: object) -> Use:
        if tenant is None:
            return Use(self._purpose, work.database)
        try:
            return Use(self._purpose, work.database, Login(tenant, _role(allowed)))
        except BadInput as error:
            raise Failed(f"never sent: the tenant's allow for {ACTION}: {error}") from None

    def _label_and_check_login(self, session: Session, label: Label, role: str) -> None:
        """At every firing, so that a REVOKE takes effect at once."""
        rights = statements.set_label_and_read_rights(
            session, label, self._context.installation.role
        )
        if rights.role != role:
            raise Failed(
                f"the login as {role} gave a session of another role; "
                "have the pooler pass each client's role on"
            )
        if not rights.daemon_is_member:
            raise Failed(
                f"the daemon's role is not a member of {role}; "
                f"an administrator consents with: {rights.grant}"
            )

    def _release(
        self, use: Use, session: Session, firing: Firing, following: ClaimedFiring | None
    ) -> Steps[None]:
        label, reusable = None, False
        if following:
            label = Label(following.id, following.job_name, following.claim.scheduled_for)
        with suppress(psycopg.Error):
            yield from statements.reset(session, trusted=firing.tenant is None, following=label)
            session.kept_for = session.labelled_for
            if not firing.cancelled:
                restore_settings(self._context, session, deadline())
                reusable = True
        self._connections.give(use, session, reusable=reusable)

    def _release_after_one_trip(
        self, use: Use, session: Session, firing: Firing, following: ClaimedFiring | None
    ) -> Steps[None]:
        if following:
            session.kept_for = following.id
        reusable = not session.in_pipeline() and not firing.cancelled
        self._connections.give(use, session, reusable=reusable)
        yield from ()

    def _connect_ahead(self, jobs: list[Upcoming]) -> None:
        uses: Counter[Use] = Counter()
        for job in jobs:
            with suppress(Exception):  # a bad payload fails its own firing, in a moment
                uses[self._use(self.check(read_stored(job.payload)), job.tenant, job.allowed)] += 1
        for use, wanted in uses.items():
            self._connections.warm(use, wanted)


def _role(allowed: object) -> str:
    if not isinstance(allowed, dict):
        raise BadInput('must be an object, such as {"role": "billing_app"}')
    refuse_unknown(allowed, _ALLOW_KEYS)
    role = text_at(allowed, "role")
    if "\0" in role or len(role.encode(errors="replace")) > _LONGEST_NAME:
        raise BadInput(f"'role' must be the name of a role: at most {_LONGEST_NAME} bytes, no NUL")
    return role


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
    if "=" in name or "://" in name or len(name.encode()) > _LONGEST_NAME:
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
