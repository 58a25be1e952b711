"""SQL reads schedules and zones as Python does, and stored schedules keep their meaning."""

import calendar
import random
from contextlib import closing
from datetime import date, timedelta
from itertools import islice

import psycopg
import pytest

from interfaces.validation import judge_schedule
from jobs.errors import BadInput
from jobs.mistakes import MISTAKES
from jobs.schedule import LOOKALIKES, schedule_spelling
from jobs.zones import parse_zone, zone_spelling
from scheduler import Schedule
from sql import QUERIES, read_folder, schema
from tests.jobs.spellings import KNOWN, TYPED, mutated
from tests.jobs.test_schedules import (
    NEW_YEAR,
    ODD_ZONES,
    PLAIN_ZONES,
    changes,
    occurrences,
    random_field,
    wall,
)
from tests.support.database import Database

RESPELLING = next(
    at for at, name in enumerate(read_folder("migrations")) if "respell_schedules" in name
)


@pytest.fixture(params=["UTF8", "LATIN1", "SQL_ASCII"])
def encoding(request):
    return request.param


@pytest.fixture
def empty(postgres, encoding):
    options = f"ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0"
    with closing(Database(postgres, options, install=False)) as database:
        yield database
    postgres.admin(f"DROP DATABASE {database.name} WITH (FORCE)")


def storable(texts, encoding):
    return [t for t in texts if encoding != "LATIN1" or max(t, default="") <= "\xff"]


def refusal(read, *args):
    try:
        read(*args)
    except BadInput as error:
        return error.problem, error.remedy
    return None, None


def set_now(text, zone):
    if fault := judge_schedule(text, zone).fault:
        raise fault


def assert_agreement(db, texts, zone):
    """Returns the problems, with None for each schedule that is accepted."""
    rows = db.rows(
        "SELECT text, scheduler.schedule_spelling(text) AS stored, problem, remedy"
        " FROM unnest(%s::text[]) AS text LEFT JOIN LATERAL ("
        "   SELECT * FROM scheduler.schedule_fault(text, %s)"
        "   UNION ALL SELECT 'that instant is in the past', 'name one to come'"
        "   WHERE scheduler.only_occurrence(text, %s) <= now() LIMIT 1) AS fault ON true",
        *(texts, zone, zone),
    )
    assert len(rows) == len(texts)
    for row in rows:
        assert (row.problem, row.remedy) == refusal(set_now, row.text, zone), row.text
        assert row.stored == schedule_spelling(row.text)
    return [row.problem for row in rows]


def test_the_same_verdicts_in_the_same_words(empty, encoding):
    schema.migrate(empty.conn)
    rng = random.Random(encoding)
    texts = {*KNOWN, "", "\xa0" * 1001, *(mutated(rng) for _ in range(5000))}
    texts |= {f"0 9{odd}5 * * *" for odd in "".join(LOOKALIKES.values())}
    problems = assert_agreement(empty, storable(sorted(texts), encoding), "Europe/Berlin")
    assert problems.count(None) > 800 and problems.count("it can never fire") > 10
    assert {mistake.problem for mistake in MISTAKES} <= set(problems)


def test_an_everyday_schedule_is_never_one_that_is_refused(db):
    rng = random.Random(7)
    numbers = [
        str(number) for number in (0, 1, 5, 7, 8, 12, 13, 19, 23, 24, 28, 29, 31, 59, 60, 61)
    ]

    def field():
        a, b = rng.choices(numbers, k=2)
        return rng.choice(["*", "*", "*", a, a, f"*/{a}", f"{a}-{b}", f"{a},{b}", f"{a}/{b}"])

    texts = {
        " ".join(field() for _ in range(rng.choice([4, 5, 5, 5, 6, 7]))) for _ in range(100_000)
    }
    texts |= {mutated(rng) for _ in range(5000)}
    texts |= {
        f"@at 2090-{month:02}-{day:02}T{time}{offset}"
        for month in range(14)
        for day in range(33)
        for time in ("23:59", "24:00", "00:60", "09:00:59", "09:00:60")
        for offset in ("", "+09", "+15:00")
    }
    everyday = db.value(
        "SELECT array_agg(text) FROM unnest(%s::text[]) AS text"
        " WHERE scheduler.is_everyday_schedule(text)",
        sorted(texts),
    )
    assert sum(not text.startswith("@") for text in everyday) > 1000
    problems = set(assert_agreement(db, everyday, "Europe/Berlin"))
    assert problems - {"that instant is in the past"} == {None}


