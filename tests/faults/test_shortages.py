"""What one job lacks holds back no other: connection slots, or a JetStream that answers."""

import os
import subprocess
from contextlib import closing

import psycopg
import pytest

from tests.faults.harm import limit_connections
from tests.faults.watch import SECONDLY, assert_true_records, counting, succeeds
from tests.support.database import Database
from tests.support.nats_client import NatsClient
from tests.support.proxy import Proxy
from tests.support.servers import Postgres, wait_for
from tests.support.staging import soon, transaction


def count(db, status, names="%"):
    rows = "SELECT count(*) FROM scheduler.firings WHERE status = %s AND job_name LIKE %s"
    return db.value(rows, status, names)


def put_many(db, number, action, payload, *, manual):
    """Jobs named many.N, all due soon, or all fired by hand."""
    db.rows(
        "SELECT scheduler.put_job('many.' || n, %s, %s, %s::jsonb, timeout => '1h')"
        " FROM generate_series(1, %s) n",
        *("@at 2099-01-01" if manual else soon(db, 4)[1], action, payload, number),
    )
    if manual:
        db.rows("SELECT scheduler.fire(name) FROM scheduler.jobs WHERE name LIKE 'many.%'")


@pytest.mark.parametrize("manual", [False, True])
def test_any_number_of_jobs_for_a_full_database_hold_back_no_other(db, start, manual):
    full = f"{db.name}_full"
    db.postgres.admin(f"CREATE DATABASE {full} OWNER {db.name}")
    db.postgres.admin(f"CREATE TABLE effect (); ALTER TABLE effect OWNER TO {db.name}", None, full)
    db.postgres.admin(f"ALTER DATABASE {full} CONNECTION LIMIT 0")
    daemon = start(db, SCHEDULER_WORKERS=4)
    payload = f'{{"statement": "INSERT INTO effect DEFAULT VALUES", "database": "{full}"}}'
    put_many(db, 200, "execute_sql", payload, manual=manual)
    wait_for(lambda: "out of connection slots" in daemon.log and full in daemon.log)
    db.put_sql("other", "SELECT 1", SECONDLY)
    succeeds(db, "other", 3)
    assert count(db, "running", "many.%") <= 8

    # One that no longer needs that database does not wait for it.
    waiting = db.value(
        "SELECT name FROM scheduler.job_status WHERE name LIKE 'many.%' AND NOT running LIMIT 1"
    )
    schedule = db.status(waiting).schedule
    db.put_sql(waiting, "SELECT 1", schedule)
    wait_for(lambda: db.firings(waiting, "succeeded"))

    db.postgres.admin(f"ALTER DATABASE {full} CONNECTION LIMIT -1")
    wait_for(lambda: count(db, "succeeded", "many.%") == 200)
    assert db.value("SELECT count(*) FROM scheduler.firings WHERE job_name LIKE 'many.%'") == 200
    assert db.postgres.admin("SELECT count(*) FROM effect", database=full) == [(199,)]


def test_a_shortage_is_recognised_in_any_language(start):
    server = Postgres(lc_messages="de_DE.UTF-8", max_connections=9)
    locale = server.dir / "de_DE.UTF-8"
    subprocess.run(["localedef", "-i", "de_DE", "-f", "UTF-8", locale], check=True)
    server.env = os.environ | {"LOCPATH": str(server.dir), "LANGUAGE": ""}
    with server, closing(Database(server)) as db:
        for n in range(30):
            counting(db, f"job{n}", then="SELECT pg_sleep(0.1)")
        daemon = start(db)
        for limit in (-1, 4):  # the server's own limit, and then the role's
            limit_connections(db, limit)
            firings = [db.fire(f"job{n}") for n in range(30)]
            assert {db.outcome(firing, 60).status for firing in firings} == {"succeeded"}
        assert "out of connection slots" in daemon.log and "Verbindung" in daemon.log
        assert_true_records(db)


