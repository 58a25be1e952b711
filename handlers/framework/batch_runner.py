"""Running a handler of messages."""

from collections import defaultdict
from collections.abc import Callable, Collection
from queue import SimpleQueue
from time import monotonic, sleep
from typing import NamedTuple

from handlers import BatchHandler, Firing, Sender
from handlers.framework.firing import ClaimedFiring
from handlers.framework.messages import Prepared
from handlers.framework.runner import Runner
from handlers.framework.threads import spawn
from sql.store.daemon import BATCH

# The most messages of one sender that may wait for their outcome.
_MESSAGES_IN_FLIGHT = 10_000
_MOST_UNPREPARED_BATCHES = 2
_STALLED_AFTER = 0.25
# After a full batch more is due. The loop gets the interpreter first, to set the server to work.
_HEAD_START = 0.003


class _Claimed(NamedTuple):
    firings: list[ClaimedFiring]
    stalled_lines: set[str]


class BatchRunner(Runner):
    """Each sender has a capacity and a line of its own.

    Which sender a job needs is known only once it is claimed. So while one is full for a moment,
    nothing is claimed; once it has stalled, its firings are handed back into its line.

    A thread prepares each batch while the loop claims the next. It shares only its queue.
    """

    handler: BatchHandler

    def __init__(self, handler: BatchHandler, tell_loop: Callable[[Prepared], None]) -> None:
        super().__init__(handler)
        self._tell_loop = tell_loop
        self._held_by_line: dict[str, set[ClaimedFiring]] = defaultdict(set)
        self._full_since: dict[str, float] = {}
        self._unprepared_batches = 0
        self._queue: SimpleQueue[_Claimed] = SimpleQueue()
        spawn("prepare", self._prepare_batches)

    def rooms(self, lines: Collection[str]) -> dict[str, int]:
        if self._unprepared_batches >= _MOST_UNPREPARED_BATCHES:
            return dict.fromkeys(lines, 0)
        free = {}
        for sender in self.handler.senders():
            line = sender.line
            room = _MESSAGES_IN_FLIGHT - len(self._held_by_line[line]) if sender.accepting() else 0
            free[line] = max(0, min(BATCH, room))
            if free[line]:
                self._full_since.pop(line, None)
            else:
                self._full_since.setdefault(line, monotonic())
        for_any = min((free[line] for line in free.keys() - self._stalled_lines()), default=0)
        return {line: free.get(line, for_any) for line in lines}

    def start(self, firings: list[ClaimedFiring]) -> None:
        self._unprepared_batches += 1
        self._queue.put(_Claimed(firings, self._stalled_lines()))

    def prepared(self, by_line: dict[str, list[ClaimedFiring]]) -> None:
        self._unprepared_batches -= 1
        for line, firings in by_line.items():
            self._held_by_line[line] |= self.held.intersection(firings)

    def release(self, firing: ClaimedFiring) -> None:
        self.held.discard(firing)
        self._held_by_line[firing.line].discard(firing)

    def _stalled_lines(self) -> set[str]:
        now = monotonic()
        return {line for line, since in self._full_since.items() if now - since > _STALLED_AFTER}

    def _prepare_batches(self) -> None:
        while True:
            claimed = self._queue.get()
            if len(claimed.firings) == BATCH:
                sleep(_HEAD_START)
            self._prepare(claimed)

    def _prepare(self, claimed: _Claimed) -> None:
        batches: dict[Sender, dict[ClaimedFiring, object]] = defaultdict(dict)
        for firing in claimed.firings:
            try:
                delivery = self.handler.prepare(Firing(firing))
                batches[delivery.sender][firing] = delivery.message
                firing.line = delivery.sender.line
            except Exception as error:
                firing.fail(error)
            firing.payload_text = ""  # so that one that waits for its answer holds little memory
        for sender, batch in batches.items():
            if sender.line in claimed.stalled_lines:
                for firing in batch:
                    firing.hand_back("skipped", "too many messages were waiting for an answer")
            else:
                sender.send(batch)
        by_line = {sender.line: list(batch) for sender, batch in batches.items()}
        self._tell_loop(Prepared(claimed.firings[0].claim.action, by_line))
