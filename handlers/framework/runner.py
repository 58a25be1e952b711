"""How the loop hands firings to a handler, and knows how many more it has room for."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from math import inf
from time import monotonic

from handlers import BaseHandler, BatchHandler, Firing, Sender, registry
from handlers.framework.firing import PREPARING, Claim, ClaimedFiring
from sql.clock import Clock
from sql.store.cycle import StartedGroup
from sql.store.daemon import BATCH

# The most messages of one sender that may wait for their outcome.
_MESSAGES_IN_FLIGHT = 10_000
_STALLED_AFTER = 0.25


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
            manual=group.manual,
            timeout=group.timeout or self.handler.timeout,
            confirms_within=self.handler.confirms_within,
            start_by=clock.local(group.occurrence + (group.grace or inf)),
            lease=clock.lease,
            tell_loop=tell_loop,
        )
        state, now = self.first_state, monotonic()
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

    def worth_claiming(self, line: str) -> bool:
        """Whether a claim is worth its round trips now, rather than a larger one in a moment."""
        return self.rooms([line])[line] > 0

    def start(self, firings: list[ClaimedFiring]) -> None:
        """Does not block."""
        raise NotImplementedError

    def release(self, firing: ClaimedFiring) -> None:
        """It has ended."""
        self.held.discard(firing)

    def must_wait(self, firing: ClaimedFiring, line: str) -> None:
        """Its handler was Busy."""
        raise NotImplementedError

    def chore_at(self, next_occurrence: float) -> float:
        """When to call `do_chores`."""
        return inf

    def do_chores(self, next_occurrence: float, upcoming: Callable[[int], list[str]]) -> None:
        """`upcoming` fetches that many of the payloads that are about to be due."""


class BatchRunner(Runner):
    """Each sender has a capacity and a line of its own.

    Which sender a job needs is known only once it is claimed. So while one is full for a moment,
    nothing is claimed; once it has stalled, its firings are handed back into its line.
    """

    handler: BatchHandler

    def __init__(self, handler: BatchHandler) -> None:
        super().__init__(handler)
        self._lines = {sender: type(sender).__name__ for sender in handler.senders()}
        self._in_flight: Counter[str] = Counter()
        self._full_since: dict[str, float] = {}

    def rooms(self, lines: Collection[str]) -> dict[str, int]:
        free = {}
        for sender, line in self._lines.items():
            room = _MESSAGES_IN_FLIGHT - self._in_flight[line] if sender.accepting() else 0
            free[line] = max(0, min(BATCH, room))
            if free[line]:
                self._full_since.pop(line, None)
            else:
                self._full_since.setdefault(line, monotonic())
        for_any = min((room for line, room in free.items() if not self._stalled(line)), default=0)
        return {line: free.get(line, for_any) for line in lines}

    def start(self, firings: list[ClaimedFiring]) -> None:
        batches: dict[Sender, dict[ClaimedFiring, object]] = defaultdict(dict)
        for firing in firings:
            try:
                delivery = self.handler.prepare(Firing(firing))
                batches[delivery.sender][firing] = delivery.message
            except Exception as error:
                firing.fail(error)
            firing.payload_text = ""  # so that one that waits for its answer holds little memory
        for sender, batch in batches.items():
            line = self._lines[sender]
            self._in_flight[line] += len(batch)
            for firing in batch:
                firing.line = line
            if self._stalled(line):
                for firing in batch:
                    firing.hand_back("skipped", "too many messages were waiting for an answer")
            else:
                sender.send(batch)

    def release(self, firing: ClaimedFiring) -> None:
        self.held.discard(firing)
        if firing.line:
            self._in_flight[firing.line] -= 1

    def _stalled(self, line: str) -> bool:
        return monotonic() - self._full_since.get(line, inf) > _STALLED_AFTER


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
