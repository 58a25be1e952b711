"""The stores of an interface, on one connection."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import psycopg

from sql.client import Client
from sql.store.admin import AdminStore
from sql.store.firings import FiringStore
from sql.store.groups import GroupStore
from sql.store.jobs import JobStore
from sql.store.missed import MissedStore
from sql.store.status import StatusStore
from sql.store.tenants import TenantStore
from sql.store.timeline import TimelineStore


class Database:
    def __init__(self, conn: psycopg.Connection[Any]) -> None:
        self.client = Client(conn)
        self.jobs = JobStore(self.client)
        self.firings = FiringStore(self.client)
        self.missed = MissedStore(self.client)
        self.status = StatusStore(self.client)
        self.admin = AdminStore(self.client)
        self.groups = GroupStore(self.client)
        self.tenants = TenantStore(self.client)
        self.timeline = TimelineStore(self.client)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.client.conn.close()

    @property
    def closed(self) -> bool:
        return self.client.conn.closed

    def transaction(self) -> AbstractContextManager[object]:
        return self.client.conn.transaction()

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """A transaction that changes nothing, and whose queries all see one instant."""
        with self.transaction():
            self.client.run("read_one_snapshot")
            yield
