"""The firings that were sent to NATS and wait for a reply.

A daemon has one inbox for all its connections, so a reply still arrives after a move to another
connection or another server of the cluster.
"""

import asyncio
from dataclasses import dataclass
from functools import partial
from math import inf
from secrets import token_hex

from handlers.framework.firing import ClaimedFiring
from handlers.transport.message import Question, ReadReply, Verdict

_WAIT_AFTER_LOSS = 10.0


@dataclass(slots=True)
class _Awaited:
    firing: ClaimedFiring
    read_reply: ReadReply
    so_far: Verdict | None = None  # what stands if no better reply comes


@dataclass(slots=True)
class Asking:
    question: Question
    address: str  # for its answer
    firings: list[ClaimedFiring]  # those that have the same question share one answer


class Replies:
    """It belongs to the bridge's thread, but for `give_up`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, prefix: str) -> None:
        self._loop, self.prefix = loop, prefix
        self.inbox = f"{prefix}.{token_hex(11)}."
        # Both by reply address.
        self._awaited: dict[str, _Awaited] = {}
        self._asked: dict[str, Asking] = {}

    def expect(self, firing: ClaimedFiring, read_reply: ReadReply) -> str:
        """The address to which its replies are to go."""
        address = self._address(firing)
        self._awaited[address] = _Awaited(firing, read_reply)
        return address

    def addresses(self) -> set[str]:
        return set(self._awaited)

    def hear(self, address: str, headers: dict[str, str], body: bytes) -> Asking | None:
        """Returns a question that is now to be sent, if there is one."""
        if awaited := self._awaited.get(address):
            verdict = awaited.read_reply(headers, body)
            if not verdict.listen_for:
                del self._awaited[address]
                awaited.firing.end(verdict.status, verdict.error, verdict.detail)
            elif not awaited.so_far or awaited.so_far.status == "unknown":
                return self._listen_on(awaited, verdict)
        elif asked := self._asked.pop(address, None):
            verdict = asked.question.read_answer(headers, body)
            for firing in asked.firings:
                self.end(firing, verdict)
        return None

    def end(self, firing: ClaimedFiring, verdict: Verdict) -> None:
        self._awaited.pop(self._address(firing), None)
        firing.end(verdict.status, verdict.error, verdict.detail)

    def give_up(self, firing: ClaimedFiring, so_far: Verdict | None = None) -> None:
        """The main thread calls this, so it leaves our state to the bridge's."""
        verdict = _cut_short(so_far, f"it was cancelled by {firing.cancelled}")
        firing.end(verdict.status, verdict.error, verdict.detail)
        self._loop.call_soon_threadsafe(self.end, firing, verdict)

    def connection_lost(self, cause: str) -> None:
        """A reply may have gone with it, or may yet come on the next one."""
        self._loop.call_later(_WAIT_AFTER_LOSS, self.abandon, cause, self.addresses())

    def abandon(self, cause: str, addresses: set[str]) -> None:
        for address in addresses:
            if awaited := self._awaited.get(address):
                verdict = _cut_short(awaited.so_far, f"the connection was lost: {cause}")
                self.end(awaited.firing, verdict)

    def _address(self, firing: ClaimedFiring) -> str:
        return f"{self.inbox}{firing.id}"

    def _listen_on(self, awaited: _Awaited, verdict: Verdict) -> Asking | None:
        firing, awaited.so_far = awaited.firing, verdict
        firing.on_cancel = partial(self.give_up, so_far=verdict)
        if verdict.listen_for < inf:
            self._loop.call_later(verdict.listen_for, self.end, firing, verdict)
        if not verdict.question:
            return None
        address = f"{self.inbox}question{hash(verdict.question)}"
        if address in self._asked:
            self._asked[address].firings.append(firing)
            return None
        asking = self._asked[address] = Asking(verdict.question, address, [firing])
        self._loop.call_later(verdict.listen_for, self._stop_asking, asking)
        return asking

    def _stop_asking(self, asking: Asking) -> None:
        if self._asked.get(asking.address) is asking:
            del self._asked[asking.address]


def _cut_short(so_far: Verdict | None, event: str) -> Verdict:
    if not so_far:
        return Verdict("unknown", f"sent, and no answer came before {event}")
    if so_far.status == "unknown":
        return Verdict("unknown", f"{so_far.error}, and then {event}", so_far.detail)
    return so_far
