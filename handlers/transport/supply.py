"""What a database connection is for, and the state of those that are for the same."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from sql.session import Session
from sql.steps import WhileWaiting
from sql.store.cycle import USUAL_LINE

RECENT = 1.0  # how long a refusal, or a firing's wish for a connection, counts
SLOW = 1.0  # no worker waits longer for a connection to open


@dataclass(eq=False)
class Purpose:
    # Ends the session's application_name. One that writes our tables is listed in 80_guards.sql.
    name: str
    set_up: Callable[[Session, WhileWaiting], None] | None = None
    for_workers: bool = False  # such connections number `--workers` at most


class Login(NamedTuple):
    tenant: str
    role: str


class Use(NamedTuple):
    """What a connection is for. It serves nothing else for all its life."""

    purpose: Purpose
    database: str | None = None  # if not the scheduler's
    login: Login | None = None  # if not the daemon's

    @property
    def role(self) -> str | None:
        return self.login.role if self.login else None

    @property
    def line(self) -> str:
        """Where its firings wait. No tenant's name has a tab, so none can name another's line."""
        line = self.database or USUAL_LINE
        return f"{self.login.tenant}\t{line}" if self.login else line


@dataclass(slots=True, eq=False)
class Idle:
    session: Session
    since: float


class Failure(NamedTuple):
    error: str
    tried_at: float
    # Firings that had stopped waiting for a slow attempt must hear of its end too.
    stands_until: float


@dataclass(eq=False)
class Supply:
    """The connections of one use."""

    use: Use
    idle: list[Idle] = field(default_factory=list)  # the oldest first
    open: int = 0
    opening: int = 0
    waiting: int = 0  # threads
    opening_since: float = 0.0  # with no attempt ending
    refused_at: float = -inf
    wanted_at: float = -inf  # by a firing that was told to wait
    failure: Failure | None = None

    def is_slow(self, now: float) -> bool:
        return self.opening > 0 and now - self.opening_since > SLOW

    def is_held_up(self, now: float) -> bool:
        return self.is_slow(now) or now - self.refused_at < RECENT

    def is_wanted(self, now: float) -> bool:
        return self.waiting > 0 or now - self.wanted_at < RECENT

    def close(self, session: Session) -> None:
        session.close()
        self.open -= 1

    def retire_idle(self, since: float) -> None:
        while self.idle and self.idle[0].since <= since:
            self.close(self.idle.pop(0).session)
