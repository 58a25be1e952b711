"""The one asyncio thread, which hosts the NATS client.

Nothing is buffered across connections: a message goes out on the connection that is up when its
turn comes, or it fails. So a message recorded `failed` never arrives later.
"""

import asyncio
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

from handlers import Context
from handlers.framework.context import LinkState
from handlers.framework.firing import ClaimedFiring
from handlers.framework.log import Outage
from handlers.framework.threads import spawn
from handlers.transport import nats_settings
from handlers.transport.backlog import Backlog
from handlers.transport.link import PING_TIMEOUT, Link, Unsent
from handlers.transport.message import Message

_RETRY = 0.25


class _Batch(NamedTuple):
    unsent: Unsent
    size: int


class Bridge:
    """Other threads call its public methods, which only read `_why_down`. The rest is its own."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._servers = nats_settings.servers(context.settings.env)
        self._backlog = Backlog(context)
        self._batches: deque[_Batch] = deque()
        self._outage = Outage("NATS")
        # None while connected, and during the first attempts.
        self._why_down = None if self._servers else "NATS is not configured; set NATS_URL"
        if self._servers:
            self._loop = asyncio.new_event_loop()
            self._work = asyncio.Event()
            spawn("nats", self._loop.run_until_complete, self._stay_connected())

    def accepting(self) -> bool:
        return self._backlog.has_room()

    def send(self, batch: dict[ClaimedFiring, Message]) -> None:
        if not self.fail_if_down(batch):
            size = sum([message.size for message in batch.values()])
            self._backlog.add(size)
            self._loop.call_soon_threadsafe(self._receive, _Batch(deque(batch.items()), size))

    def fail_if_down(self, firings: Iterable[ClaimedFiring]) -> bool:
        if why_down := self._why_down:
            for firing in firings:
                firing.end("failed", f"never sent: {why_down}")
        return bool(why_down)

    def _receive(self, batch: _Batch) -> None:
        self._batches.append(batch)
        self._work.set()
        if self._why_down:
            self._fail_unsent()

    def _fail_unsent(self) -> None:
        while self._batches:
            batch = self._batches.popleft()
            self.fail_if_down([firing for firing, _ in batch.unsent])
            self._backlog.remove(batch.size)

    def _went_down(self, cause: str) -> None:
        self._why_down = f"NATS is unavailable: {cause}"
        self._context.tell_loop(LinkState("NATS", cause))
        self._outage.began(cause)
        self._fail_unsent()

    def _came_up(self) -> None:
        self._why_down = None
        self._context.tell_loop(LinkState("NATS", None))
        self._outage.ended()

    async def _stay_connected(self) -> None:
        closing: set[asyncio.Task[None]] = set()
        starting = True
        while True:
            for server in self._servers:
                link = Link(f"scheduler {self._context.daemon}", on_lost=self._work.set)
                try:
                    await self._connect(link, server)
                    starting = False
                    await self._serve(link)
                except Exception as error:
                    cause = f"{server['servers']}: {link.cause(error)}"
                # At start-up, the other servers get their turn before anything fails.
                if not starting or server is self._servers[-1]:
                    starting = False
                    self._went_down(cause)
                link.abandon(cause)
                # Not awaited: closing hangs for as long as a frozen server takes no data.
                closing.add(task := asyncio.create_task(link.close()))
                task.add_done_callback(closing.discard)
            await asyncio.sleep(_RETRY)

    async def _connect(self, link: Link, server: dict[str, Any]) -> None:
        await asyncio.wait_for(link.connect(server), PING_TIMEOUT)
        self._came_up()

    async def _serve(self, link: Link) -> NoReturn:
        """Send batch after batch. It ends only by raising, when the connection is no good."""
        while True:
            while self._batches:
                await self._send_next(link)
            self._work.clear()
            idle = self._loop.call_later(PING_TIMEOUT, self._work.set)
            await self._work.wait()
            idle.cancel()
            if link.is_lost() or not self._batches:
                await link.round_trip()

    async def _send_next(self, link: Link) -> None:
        batch = self._batches.popleft()
        self._backlog.remove(batch.size)
        try:
            await link.send(batch.unsent)
        finally:
            if batch.unsent:
                self._batches.appendleft(batch._replace(size=0))
