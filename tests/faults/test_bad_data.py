"""Odd encodings, unstorable text, and rows written around the functions."""

from contextlib import closing

import pytest

from tests.faults.watch import SECONDLY, SHORT, counting, succeeds
from tests.support.database import Database
from tests.support.nats_client import NatsClient
from tests.support.servers import wait_for


@pytest.fixture(params=["UTF8", "LATIN1", "SQL_ASCII"])
def encoded(request, postgres):
    with closing(Database(postgres, f"ENCODING '{request.param}' TEMPLATE template0")) as db:
        yield db


def test_text_from_outside_is_recorded_in_any_encoding(encoded, start, nats, tmp_path):
    db = encoded
    (handler := tmp_path / "loud.py").write_text(
        'ACTION = "loud"\ndef run(firing):\n    raise OSError("a\\0b \\ud800 \\u20ac" * 10**5)\n'
    )
    daemon = start(db, NATS_URL=nats.url, SCHEDULER_HANDLERS=handler)

    error = db.once("execute_sql", {"statement": "SELECT repeat('é', 1000000)::int"}, "café").error
    assert error.startswith("22P02") and "éé" in error and len(error.encode()) <= 8192
    error = db.once("loud", {}).error
    assert error.startswith("OSError: a") and len(error) <= 8192

    with NatsClient(nats) as client:
        heard = client.respond("ack", b"a\0b \xff\xfe \xe2\x82\xac \xc3\xa9" * 10_000)
        client.respond("no", rb'{"error": "a\u0000b \ud800 \u20ac"}')
        record = db.once("nats_publish", {"subject": "ack", "receiver": "é", "body": "é"}, "café")
        assert record.status == "succeeded" and "é" in record.detail
        assert (heard[0].body.decode(), heard[0].headers["Scheduler-Job"]) == ("é", "café")
        record = db.once("nats_publish", {"subject": "no", "receiver": "r"})
        assert record.status == "failed" and record.error.startswith("a")

    db.rows("SELECT scheduler_mq.create_queue('é')")
    letter = {"queue": "é", "message_type": "é", "body": "é"}
    assert db.once("send_mq_message", letter).status == "succeeded"
    assert db.value("SELECT body FROM scheduler_mq.read('é')") == "é"
    assert "is unavailable" not in daemon.log


def test_bytes_that_are_no_utf8_fail_only_their_own_jobs(postgres, start, nats):
    with closing(Database(postgres, "ENCODING 'SQL_ASCII' TEMPLATE template0")) as db:
        db.rows("SELECT scheduler_mq.create_queue('q')")
        good = {
            "execute_sql": '{"statement": "SELECT \'BYTE\'"}',
            "nats_publish": '{"subject": "t", "body": "BYTE"}',
            "send_mq_message": '{"queue": "q", "message_type": "t", "body": "BYTE"}',
        }
        spoil = "replace(%s, 'BYTE', convert_from('\\xe9', 'SQL_ASCII'))"
        put = f"SELECT scheduler.put_job({spoil}, '@yearly', %s, {spoil}::jsonb)"
        for action, payload in good.items():
            db.put(f"good {action}", action, payload)
            db.rows(put, f"name BYTE {action}", action, payload.replace("BYTE", ""))
            db.rows(put, f"payload {action}", action, payload)
        db.rows(put, "action", "no handler", "{}")
        db.rows("SELECT count(scheduler.fire(name)) FROM scheduler.jobs")
        daemon = start(db, NATS_URL=nats.url)
        ended = "SELECT count(*) FROM scheduler.firings WHERE status IN ('succeeded', 'failed')"
        wait_for(lambda: db.value(ended) == 10, 15)
        assert [db.firings(f"good {action}")[0].status for action in good] == ["succeeded"] * 3
        assert "is unavailable" not in daemon.log


# Each spoils one job that is due, as only a write to the private table can.
SPOILED = [
    "schedule = 'nonsense'",
    "schedule = ''",
    "schedule = repeat('1,', 100000)",
    "schedule = '0 0 30 2 *', pending = true, next_at = NULL",
    "timezone = 'Nowhere/Land'",
    "timezone = '../x'",
    "action = ''",
    "action = repeat('x', 2000)",
    "payload = '[]'",
    "payload = 'null'",
    "payload = (repeat('{\"a\":', 2000) || '1' || repeat('}', 2000))::jsonb",
    "payload = jsonb_build_object('statement', repeat(' ', 5000000) || 'SELECT 1')",
    "timeout = '-1 second'",
    "timeout = '100000000 years'",
    "grace = '-1 second'",
    "grace = '100000000 years'",
    "next_at = '-infinity'",
    "next_at = '4000-01-01 BC', grace = NULL",
    "next_at = '4000-01-01 BC', grace = NULL, schedule = '@at 2099-01-01'",
    "pending = true, next_at = NULL, planned_from = 'infinity'",
    "pending = true, next_at = NULL, planned_from = '20000-01-01', schedule = '@daily'",
    "name = E'two\\r\\nlines'",
]


def test_a_job_written_around_the_functions_gets_a_record_and_disturbs_no_other(db, start):
    for number, change in enumerate([*SPOILED, "next_at = 'infinity'", "next_at = '20000-01-01'"]):
        db.put_sql(f"bad{number}", "SELECT 1", SECONDLY, description=change)
        db.rows(
            "UPDATE scheduler.job SET pending = false, next_at = now() WHERE description = %s",
            change,
        )
        db.rows(f"UPDATE scheduler.job SET {change} WHERE name = 'bad{number}'")
    counting(db, "tick", SECONDLY)
    daemon = start(db)
    recorded = (
        "SELECT DISTINCT description FROM scheduler.jobs JOIN scheduler.firings ON job_name = name"
        " WHERE status <> 'running'"
    )
    wait_for(lambda: daemon.process.poll() or set(SPOILED) <= {r[0] for r in db.rows(recorded)})
    assert daemon.process.poll() is None
    succeeds(db, "tick", 2)
    assert "is unavailable" not in daemon.log


@pytest.mark.parametrize("at", ["infinity", "-infinity", "20000-01-01"])
def test_a_request_written_around_the_functions_disturbs_no_other(db, start, at):
    db.put_sql("bad", "SELECT 1")
    firing = db.fire("bad")
    db.rows("UPDATE scheduler.request SET requested_at = %s", at)
    counting(db, "tick", SECONDLY)
    start(db)
    succeeds(db, "tick")
    wait_for(
        lambda: db.value("SELECT status <> 'running' FROM scheduler.firings WHERE id = %s", firing)
    )


def test_a_firing_whose_daemons_row_was_deleted_is_still_closed(db, start):
    victim = start(db, silence=SHORT)
    db.put_sql("long", "SELECT pg_sleep(600)")
    firing = db.fire("long")
    wait_for(lambda: db.firing(firing))
    victim.process.kill()
    victim.process.wait()
    db.rows("DELETE FROM scheduler.daemon")
    start(db, silence=SHORT)
    assert db.outcome(firing).status == "unknown"


def test_a_job_locked_by_an_open_transaction_delays_no_other(db, start):
    start(db, silence=SHORT)
    counting(db, "locked", SECONDLY)
    counting(db, "tick", SECONDLY)
    with db.conn.transaction():
        db.rows("SELECT scheduler.pause('locked'), scheduler.cancel('tick')")
        succeeds(db, "tick", SHORT + 1)
        db.rows("SELECT scheduler.resume('locked')")
    succeeds(db, "locked")
