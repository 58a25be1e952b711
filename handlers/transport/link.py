"""The connection that firings go out on, and the messages that still wait for their outcome."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from handlers.framework.firing import ClaimedFiring
from handlers.transport.message import Message, Question, Verdict
from handlers.transport.nats_client import InformedClient
from handlers.transport.nats_connection import GREETING_TIMEOUT, Denial, NatsConnection
from handlers.transport.nats_settings import Server
from handlers.transport.replies import Replies

Unsent = deque[tuple[ClaimedFiring, Message]]

_BETWEEN_LIMIT_READINGS = 10.0
_RETIRE_CHECK = 0.25


class Link(NatsConnection):
    def __init__(
        self, server: Server, name: str, replies: Replies, on_lost: Callable[[], None]
    ) -> None:
        super().__init__(InformedClient(), server, name, on_lost)
        self._replies = replies
        self._inbox: Subscription | None = None
        self._inbox_denied = False
        self._unconfirmed: dict[ClaimedFiring, Message] = {}
        # By subject, in lower case.
        self._denials: Counter[str] = Counter()
        self._asked: set[str] = set()
        self._reread_limit_at = monotonic()

    async def send(self, unsent: Unsent) -> None:
        """Takes each message out of `unsent` as it is written."""
        if self._inbox_denied and any(message.read_reply for _, message in unsent):
            await self._set_up()  # no server tells that a denial has been lifted
        spellings: dict[str, str] = {}
        while unsent:
            firing, message = unsent[0]
            # A denial names its subject in lower case, so "A" and "a" are confirmed apart.
            if spellings.setdefault(message.subject.lower(), message.subject) != message.subject:
                await self._confirm()
                spellings.clear()
                continue
            if message.size > self._client.max_payload and monotonic() >= self._reread_limit_at:
                await self._reread_limit()
            if due_in := firing.due_in:
                await asyncio.sleep(due_in)  # or begin() would, and hold up the whole thread
            if not self._client.is_connected:
                raise ConnectionError("the server closed the connection")
            unsent.popleft()
            if self._begin(firing, message):
                self._unconfirmed[firing] = message
                address = ""
                if message.read_reply:
                    address = self._replies.expect(firing, message.read_reply)
                await self._client.publish(message.subject, message.body, address, message.headers)
        await self._confirm()

    def abandon(self, cause: str) -> None:
        """Written bytes cannot be recalled, so what was sent and not confirmed is unknown."""
        self._replies.connection_lost(cause)
        for firing, message in self._unconfirmed.items():
            if not message.read_reply:
                firing.end("unknown", f"the connection was lost after sending: {cause}")
        self._unconfirmed = {}
        self.to_be_replaced.set()

    async def retire(self) -> None:
        """Close it once its requests are over. Their replies reach its successor too."""
        awaited = self._replies.addresses()
        while awaited and not self.is_lost():
            await asyncio.sleep(_RETIRE_CHECK)
            awaited &= self._replies.addresses()
        await self.close()

    async def _set_up(self) -> None:
        if self._inbox:
            await self._inbox.unsubscribe()
        self._inbox_denied = False
        # No limits, at which the client would drop replies. Each is dealt with before more is read.
        self._inbox = await self._client.subscribe(
            self._replies.inbox + "*",
            cb=self._on_reply,
            pending_msgs_limit=0,
            pending_bytes_limit=0,
        )
        await self.round_trip()

    async def _reread_limit(self) -> None:
        with suppress(Exception):  # then the limit that we know stands
            await asyncio.wait_for(
                self._client.reread_max_payload(self.server, self._name), GREETING_TIMEOUT
            )
        self._reread_limit_at = monotonic() + _BETWEEN_LIMIT_READINGS

    def _begin(self, firing: ClaimedFiring, message: Message) -> bool:
        size, limit = message.size, self._client.max_payload
        if size > limit:  # the server would close the connection, with everyone's messages on it
            firing.end("failed", f"never sent: {size} bytes with headers; max_payload is {limit}")
        elif self._inbox_denied and message.read_reply:
            denial = f"this NATS user may not subscribe to {self._replies.prefix}.> for replies"
            firing.end("failed", f"never sent: {denial}")
        firing.on_cancel = self._replies.give_up
        return firing.begin()

    async def _confirm(self) -> None:
        """Once the server answers a PING, it has taken or denied all that was sent before it."""
        await self.round_trip()
        if self._denials:
            self._end_denied()
        for firing, message in self._unconfirmed.items():
            if not message.read_reply:
                firing.end("succeeded")
        self._unconfirmed = {}

    def _end_denied(self) -> None:
        denials, self._denials = self._denials, Counter()
        sent = Counter(message.subject.lower() for message in self._unconfirmed.values())
        stray = denials.keys() - sent.keys() - self._asked
        for firing, message in self._unconfirmed.items():
            subject = message.subject.lower()
            if denials[subject]:
                # Fewer denials than messages: the permissions changed midway.
                status = "failed" if denials[subject] == sent[subject] else "unknown"
                error = f'Permissions Violation for Publish to "{message.subject}"'
                self._replies.end(firing, Verdict(status, error))
            elif stray and not message.read_reply:
                firing.end(
                    "unknown", f"the server denied {min(stray)!r}, which may be this message"
                )

    async def _on_reply(self, reply: Msg) -> None:
        asking = self._replies.hear(reply.subject, reply.headers or {}, reply.data)
        self._heard_at = monotonic()
        if asking:
            await self._ask(asking.question, asking.address)

    async def _ask(self, question: Question, address: str) -> None:
        if self._client.is_connected and len(question.body) <= self._client.max_payload:
            self._asked.add(question.subject.lower())
            await self._client.publish(question.subject, question.body, address)

    def _on_denial(self, denial: Denial) -> None:
        if denial.of_publishing:
            self._denials[denial.subject] += 1
        else:
            self._inbox_denied = True
