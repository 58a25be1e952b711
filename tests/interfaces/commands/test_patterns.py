"""Commands that work on many jobs, history by period, and how long a job takes."""

import json
import random
import re
import unicodedata
from datetime import timedelta
from fnmatch import fnmatchcase
from itertools import product

import pytest

from interfaces.lookup import select_jobs
from sql.store.database import Database
from sql.store.firings import FiringFilter
from tests.support.command import in_background, in_terminal, scheduler, scheduler_json
from tests.support.servers import wait_for
from tests.support.staging import AT_THE_GATE, gate, now
from tests.support.tenants import log_in, new_role, put_tenant

RECORD = """
INSERT INTO scheduler.{} (id, scheduled_for, started_at, ended_at, job_version, manual, job_name,
                          tenant_id, action, daemon, status, error)
SELECT nextval('scheduler.firing_id'), now(), %s, %s, 1, false, name,
       scheduler.tenant_named_in(name), 'a', 'd', %s, %s
FROM (SELECT %s::text AS name) AS given"""


def record(db, name, status="succeeded", *, ago=0, took=0, error=None):
    """It began `ago` seconds ago."""
    began = now(db) - timedelta(seconds=ago)
    started = None if status == "skipped" else began
    ended = None if status == "running" else began + timedelta(seconds=took)
    table = "finished" if ended else "running"
    db.rows(RECORD.format(table), started, ended, status, error, name)


@pytest.fixture
def jobs(db):
    for name in ("billing/a", "billing/b", "other", "x*", "xy"):
        db.put_sql(name, "SELECT 1")
    return db


def paused(db):
    return [job.name for job in db.rows("SELECT * FROM scheduler.jobs WHERE NOT active ORDER BY 1")]


def test_pause_and_resume_change_all_that_match_or_nothing(jobs):
    told = scheduler(jobs, "pause", "billing/*", "nope*", code=2).stderr
    assert "no job matches 'nope*'" in told and "Nothing changed" in told and not paused(jobs)
    assert "Paused billing/a, billing/b, x*." in scheduler(jobs, "pause", "billing/*", "x*").stderr
    scheduler(jobs, "resume", "*/[a]", "x?")
    assert paused(jobs) == ["billing/b"]
    for number in range(20):
        jobs.put_sql(f"many-{number}", "SELECT 1")
    assert scheduler(jobs, "pause", "*").stderr.endswith(" and 5 more.\n")
    assert len(paused(jobs)) == 25


def test_remove_takes_names_only(jobs):
    for options in ([], ["--if-exists"]):
        told = scheduler(jobs, "remove", "other", "billing/*", *options, code=2).stderr
        assert "`remove` takes no patterns" in told
    for _ in ("while it is there", "again"):
        scheduler(jobs, "remove", "x*", "--if-exists")
    left = [job["name"] for job in scheduler_json(jobs, "status")["jobs"]]
    assert left == ["billing/a", "billing/b", "other", "xy"]


def test_status_and_check_speak_only_of_the_jobs_that_match(jobs, start):
    for name in ("billing/b", "other"):
        record(jobs, name, "failed")
    record(jobs, "xy", "running")
    jobs.fire("xy")
    report = scheduler_json(jobs, "status", "billing/*")
    assert [job["name"] for job in report["jobs"]] == ["billing/b", "billing/a"]
    assert [report[key] for key in ("total", "troubled", "running", "requested")] == [2, 1, 0, 0]
    report = scheduler_json(jobs, "status", "xy")
    assert [report[key] for key in ("total", "troubled", "running", "requested")] == [1, 0, 1, 1]
    late = scheduler_json(jobs, "check", "billing/*", "--overdue", "0.001s", code=2)
    assert late["summary"] == "no live daemon, 2 jobs overdue, 1 job troubled"
    start(jobs)
    assert scheduler(jobs, "check", "*/a").stdout == "SCHEDULER OK: 1 live daemon, 1 job\n"
    told = scheduler(jobs, "check", "billing/*", code=1).stdout
    assert "billing/b" in told and "other" not in told


@pytest.mark.parametrize("command", ["status", "history", "check", "pause", "resume"])
def test_a_pattern_that_matches_nothing_is_an_error(jobs, command):
    done = scheduler(jobs, command, "\033[2J日*", code=2)
    assert r"no job matches '\x1b[2J日*'" in done.stdout + done.stderr


def test_follow_takes_in_new_jobs_that_match(jobs):
    def printed():
        return [json.loads(line)["job_name"] for line in process.printed().split("\n")[:-1]]

    for name in ("billing/a", "other"):
        record(jobs, name)
    scheduler(jobs, "remove", "billing/a", "billing/b")
    with in_background(jobs, "history", "billing/*", "--follow", "--json") as process:
        wait_for(lambda: printed() == ["billing/a"])
        jobs.put_sql("billing/new", "SELECT 1")
        for name in ("other", "billing/new"):
            record(jobs, name)
        wait_for(lambda: printed() == ["billing/a", "billing/new"])


