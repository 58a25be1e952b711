"""What a consumer of the built-in queue has beside `read`: holds, notifications and the view."""

import random
from contextlib import closing
from datetime import timedelta

import psycopg
import pytest

from sql import connect
from tests.sql.test_queue import fill, letter, read
from tests.support.database import Database
from tests.support.servers import Postgres
from tests.support.staging import first_outcome, now, rows_read, soon, transaction
from tests.support.tenants import log_in, new_role


@pytest.fixture(autouse=True)
def queues(db):
    db.rows("SELECT scheduler_mq.create_queue(name) FROM unnest(ARRAY['q', 'other']) name")


def heard(listener, db):
    """The channel and payload of each notification so far. They come in the order of commits."""
    listener.execute("LISTEN last")
    db.rows("NOTIFY last")
    found = []
    for notification in listener.notifies(timeout=30):
        if notification.channel == "last":
            return found
        found.append((notification.channel, notification.payload))
    raise TimeoutError


def listen(conn, queue):
    return conn.execute("SELECT scheduler_mq.listen(%s)", [queue]).fetchone()[0]


def hide(db, message, hide_for, deliveries=None):
    return db.value("SELECT scheduler_mq.hide('q', %s, %s, %s)", message, hide_for, deliveries)


def test_each_message_of_a_batch_names_its_own_firing(db, start):
    for name, queue in (("a", "q"), ("lost", "missing"), ('b "é", NULL', "other")):
        db.put(name, "send_mq_message", letter(queue, name), timeout=30, grace=None)
        db.fire(name)
    start(db)
    instant, schedule = soon(db)
    db.put("timed", "send_mq_message", letter("q", "timed"), schedule, timeout=30, grace=None)
    records = [first_outcome(db, name) for name in ("a", 'b "é", NULL', "timed")]
    fill(db, "q", "by hand")
    origins = "SELECT body, job_name, firing_id, scheduled_for FROM scheduler_mq.messages"
    assert set(db.rows(origins)) == {
        *((each.job_name, each.job_name, each.id, each.scheduled_for) for each in records),
        ("by hand", None, None, None),
    }
    assert records[-1].scheduled_for == instant


def test_a_hold_is_extended_or_given_up_without_a_delivery(db):
    [message] = fill(db, "q", "a")
    state = "SELECT deliveries, hidden_until FROM scheduler_mq.messages"
    assert db.rows(state) == [(0, None)]
    read(db, "q", "0")
    assert db.rows(state) == [(1, None)]
    before = now(db)
    assert hide(db, message, "2 hours") is True
    assert before <= db.rows(state)[0].hidden_until - timedelta(hours=2) <= now(db)
    assert not read(db, "q")
    assert hide(db, message, "0") is True
    assert read(db, "q") == [(message, "t", "a", 2)]
    assert hide(db, message + 1, "0") is False


def test_a_lapsed_holder_neither_acknowledges_nor_frees_anothers_hold(db):
    [message] = fill(db, "q", "a")
    [lapsed], [holder] = read(db, "q", "0"), read(db, "q")
    ack = "SELECT scheduler_mq.ack('q', %s, deliveries => %s)"
    assert db.value(ack, message, lapsed.deliveries) is False
    assert hide(db, message, "0", lapsed.deliveries) is False
    assert not read(db, "q")
    assert hide(db, message, "1 minute", holder.deliveries) is True
    assert db.value(ack, message, holder.deliveries) is True
    assert not db.rows("TABLE scheduler_mq.messages")


def test_a_listener_hears_once_of_each_commit_that_gives_its_queue_work(db, start):
    start(db)
    with log_in(db, new_role(db, "consumer", "queue", queue="q")) as listener:
        once = [(listen(listener, "q"), "")]
        with connect(db.url) as second:
            assert listen(second, "q") == once[0][0] != listen(second, "other")
        with db.conn.transaction():
            message, _ = fill(db, "q", "a", "b")
        assert heard(listener, db) == once
        db.once("send_mq_message", letter("q"), timeout=30)
        assert heard(listener, db) == once

        with db.conn.transaction(force_rollback=True):
            fill(db, "q", "undone")
        fill(db, "other", "a")
        read(db, "q")
        hide(db, message, "1 hour")
        assert heard(listener, db) == []
        hide(db, message, "0")
        assert heard(listener, db) == once


def test_a_channel_does_not_follow_from_its_queues_name(db):
    with connect(db.url) as earlier, connect(db.url) as later:
        listen(earlier, "q")
        db.rows("SELECT scheduler_mq.drop_queue('q'), scheduler_mq.create_queue('q')")
        listen(later, "q")
        fill(db, "q", "a")
        assert (len(heard(earlier, db)), len(heard(later, db))) == (0, 1)


def test_a_queue_that_nobody_listened_to_notifies_nothing():
    """PostgreSQL refuses to prepare a transaction that has notified."""
    prepare = "BEGIN; SELECT scheduler_mq.send('q', 't', 'b'); PREPARE TRANSACTION 'p'"
    with Postgres(max_prepared_transactions=1) as server, closing(Database(server)) as db:
        db.rows("SELECT scheduler_mq.create_queue('q')")
        db.rows(prepare)
        db.rows("COMMIT PREPARED 'p'")
        assert len(read(db, "q")) == 1
        listen(db.conn, "q")
        with pytest.raises(psycopg.errors.FeatureNotSupported, match="NOTIFY"):
            db.rows(prepare)


def test_a_purge_takes_held_messages_too_and_only_its_queues(db):
    fill(db, "q", "a", "b")
    fill(db, "other", "c")
    read(db, "q", most=1)
    assert db.value("SELECT scheduler_mq.purge_queue('q')") == 2
    assert db.rows("SELECT body FROM scheduler_mq.messages") == [("c",)]


