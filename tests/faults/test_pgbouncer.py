"""Behind PgBouncer."""

import pytest

from tests.faults.watch import (
    SECONDLY,
    SHORT,
    assert_true_records,
    at_gate,
    counting,
    sleepers,
    statuses,
    succeeds,
)
from tests.support.servers import Server, wait_for
from tests.support.staging import AT_THE_GATE, gate


class PgBouncer(Server):
    def __init__(self, db, **settings):
        super().__init__()
        self.db, self.settings = db, settings
        self.url = f"postgresql://{db.name}@127.0.0.1:{self.port}/{db.name}"

    def start(self):
        (self.dir / "users").write_text(f'"{self.db.name}" ""\n')
        (self.dir / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.db.postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\n"
            + "".join(f"{name} = {value}\n" for name, value in self.settings.items())
        )
        self.launch("pgbouncer", "pgbouncer.ini")


def run(db, statement, **payload):
    return db.once("execute_sql", {"statement": statement, **payload})


def test_session_mode_fires_cancels_and_keeps_settings_apart(db, start):
    db.rows("SELECT scheduler_mq.create_queue('q')")
    with PgBouncer(db, pool_mode="session") as bouncer:
        daemon = start(db, bouncer.url, SCHEDULER_WORKERS=1)
        counting(db, "tick", SECONDLY)
        succeeds(db, "tick", 2)
        db.rows("SELECT scheduler.pause('tick')")
        letter = {"queue": "q", "message_type": "t", "body": ""}
        assert db.once("send_mq_message", letter).status == "succeeded"
        assert run(db, "VACUUM effect").status == "succeeded"

        show = "DO $$ BEGIN RAISE NOTICE 'is %', current_setting('lock_timeout'); END $$"
        assert "is 7s" in run(db, show, settings={"lock_timeout": "7s"}).detail
        assert run(db, "SET lock_timeout = '8s'").status == "succeeded"
        assert "is 0" in run(db, show).detail

        db.put_sql("long", "SELECT pg_sleep(600)")
        firing = db.fire("long")
        wait_for(lambda: sleepers(db))
        backend = db.value("SELECT pid FROM pg_stat_activity WHERE query = 'SELECT pg_sleep(600)'")
        wait_for(lambda: str(backend) in (db.firing(firing).detail or ""), what="the real backend")
        db.rows("SELECT scheduler.cancel('long')")
        record = db.outcome(firing)
        assert record.status == "failed" and "57014" in record.error
        assert daemon.stop() == 0
    assert_true_records(db)


def test_session_mode_with_a_pool_smaller_than_the_workers(db, start):
    db.rows("SELECT scheduler_mq.create_queue('q')")
    for n in range(30):
        counting(db, f"job{n}", then=f"{AT_THE_GATE}, pg_sleep(0.1)")
    counting(db, "tick", SECONDLY)
    db.put("queue", "send_mq_message", {"queue": "q", "message_type": "t", "body": ""})
    with PgBouncer(db, pool_mode="session", default_pool_size=4) as bouncer:
        start(db, bouncer.url)
        with gate(db):
            firings = [db.fire(f"job{n}") for n in range(30)]
            wait_for(lambda: at_gate(db) == 3)
            firings.append(db.fire("queue"))
        assert [db.outcome(firing, 60).status for firing in firings] == ["succeeded"] * 31
        succeeds(db, "tick")
        assert_true_records(db)
    assert statuses(db, "tick") <= {"succeeded", "skipped"}


def test_session_mode_outlasts_a_restart_of_the_pooler_and_a_killed_daemon(db, start):
    with PgBouncer(db, pool_mode="session") as bouncer:
        victim = start(db, bouncer.url, silence=SHORT)
        counting(db, "tick", SECONDLY)
        succeeds(db, "tick")
        bouncer.stop()
        bouncer.start()
        succeeds(db, "tick", 2)

        db.put_sql("long", "SELECT pg_sleep(600)")
        firing = db.fire("long")
        wait_for(lambda: sleepers(db))
        victim.process.kill()
        start(db, bouncer.url, silence=SHORT)
        assert db.outcome(firing).status == "unknown"
        assert not sleepers(db)
        assert_true_records(db)


@pytest.mark.parametrize(
    "settings",
    [
        {"pool_mode": "transaction"},
        {"pool_mode": "transaction", "server_round_robin": 1, "min_pool_size": 2},
        {"pool_mode": "transaction", "default_pool_size": 1},
        {"pool_mode": "statement"},
    ],
    ids=["transaction", "round-robin", "one-backend", "statement"],
)
def test_other_modes_are_refused_with_the_reason(db, start, settings):
    counting(db, "job")
    db.fire("job")
    with PgBouncer(db, **settings) as bouncer:
        daemon = start(db, bouncer.url, wait=False)
        assert daemon.process.wait(60) == 1
    assert "session mode" in daemon.log and "Traceback" not in daemon.log
    assert not db.firings("job")
