"""A logical copy of the database fires nothing until it is adopted, and nothing else is a copy."""

import re
from contextlib import closing

import pytest

from interfaces.host.programs import find_program
from sql import schema
from tests.faults.watch import SECONDLY, SHORT, counting, effects, sleepers, succeeds
from tests.support.command import command_env, scheduler
from tests.support.database import Database
from tests.support.manual import example, follow
from tests.support.servers import Postgres, wait_for
from tests.support.staging import transaction
from tests.upgrade.catalog import stage_next_version


def fill(db):
    """A job that is due and a request that waits. Returns the request's id."""
    counting(db, "tick", SECONDLY)
    counting(db, "asked")
    db.rows("UPDATE scheduler.job SET pending = false, next_at = now() WHERE name = 'tick'")
    return db.fire("asked")


def dump(db):
    file = db.postgres.dir / f"{db.name}.dump"
    db.postgres.run("pg_dump", "-Fc", "-f", file, db.url)
    return file


def restore(file, db, *options):
    db.postgres.run("pg_restore", "--no-owner", *options, "-d", db.url, file)


def is_copy(db):
    return db.value("SELECT is_copy FROM scheduler.overview")


def assert_it_says_so(copy):
    assert "This database is a copy" in scheduler(copy, "status").stdout
    verdict = scheduler(copy, "check", "--overdue", "1ms", code=None).stdout.splitlines()[0]
    assert verdict.endswith("frozen copy") and "overdue" not in verdict
    assert not copy.rows("TABLE scheduler.fire_requests")


def assert_frozen_until_thawed(copy, request):
    """It has a daemon."""
    withdrawn = copy.outcome(request)
    assert withdrawn.status == "unknown" and "the original may have run it" in withdrawn.error
    assert copy.outcome(copy.fire("asked")).status == "succeeded"
    assert (effects(copy, "asked"), effects(copy, "tick"), copy.firings("tick")) == (1, 0, [])
    assert_it_says_so(copy)
    thawed_at = copy.value("SELECT clock_timestamp()")
    assert "Adopted" in scheduler(copy, "thaw").stderr
    assert succeeds(copy, "tick").scheduled_for > thawed_at
    assert not is_copy(copy)


def assert_it_goes_on(db, request, start):
    assert not is_copy(db)
    start(db)
    assert db.outcome(request).status == "succeeded"
    succeeds(db, "tick")


@pytest.fixture
def empty(postgres):
    with closing(Database(postgres, install=False)) as database:
        yield database


@pytest.mark.parametrize("option", ["--single-transaction", "--jobs=3"])
def test_a_restored_dump(db, empty, start, option):
    request = fill(db)
    restore(dump(db), empty, option)
    assert_it_says_so(empty)
    start(empty)
    assert_frozen_until_thawed(empty, request)
    assert not is_copy(db)


def test_a_template_clone(db, start):
    request = fill(db)
    db.close()
    with closing(Database(db.postgres, f"TEMPLATE {db.name}", install=False)) as clone:
        clone.url = db.postgres.url(clone.name, db.name)
        assert_it_says_so(clone)
        start(clone)
        assert_frozen_until_thawed(clone, request)


def test_fresh_clusters_in_which_the_ids_coincide(db, start):
    ids = (
        "SELECT oid, 'scheduler.adoption'::regclass::oid AS table_id FROM pg_database"
        " WHERE datname = current_database()"
    )
    fill(db)
    with (
        Postgres() as one,
        Postgres() as other,
        closing(Database(one, install=False)) as first,
        closing(Database(other, install=False)) as second,
    ):
        restore(dump(db), first, "-1")
        first.rows("SELECT scheduler.thaw()")
        request = first.fire("asked")
        adopted_by = first.value("SELECT min(written_by::text::int) FROM scheduler.adoption")
        while second.value("SELECT pg_current_xact_id()::text::int") < adopted_by - 1:
            pass
        restore(dump(first), second, "-1")
        assert second.rows(ids) == first.rows(ids)
        assert second.rows("SELECT FROM scheduler.adoption WHERE written_by = xmin")
        start(second)
        assert_frozen_until_thawed(second, request)


