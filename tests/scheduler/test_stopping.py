"""The daemon as a process: its settings, its start and its stop."""

import json
import signal
import sys

import pytest

from sql import schema
from tests.support.database import Database
from tests.support.servers import Daemon, Postgres, wait_for
from tests.support.staging import AT_THE_GATE, blocked, gate, transaction

NEWER = "INSERT INTO scheduler.migration (version) VALUES (1000)"


def at_work(db, name="slow"):
    db.put_sql(name, AT_THE_GATE)
    firing = db.fire(name)
    wait_for(lambda: blocked(db))
    return firing


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_claims_nothing_more_and_lets_firings_finish(db, start, how):
    daemon = start(db, SCHEDULER_DRAIN="10m")
    db.put_sql("later", "SELECT 1")
    with gate(db):
        firing = at_work(db)
        daemon.ask_to_stop(how)
        later = db.fire("later")
    assert daemon.process.wait(30) == 0
    assert db.firing(firing).status == "succeeded"
    assert not db.firing(later) and not db.rows("SELECT * FROM scheduler.daemons")
    start(db)
    assert db.outcome(later).status == "succeeded"


@pytest.mark.parametrize("drain", ["0.2", "10m"])
def test_the_end_of_the_drain_or_a_second_signal_cancels_the_rest(db, start, drain):
    daemon = start(db, SCHEDULER_DRAIN=drain)
    with gate(db):
        firing = at_work(db)
        daemon.ask_to_stop()
        if drain == "10m":
            daemon.process.terminate()
        assert daemon.process.wait(30) == 0
        assert not blocked(db)
    record = db.firing(firing)
    assert record.status == "failed" and "shutdown" in record.error


def test_a_stop_in_the_middle_of_a_claim_leaves_nothing_running(db, start):
    daemon = start(db, SCHEDULER_DRAIN="10m")
    db.rows("CREATE TABLE effect ()")
    db.put_sql("job", "SELECT pg_sleep(1); INSERT INTO effect DEFAULT VALUES")
    with transaction(db) as conn:
        conn.execute("LOCK scheduler.running IN SHARE MODE")
        firing = db.fire("job")
        wait_for(lambda: blocked(db))
        daemon.ask_to_stop()
    assert daemon.process.wait(30) == 0
    assert not db.firings("job", "running")
    start(db)
    assert db.outcome(firing).status == "succeeded"
    assert db.value("SELECT count(*) FROM effect") == 1


def test_a_newer_schema_is_refused_at_the_start(db, start):
    db.rows(NEWER)
    daemon = start(db, wait=False)
    assert daemon.process.wait(30) == 1
    assert "upgrade the scheduler" in daemon.log and "Traceback" not in daemon.log


def test_a_daemon_that_meets_a_newer_schema_drains_and_exits_1(db, start):
    daemon = start(db, SCHEDULER_DRAIN="10m")
    db.put_sql("later", "SELECT 1")
    with gate(db):
        firing = at_work(db)
        db.rows(NEWER)
        later = db.fire("later")
        wait_for(lambda: "upgrade the scheduler" in daemon.log)
    assert daemon.process.wait(30) == 1
    assert db.firing(firing).status == "succeeded" and not db.firing(later)


def test_daemons_that_start_together_install_the_schema_once(postgres, start):
    db = Database(postgres, install=False)
    with transaction(db) as conn:
        # The first to migrate waits for this, and the others must wait for the first.
        conn.execute("CREATE SCHEMA scheduler")
        daemons = [start(db, wait=False) for _ in range(3)]
        wait_for(lambda: len(blocked(db)) == 3)
        conn.execute("DROP SCHEMA scheduler")
    wait_for(lambda: all(db.has_daemon(daemon) for daemon in daemons))
    assert schema.installed(db.conn) == schema.VERSION
    assert db.once("execute_sql", {"statement": "SELECT 1"}).status == "succeeded"
    assert not any(" error " in daemon.log for daemon in daemons)
    db.close()


def test_a_role_that_cannot_install_the_schema_is_told_why(postgres, start):
    url = postgres.url(postgres.new_database(), user=postgres.new_database())
    daemon = start(None, url, wait=False)
    assert daemon.process.wait(30) == 1
    assert "owns the database" in daemon.log and "Traceback" not in daemon.log


