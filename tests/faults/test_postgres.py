"""PostgreSQL restarted, crashed, frozen, a standby, or out of connection slots."""

import signal
import time
from contextlib import closing

import pytest

from tests.faults.harm import PROBE, frozen, limit_connections, promote, terminate_backends
from tests.faults.watch import (
    SECONDLY,
    SHORT,
    assert_true_records,
    counting,
    effects,
    sessions,
    settle,
    sleepers,
    statuses,
    succeeds,
    timed,
)
from tests.support.database import Database
from tests.support.nats_client import NatsClient
from tests.support.proxy import Proxy
from tests.support.servers import Postgres, wait_for

LETTER = {"queue": "q", "message_type": "t", "body": ""}


def stop(db, how=signal.SIGINT):
    db.close()
    db.postgres.stop(how)


def waiting_probe(db, folder):
    """A firing that is at work until the file `go` exists."""
    db.put("probe", "probe", {"file": str(folder / "began"), "until": str(folder / "go")})
    firing = db.fire("probe")
    wait_for((folder / "began").exists)
    return firing


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGQUIT], ids=["restart", "crash"])
def test_it_outlasts_an_outage_and_stores_what_it_learnt_meanwhile(own_db, start, tmp_path, how):
    db = own_db
    daemon = start(db, silence=SHORT, SCHEDULER_HANDLERS=PROBE)
    counting(db, "tick", SECONDLY)
    counting(db, "long", then="SELECT pg_sleep(600)")
    cut_short, probe = db.fire("long"), waiting_probe(db, tmp_path)
    wait_for(lambda: sleepers(db))
    told = daemon.log.count("is unavailable")

    stop(db, how)
    (tmp_path / "go").touch()
    time.sleep(SHORT + 1)
    db.postgres.start()
    with timed("from the server's return to a firing"):
        succeeds(db, "tick")
    assert db.outcome(probe).status == "succeeded"
    assert db.outcome(cut_short).status == "unknown"
    assert "due since" in "".join(firing.detail or "" for firing in db.firings("tick"))
    assert_true_records(db)
    assert daemon.log.count("is unavailable") == daemon.log.count("available again") == told + 1


def test_daemons_back_from_an_outage_give_each_other_time(own_db, start, tmp_path):
    db, silence = own_db, 5
    with Proxy(db.postgres.port) as proxy:
        start(db, proxy.url(db.url), silence=silence, SCHEDULER_HANDLERS=PROBE)
        probe = waiting_probe(db, tmp_path)
        with Proxy(db.postgres.port) as early:
            first = start(db, early.url(db.url), silence=silence)
            for each in (proxy, early):
                each.refusing = True
                each.cut()
            time.sleep(silence + 1)
            early.refusing = False
            wait_for(lambda: "available again" in first.log)
            back = db.value("SELECT max(seen_at) FROM scheduler.daemons")
            record = db.outcome(probe)
            assert record.status == "unknown"
            # Its heartbeat may have been renewed once before we read it.
            assert (record.ended_at - back).total_seconds() > silence / 2
        (tmp_path / "go").touch()
        proxy.refusing = False
        wait_for(lambda: db.firing(probe).status == "succeeded", what="the true outcome")


def test_idle_connections_that_died_fail_no_firing(db, start, nats):
    start(db, NATS_URL=nats.url)
    db.rows("SELECT scheduler_mq.create_queue('q')")
    counting(db, "sql")
    db.put("queue", "send_mq_message", LETTER)
    db.put("request", "nats_publish", {"subject": "ask", "receiver": "r"})
    with NatsClient(nats) as client:
        asked = client.respond("ask", b"ok")
        for _ in range(4):
            firings = [db.fire(name) for name in ("sql", "queue", "request")]
            assert [db.outcome(firing).status for firing in firings] == ["succeeded"] * 3
            cut_at = db.value("SELECT clock_timestamp()")
            assert terminate_backends(db)
            wait_for(lambda cut_at=cut_at: not sessions(db, f"backend_start < '{cut_at}'"))
    assert (
        effects(db, "sql") == len(asked) == db.value("SELECT depth FROM scheduler_mq.queues") == 4
    )


def test_it_waits_for_a_server_that_is_down_at_start(own_db, start):
    counting(own_db, "tick", SECONDLY)
    stop(own_db)
    daemon = start(own_db, wait=False)
    wait_for(lambda: "is unavailable" in daemon.log)
    own_db.postgres.start()
    succeeds(own_db, "tick")


def test_it_stops_during_an_outage_and_logs_what_it_could_not_store(own_db, start, tmp_path):
    daemon = start(own_db, SCHEDULER_HANDLERS=PROBE, SCHEDULER_DRAIN=600)
    probe = waiting_probe(own_db, tmp_path)
    stop(own_db)
    (tmp_path / "go").touch()
    wait_for(lambda: "is unavailable" in daemon.log)
    with timed("SIGTERM during an outage"):
        assert daemon.stop() == 0
    assert f"firing {probe} succeeded" in daemon.log


