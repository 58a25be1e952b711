"""The functions and views of the schema cron, beside those of the real extension."""

import re
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from sql import schema
from tests.cron.roles import Session
from tests.support.database import NEVER, Database
from tests.support.manual import example
from tests.support.roles import allow_role
from tests.support.servers import wait_for
from tests.support.staging import long_history, rows_read

CALLS = (Path(__file__).parent / "calls.sql").read_text()
# They follow those of the file, one to a line.
MORE_CALLS = """
SELECT cron.schedule_in_database('a', '@yearly', 'SELECT 1', 'template1', NULL, false)
SELECT cron.schedule('a', '0  3 1 JAN *', 'SELECT 2')
SELECT cron.schedule_in_database('a', '*/90 3 1 1 * *', 'SELECT 3', 'template1', NULL, true)
SELECT cron.schedule_in_database('b/c', '@yearly', 'SELECT 4', NULL, NULL, NULL)
SELECT cron.schedule('0 0 1 1 *', 'SELECT 5') FROM generate_series(1, 2)
SELECT cron.alter_job(jobid, command := 'SELECT 6', database := 'app') FROM cron.job
SELECT cron.alter_job(jobid, active := true) FROM cron.job WHERE jobname = 'a'
UPDATE cron.job SET jobname = 'd', command = 'SELECT 7' WHERE jobname = 'a' RETURNING jobname
UPDATE cron.job SET jobname = NULL WHERE jobname = 'd'
UPDATE cron.job SET active = false WHERE jobname IS NULL
SELECT cron.unschedule(job_name := 'b/c')
SELECT cron.unschedule('b/c')
SELECT cron.unschedule(999)
SELECT cron.unschedule(NULL::bigint) AS by_id, cron.unschedule(NULL), cron.schedule(NULL, 'x')
SELECT cron.schedule(NULL, '@daily', 'SELECT 1')
SELECT cron.schedule('n', NULL, 'SELECT 1')
SELECT cron.schedule('n', '@daily', NULL)
SELECT cron.schedule_in_database('n', '@daily', 'SELECT 1', 'nowhere')
SELECT cron.alter_job(999, active := true)
SELECT cron.alter_job(NULL, active := true)
SELECT cron.alter_job(min(jobid)) FROM cron.job
DELETE FROM cron.job WHERE command = 'SELECT 7' RETURNING command
DELETE FROM cron.job
""".strip().splitlines()


def statements(script):
    return re.findall(r"DO \$\$.*?\$\$;|\w[^;]*;", re.sub(r"--.*", "", script), re.DOTALL)


def transcript(session, calls, database, username):
    """Each call's answer and the jobs after it, without what must differ between databases."""
    ids, usual = {}, {"database": database, "username": username}

    def plain(column, value):
        if type(value) is int:  # pg_cron uses an id up whenever it is called
            return ids.setdefault(value, len(ids))
        return "usual" if (column, value) in usual.items() else value

    listed = "SELECT jobid, schedule, command, database, username, active, jobname FROM cron.job"
    for call in calls:
        try:
            answer = session.rows(call)
        except psycopg.Error as error:
            assert error.sqlstate and call in MORE_CALLS, error
            answer = f"{error.sqlstate} {error.diag.message_primary}"
        for rows in (answer, session.rows(f"{listed} ORDER BY jobid")):
            if isinstance(rows, str):
                yield call, rows
            else:
                yield call, [list(map(plain, row._fields, row)) for row in rows]


@pytest.fixture(scope="module")
def app(server):
    server.admin("CREATE DATABASE app")
    yield
    server.admin("DROP DATABASE app WITH (FORCE)")


@pytest.fixture
def real(server, app):
    """A role that may do everything to its own jobs, with the real extension."""
    server.admin(
        "CREATE EXTENSION pg_cron; CREATE ROLE real LOGIN; GRANT USAGE ON SCHEMA cron TO real;"
        "GRANT ALL ON cron.job TO real; GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA cron TO real"
    )
    with closing(Session(server, "postgres", "real")) as session:
        yield session
    server.admin("DROP EXTENSION pg_cron; DROP ROLE real")


