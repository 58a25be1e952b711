"""What the daemon asks of the database for the requests that reach it over NATS."""

from enum import Enum
from typing import Any, NamedTuple

from jobs.drafts import Draft
from jobs.fields import FIELDS
from jobs.payload import dumps
from sql.client import Client, Instant
from sql.store.cycle import Outcome
from sql.store.firings import FiringRecord
from sql.store.jobs import StoredJob, job_row

LAST_ID = 2**63 - 1


class TenantKey(NamedTuple):
    name: str
    id: str
    key: str
    allow: dict[str, Any]


class Keys(NamedTuple):
    now: float
    is_copy: bool
    by_tenant: dict[str, TenantKey]


class Caller(NamedTuple):
    """What a verified token says."""

    tenant: str
    tenant_id: str
    by_whom: str  # for changed_by
    jti_sha256: str
    expires: float


class Change(NamedTuple):
    verb: str  # put, remove, pause, resume, cancel or fire
    name: str
    if_version: int | None = None
    draft: Draft | None = None
    scheduled_for: float | None = None


class Order(NamedTuple):
    """A request's token is used up, whether it makes a change, only reads or is refused."""

    caller: Caller
    change: Change | None
    refused: bool


class Refused(Enum):
    """Why the database did not carry out an order."""

    LOCKED = "locked"
    CARRIED_OUT_BEFORE = "carried out before"
    REFUSED_BEFORE = "refused before"
    NO_SUCH_TENANT = "28000"
    NO_SUCH_JOB = "42704"
    CONFLICT = "55000"
    BAD_VALUE = "22000"


class Result(NamedTuple):
    refused: Refused | None
    problem: str
    remedy: str
    field: str
    firing_id: int | None
    job: StoredJob | None  # as a put has left it
    start_offset: float


class JobReport(NamedTuple):
    job: StoredJob
    state: dict[str, Instant | str | bool | None]


def _keys(now: float, is_copy: bool, keys: list[dict[str, Any]]) -> Keys:
    return Keys(now, is_copy, {key["name"]: TenantKey(**key) for key in keys})


def _order_row(order: Order) -> dict[str, Any]:
    row = {**order.caller._asdict(), "refused": order.refused}
    if change := order.change:
        fields = job_row(change.draft) if change.draft else {}
        row["verb"], row["scheduled_for"] = change.verb, change.scheduled_for
        row["wanted"] = fields | {"name": change.name, "version": change.if_version}
        row["may_have_passed"] = bool(change.draft and change.draft.may_have_passed)
    return row


def _result(refusal: str | None, name: str | None, version: int, **columns: Any) -> Result:
    job = None
    if name:
        tenant = name.partition("/")[0]
        job = StoredJob(name, version, tenant, {field: columns[field] for field in FIELDS})
    return Result(
        refused=Refused(refusal) if refusal else None,
        problem=columns["problem"] or "",
        remedy=columns["remedy"] or "",
        field=columns["field"] or "",
        firing_id=columns["firing_id"],
        job=job,
        start_offset=columns["start_offset"],
    )


def _job_report(name: str, version: int, tenant: str, **columns: Any) -> JobReport:
    definition = {field: columns.pop(field) for field in FIELDS}
    return JobReport(StoredJob(name, version, tenant, definition), columns)


class ServiceStore:
    def __init__(self, client: Client, time_limit: float) -> None:
        self._client = client
        client.run("own_session", idle_ms="0")
        client.run("service_session", timeout=f"{time_limit}s")

    def keys(self, tenants: list[str]) -> Keys:
        return self._client.row(_keys, "tenant_keys", names=tenants)

    def carry_out(self, orders: list[Order]) -> list[Result]:
        """In one transaction, which has committed by the time that this returns."""
        requests = dumps([_order_row(order) for order in orders])
        return self._client.rows(_result, "carry_out", requests=requests)

    def job(self, caller: Caller, name: str) -> JobReport | None:
        return self._client.first(
            _job_report,
            "tenants_jobs",
            tenant_id=caller.tenant_id,
            first=name,
            last=name,
            limit=1,
            **dict.fromkeys(("after", "pattern", "most_bytes")),
        )

    def jobs(
        self, caller: Caller, pattern: str | None, after: str | None, limit: int, most_bytes: int
    ) -> list[JobReport]:
        """By name. Fewer than `limit` only if no more match, or if they overfill `most_bytes`."""
        return self._client.rows(
            _job_report,
            "tenants_jobs",
            tenant_id=caller.tenant_id,
            first=max(after or "", f"{caller.tenant}/"),
            last=f"{caller.tenant}0",  # '0' follows '/'
            after=after,
            pattern=pattern,
            limit=limit,
            most_bytes=most_bytes,
        )

    def firings(
        self, caller: Caller, pattern: str | None, before_id: int, limit: int
    ) -> list[FiringRecord]:
        """The newest first."""
        return self._client.rows(
            FiringRecord,
            "tenants_firings",
            tenant_id=caller.tenant_id,
            pattern=pattern,
            before_id=before_id,
            limit=limit,
        )

    def take_unannounced(self, limit: int) -> list[Outcome]:
        return self._client.rows(Outcome, "take_unannounced", limit=limit)
