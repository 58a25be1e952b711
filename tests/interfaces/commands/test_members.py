"""Every command, as a member of the tenant `billing`."""

import argparse
import json
from importlib import import_module

import pytest

from interfaces.commands import main
from tests.interfaces.commands.test_tenants import new_role
from tests.support.command import in_background, scheduler, scheduler_json
from tests.support.servers import wait_for
from tests.support.staging import served

LETTER = {"queue": "invoices", "message_type": "t", "body": ""}
DEFINITION = ["@yearly", "send_mq_message", "queue=invoices", "message_type=t", "body="]
# Each is given a job's name in place of {}, and answers alike whether or not another has that job.
NAMING = {
    "add": ["{}", *DEFINITION],
    "backfill": ["{}", "--from", "2020-01-01", "--to", "2020-01-02", "--again"],
    "edit": ["{}", "--grace", "1m"],
    **{name: ["{}"] for name in ("show", "history", "pause", "resume", "remove", "fire", "cancel")},
}
LISTING = {
    "status": ["--all"],
    "history": ["--all", "--since", "1h"],
    "timeline": [],
    "check": [],
    "export": [],
    "tenant list": [],
    "group": ["list"],
}
OWNER, EVERY_JOB, NO_GRANT = "the schema's owner", "with no --tenant", "scheduler grant"
REFUSED = {
    "tenant put": (["billing"], OWNER),
    "tenant remove": (["rival"], OWNER),
    "tenant key": (["billing"], OWNER),
    "receiver-key": (["r"], OWNER),
    "grant": (["postgres", "read"], OWNER),
    "revoke": (["postgres", "read"], OWNER),
    "run": ([], OWNER),
    "import-pg-cron": ([], OWNER),
    "freeze": ([], EVERY_JOB),
    "thaw": ([], EVERY_JOB),
    "queue create": (["q"], NO_GRANT),
    "queue list": ([], NO_GRANT),
    "queue messages": (["invoices"], NO_GRANT),
    "queue purge": (["invoices"], NO_GRANT),
    "queue drop": (["invoices"], OWNER),
}
IDLE = {"next": ["@daily"], "init": []}


def subcommands(parser, prefix=""):
    groups = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    if not groups:
        yield prefix.strip()
    for group in groups:
        for name, below in group.choices.items():
            yield from subcommands(below, f"{prefix}{name} ")


def test_every_command_has_a_rule():
    parser = argparse.ArgumentParser()
    commands = parser.add_subparsers()
    for module in main._MODULES:
        import_module(f"interfaces.commands.{module}").register(commands)
    assert set(subcommands(parser)) == {*NAMING, *LISTING, *REFUSED, *IDLE, "apply"}


@pytest.fixture(scope="module")
def live(postgres):
    """Others have failing jobs and removed ones, each with "secret" in its name."""
    with served(postgres) as db:
        db.rows("SELECT scheduler_mq.create_queue('invoices')")
        for tenant in ("billing", "rival"):
            scheduler(db, "tenant", "put", tenant, 'send_mq_message.queues:=["invoices"]')
        for name in ("secret", "rival/secret", "secret-gone", "rival/secret-gone"):
            assert db.once("send_mq_message", LETTER | {"queue": "secret"}, name).status == "failed"
            if "gone" in name:
                db.rows("SELECT scheduler.remove_job(%s)", name)
        db.once("send_mq_message", LETTER, "billing/own", concurrency_group="own")
        for name in ("secret", "rival/secret"):
            scheduler(db, "group", name, 2)
        db.member = new_role(db, "member", "manage --tenant billing")
        # With two tenants it has no short names, so a name without a slash is a job of no tenant.
        scheduler(db, "tenant", "put", "spare")
        db.of_two = new_role(db, "two", "manage --tenant billing", "read --tenant spare")
        before = others(db)
        yield db
        assert others(db) == before


def others(db):
    return [
        db.rows(f"SELECT * FROM scheduler.{view} WHERE tenant IS DISTINCT FROM 'billing'")
        for view in ("jobs", "job_versions", "firings", "fire_requests", "groups")
    ]


def answer(url, name, *words, input=""):
    """With the name taken out."""
    words = [word.replace("{}", name) for word in words]
    done = scheduler(url, *words, input=input.replace("{}", name), code=None)
    told = (done.stdout + done.stderr).replace(name, "NAME")
    assert done.returncode and "secret" not in told, told
    return done.returncode, told


