"""A direct write to any table or view takes full effect or is refused, naming what to use."""

import re
from contextlib import closing

import psycopg
import pytest

from sql import connect, schema
from tests.support.command import scheduler
from tests.support.database import Database
from tests.upgrade.catalog import relations, stage_next_version

OPEN = {"scheduler.receiver_key", "scheduler_mq.message", "scheduler_mq.queue_stats"}
REMEDY = re.compile(r"is refused: .*(scheduler(_mq)?\.\w+\(\)|`scheduler \w+)")
PAUSE = "UPDATE scheduler.job SET active = false"


def writes(conn, name, is_table):
    column = conn.execute(f"TABLE {name}").description[0].name
    yield f"INSERT INTO {name} DEFAULT VALUES"
    yield f"UPDATE {name} SET {column} = {column}"
    yield f"DELETE FROM {name}"
    yield f"WITH gone AS (DELETE FROM {name} RETURNING 1) SELECT count(*) FROM gone"
    yield f"DO $$ BEGIN DELETE FROM {name}; END $$"
    yield f"COPY {name} FROM STDIN"
    if is_table:
        yield f"TRUNCATE {name} CASCADE"
    if is_table and conn.info.server_version >= 150000:
        yield f"MERGE INTO {name} USING (SELECT) s ON true WHEN MATCHED THEN DELETE"


def refused(conn, statement):
    with pytest.raises(psycopg.errors.FeatureNotSupported, match=REMEDY) as refusal:
        if statement.startswith("COPY"):
            with conn.cursor().copy(statement):
                pass
        else:
            conn.execute(statement)
    return str(refusal.value)


@pytest.mark.parametrize("superuser", [False, True])
def test_every_relation_refuses_every_write_also_those_yet_to_come(db, monkeypatch, superuser):
    db.put_sql("job", "SELECT 1")
    view = "CREATE OR REPLACE VIEW scheduler.coming AS SELECT id FROM scheduler.added;"
    stage_next_version(monkeypatch, schema.API + view, "CREATE TABLE scheduler.added (id integer);")
    schema.migrate(db.conn)
    stage_next_version(monkeypatch, schema.API, "INSERT INTO scheduler.added VALUES (1);")
    with connect(db.postgres.url(db.name) if superuser else db.url) as conn:
        schema.migrate(conn)
        tables, views = relations(db, "r") - OPEN, relations(db, "v")
        assert {"scheduler.job", "scheduler.added", "scheduler.coming"} <= tables | views
        for name in tables | views:
            for statement in writes(conn, name, name in tables):
                refused(conn, statement)


@pytest.mark.parametrize(
    ("statement", "named"),
    [
        (PAUSE, "scheduler.pause()"),
        ("UPDATE scheduler.jobs SET active = false", "scheduler.pause()"),
        ("UPDATE scheduler.job_status SET state = 'paused'", "scheduler.pause()"),
        ("DELETE FROM scheduler.firings WHERE ended_at < now()", "--retention"),
        ("UPDATE scheduler.overview SET frozen_at = NULL", "scheduler.thaw()"),
        ("DELETE FROM scheduler_mq.queues", "scheduler_mq.drop_queue()"),
        ("DELETE FROM scheduler_mq.messages", "scheduler_mq.ack()"),
        ("INSERT INTO scheduler_mq.message DEFAULT VALUES", "scheduler_mq.send()"),
        ("COPY scheduler_mq.message FROM STDIN", "scheduler_mq.send()"),
        ("UPDATE scheduler_mq.message SET queue = 'missing'", "scheduler_mq.send()"),
        ("UPDATE scheduler_mq.message SET id = id + 1", "scheduler_mq.send()"),
        (f"SELECT scheduler.put_job('a', '@daily', 'x'); {PAUSE}", "scheduler.pause()"),
        (f"SET search_path = pg_catalog, pg_temp; {PAUSE}", "scheduler.pause()"),
    ],
)
def test_a_refusal_names_what_to_use(db, statement, named):
    with connect(db.url) as conn:
        assert named in refused(conn, statement)


@pytest.mark.parametrize("statement", [PAUSE, "SELECT pause_all()"])
def test_a_job_cannot_write_directly_even_through_a_function_like_ours(db, start, statement):
    db.rows(
        "CREATE FUNCTION pause_all() RETURNS void LANGUAGE sql SECURITY DEFINER"
        f" SET search_path = pg_catalog, pg_temp AS '{PAUSE}'"
    )
    start(db)
    record = db.once("execute_sql", {"statement": statement})
    assert record.status == "failed" and REMEDY.search(record.error)
    assert db.value("SELECT active FROM scheduler.jobs")
    paused = db.once("execute_sql", {"statement": "SELECT scheduler.pause('job')"})
    assert paused.status == "succeeded" and db.status("job").state == "paused"


def test_the_open_tables_take_a_write_in_full(db):
    with connect(db.url) as conn:
        conn.execute("""
            SELECT scheduler_mq.create_queue('q'), scheduler.key_for('r');
            SELECT scheduler_mq.send('q', 't', body) FROM unnest('{a,b}'::text[]) body;
            SELECT scheduler_mq.read('q', '1 hour', 2), scheduler_mq.scrape_metrics();
            DELETE FROM scheduler_mq.message WHERE body = 'a';
            UPDATE scheduler_mq.message SET hidden_until = now();
            TRUNCATE scheduler_mq.queue_stats;
            UPDATE scheduler.receiver_key SET key = 'changed';
        """)
        assert db.value("SELECT depth FROM scheduler_mq.queues") == 1
        assert db.rows("SELECT body FROM scheduler_mq.read('q', '0', 9)") == [("b",)]
        assert scheduler(db, "receiver-key", "r").stdout == "changed\n"

        assert conn.execute("SELECT scheduler_mq.drop_queue('q')").fetchone() == (True,)
        assert conn.execute("SELECT scheduler_mq.drop_queue('q')").fetchone() == (False,)
        conn.execute("SELECT scheduler_mq.create_queue('q')")
        assert db.value("SELECT depth FROM scheduler_mq.queues") == 0


@pytest.mark.parametrize(
    ("dump_options", "restore_options"),
    [
        ([], ["--jobs=2"]),
        ([], ["--clean", "--single-transaction"]),
        ([], ["--data-only"]),
        ([], ["--data-only", "--jobs=2"]),
        (["--inserts"], ["--data-only"]),
    ],
)
def test_a_dump_restores_and_stays_guarded(db, dump_options, restore_options):
    db.put_sql("job", "SELECT 1")
    db.rows("SELECT scheduler_mq.create_queue('q'), scheduler_mq.send('q', 't', 'b')")
    server, file = db.postgres, f"{db.name}.dump"
    server.run("pg_dump", "-Fc", *dump_options, "-f", file, db.url)
    with closing(Database(server, install=restore_options != ["--jobs=2"])) as copy:
        if "--data-only" in restore_options:
            copy.rows(f"TRUNCATE {', '.join(relations(copy, 'r'))}")
        options = ["--no-owner", "--no-privileges", "--exit-on-error", *restore_options]
        server.run("pg_restore", *options, "-d", copy.url, file)
        assert copy.rows("TABLE scheduler.jobs") == db.rows("TABLE scheduler.jobs")
        assert copy.rows("TABLE scheduler_mq.messages") == db.rows("TABLE scheduler_mq.messages")
        with connect(copy.url) as conn:
            refused(conn, PAUSE)
            conn.execute("SELECT scheduler.pause('job')")
        assert copy.status("job").state == "paused"
