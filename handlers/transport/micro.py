"""The daemon as a NATS micro service, on the bridge's thread. Another thread does the work."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from json import dumps
from math import inf
from time import monotonic
from typing import NamedTuple

from handlers import Context
from handlers.framework.log import Outage, log
from handlers.framework.messages import LinkState
from handlers.transport.bridge import Bridge
from handlers.transport.cluster import Cluster
from handlers.transport.discovery import QUEUE_GROUP, Discovery
from handlers.transport.message import MAX_SUBJECT, Message
from handlers.transport.nats_connection import PING_TIMEOUT
from handlers.transport.nats_settings import Server
from handlers.transport.service_link import ServiceLink
from jobs.text import printable, storable

LINK = "NATS service"  # its key in a daemon's links
MOST_REQUESTS, MOST_BYTES = 1000, 16 << 20  # of one sender, that wait for their answers
FULL_BACKLOGS = 4  # all senders together may have so many times as much
LARGEST_REQUEST = 2 << 20  # a payload may have 1 MiB, and more as the caller spells it
# A request that has had no answer for this long shows that the database hangs.
STALLED_AFTER = 5.0
_MOST_EVENTS = 20_000  # that wait for a connection
_WRITTEN_AT_A_TIME = 200
_ERROR_BYTES = 1000
_BETWEEN_WARNINGS = 60.0
_BETWEEN_LOOKS = 0.005


@dataclass(slots=True, eq=False)
class Request:
    subject: str
    reply_to: str
    sender: str  # as it claims
    head: bytes  # its headers, unread
    body: bytes
    received_at: float

    @property
    def size(self) -> int:
        return len(self.head) + len(self.body)


@dataclass(slots=True)
class _Load:
    requests: int = 0
    size: int = 0

    def has_room(self, request: Request, backlogs: int = 1) -> bool:
        return (
            self.requests < backlogs * MOST_REQUESTS
            and self.size + request.size <= backlogs * MOST_BYTES
        )


class Answer(NamedTuple):
    body: bytes
    code: HTTPStatus = HTTPStatus.OK
    headers: dict[str, str] | None = None


class Event(NamedTuple):
    subject: str
    body: bytes


def refusal(code: HTTPStatus, error: str, field: str | None = None) -> Answer:
    error = storable(printable(error), _ERROR_BYTES)
    headers = {"Nats-Service-Error": error, "Nats-Service-Error-Code": str(code.value)}
    return Answer(dumps({"error": error, "field": field}).encode(), code, headers)


_TOO_MANY = refusal(HTTPStatus.TOO_MANY_REQUESTS, "too many requests are waiting; try again later")
_TOO_LARGE = refusal(HTTPStatus.BAD_REQUEST, f"a request may have {LARGEST_REQUEST >> 20} MiB")
_STALLED = refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the database does not answer")


def _is_inbox(address: str) -> bool:
    """The caller chooses the address, and the daemon may publish where the caller may not."""
    if len(address.encode()) > MAX_SUBJECT or not address.isprintable():
        return False
    return address.startswith("_") or ("inbox" in address.lower() and not address.startswith("$"))


class MicroService:
    """Any thread may call its public methods."""

    def __init__(
        self,
        context: Context,
        discovery: Discovery,
        sender_in: Callable[[bytes], str],
        take: Callable[[Request], None],
    ) -> None:
        """`sender_in` gets each request's headers, and `take` the request. Neither may block."""
        self._sender_in = sender_in
        self._context, self._discovery, self._take = context, discovery, take
        bridge = context.shared(Bridge)
        self._loop = bridge.loop
        self._cluster = Cluster(bridge.seeds, self._new_link)
        self._outage = Outage("NATS, for the service,")
        self._link: ServiceLink | None = None
        self._reasons_not_to_serve: set[str] = set()
        self._waiting: dict[Request, None] = {}  # the oldest first
        self._load = _Load()
        self._loads: dict[str, _Load] = {}  # of the senders that have any
        self._replies: deque[tuple[str, Answer]] = deque()
        self._events: deque[Event] = deque(maxlen=_MOST_EVENTS)
        self._news, self._to_write = asyncio.Event(), asyncio.Event()
        self._warned_at = -inf
        self.max_payload = 0  # of the latest link, which is there before any request
        bridge.host(self._stay_connected())
        bridge.host(self._write())

    def answer(self, answers: dict[Request, Answer]) -> None:
        self._loop.call_soon_threadsafe(self._answered, answers)

    def publish(self, events: Iterable[Event]) -> None:
        """They are taken out of `events` on the bridge's thread."""
        self._loop.call_soon_threadsafe(self._add_events, events)

    def stand_aside(self, reason: str, *, applies: bool) -> None:
        """While any reason applies, other daemons get the requests."""
        self._loop.call_soon_threadsafe(self._note_reason, reason, applies)

    def flush(self, seconds: float) -> None:
        """Wait until the server has all that there is to say."""
        with suppress(Exception):
            asyncio.run_coroutine_threadsafe(self._flush(), self._loop).result(seconds)

    def _note_reason(self, reason: str, applies: bool) -> None:
        if applies != (reason in self._reasons_not_to_serve):
            self._reasons_not_to_serve ^= {reason}
            self._news.set()

    def _add_events(self, events: Iterable[Event]) -> None:
        self._events.extend(events)
        self._to_write.set()

    def _receive(self, subject: str, reply_to: str, head: bytes, body: bytes) -> None:
        if reply_to and not _is_inbox(reply_to):
            self._warn("a request was dropped: its reply address %.200r is no inbox", reply_to)
            return
        if subject not in self._discovery.endpoints:
            self._reply(reply_to, Answer(self._discovery.answer(subject)))
            return
        request = Request(subject, reply_to, self._sender_in(head), head, body, monotonic())
        if refused := self._refusal_of(request):
            self._finish(request, refused)
        else:
            self._waiting[request] = None
            self._count(request, +1)
            self._take(request)

    def _refusal_of(self, request: Request) -> Answer | None:
        if request.size > LARGEST_REQUEST:
            return _TOO_LARGE
        oldest = next(iter(self._waiting), request)
        if request.received_at - oldest.received_at > STALLED_AFTER:
            return _STALLED
        own = self._loads.get(request.sender) or _Load()
        if not own.has_room(request) or not self._load.has_room(request, FULL_BACKLOGS):
            return _TOO_MANY
        return None

    def _count(self, request: Request, sign: int) -> None:
        own = self._loads.setdefault(request.sender, _Load())
        for load in (own, self._load):
            load.requests += sign
            load.size += sign * request.size
        if not own.requests:
            del self._loads[request.sender]

    def _answered(self, answers: dict[Request, Answer]) -> None:
        for request, answer in answers.items():
            del self._waiting[request]
            self._count(request, -1)
            self._finish(request, answer)

    def _finish(self, request: Request, answer: Answer) -> None:
        self._discovery.count(request.subject, answer.code, monotonic() - request.received_at)
        self._reply(request.reply_to, answer)

    def _reply(self, address: str, answer: Answer) -> None:
        if address:
            self._replies.append((address, answer))
            self._to_write.set()

    def _warn(self, text: str, *arguments: object) -> None:
        """Whoever may send a request could otherwise fill the log."""
        if monotonic() >= self._warned_at + _BETWEEN_WARNINGS:
            self._warned_at = monotonic()
            log.warning(text, *arguments)

    async def _write(self) -> None:
        while True:
            await self._to_write.wait()
            self._to_write.clear()
            while (link := self._link) and (self._replies or self._events):
                with suppress(Exception):  # _stay_connected finds out what is wrong with the link
                    await self._write_some(link)
                await asyncio.sleep(0)

    async def _write_some(self, link: ServiceLink) -> None:
        for _ in range(min(_WRITTEN_AT_A_TIME, len(self._replies))):
            address, answer = self._replies.popleft()
            # The server would close the connection.
            if Message(address, answer.headers or {}, answer.body).size <= link.max_payload:
                await link.publish(address, answer.body, answer.headers)
            else:
                self._warn("a reply was dropped: max_payload is only %d", link.max_payload)
        for _ in range(min(_WRITTEN_AT_A_TIME, len(self._events))):
            event = self._events.popleft()
            await link.publish(event.subject, event.body, None)

    async def _flush(self) -> None:
        while self._link and (self._waiting or self._replies or self._events):
            await asyncio.sleep(_BETWEEN_LOOKS)
        if self._link:
            await self._link.round_trip()

    def _new_link(self, server: Server) -> ServiceLink:
        name = f"scheduler {self._context.daemon} service"
        return ServiceLink(server, name, self._receive, self._news.set)

    def _went_down(self, cause: str) -> None:
        if not self._link:  # a lame duck with no successor serves to its end
            self._tell(cause)

    def _tell(self, why_down: str | None) -> None:
        self._context.tell_loop(LinkState(LINK, why_down))
        if why_down:
            self._outage.began(why_down)
        else:
            self._outage.ended()

    async def _stay_connected(self) -> None:
        link = await self._cluster.connect(None, self._went_down)
        while True:
            self._link, self.max_payload = link, link.max_payload
            self._to_write.set()
            successor = asyncio.create_task(self._cluster.successor_of(link, self._went_down))
            successor.add_done_callback(lambda _: self._news.set())
            try:
                await self._watch(link, successor)
            except Exception as error:
                self._link = None
                log.warning("the service lost its connection to NATS: %s", link.cause(error))
                link.to_be_replaced.set()
                self._cluster.in_background(link.close())
            else:
                self._cluster.in_background(self._retire(link))
            link = await successor

    async def _watch(self, link: ServiceLink, successor: asyncio.Task[ServiceLink]) -> None:
        """Keep its subscriptions right until there is a successor. Raises if it is no good."""
        subscribed = None
        while not successor.done():
            self._news.clear()
            # No server tells that a denial has been lifted.
            if subscribed != (wanted := self._subjects()) or link.denied_subscription:
                await link.listen_to(subscribed := wanted)
            else:
                await link.round_trip()
            self.max_payload = link.max_payload
            denied = link.denied_subscription
            self._tell(denied and f"this NATS user may not subscribe to {denied}")
            if subject := link.denied_publication:
                link.denied_publication = None
                self._warn("the service's NATS user may not publish to %.200r", subject)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), PING_TIMEOUT)

    async def _retire(self, link: ServiceLink) -> None:
        with suppress(Exception):
            await link.listen_to({})  # returns once its last request has been read
        await link.close()

    def _subjects(self) -> dict[str, str]:
        """Each with its queue group. Every daemon answers discovery."""
        if self._reasons_not_to_serve:
            return {}
        shared = dict.fromkeys(self._discovery.endpoints, QUEUE_GROUP)
        return shared | dict.fromkeys(self._discovery.subjects(), "")
