"""Several daemons, of which some are killed, frozen or half dead."""

import time

import pytest

from tests.faults.harm import CLAIM, PROBE, frozen
from tests.faults.watch import (
    SECONDLY,
    SHORT,
    assert_true_records,
    at_gate,
    counting,
    effects,
    id_of,
    sessions,
    sleepers,
    statuses,
    succeeds,
    timed,
)
from tests.support.servers import wait_for
from tests.support.staging import AT_THE_GATE, gate


def test_three_daemons_share_the_work_and_double_nothing(db, start):
    with db.conn.transaction():
        for n in range(120):
            counting(db, f"job{n}", SECONDLY, then="SELECT pg_sleep(0.01)")
    # They start together, so they also race to plan the jobs.
    daemons = [start(db, wait=False, SCHEDULER_WORKERS=4) for _ in range(3)]
    workers = "SELECT count(DISTINCT daemon) FROM scheduler.firings WHERE status = 'succeeded'"
    wait_for(lambda: db.value(workers) == len(daemons))
    succeeds(db, "job0", 3)
    assert_true_records(db)
    assert not db.rows("SELECT 1 FROM scheduler.firings WHERE status IN ('failed', 'unknown')")


def test_a_killed_daemons_firing_becomes_unknown_and_its_statement_stops(db, start):
    """At the real 15 s. The lock would fail a firing that overlapped the orphan."""
    db.rows("CREATE TABLE turn AS SELECT 600 AS seconds")
    victim = start(db)
    hold = "LOCK effect NOWAIT; SELECT pg_sleep(seconds) FROM turn"
    counting(db, "long", SECONDLY, then=hold)
    wait_for(lambda: sleepers(db))
    db.rows("UPDATE turn SET seconds = 0")
    start(db)
    db.put_sql("other", "SELECT 1", SECONDLY)
    (orphan,) = db.firings("long", "running")

    victim.process.kill()
    with timed("from kill -9 to unknown"):
        succeeds(db, "other", 2)
        assert db.firing(orphan.id).status == "running", "the others must not wait for its burial"
        closed = db.outcome(orphan.id, 60)
    assert closed.status == "unknown" and orphan.daemon in closed.error
    assert not sleepers(db)
    assert succeeds(db, "long").started_at >= closed.ended_at
    assert_true_records(db)
    assert effects(db, "long") == len(db.firings("long", "succeeded"))
    assert statuses(db, "long") == {"unknown", "skipped", "succeeded"}


def test_a_restarted_daemon_closes_its_predecessors_firings(db, start):
    victim = start(db, silence=SHORT)
    db.put_sql("long", "SELECT pg_sleep(600)")
    firing = db.fire("long")
    wait_for(lambda: sleepers(db))
    victim.process.kill()
    start(db, silence=SHORT)
    assert db.outcome(firing).status == "unknown"
    assert not sleepers(db)


def test_a_frozen_daemon_lives_while_its_statement_runs_and_tells_the_truth_later(db, start):
    sleeper = start(db, silence=SHORT)
    counting(db, "long", then=AT_THE_GATE)
    with gate(db) as open_gate:
        firing = db.fire("long")
        wait_for(lambda: at_gate(db))
        with frozen(sleeper.process.pid):
            start(db, silence=SHORT)
            counting(db, "tick", SECONDLY)
            succeeds(db, "tick", 2 * SHORT)
            assert db.firing(firing).status == "running"
            assert db.outcome(db.fire("long")).status == "skipped"
            open_gate()
            assert db.outcome(firing).status == "unknown"
    wait_for(lambda: db.firing(firing).status == "succeeded", what="the true outcome")
    assert effects(db, "long") == 1
    assert_true_records(db)


@pytest.mark.parametrize("committed", [False, True], ids=["before-commit", "after-commit"])
def test_a_daemon_frozen_inside_a_claim_is_replaced_and_starts_nothing_stale(
    db, start, proxy, committed
):
    sleeper = start(db, proxy.url(db.url), silence=SHORT)
    sleeper_id = id_of(db, sleeper)
    counting(db, "tick", SECONDLY)
    succeeds(db, "tick")
    trap = proxy.trap(CLAIM, answer=committed)
    assert trap.caught.wait(30)
    with frozen(sleeper.process.pid):
        other = start(db, silence=SHORT)
        if committed:
            trap.release()
        succeeds(db, "tick", 2)
        db.rows("SELECT scheduler.pause('tick')")
        wait_for(lambda: not db.status("tick").running and not id_of(db, sleeper))
        before = effects(db, "tick")
        trap.release()
    assert other.stop() == 0
    assert db.once("execute_sql", {"statement": "SELECT 1"}).daemon == sleeper_id
    assert effects(db, "tick") == before
    assert_true_records(db)


def test_a_short_freeze_starts_nothing_past_its_grace(db, start, proxy, tmp_path):
    sleeper = start(db, proxy.url(db.url), SCHEDULER_HANDLERS=PROBE)
    db.put("job", "probe", {"file": str(tmp_path / "effects")}, grace=2)
    wait_for(lambda: db.status("job").state == "active")
    trap = proxy.trap(CLAIM, answer=True)
    firing = db.fire("job")
    assert trap.caught.wait(30)
    with frozen(sleeper.process.pid):
        trap.release()
        time.sleep(2.2)
    record = db.outcome(firing)
    assert record.status == "skipped" and "grace" in record.error
    assert not (tmp_path / "effects").exists()


def test_a_frozen_daemon_loses_its_jobs_locks_and_does_not_go_on_with_a_list(db, start):
    sleeper = start(db, silence=SHORT)
    db.rows("CREATE TABLE effect (job text)")
    steps = ["BEGIN", f"LOCK effect; {AT_THE_GATE}", "INSERT INTO effect VALUES ('list')", "COMMIT"]
    db.put_sql("list", steps)
    holding = "state = 'idle in transaction' AND query LIKE 'LOCK effect%'"
    with gate(db) as open_gate:
        firing = db.fire("list")
        wait_for(lambda: at_gate(db))
        with frozen(sleeper.process.pid):
            open_gate()
            wait_for(lambda: sessions(db, holding))
            start(db, silence=SHORT)
            assert db.outcome(firing).status == "unknown"
            wait_for(lambda: not sessions(db, holding), what="its locks to go")
    assert sleeper.stop() == 0
    assert effects(db, "list") == 0
    assert db.firing(firing).status in ("unknown", "failed")


_DYING = """

from handlers import BatchHandler, Delivery
from handlers.framework.threads import spawn

ACTION = "dying"

def die():
    raise RuntimeError("a fault of the daemon's own")

class HANDLER(BatchHandler):
    line = "dying"

    def senders(self):
        return [self]

    def prepare(self, firing):
        return Delivery(self, None)

    def accepting(self):
        return True

    def send(self, batch):
        %s
"""


@pytest.mark.parametrize("how", ["die()", "spawn('helper', die)"], ids=["prepare", "helper"])
def test_the_daemon_exits_when_one_of_its_threads_dies(db, start, tmp_path, how):
    (handler := tmp_path / "dying.py").write_text(_DYING % how)
    daemon = start(db, SCHEDULER_HANDLERS=handler)
    db.put("job", "dying", {})
    db.fire("job")
    assert daemon.process.wait(60) == 1
    assert "a fault of the daemon's own" in daemon.log


def test_the_daemon_exits_when_its_loop_dies(db, start):
    daemon = start(db, first="scheduler.log_outcomes = lambda _: 1 / 0")
    db.once("no_such_action", {})
    assert daemon.process.wait(60) == 1
    assert "ZeroDivisionError" in daemon.log
