"""@trouble jobs under real daemons: when they fire, and that no change is lost on the way."""

import json
import time
from datetime import datetime, timedelta

import pytest

from tests.support.command import scheduler, scheduler_json
from tests.support.nats_client import NatsClient
from tests.support.scripts import put_script
from tests.support.servers import wait_for
from tests.support.staging import AT_THE_GATE, blocked, gate, prompt, put_unchecked, until_state

QUICK = {"alert_delay": 0, "between_alerts": 1}
TO_QUEUE = {"queue": "alerts", "message_type": "trouble"}


@pytest.fixture(autouse=True)
def alert(db):
    db.rows("SELECT scheduler_mq.create_queue('alerts')")
    put_alert(db)


def put_alert(db, **fields):
    db.put("alert", "send_mq_message", TO_QUEUE, "@trouble job*", **fields)


def fail(db, name="job"):
    return db.once("execute_sql", {"statement": "SELECT 1/0"}, name)


def succeed(db, name="job"):
    return db.once("execute_sql", {"statement": "SELECT 1"}, name)


def reports(db, how_many):
    """Waits for that many, and fails if there are more."""
    bodies = "SELECT body FROM scheduler_mq.message ORDER BY id"
    wait_for(lambda: len(db.rows(bodies)) >= how_many, what=f"{how_many} reports")
    found = db.rows(bodies)
    assert len(found) == how_many
    return [json.loads(body) for (body,) in found]


def troubled(report):
    return [change["job_name"] for change in report["troubled"]]


def until_due(db):
    return wait_for(lambda: db.status("alert").next_at, what="the alert to be due")


def test_several_daemons_send_one_alert_and_the_next_a_minute_later(db, start):
    for _ in range(2):
        start(db)
    status = until_state(db, "alert", "active")
    assert (status.next_at, status.waiting_from) == (None, None)
    failure = fail(db)
    assert reports(db, 1) == [
        {
            "text": "job job had trouble\n\n"
            f"troubled: job, firing {failure.id} failed: {failure.error}",
            "troubled": [
                {
                    "job_name": "job",
                    "firing_id": failure.id,
                    "status": "failed",
                    "error": failure.error,
                }
            ],
            "recovered": [],
            "more": 0,
        }
    ]
    succeed(db)
    due = until_due(db)
    (first,) = db.firings("alert")
    assert due - first.scheduled_for == timedelta(minutes=1)


def test_an_alert_that_is_added_again_tells_of_standing_trouble_without_waiting(db, start):
    start(db, alert_delay=0, between_alerts=3600)
    fail(db)
    reports(db, 1)
    db.rows("SELECT scheduler.remove_job('alert')")
    put_alert(db)
    first, second = reports(db, 2)
    assert first == second


def test_a_restart_and_a_kill_lose_no_change(db, start):
    daemon = start(db, alert_delay=3)
    succeed(db), fail(db), succeed(db)
    daemon.process.kill()
    start(db, **QUICK)
    (report,) = reports(db, 1)
    assert troubled(report) == ["job"] and report["recovered"][0]["error"] is None


def test_a_dead_daemons_firing_and_an_invalid_job_are_told(db, start):
    with gate(db):
        doomed = start(db, silence=1.5)
        db.put_sql("job", AT_THE_GATE)
        db.fire("job")
        wait_for(lambda: blocked(db))
        doomed.process.kill()
    start(db, silence=1.5, **QUICK)
    assert reports(db, 1)[0]["troubled"][0]["status"] == "unknown"
    put_unchecked(db, "job2", "nonsense")
    assert troubled(reports(db, 2)[1]) == ["job2"]


@pytest.mark.parametrize(
    ("stop", "go_on"), [("pause('alert')", "resume('alert')"), ("freeze()", "thaw()")]
)
def test_changes_wait_out_a_pause_and_a_freeze(db, start, stop, go_on):
    start(db, **QUICK)
    until_state(db, "alert", "active")
    db.rows(f"SELECT scheduler.{stop}")
    fail(db)
    wait_for(lambda: db.rows("SELECT FROM scheduler.alert_changes WHERE queued_at IS NULL"))
    time.sleep(1)
    prompt(db)
    assert not db.firings("alert")
    db.rows(f"SELECT scheduler.{go_on}")
    assert troubled(reports(db, 1)[0]) == ["job"]


def test_changes_outlast_an_overlap(db, start):
    start(db, **QUICK)
    with gate(db):
        db.put_sql("alert", AT_THE_GATE, "@trouble job*")
        fail(db)
        wait_for(lambda: blocked(db))
        put_alert(db)
        fail(db, "job2")
        wait_for(lambda: db.firings("alert", "skipped"))
    assert troubled(reports(db, 1)[0]) == ["job2"]