def test_a_restore_in_place_under_a_running_daemon(db, start):
    request = fill(db)
    file = dump(db)
    start(db)
    succeeds(db, "tick")
    # A statement that is under way would leave its effect in the restored table. The daemon stays
    # at work on one that leaves none, and the dump has `tick` active.
    db.rows("SELECT scheduler.pause('tick')")
    db.outcome(request)
    wait_for(lambda: not db.status("tick").running)
    db.put_sql("traceless", "SELECT 1", SECONDLY)
    succeeds(db, "traceless")
    wait_for(lambda: not restore_fails(file, db))
    assert_frozen_until_thawed(db, request)


def restore_fails(file, db):
    """It drops the tables in an order of its own, and PostgreSQL may end it for a deadlock."""
    try:
        restore(file, db, "--clean", "--single-transaction")
    except AssertionError as error:
        assert "deadlock detected" in str(error)
        return True
    return False


@pytest.mark.parametrize("last", ["TRIGGER", "request"])
def test_a_daemon_that_connects_in_the_middle_of_a_restore(db, empty, start, last):
    """A serial restore makes the triggers last. A parallel one may fill any table last."""
    request = fill(db)
    file, server = dump(db), db.postgres
    entries = server.run("pg_restore", "--list", file).splitlines()
    marks = {"TRIGGER": [" TRIGGER "], "request": ["DATA scheduler request ", " request_pkey "]}
    late = [entry for entry in entries if any(mark in entry for mark in marks[last])]

    def restore_only(chosen):
        (listed := server.dir / f"{db.name}.list").write_text("\n".join(chosen))
        restore(file, empty, "--use-list", listed)

    restore_only(entry for entry in entries if entry not in late)
    daemon = start(empty, wait=False)
    wait_for(lambda: "checked_for_copy" in daemon.log or "being restored" in daemon.log)
    assert not empty.rows("TABLE scheduler.firings")
    restore_only(late)
    assert_frozen_until_thawed(empty, request)


def test_a_subscriber(start):
    with (
        Postgres(wal_level="logical") as server,
        closing(Database(server)) as db,
        closing(Database(server, install=False)) as copy,
    ):
        restore(dump(db), copy, "--schema-only")
        copy.rows("CREATE TABLE effect (job text)")
        server.admin("CREATE PUBLICATION p FOR ALL TABLES", database=db.name)
        # Within one cluster, a subscription that makes its own slot waits for itself.
        server.admin("SELECT pg_create_logical_replication_slot('s', 'pgoutput')", database=db.name)
        server.admin(
            f"CREATE SUBSCRIPTION s CONNECTION '{server.url(db.name)}' PUBLICATION p"
            " WITH (create_slot = false)",
            database=copy.name,
        )
        db.rows("CREATE TABLE effect (job text)")
        db.rows("SELECT scheduler_mq.create_queue('q'), scheduler_mq.send('q', 't', 'first')")
        request = fill(db)
        wait_for(lambda: not copy.rows("SELECT FROM pg_subscription_rel WHERE srsubstate <> 'r'"))
        wait_for(lambda: copy.rows("TABLE scheduler.request"))
        assert_it_says_so(copy)
        daemon = start(copy, wait=False)
        wait_for(lambda: "subscribes to the original's jobs" in daemon.log)
        assert not copy.rows("TABLE scheduler.firings")

        server.admin("DROP SUBSCRIPTION s", database=copy.name)
        assert_frozen_until_thawed(copy, request)
        assert copy.value("SELECT scheduler_mq.send('q', 't', 'second')") == 2


@pytest.mark.parametrize("init", ["init", "init --pg-cron"])
def test_a_schema_only_restore_is_named_with_a_remedy_that_works(db, empty, init):
    scheduler(db, *init.split())
    restore(dump(db), empty, "--schema-only")
    for command in ("status", "init --print", "init"):
        refusal = scheduler(empty, *command.split(), code=None)
        assert refusal.returncode and "without its data" in refusal.stderr
    drop, again = re.findall("`(.*?)`", refusal.stderr)
    assert again == f"scheduler {init}"
    empty.rows(drop)
    assert "is new" in scheduler(empty, *init.split()).stderr


def test_a_daemon_that_starts_before_the_data_is_restored_waits_for_it(db, empty, start):
    request = fill(db)
    restore(file := dump(db), empty, "--schema-only")
    daemon = start(empty, wait=False)
    wait_for(lambda: "without its data" in daemon.log)
    restore(file, empty, "--data-only", "--single-transaction")
    assert_frozen_until_thawed(empty, request)


