"""import-pg-cron, against the real extension."""

import shlex
from contextlib import closing

import psycopg
import pytest

from sql import connect, schema
from tests.support.command import scheduler, scheduler_json
from tests.support.database import Database
from tests.support.servers import Postgres


@pytest.fixture
def db(server):
    server.admin("CREATE EXTENSION pg_cron; GRANT USAGE ON SCHEMA cron TO PUBLIC")
    with closing(Database(server)) as db:
        yield db
    server.admin("DROP EXTENSION IF EXISTS pg_cron")


def schedule(db, name, when="0 3 1 1 *", command="SELECT 1", user=None):
    call = "SELECT cron.schedule_in_database(%s, %s, %s, %s, %s)"
    return db.postgres.admin(call, [name, when, command, db.name, user or db.name])[0][0]


def imported(db, *args, user="postgres"):
    return scheduler_json(db, "import-pg-cron", "--from", db.postgres.url(user=user), *args)


def jobs(db):
    return {job.name: job for job in db.rows("SELECT * FROM scheduler.jobs")}


def role(db, name):
    db.postgres.admin(f'CREATE ROLE "{name}" LOGIN')
    return name


def lines(report):
    return [line for step in report["cut_over"]["steps"] for line in step["lines"]]


def noted(report, name):
    return "\n".join(note for note in report["notes"] if note.startswith(f"{name}: "))


def test_import_and_cut_over(db, start):
    statement = "SELECT '100%', 'é'\n-- end"
    schedule(db, "it's nightly", "30 2 1 jan mon-fri", statement)
    db.postgres.admin(f"SELECT cron.alter_job({schedule(db, 'off')}, active := false)")
    with connect(db.postgres.url(user=db.name)) as conn:
        [unnamed] = conn.execute("SELECT cron.schedule('0 0 1 1 *', 'SELECT 2')").fetchone()
    before = db.postgres.admin("TABLE cron.job")

    assert len(imported(db, "--dry-run")["jobs"]) == 3
    assert jobs(db) == {}
    text = scheduler(db, "import-pg-cron", "--from", db.postgres.url()).stdout
    assert db.postgres.admin("TABLE cron.job") == before
    job = jobs(db)["it's nightly"]
    assert (job.schedule, job.timezone) == ("30 2 1 jan mon-fri", "UTC")
    assert job.payload == {"statement": statement, "database": db.name}
    assert jobs(db)[f"pg-cron-{unnamed}"].payload["database"] == "postgres"
    assert not any(job.active for job in jobs(db).values())

    for line in text.splitlines():
        if line.startswith("  SELECT"):
            db.postgres.admin(line)
    scheduler(db, *shlex.split(text.splitlines()[-1])[1:])
    assert db.postgres.admin("SELECT count(*) FROM cron.job WHERE active") == [(0,)]
    after = jobs(db)
    assert [name for name, job in after.items() if not job.active] == ["off"]
    assert {job["result"] for job in imported(db)["jobs"]} == {"present"}
    assert jobs(db) == after
    start(db)
    scheduler(db, "fire", "it's nightly", "--wait")


