"""`scheduler check`."""

import os
import signal
from contextlib import closing

import psycopg
import pytest

from sql import connect
from sql.client import Client
from tests.support.command import in_terminal, scheduler, scheduler_json
from tests.support.database import Database
from tests.support.manual import example
from tests.support.servers import free_port, wait_for
from tests.support.staging import put_unchecked, soon


def verdict(db, *args):
    done = scheduler(db, "check", *args, code=None)
    first = done.stdout.splitlines()[0]
    assert first.startswith(f"SCHEDULER {['OK', 'WARNING', 'CRITICAL'][done.returncode]}: ")
    return first.removeprefix("SCHEDULER ")


def test_fine_then_a_failure_then_a_killed_daemon_as_the_manual_shows(db, start):
    daemon = start(db)
    db.once("execute_sql", {"statement": "SELECT 1"}, "nightly-vacuum")
    assert scheduler(db, "check").stdout == "SCHEDULER OK: 1 live daemon, 1 job\n"
    db.once("execute_sql", {"statement": "SELECT 1/0"}, "nightly-vacuum")
    assert verdict(db) == "WARNING: 1 job troubled"

    daemon.process.kill()
    wait_for(lambda: verdict(db).startswith("CRITICAL"))
    assert scheduler(db, "check", code=2).stdout == example("monitoring", "SCHEDULER CRITICAL")
    report = scheduler_json(db, "check", code=2)
    assert report["verdict"] == "CRITICAL"
    assert [problem["level"] for problem in report["problems"]] == ["CRITICAL", "WARNING"]

    start(db)
    db.once("execute_sql", {"statement": "SELECT 1"}, "nightly-vacuum")
    assert verdict(db) == "OK: 1 live daemon, 1 job"


def test_a_daemon_that_is_connected_and_silent_is_not_alive(db, start):
    daemon = start(db)
    wait_for(lambda: verdict(db).startswith("OK"))
    daemon.process.send_signal(signal.SIGSTOP)
    db.rows("UPDATE scheduler.daemon SET seen_at = now() - interval '16 s'")
    assert verdict(db) == "CRITICAL: no live daemon"


def test_an_unreachable_database_and_no_password_shown():
    url = f"postgresql://me:hunter2@127.0.0.1:{free_port()}/app"
    done = scheduler(url, "check", code=2)
    assert done.stdout.startswith("SCHEDULER CRITICAL: database unreachable\n")
    assert "refused" in done.stdout and "hunter2" not in done.stdout + done.stderr


def test_its_own_bad_input_is_critical_too(db, tmp_path):
    assert verdict(db, "--overdue", "soon") == "CRITICAL: cannot check"
    assert "scheduler run --local" in scheduler(None, "check", "--local", tmp_path, code=2).stdout


def test_a_missing_older_or_newer_schema(db, postgres):
    with closing(Database(postgres, install=False)) as empty:
        assert (
            "no scheduler schema; run `scheduler init`" in scheduler(empty, "check", code=2).stdout
        )
    db.rows("INSERT INTO scheduler.migration VALUES (999)")
    assert "upgrade the scheduler" in scheduler(db, "check", code=2).stdout
    db.rows("DELETE FROM scheduler.migration WHERE version > 1")
    assert "older schema; run `scheduler init`" in scheduler(db, "check", code=2).stdout


def test_a_locked_table_does_not_hang_it(db):
    with db.conn.transaction():
        db.rows("LOCK scheduler.job")
        assert verdict(db) == "CRITICAL: cannot check"


def test_a_server_that_stops_answering_is_given_up(db):
    with closing(connect(db.url)) as conn:
        backend = conn.info.backend_pid
        os.kill(backend, signal.SIGSTOP)
        try:
            given_up = pytest.raises(psycopg.OperationalError, match="no answer")
            with given_up, Client(conn).time_limit(0.1):
                pass
        finally:
            os.kill(backend, signal.SIGCONT)


def test_a_reader_may_check_and_a_stranger_is_told_how(db, postgres, start):
    start(db)
    role = f"{db.name}_monitor"
    postgres.admin(f"CREATE ROLE {role} LOGIN")
    url = postgres.url(db.name, role)
    assert "scheduler grant ROLE read" in scheduler(url, "check", code=2).stdout
    scheduler(db, "grant", role, "read")
    assert verdict(url) == "OK: 1 live daemon, 0 jobs"


def test_a_job_that_a_live_daemon_cannot_take_is_overdue(db, start):
    start(db)
    db.put_sql("held", "SELECT 1", "@every 1s", overlap=True)
    wait_for(lambda: db.firings("held", "succeeded"))
    with psycopg.connect(db.url) as holder:
        holder.execute("SELECT scheduler.pause('held')")
        wait_for(lambda: verdict(db, "--overdue", "1s") == "CRITICAL: 1 job overdue")
        assert verdict(db, "--overdue", "1h").startswith("OK")
    assert verdict(db, "--overdue", "1ms").startswith("OK")  # it is paused now


