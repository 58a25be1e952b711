"""How the loop hands firings to a handler, and knows how many more it has room for."""

from collections.abc import Callable, Collection
from datetime import UTC, datetime
from math import inf
from time import monotonic

from handlers import BaseHandler, registry
from handlers.framework.firing import PREPARING, Claim, ClaimedFiring
from jobs.schedule import Pace
from sql.clock import Clock
from sql.store.cycle import StartedGroup, Upcoming
from sql.store.daemon import BATCH


class Runner:
    """One action type's firings, from their claim until they end. It belongs to the loop thread."""

    first_state = PREPARING

    def __init__(self, handler: BaseHandler) -> None:
        self.handler = handler
        self.held: set[ClaimedFiring] = set()

    def admit(
        self, group: StartedGroup, clock: Clock, tell_loop: Callable[[ClaimedFiring], None]
    ) -> list[ClaimedFiring]:
        claim = Claim(
            action=group.action,
            scheduled_for=datetime.fromtimestamp(group.occurrence, UTC),
            occurrence=group.occurrence,
            due_at=group.due_at,
            manual=group.manual,
            pace=Pace(group.pace),
            allowed=group.allowed,
            news=group.news,
            timeout=group.timeout or self.handler.timeout,
            confirms_within=self.handler.confirms_within,
            start_from=clock.surely_passed(group.due_at),
            start_by=clock.local(group.due_at + (group.grace or inf)),
            lease=clock.lease,
            tell_loop=tell_loop,
        )
        state, now = self.first_state, max(monotonic(), claim.start_from)
        firings = [
            ClaimedFiring(claim, id, job_name, payload, state, now)
            for id, job_name, payload in zip(
                group.ids, group.job_names, group.payloads, strict=True
            )
        ]
        self.held.update(firings)
        return firings

    def rooms(self, lines: Collection[str]) -> dict[str, int]:
        """How many more firings of each line could start promptly."""
        raise NotImplementedError

    def expect(self, paces: Collection[Pace]) -> None:
        """There are jobs of these."""

    def worth_claiming(self, line: str) -> bool:
        """Whether a claim is worth its round trips now, rather than a larger one in a moment."""
        return self.rooms([line]).get(line, 0) > 0

    def start(self, firings: list[ClaimedFiring]) -> None:
        """Does not block."""
        raise NotImplementedError

    def release(self, firing: ClaimedFiring) -> None:
        """It has ended."""
        self.held.discard(firing)

    def must_wait(self, firing: ClaimedFiring, line: str) -> None:
        """Its handler was Busy."""
        raise NotImplementedError

    def prepared(self, by_line: dict[str, list[ClaimedFiring]]) -> None:
        """A batch has been passed on to the senders of these lines."""
        raise NotImplementedError

    def chore_at(self, next_occurrence: float) -> float:
        """When to call `do_chores`."""
        return inf

    def do_chores(self, next_occurrence: float, upcoming: Callable[[int], list[Upcoming]]) -> None:
        """`upcoming` fetches that many of the payloads that are about to be due."""


class Unhandled(Runner):
    """Stands for every action type that has no handler."""

    def __init__(self, known: Collection[str]) -> None:
        super().__init__(BaseHandler())
        self._known = known

    def rooms(self, lines: Collection[str]) -> dict[str, int]:
        return dict.fromkeys(lines, BATCH)

    def start(self, firings: list[ClaimedFiring]) -> None:
        error = registry.cannot_perform(firings[0].claim.action, self._known)
        for firing in firings:
            firing.end("failed", error)