def test_each_other_role_gets_a_tenant(db):
    db.put_sql("sales/report", "SELECT 1")
    db.rows("""SELECT scheduler.put_tenant('ops', '{}') AND
                      scheduler.put_tenant('known', '{"execute_sql": {"role": "has one"}}')""")
    tenants = {
        "Web App": "web_app-2",
        "web_app": "web_app",
        "-o:dd": "o_dd",
        "账单": "role",
        "sales": "sales-2",
        "ops": "ops-2",
        "has one": "known",
    }
    for name in tenants:
        schedule(db, "same", user=role(db, name))
    schedule(db, "same")
    schedule(db, "same", user="postgres")
    db.postgres.admin(f"GRANT {db.name} TO ops")
    imported(db, "--dry-run")
    assert db.value("SELECT count(*) FROM scheduler.tenants") == 2

    report = imported(db)
    tenants["postgres"] = "postgres"
    assert set(jobs(db)) == {"same", "sales/report", *(f"{t}/same" for t in tenants.values())}
    runs_as = "SELECT allow -> 'execute_sql' ->> 'role', name FROM scheduler.tenants WHERE jobs > 0"
    assert dict(db.rows(runs_as)) == tenants
    assert f"*:{db.postgres.port}:*:-o\\:dd:PASSWORD" in lines(report)
    grant = lines(report).index(f"GRANT postgres TO {db.name};")
    assert "is a superuser" in lines(report)[grant - 2]

    tables = [f"TABLE scheduler.{name}" for name in ("job_versions", "tenants", "cron_id")]
    before, again = [db.rows(table) for table in tables], imported(db)
    assert [db.rows(table) for table in tables] == before
    assert (again["cut_over"], again["notes"]) == (report["cut_over"], [])
    for step in report["cut_over"]["steps"]:
        for line in step["lines"]:
            if step["kind"] == "sql":
                db.postgres.admin(line)
            elif step["kind"] == "shell":
                scheduler(db, *shlex.split(line)[1:])
    for name in tenants.keys() - {"postgres"}:
        assert db.value("SELECT pg_has_role(%s, 'MEMBER')", name)
        with psycopg.connect(db.url, user=name) as conn:
            assert conn.execute("SELECT username, active FROM cron.job").fetchall() == [
                (name, True)
            ]


def test_an_adopted_job_has_no_tenant_and_its_losses_are_noted(db):
    other = role(db, f"{db.name}_other")
    db.postgres.admin(f"ALTER ROLE {other} SET statement_timeout = '7s'")
    db.rows(
        f"""CREATE SCHEMA {other}; CREATE TABLE public.t (); GRANT SELECT ON public.t TO {other};
            ALTER TABLE public.t ENABLE ROW LEVEL SECURITY"""
    )
    schedule(db, "same")
    name = f"same-{schedule(db, 'same', user=other)}"
    report = imported(db, "--adopt", other)
    assert set(jobs(db)) == {"same", name}
    assert db.rows("TABLE scheduler.tenants") == []
    assert len(report["notes"]) == 3
    for words in ("statement_timeout", f"schema {other}", "public.t"):
        assert words in noted(report, name)


@pytest.mark.parametrize("schema_first", [False, True])
def test_ids_are_kept_where_they_are_free(db, schema_first):
    db.put_sql("native", "SELECT 1")
    if schema_first:
        schema.migrate(db.conn, with_cron=True)
    for name in ("first", "second", "again", "gone"):
        schedule(db, name, "*/90 * * * *")
    db.postgres.admin("DELETE FROM cron.job WHERE jobname = 'gone'")
    report = imported(db, "--timezone", "Asia/Tokyo")
    if not schema_first:
        scheduler(db, "remove", "again")
        imported(db, "--timezone", "Asia/Tokyo")
    schema.migrate(db.conn, with_cron=True)
    assert db.value("SELECT cron.schedule('new', '@daily', 'SELECT 1')") == 6
    assert jobs(db)["new"].timezone == "Asia/Tokyo"
    first, native = (5, 1) if schema_first else (1, 5)
    ids = {"first": first, "second": 2, "again": 3, "native": native, "new": 6}
    assert dict(db.rows("SELECT jobname, jobid FROM cron.job")) == ids
    assert ("first cannot keep its jobid 1" in str(report["notes"])) == schema_first
    assert db.value("SELECT schedule FROM cron.job WHERE jobid = 2") == "*/90 * * * *"


def test_schedules_are_respelled_or_noted(db):
    idle = ["5 seconds", "0 0 $ * *", "0 22-2 * * *", "0 0 * * mon-sun"]
    respelled = {"*/90 * * * *": "*/60 * * * *", "0 0 1 1 * *": "0 0 1 1 *"}
    for written in [*idle, *respelled]:  # not every build of pg_cron would take them all
        jobid = schedule(db, written)
        db.postgres.admin("UPDATE cron.job SET schedule = jobname WHERE jobid = %s", [jobid])
    report = imported(db)
    stored = {name: job.schedule for name, job in jobs(db).items()}
    assert stored == {written: written for written in idle} | respelled
    assert all("never ran" in noted(report, written) for written in idle)
    assert all(ours in noted(report, written) for written, ours in respelled.items())
    assert shlex.split(report["cut_over"]["command"])[2:] == list(respelled)
    assert len(report["cut_over"]["sql"]) == len(stored)
    db.postgres.admin("UPDATE pg_extension SET extversion = '1.6' WHERE extname = 'pg_cron'")
    assert shlex.split(imported(db)["cut_over"]["command"])[2:4] == idle[:2]


