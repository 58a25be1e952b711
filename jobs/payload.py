"""Payloads: JSON whose numbers are never rounded, and the checks that handlers share."""

import json
import sys
from collections.abc import Collection
from json.encoder import encode_basestring
from typing import Any, Self

from jobs.errors import BadInput, suggestion

Payload = dict[str, Any]

# The longest number that jsonb can hold.
sys.set_int_max_str_digits(131_072)


class Number(float):
    """A float that remembers how it was written."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


def _integer(text: str) -> int | Number:
    """Converting a very long one, and back, takes quadratic time."""
    return int(text) if len(text) < 4000 else Number(text)


loads = json.JSONDecoder(parse_float=Number, parse_int=_integer).decode


def dumps(value: Any) -> str:
    """Compact JSON. The json module would write a Number as the float nearest to it."""
    if isinstance(value, str):
        return encode_basestring(value)
    if isinstance(value, dict):
        return f"{{{','.join([f'{encode_basestring(k)}:{dumps(v)}' for k, v in value.items()])}}}"
    if isinstance(value, list):
        return f"[{','.join(map(dumps, value))}]"
    if isinstance(value, Number):
        return value.text
    return str(value) if type(value) is int else json.dumps(value)


def body_text(body: Any) -> str:
    return body if isinstance(body, str) else dumps(body)


def did_you_mean(word: str, known: Collection[str]) -> str:
    """A suggestion to append to a message, or nothing."""
    return f"; {close}" if (close := suggestion(word, known)) else ""


def refuse_unknown(payload: Payload, known: frozenset[str]) -> None:
    if not known.issuperset(payload):
        key = min(payload.keys() - known)
        remedy = did_you_mean(key, known) or f"; the keys are {', '.join(sorted(known))}"
        raise BadInput(f"unknown key {key[:200]!r}{remedy}")


def text_at(payload: Payload, key: str) -> str:
    """The value of a required key: text, and not empty."""
    value = payload.get(key)
    if not value or not isinstance(value, str):
        raise BadInput(
            f"{key!r} " + ("must be text, not empty" if key in payload else "is required")
        )
    return value
