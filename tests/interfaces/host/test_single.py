"""The single file, alone in a folder."""

import ast
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import requires
from pathlib import Path

import nkeys
import pytest
from packaging.requirements import Requirement

from interfaces.host.single import LIBRARIES
from scheduler import VERSION
from tests.support.command import build_single
from tests.support.manual import example, follow, terminal
from tests.support.nats_client import NatsClient
from tests.support.nats_identity import Identity
from tests.support.processes import alive, descendants
from tests.support.scripts import put_script
from tests.support.servers import ROOT, Nats, Postgres, clean_env, wait_for


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build_single(tmp_path_factory.mktemp("dist") / "scheduler.pyz", PYTHONHASHSEED="1")


@pytest.fixture
def single(built, tmp_path):
    return shutil.copy(built, tmp_path / "scheduler.pyz")


@pytest.fixture
def user(built):
    """Arguments that run a script as an ordinary user, in a folder with only the single file."""
    with tempfile.TemporaryDirectory(prefix="scheduler-test-") as folder:
        shutil.copy(built, folder)
        path, account = os.environ["PATH"], {}
        if os.geteuid():
            path = f"{Path(sys.executable).parent}:{path}"
        else:  # root's own Python may be out of another user's reach
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            path = f"/usr/bin:{path}"
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        yield {"cwd": Path(folder), "env": {"PATH": path, "HOME": folder}, **account}


@pytest.fixture
def own_postgres():
    """The manual's role and database have fixed names."""
    with Postgres() as server:
        yield server


def python(*args, **env):
    command = [sys.executable, *args]
    return subprocess.run(command, cwd="/", env=clean_env(**env), capture_output=True, text=True)


def test_it_is_small_and_the_same_from_another_checkout(built, tmp_path):
    for folder in ("interfaces", "handlers", "sql", "jobs", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder, copy_function=shutil.copyfile)
    shutil.copyfile(ROOT / "scheduler.py", tmp_path / "scheduler.py")
    again = build_single(
        tmp_path / "again", tmp_path, PYTHONHASHSEED="2", PYTHONOPTIMIZE="1", TZ="Japan"
    )
    assert again.read_bytes() == built.read_bytes()
    assert built.stat().st_size < 3_000_000


def test_it_holds_every_library_that_is_needed_with_its_licence(built):
    with zipfile.ZipFile(built) as archive:
        names = archive.namelist()
    assert not [name for name in names if name.endswith(".so")]
    for library in LIBRARIES:
        assert [n for n in names if n.startswith(library.replace("-", "_")) and "/LICENSE" in n]
        for needed in map(Requirement, requires(library) or ()):
            if not needed.marker or needed.marker.evaluate({"extra": "", "python_version": "3.11"}):
                assert needed.name in LIBRARIES


def test_it_fires_every_action_after_being_overwritten(single, db, nats, start, tmp_path):
    handler = tmp_path / "late.py"
    handler.write_text(
        "ACTION = 'late'\ndef run(_):\n import dateutil.easter as e; return e.easter(2030)"
    )
    start(
        db,
        command=[sys.executable, "-I", "-S", single, "run"],
        NATS_URL=nats.url,
        SCHEDULER_HANDLERS=handler,
        SCHEDULER_COMMANDS=put_script(tmp_path, "hello", "true").parent,
        PYTHONTZPATH="",  # as on a host with no zone files
    )
    single.write_bytes(b"another version, half copied")

    db.rows("SELECT scheduler_mq.create_queue('orders')")
    with NatsClient(nats) as client:
        seen = client.respond("call")
        for action, payload in (
            ("execute_sql", {"statement": "CREATE TABLE made ()"}),
            ("send_mq_message", {"queue": "orders", "message_type": "t", "body": "queued"}),
            ("run_command", {"command": "hello"}),
            ("nats_publish", {"subject": "call", "body": "told"}),
            ("nats_publish", {"subject": "call", "body": "asked", "receiver": "r"}),
        ):
            firing = db.once(action, payload)
            assert firing.status == "succeeded", firing.error
        assert [message.body for message in seen] == [b"told", b"asked"]
    assert db.value("SELECT count(*) FROM made") == 0
    assert db.value("SELECT body FROM scheduler_mq.read('orders', '1 s', 9)") == "queued"
    assert db.once("late", {}, schedule="@yearly", timezone="Asia/Tokyo").detail == "2030-04-21"
    wait_for(lambda: db.status("job").state == "active")


