"""In a burst one thread serves many statements. Each still has its own fate."""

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