class TestBesideTheExtension:
    @pytest.fixture
    def db(self, server):
        with closing(Database(server)) as db:
            yield db

    @pytest.mark.parametrize("who", ["owner", "manager", "member"])
    def test_the_same_calls_give_the_same_rows(self, cron, roles, real, who):
        roles.member("other")
        caller = {
            "owner": lambda: roles.session(cron.name),
            "manager": lambda: roles.new("manager", "manage"),
            "member": lambda: roles.member("team"),
        }[who]()
        calls = statements(CALLS)
        assert len(calls) == 12
        caller.conn.execute(CALLS)
        assert caller.rows("TABLE cron.job") == []
        runs_as = caller.role if who == "member" else cron.name
        ours = transcript(caller, calls + MORE_CALLS, cron.name, runs_as)
        assert list(ours) == list(transcript(real, calls + MORE_CALLS, "postgres", real.role))

    def test_the_same_columns_arguments_and_results(self, cron, roles, real):
        columns = """
            SELECT attrelid::regclass::text, attname, format_type(atttypid, NULL) FROM pg_attribute
            WHERE attrelid IN ('cron.job'::regclass, 'cron.job_run_details'::regclass)
              AND attnum > 0 AND attname <> 'jobname' ORDER BY 1, attnum"""
        functions = """
            SELECT proname, replace(pg_get_function_arguments(oid), 'name name', 'name text'),
                   pg_get_function_result(oid), proisstrict
            FROM pg_proc WHERE pronamespace = 'cron'::regnamespace
              AND proname ~ '^(schedule|unschedule|alter_job)(_in_database)?$' ORDER BY 1, 2"""
        for query in (columns, functions):  # jobname has been text since 1.5
            assert real.rows(query) and cron.rows(query) == real.rows(query)


def test_an_id_lasts_and_is_never_given_again(db, roles):
    db.put_sql("earlier", "SELECT 1")
    db.put("message", "send_mq_message", {"queue": "q"})
    db.rows("SELECT scheduler.schedule('gone', '@daily', 'SELECT 1')")
    db.rows("SELECT scheduler.remove_job('gone')")
    schema.migrate(db.conn, with_cron=True)
    db.put_sql("later", "SELECT 1")

    def ids():
        return dict(db.rows("SELECT jobname, jobid FROM cron.job"))

    assert ids() == {"earlier": 1, "later": 2}
    db.put("later", "send_mq_message", {"queue": "q"})
    assert ids() == {"earlier": 1}
    db.put_sql("later", "SELECT 2", "@daily")
    db.put_sql("message", "SELECT 1")
    db.rows("SELECT scheduler.remove_job('earlier')")
    db.put_sql("earlier", "SELECT 1")
    assert ids() == {"later": 2, "message": 3, "earlier": 4}
    db.rows("SELECT setval('scheduler.jobid', 1, false)")  # as on a subscriber
    db.put_sql("pg-cron-6", "SELECT 1")
    assert db.value("SELECT cron.schedule('@daily', 'SELECT 2')") == 7
    assert ids()["pg-cron-6"] == 5


def test_what_pg_cron_has_no_word_for_is_kept(cron):
    payload = {"statement": ["SELECT 1", "SELECT 2"], "settings": {"work_mem": "8MB"}}
    cron.put("j", "execute_sql", payload, timezone="Asia/Tokyo", timeout=5, description="mine")
    [before] = cron.rows("TABLE scheduler.jobs")
    assert cron.value("SELECT command FROM cron.job") == "SELECT 1;\nSELECT 2"
    cron.rows("UPDATE cron.job SET active = false, command = command")
    cron.rows("SELECT cron.alter_job(1, '@daily')")
    changed = before._replace(schedule="@daily", active=False, version=3)
    assert cron.rows("TABLE scheduler.jobs") == [changed]
    cron.rows("SELECT cron.schedule('j', '@daily', 'SELECT 3')")
    changed = changed._replace(payload=payload | {"statement": "SELECT 3"}, version=4)
    assert cron.rows("TABLE scheduler.jobs") == [changed]


