"""What the timeline says, read from --json."""

import random
from datetime import datetime, timedelta

import pytest
from psycopg.conninfo import make_conninfo

from tests.support.command import scheduler, scheduler_json
from tests.support.night import minutes, nightly, ran
from tests.support.staging import AT_THE_GATE, gate, until_state
from tests.support.tenants import new_role, put_tenant

instant = datetime.fromisoformat


def timeline(db, *args):
    found = scheduler_json(db, "timeline", *args)
    return found | {"rows": {job["name"]: job for job in found["jobs"]}}


def spans(found, name, kind):
    bars = found["rows"][name]["bars"]
    return [(instant(b["start"]), instant(b["end"])) for b in bars if b["kind"] == kind]


def peak(found, expected=False):
    return max((at["most"] for at in found["at_once"] if at["expected"] == expected), default=0)


def test_a_job_that_took_five_times_as_long_and_met_two_others(db, night):
    found = timeline(db)
    assert list(found["rows"]) == ["reindex", "backup", "export"]
    (slow,) = found["slow"]
    assert (slow["name"], slow["seconds"], slow["usual"]) == ("reindex", 9000, 1800)
    assert slow["overlapped"] == ["backup", "export"]
    assert spans(found, "export", "failed") == [(night + minutes(90), night + minutes(110))]
    assert (peak(found), peak(found, expected=True)) == (3, 2)
    tonight = night + timedelta(days=1)
    assert spans(found, "reindex", "expected") == [(tonight, tonight + minutes(30))]
    assert found["collision"]["jobs"] == ["backup", "export"]
    assert instant(found["collision"]["start"]) == tonight + minutes(90)


def test_an_old_period_has_the_firings_that_reach_into_it(db, night):
    since, until = (str(night + minutes(m)) for m in (20, 40))
    found = timeline(db, "--since", since, "--until", until)
    assert {name: row["firings"] for name, row in found["rows"].items()} == {
        "reindex": 1,
        "backup": 0,
        "export": 0,
    }
    assert [(at["most"], at["throughout"]) for at in found["at_once"]] == [(1, 1)]
    assert found["ahead_until"] == found["until"]


def test_slow_is_over_twice_the_median_of_twenty_successes_and_a_second(db, minute):
    old = [minute - timedelta(days=9, hours=h) for h in range(40)]
    for name, usual, took in (("twice", 1, 2), ("more", 1, 2.1), ("tiny", 0.001, 0.01)):
        db.put_sql(name, "SELECT 1")
        ran(db, name, old, 50)
        ran(db, name, old[:19], usual)
        ran(db, name, old, 50, "failed")
        ran(db, name, [minute - minutes(60)], took)
    nightly(db, "orphan", minute - minutes(600), 1, 500, status="unknown")
    assert [slow["name"] for slow in timeline(db)["slow"]] == ["more"]


def test_at_once_agrees_with_counting_by_hand(db, minute):
    chance, firings = random.Random(1), []
    for n in range(40):
        db.put_sql(f"j{n}", "SELECT 1")
        start, took = minute - minutes(chance.uniform(40, 150)), chance.uniform(0, 35)
        ran(db, f"j{n}", [start], took)
        firings.append((start, start + minutes(took)))
    ran(db, "j0", [minute - minutes(60)], 0, "skipped")
    found = timeline(db, "--since", "2h", "-n", "3")
    assert (len(found["jobs"]), found["left_out"], len(found["at_once"]) > 20) == (3, 37, True)
    for level in found["at_once"]:
        first, last = instant(level["start"]), instant(level["end"])
        moments = [first, *(at for firing in firings for at in firing if first <= at < last)]
        counts = [sum(start <= at < end for start, end in firings) for at in moments]
        assert (level["most"], level["throughout"]) == (max(counts), min(counts))


def test_a_quick_failure_and_a_short_slow_job_are_not_crowded_out(db, minute):
    for n in range(10):
        nightly(db, f"long-{n}", minute - minutes(300), 60 + n)
    nightly(db, "broken", minute - minutes(30), 0.001, status="failed")
    nightly(db, "slow", minute - minutes(30), 0.1, 1)
    assert list(timeline(db, "-n", "4")["rows"]) == ["long-9", "long-8", "slow", "broken"]


def test_a_frequent_job_is_merged_and_keeps_its_one_failure(db, minute):
    db.put_sql("often", "SELECT 1", "* * * * *")
    ran(db, "often", [minute - minutes(m) for m in range(1, 1400)], 0.001)
    ran(db, "often", [failed := minute - minutes(99.5)], 0, "failed")
    found = timeline(db)
    bars = found["rows"]["often"]["bars"]
    assert len(bars) < 310 and sum(bar["firings"] or 0 for bar in bars) == 1400
    assert spans(found, "often", "failed") == [(failed, failed)]
    ((start, end),) = spans(found, "often", "expected")
    assert start - minute <= minutes(2) and abs(end - start - minutes(719)) <= minutes(1)


def test_a_band_has_the_gaps_of_its_schedule(db, minute):
    hour = minute.replace(minute=0)
    first, second = hour + minutes(120), hour + minutes(480)
    db.put_sql("j", "SELECT 1", f"* * {first.hour},{second.hour} * * *")
    whole = timedelta(minutes=59, seconds=59)
    assert spans(timeline(db), "j", "expected") == [(at, at + whole) for at in (first, second)]


