"""A tenant's statements run logged in as its role, here on a server that demands passwords."""

import os
import pwd
import threading
from contextlib import closing, suppress
from pathlib import Path

import psycopg
import pytest

from handlers.execute_sql import ExecuteSql
from jobs.errors import BadInput
from sql import schema
from tests.faults.watch import SECONDLY, succeeds, timed
from tests.support.database import Database
from tests.support.roles import allow_role, backends_of, tenant_with_role
from tests.support.servers import Postgres, wait_for
from tests.support.staging import first_outcome, soon

OURS, THEIRS = "the-daemons-password", "a-tenants-password"
WHO = "session_user || ' ' || current_user || ' ' || current_setting('search_path')"


@pytest.fixture(scope="module")
def strict():
    with Postgres(log_connections="on") as server:
        rules = "host all postgres all trust\nhost all all all scram-sha-256\n"
        (server.data / "pg_hba.conf").write_text(rules)
        server.admin("SELECT pg_reload_conf()")
        yield server


@pytest.fixture
def db(strict):
    with closing(Database(strict, install=False)) as database:
        strict.admin(f"ALTER ROLE {database.name} PASSWORD '{OURS}'")
        database.url = strict.url(database.name, f"{database.name}:{OURS}")
        schema.migrate(database.conn)
        yield database


@pytest.fixture
def passfile(tmp_path):
    (path := tmp_path / "pgpass").write_text(f"*:*:*:*:{THEIRS}\n")
    path.chmod(0o600)
    return path


def tenant(db, name, options="", **limits):
    return tenant_with_role(db, name, f"PASSWORD '{THEIRS}' {options}", **limits)


def run(db, name, statement, **payload):
    return db.once("execute_sql", {"statement": statement, **payload}, name=name)


def shown(db, name, expression, **payload):
    record = run(db, name, f"DO $$ BEGIN RAISE NOTICE '%', {expression}; END $$", **payload)
    assert record.status == "succeeded", record.error
    return record.detail.partition("NOTICE: ")[2].splitlines()[0]


@pytest.mark.parametrize(
    "allowed, words",
    [
        (None, "must be an object"),
        ("app", "must be an object"),
        ({}, "'role' is required"),
        ({"role": ""}, "must be text"),
        ({"role": ["app"]}, "must be text"),
        ({"rol": "app"}, "did you mean 'role'"),
        ({"role": "é" * 32}, "63 bytes"),
    ],
)
def test_a_bad_allow_is_refused(allowed, words):
    with pytest.raises(BadInput, match=words):
        ExecuteSql().check_allow(allowed)


def test_it_has_its_roles_identity_and_settings_and_nothing_of_the_daemons(db, start, passfile):
    # Without a database in the URL, libpq takes the role's name for it.
    url = db.url.rpartition("/")[0]
    options = f"-c role={db.name} -c search_path=ours"
    start(db, url, PGPASSFILE=passfile, PGOPTIONS=options, SCHEDULER_WORKERS=1)
    role = tenant(db, "a")
    db.postgres.admin(f"ALTER ROLE {role} SET search_path = theirs")
    assert shown(db, "a/job", WHO) == f"{role} {role} theirs"
    assert shown(db, "a/job", "current_database()") == db.name
    assert shown(db, "a/job", "current_database()", database="postgres") == "postgres"
    assert shown(db, "job", WHO) == f"{db.name} {db.name} ours"

    for escape in ("RESET ROLE", "SET ROLE NONE", "RESET SESSION AUTHORIZATION", "DISCARD ALL"):
        record = run(db, "a/job", [escape, "TABLE scheduler.receiver_key"])
        assert record.status == "failed" and "42501" in record.error
    assert "42501" in run(db, "a/job", f"SET ROLE {db.name}").error
    assert "42501" in run(db, "a/job", "SELECT 1", settings={"role": db.name}).error
    assert "open" in run(db, "a/job", "SET search_path = x; COMMIT; BEGIN").error
    assert shown(db, "a/job", WHO) == f"{role} {role} theirs"

    odd = "Odd \"role' -c role=x\\"
    quoted = odd.replace('"', '""')
    db.postgres.admin(f"CREATE ROLE \"{quoted}\" LOGIN PASSWORD '{THEIRS}' ROLE {db.name}")
    allow_role(db, "a", odd)
    assert shown(db, "a/job", "session_user") == odd


