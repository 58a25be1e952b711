"""What a reply to a request means: the receiver accepted it, refused it, or is yet to answer."""

import json
import re
from collections.abc import Callable, Iterator
from math import inf
from typing import Any, NamedTuple

from handlers.transport.message import Verdict, no_responders, reply_text
from handlers.transport.receipts import receipt_in
from jobs.containment import contains
from jobs.errors import QUOTED_NAME
from jobs.payload import Number, body_text, dumps

_ABSENT = object()  # None is JSON's null
_FLAGS = "success", "ok", "accepted"
_STATES = "status", "outcome"
_REFUSED = frozenset({"error", "fail", "failed", "failure", "denied", "refused", "rejected"})
_REASONS = "message", "reason", "detail", "description", "error", "errors"
_ERROR_STATUS = re.compile(r"[45]\d\d\b")
_ERROR_CODES = frozenset(range(400, 600))
_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')
# Lenient, so that no quirk elsewhere in a reply hides its error.
_read_json = json.JSONDecoder(strict=False, parse_int=Number, parse_float=Number).raw_decode
# It rounds numbers, and is many times faster. A server hangs up on a client that reads too slowly.
_skim_json = json.JSONDecoder(strict=False, parse_int=float).raw_decode


class _Refusal(NamedTuple):
    keys: tuple[str, ...]  # the way to the value that says so
    reason: str


def read_acknowledgement(headers: dict[str, str], body: bytes, expect: Any = _ABSENT) -> Verdict:
    if receipt := receipt_in(headers, body):
        return Verdict("unknown", "only a stream answered", receipt.text, listen_for=inf)
    try:
        reason = _refusal_in_headers(headers, body) or _refusal_in_body(body, expect)
    except RecursionError:
        error = "the reply is nested too deeply to tell whether it is an error"
        return Verdict("unknown", error, reply_text(body))
    return Verdict("failed" if reason else "succeeded", reason, reply_text(body))


def _refusal_in_headers(headers: dict[str, str], body: bytes) -> str | None:
    if not headers:
        return None
    if no_responders(headers, body):
        return "no responders: nobody is subscribed to the subject"
    code = headers.get("nats-service-error-code")
    if code is None and _ERROR_STATUS.match(headers.get("status", "")):
        code = headers["status"]
    stated = [headers[name] for name in ("nats-service-error", "x-error") if name in headers]
    if code is None and not stated:
        return None
    reason = next(filter(None, [*stated, headers.get("description")]), None)
    reason = reason or _reason_in_body(body)
    return f"{reason} ({code})" if code else reason


def _reason_in_body(body: bytes) -> str:
    try:
        reason = _reason(_members(_parse(body)))
    except RecursionError:
        reason = None
    return reason or reply_text(body) or "the receiver gave no reason"


def _refusal_in_body(body: bytes, expect: Any) -> str | None:
    if expect is _ABSENT and not _holds_a_refusal(body):
        return None
    reply = _parse(body)
    for refusal in _refusals(_members(reply)):
        # Where `expect` speaks of the very same key, it decides. But every list contains [] and
        # every object {}, and whoever expects "errors": [] means none.
        if _value_at(expect, refusal.keys) in (_ABSENT, [], {}):
            return refusal.reason
    if expect is _ABSENT or (reply is not _ABSENT and contains(reply, expect)):
        return None
    problem = "is not JSON, so it lacks" if reply is _ABSENT else "lacks"
    mismatch = f"the reply {problem} what is expected: {dumps(expect)[:QUOTED_NAME]}"
    refused = next(_refusals(_members(reply)), None)
    return f"{refused.reason}; {mismatch}" if refused else mismatch


def _holds_a_refusal(body: bytes) -> bool:
    return bool(_OBJECT.match(body)) and any(_refusals(_members(_parse(body, _skim_json))))


def _refusals(reply: dict[str, Any]) -> Iterator[_Refusal]:
    if error := reply.get("error"):
        reason = _explained("error is true", reply | {"error": None}) if error is True else error
        yield _Refusal(("error",), body_text(reason))
    for flag in _FLAGS:
        if _says(reply.get(flag), False):
            yield _Refusal((flag,), _explained(f"{flag} is false", reply))
    result = _members(reply.get("result"))
    outcome = result.get("outcome")
    if outcome is not None and body_text(outcome).lower() != "ok":
        sign = f"the outcome is {body_text(outcome)}"
        yield _Refusal(("result", "outcome"), _explained(sign, reply | result))
    if any(_says(reply.get(flag), True) for flag in _FLAGS):
        return  # what follows is then about something other than the request
    for key in _STATES:
        if _is_refused(state := reply.get(key)):
            yield _Refusal((key,), _explained(f"the {key} is {body_text(state)}", reply))
    # Beside results, a list of errors may tell of work that was done in part.
    errors = reply.get("errors")
    filled = {key.lower() for key, value in reply.items() if value is not None}
    if errors and isinstance(errors, list) and filled == {"errors"}:
        yield _Refusal(("errors",), dumps(errors))


def _says(value: Any, truth: bool) -> bool:
    return value is truth or (isinstance(value, str) and value.lower() == dumps(truth))


def _is_refused(state: Any) -> bool:
    if isinstance(state, str):
        return state.lower() in _REFUSED or bool(_ERROR_STATUS.fullmatch(state))
    return isinstance(state, float) and state in _ERROR_CODES  # every number is read as a float


def _explained(sign: str, members: dict[str, Any]) -> str:
    reason = _reason(members)
    return f"{reason} ({sign})" if reason else f"the receiver refused: {sign}"


def _reason(members: dict[str, Any]) -> str | None:
    return next((body_text(members[key]) for key in _REASONS if members.get(key)), None)


def _parse(body: bytes, read: Callable[[str], tuple[Any, int]] = _read_json) -> Any:
    """An object counts whatever follows it, such as the NUL of a C string or a second line."""
    text = body.decode("utf-8-sig", "replace").strip()
    try:
        value, end = read(text)
    except ValueError:
        return _ABSENT
    return value if end == len(text) or isinstance(value, dict) else _ABSENT


def _members(value: Any) -> dict[str, Any]:
    """An object's members, by their keys in lower case: Go and C# write "Success"."""
    if not isinstance(value, dict):
        return {}
    # Of two spellings, the one in lower case counts.
    return {key.lower(): member for key, member in value.items()} | value


def _value_at(value: Any, keys: tuple[str, ...]) -> Any:
    for key in keys:
        value = _members(value).get(key, _ABSENT)
    return value
