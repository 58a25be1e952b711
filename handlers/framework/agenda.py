"""What is due, what there is room for, and so when the loop should claim and how much."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from math import inf
from time import monotonic

from handlers.framework.firing import ClaimedFiring
from handlers.framework.outbox import RETRY_LOCKED
from handlers.framework.runner import Runner, Unhandled
from handlers.framework.status import Phase
from sql.clock import Clock
from sql.store.cycle import USUAL_LINE, Line, OpenCycle, Room, Wakeups, pace_of_line
from sql.store.daemon import BATCH, SLOW_LINE, Store

# Full lines are searched for firings past their grace each second, or less often if that is slow.
_BETWEEN_SEARCHES, _REST_PER_SEARCH = 1.0, 50


class Agenda:
    """It belongs to the loop thread. Its times are those of monotonic()."""

    def __init__(self, runners: Mapping[str, Runner], clock: Clock) -> None:
        self._runners, self._clock = runners, clock
        self._unhandled = Unhandled(runners)
        self._wakeups = Wakeups(due=[], full=[], coming={}, pending=False, alerts=False, clock=0)
        self._claim_from = self._search_at = 0.0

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
        """When it is to be claimed."""
        return self._clock.time_to_claim(min(self._wakeups.coming.values(), default=inf))

    def claim_at(self, phase: Phase) -> float:
        if not phase.claims:
            return inf
        worth_claiming = self._wakeups.pending or any(
            self.runner(due.action).worth_claiming(due.line) for due in self._due(phase)
        )
        return min(
            self.next_occurrence(),
            self._claim_from if worth_claiming else inf,
            self._search_at if self._wakeups.full else inf,
        )

    def rooms(self, phase: Phase) -> list[Room]:
        if not phase.claims:
            return []
        now = monotonic()
        coming = self._wakeups.coming.items()
        come = [line for line, at in coming if self._clock.time_to_claim(at) <= now]
        lines: dict[str, set[str]] = defaultdict(set, {action: set() for action in self._runners})
        searching = bool(self._wakeups.full) and now >= self._search_at
        if not searching:  # or a newcomer could take a place before those in its line
            for due in {*self._due(phase), *come}.difference(self._wakeups.full):
                lines[due.action].add(due.line)
        rooms = []
        for action, names in lines.items():
            # The usual line may have something new, but takes no room from those known to be due.
            runner = self.runner(action)
            rooms += self._rooms(action, runner.rooms({*names, USUAL_LINE}) | runner.rooms(names))
        for full in self._wakeups.full:
            if searching:
                rooms += self._rooms(full.action, {full.line: BATCH}, past_grace=True)
            else:  # likewise it takes no room, yet gets the places that this cycle frees
                rooms += self._rooms(full.action, self.runner(full.action).rooms([full.line]))
        return rooms

    def update(
        self, wakeups: Wakeups, asked: list[Room], cycle: OpenCycle, asked_at: float, got_any: bool
    ) -> None:
        """What was asked for and not got is locked by someone else: do not spin on it."""
        self._wakeups = wakeups
        lines = [*wakeups.coming, *wakeups.due]
        for action, runner in self._runners.items():
            runner.expect({pace_of_line(each.line) for each in lines if each.action == action})
        if any(room.past_grace for room in asked):
            took = monotonic() - asked_at
            self._search_at = asked_at + max(_BETWEEN_SEARCHES, took * _REST_PER_SEARCH)
        claimable = {Line(room.action, room.line) for room in asked if not room.past_grace}
        left = wakeups.pending or not claimable.isdisjoint(wakeups.due)
        if not left or got_any:
            self._claim_from = 0.0
        elif cycle.claiming_for > cycle.now:  # or it cannot be judged before its instant
            self._claim_from = self._clock.local(cycle.claiming_for)
        else:
            self._claim_from = asked_at + RETRY_LOCKED

    def chore_at(self) -> float:
        runners = self._runners.items()
        return min(runner.chore_at(self._next_at(action)) for action, runner in runners)

    def do_chores(self, store: Store) -> None:
        for action, runner in self._runners.items():
            runner.do_chores(self._next_at(action), partial(store.upcoming_payloads, action))

    def _rooms(self, action: str, sizes: dict[str, int], *, past_grace: bool = False) -> list[Room]:
        limit = self.runner(action).handler.timeout
        timeout = None if limit == inf else limit
        return [
            Room(action, line, size, timeout, past_grace) for line, size in sizes.items() if size
        ]

    def _due(self, phase: Phase) -> list[Line]:
        return [due for due in self._wakeups.due if phase is Phase.RUNNING or due.line != SLOW_LINE]

    def _next_at(self, action: str) -> float:
        instants = (at for line, at in self._wakeups.coming.items() if line.action == action)
        return self._clock.local(min(instants, default=inf))
