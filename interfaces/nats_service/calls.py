"""The endpoints: what each reads from a request, what it changes, and what it replies."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, ClassVar

from interfaces.commands.jobs_file import parse_json
from interfaces.commands.times import PREVIEWED, occurrences, parse_instant, preview
from jobs.drafts import MAY_HAVE_PASSED, read_draft
from jobs.errors import QUOTED_NAME, BadInput, NotAllowed, suggestion
from jobs.fields import FIELDS, TEXT, written
from jobs.payload import DEEPEST, dumps
from scheduler import Schedule, parse_schedule
from sql.store.jobs import StoredJob
from sql.store.service import LAST_ID, Caller, Change, JobReport, Result, ServiceStore

Reply = dict[str, Any]

# What one sender's calls may cost before the others' come again. Changes are made together and are
# cheap; each reading is made by itself, and a list can take as long as a whole batch of changes.
TURN = 60
_COST_OF_A_READING = 6

_LONGEST_TEXT = 1000  # of a name, a pattern or a schedule; each has a lower limit of its own
_LARGEST_VERSION = 2**31 - 1
_USUAL_LIMIT, _LARGEST_LIMIT = 100, 1000
_USUAL_COUNT, _LARGEST_COUNT = 5, 100
# Of a reply, for all but its job or its list: the keys, `next`, and `after` with a name.
_AROUND_THE_ITEMS = 1000
_BULKY = "payload", "description", "last_error", "error", "detail"


class NoSuchJob(BadInput):
    def __init__(self, name: str) -> None:
        super().__init__(f"no job named {name[:QUOTED_NAME]!r}", field="name")


class Call:
    """One request of a known tenant. Reading it raises BadInput."""

    KEYS: ClassVar[Sequence[str]]
    COST: ClassVar[int] = 1
    change: Change | None = None

    def __init__(self, caller: Caller, body: bytes) -> None:
        self._caller, self._given = caller, _json_object(body)
        if unknown := self._given.keys() - self.KEYS:
            key = min(unknown)
            remedy = suggestion(key, self.KEYS) or f"the fields are {', '.join(self.KEYS)}"
            raise BadInput("unknown field", remedy, field=key[:QUOTED_NAME])
        self._read()

    def reply(self, store: ServiceStore, result: Result, most_bytes: int) -> Reply:
        """Called after the commit. Only a call with no change may use `store`, or raise."""
        return {}

    def _read(self) -> None:
        raise NotImplementedError

    def _text(self, key: str) -> str | None:
        text: str | None = TEXT.read(key, self._given.get(key), default=None)
        if text and len(text) > _LONGEST_TEXT:
            raise BadInput(f"longer than {_LONGEST_TEXT:,} characters", field=key)
        return text

    def _required(self, key: str) -> str:
        if not (text := self._text(key)):
            raise BadInput("is required", field=key)
        return text

    def _number(self, key: str, least: int, most: int) -> int | None:
        number = self._given.get(key)
        if number is not None and (type(number) is not int or not least <= number <= most):
            raise BadInput(f"must be a whole number from {least} to {most}", field=key)
        return number

    def _full(self, name: str) -> str:
        """As for a member of just this tenant."""
        return name if "/" in name else f"{self._caller.tenant}/{name}"

    def _is_own(self, full_name: str) -> bool:
        return full_name.startswith(f"{self._caller.tenant}/")

    def _existing_name(self) -> str:
        name = self._full(self._required("name"))
        if not self._is_own(name):
            raise NoSuchJob(name)
        return name


class Put(Call):
    KEYS = "name", *FIELDS, MAY_HAVE_PASSED, "if_version"

    def _read(self) -> None:
        name = self._full(self._required("name"))
        if not self._is_own(name):
            problem = f"a name with a slash must start with {self._caller.tenant}/"
            raise NotAllowed(problem, field="name")
        if_version = self._number("if_version", 0, _LARGEST_VERSION)
        fields = {k: v for k, v in self._given.items() if k not in ("name", "if_version")}
        self.change = Change("put", name, if_version, draft=read_draft(name, fields))

    def reply(self, store: ServiceStore, result: Result, most_bytes: int) -> Reply:
        assert result.job
        definition, coming = result.job.definition, []
        if definition["active"]:
            schedule = parse_schedule(definition["schedule"], definition["timezone"])
            coming = occurrences(schedule, time.time(), PREVIEWED, result.start_offset)
        return {"job": _fitted(_job(result.job), most_bytes), "next": coming}


class _OnAJob(Call):
    KEYS = ("name",)
    VERB: ClassVar[str]

    def _read(self) -> None:
        self.change = Change(self.VERB, self._existing_name())


class Pause(_OnAJob):
    VERB = "pause"


class Resume(_OnAJob):
    VERB = "resume"


class Cancel(_OnAJob):
    VERB = "cancel"


class Remove(Call):
    KEYS = "name", "if_version"

    def _read(self) -> None:
        if_version = self._number("if_version", 1, _LARGEST_VERSION)
        self.change = Change("remove", self._existing_name(), if_version)


class Fire(Call):
    KEYS = "name", "scheduled_for"

    def _read(self) -> None:
        text = self._text("scheduled_for")
        instant = None if text is None else _instant("scheduled_for", text)
        self.change = Change("fire", self._existing_name(), scheduled_for=instant)

    def reply(self, store: ServiceStore, result: Result, most_bytes: int) -> Reply:
        return {"firing_id": result.firing_id}


class Get(Call):
    KEYS = ("name",)
    COST = _COST_OF_A_READING

    def _read(self) -> None:
        self._name = self._existing_name()

    def reply(self, store: ServiceStore, result: Result, most_bytes: int) -> Reply:
        if not (report := store.job(self._caller, self._name)):
            raise NoSuchJob(self._name)
        return {"job": _fitted(_reported(report), most_bytes)}


class _Listing(Call):
    KEYS = "pattern", "after", "limit"
    COST = TURN

    def _read(self) -> None:
        pattern = self._text("pattern")
        # As for an alert. Only its own jobs are listed, so a slash need not mean a full name.
        is_short = pattern is not None and not self._is_own(pattern)
        self._pattern = f"{self._caller.tenant}/{pattern}" if is_short else pattern
        self._limit = self._number("limit", 1, _LARGEST_LIMIT) or _USUAL_LIMIT

    def _page(self, key: str, items: list[Reply], ordered_by: str, most_bytes: int) -> Reply:
        """`items` must go beyond the limit, or the bytes, if more remain."""
        page: list[Reply] = []
        room = most_bytes
        for item in items[: self._limit]:
            fitted = _fitted(item, most_bytes)
            room -= _size(fitted) + len(",")
            if page and room < _AROUND_THE_ITEMS:
                break
            page.append(fitted)
            if fitted is not item:  # the database has counted it whole
                break
        return {key: page} | ({"after": page[-1][ordered_by]} if len(page) < len(items) else {})


class ListJobs(_Listing):
    def _read(self) -> None:
        super()._read()
        after = self._text("after")
        self._after = self._full(after) if after else None

    def reply(self, store: ServiceStore, result: Result, most_bytes: int) -> Reply:
        found = store.jobs(self._caller, self._pattern, self._after, self._limit + 1, most_bytes)
        return self._page("jobs", [_reported(report) for report in found], "name", most_bytes)


class ListFirings(_Listing):
    def _read(self) -> None:
        super()._read()
        self._before_id = self._number("after", 1, LAST_ID) or LAST_ID

    def reply(self, store: ServiceStore, result: Result, most_bytes: int) -> Reply:
        found = store.firings(self._caller, self._pattern, self._before_id, self._limit + 1)
        return self._page("firings", [firing._asdict() for firing in found], "id", most_bytes)


class NextOccurrences(Call):
    KEYS = "schedule", "timezone", "count"
    COST = _COST_OF_A_READING

    def _read(self) -> None:
        count = self._number("count", 1, _LARGEST_COUNT) or _USUAL_COUNT
        # Its own: a search that runs off the calendar leaves a schedule without that pattern.
        schedule = Schedule(self._required("schedule"), self._text("timezone") or "UTC")
        self._found = preview(schedule, time.time(), count, field="count")

    def reply(self, store: ServiceStore, result: Result, most_bytes: int) -> Reply:
        return {"next": self._found}


ENDPOINTS: dict[str, type[Call]] = {
    "jobs.put": Put,
    "jobs.get": Get,
    "jobs.list": ListJobs,
    "jobs.remove": Remove,
    "jobs.pause": Pause,
    "jobs.resume": Resume,
    "jobs.cancel": Cancel,
    "jobs.fire": Fire,
    "firings.list": ListFirings,
    "schedules.next": NextOccurrences,
}


def _json_object(body: bytes) -> dict[str, Any]:
    try:
        given = parse_json(body.decode("utf-8-sig") or "{}")
    except ValueError as error:
        raise BadInput(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise BadInput(f"the body is nested deeper than {DEEPEST} levels") from None
    if not isinstance(given, dict):
        raise BadInput("the body must be a JSON object")
    return given


def _instant(field: str, text: str) -> float:
    """The daemon's own zone means nothing to the caller."""
    instant = parse_instant(field, text, UTC)
    if not datetime.fromisoformat(text.strip().upper()).tzinfo:
        raise BadInput("needs an offset", "write it like 2030-03-01T03:00Z", field=field)
    return instant


def _job(job: StoredJob) -> Reply:
    return {
        "name": job.name,
        "tenant": job.tenant,
        **written(job.definition),
        "version": job.version,
    }


def _reported(report: JobReport) -> Reply:
    return _job(report.job) | report.state


def _size(item: Reply) -> int:
    return len(dumps(item).encode())


def _fitted(item: Reply, most_bytes: int) -> Reply:
    """Itself, unless a reply could not hold it."""
    if _size(item) + _AROUND_THE_ITEMS <= most_bytes:
        return item
    return {key: value for key, value in item.items() if key not in _BULKY} | {"abridged": True}
