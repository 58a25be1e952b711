"""Which changes reach which alert, with the daemons' transactions staged by hand."""

import json
import random
import re
from contextlib import ExitStack, closing
from fnmatch import fnmatchcase
from itertools import count, cycle, islice, pairwise

import psycopg
import pytest

from jobs.payload import dumps
from jobs.reports import News, report_of
from sql import connect
from tests.sql.test_trouble import COLUMNS, claim, finish
from tests.support.database import Database
from tests.support.staging import rows_read, transaction
from tests.support.tenants import log_in, new_role, put_tenant

TABLES = ("alert_outcome", "alert_overrun", "alert_changes")
ids = count(1000)


def put_alert(db, name="alert", pattern=""):
    """As a daemon has planned it."""
    db.put(name, "any", {}, f"@trouble {pattern}")
    db.rows("UPDATE scheduler.job SET pending = false WHERE name = %s", name)


def record(db, jobs, status, error=None):
    """One finished firing of each job that is LIKE `jobs`, in one statement."""
    first = next(ids) * 100_000
    db.rows(
        f"INSERT INTO scheduler.finished ({COLUMNS}, tenant_id, ended_at, status, error)"
        " SELECT %s + row_number() OVER (ORDER BY name), name, now(), now(), 1, false, 'a', 'd',"
        " tenant_id, now(), %s, %s FROM scheduler.job WHERE name LIKE %s",
        *(first, status, error, jobs),
    )


def step(conn, most=500):
    conn.execute("SET scheduler.direct_writes = on; SET lock_timeout = '2s'")
    return conn.execute("SELECT scheduler.gather_changes(%s, '3s', '60s')", [most]).fetchone()[0]


def gather(db):
    step(db.conn)
    while db.rows("TABLE scheduler.alert_outcome LIMIT 1"):
        step(db.conn)


def report(db, alert="alert"):
    """What the alert's next firing delivers."""
    gather(db)
    firing = next(ids) * 100_000
    with db.conn.transaction():
        db.rows(
            f"INSERT INTO scheduler.running ({COLUMNS}, tenant_id) SELECT %s, name, now(), now(),"
            " 1, false, 'a', 'd', tenant_id FROM scheduler.job WHERE name = %s",
            *(firing, alert),
        )
        news = db.value("SELECT news::text FROM scheduler.take_changes(%s, 'd')", alert)
    finish(db.conn, firing, "succeeded")
    return report_of(News(**json.loads(news)))


def told(db, alert="alert"):
    found = report(db, alert)
    changes = sorted(found["troubled"] + found["recovered"], key=lambda c: c["firing_id"])
    return [f"{change['job_name']} {change['status']}" for change in changes]


def stored(db):
    return sum(db.value(f"SELECT count(*) FROM scheduler.{table}") for table in TABLES)


def put_many(db, name, how_many):
    db.rows(
        "SELECT scheduler.put_job(%s || n, '@yearly', 'any') FROM generate_series(1, %s) n",
        *(name, how_many),
    )


def watched_and_running(db, firings):
    """An alert, and job1 with so many firings at work. Their ids count from 1."""
    put_many(db, "job", 1)
    put_alert(db)
    for firing in range(1, firings + 1):
        claim(db, firing, "job1")


def test_a_pattern_means_what_it_means_to_prune(db):
    chance = random.Random(1)

    def text(letters, longest):
        return "".join(chance.choices(letters, k=chance.randint(0, longest)))

    cases = [(text("ab*?[[]]!-^\\.$(B/", 7), text("ab[]!-^\\.B/\xe9", 2)) for _ in range(20_000)]
    # After a range that is empty, fnmatch takes a ! for the start of the set.
    cases = [(pattern, name) for pattern, name in cases if not re.search(r"-.!", pattern)]
    patterns, names = map(list, zip(*cases, strict=True))
    found = db.rows(
        'SELECT name COLLATE "C" ~ scheduler.glob_regex(pattern) AS matches, pattern, name'
        " FROM unnest(%s::text[], %s::text[]) AS c (pattern, name)",
        *(patterns, names),
    )
    assert not [row for row in found if row.matches != fnmatchcase(row.name, row.pattern)]
    assert sum(row.matches for row in found) > 300


