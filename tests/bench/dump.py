"""A steady load while a transaction stays open, as a dump's does, and keeps every dead row."""

import os
import time
from contextlib import ExitStack, closing
from pathlib import Path

import psycopg

from tests.bench.testbed import WORK, planned, put, show, sleep_until
from tests.support.database import Database
from tests.support.servers import Postgres

MINUTE = 60  # autovacuum comes round once in each
OPEN_FOR = 10 * MINUTE
# Each load's schedules, and how many jobs give one firing a second.
LOADS = {
    "each minute": ([(f"{second} * * * * *", "UTC") for second in range(MINUTE)], MINUTE),
    "each second": ([("* * * * * *", "UTC")], 1),
}
_CPU_FIELDS = slice(11, 15)  # of /proc/PID/stat after the name: its own time and its children's


def _cpu_seconds(server):
    pid = server.process.pid
    ticks = 0
    for process in (pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
        fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
        ticks += sum(map(int, fields[_CPU_FIELDS]))
    return ticks / os.sysconf("SC_CLK_TCK")


def _cores(dbs, start):
    """What each load's server takes in the minute from `start`."""
    sleep_until(start)
    before = {load: _cpu_seconds(db.postgres) for load, db in dbs.items()}
    sleep_until(start + MINUTE)
    return {load: (_cpu_seconds(db.postgres) - before[load]) / MINUTE for load, db in dbs.items()}


def open_transaction(testbed):
    """Each load has a server of its own."""
    rate = testbed.jobs // 10
    with ExitStack() as stack:
        dbs = {}
        for load, (schedules, jobs_per_firing) in LOADS.items():
            server = stack.enter_context(Postgres())
            dbs[load] = db = stack.enter_context(closing(Database(server)))
            put(db, [WORK["notifications"]], schedules, rate * jobs_per_firing)
            stack.enter_context(testbed.daemon(db))
            planned(db)
        plain = _cores(dbs, time.time() + MINUTE / 2)
        for db in dbs.values():
            dump = stack.enter_context(psycopg.connect(db.url))
            dump.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            dump.execute("SELECT count(*) FROM scheduler.jobs")
        opened_at = time.time()
        early = _cores(dbs, opened_at + 100 - MINUTE / 2)
        late = _cores(dbs, opened_at + OPEN_FOR - MINUTE / 2)
        for load, db in dbs.items():
            fired = db.value(
                "SELECT count(*) FROM scheduler.firings WHERE status = 'succeeded'"
                " AND scheduled_for BETWEEN now() - interval '62 s' AND now() - interval '2 s'"
            )
            times = early[load] / plain[load], late[load] / plain[load]
            show(
                f"{rate:,} firings/s of jobs due {load}, with a transaction open",
                f"the server takes {plain[load]:.1%} of a core before; "
                f"{times[0]:.1f} x after 100 s, {times[1]:.1f} x after 10 minutes, "
                f"at {fired / MINUTE:,.0f}/s",
                "2 x",
                max(times) <= 2,
            )
