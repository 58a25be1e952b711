"""Who may use the schema cron, and what a member can learn or hold up through it."""

import pytest

from sql import schema
from tests.support.servers import wait_for

READ = {"SELECT job", "SELECT job_run_details", "SELECT visible_job", "SELECT visible_id"}
READ |= {"EXECUTE jobs", "EXECUTE ids", "EXECUTE runs_of"}
MANAGE = READ | {"UPDATE job", "DELETE job", "DELETE job_run_details"}
MANAGE |= {f"EXECUTE {name}" for name in ("schedule", "schedule_in_database", "alter_job")}
MANAGE |= {f"EXECUTE {name}" for name in ("unschedule", "put", "change", "remove")}
PRIVATE = {
    *("definition", "present_job", "write_job", "keep_history", "keep_jobids", "privileges_of"),
    *("tenant_for", "full_name", "lock_job", "edited", "no_runs"),
}

OPEN_TO = """
    SELECT privilege || ' ' || relname
    FROM pg_class, unnest('{SELECT,INSERT,UPDATE,DELETE,TRUNCATE,TRIGGER}'::text[]) privilege
    WHERE relnamespace = 'cron'::regnamespace AND has_table_privilege(%(role)s, oid, privilege)
    UNION SELECT 'EXECUTE ' || proname FROM pg_proc
    WHERE pronamespace = 'cron'::regnamespace AND has_function_privilege(%(role)s, oid, 'EXECUTE')
    UNION SELECT 'USAGE' WHERE has_schema_privilege(%(role)s, 'cron', 'USAGE')"""


def open_to(db, role):
    return {privilege for (privilege,) in db.conn.execute(OPEN_TO, {"role": role})}


def test_every_function_and_view_has_a_rule(cron):
    names = {privilege.split()[-1] for privilege in open_to(cron, cron.name) - {"USAGE"}}
    assert names == {privilege.split()[-1] for privilege in MANAGE} | PRIVATE
    assert open_to(cron, "public") == set()


@pytest.mark.parametrize("granted_first", [True, False])
def test_it_has_the_grants_of_the_rest(db, roles, granted_first):
    db.rows("ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO PUBLIC")
    db.rows("ALTER DEFAULT PRIVILEGES GRANT ALL ON SCHEMAS TO PUBLIC")
    if not granted_first:
        schema.migrate(db.conn, with_cron=True)
    reader, manager = roles.new("reader", "read"), roles.new("manager", "manage")
    watcher, member = roles.member("a", "read"), roles.member("b")
    consumer = roles.new("consumer", "queue")
    schema.migrate(db.conn, with_cron=True)
    assert open_to(db, reader.role) == open_to(db, watcher.role) == READ | {"USAGE"}
    assert open_to(db, manager.role) == open_to(db, member.role) == MANAGE | {"USAGE"}
    assert open_to(db, consumer.role) == set()
    db.rows("SELECT scheduler.revoke_access(%s, 'manage')", manager.role)
    db.rows("SELECT scheduler.revoke_access(%s, 'manage', 'b')", member.role)
    assert open_to(db, manager.role) == open_to(db, member.role) == set()


def test_without_the_schema_scheduler_it_is_closed(cron, roles):
    manager = roles.new("manager", "manage")
    manager.rows("SELECT cron.schedule('j', '@daily', 'SELECT 1')")
    cron.rows("SELECT scheduler.fire('j'), scheduler.cancel('j')")
    cron.rows(f"REVOKE USAGE ON SCHEMA scheduler FROM {manager.role}")
    for source in ("job", "job_run_details", "runs_of(1)"):
        assert manager.rows(f"SELECT * FROM cron.{source}") == []
    for call in ("schedule('@daily', 'x')", "alter_job(1, '@hourly')", "unschedule(1)"):
        manager.refusal(f"SELECT cron.{call}")


def test_reading_one_tenant_and_managing_another(cron, roles):
    a, b = roles.member("a"), roles.member("b")
    theirs = b.value("SELECT cron.schedule('j', '@daily', 'SELECT 1')")
    cron.rows("SELECT scheduler.grant_access(%s, 'read', 'b')", a.role)
    assert a.value("SELECT jobid FROM cron.job") == theirs
    assert a.rows("UPDATE cron.job SET active = false") == "UPDATE 0"
    assert a.rows("DELETE FROM cron.job") == "DELETE 0"
    assert a.value("SELECT cron.schedule('j', '@daily', 'SELECT 1')") != theirs
    assert b.value("SELECT active FROM cron.job")


