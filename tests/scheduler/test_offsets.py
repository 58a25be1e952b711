"""Firings that start at another time than their occurrence, and jobs that go when they are done."""

from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from psycopg import errors

from tests.support.servers import wait_for
from tests.support.staging import AT_THE_GATE, first_outcome, gate, prompt, soon, until_state

HOUR = timedelta(hours=1)
FAR = datetime(2099, 1, 1, tzinfo=UTC)
LONG_AGO = datetime(2020, 1, 2, tzinfo=UTC)


def offset(db, name, spread):
    return db.value("SELECT scheduler.start_offset(%s, %s)", name, spread)


def name_with_offset(db, seconds, spread):
    wanted = timedelta(seconds=seconds)
    return next(f"j{n}" for n in range(1000) if offset(db, f"j{n}", spread) == wanted)


def test_offsets_are_even_within_the_spread_and_never_change(db):
    query = "SELECT scheduler.start_offset('report-' || n, '1h') FROM generate_series(1, 6000) n"
    offsets = [row[0] for row in db.rows(query)]
    assert timedelta(0) <= min(offsets) and max(offsets) < HOUR
    per_ten_minutes = Counter(each // timedelta(minutes=10) for each in offsets)
    assert all(900 < jobs < 1100 for jobs in per_ten_minutes.values())
    assert offset(db, "abc", HOUR) == timedelta(seconds=0xBA7816BF8F01CFE % 3600)  # of its SHA-256


def test_every_occurrence_starts_after_its_offset_which_grace_does_not_count(db, start):
    spread = timedelta(seconds=5)
    name = name_with_offset(db, 3, spread)
    start(db)
    db.put_sql(name, "SELECT 1", "@every 1s", spread=spread, grace=2.5)
    records = wait_for(lambda: len(done := db.firings(name, "succeeded")) >= 3 and done)
    assert db.firings(name, "skipped") == []
    for record in records:
        assert record.due_at == record.scheduled_for + timedelta(seconds=3) <= record.started_at
    assert len({record.scheduled_for for record in records}) == len(records)


def test_an_edit_of_the_spread_keeps_the_occurrence_to_come(db, start):
    start(db)
    db.put_sql("j", "SELECT 1", spread=HOUR)
    assert until_state(db, "j", "active").next_at == FAR + offset(db, "j", HOUR) != FAR
    db.put_sql("j", "SELECT 1")
    assert db.status("j").next_at == FAR


def test_a_firing_for_a_past_instant_keeps_it_through_a_wait_and_a_withdrawal(db, start):
    fire_for = "SELECT scheduler.fire('j', scheduled_for => %s)"
    db.put_sql("j", "SELECT 1", grace=60)
    withdrawn = db.value(fire_for, LONG_AGO)
    db.rows("SELECT scheduler.cancel('j')")
    assert db.firing(withdrawn).scheduled_for == LONG_AGO
    start(db, SCHEDULER_WORKERS=1)
    db.put_sql("quick", "SELECT 1")
    db.put_sql("slow", AT_THE_GATE)
    with gate(db):
        with db.conn.transaction():
            db.fire("quick"), db.fire("slow")
            firing = db.value(fire_for, LONG_AGO)
        wait_for(lambda: db.firings("slow") and not db.firing(firing))
        prompt(db)
    record = db.outcome(firing)
    assert (record.status, record.manual, record.scheduled_for) == ("succeeded", True, LONG_AGO)
    assert timedelta(0) < record.started_at - record.due_at < timedelta(seconds=60)
    for instant in (FAR, "infinity", "-infinity"):
        with pytest.raises(errors.InvalidParameterValue, match="scheduled_for"):
            db.value(fire_for, instant)


def test_a_done_job_goes_with_its_versions_once_its_firing_is_old(db, start):
    start(db, SCHEDULER_RETENTION="2s")
    _, at = soon(db)
    db.put_sql("goes", "SELECT 1/0", at, remove_when_done=True)
    db.put_sql("stays", "SELECT 1", at)
    db.put_sql("again", "SELECT 1", at, remove_when_done=True)
    first_outcome(db, "again")
    db.put_sql("again", "SELECT 1", remove_when_done=True, active=False)
    ended_at = first_outcome(db, "goes").ended_at
    names = "SELECT array_agg(DISTINCT name) FROM scheduler.job_versions"
    wait_for(lambda: db.value(names) == ["again", "stays"])
    assert db.value("SELECT now()") >= ended_at + timedelta(seconds=2)
    assert db.firings("goes") == db.rows("TABLE scheduler.trouble") == []
    assert db.value("SELECT count(*) FROM scheduler.jobs") == 2


def test_bad_values_are_refused(db):
    with pytest.raises(errors.InvalidParameterValue, match="remove_when_done: only"):
        db.put_sql("j", "SELECT 1", "@daily", remove_when_done=True)
    for spread in (timedelta(0), timedelta(milliseconds=500), -HOUR):
        with pytest.raises(errors.InvalidParameterValue, match="spread: must"):
            db.put_sql("j", "SELECT 1", spread=spread)