def test_put_job_says_what_the_command_line_says(db):
    for case in [*TYPED, {"schedule": "@at 2020-01-01", "timezone": "UTC"}]:
        text, zone = case["schedule"], case["timezone"]
        try:
            set_now(text, zone)
        except BadInput as error:
            with pytest.raises(psycopg.errors.InvalidParameterValue) as refused:
                db.put("job", "any", {}, text, timezone=zone)
            assert refused.value.diag.message_primary == str(error)
        else:
            db.put("job", "any", {}, text, timezone=zone)
            stored = db.rows("SELECT schedule, timezone FROM scheduler.jobs")
            assert stored == [(schedule_spelling(text), zone_spelling(zone))]


def test_the_verdicts_do_not_depend_on_how_strings_are_read(db):
    db.close()  # a session keeps the functions that it has compiled
    db.rows("SET standard_conforming_strings = off")
    assert_agreement(db, sorted(KNOWN), "UTC")
    assert db.put_sql("job", "SELECT 1", "*/5 * * * *") == 1


def test_the_same_table_of_mistakes(db):
    rows = db.rows("SELECT pattern, problem, remedy FROM scheduler.known_mistakes() ORDER BY rank")
    assert rows == MISTAKES


def test_the_same_days_that_never_come(db):
    days = ["29", "30", "31", "L", "LW", "1W", "29W", "30W", "31W", "L-28", "L-29W", "L-30"]
    texts = [f"0 0 {d} {m} {w}" for d in days for m in (2, 4) for w in ("*", "*/7", "*/6", "mon")]
    texts += [f"0 0 */31,{d} 2 {w}" for d in days for w in ("mon#5", "sat#4", "5L", "sun#2")]
    problems = assert_agreement(db, texts, "UTC")
    assert set(problems) == {None, "it can never fire"}


@pytest.mark.parametrize("zone", ["Europe/Berlin", "CET", "America/New_York"])
def test_the_same_schedules_that_only_fall_into_gaps(db, zone):
    days = ["* mar sunL", "25-31 3 */7", "* 3 sun#2", "* 3,4 sunL"]
    texts = [f"{time} {day}" for time in ("* 2", "0 2", "*/5 2-3") for day in days]
    assert "it can never fire" in assert_agreement(db, texts, zone)


def test_the_same_moving_days(db):
    items = ["LW", "1W", "2W", "15W", "28W", "30W", "31W", "L-1", "L-27W", "L-30", "L-30W"]
    for item in items:
        found = db.value(
            "SELECT array_agg(day ORDER BY day) FROM scheduler.cron_days(lower(%s)),"
            " LATERAL (SELECT date '2027-01-02' + generate_series(0, 3000) AS day) AS days"
            " WHERE scheduler.is_cron_day(day, fixed, to_weekday)",
            item,
        )
        expected = islice(occurrences(Schedule(f"0 0 {item} * *"), NEW_YEAR), 50)
        assert [calendar.timegm(day.timetuple()) for day in found[:50]] == list(expected), item


@pytest.mark.parametrize("zone", [*PLAIN_ZONES, *ODD_ZONES, "CET"])
def test_the_same_instants_around_clock_changes(db, zone):
    walls = [
        wall(change - 1, zone) + timedelta(seconds=1 + minutes * 60 + more)
        for change in changes(zone)
        for minutes in range(-135, 136, 15)
        for more in (-1, -0.5, 0, 7.25)
    ]
    texts = [f"@at {at.isoformat()}{end}" for at in walls for end in ("", "Z", "-0330")]
    rows = db.rows(
        "SELECT text, scheduler.only_occurrence(text, %s) AS at FROM unnest(%s::text[]) AS text",
        *(zone, texts),
    )
    assert [row.at.timestamp() for row in rows] == [Schedule(t, zone).form.instant for t in texts]


def test_the_callers_zone_is_left_alone(db):
    with db.conn.transaction():
        before = db.value("SHOW timezone")
        db.rows("SELECT scheduler.only_occurrence('@at 2090-01-01', 'Asia/Tokyo')")
        db.rows("SELECT scheduler.schedule_fault('* 2 * 3 *', 'Asia/Tokyo')")
        assert db.value("SHOW timezone") == before != "Asia/Tokyo"


def test_the_same_zones(empty, encoding):
    schema.migrate(empty.conn)
    names = ["utc", "europe/berlin", "AMERICA/ARGENTINA/SALTA", "etc/gmt+1", "cet", "Europe/Berln"]
    names += ["", "berlin", "US/Eastrn", "Europe/Z\xfcrich", "Asia/Mumbai", "GMT+1", "it's\n", "a/"]
    names += ["right/UTC", "zone.tab", "x" * 500, " UTC", "Asia/To\u212ayo"]
    for name in storable(names, encoding):
        fault = empty.rows("SELECT problem, remedy FROM scheduler.zone_fault(%s)", name)
        assert (fault or [(None, None)]) == [refusal(parse_zone, name)], name
        spelling = empty.value("SELECT scheduler.zone_spelling(%s)", name)
        assert spelling == (None if fault else zone_spelling(name))


