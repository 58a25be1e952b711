"""send_mq_message: one message to the built-in queue or to JetStream, done when it is accepted."""

from functools import partial

from handlers import Context, Delivery, Firing, Sender
from handlers.transport.bridge import Bridge
from handlers.transport.message import (
    Message,
    check_header_value,
    check_headers,
    check_subject,
    headers_for,
    occurrence_text,
)
from handlers.transport.permissions import (
    LimitedHandler,
    check_pattern,
    check_tenants_headers,
    matches,
    with_report,
)
from handlers.transport.queue_writer import QueueWriter
from handlers.transport.receipts import read_receipt
from jobs.errors import QUOTED_NAME, BadInput
from jobs.payload import Payload, body_text, refuse_unknown, text_at
from sql.store.messages import QueueMessage

ACTION = "send_mq_message"

_KEYS = frozenset({"queue", "message_type", "body", "headers"})
_JETSTREAM = "jetstream:"
_TYPE_HEADER = "Message-Type"


class SendMqMessage(LimitedHandler):
    timeout = 5.0
    confirms_within = 2.0
    allow_key = "queues"
    destination_key = "queue"
    before_subject = _JETSTREAM

    def check(self, payload: Payload) -> None:
        refuse_unknown(payload, _KEYS)
        queue, message_type = text_at(payload, "queue"), text_at(payload, "message_type")
        if queue.startswith(_JETSTREAM):
            check_subject("queue", queue.removeprefix(_JETSTREAM))
            check_header_value("'message_type'", message_type)
            if "headers" in payload:
                check_headers(payload["headers"], also_ours=_TYPE_HEADER)
        elif ":" in queue:
            raise BadInput(
                "'queue' must be a built-in queue's name (no colon) or jetstream:SUBJECT"
            )
        elif "headers" in payload:
            raise BadInput("'headers' needs jetstream:SUBJECT: a built-in queue keeps none")
        if "body" not in payload:
            raise BadInput("'body' is required")

    def check_destination(self, destination: str) -> None:
        if destination.startswith(_JETSTREAM):
            check_pattern(destination.removeprefix(_JETSTREAM))
        elif ":" in destination:
            raise BadInput(
                f"{destination[:QUOTED_NAME]!r} is neither a built-in queue's name (no colon) "
                "nor jetstream:PATTERN"
            )

    def check_within(self, payload: Payload, destinations: list[str]) -> None:
        check_tenants_headers(payload)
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
        payload = with_report(firing)
        self.check(payload)
        if firing.tenant is not None:
            self.enforce(firing)
        queue, message_type = payload["queue"], payload["message_type"]
        body = body_text(payload["body"])
        if not queue.startswith(_JETSTREAM):
            scheduled_for = occurrence_text(firing.scheduled_for)
            row = QueueMessage(queue, message_type, body, firing.job_name, firing.id, scheduled_for)
            return Delivery(self._built_in, row)
        headers = {_TYPE_HEADER: message_type, **payload.get("headers", {})}
        subject = queue.removeprefix(_JETSTREAM)
        message = Message(
            subject,
            headers_for(firing, self._context.installation.id, firing.tenant, headers),
            body.encode(),
            partial(read_receipt, subject),
        )
        return Delivery(self._bridge, message)


HANDLER = SendMqMessage
