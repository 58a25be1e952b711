"""The one asyncio thread, which hosts the NATS client.

Nothing is buffered across connections: a message goes out on the connection that is up when its
turn comes, or it fails. So a message recorded `failed` never arrives later.
"""

import asyncio
import re
from collections import Counter, deque
from contextlib import suppress
from typing import Any

from nats.aio.client import Client
from nats.aio.msg import Msg

from handlers import BACKLOG, Context, Firing, spawn
from handlers.framework.log import Outage
from handlers.transport import nats_settings
from handlers.transport.message import Message, Reply
from jobs.text import exception_text

# A server that takes this long to answer a PING is taken for lost.
SILENCE = 5.0
_DENIED = re.compile(r'permissions violation for (publish|subscription) to "(.*)"', re.IGNORECASE)
_ESCAPE = re.compile(r"\\u(000[0-9a-f]{5}|[0-9a-f]{4})|\\(.)")


class Bridge:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.servers = nats_settings.servers(context.env)
        self.batches: deque[tuple[int, list[Message]]] = deque()  # each with its bytes
        # Why nothing can be sent. None while connected, and during the first attempt.
        self.down: str | None = None if self.servers else "NATS is not configured; set NATS_URL"
        self.starting = bool(self.servers)
        self.outage = Outage("NATS")
        if self.servers:
            self.loop = asyncio.new_event_loop()
            self.work = asyncio.Event()
            spawn("nats", self.loop.run_until_complete, self._stay_connected())

    def accepting(self) -> bool:
        return sum(size for size, _ in list(self.batches)) < BACKLOG

    def send(self, messages: list[Message]) -> None:
        """Called from any thread. Each message's firing will end."""
        if messages:
            self.batches.append((sum([message.size for message in messages]), messages))
            if self.down:
                self._fail_unsent()
            else:
                self.loop.call_soon_threadsafe(self.work.set)

    def _fail_unsent(self) -> None:
        error = f"never sent: {self.down or 'NATS was unavailable'}"
        with suppress(IndexError):
            while True:
                for message in self.batches.popleft()[1]:
                    message.firing.end("failed", error)

    def _set_state(self, down: str | None) -> None:
        self.down = down and f"NATS is unavailable: {down}"
        self.context.links["NATS"] = down
        self.starting = False
        if down:
            self.outage.began(down)
            self._fail_unsent()
        else:
            self.outage.ended()
        self.context.wake()

    async def _stay_connected(self) -> None:
        closing: set[asyncio.Task[None]] = set()
        while True:
            for server in self.servers:
                link = Link(self)
                try:
                    await asyncio.wait_for(link.connect(server), SILENCE)
                    self._set_state(None)
                    await link.serve()
                except Exception as error:
                    cause = f"{server['servers']}: {link.cause(error)}"
                # At start-up, the other servers get their turn before anything fails.
                if not self.starting or server is self.servers[-1]:
                    self._set_state(cause)
                link.abandon(cause)
                # Not awaited: closing hangs for as long as a frozen server takes no data.
                closing.add(task := asyncio.create_task(link.close()))
                task.add_done_callback(closing.discard)
            await asyncio.sleep(0.25)


