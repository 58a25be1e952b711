"""The limit of a group whose jobs take turns, and reading one as a jobs file has it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jobs.errors import QUOTED_NAME, BadInput
from jobs.tenants import read_limit

USUAL_LIMIT = 1  # of a group that was given none

# As is_group_name() in sql/api/19_groups.sql, with a tenant's prefix or none.
_NAME = re.compile(r"([a-z0-9_-]+/)?[^/\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,200}")
_NAME_RULE = (
    "use 1 to 200 characters, none of them a slash or a control character; "
    "or TENANT/NAME for a tenant's group"
)


@dataclass
class GroupDraft:
    """A limit that someone wants stored, with every fault that is found in it on the way."""

    name: str
    max_running: int = USUAL_LIMIT
    faults: list[BadInput] = field(default_factory=list)
    # Known once it is compared with what is stored. None if no such group is listed.
    stored_limit: int | None = None

    @property
    def differs(self) -> bool:
        return self.max_running != (self.stored_limit or USUAL_LIMIT)


def read_group(name: str, given: Mapping[str, Any]) -> GroupDraft:
    """It collects faults, and raises none."""
    draft = GroupDraft(name)
    if not _NAME.fullmatch(name):
        draft.faults.append(BadInput(_NAME_RULE, field="name"))
    for key in sorted(given.keys() - {"max_running"}):
        remedy = "its only field is max_running"
        draft.faults.append(BadInput("unknown field", remedy, field=key[:QUOTED_NAME]))
    try:
        draft.max_running = read_limit("max_running", given.get("max_running", USUAL_LIMIT))
    except BadInput as fault:
        draft.faults.append(fault)
    return draft
