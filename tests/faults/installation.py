"""What the soak runs: servers, three daemons, jobs of every type, and a count of their effects."""

import json
import signal
from collections import Counter, defaultdict
from contextlib import ExitStack, closing

from tests.faults.audit import Record, attribute
from tests.faults.harm import PROBE, ClockedPostgres
from tests.support.database import Database
from tests.support.nats_client import NatsClient
from tests.support.proxy import Proxy
from tests.support.servers import Daemon, Nats, wait_for

_NATS = """
write_deadline: "60s"
authorization { users: [
    {user: witness, password: witness},
    {user: daemon, password: daemon, permissions: {publish: {deny: "soak.denied"}}},
] }
"""
_EFFECTS = """
CREATE FUNCTION stamp() RETURNS bigint RETURN pg_sequence_last_value('scheduler.firing_id');
CREATE TABLE effect (job text, stamp bigint DEFAULT stamp());
-- A sequence tells the order, since the clock is stepped.
CREATE SEQUENCE tick;
CREATE TABLE turn (began bigint, ended bigint);
CREATE FUNCTION take_turn() RETURNS void LANGUAGE plpgsql AS $$
DECLARE began bigint := nextval('tick');
BEGIN PERFORM pg_sleep(0.1); INSERT INTO turn VALUES (began, nextval('tick')); END $$;
ALTER TABLE scheduler_mq.message ADD stamp bigint DEFAULT stamp();
SELECT scheduler_mq.create_queue('soak');
"""
GROUP_LIMIT = 2
_FEWEST_JOBS = {"grouped": 4 * GROUP_LIMIT}
# As a superuser. A cancel that lands in a slow commit is raised after it, since that is logged.
_NEIGHBOURS = """
CREATE PUBLICATION everything FOR ALL TABLES;
CREATE FUNCTION slow_commit() RETURNS text SECURITY DEFINER
RETURN set_config('commit_delay', '100000', true);
"""
_SLOW_STATEMENT_LOG = {"log_min_duration_statement": 50, "commit_siblings": 0}
_INSERT = "INSERT INTO effect VALUES ('NAME');"
_SQL, _QUEUE, _PUBLISH = "execute_sql", "send_mq_message", "nats_publish"
# Each kind of job: its share in a thousand (one job at least), its action and its payload.
KINDS = {
    "statement": (100, _SQL, {"statement": _INSERT}),
    "grouped": (0, _SQL, {"statement": _INSERT + "SELECT take_turn()"}),
    "slow": (0, _SQL, {"statement": _INSERT + "SELECT pg_sleep(0.7)"}),
    "timeout": (0, _SQL, {"statement": _INSERT + "SELECT pg_sleep(0.29)"}),
    "in-commit": (0, _SQL, {"statement": _INSERT + "SELECT slow_commit(), pg_sleep(0.25)"}),
    # They last about their interval, so that daemons fail and skip the same jobs at once.
    "failing": (10, _SQL, {"statement": _INSERT + "SELECT pg_sleep(0.99); SELECT 1/0"}),
    "rejected": (2, _SQL, {"statement": _INSERT + "SELECT repeat('x', 20000)::int"}),
    "queue": (380, _QUEUE, {"queue": "soak", "message_type": "NAME", "body": ""}),
    "no-queue": (2, _QUEUE, {"queue": "none", "message_type": "NAME", "body": ""}),
    "stream": (100, _QUEUE, {"queue": "jetstream:stream.soak", "message_type": "t", "body": ""}),
    "notification": (300, _PUBLISH, {"subject": "soak.note", "body": ""}),
    "request": (100, _PUBLISH, {"subject": "soak.ask", "receiver": "witness", "body": ""}),
    "unanswered": (2, _PUBLISH, {"subject": "soak.silent", "receiver": "witness", "body": ""}),
    # A stream answers these too, as it does the two above.
    "refused": (2, _PUBLISH, {"subject": "soak.refuse", "receiver": "witness", "body": ""}),
    "unheard": (2, _PUBLISH, {"subject": "nobody.soak", "receiver": "witness", "body": ""}),
    "denied": (2, _PUBLISH, {"subject": "soak.denied", "body": ""}),
    "probe": (10, "probe", {"file": "FILE"}),
    "no-handler": (2, "none", {}),
}
_FIELDS = {
    "timeout": {"timeout": 0.3},
    "in-commit": {"timeout": 0.3},
    "unanswered": {"timeout": 0.5},
    "unheard": {"timeout": 0.5},
    "grouped": {"concurrency_group": "soak"},
}
_STAMPED = {kind for kind in KINDS if KINDS[kind][1] == _SQL} | {"queue", "no-queue"}


