"""One action type that is full, slow or stuck delays no other, and does not keep the daemon."""

from tests.faults.harm import PROBE
from tests.faults.watch import (
    SECONDLY,
    assert_true_records,
    at_gate,
    counting,
    effects,
    sleepers,
    succeeds,
    timed,
)
from tests.support.nats_client import NatsClient
from tests.support.servers import wait_for
from tests.support.staging import AT_THE_GATE, gate

OTHERS = {
    "sql": ("execute_sql", {"statement": "SELECT 1"}),
    "note": ("nats_publish", {"subject": "note"}),
    "queue": ("send_mq_message", {"queue": "q", "message_type": "t", "body": ""}),
}


def go_on(db, *names):
    """These keep firing while the caller holds another type up."""
    db.rows("SELECT scheduler_mq.create_queue('q')")
    for name in names:
        db.put(name, *OTHERS[name], SECONDLY)
    for name in names:
        record = succeeds(db, name, 2)
        late = (record.ended_at - record.scheduled_for).total_seconds()
        print(f"measured: {name} done {late * 1000:.0f} ms after its time")


def fire_many(db, count, action, payload, **fields):
    with db.conn.transaction():
        for n in range(count):
            db.put(f"held{n}", action, payload, **fields)
        db.rows("SELECT scheduler.fire(name) FROM scheduler.jobs WHERE name LIKE 'held%'")


def held(db):
    rows = "SELECT status, count(*) FROM scheduler.firings WHERE job_name LIKE 'held%' GROUP BY 1"
    return dict(db.rows(rows))


def test_slow_statements_delay_no_message_and_are_cancelled_at_a_stop(db, start, nats):
    daemon = start(db, NATS_URL=nats.url, SCHEDULER_DRAIN=0)
    fire_many(db, 40, "execute_sql", {"statement": "SELECT pg_sleep(600)"})
    wait_for(lambda: sleepers(db) == 32)
    go_on(db, "note", "queue")
    assert held(db) == {"running": 32}
    with timed("a stop with 32 statements to cancel"):
        assert daemon.stop() == 0
    assert held(db) == {"failed": 32}
    assert not sleepers(db)


def test_silent_receivers_delay_nothing_and_are_unknown_at_a_stop(db, start, nats):
    daemon = start(db, NATS_URL=nats.url, SCHEDULER_DRAIN=0)
    with NatsClient(nats) as client:
        heard = client.subscribe("silent")
        fire_many(db, 5000, "nats_publish", {"subject": "silent", "receiver": "r"}, timeout=600)
        wait_for(lambda: len(heard) == 5000, 90)
        go_on(db, *OTHERS)
        assert held(db) == {"running": 5000}
        with timed("a stop with 5,000 requests waiting"):
            assert daemon.stop() == 0
    assert held(db) == {"unknown": 5000}


def test_a_handler_that_never_returns_keeps_only_its_own_slots(db, start, nats, tmp_path):
    daemon = start(db, NATS_URL=nats.url, SCHEDULER_HANDLERS=PROBE, SCHEDULER_DRAIN=600)
    fire_many(db, 33, "probe", {"until": str(tmp_path / "never")}, timeout=1)
    wait_for(lambda: held(db) == {"unknown": 32})
    go_on(db, *OTHERS)
    assert held(db) == {"unknown": 32}
    daemon.ask_to_stop()
    with timed("a second signal with a stuck handler"):
        assert daemon.stop() == 0
    assert held(db) == {"unknown": 32}
    assert not db.value("SELECT running FROM scheduler.overview")


def test_a_firing_claimed_ahead_of_a_slow_one_goes_to_another_daemon(db, start):
    """After many quick statements the daemon claims more than it has workers for."""
    with db.conn.transaction():
        for n in range(100):
            counting(db, f"quick{n}")
        for n in range(10):
            counting(db, f"held{n}", then=AT_THE_GATE)
    start(db, SCHEDULER_WORKERS=2)
    with gate(db):
        db.rows("SELECT scheduler.fire(name) FROM scheduler.jobs ORDER BY name DESC")
        wait_for(lambda: at_gate(db) == 2 and held(db) == {"running": 2})
        start(db)
        wait_for(lambda: at_gate(db) == 10)
    wait_for(lambda: held(db) == {"succeeded": 10})
    assert [effects(db, f"held{n}") for n in range(10)] == [1] * 10
    assert_true_records(db)