def test_a_new_queue_has_nothing_that_was_sent_while_its_namesake_was_dropped(db):
    with transaction(db) as sender:
        sender.execute("SELECT scheduler_mq.send('q', 't', 'late')")
        db.rows("SELECT scheduler_mq.drop_queue('q')")
    db.rows("SELECT scheduler_mq.create_queue('q')")
    assert not read(db, "q")


def test_a_member_touches_no_message_of_another_queue_even_by_its_id(db):
    [message] = fill(db, "other", "a")
    with log_in(db, new_role(db, "member", "queue", queue="q")) as conn:
        for queue in ("q", "other"):
            for call in ("ack(%s, %s)", "hide(%s, %s, '1 hour')"):
                done = conn.execute(f"SELECT scheduler_mq.{call}", [queue, message])
                assert done.fetchone() == (False,)
    assert read(db, "other") == [(message, "t", "a", 1)]


@pytest.mark.parametrize("view", ["messages", "queues"])
def test_a_members_own_view_lends_no_other_queue(db, view):
    fill(db, "q", "a")
    fill(db, "other", "b")
    member, stranger = new_role(db, "member", "queue", queue="q"), new_role(db, "stranger")
    db.rows(f"CREATE SCHEMA theirs; GRANT ALL ON SCHEMA theirs TO {member}, {stranger}")
    with log_in(db, member) as conn:
        conn.execute(f"CREATE VIEW theirs.lent AS SELECT queue FROM scheduler_mq.{view}")
        conn.execute("GRANT SELECT ON theirs.lent TO PUBLIC")
        assert conn.execute("TABLE theirs.lent").fetchall() == [("q",)]
    with log_in(db, stranger) as conn:
        assert conn.execute("TABLE theirs.lent").fetchall() == []
        db.rows(f"GRANT SELECT (queue) ON scheduler_mq.{view} TO {stranger}")
        assert len(conn.execute("TABLE theirs.lent").fetchall()) == 2


def send_many(db, messages):
    send = "SELECT array_agg(scheduler_mq.send('q', 't', 'b')) FROM generate_series(1, %s)"
    return db.value(send, messages)


def hide_all(db, messages, hide_for):
    hide_each = "SELECT scheduler_mq.hide('q', id, %s) FROM unnest(%s::bigint[]) id"
    db.rows(hide_each, hide_for, messages)


@pytest.mark.parametrize("held_ahead", [0, 2500])
@pytest.mark.parametrize("lapsed", [0, 5, 32, 300, 2100])
def test_the_oldest_comes_first_wherever_held_and_lapsed_ones_lie(db, held_ahead, lapsed):
    hide_all(db, send_many(db, held_ahead) or [], "1 hour")
    mixed = send_many(db, lapsed + 100)
    random.Random(lapsed).shuffle(mixed)
    held, visible = mixed[:50], mixed[50:]
    hide_all(db, held, "1 hour")
    hide_all(db, visible[:lapsed], "0")
    given = []
    while batch := read(db, "q", most=len(given) % 40 + 1):
        given += [message.id for message in batch]
    assert given == sorted(visible)


def test_a_message_that_commits_late_is_read_in_its_place(db):
    with transaction(db) as sender:
        [late] = sender.execute("SELECT scheduler_mq.send('q', 't', 'late')").fetchone()
        lapsed, new = send_many(db, 2)
        assert read(db, "q", "0", 1)[0].id == lapsed
    assert [read(db, "q", most=1)[0].id for _ in range(3)] == [late, lapsed, new]


def test_a_reader_locks_only_the_lapsed_messages_that_it_takes(db):
    messages = send_many(db, 5)
    read(db, "q", "0", 3)
    with transaction(db) as conn:
        conn.execute("SELECT scheduler_mq.read('q', '1 hour', 2)")
        assert [message.id for message in read(db, "q")] == messages[2:]


@pytest.mark.parametrize("analyzed", [False, True], ids=["no statistics", "analyzed when empty"])
@pytest.mark.parametrize(("held", "lapsed"), [(5000, 0), (5000, 3), (0, 5000)])
def test_read_and_ack_look_at_few_of_many_messages(db, held, lapsed, analyzed):
    if analyzed:
        db.rows("VACUUM ANALYZE scheduler_mq.message")
    consume = "SELECT scheduler_mq.ack('q', id) FROM scheduler_mq.read('q', '1 hour', 5)"
    for _ in range(10):  # so that the plans are those of a queue that is nearly empty
        send_many(db, 1)
        db.rows(consume)
    messages = send_many(db, lapsed + held + 10)
    hide_all(db, messages[:lapsed], "0")
    hide_all(db, messages[lapsed : lapsed + held], "1 hour")
    with rows_read(db.conn, "scheduler_mq.message") as looked_at:
        assert db.rows(consume) == [(True,)] * 5
        assert 0 < looked_at() < 100


def test_what_was_just_read_costs_the_next_read_few_pages(db):
    db.rows("ALTER TABLE scheduler_mq.message SET (autovacuum_enabled = off)")
    first = send_many(db, 20_010)[20_000]
    read(db, "q", "1 hour", 20_000)
    pages = "SELECT pg_stat_get_xact_blocks_fetched('scheduler_mq.message_never_held'::regclass)"
    assert read(db, "q", most=1)[0].id == first
    with db.conn.transaction():
        before = db.value(pages)
        assert read(db, "q", most=1)[0].id == first + 1
        assert 0 < db.value(pages) - before < 40  # with an entry for each message, 100
