"""export of some jobs, and of many."""

import json
import subprocess
from contextlib import closing

from tests.interfaces.commands.test_files import apply, toml, versions
from tests.support.command import COMMAND, command_env, in_background, scheduler, scheduler_json
from tests.support.database import Database
from tests.support.servers import wait_for
from tests.support.staging import blocked, transaction
from tests.support.tenants import new_role

FILE = (
    """
    tenants.billing.allow.execute_sql.role = "postgres"
    tenants.other.allow = {}
    groups = { heavy.max_running = 2, light.max_running = 4, "billing/heavy".max_running = 3 }
    """
    + toml("billing/a", more='concurrency_group = "heavy"')
    + toml("billing/b")
    + toml("load", more='concurrency_group = "heavy"')
    + toml("load[1]")
    + toml("load1")
)


def names(db, *words):
    return {key: list(table) for key, table in scheduler_json(db, "export", *words).items()}


def put_many(db, jobs):
    put = "scheduler.put_job('j' || n, '@daily', 'own', jsonb_build_object('x', repeat('é', 2000)))"
    db.rows(f"SELECT count({put}) FROM generate_series(1, %s) n", jobs)


def test_names_and_patterns_select_jobs_with_their_tenants_and_groups(db):
    apply(db, FILE)
    billing = {
        "tenants": ["billing"],
        "groups": ["billing/heavy"],
        "jobs": ["billing/a", "billing/b"],
    }
    assert names(db, "billing/*") == billing
    assert names(db, "load[1]") == {"jobs": ["load[1]"]}
    assert names(db, "load?", "load", "l*1") == {"groups": ["heavy"], "jobs": ["load", "load1"]}
    member = db.postgres.url(db.name, new_role(db, "member", "read", tenant="billing"))
    assert names(member, "*") == billing
    for url, word, told in (
        (db, "payroll/*", "no job matches 'payroll/*'"),
        (db, "laod", "did you mean 'load'"),
        (member, "load*", "no job matches 'billing/load*'"),
    ):
        done = scheduler(url, "export", "billing/a", word, code=2)
        assert told in done.stderr and not done.stdout


def test_an_export_of_some_jobs_applies_elsewhere(db, postgres):
    apply(db, FILE)
    exported = scheduler(db, "export", "billing/*", "load").stdout
    with closing(Database(postgres)) as copy:
        apply(copy, exported)
        assert scheduler(copy, "export").stdout == exported


def test_the_layout_with_no_jobs_and_with_more_than_memory_holds(db):
    for jobs in (0, 1200):
        put_many(db, jobs)
        exported = scheduler(db, "export").stdout
        document = json.loads(exported)
        assert exported == json.dumps(document, indent=2, ensure_ascii=False) + "\n"
        assert list(document["jobs"]) == sorted(versions(db))


def test_an_export_is_of_one_instant(db):
    apply(db, FILE)
    before = scheduler(db, "export").stdout
    with transaction(db) as conn:
        conn.execute("LOCK scheduler.capacity")  # read after the jobs
        with in_background(db, "export") as export:
            wait_for(lambda: blocked(db))
            conn.execute("SELECT scheduler.put_group('heavy', 9)")
            conn.execute("COMMIT")
            assert export.wait(60) == 0
            assert export.printed() == before
    assert scheduler(db, "export").stdout != before


def test_a_slow_reader_keeps_no_transaction_open(db):
    put_many(db, 100)
    open_ones = """SELECT FROM pg_stat_activity WHERE datname = current_database()
                   AND application_name = 'scheduler command' AND xact_start IS NOT NULL"""
    command = [*COMMAND, "export"]
    with subprocess.Popen(command, env=command_env(db), stdout=subprocess.PIPE) as export:
        assert export.stdout.read(1) == b"{"
        assert not db.rows(open_ones) and export.poll() is None
        export.stdout.close()
        assert export.wait(60) == 0
