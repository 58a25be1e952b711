"""A tenant's limit on blocking actions, and its neighbours meanwhile."""

from time import sleep

import pytest

from tests.support.servers import wait_for
from tests.support.staging import prompt, soon
from tests.support.tenants import log_in, new_role, put_tenant

HANDLER = """
import os, time
ACTION = "hold"
def run(firing):
    time.sleep(firing.payload.get("seconds", 0))
    while not os.path.exists(firing.payload.get("until", "/")):
        time.sleep(0.01)
    return f"{firing.tenant} {firing.allowed}"
"""
HOLD = {"hold": {}}
MOST_AT_ONCE = """
SELECT max((SELECT count(*) FROM scheduler.firings b WHERE b.tenant = a.tenant
            AND b.started_at <= a.started_at AND b.ended_at > a.started_at))
FROM scheduler.firings a WHERE tenant = %s"""


@pytest.fixture
def daemon(db, start, tmp_path):
    (tmp_path / "hold.py").write_text(HANDLER)
    return lambda **settings: start(db, SCHEDULER_HANDLERS=tmp_path / "hold.py", **settings)


def count(db, status, tenant="t"):
    query = "SELECT count(*) FROM scheduler.firings WHERE status = %s AND tenant = %s"
    return db.value(query, status, tenant)


def test_a_handler_is_told_the_tenant_and_narrowing_takes_effect_at_once(db, daemon):
    put_tenant(db, "t", {"hold": {"a": [1]}})
    daemon()
    assert db.once("hold", {}, name="t/j").detail == "t {'a': [1]}"
    assert db.once("hold", {}, name="u/j").detail == "None None"
    put_tenant(db, "t", {})
    record = db.outcome(db.fire("t/j"))
    assert (record.status, record.started_at, record.tenant) == ("failed", None, "t")
    assert "tenant 't' may not use 'hold'" in record.error


def test_it_holds_across_daemons_and_every_occurrence_fires_once(db, daemon):
    daemon(), daemon(), daemon()
    limits = {"t": 3, "u": 1}
    with db.conn.transaction():
        _, at = soon(db)
        for tenant, limit in limits.items():
            put_tenant(db, tenant, HOLD, max_running=limit)
            for n in range(40):
                db.put(f"{tenant}/{n}", "hold", {"seconds": 0.02}, at, overlap=True)
                if n % 4 == 0:
                    db.fire(f"{tenant}/{n}")
    wait_for(lambda: all(count(db, "succeeded", tenant) == 50 for tenant in limits))
    assert db.value("SELECT count(DISTINCT (job_name, manual)) = count(*) FROM scheduler.firings")
    assert {tenant: db.value(MOST_AT_ONCE, tenant) for tenant in limits} == limits


def test_a_full_tenant_holds_up_nobody_and_the_loop_rests(db, daemon, tmp_path):
    put_tenant(db, "t", HOLD | {"nats_publish": {}}, max_running=2)
    put_tenant(db, "u", HOLD)
    daemon(SCHEDULER_WORKERS=4)
    db.rows(
        "SELECT scheduler.put_job('t/' || n, %s, 'hold', jsonb_build_object('until', %s::text))"
        " FROM generate_series(1, 500) n",
        *(soon(db, 3)[1], str(tmp_path / "open")),
    )
    wait_for(lambda: count(db, "running") == 2)
    assert db.once("hold", {}, name="u/j").status == "succeeded"
    assert db.once("nats_publish", {}, name="t/message").status == "failed"
    assert (
        db.outcome(db.fire(db.value("SELECT min(job_name) FROM scheduler.running")), 30).status
        == "skipped"
    )
    beats = set()
    for _ in range(20):
        beats.add(db.value("SELECT seen_at FROM scheduler.daemons"))
        sleep(0.02)
    assert len(beats) < 10 and count(db, "running") == 2
    put_tenant(db, "t", HOLD, max_running=3)
    wait_for(lambda: count(db, "running") == 3)
    (tmp_path / "open").touch()
    wait_for(lambda: count(db, "succeeded") == 500)


def test_a_members_open_transaction_holds_up_no_other_tenant_nor_a_thaw(db, daemon):
    for tenant in "tu":
        put_tenant(db, tenant, HOLD)
        db.put(f"{tenant}/j", "hold", {}, "@every 1s")
    db.put("t/once", "hold", {})
    daemon()
    db.rows("SET lock_timeout = '10s'")
    with log_in(db, new_role(db, "t", "manage", tenant="t")) as member:
        db.rows("SELECT scheduler.freeze()")
        instant, at = soon(db)
        db.put("t/once", "hold", {}, at)
        wait_for(lambda: db.status("t/once").next_at == instant)
        with member.transaction(force_rollback=True):
            member.execute(
                "SELECT scheduler.put_job('new', '@daily', 'hold'), scheduler.fire('j'),"
                " scheduler.cancel('j'), scheduler.pause('j'), scheduler.remove_job('once');"
                "SELECT FROM scheduler.overview, scheduler.firings, scheduler.tenants"
            )
            wait_for(lambda: db.value("SELECT clock_timestamp() > %s", instant))
            db.rows("SELECT scheduler.thaw()")
            put_tenant(db, "t", HOLD, max_running=1)
            put_tenant(db, "v", HOLD)
            db.put("u/new", "hold", {})
            before = count(db, "succeeded", "u")
            wait_for(lambda: count(db, "succeeded", "u") > before + 1)
    prompt(db)
    assert wait_for(lambda: db.firings("t/once"))[0].status == "skipped"


def test_cancelling_again_gives_the_daemons_no_more_to_read(db, daemon, tmp_path):
    put_tenant(db, "t", HOLD)
    db.put("t/j", "hold", {"until": str(tmp_path / "never")})
    daemon()
    db.fire("t/j")
    wait_for(lambda: count(db, "running"))
    with db.conn.transaction():
        assert [db.value("SELECT scheduler.cancel('t/j')") for _ in range(3)] == [1, 1, 1]
        assert db.value("SELECT count(*) FROM scheduler.cancellation") == 1
