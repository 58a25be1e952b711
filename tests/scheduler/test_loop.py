"""The loop with nothing broken: waking, claiming, overlap, grace, capacity, freeze, retention."""

import os
import time
from datetime import UTC, timedelta
from pathlib import Path

import pytest

from tests.support.nats_client import NatsClient
from tests.support.servers import wait_for
from tests.support.staging import (
    AT_THE_GATE,
    backdate,
    blocked,
    first_outcome,
    gate,
    now,
    prompt,
    served,
    soon,
    transaction,
    until_state,
)

SECOND = timedelta(seconds=1)


@pytest.fixture(scope="module")
def live(postgres):
    with served(postgres) as db:
        yield db


def count(db, status):
    return db.value("SELECT count(*) FROM scheduler.firings WHERE status = %s", status)


def on_each(db, event, table, body):
    """Runs `body` inside the daemon's own transactions, which no view shows."""
    db.rows(
        f"CREATE FUNCTION spy() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN NULL;"
        f" END $$; CREATE TRIGGER spy AFTER {event} ON {table} FOR EACH ROW EXECUTE FUNCTION spy()"
    )


def assert_at_rest(db, daemon):
    """A spin takes hundreds of turns and most of a core. Load on the machine only lowers both."""

    def effort():
        user, system = Path(f"/proc/{daemon.process.pid}/stat").read_text().split()[13:15]
        return db.value("SELECT nextval('turns')"), int(user) + int(system), time.monotonic()

    db.rows("CREATE SEQUENCE turns")
    on_each(db, "UPDATE", "scheduler.daemon", "PERFORM nextval('public.turns')")
    before = effort()
    time.sleep(1)
    turns, ticks, seconds = (new - old for new, old in zip(effort(), before, strict=True))
    assert turns < 20 * seconds and ticks / os.sysconf("SC_CLK_TCK") < 0.3 * seconds


def test_a_change_and_an_occurrence_each_wake_the_loop(db, start):
    start(db, silence=3000)  # so that no heartbeat wakes it instead
    assert db.once("execute_sql", {"statement": "SELECT 1"}).status == "succeeded"
    db.put_sql("timed", "SELECT 1", soon(db)[1])
    assert first_outcome(db, "timed").status == "succeeded"


def test_a_lost_notification_only_delays(live):
    live.put_sql("unannounced", "SELECT 1")
    until_state(live, "unannounced", "active")
    live.rows("UPDATE scheduler.job SET next_at = now() WHERE name = 'unannounced'")
    assert first_outcome(live, "unannounced").status == "succeeded"


def test_each_occurrence_has_one_record_and_one_effect_and_none_is_early(live):
    live.rows("CREATE TABLE tick (at timestamptz DEFAULT clock_timestamp())")
    live.put_sql("tick", "INSERT INTO tick DEFAULT VALUES", "* * * * * *", overlap=True)
    wait_for(lambda: len(live.firings("tick")) >= 3)
    live.rows("SELECT scheduler.pause('tick')")
    records = [live.outcome(firing.id) for firing in live.firings("tick")]
    effects = live.rows("SELECT at FROM tick ORDER BY at")
    assert len({record.scheduled_for for record in records}) == len(records)
    for record, effect in zip(records, effects, strict=True):
        assert record.scheduled_for <= effect.at and not record.scheduled_for.microsecond
        assert record.started_at <= record.ended_at
        assert (record.status, record.action, record.error) == ("succeeded", "execute_sql", None)
        assert record.daemon == live.value("SELECT id FROM scheduler.daemons")


def test_the_record_is_committed_before_the_action_and_no_transaction_stays_open(live):
    sees_itself = "SELECT 1 / count(*) FROM scheduler.firings WHERE job_name = 'self'"
    live.put_sql("self", [sees_itself, AT_THE_GATE])
    with gate(live):
        firing = live.fire("self")
        wait_for(lambda: blocked(live))
        assert live.firing(firing).status == "running" and live.status("self").running
        in_transaction = (
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
            " AND application_name <> 'test' AND xact_start IS NOT NULL"
        )
        wait_for(lambda: live.value(in_transaction) == 1)
    assert live.outcome(firing).status == "succeeded"


