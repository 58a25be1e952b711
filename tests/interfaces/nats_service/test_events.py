"""Each record that ends is published, with nothing of its payload or error."""

import json
from datetime import datetime, timedelta

from tests.support.nats_client import NatsClient
from tests.support.servers import Nats, wait_for
from tests.support.service import SERVING, instances
from tests.support.staging import AT_THE_GATE, blocked, gate

EVENTS = "scheduler.v1.events.>"
TIMES = "scheduled_for", "started_at", "ended_at"


def assert_tell_of_every_record(db, events):
    records = {record.id: record for record in db.rows("TABLE scheduler.firings")}
    wait_for(lambda: len(events) >= len(records))
    for event in events:
        told = json.loads(event.body)
        record = records.pop(told.pop("firing_id"))
        assert event.subject == f"scheduler.v1.events.{record.tenant or '_'}.{record.status}"
        for key in TIMES:
            text, stored = told.pop(key), getattr(record, key)
            assert (text is None) == (stored is None)
            assert not text or abs(datetime.fromisoformat(text) - stored) <= timedelta(
                microseconds=1
            )
        assert told == {"job_name": record.job_name, "status": record.status}


def test_every_kind_of_ending(db, client, billing):
    events = client.subscribe(EVENTS)
    client.subscribe("billing.silent")
    db.once("nats_publish", {"subject": "billing.run"}, 'billing/"é"')
    db.once("execute_sql", {"statement": "SELECT secret"}, "not/a tenant's")
    silent = {"subject": "billing.silent", "receiver": "r"}
    db.put("billing/silent", "nats_publish", silent, timeout=0.5)
    with db.conn.transaction():
        fired = [db.fire("billing/silent") for _ in range(2)]
    assert [db.outcome(firing).status for firing in fired] == ["unknown", "skipped"]
    with db.conn.transaction():
        db.fire("billing/silent")
        db.rows("SELECT scheduler.cancel('billing/silent')")
    assert_tell_of_every_record(db, events)
    assert len(events) == 5


def test_those_of_a_dead_daemon_are_published_once(db, nats, client, start):
    doomed = start(db)
    db.put_sql("long", "SELECT pg_sleep(600)")
    firing = db.fire("long")
    wait_for(lambda: db.firing(firing))
    for _ in range(2):
        start(db, command=SERVING, NATS_URL=nats.url)
    instances(client, 2)
    events = client.subscribe(EVENTS)
    doomed.process.kill()
    assert db.outcome(firing, 90).status == "unknown"
    assert_tell_of_every_record(db, events)


def test_a_burst_and_the_last_ones_before_a_stop(db, client, daemon, billing):
    events = client.subscribe(EVENTS)
    db.put("burst", "nats_publish", {"subject": "x"}, overlap=True)
    db.rows("SELECT count(scheduler.fire('burst')) FROM generate_series(1, 500)")
    db.put_sql("last", AT_THE_GATE)
    with gate(db):
        firing = db.fire("last")
        wait_for(lambda: blocked(db) and len(db.firings("burst")) == 500)
        daemon.ask_to_stop()
    assert daemon.process.wait(60) == 0
    assert db.firing(firing).status == "succeeded"
    assert_tell_of_every_record(db, events)


def test_denials_change_no_firing_and_show_in_check(db, start):
    def config(denied):
        permissions = f'publish: {{deny: "{EVENTS}"}}, subscribe: {{deny: "{denied}"}}'
        limited = f"{{user: daemon, password: p, permissions: {{{permissions}}}}}"
        return f"authorization {{ users: [{limited}, {{user: u, password: p}}] }}"

    with Nats(config("scheduler.v1.jobs.put")) as nats, NatsClient(nats, "u", "p") as client:
        daemon = start(
            db, command=SERVING, NATS_URL=nats.url, NATS_USER="daemon", NATS_PASSWORD="p"
        )
        client.respond("x", b"{}")
        for payload in [{"subject": "x"}, {"subject": "x", "receiver": "r"}] * 3:
            assert db.once("nats_publish", payload).status == "succeeded"
        links = "SELECT links FROM scheduler.daemons"
        denial = "this NATS user may not subscribe to scheduler.v1.jobs.put"
        wait_for(lambda: db.value(links) == {"NATS": None, "NATS service": denial})
        wait_for(lambda: "may not publish to 'scheduler.v1.events._.succeeded'" in daemon.log)
        nats.reload(config("nothing"))
        wait_for(lambda: db.value(links) == {"NATS": None, "NATS service": None})
        assert (
            client.request("scheduler.v1.jobs.put")[0].headers["Nats-Service-Error-Code"] == "401"
        )
