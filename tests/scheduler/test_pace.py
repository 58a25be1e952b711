"""Frequent jobs beside crowds of rarer ones."""

from datetime import UTC

import pytest

from jobs.schedule import Pace, pace_of, read_schedule
from tests.support.servers import wait_for
from tests.support.staging import blocked, gate, soon

HELD = "SELECT pg_advisory_xact_lock_shared(1)"
TICK = "@every 1s"


@pytest.mark.parametrize(
    ("pace", "schedules"),
    [
        (Pace.SECONDS, ["@every 59s", "*/30 * * * * *", "1,2 0 3 * * *"]),
        (Pace.MINUTES, ["@every 1m", "@every 59m", "* * * * *", "5 0,30 2 * * *", "@trouble"]),
        (Pace.RARE, ["@every 1h", "@hourly", "7 5 * * * *", "@at 2099-01-01T00:00"]),
    ],
)
def test_the_pace_of_a_schedule(pace, schedules):
    assert {pace_of(read_schedule(schedule, UTC)) for schedule in schedules} == {pace}


def crowd(db, jobs, statement):
    with db.conn.transaction():
        _, at = soon(db)
        for n in range(jobs):
            db.put_sql(f"rare-{n}", statement, at)


def successes(db, pattern):
    query = "SELECT count(*) FROM scheduler.firings WHERE job_name LIKE %s AND status = 'succeeded'"
    return db.value(query, pattern)


def ticks_on(db):
    before = successes(db, "tick")
    wait_for(lambda: successes(db, "tick") >= before + 3)


def test_it_keeps_a_worker_only_while_it_exists(db, start):
    start(db, SCHEDULER_WORKERS=4)
    db.put_sql("tick", "SELECT 1", TICK)
    with gate(db):
        crowd(db, 10, HELD)
        wait_for(lambda: len(blocked(db)) == 3)
        ticks_on(db)
        db.put_sql("tick", "SELECT 2", TICK)
        ticks_on(db)
        assert len(blocked(db)) == 3
        db.rows("SELECT scheduler.pause('tick')")
        wait_for(lambda: len(blocked(db)) == 4)
    wait_for(lambda: successes(db, "rare-%") == 10)
    assert len(db.rows("SELECT FROM scheduler.firings WHERE job_name LIKE 'rare-%%'")) == 10


def test_slow_ones_that_were_claimed_ahead_leave_it_its_worker(db, start):
    start(db, SCHEDULER_WORKERS=4)
    db.put_sql("tick", "SELECT 1", TICK)
    db.rows("CREATE SEQUENCE turn")
    with gate(db):
        crowd(db, 400, f"{HELD} FROM nextval('turn') AS turn WHERE turn > 300")
        wait_for(lambda: len(blocked(db)) == 3)
        ticks_on(db)
        assert len(blocked(db)) == 3
    wait_for(lambda: successes(db, "rare-%") == 400)


def test_frequent_jobs_that_want_every_worker_starve_no_rare_one(db, start):
    start(db, SCHEDULER_WORKERS=4)
    for n in range(20):
        db.put_sql(f"busy-{n}", "SELECT pg_sleep(0.5)", TICK)
    wait_for(lambda: successes(db, "busy-%") > 4)
    crowd(db, 5, "SELECT 1")
    wait_for(lambda: successes(db, "rare-%") == 5)


def test_it_is_claimed_before_a_burst_of_messages_that_was_due_earlier_is_over(db, start):
    db.rows("SELECT scheduler_mq.create_queue('q')")
    letter = {"queue": "q", "message_type": "t", "body": {}}
    daemon = start(db)
    db.put("tick", "send_mq_message", letter, TICK)
    db.rows(
        "SELECT count(scheduler.put_job('rare-' || n, '@daily', action, payload, grace => NULL))"
        " FROM scheduler.jobs, generate_series(1, 5000) n"
    )
    wait_for(lambda: not db.rows("SELECT FROM scheduler.job WHERE pending"))
    assert daemon.stop() == 0
    db.rows("UPDATE scheduler.job SET next_at = next_at - interval '1 day' WHERE name <> 'tick'")
    first = db.value("SELECT nextval('scheduler.firing_id')")
    wait_for(lambda: db.value("SELECT next_at < now() FROM scheduler.job WHERE name = 'tick'"))
    start(db)
    wait_for(lambda: successes(db, "rare-%") >= 5000)
    assert min(firing.id for firing in db.firings("tick") if firing.id > first) < first + 2500