def test_settings_of_later_versions_are_honoured(db):
    schedule(db, "first sunday", "0 5 1-7 * sun")
    schedule(db, "unlucky", "0 0 13 * fri")
    options = "?options=-ccron.match_dom_and_dow%3Don%20-ccron.launch_active_jobs%3Doff"
    report = scheduler_json(db, "import-pg-cron", "--from", db.postgres.url() + options)
    assert {name: job.schedule for name, job in jobs(db).items()} == {"first sunday": "0 5 * * 0#1"}
    assert "match_dom_and_dow" in report["jobs"][1]["reasons"][0]
    assert report["cut_over"]["command"] is None


def test_background_workers_ignore_the_node():
    settings = {"shared_preload_libraries": "pg_cron", "cron.use_background_workers": "on"}
    with Postgres(**settings) as server, closing(Database(server)) as db:
        server.admin("CREATE EXTENSION pg_cron")
        schedule(db, "j", user=role(db, "app"))
        server.admin("UPDATE cron.job SET nodeport = 1")
        assert "pg_hba.conf" in imported(db)["notes"][0]
        assert list(jobs(db)) == ["app/j"]


def test_users_of_the_schema_cron_are_noted(db):
    schedule(db, "purge", command="DELETE FROM CRON.job_run_details")
    schedule(db, "plain", command="SELECT my_cron.work()")
    db.postgres.admin("SELECT cron.schedule('away', '@yearly', 'TABLE \"cron\".job')")
    db.postgres.admin(f"GRANT USAGE ON SCHEMA cron TO {role(db, 'no_job_yet')}")
    report = imported(db)
    assert "init --pg-cron" in noted(report, "purge")
    assert "not in postgres" in noted(report, "postgres/away")
    assert "no_job_yet may use pg_cron" in report["notes"][2]
    assert len(report["notes"]) == 3


def test_what_is_bound_to_the_extension_is_noted(db):
    db.postgres.admin(
        """CREATE VIEW jobs AS TABLE cron.job;
           CREATE FUNCTION f() RETURNS boolean RETURN cron.unschedule(1)"""
    )
    notes = imported(db)["notes"]
    db.postgres.admin("DROP VIEW jobs; DROP FUNCTION f")
    assert [note.partition(" is bound")[0] for note in notes] == ["function f()", "view jobs"]


def test_only_the_owner_imports(db, roles):
    url = db.postgres.url(db.name, roles.new("manager", "manage").role)
    assert f"connect as {db.name}" in scheduler(url, "import-pg-cron", code=None).stderr


def test_row_security_is_mentioned_when_it_applies(db):
    schedule(db, "mine")
    schedule(db, "hidden", user="postgres")
    assert imported(db, "--dry-run")["notes"] == []
    report = imported(db, user=db.name)
    assert [job["name"] for job in report["jobs"]] == ["mine"]
    assert "Row security" in report["notes"][0]
    assert "DROP EXTENSION pg_cron;" not in lines(report)
    with connect(db.postgres.url(user=db.name)) as conn:
        conn.execute(*report["cut_over"]["sql"])
    assert db.postgres.admin("SELECT jobname FROM cron.job") == [("hidden",)]


