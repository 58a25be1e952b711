"""Which jobs are troubled, when several daemons record firings of the same jobs at once."""

import random
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest

from sql import connect
from tests.support.staging import rows_read, transaction

START = datetime(2030, 1, 1, tzinfo=UTC)
COLUMNS = "id, job_name, scheduled_for, started_at, job_version, manual, action, daemon"


def ended_at(firing):
    return START + timedelta(seconds=firing)


def claim(db, firing, job):
    values = "%s, %s, now(), now(), 1, false, 'a', 'd'"
    db.rows(f"INSERT INTO scheduler.running ({COLUMNS}) VALUES ({values})", firing, job)


def finish(conn, firing, status, warnings=None):
    finish_together(conn, {firing: status}, warnings)


def finish_together(conn, statuses, warnings=None):
    """Records them in one statement. `statuses` is by firing."""
    conn.execute("SET scheduler.direct_writes = on")
    conn.execute("SET lock_timeout = '2s'")  # any wait would be for ever
    conn.execute(
        "WITH ended AS (DELETE FROM scheduler.running r"
        " USING unnest(%s::bigint[], %s::timestamptz[], %s::text[]) AS o (firing, at, outcome)"
        " WHERE id = firing RETURNING r.*, at, outcome)"
        f" INSERT INTO scheduler.finished ({COLUMNS}, ended_at, status, warnings)"
        f" SELECT {COLUMNS}, at, outcome, %s FROM ended",
        (list(statuses), list(map(ended_at, statuses)), list(statuses.values()), warnings),
    )


def names(db, view):
    return {name for (name,) in db.rows(f"SELECT name FROM scheduler.{view}")}


def test_two_daemons_record_failures_of_two_jobs_in_opposite_orders(db):
    for job in "ab":
        db.put_sql(job, "SELECT 1")
    for firing, job in enumerate("abba"):
        claim(db, firing, job)
    with transaction(db) as one, transaction(db) as other:
        for firing, conn in enumerate((one, other, one, other)):
            finish(conn, firing, "failed")
    assert names(db, "troubled_jobs") == {"a", "b"}


def test_a_long_success_is_not_lost_beside_the_skip_that_it_causes(db):
    db.put_sql("job", "SELECT 1")
    for firing in (1, 2, 3):
        claim(db, firing, "job")
    with transaction(db) as one, transaction(db) as other:
        finish(one, 1, "succeeded")
        finish(other, 2, "skipped")
    assert db.status("job").last_success_at == ended_at(1)
    finish(db.conn, 3, "failed")
    db.rows("DELETE FROM scheduler.finished WHERE id < 3")  # as the retention does
    assert db.status("job").last_success_at == ended_at(1)
    assert db.value("SELECT count(*) FROM scheduler.trouble") == 1


@pytest.mark.parametrize("seed", range(4))
def test_the_views_agree_with_history_however_daemons_interleave(db, seed):
    chance, jobs, running = random.Random(seed), "abc", []
    for job in jobs:
        db.put_sql(job, "SELECT 1")
    outcomes = [("succeeded", None)] * 3 + [("succeeded", 2), ("failed", None), ("unknown", 1)]

    def check():
        history = db.rows("SELECT * FROM scheduler.finished ORDER BY id")
        latest = {record.job_name: record for record in history}
        successes = {r.job_name: r.ended_at for r in history if r.status == "succeeded"}
        troubled = {job for job, record in latest.items() if record.status != "succeeded"}
        warned = {job for job, record in latest.items() if record.warnings} - troubled
        assert (names(db, "troubled_jobs"), names(db, "warned_jobs")) == (troubled, warned)
        for job in jobs:
            assert db.status(job).last_success_at == successes.get(job)

    with ExitStack() as stack:
        daemons = [stack.enter_context(connect(db.url)) for _ in range(3)]
        for daemon in daemons:
            daemon.execute("BEGIN")
        for firing in range(150):
            claim(db, firing, chance.choice(jobs))
            running.append(firing)
            while running and chance.random() < 0.5:
                ending = running.pop(chance.randrange(len(running)))
                finish(chance.choice(daemons), ending, *chance.choice(outcomes))
            if chance.random() < 0.5:
                chance.choice(daemons).execute("COMMIT; BEGIN")
                check()
    check()

    for firing, job in enumerate(jobs, 1000):
        claim(db, firing, job)
        finish(db.conn, firing, "succeeded")
    assert not db.rows("TABLE scheduler.trouble")


def test_a_quiet_jobs_trouble_reads_none_of_a_busy_jobs_history(db):
    for job in ("quiet", "busy"):
        db.put_sql(job, "SELECT 1")
    claim(db, 0, "quiet")
    finish(db.conn, 0, "failed")
    db.rows(
        f"INSERT INTO scheduler.finished ({COLUMNS}, ended_at, status)"
        " SELECT n, 'busy', now(), now(), 1, false, 'a', 'd', now(), 'succeeded'"
        " FROM generate_series(1, 20000) n; ANALYZE scheduler.finished"
    )
    with rows_read(db.conn, "scheduler.finished") as read:
        assert db.status("quiet").last_success_at is None
        assert (names(db, "troubled_jobs"), names(db, "warned_jobs")) == ({"quiet"}, set())
        assert read() < 100
