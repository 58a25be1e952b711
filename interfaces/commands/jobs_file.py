"""Reading a jobs file, TOML or JSON, with its numbers unrounded."""

import json
import sys
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

from jobs.drafts import Draft, read_draft
from jobs.errors import QUOTED_NAME, QUOTED_VALUE, BadInput
from jobs.groups import GroupDraft, read_group
from jobs.payload import DEEPEST, Number, read_integer
from jobs.schedule import schedule_spelling
from jobs.tenants import TenantDraft, read_tenant

_LARGEST_MIB = 64
_LARGEST_BYTES = _LARGEST_MIB * 1024 * 1024


class JobsFile(NamedTuple):
    jobs: list[Draft]
    tenants: list[TenantDraft]
    groups: list[GroupDraft]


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


def _text(path: str) -> str:
    try:
        with sys.stdin.buffer if path == "-" else open(path, "rb") as file:
            data = file.read(_LARGEST_BYTES + 1)
        if len(data) > _LARGEST_BYTES:
            raise BadInput(f"larger than {_LARGEST_MIB} MiB", "split it", field=path)
        return data.decode("utf-8-sig")
    except OSError as error:
        raise BadInput(str(error.strerror), field=path) from None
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


def load(path: str, *, pruning: bool = False) -> JobsFile:
    """Each entry has its own faults. A file that cannot be read as a whole is refused."""
    text = _text(path)
    is_json = path.lower().endswith(".json") or text.lstrip().startswith("{")
    parse = parse_json if is_json else _parse_toml
    try:
        document = parse(text)
    except ValueError as error:
        language = "JSON" if is_json else "TOML"
        remedy = _remedy_for_pasting(parse, text)
        raise BadInput(f"not valid {language}: {error}", remedy, field=path) from None
    except RecursionError:
        raise BadInput(f"nested deeper than {DEEPEST} levels", field=path) from None

    return _read(document, path, is_json=is_json, pruning=pruning)


def _read(document: Any, path: str, *, is_json: bool, pruning: bool) -> JobsFile:
    job_form = '{"jobs": {"NAME": {...}}}' if is_json else "[jobs.NAME]"
    tenant_form, group_form = (job_form.replace("jobs", key) for key in ("tenants", "groups"))
    remedy = f"write each job as {job_form}"
    tables = document if isinstance(document, dict) else {}
    if unknown := tables.keys() - set(JobsFile._fields):
        remedy += f", each tenant as {tenant_form}, and each group as {group_form}"
        raise BadInput(f"unknown key {min(unknown)[:QUOTED_NAME]!r}", remedy, field=path)
    for key, form in (("tenants", tenant_form), ("groups", group_form)):
        if not isinstance(tables.setdefault(key, {}), dict):
            raise BadInput(f"has no table of {key}", f"write each as {form}", field=path)
    tenants, groups = tables["tenants"], tables["groups"]
    # Even to mean "none", the table must be there: with --prune, an empty file would remove all.
    jobs = tables.get("jobs", {} if (tenants or groups) and not pruning else None)
    if not isinstance(jobs, dict):
        raise BadInput("has no table of jobs", remedy, field=path)
    return JobsFile(
        [_draft(name, fields, job_form) for name, fields in jobs.items()],
        [_tenant(name, fields, tenant_form) for name, fields in tenants.items()],
        [_group(name, fields, group_form) for name, fields in groups.items()],
    )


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


def _draft(name: str, fields: Any, form: str) -> Draft:
    if isinstance(fields, dict):
        return read_draft(name, fields)
    draft = Draft(name)
    draft.refuse("name", _not_a_table(form))
    return draft