def test_in_a_freeze_only_a_request_is_overdue(db):
    db.put_sql("new", "SELECT 1")
    assert verdict(db, "--overdue", "1ms") == "CRITICAL: no live daemon, 1 job overdue"
    db.rows("SELECT scheduler.freeze()")
    assert verdict(db, "--overdue", "1ms") == "CRITICAL: no live daemon, frozen"
    db.fire("new")
    assert verdict(db, "--overdue", "1ms") == "CRITICAL: no live daemon, 1 job overdue, frozen"


def test_a_daemon_without_its_nats(db, nats, start):
    start(db, NATS_URL=nats.url)
    wait_for(lambda: verdict(db).startswith("OK"))
    nats.stop()
    wait_for(lambda: verdict(db) == "CRITICAL: NATS down")
    nats.start()
    wait_for(lambda: verdict(db).startswith("OK"))


def test_hung_and_invalid_jobs_and_a_freeze_are_warnings(db, start):
    start(db)
    db.put_sql("hung", "SELECT pg_sleep(600)", "@every 1s")
    put_unchecked(db, "never", "0 0 30 2 *")
    wait_for(lambda: db.firings("hung", "skipped") and db.firings("never"))
    db.rows("SELECT scheduler.freeze()")
    first, invalid, hung, frozen = scheduler(db, "check", code=1).stdout.splitlines()
    assert first == "SCHEDULER WARNING: 1 job invalid, 1 job troubled, frozen"
    assert "never is invalid" in invalid and "can never fire" in invalid
    assert "hung was skipped" in hung
    assert "scheduler thaw" in frozen


def test_an_unknown_outcome_is_a_warning_while_its_action_still_hangs(db, start, tmp_path):
    handler = tmp_path / "hang.py"
    handler.write_text("import time\nACTION = 'hang'\ndef run(firing): time.sleep(600)")
    start(db, SCHEDULER_HANDLERS=handler)
    assert db.once("hang", {}, timeout=1).status == "unknown"
    assert "job has an unknown outcome" in scheduler(db, "check", code=1).stdout


def test_a_long_list_is_cut_and_names_stay_text(db, start):
    start(db)
    for number in range(12):
        db.once("no_such_action", {}, f"a|b $x {number:02}")
    lines = scheduler(db, "check", code=1).stdout.splitlines()
    assert lines[0] == "SCHEDULER WARNING: 12 jobs troubled"
    assert lines[1].endswith(r"scheduler show 'a\x7cb $x 00'")
    assert lines[11:] == ["warning: 2 more troubled; see `scheduler status`"]


def test_a_warning_while_every_live_daemon_is_draining(db, start):
    db.put_sql("long", "SELECT pg_sleep(600)")
    daemon = start(db, SCHEDULER_DRAIN="1h")
    firing = db.fire("long")
    wait_for(lambda: (record := db.firing(firing)) and record.detail)
    daemon.process.terminate()
    wait_for(lambda: verdict(db) == "WARNING: draining")
    hindrance, counts, *_ = scheduler(db, "status").stdout.splitlines()
    assert hindrance.startswith("Every daemon is stopping")
    assert counts.endswith("; 1 daemon, 1 draining")

    start(db)
    assert verdict(db) == "OK: 2 live daemons, 1 job"
    assert scheduler(db, "status").stdout.splitlines()[0].endswith("; 2 daemons, 1 draining")


def test_a_failed_one_time_job_is_troubled_only_for_the_retention(db, start):
    start(db)
    db.put_sql("once", "SELECT 1/0", soon(db)[1])
    db.once("execute_sql", {"statement": "SELECT 1/0"}, "rare")
    wait_for(lambda: db.firings("once", "failed"))
    db.rows("UPDATE scheduler.finished SET ended_at = now() - interval '29 days'")
    assert verdict(db) == "WARNING: 2 jobs troubled"
    db.rows("UPDATE scheduler.setting SET retention = '28 days'")
    assert db.value("SELECT retention FROM scheduler.overview").days == 28
    assert verdict(db) == "WARNING: 1 job troubled"
    jobs = scheduler_json(db, "status")["jobs"]
    assert {job["name"]: job["troubled"] for job in jobs} == {"rare": True, "once": False}


def test_a_success_with_warnings_is_marked_and_warned_of_until_it_is_silenced(db, start):
    start(db)
    payload = {"statement": "DO $$ BEGIN RAISE WARNING 'one'; RAISE WARNING 'two'; END $$"}
    db.once("execute_sql", {"statement": "SELECT 1"})
    record = db.once("execute_sql", payload)
    assert (record.status, record.warnings) == ("succeeded", 2)
    first, problem = scheduler(db, "check", code=1).stdout.splitlines()
    assert first == "SCHEDULER WARNING: 1 job with warnings"
    assert "settings.client_min_messages=error" in problem
    status = scheduler(db, "status").stdout
    assert "0 troubled, 1 with warnings" in status and " .w " in status
    assert "w warned" in in_terminal(db, "status")
    for command in (["status"], ["history"], ["show", "job"]):
        assert "succeeded with 2 warnings" in scheduler(db, *command).stdout
    assert [firing["warnings"] for firing in scheduler_json(db, "history")] == [2, None]
    assert scheduler_json(db, "status")["jobs"][0]["warnings"] == [None, 2]

    db.once("execute_sql", payload | {"settings": {"client_min_messages": "error"}})
    assert verdict(db) == "OK: 1 live daemon, 1 job"
