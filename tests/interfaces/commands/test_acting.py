"""pause, resume, remove, fire, cancel, freeze, thaw and receiver-key."""

import subprocess

from tests.support.command import COMMAND, command_env, in_background, scheduler, scheduler_json
from tests.support.servers import wait_for


def hold(db, name):
    """A firing that runs until the test lets go of the lock."""
    db.put_sql(name, "SELECT pg_advisory_xact_lock(1)")
    db.rows("SELECT pg_advisory_lock(1)")
    firing = db.fire(name)
    wait_for(lambda: db.rows("SELECT 1 FROM pg_locks WHERE NOT granted"))
    return firing


def test_several_names_are_changed_all_or_none(db):
    def states():
        return dict(db.rows("SELECT name, active FROM scheduler.jobs"))

    for name in "abc":
        db.put_sql(name, "SELECT 1")
    scheduler(db, "remove", "a", "nobody", code=2)
    scheduler(db, "pause", "a", "b")
    assert states() == {"a": False, "b": False, "c": True}
    scheduler(db, "resume", "a")
    scheduler(db, "remove", "c", "c")
    assert states() == {"a": True, "b": False}


def test_fire_wait_exits_with_the_outcome(db, start):
    db.put_sql("good", "SELECT 1", active=False)
    db.put_sql("bad", "SELECT 1/0")
    assert "No daemon" in scheduler(db, "fire", "bad").stderr
    start(db)
    assert scheduler_json(db, "fire", "good", "--wait")["status"] == "succeeded"
    wait_for(lambda: db.firings("bad", "failed"))
    assert "division by zero" in scheduler(db, "fire", "bad", "--wait", code=1).stdout
    hold(db, "slow")
    assert scheduler_json(db, "fire", "slow", "--wait", code=1)["status"] == "skipped"


def test_a_failure_is_the_exit_code_even_if_nobody_reads(db, start):
    start(db)
    db.put_sql("bad", "SELECT 1/0")
    command, env = [*COMMAND, "fire", "bad", "--wait"], command_env(db, PYTHONUNBUFFERED="")
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.wait(60) == 1


def test_cancel(db, start):
    start(db)
    firing = hold(db, "slow")
    assert "1 firing" in scheduler(db, "cancel", "slow").stderr
    assert "operator" in db.outcome(firing).error
    assert "not running" in scheduler(db, "cancel", "slow").stderr


def test_freeze_waits_and_thaw_catches_nothing_up(db, start):
    def clock():
        return db.value("SELECT clock_timestamp()")

    start(db)
    db.put_sql("tick", "SELECT 1", "@every 1s")
    db.put_sql("paused", "SELECT 1", "@every 1s", active=False)
    firing = hold(db, "slow")
    with in_background(db, "freeze", "--wait") as freeze:
        frozen = wait_for(lambda: db.value("SELECT frozen_at FROM scheduler.overview"))
        wait_for(lambda: (clock() - frozen).total_seconds() > 2)
        assert freeze.poll() is None
        db.rows("SELECT pg_advisory_unlock(1)")
        assert freeze.wait(30) == 0
    assert db.firing(firing).status == "succeeded"
    thawed = clock()
    scheduler(db, "thaw")
    later = wait_for(lambda: [f for f in db.firings("tick") if f.scheduled_for > frozen])
    assert later[0].scheduled_for > thawed
    assert (db.status("paused").state, db.firings("paused")) == ("paused", [])


def test_freeze_does_not_wait_for_what_no_daemon_will_close(db, start):
    daemon = start(db)
    hold(db, "slow")
    daemon.process.kill()
    daemon.process.wait()
    db.rows("UPDATE scheduler.daemon SET seen_at = now() - interval '1 minute'")
    assert "no daemon is alive" in scheduler(db, "freeze", "--wait", code=1).stderr


def test_receiver_keys(db):
    key = scheduler(db, "receiver-key", "a").stdout
    assert key == db.value("SELECT scheduler.key_for('a')") + "\n"
    assert key != scheduler(db, "receiver-key", "b").stdout
    for bad in ("", "hunter2\n", "x" * 40 + "\n" + "y" * 40, "x" * 2000):
        told = scheduler(db, "receiver-key", "a", "--set", input=bad, code=2).stderr
        assert "hunter2" not in told
    assert scheduler(db, "receiver-key", "a").stdout == key
    done = scheduler(db, "receiver-key", "a", "--set", input="k" * 32 + "\r\n")
    assert "kkk" not in done.stdout + done.stderr
    assert scheduler_json(db, "receiver-key", "a") == {"receiver": "a", "key": "k" * 32}