def test_until_keeps_what_was_under_way(jobs):
    record(jobs, "other", ago=9000, took=10)
    record(jobs, "other", ago=8000, took=7900)
    record(jobs, "xy", "running", ago=7500)
    record(jobs, "other", "skipped", ago=5000)
    record(jobs, "other", ago=3000)
    period = scheduler_json(jobs, "history", "--since", "2h", "--until", "1h")
    assert [firing["id"] for firing in period] == [4, 3, 2]
    until = (now(jobs) - timedelta(hours=2)).isoformat()
    assert [f["id"] for f in scheduler_json(jobs, "history", "o*", "--until", until)] == [2, 1]
    assert "No such firings" in scheduler(jobs, "history", "--until", "1d").stderr
    for options, told in (
        (["--since", "1h", "--until", "2h"], "until: is earlier than since"),
        (["--until", "soon"], "until: "),
        (["--until", "1h", "--follow"], "not allowed with"),
    ):
        assert told in scheduler(jobs, "history", *options, code=2).stderr


@pytest.mark.parametrize("idle_jobs", [0, 2100])  # few jobs and many are searched in different ways
def test_every_search_gives_what_a_full_one_would(db, idle_jobs):
    names = ["a1", "b1", "t/a1", "t/b2"]
    db.put("t/a1", "any", {})
    record(db, "t/a1", "failed", ago=5000)  # before there was a tenant, so not its members' to see
    db.rows("SELECT scheduler.remove_job('t/a1')")
    put_tenant(db, "t", {"any": {}})
    db.rows(
        "SELECT count(scheduler.put_job(name, '@yearly', 'any')) FROM unnest(%s::text[]) name",
        names + [f"t/a-{number}-1" for number in range(idle_jobs)],
    )
    rng = random.Random(14)
    for age in range(200, 0, -1):
        status = rng.choice(["succeeded"] * 4 + ["failed", "unknown", "skipped", "running"])
        ago = 30 * (age if rng.random() < 0.8 else rng.randint(1, 200))
        record(db, rng.choice(names), status, ago=ago, took=rng.choice([0, 1, 59, 60, 61, 3000]))
    everything = db.rows("SELECT * FROM scheduler.firings ORDER BY id DESC")
    edges = [now(db) - timedelta(seconds=seconds) for seconds in (4015, 1015)]

    def began(firing):
        return firing.started_at or firing.ended_at

    for role in (new_role(db, "reader", "read"), new_role(db, "member", "read", tenant="t")):
        with Database(log_in(db, role)) as stores:
            for word, failed, limit, since, until in product(
                [None, "t/a1", "t/*", "*1"],
                [False, True],
                [None, 3, 40],
                [None, edges[0]],
                [None, edges[1]],
            ):
                expected = [
                    firing
                    for firing in everything
                    if fnmatchcase(firing.job_name, word or "*")
                    and (firing.tenant or role.endswith("reader"))
                    and not (failed and firing.status in ("succeeded", "running"))
                    and not (since and firing.ended_at and firing.ended_at < since)
                    and not (until and began(firing) > until)
                ]
                if until:
                    expected.sort(key=began, reverse=True)
                found = stores.firings.newest(
                    FiringFilter(select_jobs(stores.jobs, word), failed),
                    limit=limit,
                    since=since and since.timestamp(),
                    until=until and until.timestamp(),
                )
                assert [f.id for f in found] == [f.id for f in expected[:limit]]


def test_show_gives_the_median_of_the_last_20_successes_and_the_worst(jobs):
    report = scheduler_json(jobs, "show", "other")
    assert (report["usual_duration"], report["worst_duration"]) == (None, None)
    for seconds in [200] * 30 + list(range(2, 42, 2)):
        record(jobs, "other", ago=9000, took=seconds)
    record(jobs, "other", "failed", ago=8000, took=600)
    record(jobs, "other", "unknown", ago=7000, took=6000)
    for _ in range(50):
        record(jobs, "other", "skipped")
    report = scheduler_json(jobs, "show", "other")
    assert (report["usual_duration"], report["worst_duration"]) == (21, 600)
    shown = scheduler(jobs, "show", "other").stdout
    assert re.search(r"^usual +21s\nworst +10m, failed, firing 51, ", shown, re.MULTILINE)


def test_names_errors_and_notices_stay_text_and_fit_the_terminal(db, start):
    start(db)
    name, says = "日本語\u202e<b>" * 6, "E'\\033[2J\\033]0;x\\007\\r' || repeat('語', 90)"
    notice = f"DO $$ BEGIN RAISE NOTICE '%', {says}; END $$"
    db.put_sql(name, [notice, AT_THE_GATE, notice.replace("NOTICE ", "")])
    with gate(db):
        firing = db.fire(name)
        wait_for(
            lambda: "statement 2 of 3\nNOTICE" in (getattr(db.firing(firing), "detail", "") or "")
        )
        assert r"NOTICE: \x1b[2J" in scheduler(db, "show", name).stdout
    assert db.outcome(firing).error.startswith("statement 3 of 3: P0001: \033[2J")
    for command in ("status", "history", "check", "pause"):
        printed = in_terminal(db, command, "日*", columns=70, NO_COLOR=1)
        assert "日本語" in printed and not re.search("[\033\007\r\u202e]", printed)
        if command in ("status", "history"):
            for line in printed.split("\n"):
                assert len(line) + sum(unicodedata.east_asian_width(c) == "W" for c in line) <= 70
