"""Passwords, tokens, keys, TLS and inboxes. A refused login says why and shows no secret."""

import ssl
import subprocess

import nkeys
import pytest

from tests.support.nats_client import NatsClient
from tests.support.nats_identity import Identity
from tests.support.proxy import TlsRelay
from tests.support.scripts import put_script
from tests.support.servers import Daemon, Nats

SECRET = "s3cr@t/:,x"
ENCODED = "s3cr%40t%2F%3A%2Cx"
USER = Identity(nkeys.PREFIX_BYTE_USER)
SEED = USER.seed.decode()
WITH_NKEY = f"authorization {{ users: [{{nkey: {USER.key}}}] }}"


def notify(db, start, secret="s3cr", **env):
    daemon = start(db, **env)
    record = db.once("nats_publish", {"subject": "t"})
    daemons = db.rows("SELECT * FROM scheduler.daemons")  # a stop deletes its row
    assert daemons and daemon.stop() == 0
    told = daemon.log + str(record) + str(daemons)
    assert secret not in told and "Traceback" not in told
    return record


def test_password(db, start):
    with Nats(f'authorization {{ user: d, password: "{SECRET}" }}') as nats:
        in_url = nats.url.replace("//", f"//d:{ENCODED}@")
        assert notify(db, start, NATS_URL=in_url).status == "succeeded"
        apart = {"NATS_URL": nats.url, "NATS_USER": "d"}
        assert notify(db, start, **apart, NATS_PASSWORD=SECRET).status == "succeeded"
        wrong = notify(db, start, **apart, NATS_PASSWORD=SECRET + "x")
        assert wrong.status == "failed" and "authorization violation" in wrong.error.lower()


def test_token(db, start):
    with Nats(f'authorization {{ token: "{SECRET}" }}') as nats:
        url = nats.url.replace("//", f"//{ENCODED}@")
        assert notify(db, start, NATS_URL=url).status == "succeeded"
        assert notify(db, start, NATS_URL=nats.url, NATS_TOKEN=SECRET).status == "succeeded"
        wrong = notify(db, start, NATS_URL=nats.url, NATS_TOKEN=SECRET + "x")
        assert wrong.status == "failed" and "authorization violation" in wrong.error.lower()


def test_nkey(db, start, tmp_path):
    stranger = Identity(nkeys.PREFIX_BYTE_USER).seed.decode()

    def with_file(text, seed):
        (file := tmp_path / "d.nk").write_text(text)
        return notify(db, start, seed[:20], NATS_URL=nats.url, NATS_NKEY=file)

    with Nats(WITH_NKEY) as nats:
        framed = f"-----BEGIN USER NKEY SEED-----\r\n{SEED}\r\n------END USER NKEY SEED------\r\n"
        for text in (SEED, f"{SEED}\n{USER.key}\n", framed):
            assert with_file(text, SEED).status == "succeeded"
        wrong = with_file(stranger, stranger)
        assert wrong.status == "failed" and "authorization violation" in wrong.error.lower()


def test_a_shell_command_is_given_no_login(db, start, tmp_path):
    (file := tmp_path / "d.nk").write_text(SEED)
    put_script(tmp_path, "show", "env")
    with Nats(WITH_NKEY) as nats:
        start(db, NATS_URL=nats.url, NATS_NKEY=file, NATS_TOKEN=SECRET, SCHEDULER_COMMANDS=tmp_path)
        assert db.once("nats_publish", {"subject": "t"}).status == "succeeded"
        shown = db.once("run_command", {"command": "show"}).detail
    assert "SCHEDULER_JOB_NAME=" in shown
    assert not any(text in shown for text in ("NATS_", "s3cr", SEED))


@pytest.fixture
def secured():
    """A server that wants a client certificate. Each side's certificate is its own authority."""
    nats = Nats("tls { cert_file: server.pem, key_file: server.key, ca_file: d.pem, verify: true }")
    for name in ("server", "d"):
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
            f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
            f" -keyout {name}.key -out {name}.pem"
        )
        subprocess.run(
            command.split(), cwd=nats.dir, check=True, capture_output=True, **nats.account
        )
    with nats:
        yield nats


