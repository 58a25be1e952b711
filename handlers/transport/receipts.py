"""JetStream's receipts. A stream answers each message on its subjects that has a reply address."""

import json
from dataclasses import dataclass
from math import inf

from handlers.transport.message import Question, Verdict, no_responders, reply_text

# As the server writes them. Most replies are told from a receipt by these few bytes.
_OPENINGS = b'{"stream":"', b'{"error":{"'
_FIELDS = frozenset({"stream", "seq", "domain", "duplicate", "error", "val", "batch", "count"})
_LONGEST_RECEIPT = 65_536
# Streams of several domains or accounts may hold one subject, and one may take what one refused.
_WAIT_FOR_OTHER_STREAMS = 0.25
_WAIT_FOR_STREAM_NAMES = 1.0
_NO_STREAM_LISTENS = "no stream took it: either none holds the subject, or it has no leader now"


@dataclass(slots=True)
class Receipt:
    accepted: bool
    text: str


def receipt_in(headers: dict[str, str], body: bytes) -> Receipt | None:
    """None for a reply that no stream would write."""
    if headers or not body.startswith(_OPENINGS) or len(body) > _LONGEST_RECEIPT:
        return None
    try:
        fields = json.loads(body.decode())
        stream, number = fields["stream"], fields["seq"]
        if not _FIELDS.issuperset(fields) or type(stream) is not str or type(number) is not int:
            return None
        if "error" in fields:
            return Receipt(False, f"{fields['error']['description']} (stream {stream})")
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    repeated = " (it had this message already)" if fields.get("duplicate") else ""
    return Receipt(True, f"stream {stream}, message {number}{repeated}")


def read_receipt(subject: str, headers: dict[str, str], body: bytes) -> Verdict:
    """What a reply means for a message to the stream that holds `subject`."""
    if receipt := receipt_in(headers, body):
        if receipt.accepted:
            return Verdict("succeeded", None, receipt.text)
        return Verdict("failed", f"JetStream: {receipt.text}", listen_for=_WAIT_FOR_OTHER_STREAMS)
    if no_responders(headers, body):
        wanted = json.dumps({"subject": subject}).encode()
        question = Question("$JS.API.STREAM.NAMES", wanted, _read_stream_names)
        return Verdict(
            "failed", _NO_STREAM_LISTENS, listen_for=_WAIT_FOR_STREAM_NAMES, question=question
        )
    return Verdict("unknown", "the answer was not JetStream's", reply_text(body), listen_for=inf)


def _read_stream_names(headers: dict[str, str], body: bytes) -> Verdict:
    """Why no stream listened: one that is electing its leader does not."""
    if no_responders(headers, body):
        return Verdict("failed", "no stream took it: JetStream is not running")
    try:
        answer = json.loads(body)
        if "error" in answer:
            return Verdict("failed", f"no stream took it: {answer['error']['description']}")
        if streams := answer["streams"]:
            reason = "it is electing one, or too many of its servers are down"
            return Verdict("failed", f"JetStream: stream {streams[0]} has no leader: {reason}")
    except (ValueError, LookupError, TypeError, RecursionError):
        return Verdict("failed", _NO_STREAM_LISTENS)
    return Verdict("failed", "no such queue: no JetStream stream holds the subject")
