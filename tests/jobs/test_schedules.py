"""Schedule arithmetic: literal cases, and two independent evaluators."""

import calendar
import csv
import random
from datetime import UTC, date, datetime, timedelta
from itertools import islice, pairwise, takewhile
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim

from jobs.errors import BadInput
from scheduler import Schedule

with open(Path(__file__).with_name("schedules.tsv"), newline="") as file:
    CASES = list(csv.DictReader(file, delimiter="\t"))

DAY = 86400
NEW_YEAR = int(datetime(2027, 1, 1, tzinfo=UTC).timestamp())
PLAIN_ZONES = ["America/New_York", "Europe/Berlin", "Australia/Sydney", "Europe/Dublin"]
# Changes at midnight, off the hour, by half an hour and by two hours. cronsim is off in these.
ODD_ZONES = [
    "America/Santiago",
    "Asia/Beirut",
    "America/Havana",
    "Pacific/Chatham",
    "Australia/Lord_Howe",
    "Antarctica/Troll",
]


def occurrences(schedule, instant):
    while (instant := schedule.after(instant)) is not None:
        yield instant


def seconds(text):
    return int(datetime.fromisoformat(text).timestamp())


def wall(instant, zone):
    return datetime.fromtimestamp(instant, ZoneInfo(zone)).replace(tzinfo=None)


def changes(zone):
    """The quarters of an hour at which the zone's clock changed in 2024: past rules stay put."""
    quarters = range(seconds("2024-01-01T00:00Z"), seconds("2025-01-01T00:00Z"), 900)
    offsets = [(at, datetime.fromtimestamp(at, ZoneInfo(zone)).utcoffset()) for at in quarters]
    found = [at for (_, old), (at, new) in pairwise(offsets) if old != new]
    assert len(found) == 2
    return found


