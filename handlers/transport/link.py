"""One connection to NATS, and the messages sent on it that still wait for their outcome."""

import asyncio
import re
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nats.aio.client import Client
from nats.aio.msg import Msg

from handlers.framework.firing import ClaimedFiring
from handlers.transport.message import Message, ReadReply
from jobs.text import exception_text

Unsent = deque[tuple[ClaimedFiring, Message]]

# A server that takes this long to answer a PING is taken for lost.
PING_TIMEOUT = 5.0
# How the wait for the client to write out what it holds backs off.
_PAUSE_STEP, _LONGEST_PAUSE = 0.001, 0.05
_DENIED = re.compile(
    r'permissions violation for (?P<verb>publish|subscription) to "(?P<subject>.*)"', re.IGNORECASE
)
_ESCAPE = re.compile(r"\\u(?P<code>000[0-9a-f]{5}|[0-9a-f]{4})|\\(?P<itself>.)")


@dataclass(slots=True)
class _Awaited:
    firing: ClaimedFiring
    read_reply: ReadReply


class Link:
    """It belongs to the bridge's thread."""

    def __init__(self, name: str, on_lost: Callable[[], None]) -> None:
        self._name, self._on_lost = name, on_lost
        self._loop = asyncio.get_running_loop()
        self._client = Client()
        self._inbox = self._client.new_inbox() + "."
        self._unconfirmed: dict[ClaimedFiring, Message] = {}
        self._awaited: dict[str, _Awaited] = {}  # by reply address
        self._denials: Counter[str] = Counter()  # by subject, in lower case
        self._inbox_denied = False
        self._last_error: Exception | None = None
        self._lost: asyncio.Future[None] = self._loop.create_future()

    async def connect(self, server: dict[str, Any]) -> None:
        await self._client.connect(
            **server,
            name=self._name,
            error_cb=self._on_error,
            closed_cb=self._on_closed,
            # Together, these keep the client from holding messages for a later connection.
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            pending_size=0,
        )
        await self._client.subscribe(self._inbox + "*", cb=self._on_reply)
        await self.round_trip()

    async def send(self, unsent: Unsent) -> None:
        """Takes each message out of `unsent` as it is written."""
        spellings: dict[str, str] = {}
        while unsent:
            firing, message = unsent[0]
            # A denial names its subject in lower case, so "A" and "a" are confirmed apart.
            if spellings.setdefault(message.subject.lower(), message.subject) != message.subject:
                await self._confirm()
                spellings.clear()
                continue
            if not self._client.is_connected:
                raise ConnectionError("the server closed the connection")
            unsent.popleft()
            if self._begin(firing, message):
                self._unconfirmed[firing] = message
                address = ""
                if message.read_reply:
                    address = self._address(firing)
                    self._awaited[address] = _Awaited(firing, message.read_reply)
                await self._client.publish(message.subject, message.body, address, message.headers)
        await self._confirm()

    async def round_trip(self) -> None:
        ping = asyncio.create_task(self._ping())
        await asyncio.wait(
            (ping, self._lost), timeout=PING_TIMEOUT, return_when=asyncio.FIRST_COMPLETED
        )
        if not ping.done():
            ping.cancel()
            raise ConnectionError("connection closed") if self.is_lost() else TimeoutError
        ping.result()

    def is_lost(self) -> bool:
        return self._lost.done()

    def cause(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no answer in {PING_TIMEOUT:g} s"
        return exception_text(self._last_error or self._client.last_error or error)

    def abandon(self, cause: str) -> None:
        """Written bytes cannot be recalled, so what was sent and not confirmed is unknown."""
        for firing in [*self._unconfirmed, *(each.firing for each in self._awaited.values())]:
            firing.end("unknown", f"the connection was lost after sending: {cause}")
        self._awaited.clear()

    async def close(self) -> None:
        with suppress(Exception):
            await self._client.close()

    def _begin(self, firing: ClaimedFiring, message: Message) -> bool:
        size, limit = message.size, self._client.max_payload
        if size > limit:  # the server would close the connection, with everyone's messages on it
            firing.end("failed", f"never sent: {size} bytes with headers; max_payload is {limit}")
        elif self._inbox_denied and message.read_reply:
            firing.end(
                "failed", "never sent: this NATS user may not subscribe to _INBOX.> for replies"
            )
        firing.on_cancel = self._give_up
        return firing.begin()

    def _address(self, firing: ClaimedFiring) -> str:
        return f"{self._inbox}{firing.id}"

    def _give_up(self, firing: ClaimedFiring) -> None:
        """The main thread calls this, so it leaves the link's state to the bridge's."""
        firing.end(
            "unknown", f"sent, and no answer came before it was cancelled by {firing.cancelled}"
        )
        self._loop.call_soon_threadsafe(self._stop_awaiting, firing)

    def _stop_awaiting(self, firing: ClaimedFiring) -> None:
        self._awaited.pop(self._address(firing), None)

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
        stray = denials.keys() - sent.keys()
        for firing, message in self._unconfirmed.items():
            subject = message.subject.lower()
            if denials[subject]:
                # Fewer denials than messages: the permissions changed midway.
                status = "failed" if denials[subject] == sent[subject] else "unknown"
                firing.end(status, f'Permissions Violation for Publish to "{message.subject}"')
                self._stop_awaiting(firing)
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
        await self._client.rtt()

    async def _on_reply(self, reply: Msg) -> None:
        if awaited := self._awaited.pop(reply.subject, None):
            headers = {name.lower(): value for name, value in (reply.headers or {}).items()}
            verdict = awaited.read_reply(headers, reply.data)
            awaited.firing.end(verdict.status, verdict.error, verdict.detail)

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
