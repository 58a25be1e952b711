"""Reading a jobs file, TOML or JSON, with its numbers unrounded."""

import json
import sys
from collections import Counter
from decimal import Decimal
from typing import Any

from interfaces.commands import definition
from interfaces.commands.command import Row
from jobs.errors import BadInput
from jobs.payload import Number

LIMIT = 64 << 20


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{key[:200]!r} is given twice")
    return members


def _number(text: str) -> Number:
    """TOML allows spellings that JSON does not, such as +1_000.5."""
    try:
        return Number(str(Decimal(text)))
    except ArithmeticError:
        raise ValueError(f"the number {text[:40]} is out of range") from None


def parse_json(text: str) -> Any:
    return json.loads(
        text, parse_float=_number, parse_constant=_number, object_pairs_hook=_without_repeats
    )


def _text(path: str) -> str:
    try:
        with sys.stdin.buffer if path == "-" else open(path, "rb") as file:
            data = file.read(LIMIT + 1)
        if len(data) > LIMIT:
            raise BadInput(f"{path}: larger than 64 MiB; split it")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None


def load(path: str) -> list[definition.Job]:
    """Its jobs, each with its own faults. A file that cannot be read as a whole is refused."""
    import tomllib

    text = _text(path)
    is_json = path.lower().endswith(".json") or text.lstrip().startswith("{")
    try:
        document = parse_json(text) if is_json else tomllib.loads(text, parse_float=_number)
    except ValueError as error:
        raise BadInput(f"{path}: not valid {'JSON' if is_json else 'TOML'}: {error}") from None
    except RecursionError:
        raise BadInput(f"{path}: nested deeper than 50 levels") from None

    form = '{"jobs": {"NAME": {...}}}' if is_json else "[jobs.NAME]"
    if isinstance(document, dict) and (unknown := document.keys() - {"jobs"}):
        raise BadInput(f"{path}: unknown key {min(unknown)[:200]!r}; write each job as {form}")
    # Even to mean "none", the table must be there: with --prune, an empty file would remove all.
    if not isinstance(document, dict) or not isinstance(document.get("jobs"), dict):
        raise BadInput(f"{path}: has no table of jobs; write each job as {form}")
    return [
        definition.read(name, fields)
        if isinstance(fields, dict)
        else definition.Job(name, {}, [f"must be a table of fields; write {form}"], {"name"})
        for name, fields in document["jobs"].items()
    ]
