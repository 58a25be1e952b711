"""The service over NATS, through outages and floods."""

import signal
from contextlib import closing

import pytest

from handlers.transport.micro import FULL_BACKLOGS, MOST_REQUESTS
from tests.faults.test_nats_cluster import cluster
from tests.faults.watch import sleepers
from tests.support.database import Database
from tests.support.nats_client import NatsClient
from tests.support.servers import wait_for
from tests.support.service import NO_RESPONDERS, SERVING, Service, instances, read_reply, trigger


@pytest.fixture
def serve(nats, client, start):
    def serve(db, **options):
        db.daemon = start(db, command=SERVING, NATS_URL=nats.url, **options)
        billing = Service(db, client, "billing")
        billing.wait_until_served()
        billing.put("a", overlap=True)
        return billing

    return serve


def test_it_says_503_while_the_database_is_down_and_then_comes_back(own_db, serve):
    billing = serve(own_db)
    own_db.postgres.stop()
    signed = billing.sign("jobs.put", trigger("billing", name="b"))
    assert [reply.code for reply in billing.send_all([signed] * 3)] == [503] * 3
    assert instances(billing.client, 1)
    own_db.postgres.start()
    billing.wait_until_served()
    assert billing.send(signed).body["job"]["version"] == 1


def test_a_connection_that_died_idle_costs_no_request(db, serve):
    billing = serve(db)
    for _ in range(3):
        assert db.value(
            "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity"
            " WHERE application_name = 'scheduler service' AND usename = current_user"
        )
        billing.put("b")


@pytest.mark.parametrize("committed", [True, False])
def test_a_change_in_doubt_is_made_once_when_it_is_sent_again(db, proxy, serve, committed):
    billing = serve(db, url=proxy.url(db.url))
    signed, replies = billing.sign("jobs.fire", {"name": "a"}), billing.client.subscribe("_INBOX.a")
    trap = proxy.trap(b"carry_out", answer=committed)
    billing.client.publish(*signed, reply="_INBOX.a")
    assert trap.caught.wait(30)
    if committed:
        wait_for(lambda: db.firings("billing/a"))
    trap.cut()
    reply = read_reply(wait_for(lambda: replies)[0])
    assert reply.code == 503
    assert "same token" in reply.body["error"]
    assert billing.send(signed).code == (409 if committed else 200)
    wait_for(lambda: db.firings("billing/a") and not db.rows("TABLE scheduler.request"))
    assert len(db.firings("billing/a")) == 1


def test_behind_a_hung_database_the_backlog_is_bounded_and_nothing_is_done_late(db, proxy, serve):
    billing = serve(db, url=proxy.url(db.url))
    client, signed = billing.client, billing.sign("jobs.fire", {"name": "a"})
    trap = proxy.trap(b"carry_out")
    client.publish(*billing.sign("jobs.list", {}))
    assert trap.caught.wait(30)
    replies = client.subscribe("_INBOX.a")
    for _ in range(MOST_REQUESTS + 49):
        client.publish(*signed, reply="_INBOX.a")
    wait_for(lambda: len(replies) >= 50)
    assert [read_reply(reply).code for reply in replies] == [429] * 50
    wait_for(lambda: billing.send(signed).code == 503)
    trap.release()
    wait_for(lambda: len(replies) == MOST_REQUESTS + 49)
    assert {read_reply(reply).code for reply in replies[50:]} == {503}
    assert not db.rows("SELECT id FROM scheduler.firings UNION SELECT id FROM scheduler.request")
    assert billing.send(signed).code == 200


