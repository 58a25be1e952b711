"""Payloads: JSON whose numbers are never rounded, and the checks that handlers share."""

import json
import sys
from decimal import Decimal
from json.encoder import encode_basestring
from typing import Any, Self

from jobs.errors import QUOTED_NAME, QUOTED_VALUE, BadInput, suggestion

Payload = dict[str, Any]

DEEPEST = 50  # levels of nesting
# What jsonb can hold, before and after the decimal point.
_MOST_WHOLE_DIGITS = 131_072
_MOST_DECIMALS = 16_383
_MOST_DIGITS = 1 << 20  # of all numbers together
# Converting a longer integer, and back, takes quadratic time.
_LONGEST_INT_TEXT = 4000
_CONSTANTS = {None: "null", True: "true", False: "false"}

sys.set_int_max_str_digits(_MOST_WHOLE_DIGITS)


class Number(float):
    """A float that remembers how it was written."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


def read_integer(text: str) -> int | Number:
    return int(text) if len(text) < _LONGEST_INT_TEXT else Number(text)


_decoder = json.JSONDecoder(parse_float=Number, parse_int=read_integer)
loads = _decoder.decode


def read_stored(text: str) -> Payload:
    """A payload as jsonb writes it, so with no need to look for space around it."""
    payload, _ = _decoder.raw_decode(text)
    if not isinstance(payload, dict):
        raise BadInput("must be a JSON object")
    return payload


def dumps(value: Any) -> str:
    """Compact JSON. The json module would write a Number as the float nearest to it."""
    if isinstance(value, str):
        return encode_basestring(value)
    if value is None or isinstance(value, bool):
        return _CONSTANTS[value]
    if isinstance(value, dict):
        members = [f"{encode_basestring(key)}:{dumps(member)}" for key, member in value.items()]
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(dumps, value)) + "]"
    if isinstance(value, Number):
        return value.text
    return str(value) if type(value) is int else json.dumps(value)


def comparable(value: Any) -> Any:
    """Compares as stored JSON does: keys in any order, but true is not 1, nor 1.0 1.00."""
    if isinstance(value, dict):
        return {key: comparable(member) for key, member in value.items()}
    return list(map(comparable, value)) if isinstance(value, list) else dumps(value)


def body_text(body: Any) -> str:
    return body if isinstance(body, str) else dumps(body)


def refuse_unknown(payload: Payload, known: frozenset[str]) -> None:
    if not known.issuperset(payload):
        key = min(payload.keys() - known)
        remedy = suggestion(key, known) or f"the keys are {', '.join(sorted(known))}"
        raise BadInput(f"unknown key {key[:QUOTED_NAME]!r}", remedy)


def is_slip(typed: str, word: str) -> bool:
    """Whether it is `word`, but for one letter added, dropped, changed or swapped with the next.

    A changed first letter makes another word ("readers", "headers") more often than a mistake.
    """
    same = 0
    while same < min(len(typed), len(word)) and typed[same] == word[same]:
        same += 1
    typed, word = typed[same:], word[same:]
    added, dropped = typed[1:] == word, typed == word[1:]
    changed = same > 0 and typed[1:] == word[1:]
    swapped = typed == word[1:2] + word[:1] + word[2:]
    return added or dropped or changed or swapped


def text_at(payload: Payload, key: str) -> str:
    """The value of a required key: text, and not empty."""
    if key not in payload:
        raise BadInput(f"{key!r} is required")
    value = payload[key]
    if not value or not isinstance(value, str):
        raise BadInput(f"{key!r} must be text, not empty")
    return value


def check_storable(field: str, value: Any, depth: int = 1) -> int:
    """What PostgreSQL cannot even read would fail a whole batch, and name no job.

    Returns how many digits its exponents stand for. PostgreSQL writes each of them out.
    """
    digits = 0
    if isinstance(value, str):
        if not _is_storable_text(value):
            raise BadInput("holds NUL or text that is not valid UTF-8", field=field)
    elif isinstance(value, dict | list):
        if depth > DEEPEST:
            raise BadInput(f"nested deeper than {DEEPEST} levels", field=field)
        members = [*value.keys(), *value.values()] if isinstance(value, dict) else value
        for member in members:
            digits += check_storable(field, member, depth + 1)
        if digits > _MOST_DIGITS:
            raise BadInput("larger than 1 MiB once its numbers are written out", field=field)
    elif isinstance(value, Number):
        if not _is_storable_number(number := Decimal(value.text)):
            problem = f"JSON has no place for the number {value.text[:QUOTED_VALUE]}"
            raise BadInput(problem, field=field)
        digits = abs(number.adjusted())
    elif not isinstance(value, int | None):
        raise BadInput("JSON has no dates or times", f"put {value} in quotes", field=field)
    return digits


def _is_storable_text(text: str) -> bool:
    return "\0" not in text and (text.isascii() or text.encode(errors="ignore").decode() == text)


def _is_storable_number(number: Decimal) -> bool:
    if not number.is_finite():
        return False
    decimals = -int(number.as_tuple().exponent)
    return decimals <= _MOST_DECIMALS and number.adjusted() < _MOST_WHOLE_DIGITS
