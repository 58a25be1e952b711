"""backfill, fire --for, and what thaw says was missed."""

import signal
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest
from psycopg import errors

from tests.interfaces.commands.test_tenants import new_role
from tests.support.command import in_background, scheduler, scheduler_json
from tests.support.proxy import Proxy
from tests.support.servers import wait_for
from tests.support.staging import AT_THE_GATE, blocked, gate, now, prompt, soon, until_state

OCCURRENCE = "current_setting('scheduler.scheduled_for')::timestamptz"
LOAD = f"INSERT INTO loaded (occurrence) VALUES ({OCCURRENCE})"
RECORD = """
INSERT INTO scheduler.finished (id, scheduled_for, ended_at, job_version, manual, job_name, action,
                                status)
VALUES (nextval('scheduler.firing_id'), %s, now(), 1, false, 'load', 'execute_sql', %s)"""
# Half a day off, so that no test meets a scheduled firing.
LATEST = (datetime.now(UTC) - timedelta(hours=12)).replace(minute=0, second=0, microsecond=0)
DAYS = [LATEST - timedelta(days=back) for back in range(4, -1, -1)]
SPAN = ["load", "--from", DAYS[0].isoformat(), "--to", DAYS[-1].isoformat()]


def put_load(db, statement=LOAD, **fields):
    db.rows("CREATE TABLE IF NOT EXISTS loaded (turn serial, occurrence timestamptz)")
    db.put_sql("load", statement, f"0 {LATEST.hour} * * *", **fields)


def loaded(db):
    return [row.occurrence for row in db.rows("TABLE loaded ORDER BY turn")]


def instants(texts):
    return list(map(datetime.fromisoformat, texts))


def planned(db, start, end, *options):
    words = ["backfill", "j", "--from", start, "--to", end, "--dry-run", *options]
    return scheduler_json(db, *words, TZ="Asia/Tokyo")["remaining"]


def test_it_fires_what_lacks_a_record_in_order_and_once(db, start):
    put_load(db, active=False, overlap=True)
    for day, status in zip(DAYS, ("failed", "succeeded", "skipped", "unknown"), strict=False):
        db.rows(RECORD, day, status)
    db.rows("SELECT scheduler.freeze()")
    start(db)
    plan = scheduler_json(new_role(db, "reader", "read"), "backfill", *SPAN, "--dry-run")
    assert (instants(plan["remaining"]), instants(plan["left_out"])) == (DAYS[::2], DAYS[1::2])
    assert loaded(db) == []
    lines = scheduler(db, "backfill", *SPAN).stdout.splitlines()
    assert loaded(db) == DAYS[::2]
    assert lines[2].startswith(f"3/3  {LATEST:%F %T} UTC  succeeded")
    records = [firing for firing in db.firings("load") if firing.manual]
    assert all(a.ended_at <= b.started_at for a, b in pairwise(records))
    assert "0 occurrences" in scheduler(db, "backfill", *SPAN).stderr
    assert len(scheduler_json(db, "backfill", *SPAN, "--again")["firings"]) == 5
    assert loaded(db) == DAYS[::2] + DAYS
    assert f"(manual, for {LATEST:%F %T} UTC)" in scheduler(db, "history", TZ="UTC").stdout


def test_it_stops_at_the_first_failure_and_goes_on_from_there(db, start):
    start(db)
    put_load(db, f"{LOAD}; SELECT 1 / ({OCCURRENCE} <> '{DAYS[2]}')::int")
    report = scheduler_json(db, "backfill", *SPAN, code=1)
    assert [f["status"] for f in report["firings"]] == ["succeeded", "succeeded", "failed"]
    assert instants(report["remaining"]) == DAYS[2:]
    told = scheduler(db, "backfill", *SPAN, code=1).stderr
    assert "division by zero" in told and f"--from {DAYS[2].isoformat()}" in told
    put_load(db)
    scheduler(db, "backfill", *SPAN)
    assert loaded(db) == DAYS


