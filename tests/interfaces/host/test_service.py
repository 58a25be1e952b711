"""`scheduler run` under systemd: the unit, the notifications, the log and the settings."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import closing, suppress
from time import monotonic
from uuid import uuid4

import psycopg
import pytest

from handlers.framework.settings import Settings
from interfaces.host.programs import find_program
from jobs.durations import parse_duration
from tests.support.command import COMMAND, command_env, scheduler
from tests.support.database import Database
from tests.support.manual import example, page, terminal
from tests.support.servers import ROOT, Postgres, wait_for

UNIT = (ROOT / "examples" / "scheduler.service").read_text()
RUN = [*COMMAND, "run"]


class Manager:
    """The socket that systemd would listen on."""

    def __init__(self, address):
        self.address = address
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(re.sub("^@", "\0", address))

    def close(self):
        self.socket.close()

    def hear(self, timeout):
        self.socket.settimeout(timeout)
        with suppress(TimeoutError):
            return self.socket.recv(4096).decode().split("\n")
        return []

    def until(self, wanted):
        """All that it hears, up to the line `wanted`."""
        heard, deadline = [], monotonic() + 30
        while wanted not in heard:
            assert monotonic() < deadline, heard
            heard += self.hear(1)
        return heard


@pytest.fixture
def manager():
    with closing(Manager(f"@scheduler-test-{uuid4()}")) as manager:
        yield manager


def test_systemd_accepts_the_unit_and_finds_it_hardened(tmp_path):
    unit = tmp_path / "scheduler.service"
    unit.write_text(UNIT.replace("/usr/local/bin/scheduler", "/bin/true"))
    analyze = find_program("systemd-analyze")
    done = subprocess.run([analyze, "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and "scheduler.service" not in done.stderr, done.stderr
    exposure = [analyze, "security", "--offline=true", "--threshold=20", unit]
    done = subprocess.run(exposure, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_unit_outwaits_the_drain_and_matches_the_manual():
    unit = dict(re.findall(r"^(\w+)=(.*)$", UNIT, re.MULTILINE))
    lines = [unit["Environment"], *example("install", "SCHEDULER_LISTEN").split()]
    drain = Settings.read(dict(line.split("=", 1) for line in lines)).drain
    assert 3600 <= drain <= parse_duration("", unit["TimeoutStopSec"]) - 30
    steps = example("install", "systemctl enable")
    assert unit["ExecStart"].split()[0] in steps and unit["EnvironmentFile"] in steps
    assert f"nologin {unit['User']}\n" in steps


def test_the_unit_shows_libpq_the_home_that_the_manual_makes():
    unit = dict(re.findall(r"^(\w+)=(.*)$", UNIT, re.MULTILINE))
    [home] = re.findall(r"--create-home --home-dir (\S+)", example("install", "useradd"))
    # Only an empty /home can be mounted into. The dash lets a user with no home start too.
    assert (unit["ProtectHome"], unit["BindReadOnlyPaths"]) == ("tmpfs", f"-{home}")


def test_ready_only_with_the_database_and_fed_throughout(manager, start):
    with Postgres() as postgres, closing(Database(postgres, install=False)) as db:
        postgres.stop()
        daemon = start(db, command=RUN, wait=False, NOTIFY_SOCKET=manager.address)
        heard = manager.until("WATCHDOG=1") + manager.until("WATCHDOG=1")
        assert "STATUS=waiting for the database" in heard and "READY=1" not in heard
        postgres.start()
        manager.until("READY=1")
        assert db.has_daemon(daemon)
        manager.until("WATCHDOG=1")
        daemon.process.terminate()
        manager.until("STOPPING=1")
        assert daemon.process.wait(60) == 0


def test_a_loop_that_hangs_starves_the_watchdog(db, start, tmp_path):
    hanging = (
        "import time, scheduler, interfaces.commands.main;"
        "scheduler.log_outcomes = lambda _: (print('hung', flush=True), time.sleep(600));"
        "interfaces.commands.main.main()"
    )
    with closing(Manager(str(tmp_path / "notify"))) as manager:
        command = [sys.executable, "-c", hanging, "run"]
        daemon = start(db, command=command, NOTIFY_SOCKET=manager.address)
        manager.until("READY=1")
        db.once("execute_sql", {"statement": "SELECT 1"})
        wait_for(lambda: "hung" in daemon.log)
        while manager.hear(0.1):
            pass
        assert manager.hear(4) == []
        assert daemon.process.poll() is None


def test_a_manager_that_is_gone_stops_nothing(db, start, tmp_path):
    start(db, command=RUN, NOTIFY_SOCKET=tmp_path / "gone")
    assert db.once("execute_sql", {"statement": "SELECT 1"}).status == "succeeded"


def test_lines_for_the_journal_have_a_priority_and_no_time(db, tmp_path):
    path = tmp_path / "journal"
    with open(path, "w") as log:
        stream = os.fstat(log.fileno())
        env = command_env(db, JOURNAL_STREAM=f"{stream.st_dev}:{stream.st_ino}")
        with terminal("scheduler run", tmp_path, env, stderr=log):
            db.once("execute_sql", {"statement": "SELECT 1/0"})
            wait_for(lambda: "\n<4>job: firing" in path.read_text())
    assert all(re.match(r"<\d>[a-z]", line) for line in path.read_text().splitlines())


def test_options_win_over_variables(db, start):
    options = "--workers", "1", "--drain", "1s", "--retention", "1s", "--log-format", "json"
    variables = {"SCHEDULER_WORKERS": 9, "SCHEDULER_DRAIN": "1h", "SCHEDULER_LOG_FORMAT": "text"}
    daemon = start(db, command=[*RUN, *options], **variables)
    old, _ = (db.once("execute_sql", {"statement": "SELECT 1"}) for _ in range(2))
    wait_for(lambda: not db.firing(old.id), what="retention")

    db.put_sql("slow", "SELECT pg_sleep(600)", overlap=True)
    with psycopg.connect(db.url) as conn:
        conn.execute("SELECT scheduler.fire('slow'), scheduler.fire('slow')")
    sleeping = (
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND usename = user"
    )
    wait_for(lambda: db.value(sleeping))
    assert daemon.stop() == 0
    assert [firing.status for firing in db.firings("slow")] == ["failed"]
    lines = [json.loads(line) for line in daemon.log.splitlines()]
    assert [line["status"] for line in lines if line.get("job") == "job"] == ["succeeded"] * 2


def test_a_superuser_is_warned_of_once(db, postgres, start):
    daemon = start(db, postgres.url(db.name), command=RUN)
    db.once("execute_sql", {"statement": "SELECT 1"})
    postgres.admin(
        "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity"
        " WHERE datname = %s AND application_name LIKE 'scheduler %%'",
        [db.name],
    )
    db.once("execute_sql", {"statement": "SELECT 1"})
    assert daemon.log.count("superuser") == 1


def test_the_manual_lists_every_option_with_its_variable():
    help = " ".join(scheduler(None, "run", "--help").stdout.partition("options:")[2].split())
    options = re.findall(r"(--[\w-]+) (?:(?!--).)*?\[([A-Z]+_\w+)\]", help)
    listed = re.findall(r"^\| `(\w+)` \| `(--[\w-]+)`", page("settings"), re.MULTILINE)
    assert len(options) == 9
    assert {(variable, option) for option, variable in options} == set(listed)
