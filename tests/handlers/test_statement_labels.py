"""A statement knows its firing, and no other."""

from contextlib import ExitStack, closing
from datetime import datetime

import pytest

from tests.faults.harm import PgBouncer
from tests.support.database import Database
from tests.support.proxy import Proxy
from tests.support.roles import tenant_with_role
from tests.support.staging import first_outcome, soon

SEEN = """CREATE TABLE seen (id bigint, name text, instant text, application text, state text);
    GRANT ALL ON seen TO PUBLIC"""
TELL = """INSERT INTO public.seen SELECT
    current_setting('scheduler.firing_id')::bigint, current_setting('scheduler.job_name'),
    current_setting('scheduler.scheduled_for'), current_setting('application_name'),
    concat_ws(' ', current_user = session_user, to_regclass('pg_temp.leaked'),
        (SELECT count(*) FROM pg_prepared_statements), (SELECT count(*) FROM pg_cursors),
        (SELECT count(*) FROM pg_listening_channels()), current_setting('work_mem'), 'é',
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1),
        current_setting('client_connection_check_interval'),
        nullif(current_setting('scheduler.report', true), ''))"""
MESS = """CREATE TEMP TABLE leaked (); PREPARE p AS SELECT 1; DECLARE c CURSOR WITH HOLD FOR SELECT;
    LISTEN x; SELECT pg_advisory_lock(7); SET work_mem = '77MB'; SET search_path = '';
    SET scheduler.job_name = 'x'; SET scheduler.report = 'x'; SET application_name = 'x';
    SET client_encoding = 'LATIN1'; SET standard_conforming_strings = off;
    SET default_transaction_read_only = on; SET ROLE pg_monitor"""
NAMES = ["loop", "x keys", "'; \\ %s %(job_name)s $1 --", "café 🕑", "n" * 200]


def fire_all(db):
    return [
        db.outcome(row.fire) for row in db.rows("SELECT scheduler.fire(name) FROM scheduler.jobs")
    ]


@pytest.mark.parametrize("way", ["direct", "pooled", "tenant"])
def test_each_of_a_burst_sees_its_own_firing_and_nothing_of_the_one_before(db, start, way):
    db.rows(SEEN)
    role = tenant_with_role(db, "a") if way == "tenant" else db.name
    db.postgres.admin(f"GRANT pg_monitor TO {role}")
    for name in [*NAMES, *(f"job{n}" for n in range(150))]:
        db.put_sql(f"a/{name}"[:200] if way == "tenant" else name, [TELL, MESS])
    with ExitStack() as stack:
        url = way == "pooled" and stack.enter_context(PgBouncer(db, pool_mode="session")).url
        start(db, url, SCHEDULER_WORKERS=1)
        records = fire_all(db)
    last_tags = {(record.status, record.detail.splitlines()[0]) for record in records}
    assert last_tags == {("succeeded", "SET")}
    seen = {row.id: row for row in db.rows("TABLE seen")}
    for record in records:
        row = seen[record.id]
        assert row.name == record.job_name
        assert datetime.fromisoformat(row.instant) == record.scheduled_for
        assert (
            row.application
            == f"scheduler: {record.job_name}".encode("ascii", "replace")[:63].decode()
        )
        assert row.state == "t 0 0 0 4MB é 0 1s"


def test_in_a_burst_the_label_travels_with_the_reset(db, start):
    db.postgres.admin(f"ALTER ROLE {db.name} SET log_statement = 'all'")
    for n in range(300):
        db.put_sql(f"job{n}", "VALUES ('of a burst')")
    start(db, SCHEDULER_WORKERS=1)
    log = db.postgres.dir / "log"
    before = log.stat().st_size
    assert {record.status for record in fire_all(db)} == {"succeeded"}
    logged = log.read_bytes()[before:].decode()
    assert logged.count("statement: VALUES ('of a burst')\n") == 300
    assert 0 < logged.count("statement: SELECT pg_catalog.set_config('scheduler.firing_id'") < 300


def test_a_report_is_told_as_json(db, start):
    db.rows(SEEN)
    report = {"text": "'; é \\ %s", "more": 0}
    start(db, first=f"import handlers; handlers.Firing.report = {report}", SCHEDULER_WORKERS=1)
    for n in range(20):
        db.put_sql(f"job{n}", "INSERT INTO seen (state) SELECT current_setting('scheduler.report')")
    fire_all(db)
    assert [row.state for row in db.rows("SELECT state::jsonb FROM seen")] == [report] * 20


def test_an_occurrence_is_told_in_utc(db, start):
    db.rows(SEEN)
    start(db)
    instant, schedule = soon(db)
    db.put_sql("job", ["VACUUM seen", TELL], schedule, timezone="Asia/Tokyo")
    assert first_outcome(db, "job").status == "succeeded"
    told = db.value("SELECT instant FROM seen")
    assert told.endswith("+00:00") and datetime.fromisoformat(told) == instant


def test_no_name_makes_its_session_pass_for_the_daemons_own(db, start):
    start(db)
    payload = {
        "statement": "DELETE FROM scheduler.job WHERE false",
        "settings": {"search_path": "pg_catalog, pg_temp"},
    }
    for name in ("loop", "x queue", "x" * 47 + " keys and more"):
        assert "is refused" in db.once("execute_sql", payload, name=name).error


def test_a_name_that_the_database_cannot_hold_fails_nothing(db, start):
    tenant_with_role(db, "a")
    start(db)
    with closing(Database(db.postgres, "ENCODING LATIN1 TEMPLATE template0", False)) as other:
        other.rows(SEEN)
        for name in ("café", "tick ✓", "a/tick ✓"):
            record = db.once("execute_sql", {"statement": TELL, "database": other.name}, name=name)
            assert record.status == "succeeded", record.error
        names = [row.name for row in other.rows("TABLE seen ORDER BY id")]
    assert names == ["café", "tick ?", "a/tick ?"]


def test_a_statement_is_not_sent_unless_its_session_is_labelled(db, start):
    db.rows(SEEN)
    db.put_sql("job", "INSERT INTO seen DEFAULT VALUES")
    with Proxy(db.postgres.port) as proxy:
        start(db, proxy.url(db.url))
        trap = proxy.trap(b"scheduler.job_name", answer=True)
        firing = db.fire("job")
        assert trap.caught.wait(30)
        trap.cut()
        record = db.outcome(firing)
    assert record.status == "failed" and record.error.startswith("never sent")
    assert not db.rows("TABLE seen")
