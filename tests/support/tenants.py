"""Tenants and their members, as a test makes them."""

import json

from psycopg.conninfo import make_conninfo
from psycopg.rows import namedtuple_row

from sql import connect


def put_tenant(db, name, allow, **limits):
    named = "".join(f", {key} => %s" for key in limits)
    call = f"SELECT scheduler.put_tenant(%s, %s::jsonb{named})"
    return db.value(call, name, json.dumps(allow), *limits.values())


def new_role(db, suffix, level=None, **scope):
    """The name of a new role that may log in, and has this grant."""
    name = f"{db.name}_{suffix}"
    db.postgres.admin(f"CREATE ROLE {name} LOGIN")
    if level:
        grant(db, name, level, **scope)
    return name


def grant(db, role, level, tenant=None, queue=None):
    db.rows("SELECT scheduler.grant_access(%s, %s, %s, %s)", role, level, tenant, queue)


def revoke(db, role, level, tenant=None, queue=None):
    return db.value("SELECT scheduler.revoke_access(%s, %s, %s, %s)", role, level, tenant, queue)


def log_in(db, role):
    return connect(make_conninfo(db.url, user=role), "test", row_factory=namedtuple_row)
