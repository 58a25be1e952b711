"""Long outages and steps of the database's clock."""

from datetime import timedelta
from itertools import pairwise

import pytest

from tests.faults.harm import PROBE
from tests.faults.watch import SECONDLY, assert_true_records, counting, effects, succeeds, timed
from tests.support.servers import wait_for

MONTH = 30 * 86400


def assert_one_firing_for_the_leap(db, name):
    firings = db.firings(name)
    (leap,) = [
        (earlier, later)
        for earlier, later in pairwise(firings)
        if later.scheduled_for - earlier.scheduled_for > timedelta(hours=1)
    ]
    earlier, later = leap
    assert later.scheduled_for - earlier.scheduled_for >= timedelta(seconds=MONTH)
    first_missed = earlier.scheduled_for.timestamp() + 1
    since = r"SELECT date_part('epoch', substring(%s FROM 'due since (\S+)')::timestamptz)"
    assert db.value(since, later.detail) == first_missed
    assert later.status == "succeeded"


@pytest.mark.parametrize("down", [True, False], ids=["daemon-down", "clock-stepped"])
def test_a_month_of_a_one_second_job_is_one_firing(clocked_db, start, down):
    db, schedules = clocked_db, {"interval": SECONDLY, "cron": "* * * * * *"}
    daemon = start(db, SCHEDULER_RETENTION="90d")
    for name, schedule in schedules.items():
        counting(db, name, schedule, overlap=True, timezone="Europe/Berlin")
    for name in schedules:
        succeeds(db, name)
    if down:
        assert daemon.stop() == 0
    db.postgres.step(MONTH)
    leapt = (
        "SELECT count(DISTINCT job_name) FROM scheduler.firings"
        " WHERE scheduled_for > now() - interval '1 day'"
    )
    with timed("a month's catching up"):
        if down:
            start(db, SCHEDULER_RETENTION="90d")
        wait_for(lambda: db.value(leapt) == len(schedules))
    assert_true_records(db)
    for name in schedules:
        assert_one_firing_for_the_leap(db, name)


def test_what_was_backfilled_by_a_clock_that_was_ahead_does_not_fire_again(clocked_db, start):
    db = clocked_db
    daemon = start(db)
    counting(db, "load", "@every 1d")
    occurrence = db.value("SELECT date_bin('1 day', now(), 'epoch')")
    for instant in (occurrence, occurrence - timedelta(days=1)):
        assert db.outcome(db.value("SELECT scheduler.fire('load', %s)", instant)).error is None
    assert daemon.stop() == 0
    db.postgres.step(-86400)
    start(db)
    wait_for(lambda: db.status("load").next_at == occurrence)
    db.postgres.step(86400)
    wait_for(lambda: db.status("load").next_at > occurrence)
    assert effects(db, "load") == len(db.firings("load")) == 2


def test_a_clock_stepped_back_repeats_no_occurrence(clocked_db, start):
    db = clocked_db
    start(db)
    jobs = ("untouched", "resumed", "rescheduled", "recreated")
    for name in jobs:
        counting(db, name, SECONDLY)
    succeeds(db, "recreated", 4)
    db.postgres.step(-4)
    db.rows("SELECT scheduler.pause('resumed'), scheduler.remove_job('recreated')")
    db.rows("SELECT scheduler.resume('resumed')")
    counting(db, "rescheduled", "* * * * * *")
    counting(db, "recreated", SECONDLY)
    for name in jobs:
        succeeds(db, name)
    assert_true_records(db)


def test_manual_firings_and_timeouts_work_after_a_long_step_back(clocked_db, start):
    db = clocked_db
    start(db)
    counting(db, "tick", SECONDLY)
    succeeds(db, "tick")
    db.postgres.step(-MONTH)
    assert db.outcome(db.fire("tick")).status == "succeeded"
    record = db.once("execute_sql", {"statement": "SELECT pg_sleep(600)"}, timeout=0.3)
    assert record.status == "failed" and "timeout" in record.error


def test_a_step_forward_buries_no_live_daemon(clocked_db, start, tmp_path):
    db, silence = clocked_db, 5
    start(db, silence=silence, SCHEDULER_HANDLERS=PROBE)
    db.put("probe", "probe", {"until": str(tmp_path / "go")})
    firing = db.fire("probe")
    wait_for(lambda: db.firing(firing))
    daemons = [start(db, silence=silence, SCHEDULER_HANDLERS=PROBE) for _ in range(2)]
    beaten = "SELECT count(*) FROM scheduler.daemons WHERE seen_at > now() - interval '10 min'"
    for _ in range(5):
        db.postgres.step(3600)
        wait_for(lambda: db.value(beaten) == 3)
        assert db.firing(firing).status == "running"
    assert not [daemon.log for daemon in daemons if "unavailable" in daemon.log]


