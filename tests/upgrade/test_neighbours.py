"""Publications, backups and direct writes, in a new database and through an upgrade."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from sql import connect, schema
from tests.support.command import scheduler
from tests.support.database import Database
from tests.support.servers import Postgres, wait_for
from tests.support.staging import AT_THE_GATE, blocked, gate, until_state
from tests.upgrade.catalog import new_role, relations, stage_next_version

PUBLISH = "CREATE PUBLICATION everything FOR ALL TABLES"


def test_every_table_can_be_changed_under_a_publication(db):
    """If this fails for a new table, give it a primary key."""
    db.postgres.admin(PUBLISH, database=db.name)
    tables = relations(db, "r")
    assert "scheduler.cancellation" in tables
    for table in tables:
        db.rows(f"DELETE FROM {table} WHERE false")


def test_a_published_database_is_upgraded_and_works(old, start):
    old.postgres.admin(PUBLISH, database=old.name)
    start(old)
    scrape = {"statement": "SELECT scheduler_mq.scrape_metrics()"}
    assert old.once("execute_sql", scrape).status == "succeeded"
    wait_for(lambda: not old.rows("TABLE scheduler.cancellation"))


@pytest.fixture
def pair():
    """Two empty databases on a server that can replicate."""
    with (
        Postgres(wal_level="logical", wal_retrieve_retry_interval="100ms") as server,
        closing(Database(server, install=False)) as source,
        closing(Database(server, install=False)) as copy,
    ):
        yield source, copy


def subscribe(source, copy):
    server = source.postgres
    server.admin(PUBLISH, database=source.name)
    # Within one server, CREATE SUBSCRIPTION would wait for itself if it made the slot.
    slot = "SELECT pg_create_logical_replication_slot('copy', 'pgoutput')"
    server.admin(slot, database=source.name)
    server.admin(
        f"CREATE SUBSCRIPTION copy CONNECTION '{server.url(source.name)}'"
        " PUBLICATION everything WITH (create_slot = false)",
        database=copy.name,
    )


def migrate_both(source, copy, subscriber_first):
    for db in (copy, source) if subscriber_first else (source, copy):
        schema.migrate(db.conn)
    copy.postgres.admin("ALTER SUBSCRIPTION copy REFRESH PUBLICATION", database=copy.name)


def catch_up(source, copy):
    def contents(db):
        tables = relations(db, "r") - {"scheduler.adoption"}  # each side adds rows of its own
        return {table: sorted(map(repr, db.rows(f"TABLE {table}"))) for table in tables}

    wait_for(lambda: not copy.rows("SELECT FROM pg_subscription_rel WHERE srsubstate <> 'r'"))
    wait_for(lambda: contents(copy) == contents(source), what="the subscriber to catch up")


@pytest.mark.parametrize("subscriber_first", [True, False])
def test_a_subscriber_follows_an_install(pair, subscriber_first):
    source, copy = pair
    subscribe(source, copy)
    migrate_both(source, copy, subscriber_first)
    source.put_sql("job", "SELECT 1")
    catch_up(source, copy)
    assert copy.rows("SELECT name FROM scheduler.jobs") == [("job",)]


@pytest.mark.parametrize("subscriber_first", [True, False])
def test_a_subscriber_follows_an_upgrade_and_later_work(release, pair, start, subscriber_first):
    source, copy = pair
    for db in pair:
        release.run(db, "init")
    copy.rows(f"TRUNCATE {', '.join(relations(copy, 'r'))}")
    source.rows("SELECT scheduler_mq.create_queue('q')")
    source.rows("SELECT scheduler_mq.scrape_metrics(); " * 2)
    subscribe(source, copy)
    catch_up(source, copy)

    migrate_both(source, copy, subscriber_first)
    daemon = start(source)
    source.put_sql("long", AT_THE_GATE)
    with gate(source):
        firing = source.fire("long")
        wait_for(lambda: blocked(source))
        source.rows("SELECT scheduler.cancel('long'); " * 2)
        assert source.outcome(firing).status == "failed"
    source.rows("UPDATE scheduler_mq.queue_stats SET scraped_at = '2020-01-01'")
    source.rows("SELECT scheduler_mq.scrape_metrics()")
    assert daemon.stop() == 0
    catch_up(source, copy)
    assert copy.firing(firing).status == "failed"
    assert copy.value("SELECT is_copy FROM scheduler.overview")
    assert len(copy.rows("TABLE scheduler_mq.queue_stats")) == 1


def test_a_role_that_reads_all_data_can_dump(db):
    key = scheduler(db, "receiver-key", "reporting").stdout.strip()
    backup = new_role(db, "backup")
    db.postgres.admin(f"GRANT pg_read_all_data TO {backup}")
    assert key in db.postgres.run("pg_dump", db.postgres.url(db.name, backup))


def test_an_upgrade_opens_the_keys_to_no_role_that_they_were_hidden_from(old):
    analyst, by_column, backup = (new_role(old, name) for name in ("all", "column", "backup"))
    old.postgres.admin(f"ALTER ROLE {backup} BYPASSRLS; GRANT {analyst} TO {backup}")
    old.rows(f"""
        GRANT USAGE ON SCHEMA scheduler TO {analyst}, {by_column};
        GRANT SELECT ON ALL TABLES IN SCHEMA scheduler TO {analyst}, PUBLIC;
        GRANT SELECT (key) ON scheduler.receiver_key TO {by_column};
    """)

    def keys(role):
        with connect(old.postgres.url(old.name, role)) as conn:
            return conn.execute("SELECT key FROM scheduler.receiver_key").fetchall()

    assert not keys(analyst) and not keys(by_column) and keys(backup)
    schema.migrate(old.conn)
    assert keys(backup)
    for role in (analyst, by_column):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            keys(role)


def test_an_upgrade_completes_the_direct_writes_that_a_release_accepted(release, old, start):
    old.rows("SELECT scheduler.thaw()")
    for name in ("off", "off, edited", "moved", "gone"):
        old.put_sql(name, "SELECT 1", "@yearly")
    for name in ("on", "on, edited"):
        old.put_sql(name, "SELECT 1", "@every 1s", active=False)
    with release.daemon(old):
        until_state(old, "gone", "active")
    requested = old.fire("gone")
    old.rows("""
        UPDATE scheduler.job SET active = false, next_at = now() WHERE name LIKE 'off%';
        UPDATE scheduler.jobs SET active = true WHERE name LIKE 'on%';
        UPDATE scheduler.jobs SET schedule = '@every 1s' WHERE name = 'moved';
        DELETE FROM scheduler.jobs WHERE name = 'gone';
    """)
    old.put_sql("off, edited", "SELECT 2", "@yearly")
    old.put_sql("on, edited", "SELECT 2", "@every 1s")

    start(old)
    for name in ("on", "on, edited", "moved"):
        wait_for(lambda name=name: old.firings(name, "succeeded"), what=name)
    for name in ("off", "off, edited"):
        assert not old.firings(name) and old.status(name).next_at is None
    assert len(old.firings("done")) == 1
    assert "removed" in old.firing(requested).error
    noted = "SELECT name, version FROM scheduler.job_versions WHERE changed_by = 'a direct write'"
    assert sorted(old.rows(noted)) == [("moved", 2), ("off", 2), ("on", 2)]


def test_users_own_tables_in_our_schema_are_not_guarded(old, monkeypatch):
    schema.migrate(old.conn)
    stage_next_version(monkeypatch, schema.API)
    schema.migrate(old.conn)
    with connect(old.url) as conn:
        conn.execute("INSERT INTO scheduler.noted VALUES ('mine')")
    assert old.rows("TABLE scheduler.notes") == [("mine",)]


def test_a_call_that_waited_for_the_upgrade_is_no_direct_write(old):
    old.rows("""
        CREATE OR REPLACE FUNCTION scheduler.freeze() RETURNS void LANGUAGE plpgsql
        SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$ BEGIN
            PERFORM pg_advisory_xact_lock_shared(1);
            UPDATE scheduler.installation SET frozen_by = 'late';
        END $$
    """)
    with connect(old.url) as caller, ThreadPoolExecutor() as threads:
        with gate(old):
            call = threads.submit(caller.execute, "SELECT scheduler.freeze()")
            wait_for(lambda: blocked(old))
            schema.migrate(old.conn)
        call.result()
    assert old.value("SELECT frozen_by FROM scheduler.overview") == "late"
