"""How late things happen: a lone job, a change made in SQL, and a steady load."""

import time
from contextlib import ExitStack, closing
from statistics import median

import psycopg

from tests.bench import peers
from tests.bench.testbed import (
    EFFECTS,
    INSERT,
    WORK,
    last_release,
    peak_megabytes,
    put,
    seconds,
    show,
    sleep_until,
)
from tests.faults.harm import ClockedPostgres
from tests.support.database import Database
from tests.support.proxy import Proxy

SERVERS_PER_MODE, MINUTES = 7, 3
TURN = 4  # seconds: pg_cron fires at the start of a server's, and we in the middle


def _milliseconds_late(db):
    """Every job here is due on a whole second."""
    late = "SELECT date_part('epoch', at - date_trunc('second', at)) * 1000 FROM effect"
    return [row[0] for row in db.rows(late)]


def _each_second(testbed, url=None):
    with testbed.database() as db, testbed.daemon(db, url and url(db)):
        db.put_sql("job", INSERT, "* * * * * *")
        time.sleep(30)
        return _milliseconds_late(db)


def _summary(late):
    return f"median {median(late):.1f} ms late, {min(late):.1f} to {max(late):.1f} (of {len(late)})"


def _each_minute(testbed):
    """Ours, and pg_cron's in each mode, from the same servers.

    pg_cron fires only on the minute, so each server's clock is shifted, to give it its own turn.
    """
    ours, theirs = [], {False: [], True: []}
    with ExitStack() as stack:
        jobs = []
        for turn, background in enumerate([*theirs] * SERVERS_PER_MODE):
            server = ClockedPostgres(timezone="UTC")
            server.step(turn * TURN)
            stack.enter_context(server)
            our_db, their_db = (stack.enter_context(closing(Database(server))) for _ in range(2))
            our_db.close()
            stack.enter_context(peers.pg_cron(their_db, background))
            stack.enter_context(testbed.daemon(our_db))
            jobs += (our_db, ours), (their_db, theirs[background])
        for db, late in jobs:
            db.rows(EFFECTS)
            if late is ours:
                db.put_sql("job", INSERT, f"{TURN // 2} * * * * *")
            else:
                db.rows("SELECT cron.schedule('* * * * *', %s)", INSERT)
        time.sleep(MINUTES * 60 + 1)
        for db, late in jobs:
            late += _milliseconds_late(db)
    return ours, theirs


def lateness(testbed):
    ours, theirs = _each_minute(testbed)
    show("pg_cron, a lone statement each minute", _summary(theirs[False]))
    show("The same, with background workers", _summary(theirs[True]))
    best = min(map(median, theirs.values()))
    for when, late in (("minute", ours), ("second", _each_second(testbed))):
        share = median(late) / best
        figure = f"{_summary(late)}: {share:.2f} of pg_cron's"
        show(f"A lone statement each {when}", figure, "0.5; 20 ms", share <= 0.5 and max(late) < 20)


def distance(testbed):
    with Proxy(testbed.postgres.port, delay=0.005) as proxy:

        def far(db):
            return proxy.url(db.url)

        with psycopg.connect(proxy.url(testbed.postgres.url()), autocommit=True) as conn:
            trip = seconds(lambda: conn.execute("SELECT"), 20) * 1000
        away = f"{trip:.1f} ms to the database and back"
        late = _each_second(testbed, far)
        show(f"A lone statement, {away}", _summary(late), "2 trips", median(late) < 2 * trip)
        with last_release() as release:
            before, rate = testbed.against(release, WORK["statements"], far)
        figure = f"{rate:,.0f}/s: {rate / before:.1f} x the last release"
        show(f"Statements, {away}", figure, "2 x", rate >= 2 * before)
        others = {
            "Texts of two statements": ("execute_sql", {"statement": f"{INSERT}; SELECT"}),
            "Notifications": WORK["notifications"],
        }
        for what, kind in others.items():
            show(f"{what}, {away}", f"{testbed.fresh_rate([kind], url=far)[0]:,.0f}/s")


def notice(testbed):
    with testbed.database() as db, testbed.daemon(db):
        added, fired = [], []
        for number in range(20):
            time.sleep(0.2)
            began = time.time()
            db.put_sql(name := f"job-{number}", INSERT)
            while db.status(name).state == "pending":
                time.sleep(0.0005)
            added.append((time.time() - began) * 1000)
            time.sleep(0.2)
            began = time.time()
            db.outcome(db.fire(name))
            fired.append((testbed.effects(db)[1] - began) * 1000)
    for what, took in (("added in SQL is planned", added), ("fired in SQL takes effect", fired)):
        figure = f"median {median(took):.1f} ms, worst {max(took):.1f} ms (of {len(took)})"
        show(f"A job {what}", figure, "50 ms", max(took) < 50)


def sustained(testbed):
    """Nine notifications to one statement, each job every second, with a minute's retention."""
    jobs, kinds = testbed.jobs // 5, [WORK["notifications"]] * 9 + [WORK["statements"]]
    sample = """
        SELECT count(*) / 30 AS rate,
               date_part('epoch', percentile_disc(0.99) WITHIN GROUP (
                   ORDER BY started_at - scheduled_for)) * 1000 AS late,
               (SELECT sum(pg_total_relation_size(oid))::float8 / 2^20 FROM pg_class
                WHERE relnamespace = 'scheduler'::regnamespace AND relkind = 'r') AS size
        FROM scheduler.firings
        WHERE status = 'succeeded'
          AND scheduled_for BETWEEN now() - interval '32 s' AND now() - interval '2 s'"""
    with testbed.database() as db, testbed.daemon(db, SCHEDULER_RETENTION="1m") as daemon:
        put(db, kinds, [("* * * * * *", "UTC")], jobs)
        began, minutes = int(time.time()), []
        for minute in range(1, 11):
            sleep_until(began + minute * 60 + 0.6)
            minutes.append((*db.rows(sample)[0], peak_megabytes(daemon)))
    rates, late, sizes, memory = zip(*minutes, strict=True)
    what = f"{jobs:,} firings/s for ten minutes"
    show(f"{what}: fewest that succeeded", f"{min(rates):,}/s", f"{jobs:,}/s", min(rates) >= jobs)
    for name, values in (("p99 lateness, ms", late), ("tables, MB", sizes), ("daemon, MB", memory)):
        figure = " ".join(f"{value:.0f}" for value in values)
        level = median(values[7:]) <= 1.1 * max(values[3:6])
        show(f"{what}: {name}, each minute", figure, "levels off", level)
