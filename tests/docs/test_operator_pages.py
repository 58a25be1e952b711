"""Runs the examples in the operator's pages of the manual."""

import re
import subprocess
import sys
from contextlib import closing

import psycopg
import pytest

from sql import schema
from tests.support.command import command_env, scheduler
from tests.support.database import Database
from tests.support.manual import example, follow, page, terminal
from tests.support.servers import Postgres, wait_for

VACUUMED = "SELECT vacuum_count * analyze_count FROM pg_stat_user_tables WHERE relname = 'orders'"


def blocks(name, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", page(name), re.MULTILINE | re.DOTALL)
    assert found
    return found


def shell(db, name, folder):
    follow("".join(blocks(name, "sh")), folder, command_env(db))


def test_commands(db, start, tmp_path):
    db.rows("CREATE TABLE orders ()")
    start(db)
    shell(db, "commands", tmp_path)
    assert db.firings("nightly-vacuum", "succeeded")
    assert db.value("SELECT version FROM scheduler.job_versions WHERE removed") == 6


def test_jobs_files(db, tmp_path):
    first, *others = blocks("jobs-files", "toml")
    (tmp_path / "jobs.toml").write_text(first)
    (tmp_path / "jobs.d").mkdir()
    for number, text in enumerate(others):
        (tmp_path / "jobs.d" / f"{number}.toml").write_text(text)
    shell(db, "jobs-files", tmp_path)
    assert db.rows("SELECT name, version FROM scheduler.jobs ORDER BY name") == [
        ("analyze", 1),
        ("billing/close", 1),
        ("nightly-vacuum", 1),
        ("reports.daily", 1),
    ]


def test_sql(db, start):
    db.rows("CREATE TABLE orders ()")
    start(db)
    for block in blocks("sql", "sql"):
        db.rows(block)
    wait_for(lambda: db.firings("analyze", "succeeded"))
    wait_for(lambda: db.status("trial-ends.42").state == "active")


def test_the_queues_consumer(db, start, tmp_path):
    start(db)
    follow(example("queue", "queue create"), tmp_path, command_env(db))
    role = f"{db.name}_consumer"
    db.postgres.admin(f"CREATE ROLE {role} LOGIN")
    scheduler(db, "grant", role, "queue", "--queue", "orders")
    command = [sys.executable, "-c", *blocks("queue", "python"), db.postgres.url(db.name, role)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as consumer:
        try:
            wait_for(lambda: db.value("SELECT depth FROM scheduler_mq.queues") == 0)
            db.outcome(db.fire("close-day"))
            wait_for(lambda: db.value("SELECT depth FROM scheduler_mq.queues") == 0)
        finally:
            consumer.kill()
        assert consumer.stdout.readlines() == [
            f'close_day {{"region":"eu"}} (delivery 1) for {firing.scheduled_for}\n'
            for firing in db.firings("close-day")
        ]
    db.outcome(db.fire("close-day"))
    assert "close-day" in follow(example("queue", "queue drop"), tmp_path, command_env(db))
    assert not db.rows("TABLE scheduler_mq.queues")


@pytest.fixture
def app():
    """The database `app` with the recipes' tables, and the daemon's role as the manual makes it."""
    with Postgres() as server, closing(Database(server, install=False)) as db:
        server.admin("CREATE ROLE app LOGIN")
        server.admin("CREATE DATABASE app OWNER app")
        server.admin(example("install", "CREATE ROLE scheduler"))
        server.admin(example("../README", "GRANT"))
        with psycopg.connect(server.url("app", "app"), autocommit=True) as db.owner:
            db.owner.execute(*blocks("recipes", "sql"))
            db.url = server.url("app", "scheduler")
            yield db


def test_the_readmes_job_does_its_work(app, tmp_path):
    script = example("../README", "scheduler add").replace(
        "localhost", f"127.0.0.1:{app.postgres.port}"
    )
    with terminal(script, tmp_path, command_env()):
        wait_for(lambda: schema.installed(app.conn) and app.rows("TABLE scheduler.daemons"))
        record = app.outcome(app.fire("nightly-vacuum"))
        assert (record.status, record.warnings) == ("succeeded", None)
        wait_for(lambda: app.value(VACUUMED))


@pytest.fixture
def recipes(app, start, tmp_path):
    start(app)
    jobs = "".join(blocks("recipes", "toml"))
    scheduler(app, "apply", "-", input=jobs, SCHEDULER_COMMANDS=tmp_path)
    yield app
    assert not app.rows("SELECT * FROM scheduler.firings WHERE warnings > 0")


def test_the_vacuum_recipe(recipes):
    scheduler(recipes, "fire", "nightly-vacuum", "--wait")
    wait_for(lambda: recipes.value(VACUUMED))


def test_the_reindex_recipe_clears_up_after_an_interrupted_one(recipes):
    indexes = "SELECT indexrelid, indisvalid FROM pg_index WHERE indrelid = 'orders'::regclass"
    [before] = recipes.rows(indexes)
    with psycopg.connect(recipes.url) as writer:
        writer.execute("INSERT INTO orders VALUES (1)")
        firing = recipes.fire("weekly-reindex")
        wait_for(lambda: len(recipes.rows(indexes)) == 2)
        scheduler(recipes, "cancel", "weekly-reindex")
        assert recipes.outcome(firing).status == "failed"
    scheduler(recipes, "fire", "weekly-reindex", "--wait")
    [after] = recipes.rows(indexes)
    assert after.indisvalid
    assert after.indexrelid != before.indexrelid


def test_the_recipe_for_today(recipes):
    recipes.owner.execute(
        "CREATE TABLE all_events PARTITION OF events DEFAULT;"
        "INSERT INTO events SELECT at, 'hourly'"
        " FROM generate_series(timestamptz '2020-01-01 14:00Z', '2020-01-01 17:00Z', '1 hour') at"
    )
    firing = recipes.value(
        "SELECT scheduler.fire('daily-total', scheduled_for => '2020-01-02 15:05Z')"
    )
    assert recipes.outcome(firing).status == "succeeded"
    assert recipes.rows("SELECT day::text, events FROM event_totals") == [("2020-01-02", 3)]


def test_the_partition_recipe(recipes):
    recipes.owner.execute(
        "CREATE TABLE events_20200101 PARTITION OF events"
        " FOR VALUES FROM ('2020-01-01') TO ('2020-01-02');"
        "INSERT INTO events VALUES ('2020-01-01 12:00', 'old')"
    )
    scheduler(recipes, "fire", "events-upkeep", "--wait")
    recipes.rows("INSERT INTO events VALUES (now(), 'new'), (now() + '6 days', 'new')")
    scheduler(recipes, "fire", "events-upkeep", "--wait")
    assert recipes.rows("TABLE event_counts") == [("new", 2)]
    homes = recipes.rows(
        "SELECT DISTINCT relowner::regrole::text, relnamespace::regnamespace::text"
        " FROM pg_class WHERE relispartition"
    )
    assert homes == [("app", "public")]
