"""run_command: only what is in the folder runs, and nothing of it outlives a cancellation."""

import json
import re
import sys
from datetime import datetime
from pathlib import Path

import pytest

from handlers import registry
from jobs.errors import BadInput
from tests.support.command import scheduler
from tests.support.processes import alive, children
from tests.support.scripts import put_script
from tests.support.servers import wait_for
from tests.support.staging import served
from tests.support.tenants import put_tenant

# A daemon as a careless parent starts it.
CARELESS = """import os, signal
for number in signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1: signal.signal(number, signal.SIG_IGN)
os.dup2(1, 77)"""
# It writes its own pid and its children's, one of which ignores SIGTERM, to the file $1.
FAMILY = """sleep 600 & polite=$!
trap '' TERM; sleep 600 >/dev/null 2>&1 & {then}
echo started; echo $$ $polite $! > "$1.new"; mv "$1.new" "$1"; wait"""


@pytest.fixture(scope="module")
def live(postgres, tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    secrets = {"PGPASSWORD": "secret", "NATS_PASSWORD": "secret", "API_TOKEN": "secret"}
    with served(postgres, first=CARELESS, SCHEDULER_COMMANDS=folder, **secrets) as db:
        db.folder = folder
        yield db
        assert not children(db.daemon.process.pid)


def run(db, body, *args, interpreter="/bin/sh", **fields):
    put_script(db.folder, "it", body, interpreter)
    return db.once("run_command", {"command": "it", "args": list(args)}, **fields)


def family(db, folder, file, then="trap - TERM"):
    put_script(folder, "family", FAMILY.format(then=then))
    db.put("family", "run_command", {"command": "family", "args": [str(file)]})
    firing = db.fire("family")
    wait_for(file.exists)
    pids = file.read_text().split()
    assert len(alive(pids)) == 3
    return firing, pids


def test_it_is_off_until_a_folder_is_named(db, start, tmp_path):
    usual = {"execute_sql", "nats_publish", "send_mq_message"}
    assert registry.load({}).keys() == registry.load({"SCHEDULER_COMMANDS": " "}).keys() == usual
    add = "add", "job", "@yearly", "run_command", "command=it"
    assert "unless SCHEDULER_COMMANDS is set" in scheduler(db, *add, code=2).stderr
    scheduler(db, *add, SCHEDULER_COMMANDS=tmp_path)
    start(db)
    assert "unless SCHEDULER_COMMANDS is set" in db.outcome(db.fire("job")).error
    daemon = start(db, wait=False, SCHEDULER_COMMANDS=tmp_path / "missing")
    assert daemon.process.wait(60) == 2 and "is not a folder" in daemon.log


def test_it_gets_its_arguments_and_its_firing_and_nothing_of_the_daemons(live):
    args = ["", "a b", "$(echo x); *", "-n", "é🕑\n'\"\\"]
    tell = "import json, os, sys\n"
    tell += "print(json.dumps([sys.argv[1:], dict(os.environ), sys.stdin.read()]))"
    record = run(live, tell, *args, interpreter=f"{sys.executable} -Xutf8", name="é $HOME `x`")
    given, env, given_input = json.loads(record.detail)
    assert (record.status, given, given_input) == ("succeeded", args, "")
    assert env.pop("SCHEDULER_JOB_NAME") == record.job_name
    assert env.pop("SCHEDULER_FIRING_ID") == str(record.id)
    assert datetime.fromisoformat(env.pop("SCHEDULER_SCHEDULED_FOR")) == record.scheduled_for
    assert env.pop("PWD") == "/" and env.pop("PATH")
    assert env.keys() <= {"HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "SHLVL"}


def test_it_inherits_no_descriptor_and_no_ignored_signal(live):
    assert run(live, "exec ls /proc/self/fd").detail.split() == ["0", "1", "2", "3"]  # ls's own
    masks = run(live, "exec grep -E 'Sig(Ign|Blk)' /proc/self/status").detail.split()[1::2]
    assert [int(mask, 16) % 2**31 for mask in masks] == [0, 0]  # higher ones are the C library's


@pytest.mark.parametrize(
    ("body", "status", "error", "detail"),
    [
        ("true", "succeeded", None, None),
        ("echo out; echo err >&2; exit 3", "failed", "exit status 3: err", "out\nerr"),
        ("kill -9 $$", "failed", "signal 9, Killed", None),
        ("trap '' TERM; kill 0; printf 'a\\0\\377'", "succeeded", None, "a\ufffd\ufffd"),
        ("exec >&- 2>&-; sleep 0.2; exit 1", "failed", "exit status 1", None),
    ],
)
def test_the_record_tells_how_it_ended(live, body, status, error, detail):
    record = run(live, body)
    assert (record.status, record.error, record.detail) == (status, error, detail)


def test_only_a_program_in_the_folder_runs(live, tmp_path):
    folder, ran = live.folder, tmp_path / "ran"
    outside = put_script(tmp_path, "outside", f"touch {ran}")
    put_script(folder, ".hidden", f"touch {ran}")
    put_script(folder, "plain", f"touch {ran}").chmod(0o644)
    put_script(folder, "orphan", f"touch {ran}", interpreter="/no/such/interpreter")
    inside = put_script(folder, "inside", "echo $0")
    (folder / "sub").mkdir()
    for name, target in {"out": outside, "up": "..", "loop": "loop", "in": inside}.items():
        (folder / name).symlink_to(target)
    for payload, words in [
        ({"command": str(outside)}, "no slash"),
        ({"command": f"../{tmp_path.name}/outside"}, "no slash"),
        ({"command": ".."}, "first dot"),
        ({"command": ".hidden"}, "first dot"),
        ({"command": "out"}, "leads out"),
        ({"command": "up"}, "leads out"),
        ({"command": "loop"}, "cannot find"),
        ({"command": "true"}, "cannot find"),
        ({"command": "x" * 5000}, "cannot find"),
        ({"command": "plain"}, "may execute"),
        ({"command": "sub"}, "may execute"),
        ({"command": "orphan"}, "exit status 12"),
        ({"command": "inside", "args": "x"}, "'args' must be a list"),
        ({"command": "inside", "args": [1]}, "'args' must be a list"),
        ({"command": "inside", "arg": []}, "did you mean 'args'"),
        ({"command": "inside", "args": ["x" * 900_000]}, "Argument list too long"),
    ]:
        record = live.once("run_command", payload)
        assert record.status == "failed" and words in record.error, record.error
    assert not ran.exists()
    assert live.once("run_command", {"command": "in"}).detail == str(folder / "in")


def test_nul_in_an_argument_is_refused():
    handler = registry.load({"SCHEDULER_COMMANDS": "x"})["run_command"]
    with pytest.raises(BadInput, match="without NUL"):
        handler.check({"command": "it", "args": ["a\0b"]})


def test_the_end_of_long_output_is_kept_and_endless_output_harms_nothing(live):
    detail = run(live, "head -c 300000 /dev/zero; echo é the end").detail
    assert detail.startswith("[cut] \ufffd") and detail.endswith("\ufffdé the end")
    record = run(live, "exec yes", timeout=1)
    assert record.status == "failed" and record.error.startswith("cancelled by timeout: signal 15")
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{live.daemon.process.pid}/status").read_text())
    assert int(peak[1]) < 120_000 and 8000 < len(record.detail) <= 8192


def test_a_child_in_the_background_neither_holds_up_the_record_nor_is_ended(live, tmp_path):
    go, done = tmp_path / "go", tmp_path / "done"
    waits = f"for n in $(seq 600); do [ -e {go} ] && exec touch {done}; sleep 0.1; done"
    record = run(live, f"({waits}) & echo left")
    assert (record.status, record.detail) == ("succeeded", "left")
    go.touch()
    wait_for(done.exists)


@pytest.mark.parametrize(("then", "ending"), [("trap - TERM", "signal 15"), (":", "signal 9")])
def test_a_cancellation_ends_the_whole_group(live, tmp_path, then, ending):
    firing, pids = family(live, live.folder, tmp_path / "pids", then)
    wait_for(lambda: live.firing(firing).detail == f"pid {pids[0]}")
    live.rows("SELECT scheduler.cancel('family')")
    record = wait_for(lambda: [f for f in live.firings("family", "failed") if f.id == firing])[0]
    assert record.error.startswith("cancelled by operator") and ending in record.error
    assert record.detail == "started"
    wait_for(lambda: not alive(pids))


def test_the_daemons_death_ends_the_whole_group(db, start, tmp_path):
    daemon = start(db, SCHEDULER_COMMANDS=tmp_path)
    _, pids = family(db, tmp_path, tmp_path / "pids")
    pids += children(daemon.process.pid)
    daemon.process.kill()
    wait_for(lambda: not alive(pids))


def test_a_stop_cancels_it_after_the_drain(db, start, tmp_path):
    daemon = start(db, SCHEDULER_COMMANDS=tmp_path, SCHEDULER_DRAIN=0)
    firing, pids = family(db, tmp_path, tmp_path / "pids", then=":")
    assert daemon.stop() == 0
    assert db.firing(firing).error.startswith("cancelled by shutdown: signal 9")
    wait_for(lambda: not alive(pids))


def test_a_tenant_runs_only_its_commands(live):
    put_tenant(live, "a", {"run_command": {"commands": ["it"]}})
    assert run(live, "echo $SCHEDULER_JOB_NAME", name="a/job").detail == "a/job"
    for commands, words in ((["other"], "may not run 'it'"), ("it", "must be a list")):
        put_tenant(live, "a", {"run_command": {"commands": commands}})
        record = live.outcome(live.fire("a/job"))
        assert record.error.startswith("never sent") and words in record.error
    env = {"SCHEDULER_COMMANDS": live.folder}
    scheduler(live, "tenant", "put", "b", 'run_command.commands:=["mail"]', **env)
    refused = scheduler(live, "add", "b/x", "@daily", "run_command", "command=it", code=2, **env)
    assert "it may run mail" in refused.stderr