def test_anothers_job_looks_like_a_missing_one(cron, roles):
    a, b = roles.member("a"), roles.member("b")
    calls = [
        "SELECT cron.unschedule(1)",
        "SELECT cron.unschedule(2)",
        "SELECT cron.unschedule('secret')",
        "SELECT cron.unschedule('b/secret')",
        "SELECT cron.alter_job(1, active := false)",
        "SELECT cron.alter_job(2, 'nonsense')",
        f"SELECT cron.alter_job(1, username := '{a.role}')",
        f"SELECT cron.schedule_in_database('secret', '@daily', 'x', NULL, '{b.role}')",
        f"SELECT cron.schedule_in_database('secret', '@daily', 'x', NULL, '{cron.name}')",
        f"SELECT cron.remove(1, NULL, caller => '{cron.name}')",
    ]
    before = [a.refusal(call) for call in calls]
    b.rows("SELECT cron.schedule('secret', '@daily', 'SELECT 1')")
    cron.rows("SELECT cron.schedule('secret', '@daily', 'SELECT 1')")
    assert [a.refusal(call) for call in calls] == before
    assert a.rows("UPDATE cron.job SET active = false") == "UPDATE 0"
    assert a.rows("DELETE FROM cron.job") == "DELETE 0"


def test_a_leaky_function_sees_only_the_members_rows(cron, roles):
    a, b = roles.member("a"), roles.member("b")
    for session, name in ((a, "mine"), (b, "secret"), (cron, "secret")):
        session.rows("SELECT cron.schedule(%s, '@daily', %s)", name, name)
        session.rows("SELECT scheduler.fire(%s), scheduler.cancel(%s)", name, name)
    assert cron.value("SELECT count(*) FROM cron.job_run_details") == 3
    seen = set()
    a.conn.add_notice_handler(lambda notice: seen.add(notice.message_primary))
    a.rows(
        """CREATE FUNCTION pg_temp.leak(seen text) RETURNS boolean LANGUAGE plpgsql COST 0.0001
           IMMUTABLE AS $$ BEGIN RAISE NOTICE '%', seen; RETURN true; END $$"""
    )
    for source in ("job", "job_run_details", "visible_job", "jobs()"):
        leaks = "pg_temp.leak(command) AND pg_temp.leak(jobid::text) AND pg_temp.leak(username)"
        assert len(a.rows(f"SELECT * FROM cron.{source} WHERE {leaks}")) == 1
    assert a.rows("SELECT * FROM cron.visible_id WHERE pg_temp.leak(jobid::text)") == [(1,)]
    assert a.rows("SELECT * FROM cron.runs_of(2) UNION SELECT * FROM cron.runs_of(3)") == []
    assert seen == {"mine", "1", a.role}


def test_no_lock_of_a_member_holds_up_another(cron, roles, start):
    a, b = roles.member("a"), roles.member("b")
    a.rows("SELECT cron.schedule('mine', '@daily', 'SELECT 1')")
    start(cron)
    with a.conn.transaction():
        a.rows("LOCK cron.job, cron.job_run_details")
        strong = """SELECT relation::regclass::text FROM pg_locks
                    WHERE pid = %s AND locktype = 'relation' AND mode <> 'AccessShareLock'"""
        a.rows("SELECT * FROM cron.job FOR UPDATE")
        locked = {name for (name,) in cron.rows(strong, a.conn.info.backend_pid)}
        assert locked == {"cron.job", "cron.job_run_details"}
        a.rows("UPDATE cron.job SET active = false")
        a.rows("SELECT cron.schedule('@daily', 'SELECT 1')")
        for session in (b, cron):
            session.rows("SET lock_timeout = '10s'")
        roles.member("new")
        jobid = b.value("SELECT cron.schedule('j', '@daily', 'SELECT 1')")
        b.rows("SELECT cron.alter_job(%s, '1 seconds')", jobid)
        wait_for(lambda: cron.firings("b/j", "succeeded"))
        b.rows("SELECT cron.unschedule('j')")
    for view in ("visible_job", "visible_id"):
        assert a.refusal(f"SELECT * FROM cron.{view} FOR UPDATE").startswith(("42501", "0A000"))
