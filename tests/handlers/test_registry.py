"""The registry, and what the daemon makes of a user's own handler."""

import json
import re

import pytest

from handlers import registry
from tests.support.manual import page
from tests.support.servers import ROOT, Daemon, wait_for
from tests.support.staging import first_outcome, prompt, served, soon

# Runs the Python in its payload, so that each test shows the handler that it is about.
HANDLER = """
import os, sys, time
from handlers import Failed, Unknown

ACTION = "python"

class Mute(ValueError):
    def __str__(self):
        raise RuntimeError

def throw(error):
    raise error

def until(path):
    while not os.path.exists(path):
        time.sleep(0.02)
    return "at last"

def check(payload):
    eval(payload.get("check", "0"))

def run(firing):
    return eval(firing.payload["run"], globals() | {"firing": firing})
"""
MINIMAL = "ACTION = 'mine'\ndef run(firing): return 'done'"
UNTIDY = """
from handlers import Action, Handler

ACTION = "untidy"

class HANDLER(Handler):
    def prepare(self, firing):
        return Action(perform=lambda: "done", release=lambda: 1 / 0)
"""
SUBCLASS = """
import pathlib, time
from handlers import Handler

ACTION = "subclass"

class HANDLER(Handler):
    def run(self, firing):
        folder = pathlib.Path(firing.payload["folder"])
        (folder / "acted").touch()
        while not (folder / "go").exists():
            time.sleep(0.02)
        return "done"
"""


@pytest.fixture(scope="module")
def handler(tmp_path_factory):
    path = tmp_path_factory.mktemp("handlers") / "queue.py"  # must hide no library of that name
    path.write_text(HANDLER)
    return path


@pytest.fixture(scope="module")
def live(postgres, handler):
    with served(postgres, SCHEDULER_HANDLERS=handler, SCHEDULER_WORKERS=1) as db:
        yield db


def test_a_type_with_no_handler_fails_before_its_payload_is_looked_at(live):
    record = live.once("execute_slq", {"nonsense": 1})
    assert record.status == "failed" and "nonsense" not in record.error
    assert record.error.startswith("the scheduler cannot perform action type 'execute_slq'")
    assert "execute_sql, nats_publish, python, send_mq_message" in record.error


def test_the_loop_and_its_tables_name_no_action_type():
    patterns = ["scheduler.py", "handlers/framework/*.py", "sql/migrations/*.sql"]
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    files += [ROOT / "sql/queries" / f"{name}.sql" for name in ("claim", "outcomes", "liveness")]
    for action in registry.load({}):
        assert not [file for file in files if action in file.read_text()]


def test_a_handler_is_told_of_its_firing(live):
    instant, schedule = soon(live)
    facts = "[firing.id, firing.job_name, firing.scheduled_for.timestamp(), firing.payload['n']]"
    live.put("told", "python", {"run": facts, "n": 1.5}, schedule)
    record = first_outcome(live, "told")
    assert json.loads(record.detail) == [record.id, "told", instant.timestamp(), 1.5]


