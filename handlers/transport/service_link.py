"""The connection on which the daemon is a service. It is not the one that firings go out on, so
no flood of requests, and no denied reply or event, can cost a firing its outcome."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from time import monotonic

from nats.aio.subscription import Subscription

from handlers.transport.nats_client import InformedClient
from handlers.transport.nats_connection import Denial, NatsConnection
from handlers.transport.nats_settings import Server

# Given a message's subject, reply address, block of headers and body.
Receive = Callable[[str, str, bytes, bytes], None]

# Reading rests after so many messages, so that a flood leaves the interpreter to the firings.
_MESSAGES_BETWEEN_RESTS, _REST = 50, 0.002
_MOST_UNWRITTEN_BYTES = 16 << 20


class _ServiceClient(InformedClient):
    on_message: Callable[[bytes, bytes, bytes, bytes], Awaitable[None]]

    async def _process_msg(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes
    ) -> None:
        """Past nats-py's queues, which would hold a flood in memory or else drop it unanswered."""
        await self.on_message(subject, reply, headers or b"", data)


class ServiceLink(NatsConnection):
    def __init__(
        self, server: Server, name: str, receive: Receive, on_lost: Callable[[], None]
    ) -> None:
        client = _ServiceClient()
        client.on_message = self._on_message
        super().__init__(client, server, name, on_lost)
        self._receive = receive
        self._received = 0
        self._subscriptions: list[Subscription] = []
        self.denied_subscription: str | None = None
        self.denied_publication: str | None = None

    @property
    def max_payload(self) -> int:
        return self._client.max_payload

    async def listen_to(self, queue_groups: Mapping[str, str]) -> None:
        """To these subjects alone, with no moment between the old subscriptions and the new."""
        old, self.denied_subscription = self._subscriptions, None
        self._subscriptions = [
            await self._client.subscribe(subject, queue) for subject, queue in queue_groups.items()
        ]
        for subscription in old:
            await subscription.unsubscribe()
        await self.round_trip()

    async def publish(self, subject: str, body: bytes, headers: dict[str, str] | None) -> None:
        """Best effort. The caller has made sure that it fits max_payload."""
        client = self._client
        if client.is_connected and client.pending_data_size < _MOST_UNWRITTEN_BYTES:
            await client.publish(subject, body, "", headers)

    async def _on_message(self, subject: bytes, reply: bytes, head: bytes, body: bytes) -> None:
        self._heard_at = monotonic()
        self._receive(subject.decode(errors="replace"), reply.decode(errors="replace"), head, body)
        self._received += 1
        if self._received % _MESSAGES_BETWEEN_RESTS == 0:
            await asyncio.sleep(_REST)

    def _on_denial(self, denial: Denial) -> None:
        if denial.of_publishing:
            self.denied_publication = denial.subject
        else:
            self.denied_subscription = denial.subject
