"""nats-py's client, made to heed all that a server says about itself and to read any reply."""

import asyncio
import json
import re
from collections.abc import Callable
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from nats.aio.client import Client
from nats.protocol import parser

from handlers.transport.nats_settings import Server

_INLINE_STATUS = re.compile(r"NATS/1\.0 +(?P<status>\d+) *(?P<description>.*)", re.DOTALL)

# The server passes on a subject with a form feed or a vertical tab. nats-py would take that for a
# space and drop the connection, with everyone else's messages.
_ADDRESSES = rb"[ \t]+([^ \t\r\n]+)[ \t]+(\d+)[ \t]+(([^ \t\r\n]+)[ \t]+)?"
parser.MSG_RE = re.compile(rb"\AMSG" + _ADDRESSES + rb"(\d+)\r\n")
parser.HMSG_RE = re.compile(rb"\AHMSG" + _ADDRESSES + rb"(\d+)[ \t]+(\d+)\r\n")


class InformedClient(Client):
    """nats-py takes max_payload from the greeting only, and has no callback for a later INFO."""

    def __init__(self) -> None:
        super().__init__()
        self.info: dict[str, Any] = {}  # the latest value of each field
        self.on_lame_duck: Callable[[], None] = lambda: None

    async def log_in(self, server: Server, name: str, **callbacks: Any) -> None:
        await self.connect(
            server.url,
            **server.options,
            **callbacks,
            name=name,
            skip_subject_validation=True,  # check_subject is stricter
            # Together, these keep the client from holding messages for a later connection.
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            pending_size=0,
        )

    async def reread_max_payload(self, server: Server, name: str) -> None:
        """A server applies an account's new limit at once, but tells it only after a login."""
        other = InformedClient()
        try:
            await other.log_in(server, name, error_cb=_ignore)
            await other.flush()
            # Behind a load balancer it may have reached another server.
            if other.info["server_id"] == self.info["server_id"]:
                self._max_payload = other.max_payload
        finally:
            await other.close()

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        self.info |= info
        # The limit of an account or a user comes only after the login.
        self._max_payload = info.get("max_payload", self._max_payload)
        if info.get("ldm"):
            self.on_lame_duck()

    async def _process_msg(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes
    ) -> None:
        """Whatever nats-py cannot decode here ends its reading, for every other message too."""
        readable = subject.decode(errors="replace").encode()
        await super()._process_msg(sid, readable, b"", data, headers)  # we answer no reply

    async def _process_headers(self, headers: bytes | None) -> dict[str, str]:
        return read_headers(headers) if headers else {}


def read_headers(head: bytes) -> dict[str, str]:
    """By their names in lower case. Of a repeated one, the first that is not empty counts."""
    first, *lines = head.decode(errors="replace").split("\r\n")
    found = {}
    if inline := _INLINE_STATUS.fullmatch(first):
        found = inline.groupdict()
    for line in lines:
        name, colon, value = line.partition(":")
        name = name.strip().lower()
        if colon and not found.get(name):
            found[name] = value.strip()
    return found


async def _ignore(_: Exception) -> None:
    """In place of nats-py's default, which logs a traceback."""


async def greeted_addresses(url: str) -> list[str]:
    """The cluster's addresses, which nats-py strikes from a greeting that precedes TLS."""
    server = urlsplit(url)
    reader, writer = await asyncio.open_connection(server.hostname, server.port)
    with closing(writer):
        greeting = json.loads((await reader.readline()).removeprefix(b"INFO"))
    return list(greeting.get("connect_urls", []))
