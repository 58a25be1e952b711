"""The connection lost, or the daemon stopped, around a commit."""

import pytest

from tests.faults.harm import CLAIM
from tests.faults.watch import (
    SECONDLY,
    SHORT,
    assert_true_records,
    at_gate,
    counting,
    effects,
    sessions,
    statuses,
    succeeds,
)
from tests.support.servers import wait_for
from tests.support.staging import AT_THE_GATE, gate


def caught(trap):
    assert trap.caught.wait(30)
    return trap


@pytest.fixture
def daemon(db, start, proxy):
    daemon = start(db, proxy.url(db.url))
    counting(db, "job")
    return daemon


def test_a_claim_that_never_arrived_is_made_again(db, daemon, proxy):
    trap = proxy.trap(CLAIM)
    firing = db.fire("job")
    caught(trap).cut()
    assert db.outcome(firing).status == "succeeded"
    assert effects(db, "job") == 1


def test_a_claim_whose_commit_was_not_confirmed_is_closed_as_failed(db, daemon, proxy):
    trap = proxy.trap(CLAIM, answer=True)
    firing = db.fire("job")
    caught(trap)
    wait_for(lambda: db.firing(firing))
    trap.cut()
    record = db.outcome(firing)
    assert (record.status, record.started_at) == ("failed", None)
    assert "never started" in record.error
    assert effects(db, "job") == 0
    assert db.outcome(db.fire("job")).status == "succeeded"


def test_a_commit_that_arrives_after_the_daemon_has_reconnected_changes_nothing(db, daemon, proxy):
    trap = proxy.trap(CLAIM)
    firing = db.fire("job")
    caught(trap).cut_client()
    assert db.outcome(firing).status == "succeeded"
    trap.release()
    assert db.outcome(db.fire("job")).status == "succeeded"
    assert_true_records(db)
    assert effects(db, "job") == 2


@pytest.mark.parametrize("committed", [False, True], ids=["request", "answer"])
def test_a_connection_that_goes_silent_at_a_claim_is_given_up(db, start, proxy, committed):
    start(db, proxy.url(db.url), silence=SHORT)
    counting(db, "tick", SECONDLY)
    caught(proxy.trap(CLAIM, answer=committed))
    succeeds(db, "tick", 2)
    assert_true_records(db)
    assert "unknown" not in statuses(db, "tick")


@pytest.mark.parametrize("answer", [False, True], ids=["request", "answer"])
def test_an_outcome_is_stored_once_when_its_own_connection_is_lost(db, daemon, proxy, answer):
    db.put_sql("job", "DO $$ BEGIN RAISE NOTICE '%', 'tele' || 'gram'; END $$")
    trap = proxy.trap(b"telegram", answer=answer)
    firing = db.fire("job")
    caught(trap).cut()
    assert db.outcome(firing).status == "succeeded"
    assert len(db.firings("job")) == 1


@pytest.mark.parametrize("committed", [False, True], ids=["request", "answer"])
@pytest.mark.parametrize("action", ["execute_sql", "send_mq_message"])
def test_an_action_whose_answer_is_lost_is_unknown_and_not_sent_again(
    db, daemon, proxy, action, committed
):
    db.rows("SELECT scheduler_mq.create_queue('q')")
    if action == "execute_sql":
        db.put_sql("job", "SELECT scheduler_mq.send('q', 't', 'telegram')")
    else:
        db.put("job", action, {"queue": "q", "message_type": "t", "body": "telegram"})
    trap = proxy.trap(b"telegram", answer=committed)
    firing = db.fire("job")
    caught(trap).cut()
    assert db.outcome(firing).status == "unknown"
    assert daemon.stop() == 0
    assert db.value("SELECT depth FROM scheduler_mq.queues") == int(committed)


@pytest.mark.parametrize("committed", [False, True], ids=["request", "answer"])
def test_a_stop_during_a_claim_leaves_nothing_running(db, daemon, proxy, committed):
    counting(db, "job", then="SELECT pg_sleep(0.5)")
    wait_for(lambda: db.status("job").state == "active")
    trap = proxy.trap(CLAIM, answer=committed)
    db.fire("job")
    caught(trap)
    daemon.ask_to_stop()
    trap.release()
    assert daemon.process.wait(60) == 0
    wait_for(lambda: not sessions(db))
    # On a slow machine it may leave before it hears of the commit; then another can close it.
    assert "running" not in statuses(db, "job") or db.rows("SELECT 1 FROM scheduler.daemons")
    assert effects(db, "job") <= 1


def test_a_hand_back_whose_commit_was_not_confirmed_leaves_no_stale_outcome(db, start, proxy):
    """One quick firing makes the daemon claim ahead, and the next keeps its only worker."""
    db.put_sql("quick", "SELECT 1")
    db.put_sql("slow", AT_THE_GATE)
    counting(db, "job", then="SELECT pg_sleep(0.5)")
    start(db, proxy.url(db.url), SCHEDULER_WORKERS=1)
    with gate(db) as open_gate:
        hand_back = proxy.trap(b"EXECUTE hand_back")
        with db.conn.transaction():
            db.rows("SELECT scheduler.fire(name) FROM unnest('{quick,slow}'::text[]) name")
            firing = db.fire("job")
        caught(hand_back)
        commit = proxy.trap(b"EXECUTE next_wakeups", answer=True)
        hand_back.release()
        caught(commit)
        open_gate()
        wait_for(lambda: not at_gate(db))
        commit.cut()
    assert db.outcome(firing).status == "succeeded" and effects(db, "job") == 1