def test_what_cannot_be_recorded_is_not_run(db, start):
    db.rows("CREATE TABLE effect (n int); CREATE SEQUENCE tries")
    on_each(db, "INSERT", "scheduler.running", "PERFORM nextval('public.tries'); RAISE disk_full")
    start(db)
    db.put_sql("job", "INSERT INTO effect DEFAULT VALUES")
    firing = db.fire("job")
    wait_for(lambda: db.value("SELECT last_value > 1 FROM tries"))
    assert not db.rows("TABLE effect") and not db.firing(firing)
    db.rows("DROP FUNCTION spy CASCADE")
    assert db.outcome(firing).status == "succeeded" and len(db.rows("TABLE effect")) == 1


def test_a_claim_is_durable_whatever_the_default_of_the_role(db, start):
    db.rows("ALTER ROLE CURRENT_USER SET synchronous_commit = off; CREATE TABLE seen (mode text)")
    note = "INSERT INTO public.seen VALUES (current_setting('synchronous_commit'))"
    on_each(db, "INSERT", "scheduler.running", note)
    start(db)
    db.once("execute_sql", {"statement": note})
    assert db.rows("TABLE seen") == [("on",), ("off",)]


def test_a_failure_is_not_retried(live):
    live.rows("CREATE SEQUENCE attempts")
    assert live.once("execute_sql", {"statement": "SELECT nextval('attempts') / 0"}, "bad").error
    prompt(live)
    assert len(live.firings("bad")) == 1 and live.value("SELECT nextval('attempts')") == 2


def test_missed_occurrences_become_one_firing_and_grace_counts_from_the_latest(db, start):
    began = now(db).astimezone(UTC)
    recent, old = (
        (began - timedelta(minutes=n)).replace(second=0, microsecond=0) for n in (10, 90)
    )
    jobs = {
        "recent": (recent, {}),
        "old": (old, {}),
        "patient": (old, {"grace": None}),
        "strict": (recent, {"grace": 300}),
    }
    db.rows("CREATE TABLE effect (job text)")
    for name, (at, fields) in jobs.items():
        db.put_sql(name, f"INSERT INTO effect VALUES ('{name}')", f"{at:%M %H} * * *", **fields)
        backdate(db, name, "240 hours")
    start(db)
    for name, (at, _) in jobs.items():
        record = first_outcome(db, name)
        assert record.scheduled_for == at and db.status(name).next_at == at + timedelta(days=1)
        assert f"due since {at - timedelta(days=9):%Y-%m-%dT%H:%M}" in record.detail
        if name in ("old", "strict"):
            assert record.status == "skipped" and record.error.startswith("grace")
    assert db.rows("TABLE effect ORDER BY 1") == [("patient",), ("recent",)]
    assert db.value("SELECT count(*) FROM scheduler.firings") == len(jobs)


def test_the_oldest_occurrence_goes_first(db, start):
    began, ages = now(db).astimezone(UTC), [20, 40, 10, 30]
    for age in ages:
        db.put_sql(str(age), "SELECT pg_sleep(0.1)", f"{began - age * 60 * SECOND:%M %H} * * *")
        backdate(db, str(age), "1 hour")
    start(db, SCHEDULER_WORKERS=1)
    started = {age: first_outcome(db, str(age)).started_at for age in ages}
    assert sorted(ages, key=started.get) == [40, 30, 20, 10]


def test_overlap(live):
    with gate(live):
        live.put_sql("alone", AT_THE_GATE, "@every 1s")
        live.put_sql("together", AT_THE_GATE, "@every 1s", overlap=True)
        skipped = wait_for(lambda: live.firings("alone", "skipped"))[0]
        assert skipped.error.startswith("overlap") and skipped.started_at is None
        assert live.outcome(live.fire("alone")).status == "skipped"
        wait_for(lambda: len(live.firings("together", "running")) > 1)
        assert len(live.firings("alone", "running")) == 1 and not live.firings(
            "together", "skipped"
        )
    wait_for(lambda: len(live.firings("alone", "succeeded")) > 1)
    live.rows("SELECT scheduler.pause('alone'); SELECT scheduler.pause('together')")


def test_overlap_holds_among_firings_that_are_due_together(db, start):
    db.put_sql("job", AT_THE_GATE, "@yearly", grace=None)
    backdate(db, "job", "2 years")
    db.rows("SELECT scheduler.fire('job') FROM generate_series(1, 4)")
    with gate(db):
        start(db)
        wait_for(lambda: len(db.firings("job")) == 5)
        assert (count(db, "running"), count(db, "skipped")) == (1, 4)


