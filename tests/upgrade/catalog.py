"""Looking at a database's schema, and staging the next version of ours."""

from itertools import groupby

from sql import schema


def dump(db):
    """The lines of pg_dump's schema, with its owner's name and the order of grants taken out."""
    text = db.postgres.run("pg_dump", "--schema-only", db.postgres.url(db.name))
    owner = db.value("SELECT current_user")
    lines = [
        line.replace(f" {owner};", " OWNER;").replace(f" {owner} ", " OWNER ")
        for line in text.splitlines()
        if line and not line.startswith(("--", "\\"))
    ]
    ordered = []
    for are_grants, group in groupby(lines, lambda line: line.startswith(("GRANT", "REVOKE"))):
        run = list(group)
        ordered += sorted(run) if are_grants else run
    return ordered


def stage_next_version(monkeypatch, api, migration=""):
    monkeypatch.setattr(schema, "API", api)
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, migration])
    monkeypatch.setattr(schema, "VERSION", schema.VERSION + 1)


def new_role(db, suffix):
    name = f"{db.name}_{suffix}"
    db.postgres.admin(f"CREATE ROLE {name} LOGIN")
    return name


def may_call(db, role, function):
    return db.value("SELECT has_function_privilege(%s, %s::regproc, 'EXECUTE')", role, function)


def relations(db, kind):
    """The full names of the tables ("r") or views ("v") in our schemas."""
    found = db.rows(
        "SELECT relnamespace::regnamespace || '.' || relname FROM pg_class"
        " WHERE relnamespace::regnamespace::text LIKE 'scheduler%%' AND relkind = %s",
        kind,
    )
    return {name for (name,) in found}
