"""Jobs that take turns."""

from datetime import timedelta

import pytest
from psycopg import errors

from tests.faults.watch import SHORT
from tests.sql.test_trouble import claim, finish
from tests.support.command import scheduler
from tests.support.nats_client import NatsClient
from tests.support.proxy import Proxy
from tests.support.servers import wait_for
from tests.support.staging import (
    AT_THE_GATE,
    blocked,
    first_outcome,
    gate,
    prompt,
    soon,
    transaction,
    until_state,
)
from tests.support.tenants import log_in, new_role, put_tenant

MOST_AT_ONCE = """
SELECT max((SELECT count(*) FROM scheduler.firings b
            WHERE b.started_at <= a.started_at AND b.ended_at > a.started_at))
FROM scheduler.firings a"""
IGNORES_CANCEL = f"""DO $$ BEGIN LOOP BEGIN EXECUTE '{AT_THE_GATE}'; RETURN;
    EXCEPTION WHEN query_canceled THEN END; END LOOP; END $$"""


def count(db, status):
    return db.value("SELECT count(*) FROM scheduler.firings WHERE status = %s", status)


def hold_the_place(db, statement=AT_THE_GATE, **fields):
    db.put_sql("holder", statement, concurrency_group="g", **fields)
    firing = db.fire("holder")
    wait_for(lambda: db.firing(firing))
    return firing


def test_the_limit_holds_across_daemons_and_action_types(db, start, nats):
    for _ in range(3):
        start(db, NATS_URL=nats.url)
    db.rows("SELECT scheduler.put_group('g', 3), scheduler_mq.create_queue('q')")
    kinds = [
        ("execute_sql", {"statement": "SELECT pg_sleep(0.03)"}),
        ("send_mq_message", {"queue": "q", "message_type": "t", "body": ""}),
        ("nats_publish", {"subject": "s"}),
    ]
    with NatsClient(nats), db.conn.transaction():
        _, at = soon(db)
        for n in range(120):
            db.put(f"j{n}", *kinds[n % 3], at, concurrency_group="g")
    wait_for(lambda: count(db, "succeeded") == 120)
    assert db.value("SELECT count(DISTINCT job_name) FROM scheduler.firings") == 120
    assert db.value(MOST_AT_ONCE) == 3


def test_they_wait_oldest_first_with_no_record_no_timeout_and_not_overdue(db, start):
    start(db)
    with gate(db):
        hold_the_place(db)
        instant, _ = soon(db)
        for late, name in enumerate("ca"):
            at = f"@at {(instant + timedelta(seconds=late)).isoformat()}"
            db.put_sql(name, "SELECT 1", at, concurrency_group="g", timeout=0.9)
        until_state(db, "a", "waiting")
        db.put_sql("b", "SELECT 1", concurrency_group="g")
        db.fire("b")
        until_state(db, "b", "waiting")
        assert (db.status("c").state, db.status("c").waiting_from) == ("waiting", None)
        assert db.rows("SELECT job_name FROM scheduler.firings") == [("holder",)]
        assert db.rows("TABLE scheduler.groups") == [("g", 1, 4, 1, None)]
        assert scheduler(db, "check", "--overdue", "1ms").returncode == 0
    wait_for(lambda: count(db, "succeeded") == 4)
    order = db.rows("SELECT job_name FROM scheduler.firings ORDER BY started_at")
    assert [row.job_name for row in order] == ["holder", "c", "a", "b"]


def test_one_that_waits_past_its_grace_is_skipped_then_and_not_later(db, start):
    start(db)
    with gate(db):
        hold_the_place(db)
        db.put_sql("patient", "SELECT 1", soon(db)[1], concurrency_group="g")
        db.put_sql("scheduled", "SELECT 1", soon(db)[1], concurrency_group="g", grace=0.5)
        db.put_sql("manual", "SELECT 1", concurrency_group="g", grace=0.5)
        for record in db.outcome(db.fire("manual")), first_outcome(db, "scheduled"):
            assert (record.status, record.error[:6]) == ("skipped", "grace:")
        assert db.firings("patient") == []
    assert first_outcome(db, "patient").status == "succeeded"


def test_an_edit_of_the_limit_or_of_the_job_takes_effect_at_once(db, start):
    start(db)
    with gate(db):
        hold_the_place(db)
        for name in "abc":
            db.put_sql(name, AT_THE_GATE, concurrency_group="g")
            db.fire(name)
        db.rows("SELECT scheduler.put_group('g', 2)")
        wait_for(lambda: db.firings("a"))
        db.rows("SELECT scheduler.put_group('g', 1)")
        assert db.value("SELECT scheduler.cancel('a')") == 1
        first_outcome(db, "a")
        db.put_sql("c", AT_THE_GATE)
        wait_for(lambda: db.firings("c"))
        assert db.firings("b") == []
    assert first_outcome(db, "b").status == "succeeded"


