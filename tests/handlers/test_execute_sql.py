"""execute_sql: the statement goes unchanged, and its record tells what the server did."""

import re
from pathlib import Path

import pytest

from handlers import registry
from jobs.errors import BadInput
from tests.support.servers import wait_for
from tests.support.staging import AT_THE_GATE, blocked, gate, served


@pytest.fixture(scope="module")
def shared(postgres):
    """With one worker, so that each firing gets the connection of the one before."""
    with served(postgres, SCHEDULER_WORKERS=1) as db:
        yield db


@pytest.fixture
def live(shared):
    shared.rows("DROP TABLE IF EXISTS t; CREATE TABLE t (v text UNIQUE)")
    return shared


def run(db, statement, timeout=None, **payload):
    return db.once("execute_sql", {"statement": statement, **payload}, timeout=timeout)


def values(db):
    return [row.v for row in db.rows("TABLE t ORDER BY v")]


def do(body):
    return f"DO $$ BEGIN {body}; END $$"


@pytest.mark.parametrize(
    ("statement", "detail", "stored"),
    [
        ("VACUUM ANALYZE t", "VACUUM", []),
        ("CREATE INDEX CONCURRENTLY ON t (v)", "CREATE INDEX", []),
        ("INSERT INTO t VALUES ('a'); UPDATE t SET v = 'b';", "UPDATE 1", ["b"]),
        ("BEGIN; INSERT INTO t VALUES ('a'); COMMIT", "COMMIT", ["a"]),
        (r"INSERT INTO t VALUES ('%s %% $1 \ é🕑')", "INSERT 0 1", [r"%s %% $1 \ é🕑"]),
        ("COPY (INSERT INTO t VALUES ('a') RETURNING v) TO STDOUT", "COPY 1", ["a"]),
        ("COPY t FROM STDIN", "COPY 0", []),
        ("SELECT generate_series(1, 3)", "SELECT 3", []),
        ("-- nothing", None, []),
        (["-- nothing", ";"], None, []),
        (["VACUUM t"], "VACUUM", []),
    ],
)
def test_it_behaves_as_with_psql(live, statement, detail, stored):
    record = run(live, statement)
    assert (record.status, record.error, record.detail) == ("succeeded", None, detail)
    assert values(live) == stored


def untimed(record):
    return re.sub(r" after \d+\.\d{3}s$", "", record.detail, flags=re.MULTILINE).split("\n")


@pytest.mark.parametrize(
    ("statements", "tags"),
    [
        (["INSERT INTO t VALUES ('a')", "VACUUM t"], ["INSERT 0 1", "VACUUM"]),
        (
            ["CREATE TEMP TABLE x AS SELECT 'a'", "INSERT INTO t TABLE x"],
            ["SELECT 1", "INSERT 0 1"],
        ),
        (["BEGIN", "INSERT INTO t VALUES ('a')", "COMMIT"], ["BEGIN", "INSERT 0 1", "COMMIT"]),
        (
            ["SELECT; INSERT INTO t VALUES ('a')", ";", "TABLE t"],
            ["INSERT 0 1", "empty", "SELECT 1"],
        ),
    ],
)
def test_a_list_has_its_last_tag_and_then_each_items(live, statements, tags):
    record = run(live, statements)
    assert (record.status, record.error, values(live)) == ("succeeded", None, ["a"])
    assert untimed(record) == [tags[-1], *(f"statement {n}: {t}" for n, t in enumerate(tags, 1))]


def test_an_error_names_its_item(live):
    record = run(live, ["VACUUM t", "SELECT 1/0", "SELECT 1"])
    assert record.error.startswith("statement 2 of 3: 22012: division by zero")
    assert untimed(record) == ["VACUUM", "statement 1: VACUUM", "statement 2: error"]
    record = run(live, ["SELECT pg_terminate_backend(pg_backend_pid())", "SELECT 1"])
    assert (record.status, untimed(record)) == ("unknown", ["statement 1: error"])
    assert record.error.startswith("statement 1 of 2: the connection was lost")
    assert run(live, ["BEGIN", "SELECT 1"]).error.startswith("it left a transaction open")


def test_a_long_list_keeps_its_slowest_items_and_still_its_notices(live):
    statements = ["SELECT 1"] * 500
    statements[76] = "SELECT pg_sleep(1)"
    statements[-1] = do("FOR n IN 1..10 LOOP RAISE NOTICE '% %', n, repeat('é', 9000); END LOOP")
    record = run(live, statements)
    assert untimed(record)[:2] == ["DO", "500 statements; these are the slowest and the last"]
    times = dict(re.findall(r"^statement (\d+): .* after (.*)s$", record.detail, re.MULTILINE))
    assert len(times) == 30 and "500" in times and list(times) == sorted(times, key=int)
    assert 1 <= float(times["77"]) <= (record.ended_at - record.started_at).total_seconds()
    assert re.findall(r"^NOTICE: (\d+) ", record.detail, re.MULTILINE)[-1] == "10"