@pytest.mark.parametrize(
    "statement, words",
    [
        ("SELECT cron.schedule('message', '@daily', 'SELECT 1')", "is no execute_sql job"),
        ("SELECT cron.unschedule('message')", "could not find valid entry"),
        ("SELECT cron.schedule('team/j', '@daily', 'SELECT 1')", "tenant 'team'"),
        ("SELECT cron.schedule('j', '61 * * * *', 'SELECT 1')", "invalid schedule"),
        ("SELECT cron.schedule('j', '@daily', ' ')", "must not be empty"),
        ("SELECT cron.alter_job(1, username := 'postgres')", "as role 'postgres'"),
        ("UPDATE cron.job SET jobname = 'message'", "already exists"),
        ("UPDATE cron.job SET jobid = 9", "cannot be changed"),
        ("UPDATE cron.job SET nodename = 'elsewhere'", "cannot be changed"),
        ("UPDATE cron.job SET schedule = NULL", "NULL"),
        ("INSERT INTO cron.job (schedule, command) VALUES ('@daily', 'x')", "cron.schedule()"),
        ("UPDATE cron.job_run_details SET status = 'x'", "is refused"),
    ],
)
def test_refusals(cron, roles, statement, words):
    roles.member("team")
    cron.put_sql("j", "SELECT 1")
    cron.put("message", "send_mq_message", {"queue": "q"})
    cron.rows("SELECT scheduler.fire('j'), scheduler.cancel('j')")
    before = cron.rows("TABLE scheduler.job_versions")
    assert words in roles.session(cron.name).refusal(statement)
    assert cron.rows("TABLE scheduler.job_versions") == before


def test_each_role_has_names_of_its_own(cron, roles):
    a, b, owner = roles.member("a"), roles.member("b"), roles.session(cron.name)
    for session in (a, b, owner):
        session.rows("SELECT cron.schedule('cleanup', '@daily', %s)", f"-- {session.role}")
    a.rows("SELECT cron.schedule('b/cleanup', '@daily', 'SELECT 1')")
    owner.rows("SELECT cron.schedule_in_database('for', '@daily', 'SELECT 1', NULL, %s)", b.role)
    names = "SELECT array_agg(name ORDER BY name) FROM scheduler.jobs"
    assert cron.value(names) == ["a/b/cleanup", "a/cleanup", "b/cleanup", "b/for", "cleanup"]
    assert b.rows("SELECT jobname, username FROM cron.job ORDER BY 1") == [
        ("cleanup", b.role),
        ("for", b.role),
    ]
    a.rows("SELECT cron.unschedule('cleanup') AND cron.unschedule('b/cleanup')")
    owner.rows("SELECT cron.unschedule('cleanup')")
    [job] = b.rows("SELECT * FROM cron.job WHERE jobname = 'for'")
    owner.rows("SELECT cron.alter_job(%s, username := %s)", job.jobid, a.role)
    assert a.rows("TABLE cron.job") == [job._replace(username=a.role)]
    assert cron.value(names) == ["a/for", "b/cleanup"]


def test_the_caller_is_the_current_user(cron, roles):
    a, b = roles.member("a"), roles.member("b")
    cron.rows(f"CREATE SCHEMA api AUTHORIZATION {a.role}")
    a.rows(
        f"""GRANT USAGE ON SCHEMA api TO {b.role};
        CREATE FUNCTION api.plan() RETURNS bigint SECURITY DEFINER
        RETURN cron.schedule('defined', '@daily', 'SELECT 1')"""
    )
    b.rows("SELECT api.plan()")
    cron.rows(f"SET ROLE {b.role}; SELECT cron.schedule('set', '@daily', 'SELECT 1'); RESET ROLE")
    assert cron.rows("SELECT name FROM scheduler.jobs ORDER BY 1") == [("a/defined",), ("b/set",)]


