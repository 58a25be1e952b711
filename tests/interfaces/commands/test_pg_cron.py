"""import-pg-cron, against the real extension."""

import shlex
from contextlib import closing

import pytest

from interfaces.commands.pg_cron_schedules import misread
from sql import connect
from tests.support.command import scheduler, scheduler_json
from tests.support.database import Database
from tests.support.servers import Postgres


@pytest.fixture(scope="module")
def server():
    settings = {"shared_preload_libraries": "pg_cron", "cron.host": "127.0.0.1"}
    with Postgres(**settings) as server:
        yield server


@pytest.fixture
def db(server):
    server.admin("CREATE EXTENSION pg_cron; GRANT USAGE ON SCHEMA cron TO PUBLIC")
    with closing(Database(server)) as db:
        yield db
    server.admin("DROP EXTENSION pg_cron")


def cron(db, name, schedule="0 3 1 1 *", command="SELECT 1", user=None):
    call = "SELECT cron.schedule_in_database(%s, %s, %s, %s, %s)"
    return db.postgres.admin(call, [name, schedule, command, db.name, user or db.name])[0][0]


def imported(db, *args, user="postgres"):
    return scheduler_json(db, "import-pg-cron", "--from", db.postgres.url(user=user), *args)


def jobs(db):
    return {job.name: job for job in db.rows("SELECT * FROM scheduler.jobs")}


def test_import_and_cut_over(db, start):
    statement = "SELECT '100%', 'é'\n-- end"
    cron(db, "it's nightly", "30 2 1 jan mon-fri", statement)
    db.postgres.admin(f"SELECT cron.alter_job({cron(db, 'off')}, active := false)")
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


def test_another_users_job_needs_adopting(db):
    cron(db, "same")
    theirs = cron(db, "same", user="postgres")
    assert "--adopt postgres" in imported(db)["jobs"][1]["reasons"][0]
    assert list(jobs(db)) == ["same"]
    imported(db, "--adopt", "postgres")
    assert set(jobs(db)) == {"same", f"same-{theirs}"}


def test_row_security_is_mentioned_when_it_applies(db):
    cron(db, "mine")
    cron(db, "hidden", user="postgres")
    assert imported(db, "--dry-run")["notes"] == []
    report = imported(db, user=db.name)
    assert [job["name"] for job in report["jobs"]] == ["mine"]
    assert "Row security" in report["notes"][0]
    with connect(db.postgres.url(user=db.name)) as conn:
        conn.execute(*report["cut_over"]["sql"])
    assert db.postgres.admin("SELECT jobname FROM cron.job") == [("hidden",)]


def test_what_cannot_be_taken_is_listed(db):
    reasons = {
        "@reboot": "not a time",
        "*/90 * * * *": "larger than the field",
        "0 0 30 2 *": "never fire",
        "0 0 1 1 * *": "ignores what follows",
        "0 22-2 * * *": "does not wrap",
        "0 0 * * mon-sun": "does not wrap",
        "0 9 * * fri#2": "only the start",
    }
    for schedule in reasons:
        cron(db, schedule, schedule)
    move = "UPDATE cron.job SET {} WHERE jobid = {}".format
    db.postgres.admin(move("nodeport = 1, active = false", cron(db, "remote")))
    db.postgres.admin(move("database = 'dropped'", cron(db, "homeless")))
    cron(db, "taken")
    db.put_sql("taken", "SELECT 2")
    cron(db, "fine")
    reasons |= {"remote": "another server", "homeless": "'dropped'", "taken": "different job"}
    report = imported(db)
    left = {job["name"]: job["reasons"] for job in report["jobs"] if job["result"] == "left"}
    assert left.keys() == reasons.keys()
    assert all(reason in left[name][0] for name, reason in reasons.items()), left
    assert report["cut_over"]["command"] == "scheduler resume fine"
    assert {name: job.version for name, job in jobs(db).items()} == {"taken": 1, "fine": 1}


@pytest.mark.parametrize(
    "schedule", ["*/5 1-5/2 1,15 JAN-mar sun-7", "0 12 $ * *", "30 seconds", "@weekly"]
)
def test_schedules_that_mean_the_same(schedule):
    assert misread(schedule) is None


def test_cron_timezone_counts_from_the_version_that_obeys_it(db):
    """Debian 12 has pg_cron 1.4, so a later one is stood in for by its number."""
    cron(db, "j")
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
    cron(db, "same", user="postgres")
    imported(db, "--adopt", "postgres")
    second = cron(db, "same", user=db.name if daemon_is_second else f"{db.name}_other")
    report = imported(db, "--adopt", "postgres", "--adopt", f"{db.name}_other")
    assert [job["result"] for job in report["jobs"]] == ["present", "imported"]
    assert set(jobs(db)) == {"same", f"same-{second}"}


def test_an_edited_job_stays_in_the_cut_over(db):
    cron(db, "j", user="postgres")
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
    first = cron(db, "old")
    imported(db)
    db.postgres.admin("DROP EXTENSION pg_cron; CREATE EXTENSION pg_cron")
    assert cron(db, "new", command="SELECT 2") == first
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
