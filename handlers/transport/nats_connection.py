"""One connection to one NATS server, never remade: logging in, and knowing when it is no good."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from handlers.transport.nats_client import InformedClient, greeted_addresses
from handlers.transport.nats_settings import Server
from jobs.text import exception_text

# A server that owes the answer to a PING, and is silent for this long, is taken for lost.
PING_TIMEOUT = 5.0
GREETING_TIMEOUT = 1.0
_NO_TIME_LIMIT = 10**9  # for nats-py, which must have one
# How the wait for the client to write out what it holds backs off.
_PAUSE_STEP, _LONGEST_PAUSE = 0.001, 0.05
_DENIED = re.compile(
    r'permissions violation for (?P<verb>publish|subscription) to "(?P<subject>(?:[^"\\]|\\.)*)"',
    re.IGNORECASE,
)
_ESCAPE = re.compile(r"\\u(?P<code>000[0-9a-f]{5}|[0-9a-f]{4})|\\(?P<itself>.)")


class Denial(NamedTuple):
    of_publishing: bool  # or else of a subscription
    subject: str  # in lower case


class NatsConnection:
    """It belongs to the bridge's thread."""

    def __init__(
        self, client: InformedClient, server: Server, name: str, on_lost: Callable[[], None]
    ) -> None:
        self._client, self.server, self._name, self._on_lost = client, server, name, on_lost
        self.to_be_replaced = asyncio.Event()  # it is given up, or its server is a lame duck
        client.on_lame_duck = self.to_be_replaced.set
        self._last_error: Exception | None = None
        self._made_at = self._heard_at = monotonic()
        self._lost: asyncio.Future[None] = asyncio.Future()

    async def connect(self) -> None:
        await self._client.log_in(
            self.server, self._name, error_cb=self._on_error, closed_cb=self._on_closed
        )
        await self._set_up()
        info = self._client.info
        greeted_before_tls = self._is_encrypted() and not self.server.starts_with_tls()
        if "cluster" in info and "connect_urls" not in info and greeted_before_tls:
            with suppress(OSError, ValueError):  # this connection is good without them
                addresses = greeted_addresses(self.server.url)
                info.setdefault("connect_urls", await asyncio.wait_for(addresses, GREETING_TIMEOUT))

    def peers(self) -> list[Server]:
        addresses = self._client.info.get("connect_urls") or []
        return self.server.peers(addresses, encrypted=self._is_encrypted())

    def age(self) -> float:
        return monotonic() - self._made_at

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

    async def close(self) -> None:
        with suppress(Exception):
            await self._client.close()

    def _is_encrypted(self) -> bool:
        return self.server.asks_for_tls() or bool(self._client.info.get("tls_required"))

    async def _ping(self) -> None:
        # The client writes a PING ahead of the messages that it still holds.
        pause = 0.0
        while self._client.pending_data_size:
            await asyncio.sleep(pause)
            pause = min(pause + _PAUSE_STEP, _LONGEST_PAUSE)
        await self._client.rtt(_NO_TIME_LIMIT)

    async def _set_up(self) -> None:
        """It ends with a round trip, by when the server has told all about itself."""
        await self.round_trip()

    def _on_denial(self, denial: Denial) -> None:
        raise NotImplementedError

    async def _on_error(self, error: Exception) -> None:
        if denied := _DENIED.search(str(error)):
            subject = _unquote(denied["subject"]).lower()
            self._on_denial(Denial(denied["verb"].lower() == "publish", subject))
        else:
            self._last_error = error

    async def _on_closed(self) -> None:
        if not self.is_lost():
            self._lost.set_result(None)
            self._on_lost()


def _unquote(subject: str) -> str:
    """The server quotes a subject as Go does, and the client has put that in lower case."""
    return _ESCAPE.sub(lambda found: found["itself"] or chr(int(found["code"], 16)), subject)
