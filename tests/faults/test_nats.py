"""NATS down, restarted, frozen, denying a subject, or given a message that it cannot take."""

import re
import signal
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.faults.harm import frozen
from tests.faults.watch import SECONDLY, counting, settle, statuses, succeeds
from tests.support.nats_client import NatsClient
from tests.support.proxy import Proxy
from tests.support.servers import Nats, wait_for

FORMS = {
    "note": ("nats_publish", {"subject": "t.note"}),
    "ask": ("nats_publish", {"subject": "t.ask", "receiver": "r"}),
    "stream": ("send_mq_message", {"queue": "jetstream:s.x", "message_type": "t", "body": ""}),
}


def put_forms(db, **fields):
    for name, (action, payload) in FORMS.items():
        db.put(name, action, payload, **fields)


def fire_together(db, names):
    """In one transaction, so that they share a claim and a batch. Returns the records."""
    with db.conn.transaction():
        firings = {name: db.fire(name) for name in names}
    return {name: db.outcome(firing) for name, firing in firings.items()}


def outcomes(db, names=FORMS):
    return {name: record.status for name, record in fire_together(db, names).items()}


def firing_ids(messages):
    return Counter(int(message.headers["Scheduler-Firing-Id"]) for message in messages)


def assert_true_messages(db, client, heard):
    client.flush()
    arrived = firing_ids([*heard, *client.read_stream("s")])
    promised = {"succeeded": {1}, "failed": {0}, "skipped": {0}, "unknown": {0, 1}}
    for name in FORMS:
        assert not [f for f in db.firings(name) if arrived[f.id] not in promised[f.status]]


def test_down_at_start_fails_messages_only_and_none_is_sent_later(db, start, nats):
    with NatsClient(nats) as client, Proxy(nats.port) as proxy:
        client.make_stream("s", "s.x")
        heard = client.respond("t.>", b"ok")
        proxy.refusing = True
        daemon = start(db, NATS_URL=proxy.url(nats.url))
        put_forms(db)
        counting(db, "sql")
        db.rows("SELECT scheduler_mq.create_queue('q')")
        db.put("queue", "send_mq_message", {"queue": "q", "message_type": "t", "body": ""})
        for record in fire_together(db, FORMS).values():
            assert record.status == "failed" and "NATS is unavailable" in record.error
        assert set(outcomes(db, ["sql", "queue"]).values()) == {"succeeded"}
        wait_for(lambda: proxy.accepted > 5)

        proxy.refusing = False
        wait_for(lambda: "NATS is available again" in daemon.log)
        assert set(outcomes(db).values()) == {"succeeded"}
        assert_true_messages(db, client, heard)
        assert daemon.log.count("NATS is unavailable, waiting") == 1


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["restart", "crash"])
def test_a_restart_ends_waiting_requests_and_leaves_statements_alone(db, start, nats, how):
    daemon = start(db, NATS_URL=nats.url)
    counting(db, "tick", SECONDLY)
    put_forms(db, timeout=600)
    with NatsClient(nats) as client:
        heard = client.subscribe("t.ask")
        waiting = db.fire("ask")
        wait_for(lambda: heard)
        nats.stop(how)
    assert db.outcome(waiting).status == "unknown"
    assert set(outcomes(db).values()) == {"failed"}
    succeeds(db, "tick")

    nats.start()
    wait_for(lambda: "NATS is available again" in daemon.log)
    with NatsClient(nats) as client:
        client.make_stream("s", "s.x")
        client.respond("t.>", b"ok")
        assert set(outcomes(db).values()) == {"succeeded"}
    settle(db)
    assert statuses(db, "tick") <= {"succeeded", "skipped"}


