"""A job's fields, its versions, and what a change does to its next occurrence."""

import json
import random
from datetime import UTC, timedelta
from zoneinfo import ZoneInfo

import psycopg
import pytest

from jobs.drafts import read_draft
from jobs.fields import DEFAULTS, FIELDS
from sql import QUERIES, connect
from sql.store.database import Database
from tests.support.servers import wait_for
from tests.support.staging import (
    AT_THE_GATE,
    backdate,
    blocked,
    first_outcome,
    gate,
    now,
    prompt,
    put_unchecked,
    served,
    soon,
    until_state,
)


@pytest.fixture(scope="module")
def live(postgres):
    with served(postgres) as db:
        yield db


def nested(levels):
    return '{"a":' * levels + "1" + "}" * levels


def versions(db, name):
    return db.rows("SELECT * FROM scheduler.job_versions WHERE name = %s ORDER BY version", name)


def test_the_defaults(live):
    live.rows("SELECT scheduler.put_job('defaults', '0 0 29 2 *', 'any text at all')")
    [job] = live.rows("SELECT * FROM scheduler.jobs WHERE name = 'defaults'")
    assert (job.timezone, job.payload, job.active, job.timeout) == ("UTC", {}, True, None)
    assert (job.overlap, job.grace, job.version) == (False, timedelta(hours=1), 1)


def test_python_and_sql_agree_on_the_fields_and_their_defaults(live):
    live.rows("SELECT scheduler.put_job('agreed', '@yearly', 'any')")
    given = {"schedule": "@yearly", "action": "any", "active": True}
    with Database(connect(live.url)) as stores:
        assert stores.jobs.find("agreed").definition == DEFAULTS | given
        assert stores.jobs.versions("agreed", limit=1)[0].definition == DEFAULTS | given
    assert [name for name in FIELDS if f"{name} => {name}" not in QUERIES["put_jobs"]] == []


def test_a_review_foretells_what_put_job_does(db):
    choices = {
        "schedule": ["@at 2098-01-01T00:00", "@at 2099-01-01T00:00"],
        "timezone": ["UTC", "Asia/Tokyo"],
        "action": ["one", "two"],
        "payload": [{}, {"n": 1}],
        "active": [None, True, False],
        "timeout": ["none", "1d", "24h", "0.001s"],
        "overlap": [False, True],
        "grace": ["none", "59.999999s", "36525d"],
        "description": [None, "", "why"],
        "concurrency_group": [None, "one", "two"],
        "spread": ["none", "1s", "1h"],
        "remove_when_done": [False, True],
    }
    assert choices.keys() == FIELDS.keys()
    chance = random.Random(1)
    given = {name: values[0] for name, values in choices.items()}
    with Database(connect(db.url)) as stores:
        stores.jobs.put([read_draft("j", given)])
        for name in chance.choices(list(choices), k=200):
            given[name] = chance.choice(choices[name])
            draft, before = read_draft("j", given), stores.jobs.find("j")
            [review] = stores.jobs.review([draft])
            draft.version = review.version
            [version] = stores.jobs.put([draft])
            after = stores.jobs.find("j").definition
            assert review.changes == [key for key in FIELDS if after[key] != before.definition[key]]
            assert version == before.version + bool(review.changes)
            assert after | {"active": None} == draft.definition | {"active": None}


def test_intervals_are_read_as_postgresql_counts_them(db):
    with Database(connect(db.url)) as stores:
        for grace in ("1 year 2 months 3 days 04:05:06.5", "1 day -1.5 seconds", "1 ms"):
            db.put("j", "any", {}, grace=grace)
            seconds = db.value("SELECT date_part('epoch', grace) FROM scheduler.jobs")
            assert stores.jobs.find("j").definition["grace"] == seconds


