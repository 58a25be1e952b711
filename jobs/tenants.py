"""What a tenant is, and reading one as a jobs file has it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jobs.errors import QUOTED_NAME, BadInput, suggestion
from jobs.fields import TABLE
from jobs.payload import comparable

USUAL_MAX_JOBS = 10_000
USUAL_MAX_RUNNING = 8
NAME_RULE = "use 1 to 63 of a-z, 0-9, _ and -, starting with a letter or digit"

_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")
_LEAST = {"max_jobs": 0, "max_running": 1}
_FIELDS = ("allow", *_LEAST)
_LARGEST_LIMIT = 2**31 - 1  # PostgreSQL's integer


@dataclass
class Tenant:
    name: str
    allow: dict[str, Any] = field(default_factory=dict)  # by action type
    max_jobs: int = USUAL_MAX_JOBS
    max_running: int = USUAL_MAX_RUNNING

    def written(self) -> dict[str, Any]:
        """Its fields, as a jobs file has them."""
        return {name: getattr(self, name) for name in _FIELDS}


@dataclass
class TenantDraft(Tenant):
    """A tenant that someone wants stored, with every fault that is found in it on the way."""

    faults: list[BadInput] = field(default_factory=list)
    # Known once it is compared with what is stored.
    is_new: bool = False
    changes: list[str] = field(default_factory=list)

    def compare(self, stored: Tenant | None) -> None:
        self.is_new = stored is None
        self.changes = [
            name
            for name, value in self.written().items()
            if stored is None or comparable(value) != comparable(getattr(stored, name))
        ]


def is_tenant_name(name: object) -> bool:
    return isinstance(name, str) and _NAME.fullmatch(name) is not None


def prefix_of(job_name: str) -> str:
    """The job's tenant, if one of that name exists. Empty if it has no prefix."""
    prefix, slash, _ = job_name.partition("/")
    return prefix if slash else ""


def read_tenant(name: str, given: Mapping[str, Any]) -> TenantDraft:
    """It collects faults, and raises none."""
    draft = TenantDraft(name)
    if not is_tenant_name(name):
        draft.faults.append(BadInput(NAME_RULE, field="name"))
    for key, value in {"allow": None, **given}.items():
        try:
            setattr(draft, key, _read_field(key, value))
        except BadInput as fault:
            draft.faults.append(fault)
    return draft


def _read_field(key: str, value: Any) -> Any:
    if key == "allow":
        return _read_allow(value)
    if key not in _LEAST:
        remedy = suggestion(key, _FIELDS) or f"the fields are {', '.join(_FIELDS)}"
        raise BadInput("unknown field", remedy, field=key[:QUOTED_NAME])
    return read_limit(key, value)


def read_limit(key: str, value: Any) -> int:
    if type(value) is not int or not _LEAST[key] <= value <= _LARGEST_LIMIT:
        remedy = "write it without quotes or a point" if isinstance(value, str | float) else ""
        raise BadInput(f"must be a whole number, {_LEAST[key]} or more", remedy, field=key)
    return value


def _read_allow(value: Any) -> dict[str, Any]:
    if value is None:
        raise BadInput("is required", "an empty table allows nothing", field="allow")
    allow: dict[str, Any] = TABLE.read("allow", value, default=None)
    for action, allowed in allow.items():
        if not isinstance(allowed, dict):
            raise BadInput("must be a table of keys", field=f"allow.{action[:QUOTED_NAME]}")
    return allow
