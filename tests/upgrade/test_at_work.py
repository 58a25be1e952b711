"""Upgrading beside a database's other users."""

import psycopg
import pytest

from sql import connect, schema
from tests.support.command import in_background
from tests.support.nats_client import NatsClient
from tests.support.servers import wait_for
from tests.support.staging import AT_THE_GATE, blocked, gate, transaction
from tests.upgrade.catalog import stage_next_version

JOBS_OF_EACH_TYPE = 20


def test_a_released_daemon_at_work_leaves_true_records_and_exits(release, postgres, old, nats):
    old.rows("CREATE TABLE scheduler.effect (job text)")
    old.rows("SELECT scheduler.thaw(), scheduler_mq.create_queue('work')")
    for number in range(JOBS_OF_EACH_TYPE):
        statement = f"INSERT INTO scheduler.effect VALUES ('work.sql.{number}')"
        old.put_sql(f"work.sql.{number}", statement, "@every 1s", overlap=True)
        message = {"queue": "work", "message_type": "t", "body": f"work.queue.{number}"}
        old.put(message["body"], "send_mq_message", message, "@every 1s", overlap=True)
        request = {"subject": "work", "receiver": "reporting", "body": f"work.nats.{number}"}
        old.put(request["body"], "nats_publish", request, "@every 1s", overlap=True)
    old.put_sql("across", AT_THE_GATE)
    records = "SELECT job_name, status FROM scheduler.firings WHERE job_name LIKE 'work.%'"
    fire_all = "SELECT scheduler.fire(name) FROM scheduler.jobs WHERE name LIKE 'work.%'"

    with NatsClient(nats) as client:
        received = client.respond("work")
        with release.daemon(old, NATS_URL=nats.url) as daemon:
            with gate(old), connect(old.url) as upgrader:
                across = old.fire("across")
                wait_for(lambda: blocked(old) and old.firing(across).detail)
                wait_for(lambda: len(received) > JOBS_OF_EACH_TYPE)
                seen = len(received)
                old.rows(f"{fire_all}; " * 30)
                wait_for(lambda: len(received) > seen)
                schema.migrate(upgrader)
                wait_for(lambda: "upgrade the scheduler" in daemon.log)
                [backend] = [each.pid for each in blocked(old) if each.query == AT_THE_GATE]
                noted = old.value(
                    "SELECT backends FROM scheduler.daemon WHERE pid = %s", daemon.process.pid
                )
                assert backend in [each["pid"] for each in noted]
            assert daemon.process.wait(60) == 1, daemon.log
            assert "Traceback" not in daemon.log and "deadlock" not in daemon.log
        client.flush()

    assert old.firing(across).status == "succeeded"
    effects = [
        *(job for (job,) in old.rows("SELECT job FROM scheduler.effect")),
        *(body for (body,) in old.rows("SELECT body FROM scheduler_mq.read('work', '1h', 99999)")),
        *(message.body.decode() for message in received),
    ]
    assert len(set(effects)) == 3 * JOBS_OF_EACH_TYPE
    # On a slow machine, an occurrence that finds no worker in time may be skipped.
    started = [record for record in old.rows(records) if record.status != "skipped"]
    assert sorted(started) == sorted((job, "succeeded") for job in effects)


@pytest.mark.parametrize(
    "holding",
    [
        "LOCK scheduler.running, scheduler.finished IN ACCESS SHARE MODE",  # as pg_dump does
        "SELECT scheduler.pause('signed')",
        "SELECT count(*) FROM scheduler.firings",
    ],
)
def test_a_waiting_upgrade_lets_others_by_and_names_its_blocker(release, old, holding):
    with connect(old.url, "nightly dump") as holder:
        holder.execute(f"BEGIN; {holding}")
        with in_background(old, "init") as init:
            wait_for(lambda: blocked(old) or init.printed())
            old.rows("SET lock_timeout = '20s'")  # only bounds a failure
            assert old.rows("TABLE scheduler.job_status") and old.fire("queued")
            wait_for(lambda: f"backend {holder.info.backend_pid} " in init.printed())
            assert "nightly dump" in init.printed()
            assert schema.installed(old.conn) == release.version
            holder.execute("COMMIT")
            assert init.wait(60) == 0, init.printed()
    assert schema.installed(old.conn) == schema.VERSION


def test_the_upgrade_gives_way_to_a_transaction_that_locks_in_another_order(old):
    with psycopg.connect(old.url) as other:
        other.execute("LOCK scheduler.finished IN ROW EXCLUSIVE MODE")
        with in_background(old, "init") as init:
            wait_for(lambda: blocked(old) or init.printed())
            other.execute("LOCK scheduler.daemon IN ROW EXCLUSIVE MODE")
            other.commit()
            assert init.wait(60) == 0, init.printed()


def test_a_consumer_holds_up_no_upgrade_that_leaves_the_queues_tables_alone(old, monkeypatch):
    schema.migrate(old.conn)
    stage_next_version(monkeypatch, schema.API)
    old.rows("SET statement_timeout = '60s'")  # only bounds a failure
    with transaction(old) as consumer:
        [message] = consumer.execute("SELECT id FROM scheduler_mq.read('orders')").fetchone()
        assert schema.migrate(old.conn) == schema.VERSION - 1
        assert consumer.execute("SELECT scheduler_mq.ack('orders', %s)", [message]).fetchone()[0]


def test_the_upgrade_that_changes_them_names_a_consumer_and_lets_all_work_on(old):
    take, ack = (
        "SELECT id FROM scheduler_mq.read('orders')",
        "SELECT scheduler_mq.ack('orders', %s)",
    )
    with psycopg.connect(old.url) as consumer:
        [message] = consumer.execute(take).fetchone()
        with in_background(old, "init") as init:
            wait_for(lambda: f"backend {consumer.info.backend_pid} " in init.printed())
            assert old.value(ack, old.value(take))
            assert consumer.execute(ack, [message]).fetchone()[0]
            consumer.commit()
            assert init.wait(60) == 0, init.printed()
    assert not old.rows("TABLE scheduler_mq.messages")
