"""The servers that every contender shares, the kinds of work, and one timed burst."""

import json
import os
import sys
import tempfile
import time
import timeit
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import median

from tests.bench.sink import SUBJECT, Sink
from tests.support.database import Database
from tests.support.nats_client import NatsClient
from tests.support.servers import Daemon, Nats, Postgres, wait_for
from tests.upgrade.releases import RELEASES, Release

INSERT = "INSERT INTO effect DEFAULT VALUES"
EFFECTS = "CREATE TABLE effect (at timestamptz NOT NULL DEFAULT clock_timestamp())"
PLAIN = "'job-' || n"  # the name of job n, in SQL
BODY = {"report": 42, "kind": "daily"}
LETTER = {"message_type": "bench", "body": BODY}
WORK = {
    "statements": ("execute_sql", {"statement": INSERT}),
    "notifications": ("nats_publish", {"subject": SUBJECT, "body": BODY}),
    "queue messages": ("send_mq_message", {"queue": "bench", **LETTER}),
    "signed requests": ("nats_publish", {"subject": SUBJECT, "receiver": "sink", "body": BODY}),
    "JetStream messages": ("send_mq_message", {"queue": "jetstream:bench.stream", **LETTER}),
}


def daily_at(instant):
    return f"{datetime.fromtimestamp(instant, UTC):%S %M %H} * * *"


def sleep_until(instant):
    time.sleep(max(0, instant - time.time()))


def seconds(work, repeats=5):
    return median(timeit.repeat(work, number=1, repeat=repeats))