def test_an_nkey_needs_the_hosts_nkeys(single, db, start, tmp_path):
    user = Identity(nkeys.PREFIX_BYTE_USER)
    (seed := tmp_path / "d.nk").write_bytes(user.seed)
    with Nats(f"authorization {{ users: [{{nkey: {user.key}}}] }}") as nats:
        login = {"NATS_URL": nats.url, "NATS_NKEY": seed}
        bare = start(db, wait=False, command=[sys.executable, "-I", "-S", single, "run"], **login)
        assert bare.process.wait(30) == 2
        assert "NATS_NKEY: needs the nkeys package" in bare.log and sys.executable in bare.log
        start(db, command=[sys.executable, "-I", single, "run"], **login)
        assert db.once("nats_publish", {"subject": "t"}).status == "succeeded"


def test_it_ignores_the_hosts_libraries(single, tmp_path):
    for name in ("psycopg", "psycopg_binary", "psycopg_c", "nats", "croniter", "dateutil", "sql"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('the host has another {name}')")
    done = python(single, "--version", PYTHONPATH=str(tmp_path), PSYCOPG_IMPL="binary")
    assert (done.stdout, done.stderr) == (f"scheduler {VERSION}\n", "")


@pytest.mark.parametrize(
    ("host", "complaint"),
    [
        ("sys.version_info = (3, 10, 0)", "needs Python 3.11 or newer"),
        ("ctypes.util.find_library = lambda _: None", "apt-get install libpq5"),
    ],
)
def test_it_says_what_the_host_lacks(single, host, complaint):
    launch = f"runpy.run_path({str(single)!r}, run_name='__main__')"
    done = python("-IS", "-c", f"import ctypes.util, runpy, sys; {host}; {launch}", PATH="")
    assert done.returncode == 2 and complaint in done.stderr
    assert len(done.stderr.splitlines()) == 1
    with zipfile.ZipFile(single) as archive:
        ast.parse(archive.read("__main__.py"), feature_version=(3, 4))


def test_the_manual_takes_an_ordinary_user_from_the_file_to_a_check(user, own_postgres, nats):
    own_postgres.admin("CREATE DATABASE app")
    own_postgres.admin(example("install", "CREATE ROLE"))
    script = (
        example("install", "export NATS_URL")
        .replace("localhost:5432", f"127.0.0.1:{own_postgres.port}")
        .replace("localhost:4222", f"127.0.0.1:{nats.port}")
    )
    script += example("install", "fire --wait")
    script += "kill %1; kill -9 %2; wait; while ./scheduler.pyz check; do sleep 0.1; done"
    printed = follow(script, **user)
    assert "SCHEDULER OK: 1 live daemon, 3 jobs\n" in printed
    assert "SCHEDULER CRITICAL: no live daemon" in printed
    assert "'scheduler' asked for report" in (user["cwd"] / "receiver.log").read_text()
    assert "superuser" not in (user["cwd"] / "scheduler.log").read_text()


def test_local_servers_work_for_an_ordinary_user_and_end_with_a_killed_daemon(user):
    user["env"]["SCHEDULER_LOCAL"] = "trial"
    with terminal("exec ./scheduler.pyz run", **user) as daemon:
        wait_for((user["cwd"] / "trial" / "scheduler.env").exists)
        add = "./scheduler.pyz add hello @yearly nats_publish subject=hello"
        follow(f"{add}; ./scheduler.pyz fire --wait hello", **user)
        servers = descendants(daemon.pid)
        assert len(servers) > 2
        daemon.kill()
        wait_for(lambda: not alive(servers), 60)
