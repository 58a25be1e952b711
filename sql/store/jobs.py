"""Jobs' definitions and versions."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jobs.drafts import Draft
from jobs.errors import BadInput
from jobs.fields import DURATION, FIELDS, Definition
from jobs.payload import dumps
from jobs.selection import Selection
from sql.client import Client, Instant, interval_text

_DURATIONS = [name for name, field in FIELDS.items() if field.kind is DURATION]

_SIMILAR_NAMES = 250


class StoredJob(NamedTuple):
    name: str
    version: int
    tenant: str | None
    definition: Definition


class Version(NamedTuple):
    name: str
    version: int
    removed: bool
    changed_at: Instant
    changed_by: str
    tenant: str | None
    definition: Definition


class Review(NamedTuple):
    """What the database makes of a draft."""

    version: int  # of the stored job, 0 if there is none
    changes: list[str]
    faults: list[BadInput]


def _stored_job(name: str, version: int, tenant: str | None, **definition: Any) -> StoredJob:
    return StoredJob(name, version, tenant, definition)


def _version(**columns: Any) -> Version:
    definition = {name: columns.pop(name) for name in FIELDS}
    return Version(definition=definition, **columns)


def _review(version: int, changes: list[str], faults: list[dict[str, str]] | None) -> Review:
    return Review(version, changes, [BadInput(**fault) for fault in faults or ()])


def job_row(draft: Draft) -> dict[str, Any]:
    """As JSON, PostgreSQL makes a row of scheduler.job from it. What is left out is null."""
    row = {"name": draft.name, "version": draft.version}
    for name, value in draft.definition.items():
        if value is not None:
            row[name] = interval_text(value) if name in _DURATIONS else value
    return row


def _as_job_rows(drafts: list[Draft]) -> str:
    return dumps([job_row(draft) for draft in drafts])


class JobStore:
    def __init__(self, client: Client) -> None:
        self._client = client

    def find(self, name: str) -> StoredJob | None:
        return self._client.first(_stored_job, "one_job", name=name)

    def each(self, names: list[str] | None = None) -> Iterator[StoredJob]:
        """Those named, or all, in order and a few at a time. It needs a transaction."""
        self._client.run("open_jobs", every=names is None, names=names)
        while batch := self._client.rows(_stored_job, "fetch_jobs"):
            yield from batch
        self._client.run("close_jobs")

    def of_tenants(self, tenants: list[str]) -> list[StoredJob]:
        return self._client.rows(_stored_job, "jobs_of_tenants", tenants=tenants) if tenants else []

    def names_under(self, prefixes: list[str]) -> list[str]:
        """Those that start with one of these and a slash."""
        return self._client.values(str, "names_under", prefixes=prefixes) if prefixes else []

    def prunable_names(self) -> list[str]:
        return self._client.values(str, "prunable_names")

    def full_name(self, name: str) -> str:
        """A role whose only grant is one tenant may leave that out of a job's name."""
        return self.full_names([name])[0]

    def full_names(self, names: list[str]) -> list[str]:
        return self._client.values(str, "full_names", names=names)

    def matching(self, pattern: str) -> Selection:
        return Selection.of_pattern(pattern, self._client.value(str, "glob_regex", pattern=pattern))

    def names(self, selection: Selection) -> list[str]:
        """In order."""
        return self._client.values(str, "selected_names", **selection._asdict())

    def has_any(self, selection: Selection, *, removed_too: bool = False) -> bool:
        query = "ever_selected_any" if removed_too else "selects_any"
        return self._client.value(bool, query, **selection._asdict())

    def similar_names(self, name: str) -> list[str]:
        return self._client.values(str, "similar_names", name=name, of_each_kind=_SIMILAR_NAMES)

    def missing(self, names: list[str]) -> list[str]:
        return self._client.values(str, "missing_names", names=names)

    def versions(self, name: str, *, limit: int) -> list[Version]:
        """The newest first."""
        return self._client.rows(_version, "job_changes", name=name, limit=limit)

    def start_offset(self, name: str, definition: Definition) -> float:
        """How many seconds after each occurrence such a job starts."""
        if (spread := definition["spread"]) is None:
            return 0
        return self._client.value(float, "start_offset", name=name, spread=spread)

    def review(self, drafts: list[Draft]) -> list[Review]:
        """One for each draft, in order."""
        return self._client.rows(_review, "review_jobs", jobs=_as_job_rows(drafts))

    def put(self, drafts: list[Draft]) -> list[int]:
        """Returns their new versions. Each job must still be at its draft's version."""
        allowed = [draft.name for draft in drafts if draft.may_have_passed]
        return self._client.values(
            int, "put_jobs", jobs=_as_job_rows(drafts), may_have_passed=allowed
        )

    def pause(self, names: list[str]) -> None:
        self._client.run("pause_jobs", names=names)

    def resume(self, names: list[str]) -> None:
        self._client.run("resume_jobs", names=names)

    def remove(
        self, names: list[str], *, if_version: int | None = None, if_exists: bool = False
    ) -> list[str]:
        """Returns the names of those that were there."""
        return self._client.values(
            str, "remove_jobs", names=names, if_version=if_version, if_exists=if_exists
        )
