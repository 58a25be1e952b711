"""nats_publish: a notification, or a signed request that waits for its acknowledgement."""

import json

from handlers import Context, Firing, Handler
from handlers.transport.batch_writer import Errand
from handlers.transport.bridge import Bridge
from handlers.transport.message import (
    Message,
    check_headers,
    check_subject,
    headers_for,
    no_responders,
)
from handlers.transport.signing import Signer
from jobs.errors import BadInput
from jobs.payload import Number, Payload, body_text, refuse_unknown, text_at
from jobs.text import RECORD_BYTES
from sql.session import Session, briefly

ACTION = "nats_publish"

_KEYS = frozenset({"subject", "receiver", "body", "headers"})
# Lenient, so that no quirk elsewhere in a reply hides its error.
_read_reply = json.JSONDecoder(strict=False, parse_int=Number, parse_float=Number).decode


def check_receiver(receiver: str) -> None:
    if not 0 < len(receiver) <= 200 or not receiver.isprintable():
        raise BadInput("'receiver' must be a name of 1 to 200 printable characters")


class NatsPublish(Handler):
    timeout = 5.0
    capacity = 10_000

    def check(self, payload: Payload) -> None:
        refuse_unknown(payload, _KEYS)
        check_subject("subject", text_at(payload, "subject"))
        if "receiver" in payload:
            check_receiver(text_at(payload, "receiver"))
        if "headers" in payload:
            check_headers(payload["headers"])

    def open(self, context: Context) -> None:
        self.context = context
        self.service = context.env.get("SCHEDULER_SERVICE_NAME") or "scheduler"
        self.bridge = context.shared(Bridge)
        self.signing: Errand[tuple[str, Message]] = Errand(context, "keys", self._sign)

    def accepting(self) -> bool:
        return self.bridge.accepting() and self.signing.accepting()

    def start(self, firings: list[Firing]) -> None:
        notifications, requests = [], {}
        for firing in firings:
            try:
                payload = firing.take_payload()
                self.check(payload)
                headers = headers_for(firing, self.context.installation, payload.get("headers", {}))
                body = body_text(payload.get("body", payload)).encode()
                message = Message(firing, payload["subject"], headers, body)
            except Exception as error:
                firing.fail(error)
                continue
            if "receiver" in payload and not self.bridge.down:
                requests[firing] = payload["receiver"], message
            elif "receiver" in payload:
                firing.end("failed", f"never sent: {self.bridge.down}")
            else:
                notifications.append(message)
        self.bridge.send(notifications)
        self.signing.submit(requests, sum([message.size for _, message in requests.values()]))

    def _sign(self, session: Session, requests: dict[Firing, tuple[str, Message]]) -> None:
        """Keys are read for each batch, so that a replaced one is used from the next request on."""
        # Sorted, so that two daemons making the same new keys cannot deadlock.
        receivers = sorted({receiver for receiver, _ in requests.values()})
        keys = session.parse(session.run(session.query("receiver_keys", receivers), briefly())[0])
        signers = {name: Signer(self.service, name, key) for name, key in keys.items()}
        for receiver, message in requests.values():
            signers[receiver].sign(message)
            message.on_reply = _acknowledged
        self.bridge.send([message for _, message in requests.values()])


def _acknowledged(firing: Firing, headers: dict[str, str], body: bytes) -> None:
    text = body[: RECORD_BYTES + 4].decode(errors="replace") or None
    try:
        reason = _refusal(headers, body)
    except RecursionError:
        firing.end("unknown", "the reply is nested too deeply to tell whether it is an error", text)
    else:
        firing.end("failed" if reason else "succeeded", reason, text)


def _refusal(headers: dict[str, str], body: bytes) -> str | None:
    if no_responders(headers, body):
        return "no responders: nobody is subscribed to the subject"
    for name in ("nats-service-error", "x-error"):
        if name in headers:
            code = headers.get("nats-service-error-code")
            return (headers[name] or "the receiver gave no reason") + (f" ({code})" if code else "")
    try:
        reply = _read_reply(body.decode("utf-8-sig", "replace")) if body else None
    except ValueError:
        return None
    error = reply.get("error") if isinstance(reply, dict) else None
    return body_text(error) if error else None


HANDLER = NatsPublish