def random_field(rng, low, high):
    """A field's text, and the values that it stands for."""
    a, b = sorted(rng.sample(range(low, high + 1), 2))
    step = rng.randint(2, max(2, (high - low) // 2))
    return rng.choice(
        [
            ("*", set(range(low, high + 1))),
            (f"*/{step}", set(range(low, high + 1, step))),
            (f"{a}", {a}),
            (f"{a},{b}", {a, b}),
            (f"{a}-{b}", set(range(a, b + 1))),
            (f"{a}-{b}/{step}", set(range(a, b + 1, step))),
        ]
    )


def random_time(rng):
    """Minute and hour, leaning to the hours in which clocks change."""
    night = rng.sample([23, 0, 1, 2, 3], rng.randint(1, 3))
    hour = rng.choice([random_field(rng, 0, 23), (",".join(map(str, night)), set(night))])
    return random_field(rng, 0, 59), hour


def watch_the_clock(minutes, hours, follows_wall, walls):
    """What Debian's cron does: look at the clock each minute, and notice when it has jumped."""
    reached = walls[0][1]
    for instant, shown in walls[1:]:
        passed = int((shown - reached).total_seconds()) // 60
        due = [shown] if follows_wall else [shown - timedelta(minutes=n) for n in range(passed)]
        reached = max(reached, shown)
        if any(time.minute in minutes and time.hour in hours for time in due):
            yield instant


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['schedule']} ({case['why']})")
def test_the_table_of_cases(case):
    after = seconds(case["after"])
    if case["next"] == "refused":
        with pytest.raises(BadInput, match=r"^(schedule|timezone): "):
            Schedule(case["schedule"], case["timezone"]).first(after)
    else:
        found = occurrences(Schedule(case["schedule"], case["timezone"]), after)
        assert list(islice(found, 3)) == [seconds(text) for text in case["next"].split()]


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("@hourly", "0 * * * *"),
        ("@midnight", "0 0 * * *"),
        ("@monthly", "0 0 1 * *"),
        ("@yearly", "0 0 1 1 *"),
        ("@annually", "0 0 1 1 *"),
        ("0 0 1 NOV-Feb *", "0 0 1 1,2,11,12 *"),
        ("0 22-2 * * *", "0 0,1,2,22,23 * * *"),
        ("0 22-3/2 * * *", "0 0,2,22 * * *"),
        ("0 0 * * 5-7", "0 0 * * 0,5,6"),
        ("0 0 * * 0-7", "0 0 * * *"),
        ("0 0 * * 7/2", "0 0 * * 0"),
        ("0 0 * * 7#1", "0 0 * * sun#1"),
        ("0 0 * * friL", "0 0 * * 5l"),
        ("0 0 *,5 * mon", "0 0 * * mon"),
        ("0 0 5,* * mon", "0 0 * * *"),
        ("0 0 1-31 * mon", "0 0 * * *"),
        ("0\t0  * * *\n", "0 0 * * *"),
        ("1 second", "* * * * * *"),
        ("@every 1d", "0 0 * * *"),
    ],
)
def test_two_spellings_of_one_schedule(text, plain):
    one, other = (list(islice(occurrences(Schedule(t), NEW_YEAR), 30)) for t in (text, plain))
    assert one == other and len(one) == 30


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("*/90 * * * *", "minute.*@every 90m"),
        ("*/90 * * * * *", "second.*@every 90s"),
        ("0 */36 * * *", "hour.*@every 36h"),
        ("0 24 * * *", "hour.*0-23"),
        ("0 0 0 * *", "day of month.*1-31"),
        ("0 0 * 13 *", "month.*1-12"),
        ("0 0 * * 8", "weekday.*0-7"),
        ("0 0 * * fri#6", "weekday.*#1 to #5"),
        ("0 0 * * fry", "weekday.*'fry'"),
        ("0 0 32W * *", "day of month.*1-31"),
        ("0 0 L-31 * *", "L-1 to L-30"),
        ("0 0 31W 2,4 *", "never fire"),
        ("0 0 LW * */7", "never fire"),
        ("1,,2 * * * *", "minute"),
        ("\u0663 * * * *", "(minute|ASCII)"),
        ("H * * * *", "minute.*random"),
        ("0 R(1-5) * * *", "hour.*random"),
        ("0~30 * * * *", "minute.*random"),
        ("0 0 9 ? * 2-6", "weekday.*Quartz.*name"),
        ("0 0 30 2 *", "never fire.*day of month"),
        ("0 0 */30 * mon#2", "never fire"),
        ("@reboot", "@reboot.*@every"),
        ("@fortnightly", "@weekly"),
        ("@every 500ms", "1 s at least"),
        ("@every 90", "90s"),
        ("@at tomorrow", "@at 2030-03-01T03:00"),
        ("@at 2030-02-30T00:00", "@at 2030-03-01T03:00"),
        ("@at 2030-03-01T03:060Z", "@at 2030-03-01T03:00"),
        ("@at 9999-12-31T23:59-05:00", "@at"),
        ("@at 2020-01-01T00:00", "past"),
        ("", "0 fields.*five"),
        ("0 0 12 * * ? 2030", "year.*@at"),
        ("* * * * * * * *", "8 fields.*six"),
        ("0 0 * * *" + " " * 992, "1,000 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_a_refusal_names_the_field_and_the_remedy(text, words):
    with pytest.raises(BadInput, match=f"^schedule: .*{words}"):
        Schedule(text).first(NEW_YEAR)


@pytest.mark.parametrize("zone", ["", "Europe", "../../etc/passwd", "zone.tab", "+01:00", "a\0"])
def test_what_is_no_zone(zone):
    with pytest.raises(BadInput, match=r"^timezone: .*Europe/Berlin"):
        Schedule("@daily", zone)


@pytest.mark.parametrize(
    ("text", "instant"),
    [
        ("2030-03-01T03:00-05:00", "2030-03-01T08:00Z"),
        ("2030-03-01 03:00:07Z", "2030-03-01T03:00:07Z"),
        ("2027-03-28T02:30", "2027-03-28T01:00Z"),  # in the gap: at its end
        ("2027-10-31T02:30", "2027-10-31T00:30Z"),  # in the repeated hour: the first pass
    ],
)
def test_once(text, instant):
    found = occurrences(Schedule(f"@at {text}", "Europe/Berlin"), NEW_YEAR)
    assert list(found) == [seconds(instant)]


def test_an_interval_ignores_the_zone_and_its_changes():
    start = changes("Europe/Berlin")[1] - DAY
    found = list(islice(occurrences(Schedule("@every 7h", "Europe/Berlin"), start + 0.5), 9))
    assert found == [at for at in range(start + 1, start + 63 * 3600 + 1) if at % 25200 == 0]


def test_a_schedule_that_only_falls_into_gaps_is_refused():
    with pytest.raises(BadInput, match="never fire"):
        Schedule("* 2 * mar sunL", "Europe/Berlin").first(NEW_YEAR)


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Antarctica/Troll"])
def test_a_dense_fixed_time_schedule_resumes_after_the_second_pass(zone):
    change = changes(zone)[1]
    length = wall(change - 1, zone) + timedelta(seconds=1) - wall(change, zone)
    assert Schedule("* 0-59 0-23 * * *", zone).after(change) == change + length.total_seconds()


def test_a_day_that_never_was():
    found = occurrences(Schedule("0 12 * * *", "Pacific/Apia"), seconds("2011-12-29T00:00-10:00"))
    expected = "2011-12-29T12:00-10:00", "2011-12-31T00:00+14:00", "2011-12-31T12:00+14:00"
    assert list(islice(found, 3)) == [seconds(text) for text in expected]


@pytest.mark.parametrize("zone", PLAIN_ZONES + ODD_ZONES)
def test_clock_changes_against_watching_the_clock(zone):
    rng = random.Random(zone)
    for change in changes(zone):
        walls = [(at, wall(at, zone)) for at in range(change - 4 * 3600, change + 28 * 3600, 60)]
        for _ in range(40):
            (minute, minutes), (hour, hours) = random_time(rng)
            schedule = Schedule(text := f"{minute} {hour} * * *", zone)
            expected = list(watch_the_clock(minutes, hours, "*" in minute + hour, walls))
            near = [at + n for at in expected if abs(at - change) < 7200 for n in (-1, 0)]
            anywhere = [change + rng.randint(-3 * 3600, 3 * 3600) for _ in range(6)]
            for start in [change - 1, change, *anywhere, *rng.sample(near, min(6, len(near)))]:
                following = next((at for at in expected if at > start), None)
                found = schedule.after(start)
                assert found == following if following else found > walls[-1][0], (text, start)


@pytest.mark.parametrize("zone", PLAIN_ZONES)
def test_clock_changes_against_cronsim(zone):
    rng = random.Random(zone)
    for change in changes(zone):
        for _ in range(60):
            dates = [random_field(rng, 1, 28)[0], "*", random_field(rng, 0, 6)[0]]
            fields = [field for field, _ in random_time(rng)] + rng.choice([dates, ["*"] * 3])
            # Before the change: cronsim is off when it starts inside the second pass.
            text, start = " ".join(fields), change - rng.randint(1, 3 * 3600)
            theirs = CronSim(text, datetime.fromtimestamp(start, ZoneInfo(zone)))
            ours = occurrences(Schedule(text, zone), start)
            assert list(islice(ours, 12)) == [at.timestamp() for at in islice(theirs, 12)], text


def test_dates_against_walking_the_calendar():
    rng = random.Random(1)
    days = [date(2027, 1, 1) + timedelta(n) for n in range(1, 3 * 365)]
    lengths = {day: calendar.monthrange(day.year, day.month)[1] for day in days}
    for _ in range(200):
        (dom, doms), (month, months), (dow, dows) = (
            random_field(rng, *span) for span in ((1, 31), (1, 12), (0, 6))
        )
        if last_day := rng.random() < 0.3:
            dom, doms = rng.choice([("L", set()), (f"{dom},$", doms)])
        weekday, nth = rng.randint(0, 6), rng.choice([None] * 6 + [1, 2, 3, 4, 5, "L"])
        if nth:
            item = f"{weekday}L" if nth == "L" else f"{weekday}#{nth}"
            dow, dows = rng.choice([(item, set()), (f"{dow},{item}", dows)])
        expected = []
        for day in days:
            left, number = lengths[day] - day.day, day.isoweekday() % 7
            is_nth = left < 7 if nth == "L" else (day.day + 6) // 7 == nth
            by_day = day.day in doms or (last_day and not left)
            by_weekday = number in dows or (number == weekday and is_nth)
            combine = all if "*" in (dom[0], dow[0]) else any
            if day.month in months and combine([by_day, by_weekday]):
                expected.append(calendar.timegm(day.timetuple()))
        found = occurrences(Schedule(text := f"0 0 {dom} {month} {dow}"), NEW_YEAR)
        assert list(islice(found, len(expected[:15]))) == expected[:15], text


def test_the_latest_missed_occurrence_against_plain_stepping():
    rng = random.Random(2)
    moments = [(zone, at) for zone in ("Europe/Berlin", "Pacific/Chatham") for at in changes(zone)]
    for _ in range(150):
        zone, change = rng.choice(moments)
        cron = " ".join(field for field, _ in random_time(rng)) + " * * *"
        text = rng.choice([cron, cron, f"7,8 {cron}", f"@every {rng.randint(60, 9000)}s"])
        schedule = Schedule(text, zone)
        due = schedule.after(change - rng.randint(0, 3 * 3600))
        now = due + rng.choice([0, 60, rng.uniform(0, 6 * 3600), rng.uniform(0, 6 * 3600)])
        latest = due
        while (following := schedule.after(latest)) <= now:
            latest = following
        assert schedule.latest(due, now) == (latest, following), (text, zone, due, now)


def test_the_cost_of_an_outage_does_not_follow_its_length():
    steps = []

    class Counted(Schedule):
        def after(self, instant):
            steps.append(instant)
            return super().after(instant)

    now = NEW_YEAR + 365 * DAY
    assert Counted("* * * * * *").latest(NEW_YEAR, now + 0.5) == (now, now + 1)
    assert 0 < len(steps) < 100


def nearest_weekday(month, wanted):
    """By measuring the distance to each of the month's weekdays."""
    if not 1 <= wanted <= len(month):
        return None
    return min((day for day in month if day.weekday() < 5), key=lambda day: abs(day.day - wanted))


def test_moving_days_against_walking_the_calendar():
    rng = random.Random(4)
    months = [
        [day for day in calendar.Calendar().itermonthdates(year, month) if day.month == month]
        for year in range(2027, 2034)
        for month in range(1, 13)
    ]
    items = {f"{n}W": (lambda month, n=n: nearest_weekday(month, n)) for n in range(1, 32)}
    items["LW"] = lambda month: [day for day in month if day.weekday() < 5][-1]
    for n in range(31):
        items[f"L-{n}"] = lambda month, n=n: month[-1 - n] if n < len(month) else None
        items[f"L-{n}W"] = lambda month, n=n: nearest_weekday(month, len(month) - n)
    beside = {
        "{} * *": lambda day, hit: hit,
        "{},10 * *": lambda day, hit: hit or day.day == 10,
        "{} 2,3 *": lambda day, hit: hit and day.month in (2, 3),
        "{} * tue": lambda day, hit: hit or day.weekday() == 1,
        "{} * */5": lambda day, hit: hit and day.weekday() in (4, 6),
        "*/31,{} * mon#1": lambda day, hit: (
            (hit or day.day == 1) and day.weekday() == 0 and day.day < 8
        ),
    }
    for item, find in items.items():
        for form in ["{} * *", *rng.sample(sorted(beside), 2)]:
            hits = {find(month) for month in months}
            days = [day for month in months for day in month if beside[form](day, day in hits)]
            expected = [calendar.timegm(day.timetuple()) + 9 * 3600 for day in days][:40]
            found = occurrences(Schedule(text := f"0 9 {form.format(item)}"), NEW_YEAR)
            within = takewhile(seconds("2034-01-01T00:00Z").__gt__, found)
            assert list(islice(within, 40)) == expected, text