@pytest.mark.parametrize("overlap", [False, True])
def test_several_at_once_wait_for_a_daemon_and_fire_each_once(db, start, overlap):
    put_load(db, overlap=overlap)
    db.rows(f"ALTER DATABASE {db.name} SET default_transaction_isolation = 'repeatable read'")
    with in_background(db, "backfill", *SPAN) as one, in_background(db, "backfill", *SPAN) as two:
        wait_for(lambda: "No daemon" in one.printed() and "No daemon" in two.printed())
        assert db.rows("TABLE scheduler.fire_requests") == []
        with db.conn.transaction():  # lets both go at the same moment
            db.rows("SELECT FROM scheduler.job FOR UPDATE")
            start(db)
            wait_for(lambda: db.value("SELECT count(*) FROM pg_locks WHERE NOT granted") == 2)
        assert (one.wait(60), two.wait(60)) == (0, 0)
    assert loaded(db) == DAYS
    assert len(db.firings("load")) == len(DAYS)


@pytest.mark.parametrize("overlap", [False, True])
def test_an_occurrence_that_the_returning_daemon_fires_is_not_fired_again(db, start, overlap):
    put_load(db, overlap=overlap, grace=None)
    db.rows("UPDATE scheduler.job SET pending = false, next_at = %s", DAYS[0])
    with in_background(db, "backfill", *SPAN) as process:
        wait_for(lambda: "No daemon" in process.printed())
        start(db)
        assert process.wait(60) == 0, process.printed()
    assert sorted(loaded(db)) == DAYS
    assert [f.scheduled_for for f in db.firings("load") if not f.manual] == [LATEST]


def test_the_daemon_passes_over_an_occurrence_that_was_backfilled_before_its_offset(db, start):
    start(db)
    instant, at = soon(db)
    db.put_sql("j", "SELECT 1", at, spread=timedelta(days=365))
    until_state(db, "j", "active")
    wait_for(lambda: now(db) > instant)
    scheduler(db, "backfill", "j", "--from", instant.isoformat(), "--to", "now")
    db.put_sql("j", "SELECT 1", at)  # with no offset it is due at once
    until_state(db, "j", "done")
    assert [(f.manual, f.scheduled_for) for f in db.firings("j")] == [(True, instant)]


def test_it_leaves_out_a_running_occurrence_and_waits_for_it(db, start):
    start(db)
    put_load(db, f"{AT_THE_GATE}; {LOAD}")
    with gate(db) as open_it:
        scheduler(db, "fire", "load", "--for", DAYS[1].date())
        wait_for(lambda: blocked(db))
        with in_background(db, "backfill", *SPAN) as process:
            wait_for(lambda: "Waiting for another firing" in process.printed())
            open_it()
            assert process.wait(60) == 0
    assert loaded(db) == [DAYS[1], DAYS[0], *DAYS[2:]]


@pytest.mark.parametrize("group", [None, "g"])
def test_an_occurrence_that_comes_during_a_backfill_waits_and_goes_next(db, start, group):
    start(db), start(db)
    put_load(db, f"{AT_THE_GATE}; {LOAD}", concurrency_group=group)
    with gate(db) as open_it, in_background(db, "backfill", *SPAN) as process:
        wait_for(lambda: blocked(db))
        tonight, at = soon(db)
        db.put_sql("load", LOAD, at, concurrency_group=group)
        assert until_state(db, "load", "waiting").waiting_from is None
        open_it()
        assert process.wait(60) == 0
    assert loaded(db) == [DAYS[0], tonight, *DAYS[1:]]
    assert all(a.ended_at <= b.started_at for a, b in pairwise(db.firings("load")))


