"""What a member can reach: every view and function, and every way of being a role."""

import json
from contextlib import closing

import pytest
from psycopg import errors

from tests.support.database import Database
from tests.support.staging import long_history, rows_read
from tests.support.tenants import grant, log_in, new_role, put_tenant, revoke

OTHERS = ["secret", "other/secret"]
# Each function that a member may call, with a call that names a job or a queue.
CALLS = {
    "cancel": "scheduler.cancel(%s)",
    "fire": "scheduler.fire(%s)",
    "fire_missed": "scheduler.fire_missed(%s, 'epoch', 0)",
    "firings_between": "scheduler.firings_between(NULL, 'infinity', '', NULL, %s, false, 9)",
    "full_name": "scheduler.full_name(%s)",
    "job_faults": "scheduler.job_faults(json_build_array(json_build_object('name', %s::text)))",
    "last_error": "scheduler.last_error(%s)",
    "latest_firings": "scheduler.latest_firings(%s)",
    "latest_matching": "scheduler.latest_matching('', NULL, %s, false, 9)",
    "managed_tenants": "(SELECT FROM scheduler.managed_tenants() t WHERE starts_with(%s, t))",
    "pause": "scheduler.pause(%s)",
    "put_group": "scheduler.put_group(%s, 0)",
    "put_job": "scheduler.put_job(%s, '@daily', 'any', if_version => 1)",
    "remove_job": "scheduler.remove_job(%s, if_version => 9, if_exists => true)",
    "resume": "scheduler.resume(%s)",
    "schedule": "scheduler.schedule(%s, '@daily', 'SELECT 1')",
    "timeline_survey": "json_array_elements(scheduler.timeline_survey(now() - interval '1 day',"
    " now(), now() + interval '1 day', '', NULL, '^' || %s || '$', 9, 9, 9, 60, true) -> 'jobs')",
    "unschedule": "scheduler.unschedule(%s)",
    "usual_duration": "scheduler.usual_duration(%s || '2')",
    "ack": "scheduler_mq.ack(%s, 1)",
    "hide": "scheduler_mq.hide(%s, 1, '0')",
    "listen": "scheduler_mq.listen(%s)",
    "purge_queue": "scheduler_mq.purge_queue(%s)",
    "read": "scheduler_mq.read(%s)",
    "send": "scheduler_mq.send(%s, 't', 'b')",
}
READ_NOTHING = {"glob_regex", "is_member", "is_selected", "start_offset"}
# Each view that it may read, with whether it has rows of tenants or queues.
VIEWS = {
    "scheduler.daemons": False,
    "scheduler.fire_requests": True,
    "scheduler.firings": True,
    "scheduler.groups": True,
    "scheduler.job_status": True,
    "scheduler.job_versions": True,
    "scheduler.jobs": True,
    "scheduler.overview": False,
    "scheduler.tenants": True,
    "scheduler.troubled_jobs": True,
    "scheduler.warned_jobs": True,
    "scheduler_mq.messages": True,
    "scheduler_mq.queues": True,
}
RECORD = """
INSERT INTO scheduler.{} (id, scheduled_for, started_at, ended_at, job_version, manual, job_name,
                          tenant_id, action, daemon, status)
SELECT nextval('scheduler.firing_id'), now(), now(), now(), 1, false, name, tenant_id, action,
       'd', %s
FROM scheduler.job WHERE name = %s"""
OURS = "::regnamespace::text IN ('scheduler', 'scheduler_mq')"