def test_only_changes_are_told_and_each_once(db):
    put_many(db, "job", 1)
    record(db, "job1", "failed")
    assert stored(db) == 0
    put_alert(db)
    put_alert(db, "other")
    for status in ("skipped", "succeeded", "succeeded", "failed", "unknown", "succeeded"):
        record(db, "job1", status)
    record(db, "other", "failed")
    assert told(db) == told(db, "other") == ["job1 failed", "job1 succeeded"] * 2
    assert told(db) == [] and stored(db) == 0


def test_a_change_is_judged_after_the_retention_took_the_record_before_it(db):
    put_many(db, "job", 2)
    record(db, "job%", "failed")
    put_alert(db)
    assert told(db) == ["job1 failed", "job2 failed"]
    record(db, "job1", "succeeded")
    record(db, "job2", "skipped")
    db.rows("DELETE FROM scheduler.finished WHERE status = 'failed'")
    assert told(db) == ["job1 succeeded"]


def test_a_new_alert_or_pattern_hears_once_of_the_trouble_that_is_there(db):
    put_tenant(db, "team", {"any": {}})
    put_many(db, "job", 5)
    put_many(db, "team/job", 1)
    put_alert(db, "older")
    record(db, "%job1", "failed", "why")
    record(db, "job2", "failed")
    record(db, "job2", "succeeded")
    record(db, "older", "failed")
    claim(db, 1, "job3")
    db.rows("UPDATE scheduler.running SET status = 'unknown'")
    gather(db)
    record(db, "job1", "skipped")  # neither is judged yet
    record(db, "job4", "failed")
    put_alert(db, pattern="job*")
    put_alert(db, "team/alert")
    assert told(db) == ["job3 unknown", "job1 failed", "job4 failed"]
    assert [c["error"] for c in report(db, "team/alert")["troubled"]] == ["why"]
    put_alert(db)
    assert told(db) == ["team/job1 failed"]
    db.rows("SELECT scheduler.pause('alert'), scheduler.resume('alert')")
    assert told(db) == []


def test_firings_that_end_out_of_order(db):
    watched_and_running(db, firings=4)
    finish(db.conn, 2, "succeeded")
    assert told(db) == []
    finish(db.conn, 1, "failed")
    assert told(db) == ["job1 failed", "job1 succeeded"]
    finish(db.conn, 4, "skipped")
    assert told(db) == ["job1 skipped"]
    finish(db.conn, 3, "succeeded")
    assert told(db) == []


@pytest.mark.parametrize("alert_is_new", [False, True])
def test_a_late_recovery_does_not_take_back_later_trouble(db, alert_is_new):
    put_many(db, "job", 1)
    if not alert_is_new:
        put_alert(db)
    for firing in range(1, 5):
        claim(db, firing, "job1")
    for firing, status in {1: "failed", 3: "succeeded", 4: "failed"}.items():
        finish(db.conn, firing, status)
    put_alert(db)
    assert told(db)[-1] == "job1 failed"
    finish(db.conn, 2, "succeeded")
    assert told(db) == []


def test_trouble_that_was_no_news_still_outweighs_a_late_recovery(db):
    watched_and_running(db, firings=4)
    finish(db.conn, 1, "failed")
    assert told(db) == ["job1 failed"]
    finish(db.conn, 4, "failed")
    assert told(db) == []
    finish(db.conn, 2, "succeeded")
    finish(db.conn, 3, "succeeded")
    assert told(db) == []


@pytest.mark.parametrize(
    ("end", "news"), [("failed", ["job1 failed"]), ("succeeded", ["job1 skipped"])]
)
def test_a_jobs_first_firing_ends_before_the_skip_that_it_caused_is_judged(db, end, news):
    watched_and_running(db, firings=2)
    finish(db.conn, 2, "skipped")
    finish(db.conn, 1, end)
    assert told(db) == news


