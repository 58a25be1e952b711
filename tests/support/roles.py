"""Tenants whose statements run as roles of their own."""

import json


def allow_role(db, tenant, role, **limits):
    named = "".join(f", {key} => %s" for key in limits)
    allow = json.dumps({"execute_sql": {"role": role}})
    db.rows(f"SELECT scheduler.put_tenant(%s, %s::jsonb{named})", tenant, allow, *limits.values())


def tenant_with_role(db, tenant, options="", member=None, **limits):
    """Returns the name of its new role, of which the daemon's (or `member`) is a member."""
    role = f"{db.name}_{tenant}"
    db.postgres.admin(f"CREATE ROLE {role} LOGIN {options} ROLE {member or db.name}")
    allow_role(db, tenant, role, **limits)
    return role


def backends_of(db, role, condition="true"):
    rows = f"SELECT pid FROM pg_stat_activity WHERE usename = '{role}' AND {condition}"
    return [pid for (pid,) in db.postgres.admin(rows)]