@pytest.mark.parametrize("source", ["url", "environment", "service", "password file"])
def test_the_daemon_never_offers_its_own_password(db, start, passfile, tmp_path, source):
    """The role has the same one, so an offer would succeed."""
    bare = db.postgres.url(db.name, db.name)
    (services := tmp_path / "services").write_text(f"[ours]\npassword={OURS}\n")
    passfile.write_text(f"*:*:*:{db.name}:{OURS}\n" if source == "password file" else "")
    url, env = {
        "url": (db.url, {}),
        "environment": (bare, {"PGPASSWORD": OURS}),
        "service": (bare, {"PGSERVICEFILE": services, "PGSERVICE": "ours"}),
        "password file": (bare, {}),
    }[source]
    start(db, url, PGPASSFILE=passfile, **env)
    role = tenant_with_role(db, "a", f"PASSWORD '{OURS}'")
    record = run(db, "a/job", "SELECT 1")
    assert record.status == "failed" and record.started_at is None
    assert "no password supplied" in record.error and "password file" in record.error
    passfile.write_text(f"{passfile.read_text()}*:*:*:{role}:{OURS}\n")
    assert shown(db, "a/job", "session_user") == role


def test_a_peer_map_admits_the_roles_that_it_names(start):
    server = Postgres()
    server.settings["unix_socket_directories"] = server.dir
    with server, closing(Database(server)) as db:
        mapped, unmapped = tenant(db, "a"), tenant(db, "b")
        account = pwd.getpwuid(os.geteuid()).pw_name
        lines = [f"daemon {account} {role}\n" for role in (db.name, mapped)]
        (server.data / "pg_ident.conf").write_text("".join(lines))
        rules = "local all all peer map=daemon\nhost all all all trust\n"
        (server.data / "pg_hba.conf").write_text(rules)
        server.admin("SELECT pg_reload_conf()")
        start(db, f"host={server.dir} port={server.port} user={db.name}")
        assert shown(db, "a/job", "session_user") == mapped
        error = run(db, "b/job", "SELECT 1").error
        assert f'Peer authentication failed for user "{unmapped}"' in error and "peer map" in error


def test_membership_is_needed_at_every_firing_and_cannot_be_faked(db, start, passfile):
    start(db, PGPASSFILE=passfile)
    role = tenant(db, "a")
    db.postgres.admin(
        "CREATE SCHEMA fake; GRANT USAGE ON SCHEMA fake TO PUBLIC;"
        "CREATE FUNCTION fake.pg_has_role(name, name, text) RETURNS boolean RETURN true;"
        "CREATE FUNCTION fake.pg_backend_pid() RETURNS integer RETURN 1;"
        f"ALTER ROLE {role} SET search_path = fake, pg_catalog",
        database=db.name,
    )
    pid = int(shown(db, "a/job", "pg_catalog.pg_backend_pid()"))
    assert pid in [each["pid"] for each in db.value("SELECT backends FROM scheduler.daemon")]
    db.postgres.admin(f"REVOKE {role} FROM {db.name}")
    record = run(db, "a/job", "SELECT 1")
    assert record.status == "failed" and record.started_at is None
    db.postgres.admin(record.error.rpartition("with: ")[2])
    assert run(db, "a/job", "SELECT 1").status == "succeeded"

    db.rows("""SELECT scheduler.put_tenant('a', '{"execute_sql": {}}')""")
    assert "'role' is required" in db.outcome(db.fire("a/job")).error


def test_tenants_with_one_role_share_no_session(db, start, passfile):
    start(db, PGPASSFILE=passfile)
    allow_role(db, "b", tenant(db, "a"))
    pids = {name: shown(db, f"{name}/job", "pg_backend_pid()") for name in "ab"}
    assert pids["a"] != pids["b"]


def test_timeouts_and_cancellations_stop_even_a_statement_that_catches_them(db, start, passfile):
    start(db, PGPASSFILE=passfile, SCHEDULER_WORKERS=1)
    role = tenant(db, "a")
    record = db.once("execute_sql", {"statement": "SELECT pg_sleep(600)"}, "a/job", timeout=1)
    assert record.status == "failed" and "cancelled by timeout" in record.error

    deaf = """SET client_connection_check_interval = 0; DO $$ BEGIN LOOP
        BEGIN PERFORM pg_sleep(600); EXCEPTION WHEN query_canceled THEN END; END LOOP; END $$"""
    db.put_sql("a/deaf", deaf)
    firing = db.fire("a/deaf")
    wait_for(lambda: backends_of(db, role, "wait_event = 'PgSleep'"))
    db.rows("SELECT scheduler.cancel('a/deaf')")
    assert db.outcome(firing).status == "unknown"
    wait_for(lambda: not backends_of(db, role))
    assert run(db, "job", "SELECT 1").status == "succeeded"