@pytest.mark.parametrize("judged_between", [False, True])
@pytest.mark.parametrize("order", [(2, 3), (3, 2)])
def test_two_successes_are_one_recovery(db, order, judged_between):
    watched_and_running(db, firings=3)
    finish(db.conn, 1, "failed")
    for firing in order:
        if judged_between:
            gather(db)
        finish(db.conn, firing, "succeeded")
    assert told(db) == ["job1 failed", "job1 succeeded"]


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize(("end", "news"), [("succeeded", ["job1 succeeded"]), ("failed", [])])
def test_an_unknown_outcome_that_becomes_known(db, closed, end, news):
    put_many(db, "job", 1)
    put_alert(db)
    claim(db, 1, "job1")
    db.rows("UPDATE scheduler.running SET status = 'unknown'")
    assert told(db) == ["job1 unknown"]
    finish(db.conn, 1, "unknown" if closed else end)
    db.rows("UPDATE scheduler.finished SET status = %s WHERE id = 1", end)
    assert told(db) == news and stored(db) == 0


@pytest.mark.parametrize("seed", range(4))
def test_the_last_word_on_a_job_is_true_however_daemons_interleave(db, seed):
    chance, running, heard = random.Random(seed), [], []
    put_many(db, "job", 1)
    put_alert(db)
    with ExitStack() as stack:
        daemons = [stack.enter_context(connect(db.url)) for _ in range(3)]
        for daemon in daemons:
            daemon.execute("BEGIN")
        for firing in range(150):
            claim(db, firing, "job1")
            running.append(firing)
            while running and chance.random() < 0.6:
                ending = running.pop(chance.randrange(len(running)))
                finish(chance.choice(daemons), ending, chance.choice(["failed", "succeeded"]))
            chance.choice(daemons).execute("COMMIT; BEGIN")
            if chance.random() < 0.5:
                step(db.conn, most=chance.randint(1, 3))
            if chance.random() < 0.5:
                heard += [change.endswith("failed") for change in told(db)[-1:]]
                troubled = bool(db.rows("TABLE scheduler.troubled_jobs"))
                assert any(heard[-1:]) == troubled
    assert sum(a != b for a, b in pairwise(heard)) > 5


def test_ten_thousand_failures_are_one_small_row_and_a_flapping_job_hides_none(db):
    put_many(db, "job", 10_000)
    put_alert(db)
    for status in ("failed", "succeeded") * 120:
        record(db, "job1", status)
    record(db, "job%", "failed", "\x01" * 8192)
    gather(db)
    assert stored(db) == 1
    found = report(db)
    assert len({change["job_name"] for change in found["troubled"]}) == 100
    assert found["text"].startswith("100 or more jobs had trouble, job job1 recovered\n")
    assert (len(found["recovered"]), found["more"]) == (100, 10_240 - 200)
    assert len(dumps(found).encode()) < 1_000_000 and len(found["text"].encode()) < 64_000


def test_a_tenants_alert_sees_its_own_jobs_by_either_name(db):
    for tenant in ("billing", "other"):
        put_tenant(db, tenant, {"any": {}})
    for prefix in ("billing/load", "billing/bill", "other/load", "load"):
        put_many(db, prefix, 1)
    expected = {
        "billing/all": ("", ["billing/bill1", "billing/load1"]),
        "billing/short": ("b*", ["billing/bill1"]),
        "billing/full": ("billing/load?", ["billing/load1"]),
        "billing/nosy": ("other/*", []),
        "loads": ("*load*", ["billing/load1", "load1", "other/load1"]),
        "case": ("LOAD*", []),
    }
    for alert, (pattern, _) in expected.items():
        put_alert(db, alert, pattern)
    record(db, "%1", "failed")
    for alert, (_, names) in expected.items():
        assert told(db, alert) == [f"{name} failed" for name in names], alert


def test_one_failure_reads_no_other_tenants_alert(db):
    db.rows(
        "SELECT scheduler.put_tenant('t' || n, '{\"any\": {}}'),"
        " scheduler.put_job('t' || n || '/alert', '@trouble', 'any') FROM generate_series(1, 500) n"
    )
    put_many(db, "t7/job", 1)
    db.rows("SET enable_seqscan = off; SET enable_bitmapscan = off")  # as in the loop
    with rows_read(db.conn) as read:
        record(db, "t7/job1", "failed")
        gather(db)
        assert read() < 50
    assert db.rows("SELECT alert FROM scheduler.alert_changes") == [("t7/alert",)]