def test_past_occurrences_and_one_that_is_due_at_the_same_moment_take_turns(db, start):
    put_load(db, grace=None)
    db.rows("UPDATE scheduler.job SET pending = false, next_at = %s", LATEST)
    for day in DAYS[:-1]:
        db.rows("SELECT scheduler.fire('load', %s)", day)
    start(db)
    wait_for(lambda: len(db.firings("load", "succeeded")) == len(DAYS))
    assert loaded(db) == [LATEST, *DAYS[:-1]]
    records = sorted(db.firings("load"), key=lambda firing: firing.started_at)
    assert all(a.ended_at <= b.started_at for a, b in pairwise(records))


def test_a_past_occurrence_waits_for_a_running_firing_only_within_its_grace(db, start):
    start(db)
    put_load(db, AT_THE_GATE, grace=3)
    with gate(db):
        db.fire("load")
        wait_for(lambda: blocked(db))
        firing = db.value("SELECT scheduler.fire('load', %s)", LATEST)
        wait_for(lambda: db.value("SELECT waiting FROM scheduler.fire_requests"))
        assert db.outcome(firing).error.startswith("grace:")
        assert db.outcome(db.fire("load")).error.startswith("overlap:")


def test_ctrl_c_leaves_one_firing_and_says_where_it_stopped(db, start):
    start(db)
    put_load(db, f"{AT_THE_GATE}; {LOAD}")
    with gate(db), in_background(db, "backfill", *SPAN) as process:
        wait_for(lambda: blocked(db))
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        [firing] = db.firings("load")
        assert f"Firing {firing.id} goes on" in process.printed()
        assert "5 occurrences to go" in process.printed()
    db.outcome(firing.id)
    prompt(db)
    assert loaded(db) == DAYS[:1]


def test_it_carries_on_through_a_lost_connection(db, start):
    start(db)
    put_load(db, f"{AT_THE_GATE}; {LOAD}")
    with (
        Proxy(db.postgres.port) as proxy,
        gate(db) as open_it,
        in_background(proxy.url(db.url), "backfill", *SPAN, "--again") as process,
    ):
        wait_for(lambda: blocked(db))
        proxy.cut()
        open_it()
        assert process.wait(60) == 0
        assert process.printed().count("Lost the database") == 1
    assert loaded(db) == DAYS


def test_dates_and_times_are_in_the_jobs_zone_through_clock_changes(db):
    db.put_sql("j", "SELECT 1", "30 2 * * *", timezone="Europe/Berlin")
    assert planned(db, "2024-03-30", "2024-03-31", "--again") == [
        "2024-03-30T02:30:00+01:00",
        "2024-03-31T03:00:00+02:00",
    ]
    assert planned(db, "2024-10-27T02:30", "2024-10-28T01:29Z", "--again") == [
        "2024-10-27T02:30:00+02:00"
    ]
    assert planned(db, "2024-10-27T02:30:00.5", "2024-10-27", "--again") == []
    db.put_sql("j", "SELECT 1", "@hourly", timezone="Europe/Berlin")
    assert len(planned(db, "2024-10-27", "2024-10-27", "--again")) == 25
    today = now(db).astimezone(UTC).date()
    db.put_sql("j", "SELECT 1", "@hourly")
    assert max(instants(planned(db, today, today))) <= now(db)


def test_spans_that_are_refused(db):
    db.put_sql("j", "SELECT 1", "@every 1m")
    for start, end, cause in (
        ("2024-01-02", "2024-01-01", "--from: is after --to"),
        ("2024-01-01", "2099-01-01", "--to: is yet to come"),
        ("2099-01-01", "now", "--from: is yet to come"),
        ("yesterday", "now", "--from: 'yesterday' is no instant"),
        ("1970-01-01", "now", "more than 10,000"),
        ("2024-01-01", "2024-01-07T22:40", "--to 2024-01-07T22:39"),
    ):
        words = ["backfill", "j", "--from", start, "--to", end, "--again"]
        assert cause in scheduler(db, *words, code=2).stderr
    assert len(planned(db, "2024-01-01", "2024-01-07T22:39", "--again")) == 10_000
    db.put_sql("load", "SELECT 1", "@trouble")
    assert "is an alert" in scheduler(db, "backfill", *SPAN, code=2).stderr
    assert db.rows("TABLE scheduler.fire_requests") == []


