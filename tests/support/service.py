"""A tenant's service, which reaches the scheduler over NATS. It signs with PyJWT."""

import hashlib
import json
import time
from typing import NamedTuple
from uuid import uuid4

import jwt

from tests.support.command import COMMAND
from tests.support.servers import wait_for
from tests.support.tenants import put_tenant

SERVING = [*COMMAND, "run", "--serve-nats"]
NO_RESPONDERS = 0


class Signed(NamedTuple):
    subject: str
    body: bytes
    headers: dict


class Reply(NamedTuple):
    code: int
    body: dict
    headers: dict


def read_reply(message):
    if not message.body:
        return Reply(NO_RESPONDERS, {}, message.headers)
    code = int(message.headers.get("Nats-Service-Error-Code", 200))
    return Reply(code, json.loads(message.body), message.headers)


def trigger(tenant, **fields):
    payload = {"subject": f"{tenant}.run", "body": {}}
    return {"schedule": "0 0 1 1 *", "action": "nats_publish", "payload": payload} | fields


class Service:
    """Making one makes its tenant. `client` is a NatsClient, and may be replaced."""

    def __init__(self, db, client, tenant, allow=None, **limits):
        put_tenant(db, tenant, allow or {"nats_publish": {"subjects": [f"{tenant}.>"]}}, **limits)
        self.client, self.tenant = client, tenant
        self.key = db.value("SELECT scheduler.tenant_key_for(%s)", tenant)

    def sign(self, endpoint, body, key=None, algorithm="HS256", **changes):
        """A claim that is None is left out."""
        subject = f"scheduler.v1.{endpoint}"
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        claims = {
            "sub": self.tenant,
            "aud": "scheduler",
            "exp": int(time.time()) + 240,
            "jti": uuid4().hex,
            "nats_subject": subject,
            "body_sha256": hashlib.sha256(body).hexdigest(),
        } | changes
        claims = {name: value for name, value in claims.items() if value is not None}
        secret = None if algorithm == "none" else jwt.Key.load(key or self.key, algorithm)
        token = jwt.encode(claims, secret, algorithm)
        return Signed(subject, body, {"Authorization": f"Bearer {token}"})

    def send(self, signed):
        return read_reply(self.client.request(*signed)[0])

    def send_all(self, requests):
        """Without waiting for a reply in between. The replies are in the requests' order."""
        inbox = f"_INBOX.{uuid4().hex}"
        heard = self.client.subscribe(f"{inbox}.*")
        for number, signed in enumerate(requests):
            self.client.publish(*signed, reply=f"{inbox}.{number}")
        wait_for(lambda: len(heard) >= len(requests), 120, "every reply")
        heard.sort(key=lambda message: int(message.subject.rpartition(".")[2]))
        return [read_reply(message) for message in heard]

    def ask(self, endpoint, **body):
        return self.send(self.sign(endpoint, body))

    def must(self, endpoint, **body):
        reply = self.ask(endpoint, **body)
        assert reply.code == 200, reply
        return reply.body

    def put(self, name, **fields):
        return self.must("jobs.put", name=name, **trigger(self.tenant, **fields))

    def wait_until_served(self):
        wait_for(lambda: self.ask("jobs.list", limit=1).code == 200, what="the service")


def instances(client, expected):
    """Waits until at least so many daemons answer a PING, and returns their ids."""

    def answered():
        inbox = f"_INBOX.{uuid4().hex}"
        heard = client.subscribe(inbox)
        client.publish("$SRV.PING.scheduler", reply=inbox)
        time.sleep(0.1)
        ids = [json.loads(message.body)["id"] for message in heard if message.body]
        return len(ids) >= expected and ids

    return wait_for(answered, what=f"{expected} daemons to serve")
