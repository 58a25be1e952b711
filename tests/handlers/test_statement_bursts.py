"""In a burst one thread serves many statements. Each still has its own fate."""

import pytest

from tests.support.servers import wait_for
from tests.support.staging import soon

QUICK = 400
INSERT = "INSERT INTO effect SELECT current_setting('scheduler.job_name')"
# Each with its timeout, and the status and the start of the error that it must get.
ODD = [
    ("SELECT pg_sleep(600)", 0.5, "failed", "cancelled by timeout"),
    ("SELECT generate_series(1, 10000000000)", 0.5, "failed", "cancelled by timeout"),
    ("COPY (SELECT generate_series(1, 10000000000)) TO STDOUT", 0.5, "failed", "cancelled by"),
    ("DO 'BEGIN LOOP RAISE NOTICE ''x''; END LOOP; END'", 0.5, ("failed", "unknown"), "cancelled"),
    ("SELECT pg_terminate_backend(pg_backend_pid())", None, "unknown", "the connection was lost"),
    ("SELECT 1 / 0", None, "failed", "22012"),
    ("BEGIN", None, "failed", "it left a transaction open"),
    ("COPY effect FROM STDIN", None, "succeeded", ""),
    ("SELECT pg_sleep(0.2)", None, "succeeded", ""),
    (f"SELECT length('{'x' * 900_000}')", None, "succeeded", ""),
]


def test_odd_statements_among_quick_ones(db, start):
    db.rows("CREATE TABLE effect (job text)")
    start(db, SCHEDULER_WORKERS=8)
    with db.conn.transaction():
        _, at = soon(db, 5)
        for n in range(QUICK):
            db.put_sql(f"{n}", INSERT, at)
            turn, rest = divmod(n, QUICK // len(ODD))
            if rest == 20:
                statement, timeout, *_ = ODD[turn]
                db.put_sql(f"odd-{turn}", statement, at, timeout=timeout)
    ended = "SELECT count(*) FROM scheduler.firings WHERE status <> 'running'"
    wait_for(lambda: db.value(ended) == QUICK + len(ODD), 120)
    assert sorted(int(row.job) for row in db.rows("TABLE effect")) == list(range(QUICK))
    for turn, (_, _, statuses, error) in enumerate(ODD):
        (record,) = db.firings(f"odd-{turn}")
        assert record.status in statuses and (record.error or "").startswith(error), record


# A burst's plain statements travel with their label and the reset, and hear of their commit apart.

COPIES = 40
NOTED = "INSERT INTO effect SELECT current_setting('scheduler.firing_id')::bigint"
IN_ONE_TRIP = "now() < statement_timestamp()"  # its transaction has begun with the label
AT_COMMIT = """
CREATE FUNCTION at_commit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {}; RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON effect INITIALLY DEFERRED
FOR EACH ROW WHEN (new.id % 4 = 0) EXECUTE FUNCTION at_commit()"""


def burst(db, start, statement, **fields):
    """The records of copies of a job, which two workers take one after another."""
    with db.conn.transaction():
        for n in range(COPIES):
            db.put_sql(f"{n}", statement, **fields)
    start(db, SCHEDULER_WORKERS=2)
    with db.conn.transaction():
        firings = [db.fire(f"{n}") for n in range(COPIES)]
    return [db.outcome(firing) for firing in firings]


@pytest.fixture
def effect(db):
    db.rows(f"CREATE TABLE effect (id bigint, in_one_trip boolean DEFAULT {IN_ONE_TRIP})")
    return lambda: [row.id for row in db.rows("SELECT id FROM effect ORDER BY id")]


@pytest.mark.parametrize(
    ("statement", "in_one_trip"),
    [
        (NOTED, True),
        (f"\n with noted as ({NOTED}) SELECT generate_series(1, 1000) ; ", True),
        (f"{NOTED}; SELECT 1", False),
        (f"DO $$ BEGIN {NOTED}; COMMIT; END $$", False),
    ],
)
def test_each_is_told_of_its_own_firing(db, start, effect, statement, in_one_trip):
    records = burst(db, start, statement)
    assert {record.status for record in records} == {"succeeded"}
    assert effect() == [record.id for record in records]
    assert db.value("SELECT bool_or(in_one_trip) FROM effect") is in_one_trip


@pytest.mark.parametrize(
    ("at_commit", "timeout", "statuses", "error"),
    [
        ("PERFORM 1 / 0", None, {"failed"}, "22012"),
        ("PERFORM pg_terminate_backend(pg_backend_pid())", None, {"unknown"}, "the connection"),
        ("PERFORM pg_sleep(600)", 0.3, {"failed", "unknown"}, "cancelled by timeout"),
    ],
)
def test_a_tag_proves_no_commit(db, start, effect, at_commit, timeout, statuses, error):
    db.rows(AT_COMMIT.format(at_commit))
    records = burst(db, start, NOTED, timeout=timeout)
    assert effect() == [record.id for record in records if record.status == "succeeded"]
    for record in records:
        if record.id % 4 == 0:
            assert record.status in statuses and record.error.startswith(error), record
            assert record.status != "failed" or not record.detail
    assert db.value("SELECT bool_or(in_one_trip) FROM effect")


@pytest.mark.parametrize("then", ["NULL", "PERFORM 1 / (id % 2)"])
def test_nothing_of_one_reaches_the_next(db, start, effect, then):
    db.rows(
        f"""CREATE FUNCTION litter() RETURNS void LANGUAGE plpgsql AS $$
        DECLARE id bigint := current_setting('scheduler.firing_id');
        BEGIN
            ASSERT current_setting('work_mem') <> '77MB' AND NOT EXISTS (
                SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid());
            CREATE TEMP TABLE litter ();
            PREPARE litter AS SELECT;
            PERFORM pg_advisory_lock(id);
            RAISE WARNING 'of %', id;
            {NOTED};
            SET work_mem = '77MB';
            SET search_path = '';
            SET client_encoding = 'SJIS';
            {then};
        END $$"""
    )
    for record in burst(db, start, "SELECT litter() AS é"):
        fails = then != "NULL" and record.id % 2 == 0
        assert record.status == ("failed" if fails else "succeeded"), record
        assert not fails or record.error.startswith("22012"), record
        assert record.warnings == 1 and f"of {record.id}" in record.detail
    assert db.value("SELECT bool_or(in_one_trip) FROM effect")


def test_a_stray_parameter_is_named_as_it_is_alone(db, start):
    errors = {record.error.partition("\n")[0] for record in burst(db, start, "SELECT $1")}
    assert errors == {"42P02: there is no parameter $1"}


def test_a_timeout_that_one_leaves_behind_fails_no_other(db, start):
    """It runs out while the reset drops the tables, and now and then just as that ends."""
    db.rows(
        """CREATE FUNCTION litter() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
            FOR n IN 1..20 LOOP EXECUTE format('CREATE TEMP TABLE t%s (a text)', n); END LOOP;
            SET statement_timeout = 1;
        END $$"""
    )
    records = burst(db, start, "SELECT litter()")
    assert [record.error for record in records] == [None] * COPIES
