"""`group`, groups in jobs files, and the fields for night work in every command."""

import json
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from tests.interfaces.commands.test_tenants import new_role
from tests.scheduler.test_groups import hold_the_place
from tests.support.command import scheduler, scheduler_json
from tests.support.database import NEVER, Database
from tests.support.servers import wait_for
from tests.support.staging import gate, now, soon, until_state

FILE = """
[tenants.billing]
allow = {}

[groups.heavy]
max_running = 2
[groups."billing/heavy"]
max_running = 3
[groups.usual]

[jobs.once]
schedule = "@at 2099-01-01"
action = "execute_sql"
payload.statement = "SELECT 1"
concurrency_group = "heavy"
spread = "10m"
remove_when_done = true
"""


def limits(db):
    return dict(db.rows("SELECT name, max_running FROM scheduler.groups"))


def apply(db, file, *options):
    return scheduler_json(db, "apply", "-", *options, input=file)


def test_a_group_is_set_listed_and_removed(db):
    assert "No groups" in scheduler(db, "group", "list").stderr
    assert "No job is in it" in scheduler(db, "group", "heavy", 2).stderr
    db.put_sql("j", "SELECT 1", concurrency_group="heavy")
    for changed in (True, False):
        told = scheduler_json(db, "group", "heavy", 3)
        assert told == {"name": "heavy", "max_running": 3, "changed": changed}
    listed = {"name": "heavy", "tenant": None, "max_running": 3, "jobs": 1, "running": 0}
    assert scheduler_json(db, "group", "list") == [listed]
    assert scheduler(db, "group").stdout.splitlines()[1].split() == ["heavy", "3", "0", "1"]
    assert "has 1 job" in scheduler(db, "group", "remove", "heavy", code=2).stderr
    assert "did you mean 'heavy'" in scheduler(db, "group", "remove", "hevy", code=2).stderr
    scheduler(db, "edit", "j", "--group", "")
    scheduler(db, "group", "remove", "heavy")
    assert limits(db) == {}


def test_bad_words_are_refused(db):
    for words, cause in (
        (["g", "0"], "1 or more"),
        (["g", "many"], "1 or more"),
        (["g", 2**31], "whole number"),
        (["g"], "give NAME N"),
        (["g", "1", "2"], "give NAME N"),
        (["", "2"], "1 to 200"),
        (["a\tb", "2"], "control character"),
        (["nobody/g", "2"], "no tenant named 'nobody'"),
    ):
        assert cause in scheduler(db, "group", *words, code=2).stderr
    assert limits(db) == {}


def test_a_file_is_planned_applied_and_exported_without_loss(db, postgres):
    plan = scheduler(db, "apply", "-", "--dry-run", input=FILE).stdout
    assert "+ group heavy\n    max_running: 2\n+ group billing/heavy\n    max_running: 3\n" in plan
    assert "Groups: 2 added" in plan
    assert limits(db) == {}
    assert apply(db, FILE)["added_groups"] == ["heavy", "billing/heavy"]
    assert limits(db) == {"heavy": 2, "billing/heavy": 3}
    assert not apply(db, FILE)["changed"]
    exported = scheduler(db, "export").stdout
    job = json.loads(exported)["jobs"]["once"]
    assert job | {"concurrency_group": "heavy", "spread": "10m", "remove_when_done": True} == job
    assert not apply(db, exported)["changed"]
    with closing(Database(postgres)) as other:
        apply(other, exported)
        assert scheduler(other, "export").stdout == exported
    assert apply(db, "[groups.heavy]")["modified_groups"] == {"heavy": ["max_running"]}
    assert limits(db) == {"heavy": 1, "billing/heavy": 3}


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("groups.g.max_running = 0", "group 'g': max_running: must be a whole number"),
        ("groups.g.max_running = '2'", "without quotes"),
        ("groups.g.limit = 2", "limit: unknown field"),
        ("groups.g = 2", "must be a table of fields"),
        ("groups = 2", "has no table of groups"),
        ('groups."a\\u0000".max_running = 2', "control character"),
        ('groups."nobody/g".max_running = 2', "no tenant named"),
    ],
)
def test_a_dry_run_finds_a_files_faults(db, file, cause):
    assert cause in scheduler(db, "apply", "-", "--dry-run", input=file, code=2).stderr


def test_a_member_has_short_names_for_its_groups(db):
    apply(db, FILE)
    member = new_role(db, "member", "manage --tenant billing")
    assert scheduler_json(member, "group", "heavy", 4)["name"] == "billing/heavy"
    assert not apply(member, "groups.heavy.max_running = 4")["changed"]
    both = 'groups.heavy = {}\ngroups."billing/heavy" = {}'
    assert "is given too" in scheduler(member, "apply", "-", input=both, code=2).stderr
    assert not apply(member, scheduler(member, "export").stdout)["changed"]
    scheduler(member, "group", "remove", "heavy")
    assert limits(db) == {"heavy": 2}
    reader = new_role(db, "reader", "read")
    assert apply(reader, FILE, "--dry-run")["added_groups"] == ["billing/heavy"]
    assert "permission denied" in scheduler(reader, "group", "heavy", 5, code=1).stderr


def test_the_fields_are_set_kept_and_unset(db):
    def fields():
        job = scheduler_json(db, "show", "j")
        return job["concurrency_group"], job["spread"], job["remove_when_done"]

    options = ["--group", "g", "--spread", "1h", "--remove-when-done"]
    scheduler(db, "add", "j", NEVER, "execute_sql", "statement=SELECT 1", *options)
    scheduler(db, "edit", "j", "--grace", "1m")
    assert fields() == ("g", "1h", True)
    for option, value, cause in (
        ("--schedule", "@daily", "remove_when_done: only"),
        ("--group", "a/b", "slash"),
        ("--spread", "10ms", "spread: must"),
    ):
        assert cause in scheduler(db, "edit", "j", option, value, code=2).stderr
    scheduler(db, "edit", "j", "--group", "", "--spread", "none", "--no-remove-when-done")
    assert fields() == (None, "none", False)


def test_a_spread_jobs_real_start_is_shown(db, start):
    words = ["add", "abc", NEVER, "execute_sql", "statement=SELECT 1", "--spread", "1h"]
    added = scheduler(db, *words).stdout
    offset = db.value("SELECT scheduler.start_offset('abc', '1h')")
    starts = datetime(2099, 1, 1, tzinfo=UTC) + offset
    assert offset and scheduler_json(db, "show", "abc")["next"] == [starts.isoformat()]
    start(db)
    until_state(db, "abc", "active")
    for text in (added, scheduler(db, "status").stdout, scheduler(db, "show", "abc").stdout):
        assert f"{starts:%F %T} UTC" in text
    # An occurrence that has passed is still the next, until its offset has too.
    instant, at = soon(db)
    db.put_sql("abc", "SELECT 1", at, spread=timedelta(hours=1))
    wait_for(lambda: now(db) > instant and db.status("abc").state == "active")
    shown = scheduler_json(db, "show", "abc")
    assert list(map(datetime.fromisoformat, shown["next"])) == [instant + offset]
    assert shown["start_offset"] == offset.total_seconds()


def test_a_job_in_its_groups_line_is_shown_as_waiting(db, start):
    start(db)
    with gate(db):
        hold_the_place(db)
        db.put_sql("j", "SELECT 1", "@every 1s", concurrency_group="g")
        until_state(db, "j", "waiting")
        shown = scheduler_json(db, "show", "j")
        assert (shown["state"], len(shown["next"])) == ("waiting", 3)
        assert scheduler(db, "status").stdout.splitlines()[-1].split()[:2] == ["j", "waiting"]
