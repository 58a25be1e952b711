"""What each endpoint does for a tenant."""

import json
from datetime import UTC, datetime

import pytest
from nats.micro.service import ServiceInfo, ServicePing, ServiceStats

from jobs.fields import FIELDS
from tests.support.command import scheduler_json
from tests.support.nats_client import NatsClient
from tests.support.servers import Nats, wait_for
from tests.support.service import SERVING, Service, instances, trigger


def pages(service, endpoint, **request):
    found = [service.must(endpoint, **request)]
    while "after" in found[-1]:
        found.append(service.must(endpoint, **request, after=found[-1]["after"]))
    return [page[endpoint.partition(".")[0]] for page in found]


def test_put_stores_every_field_and_answers_with_the_job_and_its_next_starts(db, billing):
    fields = {
        "schedule": "30 2 * * *",
        "timezone": "europe/berlin",
        "action": "nats_publish",
        "payload": {"subject": "billing.run", "body": {"é": "\"'%s"}},
        "active": True,
        "timeout": "2s",
        "overlap": True,
        "grace": "none",
        "description": "closes the day",
        "concurrency_group": "heavy",
        "spread": "1h",
        "remove_when_done": False,
    }
    assert fields.keys() == FIELDS.keys()
    reply = billing.must("jobs.put", name="close", **fields)
    stored = {
        "name": "billing/close",
        "tenant": "billing",
        "version": 1,
        "timezone": "Europe/Berlin",
    }
    assert reply["job"] == fields | stored
    next_at = wait_for(lambda: db.status("billing/close").next_at)
    assert datetime.fromisoformat(reply["next"][0]) == next_at
    shown = scheduler_json(db, "show", "billing/close")
    assert shown.items() >= reply["job"].items()
    assert reply["next"] == shown["next"]
    assert len(reply["next"]) == 3


def test_a_number_is_not_rounded(db, billing):
    body = json.dumps(trigger("billing", name="a")).replace("{}", "0.12345678901234567890123")
    (reply,) = billing.client.request(*billing.sign("jobs.put", body.encode()))
    assert b'"body":0.12345678901234567890123' in reply.body


def test_versions_and_who_made_them(db, billing):
    billing.put("a", if_version=0)
    assert billing.put("billing/a")["job"]["version"] == 1
    for version in (0, 2):
        refused = billing.ask("jobs.put", name="a", if_version=version, **trigger("billing"))
        assert (refused.code, refused.body["field"]) == (409, "if_version")
    changed = trigger("billing", name="a", schedule="@hourly", if_version=1)
    assert billing.send(billing.sign("jobs.put", changed, user="Ö'); --")).code == 200
    assert billing.must("jobs.pause", name="a") == {}
    assert billing.put("a", schedule="@hourly")["next"] == []
    assert billing.must("jobs.resume", name="a") == {}
    assert billing.ask("jobs.remove", name="a", if_version=3).code == 409
    assert billing.must("jobs.remove", name="a", if_version=4) == {}
    db.put("billing/a", "nats_publish", {"subject": "billing.x"})
    assert db.value(
        "SELECT array_agg(changed_by ORDER BY version) FROM scheduler.job_versions"
    ) == [
        "tenant billing",
        "tenant billing, user Ö'); --",
        *["tenant billing"] * 3,
        db.name,
    ]


def test_requests_of_one_batch_take_effect_in_order_and_fail_alone(db, billing):
    requests = [
        billing.sign("jobs.put", trigger("billing", name="a", description=str(n)))
        for n in range(99)
    ]
    requests[50] = billing.sign("jobs.pause", {"name": "missing"})
    codes = [reply.code for reply in billing.send_all(requests)]
    assert codes == [200] * 50 + [404] + [200] * 48
    assert db.value("SELECT count(*) FROM scheduler.job_versions") == 98


