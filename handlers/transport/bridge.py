"""The one asyncio thread, which hosts the NATS client.

Nothing is buffered across connections: a message goes out on the connection that is up when its
turn comes, or it fails. So a message recorded `failed` never arrives later.
"""

import asyncio
from collections import deque
from collections.abc import Coroutine, Iterable
from typing import NamedTuple

from handlers import Context
from handlers.framework.firing import ClaimedFiring
from handlers.framework.log import Outage, log
from handlers.framework.messages import LinkState
from handlers.framework.threads import spawn
from handlers.transport import nats_settings
from handlers.transport.backlog import Backlog
from handlers.transport.cluster import Cluster
from handlers.transport.link import Link, Unsent
from handlers.transport.message import Message
from handlers.transport.nats_connection import PING_TIMEOUT
from handlers.transport.replies import Replies


class _Batch(NamedTuple):
    unsent: Unsent
    size: int


class Bridge:
    """Other threads call its public methods, which only read `_why_down`. The rest is its own."""

    line = "nats"

    def __init__(self, context: Context) -> None:
        self._context = context
        self.seeds = seeds = nats_settings.servers(context.settings.env)
        self._backlog = Backlog(context)
        self._batches: deque[_Batch] = deque()
        self._outage = Outage("NATS")
        self._link: Link | None = None  # the one that messages go out on
        # None until every server has been tried and has failed. Messages wait for that.
        self._why_down = None if seeds else "NATS is not configured; set NATS_URL"
        if seeds:
            self.loop = asyncio.new_event_loop()
            self._work = asyncio.Event()
            self._replies = Replies(self.loop, nats_settings.inbox_prefix(context.settings.env))
            self._cluster = Cluster(seeds, self._new_link)
            self._ended: asyncio.Future[None] = self.loop.create_future()
            self.host(self._stay_connected())
            spawn("nats", self.loop.run_until_complete, self._ended)

    def host(self, work: Coroutine[None, None, None]) -> None:
        """Run endless work on this thread. If it fails, the thread dies, and so does the daemon."""

        async def guarded() -> None:
            try:
                await work
            except Exception as error:
                self._ended.set_exception(error)

        self.loop.call_soon_threadsafe(self._cluster.in_background, guarded())

    def accepting(self) -> bool:
        return self._backlog.has_room()

    def send(self, batch: dict[ClaimedFiring, Message]) -> None:
        if not self.fail_if_down(batch):
            size = sum([message.size for message in batch.values()])
            self._backlog.add(size)
            self.loop.call_soon_threadsafe(self._receive, _Batch(deque(batch.items()), size))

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
        if self._link:  # a lame duck with no successor serves to its end
            return
        self._why_down = f"NATS is unavailable: {cause}"
        self._context.tell_loop(LinkState("NATS", cause))
        self._outage.began(cause)
        self._replies.abandon(cause, self._replies.addresses())
        self._fail_unsent()

    def _came_up(self) -> None:
        self._why_down = None
        self._context.tell_loop(LinkState("NATS", None))
        self._outage.ended()

    def _new_link(self, server: nats_settings.Server) -> Link:
        return Link(server, f"scheduler {self._context.daemon}", self._replies, self._work.set)

    async def _stay_connected(self) -> None:
        link = await self._cluster.connect(None, self._went_down)
        while True:
            self._link = link
            self._came_up()
            successor = asyncio.create_task(self._cluster.successor_of(link, self._went_down))
            successor.add_done_callback(lambda _: self._work.set())
            try:
                await self._serve(link, successor)
            except Exception as error:
                self._link = None
                cause = link.cause(error)
                log.warning("lost the connection to NATS: %s", cause)
                link.abandon(cause)
                self._cluster.in_background(link.close())
            else:
                log.info("leaving NATS at %s, which is in lame-duck mode", link.server.url)
                self._cluster.in_background(link.retire())
            link = await successor
            log.info("connected to NATS at %s", link.server.url)

    async def _serve(self, link: Link, successor: asyncio.Task[Link]) -> None:
        """Send batch after batch until there is a successor. Raises if the link is no good."""
        while not successor.done():
            if self._batches:
                await self._send_next(link)
                continue
            self._work.clear()
            if not link.is_lost():
                idle = self.loop.call_later(PING_TIMEOUT, self._work.set)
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