def test_a_database_that_is_down_at_the_start_is_reported_and_waited_for(start):
    with Postgres() as server:
        db = Database(server)
        db.put_sql("job", "SELECT 1")
        firing = db.fire("job")
        db.close()
        server.stop()
        patient, stopped = (start(db, f"{db.url}?password=hunter2", wait=False) for _ in range(2))
        wait_for(lambda: all("Connection refused" in d.log for d in (patient, stopped)))
        assert stopped.stop() == 0
        server.start()
        assert db.outcome(firing).status == "succeeded"
        db.close()
    assert patient.log.count("Connection refused") == 1 and "waiting for it" in patient.log
    assert "hunter2" not in patient.log and "Traceback" not in patient.log


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"SCHEDULER_WORKERS": "0"}, "workers: must be a number from 1"),
        ({"SCHEDULER_WORKERS": "many"}, "workers: must be a number from 1"),
        ({"SCHEDULER_DRAIN": "-1"}, "drain: "),
        ({"SCHEDULER_RETENTION": "30"}, "retention: '30' is no duration; write it like"),
        ({"SCHEDULER_RETENTION": "0s"}, "retention: "),
        ({"SCHEDULER_LOG_FORMAT": "xml"}, "log-format: must be text or json"),
        ({"SCHEDULER_LISTEN": "9000"}, "scheduler run"),
        ({"SCHEDULER_LOCAL": "somewhere"}, "scheduler run"),
        ({"NATS_URL": "http://me:hunter2@127.0.0.1:{port}"}, "NATS_URL: write nats://"),
        ({"NATS_URL": "nats://me:hunter2/x@127.0.0.1:{port}"}, "percent-encoded"),
        ({"NATS_PASSWORD": "hunter2"}, "set NATS_USER"),
        ({"NATS_CREDS": "{folder}/missing"}, "NATS_CREDS: cannot read"),
        ({"NATS_CREDS": "{folder}/seed"}, "both a user JWT and its seed"),
        ({"NATS_CA": "{folder}/seed"}, "NATS_CA: "),
        ({"NATS_KEY": "{folder}/seed"}, "set NATS_CERT"),
        ({"url": "postgresql://me:hunter2%zz@127.0.0.1:{port}/db"}, "database URL: "),
        ({"url": "password=hunter2 nonsense"}, "database URL: "),
    ],
    ids=str,
)
def test_a_bad_setting_is_named_with_its_remedy(postgres, tmp_path, settings, words):
    (tmp_path / "seed").write_text("-----BEGIN USER NKEY SEED-----\nhunter2\n")
    settings = {"url": postgres.url("none"), "NATS_URL": "127.0.0.1:{port}"} | settings
    filled = {k: v.format(folder=tmp_path, port=postgres.port) for k, v in settings.items()}
    with Daemon(**filled) as daemon:
        assert daemon.process.wait(30) == 2
        assert words in daemon.log and len(daemon.log.splitlines()) == 1
        assert "hunter2" not in daemon.log


@pytest.mark.parametrize("style", ["text", "json"])
def test_a_failure_is_one_line_of_the_log(db, start, style):
    daemon = start(db, SCHEDULER_LOG_FORMAT=style)
    db.once("execute_sql", {"statement": "DO $$ BEGIN RAISE 'one\ntwo\x1b[2J'; END $$"}, "100%s")
    assert daemon.stop() == 0
    [line] = [line for line in daemon.log.splitlines() if "100%s" in line]
    assert "two" in line and "\x1b" not in line
    if style == "json":
        assert json.loads(line).items() >= {"job": "100%s", "status": "failed"}.items()


def test_a_hang_up_drains_and_never_cuts_a_drain_short(db, start):
    daemon = start(
        db, first="import signal; signal.signal(1, signal.SIG_DFL)", SCHEDULER_DRAIN="9m"
    )
    with gate(db):
        firing = at_work(db)
        daemon.ask_to_stop(signal.SIGHUP)
        for how in (signal.SIGTERM, signal.SIGHUP):
            daemon.process.send_signal(how)
        wait_for(lambda: db.value("SELECT draining FROM scheduler.daemon"))
        db.rows("SELECT pg_sleep(0.5)")
    assert daemon.process.wait(30) == 0
    assert db.firing(firing).status == "succeeded"


def test_under_nohup_a_hang_up_is_ignored(db, start):
    daemon = start(db, command=["nohup", sys.executable, "scheduler.py"])
    daemon.process.send_signal(signal.SIGHUP)
    assert db.once("execute_sql", {"statement": "SELECT 1"}).status == "succeeded"
    assert "stopping" not in daemon.log


def test_a_long_drain_goes_on_firing_what_is_known_to_be_quick(db, start):
    daemon = start(db, long_drain=1, SCHEDULER_DRAIN="10m", SCHEDULER_WORKERS=2)
    db.rows("SELECT scheduler_mq.create_queue('q')")
    for name in ("proven", "edited", "was slow"):
        assert db.once("execute_sql", {"statement": "SELECT 1"}, name).status == "succeeded"
    db.rows(
        "UPDATE scheduler.finished SET started_at = now() - '1h'::interval WHERE job_name ~ ' '"
    )
    with gate(db):
        firing = at_work(db)
        daemon.ask_to_stop()
        db.put_sql("edited", "SELECT 2")
        slow = [db.fire(name) for name in ("edited", "was slow")]
        for n in range(20):
            db.put_sql(f"untried{n}", "SELECT 1", "@every 1s")
        db.put_sql("proven", "SELECT 1", "@every 1s")
        db.put_sql("bounded", "SELECT 1", "@every 1s", timeout=2)
        letter = {"queue": "q", "message_type": "t", "body": ""}
        db.put("message", "send_mq_message", letter, "@every 1s")
        for name in ("proven", "bounded", "message"):
            wait_for(lambda name=name: len(db.firings(name, "succeeded")) > 2)
        assert not db.rows("SELECT 1 FROM scheduler.firings WHERE job_name ~ 'untried'")
        assert not any(map(db.firing, slow))
    assert daemon.process.wait(30) == 0
    assert db.firing(firing).status == "succeeded"
    assert not db.rows("SELECT 1 FROM scheduler.firings WHERE status IN ('running', 'unknown')")
    start(db)
    assert [db.outcome(each).status for each in slow] == ["succeeded"] * 2
    wait_for(lambda: db.firings("untried0", "succeeded"))
