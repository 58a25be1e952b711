"""A jobs file's defaults: what its jobs have where they say nothing."""

from collections.abc import Mapping
from typing import Any

from jobs.drafts import read_draft
from jobs.errors import QUOTED_NAME, BadInput
from jobs.fields import FIELDS


def default_faults(defaults: Mapping[str, Any]) -> list[BadInput]:
    """Those that would otherwise be told once for each job."""
    fields = {key: value for key, value in defaults.items() if key != "name"}
    # As text, a stray table is not taken for the rest of a job's dotted name.
    fields |= {k: "" for k, v in fields.items() if k not in FIELDS and isinstance(v, dict)}
    given = {key[:QUOTED_NAME] for key in fields}
    faults = [fault for fault in read_draft("", fields).faults if fault.field in given]
    if "name" in defaults:
        faults.append(BadInput("each job has its own", field="name"))
    return faults


def with_defaults(fields: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    if "action" in defaults and fields.get("action", defaults["action"]) != defaults["action"]:
        # That payload has the keys of another action type.
        defaults = {key: value for key, value in defaults.items() if key != "payload"}
    return _merged(fields, defaults)


def _merged(own: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    merged = defaults | own
    for key, default in defaults.items():
        if isinstance(default, dict) and isinstance(own.get(key), dict):
            merged[key] = _merged(own[key], default)
    return merged