def test_runs(cron, roles, start):
    owner = roles.session(cron.name)
    commands = {
        "good": "SELECT generate_series(1, 3)",
        "bad": "SELECT 1/0",
        "held": "SELECT pg_advisory_xact_lock(1)",
        "once": "SELECT cron.unschedule('once')",
    }
    ids = {
        name: owner.value("SELECT cron.schedule(%s, %s, %s)", name, NEVER, command)
        for name, command in commands.items()
    }
    start(cron)
    owner.rows("SELECT pg_advisory_lock(1)")
    held = cron.fire("held")
    wait_for(lambda: cron.firing(held))
    for name in commands:
        cron.outcome(cron.fire(name))
    cron.rows("SELECT cron.alter_job(%s, command := 'SELECT 2')", ids["good"])
    assert owner.value("SELECT cron.schedule('once', %s, 'SELECT 1')", NEVER) > ids["once"]

    notices = []
    owner.conn.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    assert owner.rows("DELETE FROM cron.job_run_details") == "DELETE 0"
    assert len(notices) == 1 and "prunes itself" in notices[0]
    runs = owner.rows("SELECT * FROM cron.job_run_details ORDER BY runid")
    assert [(run.jobid, run.command, run.status) for run in runs] == [
        (ids[name], commands[name], status)
        for name, status in [
            ("held", "running"),
            ("good", "succeeded"),
            ("bad", "failed"),
            ("held", "failed"),
            ("once", "succeeded"),
        ]
    ]
    assert {(run.database, run.username) for run in runs} == {(cron.name, cron.name)}
    assert (runs[0].runid, runs[0].end_time, runs[1].return_message) == (held, None, "3 rows")
    assert "division by zero" in runs[2].return_message
    assert runs[3].return_message.startswith("skipped: overlap")
    assert all(run.start_time <= run.end_time for run in runs[1:])


def test_a_job_that_deletes_old_runs_reads_none(cron, roles):
    member = roles.member("a")
    cron.put_sql("a/j", "SELECT 1")
    long_history(cron, "a/j", 50)
    delete = """WITH gone AS (DELETE FROM cron.job_run_details WHERE end_time <= now() RETURNING *)
                SELECT runid FROM gone"""
    with rows_read(member.conn, "scheduler.finished") as read:
        assert (member.rows(delete), read()) == ([], 0)
    assert member.value("SELECT count(*) FROM cron.job_run_details") == 50


def test_a_members_runs_are_found_without_a_look_at_other_jobs(cron, roles):
    member = roles.member("a")
    cron.put_sql("a/j", "SELECT 1")
    for n in range(30):
        cron.put_sql(f"j{n}", "SELECT 1")
        long_history(cron, f"j{n}", 100)
    long_history(cron, "a/j", 1)
    with rows_read(member.conn, "scheduler.finished") as read:
        assert len(member.rows("TABLE cron.job_run_details")) == 1 and read() < 10


def test_a_list_of_statements_returns_its_last_tag(cron, start):
    start(cron)
    cron.once("execute_sql", {"statement": ["RESET ALL", "VALUES (1), (2)"]})
    assert cron.value("SELECT return_message FROM cron.job_run_details") == "2 rows"


def test_the_manuals_guard_and_defaults(cron):
    cron.rows(example("pg-cron", "set_cron_defaults"))
    cron.rows(example("pg-cron", "to_regnamespace"))
    assert cron.rows("SELECT name, timezone FROM scheduler.jobs") == [
        ("nightly-analyze", "Europe/Berlin")
    ]


def test_a_run_keeps_the_role_that_it_ran_as(cron, roles, start):
    first, second = roles.member("a").role, roles.new("second").role
    start(cron)
    for role in (first, second):
        allow_role(cron, "a", role)
        assert cron.once("execute_sql", {"statement": "SELECT 1"}, "a/j").status == "succeeded"
    ran_as = "SELECT username FROM cron.job_run_details ORDER BY runid"
    assert cron.rows(ran_as) == [(first,), (second,)]
    cron.rows("SELECT scheduler.remove_job('a/j'), scheduler.remove_tenant('a')")
    assert cron.rows(ran_as) == [(first,), (second,)]


def test_no_function_that_forbids_a_plan_has_its_statements_compiled(cron):
    """What cannot avoid the forbidden plan looks costly, and takes half a second to compile."""
    forbidding = cron.rows(
        "SELECT proname, 'jit=off' = ANY (proconfig) AS spared FROM pg_proc"
        " WHERE proconfig::text ~ 'enable_[a-z]+=off'"
    )
    assert forbidding and [row.proname for row in forbidding if not row.spared] == []