def test_firing_by_hand_leaves_the_schedule_alone(live):
    live.put_sql("extra", "SELECT 1", "0 0 29 2 *")
    before = until_state(live, "extra", "active").next_at
    assert live.outcome(live.fire("extra")).manual
    assert live.status("extra").next_at == before


def test_cancel_stops_the_firings_of_one_job(live):
    live.put_sql("doomed", AT_THE_GATE, overlap=True)
    live.put_sql("spared", AT_THE_GATE)
    with gate(live):
        *doomed, spared = map(live.fire, ["doomed", "doomed", "spared"])
        wait_for(lambda: len(blocked(live)) == 3)
        live.rows("SELECT scheduler.cancel('doomed')")
        for record in map(live.outcome, doomed):
            assert record.status == "failed" and "operator" in record.error
        assert len(blocked(live)) == 1
    assert live.outcome(spared).status == "succeeded"
    assert live.outcome(live.fire("doomed")).status == "succeeded"


def test_a_full_pool_claims_no_more_and_delays_no_message(db, start, nats):
    daemon = start(db, SCHEDULER_WORKERS=2, NATS_URL=nats.url)
    db.rows("SELECT scheduler_mq.create_queue('q')")
    db.put_sql("slow", AT_THE_GATE, overlap=True)
    db.put_sql("hurried", "SELECT 1", grace=0.5)
    with gate(db):
        slow = [db.fire("slow") for _ in range(4)]
        wait_for(lambda: len(blocked(db)) == 2)
        hurried = db.fire("hurried")
        letter = {"queue": "q", "message_type": "t", "body": ""}
        assert db.once("send_mq_message", letter).status == "succeeded"
        assert db.once("nats_publish", {"subject": "s"}).status == "succeeded"
        assert_at_rest(db, daemon)
        assert count(db, "running") == 2
    assert {db.outcome(firing).status for firing in slow} == {"succeeded"}
    assert db.outcome(hurried).error.startswith("grace")


def test_waiting_requests_hold_no_thread_and_delay_no_notification(db, start, nats):
    daemon = start(db, SCHEDULER_WORKERS=1, NATS_URL=nats.url)
    with NatsClient(nats) as client:
        asked = client.subscribe("silent")
        db.rows(
            "SELECT scheduler.put_job(n::text, '0 0 29 2 *', 'nats_publish', %s, timeout => '1h'),"
            " scheduler.fire(n::text) FROM generate_series(1, 300) n",
            '{"subject": "silent", "receiver": "r"}',
        )
        wait_for(lambda: len(asked) == 300)
        assert db.once("nats_publish", {"subject": "other"}).status == "succeeded"
        assert count(db, "running") == 300
        assert len(os.listdir(f"/proc/{daemon.process.pid}/task")) < 20


@pytest.mark.parametrize("manual", [False, True])
def test_a_firing_that_finds_no_worker_is_handed_back_unharmed(db, start, manual):
    # Sixty quick firings make the daemon claim ahead; then the two workers meet slow ones.
    db.rows("CREATE SEQUENCE turn; CREATE UNLOGGED TABLE effect (job int)")
    instant, schedule = soon(db, 3)
    with db.conn.transaction():
        for n in range(200):
            statement = f"{AT_THE_GATE} WHERE nextval('turn') > 60; INSERT INTO effect VALUES ({n})"
            db.put_sql(str(n), statement, "0 0 29 2 *" if manual else schedule)
        asked = {db.fire(str(n)) for n in range(200) if manual}
    with gate(db):
        start(db, SCHEDULER_WORKERS=2)
        wait_for(lambda: (count(db, "succeeded"), count(db, "running")) == (60, 2))
    wait_for(lambda: count(db, "succeeded") == 200)
    records = db.rows("SELECT * FROM scheduler.firings")
    assert len(records) == 200 and not any("due since" in record.detail for record in records)
    assert db.rows("TABLE effect ORDER BY 1") == [(n,) for n in range(200)]
    if manual:
        assert {record.id for record in records} == asked
    else:
        assert {record.scheduled_for for record in records} == {instant}


