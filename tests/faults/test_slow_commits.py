"""A cancel that lands in a commit, on a server that logs slow statements and then raises it."""

import pytest

from tests.support.servers import Postgres

INSERT = "INSERT INTO effect DEFAULT VALUES"


@pytest.fixture(scope="module")
def postgres():
    """Its commit waits for 0.1 s, which is the most that it allows."""
    with Postgres(log_min_duration_statement=50, commit_delay=100_000, commit_siblings=0) as server:
        yield server


def fire_and_cancel(db, name, purpose):
    """Cancels the firing's backend once it is inside its commit, where interrupts are held."""
    cancel = f"""DO $$ DECLARE until timestamptz := clock_timestamp() + '20 s'; BEGIN
        WHILE clock_timestamp() < until LOOP
            PERFORM pg_stat_clear_snapshot();
            PERFORM pg_cancel_backend(pid) FROM pg_stat_activity
            WHERE application_name LIKE 'scheduler% {purpose}' AND datname = current_database()
              AND state = 'active' AND clock_timestamp() - query_start > '55 ms'
              AND query ~ 'effect|send_many';
            EXIT WHEN FOUND OR EXISTS (SELECT FROM scheduler.finished WHERE id = FIRING);
            PERFORM pg_sleep(0.002);
        END LOOP; END $$"""
    db.rows("SET synchronous_commit = off")
    firing = db.fire(name)
    db.rows(cancel.replace("FIRING", str(firing)))
    return db.outcome(firing)


def raised_after_a_commit(db):
    return (db.postgres.dir / "log").read_text().count("canceling statement due to user request")


def until_it_lands(db, name, purpose, effects):
    """The record of a firing that committed, and then got the error. Each on the way is true."""
    for _ in range(20):
        errors, before = raised_after_a_commit(db), db.value(effects)
        record = fire_and_cancel(db, name, purpose)
        committed = db.value(effects) > before
        assert record.status in (("succeeded", "unknown") if committed else ("failed",))
        if committed and raised_after_a_commit(db) > errors:
            return record
    raise AssertionError("no cancel landed in a commit")


@pytest.mark.parametrize(
    ("statement", "status"),
    [
        (INSERT, "succeeded"),
        (f"SELECT ';'; {INSERT}; -- done", "succeeded"),
        (f"BEGIN; {INSERT}; COMMIT", "succeeded"),
        (["SELECT 1", INSERT], "succeeded"),
        (f"SELECT 1 AS atomic; {INSERT}", "unknown"),
        (f"DO $$ BEGIN {INSERT}; COMMIT; END $$", "unknown"),
        ("CALL make_effect()", "unknown"),
    ],
)
def test_a_statement_that_committed_has_not_failed(db, start, statement, status):
    db.rows("CREATE TABLE effect ()")
    db.rows(f"CREATE PROCEDURE make_effect() LANGUAGE plpgsql AS 'BEGIN {INSERT}; COMMIT; END'")
    db.put_sql("job", statement)
    start(db)
    assert until_it_lands(db, "job", "job", "SELECT count(*) FROM effect").status == status


def test_nor_has_a_queue_message(db, start):
    db.rows("SELECT scheduler_mq.create_queue('q')")
    db.put("job", "send_mq_message", {"queue": "q", "message_type": "t", "body": ""})
    start(db)
    record = until_it_lands(db, "job", "queue", "SELECT depth FROM scheduler_mq.queues")
    assert record.status == "succeeded" and record.detail.startswith("message ")


def test_timeouts_in_a_burst_leave_true_records(db, start):
    db.rows("CREATE TABLE effect (id bigint)")
    noted = "INSERT INTO effect SELECT current_setting('scheduler.firing_id')::bigint"
    with db.conn.transaction():
        for n in range(60):  # the quick ones keep the burst going
            statement = "SELECT 1" if n % 4 else f"{noted} FROM pg_sleep({0.05 + n / 500})"
            db.put_sql(f"{n}", statement, timeout=None if n % 4 else 0.15)
    start(db, SCHEDULER_WORKERS=4)
    with db.conn.transaction():
        firings = [db.fire(f"{n}") for n in range(60)]
    for record in map(db.outcome, firings[::4]):
        rows = db.value("SELECT count(*) FROM effect WHERE id = %s", record.id)
        assert (record.status, rows) not in (("succeeded", 0), ("failed", 1))


def test_timeouts_around_the_commit_leave_true_records(db, start):
    db.rows("CREATE TABLE effect (n int)")
    start(db)
    for n, sleep in enumerate((0.05, 0.1, 0.12, 0.14, 0.15, 0.3)):
        statement = f"INSERT INTO effect SELECT {n} FROM pg_sleep({sleep})"
        record = db.once("execute_sql", {"statement": statement}, timeout=0.15)
        rows = db.value("SELECT count(*) FROM effect WHERE n = %s", n)
        assert (record.status, rows) in (("succeeded", 1), ("failed", 0))