def test_a_tenants_backlog_neither_shuts_out_another_nor_goes_ahead_of_it(db, proxy, serve):
    billing = serve(db, url=proxy.url(db.url))
    client, sales = billing.client, Service(db, billing.client, "sales")
    listing, put = billing.sign("jobs.list", {}), sales.sign("jobs.put", trigger("sales", name="a"))
    trap, replies = proxy.trap(b"carry_out"), client.subscribe("_INBOX.a.*")
    client.publish(*billing.sign("jobs.list", {}))
    assert trap.caught.wait(30)
    for _ in range(MOST_REQUESTS - 1):
        client.publish(*listing, reply="_INBOX.a.billing")
    client.publish(*put, reply="_INBOX.a.sales")
    assert billing.send(listing).code == 429
    trap.release()
    wait_for(lambda: len(replies) == MOST_REQUESTS)
    (served,) = [reply for reply in replies[:2] if reply.subject == "_INBOX.a.sales"]
    assert read_reply(served).code == 200


def test_made_up_tenants_together_have_a_bounded_backlog(db, proxy, serve):
    billing = serve(db, url=proxy.url(db.url))
    names = [f"nobody{n}" for n in range(2 * FULL_BACKLOGS)]
    forged = [billing.sign("jobs.get", {}, sub=name) for name in names]
    trap = proxy.trap(b"carry_out")
    billing.client.publish(*billing.sign("jobs.list", {}))
    assert trap.caught.wait(30)
    for signed in forged * (MOST_REQUESTS // 2):
        billing.client.publish(*signed)
    assert billing.ask("jobs.list").code == 429
    trap.release()
    billing.wait_until_served()


def test_a_flood_costs_no_firing_its_outcome(db, nats, serve):
    billing = serve(db)
    billing.client.respond("asked", b"{}")
    db.put("ask", "nats_publish", {"subject": "asked", "receiver": "r"}, overlap=True, timeout=60)
    forged, fired = billing.sign("jobs.put", b"x" * 200_000, key="k" * 64), []
    with NatsClient(nats) as flooder:
        for _ in range(20):
            fired.append(db.fire("ask"))
            for _ in range(100):
                flooder.publish(*forged, reply="_INBOX.nobody")
    assert {db.outcome(firing).status for firing in fired} == {"succeeded"}
    billing.wait_until_served()


def test_it_comes_back_after_a_restart_of_nats(db, nats, serve):
    billing = serve(db)
    nats.stop(signal.SIGKILL)
    wait_for(lambda: db.value("SELECT links ->> 'NATS service' FROM scheduler.daemons"))
    nats.start()
    with NatsClient(nats) as billing.client:
        billing.wait_until_served()
        events = billing.client.subscribe("scheduler.v1.events.billing.succeeded")
        billing.must("jobs.fire", name="a")
        wait_for(lambda: events)


def test_it_leaves_a_lame_duck_and_answers_every_request(db, start):
    with cluster("", "") as (duck, other), NatsClient(other) as client:
        start(db, command=SERVING, NATS_URL=duck.url)
        billing = Service(db, client, "billing")
        billing.wait_until_served()
        duck.enter_lame_duck_mode()
        while duck.process.poll() is None:
            billing.put("a")
        billing.put("a")


def test_a_daemon_that_drains_leaves_the_requests_to_others(db, serve):
    billing = serve(db, SCHEDULER_DRAIN="10m")
    db.put_sql("long", "SELECT pg_sleep(600)")
    db.fire("long")
    wait_for(lambda: sleepers(db))  # a stop hands back what is claimed but has not begun
    db.daemon.process.terminate()
    wait_for(lambda: billing.ask("jobs.list").code == NO_RESPONDERS)
    assert db.daemon.process.poll() is None


def test_a_copys_daemon_takes_no_request_until_it_is_thawed(db, nats, client, start):
    billing = Service(db, client, "billing")
    db.close()
    with closing(Database(db.postgres, f"TEMPLATE {db.name}", install=False)) as clone:
        clone.url = db.postgres.url(clone.name, db.name)
        start(clone, command=SERVING, NATS_URL=nats.url)
        wait_for(lambda: clone.value("SELECT links ? 'NATS service' FROM scheduler.daemons"))
        wait_for(
            lambda: billing.ask("jobs.put", **trigger("billing", name="a")).code == NO_RESPONDERS
        )
        assert not clone.rows("TABLE scheduler.jobs")
        clone.rows("SELECT scheduler.thaw()")
        billing.wait_until_served()
