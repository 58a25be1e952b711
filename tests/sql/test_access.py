"""The SQL interface and `grant`, with real roles."""

from contextlib import closing

import psycopg
import pytest

from sql import connect
from tests.support.command import scheduler, scheduler_json
from tests.support.servers import wait_for

READ = {
    "job_faults",
    "full_name",
    "glob_regex",
    "is_selected",
    "latest_firings",
    "latest_matching",
    "firings_between",
    "usual_duration",
    "last_error",
    "managed_tenants",
    "start_offset",
    "timeline_survey",
}
MANAGE = {
    *("put_job", "put_group", "remove_job", "pause", "resume", "schedule", "unschedule"),
    *("fire", "fire_missed", "cancel", "freeze", "thaw"),
}
QUEUE = {"create_queue", "send", "read", "ack", "hide", "listen", "purge_queue", "scrape_metrics"}
OUR_PATH = "search_path=pg_catalog, pg_temp, pg_scheduler"
OURS = "::regnamespace::text IN ('scheduler', 'scheduler_mq')"


def role(db, level=None):
    """The URL of a new role."""
    name = f'{db.name} "{level}'
    db.postgres.admin(psycopg.sql.SQL("CREATE ROLE {} LOGIN").format(psycopg.sql.Identifier(name)))
    if level:
        told = scheduler(db, "grant", name, level).stderr
        assert ("daemon's privileges" in told) == (level == "manage")
    return psycopg.conninfo.make_conninfo(db.url, user=name)


def reach(url):
    """The functions that it may call, the relations it may read, and those it may write."""
    relations = f"SELECT relname FROM pg_class WHERE relnamespace{OURS} AND relkind <> 'i' AND "
    with connect(url) as conn:
        return [
            {name for (name,) in conn.execute(query)}
            for query in (
                f"SELECT proname FROM pg_proc WHERE pronamespace{OURS}"
                " AND has_function_privilege(oid, 'EXECUTE')",
                relations + "has_table_privilege(oid, 'SELECT')",
                relations + "has_table_privilege(oid, 'INSERT, UPDATE, DELETE, TRUNCATE, TRIGGER')",
            )
        ]


def test_public_can_do_nothing(db):
    url = role(db)
    assert reach(url) == [set(), set(), set()]
    assert "scheduler grant" in scheduler(url, "status", code=1).stderr
    assert "no role" in scheduler(db, "grant", "public", "read", code=2).stderr


def test_read_sees_all_but_keys_and_changes_nothing(db):
    db.put_sql("j", "SELECT 1")
    url = role(db, "read")
    functions, readable, writable = reach(url)
    assert (functions, writable) == (READ | {"reads_all"}, set())
    assert {"jobs", "firings", "job_status", "daemons", "job_versions"} <= readable
    assert not readable & {"receiver_key", "message", "messages", "queues"}
    for args in (["status"], ["show", "j"], ["history"], ["history", "j", "--failed"]):
        scheduler(url, *args)
    edited = scheduler(url, "export").stdout.replace("SELECT 1", "SELECT 2")
    assert scheduler_json(url, "apply", "-", "--dry-run", input=edited)["changed"]
    for args in (["pause", "j"], ["apply", "-"], ["receiver-key", "r"], ["grant", db.name, "read"]):
        told = scheduler(url, *args, input=edited, code=1).stderr
        assert "permission denied" in told
        assert ("connect as the schema's owner" in told) == (args[0] in ("receiver-key", "grant"))


def test_manage_runs_every_writing_command_under_its_own_name(db):
    url = role(db, "manage")
    functions, readable, writable = reach(url)
    assert (functions, writable) == (MANAGE | READ | {"reads_all", "manages_all"}, set())
    assert "receiver_key" not in readable
    scheduler(url, "add", "j", "@daily", "execute_sql", "statement=SELECT 1")
    scheduler(url, "edit", "j", "--schedule", "@hourly")
    for command in ("pause", "resume", "fire", "cancel"):
        scheduler(url, command, "j")
    scheduler(url, "freeze", "--wait")
    scheduler(url, "thaw")
    scheduler(url, "apply", "-", "--prune", "*", input="[jobs]")
    authors = db.rows("SELECT changed_by FROM scheduler.job_versions")
    assert authors == [(f'{db.name} "manage',)] * 5


def test_queue_reaches_only_the_queue(db):
    url = role(db, "queue")
    assert reach(url) == [QUEUE | {"uses_all"}, {"queues", "messages", "queue_stats"}, set()]
    scheduler(url, "queue", "create", "q")
    with connect(url) as conn:
        [sent] = conn.execute("SELECT scheduler_mq.send('q', 't', 'b')").fetchone()
        assert conn.execute("TABLE scheduler_mq.queues").fetchone()[:2] == ("q", 1)
        assert conn.execute("SELECT * FROM scheduler_mq.read('q')").fetchall() == [
            (sent, "t", "b", 1)
        ]
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            conn.execute("TABLE scheduler.jobs")
    assert scheduler_json(url, "queue", "list")[0]["depth"] == 1


def test_definer_functions_pin_their_search_path(db):
    found = db.rows(
        f"SELECT proname, proconfig FROM pg_proc WHERE pronamespace{OURS} AND prosecdef"
    )
    assert {name for name, _ in found} >= MANAGE | QUEUE
    assert all(OUR_PATH in settings for _, settings in found)


def test_a_job_is_scheduled_with_the_callers_transaction(db, start):
    start(db)
    with closing(connect(role(db, "manage"))) as app:
        for name, end in (("undone", "ROLLBACK"), ("kept", "COMMIT")):
            app.execute("BEGIN")
            app.execute("SELECT scheduler.schedule(%s, '@every 1s', 'SELECT 1')", [name])
            app.execute("SELECT scheduler.fire(%s)", [name])
            assert db.once("execute_sql", {"statement": "SELECT 1"}).status == "succeeded"
            assert db.firings(name) == []
            app.execute(end)
    wait_for(lambda: {firing.manual for firing in db.firings("kept")} == {True, False})
    for view in ("jobs", "job_versions", "firings", "fire_requests"):
        assert not db.rows(f"SELECT 1 FROM scheduler.{view} v WHERE v::text LIKE '%undone%'")
