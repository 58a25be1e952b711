"""Where a tenant's messages may go."""

import re
from functools import lru_cache

from handlers import BatchHandler, Context, Failed, Firing
from handlers.transport.nats_settings import DEFAULT_INBOX_PREFIX, inbox_prefix
from jobs.errors import QUOTED_NAME, BadInput
from jobs.payload import Payload, read_stored

_WORD = r"[^.*> ]+"
_PATTERN = re.compile(rf"(?:(?:{_WORD}|\*)\.)*(?:{_WORD}|\*|>)")
_REMEMBERED_VALUES = 50_000
# Servers obey the first kind, as in Nats-Rollup, and receivers trust the second.
_HEADERS_NOT_FOR_TENANTS = ("nats-", "scheduler-")


class LimitedHandler(BatchHandler):
    """One whose value of `allow` lists destinations, as in {"subjects": ["billing.>"]}."""

    allow_key: str
    destination_key: str  # of the payload
    before_subject = ""  # what a destination on NATS starts with

    def __init__(self) -> None:
        self._remembered = lru_cache(_REMEMBERED_VALUES)(self._read)

    def open(self, context: Context) -> None:
        self._inboxes = f"{self.before_subject}{inbox_prefix(context.settings.env)}."

    def check_alert(self, payload: Payload) -> object:
        return self.check({"body": {}} | payload)

    def check_destination(self, destination: str) -> None:
        """Raise BadInput if this entry of the list is malformed."""
        raise NotImplementedError

    def check_within(self, payload: Payload, destinations: list[str]) -> None:
        """Raise BadInput unless a tenant with this well-formed list may fire the payload."""
        raise NotImplementedError

    def check_allow(self, allowed: Payload) -> None:
        key = self.allow_key
        if allowed.keys() != {key}:
            raise BadInput(f"must have the key {key!r}, and no other")
        if not isinstance(allowed[key], list):
            raise BadInput(f'{key!r} must be a list, such as ["billing"]')
        for destination in allowed[key]:
            if not destination or not isinstance(destination, str):
                raise BadInput(f"each of {key!r} must be text, not empty")
            self.check_destination(destination)

    def check_permitted(self, payload: Payload, allowed: Payload) -> None:
        self.check_within(payload, self._destinations(allowed))

    def enforce(self, firing: Firing) -> None:
        """For a tenant's firing, whose payload has passed `check`."""
        try:
            destinations = self._remembered(firing.allowed_text)
            self.check_within(firing.payload, destinations)
            if firing.payload[self.destination_key].startswith(self._inboxes):
                self._check_inbox(firing.payload, destinations)
        except BadInput as refusal:
            raise Failed(f"never sent: {refusal}") from None

    def outside(self, wanted: str) -> BadInput:
        return BadInput(
            f"{wanted[:QUOTED_NAME]!r} is not among the tenant's {self.allow_key}",
            "`scheduler tenant list` shows them",
        )

    def _check_inbox(self, payload: Payload, destinations: list[str]) -> None:
        """A message to an inbox passes for a reply. No prefix may open that to more tenants."""
        wanted = payload[self.destination_key]
        usual = f"{self.before_subject}{DEFAULT_INBOX_PREFIX}.{wanted.removeprefix(self._inboxes)}"
        try:
            self.check_within(payload | {self.destination_key: usual}, destinations)
        except BadInput:
            raise BadInput(
                f"{wanted[:QUOTED_NAME]!r} is under NATS_INBOX_PREFIX, where daemons take replies"
            ) from None

    def _read(self, allowed_text: str) -> list[str]:
        return self._destinations(read_stored(allowed_text))

    def _destinations(self, allowed: Payload) -> list[str]:
        try:
            self.check_allow(allowed)
        except BadInput as fault:  # SQL stores any object
            problem = f"the tenant's 'allow' is malformed, and allows nothing: {fault}"
            raise BadInput(problem) from None
        destinations: list[str] = allowed[self.allow_key]
        return destinations


def with_report(firing: Firing) -> Payload:
    """Its payload. An alert's that has no body gets the report."""
    report = firing.report
    return firing.payload if report is None else {"body": report} | firing.payload


def check_tenants_headers(payload: Payload) -> None:
    for name in payload.get("headers", ()):
        if name.lower().startswith(_HEADERS_NOT_FOR_TENANTS):
            raise BadInput(f"a tenant's job may not set the header {name}")


def check_pattern(pattern: str) -> None:
    """NATS would take `billing*` for a plain word, which nobody means."""
    if not _PATTERN.fullmatch(pattern) or not pattern.isprintable():
        raise BadInput(
            f"{pattern[:QUOTED_NAME]!r} is no NATS pattern",
            "join words with single dots; * stands for one whole word, and a last > for the rest",
        )


def matches(pattern: str, subject: str) -> bool:
    """Whether a subscription to `pattern` gets `subject`. Both have passed their checks."""
    if "*" not in pattern:
        return subject.startswith(pattern[:-1]) if pattern[-1] == ">" else subject == pattern
    wanted, words = pattern.split("."), subject.split(".")
    if len(words) < len(wanted):
        return False
    for place, word in enumerate(wanted):
        if word != words[place] and word != "*":
            return word == ">"
    return len(words) == len(wanted)