@pytest.mark.parametrize("words", [b"Max clients reached", b"client connections exceeded"])
def test_a_shortage_is_recognised_in_other_poolers_words(db, start, words):
    ours = f'too many connections for role "{db.name}"'.encode()

    def as_a_pooler(chunk):
        return chunk.replace(ours, words.ljust(len(ours))).replace(b"C53300\0", b"CXX000\0")

    with Proxy(db.postgres.port, rewrite=as_a_pooler) as proxy:
        counting(db, "job")
        daemon = start(db, proxy.url(db.url))
        limit_connections(db, 2)
        firing = db.fire("job")
        wait_for(lambda: "out of connection slots" in daemon.log)
        assert words.decode() in daemon.log
        limit_connections(db, -1)
        assert db.outcome(firing).status == "succeeded"


def test_a_silent_jetstream_does_not_hold_back_the_built_in_queue(db, start, nats):
    db.rows("SELECT scheduler_mq.create_queue('q')")
    start(db, NATS_URL=nats.url)
    with NatsClient(nats) as client:
        heard = client.subscribe("silent")
        payload = '{"queue": "jetstream:silent", "message_type": "t", "body": ""}'
        put_many(db, 13_000, "send_mq_message", payload, manual=True)
        wait_for(lambda: len(heard) >= 10_000, 90)
        letter = {"queue": "q", "message_type": "t", "body": ""}
        assert db.once("send_mq_message", letter).status == "succeeded"
        assert len(heard) < 13_000

        db.rows("SELECT scheduler.cancel(job_name) FROM scheduler.firings WHERE status = 'running'")
        wait_for(lambda: len(heard) == 13_000, 90)
        assert len({message.headers["Scheduler-Job"] for message in heard}) == 13_000


def test_a_stuck_built_in_queue_does_not_hold_back_jetstream(db, start, nats):
    db.rows("SELECT scheduler_mq.create_queue('q')")
    start(db, NATS_URL=nats.url)
    large = "x" * 100_000
    with NatsClient(nats) as client:
        client.make_stream("S", "stream")
        with transaction(db) as conn:
            conn.execute("LOCK scheduler_mq.message")
            payload = f'{{"queue": "q", "message_type": "t", "body": "{large}"}}'
            put_many(db, 200, "send_mq_message", payload, manual=True)
            letter = {"queue": "jetstream:stream", "message_type": "t", "body": ""}
            assert db.once("send_mq_message", letter).status == "succeeded"
            assert count(db, "running") < 200
    wait_for(lambda: count(db, "succeeded", "many.%") == 200)
    assert db.value("SELECT depth FROM scheduler_mq.queues") == 200


def test_connections_that_are_slow_to_open_hold_no_worker_and_fail_in_the_end(db, start):
    other = db.postgres.new_database()
    start(db, SCHEDULER_WORKERS=2, PGCONNECT_TIMEOUT=6)
    db.put("stuck", "execute_sql", {"statement": "SELECT 1", "database": other}, overlap=True)
    with psycopg.connect(db.postgres.url(other)) as conn:
        conn.execute("LOCK pg_class")  # which every new session reads
        stuck = [db.fire("stuck") for _ in range(2)]
        assert db.once("execute_sql", {"statement": "SELECT 1"}).status == "succeeded"
        assert [db.firing(firing).status for firing in stuck] == ["running"] * 2
        for record in map(db.outcome, stuck):
            assert record.status == "failed" and "timeout expired" in record.error


def test_frequent_jobs_stay_unclaimed_while_the_daemon_has_no_slot_for_them(db, start):
    """Another daemon may have one, and a claimed firing's timeout is running."""
    daemon = start(db, SCHEDULER_WORKERS=4)
    limit_connections(db, 2)
    db.rows(
        "SELECT scheduler.put_job('many.' || n, '@every 2s', 'execute_sql', %s::jsonb)"
        " FROM generate_series(1, 200) n",
        '{"statement": "SELECT 1"}',
    )
    wait_for(lambda: "out of connection slots" in daemon.log)
    waited_until = db.value("SELECT now() + interval '3 s'")
    wait_for(lambda: db.value("SELECT now() > %s", waited_until))
    assert 0 < count(db, "running") <= 20
    limit_connections(db, -1)
    served = "SELECT count(DISTINCT job_name) FROM scheduler.firings WHERE status = 'succeeded'"
    wait_for(lambda: db.value(served) == 200)
