"""Making tenants, their names and limits, and what an earlier one leaves."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from psycopg import errors

from sql import connect
from tests.support.servers import wait_for
from tests.support.staging import blocked, transaction
from tests.support.tenants import grant, log_in, new_role, put_tenant

ANY = {"any": {}}
PUT = "SELECT scheduler.put_job(%s, '@yearly', 'any')"


def names(conn, view="jobs"):
    return [row.name for row in conn.execute(f"SELECT name FROM scheduler.{view} ORDER BY 1")]


def test_a_tenant_is_made_replaced_and_removed(db):
    assert put_tenant(db, "billing", ANY) is True
    assert put_tenant(db, "billing", {"other": {"a": 1}}, max_running=2) is False
    [tenant] = db.rows("TABLE scheduler.tenants")
    assert tenant[:5] == ("billing", {"other": {"a": 1}}, 10_000, 2, 0)
    db.put("billing/j", "other", {})
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match="still has jobs: 1"):
        db.rows("SELECT scheduler.remove_tenant('billing')")
    db.rows("SELECT scheduler.remove_job('billing/j')")
    db.rows("SELECT scheduler.remove_tenant('billing')")
    assert db.rows("TABLE scheduler.tenants") == []
    assert db.rows("SELECT tenant FROM scheduler.job_versions") == [("billing",)] * 2
    with pytest.raises(errors.UndefinedObject, match="no tenant named"):
        db.rows("SELECT scheduler.remove_tenant('billing')")


def test_bad_input_names_its_cause(db):
    for name in ("", "Billing", "-a", "a/b", "a" * 64, "é", "a\n", None):
        with pytest.raises(errors.InvalidParameterValue, match="name: use 1 to 63"):
            put_tenant(db, name, ANY)
    for allow in ([], None, {"any": 1}, {"any": None}, {"any": [{}]}, {"any": {"a": "x" * 70_000}}):
        with pytest.raises(errors.InvalidParameterValue, match="allow: "):
            put_tenant(db, "t", allow)
    for limit, value in (("max_jobs", -1), ("max_running", 0), ("max_running", None)):
        with pytest.raises(errors.InvalidParameterValue, match=limit):
            put_tenant(db, "t", ANY, **{limit: value})
    put_tenant(db, "a" * 63, ANY)
    with pytest.raises(errors.InvalidParameterValue, match="may not use 'execute_sql'"):
        db.put_sql("a" * 63 + "/j", "SELECT 1")
    with pytest.raises(errors.InvalidParameterValue, match="tenant's name and the slash count"):
        db.put("a" * 63 + "/" + "j" * 137, "any", {})


def test_two_teams_each_have_a_cleanup(db):
    db.put("cleanup", "any", {})
    for team in "ab":
        put_tenant(db, team, {"execute_sql": {}})
        with log_in(db, new_role(db, team, "manage", tenant=team)) as member:
            member.execute("SELECT scheduler.schedule('cleanup', '@daily', 'SELECT 1')")
            member.execute("SELECT scheduler.pause('cleanup'), scheduler.fire('cleanup')")
            assert names(member) == [f"{team}/cleanup"]
    assert db.rows("SELECT name, tenant, active FROM scheduler.jobs ORDER BY 1") == [
        ("a/cleanup", "a", False),
        ("b/cleanup", "b", False),
        ("cleanup", None, True),
    ]
    grant(db, f"{db.name}_a", "read", tenant="b")
    with log_in(db, f"{db.name}_a") as member:
        assert names(member) == ["a/cleanup", "b/cleanup"]
        with pytest.raises(errors.InsufficientPrivilege, match="TENANT/NAME"):
            member.execute(PUT, ["cleanup"])
        with pytest.raises(errors.InsufficientPrivilege, match="may only read"):
            member.execute("SELECT scheduler.resume('b/cleanup')")
        member.execute("SELECT scheduler.resume('a/cleanup')")


def test_no_tenant_is_made_over_a_job_even_one_that_is_being_defined(db):
    db.put("ab/j", "any", {})
    db.put("a", "any", {})
    with ThreadPoolExecutor() as pool, connect(db.url) as other:
        with transaction(db) as conn:
            conn.execute(PUT, ["a/j"])
            making = pool.submit(other.execute, "SELECT scheduler.put_tenant('a', '{}')")
            wait_for(lambda: blocked(db))
        with pytest.raises(errors.ObjectNotInPrerequisiteState, match="'a/j' is outside"):
            making.result()
    db.rows("SELECT scheduler.remove_job('a/j')")
    assert put_tenant(db, "a", ANY)


def test_max_jobs_holds_against_racing_writers_and_counts_removals(db):
    put_tenant(db, "t", ANY, max_jobs=20)

    def fill(writer):
        with connect(db.url) as conn:
            for n in range(10):
                with suppress(errors.InvalidParameterValue):
                    conn.execute(PUT, [f"t/{writer}-{n}"])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, range(4)))
    assert db.value("SELECT jobs FROM scheduler.tenants") == 20
    first = names(db.conn)[0]
    db.put(first, "any", {"an edit": "is no new job"})
    db.rows("SELECT scheduler.remove_job(%s)", first)
    db.rows(PUT, "t/in-its-place")
    with pytest.raises(errors.InvalidParameterValue, match="max_jobs of 20"):
        db.rows(PUT, "t/one-more")


@pytest.mark.parametrize("earlier_tenant", [True, False])
def test_a_tenant_sees_nothing_that_its_name_had_before(db, start, earlier_tenant):
    role = new_role(db, "old")
    if earlier_tenant:
        put_tenant(db, "t", ANY)
        grant(db, role, "manage", tenant="t")
        old_key = db.value("SELECT scheduler.tenant_key_for('t')")
    start(db)
    assert db.once("any", {"secret": 1}, name="t/j").status == "failed"
    db.rows("UPDATE scheduler.finished SET status = 'succeeded'")
    db.outcome(db.fire("t/j"))
    db.rows("SELECT scheduler.remove_job('t/j')")
    if earlier_tenant:
        db.rows("SELECT scheduler.remove_tenant('t')")
    put_tenant(db, "t", ANY)
    if earlier_tenant:
        assert db.value("SELECT scheduler.tenant_key_for('t')") != old_key
    with log_in(db, role) as old, pytest.raises(errors.InsufficientPrivilege):
        names(old)
    with log_in(db, new_role(db, "new", "manage", tenant="t")) as member:
        member.execute(PUT, ["j"])
        for source in ("firings", "troubled_jobs", "latest_firings()", "last_error('j')"):
            assert member.execute(f"SELECT * FROM scheduler.{source}").fetchall() == []
        assert names(member, "job_versions") == ["t/j"]
        status = "SELECT last_status, last_at, last_success_at FROM scheduler.job_status"
        assert member.execute(status).fetchone() == (None, None, None)
        db.outcome(db.fire("t/j"))
        assert member.execute(status).fetchone()[::2] == ("failed", None)


def test_a_tenants_waiting_requests_are_bounded(db):
    flood = "SELECT count(scheduler.fire(%s)) FROM generate_series(1, %s)"
    for tenant in ("a", "a-b"):
        put_tenant(db, tenant, ANY)
    for name in ("a/j", "a/k", "a-b/j", "a"):
        db.put(name, "any", {})
    db.rows(flood, "a", 1001)
    db.rows(flood, "a-b/j", 1000)
    with log_in(db, new_role(db, "a", "manage", tenant="a")) as member:
        member.execute(flood, ["j", 1000])
        member.execute(flood, ["k", 1])
        for name in "jk":
            with pytest.raises(errors.ObjectNotInPrerequisiteState, match="1000 or more manual"):
                member.execute(flood, [name, 1])
        member.execute("SELECT scheduler.cancel('j')")
        member.execute(flood, ["k", 2])


def test_a_job_needs_a_name_after_its_tenants(db):
    put_tenant(db, "billing", {"any": {}})
    with pytest.raises(errors.InvalidParameterValue, match="nothing after the tenant"):
        db.put("billing/", "any", {})