def test_the_server_gets_the_very_text_from_the_daemons_own_role(live):
    statement = " /* ✓ */ INSERT INTO t\r\n\tVALUES (current_query()), (current_user) ; -- end "
    run(live, statement)
    assert values(live) == [statement, live.name]
    assert run(live, "TABLE pg_authid").error.startswith("42501: permission denied")


@pytest.mark.parametrize(
    ("statement", "error", "stored"),
    [
        ("INSERT INTO t VALUES ('a'); SELECT 1/0", "22012", []),
        (["INSERT INTO t VALUES ('a')", "SELEC", "INSERT INTO t VALUES ('b')"], "42601", ["a"]),
        ("SELECT 1 / (1000 - n) FROM generate_series(1, 1000) n", "22012", []),
        ("COPY (SELECT 1 / (9999 - n) FROM generate_series(1, 9999) n) TO STDOUT", "22012", []),
        ("BEGIN; INSERT INTO t VALUES ('a')", "transaction open", []),
        ("BEGIN; INSERT INTO t VALUES ('a'); SELECT 1/0", "22012", []),
        ("BEGIN; INSERT INTO t VALUES ('a'); COMMIT; SELECT 1/0", "22012", ["a"]),
        (
            "CREATE TEMP TABLE d (n int UNIQUE INITIALLY DEFERRED); INSERT INTO d VALUES (1), (1)",
            "23505",
            [],
        ),
    ],
)
def test_a_failure_keeps_only_what_was_committed_before_it(live, statement, error, stored):
    record = run(live, statement)
    assert record.status == "failed" and error in record.error
    assert ("had committed" in record.error) == bool(stored)
    assert run(live, "COMMIT").status == "succeeded"
    assert values(live) == stored


def test_a_procedure_may_commit_even_with_settings(live):
    live.rows(
        "CREATE OR REPLACE PROCEDURE p() LANGUAGE plpgsql AS $$ BEGIN"
        " INSERT INTO t VALUES ('kept'); COMMIT; INSERT INTO t VALUES ('lost'); RAISE 'no'; END $$"
    )
    assert run(live, "CALL p()", settings={"lock_timeout": "5s"}).error.startswith("P0001: no")
    assert values(live) == ["kept"]


def test_a_rejection_is_in_the_servers_own_words(live):
    record = run(live, do("RAISE 'naïve' USING ERRCODE = '22023', DETAIL = 'why', HINT = 'how'"))
    assert record.error.splitlines() == [
        "22023: naïve",
        "DETAIL: why",
        "HINT: how",
        "CONTEXT: PL/pgSQL function inline_code_block line 1 at RAISE",
    ]


def test_the_detail_keeps_the_last_notices_and_a_long_error_is_cut(live):
    chatter = "FOR n IN 1..500 LOOP RAISE NOTICE 'step %.', n; END LOOP; RAISE WARNING 'careful'"
    detail = run(live, do(chatter)).detail
    assert detail.startswith("DO\n") and "WARNING: careful" in detail
    assert "NOTICE: step 500." in detail and "step 1." not in detail
    record = run(live, do("RAISE NOTICE '%', repeat('é', 99999); RAISE '%', repeat('é', 99999)"))
    assert 8000 < len(record.error.encode()) <= 8192 and len(record.detail.encode()) <= 8192


@pytest.mark.parametrize("form", ["{}", "COPY ({}) TO STDOUT"])
def test_rows_are_discarded_as_they_stream(live, form):
    record = run(live, form.format("SELECT repeat('x', 10000) FROM generate_series(1, 20000)"))
    assert record.detail.endswith(" 20000")
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{live.daemon.process.pid}/status").read_text())
    assert int(peak[1]) < 120_000  # kB; the rows come to 200 MB


