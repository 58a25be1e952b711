"""Levels of access through upgrades, whatever has become of their roles."""

from contextlib import closing

import pytest

from sql import schema
from tests.support.database import Database
from tests.upgrade.catalog import may_call, new_role, stage_next_version

NEW_FUNCTION = """
CREATE OR REPLACE FUNCTION scheduler.new() RETURNS integer RETURN 1;
UPDATE scheduler.access_level SET opens = opens || 'scheduler.new'::text WHERE level = 'manage';
"""


@pytest.fixture
def manager(db):
    role = new_role(db, "manager")
    db.rows("SELECT scheduler.grant_access(%s, 'manage')", role)
    return role


@pytest.fixture
def upgrade(monkeypatch):
    """upgrade(db) gives `manage` a new function, and returns the roles that got it."""

    def upgrade(db):
        stage_next_version(monkeypatch, schema.API + NEW_FUNCTION)
        schema.migrate(db.conn)
        found = db.rows(
            "SELECT rolname FROM pg_roles WHERE NOT pg_has_role(oid, current_user, 'USAGE')"
            " AND has_function_privilege(oid, 'scheduler.new()', 'EXECUTE')"
        )
        return {role for (role,) in found}

    return upgrade


def test_only_the_level_gets_its_new_function(db, manager, upgrade):
    db.rows("SELECT scheduler.grant_access(%s, 'read')", new_role(db, "reader"))
    db.rows(f"GRANT EXECUTE ON FUNCTION scheduler.put_job TO {new_role(db, 'by_hand')}")
    assert upgrade(db) == {manager}


def test_a_level_follows_a_renamed_role_and_not_its_old_name(db, manager, upgrade):
    db.postgres.admin(f"ALTER ROLE {manager} RENAME TO {manager}_renamed; CREATE ROLE {manager}")
    db.rows(f"GRANT USAGE ON SCHEMA scheduler TO {manager}")
    db.rows(f"GRANT EXECUTE ON FUNCTION scheduler.fire TO {manager}")
    assert upgrade(db) == {f"{manager}_renamed"}


def test_a_dropped_roles_level_goes_with_it(db, manager, upgrade):
    db.postgres.admin(f"DROP OWNED BY {manager}; DROP ROLE {manager}", database=db.name)
    db.postgres.admin(f"CREATE ROLE {manager}")
    assert upgrade(db) == set()
    assert not db.rows("TABLE scheduler.access_grant")


def test_a_level_that_was_taken_back_stays_so(db, manager, upgrade):
    db.rows(f"REVOKE USAGE ON SCHEMA scheduler, scheduler_mq FROM {manager}")
    assert upgrade(db) == set()
    assert not db.value("SELECT has_schema_privilege(%s, 'scheduler', 'USAGE')", manager)


def test_a_level_taken_back_before_the_upgrade_does_not_return_with_a_lesser_one(old):
    manager = f"{old.owner}_manage"
    old.rows(f"REVOKE USAGE ON SCHEMA scheduler, scheduler_mq FROM {manager}")
    schema.migrate(old.conn)
    assert not old.value("SELECT has_schema_privilege(%s, 'scheduler', 'USAGE')", manager)
    old.rows("SELECT scheduler.grant_access(%s, 'read')", manager)
    assert not may_call(old, manager, "scheduler.put_job")


def test_one_function_revoked_by_hand_stays_revoked(db, manager, upgrade):
    db.rows(f"REVOKE EXECUTE ON FUNCTION scheduler.freeze FROM {manager}")
    assert upgrade(db) == {manager}
    assert not may_call(db, manager, "scheduler.freeze")


@pytest.mark.parametrize("with_privileges", [True, False])
def test_after_a_restore_where_roles_have_other_ids(db, manager, upgrade, with_privileges):
    server, file = db.postgres, f"{db.name}.dump"
    server.run("pg_dump", "-Fc", "-f", file, db.url)
    server.admin(f"ALTER ROLE {manager} RENAME TO {manager}_same_id")
    options = ["--no-owner", "--exit-on-error"]
    if with_privileges:
        server.admin(f"CREATE ROLE {manager}")
    else:
        options.append("--no-privileges")
    with closing(Database(server, install=False)) as copy:
        server.run("pg_restore", *options, "-d", copy.url, file)
        assert upgrade(copy) == ({manager} if with_privileges else set())
        assert not may_call(copy, "public", "scheduler.put_job")


def test_all_that_a_level_opens_exists(db):
    assert not db.rows(
        "SELECT name FROM scheduler.access_level, unnest(opens) AS name"
        " WHERE NOT EXISTS (SELECT FROM scheduler.privileges_on(ARRAY[name]))"
    )


def test_each_of_several_managers_gets_what_is_new(db, manager, upgrade):
    others = {new_role(db, f"other_{n}") for n in range(3)}
    for role in others:
        db.rows("SELECT scheduler.grant_access(%s, 'manage')", role)
    assert upgrade(db) == {manager, *others}