def test_tls(db, start, secured):
    folder, url = secured.dir, secured.url.replace("nats:", "tls:")
    trust = {"NATS_CA": folder / "server.pem"}
    login = {"NATS_CERT": folder / "d.pem", "NATS_KEY": folder / "d.key"}
    assert notify(db, start, NATS_URL=url, **trust, **login).status == "succeeded"
    assert notify(db, start, NATS_URL=secured.url, **trust, **login).status == "succeeded"
    assert notify(db, start, NATS_URL=url, **trust).status == "failed"
    untrusted = notify(db, start, NATS_URL=url, **login, NATS_CA=folder / "d.pem")
    assert untrusted.status == "failed" and "certificate" in untrusted.error


def test_tls_first(db, start, nats, secured):
    """nats-server has this from 2.10.4, so a relay does the handshake for it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(secured.dir / "server.pem", secured.dir / "server.key")
    with TlsRelay(nats.port, context) as relay:
        first = {"NATS_URL": relay.url(nats.url), "NATS_TLS_FIRST": "true"}
        trusted = secured.dir / "server.pem"
        assert notify(db, start, **first, NATS_CA=trusted).status == "succeeded"
        assert notify(db, start, **first, SSL_CERT_FILE=trusted).status == "succeeded"
        untrusted = notify(db, start, **first)
        assert untrusted.status == "failed" and "certificate" in untrusted.error
        off = first | {"NATS_TLS_FIRST": "false"}
        unanswered = notify(db, start, **off, NATS_CA=trusted)
        assert unanswered.status == "failed" and "no answer" in unanswered.error


@pytest.mark.parametrize("by", ["url", "ca", "first"])
def test_a_server_without_tls_is_refused_when_tls_was_asked_for(db, start, nats, secured, by):
    asked = {
        "url": {"NATS_URL": nats.url.replace("nats:", "tls:")},
        "ca": {"NATS_URL": nats.url, "NATS_CA": secured.dir / "server.pem"},
        "first": {"NATS_URL": nats.url, "NATS_TLS_FIRST": "1"},
    }
    assert notify(db, start, **asked[by]).status == "failed"


def test_creds(db, start, tmp_path):
    prefixes = nkeys.PREFIX_BYTE_OPERATOR, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_USER
    operator, account, user = map(Identity, prefixes)
    system, unlimited = Identity(nkeys.PREFIX_BYTE_ACCOUNT), {"subs": -1, "data": -1, "payload": -1}
    limits = unlimited | {"conn": -1, "imports": -1, "exports": -1, "wildcards": True}
    accounts = ", ".join(
        f'{each.key}: "{operator.issue(each, "account", limits=limits)}"'
        for each in (account, system)
    )
    (creds := tmp_path / "d.creds").write_text(
        f"-----BEGIN NATS USER JWT-----\n{account.issue(user, 'user', **unlimited)}\n"
        "------END NATS USER JWT------\n\n"
        f"-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n------END USER NKEY SEED------\n"
    )
    config = (
        f'operator: "{operator.issue(operator, "operator")}"\nsystem_account: {system.key}\n'
        f"resolver: MEMORY\nresolver_preload: {{ {accounts} }}\n"
    )
    with Nats(config) as nats:
        assert notify(db, start, NATS_URL=nats.url, NATS_CREDS=creds).status == "succeeded"
        assert notify(db, start, NATS_URL=nats.url).status == "failed"


def test_every_reply_comes_under_the_inbox_prefix(db, start):
    narrow = '{user: d, password: d, permissions: {subscribe: "to.d.>"}}'
    ask = "nats_publish", {"subject": "ask", "receiver": "r"}

    def send(subject):
        payload = {"queue": f"jetstream:{subject}", "message_type": "t", "body": "b"}
        return db.once("send_mq_message", payload)

    with (
        Nats(f"authorization {{ users: [{narrow}, {{user: t, password: t}}] }}") as nats,
        NatsClient(nats, "t", "t") as client,
    ):
        login = {"NATS_URL": nats.url, "NATS_USER": "d", "NATS_PASSWORD": "d"}
        client.make_stream("S", "kept")
        client.respond("ask", b"done")
        questions = client.subscribe("$JS.API.STREAM.NAMES")
        daemon = start(db, **login, NATS_INBOX_PREFIX="to.d")
        assert db.once(*ask).detail == "done"
        assert send("kept").status == "succeeded"
        assert "no such queue" in send("nowhere").error
        client.flush()
        assert [question.reply[:5] for question in questions] == ["to.d."]
        assert daemon.stop() == 0 and "Violation" not in nats.log

        start(db, **login, NATS_INBOX_PREFIX="to.other")
        for record in (db.once(*ask), send("kept")):
            assert record.status == "failed" and "may not subscribe to to.other.>" in record.error


FILES = {
    "seed": SEED,
    "public": USER.key,
    "account": Identity(nkeys.PREFIX_BYTE_ACCOUNT).seed.decode(),
    "damaged": SEED[:30] + ("B" if SEED[30] == "A" else "A") + SEED[31:],
    "cut": f"-----BEGIN NATS USER JWT-----\nx\n-----BEGIN USER NKEY SEED-----\n{SEED[:40]}\n",
}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"NATS_TOKEN": SECRET, "NATS_USER": "s3cr"}, "NATS_TOKEN: NATS_USER is set too"),
        ({"NATS_TOKEN": SECRET, "NATS_URL": "s3cr@{server}"}, "NATS_TOKEN: NATS_URL holds a login"),
        ({"NATS_NKEY": "{seed}", "NATS_URL": "d:s3cr@{server}"}, "NATS_NKEY: NATS_URL holds a"),
        ({"NATS_NKEY": "{seed}", "NATS_USER": "s3cr"}, "NATS_NKEY: NATS_USER is set too"),
        ({"NATS_NKEY": "{seed}", "NATS_CREDS": "{seed}"}, "NATS_NKEY: NATS_CREDS is set too"),
        ({"NATS_NKEY": "{contents}"}, "NATS_NKEY: cannot read the file: No such file"),
        ({"NATS_CREDS": "{contents}"}, "give a file's name, not its contents"),
        ({"NATS_CERT": "{contents}", "NATS_KEY": SECRET}, "NATS_CERT and NATS_KEY: "),
        ({"NATS_NKEY": "{public}"}, "NATS_NKEY: the file holds no user's seed"),
        ({"NATS_NKEY": "{account}"}, "NATS_NKEY: the file holds no user's seed"),
        ({"NATS_NKEY": "{damaged}"}, "NATS_NKEY: the seed in the file is damaged"),
        ({"NATS_CREDS": "{cut}"}, "NATS_CREDS: the file holds no user's seed"),
        ({"NATS_TLS_FIRST": "s3cr"}, "NATS_TLS_FIRST: must be true, false"),
        *[
            ({"NATS_INBOX_PREFIX": prefix}, "NATS_INBOX_PREFIX: join words")
            for prefix in ("a.", "a..b", "a.>", "a*", "a b", "a\r\nb")
        ],
        ({"NATS_INBOX_PREFIX": "é" * 129}, "NATS_INBOX_PREFIX: may have 256 bytes"),
        ({"NATS_INBOX_PREFIX": "$JS.ACK"}, "NATS_INBOX_PREFIX: NATS keeps"),
        ({"NATS_INBOX_PREFIX": "_R_"}, "NATS_INBOX_PREFIX: NATS keeps"),
    ],
)
def test_a_bad_login_stops_the_start(postgres, tmp_path, settings, words):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    blanks = {name: tmp_path / name for name in FILES}
    blanks |= {"contents": SEED, "server": f"127.0.0.1:{postgres.port}"}
    env = {k: v.format(**blanks) for k, v in ({"NATS_URL": "{server}"} | settings).items()}
    with Daemon(postgres.url("none"), **env) as daemon:
        assert daemon.process.wait(30) == 2
        assert words in daemon.log and len(daemon.log.splitlines()) == 1
        assert "s3cr" not in daemon.log and SEED[:20] not in daemon.log