def test_it_stops_while_the_server_is_frozen(own_db, start):
    db = own_db
    daemon = start(db, SCHEDULER_DRAIN=0)
    db.put_sql("long", "SELECT pg_sleep(600)")
    firing = db.fire("long")
    wait_for(lambda: sleepers(db))
    backends = [row.pid for row in db.rows("SELECT pid FROM pg_stat_activity WHERE usename = user")]
    with frozen(db.postgres.process.pid, *backends), timed("SIGTERM with the server frozen"):
        assert daemon.stop() == 0
    start(db, silence=SHORT)
    assert db.outcome(firing).status == "unknown"


def standby_of(primary):
    standby = Postgres()
    standby.run("pg_basebackup", "-d", primary.url(), "-D", standby.data, "-RN", "-c", "fast")
    return standby


def test_it_waits_on_a_standby_and_follows_the_promotion(start):
    with Postgres() as primary, closing(Database(primary)) as db, standby_of(primary) as standby:
        primary.admin("ALTER SYSTEM SET synchronous_standby_names = '*'")
        primary.admin("SELECT pg_reload_conf()")
        wait_for(
            lambda: primary.admin("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'")
        )
        with Proxy(standby.port) as proxy:
            hosts = f"127.0.0.1:{proxy.port},127.0.0.1:{primary.port}"
            daemon = start(db, f"postgresql://{db.name}@{hosts}/{db.name}")
            counting(db, "tick", SECONDLY)
            succeeds(db, "tick", 2)

            stop(db, signal.SIGQUIT)
            db.postgres, db.url = standby, standby.url(db.name, db.name)
            wait_for(lambda: "is unavailable" in daemon.log)
            tried, began = proxy.accepted, time.monotonic()
            wait_for(lambda: sessions(db) > 2 or proxy.accepted >= tried + 5)
            assert sessions(db) <= 2
            assert time.monotonic() - began > 1, "it must not hammer the standby"

            promote(standby)
            with timed("from the promotion to a firing"):
                succeeds(db, "tick")
            assert_true_records(db)
            assert daemon.log.count("is unavailable") == daemon.log.count("available again") == 1


def test_a_physical_copy_repeats_an_occurrence_under_the_same_message_id(own_db, start, nats):
    db = own_db
    db.put("note", "nats_publish", {"subject": "note"}, "@every 1000d", grace=None)
    db.rows("UPDATE scheduler.job SET pending = false, next_at = '2020-01-01'")
    with standby_of(db.postgres) as copy, NatsClient(nats) as client:
        promote(copy)
        heard = client.subscribe("note")
        start(db, NATS_URL=nats.url)
        start(db, copy.url(db.name, db.name), wait=False, NATS_URL=nats.url)
        wait_for(lambda: len(heard) == 2)
    assert heard[0].headers["Nats-Msg-Id"] == heard[1].headers["Nats-Msg-Id"]


def test_with_few_slots_statements_are_late_and_not_failed(db, start):
    for n in range(20):
        counting(db, f"job{n}", then="SELECT pg_sleep(0.1)")
    daemon = start(db)
    limit_connections(db, 4)  # the test's, the loop's, and two for jobs
    firings = [db.fire(f"job{n}") for n in range(20)]
    assert {db.outcome(firing, 60).status for firing in firings} == {"succeeded"}
    assert daemon.log.count("out of connection slots") == 1
    assert_true_records(db)


def test_with_no_slot_one_claim_waits_and_no_more_are_held(db, start):
    db.rows("SELECT scheduler_mq.create_queue('q')")
    counting(db, "sql", overlap=True)
    db.put("queue", "send_mq_message", LETTER, overlap=True, timeout=600)
    daemon = start(db)
    limit_connections(db, 2)
    waiting = [db.fire("sql"), db.fire("queue")]
    wait_for(lambda: "out of connection slots" in daemon.log and all(map(db.firing, waiting)))
    time.sleep(1.5)
    statement, message = later = [db.fire("sql"), db.fire("queue")]
    assert db.once("no-handler", {}).status == "failed"  # the loop has seen them
    assert db.firing(statement) is None
    # Only a claim shows which sender a message needs, so it is claimed and soon handed back.
    wait_for(lambda: db.firing(message) is None)
    limit_connections(db, -1)
    assert {db.outcome(firing).status for firing in waiting + later} == {"succeeded"}


def test_waiting_for_a_slot_ends_with_the_grace_or_the_timeout(db, start):
    counting(db, "graced", grace=1)
    counting(db, "timed", timeout=1)
    start(db)
    limit_connections(db, 2)
    assert db.outcome(db.fire("graced")).status == "skipped"
    assert db.outcome(db.fire("timed")).status == "failed"
    limit_connections(db, -1)
    assert db.once("execute_sql", {"statement": "SELECT 1"}).status == "succeeded"
    assert effects(db, "graced") == effects(db, "timed") == 0


def test_one_free_slot_serves_statements_and_the_queue_in_turn(db, start):
    db.rows("SELECT scheduler_mq.create_queue('q')")
    start(db)
    limit_connections(db, 3)
    counting(db, "tick", SECONDLY)
    succeeds(db, "tick")
    db.put("queue", "send_mq_message", LETTER, SECONDLY)
    wait_for(lambda: statuses(db, "queue") - {"running", "skipped"})
    assert "failed" not in statuses(db, "queue")
    succeeds(db, "queue", 2)
    succeeds(db, "tick", 2)
    settle(db)
    assert statuses(db, "queue") | statuses(db, "tick") <= {"succeeded", "skipped"}
