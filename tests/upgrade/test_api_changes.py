"""A developer changes sql/api/, and the next upgrade takes the change."""

import re
from contextlib import closing

import pytest

from sql import Unusable, schema
from tests.support.database import Database
from tests.upgrade.catalog import dump, may_call, new_role, stage_next_version

API = schema.API


def function(signature, returns="integer", body="1"):
    return f"CREATE OR REPLACE FUNCTION scheduler.{signature} RETURNS {returns} RETURN {body};"


def view(name, query):
    return f"CREATE OR REPLACE VIEW scheduler.{name} AS SELECT {query};"


def trigger(name):
    return f"""CREATE OR REPLACE TRIGGER {name} BEFORE UPDATE ON scheduler.job
               FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();"""


def opening(level, name):
    return f"""UPDATE scheduler.access_level SET opens = opens || 'scheduler.{name}'::text
               WHERE level = '{level}';"""


def with_new_argument(api):
    pattern = r"(FUNCTION scheduler\.put_job\(.*?)\)\s*RETURNS"
    changed, count = re.subn(pattern, r"\1, trial text DEFAULT NULL) RETURNS", api, flags=re.DOTALL)
    assert count == 1
    return changed


ON_F = view("v", "scheduler.f(1) AS a")
ON_V = view("w", "a FROM scheduler.v") + function("g(r scheduler.v)", "scheduler.v", "r")
# What the API holds besides today's, before and after.
CHANGES = {
    "nothing": ("", ""),
    "body": (function("f()"), function("f()", body="2")),
    "new objects": ("", function("f(a integer)") + ON_F + trigger("t") + opening("read", "v")),
    "removed objects": (function("f(a integer)") + ON_F + ON_V + trigger("t"), ""),
    "return type": (function("f()"), function("f()", "text", "'x'")),
    "argument's name": (function("f(a integer)") + ON_F, function("f(b integer)") + ON_F),
    "argument's type": (function("f(a integer)") + ON_F, function("f(a bigint)") + ON_F),
    "default removed": (function("f(a integer DEFAULT 1)"), function("f(a integer)")),
    "one of two overloads": (function("f()") + function("f(a text)"), function("f(a text)")),
    "column added": (view("v", "1 AS a") + ON_V, view("v", "1 AS a, 2 AS b") + ON_V),
    "column removed": (view("v", "1 AS a, 2 AS b") + ON_V, view("v", "1 AS a") + ON_V),
    "column's type": (view("v", "1 AS a") + ON_V, view("v", "'x' AS a") + ON_V),
    "trigger's name": (trigger("t"), trigger("u")),
    "level opens more": (function("f()"), function("f()") + opening("manage", "f")),
    "overload within a level": (
        function("f()") + opening("manage", "f"),
        function("f()") + function("f(a text)") + opening("manage", "f"),
    ),
    "level opens less": (function("f()") + opening("manage", "f"), function("f()")),
}


@pytest.fixture
def install(postgres, monkeypatch):
    """install(api) gives a new database with that API."""
    made = []

    def install(api):
        monkeypatch.setattr(schema, "API", api)
        made.append(Database(postgres))
        return made[-1]

    yield install
    for db in made:
        db.close()
        postgres.admin(f"DROP DATABASE {db.name} WITH (FORCE)")


@pytest.mark.parametrize(("before", "after"), CHANGES.values(), ids=CHANGES)
def test_an_upgrade_leaves_what_a_fresh_install_has(install, monkeypatch, before, after):
    db = install(API + before)
    manager, favoured = new_role(db, "manager"), new_role(db, "favoured")
    grant = f"SELECT scheduler.grant_access('{manager}', 'manage')"
    db.rows(grant)
    defaults = "".join(
        f"ALTER DEFAULT PRIVILEGES GRANT ALL ON {kind} TO {favoured};"
        for kind in ("TABLES", "SEQUENCES", "FUNCTIONS")
    )
    db.rows(defaults)
    stage_next_version(monkeypatch, API + after, "CREATE TABLE scheduler.added (id serial);")
    schema.migrate(db.conn)
    fresh = install(API + after)
    fresh.rows(f"{grant}; {defaults}")
    assert dump(db) == dump(fresh)
    assert not db.rows(
        "SELECT proname FROM pg_proc WHERE pronamespace::regnamespace::text LIKE 'scheduler%'"
        " AND has_function_privilege('public', oid, 'EXECUTE')"
    )


