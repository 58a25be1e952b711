"""nats_publish: a notification, or a signed request that waits for its acknowledgement."""

from functools import lru_cache, partial

from handlers import Context, Delivery, Firing, Sender
from handlers.transport.acknowledgements import read_acknowledgement
from handlers.transport.bridge import Bridge
from handlers.transport.message import Message, check_headers, check_subject, headers_for
from handlers.transport.permissions import (
    LimitedHandler,
    check_pattern,
    check_tenants_headers,
    matches,
    with_report,
)
from handlers.transport.signing import SigningSender
from jobs.errors import BadInput
from jobs.payload import Payload, body_text, is_slip, refuse_unknown, text_at
from jobs.tenants import NAME_RULE, is_tenant_name

ACTION = "nats_publish"

_KEYS = frozenset({"subject", "receiver", "body", "headers", "expect"})
# Without a body, `tenant` and its near misses may be the application's own keys.
_KEYS_BESIDE_BODY = _KEYS | {"tenant"}
# One letter from a key of ours, but far more likely meant as they are.
_ORDINARY_WORDS = frozenset({"received", "expert", "subjects", "boy"})
_LONGEST_SLIP = max(map(len, _KEYS)) + 1
_LONGEST_RECEIVER = 200


def check_receiver(receiver: str) -> None:
    if not 0 < len(receiver) <= _LONGEST_RECEIVER or not receiver.isprintable():
        raise BadInput(
            f"'receiver' must be a name of 1 to {_LONGEST_RECEIVER} printable characters"
        )


class NatsPublish(LimitedHandler):
    timeout = 5.0
    allow_key = "subjects"
    destination_key = "subject"

    def check(self, payload: Payload) -> None:
        if "body" in payload:
            refuse_unknown(payload, _KEYS_BESIDE_BODY)  # they would go nowhere
            if "tenant" in payload and not is_tenant_name(payload["tenant"]):
                raise BadInput("'tenant' must be a tenant's name", NAME_RULE)
        elif not _KEYS.issuperset(payload):
            _refuse_near_misses(payload)
        check_subject("subject", text_at(payload, "subject"))
        if "receiver" in payload:
            check_receiver(text_at(payload, "receiver"))
        elif "expect" in payload:
            raise BadInput("'expect' needs a 'receiver': a notification gets no reply")
        if "headers" in payload:
            check_headers(payload["headers"])

    def check_destination(self, destination: str) -> None:
        check_pattern(destination)

    def check_within(self, payload: Payload, destinations: list[str]) -> None:
        if "tenant" in payload:
            raise BadInput("a tenant's job may not set 'tenant'", "its messages name its own")
        check_tenants_headers(payload)
        for pattern in destinations:
            if matches(pattern, payload["subject"]):
                return
        raise self.outside(payload["subject"])

    def open(self, context: Context) -> None:
        super().open(context)
        self._context = context
        self._bridge = context.shared(Bridge)
        self._signing = SigningSender(context)

    def senders(self) -> list[Sender]:
        return [self._bridge, self._signing]

    def prepare(self, firing: Firing) -> Delivery:
        payload = with_report(firing)
        self.check(payload)
        tenant = firing.tenant
        if tenant is not None:
            self.enforce(firing)
        elif "tenant" in payload and is_tenant_name(payload["tenant"]):
            tenant = payload["tenant"]
        installation = self._context.installation.id
        headers = headers_for(firing, installation, tenant, payload.get("headers", {}))
        message = Message(
            payload["subject"], headers, body_text(payload.get("body", payload)).encode()
        )
        if "receiver" not in payload:
            return Delivery(self._bridge, message)
        message.receiver, message.read_reply = payload["receiver"], read_acknowledgement
        if "expect" in payload:
            message.read_reply = partial(read_acknowledgement, expect=payload["expect"])
        return Delivery(self._signing, message)


def _refuse_near_misses(payload: Payload) -> None:
    """Other keys are the application's own, and travel with the payload."""
    for key in payload:
        if key not in _KEYS and len(key) <= _LONGEST_SLIP and (meant := _meant_by(key)):
            remedy = f"did you mean {meant!r}? To send it as it is, put the message in 'body'"
            raise BadInput(f"unknown key {key!r}", remedy)


@lru_cache(maxsize=1024)
def _meant_by(key: str) -> str | None:
    word = key.lower()
    if word in _ORDINARY_WORDS:
        return None
    return next((ours for ours in _KEYS if is_slip(word, ours)), None)


HANDLER = NatsPublish
