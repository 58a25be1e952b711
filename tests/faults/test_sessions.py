"""Which sessions are a silent daemon's, whatever they or others call themselves."""

from contextlib import ExitStack

import pytest

from sql import connect
from tests.faults.harm import PgBouncer, frozen
from tests.faults.watch import SHORT, daemons, id_of, sleepers
from tests.support.roles import backends_of, tenant_with_role
from tests.support.servers import wait_for
from tests.support.staging import AT_THE_GATE, blocked, gate

SLEEP = "SELECT pg_sleep(600)"
ASLEEP = "wait_event = 'PgSleep'"


def under_way(db, name, statement):
    """Its firing, once the statement waits for the gate or sleeps."""
    db.put_sql(name, statement)
    firing = db.fire(name)
    waiting = (
        "SELECT 1 FROM pg_stat_activity WHERE pid = %s AND wait_event IN ('PgSleep', 'advisory')"
    )
    detail = wait_for(lambda: (record := db.firing(firing)) and record.detail)
    wait_for(lambda: db.postgres.admin(waiting, [int(detail.splitlines()[0].rpartition(" ")[2])]))
    return firing


def in_the_background(conn, statement):
    conn.pgconn.send_query(statement.encode())


def test_a_session_with_a_dead_daemons_name_neither_keeps_it_alive_nor_is_ended(db, start):
    victim = start(db, silence=SHORT)
    name = f"scheduler {id_of(db, victim)}"
    firing = under_way(db, "job", SLEEP)
    with ExitStack() as stack:
        busy = connect(db.url, f"{name} job")
        stack.callback(busy.close)
        idle = stack.enter_context(connect(db.url, f"{name} loop"))
        in_the_background(busy, SLEEP)
        victim.process.kill()
        wait_for(lambda: not daemons(db), SHORT * 3)
        start(db, silence=SHORT)
        assert db.outcome(firing).status == "unknown"
        assert idle.execute("SELECT 1").fetchone() and sleepers(db) == 1


def test_a_process_that_got_the_id_of_a_dead_daemons_is_left_alone(db, start):
    victim = start(db, silence=SHORT)
    firing = under_way(db, "job", SLEEP)
    victim.process.kill()
    wait_for(lambda: not daemons(db))
    with connect(db.url, "test") as innocent:
        reuse = (
            "UPDATE scheduler.daemon SET backends = jsonb_set(backends, '{0,pid}', to_jsonb(%s))"
        )
        db.rows(reuse, innocent.info.backend_pid)
        start(db, silence=SHORT)
        assert db.outcome(firing).status == "unknown"
        assert innocent.execute("SELECT 1").fetchone()


@pytest.mark.parametrize("daemons_role", ["INHERIT", "NOINHERIT"])
def test_a_killed_daemons_tenant_cannot_keep_its_statement_running(db, start, daemons_role):
    db.postgres.admin(f"ALTER ROLE {db.name} {daemons_role}")
    role = tenant_with_role(db, "a")
    victim = start(db, silence=SHORT)
    hide = "SET client_connection_check_interval = 0; SET application_name = 'x'"
    firings = under_way(db, "a/job", [hide, SLEEP]), under_way(db, "job", SLEEP)
    victim.process.kill()
    start(db, silence=SHORT)
    assert [db.outcome(firing).status for firing in firings] == ["unknown"] * 2
    assert not backends_of(db, role)