@pytest.mark.parametrize("later", [["failed", "succeeded"], ["succeeded"], ["failed"]])
def test_a_step_reads_no_more_for_the_backlog_behind_it(db, later):
    put_many(db, "job", 10)
    put_alert(db)
    for status in ["failed", "succeeded", "failed", *islice(cycle(later), 100)]:
        record(db, "job%", status)
    db.rows("SET enable_seqscan = off; SET enable_bitmapscan = off")  # as in the loop
    with rows_read(db.conn) as read:
        step(db.conn, most=30)
        assert read() < 400
    assert db.rows("SELECT troubled, recovered FROM scheduler.alert_changes") == [(20, 10)]


def test_a_members_open_transaction_holds_up_nobody_and_nothing_piles_up(db):
    put_tenant(db, "team", {"any": {}})
    put_many(db, "team/job", 1)
    for alert in ("team/alert", "alert"):
        put_alert(db, alert)
    with log_in(db, new_role(db, "member", "manage", tenant="team")) as member:
        assert member.execute(
            "SELECT state FROM scheduler.job_status ORDER BY name"
        ).fetchone() == ("active",)
        with member.transaction(force_rollback=True):
            member.execute("SELECT scheduler.remove_job('alert')")
            for status in ("failed", "succeeded") * 3:
                record(db, "team/job1", status)
                gather(db)
            assert stored(db) == 2
            assert db.status("alert").next_at and not db.status("team/alert").next_at
    gather(db)
    assert db.status("team/alert").next_at and len(told(db, "team/alert")) == 6


def test_a_daemon_does_not_wait_for_the_one_that_is_judging(db):
    with transaction(db) as other:
        assert step(other) and not step(db.conn)


@pytest.mark.parametrize(
    "change", ["remove_job('alert')", "put_job('alert', '@daily', 'any')"], ids=["removed", "timed"]
)
def test_changes_go_with_their_alert(db, change):
    put_many(db, "job", 1)
    put_alert(db)
    record(db, "job1", "failed")
    gather(db)
    assert stored(db) == 1
    db.rows(f"SELECT scheduler.{change}")
    assert stored(db) == 0


def test_a_removed_job_is_no_news(db):
    put_many(db, "job", 2)
    put_alert(db)
    record(db, "job1", "failed")
    claim(db, 1, "job2")
    db.rows("SELECT scheduler.remove_job(name) FROM scheduler.jobs WHERE name LIKE 'job%'")
    finish(db.conn, 1, "failed")
    assert told(db) == ["job1 failed"]


def test_what_an_alert_may_not_have(db):
    put_tenant(db, "team", {"any": {}})
    for number in [*range(20), 0]:
        put_alert(db, f"team/alert{number}")
    for name, fields, words in (
        ("team/another", {}, "may have 20 @trouble jobs"),
        ("alert", {"spread": "1m"}, "spread: "),
        ("alert", {"remove_when_done": True}, "remove_when_done: "),
    ):
        with pytest.raises(psycopg.errors.InvalidParameterValue, match=words):
            db.put(name, "any", {}, "@trouble", **fields)


@pytest.mark.parametrize("encoding", ["UTF8", "LATIN1", "SQL_ASCII"])
def test_an_error_is_cut_between_letters_and_stays_text(postgres, encoding):
    options = f"ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0"
    with closing(Database(postgres, options)) as db:
        put_many(db, "j\xf6b", 1)
        put_alert(db, pattern="j*")
        record(db, "j%", "failed", "\x1b[2J\r\nBcc: x" + "\xe9" * 600 + "x")
        record(db, "j%", "succeeded")
        record(db, "j%", "failed", "x" + "\xe9" * 600)
        found = report(db)
    assert all(change["error"].endswith("\xe9 [cut]") for change in found["troubled"])
    lines = found["text"].split("\n")
    assert len(lines) == 5 and all(line.isprintable() for line in lines)
