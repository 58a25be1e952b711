"""Schedules keep the meaning that they have to pg_cron."""

import random
from datetime import UTC, date, datetime, timedelta

import psycopg
import pytest

from scheduler import parse_schedule

NEVER_RUNS = "never"
# What pg_cron 1.4 did with each kind was watched on a running server.
READINGS = {
    "*/5  1-5/2 1,15 JAN-mar sun-7": "*/5  1-5/2 1,15 JAN-mar sun-7",
    "0 12 $ * *": "0 12 $ * *",
    "30 seconds": "30 seconds",
    "@weekly": "@weekly",
    "*/30 * * * * *": "*/30 * * * *",
    "0 9 * * fri#2,mon": "0 9 * * fri",
    "*/90 1-5/99999999999 * * */8": "*/60 1-5/24 * * */7",
    "0 22-2,12 * * *": "0 12 * * *",
    "0 0 4 * mon-sun": "0 0 4 * *",
    "0 0 9-1 * mon": "0 0 * * mon",
    "0 0 * * mon-sun": NEVER_RUNS,
    "0 0 9-1 * mon-sun": NEVER_RUNS,
    "0 22-2 * * *": NEVER_RUNS,
    "5/15 * * * *": NEVER_RUNS,
    "0 0 12 * * ?": "0 0 12 * *",
    "0 0 ? * mon": NEVER_RUNS,
    "0 0 L * *": NEVER_RUNS,
    "0 0 * * monday": NEVER_RUNS,
    "61 * * * *": NEVER_RUNS,
    "1, * * * *": NEVER_RUNS,
}


def reading(db, written, both=False):
    return db.rows("SELECT * FROM scheduler.from_pg_cron(%s, %s)", written, both)[0]


def test_readings(db):
    for written, expected in READINGS.items():
        ours = (written, True) if expected == NEVER_RUNS else (expected, False)
        assert reading(db, written) == ours


def test_both_days_count_with_match_dom_and_dow(db):
    chance, start = random.Random(11), date(2027, 1, 1)
    year = [start + timedelta(days) for days in range(365)]
    spelled = 0
    for _ in range(60):
        first = chance.choice([1, 1, 8, 15, 22, chance.randint(1, 25)])
        last = first + chance.choice([6, chance.randint(0, 6)])
        weekdays = chance.sample(range(8), chance.randint(1, 3))
        written = f"0 0 {first}-{last} * {','.join(map(str, weekdays))}"
        if not (ours := reading(db, written, both=True).schedule):
            assert first != 1 and not {0, 7} & set(weekdays)
            continue
        spelled += 1
        schedule, at = (
            parse_schedule(ours, "UTC"),
            datetime(2026, 12, 31, 12, tzinfo=UTC).timestamp(),
        )
        for day in year:
            if first <= day.day <= last and day.isoweekday() % 7 in {n % 7 for n in weekdays}:
                at = schedule.first(at)
                assert datetime.fromtimestamp(at, UTC).date() == day, (written, ours)
    assert spelled > 30


def test_a_schedule_is_shown_as_written_until_it_is_changed(cron):
    cron.rows("SELECT scheduler.set_cron_defaults(match_dom_and_dow => true)")
    both = "SELECT c.schedule, j.schedule AS ours FROM cron.job c, scheduler.jobs j"
    cron.rows("SELECT cron.schedule('j', '0 5 1-7 * sun', 'SELECT 1')")
    cron.rows("UPDATE cron.job SET active = false")
    assert cron.rows(both) == [("0 5 1-7 * sun", "0 5 * * 0#1")]
    cron.put_sql("j", "SELECT 1", "*/10 * * * * *")
    cron.rows("UPDATE cron.job SET schedule = schedule, command = 'SELECT 2'")
    cron.rows("SELECT cron.alter_job(jobid, schedule) FROM cron.job")
    assert cron.rows(both) == [("*/10 * * * * *", "*/10 * * * * *")]
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="match_dom_and_dow"):
        cron.rows("SELECT cron.schedule('j', '0 0 13 * fri', 'SELECT 1')")
