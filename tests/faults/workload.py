"""The soak's jobs, tenants and alerts, and the tables in which their effects are counted."""

import json
from typing import NamedTuple

from tests.support.tenants import put_tenant

TENANTS = ("red", "green", "blue")
GROUP = "soak"
MAX_RUNNING = 2  # of the group, and of each tenant
SQL, QUEUE, PUBLISH = "execute_sql", "send_mq_message", "nats_publish"

_EFFECTS = """
CREATE FUNCTION stamp() RETURNS bigint SECURITY DEFINER
RETURN pg_sequence_last_value('scheduler.firing_id');
CREATE TABLE effect (job text, stamp bigint DEFAULT stamp(), login text DEFAULT session_user);
CREATE TABLE report (
    alert text,
    firing_id bigint DEFAULT current_setting('scheduler.firing_id')::bigint,
    body jsonb DEFAULT current_setting('scheduler.report')::jsonb);
-- A sequence tells the order, since the clock is stepped.
CREATE SEQUENCE tick;
CREATE TABLE turn (limited_by text, began bigint, ended bigint);
CREATE FUNCTION take_turn(limited_by text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE began bigint := nextval('tick');
BEGIN PERFORM pg_sleep(0.05); INSERT INTO turn VALUES (limited_by, began, nextval('tick')); END $$;
GRANT INSERT ON effect, report, turn TO PUBLIC;
GRANT USAGE ON tick TO PUBLIC;
ALTER TABLE scheduler_mq.message ADD stamp bigint DEFAULT stamp();
SELECT scheduler_mq.create_queue('soak');
"""


class Kind(NamedTuple):
    """In a payload NAME stands for the job's name, TENANT for its tenant, FILE for the probe's."""

    action: str
    payload: dict
    share: int = 0  # of a thousand jobs
    fewest: int = 1
    schedule: str = "@every 1s"
    timeout: float | None = None
    group: str | None = None
    forbidden: bool = False  # by its tenant's `allow`


class Job(NamedTuple):
    name: str
    kind: Kind
    tenant: str | None

    @property
    def label(self):
        """Its line in the report."""
        kind_name = self.name.rpartition("/")[2].partition(".")[0]
        return f"tenant/{kind_name}" if self.tenant else kind_name

    @property
    def is_alert(self):
        return self.kind.schedule.startswith("@trouble")

    @property
    def uses_nats(self):
        queue = self.kind.payload.get("queue", "")
        return self.kind.action == PUBLISH or queue.startswith("jetstream:")

    @property
    def needs_a_place(self):
        return bool(self.kind.group or (self.tenant and self.kind.action == SQL))

    @property
    def is_stamped(self):
        """Whether its effects are rows, which do not name their firing."""
        return self.kind.action in (SQL, QUEUE) and not self.uses_nats


def _statement(rest="", **more):
    return Kind(SQL, {"statement": f"INSERT INTO effect VALUES ('NAME');{rest}"}, **more)


def _alert(schedule):
    return _statement("INSERT INTO report VALUES ('NAME')", schedule=schedule)


def _message(queue, **more):
    return Kind(QUEUE, {"queue": queue, "message_type": "NAME", "body": ""}, **more)


def _notification(subject, **more):
    return Kind(PUBLISH, {"subject": subject, "body": ""}, **more)


def _request(subject, **more):
    return Kind(PUBLISH, {"subject": subject, "receiver": "witness", "body": ""}, **more)


_KINDS = {
    "statement": _statement(share=90),
    "grouped": _statement(f"SELECT take_turn('{GROUP}')", fewest=3 * MAX_RUNNING, group=GROUP),
    "slow": _statement("SELECT pg_sleep(0.7)"),
    "timeout": _statement("SELECT pg_sleep(0.29)", timeout=0.3),
    "in-commit": _statement("SELECT slow_commit(), pg_sleep(0.25)", timeout=0.3),
    # They last about their interval, so that daemons fail and skip the same jobs at once.
    "failing": _statement("SELECT pg_sleep(0.99); SELECT 1/0", share=10),
    "rejected": _statement("SELECT repeat('x', 20000)::int", share=2),
    "queue": _message("soak", share=270),
    "no-queue": _message("none", share=2),
    "stream": _message("jetstream:stream.soak", share=70),
    "notification": _notification("soak.note", share=225),
    "request": _request("soak.ask", share=70),
    "unanswered": _request("soak.silent", share=2, timeout=0.5),
    # A stream answers these too, as it does the two above.
    "refused": _request("soak.refuse", share=2),
    "unheard": _request("nobody.soak", share=2, timeout=0.5),
    "denied": _notification("soak.denied", share=2),
    "probe": Kind("probe", {"file": "FILE"}, share=10),
    "no-handler": Kind("none", {}, share=2),
    "alert": _alert("@trouble"),
    # It watches so few jobs that its reports have room for every change.
    "narrow-alert": _alert("@trouble *.0"),
    "nats-alert": Kind(PUBLISH, {"subject": "soak.alert"}, schedule="@trouble"),
}
# Each tenant has these. Its statements are few, since a change of role costs a login.
_TENANTS_KINDS = {
    "statement": _statement("SELECT take_turn('TENANT')", fewest=2 * MAX_RUNNING),
    "queue": _message("TENANT", share=30),
    "stream": _message("jetstream:stream.TENANT", share=10),
    "notification": _notification("soak.TENANT.note", share=27),
    "request": _request("soak.TENANT.ask", share=10),
    # Jobs with no tenant send to the same places, so one that got through would be counted.
    "no-queue": _message("soak", share=2, forbidden=True),
    "no-stream": _message("jetstream:stream.soak", share=1, forbidden=True),
    "no-subject": _notification("soak.note", share=2, forbidden=True),
    "alert": _alert("@trouble"),
}


def jobs_of(size):
    """About `size` jobs."""
    for tenant in (None, *TENANTS):
        prefix, kinds = (f"{tenant}/", _TENANTS_KINDS) if tenant else ("", _KINDS)
        for name, kind in kinds.items():
            for number in range(max(kind.fewest, round(size * kind.share / 1000))):
                yield Job(f"{prefix}{name}.{number}", kind, tenant)


def role_of(db, tenant):
    """The role that the statements of this tenant, or of none, must log in as."""
    return f"{db.name}_{tenant}" if tenant else db.name


def prepare(db):
    db.rows(_EFFECTS)
    db.rows("SELECT scheduler.put_group(%s, %s)", GROUP, MAX_RUNNING)
    for tenant in TENANTS:
        role = role_of(db, tenant)
        db.postgres.admin(f"CREATE ROLE {role} LOGIN ROLE {db.name}")
        db.rows("SELECT scheduler_mq.create_queue(%s)", tenant)
        allow = {
            SQL: {"role": role},
            QUEUE: {"queues": [tenant, f"jetstream:stream.{tenant}"]},
            PUBLISH: {"subjects": [f"soak.{tenant}.>"]},
        }
        put_tenant(db, tenant, allow, max_running=MAX_RUNNING)


def put(db, job, probe_file):
    kind = job.kind
    payload = json.dumps(kind.payload).replace("NAME", job.name)
    payload = payload.replace("TENANT", job.tenant or "").replace("FILE", str(probe_file))
    fields = {"timeout": kind.timeout, "concurrency_group": kind.group}
    given = {name: value for name, value in fields.items() if value}
    db.put(job.name, kind.action, payload, kind.schedule, **given)