def respell(db, texts, **state):
    """Store the schedules as an earlier release did, upgrade, and return the jobs in order."""
    db.rows(QUERIES["begin_migration"] + "\n".join(schema.MIGRATIONS[:RESPELLING]))
    db.rows(
        "INSERT INTO scheduler.job (name, schedule, action, pending, next_at, invalid)"
        " SELECT n, text, 'any', false, %s, %s FROM unnest(%s::text[]) WITH ORDINALITY t(text, n)",
        *(state.get("next_at"), state.get("invalid"), texts),
    )
    db.rows(schema.MIGRATIONS[RESPELLING] + QUERIES["commit"])
    jobs = db.rows(
        "SELECT j.*, (v.schedule, v.active, v.version) = (j.schedule, j.active, j.version) AS kept"
        " FROM scheduler.job j LEFT JOIN scheduler.job_version v USING (name)"
        " ORDER BY name::integer"
    )
    assert all(job.kept and job.version == 2 for job in jobs if job.version > 1 or job.kept)
    return jobs


def released_interval(rng):
    """A schedule that schema version 5 took, and its first occurrences there."""
    units = {"M": 60, "m": 60, "MIN": 60, "H": 3600, "d": 86400, "S": 1, "seconds": 1}
    parts = [(rng.randint(1, 99), unit) for unit in rng.choices(list(units), k=rng.randint(1, 2))]
    length = sum(number * units[unit] for number, unit in parts)
    words = [f"{number}{rng.choice(['', ' ', '  '])}{unit}" for number, unit in parts]
    text = rng.choice(["@every ", " @EVERY\t"]) + rng.choice(["", " "]).join(words)
    return text, [(NEW_YEAR // length + n) * length for n in range(1, 13)]


def released_cron(rng):
    first = rng.choice([1, 2, 8, 15, 22])
    week = f"{first}-{first + 6}", set(range(first, first + 7))
    day, days = rng.choice([week, week, random_field(rng, 1, 31)])
    weekday, weekdays = rng.choice([("MON", {1}), ("7", {0}), random_field(rng, 0, 6)])
    combine = all if "*" in (day[0], weekday[0]) else any
    expected = (
        calendar.timegm(at.timetuple())
        for at in (date(2027, 1, 1) + timedelta(n) for n in range(1, 10_000))
        if combine([at.day in days, at.isoweekday() % 7 in weekdays])
    )
    fields = [*rng.choice([[], ["0"], ["0"]]), "0", "0", day, "*", weekday]
    return rng.choice([" ", "\t", "  "]).join(fields), list(islice(expected, 12))


def test_stored_schedules_keep_their_meaning(empty):
    rng = random.Random(5)
    cases = dict(rng.choice([released_interval, released_cron])(rng) for _ in range(500))
    cases["30 seconds"] = list(range(NEW_YEAR + 30, NEW_YEAR + 361, 30))
    jobs = respell(empty, list(cases), next_at="2027-01-05 00:00Z")
    for (text, expected), job in zip(cases.items(), jobs, strict=True):
        assert list(islice(occurrences(Schedule(job.schedule), NEW_YEAR), 12)) == expected, text
        now_refused = refusal(Schedule, text) != (None, None)
        assert (job.schedule != text) == (job.version == 2) == now_refused, text
        assert job.active and not job.pending and job.next_at.timestamp() == NEW_YEAR + 4 * 86400
    assert sum(job.version == 2 for job in jobs) > 50


def test_what_never_fired_does_not_start_by_itself(empty, encoding):
    readable = ["0 9 16W * *", "0 0 9 1,lw * ?", "0 9 L-4,5 * *", "every 1 hour 30 minutes"]
    readable = storable([*readable, "@every\xa05m", "0 9 * * mon\u2013fri"], encoding)
    unreadable = ["0 9 * * mno", "@every banana", "0 0 30 2 *", "0 9 * * m\xf6n"]
    jobs = respell(empty, readable + unreadable, invalid="why")
    assert [(job.active, job.invalid, job.version) for job in jobs] == [
        *[(False, None, 2)] * len(readable),
        *[(True, "why", 1)] * len(unreadable),
    ]
    assert not any(job.pending or job.next_at for job in jobs)
    assert all(Schedule(job.schedule).first(NEW_YEAR) for job in jobs if not job.active)
