"""nats-py's client, made to heed all that a server says about itself."""

import asyncio
import json
from collections.abc import Callable
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from nats.aio.client import Client


class InformedClient(Client):
    """nats-py takes max_payload from the greeting only, and has no callback for a later INFO."""

    def __init__(self, on_lame_duck: Callable[[], None]) -> None:
        super().__init__()
        self.info: dict[str, Any] = {}  # the latest value of each field
        self._on_lame_duck = on_lame_duck

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        self.info |= info
        # The limit of an account or a user comes only after the login.
        self._max_payload = info.get("max_payload", self._max_payload)
        if info.get("ldm"):
            self._on_lame_duck()


async def greeted_addresses(url: str) -> list[str]:
    """The cluster's addresses, which nats-py strikes from a greeting that precedes TLS."""
    server = urlsplit(url)
    reader, writer = await asyncio.open_connection(server.hostname, server.port)
    with closing(writer):
        greeting = json.loads((await reader.readline()).removeprefix(b"INFO"))
    return list(greeting.get("connect_urls", []))