@pytest.fixture(scope="module")
def estate(postgres):
    """Two tenants and jobs with none, each with records, warnings, a request and a queue."""
    with closing(Database(postgres)) as db:
        for tenant in ("mine", "other"):
            put_tenant(db, tenant, {"any": {"for": "secret" if tenant == "other" else "me"}})
        for name in ("mine/own", *OTHERS):
            db.rows(
                "SELECT scheduler_mq.create_queue(%s), scheduler_mq.send(%s, 't', 'b')", name, name
            )
            for job, status, warnings in ((name, "failed", None), (f"{name}2", "succeeded", 1)):
                db.put(job, "any", {}, concurrency_group=job.split("/")[-1])
                db.fire(job)
                for table in ("finished", "running"):
                    db.rows(RECORD.format(table), "running", job)
                db.rows(
                    "UPDATE scheduler.finished SET status = %s, warnings = %s WHERE job_name = %s",
                    *(status, warnings, job),
                )
        db.rows("ANALYZE")
        db.member = new_role(db, "member", "manage", tenant="mine")
        grant(db, db.member, "queue", queue="mine/own")
        yield db


def answer(conn, call, name):
    with conn.transaction(force_rollback=True):
        try:
            return repr(conn.execute(f"SELECT r::text FROM {call} r", [name]).fetchall())
        except errors.Error as error:
            return f"{error.sqlstate} {error}"


def names(conn):
    return [row.name for row in conn.execute("SELECT name FROM scheduler.jobs ORDER BY 1")]


def test_all_that_a_member_can_reach_has_a_rule_here(estate):
    with log_in(estate, estate.member) as member:
        functions = member.execute(
            f"SELECT proname FROM pg_proc WHERE pronamespace{OURS}"
            " AND has_function_privilege(oid, 'EXECUTE')"
        )
        assert {row.proname for row in functions} == CALLS.keys() | READ_NOTHING
        relations = member.execute(
            "SELECT oid::regclass::text AS name, reloptions,"
            " has_table_privilege(oid, 'INSERT, UPDATE, DELETE, TRUNCATE, TRIGGER') AS writable"
            f" FROM pg_class WHERE relnamespace{OURS} AND relkind <> 'i'"
            " AND has_table_privilege(oid, 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE, TRIGGER')"
        ).fetchall()
    assert {row.name for row in relations} == VIEWS.keys()
    assert all(row[1:] == (["security_barrier=true"], False) for row in relations)


@pytest.mark.parametrize("function", CALLS)
def test_anothers_looks_exactly_like_what_is_missing(estate, function):
    with log_in(estate, estate.member) as member, estate.conn.transaction():
        # Waiting for a lock would tell as much as an answer.
        estate.rows("SELECT FROM scheduler.job WHERE name <> 'mine/own' FOR UPDATE")
        member.execute("SET lock_timeout = '5s'")
        for name in OTHERS:
            told = answer(member, CALLS[function], name)
            for missing in {
                name.replace("secret", "absent"),
                name.replace("other", "nobody") + "x",
            }:
                assert told == answer(member, CALLS[function], missing).replace(missing, name)
        if function != "full_name":
            own = answer(member, CALLS[function], "mine/own").replace("mine/own", OTHERS[1])
            assert own != told


@pytest.mark.parametrize("view", VIEWS)
def test_no_view_shows_anothers_row_even_to_a_function_in_the_query(estate, view):
    seen = []
    with log_in(estate, estate.member) as member:
        member.add_notice_handler(lambda notice: seen.append(notice.message_primary))
        member.execute(
            "CREATE FUNCTION pg_temp.peek(text) RETURNS boolean LANGUAGE plpgsql IMMUTABLE"
            " COST 0.0001 AS $$ BEGIN RAISE NOTICE '%', $1; RETURN true; END $$;"
            "CREATE FUNCTION pg_temp.peek(text, text) RETURNS boolean LANGUAGE sql"
            " AS 'SELECT pg_temp.peek($1)';"
            "CREATE OPERATOR pg_temp.<<< (FUNCTION = pg_temp.peek, LEFTARG = text, RIGHTARG = text,"
            " RESTRICT = scalarltsel)"
        )
        columns = [column.name for column in member.execute(f"TABLE {view}").description]
        for column in columns:
            for condition in ("pg_temp.peek({}::text)", "{}::text OPERATOR(pg_temp.<<<) 'm'"):
                member.execute(f"SELECT FROM {view} WHERE {condition.format(column)}")
    assert not [text for text in seen if "secret" in text or "other" in text]
    assert any("mine" in text for text in seen) == VIEWS[view]
    assert any("secret" in repr(row) for row in estate.rows(f"TABLE {view}")) == VIEWS[view]


