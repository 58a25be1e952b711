"""What a dry run shows of each job, tenant and group: the old and the new values."""

from collections.abc import Collection, Mapping
from difflib import unified_diff
from typing import Any, NamedTuple

from interfaces.commands import output
from interfaces.commands.jobs_file import Definitions
from interfaces.commands.output import Styled
from jobs.fields import DEFAULTS, written
from jobs.payload import comparable, dumps
from sql.store.database import Database

# By field, or by "payload.KEY". Each has "old" and "new" where there is one, and may have "diff".
Changes = dict[str, dict[str, Any]]

_STATEMENT = "payload.statement"
_BETWEEN_STATEMENTS = "\n-- next statement\n"
_MOST_LINES_MATCHED = 5000  # matching them takes quadratic time
_FILE_HEADINGS = 2  # lines, at the start of a unified diff
_DIFF_STYLES = {"-": "red", "+": "green", "@": "cyan"}
_INDENT = "    "


class Values(NamedTuple):
    """By name, for those that are added or changed."""

    tenants: dict[str, Changes]
    groups: dict[str, Changes]
    jobs: dict[str, Changes]


def compare(db: Database, wanted: Definitions) -> Values:
    """In the snapshot in which `wanted` was validated."""
    values = Values({}, {}, {})
    tenants = [tenant for tenant in wanted.tenants if tenant.changes]
    stored = db.tenants.named([tenant.name for tenant in tenants])
    for tenant in tenants:
        old = {} if tenant.is_new else stored[tenant.name].written()
        values.tenants[tenant.name] = _changes(old, tenant.written(), tenant.changes)
    for group in wanted.groups:
        if group.differs:
            old = {"max_running": group.stored_limit} if group.stored_limit else {}
            new = {"max_running": group.max_running}
            values.groups[group.name] = _changes(old, new, fields=new)
    drafts = {draft.name: draft for draft in wanted.jobs if draft.changes}
    for job in db.jobs.each([name for name, draft in drafts.items() if draft.version]):
        draft = drafts.pop(job.name)
        old = written(job.definition)
        values.jobs[job.name] = _changes(old, written(draft.definition), draft.changes)
    for name, draft in drafts.items():
        unusual = [field for field, value in draft.definition.items() if value != DEFAULTS[field]]
        values.jobs[name] = _changes({}, written(draft.definition), unusual)
    return values


def _changes(old: Mapping[str, Any], new: Mapping[str, Any], fields: Collection[str]) -> Changes:
    sides = {"old": _by_key(old, fields), "new": _by_key(new, fields)}
    changes = {}
    for key in sides["new"] | sides["old"]:
        change = {side: values[key] for side, values in sides.items() if key in values}
        if change.keys() == sides.keys() and comparable(change["old"]) == comparable(change["new"]):
            continue
        if diff := _diff(key, change):
            change["diff"] = diff
        changes[key] = change
    return changes


def _by_key(record: Mapping[str, Any], fields: Collection[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for field, value in record.items():
        if field in fields and isinstance(value, dict):
            values |= {f"{field}.{key}": member for key, member in value.items()}
        elif field in fields:
            values[field] = value
    return values


def _diff(key: str, change: Mapping[str, Any]) -> list[str]:
    """Of a statement, or of other text that has several lines. Otherwise it is empty."""
    lines = {"old": list[str](), "new": list[str]()}
    for side, value in change.items():
        texts = value if key == _STATEMENT and isinstance(value, list) else [value]
        if not all(isinstance(text, str) for text in texts):
            return []
        lines[side] = _BETWEEN_STATEMENTS.join(texts).split("\n")
    old, new = lines["old"], lines["new"]
    longest = max(len(old), len(new))
    if key != _STATEMENT and longest == 1:
        return []
    if longest > _MOST_LINES_MATCHED:
        heading = f"@@ -1,{len(old)} +1,{len(new)} @@"
        return [heading, *(f"-{line}" for line in old), *(f"+{line}" for line in new)]
    return list(unified_diff(old, new, lineterm=""))[_FILE_HEADINGS:]


def print_values(changes: Changes) -> None:
    for key, change in changes.items():
        label = f"{_INDENT}{key}: "
        if "diff" in change:
            output.line(label)
            for line in change["diff"]:
                mark, text = line[0], line[1:].expandtabs()
                output.line(_INDENT * 2, Styled(mark + text, _DIFF_STYLES.get(mark, "")))
        elif "old" in change:
            new = dumps(change["new"]) if "new" in change else "(left out)"
            output.line(label, Styled(dumps(change["old"]), "red"), " -> ", Styled(new, "green"))
        else:
            output.line(label, Styled(dumps(change["new"]), "green"))
