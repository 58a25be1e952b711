"""nats_publish: a notification, or a signed request that waits for its acknowledgement."""

from functools import lru_cache, partial

from handlers import BatchHandler, Context, Delivery, Firing, Sender
from handlers.transport.acknowledgements import read_acknowledgement
from handlers.transport.bridge import Bridge
from handlers.transport.message import Message, check_headers, check_subject, headers_for
from handlers.transport.signing import SigningSender
from jobs.errors import BadInput
from jobs.payload import Payload, body_text, is_slip, refuse_unknown, text_at

ACTION = "nats_publish"

_KEYS = frozenset({"subject", "receiver", "body", "headers", "expect"})
# One letter from a key of ours, but far more likely meant as they are.
_ORDINARY_WORDS = frozenset({"received", "expert", "subjects", "boy"})
_LONGEST_SLIP = max(map(len, _KEYS)) + 1
_LONGEST_RECEIVER = 200


def check_receiver(receiver: str) -> None:
    if not 0 < len(receiver) <= _LONGEST_RECEIVER or not receiver.isprintable():
        raise BadInput(
            f"'receiver' must be a name of 1 to {_LONGEST_RECEIVER} printable characters"
        )


class NatsPublish(BatchHandler):
    timeout = 5.0

    def check(self, payload: Payload) -> None:
        if "body" in payload:
            refuse_unknown(payload, _KEYS)  # they would go nowhere
        elif not _KEYS.issuperset(payload):
            _refuse_near_misses(payload)
        check_subject("subject", text_at(payload, "subject"))
        if "receiver" in payload:
            check_receiver(text_at(payload, "receiver"))
        elif "expect" in payload:
            raise BadInput("'expect' needs a 'receiver': a notification gets no reply")
        if "headers" in payload:
            check_headers(payload["headers"])

    def open(self, context: Context) -> None:
        self._context = context
        self._bridge = context.shared(Bridge)
        self._signing = SigningSender(context)

    def senders(self) -> list[Sender]:
        return [self._bridge, self._signing]

    def prepare(self, firing: Firing) -> Delivery:
        payload = firing.payload
        self.check(payload)
        headers = headers_for(firing, self._context.installation.id, payload.get("headers", {}))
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