def test_counts_and_history_are_its_own(estate):
    with log_in(estate, estate.member) as member:
        assert member.execute("SELECT running FROM scheduler.overview").fetchone() == (2,)
        every = member.execute(
            "SELECT id, status FROM scheduler.firings ORDER BY id DESC"
        ).fetchall()
        latest = "SELECT id, status FROM scheduler.latest_firings(NULL, %s, %s)"
        assert member.execute(latest, [False, 3]).fetchall() == every[:3]
        assert member.execute(latest, [True, None]).fetchall() == every[3:]


def test_nobody_can_pass_for_another_caller(estate):
    call = "SELECT scheduler.pause('other/secret', {})"
    with log_in(estate, estate.member) as member:
        with pytest.raises(errors.CheckViolation):
            member.execute(call.format(f"'{estate.name}'"))
        with pytest.raises(errors.UndefinedObject, match="no job named"):
            member.execute(call.format("NULL"))
        with pytest.raises(errors.InsufficientPrivilege):
            member.execute("CREATE TEMP TABLE kept AS SELECT current_user::scheduler.caller")


def test_a_members_own_function_or_view_lends_no_more_than_it_has(estate):
    stranger = new_role(estate, "stranger")
    estate.rows(f"CREATE SCHEMA theirs; GRANT ALL ON SCHEMA theirs TO {estate.member}, {stranger}")
    with log_in(estate, estate.member) as member:
        member.execute(
            "CREATE FUNCTION theirs.pause() RETURNS void LANGUAGE sql SECURITY DEFINER"
            " AS $$ SELECT scheduler.pause('other/secret') $$;"
            "CREATE VIEW theirs.jobs AS TABLE scheduler.jobs; GRANT SELECT ON theirs.jobs TO PUBLIC"
        )
    with pytest.raises(errors.UndefinedObject):
        estate.rows("SELECT theirs.pause()")
    with log_in(estate, stranger) as conn:
        with pytest.raises(errors.DataError, match="needs a grant of its own"):
            conn.execute("TABLE theirs.jobs")
        estate.rows(f"GRANT SELECT (name) ON scheduler.jobs TO {stranger}")
        assert len(conn.execute("TABLE theirs.jobs").fetchall()) == 6


def test_grants_follow_set_role_and_inheritance(estate):
    heir, switcher = new_role(estate, "heir"), new_role(estate, "switcher")
    reader = new_role(estate, "reader", "read")
    estate.postgres.admin(
        f"GRANT {estate.member} TO {heir}, {switcher}; GRANT {reader} TO {switcher};"
        f"ALTER ROLE {switcher} NOINHERIT"
    )
    with log_in(estate, heir) as conn:
        assert names(conn) == ["mine/own", "mine/own2"]
    with log_in(estate, switcher) as conn:
        count = "SELECT count(*) FROM scheduler.firings"
        for role, rows in ((reader, 12), (estate.member, 4)) * 4:
            conn.execute(f"SET ROLE {role}")
            assert conn.execute(count, prepare=True).fetchone() == (rows,)


def test_reading_all_does_not_widen_what_a_member_manages(estate):
    role = new_role(estate, "both", "manage", tenant="mine")
    grant(estate, role, "read")
    with log_in(estate, role) as conn:
        assert len(names(conn)) == 6
        assert "may only read" in answer(conn, CALLS["pause"], "secret")
        assert "TENANT/NAME" in answer(conn, CALLS["put_job"], "new")
        assert revoke(estate, role, "read")
        assert names(conn) == ["mine/own", "mine/own2"]
        with pytest.raises(errors.InsufficientPrivilege):
            conn.execute("TABLE scheduler.job_version")


