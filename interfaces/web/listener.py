"""--listen: a small HTTP server, on threads of its own so that no client can hold up the loop."""

import re
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple

from handlers.framework.log import log
from handlers.framework.threads import spawn
from jobs.durations import HOUR
from jobs.errors import BadInput

MAX_CLIENTS = 32
_ADDRESS = re.compile(r"(?:(?P<host>[\w.-]+):|\[(?P<ipv6>[^]]+)\]:)?(?P<port>\d{1,5})", re.ASCII)
_HIGHEST_PORT = 65535
_PLAIN_TEXT = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}


class Reply(NamedTuple):
    status: int
    text: str
    headers: Mapping[str, str] = _PLAIN_TEXT


Pages = dict[str, Callable[[str], Reply]]  # by path; each is given the query


class Listener(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(self, address: str) -> None:
        """Binds at once, so that a bad address stops the start."""
        parts = _ADDRESS.fullmatch(address)
        if not parts or not 0 < int(parts["port"]) <= _HIGHEST_PORT:
            raise BadInput(
                "write PORT, HOST:PORT or [IPV6]:PORT, such as 0.0.0.0:9464", field="listen"
            )
        self.address_family = socket.AF_INET6 if parts["ipv6"] else socket.AF_INET
        self.pages: Pages = {}
        self.clients: dict[socket.socket, None] = {}  # oldest first
        try:
            super().__init__(
                (parts["host"] or parts["ipv6"] or "127.0.0.1", int(parts["port"])), _Request
            )
        except OSError as error:
            raise OSError(f"listen: cannot use {address}: {error.strerror}") from None

    def start(self, pages: Pages) -> None:
        self.pages = pages
        spawn("listener", self.serve_forever, HOUR)  # it need not wake to look for a shutdown
        log.info("serving %s on %s port %d", ", ".join(pages), *self.server_address[:2])

    def process_request(self, request: Any, client_address: Any) -> None:
        """The oldest clients make way, so idle ones neither pile up nor lock a scraper out."""
        self.clients[request] = None
        for client in list(self.clients)[:-MAX_CLIENTS]:
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        self.clients.pop(request, None)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.exception("listen: a request failed")


class _Request(BaseHTTPRequestHandler):
    server: Listener
    timeout = 10

    def handle(self) -> None:
        with suppress(OSError):  # the client left
            super().handle()

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if page := self.server.pages.get(path):
            reply = page(query)
        else:
            reply = Reply(HTTPStatus.NOT_FOUND, f"try {' or '.join(self.server.pages)}\n")
        body = reply.text.encode()
        self.send_response_only(reply.status)
        for name, value in reply.headers.items():
            self.send_header(name, value)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are no news."""
