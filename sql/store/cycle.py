"""The rows that the loop and the database exchange. Instants are the database's, in seconds."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, NotRequired, TypedDict

from jobs.durations import MICROSECONDS
from jobs.reports import News
from jobs.schedule import PACES, Pace

USUAL_LINE = ""


@lru_cache
def pace_of_line(line: str) -> Pace:
    return next(pace for pace in reversed(PACES) if line.endswith(pace))


class Heartbeat(NamedTuple):
    host: str
    pid: int
    version: str
    age: float  # seconds since the daemon started
    links: Mapping[str, str | None]
    draining: bool


@dataclass(slots=True)
class Outcome:
    """How a firing ended. Its times are whole microseconds, which are quicker to write as JSON."""

    id: int
    job_name: str
    action: str
    status: str
    error: str | None
    detail: str | None = None
    due_at: float = 0.0
    started_us: int | None = None  # None if its action never began
    ended_us: int = 0
    warnings: int = 0
    scheduled_for: float | None = None  # None if the database has ended it: see announce()
    has_tenant: bool = False

    @property
    def lateness(self) -> float | None:
        if self.started_us is None:
            return None
        return self.started_us / MICROSECONDS - self.due_at

    @property
    def duration(self) -> float | None:
        if self.started_us is None:
            return None
        return (self.ended_us - self.started_us) / MICROSECONDS


class Note(NamedTuple):
    """What the record of a firing that is still at work should show."""

    id: int
    job_name: str
    detail: str | None
    error: str | None  # with one, its status is 'unknown'


class HandBack(NamedTuple):
    id: int
    job_name: str
    line: str


class Changes(NamedTuple):
    """What a daemon has to store."""

    outcomes: list[Outcome]
    notes: list[Note]
    hand_backs: list[HandBack]


class Line(NamedTuple):
    """Where jobs wait to be claimed: the usual one, unless what they need was found to be full."""

    action: str
    line: str


class Room(NamedTuple):
    """How many firings of a line may be claimed."""

    action: str
    line: str
    size: int
    usual_timeout: float | None  # for a job that has none
    past_grace: bool = False  # only those that have waited too long, and so need no place


class DueGroup(NamedTuple):
    """Locked jobs that share a schedule and an instant, or one job with a manual request."""

    jobs: str  # their rows' addresses, good until the commit
    schedule: str
    timezone: str
    at: int  # what is due; or, if pending, after when the first occurrence is wanted
    delay: float = 0.0  # from an occurrence to their start
    early: bool = False  # their start is a moment ahead
    request: str | None = None  # its row's address
    pending: bool = False
    last_claimed: float | None = None
    slow: bool = False  # this daemon is draining, and these are not known to be quick
    limited: bool = False  # each needs a place in a limit on what runs at once
    ahead: bool = False  # they were last planned or claimed by a clock that has since been put back


class Timing(NamedTuple):
    """All that the plan of a punctual claim depends on."""

    schedule: str
    timezone: str
    at: int


class Plan(TypedDict):
    """What becomes of a DueGroup. With no `occurrence` or `request`, nothing fires."""

    jobs: str
    request: NotRequired[str]
    occurrence: NotRequired[float | None]
    due_since: NotRequired[int | None]  # the first of several occurrences that became one
    next_at: NotRequired[int | None]
    pace: NotRequired[Pace]
    invalid: NotRequired[str]  # why the schedule cannot be read
    limited: NotRequired[bool]  # as in DueGroup
    lapsed: NotRequired[bool]  # a one-time job's instant passed in a pause or a freeze


class OpenCycle(NamedTuple):
    """What the first round trip of a cycle found. Its transaction is still open."""

    now: float
    claiming_for: float  # now, or a whole second that is a moment ahead
    unusable: str | None  # why the daemon must stop
    cancellations: dict[int, str]  # who asked, by firing
    due: list[DueGroup]
    places: dict[str, int]  # free in each line of a limit, when `due` was chosen
    undone: set[int]  # the hand-backs that worked
    locked: set[int]  # and those to try again, since their job is locked
    to_correct: list[Outcome]  # another daemon may have closed these as 'unknown'


class StartedGroup(NamedTuple):
    """Firings that are alike but for their jobs. The three lists are of one length."""

    action: str
    occurrence: float
    due_at: float  # what grace and lateness count from
    manual: bool
    pace: str
    timeout: float | None
    grace: float | None
    ids: list[int]
    job_names: list[str]
    payloads: list[str]
    # None if the jobs have no tenant. Else what each tenant's `allow` says of this type, as JSON.
    allowed: dict[str, str | None] | None
    news: Mapping[int, News]  # by firing, for those of this claim whose job is an alert


class Upcoming(NamedTuple):
    """A job that is about to be due."""

    payload: str
    tenant: str | None
    allowed: object


class Wakeups(NamedTuple):
    due: list[Line]  # those that have something unclaimed
    full: list[Line]  # likewise, but they wait for a running firing to end
    coming: dict[Line, float]  # when the next job of each is due
    pending: bool  # whether a job waits for its first occurrence to be computed
    alerts: bool  # whether outcomes or changes wait to be brought to an alert
    clock: float


class CommittedCycle(NamedTuple):
    started: list[StartedGroup]
    refused: list[Outcome]
    wakeups: Wakeups