def test_changes_outlast_a_full_group_and_the_grace(db, start):
    start(db, **QUICK)
    put_alert(db, concurrency_group="one", grace=1.5)
    with gate(db):
        db.put_sql("long", AT_THE_GATE, concurrency_group="one")
        db.fire("long")
        wait_for(lambda: blocked(db))
        fail(db)
        until_state(db, "alert", "waiting")
        fail(db, "job2")
        time.sleep(2)
    assert troubled(reports(db, 1)[0]) == ["job", "job2"]


def test_changes_outlast_a_hand_back(db, start, tmp_path):
    (handler := tmp_path / "hesitant.py").write_text(
        "from handlers import Action, Handler\n"
        "ACTION = 'hesitant'\n"
        "class HANDLER(Handler):\n"
        "    seen = []\n"
        "    def prepare(self, firing):\n"
        "        self.seen.append(firing.id)\n"
        "        if firing.id == self.seen[0]:\n"
        "            firing._claimed.hand_back('failed', 'never started')\n"
        "        return Action(lambda: f'{len(self.seen)} {firing.report[\"text\"]}')\n"
    )
    db.put("alert", "hesitant", {}, "@trouble")
    start(db, SCHEDULER_HANDLERS=handler, **QUICK)
    fail(db)
    wait_for(lambda: db.firings("alert", "succeeded"))
    (firing,) = db.firings("alert")
    assert firing.detail.startswith("2 job job had trouble")


def test_changes_wait_for_a_firing_that_begins_and_one_that_fails_is_mentioned(db, start):
    db.put("alert", "send_mq_message", {}, "@trouble")
    start(db, **QUICK)
    fail(db)
    assert wait_for(lambda: db.firings("alert", "failed"))[0].started_at is None
    put_alert(db)
    assert troubled(reports(db, 1)[0]) == ["job"]

    db.put_sql("alert", "SELECT 1/0", "@trouble")
    fail(db, "job2")
    (lost,) = wait_for(lambda: [f for f in db.firings("alert", "failed") if f.started_at])
    assert db.rows("SELECT FROM scheduler.troubled_jobs WHERE name = 'alert'")
    put_alert(db)
    fail(db, "job3")
    report = reports(db, 2)[1]
    assert troubled(report) == ["job3"]
    assert f"(firing {lost.id}) may not have arrived" in report["text"]


def test_a_firing_by_hand_is_a_test_on_either_type_of_message(db, start, nats):
    start(db, NATS_URL=nats.url, alert_delay=30)
    fail(db)
    until_due(db)
    db.fire("alert")
    (report,) = reports(db, 1)
    assert report["text"].startswith("test of the alert alert") and report["troubled"] == []
    assert db.value("SELECT troubled FROM scheduler.alert_changes") == 1
    with NatsClient(nats) as client:
        seen = client.subscribe("ops")
        for body in ({}, {"body": "own"}):
            payload = {"subject": "ops"} | body
            assert db.once("nats_publish", payload, "alert", schedule="@trouble").error is None
        client.flush()
    assert [json.loads(seen[0].body), seen[1].body] == [report, b"own"]


def test_a_command_gets_all_of_a_long_summary(db, start, tmp_path):
    put_script(tmp_path, "last-line", 'printf %s "$SCHEDULER_REPORT_TEXT" | tail -n 1')
    db.put("alert", "run_command", {"command": "last-line"}, "@trouble")
    for number in range(25):
        db.put_sql(name := f"{number:0200}", f"SELECT '{'x' * 500}'::integer")
        db.fire(name)
    start(db, SCHEDULER_COMMANDS=tmp_path)
    (firing,) = wait_for(lambda: db.firings("alert", "succeeded"))
    assert firing.detail.startswith("Changes that are not shown here: 5.")


def test_the_commands(db, start):
    add = "add", "new", "@trouble Reports.*", "send_mq_message", "queue=alerts", "message_type=t"
    added, note = scheduler(db, *add).stderr.splitlines()
    assert added == "Added new." and "matches Reports.* turns troubled" in note
    assert "'body' is required" in scheduler(db, "edit", "new", "--schedule", "1h", code=2).stderr
    lost = "add", "x", "@trouble", "nats_publish", "subject=a", "region=eu"
    assert "unknown key 'region'" in scheduler(db, *lost, code=2).stderr
    assert "is an alert" in scheduler(db, "fire", "new", "--for", "2024-01-01", code=2).stderr
    assert scheduler_json(None, "next", "@trouble") == []
    assert "one pattern" in scheduler(None, "next", "@trouble a b", code=2).stderr
    exported = scheduler(db, "export").stdout
    assert json.loads(exported)["jobs"]["new"]["schedule"] == "@trouble Reports.*"
    scheduler(db, "apply", "-", input=exported)

    start(db, alert_delay=30)
    until_state(db, "new", "active")
    assert "when a job" in scheduler(db, "show", "new").stdout
    scheduler(db, "check")
    fail(db)
    due = until_due(db)
    (shown,) = scheduler_json(db, "show", "alert")["next"]
    assert datetime.fromisoformat(shown) == due
