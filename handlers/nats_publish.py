"""nats_publish: a notification, or a signed request that waits for its acknowledgement."""

import json

from handlers import BatchHandler, Context, Delivery, Firing, Sender
from handlers.transport.bridge import Bridge
from handlers.transport.message import (
    Message,
    Verdict,
    check_headers,
    check_subject,
    headers_for,
    no_responders,
)
from handlers.transport.signing import SigningSender
from jobs.errors import BadInput
from jobs.payload import Number, Payload, body_text, refuse_unknown, text_at
from jobs.text import RECORD_BYTES

ACTION = "nats_publish"

_KEYS = frozenset({"subject", "receiver", "body", "headers"})
_LONGEST_RECEIVER = 200
# Enough of a reply for its record to be cut, and marked so, after a whole character.
_KEPT_BYTES = 2 * RECORD_BYTES
# Lenient, so that no quirk elsewhere in a reply hides its error.
_read_json = json.JSONDecoder(strict=False, parse_int=Number, parse_float=Number).decode


def check_receiver(receiver: str) -> None:
    if not 0 < len(receiver) <= _LONGEST_RECEIVER or not receiver.isprintable():
        raise BadInput(
            f"'receiver' must be a name of 1 to {_LONGEST_RECEIVER} printable characters"
        )


class NatsPublish(BatchHandler):
    timeout = 5.0

    def check(self, payload: Payload) -> None:
        refuse_unknown(payload, _KEYS)
        check_subject("subject", text_at(payload, "subject"))
        if "receiver" in payload:
            check_receiver(text_at(payload, "receiver"))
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
        message.receiver, message.read_reply = payload["receiver"], _read_reply
        return Delivery(self._signing, message)


def _read_reply(headers: dict[str, str], body: bytes) -> Verdict:
    text = body[:_KEPT_BYTES].decode(errors="replace") or None
    try:
        reason = _refusal(headers, body)
    except RecursionError:
        error = "the reply is nested too deeply to tell whether it is an error"
        return Verdict("unknown", error, text)
    return Verdict("failed" if reason else "succeeded", reason, text)


def _refusal(headers: dict[str, str], body: bytes) -> str | None:
    if no_responders(headers, body):
        return "no responders: nobody is subscribed to the subject"
    for name in ("nats-service-error", "x-error"):
        if name in headers:
            reason = headers[name] or "the receiver gave no reason"
            code = headers.get("nats-service-error-code")
            return f"{reason} ({code})" if code else reason
    try:
        reply = _read_json(body.decode("utf-8-sig", "replace")) if body else None
    except ValueError:
        return None
    error = reply.get("error") if isinstance(reply, dict) else None
    return body_text(error) if error else None


HANDLER = NatsPublish
