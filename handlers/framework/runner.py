"""How the loop hands firings to a handler, and knows how many more it has room for."""

from collections import defaultdict
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from math import inf
from time import monotonic

from handlers import BaseHandler, BatchHandler, Firing, Sender, registry
from handlers.framework.firing import PREPARING, Claim, ClaimedFiring
from sql.clock import Clock
from sql.store.cycle import StartedGroup
from sql.store.daemon import BATCH

# The most messages of one type that may wait for their outcome.
_MESSAGES_IN_FLIGHT = 10_000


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

    def room(self) -> int:
        """How many more firings could start promptly."""
        raise NotImplementedError

    def worth_claiming(self) -> bool:
        """Whether a claim is worth its round trips now, rather than a larger one in a moment."""
        return self.room() > 0

    def start(self, firings: list[ClaimedFiring]) -> None:
        """Does not block."""
        raise NotImplementedError

    def release(self, firing: ClaimedFiring) -> None:
        """It has ended."""
        self.held.discard(firing)


class BatchRunner(Runner):
    handler: BatchHandler

    def room(self) -> int:
        if not all(sender.accepting() for sender in self.handler.senders()):
            return 0
        return min(BATCH, _MESSAGES_IN_FLIGHT - len(self.held))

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
            sender.send(batch)


class Unhandled(Runner):
    """Stands for every action type that has no handler."""

    def __init__(self, known: Collection[str]) -> None:
        super().__init__(BaseHandler())
        self._known = known

    def room(self) -> int:
        return BATCH

    def start(self, firings: list[ClaimedFiring]) -> None:
        error = registry.cannot_perform(firings[0].claim.action, self._known)
        for firing in firings:
            firing.end("failed", error)
