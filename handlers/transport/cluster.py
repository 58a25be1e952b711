"""Finding a NATS server that answers, among those of NATS_URL and the others of their cluster."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Generic, TypeVar

from handlers.transport.nats_connection import PING_TIMEOUT, NatsConnection
from handlers.transport.nats_settings import Server

Link = TypeVar("Link", bound=NatsConnection)

_RETRY = 0.25
# Each server has this long to answer before the next is tried beside it.
_HEAD_START = 0.1


class Cluster(Generic[Link]):
    """It belongs to the bridge's thread."""

    def __init__(self, seeds: list[Server], new_link: Callable[[Server], Link]) -> None:
        self._seeds, self._new_link = seeds, new_link
        self._tasks: set[asyncio.Task[None]] = set()

    async def connect(self, last: Link | None, on_down: Callable[[str], None]) -> Link:
        """A link in the place of `last`. While every server has failed, `on_down` is told why."""
        servers = self._in_order(last)
        found: asyncio.Future[Link] = asyncio.Future()
        causes: dict[str, str] = {}

        async def keep_trying(server: Server, delay: float) -> None:
            await asyncio.sleep(delay)
            while not found.done():
                link = self._new_link(server)
                try:
                    await asyncio.wait_for(link.connect(), PING_TIMEOUT)
                    if not found.done():
                        found.set_result(link)
                        return
                except Exception as error:
                    causes[server.address] = link.cause(error)
                    if len(causes) == len(servers) and not found.done():
                        on_down("; ".join(causes.values()))
                self.in_background(link.close())
                await asyncio.sleep(_RETRY)

        # A server that drops each connection at once is not to be asked without pause.
        pause = max(0, _RETRY - last.age()) if last else 0
        for place, server in enumerate(servers):
            self.in_background(keep_trying(server, pause + place * _HEAD_START))
        return await found

    async def successor_of(self, link: Link, on_down: Callable[[str], None]) -> Link:
        await link.to_be_replaced.wait()
        return await self.connect(link, on_down)

    def in_background(self, work: Coroutine[None, None, None]) -> None:
        """For what may hang, as closing does for as long as a frozen server takes no data."""
        task = asyncio.create_task(work)
        self._tasks.add(task)  # the event loop alone would not keep it
        task.add_done_callback(self._tasks.discard)

    def _in_order(self, last: Link | None) -> list[Server]:
        """The seeds, then the addresses that `last` was told; its own server at the end."""
        if not last:
            return self._seeds
        by_address: dict[str, Server] = {}
        for server in (*self._seeds, *last.peers(), last.server):
            by_address.setdefault(server.address, server)
        return sorted(by_address.values(), key=lambda each: each.address == last.server.address)