def test_frozen_makes_what_was_sent_unknown_and_what_follows_failed(db, start, nats):
    daemon = start(db, NATS_URL=nats.url)
    counting(db, "tick", SECONDLY)
    put_forms(db, timeout=600)
    with NatsClient(nats) as client:
        client.make_stream("s", "s.x")
        heard = client.respond("t.>", b"ok")
        assert set(outcomes(db).values()) == {"succeeded"}
        with frozen(nats.process.pid):
            stalled = outcomes(db).values()
            assert "unknown" in stalled and "succeeded" not in stalled
            assert set(outcomes(db).values()) == {"failed"}
            succeeds(db, "tick")
        wait_for(lambda: "NATS is available again" in daemon.log)
        assert set(outcomes(db).values()) == {"succeeded"}
        assert_true_messages(db, client, heard)
    settle(db)
    assert statuses(db, "tick") <= {"succeeded", "skipped"}


def test_frozen_under_a_backlog_larger_than_the_socket_takes(db, start, nats):
    daemon = start(db, NATS_URL=nats.url, SCHEDULER_DRAIN=0)
    names = [f"big{n}" for n in range(40)]
    for name in names:
        db.put(name, "nats_publish", {"subject": "t.big", "body": "x" * 900_000}, timeout=600)
    assert db.once("nats_publish", {"subject": "t.note"}).status == "succeeded"
    with NatsClient(nats) as client:
        heard = client.subscribe("t.big")
        with frozen(nats.process.pid):
            records = fire_together(db, names).values()
        wait_for(lambda: "NATS is available again" in daemon.log)
        assert db.outcome(db.fire("job")).status == "succeeded"
        assert daemon.stop() == 0
        client.flush()
    assert {record.status for record in records} == {"unknown", "failed"}
    unknown = Counter(record.id for record in records if record.status == "unknown")
    assert firing_ids(heard) <= unknown


def test_frozen_does_not_hold_up_the_built_in_queue(db, start, nats):
    db.rows("SELECT scheduler_mq.create_queue('q')")
    daemon = start(db, NATS_URL=nats.url)
    put_forms(db, timeout=600, overlap=True)
    assert outcomes(db, ["note"]) == {"note": "succeeded"}
    with frozen(nats.process.pid):
        for _ in range(3):
            firing = db.fire("note")
            wait_for(lambda firing=firing: db.firing(firing))
        letter = {"queue": "q", "message_type": "t", "body": ""}
        assert db.once("send_mq_message", letter).status == "succeeded"
        assert "NATS is unavailable" not in daemon.log, "it waited until NATS was given up"


def test_it_moves_to_the_next_server_of_its_list(db, start, nats):
    with Nats() as second, NatsClient(second) as client:
        heard = client.subscribe("t.note")
        daemon = start(db, NATS_URL=f"{nats.url},{second.url}")
        put_forms(db)
        assert outcomes(db, ["note"]) == {"note": "succeeded"}
        nats.stop()
        wait_for(lambda: "lost the connection to NATS" in daemon.log)
        record = db.outcome(db.fire("note"))
        assert record.status == "succeeded"
        assert list(wait_for(lambda: firing_ids(heard))) == [record.id]


def users_with(permissions):
    users = f"{{user: a, password: a}}, {{user: d, password: d, permissions: {permissions}}}"
    return f"authorization {{ users: [{users}] }}"


def restricted(permissions):
    return Nats(users_with(permissions))


def test_a_denied_subject_fails_its_own_messages_and_no_other(db, start):
    denied = '{publish: {deny: ["t.no", "t.Case", "s.no", "t.odd.*"]}}'
    with restricted(denied) as nats, NatsClient(nats, "a", "a") as client:
        client.make_stream("s", "s.*")
        heard = client.respond("t.>", b"ok")
        start(db, NATS_URL=nats.url, NATS_USER="d", NATS_PASSWORD="d")
        put_forms(db)
        bad = {
            "no-note": ("nats_publish", {"subject": "t.no"}),
            "no-ask": ("nats_publish", {"subject": "t.no", "receiver": "r"}),
            # The server's Go is too old to know these letters, and escapes them in its denial.
            "no-cjk": ("nats_publish", {"subject": "t.odd.\u9ffd"}),
            "no-emoji": ("nats_publish", {"subject": 't.odd."\\\U0001fae0'}),
            "no-case": ("nats_publish", {"subject": "t.Case"}),
            "no-stream": ("send_mq_message", FORMS["stream"][1] | {"queue": "jetstream:s.no"}),
        }
        for name, (action, payload) in bad.items():
            db.put(name, action, payload)
        db.put("case", "nats_publish", {"subject": "t.case"})
        for name, record in fire_together(db, [*bad, *FORMS, "case"]).items():
            assert record.status == ("failed" if name in bad else "succeeded"), record
            assert name not in bad or "Permissions Violation" in record.error
        assert_true_messages(db, client, heard)
        assert sorted(message.subject for message in heard) == ["t.ask", "t.case", "t.note"]


