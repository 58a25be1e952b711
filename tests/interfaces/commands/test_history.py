"""history, where ids do not follow time and where records change."""

import json
import random
from datetime import timedelta
from itertools import product

from psycopg.rows import scalar_row

from jobs.selection import EVERY_JOB, Selection
from sql import connect
from sql.store.database import Database
from sql.store.firings import FiringFilter
from tests.support.command import in_background, scheduler_json
from tests.support.servers import wait_for
from tests.support.staging import now


def record(db, name, status, *, ago="0", times=1):
    db.rows(
        "INSERT INTO scheduler.finished"
        " (id, scheduled_for, ended_at, job_version, manual, job_name, action, status)"
        " SELECT nextval('scheduler.firing_id'), now(), now() - %s::interval, 1, false, %s, 'a', %s"
        " FROM generate_series(1, %s)",
        *(ago, name, status, times),
    )


def test_a_long_firing_is_found_behind_any_number_of_records(db):
    db.put_sql("j", "SELECT 1")
    record(db, "j", "failed")
    record(db, "j", "skipped", ago="4 h", times=101_000)
    for args in ([], ["j"], ["--failed"], ["j", "--failed"], ["--all"]):
        assert [f["id"] for f in scheduler_json(db, "history", "--since", "1h", *args)] == [1]
    assert scheduler_json(db, "show", "j")["last_error"]["id"] == 1


def test_every_filter_gives_what_a_full_search_would(db):
    rng = random.Random(22)
    for age in range(300, 0, -1):
        minutes = age if rng.random() < 0.8 else rng.randint(0, 300)
        status = rng.choice(["succeeded", "succeeded", "failed", "unknown", "skipped"])
        record(db, rng.choice("aab"), status, ago=f"{minutes} min")
    everything = db.rows("SELECT * FROM scheduler.firings ORDER BY id DESC")
    with connect(db.url, "test") as conn:
        firings = Database(conn).firings
        for name, failed, limit, minutes in product(
            [None, "b"], [False, True], [None, 1, 5, 50], [-1, 2.5, 20.5, 150.5, 400]
        ):
            since = now(db) - timedelta(minutes=minutes)
            expected = [
                firing.id
                for firing in everything
                if firing.ended_at >= since
                and name in (None, firing.job_name)
                and not (failed and firing.status == "succeeded")
            ]
            jobs = Selection.of_name(name) if name else EVERY_JOB
            found = firings.newest(FiringFilter(jobs, failed), limit=limit, since=since.timestamp())
            assert [firing.id for firing in found] == expected[:limit]


def test_follow_prints_a_true_outcome_that_replaces_an_unknown(db):
    def printed():
        records = map(json.loads, process.printed().split("\n")[:-1])
        return [(firing["id"], firing["status"]) for firing in records]

    def correct(id, status):
        db.rows("UPDATE scheduler.finished SET status = %s WHERE id = %s", status, id)

    record(db, "j", "unknown")
    expected = [(1, "unknown")]
    with in_background(db, "history", "--follow", "--json", "--failed") as process:
        for happen, line in (
            (lambda: record(db, "j", "unknown"), (2, "unknown")),
            (lambda: correct(1, "succeeded"), (1, "succeeded")),
            (lambda: correct(2, "failed"), (2, "failed")),
            (lambda: record(db, "j", "skipped"), (3, "skipped")),
        ):
            wait_for(lambda: printed() == expected)
            happen()
            expected.append(line)
        wait_for(lambda: printed() == expected)


def test_a_period_is_found_without_reading_all_that_ended_after_it(db):
    db.rows(
        "INSERT INTO scheduler.finished (id, scheduled_for, started_at, ended_at, job_version,"
        " manual, job_name, action, status)"
        " SELECT n, at, at, at + CASE WHEN n % 997 = 0 THEN interval '2 h' ELSE '1 s' END, 1,"
        " false, 'j', 'a', 'succeeded'"
        " FROM generate_series(1, 200000) n, to_timestamp(n * 3) AS at;"
        "ANALYZE scheduler.finished"
    )
    for start in range(50_000, 600_000, 100_000):
        period = f"to_timestamp({start}), to_timestamp({start + 3600})"
        explain = f"EXPLAIN (FORMAT JSON) SELECT * FROM scheduler.finished_between({period})"
        with db.conn.cursor(row_factory=scalar_row) as cursor:
            assert "finished_long" in str(cursor.execute(explain).fetchone())