def test_a_hung_daemons_statement_keeps_open_only_its_own_tenants_firings(db, start):
    db.postgres.admin(f"ALTER ROLE {db.name} NOINHERIT")
    roles = {name: tenant_with_role(db, name) for name in ("busy", "idle", "left")}
    roles["super"] = tenant_with_role(db, "super", "SUPERUSER")
    hung = start(db, silence=SHORT)
    busy = under_way(db, "busy/job", f"SET application_name = 'x'; {SLEEP}")
    with ExitStack() as hang:
        with gate(db):
            names = "job", "idle/job", "super/job", "left/job"
            *done, unseen = [under_way(db, name, ["BEGIN", AT_THE_GATE, "END"]) for name in names]
            hang.enter_context(frozen(hung.process.pid))
        db.postgres.admin(f"REVOKE {roles['left']} FROM {db.name}")
        other = start(db, silence=SHORT)
        assert [db.outcome(firing).status for firing in done] == ["unknown"] * 3
        wait_for(lambda: not backends_of(db, roles["idle"]) + backends_of(db, roles["super"]))
        db.rows("SELECT pg_sleep(%s)", SHORT / 3)  # it looks several times more
        assert [db.firing(firing).status for firing in (busy, unseen)] == ["running"] * 2
        assert backends_of(db, roles["busy"], ASLEEP)
    assert db.outcome(unseen).status == "succeeded"
    assert "refuses" not in other.log and "unavailable" not in other.log


def test_a_session_that_may_be_seen_but_not_signalled_does_not_break_the_loop(db, start):
    login = f"{db.name}_super"
    db.postgres.admin(f"CREATE ROLE {login} LOGIN SUPERUSER; GRANT pg_read_all_stats TO {db.name}")
    hung = start(db, db.postgres.url(db.name, login), silence=SHORT)
    with ExitStack() as hang:
        with gate(db):
            firing = under_way(db, "job", AT_THE_GATE)
            hang.enter_context(frozen(hung.process.pid))
        other = start(db, silence=SHORT)
        assert db.outcome(firing).status == "unknown"
        assert db.once("execute_sql", {"statement": "SELECT 1"}).status == "succeeded"
    assert "refuses" not in other.log


def test_behind_a_pooler_a_dead_daemons_backends_serve_others_in_peace(db, start):
    with PgBouncer(db, pool_mode="session") as bouncer, ExitStack() as stack:
        victim = start(db, bouncer.url, silence=SHORT)
        dead = id_of(db, victim)
        db.once("execute_sql", {"statement": "SELECT 1"})
        victim.process.kill()
        wait_for(lambda: not daemons(db))
        row = db.rows("SELECT * FROM scheduler.daemon")[0]
        pids = {each["pid"] for each in (row.loop_backend, *row.backends)}
        heirs = {}
        while not pids <= heirs.keys():
            heir = connect(bouncer.url, f"scheduler {dead} loop")
            stack.callback(heir.close)
            heirs[heir.execute("SELECT pg_backend_pid()").fetchone()[0]] = heir
        assert len(pids) == 2 and not daemons(db)
        start(db, silence=SHORT)
        wait_for(lambda: not id_of(db, victim))
        assert all(heir.execute("SELECT 1").fetchone() for heir in heirs.values())


def test_behind_a_pooler_a_tenant_has_its_role_and_cannot_hide_its_statement(db, start):
    role = tenant_with_role(db, "a")
    with PgBouncer(db, [role], pool_mode="session") as bouncer:
        hung = start(db, bouncer.url, silence=SHORT)
        with gate(db) as open_gate:
            firing = under_way(db, "a/job", ["DISCARD ALL", AT_THE_GATE])
            assert [each.usename for each in blocked(db)] == [role]
            with frozen(hung.process.pid):
                start(db, silence=SHORT)
                wait_for(lambda: db.value("SELECT bool_or(hung) FROM scheduler.daemon"))
                db.rows("SELECT pg_sleep(%s)", SHORT / 3)
                assert db.firing(firing).status == "running"
                open_gate()
                assert db.outcome(firing).status == "unknown"
                wait_for(lambda: not backends_of(db, role))
        wait_for(lambda: db.firing(firing).status == "succeeded")


def test_a_pooler_that_logs_everyone_in_as_the_daemon_runs_no_tenants_statement(db, start):
    role = tenant_with_role(db, "a")
    with PgBouncer(db, [role], target=f"user={db.name}", pool_mode="session") as bouncer:
        start(db, bouncer.url)
        record = db.once("execute_sql", {"statement": "SELECT 1"}, name="a/job")
    assert record.status == "failed" and record.started_at is None
    assert "another role" in record.error
