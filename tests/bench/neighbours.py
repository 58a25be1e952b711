"""A job that is due each second, beside slow statements and inside large bursts."""

import time

from tests.bench.testbed import INSERT, WORK, daily_at, planned, put, settled, show, sleep_until
from tests.support.tenants import put_tenant

ALLOW = {"nats_publish": {"subjects": ["bench.>"]}}
LATE = """SELECT date_part('epoch', started_at - scheduled_for) * 1000 FROM scheduler.firings
          WHERE job_name LIKE '%%tick' AND status = 'succeeded'
            AND scheduled_for BETWEEN to_timestamp(%s) AND to_timestamp(%s)"""


def _beside(testbed, jobs, kind, ticks_kind, tenants=False):
    """How many occurrences it had while the others were at work, and how late it fired for each."""
    with testbed.database() as db, testbed.daemon(db):
        if tenants:
            put_tenant(db, "crowd", ALLOW, max_jobs=jobs)
            put_tenant(db, "other", ALLOW)
        due = int(time.time() + jobs / 2500) + 3
        put(db, [kind], [(daily_at(due), "UTC")], jobs, "'crowd/' || n")
        planned(db)
        db.put("other/tick", *ticks_kind, "@every 1s")
        assert time.time() < due - 1
        sleep_until(due + 1)
        waiting = "SELECT FROM scheduler.job WHERE action = %s AND line = '' AND next_at < now()"
        while db.rows(f"{waiting} LIMIT 1", kind[0]):
            time.sleep(0.25)
        until = int(time.time())
        sleep_until(until + 0.9)
        db.rows("SELECT scheduler.freeze()")
        settled(db)
        return until - due + 1, [row[0] for row in db.rows(LATE, due, until)]


def frequent_job(testbed):
    slow = "execute_sql", {"statement": "SELECT pg_sleep(12)"}
    seconds, late = _beside(testbed, 100, slow, ("execute_sql", {"statement": INSERT}))
    prompt = sum(each < 100 for each in late)
    figure = f"{prompt} of {seconds} under 100 ms late; worst {max(late, default=0):.0f} ms"
    what = "A one-second statement, while 100 statements of 12 s are due"
    show(what, figure, "95%", prompt >= 0.95 * seconds)

    jobs = testbed.jobs * 10
    for work, tenants in (*((work, False) for work in WORK), ("notifications", True)):
        seconds, late = _beside(testbed, jobs, WORK[work], WORK[work], tenants)
        what = f"A one-second job among {jobs:,} {work}" + (" of another tenant" if tenants else "")
        figure = f"{len(late)} of {seconds} fired; worst {max(late, default=0):.0f} ms late"
        show(what, figure, "90%", len(late) >= 0.9 * seconds)
