"""send_mq_message: one message to the built-in queue or to JetStream, done when it is accepted."""

import json

from handlers import Context, Failed, Firing, Handler
from handlers.transport.batch_writer import Errand
from handlers.transport.bridge import Bridge
from handlers.transport.message import (
    Message,
    check_header_value,
    check_subject,
    headers_for,
    no_responders,
)
from jobs.errors import BadInput
from jobs.payload import Payload, body_text, refuse_unknown, text_at
from sql.session import Rejected, Session

ACTION = "send_mq_message"

_KEYS = frozenset({"queue", "message_type", "body"})
_JETSTREAM = "jetstream:"

Letter = tuple[str, str, str]  # queue, message type, body


class SendMqMessage(Handler):
    timeout = 5.0
    capacity = 10_000
    confirms_within = 2.0

    def check(self, payload: Payload) -> Letter:
        refuse_unknown(payload, _KEYS)
        queue, message_type = text_at(payload, "queue"), text_at(payload, "message_type")
        if queue.startswith(_JETSTREAM):
            check_subject("queue", queue.removeprefix(_JETSTREAM))
            check_header_value("'message_type'", message_type)
        elif ":" in queue:
            raise BadInput(
                "'queue' must be a built-in queue's name (no colon) or jetstream:SUBJECT"
            )
        if "body" not in payload:
            raise BadInput("'body' is required")
        return queue, message_type, body_text(payload["body"])

    def open(self, context: Context) -> None:
        self.context = context
        self.bridge = context.shared(Bridge)
        self.built_in: Errand[Letter] = Errand(context, "queue", _send)

    def accepting(self) -> bool:
        return self.bridge.accepting() and self.built_in.accepting()

    def start(self, firings: list[Firing]) -> None:
        letters, streamed = {}, []
        for firing in firings:
            try:
                queue, message_type, body = letter = self.check(firing.take_payload())
                if not queue.startswith(_JETSTREAM):
                    letters[firing] = letter
                    continue
                subject, typed = queue.removeprefix(_JETSTREAM), {"Message-Type": message_type}
                headers = headers_for(firing, self.context.installation, typed)
                streamed.append(Message(firing, subject, headers, body.encode(), _stored))
            except Exception as error:
                firing.fail(error)
        self.bridge.send(streamed)
        self.built_in.submit(letters, sum([len(t) + len(body) for _, t, body in letters.values()]))


def _send(session: Session, batch: dict[Firing, Letter]) -> None:
    batch = {firing: letter for firing, letter in batch.items() if firing.begin()}
    if not batch:
        return
    # One statement carries them all, so it is cancelled only when all of them are.
    waiting = session.cancelling(lambda: all(firing.cancelled for firing in batch))
    try:
        query = session.query("send_messages", *zip(*batch.values(), strict=True))
        ids = session.parse(session.run(query, waiting)[0])
    except Rejected as error:
        by = next(iter(batch)).cancelled
        raise Failed(f"cancelled by {by}: {error}" if by else str(error)) from None
    for (firing, (queue, _, _)), message_id in zip(batch.items(), ids, strict=True):
        if message_id:
            firing.end("succeeded", None, f"message {message_id}")
        else:
            firing.end(
                "failed", f"no such queue: {queue!r}; create it with `scheduler queue create`"
            )


def _stored(firing: Firing, headers: dict[str, str], body: bytes) -> None:
    if no_responders(headers, body):
        firing.end("failed", "no such queue: no JetStream stream holds the subject")
        return
    try:
        ack = json.loads(body.decode())
        if "error" in ack:
            firing.end("failed", f"JetStream: {ack['error']['description']}")
        else:
            duplicate = " (it had this message already)" if ack.get("duplicate") else ""
            firing.end(
                "succeeded", None, f"stream {ack['stream']}, message {ack['seq']}{duplicate}"
            )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        firing.end("unknown", "the answer was not JetStream's", body.decode(errors="replace"))


HANDLER = SendMqMessage