class Installation(ExitStack):
    """The daemons reach both servers through proxies. `sabotage` is Python that each runs first."""

    def __init__(self, silence, sabotage=""):
        super().__init__()
        self.silence, self.sabotage = silence, sabotage
        self.heard = defaultdict(Counter)  # per job, the messages of each firing
        self.jobs = []

    def start(self, size):
        # Frequent checkpoints keep the recovery from a crash short.
        self.postgres = self.enter_context(
            ClockedPostgres(max_wal_size="128MB", wal_level="logical", **_SLOW_STATEMENT_LOG)
        )
        self.nats = self.enter_context(Nats(_NATS))
        self.db = self.enter_context(closing(Database(self.postgres)))
        self.to_postgres = self.enter_context(Proxy(self.postgres.port))
        self.to_nats = self.enter_context(Proxy(self.nats.port))
        self.file = self.nats.dir / "probed"
        self.file.touch()
        self.db.rows(_EFFECTS)
        self.db.rows("SELECT scheduler.put_group('soak', %s)", GROUP_LIMIT)
        self.postgres.admin(_NEIGHBOURS, database=self.db.name)
        self._listen()
        # The shortest window there is: the stream would hide a repeat inside it.
        self.witness.make_stream("soak", "stream.soak", duplicate_window=10**8)
        requests = "soak.ask", "soak.silent", "soak.refuse", "nobody.soak"
        self.witness.make_stream("requests", *requests, max_msgs=1000)
        self.daemons = [self.new_daemon() for _ in range(3)]
        wait_for(lambda: all(map(self.db.has_daemon, self.daemons)), 60, "the daemons")
        with self.db.conn.transaction():
            for kind, (share, action, payload) in KINDS.items():
                jobs = max(_FEWEST_JOBS.get(kind, 1), size * share // 1000)
                for name in (f"{kind}.{n}" for n in range(jobs)):
                    text = json.dumps(payload).replace("NAME", name).replace("FILE", str(self.file))
                    self.db.put(name, action, text, "@every 1s", **_FIELDS.get(kind, {}))
                    self.jobs.append(name)

    def new_daemon(self):
        return self.enter_context(
            Daemon(
                self.to_postgres.url(self.db.url),
                silence=self.silence,
                first=self.sabotage,
                NATS_URL=f"nats://daemon:daemon@127.0.0.1:{self.to_nats.port}",
                SCHEDULER_HANDLERS=PROBE,
            )
        )

    def stop_nats(self):
        """The daemons lose it first, so that the witness has heard all that the server took."""
        self.to_nats.refusing = True
        self.to_nats.cut()
        self.witness.flush()
        self.nats.stop(signal.SIGINT)

    def start_nats(self):
        self.nats.start()
        self._listen()
        self.to_nats.refusing = False

    def evidence(self):
        """Yields each job's name, its records, and its effects per firing."""
        self.witness.flush()
        for message in self.witness.read_stream("soak"):
            self._count(message)
        probed = Counter(map(int, self.file.read_text().split()))
        stamps = dict(
            self.db.rows(
                "SELECT job, array_agg(stamp) FROM (TABLE effect UNION ALL"
                " SELECT message_type, stamp FROM scheduler_mq.message) e GROUP BY job"
            )
        )
        for name in self.jobs:
            records = self._records(name)
            if name.partition(".")[0] in _STAMPED:
                yield name, records, attribute(records, stamps.get(name, ()))
            elif name.startswith("probe."):
                yield name, records, {r.id: probed.pop(r.id, 0) for r in records}
            else:
                yield name, records, self.heard[name]
        assert not probed, f"effects with no record: {probed}"

    def server_errors(self, words):
        with open(self.postgres.dir / "log", errors="replace") as log:
            return sum(f"ERROR:  {words}" in line for line in log)

    def _records(self, name):
        rows = self.db.rows(
            "SELECT id, status, date_part('epoch', scheduled_for) AS at, date_part('epoch',"
            r" coalesce(substring(detail FROM '^due since (\S+)')::timestamptz, scheduled_for)),"
            " manual FROM scheduler.firings WHERE job_name = %s",
            name,
        )
        return [Record(*row) for row in rows]

    def _listen(self):
        def answer(message):
            kept.clear()
            if message.subject == "soak.refuse":
                return b'{"success": false}'
            self._count(message)
            return b"ok" if message.subject == "soak.ask" else None

        self.witness = self.enter_context(NatsClient(self.nats, "witness", "witness"))
        kept = self.witness.respond("soak.>", answer)

    def _count(self, message):
        headers = message.headers
        self.heard[headers["Scheduler-Job"]][int(headers["Scheduler-Firing-Id"])] += 1
