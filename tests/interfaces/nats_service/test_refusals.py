"""Bad requests get their codes and change nothing, and a tenant reaches only its own."""

import json
import time
from contextlib import closing

from tests.support.database import Database
from tests.support.servers import wait_for
from tests.support.service import SERVING, Service, instances, trigger
from tests.support.tenants import log_in, new_role, put_tenant

JOB = trigger("billing", name="a")
ON_A_JOB = "jobs.get", "jobs.remove", "jobs.pause", "jobs.resume", "jobs.cancel", "jobs.fire"


def assert_refused(reply, code, field):
    assert (reply.code, reply.body["field"]) == (code, field), reply
    assert reply.body.keys() == {"error", "field"}
    assert reply.headers["Nats-Service-Error"] == reply.body["error"]


def assert_unchanged(db, versions=0):
    assert db.value("SELECT count(*) FROM scheduler.job_versions") == versions
    assert not db.rows("SELECT id FROM scheduler.firings UNION SELECT id FROM scheduler.request")


def test_bad_tokens(db, client, billing):
    sales, now = Service(db, client, "sales"), time.time()
    good = billing.sign("jobs.put", JOB)
    cases = [
        (good._replace(headers={}), None),
        (good._replace(headers={"Authorization": "Bearer"}), None),
        (good._replace(headers={"Authorization": "Bearer a.\udcff.c"}), None),
        (good._replace(headers={"Authorization": "Bearer W10.W10.W10"}), None),
        (good._replace(headers={"Authorization": "Bearer " + "W1tb" * 4000 + ".e30.x"}), None),
        (good._replace(headers=good.headers | {"Padding": "x" * 20_000}), None),
        (billing.sign("jobs.put", JOB, key=sales.key), None),
        (billing.sign("jobs.put", JOB, algorithm="HS384"), None),
        (billing.sign("jobs.put", JOB, algorithm="none"), None),
        (billing.sign("jobs.put", JOB, sub=None), None),
        (billing.sign("jobs.put", JOB, aud="other"), "aud"),
        (billing.sign("jobs.put", JOB, aud=None), "aud"),
        (billing.sign("jobs.put", JOB, exp=now - 1), "exp"),
        (billing.sign("jobs.put", JOB, exp=now + 400), "exp"),
        (billing.sign("jobs.put", JOB, exp=float("nan")), "exp"),
        (billing.sign("jobs.put", JOB, exp=None), "exp"),
        (billing.sign("jobs.put", JOB, nbf=now + 100), "nbf"),
        (billing.sign("jobs.put", JOB, jti=None), "jti"),
        (billing.sign("jobs.put", JOB, user="a\nb"), "user"),
        (billing.sign("jobs.get", JOB)._replace(subject=good.subject), "nats_subject"),
        (good._replace(body=good.body + b" "), "body_sha256"),
    ]
    for signed, field in cases:
        assert_refused(billing.send(signed), 401, field)
    assert_unchanged(db)
    assert billing.send(good).code == 200


def test_an_unknown_tenant_looks_like_a_wrong_key(db, billing):
    put_tenant(db, "keyless", {})
    wrong_key = billing.send(billing.sign("jobs.list", {}, key="k" * 64))
    for tenant in ("nobody", "keyless", "_", "No such\0"):
        assert billing.send(billing.sign("jobs.list", {}, sub=tenant)) == wrong_key
    db.rows("SELECT scheduler.set_tenant_key('billing', %s)", "n" * 64)
    assert billing.ask("jobs.list") == wrong_key


def test_bad_bodies(db, billing):
    def with_body(text):
        return json.dumps(JOB).replace("{}", text).encode()

    cases = [
        ("jobs.put", b"schedule=daily", None),
        ("jobs.put", b"\xff", None),
        ("jobs.put", b"[]", None),
        ("jobs.put", b"[" * 500_000, None),
        ("jobs.put", b'{"name": "a", "name": "b"}', None),
        ("jobs.put", with_body("[" * 60 + "]" * 60), "payload"),
        ("jobs.put", with_body("[" + ",".join(["1e131071"] * 100_000) + "]"), "payload"),
        ("jobs.put", with_body("9" * 200_000), "payload"),
        ("jobs.put", JOB | {"name": "billing/"}, "name"),
        ("jobs.put", JOB | {"name": None}, "name"),
        ("jobs.put", JOB | {"name": "a\0"}, "name"),
        ("jobs.put", JOB | {"name": "a\r\nNats-Service-Error-Code: 200"}, "name"),
        ("jobs.put", JOB | {"name": "a" * 200}, "name"),
        ("jobs.put", JOB | {"tenant": "sales"}, "tenant"),
        ("jobs.put", JOB | {"\ud800\r\n": 1}, "\ud800\r\n"),
        ("jobs.put", JOB | {"schedule": "61 * * * *"}, "schedule"),
        ("jobs.put", JOB | {"schedule": "@at 2020-01-01T00:00"}, "schedule"),
        ("jobs.put", JOB | {"timezone": "Mars/Olympus"}, "timezone"),
        ("jobs.put", JOB | {"timeout": "soon"}, "timeout"),
        ("jobs.put", JOB | {"payload": {"subject": "billing..x"}}, "payload"),
        ("jobs.put", JOB | {"if_version": True}, "if_version"),
        ("jobs.get", {"nmae": "a"}, "nmae"),
        ("jobs.get", {"name": 7}, "name"),
        ("jobs.list", {"limit": 1001}, "limit"),
        ("jobs.list", {"pattern": "*" * 2000}, "pattern"),
        ("firings.list", {"after": 2**63}, "after"),
        ("jobs.fire", {"name": "a", "scheduled_for": "2020-01-01T00:00"}, "scheduled_for"),
        ("schedules.next", {"schedule": "0 0 30 2 *"}, "schedule"),
        ("schedules.next", {"schedule": "@every 36500d", "count": 100}, "count"),
    ]
    for endpoint, body, field in cases:
        assert_refused(billing.send(billing.sign(endpoint, body)), 400, field)
    assert_unchanged(db)
    billing.put("a")
    reply = billing.ask("jobs.fire", name="a", scheduled_for="2999-01-01T00:00Z")
    assert_refused(reply, 400, "scheduled_for")


