"""A definition that someone wants stored, with every fault that is found in it on the way."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jobs.errors import QUOTED_NAME, BadInput, Faults, suggestion
from jobs.fields import DEFAULTS, FIELDS, FLAG, Definition
from jobs.payload import check_storable

# Beside the fields in a jobs file: a new job whose @at has passed is no slip, and arrives done.
MAY_HAVE_PASSED = "may_have_passed"

_REQUIRED = dict.fromkeys(name for name in FIELDS if FIELDS[name].required)


@dataclass
class Draft:
    name: str
    definition: Definition = field(default_factory=DEFAULTS.copy)
    faults: list[BadInput] = field(default_factory=list)
    # Fields whose value was not understood, so that further checks of them would only mislead.
    unreadable: set[str] = field(default_factory=set)
    may_have_passed: bool = False
    # Known once it is validated: the stored version (0 if none), and the fields that differ.
    version: int = 0
    changes: list[str] = field(default_factory=list)
    has_passed: bool = False  # likewise: its schedule is new, and is an @at that has passed

    def refuse(self, field: str, fault: BadInput) -> None:
        self.faults.append(fault)
        self.unreadable.add(field)

    def raise_faults(self) -> None:
        if self.faults:
            raise Faults(self.faults)


def read_draft(name: str, given: Mapping[str, Any]) -> Draft:
    """From fields as a jobs file has them. It collects faults, and raises none."""
    draft = Draft(name)
    for key, value in {"name": name, **_REQUIRED, **given}.items():
        try:
            if key == "name":
                _check_name(name, value)
            elif key in FIELDS:
                draft.definition[key] = FIELDS[key].read(value)
            elif key == MAY_HAVE_PASSED:
                draft.may_have_passed = FLAG.read(key, value, default=False)
            else:
                raise _unknown_field(name, key, value)
        except BadInput as fault:
            draft.refuse(key, fault)
    return draft


def _check_name(name: str, repeated: Any) -> None:
    if repeated != name:
        raise BadInput("differs from the job's key", "leave it out", field="name")
    check_storable("name", name)


def _unknown_field(job_name: str, key: str, value: Any) -> BadInput:
    if close := suggestion(key, [*FIELDS, MAY_HAVE_PASSED]):
        remedy = close
    elif isinstance(value, dict):
        remedy = f'a name with dots needs quotes, as in [jobs."{job_name}.{key}"]'
    else:
        remedy = f"the fields are {', '.join(FIELDS)}"
    return BadInput("unknown field", remedy, field=key[:QUOTED_NAME])
