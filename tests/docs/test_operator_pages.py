"""Runs the examples in the operator's pages of the manual."""

import re
import subprocess
import sys

import psycopg
import pytest

from tests.support.command import command_env, scheduler
from tests.support.manual import follow, page
from tests.support.servers import wait_for


def blocks(name, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", page(name), re.MULTILINE | re.DOTALL)
    assert found
    return found


def shell(db, name, folder):
    follow("".join(blocks(name, "sh")), folder, command_env(db))


def test_commands(db, start, tmp_path):
    start(db)
    shell(db, "commands", tmp_path)
    assert db.firings("nightly-vacuum", "succeeded")
    assert db.value("SELECT version FROM scheduler.job_versions WHERE removed") == 6


def test_jobs_files(db, tmp_path):
    (tmp_path / "jobs.toml").write_text(*blocks("jobs-files", "toml"))
    shell(db, "jobs-files", tmp_path)
    assert db.rows("SELECT name, version FROM scheduler.jobs ORDER BY name") == [
        ("nightly-vacuum", 1),
        ("reports.daily", 1),
    ]


def test_sql(db, start):
    start(db)
    for block in blocks("sql", "sql"):
        db.rows(block)
    wait_for(lambda: db.firings("analyze", "succeeded"))
    wait_for(lambda: db.status("trial-ends.42").state == "active")


def test_the_queues_consumer(db, start, tmp_path):
    start(db)
    shell(db, "queue", tmp_path)
    role = f"{db.name}_consumer"
    db.postgres.admin(f"CREATE ROLE {role} LOGIN")
    scheduler(db, "grant", role, "queue")
    command = [sys.executable, "-c", *blocks("queue", "python"), db.postgres.url(db.name, role)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as consumer:
        try:
            wait_for(lambda: db.value("SELECT depth FROM scheduler_mq.queues") == 0)
        finally:
            consumer.kill()
        assert consumer.stdout.readline() == 'close_day {"region":"eu"} (delivery 1)\n'


@pytest.fixture
def recipes(db, start):
    start(db)
    db.rows(*blocks("recipes", "sql"))
    scheduler(db, "apply", "-", input="".join(blocks("recipes", "toml")))
    return db


def test_the_vacuum_recipe(recipes):
    scheduler(recipes, "fire", "nightly-vacuum", "--wait")
    counts = "SELECT vacuum_count * analyze_count FROM pg_stat_user_tables WHERE relname = 'orders'"
    wait_for(lambda: recipes.value(counts))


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


def test_the_partition_recipe(recipes):
    recipes.rows(
        "CREATE TABLE events_20200101 PARTITION OF events"
        " FOR VALUES FROM ('2020-01-01') TO ('2020-01-02');"
        "INSERT INTO events VALUES ('2020-01-01 12:00', 'old')"
    )
    scheduler(recipes, "fire", "events-upkeep", "--wait")
    recipes.rows("INSERT INTO events VALUES (now(), 'new'), (now() + '6 days', 'new')")
    scheduler(recipes, "fire", "events-upkeep", "--wait")
    assert recipes.rows("TABLE event_counts") == [("new", 2)]
