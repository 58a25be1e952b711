"""An estate moves over as docs/pg-cron.md says, on a server that demands passwords."""

import re

import psycopg
import pytest

from tests.support.command import command_env, scheduler
from tests.support.manual import follow, page
from tests.support.servers import Postgres, wait_for

ROLES = ("billing", "Web App", "parts")
ESTATE = """
CREATE EXTENSION pg_cron;
CREATE SCHEMA partman AUTHORIZATION parts;
CREATE EXTENSION pg_partman SCHEMA partman;
GRANT ALL ON ALL TABLES IN SCHEMA partman TO parts;
GRANT USAGE ON SCHEMA cron TO billing, "Web App", parts;
GRANT EXECUTE ON FUNCTION cron.alter_job TO billing, "Web App";
CREATE SCHEMA billing AUTHORIZATION billing;
CREATE SCHEMA web AUTHORIZATION "Web App";
GRANT USAGE ON SCHEMA web TO visitor;
ALTER ROLE "Web App" SET search_path = web;
CREATE TABLE public.work (what text, who name DEFAULT session_user);
GRANT ALL ON public.work TO PUBLIC;
"""
# Their schedules are far off, so that the test decides when they run.
MIGRATIONS = {
    "billing": """
        CREATE TABLE invoice AS SELECT 'old' AS age;
        SELECT cron.schedule('cleanup', '0 3 1 1 *', $$
            DELETE FROM invoice; INSERT INTO public.work VALUES ('cleanup')$$);
        SELECT cron.schedule('once', '0 3 1 1 *', $$
            INSERT INTO public.work VALUES ('once'); SELECT cron.unschedule('once')$$);""",
    "Web App": """
        CREATE TABLE visit AS SELECT 'old' AS age;
        CREATE TABLE task AS SELECT cron.schedule('cleanup', '0 3 1 1 *', $$
            DELETE FROM visit; INSERT INTO public.work VALUES ('cleanup')$$) AS jobid;
        CREATE FUNCTION retime(schedule text) RETURNS void SECURITY DEFINER LANGUAGE sql
        AS 'SELECT cron.alter_job(jobid, schedule) FROM web.task';""",
    "parts": """
        CREATE TABLE partman.event (id bigint NOT NULL) PARTITION BY RANGE (id);
        SELECT partman.create_parent('partman.event', 'id', 'native', '10', p_premake => 1);
        INSERT INTO partman.event VALUES (15);
        SELECT cron.schedule('0 3 1 1 *', 'CALL partman.run_maintenance_proc()');""",
}


@pytest.fixture
def server():
    settings = {"shared_preload_libraries": "pg_cron", "cron.database_name": "app"}
    with Postgres(**settings, **{"cron.host": "127.0.0.1"}) as server:
        for role in ("scheduler", "visitor", *ROLES):
            server.admin(f"CREATE ROLE \"{role}\" LOGIN PASSWORD '{password(role)}'")
        server.admin("CREATE DATABASE app")
        server.admin("GRANT CREATE ON DATABASE app TO scheduler")
        rules = "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        (server.data / "pg_hba.conf").write_text(rules)
        server.admin("SELECT pg_reload_conf()")
        server.admin(ESTATE, database="app")
        yield server


def password(role):
    return f"secret-{role[0]}"


def run_as(server, role, statement):
    with psycopg.connect(server.url("app"), user=role, password=password(role)) as conn:
        cursor = conn.execute(statement)
        return cursor.fetchall() if cursor.description else None


def test_three_roles_move_with_no_change_to_the_application(server, start, tmp_path):
    for role, migration in MIGRATIONS.items():
        run_as(server, role, migration)
    listed = "SELECT jobid, jobname, schedule, command, database, username, active FROM cron.job"
    before = {role: sorted(run_as(server, role, listed)) for role in ROLES}
    partitions = "SELECT count(*) FROM pg_inherits WHERE inhparent = 'partman.event'::regclass"
    partitions_before = server.admin(partitions, database="app")

    url = server.url("app", f"scheduler:{password('scheduler')}")
    env, passwords = command_env(url), tmp_path / "pgpass"
    passwords.touch(0o600)
    scheduler(url, "init")
    start(None, url, wait=False, PGPASSFILE=passwords)
    for command in re.findall(r"^ +(scheduler import-pg-cron .*)", page("pg-cron"), re.MULTILINE):
        printed = follow(command.replace("localhost", f"127.0.0.1:{server.port}"), tmp_path, env)
    for line in re.findall(r"^  (.*)", printed.partition("To cut over")[2], re.MULTILINE):
        if line.startswith("scheduler "):
            follow(line, tmp_path, env)
        elif line.endswith(":PASSWORD"):
            with passwords.open("a") as file:
                print(line.replace("PASSWORD", password(line.split(":")[3])), file=file)
        else:
            server.admin(line, database="app")
    assert server.admin("SELECT FROM pg_extension WHERE extname = 'pg_cron'", database="app") == []
    assert {role: sorted(run_as(server, role, listed)) for role in ROLES} == before

    run_as(server, "visitor", "SELECT web.retime('1 seconds')")
    for role in ("billing", "parts"):
        run_as(server, role, "SELECT cron.alter_job(jobid, '1 seconds') FROM cron.job")
    runs = "SELECT DISTINCT jobid, username FROM cron.job_run_details WHERE status = 'succeeded'"
    for role, jobs in before.items():
        expected = {(job[0], role) for job in jobs}
        wait_for(lambda: set(run_as(server, role, runs)) == expected)  # noqa: B023

    work = server.admin("TABLE work", database="app")
    assert set(work) == {("cleanup", "billing"), ("cleanup", "Web App"), ("once", "billing")}
    assert work.count(("once", "billing")) == 1
    assert run_as(server, "billing", "SELECT jobname FROM cron.job") == [("cleanup",)]
    assert server.admin("TABLE billing.invoice UNION TABLE web.visit", database="app") == []
    assert server.admin(partitions, database="app") > partitions_before