def test_it_connects_ahead_as_the_role(db, start, passfile):
    start(db, PGPASSFILE=passfile)
    role = tenant(db, "a")
    tell = "DO $$ BEGIN RAISE NOTICE '%', session_user; END $$"
    db.put_sql("a/job", tell, soon(db)[1])
    assert role in first_outcome(db, "a/job").detail
    log = (db.postgres.dir / "log").read_text().splitlines()
    ours = [line for line in log if f"database={db.name} " in line and line.endswith(" job")]
    assert [f"user={role} " in line for line in ours] == [True]


def _connections(pid):
    """The process's sockets, or 0 if one closes while they are counted."""
    with suppress(FileNotFoundError):
        return sum("socket" in os.readlink(each) for each in Path(f"/proc/{pid}/fd").iterdir())
    return 0


def test_many_roles_share_the_workers_connections(db, start, passfile):
    workers, roles = 4, 40
    daemon = start(db, PGPASSFILE=passfile, SCHEDULER_WORKERS=workers)
    at_rest = wait_for(lambda: _connections(daemon.process.pid))
    counts, done = [], threading.Event()
    db.rows("CREATE TABLE public.seen (job text, role name); GRANT INSERT ON seen TO PUBLIC")
    for n in range(roles):
        tenant(db, f"t{n}")
        for job in (f"t{n}/x", f"t{n}/y"):
            db.put_sql(job, f"INSERT INTO seen VALUES ('{job}', session_user)")

    def count():
        while not done.wait(0.005):
            counts.append(_connections(daemon.process.pid))

    (counter := threading.Thread(target=count)).start()
    try:
        with timed(f"{roles} roles"):
            firings = db.rows("SELECT scheduler.fire(name) FROM scheduler.jobs")
            assert {db.outcome(firing).status for (firing,) in firings} == {"succeeded"}
    finally:
        done.set()
        counter.join()
    assert max(counts) - at_rest == workers
    seen = db.rows("TABLE seen")
    assert [role for _, role in seen] == [f"{db.name}_{job.split('/')[0]}" for job, _ in seen]
    assert len(seen) == 2 * roles


def test_a_role_that_cannot_connect_holds_up_only_its_own_jobs(db, start, passfile):
    locked = db.postgres.new_database()
    daemon = start(db, PGPASSFILE=passfile, SCHEDULER_WORKERS=2, PGCONNECT_TIMEOUT=60)
    full = tenant(db, "full", "CONNECTION LIMIT 0")
    tenant_with_role(db, "refused", "PASSWORD 'another'")
    tenant(db, "slow"), tenant(db, "fine")
    db.put_sql("full/job", "SELECT 1", overlap=True)
    db.put("full/named", "execute_sql", {"statement": "SELECT 1", "database": db.name})
    db.put("slow/job", "execute_sql", {"statement": "SELECT 1", "database": locked}, overlap=True)
    db.put_sql("refused/job", "SELECT 1", SECONDLY)
    with psycopg.connect(db.postgres.url(locked)) as conn:
        conn.execute("LOCK pg_class")  # which every new session reads
        waiting = [db.fire(name) for name in ["full/named", *["full/job", "slow/job"] * 5]]
        wait_for(lambda: "out of connection slots" in daemon.log)
        db.put_sql("fine/job", "SELECT 1", SECONDLY)
        succeeds(db, "fine/job", 2)
        assert run(db, "job", "SELECT 1", database=db.name).status == "succeeded"
        assert run(db, "job", "SELECT 1").status == "succeeded"
        # The server's refusal quotes the name, which reads like a pooler's shortage.
        assert "not exist" in run(db, "fine/odd", "SELECT 1", database="too many clients").error
    assert "password authentication failed" in first_outcome(db, "refused/job").error
    db.postgres.admin(f"ALTER ROLE {full} CONNECTION LIMIT 1")
    assert {db.outcome(firing).status for firing in waiting} == {"succeeded"}
