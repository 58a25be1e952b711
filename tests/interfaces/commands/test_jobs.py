"""add, edit and next, and what all commands share."""

import os
import random
import re
import shlex
import subprocess
from datetime import timedelta
from decimal import Decimal

import pytest

from interfaces.commands import times
from interfaces.commands.main import parse
from jobs.durations import format_duration, parse_duration
from scheduler import VERSION
from tests.support.command import COMMAND, command_env, scheduler, scheduler_json
from tests.support.database import Database
from tests.support.servers import ROOT, free_port

SQL = ("execute_sql", "statement=SELECT 1")


def job(db, name):
    return db.rows("SELECT *, payload::text AS text FROM scheduler.jobs WHERE name = %s", name)[0]


def test_every_command_has_an_example_that_parses(capsys):
    def help_of(*words):
        with pytest.raises(SystemExit):
            parse([*words, "--help"])
        return capsys.readouterr().out

    names = re.findall(r"^    ([a-z-]+)", help_of(), re.MULTILINE)
    assert {"add", "status", "import-pg-cron", "grant"} <= set(names)
    manual = (ROOT / "docs/commands.md").read_text()
    for name in names:
        example = help_of(name).partition("example:\n")[2].replace("\\\n", "")
        call = re.search(rf"scheduler ({name}\b[^&<>|\n]*)", example)[1]
        assert parse(shlex.split(call, comments=True)).command == name
        assert f"`{name}" in manual


def test_version():
    assert scheduler(None, "--version").stdout == f"scheduler {VERSION}\n"


@pytest.mark.parametrize(
    ("args", "told"),
    [
        (["statsu"], "did you mean 'status'?"),
        (["history", "--faild"], "did you mean '--failed'?"),
        (["next", "0", "3", "*", "*", "*"], "quote"),
        (["history", "-n", "0"], "1 or more"),
        (["history", "--since", "yesterday"], "or give an instant"),
        (["--json", "status"], "put --json after the command"),
        (["queue", "create", "a", "b"], "`scheduler queue create --help`"),
        (["import-pg-cron", "--timezone", "Nowhere"], "timezone:"),
        (["next", "0 0 30 2 *"], "never fire"),
        (["next", "@daily", "--after", "soon"], "after:"),
        (["next", "@daily", "--timezone", "Mars/Base"], "timezone:"),
        (["next", "@every 36500d", "-n", "100"], "9999"),
        (["status", "--local", "x", "--database-url", "dbname=y"], "give one"),
        (["add", "a", "@daily", "execute_sql", "VACUUM"], "KEY=TEXT"),
        (["add", "a", "@daily", "execute_sql", "statement:=VACUUM"], "needs JSON"),
        (["add", "a", "@daily", "execute_sql", "a=1", "a=2"], "twice"),
    ],
)
def test_bad_input_exits_2_with_the_remedy(args, told):
    done = scheduler(None, *args, code=2)
    assert told in done.stderr
    assert done.stdout == ""


def test_no_password_in_any_error():
    url = f"postgresql://me:hunter2@127.0.0.1:{free_port()}/db"
    for code, args in (
        (1, ["status", "--database-url", url]),
        (2, ["status", f"--databse-url={url}"]),
        (2, ["--databse-url", url, "status"]),
        (2, ["status", url]),
        (2, ["status", "--database-url", "password=hunter2 nonsense"]),
        (2, ["receiver-key", "r", "--set", "hunter2"]),
        (2, ["receiver-key", "r", "--set", "--hunter2"]),
        (2, ["receiver-key", "r", "--set=hunter2"]),
        (2, ["status", "-phunter2"]),
        (2, ["import-pg-cron", "host=x password = hunter2"]),
        (2, ["host=x password = 'a hunter2'"]),
        (2, ["show", "host=x password = hunter2"]),
        (2, ["add", "a", "@daily", "execute_sql", url]),
        (2, ["history", "--since", url]),
        *((2, [command, url]) for command in ("show", "apply", "pause", "next")),
    ):
        assert "hunter2" not in scheduler(None, *args, code=code).stderr