def test_what_cannot_be_taken_is_listed(db):
    reasons = {"@reboot": "not a time", "0 0 30 2 *": "never fire"}
    for written in reasons:
        schedule(db, written, written)
    schedule(db, "j", user=role(db, "locked"))
    schedule(db, "j", user=role(db, "dropped"))
    db.postgres.admin("ALTER ROLE locked NOLOGIN; DROP ROLE dropped")
    db.rows("SELECT scheduler.put_tenant('team', '{}')")
    schedule(db, "team/j")
    reasons |= {"locked/j": "may not log in", "dropped/j": "no role", "team/j": "tenant team"}
    move = "UPDATE cron.job SET {} WHERE jobid = {}".format
    db.postgres.admin(move("nodeport = 1, active = false", schedule(db, "remote")))
    db.postgres.admin(move("database = 'dropped'", schedule(db, "homeless")))
    schedule(db, "taken")
    db.put_sql("taken", "SELECT 2")
    schedule(db, "fine")
    reasons |= {"remote": "another server", "homeless": "'dropped'", "taken": "different job"}
    report = imported(db)
    left = {job["name"]: job["reasons"] for job in report["jobs"] if job["result"] == "left"}
    assert left.keys() == reasons.keys()
    assert all(reason in left[name][0] for name, reason in reasons.items()), left
    assert report["cut_over"]["command"] == "scheduler resume fine"
    assert "DROP EXTENSION pg_cron;" not in lines(report)
    assert db.rows("SELECT name FROM scheduler.tenants") == [("team",)]
    assert {name: job.version for name, job in jobs(db).items()} == {"taken": 1, "fine": 1}


def test_cron_timezone_counts_from_the_version_that_obeys_it(db):
    """Debian 12 has pg_cron 1.4, so a later one is stood in for by its number."""
    schedule(db, "j")
    source = db.postgres.url() + "?options=-ccron.timezone%3DEurope/Berlin"
    assert "ignores it" in scheduler(db, "import-pg-cron", "--from", source).stderr
    assert jobs(db)["j"].timezone == "UTC"
    scheduler(db, "remove", "j")
    db.postgres.admin("UPDATE pg_extension SET extversion = '1.6' WHERE extname = 'pg_cron'")
    scheduler(db, "import-pg-cron", "--from", source)
    assert jobs(db)["j"].timezone == "Europe/Berlin"
    scheduler(db, "remove", "j")
    imported(db, "--timezone", "Asia/Tokyo")
    assert jobs(db)["j"].timezone == "Asia/Tokyo"


def test_a_database_without_pg_cron(db):
    assert "--from" in scheduler(db, "import-pg-cron", code=2).stderr


@pytest.mark.parametrize("daemon_is_second", [True, False])
def test_a_later_namesake_does_not_import_a_job_again(db, daemon_is_second):
    db.postgres.admin(f"CREATE ROLE {db.name}_other LOGIN")
    schedule(db, "same", user="postgres")
    imported(db, "--adopt", "postgres")
    second = schedule(db, "same", user=db.name if daemon_is_second else f"{db.name}_other")
    report = imported(db, "--adopt", "postgres", "--adopt", f"{db.name}_other")
    assert [job["result"] for job in report["jobs"]] == ["present", "imported"]
    assert set(jobs(db)) == {"same", f"same-{second}"}


def test_an_edited_job_stays_in_the_cut_over(db):
    schedule(db, "j", user="postgres")
    imported(db, "--adopt", "postgres")
    scheduler(db, "edit", "j", "statement=SELECT 2", "--description", "mine")
    before, report = jobs(db), imported(db)
    assert report["cut_over"]["command"] == "scheduler resume j"
    assert report["notes"] == ["j differs from pg_cron's in payload, and stays as it is."]
    assert jobs(db) == before
    scheduler(db, "remove", "j")
    db.put_sql("j", "SELECT 3")
    assert "different job" in imported(db, "--adopt", "postgres")["jobs"][0]["reasons"][0]


def test_a_reused_id_is_another_job(db):
    first = schedule(db, "old")
    imported(db)
    db.postgres.admin("DROP EXTENSION pg_cron; CREATE EXTENSION pg_cron")
    assert schedule(db, "new", command="SELECT 2") == first
    imported(db)
    assert set(jobs(db)) == {"old", "new"}


def test_another_servers_jobs_need_run_here(db, postgres):
    db.postgres.admin("SELECT cron.schedule('j', '0 3 1 1 *', 'SELECT 1')")
    args = ("import-pg-cron", "--from", db.postgres.url(), "--adopt", "postgres")
    with closing(Database(postgres)) as new:
        assert "--run-here" in scheduler(new, *args, code=2).stderr
        assert jobs(new) == {}
        assert "in database postgres on " in scheduler(new, *args, "--run-here").stdout
        assert list(jobs(new)) == ["j"]


def test_adopting_a_role_with_no_job_is_mentioned(db):
    assert "--adopt nobody" in imported(db, "--adopt", "nobody")["notes"][0]
