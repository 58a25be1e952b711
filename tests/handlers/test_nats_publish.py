"""nats_publish: notifications, and signed requests."""

import hashlib
import json
import signal
import time
from base64 import urlsafe_b64encode
from datetime import datetime

import jwt
import pytest

from tests.support.nats_client import NatsClient
from tests.support.servers import Nats, wait_for
from tests.support.staging import first_outcome, served, soon

MAX_PAYLOAD = 100_000
CONFIG = f"""
max_payload: {MAX_PAYLOAD}
no_auth_user: test
authorization {{ users: [
    {{user: test, password: test}}
    {{user: daemon, password: "p@ss/word", permissions: {{publish: {{deny: "Secret.>"}}}}}}
    {{user: deaf, password: deaf, permissions: {{subscribe: {{deny: "_INBOX.>"}}}}}}
] }}
"""


@pytest.fixture(scope="module")
def server():
    with Nats(CONFIG) as nats:
        yield nats


@pytest.fixture(scope="module")
def live(postgres, server):
    with served(postgres, NATS_URL=server.url.replace("//", "//daemon:p%40ss%2Fword@")) as db:
        yield db


@pytest.fixture
def client(server):
    with NatsClient(server, "test", "test") as client:
        yield client


def publish(db, name="job", timeout=30, **payload):
    return db.once("nats_publish", {"subject": "s", **payload}, name, timeout=timeout)


def arrived(client, messages):
    client.flush()
    return messages


def key_of(db, receiver):
    return db.value("SELECT scheduler.key_for(%s)", receiver)


def claims(message, key, receiver):
    scheme, token = message.headers["Authorization"].split()
    assert scheme == "Bearer"
    secret = jwt.PyJWK({"kty": "oct", "k": urlsafe_b64encode(key.encode()).decode()}, "HS256")
    return jwt.decode(token, secret, algorithms=["HS256"], audience=receiver)


def test_a_notification_needs_no_subscriber(live):
    record = publish(live, subject="nobody.listens")
    assert (record.status, record.error) == ("succeeded", None)


def test_a_notification_tells_its_firing_and_asks_for_no_reply(live, client):
    seen = client.respond("süb.ject", b'{"error": "nobody asked"}')
    instant, schedule = soon(live)
    payload = {"subject": "süb.ject", "headers": {"Trace-Id": "a: é"}}
    live.put("nächtlich: 1", "nats_publish", payload, schedule)
    record = first_outcome(live, "nächtlich: 1")
    [message] = arrived(client, seen)
    assert record.status == "succeeded" and not message.reply
    assert json.loads(message.body) == payload
    assert datetime.fromisoformat(message.headers.pop("Scheduler-Scheduled-For")) == instant
    assert message.headers.pop("Nats-Msg-Id")
    assert message.headers == {
        "Scheduler-Job": "nächtlich: 1",
        "Scheduler-Firing-Id": str(record.id),
        "Trace-Id": "a: é",
    }


@pytest.mark.parametrize(
    ("body", "sent"),
    [
        (r'" {\"a\": 1}\r\né🕑 "', ' {"a": 1}\r\né🕑 '),
        ('""', ""),
        ("null", "null"),
        ("false", "false"),
        (r'{"k\"": ["é\n", {}]}', r'{"k\"":["é\n",{}]}'),
        ("[0.1234567890123456789012345, 1.50]", "[0.1234567890123456789012345,1.50]"),
        ("1e5000", "1" + "0" * 5000),
    ],
    ids=lambda value: value[:20],
)
def test_text_is_sent_unchanged_and_numbers_unrounded(live, client, body, sent):
    seen = client.subscribe("s")
    live.once("nats_publish", f'{{"subject": "s", "body": {body}}}')
    assert [message.body for message in arrived(client, seen)] == [sent.encode()]


