"""How late things happen: a lone job, a change made in SQL, and a steady load."""

import time
from contextlib import ExitStack
from statistics import median

from tests.bench import peers
from tests.bench.testbed import INSERT, WORK, daily_at, peak_megabytes, put, show, sleep_until


def _milliseconds_late(db):
    """Every job here is due on a whole second."""
    late = "SELECT date_part('epoch', at - date_trunc('second', at)) * 1000 FROM effect"
    return [row[0] for row in db.rows(late)]


def _p99(values):
    return sorted(values)[int(len(values) * 0.99)]


def _each_second(testbed):
    with testbed.database() as db, testbed.daemon(db):
        db.put_sql("job", INSERT, "1-59 * * * * *")
        time.sleep(180)
        return _milliseconds_late(db)


def _after_quiet(testbed):
    """Seven daemons, each with a database and an instant of its own."""
    with ExitStack() as stack:
        dbs = [stack.enter_context(testbed.database()) for _ in range(7)]
        for db in dbs:
            stack.enter_context(testbed.daemon(db))
        first = int(time.time()) + 182
        instants = [at for at in range(first, first + 20, 2) if at % 60]
        for db, instant in zip(dbs, instants, strict=False):
            db.put_sql("job", INSERT, daily_at(instant))
        sleep_until(instants[-1])
        late = [late for db in dbs for late in _milliseconds_late(db)]
        assert len(late) == len(dbs)
        return late


def lateness(testbed):
    """Meanwhile pg_cron fires at each :00, which our jobs avoid, in one mode and then the other."""
    ours, theirs = {}, []
    cases = {"each second": _each_second, "after 3 minutes of quiet": _after_quiet}
    for background, (when, measure) in enumerate(cases.items()):
        with peers.pg_cron(testbed, background) as cron:
            cron.rows("SELECT cron.schedule('* * * * *', %s)", INSERT)
            ours[when] = measure(testbed)
            theirs.append(median(_milliseconds_late(cron)))
    figure = f"median {theirs[0]:.1f} ms late; with background workers {theirs[1]:.1f} ms"
    show("pg_cron, a lone statement each minute", figure)
    for when, late in ours.items():
        show(
            f"A lone statement {when}",
            f"median {median(late):.1f} ms late, p99 {_p99(late):.1f} ms (of {len(late)})",
            "pg_cron's median; 20 ms",
            median(late) <= min(theirs) and _p99(late) < 20,
        )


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