def test_a_payload_may_hold_a_connection_string():
    words = ["url=postgresql://me:hunter2@db/app", "password=hunter2"]
    assert parse(["add", "a", "@daily", "own", *words]).words == words


def test_next_needs_no_database():
    args = ("next", "30 2 * * *", "--timezone", "Europe/Berlin", "--after", "2030-03-30T02:30")
    assert scheduler_json(None, *args, "-n", 2) == [
        "2030-03-31T03:00:00+02:00",
        "2030-04-01T02:30:00+02:00",
    ]
    assert scheduler(None, *args).stdout.startswith("Sun 2030-03-31 03:00:00 CEST (")
    assert scheduler_json(None, "next", "@at 2099-01-01T00:00") == ["2099-01-01T00:00:00+00:00"]


@pytest.mark.parametrize("style", [[], ["--json"]])
def test_a_reader_that_leaves_early_is_no_error(style):
    command = [*COMMAND, "next", "@every 1s", "-n", "20000", *style]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=command_env(), **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_the_exit_code_is_true_with_no_reader(db, start, unbuffered):
    def code(*args):
        reader, writer = os.pipe()
        os.close(reader)
        env = command_env(db, PYTHONUNBUFFERED=unbuffered)
        with open(writer, "wb") as pipe:
            options = {"stdout": pipe, "stderr": pipe, "input": b"[jobs.a]", "timeout": 60}
            return subprocess.run([*COMMAND, *args], env=env, **options).returncode

    assert (code("check"), code("check", "--json"), code("apply", "-"), code("statsu")) == (2,) * 4
    db.put_sql("j", "SELECT 1/0")
    start(db)
    assert code("fire", "j", "--wait") == 1
    for args in (["--help"], ["init", "--print"], ["status", "--watch"], ["history", "--follow"]):
        assert code(*args) == 0


def test_durations_are_written_as_they_are_read():
    chance = random.Random(1)
    for _ in range(2000):
        seconds = round(10 ** chance.uniform(-3, 9), chance.choice([0, 3, 6]))
        assert parse_duration("x", format_duration(seconds)) == seconds
    assert format_duration(5400) == "1h30m"
    assert [times.span(s) for s in (0.012, 4.52, 9.99, 90, 240, 7199)] == [
        *("12ms", "4.5s", "10s", "90s", "4m", "2h")
    ]


def test_init(postgres):
    db, printed = Database(postgres, install=False), Database(postgres, install=False)
    assert "scheduler init" in scheduler(db, "status", code=1).stderr
    scheduler(db, "init")
    assert "up to date" in scheduler(None, "--database-url", db.url, "init").stderr
    printed.rows(scheduler(None, "init", "--print").stdout)
    assert scheduler_json(printed, "status")["jobs"] == []
    db.rows("INSERT INTO scheduler.migration VALUES (999)")
    for command in ("init", "status"):
        assert "newer" in scheduler(db, command, code=1).stderr
    db.close()
    printed.close()


def test_add_stores_every_field(db):
    done = scheduler(
        *(db, "add", "größe", "30 2 * * *", "nats_publish", "subject=a.b", "--timeout", "1h30m"),
        *('body:={"n": 0.12345678901234567890, "s": "a=%s"}', "--timezone", "Europe/Berlin"),
        *("--overlap", "--grace", "none", "--paused", "--description", "why"),
    )
    assert len(re.findall(r"0:00 CES?T \(in ", done.stdout)) == 3
    row = job(db, "größe")
    assert row.text == '{"body": {"n": 0.12345678901234567890, "s": "a=%s"}, "subject": "a.b"}'
    assert (row.timezone, row.timeout, row.overlap, row.grace, row.active, row.description) == (
        *("Europe/Berlin", timedelta(minutes=90), True, None, False, "why"),
    )
    shown = scheduler_json(db, "show", "größe")
    assert shown["payload"]["body"]["n"] == Decimal("0.12345678901234567890")