def test_default_privileges_give_nothing_on_a_fresh_install(postgres):
    with closing(Database(postgres, install=False)) as db:
        favoured = new_role(db, "favoured")
        for kind in ("SCHEMAS", "TABLES", "SEQUENCES", "FUNCTIONS"):
            db.rows(f"ALTER DEFAULT PRIVILEGES GRANT ALL ON {kind} TO {favoured}, PUBLIC")
        schema.migrate(db.conn)
        assert not [line for line in dump(db) if line.startswith("GRANT")]


def test_put_job_gains_an_argument(db, monkeypatch):
    by_hand, stranger = new_role(db, "by_hand"), new_role(db, "stranger")
    db.rows(f"GRANT EXECUTE ON FUNCTION scheduler.put_job TO {by_hand}")
    stage_next_version(monkeypatch, with_new_argument(API))
    schema.migrate(db.conn)
    assert db.value("SELECT scheduler.put_job('a', '@daily', 'x')") == 1
    assert db.value("SELECT scheduler.put_job('b', '@daily', 'x', trial => 'y')") == 1
    assert may_call(db, by_hand, "scheduler.put_job")
    assert not may_call(db, stranger, "scheduler.put_job")


def test_grants_by_hand_pass_to_a_view_that_is_made_anew(install, monkeypatch):
    db = install(API + view("v", "1 AS a, 2 AS b, 3 AS c"))
    whole, part = new_role(db, "whole"), new_role(db, "part")
    db.rows(f"GRANT SELECT ON scheduler.v TO {whole} WITH GRANT OPTION")
    db.rows(f"GRANT SELECT (a, b) ON scheduler.v TO {part}")
    stage_next_version(monkeypatch, API + view("v", "2 AS b, 3 AS c"))
    schema.migrate(db.conn)
    assert [line for line in dump(db) if line.startswith("GRANT")] == [
        f"GRANT SELECT ON TABLE scheduler.v TO {whole} WITH GRANT OPTION;",
        f"GRANT SELECT(b) ON TABLE scheduler.v TO {part};",
    ]


def test_users_views_and_functions_follow_ours(install, monkeypatch):
    db = install(API + function("f(a integer)") + ON_F + function("h()"))
    db.rows("CREATE VIEW mine AS SELECT a, scheduler.h() FROM scheduler.v")
    db.rows("CREATE FUNCTION my_h() RETURNS integer RETURN scheduler.h()")
    after = function("f(a bigint)", body="2") + view("v", "scheduler.f(1) AS a, 0 AS b")
    stage_next_version(monkeypatch, API + after + function("h()", body="3"))
    schema.migrate(db.conn)
    assert db.rows("SELECT *, my_h() FROM mine") == [(2, 3, 3)]


@pytest.mark.parametrize(
    ("users_own", "named", "remedy"),
    [
        ("VIEW mine AS SELECT scheduler.put_job('a', 'b', 'c')", "view public.mine", "drop those"),
        ("VIEW mine AS SELECT a FROM scheduler.v", "view public.mine", "drop those"),
        ("TABLE mine (rows scheduler.v[])", "table public.mine", "drop those"),
        ("FUNCTION scheduler.f() RETURNS integer RETURN 7", "scheduler.f()", "rename it"),
    ],
)
def test_an_upgrade_that_would_cost_a_users_object_is_refused(
    install, monkeypatch, users_own, named, remedy
):
    db = install(API + view("v", "1 AS a"))
    db.rows(f"CREATE {users_own}")
    before = dump(db)
    stage_next_version(monkeypatch, with_new_argument(API) + function("f()"))
    with pytest.raises(Unusable) as refusal:
        schema.migrate(db.conn)
    assert named in refusal.value.problem and remedy in refusal.value.remedy
    assert dump(db) == before and schema.installed(db.conn) == schema.VERSION - 1
