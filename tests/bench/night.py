"""Jobs that take turns, and jobs that are spread out."""

import json
import time
from contextlib import closing
from datetime import timedelta
from statistics import median

from tests.bench.sink import Sink
from tests.bench.testbed import (
    BODY,
    INSERT,
    WORK,
    cpu_seconds,
    daily_at,
    planned,
    settled,
    show,
    sleep_until,
)

SLOW_SUBJECT = "bench.slow"
LATE = """SELECT date_part('epoch', started_at - due_at) * 1000 FROM scheduler.firings
          WHERE job_name = %s AND status = 'succeeded'"""


def _put(db, jobs, kind, schedule, **fields):
    action, payload = kind
    named = "".join(f", {key} => %s" for key in fields)
    db.rows(
        f"SELECT count(scheduler.put_job('job-' || n, %s, %s, %s::jsonb{named}))"
        " FROM generate_series(1, %s) n",
        *(schedule, action, json.dumps(payload), *fields.values(), jobs),
    )
    planned(db)


def _in_a_group(db, jobs, kind, limit):
    """Returns the instant at which all are due."""
    db.rows("SELECT scheduler.put_group('g', %s)", limit)
    due = int(time.time() + jobs / 2000) + 3
    _put(db, jobs, kind, daily_at(due), concurrency_group="g")
    assert time.time() < due
    return due


def groups(testbed):
    _slow_receiver(testbed)
    _handover(testbed)
    _long_line(testbed)


def _slow_receiver(testbed):
    jobs = testbed.jobs * 3 // 10
    request = ("nats_publish", {"subject": SLOW_SUBJECT, "receiver": "slow", "body": BODY})
    with (
        closing(Sink(testbed.nats, SLOW_SUBJECT, seconds_each=0.004)) as receiver,
        testbed.database() as db,
        testbed.daemon(db),
    ):
        sleep_until(due := _in_a_group(db, jobs, request, limit=20))
        settled(db)
        [(succeeded, ended)] = db.rows(
            "SELECT count(*), date_part('epoch', max(ended_at)) FROM scheduler.firings"
            " WHERE status = 'succeeded'"
        )
        ratio = (ended - due) / receiver.busy_seconds()
    show(
        f"{jobs:,} requests in a group of 20, to a receiver that takes 4 ms for each",
        f"{succeeded:,} succeeded in {ended - due:.1f} s: {ratio:.2f} x the receiver's time",
        "all, 1.2 x",
        succeeded == jobs and ratio <= 1.2,
    )


def _handover(testbed):
    with testbed.database() as db, testbed.daemon(db):
        statement = ("execute_sql", {"statement": "SELECT pg_sleep(0.03)"})
        sleep_until(_in_a_group(db, 200, statement, limit=1))
        settled(db)
        gaps = db.value(
            "SELECT array_agg(gap) FROM (SELECT date_part('epoch', started_at - lag(ended_at)"
            " OVER (ORDER BY started_at)) * 1000 AS gap FROM scheduler.firings) g WHERE gap > 0"
        )
    figure = f"median {median(gaps):.1f} ms, worst {max(gaps):.1f} ms (of {len(gaps)})"
    show("A freed place is taken", figure, "20 ms", max(gaps) <= 20)


def _long_line(testbed):
    jobs, watched = testbed.jobs * 10, 20
    with testbed.database() as db, testbed.daemon(db) as daemon:
        due = _in_a_group(db, jobs, ("execute_sql", {"statement": "SELECT pg_sleep(600)"}), limit=1)
        sleep_until(due - 0.5)
        db.put_sql("neighbour", INSERT, "@every 1s")
        sleep_until(due + watched / 2)
        before = cpu_seconds(daemon)
        time.sleep(watched / 2)
        cpu = (cpu_seconds(daemon) - before) / (watched / 2)
        late = [row[0] for row in db.rows(LATE, "neighbour")]
        db.rows("SELECT scheduler.freeze(), scheduler.cancel(job_name) FROM scheduler.running")
    show(
        f"A one-second statement, while {jobs:,} come due in a group of 1",
        f"fired {len(late)} times in {watched} s, median {median(late):.0f} ms late,"
        f" worst {max(late):.0f} ms; then the daemon takes {cpu:.1%} of a core",
    )


def spread(testbed):
    jobs = testbed.jobs * 10
    with testbed.database() as db, testbed.daemon(db) as daemon:
        due = int(time.time() + jobs / 2000) + 3
        _put(db, jobs, WORK["notifications"], daily_at(due), spread=timedelta(hours=1))
        sleep_until(due + 2)
        first = db.value("SELECT nextval('scheduler.firing_id')")
        before = cpu_seconds(daemon)
        time.sleep(30)
        cpu = (cpu_seconds(daemon) - before) / 30
        fired = db.value("SELECT count(*) FROM scheduler.firings WHERE id > %s", first)
    figure = f"{cpu:.1%} of a core, at {fired / 30:.0f} firings/s"
    show(f"{jobs:,} notifications spread over an hour", figure, "3%", cpu < 0.03)
