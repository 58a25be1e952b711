"""`scheduler queue`."""

from tests.sql.test_queue import fill, letter, read
from tests.support.command import scheduler, scheduler_json
from tests.support.tenants import new_role


def test_queues(db):
    scheduler(db, "queue", "create", "orders")
    assert "exists" in scheduler(db, "queue", "create", "orders").stderr
    assert "colon" in scheduler(db, "queue", "create", "a:b", code=2).stderr
    db.rows("SELECT scheduler_mq.send('orders', 't', 'b')")
    [queue] = scheduler_json(db, "queue", "list")
    assert (queue["queue"], queue["depth"]) == ("orders", 1)
    assert scheduler(db, "queue", "list").stdout.split()[3:5] == ["orders", "1"]


def test_messages_shows_the_oldest_and_takes_none(db, start):
    scheduler(db, "queue", "create", "q")
    assert "is empty" in scheduler(db, "queue", "messages", "q").stderr
    start(db)
    record = db.once("send_mq_message", letter("q", "two\nlines\033[2J"), "closing", timeout=30)
    read(db, "q", "3 hours")
    parked, _ = fill(db, "q", "parked", "new")
    db.rows("UPDATE scheduler_mq.message SET hidden_until = 'infinity' WHERE id = %s", parked)

    _, stuck, aside, new = scheduler(db, "queue", "messages", "q").stdout.splitlines()
    assert all(text in stuck for text in ("in 3h", "closing", "two lines")) and "\033" not in stuck
    assert "never" in aside and new.split()[-4:] == ["0", "now", "t", "new"]
    [first] = scheduler_json(db, "queue", "messages", "q", "-n", 1)
    assert (first["firing_id"], first["deliveries"]) == (record.id, 1)
    assert first["body"] == "two\nlines\033[2J"
    assert "oldest 2" in scheduler(db, "queue", "messages", "q", "-n", 2).stderr
    assert len(scheduler_json(db, "queue", "messages", "q", "--all")) == 3
    assert [(message.body, message.deliveries) for message in read(db, "q")] == [("new", 1)]


def test_a_consumer_purges_only_its_queue_and_the_owner_drops(db):
    for name in ("mine", "secret"):
        scheduler(db, "queue", "create", name)
        fill(db, name, "a", "b")
    url = db.postgres.url(db.name, new_role(db, "consumer", "queue", queue="mine"))
    for verb in ("messages", "purge"):
        hidden = scheduler(url, "queue", verb, "secret", code=2).stderr
        missing = scheduler(url, "queue", verb, "absent", code=2).stderr
        assert hidden == missing.replace("absent", "secret") and "no such queue" in hidden
    assert "2 messages" in scheduler(url, "queue", "purge", "mine").stderr
    depths = "SELECT queue, depth FROM scheduler_mq.queues ORDER BY 1"
    assert db.rows(depths) == [("mine", 0), ("secret", 2)]

    assert "schema's owner" in scheduler(url, "queue", "drop", "mine", code=1).stderr
    scheduler(db, "queue", "drop", "mine")
    assert db.rows(depths) == [("secret", 2)]
    assert "no such queue" in scheduler(db, "queue", "drop", "mine", code=2).stderr
    scheduler(db, "queue", "drop", "mine", "--if-exists")
