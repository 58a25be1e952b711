"""What is due, what there is room for, and so when the loop should claim and how much."""

from collections.abc import Mapping
from functools import partial
from math import inf

from handlers.framework.firing import ClaimedFiring
from handlers.framework.outbox import RETRY_LOCKED
from handlers.framework.runner import Runner, Unhandled
from handlers.framework.status import Phase
from sql.clock import Clock
from sql.store.cycle import USUAL_LINE, Line, Room, Wakeups
from sql.store.daemon import SLOW_LINE, Store


class Agenda:
    """It belongs to the loop thread. Its times are those of monotonic()."""

    def __init__(self, runners: Mapping[str, Runner], clock: Clock) -> None:
        self._runners, self._clock = runners, clock
        self._unhandled = Unhandled(runners)
        self._wakeups = Wakeups(due=[], full=[], next_at={}, pending=False, clock=0)
        self._claim_from = 0.0

    def runner(self, action: str) -> Runner:
        return self._runners.get(action, self._unhandled)

    def held(self) -> list[ClaimedFiring]:
        runners = (*self._runners.values(), self._unhandled)
        return [firing for runner in runners for firing in runner.held]

    def in_flight(self) -> dict[str, int]:
        return {action: len(runner.held) for action, runner in self._runners.items()}

    def outcomes_may_linger(self) -> bool:
        """To be stored with those to come, unless something waits for the places that they free."""
        return not self._wakeups.full and any(runner.held for runner in self._runners.values())

    def anything_due(self) -> bool:
        return bool(self._wakeups.due)

    def next_occurrence(self) -> float:
        return self._clock.local(min(self._wakeups.next_at.values(), default=inf))

    def claim_at(self, phase: Phase) -> float:
        if not phase.claims:
            return inf
        worth_claiming = self._wakeups.pending or any(
            self.runner(due.action).worth_claiming(due.line) for due in self._due(phase)
        )
        return min(self.next_occurrence(), self._claim_from if worth_claiming else inf)

    def rooms(self, phase: Phase) -> list[Room]:
        if not phase.claims:
            return []
        lines = {action: {USUAL_LINE} for action in (*self._runners, *self._wakeups.next_at)}
        for due in self._due(phase):
            lines.setdefault(due.action, {USUAL_LINE}).add(due.line)
        rooms = [room for action, names in lines.items() for room in self._rooms(action, names)]
        # A full line takes no share of the room, yet gets the places that this cycle frees.
        for full in self._wakeups.full:
            rooms += self._rooms(full.action, {full.line})
        return rooms

    def update(self, wakeups: Wakeups, asked: list[Room], asked_at: float, got_any: bool) -> None:
        """What was asked for and not got is locked by someone else: do not spin on it."""
        self._wakeups = wakeups
        left = wakeups.pending or any(Line(room.action, room.line) in wakeups.due for room in asked)
        self._claim_from = asked_at + RETRY_LOCKED if left and not got_any else 0.0

    def chore_at(self) -> float:
        runners = self._runners.items()
        return min(runner.chore_at(self._next_at(action)) for action, runner in runners)

    def do_chores(self, store: Store) -> None:
        for action, runner in self._runners.items():
            runner.do_chores(self._next_at(action), partial(store.upcoming_payloads, action))

    def _rooms(self, action: str, lines: set[str]) -> list[Room]:
        runner = self.runner(action)
        timeout = None if runner.handler.timeout == inf else runner.handler.timeout
        sizes = runner.rooms(lines)
        return [Room(action, line, size, timeout) for line, size in sizes.items() if size]

    def _due(self, phase: Phase) -> list[Line]:
        return [due for due in self._wakeups.due if phase is Phase.RUNNING or due.line != SLOW_LINE]

    def _next_at(self, action: str) -> float:
        return self._clock.local(self._wakeups.next_at.get(action, inf))
