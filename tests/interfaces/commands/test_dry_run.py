"""The old and new values that `apply --dry-run` shows."""

import json
from decimal import Decimal

import pytest

from tests.interfaces.commands.test_files import apply
from tests.support.command import in_terminal, scheduler
from tests.support.manual import example


def file(payload, action="execute_sql", **fields):
    job = {"schedule": "@daily", "action": action, "payload": payload, **fields}
    return json.dumps({"jobs": {"j": job}})


def test_the_manuals_plan(db):
    text = example("jobs-files", "[jobs.nightly-vacuum]")
    before = text.replace("30 2", "0 2").replace("VACUUM ANALYZE", "VACUUM")
    apply(db, before)
    planned = scheduler(db, "apply", "-", "--dry-run", input=text).stdout
    assert planned == example("jobs-files", "@@")


def test_each_value_that_differs_and_no_other(db):
    others = """
        tenants.t = { allow.send_mq_message.queues = ["a"], max_jobs = 5 }
        groups.g.max_running = 2
        [jobs.j]
        schedule = "@daily"
        action = "own"
    """
    old = 'timeout = "90s"\npayload = { same = 1, gone = true, n = 1.0, flag = 1 }'
    new = (
        'description = ""\nactive = false\npayload = { same = 1, n = 1.00, flag = true, more = 2 }'
    )
    apply(db, others + old, "--unchecked")
    text = others.replace('"a"', '"b"').replace("= 2", "= 3") + new
    queues = {"old": {"queues": ["a"]}, "new": {"queues": ["b"]}}
    assert apply(db, text, "--dry-run", "--unchecked")["values"] == {
        "tenants": {"t": {"allow.send_mq_message": queues}},
        "groups": {"g": {"max_running": {"old": 2, "new": 3}}},
        "jobs": {
            "j": {
                "active": {"old": True, "new": False},
                "timeout": {"old": "1m30s", "new": "none"},
                "description": {"old": None, "new": ""},
                "payload.gone": {"old": True},
                "payload.more": {"new": 2},
                "payload.n": {"old": Decimal("1.0"), "new": Decimal("1.00")},
                "payload.flag": {"old": 1, "new": True},
            }
        },
    }
    lines = scheduler(db, "apply", "-", "--dry-run", "--unchecked", input=text).stdout.splitlines()
    assert {"    payload.n: 1.0 -> 1.00", "    payload.gone: true -> (left out)"} < set(lines)


@pytest.mark.parametrize(
    ("old", "new", "diff"),
    [
        ("1\n2\n3\n4\n5", "1\n2\n3\n4\nv", ["@@ -2,4 +2,4 @@", " 2", " 3", " 4", "-5", "+v"]),
        ("a\r\nb", "a\nb", ["@@ -1,2 +1,2 @@", "-a\r", "+a", " b"]),
        (["a", "b"], ["a", "c"], ["@@ -1,3 +1,3 @@", " a", " -- next statement", "-b", "+c"]),
        ("a", ["a"], None),
        ("a", "a\n" * 5000, ["@@ -1,1 +1,5001 @@", "-a", *["+a"] * 5000, "+"]),
    ],
    ids=["context", "line ends", "list", "only the form", "too long to match"],
)
def test_a_statement_is_a_diff(db, old, new, diff):
    apply(db, file({"statement": old}))
    values = apply(db, file({"statement": new}), "--dry-run")["values"]["jobs"]["j"]
    assert values["payload.statement"].pop("diff", None) == diff
    assert values == {"payload.statement": {"old": old, "new": new}}


def test_values_stay_text_in_a_terminal(db, tmp_path):
    hostile = "\x1b[2J\x9b\u202e\r日本"
    apply(db, file({"statement": f"old{hostile}"}))
    payload = {"statement": f"new{hostile}\n- forged", f"key{hostile}\n- forged": hostile}
    (tmp_path / "f").write_text(file(payload, "own", description=hostile))
    shown = in_terminal(db, "apply", tmp_path / "f", "--dry-run", "--unchecked", NO_COLOR=1)
    shown = shown.replace("\r\x1b[K", "")  # the line of progress is cleared
    assert not set(shown) & set("\x1b\x9b\u202e\r") and "\n- forged" not in shown
    assert "        -old\\x1b[2J\\x9b\\u202e\\r日本\n" in shown
