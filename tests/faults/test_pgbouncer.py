"""Behind PgBouncer."""

import pytest

from tests.faults.harm import PgBouncer, promote
from tests.faults.watch import (
    SECONDLY,
    SHORT,
    assert_true_records,
    at_gate,
    counting,
    sleepers,
    statuses,
    succeeds,
)
from tests.support.command import scheduler
from tests.support.servers import wait_for
from tests.support.staging import AT_THE_GATE, gate


def run(db, statement, **payload):
    return db.once("execute_sql", {"statement": statement, **payload})


def test_session_mode_fires_cancels_and_keeps_settings_apart(db, start):
    db.rows("SELECT scheduler_mq.create_queue('q')")
    with PgBouncer(db, pool_mode="session") as bouncer:
        daemon = start(db, bouncer.url, SCHEDULER_WORKERS=1)
        counting(db, "tick", SECONDLY)
        succeeds(db, "tick", 2)
        db.rows("SELECT scheduler.pause('tick')")
        letter = {"queue": "q", "message_type": "t", "body": ""}
        assert db.once("send_mq_message", letter).status == "succeeded"
        assert run(db, "VACUUM effect").status == "succeeded"

        show = "DO $$ BEGIN RAISE NOTICE 'is %', current_setting('lock_timeout'); END $$"
        assert "is 7s" in run(db, show, settings={"lock_timeout": "7s"}).detail
        assert run(db, "SET lock_timeout = '8s'").status == "succeeded"
        assert "is 0" in run(db, show).detail

        db.put_sql("long", "SELECT pg_sleep(600)")
        firing = db.fire("long")
        wait_for(lambda: sleepers(db))
        backend = db.value("SELECT pid FROM pg_stat_activity WHERE query = 'SELECT pg_sleep(600)'")
        wait_for(lambda: str(backend) in (db.firing(firing).detail or ""), what="the real backend")
        db.rows("SELECT scheduler.cancel('long')")
        record = db.outcome(firing)
        assert record.status == "failed" and "57014" in record.error
        assert daemon.stop() == 0
    assert_true_records(db)


def test_session_mode_with_a_pool_smaller_than_the_workers(db, start):
    db.rows("SELECT scheduler_mq.create_queue('q')")
    for n in range(30):
        counting(db, f"job{n}", then=f"{AT_THE_GATE}, pg_sleep(0.1)")
    counting(db, "tick", SECONDLY)
    db.put("queue", "send_mq_message", {"queue": "q", "message_type": "t", "body": ""})
    with PgBouncer(db, pool_mode="session", default_pool_size=4) as bouncer:
        start(db, bouncer.url)
        with gate(db):
            firings = [db.fire(f"job{n}") for n in range(30)]
            wait_for(lambda: at_gate(db) == 3)
            firings.append(db.fire("queue"))
        assert [db.outcome(firing, 60).status for firing in firings] == ["succeeded"] * 31
        succeeds(db, "tick")
        assert_true_records(db)
    assert statuses(db, "tick") <= {"succeeded", "skipped"}


def test_session_mode_outlasts_a_restart_of_the_pooler_and_a_killed_daemon(db, start):
    with PgBouncer(db, pool_mode="session") as bouncer:
        victim = start(db, bouncer.url, silence=SHORT)
        counting(db, "tick", SECONDLY)
        succeeds(db, "tick")
        bouncer.stop()
        bouncer.start()
        succeeds(db, "tick", 2)

        db.put_sql("long", "SELECT pg_sleep(600)")
        firing = db.fire("long")
        wait_for(lambda: sleepers(db))
        victim.process.kill()
        start(db, bouncer.url, silence=SHORT)
        assert db.outcome(firing).status == "unknown"
        assert not sleepers(db)
        assert_true_records(db)


@pytest.mark.parametrize(
    "settings",
    [
        {"pool_mode": "transaction"},
        {"pool_mode": "transaction", "server_round_robin": 1, "min_pool_size": 2},
        {"pool_mode": "transaction", "default_pool_size": 1},
        {"pool_mode": "statement"},
    ],
    ids=["transaction", "round-robin", "one-backend", "statement"],
)
def test_other_modes_are_refused_with_the_reason(db, start, settings):
    counting(db, "job")
    db.fire("job")
    with PgBouncer(db, **settings) as bouncer:
        daemon = start(db, bouncer.url, wait=False)
        assert daemon.process.wait(60) == 1
    assert "session mode" in daemon.log and "Traceback" not in daemon.log
    assert not db.firings("job")


def test_it_follows_a_promotion_that_the_pooler_does_not_tell_of(own_db, start):
    db = own_db
    counting(db, "tick", SECONDLY)
    db.close()
    db.postgres.stop()
    (db.postgres.data / "standby.signal").touch()
    db.postgres.start()
    with PgBouncer(db, pool_mode="session") as bouncer:
        daemon = start(db, bouncer.url, wait=False)
        wait_for(lambda: "hot standby" in daemon.log)
        promote(db.postgres)
        succeeds(db, "tick")
        assert "1 job" in scheduler(bouncer.url, "status").stdout
