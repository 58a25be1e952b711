"""An occurrence is claimed a moment ahead, and nobody can tell but by its punctuality."""

import time
from datetime import datetime, timedelta

import pytest

from sql.clock import Clock, Intervals
from tests.support.database import NEVER
from tests.support.proxy import Proxy
from tests.support.servers import wait_for
from tests.support.staging import AT_THE_GATE, blocked, gate, now, soon, transaction
from tests.support.tenants import new_role, put_tenant

SECONDLY = "@every 1s"
LONGEST_LEAD = "import sql.clock; sql.clock._LEAD_FOR_WORK = 0.1"
END_THE_ACTIONS_SESSIONS = """
DO $$ BEGIN LOOP
    PERFORM pg_stat_clear_snapshot();
    PERFORM pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND application_name ~ '^scheduler(: |.* queue$)';
    EXIT WHEN NOT FOUND;
END LOOP; END $$"""
JUST_BEFORE_A_SECOND = "pg_sleep_until(date_trunc('second', clock_timestamp()) + '1.98 s')"
SPY = """
CREATE TABLE claim (ahead boolean, started_on_time boolean);
CREATE FUNCTION spy() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO public.claim
    VALUES (clock_timestamp() < new.scheduled_for, new.started_at >= new.scheduled_for);
    RETURN NULL;
END $$;
CREATE TRIGGER spy AFTER INSERT ON scheduler.running FOR EACH ROW EXECUTE FUNCTION spy()"""
SKIP_SPY = """
CREATE TABLE skip (on_time boolean);
CREATE FUNCTION spy() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO public.skip SELECT now() >= greatest(new.scheduled_for, min(started_at))
    FROM scheduler.running WHERE job_name = new.job_name;
    RETURN NULL;
END $$;
CREATE TRIGGER spy AFTER INSERT ON scheduler.finished
FOR EACH ROW WHEN (new.error LIKE '%still running') EXECUTE FUNCTION spy()"""


def sleep_until(conn, instant, less):
    conn.execute("SELECT pg_sleep_until(%s)", [instant - timedelta(seconds=less)])


def disturbed(db, define, disturb):
    """The record of a firing that was disturbed between its claim and its instant.

    A busy machine may miss that moment, so it is tried until it has been hit.
    """

    def attempt():
        instant, at = soon(db)
        name = define(at)
        sleep_until(db.conn, instant, less=0.05)
        claimed = [each for each in db.firings(name) if each.scheduled_for == instant]
        if claimed:
            disturb(name)
        in_time = now(db) < instant
        sleep_until(db.conn, instant, less=0)
        return claimed and in_time and db.outcome(claimed[0].id)

    return wait_for(attempt, 120)


def test_no_action_is_early(db, start, nats, client):
    """Only the database is far, so a message that did not wait would be well ahead."""
    db.rows(SPY)
    db.rows("CREATE TABLE effect (on_time boolean)")
    on_time = "clock_timestamp() >= current_setting('scheduler.scheduled_for')::timestamptz"
    db.put_sql("statement", f"INSERT INTO effect SELECT {on_time}", SECONDLY)
    db.put("message", "nats_publish", {"subject": "tick"}, SECONDLY)
    db.put("doomed", "nats_publish", {"subject": "no subject"}, SECONDLY)
    lateness = []

    def hear(message):
        due = datetime.fromisoformat(message.headers["Scheduler-Scheduled-For"])
        lateness.append(time.time() - due.timestamp())

    client.respond("tick", hear)
    with Proxy(db.postgres.port, delay=0.01) as proxy:
        start(db, proxy.url(db.url), NATS_URL=nats.url)
        wait_for(lambda: db.value("SELECT count(*) FROM claim WHERE ahead") >= 9, 120)
        wait_for(lambda: db.firings("statement", "succeeded") and lateness)
    assert min(lateness) >= 0
    assert db.value("SELECT bool_and(on_time) FROM effect")
    assert db.value("SELECT bool_and(started_on_time) FROM claim")
    early = "SELECT * FROM scheduler.firings WHERE least(started_at, ended_at) < scheduled_for"
    assert not db.rows(early)


@pytest.mark.parametrize(
    "change",
    [
        "pause('job')",
        "remove_job('job')",
        f"put_job('job', '{NEVER}', 'execute_sql', '{{}}')",
    ],
)
def test_a_change_takes_effect_after_what_was_claimed_ahead(db, change):
    db.put_sql("job", "SELECT 1")
    db.rows(
        f"""DO $$ DECLARE instant timestamptz := clock_timestamp() + '90 ms'; BEGIN
            UPDATE scheduler.job SET last_claimed = instant;
            PERFORM scheduler.{change};
            ASSERT clock_timestamp() >= instant;
        END $$"""
    )
    assert db.value("SELECT max(version) FROM scheduler.job_versions") == 2


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
@pytest.mark.parametrize(
    "change", ["freeze()", "put_group('group', 1)", "put_tenant('team', '{}', max_running => 1)"]
)
def test_so_does_a_change_for_many_jobs(db, change, isolation):
    """Even of claims that its snapshot cannot see."""
    put_tenant(db, "team", {})
    db.rows("SELECT scheduler.put_group('group', 2)")
    db.rows(f"SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL {isolation}")
    db.rows(
        f"""DO $$ DECLARE instant timestamptz := date_trunc('second', now()) + '2 s'; BEGIN
            PERFORM pg_sleep_until(instant - interval '90 ms');
            PERFORM scheduler.{change};
            ASSERT clock_timestamp() >= instant;
        END $$"""
    )