def test_a_review_gives_faults_in_parts(live):
    draft = read_draft("j", {"schedule": "@daily", "action": "any", "timezone": "Mars/Base"})
    with Database(connect(live.url)) as stores:
        [fault] = stores.jobs.review([draft])[0].faults
    assert (fault.field, fault.problem) == ("timezone", "unknown zone 'Mars/Base'")
    assert fault.remedy == "use an IANA name such as Europe/Berlin"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"name": ""}, "name: "),
        ({"name": None}, "name: "),
        ({"name": "é" * 201}, "name: .*200"),
        ({"name": "a\nb"}, "name: .*control"),
        ({"name": "a\x9bb"}, "name: .*control"),
        ({"action": ""}, "action: "),
        ({"schedule": None}, "schedule: "),
        ({"schedule": "* * * *"}, "schedule: 4 fields; write five"),
        ({"schedule": "0 1,24 * * *"}, "schedule: hour 24 .* 0-23"),
        ({"schedule": "60 0 0 * * *"}, "schedule: second 60"),
        ({"schedule": "0 0 * * 8L"}, "schedule: weekday 8"),
        ({"schedule": "@daily" + " " * 995}, "schedule: .*1,000"),
        ({"schedule": "@at 2020-01-01T00:00"}, "schedule: .*past"),
        ({"schedule": "@at 2090-13-01T00:00"}, "schedule: "),
        ({"timezone": "Mars/Olympus"}, "timezone: .*Europe/Berlin"),
        ({"timezone": "+02"}, "timezone: "),
        ({"payload": "[]"}, "payload: .*object"),
        ({"payload": {"a": "x" * 2**20}}, "payload: .*1 MiB"),
        ({"description": "x" * (2**20 + 1)}, "description: .*1 MiB"),
        ({"payload": nested(51)}, "payload: .*50 levels"),
        ({"timeout": 0}, "timeout: "),
        ({"grace": -1}, "grace: "),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_definition_is_refused_by_its_field(live, fields, words):
    with pytest.raises(psycopg.errors.InvalidParameterValue, match=f"^{words}"):
        live.put(**{"name": "refused", "action": "any", "payload": {}} | fields)
    assert not versions(live, "refused")


def test_a_definition_at_every_limit_fires(live):
    name, statement = "é" * 200, "SELECT 1 -- "
    statement += "x" * (2**20 - len(json.dumps({"statement": statement})))
    live.put_sql(name, statement, "0 0 29 2 *".ljust(1000))
    assert live.outcome(live.fire(name)).status == "succeeded"
    assert until_state(live, name, "active").next_at.astimezone(UTC).day == 29
    assert live.put("deep", "any", nested(50)) == 1


def test_each_change_is_a_version_with_who_and_when(db):
    definition = {"name": "job", "action": "one", "payload": '{"n": 1.0}'}
    changes = [
        {},
        {"schedule": "@daily"},
        {"timezone": "Asia/Tokyo"},
        {"action": "two"},
        {"payload": '{"n": 1.00}'},
        {"active": False},
        {"timeout": 5},
        {"overlap": True},
        {"grace": None},
        {"description": "why"},
    ]
    before = now(db)
    for version, change in enumerate(changes, 1):
        definition |= change
        assert db.put(**definition) == version
        assert db.put(**definition) == version
    kept = versions(db, "job")
    assert [v.action for v in kept] == ["one"] * 3 + ["two"] * 7
    assert all(v.changed_by == db.name and before < v.changed_at < now(db) for v in kept)


def test_if_version_refuses_a_stale_write(live):
    live.put("shared", "one", {})
    assert live.put("shared", "two", {}, if_version=1) == 2
    with pytest.raises(psycopg.Error, match="version 2, not 1"):
        live.put("shared", "three", {}, if_version=1)
    assert live.value("SELECT action FROM scheduler.jobs WHERE name = 'shared'") == "two"


def test_a_firing_in_flight_keeps_its_version_and_outlives_its_job(live):
    live.put_sql("moving", [AT_THE_GATE, "SHOW port"])
    with gate(live):
        firing = live.fire("moving")
        wait_for(lambda: blocked(live))
        live.put_sql("moving", "SELECT 1/0")
        live.rows("SELECT scheduler.remove_job('moving')")
    record = live.outcome(firing)
    last_tag = record.detail.splitlines()[0]
    assert (record.status, record.job_version, last_tag) == ("succeeded", 1, "SHOW")
    assert not live.rows("SELECT * FROM scheduler.jobs WHERE name = 'moving'")
    assert versions(live, "moving")[1].payload == {"statement": "SELECT 1/0"}
    assert live.put_sql("moving", "SELECT 2") > 2


def test_the_next_occurrence_is_in_the_zone_of_the_job(live):
    live.put("zoned", "any", {}, "0 9 29 2 *", timezone="Asia/Tokyo")
    local = until_state(live, "zoned", "active").next_at.astimezone(ZoneInfo("Asia/Tokyo"))
    assert f"{local:%m-%d %H:%M:%S}" == "02-29 09:00:00"


