"""Whether one JSON value contains another, as jsonb's @> has it."""

from decimal import Decimal, InvalidOperation
from typing import Any

from jobs.payload import Number


def contains(whole: Any, part: Any) -> bool:
    if isinstance(whole, list) and not _is_container(part):
        part = [part]  # only at the top does an array contain a bare value
    return _contains(whole, part)


def _contains(whole: Any, part: Any) -> bool:
    if isinstance(part, dict):
        return isinstance(whole, dict) and all(
            key in whole and _contains(whole[key], member) for key, member in part.items()
        )
    if isinstance(part, list):
        return isinstance(whole, list) and _has_items(whole, part)
    return not _is_container(whole) and _exact(whole) == _exact(part)


def _has_items(whole: list[Any], part: list[Any]) -> bool:
    containers = [item for item in whole if _is_container(item)]
    scalars = {_exact(item) for item in whole if not _is_container(item)}
    for wanted in part:
        if _is_container(wanted):
            found = any(_contains(item, wanted) for item in containers)
        else:
            found = _exact(wanted) in scalars
        if not found:
            return False
    return True


def _is_container(value: Any) -> bool:
    return isinstance(value, dict | list)


def _exact(scalar: Any) -> object:
    """Equal for equal JSON values only. To Python, true is 1, and near numbers are one float."""
    if isinstance(scalar, bool):
        return "boolean", scalar
    if isinstance(scalar, Number):
        try:
            return Decimal(scalar.text)
        except InvalidOperation:  # an exponent far beyond what jsonb holds
            return "number", scalar.text
    return scalar