def test_text_that_the_database_cannot_hold_fails_only_its_own_request(
    postgres, nats, client, start
):
    with closing(Database(postgres, "ENCODING LATIN1 TEMPLATE template0")) as db:
        start(db, command=SERVING, NATS_URL=nats.url)
        billing = Service(db, client, "billing")
        billing.wait_until_served()
        names = [f"{'€' if n % 10 == 5 else 'é'}{n}" for n in range(30)]
        for endpoint, fields in (("jobs.put", JOB), ("jobs.pause", {}), ("jobs.get", {})):
            replies = billing.send_all(
                [billing.sign(endpoint, fields | {"name": n}) for n in names]
            )
            assert [reply.code for reply in replies] == [400 if "€" in n else 200 for n in names]


def test_what_the_tenant_was_not_given(db, client, billing):
    cases = [
        (JOB | {"payload": {"subject": "sales.run"}}, "payload"),
        (JOB | {"payload": {"subject": "billing.x", "headers": {"Nats-Rollup": "all"}}}, "payload"),
        (JOB | {"action": "execute_sql", "payload": {"statement": "SELECT 1"}}, "action"),
        (JOB | {"name": "sales/a"}, "name"),
        (JOB | {"name": "billing2/a"}, "name"),
    ]
    for body, field in cases:
        assert_refused(billing.send(billing.sign("jobs.put", body)), 403, field)
    small = Service(db, client, "small", max_jobs=0)
    assert_refused(small.ask("jobs.put", **trigger("small", name="a")), 403, None)
    assert_unchanged(db)


def test_too_many_alerts_are_forbidden_whether_they_come_together_or_alone(billing):
    def alert(number):
        return billing.sign("jobs.put", JOB | {"name": str(number), "schedule": "@trouble"})

    replies = billing.send_all([alert(number) for number in range(30)])
    assert [reply.code for reply in replies[:20]] == [200] * 20
    for reply in (*replies[20:], billing.send(alert(30))):
        assert_refused(reply, 403, None)
    assert_refused(billing.ask("jobs.put", **JOB, alerts=1), 400, "alerts")


def test_too_many_waiting_firings_are_429(db, billing):
    billing.put("a")
    db.rows("SELECT scheduler.freeze()")
    db.rows("SELECT scheduler.fire('billing/a') FROM generate_series(1, 1000)")
    assert_refused(billing.ask("jobs.fire", name="a"), 429, None)
    billing.must("jobs.cancel", name="a")
    billing.must("jobs.fire", name="a")


def test_others_jobs_look_like_missing_ones(db, client, billing):
    names = "sales/a", "plain", "billing0"

    def answers():
        found = [billing.ask(endpoint, name=name) for endpoint in ON_A_JOB for name in names]
        assert {reply.code for reply in found} == {404}
        for endpoint in ("jobs.list", "firings.list"):
            found += [billing.ask(endpoint, pattern=p) for p in (None, "*", "*/*", "sales/*")]
        return [*found, billing.ask("jobs.list", after="a/"), billing.ask("jobs.list", after="c/")]

    before = answers()
    Service(db, client, "sales")
    for name in names:
        db.once("nats_publish", {"subject": "sales.run"}, name)
    assert answers() == before
    assert db.value("SELECT count(*) FROM scheduler.job_versions") == len(names)


def test_it_sees_nothing_of_an_earlier_tenant_of_its_name(db, client, billing):
    billing.put("a")
    db.outcome(billing.must("jobs.fire", name="a")["firing_id"])
    db.rows("SELECT scheduler.remove_job('billing/a'), scheduler.remove_tenant('billing')")
    successor = Service(db, client, "billing")
    assert billing.ask("jobs.list").code == 401
    successor.put("a")
    assert successor.must("firings.list") == {"firings": []}
    assert successor.must("jobs.get", name="a")["job"]["last_status"] is None


