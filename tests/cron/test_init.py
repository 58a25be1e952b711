"""`init --pg-cron`, and the schema cron through upgrades and restores."""

from contextlib import closing

from sql import schema
from tests.support.command import scheduler
from tests.support.database import Database
from tests.upgrade.catalog import dump, stage_next_version


def test_init_and_its_printed_script_do_the_same(db, postgres):
    assert "cron was added" in scheduler(db, "init", "--pg-cron").stderr
    added = dump(db)
    assert "cron is up to date" in scheduler(db, "init", "--pg-cron").stderr
    assert "up to date" in scheduler(db, "init", "--pg-cron", "--print").stdout
    assert dump(db) == added
    for installed in (True, False):
        with closing(Database(postgres, install=installed)) as other:
            script = scheduler(other, "init", "--pg-cron", "--print").stdout
            assert other.value("SELECT to_regnamespace('cron')") is None
            other.rows(script)
            assert dump(other) == added


def test_it_costs_nothing_until_it_is_added(db):
    db.put_sql("j", "SELECT 1")
    assert db.value("SELECT to_regnamespace('cron')") is None
    assert db.rows("TABLE scheduler.cron_id") == []


def test_a_superuser_adds_it_for_an_owner_that_may_not(db):
    db.postgres.admin(f"ALTER DATABASE {db.name} OWNER TO postgres")
    assert "CREATE on" in scheduler(db, "init", "--pg-cron", code=None).stderr
    scheduler(db.postgres.url(db.name), "init", "--pg-cron")
    assert db.value("SELECT cron.schedule('@daily', 'SELECT 1')") == 1


def test_another_schema_of_that_name_is_left_alone(db, monkeypatch):
    db.rows("CREATE SCHEMA cron; CREATE TABLE cron.job (mine text)")
    before = dump(db)
    done = scheduler(db, "init", "--pg-cron", code=None)
    assert done.returncode and "rename or drop it" in done.stderr
    stage_next_version(monkeypatch, schema.API)
    schema.migrate(db.conn)
    assert dump(db) == before


def test_the_extension_is_refused_and_left_alone(server, monkeypatch):
    url = server.url()
    server.admin("CREATE EXTENSION pg_cron; CREATE ROLE manager")
    try:
        done = scheduler(url, "init", "--pg-cron", code=None)
        assert done.returncode and "DROP EXTENSION pg_cron" in done.stderr
        privileges = "SELECT relacl::text FROM pg_class WHERE oid = 'cron.job'::regclass"
        before = server.admin(privileges)
        scheduler(url, "init")
        scheduler(url, "grant", "manager", "manage")
        assert server.admin(privileges) == before
    finally:
        server.admin(
            "DROP EXTENSION pg_cron; DROP SCHEMA IF EXISTS scheduler, scheduler_mq CASCADE"
        )


def test_an_upgrade_keeps_it_current(cron, roles, monkeypatch):
    member = roles.member("team")
    jobid = member.value("SELECT cron.schedule('j', '@daily', 'SELECT 1')")
    cron.rows("CREATE VIEW public.mine AS SELECT jobid FROM cron.job")
    before = dump(cron)
    stage_next_version(monkeypatch, schema.API)
    schema.migrate(cron.conn)
    assert dump(cron) == before
    stage_next_version(monkeypatch, schema.API)
    monkeypatch.setattr(schema, "CRON", schema.CRON.replace("could not find", "cannot find"))
    schema.migrate(cron.conn)
    assert "cannot find" in member.refusal("SELECT cron.unschedule('other')")
    assert member.value("SELECT jobid FROM cron.job") == jobid


def test_it_can_be_dropped_and_added_again(cron, roles, monkeypatch):
    cron.rows("SELECT cron.schedule(name, '@daily', 'SELECT 1') FROM unnest('{a,b}'::text[]) name")
    cron.rows("DROP SCHEMA cron CASCADE; SELECT scheduler.remove_job('b')")
    cron.put_sql("b", "SELECT 2")
    manager = roles.new("manager", "manage")
    stage_next_version(monkeypatch, schema.API)
    schema.migrate(cron.conn)
    assert cron.value("SELECT to_regnamespace('cron')") is None
    schema.migrate(cron.conn, with_cron=True)
    assert manager.rows("SELECT jobname, jobid FROM cron.job ORDER BY 1") == [("a", 1), ("b", 3)]


def test_a_restore_without_privileges_opens_no_function_to_a_reader(cron, roles, postgres):
    reader, file = roles.new("reader"), f"{cron.name}.dump"
    postgres.run("pg_dump", "-Fc", "-f", file, cron.url)
    with closing(Database(postgres, install=False)) as copy:
        postgres.run("pg_restore", "--exit-on-error", "--no-acl", "-O", "-d", copy.url, file)
        copy.rows("SELECT scheduler.grant_access(%s, 'read')", reader.role)
        roles.db = copy
        reader = roles.session(reader.role)
        assert reader.rows("TABLE cron.job") == []
        assert "permission denied" in reader.refusal("SELECT cron.schedule('@daily', 'SELECT 1')")


def test_it_survives_a_dump_and_restore(cron, roles, postgres):
    member = roles.member("team")
    member.rows("SELECT cron.unschedule(cron.schedule('gone', '@daily', 'SELECT 1'))")
    member.rows("SELECT cron.schedule('*/90 * * * *', 'SELECT 1')")
    listed = "SELECT jobid, jobname, schedule, username FROM cron.job"
    jobs, file = member.rows(listed), f"{cron.name}.dump"
    postgres.run("pg_dump", "-Fc", "-f", file, cron.url)
    with closing(Database(postgres, install=False)) as copy:
        postgres.run("pg_restore", "--exit-on-error", "-d", postgres.url(copy.name), file)
        roles.db = copy
        member = roles.session(member.role)
        assert member.rows(listed) == jobs
        assert member.value("SELECT cron.schedule('@daily', 'SELECT 1')") == 3
