"""Servers and environments that are set up otherwise than by default."""

import socket
from contextlib import closing

from tests.faults.harm import frozen, terminate_backends
from tests.faults.watch import SECONDLY, SHORT, counting, effects, id_of, sessions, succeeds
from tests.support.command import scheduler
from tests.support.database import Database
from tests.support.proxy import Proxy
from tests.support.servers import wait_for
from tests.support.staging import AT_THE_GATE, blocked, gate


def test_a_server_that_refuses_to_check_for_lost_clients(postgres, start):
    def unknown_to_the_server(chunk):
        return chunk.replace(b"connection_check_interval", b"connection_check_intervax")

    with (
        closing(Database(postgres, install=False)) as db,
        Proxy(postgres.port, rewrite=unknown_to_the_server) as proxy,
    ):
        start(db, proxy.url(db.url))
        db.rows("SELECT scheduler_mq.create_queue('q')")
        assert db.once("execute_sql", {"statement": "SELECT 1"}).status == "succeeded"
        letter = {"queue": "q", "message_type": "t", "body": ""}
        assert db.once("send_mq_message", letter).status == "succeeded"


def test_a_database_that_reads_backslashes_as_escapes(postgres, start):
    with closing(Database(postgres, install=False)) as db:
        postgres.admin(f"ALTER DATABASE {db.name} SET standard_conforming_strings = off")
        start(db)
        db.rows("SELECT scheduler.schedule('job', '0 3 * * *', 'SELECT 1')")
        assert db.outcome(db.fire("job")).status == "succeeded"


def test_without_track_activities_a_hung_daemons_statement_is_left_to_run(db, start):
    db.postgres.admin(f"ALTER ROLE {db.name} SET track_activities = off")
    hung = start(db, silence=SHORT)
    counting(db, "long", then=AT_THE_GATE)
    loop = f"application_name = 'scheduler {id_of(db, hung)} loop'"
    with gate(db) as open_gate:
        firing = db.fire("long")
        wait_for(lambda: blocked(db))
        with frozen(hung.process.pid):
            start(db, silence=SHORT)
            wait_for(lambda: not sessions(db, loop))
            counting(db, "tick", SECONDLY)
            succeeds(db, "tick", 2)
            assert blocked(db) and db.firing(firing).status == "running"
            open_gate()
            assert db.outcome(firing).status == "unknown"
    assert effects(db, "long") == 1


def test_the_environment_chooses_the_kind_of_server(db):
    assert (
        "not in hot standby"
        in scheduler(db, "status", code=1, PGTARGETSESSIONATTRS="standby").stderr
    )


def test_the_environment_sets_the_time_to_connect(db, start):
    """The server's greeting is held for longer than our own 5 s."""
    with Proxy(db.postgres.port) as proxy:
        trap = proxy.trap(b"application_name", answer=True)
        daemon = start(db, proxy.url(db.url), wait=False, PGCONNECT_TIMEOUT=600)
        assert trap.caught.wait(30)
        db.rows("SELECT pg_sleep(6)")
        trap.release()
        wait_for(lambda: db.has_daemon(daemon))
        assert "unavailable" not in daemon.log


def test_a_host_that_never_answers_is_passed_over(db):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        hosts = f"127.0.0.1:{mute.getsockname()[1]},127.0.0.1:{db.postgres.port}"
        scheduler(f"postgresql://{db.name}@{hosts}/{db.name}", "status", PGCONNECT_TIMEOUT=2)


def test_a_database_that_refuses_our_queries_is_not_called_unavailable(db, start):
    db.rows(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';"
        " CREATE TRIGGER refuse BEFORE INSERT ON scheduler.daemon EXECUTE FUNCTION refuse()"
    )
    daemon = start(db, wait=False)
    wait_for(lambda: "refuses the daemon's own queries" in daemon.log and "53100" in daemon.log)
    db.rows("DROP FUNCTION refuse CASCADE")
    wait_for(lambda: db.has_daemon(daemon))
    assert "unavailable" not in daemon.log and daemon.log.count("53100") == 1


def test_a_daemon_at_work_does_not_install_a_schema_that_has_gone(db, start):
    """It would collide with a restore that has dropped the schema and is about to fill it."""
    daemon = start(db)
    with frozen(daemon.process.pid):
        terminate_backends(db)
        db.rows("DROP SCHEMA scheduler, scheduler_mq CASCADE")
    wait_for(lambda: "waiting for it" in daemon.log)
    db.rows("SELECT pg_sleep(1.5)")
    assert not db.value("SELECT to_regnamespace('scheduler')")
    scheduler(db, "init")
    assert db.once("execute_sql", {"statement": "SELECT 1"}).status == "succeeded"