@pytest.mark.parametrize("table", ["adoption", "job", "request"])
def test_data_that_is_restored_into_an_installed_schema(db, table):
    fill(db)
    with closing(Database(db.postgres)) as copy:
        copy.rows("SET search_path = ''; SELECT scheduler.schedule('own', '@daily', 'SELECT 1')")
        assert not is_copy(copy)
        restore(dump(db), copy, "--data-only", f"--table={table}")
        assert is_copy(copy)


@pytest.mark.parametrize("call", ["thaw()", "cancel('asked')", "remove_job('asked')"])
def test_a_request_is_withdrawn_truly_with_no_daemon(db, empty, call):
    request = fill(db)
    restore(dump(db), empty)
    empty.rows(f"SELECT scheduler.{call}")
    assert empty.firing(request).status == "unknown"


def test_a_request_on_the_copy_fires_and_one_from_an_earlier_copy_does_not(db, empty, start):
    fill(db)
    restore(dump(db), empty)
    request = empty.fire("asked")
    with closing(Database(db.postgres, install=False)) as second:
        restore(dump(empty), second)
        start(second)
        assert second.outcome(request).status == "unknown"
    start(empty)
    assert empty.outcome(request).status == "succeeded"


@pytest.mark.parametrize("call", ["freeze()", "thaw()", "cancel('asked')"])
def test_an_open_transaction_on_a_copy_holds_up_no_daemon(db, empty, start, call):
    request = fill(db)
    counting(db, "other")
    db.rows("UPDATE scheduler.job SET pending = false WHERE name = 'other'")  # or a thaw locks it
    restore(dump(db), empty)
    with transaction(empty) as user, user.transaction(force_rollback=True):
        user.execute(f"SELECT scheduler.{call}")
        start(empty)
        assert empty.outcome(empty.fire("other")).status == "succeeded"
    assert_frozen_until_thawed(empty, request)


def test_an_upgrade_adopts_no_copy(db, empty, monkeypatch):
    restore(dump(db), empty)
    stage_next_version(monkeypatch, schema.API)
    for each in (db, empty):
        schema.migrate(each.conn)
    assert (is_copy(db), is_copy(empty)) == (False, True)


def test_the_manuals_restore_with_a_firing_in_flight(db, empty, start, tmp_path):
    start(db)
    db.put_sql("long", "SELECT pg_sleep(600)")
    in_flight = db.fire("long")
    wait_for(lambda: sleepers(db))
    folder = find_program("pg_dump").removesuffix("/pg_dump")
    env = command_env(db, COPY=empty.url)
    follow(f"PATH={folder}:$PATH\n" + example("backups", "pg_restore"), tmp_path, env)
    assert not empty.rows("SELECT FROM scheduler.daemons WHERE alive")
    start(empty, silence=SHORT)
    assert empty.outcome(in_flight).status == "unknown"
    assert is_copy(empty)
    follow(example("backups", "scheduler thaw"), tmp_path, env)
    assert not is_copy(empty)


def test_upkeep_and_a_rename_make_no_copy(own_db, start):
    db, server = own_db, own_db.postgres
    request = fill(db)
    db.rows("CREATE INDEX by_hand ON scheduler.adoption (table_id)")
    for upkeep in ("VACUUM FREEZE", "VACUUM FULL", "CLUSTER scheduler.adoption USING by_hand"):
        server.admin(upkeep, database=db.name)
    db.close()
    server.admin(f"ALTER DATABASE {db.name} RENAME TO renamed")
    db.url = server.url("renamed", db.name)
    assert_it_goes_on(db, request, start)


def test_pg_upgrade_makes_no_copy_and_adopts_none(own_db, start):
    db, old = own_db, own_db.postgres
    request = fill(db)
    db.close()
    old.admin(f"CREATE DATABASE clone TEMPLATE {db.name}")
    old.stop()
    with Postgres() as new:
        new.stop()
        programs = find_program("pg_upgrade").removesuffix("/pg_upgrade")
        folders = ("-b", programs, "-B", programs, "-d", old.data, "-D", new.data)
        new.run(
            "pg_upgrade", "--no-sync", "-U", "postgres", "-p", old.port, "-P", new.port, *folders
        )
        new.start()
        assert new.admin("SELECT is_copy FROM scheduler.overview", database="clone") == [(True,)]
        db.url = new.url(db.name, db.name)
        assert_it_goes_on(db, request, start)
