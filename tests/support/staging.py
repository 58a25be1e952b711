"""What the tests of the rules share: a daemon for a whole module, and ways to stage time."""

from contextlib import closing, contextmanager
from datetime import timedelta

from sql import connect
from tests.support.database import Database
from tests.support.servers import Daemon, wait_for

# Blocks for as long as the test holds `gate(db)`.
AT_THE_GATE = "SELECT pg_advisory_xact_lock_shared(1)"


@contextmanager
def served(postgres, **settings):
    """A new database with a daemon on it, which must outlive the block. It is `db.daemon`."""
    with closing(Database(postgres)) as db, Daemon(db.url, **settings) as db.daemon:
        wait_for(lambda: db.has_daemon(db.daemon))
        yield db
        assert db.daemon.stop() == 0, db.daemon.log
    postgres.admin(f"DROP DATABASE {db.name} WITH (FORCE)")


@contextmanager
def transaction(db):
    """A second connection, in a transaction that commits when the block ends."""
    with connect(db.url, "test") as conn, conn.transaction():
        yield conn


@contextmanager
def gate(db):
    """Shut until the block ends, or until what it gives is called."""
    with connect(db.url, "test") as conn:
        conn.execute("SELECT pg_advisory_lock(1)")
        yield (open_it := lambda: conn.execute("SELECT pg_advisory_unlock_all()"))
        open_it()


def blocked(db):
    """The sessions of this database that wait for a lock."""
    return db.rows(
        "SELECT * FROM pg_stat_activity"
        " WHERE datname = current_database() AND wait_event_type = 'Lock'"
    )


def now(db):
    return db.value("SELECT clock_timestamp()")


def soon(db, seconds=2):
    """A whole second to come, and the schedule that names it."""
    instant = now(db).replace(microsecond=0) + timedelta(seconds=seconds)
    return instant, f"@at {instant.isoformat()}"


def backdate(db, name, interval):
    """As if the job had been defined that long ago, with no daemon since."""
    db.rows(
        "UPDATE scheduler.job SET planned_from = now() - %s::interval WHERE name = %s",
        *(interval, name),
    )


def put_unchecked(db, name, schedule):
    """A job whose schedule put_job refuses, as an earlier release stored it or as time left it."""
    with db.conn.transaction():
        db.put_sql(name, "SELECT 1")
        db.rows("UPDATE scheduler.job SET schedule = %s WHERE name = %s", schedule, name)


def first_outcome(db, name):
    """The record of the job's first firing, once it is over."""
    return wait_for(
        lambda: next((f for f in db.firings(name)[:1] if f.status != "running"), None),
        what=f"a firing of {name}",
    )


def until_state(db, name, state):
    return wait_for(
        lambda: (status := db.status(name)).state == state and status, what=f"{name} {state}"
    )


def prompt(db):
    """Returns once the daemon has had a turn at all that is due by now."""
    assert db.once("no_such_action", {}, name="prompt").status == "failed"


@contextmanager
def rows_read(conn, tables="%"):
    """A transaction. Yields a function for how many rows it has read of the tables LIKE that."""
    so_far = """SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables
                WHERE schemaname || '.' || relname LIKE %s"""

    def total():
        return conn.execute(so_far, [tables]).fetchone()[0]

    with conn.transaction():
        before = total()
        yield lambda: total() - before


def long_history(db, name, firings):
    """Gives the job so many more successes, and the planner its statistics."""
    db.rows(
        """INSERT INTO scheduler.finished (id, scheduled_for, started_at, ended_at, job_version,
                                          manual, job_name, tenant_id, action, daemon, status)
           SELECT nextval('scheduler.firing_id'), now(), now(), now(), version, false, name,
                  tenant_id, action, 'd', 'succeeded'
           FROM scheduler.job, generate_series(1, %s) WHERE name = %s""",
        *(firings, name),
    )
    db.rows("ANALYZE scheduler.finished")