class Link:
    """One connection, and the messages sent on it that still wait for their outcome."""

    def __init__(self, bridge: Bridge) -> None:
        self.bridge = bridge
        self.client = Client()
        self.inbox = self.client.new_inbox() + "."
        self.unconfirmed: list[Message] = []
        self.awaited: dict[str, tuple[Firing, Reply]] = {}
        self.denials: Counter[str] = Counter()
        self.deaf = False
        self.last_error: Exception | None = None
        self.lost: asyncio.Future[None] = bridge.loop.create_future()

    async def connect(self, server: dict[str, Any]) -> None:
        await self.client.connect(
            **server,
            name=f"scheduler {self.bridge.context.daemon}",
            error_cb=self._on_error,
            closed_cb=self._on_closed,
            # Together, these keep the client from holding messages for a later connection.
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            pending_size=0,
        )
        await self.client.subscribe(self.inbox + "*", cb=self._on_reply)
        await self._round_trip()

    async def serve(self) -> None:
        """Send batch after batch. It ends only by raising, when the connection is no good."""
        batches, work = self.bridge.batches, self.bridge.work
        while True:
            while batches:
                await self._send(deque(batches.popleft()[1]))
            work.clear()
            idle = self.bridge.loop.call_later(SILENCE, work.set)
            await work.wait()
            idle.cancel()
            if self.lost.done() or not batches:
                await self._round_trip()

    def cause(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no answer in {SILENCE:g} s"
        return exception_text(self.last_error or self.client.last_error or error)

    def abandon(self, cause: str) -> None:
        """Written bytes cannot be recalled, so what was sent and not confirmed is unknown."""
        firings = [message.firing for message in self.unconfirmed]
        for firing in firings + [firing for firing, _ in self.awaited.values()]:
            firing.end("unknown", f"the connection was lost after sending: {cause}")
        self.awaited.clear()

    async def close(self) -> None:
        with suppress(Exception):
            await self.client.close()

    async def _send(self, rest: deque[Message]) -> None:
        self.bridge.context.wake()
        spellings: dict[str, str] = {}
        try:
            while rest:
                subject = rest[0].subject
                # A denial names its subject in lower case, so "A" and "a" are confirmed apart.
                if spellings.setdefault(subject.lower(), subject) != subject:
                    await self._confirm()
                    spellings.clear()
                    continue
                if not self.client.is_connected:
                    raise ConnectionError("the server closed the connection")
                message = rest.popleft()
                if self._may_send(message):
                    reply = self._await_reply(message.firing, message.on_reply)
                    self.unconfirmed.append(message)
                    await self.client.publish(subject, message.body, reply, message.headers)
        finally:
            if rest:
                self.bridge.batches.appendleft((0, list(rest)))
        await self._confirm()

    def _may_send(self, message: Message) -> bool:
        firing, size, limit = message.firing, message.size, self.client.max_payload
        if size > limit:  # the server would close the connection, with everyone's messages on it
            firing.end("failed", f"never sent: {size} bytes with headers; max_payload is {limit}")
        elif self.deaf and message.on_reply:
            firing.end(
                "failed", "never sent: this NATS user may not subscribe to _INBOX.> for replies"
            )
        firing.on_cancel = self._give_up
        return firing.begin()

    def _address(self, firing: Firing) -> str:
        return f"{self.inbox}{firing.id}"

    def _await_reply(self, firing: Firing, on_reply: Reply | None) -> str:
        if not on_reply:
            return ""
        address = self._address(firing)
        self.awaited[address] = firing, on_reply
        return address

    def _give_up(self, firing: Firing) -> None:
        firing.end(
            "unknown", f"sent, and no answer came before it was cancelled by {firing.cancelled}"
        )
        self.awaited.pop(self._address(firing), None)

    async def _confirm(self) -> None:
        """Once the server answers a PING, it has taken or denied all that was sent before it."""
        await self._round_trip()
        denials, self.denials = self.denials, Counter()
        sent = Counter(message.subject.lower() for message in self.unconfirmed) if denials else {}
        stray = denials.keys() - sent.keys()
        for message in self.unconfirmed:
            firing = message.firing
            if denials and (denied := denials[subject := message.subject.lower()]):
                error = f'Permissions Violation for Publish to "{message.subject}"'
                # Fewer denials than messages: the permissions changed midway.
                firing.end("failed" if denied == sent[subject] else "unknown", error)
                self.awaited.pop(self._address(firing), None)
            elif not message.on_reply and stray:
                firing.end(
                    "unknown", f"the server denied {min(stray)!r}, which may be this message"
                )
            elif not message.on_reply:
                firing.end("succeeded")
        self.unconfirmed = []

    async def _round_trip(self) -> None:
        ping = asyncio.create_task(self._ping())
        await asyncio.wait((ping, self.lost), timeout=SILENCE, return_when=asyncio.FIRST_COMPLETED)
        if not ping.done():
            ping.cancel()
            raise ConnectionError("connection closed") if self.lost.done() else TimeoutError
        ping.result()

    async def _ping(self) -> None:
        # The client writes a PING ahead of the messages that it still holds.
        pause = 0.0
        while self.client.pending_data_size:
            await asyncio.sleep(pause)
            pause = min(pause + 0.001, 0.05)
        await self.client.rtt()

    async def _on_reply(self, reply: Msg) -> None:
        if awaited := self.awaited.pop(reply.subject, None):
            firing, on_reply = awaited
            headers = {name.lower(): value for name, value in (reply.headers or {}).items()}
            on_reply(firing, headers, reply.data)

    async def _on_error(self, error: Exception) -> None:
        denied = _DENIED.search(str(error))
        if not denied:
            self.last_error = error
        elif denied[1].lower() == "publish":
            self.denials[_unquote(denied[2]).lower()] += 1
        else:
            self.deaf = True

    async def _on_closed(self) -> None:
        if not self.lost.done():
            self.lost.set_result(None)
            self.bridge.work.set()


def _unquote(subject: str) -> str:
    """The server quotes a subject as Go does, and the client has put that in lower case."""
    return _ESCAPE.sub(lambda m: chr(int(m[1], 16)) if m[1] else m[2], subject)
