"""Upgrading a database that a released version has filled."""

import subprocess
from contextlib import closing

import pytest

from interfaces.host.programs import find_program
from sql import connect, schema
from tests.support.command import scheduler
from tests.support.database import Database
from tests.support.servers import wait_for
from tests.upgrade.catalog import dump, new_role
from tests.upgrade.releases import LEVELS, add_users_own

PUBLIC = [
    *("scheduler.jobs", "scheduler.job_status", "scheduler.troubled_jobs", "scheduler.firings"),
    *("scheduler.fire_requests", "scheduler.job_versions", "scheduler.daemons"),
    *("scheduler.overview", "scheduler_mq.queues", "scheduler_mq.queue_stats", "public.report"),
]
MOVING = {"schema_version", "oldest_age"}


def readings(db):
    """A query for each public view, on the columns that it has now."""
    for view in PUBLIC:
        columns = [column.name for column in db.conn.execute(f"TABLE {view}").description]
        yield f"SELECT {', '.join(c for c in columns if c not in MOVING)} FROM {view}"
    yield "SELECT scheduler.key_for('reporting')"


def read(db, query):
    cursor = db.conn.execute(query)
    return [column.type_code for column in cursor.description], sorted(map(repr, cursor))


def psql(db, script, *options):
    command = [find_program("psql"), "-X", *options, db.url]
    return subprocess.run(command, input=script, capture_output=True, text=True, timeout=120)


@pytest.fixture(scope="session")
def fresh(postgres, filled):
    """The schema of a new install, to which users have added the same as to the old one."""
    with closing(Database(postgres)) as db:
        add_users_own(db, filled)
        return dump(db)


def test_the_old_database_holds_some_of_everything(release, old):
    def values(column, view):
        return {value for (value,) in old.rows(f"SELECT {column} FROM scheduler.{view}")}

    assert schema.installed(old.conn) == release.version
    assert values("action", "firings WHERE status = 'succeeded'") == {
        *("execute_sql", "send_mq_message", "nats_publish")
    }
    assert values("state", "job_status") == {"active", "paused", "pending", "done", "invalid"}
    assert values("status", "firings") == {"running", "succeeded", "failed", "skipped", "unknown"}
    assert values("removed", "job_versions WHERE version > 1") == {True, False}
    assert all(old.rows(query) for query in readings(old))


def test_everything_reads_the_same_and_no_history_is_rewritten(old):
    files = "SELECT pg_relation_filenode('scheduler.finished'), array_agg(xmin::text ORDER BY id)"
    queries = [*readings(old), f"{files} FROM scheduler.finished"]
    before = {query: read(old, query) for query in queries}
    scheduler(old, "init")
    assert schema.installed(old.conn) == schema.VERSION
    assert {query: read(old, query) for query in queries} == before
    messages = "SELECT message_type, body, deliveries FROM scheduler_mq.read('orders', '1h', 9)"
    assert old.rows(messages) == [("order", "first", 2), ("order", '{"n":1.5}', 1)]


def test_stored_messages_stay_whole_and_where_they_are(old):
    columns = "queue, id, message_type, body, sent_at, deliveries"
    places = "SELECT pg_relation_filenode(tableoid), ctid, xmin FROM scheduler_mq.message"
    stored = old.rows(f"SELECT {columns} FROM scheduler_mq.message ORDER BY id")
    before = old.rows(places)
    schema.migrate(old.conn)
    assert old.rows(places) == before and len(stored) == 2
    with connect(old.postgres.url(old.name, f"{old.owner}_queue")) as consumer:
        shown = f"SELECT {columns}, job_name, firing_id, scheduled_for FROM scheduler_mq.messages"
        assert consumer.execute(shown).fetchall() == [(*row, None, None, None) for row in stored]
        ack = "SELECT scheduler_mq.ack(queue, id, deliveries) FROM scheduler_mq.messages"
        assert consumer.execute(ack).fetchall() == [(True,), (True,)]


def test_the_schema_equals_a_fresh_installs(old, fresh):
    schema.migrate(old.conn)
    assert dump(old) == fresh


def test_the_levels_are_recognised(old):
    schema.migrate(old.conn)
    stored = old.rows("SELECT role_name, level FROM scheduler.access_grant")
    granted = [(f"{old.owner}_{level}", level) for level in LEVELS]
    assert set(stored) == {*granted, (f"{old.owner}_manage", "read")}


def test_a_new_daemon_upgrades_it_and_takes_up_its_work(old, start):
    [(requested,)] = old.rows("SELECT id FROM scheduler.fire_requests")
    start(old)
    assert old.outcome(requested).status == "succeeded"
    url = {level: old.postgres.url(old.name, f"{old.owner}_{level}") for level in LEVELS}
    scheduler(url["manage"], "thaw")
    scheduler(url["manage"], "add", "new", "@every 1s", "execute_sql", "statement=SELECT 1")
    scheduler(url["manage"], "fire", "queued", "--wait")
    wait_for(lambda: old.firings("new", "succeeded"))
    assert "größe" in scheduler(url["read"], "status").stdout
    assert "orders" in scheduler(url["queue"], "queue", "list").stdout
    assert old.value("SELECT public.tidy()") == 1


@pytest.mark.parametrize("who", ["superuser", "member"])
def test_whoever_upgrades_the_owner_stays(old, fresh, who):
    role = new_role(old, who)
    right = f"ALTER ROLE {role} SUPERUSER" if who == "superuser" else f"GRANT {old.owner} TO {role}"
    old.postgres.admin(right)
    with connect(old.postgres.url(old.name, role)) as conn:
        schema.migrate(conn)
        assert conn.execute("SELECT current_user").fetchone() == (role,)
    assert dump(old) == fresh


def test_another_role_is_told_who_can_upgrade(old):
    url = old.postgres.url(old.name, f"{old.owner}_manage")
    assert "connect as the schema's owner" in scheduler(url, "init", code=1).stderr


def test_the_printed_upgrade_does_the_same(release, old, fresh):
    script = scheduler(old, "init", "--print").stdout
    assert schema.installed(old.conn) == release.version
    done = psql(old, script, "-v", "ON_ERROR_STOP=1")
    assert (done.returncode, done.stderr) == (0, "")
    assert dump(old) == fresh
    [line] = scheduler(old, "init", "--print").stdout.splitlines()
    assert line.startswith("--")


def test_a_script_for_another_version_changes_nothing(release, old):
    def refused(script):
        before = dump(old)
        done = psql(old, script, "-v", "ON_ERROR_ROLLBACK=on")  # goes on after an error
        return "this script is for schema version" in done.stderr and dump(old) == before

    assert refused(scheduler(None, "init", "--print").stdout)
    schema.migrate(old.conn)
    assert refused(schema.script(release.version))


def test_a_change_to_a_released_api_comes_with_a_migration(release):
    """Only a new version makes a database take the new API, and old daemons stop."""
    released = sorted((release.folder / "sql" / "api").glob("*.sql"))
    unchanged = "\n".join(file.read_text("utf-8") for file in released) == schema.API
    assert unchanged or release.version < schema.VERSION, "add a migration; it may be empty"