def test_the_message_id_differs_by_installation_job_occurrence_and_manual_firing(
    live, db, start, server, client
):
    start(db, NATS_URL=server.url)
    seen = client.subscribe("ids")
    for database, name in ((live, "one"), (live, "two"), (db, "one")):
        database.put(name, "nats_publish", {"subject": "ids"}, "@every 1s", overlap=True)
    live.rows("SELECT scheduler.fire('one') FROM generate_series(1, 2)")
    wait_for(lambda: len(seen) >= 11)
    live.rows("SELECT scheduler.pause('one'); SELECT scheduler.pause('two')")
    ids = [message.headers["Nats-Msg-Id"] for message in seen]
    assert len(set(ids)) == len(ids)


def test_a_request_is_signed_so_that_the_receiver_can_name_its_caller(live, client):
    seen = client.respond("s", b"thanks")
    record = publish(live, receiver='ré"porting', body={"definition": 7})
    assert (record.status, record.detail) == ("succeeded", "thanks")
    [message] = seen
    token = claims(message, key_of(live, 'ré"porting'), 'ré"porting')
    assert token == {
        "job": "job",
        "iss": "scheduler",
        "sub": "scheduler",
        "aud": 'ré"porting',
        "jti": message.headers["Nats-Msg-Id"],
        "iat": pytest.approx(record.started_at.timestamp() - 30, abs=15),
        "exp": token["iat"] + 90,
        "nats_subject": "s",
        "body_sha256": hashlib.sha256(b'{"definition":7}').hexdigest(),
    }


@pytest.mark.parametrize("ahead", [25, -45], ids=["receiver behind", "receiver ahead"])
def test_a_token_is_good_on_a_clock_that_differs_somewhat(db, start, server, client, ahead):
    skew = f"import time; now = time.time; time.time = lambda: now() + {ahead}"
    start(db, NATS_URL=server.url, first=skew)
    seen = client.respond("s")
    publish(db, receiver="r")
    token = claims(seen[0], key_of(db, "r"), "r")
    assert token["exp"] == pytest.approx(time.time() + ahead + 60, abs=15)


def test_each_receiver_has_its_own_key_which_every_daemon_uses(db, start, server, client):
    seen = client.respond("s")
    first = start(db, NATS_URL=server.url)
    publish(db, receiver="a")
    publish(db, receiver="b")
    assert first.stop() == 0
    second = start(db, NATS_URL=server.url, SCHEDULER_SERVICE_NAME="cron-eu")
    publish(db, receiver="a")
    a, b = key_of(db, "a"), key_of(db, "b")
    assert [claims(m, a, "a")["sub"] for m in seen[::2]] == ["scheduler", "cron-eu"]
    with pytest.raises(jwt.InvalidSignatureError):
        claims(seen[1], a, "b")
    assert claims(seen[1], b, "b") and len(a) >= 32
    told = first.log + second.log + str(db.rows("TABLE scheduler.firings"))
    assert a not in told and b not in told