def peak_megabytes(daemon):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def cpu_seconds(daemon):
    tasks = Path(f"/proc/{daemon.process.pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def show(what, figure, target="", met=None):
    """One row of the table."""
    verdict = "" if met is None else " (met)" if met else " (**missed**)"
    print(f"| {what} | {figure} | {target}{verdict} |", flush=True)


@contextmanager
def last_release():
    with tempfile.TemporaryDirectory() as folder:
        release = Release(*RELEASES[-1], Path(folder))
        release.unpack()
        yield release


class Testbed(ExitStack):
    def __init__(self, jobs, repeats):
        super().__init__()
        self.jobs, self.repeats = jobs, repeats
        self.rates = {}
        self.postgres = self.enter_context(Postgres(timezone="UTC", max_worker_processes=48))
        self.nats = self.enter_context(Nats())
        self.sink = self.enter_context(closing(Sink(self.nats)))
        self.client = self.enter_context(NatsClient(self.nats))
        self.client.make_stream("bench", "bench.stream")

    @contextmanager
    def database(self, release=None):
        with closing(Database(self.postgres, install=not release)) as db:
            if release:
                release.run(db, "init")
            db.rows(EFFECTS)
            db.rows("SELECT scheduler_mq.create_queue('bench')")
            yield db
        self.postgres.admin(f"DROP DATABASE {db.name} WITH (FORCE)")

    @contextmanager
    def daemon(self, db, url=None, **options):
        with Daemon(url or db.url, NATS_URL=self.nats.url, **options) as daemon:
            wait_for(lambda: db.has_daemon(daemon))
            yield daemon
            assert daemon.stop() == 0, daemon.log

    def reset(self, db):
        db.rows("TRUNCATE effect, scheduler_mq.message")
        self.client.jetstream("STREAM.PURGE.bench")
        self.sink.reset()

    def effects(self, db):
        """How many effects there are of all kinds, and when the last one was seen."""
        rows, at = db.rows("SELECT count(*), date_part('epoch', max(at)) FROM effect")[0]
        queued = db.value("SELECT count(*) FROM scheduler_mq.message")
        messages, heard_at = self.sink.effects()
        streamed = self.client.jetstream("STREAM.INFO.bench")["state"]["messages"]
        return rows + queued + messages + streamed, max(at or 0, heard_at)

    def burst(
        self, db, kinds, jobs=None, schedules=None, status="succeeded", effects=True, name=PLAIN
    ):
        """Firings per second of `jobs` jobs due at one instant, their `kinds` taken in turn.

        `schedules(instant, jobs)` gives a (schedule, zone) for each, if they are to differ.
        """
        jobs = jobs or self.jobs
        self.reset(db)
        size = jobs * max(len(json.dumps(payload)) for _, payload in kinds)
        lead = 1.5 + jobs / (1200 if schedules else 4000) + size / 30e6
        while True:
            due = int(time.time() + lead) + 1
            timings = schedules(due, jobs) if schedules else [(daily_at(due), "UTC")]
            put(db, kinds, timings, jobs, name)
            planned(db)
            if time.time() < due - 0.5:
                break
            # Too late for that instant: let what was set off pass, and allow more time.
            sleep_until(due + 5)
            settled(db)
            self.reset(db)
            lead *= 2
        first = db.value("SELECT nextval('scheduler.firing_id')")
        sleep_until(due + 0.1)
        settled(db)
        count, ended = db.rows(
            "SELECT count(*), date_part('epoch', max(ended_at)) FROM scheduler.firings"
            " WHERE id > %s AND status = %s",
            *(first, status),
        )[0]
        assert count == jobs, db.rows(
            "SELECT status, error, count(*) FROM scheduler.firings WHERE id > %s GROUP BY 1, 2",
            first,
        )
        expected = jobs if effects and status == "succeeded" else 0
        wait_for(lambda: self.effects(db)[0] == expected, what=f"{expected} effects")
        return jobs / (max(ended, self.effects(db)[1]) - due)

    def rate(self, db, kinds, **options):
        return median(self.burst(db, kinds, **options) for _ in range(self.repeats))

    def in_turn(self, first, second):
        """The median results of two timings that take turns, so that both meet the same noise."""
        results = {first: [], second: []}
        for turn in range(self.repeats):
            for timing in (first, second) if turn % 2 else (second, first):
                results[timing].append(timing())
        return median(results[first]), median(results[second])

    def vacuumed_burst(self, db, kinds, **options):
        db.rows("VACUUM scheduler.job, scheduler.running")
        return self.burst(db, kinds, **options)

    def against(self, release, kind, url=None):
        """That release's rate, and today's."""
        command = [sys.executable, str(release.folder / "scheduler.py")]
        with (
            self.database(release) as old,
            self.daemon(old, url and url(old), command=command),
            self.database() as new,
            self.daemon(new, url and url(new)),
        ):
            return self.in_turn(*(partial(self.vacuumed_burst, db, [kind]) for db in (old, new)))

    def fresh_rate(self, kinds, daemons=1, url=None, env=None, **options):
        """The median rate in a new database, and the daemon's peak memory."""
        with self.database() as db, ExitStack() as stack:
            for _ in range(daemons):
                daemon = stack.enter_context(self.daemon(db, url and url(db), **env or {}))
            return self.rate(db, kinds, **options), peak_megabytes(daemon)

    def baseline(self, work):
        if work not in self.rates:
            self.rates[work] = self.fresh_rate([WORK[work]])
        return self.rates[work]


def put(db, kinds, schedules, jobs, name=PLAIN):
    db.rows(
        f"""SELECT count(scheduler.put_job({name}, s.v->>0, k.v->>0, k.v->1, s.v->>1))
           FROM generate_series(0, %s - 1) n
           JOIN jsonb_array_elements(%s::jsonb) WITH ORDINALITY k(v, i) ON k.i - 1 = n %% %s
           JOIN jsonb_array_elements(%s::jsonb) WITH ORDINALITY s(v, i) ON s.i - 1 = n %% %s""",
        *(jobs, json.dumps(kinds), len(kinds), json.dumps(schedules), len(schedules)),
    )


def planned(db):
    pending = "SELECT true FROM scheduler.job WHERE pending ORDER BY planned_from LIMIT 1"
    wait_for(lambda: not db.value(pending), 600, "the jobs to be planned")


def settled(db):
    """Until nothing runs and nothing more is claimed. It asks seldom, so as not to slow them."""
    progress = (
        "SELECT last_value, EXISTS (TABLE scheduler.running) AS busy FROM scheduler.firing_id"
    )
    before = None
    while (now := db.rows(progress)[0]) != before or now.busy:
        before = now
        time.sleep(0.25)


def hardware():
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return f"{os.cpu_count()} {os.uname().machine} cores, {memory:.0f} GiB"
