"""The timeline of a large installation whose history fills the usual retention."""

import tempfile
from functools import partial
from pathlib import Path

from psycopg.conninfo import make_conninfo

from tests.bench.scale import grow
from tests.bench.tenants import IN_TENANTS, JOBS_EACH, make_tenants
from tests.bench.testbed import seconds, show
from tests.support.command import scheduler, scheduler_json
from tests.support.tenants import new_role

DAYS = 30
# One job in a hundred takes up to ten minutes, and one firing in 997 five times its usual time.
TOOK = (
    "CASE WHEN n %% 100 = 0 THEN 1 + n %% 599 ELSE 0.005 + n %% 50 / 100.0 END"
    " * CASE WHEN i %% 997 = 0 THEN 5 ELSE 1 END"
)
# Each job comes once a day, at one of 1,440 times.
DAILY = """
UPDATE scheduler.job
SET (schedule, next_at) = (
    SELECT to_char(at AT TIME ZONE 'UTC', 'MI HH24 * * *'), at
    FROM (SELECT date_trunc('minute', now())
                 + (5 + abs(hashtext(name)) % 1440) * interval '1 minute' AS at) soon)"""
PERIODS = {
    "an old hour": ("--since 481h --until 480h", 0.5),
    "the last hour": ("--since 1h", 0.5),
    "an old day": ("--since 21d --until 20d", 1),
    "the last day": ("", 1),
}


def fill(db, tenants):
    make_tenants(db, tenants)
    grow(db, tenants * JOBS_EACH, tenants * 500, IN_TENANTS, DAYS, TOOK)
    db.rows(DAILY)
    db.rows("VACUUM ANALYZE scheduler.job")


def periods(testbed):
    with testbed.database() as db, tempfile.TemporaryDirectory() as folder:
        fill(db, testbed.jobs)
        stored = f"{testbed.jobs * JOBS_EACH:,} jobs and {testbed.jobs * 500:,} firings"
        _time_each(db.url, f"with {stored}")
        file = Path(folder, "timeline.html")
        took = seconds(partial(scheduler, db, "timeline", "--html", file), 3)
        size = file.stat().st_size
        figure = f"{took:.2f} s, {size / 1000:.0f} kB"
        show("The page of the last day", figure, "1 s, 1 MB", took < 1 and size < 1e6)
        member = make_conninfo(db.url, user=new_role(db, "member", "read", tenant="t7"))
        seen = [job["name"] for job in scheduler_json(member, "timeline")["jobs"]]
        assert sorted(seen) == [f"t7/job-{n}" for n in range(7 * JOBS_EACH, 8 * JOBS_EACH)]
        _time_each(db.url, "once a tenant has a member")
        _time_each(member, "as that member")


def _time_each(url, how):
    for period, (options, target) in PERIODS.items():
        took = seconds(partial(scheduler, url, "timeline", *options.split()), 3)
        show(f"`timeline` of {period}, {how}", f"{took:.2f} s", f"{target} s", took < target)
