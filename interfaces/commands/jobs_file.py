"""Reading jobs files, TOML or JSON, with their numbers unrounded."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from interfaces.commands.jobs_paths import STANDARD_INPUT
from jobs.defaults import default_faults, with_defaults
from jobs.drafts import Draft, read_draft
from jobs.errors import QUOTED_NAME, QUOTED_VALUE, BadInput, Faults, suggestion
from jobs.groups import GroupDraft, read_group
from jobs.payload import DEEPEST, Number, dumps, read_integer
from jobs.schedule import schedule_spelling
from jobs.tenants import TenantDraft, read_tenant

_LARGEST_MIB = 64
_LARGEST_BYTES = _LARGEST_MIB * 1024 * 1024
_TABLES = {"jobs", "tenants", "groups", "defaults"}


class Entry(NamedTuple):
    path: str
    kind: str  # job, tenant or group
    draft: Draft | TenantDraft | GroupDraft


class Definitions(NamedTuple):
    """What some jobs files hold together."""

    entries: list[Entry]
    jobs: list[Draft]
    tenants: list[TenantDraft]
    groups: list[GroupDraft]


class _Room:
    """What is left of the size that all files may have together."""

    def __init__(self) -> None:
        self.left = _LARGEST_BYTES

    def take(self, size: int, path: str, counting: str = "") -> None:
        if size > self.left:
            others = "with the other files, " if size <= _LARGEST_BYTES and not counting else ""
            problem = f"{counting}{others}larger than {_LARGEST_MIB} MiB"
            raise BadInput(problem, "apply fewer jobs at a time", field=path)
        self.left -= size


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{key[:QUOTED_NAME]!r} is given twice")
    return members


def _number(text: str) -> Number:
    """TOML allows spellings that JSON does not, such as +1_000.5."""
    try:
        return Number(str(Decimal(text)))
    except ArithmeticError:
        raise ValueError(f"the number {text[:QUOTED_VALUE]} is out of range") from None


def parse_json(text: str) -> Any:
    return json.loads(
        text,
        parse_float=_number,
        parse_int=read_integer,
        parse_constant=_number,
        object_pairs_hook=_without_repeats,
    )


def _data(path: str, room: _Room) -> bytes:
    try:
        with sys.stdin.buffer if path == STANDARD_INPUT else open(path, "rb") as file:
            data = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise BadInput(str(error.strerror), field=path) from None
    room.take(len(data), path)
    return data


def _text(data: bytes, path: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"line {line} is not UTF-8", "save the file as UTF-8", field=path) from None


def _parse_toml(text: str) -> Any:
    import tomllib

    return tomllib.loads(text, parse_float=_number)


def _remedy_for_pasting(parse: Callable[[str], Any], text: str) -> str:
    """The parser points at a character that looks right. Is that all that is wrong?"""
    try:
        parse(schedule_spelling(text))
    except (ValueError, RecursionError):
        return ""
    return "it has pasted no-break spaces, curly quotes or long dashes; type plain ones there"


def load(*paths: str, pruning: bool = False) -> Definitions:
    """Each entry has its own faults. Files that cannot be read as a whole are refused."""
    room = _Room()
    contents = {path: _data(path, room) for path in paths}  # too much is refused before parsing
    entries: list[Entry] = []
    faults: list[BadInput] = []
    has_table_of_jobs = False
    for path, data in contents.items():
        try:
            text = _text(data, path)
            is_json = path.lower().endswith(".json") or text.lstrip().startswith("{")
            job_form = '{"jobs": {"NAME": {...}}}' if is_json else "[jobs.NAME]"
            tables = _tables(_parse(text, path, is_json=is_json), path, job_form)
            entries += _entries(tables, path, job_form, room)
            has_table_of_jobs |= "jobs" in tables
        except BadInput as fault:
            faults.append(fault)
    if faults:
        raise faults[0] if len(faults) == 1 else Faults(faults)
    if pruning and not has_table_of_jobs:
        remedy = "with --prune one is needed, even if it is empty"
        if len(paths) == 1:
            raise BadInput("has no table of jobs", remedy, field=paths[0])
        raise BadInput("the files have no table of jobs", remedy)
    drafts = list(_first_of_each_name(entries))
    return Definitions(
        entries,
        jobs=[draft for draft in drafts if isinstance(draft, Draft)],
        tenants=[draft for draft in drafts if isinstance(draft, TenantDraft)],
        groups=[draft for draft in drafts if isinstance(draft, GroupDraft)],
    )


def _first_of_each_name(entries: list[Entry]) -> Iterator[Draft | TenantDraft | GroupDraft]:
    """The others get a fault, even if they agree: an edit of one would be lost or win unseen."""
    first_paths: dict[tuple[str, str], str] = {}
    for path, kind, draft in entries:
        first = first_paths.setdefault((kind, draft.name), path)
        if first == path:
            yield draft
        else:
            draft.faults.append(BadInput(f"is also in {first}", "keep one"))


def _parse(text: str, path: str, *, is_json: bool) -> Any:
    parse = parse_json if is_json else _parse_toml
    try:
        return parse(text)
    except ValueError as error:
        language = "JSON" if is_json else "TOML"
        remedy = _remedy_for_pasting(parse, text)
        raise BadInput(f"not valid {language}: {error}", remedy, field=path) from None
    except RecursionError:
        raise BadInput(f"nested deeper than {DEEPEST} levels", field=path) from None


def _tables(document: Any, path: str, job_form: str) -> dict[str, dict[str, Any]]:
    tenant_form, group_form = (job_form.replace("jobs", key) for key in ("tenants", "groups"))
    remedy = f"write each job as {job_form}"
    tables = document if isinstance(document, dict) else {}
    if unknown := tables.keys() - _TABLES:
        key = min(unknown)
        remedy += f", each tenant as {tenant_form}, and each group as {group_form}"
        remedy = suggestion(key, _TABLES) or remedy
        raise BadInput(f"unknown key {key[:QUOTED_NAME]!r}", remedy, field=path)
    for key, form in (("tenants", tenant_form), ("groups", group_form)):
        if not isinstance(tables.get(key, {}), dict):
            raise BadInput(f"has no table of {key}", f"write each as {form}", field=path)
    if "defaults" in tables and "jobs" not in tables:
        remedy = "they count only for the jobs of the same file"
        raise BadInput("has defaults but no table of jobs", remedy, field=path)
    # Even to mean "none", the table must be there: --prune would remove an emptied file's jobs.
    has_others = tables.get("tenants") or tables.get("groups")
    if not isinstance(tables.get("jobs", {} if has_others else None), dict):
        raise BadInput("has no table of jobs", remedy, field=path)
    return tables


def _entries(
    tables: dict[str, dict[str, Any]], path: str, job_form: str, room: _Room
) -> Iterator[Entry]:
    for name, fields in tables.get("tenants", {}).items():
        yield Entry(path, "tenant", _tenant(name, fields, job_form.replace("jobs", "tenants")))
    for name, fields in tables.get("groups", {}).items():
        yield Entry(path, "group", _group(name, fields, job_form.replace("jobs", "groups")))
    jobs, defaults = tables.get("jobs", {}), _defaults(tables.get("defaults", {}), path)
    if defaults:
        room.take(len(dumps(defaults)) * len(jobs), path, "with its defaults in each job, ")
    for name, fields in jobs.items():
        yield Entry(path, "job", _draft(name, fields, defaults, job_form))


def _defaults(given: Any, path: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise BadInput("defaults: must be a table of fields", field=path)
    if faults := default_faults(given):
        raise Faults([BadInput(f"defaults: {f.cause}", f.remedy, field=path) for f in faults])
    return given


def _not_a_table(form: str) -> BadInput:
    return BadInput("must be a table of fields", f"write {form}")


def _group(name: str, fields: Any, form: str) -> GroupDraft:
    if isinstance(fields, dict):
        return read_group(name, fields)
    draft = read_group(name, {})
    draft.faults.append(_not_a_table(form))
    return draft


def _tenant(name: str, fields: Any, form: str) -> TenantDraft:
    if isinstance(fields, dict):
        return read_tenant(name, fields)
    return TenantDraft(name, faults=[_not_a_table(form)])


def _draft(name: str, fields: Any, defaults: dict[str, Any], form: str) -> Draft:
    if isinstance(fields, dict):
        return read_draft(name, with_defaults(fields, defaults))
    draft = Draft(name)
    draft.refuse("name", _not_a_table(form))
    return draft
