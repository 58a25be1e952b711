"""What `allow` lets a tenant's messages do, and how they name their tenant."""

import json
import random

import pytest

from handlers.nats_publish import NatsPublish
from handlers.send_mq_message import SendMqMessage
from jobs.errors import BadInput
from tests.handlers.test_nats_publish import arrived, claims, key_of
from tests.support.nats_client import NatsClient
from tests.support.servers import Nats, wait_for
from tests.support.staging import served

HANDLER = """
ACTION = "tell"
def run(firing):
    return [firing.tenant, firing.allowed]
"""


@pytest.fixture(scope="module")
def server():
    with Nats() as nats:
        yield nats


@pytest.fixture(scope="module")
def live(postgres, server, tmp_path_factory):
    (handler := tmp_path_factory.mktemp("handler") / "tell.py").write_text(HANDLER)
    with served(postgres, NATS_URL=server.url, SCHEDULER_HANDLERS=handler) as db:
        for queue in ("invoices", "payroll", "billing.x"):
            db.rows("SELECT scheduler_mq.create_queue(%s)", queue)
        yield db


@pytest.fixture
def client(server):
    with NatsClient(server) as client:
        yield client


def allow(db, **types):
    db.rows("SELECT scheduler.put_tenant('billing', %s::jsonb)", json.dumps(types))


def publish(db, name="billing/j", **payload):
    return db.once("nats_publish", {"subject": "billing.x", **payload}, name, timeout=30)


def send(db, queue, **more):
    payload = {"queue": queue, "message_type": "t", "body": "", **more}
    return db.once("send_mq_message", payload, "billing/j", timeout=30)


def permits(handler, payload, allowed):
    try:
        handler.check_permitted(payload, allowed)
    except BadInput as refusal:
        assert "is not among" in str(refusal)
        return False
    return True


def test_a_pattern_allows_just_what_the_server_delivers_to_it(client):
    chance, words = random.Random(11), ["a", "ab", "A", "é", "$a"]

    def some(kinds):
        return ".".join(chance.choices(kinds, k=chance.randint(1, 4)))

    patterns = {some([*words, "*", "*"]) + chance.choice(["", ".>"]) for _ in range(200)} | {">"}
    # A wildcard within a word of a subject is a plain character.
    subjects = sorted({some([*words, "a*", "a>", ">a"]) for _ in range(400)})
    delivered = {pattern: client.subscribe(pattern) for pattern in sorted(patterns)}
    for subject in subjects:
        client.publish(subject)
    client.flush()
    assert sum(map(len, delivered.values())) > 2 * len(subjects)
    publishing, sending = NatsPublish(), SendMqMessage()
    for pattern, messages in delivered.items():
        expected = [message.subject for message in messages]
        to_subjects, to_queues = {"subjects": [pattern]}, {"queues": [f"jetstream:{pattern}"]}
        assert expected == [
            s for s in subjects if permits(publishing, {"subject": s}, to_subjects)
        ], pattern
        assert expected == [
            s for s in subjects if permits(sending, {"queue": f"jetstream:{s}"}, to_queues)
        ], pattern


@pytest.mark.parametrize("pattern", ["a..b", ".a", "a.", "a.>.b", "a*", "a>", "a b", "a\n", ">>"])
def test_what_is_no_pattern(pattern):
    with pytest.raises(BadInput, match="no NATS pattern"):
        NatsPublish().check_allow({"subjects": [pattern]})
    with pytest.raises(BadInput, match="no NATS pattern"):
        SendMqMessage().check_allow({"queues": [f"jetstream:{pattern}"]})


def test_only_allowed_subjects_are_sent_and_narrowing_takes_effect_at_once(live, client):
    seen = client.subscribe(">")
    allow(live, nats_publish={"subjects": ["other", "billing.>"]})
    for subject in ("billing", "billingx.y", "Billing.x", "$JS.API.STREAM.NAMES"):
        for more in ({}, {"receiver": "r"}):
            record = publish(live, subject=subject, **more)
            assert record.status == "failed" and record.error.startswith("never sent: ")
    assert publish(live).status == "succeeded"
    allow(live, nats_publish={"subjects": []})
    assert live.outcome(live.fire("billing/j")).status == "failed"
    [message] = arrived(client, seen)
    assert (message.subject, message.headers["Scheduler-Tenant"]) == ("billing.x", "billing")


def test_an_inbox_prefix_opens_the_inbox_to_no_tenant(db, start, server, client):
    start(db, NATS_URL=server.url, NATS_INBOX_PREFIX="billing.in")
    asked = client.subscribe("ask")
    db.put("asking", "nats_publish", {"subject": "ask", "receiver": "r"}, timeout=60)
    request = db.fire("asking")
    inbox = wait_for(lambda: asked)[0].reply

    def allow_both(*patterns):
        queues = [f"jetstream:{pattern}" for pattern in patterns]
        allow(db, nats_publish={"subjects": patterns}, send_mq_message={"queues": queues})

    allow_both("billing.>")
    for record in (publish(db, subject=inbox, body="early"), send(db, f"jetstream:{inbox}")):
        assert record.status == "failed" and "under NATS_INBOX_PREFIX" in record.error
    assert publish(db, subject="billing.invoices").status == "succeeded"
    allow_both("_INBOX.>")
    assert "is not among" in publish(db, subject=inbox, body="early").error
    allow_both("billing.>", "_INBOX.>")
    assert publish(db, subject=inbox, body="allowed").status == "succeeded"
    assert db.outcome(request).detail == "allowed"


