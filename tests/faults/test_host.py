"""The daemon's own machine: its log's reader, its file descriptors, its zone files, its memory."""

import os
import re
import resource
import shutil
import subprocess
import sys
import zoneinfo
from datetime import UTC
from pathlib import Path

import pytest

from tests.faults.watch import SECONDLY, succeeds
from tests.support.command import COMMAND
from tests.support.servers import ROOT, clean_env, wait_for
from tests.support.staging import until_state

DAEMON = [sys.executable, "scheduler.py"]


def peak_memory(daemon):
    """In kB."""
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1])


@pytest.fixture
def piped(db):
    """A daemon whose output goes to a pipe that nobody reads yet."""
    env = clean_env(SCHEDULER_DATABASE_URL=db.url)
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "pipesize": 4096}
    with subprocess.Popen(DAEMON, cwd=ROOT, env=env, text=True, **pipe) as process:
        yield process
        process.kill()


def test_a_log_that_nobody_reads_stops_neither_the_jobs_nor_the_stop(db, piped):
    for _ in range(40):  # each is a line of 500 characters
        assert db.once("execute_sql", {"statement": "SELECT repeat('x', 600)::int"}).error
    piped.terminate()
    assert piped.wait(30) == 0


def test_the_log_says_how_many_lines_it_dropped():
    flood = (
        "import logging, sys; from handlers.framework.log import log, start_logging;"
        "start_logging('text'); [log.info('line %200d', n) for n in range(30_000)];"
        "print(flush=True); sys.stdin.read(); log.info('end')"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", flood], cwd=ROOT, text=True, **pipes) as process:
        process.stdout.readline()
        written = dropped = 0
        while written + dropped < 30_000:
            line = process.stderr.readline()
            loss = re.search(r"warning (\d+) lines of this log were dropped", line)
            dropped += int(loss[1]) if loss else 0
            written += not loss
        assert process.communicate()[1].endswith(" end\n")
    assert dropped > 0 and written + dropped == 30_000


def test_what_a_handler_logs_neither_fails_it_nor_fills_the_memory(db, tmp_path, start):
    (handler := tmp_path / "chatty.py").write_text(
        "import logging\nACTION = 'chatty'\n"
        "def run(firing):\n"
        "    logging.info('sent %d', 'seven')\n"
        "    for _ in range(100): logging.error('x' * 2_000_000)\n"
    )
    os.mkfifo(pipe := tmp_path / "log")
    with open(pipe, "r+b", buffering=0) as unread:
        command = ["sh", "-c", 'exec "$@" 2>"$0"', pipe, *DAEMON]
        daemon = start(db, command=command, SCHEDULER_HANDLERS=handler)
        assert db.once("chatty", {}).status == "succeeded"
        assert peak_memory(daemon) < 160_000  # the lines come to 200 MB
        assert b"chatty.py:4: TypeError" in unread.read(4096)


@pytest.mark.parametrize("command", [DAEMON, [*COMMAND, "run"]], ids=["module", "run"])
@pytest.mark.parametrize("closing", [">&-", "<&- >&- 2>&-"])
def test_closed_streams_do_not_spoil_a_clean_stop(db, start, command, closing):
    daemon = start(db, command=["sh", "-c", f'exec "$@" {closing}', "sh", *command])
    assert db.once("execute_sql", {"statement": "SELECT 1"}).status == "succeeded"
    assert daemon.stop() == 0


def test_a_shortage_of_file_descriptors_makes_no_job_invalid(db, start):
    daemon = start(db)
    wait_for(lambda: db.once("none", {}).status)
    pid = daemon.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    db.put_sql("zoned", "SELECT 1", SECONDLY, timezone="Asia/Tokyo")
    wait_for(lambda: "Too many open files" in daemon.log)
    assert db.once("none", {}).status == "failed"  # the loop goes on
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    succeeds(db, "zoned")
    assert not db.firings("zoned", "failed")


@pytest.mark.parametrize("restart", [False, True])
def test_new_zone_rules_reach_the_next_occurrence(db, start, tmp_path, restart):
    def install(rules, dated):
        [source, *_] = [p for root in zoneinfo.TZPATH if (p := Path(root, rules)).exists()]
        shutil.copyfile(source, draft := tmp_path / "draft")
        os.utime(draft, (dated, dated))
        draft.replace(tmp_path / "zones/Asia/Tokyo")

    def hour(name):
        status = db.status(name)
        return status.next_at and status.next_at.astimezone(UTC).hour

    (tmp_path / "zones/Asia").mkdir(parents=True)
    install("Asia/Tokyo", dated=1_000_000_000)
    options = {"PYTHONTZPATH": tmp_path / "zones", "between_zone_checks": 0.1}
    daemon = start(db, **options)
    db.put_sql("old", "SELECT 1", "0 12 29 2 *", timezone="Asia/Tokyo")
    wait_for(lambda: hour("old") == 3 and db.value("SELECT zones_dated FROM scheduler.setting"))
    if restart:
        assert daemon.stop() == 0
    install("Asia/Shanghai", dated=1_000_000_001)
    if restart:
        start(db, **options)
    wait_for(lambda: hour("old") == 4)
    db.put_sql("new", "SELECT 1", "0 12 29 2 *", timezone="Asia/Tokyo")
    until_state(db, "new", "active")
    assert hour("new") == 4 and not db.rows("SELECT 1 FROM scheduler.firings")


@pytest.mark.parametrize("level", ["EXCEPTION", "WARNING"])
def test_memory_follows_the_workers_and_not_the_number_of_errors(db, start, level):
    db.postgres.admin(f"ALTER ROLE {db.name} SET log_min_messages = panic")
    daemon = start(db, SCHEDULER_WORKERS=4)
    db.put_sql("job", f"DO $$ BEGIN RAISE {level} '%', repeat('x', 2000000); END $$", overlap=True)
    db.rows("SELECT scheduler.fire('job') FROM generate_series(1, 200)")
    wait_for(lambda: db.value("SELECT count(ended_at) FROM scheduler.firings") == 200, 120)
    assert peak_memory(daemon) < 160_000  # the errors come to 400 MB