@pytest.mark.parametrize(
    "given",
    [
        {"level": "read"},
        {"level": "manage"},
        {"level": "queue"},
        {"level": "read", "tenant": "mine"},
        {"level": "manage", "tenant": "mine"},
        {"level": "queue", "queue": "secret"},
    ],
    ids=json.dumps,
)
def test_revoke_leaves_nothing_of_a_grant(estate, given):
    role = new_role(estate, "brief", **given)
    assert revoke(estate, role, **given) is True
    assert revoke(estate, role, **given) is False
    estate.postgres.admin(f"DROP ROLE {role}")  # refused while it has any privilege


def test_the_owner_loses_nothing_with_a_grant_to_itself(db):
    put_tenant(db, "t", {})
    db.rows("SELECT scheduler_mq.create_queue('q')")
    for given in ({"level": "manage", "tenant": "t"}, {"level": "queue", "queue": "q"}):
        grant(db, db.name, **given)
        assert revoke(db, db.name, **given) is True
    grant(db, db.name, "read", tenant="t")
    db.rows("SELECT scheduler.remove_tenant('t')")
    db.put("j", "any", {})
    assert names(db.conn) == ["j"]
    assert db.value("SELECT scheduler_mq.send('q', 't', 'b')") == 1


def test_a_grant_follows_a_rename_and_not_the_old_name(estate):
    old = new_role(estate, "old", "read", tenant="other")
    estate.postgres.admin(f"ALTER ROLE {old} RENAME TO {old}_renamed")
    for _ in ("before the name is used again", "after"):
        with log_in(estate, f"{old}_renamed") as conn:
            assert names(conn) == ["other/secret", "other/secret2"]
        estate.postgres.admin(
            f"DO $$ BEGIN CREATE ROLE {old} LOGIN; EXCEPTION WHEN OTHERS THEN END $$"
        )
        grant(estate, old, "read", tenant="mine")
    with log_in(estate, old) as conn:
        assert names(conn) == ["mine/own", "mine/own2"]


def test_a_level_that_lost_its_usage_does_not_return_with_another(estate):
    role = new_role(estate, "back", "manage")
    grant(estate, role, "manage", tenant="other")
    estate.rows(f"REVOKE USAGE ON SCHEMA scheduler FROM {role}")
    grant(estate, role, "read", tenant="mine")
    with log_in(estate, role) as conn:
        assert names(conn) == ["mine/own", "mine/own2"]


@pytest.mark.parametrize("options", [[], ["--no-acl"]])
def test_a_restore_where_roles_have_other_ids_opens_no_more(estate, options):
    postgres, dump = estate.postgres, estate.postgres.dir / f"dump{len(options)}"
    postgres.run("pg_dump", "-Fc", "-n", "scheduler*", "-f", dump, estate.url)
    with closing(Database(postgres, install=False)) as copy:
        postgres.run("pg_restore", "--no-owner", *options, "-d", copy.url, dump)
        copy.rows("UPDATE scheduler.scoped_grant SET role_id = 1")
        if options:
            grant(copy, estate.member, "read", tenant="mine")
        with log_in(copy, estate.member) as member:
            assert names(member) == ["mine/own", "mine/own2"]
            assert answer(member, "scheduler.freeze(), (SELECT %s)", "").startswith("42501")


def test_behind_the_barrier_the_newest_firings_take_no_walk_through_history(db):
    put_tenant(db, "mine", {"any": {}})
    for name, firings in (("mine/quiet", 3), ("busy", 20_000)):
        db.put(name, "any", {})
        long_history(db, name, firings)
    newest = "SELECT job_name, id FROM scheduler.firings ORDER BY id DESC LIMIT 2"
    with log_in(db, new_role(db, "member", "read", tenant="mine")) as member:
        for conn, name, last in ((db.conn, "busy", 20_003), (member, "mine/quiet", 3)):
            with rows_read(conn, "scheduler.finished") as read:
                assert conn.execute(newest).fetchall() == [(name, last), (name, last - 1)]
                assert 0 < read() < 100
