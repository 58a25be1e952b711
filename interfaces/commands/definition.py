"""A job's definition on its way in or out: read from fields, checked, compared and written."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any

from handlers import Handler, registry
from interfaces.commands import output
from interfaces.commands.command import Connection, Row, rows
from jobs.durations import format_duration, parse_duration
from jobs.errors import BadInput
from jobs.payload import Number, did_you_mean, dumps
from jobs.zones import parse_zone
from scheduler import parse_schedule

# None for `active` means "as it is", so that a pause outlives a replacement.
DEFAULTS: Row = {
    "schedule": None,
    "timezone": "UTC",
    "action": None,
    "payload": {},
    "active": None,
    "timeout": None,
    "overlap": False,
    "grace": 3600,
    "description": None,
}
_KINDS = {"payload": dict, "active": bool, "overlap": bool}
_KIND_NAMES = {dict: "a table of keys", bool: "true or false", str: "text in quotes"}
_DURATIONS = ("timeout", "grace")
_BATCH = 1000


@dataclass
class Job:
    """A wanted definition. Each fault reads 'field: problem'."""

    name: str
    values: Row
    faults: list[str] = field(default_factory=list)
    unreadable: set[str] = field(default_factory=set)
    # Known after `review`: the stored version (0 if none), and the fields that differ from it.
    version: int = 0
    changes: list[str] = field(default_factory=list)

    @contextmanager
    def noting(self, prefix: str = "") -> Iterator[None]:
        try:
            yield
        except BadInput as error:
            self.faults.append(f"{prefix}{error}")

    def raise_faults(self) -> None:
        if self.faults:
            raise BadInput("\n".join(self.faults))


def read(name: str, fields: Mapping[str, Any]) -> Job:
    """From fields as a jobs file has them."""
    job = Job(name, dict(DEFAULTS))
    for key, value in {"name": name, "schedule": None, "action": None, **fields}.items():
        try:
            job.values[key] = _value(key, value, name)
        except BadInput as error:
            job.faults.append(str(error))
            job.unreadable.add(key)
    return job


def _value(key: str, value: Any, name: str) -> Any:
    if key == "name" and value != name:
        raise BadInput("name: differs from the job's key; leave it out")
    if key != "name" and key not in DEFAULTS:
        remedy = did_you_mean(key, DEFAULTS) or f"; the fields are {', '.join(DEFAULTS)}"
        if isinstance(value, dict) and "did you mean" not in remedy:
            remedy = f'; a name with dots needs quotes, as in [jobs."{name}.{key}"]'
        raise BadInput(f"{key[:200]}: unknown field{remedy}")
    if value is None and key in ("schedule", "action"):
        raise BadInput(f"{key}: is required")
    if key in _DURATIONS:
        lifted = value is None or str(value).strip().lower() == "none"
        return None if lifted else parse_duration(key, str(value))
    if value is None:
        return DEFAULTS[key]
    if not isinstance(value, kind := _KINDS.get(key, str)):
        raise BadInput(f"{key}: must be {_KIND_NAMES[kind]}")
    _check_storable(key, value)
    return value


def _check_storable(key: str, value: Any, depth: int = 1) -> None:
    """What PostgreSQL cannot even read would fail a whole batch, and name no job."""
    if isinstance(value, str):
        if "\0" in value or not (
            value.isascii() or value.encode(errors="ignore").decode() == value
        ):
            raise BadInput(f"{key}: holds NUL or text that is not valid UTF-8")
    elif isinstance(value, dict | list):
        if depth > 50:
            raise BadInput(f"{key}: nested deeper than 50 levels")
        for member in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_storable(key, member, depth + 1)
    elif isinstance(value, Number):
        number = Decimal(value.text)
        exponent = number.as_tuple().exponent
        if isinstance(exponent, str) or exponent < -16383 or number.adjusted() > 131071:
            raise BadInput(f"{key}: JSON has no place for the number {value.text[:40]}")
    elif not isinstance(value, int | None):
        raise BadInput(f"{key}: JSON has no dates or times; put {value} in quotes")


def written(stored: Row) -> Row:
    """A stored job's fields as a jobs file has them."""
    fields = {key: stored[key] for key in DEFAULTS}
    return fields | {
        k: "none" if fields[k] is None else format_duration(fields[k]) for k in _DURATIONS
    }