def test_a_tenant_that_is_removed_meanwhile_leaves_no_job_with_the_daemons_rights(db):
    put_tenant(db, "billing", {"execute_sql": {"role": "nobody"}})
    tenant_id = str(db.value("SELECT id FROM scheduler.tenant"))
    db.rows("SELECT scheduler.remove_tenant('billing')")
    wanted = {"name": "billing/a", "schedule": "@daily", "timezone": "UTC", "action": "execute_sql"}
    wanted |= {"payload": {}, "overlap": False, "remove_when_done": False}
    order = {"tenant_id": tenant_id, "jti_sha256": "00", "expires": 0, "refused": False}
    orders = json.dumps([order | {"verb": "put", "wanted": wanted}])
    assert db.value("SELECT refusal FROM scheduler.carry_out(%s)", orders) == "28000"
    assert_unchanged(db)


def test_a_token_works_once_whichever_daemon_gets_it(db, nats, client, billing, start):
    start(db, command=SERVING, NATS_URL=nats.url)
    instances(client, 2)
    billing.put("a", overlap=True)
    requests = [billing.sign("jobs.fire", {"name": "a"}) for _ in range(40)]
    replies = billing.send_all([signed for signed in requests for _ in range(4)])
    for first in range(0, len(replies), 4):
        assert sorted(reply.code for reply in replies[first : first + 4]) == [200, 409, 409, 409]
    wait_for(lambda: not db.rows("TABLE scheduler.request"))
    assert len(db.firings("billing/a")) == 40
    assert_refused(again := billing.send(requests[0]), 409, "jti")
    assert "carried out" in again.body["error"]


def test_an_overheard_read_or_refusal_cannot_be_sent_again(db, billing):
    reading, early = billing.sign("jobs.list", {}), billing.sign("jobs.fire", {"name": "a"})
    assert [billing.send(reading).code, billing.send(early).code] == [200, 404]
    billing.put("a")
    assert_refused(billing.send(reading), 409, "jti")
    assert "was refused" in billing.send(early).body["error"]
    assert_unchanged(db, versions=1)


def test_expired_tokens_are_forgotten(db, billing):
    db.rows("UPDATE scheduler.used_token SET expires_at = now() - interval '1 hour'")
    billing.must("jobs.list")
    assert db.value("SELECT count(*) FROM scheduler.used_token") == 1


def test_a_reply_goes_only_to_an_inbox(db, client, daemon, billing):
    heard = client.subscribe("payments.charge")
    client.make_stream("orders", "orders")
    client.request("orders", b"kept")
    for address in ("payments.charge", "$JS.API.STREAM.PURGE.orders"):
        client.publish(*billing.sign("jobs.put", JOB), reply=address)
    wanted = client.subscribe("billing.inbox.1")
    client.publish(*billing.sign("jobs.list", {}), reply="billing.inbox.1")
    assert wait_for(lambda: wanted)[0].body == b'{"jobs":[]}'
    assert not heard
    assert client.jetstream("STREAM.INFO.orders")["state"]["messages"] == 1
    assert daemon.log.count("is no inbox") == 1


def test_no_reply_address_costs_the_connection(client, daemon, billing):
    for address in ("_INBOX." + "\udcff" * 2000, "_INBOX.a\fb", "_INBOX.a\vb"):
        client.publish("$SRV.PING", reply=address)
        client.publish(*billing.sign("jobs.put", JOB), reply=address)
    assert billing.must("jobs.list") == {"jobs": []}
    assert "lost its connection" not in daemon.log


def test_a_lock_on_the_tokens_leaves_no_doubt(db, billing):
    signed = billing.sign("jobs.put", JOB)
    with db.conn.transaction():
        db.rows("LOCK scheduler.used_token")
        reply = billing.send(signed)
    assert (reply.code, reply.body["error"]) == (503, "the database is unavailable")
    assert billing.send(signed).code == 200


def test_a_members_open_transaction_holds_up_only_that_job(db, billing):
    billing.put("a")
    with log_in(db, new_role(db, "member", "manage", tenant="billing")) as member:
        member.execute("BEGIN; SELECT scheduler.pause('a')")
        held = billing.sign("jobs.remove", {"name": "a"})
        others = [billing.sign("jobs.put", JOB | {"name": name}) for name in "bc"]
        assert [reply.code for reply in billing.send_all([held, *others])] == [409, 200, 200]
        member.execute("ROLLBACK")
    assert billing.send(held).code == 200


def test_a_member_cannot_speak_for_someone_else(db):
    put_tenant(db, "billing", {"nats_publish": {"subjects": ["billing.>"]}})
    role = new_role(db, "member", "manage", tenant="billing")
    with log_in(db, role) as member:
        member.execute("SET scheduler.acting_for = 'tenant billing'")
        member.execute("SELECT scheduler.put_job('a', '@daily', 'nats_publish')")
    assert db.value("SELECT changed_by FROM scheduler.job_versions") == role
