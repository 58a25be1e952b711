"""send_mq_message, to the built-in queue and to JetStream, and the built-in queue itself."""

from datetime import timedelta
from itertools import count

import psycopg
import pytest

from tests.support.nats_client import NatsClient
from tests.support.servers import Nats, wait_for
from tests.support.staging import blocked, prompt, served, transaction

NAMES = (f"q{n}" for n in count())


@pytest.fixture(scope="module")
def server():
    with Nats() as nats:
        yield nats


@pytest.fixture(scope="module")
def live(postgres, server):
    with served(postgres, NATS_URL=server.url) as db:
        yield db


@pytest.fixture
def client(server):
    with NatsClient(server) as client:
        yield client


@pytest.fixture
def queue(live):
    live.rows("SELECT scheduler_mq.create_queue(%s)", name := next(NAMES))
    return name


def letter(queue, body="b", message_type="t"):
    return {"queue": queue, "message_type": message_type, "body": body}


def send(db, *parts, timeout=30):
    return db.once("send_mq_message", letter(*parts), timeout=timeout)


def fill(db, queue, *bodies):
    return [db.value("SELECT scheduler_mq.send(%s, 't', %s)", queue, body) for body in bodies]


def read(db, queue, hide_for="1 hour", most=100):
    return db.rows("SELECT * FROM scheduler_mq.read(%s, %s::interval, %s)", queue, hide_for, most)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (r'" it\u0027s \\ \"é\" $1\n"', ' it\'s \\ "é" $1\n'),
        ('""', ""),
        ("null", "null"),
        ('{"n": [0.1234567890123456789012, 1.0]}', '{"n":[0.1234567890123456789012,1.0]}'),
    ],
)
def test_a_firing_is_done_when_the_queue_has_its_message(live, queue, body, text):
    payload = f'{{"queue": "{queue}", "message_type": "order.é", "body": {body}}}'
    record = live.once("send_mq_message", payload, timeout=30)
    [message] = read(live, queue)
    assert (record.status, record.detail) == ("succeeded", f"message {message.id}")
    assert message[1:] == ("order.é", text, 1)


def test_no_such_queue_fails_that_firing_alone_and_for_good(live, queue):
    queues = [queue, "missing", queue, "jetstream:missing", queue]
    with live.conn.transaction():
        for n, name in enumerate(queues):
            live.put(f"mixed {n}", "send_mq_message", letter(name, n), timeout=30)
        firings = [live.fire(f"mixed {n}") for n in range(5)]
    records = [live.outcome(firing) for firing in firings]
    assert [record.status for record in records] == ["succeeded", "failed"] * 2 + ["succeeded"]
    assert all("no such queue" in record.error for record in records[1::2])
    stored = {message.body: f"message {message.id}" for message in read(live, queue)}
    assert stored == {str(n): records[n].detail for n in (0, 2, 4)}
    live.rows("SELECT scheduler_mq.create_queue('missing')")
    prompt(live)
    assert not read(live, "missing")


def test_a_message_that_timed_out_as_failed_never_arrives(live, queue):
    with transaction(live) as conn:
        conn.execute("LOCK scheduler_mq.message")
        record = send(live, queue, "late", timeout=0.5)
        assert record.status == "failed" and "timeout" in record.error
    assert send(live, queue, "next").status == "succeeded"
    assert [message.body for message in read(live, queue)] == ["next"]


def test_a_stalled_built_in_queue_delays_no_jetstream_message(live, queue, client):
    client.make_stream(queue, queue)
    live.put("stalled", "send_mq_message", letter(queue), timeout=600, overlap=True)
    with transaction(live) as conn:
        conn.execute("LOCK scheduler_mq.message")
        stalled = live.fire("stalled")
        wait_for(lambda: blocked(live))
        behind = live.fire("stalled")
        wait_for(lambda: live.firing(behind))
        assert send(live, f"jetstream:{queue}").status == "succeeded"
    assert live.outcome(stalled).status == "succeeded"


def test_reading_gives_the_oldest_first_and_again_until_acknowledged(live, queue):
    a, b, c = fill(live, queue, "a", "b", "c")
    assert read(live, queue, "1 hour", 1) == [(a, "t", "a", 1)]
    assert read(live, queue, "0.2 s") == [(b, "t", "b", 1), (c, "t", "c", 1)]
    assert live.value("SELECT scheduler_mq.ack(%s, %s)", queue, b) is True
    assert live.value("SELECT scheduler_mq.ack(%s, %s)", queue, b) is False
    assert live.value("SELECT scheduler_mq.ack('another', %s)", c) is False
    assert wait_for(lambda: read(live, queue)) == [(c, "t", "c", 2)]
    assert not read(live, queue)


def test_readers_neither_share_a_message_nor_wait_for_each_other(live, queue):
    a, b = fill(live, queue, "a", "b")
    with transaction(live) as conn:
        assert conn.execute("SELECT id FROM scheduler_mq.read(%s, '0', 1)", [queue]).fetchone() == (
            a,
        )
        assert [message.id for message in read(live, queue)] == [b]


