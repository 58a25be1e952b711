"""One connection to NATS, and the messages sent on it that still wait for their outcome."""

import asyncio
import re
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from handlers.framework.firing import ClaimedFiring
from handlers.transport.message import Message, Question, Verdict
from handlers.transport.nats_client import InformedClient, greeted_addresses
from handlers.transport.nats_settings import Server
from handlers.transport.replies import Replies
from jobs.text import exception_text

Unsent = deque[tuple[ClaimedFiring, Message]]

# A server that owes the answer to a PING, and is silent for this long, is taken for lost.
PING_TIMEOUT = 5.0
_NO_TIME_LIMIT = 10**9  # for nats-py, which must have one
_GREETING_TIMEOUT = 1.0
_BETWEEN_LIMIT_READINGS = 10.0
_RETIRE_CHECK = 0.25
# How the wait for the client to write out what it holds backs off.
_PAUSE_STEP, _LONGEST_PAUSE = 0.001, 0.05
_DENIED = re.compile(
    r'permissions violation for (?P<verb>publish|subscription) to "(?P<subject>.*)"', re.IGNORECASE
)
_ESCAPE = re.compile(r"\\u(?P<code>000[0-9a-f]{5}|[0-9a-f]{4})|\\(?P<itself>.)")


class Link:
    """It belongs to the bridge's thread."""

    def __init__(
        self, server: Server, name: str, replies: Replies, on_lost: Callable[[], None]
    ) -> None:
        self.server, self._name, self._replies, self._on_lost = server, name, replies, on_lost
        self.to_be_replaced = asyncio.Event()  # it is abandoned, or its server is a lame duck
        self._client = InformedClient(on_lame_duck=self.to_be_replaced.set)
        self._inbox: Subscription | None = None
        self._inbox_denied = False
        self._unconfirmed: dict[ClaimedFiring, Message] = {}
        # By subject, in lower case.
        self._denials: Counter[str] = Counter()
        self._asked: set[str] = set()
        self._last_error: Exception | None = None
        self._made_at = self._heard_at = self._reread_limit_at = monotonic()
        self._lost: asyncio.Future[None] = asyncio.Future()

    async def connect(self) -> None:
        await self._client.log_in(
            self.server, self._name, error_cb=self._on_error, closed_cb=self._on_closed
        )
        await self._subscribe()
        info = self._client.info
        greeted_before_tls = self._is_encrypted() and not self.server.starts_with_tls()
        if "cluster" in info and "connect_urls" not in info and greeted_before_tls:
            with suppress(OSError, ValueError):  # this link is good without them
                addresses = greeted_addresses(self.server.url)
                info.setdefault(
                    "connect_urls", await asyncio.wait_for(addresses, _GREETING_TIMEOUT)
                )

    def peers(self) -> list[Server]:
        addresses = self._client.info.get("connect_urls") or []
        return self.server.peers(addresses, encrypted=self._is_encrypted())

    def age(self) -> float:
        return monotonic() - self._made_at

    async def send(self, unsent: Unsent) -> None:
        """Takes each message out of `unsent` as it is written."""
        if self._inbox_denied and any(message.read_reply for _, message in unsent):
            await self._subscribe()  # no server tells that a denial has been lifted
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

    async def round_trip(self) -> None:
        ping = asyncio.create_task(self._ping())
        # The answer comes behind all the replies that the server has for us, however large.
        self._heard_at = monotonic()
        while not ping.done() and not self.is_lost():
            left = self._heard_at + PING_TIMEOUT - monotonic()
            if left <= 0:
                break
            await asyncio.wait((ping, self._lost), timeout=left, return_when="FIRST_COMPLETED")
        if not ping.done():
            ping.cancel()
            raise ConnectionError("connection closed") if self.is_lost() else TimeoutError
        ping.result()

    def is_lost(self) -> bool:
        return self._lost.done()

    def cause(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"{self.server.url}: no answer in {PING_TIMEOUT:g} s"
        error = self._last_error or self._client.last_error or error
        return f"{self.server.url}: {exception_text(error)}"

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

    async def close(self) -> None:
        with suppress(Exception):
            await self._client.close()

    def _is_encrypted(self) -> bool:
        return self.server.asks_for_tls() or bool(self._client.info.get("tls_required"))

    async def _subscribe(self) -> None:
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
                self._client.reread_max_payload(self.server, self._name), _GREETING_TIMEOUT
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

    async def _ping(self) -> None:
        # The client writes a PING ahead of the messages that it still holds.
        pause = 0.0
        while self._client.pending_data_size:
            await asyncio.sleep(pause)
            pause = min(pause + _PAUSE_STEP, _LONGEST_PAUSE)
        await self._client.rtt(_NO_TIME_LIMIT)

    async def _on_reply(self, reply: Msg) -> None:
        asking = self._replies.hear(reply.subject, reply.headers or {}, reply.data)
        self._heard_at = monotonic()
        if asking:
            await self._ask(asking.question, asking.address)

    async def _ask(self, question: Question, address: str) -> None:
        if self._client.is_connected and len(question.body) <= self._client.max_payload:
            self._asked.add(question.subject.lower())
            await self._client.publish(question.subject, question.body, address)

    async def _on_error(self, error: Exception) -> None:
        denied = _DENIED.search(str(error))
        if not denied:
            self._last_error = error
        elif denied["verb"].lower() == "publish":
            self._denials[_unquote(denied["subject"]).lower()] += 1
        else:
            self._inbox_denied = True

    async def _on_closed(self) -> None:
        if not self.is_lost():
            self._lost.set_result(None)
            self._on_lost()


def _unquote(subject: str) -> str:
    """The server quotes a subject as Go does, and the client has put that in lower case."""
    return _ESCAPE.sub(lambda found: found["itself"] or chr(int(found["code"], 16)), subject)