def test_a_change_is_never_retroactive_and_other_edits_keep_the_occurrence(db, start):
    for name in ("rescheduled", "rezoned", "resumed", "edited"):
        db.put_sql(name, "SELECT 1", "@yearly", grace=None)
        backdate(db, name, "2 years")
    db.put_sql("new", "SELECT 1", "@yearly", grace=None)
    db.put_sql("rescheduled", "SELECT 1", "@annually", grace=None)
    db.put_sql("rezoned", "SELECT 1", "@yearly", grace=None, timezone="Asia/Tokyo")
    db.rows("SELECT scheduler.pause('resumed'), scheduler.resume('resumed')")
    db.put_sql("edited", "SELECT 2", "@yearly", grace=None, description="why")
    assert db.status("new").state == "pending"
    start(db)
    assert first_outcome(db, "edited").job_version == 2
    for name in ("new", "rescheduled", "rezoned", "resumed"):
        assert until_state(db, name, "active").next_at > now(db)
        assert not db.firings(name)
    before = db.status("edited").next_at
    db.put("edited", "other", {}, "@yearly", timeout=1)
    assert db.status("edited").next_at == before


def test_a_paused_job_fires_only_by_hand_until_it_is_resumed(live):
    live.put_sql("paused", "SELECT 1", "@every 1s", active=False)
    live.put_sql("paused", "SELECT 2", "@every 1s")
    live.put_sql("ticking", "SELECT 1", "@every 1s")
    wait_for(lambda: len(live.firings("ticking")) > 1)
    assert live.outcome(live.fire("paused")).status == "succeeded"
    assert [firing.manual for firing in live.firings("paused")] == [True]
    assert live.status("paused")[1:3] == ("paused", None)
    resumed_at = now(live)
    live.rows("SELECT scheduler.resume('paused')")
    assert wait_for(lambda: live.firings("paused")[1:])[0].scheduled_for > resumed_at
    live.rows("SELECT scheduler.pause('paused'); SELECT scheduler.pause('ticking')")


def test_a_one_time_job_fires_once_and_is_done(live):
    instant, schedule = soon(live)
    live.put_sql("once", "SELECT 1", schedule)
    record = first_outcome(live, "once")
    assert (record.status, record.scheduled_for, record.manual) == ("succeeded", instant, False)
    assert live.put_sql("once", "SELECT 1", schedule) == 1
    live.rows("SELECT scheduler.pause('once'), scheduler.resume('once')")
    until_state(live, "once", "done")
    assert len(live.firings("once")) == 1


def test_a_one_time_job_that_is_resumed_too_late_is_recorded_as_skipped(live):
    instant, schedule = soon(live)
    live.put_sql("too late", "SELECT 1", schedule, active=False)
    wait_for(lambda: now(live) > instant)
    for _ in range(2):
        live.rows("SELECT scheduler.pause('too late'), scheduler.resume('too late')")
        until_state(live, "too late", "done")
    assert [record.status for record in live.firings("too late")] == ["skipped"]


@pytest.mark.parametrize(
    ("schedule", "words"),
    [("0 0 30 2 *", "never fire"), ("*/90 * * * *", "@every 90m"), ("@reboot", "not a time")],
)
def test_a_stored_bad_schedule_fails_once_and_can_be_mended(live, schedule, words):
    put_unchecked(live, schedule, schedule)
    until_state(live, schedule, "invalid")
    prompt(live)
    [record] = live.firings(schedule)
    assert record.status == "failed" and words in record.error
    live.put_sql(schedule, "SELECT 1", "@yearly")
    assert until_state(live, schedule, "active").next_at


def test_only_a_new_job_that_allows_it_may_have_passed(db):
    passed = "@at 2020-01-01"
    db.put_sql("working", "SELECT 1", "@daily", may_have_passed=True)
    for name, allowed in (("new", False), ("new", None), ("working", True)):
        with pytest.raises(psycopg.errors.InvalidParameterValue, match="in the past"):
            db.put_sql(name, "SELECT 1", passed, may_have_passed=allowed)
    for _ in range(2):
        assert db.put_sql("new", "SELECT 1", passed, may_have_passed=True) == 1
    assert [db.status(name).state for name in ("new", "working")] == ["done", "pending"]


def test_removing_on_a_condition(db):
    def remove(condition):
        return db.value(f"SELECT scheduler.remove_job('j', {condition})")

    db.put_sql("j", "SELECT 1")
    db.put_sql("j", "SELECT 2")
    for stale in ("if_version => 1", "if_version => 1, if_exists => true"):
        with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="version 2, not 1"):
            remove(stale)
    assert remove("if_version => 2") is True
    assert remove("if_exists => true") is False
    assert remove("if_version => 2, if_exists => true") is False
    with pytest.raises(psycopg.errors.UndefinedObject):
        remove("if_version => 2")
    assert db.put_sql("j", "SELECT 1") == 4
    assert remove("if_exists => true") is True
    assert not db.rows("SELECT * FROM scheduler.jobs")