def test_without_an_inbox_requests_fail_unsent_and_notifications_go_on(db, start):
    with (
        restricted('{subscribe: {deny: "_INBOX.>"}}') as nats,
        NatsClient(nats, "a", "a") as client,
    ):
        client.make_stream("s", "s.x")
        heard = client.respond("t.>", b"ok")
        start(db, NATS_URL=nats.url, NATS_USER="d", NATS_PASSWORD="d")
        put_forms(db)
        assert outcomes(db) == {"note": "succeeded", "ask": "failed", "stream": "failed"}
        assert_true_messages(db, client, heard)


def test_requests_go_out_again_once_a_reload_allows_the_inbox(db, start):
    deaf, hearing = '{subscribe: {deny: "_INBOX.>"}}', '{subscribe: {deny: "other"}}'
    with restricted(deaf) as nats, NatsClient(nats, "a", "a") as client:
        client.make_stream("s", "s.x")
        heard = client.respond("t.>", b"ok")
        daemon = start(db, NATS_URL=nats.url, NATS_USER="d", NATS_PASSWORD="d")
        put_forms(db)
        for permissions, status in [(deaf, "failed"), (hearing, "succeeded")] * 2:
            nats.reload(users_with(permissions))
            assert outcomes(db, ["note"]) == {"note": "succeeded"}
            assert outcomes(db) == {"note": "succeeded", "ask": status, "stream": status}
        assert_true_messages(db, client, heard)
        assert "lost the connection" not in daemon.log


def test_a_missing_stream_harms_no_other_message_where_jetstream_may_not_be_asked(db, start):
    with restricted('{publish: {deny: "$JS.API.>"}}') as nats:
        start(db, NATS_URL=nats.url, NATS_USER="d", NATS_PASSWORD="d")
        put_forms(db)
        record = db.outcome(db.fire("stream"))
        assert record.status == "failed" and "either none holds the subject" in record.error
        assert outcomes(db, ["note"]) == {"note": "succeeded"}


def test_a_message_over_its_accounts_limit_harms_no_other(db, start):
    account = "A { users: [{user: d, password: d}], limits: {max_payload: 2000} }"
    with Nats(f"accounts {{ {account} }}") as nats, NatsClient(nats, "d", "d") as client:
        heard = client.subscribe("t.x")
        start(db, NATS_URL=nats.url, NATS_USER="d", NATS_PASSWORD="d")
        sizes = {"a": 10, "b": 3000, "c": 1500}
        for name, size in sizes.items():
            db.put(name, "nats_publish", {"subject": "t.x", "body": "x" * size})
        records = fire_together(db, sizes)
        client.flush()
    assert [record.status for record in records.values()] == ["succeeded", "failed", "succeeded"]
    assert "max_payload is 2000" in records["b"].error and len(heard) == 2


def test_a_message_goes_out_once_a_reload_raises_its_accounts_limit(db, start):
    config = "accounts { A { users: [{user: d, password: d}], limits: {max_payload: %d} } }"
    with Nats(config % 2000) as nats, NatsClient(nats, "d", "d") as client:
        heard = client.subscribe("t.x")
        daemon = start(db, NATS_URL=nats.url, NATS_USER="d", NATS_PASSWORD="d")
        assert db.once(*FORMS["note"]).status == "succeeded"
        nats.reload(config % 9000)
        raised = db.once("nats_publish", {"subject": "t.x", "body": "x" * 3000})
        beyond = db.once("nats_publish", {"subject": "t.x", "body": "x" * 9000})
        client.flush()
        assert "lost the connection" not in daemon.log
    assert (raised.status, len(heard)) == ("succeeded", 1)
    assert "max_payload is 9000" in beyond.error