def test_what_is_expected_follows_groups_grace_spread_and_overlap(db, minute):
    due, past = minute + minutes(60), [minute - timedelta(days=3)]
    daily = f"{due.minute} {due.hour} * * *"
    for name in "abcd":
        db.put_sql(name, "SELECT 1", daily, concurrency_group="g", grace=3000)
        ran(db, name, past, 20)
    db.put_sql("spread", "SELECT 1", daily, spread=minutes(50))
    db.put_sql("long", "SELECT 1", "@every 1h")
    ran(db, "long", past, 90)
    found = timeline(db)
    starts = [[start - due for start, _ in spans(found, name, "expected")] for name in "abcd"]
    assert starts == [[minutes(0)], [minutes(20)], [minutes(40)], []]
    assert spans(timeline(db, "c"), "c", "expected") == spans(found, "c", "expected")
    offset = db.value("SELECT scheduler.start_offset('spread', '50m')")
    assert offset and spans(found, "spread", "expected") == [(due + offset, due + offset)]
    first, second, *_ = spans(found, "long", "expected")
    assert second[0] - first[0] == minutes(120)
    db.rows("SELECT scheduler.put_group('g', 3)")
    assert spans(timeline(db), "d", "expected") == [(due + minutes(20), due + minutes(40))]


def test_nothing_is_expected_of_the_paused_the_removed_an_alert_or_a_freeze(db, night):
    db.put_sql("alert", "SELECT 1", "@trouble")
    db.rows("SELECT scheduler.pause('backup'), scheduler.remove_job('export')")
    found = timeline(db)
    assert [name for name in found["rows"] if spans(found, name, "expected")] == ["reindex"]
    assert [found["rows"][name]["state"] for name in ("backup", "export")] == ["paused", "removed"]
    scheduler(db, "freeze")
    found = timeline(db)
    assert found["frozen_at"] and not spans(found, "reindex", "expected")


def test_a_real_firing_runs_until_now_and_one_that_waits_comes_after_it(db, start, minute):
    start(db)
    db.put_sql("first", AT_THE_GATE, concurrency_group="g")
    ran(db, "first", [minute - timedelta(days=3)], 10)
    with gate(db):
        db.fire("first")
        db.put_sql("second", "SELECT 1", "@every 1h", concurrency_group="g", grace=None)
        until_state(db, "second", "active")
        db.rows("UPDATE scheduler.job SET next_at = now() WHERE name = 'second'; NOTIFY scheduler")
        until_state(db, "second", "waiting")
        found, record = timeline(db), db.firings("first")[-1]
    ((began, so_far),) = spans(found, "first", "running")
    ((_, end),) = spans(found, "first", "expected")
    assert began == record.started_at and so_far >= instant(found["until"])
    assert end == began + minutes(10) == spans(found, "second", "expected")[0][0]


def test_patterns_and_what_a_member_sees(db, night):
    put_tenant(db, "mine", {"execute_sql": {"role": "nobody"}})
    nightly(db, "mine/gone", night, 200)
    db.rows("SELECT scheduler.remove_job('mine/gone'), scheduler.remove_tenant('mine')")
    put_tenant(db, "mine", {"execute_sql": {"role": "nobody"}})
    nightly(db, "mine/own", night, 30, 90)
    assert list(timeline(db, "*e*x*")["rows"]) == ["reindex", "export"]
    member = make_conninfo(db.url, user=new_role(db, "member", "read", tenant="mine"))
    for args in ((), ("*",), ("own",)):
        found = timeline(member, *args)
        assert (list(found["rows"]), found["total_firings"], peak(found)) == (["mine/own"], 1, 1)
        assert found["slow"][0]["overlapped"] == []
    assert "no job named" in scheduler(member, "timeline", "reindex", code=2).stderr


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("nothing*", "no job matches"),
        ("--since soon", "since: 'soon' is no duration"),
        ("--since 1h --until 2h", "since: must be at least a second before --until"),
        ("--since 2999-01-01", "since: must be at least a second before now"),
        ("--since 400d", "366 days"),
        ("--until 1h --ahead 1h", "give one"),
        ("--ahead tonight", "ahead: 'tonight' is no duration"),
        ("--json --html x", "give one"),
        ("--html docs", "html: cannot write 'docs'"),
        ("-n 501", "limit: at most 500"),
    ],
)
def test_bad_input(db, line, said):
    assert said in scheduler(db, "timeline", *line.split(), code=2).stderr


def test_until_may_be_now(db, night):
    found = timeline(db, "--until", "now")
    assert (found["total_firings"], found["ahead_until"]) == (3, found["until"])
    assert len(scheduler_json(db, "history", "--since", "1d", "--until", "now")) == 3


def test_a_frequent_jobs_slowest_firing_is_told_with_its_own_start_and_overlaps(db, minute):
    db.put_sql("often", "SELECT 1", "* * * * *")
    ran(db, "often", [minute - minutes(m) for m in range(400, 0, -1)], 0.01)
    since, first = minute - minutes(3000), minute - minutes(599)
    ran(db, "often", [first], 1)
    ran(db, "often", [slowest := first + minutes(5)], 2)
    for name, start in (("between", first + minutes(2)), ("during", slowest)):
        db.put_sql(name, "SELECT 1")
        ran(db, name, [start], 1)
    (slow,) = timeline(db, "--since", str(since), "--until", str(minute))["slow"]
    assert (instant(slow["start"]), slow["seconds"]) == (slowest, 120)
    assert slow["overlapped"] == ["during"]


def test_a_changed_schedule_is_expected_at_its_new_time_only(db, start, minute):
    old, new = (minute + minutes(m) for m in (60, 120))
    daemon = start(db)
    db.put_sql("j", "SELECT 1", f"{old.minute} {old.hour} * * *")
    until_state(db, "j", "active")
    daemon.stop()
    db.put_sql("j", "SELECT 1", f"{new.minute} {new.hour} * * *")
    assert spans(timeline(db), "j", "expected") == [(new, new)]
