"""Queues, receivers' keys and grants."""

from typing import NamedTuple

from sql.client import Client, Instant


class Queue(NamedTuple):
    queue: str
    depth: int
    oldest_age: float | None  # in seconds
    created_at: Instant


class StoredMessage(NamedTuple):
    id: int
    message_type: str
    body: str
    sent_at: Instant
    deliveries: int
    hidden_until: Instant | None
    job_name: str | None
    firing_id: int | None
    scheduled_for: Instant | None


class Grant(NamedTuple):
    role: str
    level: str
    tenant: str | None = None
    queue: str | None = None


class AdminStore:
    def __init__(self, client: Client) -> None:
        self._client = client

    def create_queue(self, name: str) -> bool:
        """Returns whether it is new."""
        return self._client.value(bool, "create_queue", name=name)

    def queues(self) -> list[Queue]:
        return self._client.rows(Queue, "list_queues")

    def has_queue(self, name: str) -> bool:
        return self._client.value(bool, "has_queue", name=name)

    def messages(self, name: str, limit: int | None) -> list[StoredMessage]:
        """The oldest first."""
        return self._client.rows(StoredMessage, "list_messages", name=name, limit=limit)

    def purge_queue(self, name: str) -> int:
        """Returns how many messages it had."""
        return self._client.value(int, "purge_queue", name=name)

    def drop_queue(self, name: str) -> bool:
        """Returns whether it was there."""
        return self._client.value(bool, "drop_queue", name=name)

    def receiver_key(self, name: str) -> str:
        return self._client.value(str, "receiver_key", name=name)

    def set_receiver_key(self, name: str, key: str) -> None:
        self._client.run_with_secret("set_receiver_key", name=name, key=key)

    def grant(self, grant: Grant) -> None:
        self._client.run("grant_access", **grant._asdict())

    def revoke(self, grant: Grant) -> bool:
        """Returns whether there was such a grant."""
        return self._client.value(bool, "revoke_access", **grant._asdict())
