"""send_mq_message: one message to the built-in queue or to JetStream, done when it is accepted."""

from functools import partial

from handlers import Context, Delivery, Firing, Sender
from handlers.transport.bridge import Bridge
from handlers.transport.message import Message, check_header_value, check_subject, headers_for
from handlers.transport.permissions import LimitedHandler, check_pattern, matches, with_report
from handlers.transport.queue_writer import QueueWriter
from handlers.transport.receipts import read_receipt
from jobs.errors import QUOTED_NAME, BadInput
from jobs.payload import Payload, body_text, refuse_unknown, text_at
from sql.store.messages import QueueMessage

ACTION = "send_mq_message"

_KEYS = frozenset({"queue", "message_type", "body"})
_JETSTREAM = "jetstream:"


class SendMqMessage(LimitedHandler):
    timeout = 5.0
    confirms_within = 2.0
    allow_key = "queues"
    destination_key = "queue"
    before_subject = _JETSTREAM

    def check(self, payload: Payload) -> QueueMessage:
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
        return QueueMessage(queue, message_type, body_text(payload["body"]))

    def check_destination(self, destination: str) -> None:
        if destination.startswith(_JETSTREAM):
            check_pattern(destination.removeprefix(_JETSTREAM))
        elif ":" in destination:
            raise BadInput(
                f"{destination[:QUOTED_NAME]!r} is neither a built-in queue's name (no colon) "
                "nor jetstream:PATTERN"
            )

    def check_within(self, payload: Payload, destinations: list[str]) -> None:
        wanted = payload["queue"]
        if wanted in destinations:
            return
        if wanted.startswith(_JETSTREAM):
            subject = wanted.removeprefix(_JETSTREAM)
            for queue in destinations:
                if queue.startswith(_JETSTREAM) and matches(
                    queue.removeprefix(_JETSTREAM), subject
                ):
                    return
        raise self.outside(wanted)

    def open(self, context: Context) -> None:
        super().open(context)
        self._context = context
        self._bridge = context.shared(Bridge)
        self._built_in = QueueWriter(context)

    def senders(self) -> list[Sender]:
        return [self._built_in, self._bridge]

    def prepare(self, firing: Firing) -> Delivery:
        wanted = self.check(with_report(firing))
        if firing.tenant is not None:
            self.enforce(firing)
        if not wanted.queue.startswith(_JETSTREAM):
            return Delivery(self._built_in, wanted)
        typed = {"Message-Type": wanted.message_type}
        subject = wanted.queue.removeprefix(_JETSTREAM)
        message = Message(
            subject,
            headers_for(firing, self._context.installation.id, firing.tenant, typed),
            wanted.body.encode(),
            partial(read_receipt, subject),
        )
        return Delivery(self._bridge, message)


HANDLER = SendMqMessage