@pytest.mark.parametrize(
    "holder",
    [
        "SELECT scheduler.pause('job')",
        "SELECT scheduler.freeze()",
    ],
)
def test_jobs_that_an_open_transaction_holds_make_no_spin(db, start, holder):
    daemon = start(db)
    db.put_sql("job", "SELECT 1", "@every 1s")
    first_outcome(db, "job")
    with transaction(db) as conn:
        conn.execute(f"SAVEPOINT unheld; {holder}")
        wait_for(lambda: db.status("job").next_at < now(db))
        prompt(db)
        fired = len(db.firings("job"))
        assert_at_rest(db, daemon)
        assert len(db.firings("job")) == fired
        conn.execute("ROLLBACK TO unheld")
    wait_for(lambda: len(db.firings("job")) > fired)


def test_a_freeze_stops_the_schedules_and_a_thaw_catches_nothing_up(db, start):
    daemon = start(db)
    db.put_sql("job", "SELECT 1", "@every 1s")
    db.put_sql("paused", "SELECT 1", "@every 1s", active=False)
    first_outcome(db, "job")
    db.rows("SELECT scheduler.freeze()")
    fired = len(db.firings("job"))
    instant, schedule = soon(db)
    db.put_sql("once", "SELECT 1", schedule)
    assert db.once("execute_sql", {"statement": "SELECT 1"}, "by hand").status == "succeeded"
    assert_at_rest(db, daemon)
    wait_for(lambda: now(db) > instant)
    assert len(db.firings("job")) == fired
    thawed_at = now(db)
    db.rows("SELECT scheduler.thaw()")
    following = wait_for(lambda: db.firings("job")[fired:])[0]
    assert following.scheduled_for > thawed_at
    assert db.status("paused").state == "paused" and not db.firings("paused")
    until_state(db, "once", "done")
    assert [record.status for record in db.firings("once")] == ["skipped"]


def test_retention_keeps_what_is_young_or_running_and_the_latest_of_each_job(db, start):
    daemon = start(db)
    for name in ("idle", "busy", "removed"):
        db.put(name, "no_such_action", {}, overlap=True)
    latest = [db.fire("idle") for _ in range(3)][-1]
    for firing in [db.fire(name) for name in ("removed", "busy", "busy")] + [latest]:
        db.outcome(firing)
    db.rows("SELECT scheduler.remove_job('removed')")
    wait_for(lambda: count(db, "failed") == 6)
    assert daemon.stop() == 0
    # More than one batch of them, on either side of the default of 30 days.
    db.rows("UPDATE scheduler.finished SET ended_at = now() - interval '31 days'")
    db.rows(
        "INSERT INTO scheduler.finished (id, job_name, action, job_version, manual, status,"
        " scheduled_for, ended_at) SELECT nextval('scheduler.firing_id'), 'busy', 'a', 1, false,"
        " 'succeeded', now(), now() - interval '1 day' * CASE WHEN n > 2500 THEN 29 ELSE 31 END"
        " FROM generate_series(1, 2505) n"
    )
    daemon = start(db)
    wait_for(lambda: db.value("SELECT count(*) FROM scheduler.firings") <= 6)
    assert [f.id for f in db.firings("idle")] == [latest] and len(db.firings("busy")) == 5
    assert daemon.stop() == 0

    start(db, SCHEDULER_RETENTION="1s")
    db.put_sql("slow", AT_THE_GATE)
    with gate(db):
        slow = db.fire("slow")
        newer = db.outcome(db.fire("idle")).id
        newest = db.outcome(db.fire("idle")).id
        wait_for(lambda: not db.firing(latest) and not db.firing(newer))
        assert db.firing(newest) and db.firing(slow).status == "running"
        assert len(db.firings("busy")) == 1


def test_a_daemon_that_is_given_no_retention_uses_the_stored_one(db, start):
    keeper = start(db, SCHEDULER_RETENTION="400d")
    expired, kept, _ = (db.once("no_such_action", {}).id for _ in range(3))
    assert keeper.stop() == 0
    age = "UPDATE scheduler.finished SET ended_at = now() - %s::interval WHERE id = %s"
    db.rows(age, "401 days", expired)
    db.rows(age, "399 days", kept)
    plain = start(db)
    wait_for(lambda: not db.firing(expired))
    assert plain.stop() == 0 and db.firing(kept)
    start(db, SCHEDULER_RETENTION="30d")
    wait_for(lambda: not db.firing(kept))