def test_add_refuses(db):
    scheduler(db, "add", "taken", "@daily", *SQL)
    for args, told in (
        (["taken", "@hourly", *SQL], "already exists"),
        (["a", "*/90 * * * *", *SQL], "@every 90m"),
        (["a", "@at 2020-01-01T00:00", *SQL], "past"),
        (["a", "@daily", "execute_sq", "statement=x"], "did you mean 'execute_sql'?"),
        (["a", "@daily", "execute_sql", "statment=x"], "did you mean 'statement'?"),
        (["a", "@daily", *SQL, "--timeout", "30"], "timeout:"),
        (["a", "@daily", *SQL, "--grace", "0s"], "grace:"),
        (["a\tb", "@daily", *SQL], "name:"),
        (["a\udcff", "@daily", *SQL], "UTF-8"),
    ):
        assert told in scheduler(db, "add", *args, code=2).stderr
    assert db.rows("SELECT name, schedule FROM scheduler.jobs") == [("taken", "@daily")]


def test_an_action_of_ones_own(db, tmp_path):
    handler = tmp_path / "own.py"
    handler.write_text("ACTION = 'own'\nrun = print\ndef check(payload): payload['path']\n")
    assert "--unchecked" in scheduler(db, "add", "a", "@daily", "own", code=2).stderr
    scheduler(db, "add", "a", "@daily", "own", "--unchecked")
    scheduler(db, "edit", "a", "--schedule", "@hourly")
    done = scheduler(db, "add", "b", "@daily", "own", code=2, SCHEDULER_HANDLERS=handler)
    assert "path" in done.stderr
    scheduler(db, "add", "b", "@daily", "own", "path=x", SCHEDULER_HANDLERS=handler)


def test_edit_changes_only_what_is_named(db):
    payload = '{"subject": "a", "receiver": "r", "body": 1.10000000000000000001}'
    db.put("j", "nats_publish", payload, active=False, timeout=1.5, grace=None, overlap=True)
    scheduler(db, "edit", "j", "--if-version", 1, "subject=b", "--unset", "receiver")
    row = job(db, "j")
    assert row.text == '{"body": 1.10000000000000000001, "subject": "b"}'
    assert (row.active, row.timeout, row.grace, row.overlap, row.version) == (
        *(False, timedelta(seconds=1.5), None, True, 2),
    )
    stale = scheduler(db, "edit", "j", "--if-version", 1, "subject=c", code=2)
    assert "version 2, not 1" in stale.stderr
    assert "'receiver'" in scheduler(db, "edit", "j", "reciever=r", code=2).stderr
    assert "no key" in scheduler(db, "edit", "j", "--unset", "nothing", code=2).stderr
    scheduler(db, "edit", "j", "subject=b")
    assert job(db, "j") == row
    scheduler(db, "edit", "j", "--no-overlap", "--timeout", "none", "--grace", "2d")
    row = job(db, "j")
    assert (row.overlap, row.timeout, row.grace) == (False, None, timedelta(days=2))


def test_remove_on_a_condition(db):
    for name in "abc":
        db.put_sql(name, "SELECT 1")
    assert "version 1, not 2" in scheduler(db, "remove", "a", "--if-version", 2, code=2).stderr
    assert "only one" in scheduler(db, "remove", "a", "b", "--if-version", 1, code=2).stderr
    assert scheduler(db, "remove", "a", "--if-version", 1).stderr == "Removed a.\n"
    scheduler(db, "remove", "a", "b", code=2)
    assert scheduler(db, "remove", "a", "b", "--if-exists").stderr == "Removed b.\n"
    assert "nothing" in scheduler(db, "remove", "a", "--if-exists").stderr
    assert db.rows("SELECT name FROM scheduler.jobs") == [("c",)]
