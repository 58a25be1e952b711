"""Tenants and their keys."""

from collections.abc import Collection
from typing import Any, NamedTuple

from jobs.payload import dumps
from jobs.tenants import Tenant
from sql.client import Client, Instant


class ListedTenant(NamedTuple):
    """A row of the view `tenants`."""

    name: str
    allow: dict[str, Any]
    max_jobs: int
    max_running: int
    jobs: int
    created_at: Instant


class RolePowers(NamedTuple):
    is_owner: bool  # of the schema
    is_superuser: bool
    may_become: str | None  # one of those two that it is a member of


class TenantStore:
    def __init__(self, client: Client) -> None:
        self._client = client

    def all(self) -> list[ListedTenant]:
        return self._client.rows(ListedTenant, "all_tenants")

    def named(self, names: Collection[str]) -> dict[str, Tenant]:
        """Those of them that exist, and that the caller may see."""
        found = self._client.rows(Tenant, "named_tenants", names=list(names)) if names else []
        return {tenant.name: tenant for tenant in found}

    def role(self, name: str) -> RolePowers | None:
        return self._client.first(RolePowers, "role_powers", name=name)

    def put(self, tenants: Collection[Tenant]) -> None:
        # In order of name, so that two writers cannot deadlock.
        ordered = sorted(tenants, key=lambda tenant: tenant.name)
        rows = [{"name": tenant.name, **tenant.written()} for tenant in ordered]
        self._client.run("put_tenants", tenants=dumps(rows))

    def remove(self, name: str) -> None:
        self._client.run("remove_tenant", name=name)

    def key(self, name: str) -> str:
        return self._client.value(str, "tenant_key", name=name)

    def set_key(self, name: str, key: str) -> None:
        self._client.run_with_secret("set_tenant_key", name=name, key=key)
