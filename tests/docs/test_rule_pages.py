"""The examples and tables of docs/schedules.md, docs/actions.md and docs/handlers.md."""

import json
import os
import re
from datetime import datetime, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo

import pytest

from jobs.errors import BadInput
from scheduler import Schedule
from tests.jobs.test_schedules import occurrences, seconds
from tests.support.command import command_env
from tests.support.manual import example, follow, page
from tests.support.nats_client import NatsClient


def rows(name, heading):
    """The cells of each row with code in it, in the tables under a heading."""
    section = re.split(r"\n#+ ", page(name).split(f"# {heading}\n")[1])[0]
    found = re.findall(r"^\| (.*`.*) \|$", section, re.MULTILINE)
    assert found
    return [[cell.strip("`") for cell in row.split(" | ")] for row in found]


def test_the_preview(tmp_path):
    printed = follow(example("schedules", "scheduler next"), tmp_path, command_env())
    assert len(re.findall(r"^(Mon|Tue|Wed|Thu|Fri) .* 09:00:00 CES?T", printed, re.M)) == 5


def test_the_first_occurrence_of_each_form():
    examples = rows("schedules", "Forms") + [r for r in rows("schedules", "Fields") if len(r) == 4]
    assert len(examples) > 10
    for _, text, _, first in examples:
        assert Schedule(text).first(seconds("2027-01-01T12:00Z")) == seconds(f"{first}Z"), text


def test_the_clock_changes():
    berlin = ZoneInfo("Europe/Berlin")
    for text, *cells in rows("schedules", "Clock changes"):
        for day, cell in zip(("2027-03-28", "2027-10-31"), cells, strict=True):
            start = datetime.fromisoformat(f"{day}T01:59").replace(tzinfo=berlin)
            end = start + timedelta(minutes=61)
            found = occurrences(Schedule(text, berlin.key), start.timestamp())
            inside = takewhile(end.timestamp().__ge__, found)
            shown = [f"{datetime.fromtimestamp(at, berlin):%H:%M %Z}" for at in inside]
            assert (", ".join(shown) or "nothing") == cell


def test_the_refusals():
    for text, _ in rows("schedules", "What is refused"):
        with pytest.raises(BadInput):
            Schedule(text).first(seconds("2027-01-01T12:00Z"))


def test_each_action(db, start, nats, tmp_path):
    db.rows("CREATE TABLE orders ()")
    for name in ("tidy", "close-day", "reap"):
        follow(example("actions", f"scheduler add {name} "), tmp_path, command_env(db))
    db.rows("SELECT scheduler.freeze()")  # so that only this test fires them
    start(db, NATS_URL=nats.url)
    with NatsClient(nats) as client:
        client.make_stream("ORDERS", "orders.*")
        told, asked = client.subscribe("compute.>"), client.respond("reporting.>")
        for job in db.rows("SELECT name FROM scheduler.jobs"):
            assert db.outcome(db.fire(job.name)).status == "succeeded"
        assert [message.body for message in client.read_stream("ORDERS")] == [b""]
    assert db.firings("tidy")[0].detail.startswith("ANALYZE")
    assert db.value("SELECT body FROM scheduler_mq.read('orders')") == '{"region":"eu"}'
    assert json.loads(told[0].body) == {"subject": "compute.v1.ops.reap_work"}
    assert json.loads(asked[0].body) == {"definition": 7}
    documented = [name for name, _ in rows("actions", "Headers and limits")]
    assert list(asked[0].headers) == [name for name in documented if name != "Scheduler-Tenant"]


def test_the_handler(db, start, tmp_path):
    (handler := tmp_path / "prune_files.py").write_text(example("handlers", "ACTION ="))
    (exports := tmp_path / "exports").mkdir()
    for name in ("old", "new"):
        (exports / name).touch()
    os.utime(exports / "old", (0, 0))
    follow(example("handlers", "scheduler add"), tmp_path, command_env(db))
    db.rows("SELECT scheduler.freeze()")
    start(db, SCHEDULER_HANDLERS=handler)
    follow(example("handlers", "scheduler fire"), tmp_path, command_env(db))
    assert [firing.detail for firing in db.firings("old-exports")] == ['{"deleted": 1}']
    assert os.listdir(exports) == ["new"]
    record = db.once("prune_files", {"folder": str(exports), "days": 0})
    assert record.error.startswith("bad payload: 'days'") and os.listdir(exports)