class Reviewer:
    """Compares definitions with what is stored, and checks what differs with the daemon's code."""

    def __init__(self, conn: Connection, env: Mapping[str, str], unchecked: bool = False) -> None:
        self.conn, self.env, self.unchecked = conn, env, unchecked

    @cached_property
    def handlers(self) -> dict[str, Handler]:
        return registry.load(self.env)

    def review(self, jobs: list[Job]) -> None:
        for batch in _batches("checking", [job for job in jobs if "name" not in job.unreadable]):
            found = rows(self.conn, "compare_jobs", jobs=_json(batch))
            for job, row in zip(batch, found, strict=True):
                job.version, job.changes = row["version"], row["changes"]
                self._check(job, set(job.changes) - job.unreadable)
                told = job.unreadable | {fault.partition(":")[0] for fault in job.faults}
                job.faults += [f for f in row["faults"] if f.partition(":")[0] not in told]

    def _check(self, job: Job, changes: set[str]) -> None:
        """What stays as it is was accepted once: an @at may have passed since."""
        schedule, zone, action = (job.values[key] for key in ("schedule", "timezone", "action"))
        if changes & {"schedule", "timezone"}:
            usable = "UTC"
            with job.noting():
                parse_zone(zone)
                usable = zone
            if "schedule" not in job.unreadable:
                with job.noting():
                    parse_schedule(schedule, usable).first(time.time())
        if action is None or not changes & {"action", "payload"}:
            return
        if action not in self.handlers and not self.unchecked:
            job.faults.append(
                f"action: {registry.cannot_perform(action, self.handlers)} "
                "(for a handler of your own, set SCHEDULER_HANDLERS or pass --unchecked)"
            )
        elif action in self.handlers and "payload" not in job.unreadable:
            with job.noting("payload: "):
                self.handlers[action].check(job.values["payload"])


def write(conn: Connection, jobs: list[Job]) -> None:
    """Store the reviewed jobs that differ. One that changed since its review is refused."""
    # In order of name, so that two writers cannot deadlock.
    changed = sorted((job for job in jobs if job.changes), key=lambda job: job.name)
    for batch in _batches("writing", changed):
        for job, row in zip(batch, rows(conn, "put_jobs", jobs=_json(batch)), strict=True):
            job.version = row["version"]


def _json(jobs: list[Job]) -> str:
    """Payloads go as text: only they need `dumps`, which is exact but slow."""
    return json.dumps(
        [j.values | {"payload": dumps(j.values["payload"]), "if_version": j.version} for j in jobs],
        ensure_ascii=False,
    )


def _batches(doing: str, jobs: list[Job]) -> Iterator[list[Job]]:
    for start in range(0, len(jobs), _BATCH):
        if len(jobs) > _BATCH:
            output.progress(f"{doing} {start:,} of {len(jobs):,} jobs")
        yield jobs[start : start + _BATCH]
    output.progress("")


def stored(conn: Connection, name: str) -> Row:
    found = rows(conn, "stored_jobs", name=name)
    if not found:
        raise no_such_job(conn, name)
    return found[0]


def require_known(conn: Connection, name: str) -> None:
    """A job of that name exists, or once did."""
    if not rows(conn, "job_changes", name=name, limit=1):
        raise no_such_job(conn, name)


def no_such_job(conn: Connection, name: str) -> BadInput:
    last = rows(conn, "job_changes", name=name, limit=1)
    if last:
        remedy = f"; {last[0]['changed_by']} removed it, and `scheduler history` still has it"
    else:
        remedy = did_you_mean(name, [row["name"] for row in rows(conn, "similar_names", name=name)])
    return BadInput(f"no job named {name[:200]!r}{remedy or '; `scheduler status` lists them'}")