def test_fire_get_and_the_last_outcome(db, billing):
    payload = {"subject": "billing.run", "receiver": "billing", "body": {}}
    billing.put("a", payload=payload)
    billing.client.respond("billing.run", b'{"error": "not today"}')
    firing = billing.must("jobs.fire", name="a", scheduled_for="2020-02-03T04:05+01:00")
    assert db.outcome(firing["firing_id"]).scheduled_for == datetime(2020, 2, 3, 3, 5, tzinfo=UTC)
    job = billing.must("jobs.get", name="a")["job"]
    expected = {"state": "active", "last_status": "failed", "last_error": "not today"}
    assert job.items() >= (expected | {"payload": payload, "running": False}).items()
    assert billing.must("jobs.list") == {"jobs": [job]}
    assert billing.must("firings.list") == {"firings": scheduler_json(db, "history")}


def test_cancel_names_the_tenant(db, client, billing):
    billing.put("a", payload={"subject": "billing.run", "receiver": "r", "body": {}}, timeout="1m")
    heard = client.subscribe("billing.run")
    firing = billing.must("jobs.fire", name="a")["firing_id"]
    wait_for(lambda: heard)
    assert billing.must("jobs.cancel", name="a") == {}
    assert "cancelled by operator tenant billing" in db.outcome(firing).error


def test_lists_come_in_pages_and_take_a_pattern(db, billing):
    names = [f"{kind}.{n:02}" for kind in ("a", "b") for n in range(12)]
    for name in names:
        billing.put(name, overlap=True)
    fired = [billing.must("jobs.fire", name=name)["firing_id"] for name in names * 2]
    for firing in fired:
        db.outcome(firing)
    found = pages(billing, "jobs.list", limit=8)
    assert [len(page) for page in found] == [8, 8, 8]
    assert [job["name"] for page in found for job in page] == [f"billing/{n}" for n in names]
    for pattern in ("b.0[0-4]", "billing/b.0[0-4]"):
        assert [len(page) for page in pages(billing, "jobs.list", pattern=pattern, limit=3)] == [
            3,
            2,
        ]
    found = pages(billing, "firings.list", limit=7)
    assert [firing["id"] for page in found for firing in page] == fired[::-1]
    found = pages(billing, "firings.list", pattern="a.1?", limit=3)
    assert [firing["id"] for page in found for firing in page] == [
        fired[n] for n in (35, 34, 11, 10)
    ]


def test_a_pattern_with_a_slash_may_leave_out_the_tenant(db, billing):
    for name in ("billing/eu/daily", "billing/us/daily"):
        billing.put(name)
        db.outcome(billing.must("jobs.fire", name=name)["firing_id"])
    for pattern in ("eu/*", "billing/eu/*"):
        (job,) = billing.must("jobs.list", pattern=pattern)["jobs"]
        (firing,) = billing.must("firings.list", pattern=pattern)["firings"]
        assert job["name"] == firing["job_name"] == "billing/eu/daily"


def test_an_alert_reports_its_tenants_trouble(db, client, billing):
    reports, sales = client.subscribe("billing.alert"), Service(db, client, "sales")
    reply = billing.put("alert", schedule="@trouble a*", payload={"subject": "billing.alert"})
    assert reply["next"] == []
    for service in (sales, billing):
        service.put("a", payload={"subject": f"{service.tenant}.nobody", "receiver": "r"})
        assert db.outcome(service.must("jobs.fire", name="a")["firing_id"]).status == "failed"
    report = json.loads(wait_for(lambda: reports)[0].body)
    assert [each["job_name"] for each in report["troubled"]] == ["billing/a"]


