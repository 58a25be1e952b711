"""What a typed word selects, for the owner, a reader and a member."""

from contextlib import closing

import pytest

from interfaces.lookup import select_jobs, select_names
from jobs.errors import BadInput
from sql.store.database import Database as Stores
from tests.support.database import Database
from tests.support.tenants import log_in, new_role, put_tenant

NAMES = ["a*", "a1", "a~", "a~~", "ab", "b", "billing/a1", "billing/b", "日本", "日本語"]


@pytest.fixture(scope="module")
def estate(postgres):
    with closing(Database(postgres)) as db:
        put_tenant(db, "billing", {"any": {}})
        for name in [*NAMES, "a?", "gone"]:
            db.put(name, "any", {})
        db.rows("SELECT scheduler.remove_job(unnest(ARRAY['a?', 'gone']))")
        reader = new_role(db, "reader", "read")
        member = new_role(db, "member", "read", tenant="billing")
        with Stores(log_in(db, reader)) as everything, Stores(log_in(db, member)) as own:
            db.reader, db.member = everything.jobs, own.jobs
            yield db


@pytest.mark.parametrize(
    ("word", "names"),
    [
        (None, sorted(NAMES)),
        ("b", ["b"]),
        ("a*", ["a*"]),
        ("a**", ["a*", "a1", "ab", "a~", "a~~"]),
        ("a?", ["a*", "a1", "ab", "a~"]),
        ("a~*", ["a~", "a~~"]),
        ("*1", ["a1", "billing/a1"]),
        ("billing/*", ["billing/a1", "billing/b"]),
        ("[!a]", ["b"]),
        ("日本?", ["日本語"]),
    ],
)
def test_a_name_wins_and_else_it_is_a_pattern(estate, word, names):
    assert estate.reader.names(select_jobs(estate.reader, word)) == names


def test_removed_jobs_count_only_where_history_is_meant(estate):
    assert select_jobs(estate.reader, "a?", removed_too=True).name == "a?"
    assert select_jobs(estate.reader, "go*", removed_too=True).pattern == "go*"
    for word, told in (("go*", "no job matches 'go"), ("gone", "removed it"), ("bb", "named 'bb'")):
        with pytest.raises(BadInput, match=told):
            select_jobs(estate.reader, word)


def test_a_member_may_leave_its_tenant_out_and_matches_only_its_own(estate):
    assert select_names(estate.member, ["a*", "b", "*/b"]) == ["billing/a1", "billing/b"]
    with pytest.raises(BadInput, match=r"no job matches 'billing/日\*'"):
        select_jobs(estate.member, "日*")


def test_each_word_that_means_nothing_is_named(estate):
    with pytest.raises(BadInput) as raised:
        select_names(estate.reader, ["b", "x*", "y", "z" + "*" * 1000], "Nothing changed.")
    assert [line.split(";")[0] for line in str(raised.value).split("\n")] == [
        "no job matches 'x*'",
        "no job named 'y'",
        "a pattern may have 1,000 characters",
        "Nothing changed.",
    ]