@pytest.mark.parametrize("ending", ["SELECT 1", "SELECT 1/0", "BEGIN"])
def test_nothing_leaks_to_the_next_firing(live, ending):
    live.postgres.admin(f"GRANT pg_monitor TO {live.name}")
    state = """INSERT INTO public.t SELECT concat_ws(' ', pg_backend_pid(), clock_timestamp(), '|',
        current_user, to_regclass('leaked'), (SELECT count(*) FROM pg_prepared_statements),
        (SELECT count(*) FROM pg_cursors), (SELECT count(*) FROM pg_listening_channels()),
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
        (SELECT string_agg(name || '=' || setting, ' ') FROM pg_settings WHERE source = 'session'),
        current_setting('work_mem'), current_setting('lock_timeout'), 'é')"""
    mess = (
        "CREATE TEMP TABLE leaked (); PREPARE p AS SELECT 1; DECLARE c CURSOR WITH HOLD FOR SELECT;"
        " LISTEN x; NOTIFY x; SELECT pg_advisory_lock(7); SET work_mem = '77MB';"
        " SET search_path = ''; SET application_name = 'x'; SET client_encoding = 'LATIN1';"
        " SET default_transaction_read_only = on; SET ROLE pg_monitor"
    )
    run(live, state)
    assert run(live, [mess, ending], settings={"lock_timeout": "7s"}).detail
    run(live, state)
    before, after = (value.split("|")[1] for value in values(live))
    assert before == after


def test_settings_apply_to_the_firing(live):
    settings = {"lock_timeout": "5s", "jit": False, "random_page_cost": 1.5, "my.note": "'; é --"}
    names = ", ".join(f"current_setting('{name}')" for name in settings)
    run(live, ["VACUUM t", f"INSERT INTO t VALUES (concat_ws(' ', {names}))"], settings=settings)
    assert values(live) == ["5s off 1.5 '; é --"]
    record = run(live, "TRUNCATE t", settings={"lock_timeuot": "5s"})
    assert record.status == "failed" and "lock_timeuot" in record.error and values(live)


def test_another_database_is_used_and_then_let_go(live):
    other = "it's_Öther"
    record = run(live, "SELECT 1", database=other)
    assert record.status == "failed" and f'"{other}" does not exist' in record.error
    live.postgres.admin(f'CREATE DATABASE "{other}" OWNER {live.name}')
    assert run(live, "CREATE TABLE t AS SELECT 7", database=other).status == "succeeded"
    assert live.postgres.admin("TABLE t", database=other) == [(7,)]
    assert run(live, "INSERT INTO t VALUES ('here')").status == "succeeded" and values(live)
    run(live, "SELECT 1", database=other)
    wait_for(
        lambda: not live.rows("SELECT 1 AS n FROM pg_stat_activity WHERE datname = %s", other), 60
    )
    live.postgres.admin(f'DROP DATABASE "{other}"')


def test_a_busy_connection_is_retired_too_so_that_alter_role_arrives(db, start):
    start(db, connection_age=0.5, SCHEDULER_WORKERS=1)
    statement = "SELECT current_setting('my.mark')"
    assert run(db, statement).status == "failed"
    db.postgres.admin(f"ALTER ROLE {db.name} SET my.mark = 'set'")
    wait_for(lambda: run(db, statement).status == "succeeded")


def test_the_record_of_a_long_statement_names_its_backend(live):
    live.put_sql("long", AT_THE_GATE)
    with gate(live):
        firing = live.fire("long")
        [backend] = wait_for(lambda: blocked(live))
        wait_for(lambda: live.firing(firing).detail == f"backend pid {backend.pid}")
        assert backend.application_name.startswith("scheduler")
    assert live.outcome(firing).detail == "SELECT 1"


def test_a_running_statement_shows_its_item_and_its_latest_notice(live):
    wait = AT_THE_GATE.replace("SELECT", "PERFORM")
    steps = f"RAISE NOTICE 'one'; PERFORM pg_sleep(0.6); RAISE NOTICE 'two 日本'; {wait}"
    for statement, position in ((do(steps), ""), (["SELECT", do(steps)], "statement 2 of 2\n")):
        live.put_sql("long", statement)
        with gate(live):
            firing = live.fire("long")
            [backend] = wait_for(lambda: blocked(live))
            expected = f"backend pid {backend.pid}\n{position}NOTICE: two 日本"
            wait_for(lambda id=firing, text=expected: live.firing(id).detail == text)
        assert live.outcome(firing).detail.startswith("DO\n")


def test_floods_of_notices_take_one_small_write_a_second(db, start):
    db.rows(
        """CREATE TABLE notes (at timestamptz, job_name text, size integer);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO public.notes VALUES (now(), new.job_name, octet_length(new.detail));
            RETURN NULL;
        END $$;
        CREATE TRIGGER note AFTER UPDATE ON scheduler.running
            FOR EACH ROW EXECUTE FUNCTION note()"""
    )
    start(db)
    flood = do(
        "WHILE clock_timestamp() < now() + '4 s' LOOP"
        " RAISE NOTICE '% %', clock_timestamp(), repeat('é', 999);"
        " PERFORM pg_sleep(0.001); END LOOP"
    )
    for name in "abc":
        db.put_sql(name, flood)
    records = [db.outcome(firing) for firing in [db.fire(name) for name in "abc"]]
    lasted = max(r.ended_at for r in records) - min(r.started_at for r in records)
    cycles, size = db.rows("SELECT count(DISTINCT at), max(size) FROM notes")[0]
    assert 1 < cycles <= len(records) + 2 * (lasted.seconds + 1) and 400 < size < 600
    most = db.value("SELECT count(*) FROM notes GROUP BY job_name ORDER BY 1 DESC")
    assert most <= lasted.seconds + 3


