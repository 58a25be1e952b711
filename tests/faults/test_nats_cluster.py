"""A cluster of three: nodes that are down, hung or leaving, and streams that elect a leader."""

import json
import signal
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.faults.harm import frozen
from tests.faults.test_nats import firing_ids
from tests.faults.watch import SECONDLY, settle
from tests.support.nats_client import NatsClient
from tests.support.servers import Nats, free_port, wait_for

NOTE = "nats_publish", {"subject": "t.note"}
ASK = "nats_publish", {"subject": "t.ask", "receiver": "r"}
LOGIN = "authorization { user: d, password: d }\n"


@contextmanager
def cluster(*configs):
    """A node for each of `configs`, once each has a route to every other."""
    ports = [free_port() for _ in configs]
    routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports)
    with ExitStack() as stack:
        nodes = []
        for port, config in zip(ports, configs, strict=True):
            joined = f'cluster {{ name: c, listen: "127.0.0.1:{port}", routes: [{routes}] }}\n'
            named = f'server_name: n{port}\nlame_duck_grace_period: "2s"\n'
            nodes.append(stack.enter_context(Nats(named + joined + config)))
        wait_for(lambda: any("new metadata leader" in node.log for node in nodes))
        yield nodes


@pytest.fixture
def nodes():
    with cluster(LOGIN, LOGIN, LOGIN) as nodes:
        yield nodes


def with_login(*nodes):
    return ",".join(node.url.replace("//", "//d:d@") for node in nodes)


def lose(node, daemon):
    losses = daemon.log.count("lost the connection to NATS")
    node.stop(signal.SIGKILL)
    wait_for(lambda: daemon.log.count("lost the connection to NATS") > losses)


def test_with_its_only_seed_down_it_uses_the_other_nodes_and_fails_nothing(db, start, nodes):
    daemon = start(db, NATS_URL=with_login(nodes[0]))
    assert db.once(*NOTE).status == "succeeded"
    with frozen(nodes[1].process.pid), NatsClient(nodes[2], "d", "d") as client:
        heard = client.subscribe("t.note")
        lose(nodes[0], daemon)
        record = db.once(*NOTE)
        assert record.status == "succeeded"
        assert record.id in wait_for(lambda: firing_ids(heard))
    assert "unavailable" not in daemon.log


def test_hung_seeds_cost_no_firing(db, start):
    with Nats() as first, Nats() as second, Nats() as third, Nats() as healthy:
        db.put("job", *NOTE)
        firing = db.fire("job")
        with frozen(first.process.pid), frozen(second.process.pid), frozen(third.process.pid):
            start(db, NATS_URL=",".join(each.url for each in (first, second, third, healthy)))
            assert db.outcome(firing).status == "succeeded"


def test_it_leaves_a_lame_duck_and_loses_nothing_in_flight(db, start, nodes):
    daemon = start(db, NATS_URL=with_login(nodes[0]))
    with NatsClient(nodes[2], "d", "d") as client:
        slow = client.subscribe("slow")
        heard = client.respond("t.*", b"ok")
        wait_for(lambda: db.once(*ASK, name="first").status == "succeeded")
        db.put("slow", "nats_publish", {"subject": "slow", "receiver": "r"}, timeout=60)
        waiting = db.fire("slow")
        wait_for(lambda: slow)
        heard.clear()
        with db.conn.transaction():
            for n in range(100):
                db.put(f"tick{n}", *(NOTE if n % 2 else ASK), SECONDLY, overlap=True)
        wait_for(lambda: heard)
        nodes[0].enter_lame_duck_mode()
        nodes[0].process.wait(60)
        client.publish(slow[0].reply, b"at last")
        assert db.outcome(waiting).detail == "at last"
        before = len(heard)
        wait_for(lambda: len(heard) > before)
        settle(db)
        records = db.rows("SELECT * FROM scheduler.firings WHERE job_name LIKE 'tick%'")
        assert {record.status for record in records} == {"succeeded"}
        wait_for(lambda: len(heard) >= len(records))
        assert firing_ids(heard) == {record.id: 1 for record in records}
    assert "lame-duck" in daemon.log and "lost the connection" not in daemon.log


def test_a_lame_duck_with_no_successor_serves_to_its_end(db, start, nats):
    daemon = start(db, NATS_URL=nats.url)
    assert db.once(*NOTE).status == "succeeded"
    nats.enter_lame_duck_mode()
    wait_for(lambda: "lame duck" in nats.log)
    assert {db.once(*NOTE).status for _ in range(10)} == {"succeeded"}
    nats.stop(signal.SIGKILL)
    wait_for(lambda: "NATS is unavailable" in daemon.log)
    assert db.once(*NOTE).status == "failed"


def test_a_stream_without_a_leader_is_not_called_missing(db, start, nodes):
    def send(subject):
        letter = {"queue": f"jetstream:{subject}", "message_type": "t", "body": ""}
        return db.once("send_mq_message", letter)

    with NatsClient(nodes[0], "d", "d") as client:
        wanted = json.dumps({"name": "S", "subjects": ["s.x"], "num_replicas": 3}).encode()
        wait_for(
            lambda: b"error" not in client.request("$JS.API.STREAM.CREATE.S", wanted)[0].body,
            what="all three nodes to take part",
        )
        info = json.loads(client.request("$JS.API.STREAM.INFO.S")[0].body)
    [leader] = [
        node for node in nodes if f"server_name: {info['cluster']['leader']}\n" in node.config
    ]
    start(db, NATS_URL=with_login(*[node for node in nodes if node is not leader]))
    wait_for(lambda: send("s.x").status == "succeeded")
    assert "no such queue" in send("absent").error
    leader.stop(signal.SIGKILL)
    records = []
    wait_for(lambda: records.append(send("s.x")) or records[-1].status == "succeeded", 60)
    errors = [record.error for record in records if record.status == "failed"]
    assert errors and all("leader" in error or "unavailable" in error for error in errors), errors
    assert not any("no such queue" in error for error in errors)


@pytest.fixture
def certificates():
    """Two certificates, and ca.pem, which trusts both. Only `good` is for localhost."""
    with Nats() as holder:  # its folder is one that the servers can read
        for name, host in (("good", "DNS:localhost"), ("other", "IP:127.0.0.1")):
            command = (
                "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
                f" -subj /CN={name} -addext subjectAltName={host}"
                f" -keyout {name}.key -out {name}.pem"
            )
            subprocess.run(
                command.split(), cwd=holder.dir, check=True, capture_output=True, **holder.account
            )
        both = [(holder.dir / f"{name}.pem").read_text() for name in ("good", "other")]
        (holder.dir / "ca.pem").write_text("".join(both))
        yield holder.dir


@pytest.mark.parametrize("trust", ["NATS_CA", "SSL_CERT_FILE"], ids=["asked for", "server's wish"])
@pytest.mark.parametrize("peer", ["good", "other", None])
def test_a_learnt_address_passes_the_seeds_tls_checks(db, start, certificates, trust, peer):
    def config(name):
        files = f'cert_file: "{certificates}/{name}.pem", key_file: "{certificates}/{name}.key"'
        return LOGIN + (f"tls {{ {files} }}" if name else "")

    with cluster(config("good"), config(peer)) as (seed, _):
        url = f"nats://d:d@localhost:{seed.port}"
        daemon = start(db, NATS_URL=url, **{trust: certificates / "ca.pem"})
        assert db.once(*NOTE).status == "succeeded"
        lose(seed, daemon)
        record = db.once(*NOTE)
    if peer == "good":
        assert record.status == "succeeded"
    else:
        assert record.status == "failed" and "tls://127.0.0.1" in record.error