def test_history_reaches_as_far_as_the_retention_and_what_was_pruned(db):
    def refused():
        done = scheduler(db, "backfill", *SPAN, "--dry-run", code=None)
        return done.returncode == 2 and "--again" in done.stderr

    put_load(db)
    db.rows(RECORD, DAYS[2], "succeeded")
    assert not refused()
    db.rows("UPDATE scheduler.setting SET retention = '3 days'")
    assert refused()
    db.rows("UPDATE scheduler.job_version SET changed_at = now() - interval '1 year'")
    db.rows("UPDATE scheduler.setting SET retention = '1 year', pruned_until = %s", DAYS[1])
    assert refused()
    # An upgrade knows no better than its own time, but the job's records do.
    db.rows("UPDATE scheduler.setting SET pruned_until = now()")
    db.rows(RECORD, DAYS[0], "failed")
    assert not refused()


def test_fire_missed_refuses_to_judge_by_an_old_snapshot(db):
    put_load(db)
    with pytest.raises(errors.ObjectNotInPrerequisiteState), db.conn.transaction():
        db.rows("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        db.rows("SELECT scheduler.fire_missed('load', now(), 0)")


def test_fire_for(db, start):
    start(db)
    db.put_sql("j", "SELECT 1", "30 2 * * mon", timezone="Europe/Berlin", active=False)
    for given, meant in (
        ("2024-01-01", "2024-01-01T01:30:00+00:00"),
        ("2024-01-02", "2024-01-01T23:00:00+00:00"),
        ("2024-07-01T12:00", "2024-07-01T10:00:00+00:00"),
        ("2024-07-01T12:00Z", "2024-07-01T12:00:00+00:00"),
    ):
        assert scheduler_json(db, "fire", "j", "--for", given, "--wait")["scheduled_for"] == meant
    for given, cause in (("2099-01-01", "yet to come"), ("", "no instant")):
        assert cause in scheduler(db, "fire", "j", "--for", given, code=2).stderr


def test_thaw_lists_what_was_missed_and_a_backfill_catches_it_up(db, start):
    put_load(db, spread=timedelta(hours=1))
    for name in ("pending", "paused", "later"):
        schedule = "@at 2099-01-01" if name == "later" else f"0 {LATEST.hour} * * *"
        db.put_sql(name, "SELECT 1", schedule, active=name != "paused")
    db.put_sql("alert", "SELECT 1", "@trouble")
    db.rows("SELECT scheduler.freeze()")
    db.rows("UPDATE scheduler.job SET planned_from = %s", DAYS[0])
    db.rows(
        "UPDATE scheduler.job SET pending = false,"
        " next_at = %s + scheduler.start_offset(name, spread) WHERE name = 'load'",
        DAYS[3],
    )
    done = scheduler(db, "thaw")
    missed = [line.split() for line in done.stdout.splitlines()[1:]]
    assert missed == [["load", DAYS[3].isoformat()], ["pending", DAYS[1].isoformat()]]
    start(db)
    scheduler(db, "backfill", "load", "--from", missed[0][1], "--to", "now")
    assert loaded(db) == DAYS[3:]
    assert scheduler_json(db, "thaw") == {"was_frozen": False, "missed": 0, "jobs": []}


def test_thaws_list_is_bounded(db):
    db.rows(
        "SELECT scheduler.schedule('j' || n, '@daily', 'SELECT 1') FROM generate_series(1, 60) n"
    )
    db.rows("SELECT scheduler.freeze()")
    db.rows("UPDATE scheduler.job SET planned_from = %s", DAYS[0])
    done = scheduler(db, "thaw")
    assert len(done.stdout.splitlines()) == 1 + 50
    assert "60 jobs missed an occurrence; these are 50" in done.stderr
