"""A stream and a receiver on one subject: neither's answer is taken for the other's."""

import json
import time

import pytest

from tests.support.nats_client import NatsClient
from tests.support.servers import Nats, free_port, wait_for

ASK = "nats_publish", {"subject": "svc.x", "receiver": "r"}
LETTER = "send_mq_message", {"queue": "jetstream:svc.x", "message_type": "t", "body": "b"}
REFUSING = {"max_msg_size": 1}


@pytest.fixture
def client(db, start, nats):
    start(db, NATS_URL=nats.url)
    with NatsClient(nats) as client:
        yield client


def late(body):
    def answer(_):
        time.sleep(0.4)
        return body

    return answer


@pytest.mark.parametrize("config", [{}, REFUSING], ids=["takes it", "refuses it"])
def test_a_request_waits_for_its_receiver_whatever_the_stream_says(db, client, config):
    client.make_stream("S", "svc.>", **config)
    action, payload = ASK
    alone = db.once(action, payload | {"expect": {}}, timeout=1)
    assert alone.status == "unknown" and "only a stream answered" in alone.error
    assert "stream S" in alone.detail
    answers = iter([b"thanks", b'{"error": "no"}'])
    client.respond("svc.x", lambda message: late(next(answers))(message))
    accepted, refused = db.once(*ASK, timeout=30), db.once(*ASK, timeout=30)
    assert (accepted.status, accepted.detail) == ("succeeded", "thanks")
    assert (refused.status, refused.error) == ("failed", "no")


def test_the_receipt_for_a_duplicate_is_no_acknowledgement(db, client):
    client.make_stream("S", "svc.>")
    seen = client.subscribe("svc.x")
    db.put("job", *ASK, timeout=30)
    firing = db.fire("job")
    [message] = wait_for(lambda: seen)
    [receipt] = client.request("svc.y", headers=message.headers)
    assert json.loads(receipt.body)["duplicate"]
    client.publish(message.reply, receipt.body)
    client.publish(message.reply, b"thanks")
    assert db.outcome(firing).detail == "thanks"


def test_a_notification_is_stored_once_and_no_stream_decides_its_record(db, client):
    client.make_stream("S", "svc.>", max_msgs=2, discard="new")
    records = [db.once("nats_publish", {"subject": "svc.x"}) for _ in range(3)]
    assert [record.status for record in records] == ["succeeded"] * 3
    stored = [int(message.headers["Scheduler-Firing-Id"]) for message in client.read_stream("S")]
    assert stored == [record.id for record in records[:2]]


@pytest.mark.parametrize(
    "answer", [b"ok", b'{"error": {"description": "no"}}', b'{"stream": "X", "seq": 9}']
)
def test_a_message_to_a_stream_waits_past_a_responders_answer(db, client, answer):
    client.make_stream("S", "stored")
    client.respond("svc.x", answer)
    alone = db.once(*LETTER, timeout=1)
    assert (alone.status, alone.detail) == ("unknown", answer.decode())
    # After the responder has answered, this hands the message to the stream.
    client.respond("svc.x", lambda message: client.publish("stored", reply=message.reply))
    record = db.once(*LETTER, timeout=30)
    assert (record.status, record.detail) == ("succeeded", "stream S, message 1")


def test_streams_of_two_domains_hold_the_subject(db, start):
    port = free_port()
    hub = Nats(f'leafnodes {{ listen: "127.0.0.1:{port}" }}', domain="hub")
    leaf = Nats(f'leafnodes {{ remotes: [{{url: "nats://127.0.0.1:{port}"}}] }}', domain="leaf")
    with hub, leaf, NatsClient(hub) as near, NatsClient(leaf) as far:
        far.make_stream("FAR", "svc.>")
        wait_for(lambda: near.request("svc.x")[0].body, what="the leaf's stream")
        near.make_stream("NEAR", "svc.>", **REFUSING)
        start(db, NATS_URL=hub.url)
        record = db.once(*LETTER, timeout=30)
        assert (record.status, record.detail) == ("succeeded", "stream FAR, message 2")
        assert "only a stream answered" in db.once(*ASK, timeout=1).error
        far.respond("svc.x", late(b"thanks"))
        assert db.once(*ASK, timeout=30).detail == "thanks"