def test_every_reply_fits_max_payload(db, start):
    with Nats("max_payload: 8000") as nats, NatsClient(nats) as client:
        start(db, command=SERVING, NATS_URL=nats.url)
        billing = Service(db, client, "billing")
        billing.wait_until_served()
        sizes = [10, 3000, 3000, 50_000, 10, 10, 3000, 90_000, 90_000, 10]
        for number, size in enumerate(sizes):
            db.put(
                f"billing/{number}",
                "nats_publish",
                {"subject": "billing.x", "body": "é" * (size // 2)},
            )
        jobs = [job for page in pages(billing, "jobs.list") for job in page]
        assert [job["name"] for job in jobs] == [f"billing/{n}" for n in range(len(sizes))]
        assert ["payload" in job for job in jobs] == [size < 8000 for size in sizes]
        assert billing.must("jobs.get", name="3")["job"]["abridged"] is True


def test_next_is_the_commands(db, billing):
    reply = billing.must("schedules.next", schedule="0 9 * * fri#2", timezone="Asia/Tokyo", count=4)
    command = "next", "0 9 * * fri#2", "--timezone", "Asia/Tokyo", "-n", 4
    assert reply == {"next": scheduler_json(None, *command)}


def test_discovery(db, nats, client, billing, start):
    start(db, command=SERVING, NATS_URL=nats.url)
    ids = instances(client, 2)
    assert sorted(ids) == db.value("SELECT array_agg(id ORDER BY id) FROM scheduler.daemons")
    for _ in range(40):
        assert billing.ask("jobs.pause", name="secret").code == 404

    (info,) = client.request(f"$SRV.INFO.scheduler.{ids[0]}")
    subjects = {endpoint["subject"] for endpoint in json.loads(info.body)["endpoints"]}
    assert len(subjects) == 10
    assert "scheduler.v1.schedules.next" in subjects
    answers = client.request("$SRV.STATS", answers=2)
    assert b"secret" not in answers[0].body + answers[1].body
    counts = [
        (endpoint["num_requests"], endpoint["num_errors"])
        for answer in answers
        for endpoint in json.loads(answer.body)["endpoints"]
        if endpoint["subject"] == "scheduler.v1.jobs.pause"
    ]
    assert all(0 < requests == errors for requests, errors in counts)
    assert sum(requests for requests, _ in counts) == 40


def test_nats_py_reads_the_discovery_answers(client, billing):
    for verb, kind in (("PING", ServicePing), ("INFO", ServiceInfo), ("STATS", ServiceStats)):
        (answer,) = client.request(f"$SRV.{verb}")
        assert kind.from_dict(json.loads(answer.body)).name == "scheduler"


def test_the_name_is_the_first_word_and_the_audience(db, nats, client, start):
    start(db, command=SERVING, NATS_URL=nats.url, SCHEDULER_SERVICE_NAME="cron-eu")
    billing, subject = Service(db, client, "billing"), "cron-eu.v1.jobs.list"
    for audience, code in (("cron-eu", 200), (["x", "cron-eu"], 200), ("scheduler", 401)):

        def answered(audience=audience, code=code):
            signed = billing.sign("jobs.list", {}, aud=audience, nats_subject=subject)
            return billing.send(signed._replace(subject=subject)).code == code

        wait_for(answered)


@pytest.mark.parametrize(
    ("env", "error"),
    [
        ({}, "--serve-nats needs NATS"),
        ({"NATS_URL": "127.0.0.1:1", "SCHEDULER_SERVICE_NAME": "a.b"}, "SCHEDULER_SERVICE_NAME"),
    ],
)
def test_bad_settings_stop_the_start(db, start, env, error):
    daemon = start(db, command=SERVING, wait=False, **env)
    assert daemon.process.wait(60) == 2
    assert error in daemon.log


def test_without_the_option_nothing_is_subscribed_or_published(db, nats, client, start):
    start(db, NATS_URL=nats.url)
    events = client.subscribe("scheduler.v1.events.>")
    assert db.once("nats_publish", {"subject": "x"}).status == "succeeded"
    with db.conn.transaction():
        db.fire("job")
        db.rows("SELECT scheduler.cancel('job')")
    for subject in ("$SRV.PING", "scheduler.v1.jobs.list"):
        assert client.request(subject)[0].body == b""
    assert not events
    assert not db.rows("TABLE scheduler.unannounced")