def test_a_place_that_comes_free_during_a_claim_goes_to_the_oldest(db, start):
    with Proxy(db.postgres.port) as proxy, gate(db):
        start(db, proxy.url(db.url))
        hold_the_place(db)
        for name in ("oldest", "newcomer"):
            db.put_sql(name, AT_THE_GATE, concurrency_group="g")
        db.fire("oldest")
        wait_for(lambda: db.value("SELECT line = scheduler.group_line('g') FROM scheduler.request"))
        with transaction(db) as editor:
            editor.execute("SELECT scheduler.put_group('g', 2)")
            second_round_trip = proxy.trap(b"take_places")
            db.fire("newcomer")
            wait_for(second_round_trip.caught.is_set)
        second_round_trip.release()
        wait_for(lambda: count(db, "running") == 2)
        assert db.firings("oldest") and not db.firings("newcomer")


def test_an_unknown_firing_that_is_still_at_work_keeps_its_place(db, start):
    start(db)
    db.put_sql("next", "SELECT 1", concurrency_group="g")
    with gate(db):
        assert db.outcome(hold_the_place(db, IGNORES_CANCEL, timeout=1)).status == "unknown"
        waiting = db.fire("next")
        prompt(db)
        until_state(db, "next", "waiting")
        assert db.firing(waiting) is None
    assert db.outcome(waiting).status == "succeeded"


def test_a_killed_daemons_place_is_freed_with_its_record(db, start):
    doomed = start(db, silence=SHORT)
    db.put_sql("next", "SELECT 1", concurrency_group="g")
    with gate(db):
        holder = hold_the_place(db)
        start(db, silence=SHORT)
        waiting = db.fire("next")
        doomed.process.kill()
        record = db.outcome(waiting)
    assert (db.firing(holder).status, record.status) == ("unknown", "succeeded")
    assert record.started_at >= db.firing(holder).ended_at


def test_a_statement_that_lost_its_connection_is_ended_before_its_place_is_given_away(db, start):
    deaf = f"SET client_connection_check_interval = 0; {AT_THE_GATE}"
    db.put_sql("next", "SELECT 1", concurrency_group="g")
    with Proxy(db.postgres.port) as proxy, gate(db):
        start(db, proxy.url(db.url))
        holder = hold_the_place(db, deaf)
        wait_for(lambda: blocked(db))
        waiting = db.fire("next")
        until_state(db, "next", "waiting")
        proxy.cut()
        assert (db.outcome(holder).status, db.outcome(waiting).status) == ("unknown", "succeeded")
        wait_for(lambda: not blocked(db), 5)


def test_a_job_does_not_inherit_a_place_that_another_daemon_is_giving_away(db):
    db.put_sql("j", "SELECT 1", concurrency_group="g")
    db.rows("UPDATE scheduler.job SET pending = false, next_at = now()")
    claim(db, 1, "j")
    db.rows("UPDATE scheduler.running SET places = ARRAY[scheduler.group_line('g')]")
    with transaction(db) as other:
        finish(other, 1, "succeeded")
        other.execute("SELECT scheduler.lock_places(scheduler.group_line('g'))")
        db.rows(
            "SELECT scheduler.take_places(json_agg(json_build_object("
            "'jobs', ARRAY[ctid]::text, 'occurrence', extract(epoch FROM next_at))), '{}', '{}')"
            " FROM scheduler.job"
        )
    assert db.status("j").state == "waiting"


def test_a_tenants_groups_are_its_own(db, start):
    put_tenant(db, "t", {"any": {}})
    start(db)
    with gate(db), log_in(db, new_role(db, "t", "manage", tenant="t")) as member:
        hold_the_place(db)
        member.execute("SELECT scheduler.put_job('j', '@yearly', 'any', concurrency_group => 'g')")
        assert db.put("t/j", "any", {}, "@yearly", concurrency_group="t/g") == 1
        assert db.outcome(db.fire("t/j")).status == "failed"
        member.execute("SELECT scheduler.put_group('g', 5)")
        assert member.execute("TABLE scheduler.groups").fetchall() == [("t/g", 5, 1, 0, "t")]
    assert db.value("SELECT max_running FROM scheduler.groups WHERE name = 'g'") == 1


def test_bad_groups_are_refused(db):
    for name, size in (("a/b", 1), ("", 1), ("a\t", 1), (None, 1), ("g", 0), ("g", None)):
        with pytest.raises(errors.InvalidParameterValue, match=r"name: |max_running: "):
            db.rows("SELECT scheduler.put_group(%s, %s)", name, size)
    with pytest.raises(errors.InvalidParameterValue, match="concurrency_group: "):
        db.put_sql("j", "SELECT 1", concurrency_group="a/b")