def test_a_malformed_value_allows_nothing(live, client):
    seen = client.subscribe(">")
    for action, key, fire, good in (
        ("nats_publish", "subjects", lambda: publish(live), "billing.>"),
        ("send_mq_message", "queues", lambda: send(live, "payroll"), "payroll"),
    ):
        lists = good, {good: 1}, None, [good, 7], [good, ""], [[good]], [good, "a:b c"]
        for value in ({}, {key: [good], "except": []}, *({key: each} for each in lists)):
            allow(live, **{action: value})
            record = fire()
            assert record.status == "failed" and "malformed" in record.error, value
    assert not arrived(client, seen) and not live.rows("SELECT scheduler_mq.read('payroll')")


def test_a_tenant_sets_no_header_that_a_server_obeys_or_a_receiver_trusts(live, client):
    seen = client.respond("billing.>")
    allow(live, nats_publish={"subjects": ["billing.>"]})
    for name in ("Nats-Rollup", "nATS-x", "scheduler-tenant", "Scheduler-User", "AUTHORIZATION"):
        record = publish(live, headers={name: "all"})
        assert record.status == "failed" and name in record.error
    for payload in ({"tenant": "payroll"}, {"tenant": "billing", "body": ""}, {"tenant": 7}):
        assert "may not set 'tenant'" in publish(live, **payload).error
    assert not arrived(client, seen)
    assert publish(live, headers={"Natsume": "1"}).status == "succeeded"
    assert publish(live, "plain", headers={"Nats-Rollup": "sub"}).status == "succeeded"
    assert publish(live, "plain", headers={"Scheduler-Tenant": "x"}).status == "failed"


@pytest.mark.parametrize(
    ("job", "payload", "tenant"),
    [
        ('billing/"é', {}, "billing"),
        ("plain", {}, None),
        ("nobody/j", {}, None),
        ("plain", {"tenant": "acme"}, "acme"),
        ("plain", {"tenant": "acme", "body": "b"}, "acme"),
        ("plain", {"tenant": "Acme Ltd", "tenants": []}, None),
        ("plain", {"tenant": 42}, None),
    ],
)
def test_the_header_and_the_claims(live, client, job, payload, tenant):
    seen = client.respond("billing.x")
    allow(live, nats_publish={"subjects": ["billing.*"]})
    assert publish(live, job, receiver="r", **payload).status == "succeeded"
    [message] = seen
    signed = claims(message, key_of(live, "r"), "r")
    assert (signed["job"], signed.get("tenant", "absent")) == (job, tenant or "absent")
    assert message.headers.get("Scheduler-Tenant") == tenant
    assert "body" in payload or json.loads(message.body).items() >= payload.items()


def test_beside_a_body_the_tenant_must_be_a_name():
    with pytest.raises(BadInput, match="'tenant' must be"):
        NatsPublish().check({"subject": "s", "body": "", "tenant": "Acme Ltd"})


def test_only_allowed_queues_get_a_message(live, client):
    client.make_stream("ALL", "billing.*", "payroll.*", "invoices")
    allow(live, send_mq_message={"queues": ["invoices", "*", "jetstream:billing.*"]})
    for queue in ("payroll", "missing", "billing.x", "jetstream:invoices", "jetstream:payroll.x"):
        record = send(live, queue)
        assert record.status == "failed" and "not among the tenant's queues" in record.error
    for queue in ("invoices", "jetstream:billing.x"):
        assert send(live, queue).status == "succeeded"
    assert live.rows("SELECT queue FROM scheduler_mq.queues WHERE depth > 0") == [("invoices",)]
    [message] = client.read_stream("ALL")
    assert message.headers["Scheduler-Tenant"] == "billing"
    client.jetstream("STREAM.DELETE.ALL")


def test_the_same_headers_are_closed_to_a_tenant_on_jetstream(live, client):
    client.make_stream("HEADED", "headed")
    allow(live, send_mq_message={"queues": ["jetstream:headed"]})
    for name in ("Nats-Rollup", "nATS-x", "scheduler-tenant", "Scheduler-User", "AUTHORIZATION"):
        record = send(live, "jetstream:headed", headers={name: "all"})
        assert record.status == "failed" and f"may not set {name}" in record.error.replace(
            "the header ", ""
        )
    assert send(live, "jetstream:headed", headers={"Natsume": "1"}).status == "succeeded"
    [message] = client.read_stream("HEADED")
    assert message.headers["Natsume"] == "1"
    client.jetstream("STREAM.DELETE.HEADED")


def test_a_users_handler_is_told_the_tenant_and_its_value(live):
    allow(live, tell={"under": "/srv"})
    assert json.loads(live.once("tell", {}, "billing/j").detail) == ["billing", {"under": "/srv"}]
    assert json.loads(live.once("tell", {}, "plain").detail) == [None, None]