@pytest.mark.parametrize(
    ("body", "headers", "error"),
    [
        (b"", None, None),
        (b"error", None, None),
        (b'["error"]', None, None),
        (b'{"error": ""}', None, None),
        (b'{"error": null, "result": {"error": "not at the top"}}', None, None),
        (b"\xff\0", {"Other": "header"}, None),
        (b"", {"Nats-Service-Error": "busy", "Nats-Service-Error-Code": "503"}, "busy (503)"),
        (b"{}", {"X-Error": "défaut: 7"}, "défaut: 7"),
        (b"", {"x-error": "in lower case"}, "in lower case"),
        (b"", {"X-Error": "caf\udce9 in Latin-1"}, "in Latin-1"),
        (b"", {"X-Error": "beside Latin-1", "Other": "caf\udce9"}, "beside Latin-1"),
        (b"", {"Nats-Service-Error-Code": "403"}, "gave no reason (403)"),
        (b'{"message": "not you"}', {"Nats-Service-Error-Code": "403"}, "not you (403)"),
        (b"too busy", {"Status": "429"}, "too busy (429)"),
        (b"", {"Status": "200"}, None),
        (b'{"success": false}', None, "refused: success is false"),
        (b'\xef\xbb\xbf {"Success": false, "Message": "full"}', None, "full"),
        (b'{"ok": false, "reason": "closed"}', None, "closed (ok is false)"),
        (b'{"accepted": false}', None, "accepted is false"),
        (b'{"success": "False"}', None, "success is false"),
        (b'{"ok": false}\0', None, "ok is false"),
        (b'{"ok": false}\n{"took": 3}\n', None, "ok is false"),
        (b'{"error": true, "message": "closed"}', None, "closed (error is true)"),
        (b'{"status": 403, "detail": "not you"}', None, "not you (the status is 403)"),
        (b'{"status": "503"}', None, "the status is 503"),
        (b'{"status": 202, "outcome": "500 rows"}', None, None),
        (b'{"ok": "true", "status": 404}', None, None),
        (b'{"result": {"outcome": "denied"}}', None, "the outcome is denied"),
        (b'{"ok": true, "result": {"outcome": "busy", "message": "later"}}', None, "later"),
        (b'{"status": "error", "message": "no table"}', None, "no table"),
        (b'{"errors": [{"message": "no field"}], "data": null}', None, "no field"),
        (b'{"success": true, "ok": 0, "result": {"outcome": "ok"}}', None, None),
        (b'{"ok": true, "status": "failed"}', None, None),
        (b'{"status": "queued", "result": "denied", "last": {"ok": false}}', None, None),
        (b'{"done": 9, "errors": ["row 3"]}', None, None),
        (b'{"stream": "S", "seq": 1}', None, None),
        (b'{"stream":"S","seq":1,"job":7}', None, None),
        (b'{"stream":"S","seq":"1"}', None, None),
        (b'{"stream":"S","seq":1}', {"Served-By": "r"}, None),
        (b'{"error":{"code":503,"description":"busy"}}', None, "busy"),
        (b'{"error": "no such report"}', None, "no such report"),
        (b'{"error": {"code": 7}}', None, '{"code":7}'),
        (b'{"error": "a\\u0000b\\ud800"}', None, "a\ufffdb\ufffd"),
        (b'{"pad": "%s", "error": "at the end"}' % (b"x" * 50_000), None, "at the end"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_an_error_reply_fails_the_firing_with_its_reason(live, client, body, headers, error):
    seen = client.respond("s", body, headers)
    record = publish(live, receiver="r")
    assert (record.status, len(seen)) == ("failed" if error else "succeeded", 1)
    assert error in record.error if error else record.error is None


@pytest.mark.parametrize(
    ("expect", "body", "error"),
    [
        ('{"state": "queued"}', b'{"id": 7, "state": "queued"}', None),
        ('{"state": "queued"}', b'{"state": "idle"}', 'lacks what is expected: {"state":"queued"}'),
        ('{"n": 1.0}', b'{"n": 1}', None),
        ('{"n": 1}', b'{"n": true}', "lacks"),
        ('{"n": 0.1}', b'{"n": 0.10000000000000000001}', "lacks"),
        ('{"n": 1}', b'{"n": 1e99999999999999999999}', "lacks"),
        ("null", b"null", None),
        ("null", b"", "not JSON"),
        ("{}", b"", "not JSON"),
        ('"ok"', b"ok", "not JSON"),
        ('{"result": {"outcome": "noop"}}', b'{"result": {"outcome": "noop"}}', None),
        ('{"ok": false}', b'{"ok": false}', None),
        ("7", b"7 errors", "not JSON"),
        ('{"errors": []}', b'{"errors": []}', None),
        ('{"errors": []}', b'{"errors": ["no field"]}', "no field"),
        ('{"error": {}}', b'{"error": {"code": 7}}', '{"code":7}'),
        ('{"ok": true}', b'{"ok": false, "message": "closed"}', "closed"),
        ('{"id": 7}', b'{"id": 7, "error": "no such id"}', "no such id"),
        ('{"result": {"id": 7}}', b'{"result": {"id": 7, "outcome": "denied"}}', "denied"),
    ],
)
def test_the_reply_must_contain_what_is_expected(live, client, expect, body, error):
    client.respond("s", body)
    payload = f'{{"subject": "s", "receiver": "r", "expect": {expect}}}'
    record = live.once("nats_publish", payload, timeout=30)
    assert record.status == ("failed" if error else "succeeded")
    assert error in record.error if error else record.error is None


def test_an_error_header_outweighs_what_is_expected(live, client):
    client.respond("s", b'{"id": 7}', {"X-Error": "no"})
    assert publish(live, receiver="r", expect={"id": 7}).error == "no"


@pytest.mark.parametrize(
    ("head", "reply_to", "error"),
    [
        (b"NATS/1.0 500 Too busy\r\n\r\n", "", "Too busy (500)"),
        (b"NATS/1.0 500 caf\xe9\r\n\r\n", "", "caf\ufffd (500)"),
        (b"NATS/1.0\r\nX-Error: no\r\nX-Error:\r\n\r\n", "caf\udce9", "no"),
        (b"NATS/1.0", "", None),
    ],
)
def test_an_odd_reply_is_read_and_harms_no_other_message(live, client, head, reply_to, error):
    client.respond("s", lambda message: client.publish_raw(message.reply, head, reply=reply_to))
    record = publish(live, receiver="r")
    assert (record.status, record.error) == ("failed" if error else "succeeded", error)
    assert publish(live).status == "succeeded"


def test_with_no_body_an_applications_own_keys_travel(live, client):
    seen = client.subscribe("s")
    words = (
        "report_definition_id subject_id project object header_row expected_rows received readers"
        " export except expert aspect subjects sender reviewer copy bond today bodies tag b"
    )
    own = dict.fromkeys([*words.split(), "", "k" * 5000], 7)
    assert publish(live, **own).status == "succeeded"
    assert publish(live, body={"reciever": 7}).status == "succeeded"
    bodies = [json.loads(message.body) for message in arrived(client, seen)]
    assert bodies == [{"subject": "s", **own}, {"reciever": 7}]


@pytest.mark.parametrize("depth", [600, 10_000])
def test_an_error_too_deep_to_read_is_no_success(live, client, depth):
    client.respond("s", b'{"error": %s1%s}' % (b'{"a":' * depth, b"}" * depth))
    record = publish(live, receiver="r")
    assert record.status in ("failed", "unknown") and record.detail.startswith('{"error"')


def test_a_request_that_nobody_hears_fails(live):
    record = publish(live, subject="nobody.listens", receiver="r")
    assert record.status == "failed" and "no responders" in record.error


def test_no_reply_in_five_seconds_is_unknown_and_is_not_asked_again(live, client):
    seen = client.subscribe("s")
    record = publish(live, receiver="r", timeout=None)
    assert record.status == "unknown" and "timeout" in record.error
    assert (record.ended_at - record.scheduled_for).total_seconds() >= 4.9
    assert len(arrived(client, seen)) == 1


def test_a_cancelled_request_is_unknown_and_its_reply_answers_no_other(live, client):
    seen = client.subscribe("s")
    live.put("asking", "nats_publish", {"subject": "s", "receiver": "r"}, timeout=600)
    first = live.fire("asking")
    wait_for(lambda: seen)
    live.rows("SELECT scheduler.cancel('asking')")
    record = live.outcome(first)
    assert record.status == "unknown" and "operator" in record.error
    second = live.fire("asking")
    wait_for(lambda: seen[1:])
    client.publish(seen[0].reply, b"stale")
    client.publish(seen[1].reply, b"fresh")
    assert live.outcome(second).detail == "fresh"


def test_a_denied_or_oversized_message_fails_and_harms_no_other(live, client):
    seen = client.respond(">")
    payloads = {
        "before": {"subject": "secret.a"},
        "denied": {"subject": "Secret.a"},
        "denied request": {"subject": 'Secret."é"', "receiver": "r"},
        "too big with its headers": {"subject": "s", "body": "x" * (MAX_PAYLOAD - 10)},
        "too big with its token": {"subject": "s", "body": "x" * (MAX_PAYLOAD - 400)}
        | {"receiver": "r"},
        "just fits": {"subject": "s", "body": "x" * (MAX_PAYLOAD - 400)},
        "longest subject": {"subject": "s" * 2048, "receiver": "r"},
    }
    with live.conn.transaction():
        for name, payload in payloads.items():
            live.put(name, "nats_publish", payload, timeout=30)
        firings = {name: live.fire(name) for name in payloads}
    for name, firing in firings.items():
        record = live.outcome(firing)
        error = {"den": "Permissions Violation", "too": "max_payload"}.get(name[:3])
        assert record.status == ("failed" if error else "succeeded"), record
        assert not error or error in record.error
    jobs = {message.headers.get("Scheduler-Job") for message in arrived(client, seen)}
    assert jobs & payloads.keys() == {"before", "just fits", "longest subject"}


def test_a_request_whose_reply_could_not_be_heard_is_not_sent(db, start, server, client):
    start(db, NATS_URL=server.url, NATS_USER="deaf", NATS_PASSWORD="deaf")
    seen = client.respond("s")
    record = publish(db, receiver="r")
    assert record.status == "failed" and "_INBOX" in record.error
    assert publish(db, body="told").status == "succeeded"
    assert [message.body for message in arrived(client, seen)] == [b"told"]


def test_a_notification_succeeds_only_once_the_server_has_taken_it(db, start, nats):
    start(db, NATS_URL=nats.url)
    assert publish(db).status == "succeeded"
    nats.process.send_signal(signal.SIGSTOP)
    assert publish(db, timeout=0.5).status == "unknown"


def test_with_nats_down_a_message_fails_for_good_and_sql_goes_on(db, start, nats):
    with NatsClient(nats) as client:
        client.make_stream("ALL", "s")
    nats.stop()
    start(db, NATS_URL=nats.url)
    for payload in ({}, {"receiver": "r"}):
        record = publish(db, timeout=600, body="lost", **payload)
        assert record.status == "failed" and "NATS is unavailable" in record.error
    assert db.once("execute_sql", {"statement": "SELECT 1"}).status == "succeeded"
    nats.start()
    with NatsClient(nats) as client:
        client.respond("s")
        wait_for(lambda: publish(db, body="later", receiver="r").status == "succeeded")
        assert [message.body for message in client.read_stream("ALL")] == [b"later"]


def test_without_nats_the_record_names_the_setting(db, start):
    start(db)
    letter = {"queue": "jetstream:s", "message_type": "t", "body": ""}
    for record in (publish(db), publish(db, receiver="r"), db.once("send_mq_message", letter)):
        assert record.status == "failed" and "set NATS_URL" in record.error


def test_a_second_server_is_used_if_the_first_is_down(db, start, nats, server):
    nats.stop()
    start(db, NATS_URL=f"{nats.url}, {server.url}")
    assert publish(db).status == "succeeded"


OURS = "Scheduler-Job", "scheduler-firing-id", "Scheduler-Scheduled-For", "NATS-MSG-ID"
SLIPS = "Receiver", "reciver", "receivers", "receivor", "header", "bdoy", "BODY", "expects", "xpect"
SUBJECTS = None, 5, "", "a..b", ".a", "a.", "a.*", "a.>", "a b", "a\r\nb", "a\tb", "é" * 1025


@pytest.mark.parametrize(
    ("payload", "words"),
    [
        *(({"subject": subject}, "'subject'") for subject in SUBJECTS),
        *(({"headers": {name: "x"}}, name) for name in (*OURS, "Authorization")),
        ({"reciever": "r"}, "'reciever'; did you mean 'receiver'"),
        *(({slip: "x"}, f"{slip!r}; did you mean") for slip in SLIPS),
        ({"body": "", "project": 7}, "unknown key 'project'"),
        ({"expect": {}}, "'expect' needs a 'receiver'"),
        ({"receiver": ""}, "'receiver'"),
        ({"receiver": None}, "'receiver'"),
        ({"headers": []}, "'headers'"),
        ({"headers": {"A: b": "c"}}, "'A: b'"),
        ({"headers": {"A": "b\r\nAuthorization: c"}}, "'A'"),
        ({"headers": {"A": 1}}, "'A'"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_payload_names_its_key_and_sends_nothing(live, client, payload, words):
    seen = client.subscribe(">")
    record = publish(live, "bad", **payload)
    assert record.status == "failed" and record.error.startswith("bad payload")
    assert words in record.error
    assert not [m for m in arrived(client, seen) if m.headers.get("Scheduler-Job") == "bad"]
