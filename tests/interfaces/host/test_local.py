"""`run --local DIR`. test_single.py runs it as an ordinary user."""

import os
import signal
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import psycopg
import pytest

from interfaces.host.local import Access, find
from interfaces.host.programs import find_program
from jobs.errors import BadInput
from tests.support.command import COMMAND, command_env, scheduler, scheduler_json
from tests.support.manual import example, follow
from tests.support.nats_client import NatsClient
from tests.support.processes import alive, children, descendants
from tests.support.servers import Daemon, wait_for


def started(daemon, folder):
    def found():
        assert daemon.process.poll() is None, daemon.log
        with suppress(BadInput):
            return find(folder)

    wait_for(found, 120)
    wait_for(
        lambda: "CRITICAL" not in scheduler(None, "check", "--local", folder, code=None).stdout
    )
    return daemon


@pytest.fixture
def run():
    with ExitStack() as stack:

        def run(folder, wait=True, **env):
            command = [*COMMAND, "run", "--local", folder]
            daemon = stack.enter_context(Daemon("", command=command, **env))
            stack.callback(daemon.stop)
            return started(daemon, folder) if wait else daemon

        yield run


def nats_client(folder):
    access = Access.read(folder)
    return NatsClient(SimpleNamespace(port=access.nats_port), "scheduler", access.nats_password)


def test_it_keeps_its_data_and_leaves_no_process_however_it_ends(run, tmp_path):
    folder = tmp_path.joinpath(*["a 'long\" $name, é" * 10] * 8)  # far beyond a socket's path
    daemon = run(folder)
    access = Access.read(folder)
    with nats_client(folder) as client:
        client.make_stream("kept", "kept")
    payload = "queue=jetstream:kept", "message_type=t", "body=b"
    scheduler(None, "add", "job", "@yearly", "send_mq_message", *payload, "--local", folder)

    for firings, how in enumerate((signal.SIGTERM, signal.SIGKILL), 1):
        scheduler(None, "fire", "--wait", "job", "--local", folder)
        servers = descendants(daemon.process.pid)
        assert sorted(children(daemon.process.pid).values()) == ["nats-server", "postgres"]
        daemon.process.send_signal(how)
        code = daemon.process.wait(60)
        if how == signal.SIGTERM:
            assert (code, alive(servers)) == (0, [])
            assert daemon.log.endswith(" stopped\n")
        assert "no local servers" in scheduler(None, "status", "--local", folder, code=2).stderr
        daemon = run(folder)
        assert not alive(servers)
        with nats_client(folder) as client:
            assert len(list(client.read_stream("kept"))) == firings
        with psycopg.connect(find(folder)["SCHEDULER_DATABASE_URL"]) as conn:
            statuses = conn.execute("SELECT status FROM scheduler.firings").fetchall()
        assert statuses == [("succeeded",)] * firings
    assert Access.read(folder) == access


def test_nobody_gets_in_without_the_passwords_and_jobs_are_no_superuser(run, tmp_path):
    tmp_path.chmod(0o755)
    daemon = run(tmp_path)
    access, url = Access.read(tmp_path), find(tmp_path)["SCHEDULER_DATABASE_URL"]
    assert tmp_path.stat().st_mode & 0o777 == 0o700
    for wrong in ({"password": "guess"}, {"user": "postgres"}):
        with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
            psycopg.connect(url, **wrong)
    with pytest.raises(AssertionError, match="Authorization Violation"):
        NatsClient(SimpleNamespace(port=access.nats_port))

    statement = "statement=COPY (SELECT 1) TO PROGRAM 'true'"
    scheduler(None, "add", "job", "@yearly", "execute_sql", statement, "--local", tmp_path)
    refused = scheduler(None, "fire", "--wait", "job", "--local", tmp_path, code=1)
    assert "42501" in refused.stdout + refused.stderr

    shown = daemon.log + "".join(log.read_text() for log in tmp_path.glob("*.log"))
    shown += "".join(Path(f"/proc/{p}/cmdline").read_text() for p in children(daemon.process.pid))
    assert access.pg_password not in shown and access.nats_password not in shown
    assert "connected as a superuser" not in daemon.log
    assert "already runs" in scheduler(None, "run", "--local", tmp_path, code=2).stderr


def test_the_manual_and_settings_meant_for_other_servers(run, tmp_path):
    others = {"PGSSLMODE": "require", "PGDATA": tmp_path, "NATS_CA": tmp_path / "missing.pem"}
    others |= dict.fromkeys(["NATS_TOKEN", "NATS_NKEY", "NATS_TLS_FIRST", "NATS_INBOX_PREFIX"], "*")
    assert example("settings", "scheduler run") == "scheduler run --local trial\n"
    run(tmp_path / "trial", **others)
    env = command_env()
    env["PATH"] += f":{Path(find_program('psql')).parent}"
    assert follow(example("settings", "psql"), tmp_path, env).endswith("\nhello\n")
    assert scheduler_json(None, "check", "--local", tmp_path / "trial", **others)["problems"] == []


def test_a_dead_server_stops_the_daemon_and_a_taken_port_is_replaced(run, tmp_path):
    daemon = run(tmp_path)
    servers = {name: pid for pid, name in children(daemon.process.pid).items()}
    os.kill(servers["nats-server"], signal.SIGKILL)
    assert daemon.process.wait(60) == 1
    assert "nats-server has stopped" in daemon.log
    assert not alive(servers.values())

    old = Access.read(tmp_path)
    with socket.create_server(("127.0.0.1", old.pg_port)):
        run(tmp_path)
    assert Access.read(tmp_path).pg_port != old.pg_port


def test_a_first_start_that_was_killed_is_done_again(run, tmp_path):
    daemon = run(tmp_path, wait=False)
    wait_for((tmp_path / "postgres.new" / "PG_VERSION").exists)
    processes = descendants(daemon.process.pid)
    daemon.process.kill()
    daemon.process.wait()
    run(tmp_path)
    assert not alive(processes)


def test_a_server_that_cannot_start_is_quoted(tmp_path):
    (tmp_path / "scheduler.env").touch()
    (tmp_path / "postgres").mkdir()
    (tmp_path / "postgres" / "precious").touch()
    error = scheduler(None, "run", "--local", tmp_path, code=1).stderr
    assert "postgres failed" in error and "postgresql.conf" in error
    assert (tmp_path / "postgres" / "precious").exists()


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes").touch()
    tmp_path.chmod(0o755)
    assert "holds other files" in scheduler(None, "run", "--local", tmp_path, code=2).stderr
    assert "as a folder" in scheduler(None, "run", "--local", tmp_path / "notes", code=2).stderr
    assert (os.listdir(tmp_path), tmp_path.stat().st_mode & 0o777) == (["notes"], 0o755)


@pytest.mark.parametrize(
    ("option", "value", "complaint"),
    [
        ("--workers", "0", "workers: must be a number"),
        ("--drain", "soon", "drain: 'soon' is no duration"),
        ("--retention", "30", "retention: '30' is no duration"),
        ("--log-format", "xml", "log-format: must be text or json"),
        ("--listen", "99999", "listen: write PORT"),
        ("--listen", ":9464", "listen: write PORT"),
        ("--nats", "nats://127.0.0.1:1", "leave --nats out"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_made(tmp_path, option, value, complaint):
    done = scheduler(None, "run", "--local", tmp_path / "new", option, value, code=2)
    assert complaint in done.stderr
    assert not os.listdir(tmp_path)
