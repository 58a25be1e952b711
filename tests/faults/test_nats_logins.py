"""Passwords, tokens, TLS and creds files. A login that is refused says why and shows no secret."""

import base64
import binascii
import hashlib
import json
import os
import subprocess
import time

import nkeys
import pytest

from tests.support.servers import Nats

SECRET = "s3cr@t/:,x"
ENCODED = "s3cr%40t%2F%3A%2Cx"


def notify(db, start, **env):
    daemon = start(db, **env)
    record = db.once("nats_publish", {"subject": "t"})
    assert daemon.stop() == 0
    told = daemon.log + str(record) + str(db.rows("SELECT * FROM scheduler.daemons"))
    assert "s3cr" not in told and "Traceback" not in told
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


@pytest.mark.parametrize("by", ["url", "ca"])
def test_a_server_without_tls_is_refused_when_tls_was_asked_for(db, start, nats, secured, by):
    asked = {
        "url": {"NATS_URL": nats.url.replace("nats:", "tls:")},
        "ca": {"NATS_URL": nats.url, "NATS_CA": secured.dir / "server.pem"},
    }
    assert notify(db, start, **asked[by]).status == "failed"


class Identity:
    """An operator, account or user of NATS's decentralised authentication."""

    def __init__(self, prefix):
        raw = bytes([nkeys.PREFIX_BYTE_SEED | prefix >> 5, (prefix & 31) << 3]) + os.urandom(32)
        checksum = binascii.crc_hqx(raw, 0).to_bytes(2, "little")
        self.seed = base64.b32encode(raw + checksum).rstrip(b"=")
        self.pair = nkeys.from_seed(self.seed)
        self.key = self.pair.public_key.decode()

    def issue(self, subject, kind, **claims):
        def encode(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        body = {
            "jti": hashlib.sha256(self.seed + subject.seed).hexdigest(),
            "iat": int(time.time()),
            "iss": self.key,
            "sub": subject.key,
            "nats": {"type": kind, "version": 2, **claims},
        }
        parts = {"typ": "JWT", "alg": "ed25519-nkey"}, body
        signed = b".".join(encode(json.dumps(part).encode()) for part in parts)
        return (signed + b"." + encode(self.pair.sign(signed))).decode()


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
