"""Jobs whose effects can be counted, and ways to see what the daemons are doing."""

from contextlib import contextmanager
from time import monotonic

from tests.support.database import NEVER
from tests.support.servers import wait_for

SECONDLY = "@every 1s"
SHORT = 3  # seconds of silence, in place of 15


def counting(db, name, schedule=NEVER, then="", **fields):
    """A job that leaves one row each time its statement commits."""
    db.rows("CREATE TABLE IF NOT EXISTS effect (job text)")
    db.put_sql(name, f"INSERT INTO effect VALUES ('{name}'); {then}", schedule, **fields)
    wait_for(lambda: db.status(name).state != "pending" or not daemons(db))


def effects(db, name):
    return db.value("SELECT count(*) FROM effect WHERE job = %s", name)


def daemons(db):
    return db.rows("SELECT * FROM scheduler.daemons WHERE alive")


def id_of(db, daemon):
    return db.value("SELECT id FROM scheduler.daemons WHERE pid = %s", daemon.process.pid)


def succeeds(db, name, times=1):
    """Wait for that many more successes, and return the last."""
    wanted = len(db.firings(name, "succeeded")) + times
    more = wait_for(lambda: db.firings(name, "succeeded")[wanted - 1 :], what=f"{name} to succeed")
    return more[0]


def statuses(db, name):
    return {firing.status for firing in db.firings(name)}


def sessions(db, condition="true"):
    """How many connections the daemons have."""
    return db.postgres.admin(
        "SELECT count(*) FROM pg_stat_activity"
        f" WHERE usename = '{db.name}' AND application_name <> 'test' AND {condition}"
    )[0][0]


def sleepers(db):
    return sessions(db, "wait_event = 'PgSleep'")


def at_gate(db):
    return sessions(db, "wait_event = 'advisory'")


def settle(db):
    """Stop the schedules, and wait until every record is closed."""
    db.rows("SELECT scheduler.freeze()")
    wait_for(lambda: not db.value("SELECT running FROM scheduler.overview"), what="all to end")


def assert_true_records(db):
    """No occurrence has two records, and each counting job has the effects that its records say."""
    settle(db)
    assert not db.rows(
        "SELECT job_name, scheduled_for FROM scheduler.firings WHERE NOT manual"
        " GROUP BY 1, 2 HAVING count(*) > 1"
    )
    jobs = db.rows(
        "SELECT name, (SELECT count(*) FROM effect WHERE job = name) AS effects,"
        "       count(*) FILTER (WHERE status = 'succeeded') AS sure,"
        "       count(*) FILTER (WHERE status = 'unknown') AS unsure"
        " FROM scheduler.jobs LEFT JOIN scheduler.firings ON job_name = name"
        " WHERE payload->>'statement' LIKE 'INSERT INTO effect%' GROUP BY name"
    )
    assert jobs
    assert not [job for job in jobs if not job.sure <= job.effects <= job.sure + job.unsure]


@contextmanager
def timed(what):
    """Tests assert no speed; `pytest -s` shows it."""
    began = monotonic()
    yield
    print(f"measured: {what}: {monotonic() - began:.2f} s")
