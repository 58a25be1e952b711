"""What the soak runs: servers, three daemons, jobs of every type, and a count of their effects."""

import signal
from array import array
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from typing import NamedTuple

from tests.faults import workload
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
BETWEEN_ALERTS = 5  # seconds, in place of the daemon's 60
# As a superuser. A cancel that lands in a slow commit is raised after it, since that is logged.
_NEIGHBOURS = """
CREATE PUBLICATION everything FOR ALL TABLES;
CREATE FUNCTION slow_commit() RETURNS text SECURITY DEFINER
RETURN set_config('commit_delay', '100000', true);
"""
_SLOW_STATEMENT_LOG = {"log_min_duration_statement": 50, "commit_siblings": 0}
# Sorted by job once, so that the audit holds one job's effects at a time.
_GATHER_STAMPS = """
CREATE TEMP TABLE stamped AS
SELECT job, array_agg(stamp) AS stamps, array_remove(array_agg(DISTINCT login), NULL) AS logins
FROM (TABLE effect UNION ALL SELECT message_type, stamp, NULL FROM scheduler_mq.message) AS e
GROUP BY job;
CREATE INDEX ON stamped (job);
"""


class Evidence(NamedTuple):
    job: workload.Job
    records: list[Record]
    effects: Counter  # per firing id
    acted_as: set  # the logins of its statements, or the tenants that its NATS messages named


class Installation(ExitStack):
    """The daemons reach both servers through proxies. `sabotage` is Python that each runs first."""

    def __init__(self, silence, sabotage=""):
        super().__init__()
        self.silence, self.sabotage = silence, sabotage
        self.heard = defaultdict(lambda: array("q"))  # per job, the firing id of each message
        self.heard_as = defaultdict(set)  # per job, the tenants that its messages named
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
        workload.prepare(self.db)
        self.postgres.admin(_NEIGHBOURS, database=self.db.name)
        self._listen()
        # The shortest window there is: the stream would hide a repeat inside it.
        self.witness.make_stream("soak", "stream.*", duplicate_window=10**8)
        requests = "soak.ask", "soak.silent", "soak.refuse", "nobody.soak"
        self.witness.make_stream("requests", *requests, max_msgs=1000)
        self.daemons = [self.new_daemon() for _ in range(3)]
        wait_for(lambda: all(map(self.db.has_daemon, self.daemons)), 60, "the daemons")
        self.jobs = list(workload.jobs_of(size))
        with self.db.conn.transaction():
            for job in self.jobs:
                workload.put(self.db, job, self.file)

    def new_daemon(self):
        return self.enter_context(
            Daemon(
                self.to_postgres.url(self.db.url),
                silence=self.silence,
                between_alerts=BETWEEN_ALERTS,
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
        """Yields the Evidence of each job."""
        self.witness.flush()
        for message in self.witness.read_stream("soak"):
            self._count(message)
        probed = Counter(map(int, self.file.read_text().split()))
        self.db.rows(_GATHER_STAMPS)
        for job in self.jobs:
            records = self.records(job)
            if job.is_stamped:
                rows = self.db.rows("SELECT stamps, logins FROM stamped WHERE job = %s", job.name)
                stamps, logins = rows[0] if rows else ((), ())
                yield Evidence(job, records, attribute(records, stamps), set(logins))
            elif job.kind.action == "probe":
                effects = Counter({record.id: probed.pop(record.id, 0) for record in records})
                yield Evidence(job, records, effects, set())
            else:
                yield Evidence(job, records, Counter(self.heard[job.name]), self.heard_as[job.name])
        assert not probed, f"effects with no record: {probed}"

    def server_log(self, words):
        """The lines of PostgreSQL's log that hold these words."""
        with open(self.postgres.dir / "log", errors="replace") as log:
            return [line.strip() for line in log if words in line]

    def reports(self, alert):
        """Those that a statement stored, by their firing's id."""
        return dict(self.db.rows("SELECT firing_id, body FROM report WHERE alert = %s", alert.name))

    def records(self, job):
        rows = self.db.rows(
            "SELECT id, status, date_part('epoch', scheduled_for) AS at, date_part('epoch',"
            r" coalesce(substring(detail FROM '^due since (\S+)')::timestamptz, scheduled_for)),"
            " manual, started_at IS NOT NULL FROM scheduler.firings WHERE job_name = %s",
            job.name,
        )
        return [Record(*row) for row in rows]

    def _listen(self):
        def answer(message):
            kept.clear()
            if message.subject == "soak.refuse":
                return b'{"success": false}'
            self._count(message)
            return b"ok" if message.subject.endswith(".ask") else None

        self.witness = self.enter_context(NatsClient(self.nats, "witness", "witness"))
        kept = self.witness.respond("soak.>", answer)

    def _count(self, message):
        headers = message.headers
        name = headers["Scheduler-Job"]
        self.heard[name].append(int(headers["Scheduler-Firing-Id"]))
        self.heard_as[name].add(headers.get("Scheduler-Tenant"))
