"""What someone else does in the database must not stall, overlap or lose a firing."""

from contextlib import ExitStack

from tests.faults.harm import frozen
from tests.faults.watch import SECONDLY, SHORT, id_of, sessions, sleepers, succeeds
from tests.support.servers import wait_for
from tests.support.staging import AT_THE_GATE, gate, soon, transaction


def test_a_daemon_on_a_copy_leaves_the_originals_daemon_alone(db, start):
    start(db)
    db.put_sql("long", "SELECT pg_sleep(600)")
    firing = db.fire("long")
    wait_for(lambda: sleepers(db))
    loop = "SELECT pid FROM pg_stat_activity WHERE datname = %s AND application_name LIKE '%%loop'"
    before = db.rows(loop, db.name)

    server, name = db.postgres, f"{db.name}_copy"
    server.admin(f"CREATE DATABASE {name} OWNER {db.name}")
    server.run("pg_dump", "-Fc", "-f", f"{name}.dump", db.url)
    server.run("pg_restore", "-d", server.url(name, db.name), f"{name}.dump")
    start(db, server.url(name, db.name), wait=False, silence=SHORT)
    wait_for(lambda: server.admin("SELECT 1 FROM scheduler.finished", database=name))

    assert server.admin("SELECT status FROM scheduler.firings", database=name) == [("unknown",)]
    assert db.rows(loop, db.name) == before != []
    assert db.firing(firing).status == "running"


def test_an_open_transaction_that_withdrew_a_firing_stalls_nothing(db, start):
    start(db)
    db.put_sql("failing", "SELECT 1/0", SECONDLY)
    db.put_sql("other", "SELECT 1", SECONDLY)
    with transaction(db) as conn:
        conn.execute("SELECT scheduler.fire('failing'); SELECT scheduler.cancel('failing')")
        succeeds(db, "other", 3)


def test_a_job_for_a_full_database_holds_back_no_other(db, start):
    db.postgres.admin(f"CREATE DATABASE {db.name}_full CONNECTION LIMIT 0")
    start(db)
    db.put("waits", "execute_sql", {"statement": "SELECT 1", "database": f"{db.name}_full"})
    waits = db.fire("waits")
    db.put_sql("other", "SELECT 1", SECONDLY)
    succeeds(db, "other", 3)
    db.postgres.admin(f"ALTER DATABASE {db.name}_full CONNECTION LIMIT -1")
    assert db.outcome(waits).status == "succeeded"


def test_a_flood_of_requests_for_one_job_starts_it_once(db, start):
    db.put_sql("job", AT_THE_GATE)
    db.rows("SELECT scheduler.fire('job') FROM generate_series(1, 5000)")
    with gate(db):
        start(db)
        wait_for(lambda: not db.rows("SELECT 1 FROM scheduler.fire_requests LIMIT 1"))
        counts = db.rows("SELECT status, count(*) FROM scheduler.firings GROUP BY 1 ORDER BY 1")
    assert counts == [("running", 1), ("skipped", 4999)]


def test_a_firing_is_handed_back_once_its_job_is_unlocked(db, start):
    """Quick firings make the daemon claim ahead; the one at turn 61 locks every job, and waits."""
    db.rows("CREATE SEQUENCE turn")
    statement = f"""DO $$ BEGIN IF nextval('turn') = 61 THEN
        PERFORM FROM scheduler.job FOR NO KEY UPDATE SKIP LOCKED; PERFORM FROM ({AT_THE_GATE}) g;
    END IF; END $$"""
    put = "SELECT scheduler.schedule(n::text, %s, %s) FROM generate_series(1, 200) n"
    db.rows(put, soon(db, 3)[1], statement)
    with gate(db):
        start(db, SCHEDULER_WORKERS=1)
        wait_for(lambda: db.value("SELECT last_value FROM turn") == 61)
        db.rows("SELECT pg_sleep(1)")
    wait_for(lambda: db.value("SELECT count(ended_at) FROM scheduler.firings") == 200)
    assert db.rows("SELECT DISTINCT status FROM scheduler.firings") == [("succeeded",)]


def test_a_statement_that_renames_its_session_is_not_taken_for_over(db, start):
    hung = start(db, silence=SHORT)
    db.put_sql("job", f"SET application_name = 'nightly'; {AT_THE_GATE}")
    with gate(db):
        firing = db.fire("job")
        wait_for(lambda: (record := db.firing(firing)) and record.detail)
        loop = f"application_name = 'scheduler {id_of(db, hung)} loop'"
        with frozen(hung.process.pid):
            start(db, silence=SHORT)
            wait_for(lambda: not sessions(db, loop))
            db.rows("SELECT pg_sleep(%s)", SHORT / 2)
            assert db.outcome(db.fire("job")).status == "skipped"
    assert db.outcome(firing).status == "succeeded"


def test_daemons_that_log_in_to_take_the_owners_role_bury_each_other(db, start):
    login = f"{db.name}_login"
    db.postgres.admin(f"CREATE ROLE {login} LOGIN NOINHERIT IN ROLE {db.name}")
    db.postgres.admin(f"ALTER ROLE {login} SET role = {db.name}")
    url = db.postgres.url(db.name, login)
    victim = start(db, url, silence=SHORT)
    db.put_sql("job", AT_THE_GATE)
    hang = ExitStack()
    with gate(db):
        firing = db.fire("job")
        wait_for(lambda: (record := db.firing(firing)) and record.detail)
        hang.enter_context(frozen(victim.process.pid))
    with hang:
        start(db, url, silence=SHORT)
        assert db.outcome(firing).status == "unknown"
