"""Runs the examples of docs/night-work.md."""

from datetime import UTC, datetime, timedelta

from tests.docs.test_operator_pages import shell
from tests.support.staging import until_state

SCHEMA = """
CREATE TABLE orders (); CREATE TABLE invoices (); CREATE TABLE events ();
CREATE TABLE loaded (occurrence timestamptz PRIMARY KEY);
CREATE PROCEDURE load_day(timestamptz) LANGUAGE sql AS 'INSERT INTO loaded VALUES ($1)';
CREATE PROCEDURE sync(text) LANGUAGE sql AS '';
CREATE PROCEDURE end_trial(integer) LANGUAGE sql AS ''"""


def test_the_examples(db, start, tmp_path):
    db.rows(SCHEMA)
    start(db)
    shell(db, "night-work", tmp_path)
    first, *week = [row.occurrence for row in db.rows("TABLE loaded ORDER BY 1")]
    assert first == datetime(2025, 1, 2, 1, 30, tzinfo=UTC)
    assert len(week) in range(6, 10)  # by the time of day, here and in Berlin
    assert db.rows("SELECT name, max_running, jobs FROM scheduler.groups") == [("heavy", 2, 3)]
    offset = db.value("SELECT scheduler.start_offset('sync-acme', '50m')")
    starts = until_state(db, "sync-acme", "active").next_at
    assert timedelta(minutes=starts.astimezone(UTC).minute, seconds=starts.second) == offset
    assert db.rows("SELECT name FROM scheduler.jobs WHERE remove_when_done") == [("trial-ends.42",)]
    for name in ("vacuum-orders", "sync-acme", "trial-ends.42"):
        assert db.outcome(db.fire(name)).status == "succeeded"