def test_a_timeout_cancels_even_with_statement_timeout_off(live):
    slow = "INSERT INTO t VALUES ('a'); SELECT pg_sleep(600)"
    record = run(live, ["SET statement_timeout = 0", slow, "INSERT INTO t VALUES ('b')"], 1)
    assert record.status == "failed" and "timeout" in record.error and "57014" in record.error
    assert not values(live) and not live.rows(
        "SELECT 1 AS n FROM pg_stat_activity WHERE query = %s", slow
    )


def test_a_statement_that_commits_in_spite_of_its_cancellation_succeeded(live):
    stubborn = do(
        "PERFORM pg_sleep(600); EXCEPTION WHEN query_canceled THEN INSERT INTO t SELECT 1"
    )
    assert run(live, stubborn, 1).status == "succeeded" and values(live) == ["1"]
    record = run(live, [stubborn.replace("SELECT 1", "SELECT 2"), "TRUNCATE t"], 1)
    assert record.status == "failed" and "timeout" in record.error and values(live) == ["1", "2"]


def test_an_unconfirmed_cancellation_is_unknown_until_the_outcome_comes(live):
    wait = AT_THE_GATE.replace("SELECT", "PERFORM")
    deaf = f"LOOP BEGIN {wait}; RETURN; EXCEPTION WHEN query_canceled THEN NULL; END; END LOOP"
    with gate(live):
        record = run(live, do(deaf), 1)
        assert record.status == "unknown" and "timeout" in record.error and blocked(live)
    wait_for(lambda: live.firing(record.id).status in ("succeeded", "failed"))


def test_a_connection_lost_after_sending_is_unknown_and_nothing_is_sent_again(live):
    statement = (
        "INSERT INTO t SELECT random(); COMMIT; SELECT pg_terminate_backend(pg_backend_pid())"
    )
    assert run(live, statement).status == "unknown"
    assert run(live, "SELECT 1").status == "succeeded" and len(values(live)) == 1


@pytest.mark.parametrize(
    ("payload", "words"),
    [
        ({}, "'statement' is required"),
        ({"statement": " "}, "'statement'"),
        ({"statement": []}, "'statement'"),
        ({"statement": ["INSERT INTO t SELECT 1", 5]}, "'statement'"),
        ({"statment": "SELECT 1"}, "'statment'; did you mean 'statement'"),
        ({"statement": "SELECT 1", "database": "dbname=postgres"}, "'database'"),
        ({"statement": "SELECT 1", "database": "postgresql:///postgres"}, "'database'"),
        ({"statement": "SELECT 1", "database": ""}, "'database'"),
        ({"statement": "SELECT 1", "settings": ["a"]}, "'settings'"),
        ({"statement": "SELECT 1", "settings": {"work_mem": None}}, "'work_mem'"),
        ({"statement": "SELECT 1", "settings": {"Application_Name": "x"}}, "Application_Name"),
    ],
)
def test_a_bad_payload_names_its_key_and_runs_nothing(live, payload, words):
    record = live.once("execute_sql", payload)
    assert record.status == "failed" and record.error.startswith("bad payload")
    assert words in record.error and not values(live)


def test_a_nul_is_refused_rather_than_cut_at():
    with pytest.raises(BadInput, match="NUL"):
        registry.load({})["execute_sql"].check({"statement": "DELETE FROM t\0 WHERE false"})


def test_warnings_are_counted_and_the_first_and_last_are_kept(live):
    loop = "FOR n IN 1..{} LOOP RAISE {} '% %.', repeat('é', {}), n; END LOOP"
    record = run(live, do(loop.format(60, "WARNING", 1) + ";" + loop.format(60, "NOTICE", 9000)))
    kept = re.findall(r"^WARNING: é (\d+)\.", record.detail, re.MULTILINE)
    assert list(map(int, kept)) == [1, 2, 3, 4, 5, 56, 57, 58, 59, 60]
    assert "60 warnings" in record.detail and record.detail.count("NOTICE: ") == 10
    warnings = "SELECT warnings FROM scheduler.finished WHERE id = %s"
    assert (record.status, live.value(warnings, record.id)) == ("succeeded", 60)
    quiet = run(live, do("RAISE WARNING 'x'"), settings={"client_min_messages": "error"})
    assert quiet.detail == "DO" and live.value(warnings, quiet.id) is None