@pytest.mark.parametrize("command", [*NAMING, "fire --for 2020-01-01", "apply", "apply --dry-run"])
def test_anothers_job_looks_like_a_missing_one(live, command):
    words = [*command.split(), *NAMING.get(command.split()[0], ["-"])]
    fields = {"schedule": "@yearly", "action": "send_mq_message", "payload": LETTER}
    file = json.dumps({"jobs": {"{}": fields}})
    for url, prefix in ((live.member, "rival/"), (live.of_two, "")):
        names = [prefix + name for name in ("secret", "secret-gone", "secre")] + ["nobody/secre"]
        assert len({answer(url, name, *words, input=file) for name in names}) == 1


@pytest.mark.parametrize("form", ["group {} 3", "group remove {}", "apply -"])
def test_anothers_group_looks_like_a_missing_one(live, form):
    file = json.dumps({"groups": {"{}": {"max_running": 2}}})
    for url, prefix in ((live.member, "rival/"), (live.of_two, "")):
        names = [prefix + "secret", prefix + "secre"]
        assert len({answer(url, name, *form.split(), input=file) for name in names}) == 1


@pytest.mark.parametrize("command", LISTING)
def test_lists_have_only_its_own(live, command):
    for form in ([], ["--json"]):
        done = scheduler(live.member, *command.split(), *LISTING[command], *form)
        told = done.stdout + done.stderr
        assert "secret" not in told and "rival" not in told
        assert ("1 live daemon, 1 job" if command == "check" else "billing") in told


@pytest.mark.parametrize("command", REFUSED)
def test_what_is_not_for_a_member_is_refused_with_the_reason(live, command):
    words, remedy = REFUSED[command]
    done = scheduler(live.member, *command.split(), *words, code=1)
    assert remedy in done.stderr and not done.stdout


@pytest.mark.parametrize("command", IDLE)
def test_the_rest_find_nothing_to_do(live, command):
    done = scheduler(live.member, command, *IDLE[command], code=None)
    assert done.returncode == 0, done.stderr


def test_a_member_works_with_short_names(live):
    def run(*words, **options):
        return scheduler(live.member, *words, **options)

    assert "Added billing/secret" in run("add", "secret", *DEFINITION).stderr
    assert "already exists" in run("add", "billing/secret", *DEFINITION, code=2).stderr
    assert "did you mean 'billing/secret'" in run("show", "secre", code=2).stderr
    run("edit", "secret", "--grace", "1m")
    assert run("pause", "secret", "billing/secret").stderr == "Paused billing/secret.\n"
    run("resume", "secret")
    record = scheduler_json(live.member, "fire", "secret", "--wait")
    assert (record["job_name"], record["tenant"]) == ("billing/secret", "billing")
    assert scheduler_json(live.member, "history", "secret", "--since", "1h") == [record]
    assert scheduler_json(live.member, "show", "secret")["tenant"] == "billing"
    assert {job["tenant"] for job in scheduler_json(live.member, "status")["jobs"]} == {"billing"}
    [past] = scheduler_json(live.member, "backfill", "secret", *NAMING["backfill"][1:])["firings"]
    assert (past["job_name"], past["status"]) == ("billing/secret", "succeeded")
    assert "not running" in run("cancel", "secret").stderr
    run("remove", "secret")
    assert "removed it" in run("show", "secret", code=2).stderr
    assert "nothing to remove" in run("remove", "--if-exists", "rival/secret", "secret").stderr


def test_a_member_follows_only_its_own(db, start):
    db.rows("SELECT scheduler_mq.create_queue('invoices')")
    scheduler(db, "tenant", "put", "billing", 'send_mq_message.queues:=["invoices"]')
    member = new_role(db, "member", "read --tenant billing")
    start(db)
    db.once("send_mq_message", LETTER, "billing/first")
    with in_background(member, "history", "--follow") as process:
        wait_for(lambda: "billing/first" in process.printed())
        db.once("send_mq_message", LETTER, "secret")
        db.once("send_mq_message", LETTER, "billing/second")
        wait_for(lambda: "billing/second" in process.printed())
        assert len(process.printed().splitlines()) == 2
    for words in (["pause", "first"], ["fire", "first"], ["add", "new", *DEFINITION]):
        assert "manage" in scheduler(member, *words, code=1).stderr