@pytest.mark.parametrize("in_open_transaction", [False, True])
def test_nothing_due_after_a_tenant_was_narrowed_is_allowed(db, start, in_open_transaction):
    db.rows(SPY)
    put_tenant(db, "team", {"send_mq_message": {"queues": ["work"]}})
    db.rows("SELECT scheduler_mq.create_queue('work')")
    message = {"queue": "work", "message_type": "tick", "body": ""}
    db.put("team/job", "send_mq_message", message, SECONDLY)
    steps = [JUST_BEFORE_A_SECOND, "scheduler.put_tenant('team', '{}')"]
    with Proxy(db.postgres.port, delay=0.01) as proxy:
        start(db, proxy.url(db.url))
        wait_for(lambda: db.value("SELECT count(*) FROM claim WHERE ahead") >= 2, 120)
        with db.conn.transaction():
            for step in reversed(steps) if in_open_transaction else steps:
                db.rows(f"SELECT {step}")
        narrowed_by = db.value("SELECT clock_timestamp()")
        wait_for(lambda: db.firings("team/job", "failed"))
    assert max(each.scheduled_for for each in db.firings("team/job", "succeeded")) <= narrowed_by


def test_a_skip_is_judged_only_while_the_other_firing_is_at_work(db, start):
    """One job never ends. The other is fired by hand just after each claim of its own."""
    db.rows(SKIP_SPY)
    db.put_sql("endless", AT_THE_GATE, SECONDLY)
    db.put_sql("brief", "SELECT 1", SECONDLY)
    with gate(db), Proxy(db.postgres.port, delay=0.015) as proxy:
        start(db, proxy.url(db.url))
        wait_for(lambda: blocked(db))
        for _ in range(4):
            db.rows("SELECT pg_sleep_until(date_trunc('second', now()) + '1.94 s')")
            db.fire("brief")
        wait_for(lambda: len(db.firings("endless", "skipped")) > 3)
    assert db.value("SELECT bool_and(on_time) FROM skip")


def test_nor_is_an_overdue_job_skipped_before_its_next_instant(db, start):
    """A lock keeps it from being claimed until just before a second, while it is still running."""
    db.rows(SKIP_SPY)
    db.put_sql("endless", AT_THE_GATE, SECONDLY)
    db.put_sql("waking", "SELECT 1", SECONDLY)
    with gate(db):
        start(db, first=LONGEST_LEAD)
        wait_for(lambda: blocked(db))
        for _ in range(2):
            instant, _ = soon(db)
            with transaction(db) as conn:
                conn.execute("SELECT FROM scheduler.job WHERE name = 'endless' FOR UPDATE")
                sleep_until(conn, instant, less=0.11)
        wait_for(lambda: instant <= max(each.scheduled_for for each in db.firings("endless")))
    assert db.value("SELECT bool_and(on_time) FROM skip")


def test_cancel_spares_what_is_not_yet_due(db, start):
    def define(at):
        db.put_sql("job", "SELECT 1", at)
        return "job"

    start(db, first=LONGEST_LEAD)
    record = disturbed(db, define, lambda name: db.rows("SELECT scheduler.cancel(%s)", name))
    assert record.status == "succeeded"


@pytest.mark.parametrize(
    ("action", "payload"),
    [
        ("execute_sql", {"statement": "SELECT 1"}),
        ("send_mq_message", {"queue": "work", "message_type": "tick", "body": ""}),
    ],
)
def test_a_session_that_ends_before_the_instant_is_replaced(db, start, action, payload):
    def define(at):
        db.put("job", action, payload, at)
        return "job"

    db.rows("SELECT scheduler_mq.create_queue('work')")
    start(db, first=LONGEST_LEAD)
    # On a busy machine the session may end while it is being set up, and nothing is sent.
    records = (disturbed(db, define, lambda _: db.rows(END_THE_ACTIONS_SESSIONS)) for _ in range(9))
    assert next(each.status for each in records if each.status != "failed") == "succeeded"


def test_consent_to_a_role_counts_as_it_is_at_the_instant(db, start):
    role = new_role(db, "app")
    put_tenant(db, "team", {"execute_sql": {"role": role}})

    def define(at):
        db.postgres.admin(f"GRANT {role} TO {db.name}")
        db.put_sql("team/job", "SELECT 1", at)
        return "team/job"

    start(db, first=LONGEST_LEAD)
    record = disturbed(db, define, lambda _: db.postgres.admin(f"REVOKE {role} FROM {db.name}"))
    assert record.status == "failed" and "not a member" in record.error


def test_a_change_does_not_wait_for_a_clock_that_was_put_back(db):
    db.put_sql("job", "SELECT 1")
    db.rows(
        "UPDATE scheduler.job SET last_claimed = now() + '1 day'; SET statement_timeout = '20s'"
    )
    db.rows("SELECT scheduler.pause('job')")
    assert db.status("job").state == "paused"


def test_nor_does_a_firing():
    clock = Clock(Intervals())
    clock.cycle_took(60)
    clock.beaten(time.monotonic(), first_reading=5000, last_reading=1000)
    assert clock.surely_passed(5000) <= time.monotonic() + 0.1