@pytest.mark.parametrize(
    ("count", "reply"),
    [
        (300, b'{"error": "%s"}' % (b"x" * 1_000_000)),
        (40, b'{"error": "%s"}' % (b"x" * 8_000_000)),
    ],
    ids=["many", "huge"],
)
def test_large_replies_are_all_read_and_none_is_kept(db, start, count, reply):
    # The server holds them all, so that the test does not depend on how fast the daemon reads.
    config = 'max_payload: 8MB, max_pending: 1GB, write_deadline: "99s"'
    with Nats(config) as nats, ExitStack() as stack:
        daemon = start(db, NATS_URL=nats.url)
        names = [f"ask{n}" for n in range(count)]
        for n in range(4):
            stack.enter_context(NatsClient(nats)).respond(f"t.{n}", reply)
        with db.conn.transaction():
            for n, name in enumerate(names):
                db.put(name, "nats_publish", {"subject": f"t.{n % 4}", "receiver": "r"}, timeout=99)
        records = fire_together(db, names).values()
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    assert {(record.status, record.error[:3]) for record in records} == {("failed", "xxx")}
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) < 200_000


def test_a_reply_arrives_on_the_next_connection_and_is_not_awaited_for_ever(db, start, nats):
    with NatsClient(nats) as client, Proxy(nats.port) as proxy:
        heard = client.subscribe("t.ask")
        daemon = start(db, NATS_URL=proxy.url(nats.url))
        put_forms(db, timeout=600, overlap=True)
        answered = db.fire("ask")
        wait_for(lambda: heard)
        unanswered = db.fire("ask")
        wait_for(lambda: heard[1:])
        proxy.cut()
        wait_for(lambda: "connected to NATS" in daemon.log)
        client.publish(heard[0].reply, b"ok")
        assert db.outcome(answered).status == "succeeded"
        record = db.outcome(unanswered)
        assert record.status == "unknown" and "connection was lost" in record.error


def test_a_server_that_is_still_delivering_replies_is_not_taken_for_hung(db, start, nats):
    with NatsClient(nats) as client, Proxy(nats.port) as proxy:
        heard = client.subscribe("t.ask")
        daemon = start(db, NATS_URL=proxy.url(nats.url))
        put_forms(db, timeout=600)
        asking = db.fire("ask")
        wait_for(lambda: heard)
        assert outcomes(db, ["note"]) == {"note": "succeeded"}
        held = proxy.trap(b"t.note")  # and behind it the PING, while replies keep coming
        note = db.fire("note")
        assert held.caught.wait(30)
        for _ in range(14):
            client.publish(heard[0].reply, b"ok")
            time.sleep(0.5)
        held.release()
        assert db.outcome(note).status == db.outcome(asking).status == "succeeded"
        assert "lost the connection" not in daemon.log


def test_bad_and_oversized_messages_harm_no_other(db, start):
    with Nats("max_payload: 4096") as nats, NatsClient(nats) as client:
        heard = client.subscribe("t.>")
        daemon = start(db, NATS_URL=nats.url)
        # Every size around the limit, of which the headers take some 200 bytes.
        sized = {f"s{n}": {"subject": "t.x", "body": "x" * n} for n in range(3840, 4100)}
        bad = {
            "long": {"subject": "t." + "x" * 5000},
            "wild": {"subject": "t.*"},
            "lines": {"subject": "t.x\r\nt.y"},
            "header": {"subject": "t.x", "headers": {"A": "x" * 5000}},
            "signed": {"subject": "t.x", "receiver": "r", "body": "x" * 3800},
        }
        with db.conn.transaction():
            for name, payload in (bad | sized).items():
                db.put(name, "nats_publish", payload)
        records = fire_together(db, bad | sized)
        client.flush()
        assert "is unavailable" not in daemon.log
    assert {records[name].status for name in bad} == {"failed"}
    assert {records[name].status for name in sized} == {"succeeded", "failed"}
    assert firing_ids(heard) == Counter(r.id for r in records.values() if r.status == "succeeded")
