"""Each feature through its interfaces, in a small installation and in a large one."""

import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from psycopg.conninfo import make_conninfo
from pytest import MonkeyPatch

from sql import schema
from tests.bench.scale import grow
from tests.bench.testbed import INSERT, seconds, show
from tests.support.command import COMMAND, build_single, command_env, scheduler
from tests.support.database import Database
from tests.support.servers import Postgres, wait_for
from tests.support.service import SERVING, Service
from tests.support.tenants import log_in, new_role, put_tenant
from tests.upgrade.catalog import stage_next_version

SINGLE_FILE = "scheduler.pyz"
SMALL = 100  # jobs
FIRINGS_EACH = 20
TENTH_IN_TENANT = "CASE WHEN n / 10 * 10 = n THEN 't/' ELSE '' END || 'job-' || n"
COMMANDS = ["status 'job-7*'", "check 'job-7*'", "timeline", "tenant list", "group list"]
QUERIES = [
    "SELECT * FROM scheduler.firings ORDER BY id DESC LIMIT 10",
    "SELECT r.* FROM cron.job JOIN cron.job_run_details r USING (jobid) WHERE jobname = 'job-70'",
    "SELECT * FROM cron.job_run_details ORDER BY start_time DESC LIMIT 10",
    "DELETE FROM cron.job_run_details WHERE end_time < now() - interval '1 day'",
    "SELECT cron.schedule('new', '0 3 1 1 *', 'SELECT 1')",
]
BACKFILLED = 100  # occurrences
JOBS_PER_FILE = 10
GROUPED_JOB = """[jobs.filed-{file}-{n}]
schedule = "{n} 3 1 1 *"
action = "execute_sql"
payload.statement = "SELECT 1"
concurrency_group = "group-{file}"
spread = "10m"
"""


def interfaces(testbed):
    """A tenth of the jobs are a tenant's."""
    jobs = testbed.jobs * 10
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(shutil.which("true"), folder)
        build_single(f"{folder}/{SINGLE_FILE}")
        small, large = (dict(_timings(testbed, size, folder)) for size in (SMALL, jobs))
    show("Jobs, and firings", "; ".join(f"{n:,} and {n * FIRINGS_EACH:,}" for n in (SMALL, jobs)))
    for what in small:
        show(what, f"{small[what]:.3f} s; {large[what]:.3f} s")


def _timings(testbed, jobs, folder):
    with testbed.database() as db:
        scheduler(db, "init", "--pg-cron")
        service = Service(db, testbed.client, "t", {"execute_sql": {}}, max_jobs=jobs)
        grow(db, jobs, jobs * FIRINGS_EACH, TENTH_IN_TENANT, days=7, took="0.02")
        member = new_role(db, "member", "manage", tenant="t")
        yield from _queries(db, member)
        with testbed.daemon(db, command=SERVING, SCHEDULER_COMMANDS=folder):
            yield from _commands(db, member, f"{folder}/{SINGLE_FILE}")
            yield from _requests(service)
            yield from _firings(db, jobs // 100)
        yield "`apply` of a tenth as many, from a folder", _apply(db, jobs // 10)
        yield "`pause '*'`", seconds(partial(scheduler, db, "pause", "*"), 1)
    yield "An upgrade, with a member for every 100 jobs", _upgrade(testbed, jobs // 100)
    yield "`import-pg-cron` of a tenth as many", _import(jobs // 10)


def _queries(db, member):
    with log_in(db, member) as as_member:
        for query in QUERIES:
            for who, conn in (("the owner", db.conn), ("a member", as_member)):
                yield f"`{query}`, as {who}", seconds(partial(conn.execute, query), 1)


def _commands(db, member, single):
    from_single_file = [sys.executable, "-I", "-S", single]
    ways = {
        "as the owner": (COMMAND, db.url),
        "as a member": (COMMAND, make_conninfo(db.url, user=member)),
        "from the single file": (from_single_file, db.url),
    }
    for line in COMMANDS:
        for how, (program, url) in ways.items():
            yield f"`{line}`, {how}", seconds(partial(_run, program, url, line), 3)


def _run(program, url, line):
    command = [*program, *shlex.split(line)]
    done = subprocess.run(command, env=command_env(url), capture_output=True, text=True)
    assert done.returncode == 0 or done.stdout.startswith("SCHEDULER WARNING"), done


def _requests(service):
    service.wait_until_served()
    for endpoint in ("jobs.list", "firings.list"):
        for pattern in ("*", "*70"):
            ask = partial(service.must, endpoint, pattern=pattern)
            yield f"`{endpoint}` of `{pattern}`, over NATS", seconds(ask, 3)


def _firings(db, commands):
    db.put_sql("daily", INSERT, "@daily")
    today = datetime.now(UTC).date()
    span = "--from", today - timedelta(days=BACKFILLED - 1), "--to", "now", "--again"
    backfill = partial(scheduler, db, "backfill", "daily", *span)
    yield f"`backfill` of {BACKFILLED} occurrences", seconds(backfill, 1)

    alert = partial(db.put_sql, "alert", "SELECT 1", "@trouble")
    yield "A new alert, which gathers the trouble so far", seconds(alert, 1)

    def run_all():
        fire = "SELECT max(scheduler.fire('command')) FROM generate_series(1, %s)"
        db.outcome(db.value(fire, commands))
        wait_for(lambda: not db.rows("SELECT FROM scheduler.running"))

    db.put("command", "run_command", {"command": "true"}, overlap=True)
    yield "Shell commands, one for every 100 jobs", seconds(run_all, 1)
    assert len(db.firings("command", "succeeded")) == commands


def _apply(db, jobs):
    with tempfile.TemporaryDirectory() as folder:
        for file in range(jobs // JOBS_PER_FILE):
            tables = (GROUPED_JOB.format(file=file, n=n) for n in range(JOBS_PER_FILE))
            Path(folder, f"{file}.toml").write_text("".join(tables))
        return seconds(partial(scheduler, db, "apply", folder), 1)


def _upgrade(testbed, members):
    with testbed.database() as db, MonkeyPatch.context() as monkeypatch:
        put_tenant(db, "t", {})
        for n in range(members):
            new_role(db, f"member_{n}", "manage", tenant="t")
        stage_next_version(monkeypatch, schema.API)
        return seconds(partial(schema.migrate, db.conn), 1)


def _import(jobs):
    with (
        Postgres(shared_preload_libraries="pg_cron") as server,
        closing(Database(server)) as db,
    ):
        server.admin("CREATE EXTENSION pg_cron")
        server.admin(
            """INSERT INTO cron.job
                   (jobname, schedule, command, nodeport, database, username, active)
               SELECT 'job-' || n, mod(n, 60) || ' 3 1 1 *', 'SELECT 1', %s, %s, %s, false
               FROM generate_series(1, %s) n""",
            [server.port, db.name, db.name, jobs],
        )
        took = seconds(partial(scheduler, db, "import-pg-cron", "--from", server.url()), 1)
        assert db.value("SELECT count(*) FROM scheduler.jobs") == jobs
        return took