@pytest.mark.parametrize(
    ("result", "detail"),
    [
        ("None", None),
        ("'é'", "é"),
        ("7", "7"),
        ("{'a': ['é']}", '{"a": ["é"]}'),
        (r"'a\0b\ud800'", "a\ufffdb\ufffd"),
        ("'é' * 10**6", "é" * 4093 + " [cut]"),
        ("Mute()", "<Mute>"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_what_it_returns_is_the_detail(live, result, detail):
    record = live.once("python", {"run": result})
    assert (record.status, record.detail) == ("succeeded", detail)


@pytest.mark.parametrize(
    ("payload", "status", "error"),
    [
        ({"run": "1/0"}, "failed", "ZeroDivisionError: division by zero"),
        ({"run": "sys.exit(3)"}, "failed", "SystemExit: 3"),
        ({"run": "throw(KeyboardInterrupt)"}, "failed", "KeyboardInterrupt"),
        ({"run": "throw(GeneratorExit)"}, "failed", "GeneratorExit"),
        ({"run": "next(iter([]))"}, "failed", "StopIteration"),
        ({"run": "throw(Mute())"}, "failed", "Mute.*"),
        ({"run": "throw(Failed('refused'))"}, "failed", "refused"),
        ({"run": "throw(Failed(OSError('no route'), 7))"}, "failed", ".*no route"),
        ({"run": "throw(Unknown('no answer'))"}, "unknown", "no answer"),
        ({"run": "1", "check": "throw(ValueError('n is odd'))"}, "failed", "bad payload: n is odd"),
        ({"run": "1", "check": "payload['n']"}, "failed", "bad payload: KeyError: 'n'"),
        ({"run": "1", "check": "throw(Mute())"}, "failed", "bad payload: .*"),
    ],
)
def test_whatever_it_raises_ends_that_firing_only(live, payload, status, error):
    record = live.once("python", payload)
    assert record.status == status and re.fullmatch(error, record.error)
    assert live.once("python", {"run": "1"}).status == "succeeded"


@pytest.mark.parametrize("progress", ["half way", 50])
def test_its_progress_shows_while_it_runs(db, start, handler, tmp_path, progress):
    start(db, SCHEDULER_HANDLERS=handler)
    code = f"setattr(firing, 'progress', {progress!r}) or until('{tmp_path}/go')"
    db.put("job", "python", {"run": code})
    firing = db.fire("job")
    wait_for(lambda: [f.detail for f in db.firings("job", "running")] == [str(progress)])
    (tmp_path / "go").touch()
    assert db.outcome(firing).detail == "at last"


def test_one_that_outlives_its_timeout_keeps_its_slot_and_its_overlap_rule(
    db, start, handler, tmp_path
):
    start(db, SCHEDULER_HANDLERS=handler, SCHEDULER_WORKERS=2)
    payload = {"run": f"until('{tmp_path}/go')"}
    first = db.once("python", payload, "slow", timeout=0.5)
    assert first.status == "unknown" and "timeout" in first.error
    assert db.outcome(db.fire("slow")).error.startswith("overlap")
    assert db.once("python", payload, "slow too", timeout=0.5).status == "unknown"
    db.put("quick", "python", {"run": "1"})
    quick = db.fire("quick")
    assert db.once("execute_sql", {"statement": "SELECT 1"}).status == "succeeded"
    prompt(db)
    assert not db.firing(quick)
    (tmp_path / "go").touch()
    assert db.outcome(quick).status == "succeeded"
    [record] = wait_for(lambda: db.firings("slow", "succeeded"))
    assert (record.id, record.error, record.detail) == (first.id, None, "at last")


def test_a_handler_can_see_that_it_is_cancelled(live):
    watch = "next(firing.cancelled for _ in range(9999) if time.sleep(0.01) or firing.cancelled)"
    record = live.once("python", {"run": f"throw(Failed({watch}))"}, "polite", timeout=1)
    assert wait_for(lambda: live.firings("polite", "failed")) == [live.firing(record.id)]
    assert live.firing(record.id).error == "timeout"


def test_a_stuck_handler_does_not_block_the_exit(db, start, handler, tmp_path):
    daemon = start(db, SCHEDULER_HANDLERS=handler, SCHEDULER_DRAIN=0)
    db.put("stuck", "python", {"run": f"os.mkdir('{tmp_path}/begun'), time.sleep(600)"})
    firing = db.fire("stuck")
    wait_for((tmp_path / "begun").exists)
    assert daemon.stop() == 0
    record = db.firing(firing)
    assert record.status == "unknown" and "shutdown" in record.error
    assert not db.status("stuck").running


def test_a_subclass_that_has_acted_is_never_said_not_to_have_started(db, start, tmp_path):
    (path := tmp_path / "subclass.py").write_text(SUBCLASS)
    start(db, SCHEDULER_HANDLERS=path)
    record = db.once("subclass", {"folder": str(tmp_path)}, timeout=1)
    assert (tmp_path / "acted").exists()
    assert record.status == "unknown" and "not seen to stop" in record.error
    (tmp_path / "go").touch()
    [record] = wait_for(lambda: db.firings("job", "succeeded"))
    assert record.started_at and record.detail == "done"


def test_a_fault_after_the_action_does_not_change_its_record(db, start, tmp_path):
    (path := tmp_path / "untidy.py").write_text(UNTIDY)
    daemon = start(db, SCHEDULER_HANDLERS=path)
    assert db.once("untidy", {}).status == "succeeded"
    wait_for(lambda: "ZeroDivisionError" in daemon.log)


def test_progress_may_be_anything(live):
    odd = "type('Table', (), {'__bool__': lambda _: 1 / 0})()"
    code = f"setattr(firing, 'progress', {odd}) or time.sleep(0.6)"
    assert live.once("python", {"run": code}).status == "succeeded"


def test_a_handler_sees_the_documented_attributes_and_no_others(live):
    record = live.once("python", {"run": "[name for name in dir(firing) if name[0] != '_']"})
    table = page("handlers").split("| `firing` has |")[1].split("\n\n")[0]
    assert json.loads(record.detail) == sorted(re.findall(r"^\| `(\w+)`", table, re.MULTILINE))


def test_handlers_are_named_as_modules_or_paths(db, start, handler, tmp_path):
    (tmp_path / "mine.py").write_text(MINIMAL)
    start(db, SCHEDULER_HANDLERS=f"mine, {handler},", PYTHONPATH=tmp_path)
    assert db.once("mine", {}).detail == "done"
    assert db.once("python", {"run": "1"}).detail == "1"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "cannot load"),
        ("def (", "SyntaxError"),
        ("raise SystemExit", "SystemExit"),
        ("def run(firing): pass", "must set ACTION"),
        ("ACTION = 'mine'", "run(firing)"),
        (MINIMAL.replace("def", "async def"), "blocking run(firing)"),
        (MINIMAL.replace("return", "yield"), "blocking run(firing)"),
        (MINIMAL.replace("mine", "python"), "both handle 'python'"),
        (MINIMAL.replace("mine", "execute_sql"), "both handle 'execute_sql'"),
    ],
)
def test_a_handler_that_cannot_serve_refuses_the_start(postgres, handler, tmp_path, source, words):
    path = tmp_path / "mine.py"
    if source:
        path.write_text(source)
    with Daemon(postgres.url("none"), SCHEDULER_HANDLERS=f"{handler},{path}") as daemon:
        assert daemon.process.wait(30) == 2
        assert words in daemon.log and str(path) in daemon.log and "Traceback" not in daemon.log