def test_creating_a_queue_again_keeps_its_messages(live, queue):
    fill(live, queue, "a")
    live.rows("SELECT scheduler_mq.create_queue(%s)", queue)
    assert len(read(live, queue)) == 1


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("create_queue('a:b')", "colon"),
        ("create_queue('')", "queue: "),
        ("send('absent', 't', 'b')", "no such queue: 'absent'"),
        ("read('absent', '1 s', 1)", "no such queue: 'absent'"),
        ("read('absent', '-1 s', 1)", "hide_for"),
        ("read('absent', '1 s', NULL)", "max_messages"),
        ("hide('absent', 1, '-1 s')", "hide_for"),
        ("hide('absent', 1, NULL)", "hide_for"),
        ("listen('absent')", "no such queue: 'absent'"),
        ("purge_queue('absent')", "no such queue: 'absent'"),
        ("purge_queue(NULL)", "no such queue: NULL"),
    ],
)
def test_a_bad_call_is_refused(live, call, words):
    with pytest.raises(psycopg.Error, match=words):
        live.rows(f"SELECT scheduler_mq.{call}")


def test_a_scrape_adds_depth_and_age_and_prunes_old_figures(live, queue):
    live.rows("SELECT scheduler_mq.create_queue('empty')")
    live.rows("INSERT INTO scheduler_mq.queue_stats VALUES (%s, '2020-01-01', 9)", queue)
    fill(live, queue, "a", "b")
    read(live, queue, most=1)
    for _ in range(2):
        live.once("execute_sql", {"statement": "SELECT scheduler_mq.scrape_metrics()"})
    stats = "SELECT depth, oldest_age FROM scheduler_mq.queue_stats WHERE queue = %s ORDER BY 2"
    first, second = live.rows(stats, queue)
    assert first.depth == second.depth == 2 and timedelta(0) < first.oldest_age < second.oldest_age
    assert live.rows(stats, "empty") == [(0, None)] * 2


def test_jetstream_stores_each_firing_with_its_type(live, client):
    client.make_stream("ORDERS", "orders.>")
    records = [send(live, "jetstream:orders.new", {"n": 1}, "order.placed") for _ in range(2)]
    assert [record.detail for record in records] == [f"stream ORDERS, message {n}" for n in (1, 2)]
    for message, record in zip(client.read_stream("ORDERS"), records, strict=True):
        assert (message.subject, message.body) == ("orders.new", b'{"n":1}')
        assert message.headers["Message-Type"] == "order.placed"
        assert message.headers["Scheduler-Firing-Id"] == str(record.id)


def test_jetstream_stores_a_messages_headers_and_obeys_its_own(live, client):
    client.make_stream("HEADED", "headed")

    def with_headers(headers):
        payload = letter("jetstream:headed") | {"headers": headers}
        return live.once("send_mq_message", payload, timeout=30)

    assert with_headers({"Region": "é u"}).status == "succeeded"
    assert with_headers({"Nats-Expected-Stream": "ANOTHER"}).status == "failed"
    [message] = client.read_stream("HEADED")
    assert (message.headers["Region"], message.headers["Message-Type"]) == ("é u", "t")


def test_an_occurrence_repeated_by_a_restore_is_stored_once(live, client):
    client.make_stream("RESTORED", "restored")
    live.put("restored", "send_mq_message", letter("jetstream:restored"), grace=None, timeout=30)
    for times in (1, 2):
        wait_for(lambda: live.status("restored").state == "active" or live.firings("restored"))
        live.rows(
            "UPDATE scheduler.job SET next_at = '2020-01-01' WHERE name = 'restored';"
            " NOTIFY scheduler"
        )
        wait_for(lambda n=times: len(live.firings("restored", "succeeded")) == n)
    assert "already" in live.firings("restored")[1].detail
    assert len(list(client.read_stream("RESTORED"))) == 1


def test_a_stream_that_refuses_fails_the_firing_in_its_own_words(live, client):
    client.make_stream("FULL", "full", max_msgs=1, discard="new")
    assert send(live, "jetstream:full").status == "succeeded"
    record = send(live, "jetstream:full")
    assert record.status == "failed" and "maximum messages exceeded" in record.error


@pytest.mark.parametrize("answer", [None, b"ok", b"{}", b"[]"])
def test_a_plain_subscriber_is_no_stream(live, client, answer):
    client.respond("plain", answer)
    record = send(live, "jetstream:plain", timeout=2)
    assert (record.status, record.detail) == ("unknown", answer and answer.decode())


@pytest.mark.parametrize(
    ("payload", "words"),
    [
        ({"message_type": "t", "body": ""}, "'queue' is required"),
        ({"queue": "q", "body": ""}, "'message_type' is required"),
        ({"queue": "q", "message_type": "t"}, "'body' is required"),
        (letter("q") | {"headers": {}}, "a built-in queue keeps none"),
        (letter("jetstream:a") | {"header": {}}, "unknown key 'header'"),
        (letter("jetstream:a") | {"headers": []}, "must be an object"),
        (letter("jetstream:a") | {"headers": {"": "a"}}, "no header name"),
        (letter("jetstream:a") | {"headers": {"A": "b\r\nC: d"}}, "one line"),
        (letter("jetstream:a") | {"headers": {"Nats-Msg-Id": "7"}}, "may not set Nats-Msg-Id"),
        (letter("jetstream:a") | {"headers": {"message-type": "u"}}, "may not set message-type"),
        (letter("kafka:orders"), "jetstream:SUBJECT"),
        (letter("jetstream:"), "'queue'"),
        (letter("jetstream:orders.*"), "'queue'"),
        (letter("jetstream:orders.new", "b", "two\nlines"), "'message_type'"),
    ],
)
def test_a_bad_payload_names_its_key(live, payload, words):
    record = live.once("send_mq_message", payload)
    assert record.status == "failed" and record.error.startswith("bad payload")
    assert words in record.error
