"""What a firing puts on the wire to NATS: subject, headers and body, checked before sending."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache

from handlers import Firing
from jobs.errors import BadInput
from jobs.text import RECORD_BYTES

# The server closes the connection at a protocol line of 4,096 bytes.
MAX_SUBJECT = 2048
# Enough of a reply for its record to be cut, and marked so, after a whole character.
_KEPT_BYTES = RECORD_BYTES + len("\U0010ffff".encode())
_AROUND_ALL_HEADERS = len("NATS/1.0\r\n\r\n")
_AROUND_EACH_HEADER = len(": \r\n")
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL = re.compile(r"[\0-\x08\n-\x1f\x7f]")
_OUR_HEADERS = {
    "scheduler-job",
    "scheduler-tenant",
    "scheduler-firing-id",
    "scheduler-scheduled-for",
    "nats-msg-id",
    "authorization",
}


@dataclass(slots=True)
class Verdict:
    """What a reply means for its firing's record."""

    status: str
    error: str | None = None
    detail: str | None = None
    # Above zero, it stands only if no better reply comes within so many seconds.
    listen_for: float = 0.0
    question: "Question | None" = None  # to ask meanwhile


# Given a reply's headers, their names in lower case, and its body.
ReadReply = Callable[[dict[str, str], bytes], Verdict]


@dataclass(frozen=True, slots=True)
class Question:
    """A request to the server that changes nothing, and whose answer explains a verdict."""

    subject: str
    body: bytes
    read_answer: ReadReply


@dataclass(slots=True)
class Message:
    subject: str
    headers: dict[str, str]
    body: bytes
    read_reply: ReadReply | None = None  # None: no reply is asked for
    receiver: str = ""  # for whom it is to be signed
    # What the server holds against its max_payload, which counts the headers too.
    size: int = field(init=False)

    def __post_init__(self) -> None:
        text = "".join(self.headers) + "".join(self.headers.values())
        framing = _AROUND_EACH_HEADER * len(self.headers) + _AROUND_ALL_HEADERS
        self.size = len(self.body) + len(text.encode()) + framing

    def add_header(self, name: str, value: str) -> None:
        self.headers[name] = value
        self.size += len(f"{name}{value}".encode()) + _AROUND_EACH_HEADER


@lru_cache(maxsize=1024)
def check_subject(key: str, subject: str) -> None:
    """The client and the server both accept subjects that reach nobody."""
    if len(subject.encode()) > MAX_SUBJECT:
        raise BadInput(f"{key!r}: a subject may have {MAX_SUBJECT} bytes at most")
    if " " in subject or not subject.isprintable() or {"", "*", ">"} & set(subject.split(".")):
        raise BadInput(
            f"{key!r}: {subject!r} is no subject",
            "join words with single dots, without spaces or wildcards",
        )


def check_header_value(key: str, value: object) -> None:
    """The client would trim it, or turn its line breaks into spaces."""
    if not isinstance(value, str) or _CONTROL.search(value) or value != value.strip():
        raise BadInput(f"{key} must be one line of text, with no space at either end")


def check_headers(headers: object, also_ours: str = "") -> None:
    """`also_ours` names a further header that the scheduler sets on this kind of message."""
    if not isinstance(headers, dict):
        raise BadInput('\'headers\' must be an object, such as {"Trace-Id": "7"}')
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise BadInput(f"'headers': {name[:200]!r} is no header name", "use letters, digits, -")
        if name.lower() in _OUR_HEADERS or name.lower() == also_ours.lower():
            raise BadInput(f"'headers' may not set {name}: the scheduler does")
        check_header_value(f"'headers': {name!r}", value)


def no_responders(headers: dict[str, str], body: bytes) -> bool:
    """Whether a reply is the server's own word that nobody is subscribed."""
    return headers.get("status") == "503" and not body


def reply_text(body: bytes) -> str | None:
    """As much of a reply as its record needs."""
    return body[:_KEPT_BYTES].decode(errors="replace") or None


def headers_for(
    firing: Firing, installation: str, tenant: str | None, more: Mapping[str, str]
) -> dict[str, str]:
    """The message id depends on the occurrence, not on its record, so it survives a restore."""
    stamp = occurrence_text(firing.scheduled_for)
    manual = f"/manual-{firing.id}" if firing.manual else ""
    headers = {
        "Scheduler-Job": firing.job_name,
        "Scheduler-Firing-Id": str(firing.id),
        "Scheduler-Scheduled-For": stamp,
        "Nats-Msg-Id": f"{installation}/{firing.job_name}/{stamp}{manual}",
        **more,
    }
    if tenant is not None:
        headers["Scheduler-Tenant"] = tenant
    return headers


@lru_cache(maxsize=1)  # firings come in the order of their occurrences
def occurrence_text(instant: datetime) -> str:
    return instant.isoformat().replace("+00:00", "Z")