def test_a_daemon_killed_before_a_step_back_is_still_buried(clocked_db, start, tmp_path):
    db = clocked_db
    victim = start(db, silence=3, SCHEDULER_HANDLERS=PROBE)
    db.put("probe", "probe", {"until": str(tmp_path / "go")})
    firing = db.fire("probe")
    wait_for(lambda: db.firing(firing))
    victim.process.kill()
    db.postgres.step(-MONTH)
    start(db, silence=3)
    assert db.outcome(firing).status == "unknown"


@pytest.mark.parametrize("restart", [False, True])
def test_jobs_go_on_after_a_clock_that_was_ahead_and_repeat_nothing(clocked_db, start, restart):
    db = clocked_db
    daemon = start(db, SCHEDULER_RETENTION="90d")
    for name in ("tick", "resumed", "recreated"):
        counting(db, name, SECONDLY)
    succeeds(db, "tick")
    db.postgres.step(MONTH)
    counting(db, "added", SECONDLY)
    counting(db, "unfired", "@yearly")
    succeeds(db, "added", 6)
    db.rows("SELECT scheduler.pause('resumed'), scheduler.remove_job('recreated')")
    if restart:
        assert daemon.stop() == 0
    db.postgres.step(-MONTH)
    if restart:
        start(db)
    succeeds(db, "tick", 2)
    db.rows("SELECT scheduler.resume('resumed')")
    counting(db, "recreated", SECONDLY)
    for name in ("added", "resumed", "recreated"):
        succeeds(db, name, 2)
    next_year = "SELECT date_trunc('year', now(), 'UTC') + interval '1 year'"
    assert db.status("unfired").next_at == db.value(next_year)

    # Their time comes, and passes.
    early = db.rows(
        "SELECT scheduled_for FROM scheduler.firings WHERE job_name = 'added' ORDER BY 1"
    )
    early = [at for (at,) in early if at.timestamp() > db.postgres.now() + 3600]
    db.postgres.step(int(early[0].timestamp() - db.postgres.now()) - 1)
    later = "SELECT 1 FROM scheduler.firings WHERE job_name = 'added' AND scheduled_for > %s"
    wait_for(lambda: db.rows(later, early[-1]))
    assert_true_records(db)


def test_jobs_go_on_although_the_clock_that_was_ahead_pruned_their_history(clocked_db, start):
    db = clocked_db
    daemon = start(db, SCHEDULER_RETENTION="1d")
    counting(db, "tick", SECONDLY)
    first = succeeds(db, "tick")
    assert daemon.stop() == 0
    db.postgres.step(MONTH)
    daemon = start(db)
    assert succeeds(db, "tick").scheduled_for > first.scheduled_for + timedelta(days=1)
    assert daemon.stop() == 0
    start(db)  # which prunes at once
    wait_for(lambda: not db.firing(first.id))
    db.postgres.step(-MONTH)
    now = "SELECT 1 FROM scheduler.firings WHERE scheduled_for BETWEEN %s AND now()"
    wait_for(lambda: db.rows(now, first.scheduled_for))


def test_a_job_that_was_resumed_by_a_clock_beyond_the_retention_goes_on(clocked_db, start):
    """No record of it reaches back to the right time, as that for missed occurrences would."""
    db = clocked_db
    daemon = start(db)
    counting(db, "tick", SECONDLY)
    first = succeeds(db, "tick")
    db.rows("SELECT scheduler.pause('tick')")
    assert daemon.stop() == 0
    db.postgres.step(12 * MONTH)
    db.rows("SELECT scheduler.resume('tick')")
    daemon = start(db)
    assert succeeds(db, "tick").scheduled_for > first.scheduled_for + timedelta(days=1)
    assert daemon.stop() == 0
    start(db)  # which prunes at once
    wait_for(lambda: not db.firing(first.id))
    db.postgres.step(-12 * MONTH)
    now = "SELECT 1 FROM scheduler.firings WHERE scheduled_for BETWEEN %s AND now()"
    wait_for(lambda: db.rows(now, first.scheduled_for))


def test_a_clock_that_is_wrongly_behind_repeats_nothing_whose_record_was_pruned(clocked_db, start):
    db = clocked_db
    start(db, SCHEDULER_RETENTION="1s")
    counting(db, "tick", SECONDLY)
    succeeds(db, "tick")
    wait_for(lambda: effects(db, "tick") > 4 and len(db.firings("tick")) < 4)
    db.postgres.step(-MONTH)
    counting(db, "new", SECONDLY)
    wait_for(lambda: db.value("SELECT count(*) FROM scheduler.fired_early"))
    fired = effects(db, "tick")
    wait_for(lambda: effects(db, "new") > 2)
    assert effects(db, "tick") == fired
