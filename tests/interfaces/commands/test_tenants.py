"""tenant, grant and revoke, and tenants in jobs files."""

import json
from contextlib import closing

import pytest

from tests.support.command import command_env, scheduler, scheduler_json
from tests.support.database import Database
from tests.support.manual import example, follow

SUBJECTS = 'nats_publish.subjects:=["billing.>"]'
FILE = """
[tenants.billing]
allow.nats_publish.subjects = ["billing.>"]
max_jobs = 2

[jobs."billing/close"]
schedule = "@yearly"
action = "nats_publish"
payload.subject = "billing.close"
"""


def new_role(db, name, *grants):
    """Its URL. Each of `grants` is the words that follow `scheduler grant ROLE`."""
    role = f"{db.name}_{name}"
    db.postgres.admin(f"CREATE ROLE {role} LOGIN")
    for words in grants:
        scheduler(db, "grant", role, *words.split())
    return db.postgres.url(db.name, role)


def apply(db, text, *options, **more):
    return scheduler_json(db, "apply", "-", *options, input=text, **more)


def refusal(db, text, *options, code=2):
    return scheduler(db, "apply", "-", *options, input=text, code=code).stderr


def job(name, subject="billing.x"):
    fields = f'schedule = "@yearly"\naction = "nats_publish"\npayload.subject = "{subject}"'
    return f'\n[jobs."{name}"]\n{fields}\n'


def names(db):
    return sorted(name for (name,) in db.rows("SELECT name FROM scheduler.jobs"))


def test_the_manual(db, tmp_path):
    url = new_role(db, "app")
    owners = example("tenants", "tenant put").replace("billing_app", f"{db.name}_app")
    assert "billing.>" in follow(owners, tmp_path, command_env(db))
    shown = follow(example("tenants", "add cleanup"), tmp_path, command_env(url))
    assert "billing/cleanup" in shown and "\ntenant        billing\n" in shown


def test_put_replaces_and_names_the_jobs_that_it_shuts_out(db):
    put = "tenant", "put", "billing"
    assert scheduler_json(db, *put, SUBJECTS, "--max-jobs", 3, "own:={}", "--unchecked")["new"]
    scheduler(db, "add", "billing/j", "@yearly", "nats_publish", "subject=billing.x")
    [listed] = scheduler_json(db, "tenant", "list")
    assert listed.pop("created_at") and listed == {
        "name": "billing",
        "allow": {"nats_publish": {"subjects": ["billing.>"]}, "own": {}},
        "max_jobs": 3,
        "max_running": 8,
        "jobs": 1,
    }
    assert f"own:={{}} {SUBJECTS}" in scheduler(db, "tenant", "list").stdout
    assert scheduler(db, *put, SUBJECTS).stderr == "Changed allow, max_jobs of tenant billing.\n"
    assert scheduler_json(db, *put, SUBJECTS) == {"name": "billing", "new": False, "changes": []}
    for narrower in (['nats_publish.subjects:=["billing.y"]'], []):
        assert "Job 'billing/j' is not allowed" in scheduler(db, *put, *narrower).stderr

    assert "job" in scheduler(db, "tenant", "remove", "billing", code=2).stderr
    scheduler(db, "remove", "billing/j")
    scheduler(db, "tenant", "remove", "billing")
    assert "no tenant named" in scheduler(db, "tenant", "remove", "billing", code=2).stderr


def test_bad_tenants_are_refused(db):
    db.put_sql("taken/j", "SELECT 1")
    for words, told in (
        (["Billing"], "name: use 1 to 63"),
        (["taken"], "taken/"),
        (["b", "role=x"], "not TYPE.KEY"),
        (["b", "nats_publsh.subjects:=[]"], "did you mean 'nats_publish'"),
        (["b", "nats_publish.subjects=b.>"], "must be a list"),
        (["b", "nats_publish.subject:=[]"], "must have the key 'subjects'"),
        (["b", 'nats_publish.subjects:=["b*"]'], "no NATS pattern"),
        (["b", SUBJECTS, 'nats_publish:={"subjects": []}'], "given twice"),
        (["b", "--max-running", "0"], "1 or more"),
    ):
        assert told in scheduler(db, "tenant", "put", *words, code=2).stderr
    assert scheduler_json(db, "tenant", "list") == []


def test_what_is_not_allowed_is_told_at_definition(db):
    apply(db, FILE)
    for words, told in (
        (["execute_sql", "statement=SELECT 1"], "may not use action type 'execute_sql'"),
        (["own", "--unchecked"], "may not use action type 'own'"),
        (["nats_publish", "subject=payroll.x"], "not among the tenant's subjects"),
        (["nats_publish", "subject=billing.x", "tenant=x"], "may not set 'tenant'"),
    ):
        assert told in scheduler(db, "add", "billing/j", "@daily", *words, code=2).stderr
    assert "not among" in scheduler(db, "edit", "billing/close", "subject=x", code=2).stderr


def test_the_key(db):
    scheduler(db, "tenant", "put", "billing")
    key = scheduler(db, "tenant", "key", "billing").stdout.strip()
    assert len(key) >= 32
    assert scheduler_json(db, "tenant", "key", "billing") == {"tenant": "billing", "key": key}
    scheduler(db, "tenant", "key", "billing", "--set", input="short", code=2)
    scheduler(db, "tenant", "key", "billing", "--set", input="k" * 40 + "\n")
    assert scheduler(db, "tenant", "key", "billing").stdout == "k" * 40 + "\n"
    for options in ([], ["--set"]):
        done = scheduler(db, "tenant", "key", "other", *options, input="k" * 40, code=2)
        assert "no tenant named" in done.stderr


def test_revoke_undoes_each_kind_of_grant(db):
    apply(db, FILE)
    for queue in ("invoices", "payroll"):
        db.rows("SELECT scheduler_mq.create_queue(%s)", queue)
    url, role = new_role(db, "r"), f"{db.name}_r"
    for words, command, count in (
        (["manage", "--tenant", "billing"], "tenant", 1),
        (["read"], "tenant", 1),
        (["queue", "--queue", "invoices"], "queue", 1),
        (["queue"], "queue", 2),
    ):
        scheduler(db, "grant", role, *words)
        assert len(scheduler_json(url, command, "list")) == count
        assert "no longer" in scheduler(db, "revoke", role, *words).stderr
        scheduler(url, command, "list", code=1)
        assert "nothing changed" in scheduler(db, "revoke", role, *words).stderr
    for words in ("queue --tenant billing", "read --queue invoices", "read --tenant nobody"):
        scheduler(db, "grant", role, *words.split(), code=2)


def test_a_reader_can_plan_a_file_with_tenants_and_applying_twice_changes_nothing(db):
    reader = new_role(db, "reader", "read")
    wider = FILE.replace("max_jobs = 2", "allow.own = {}\nmax_jobs = 3")
    wider += job("billing/b") + job("billing/c").replace("nats_publish", "own")
    for text, added, modified in (
        (FILE, ["billing"], {}),
        (wider, [], {"billing": ["allow", "max_jobs"]}),
    ):
        plan = apply(reader, text, "--dry-run", "--unchecked")
        assert (plan["added_tenants"], plan["modified_tenants"]) == (added, modified)
        assert "only the schema's owner" in refusal(reader, text, "--unchecked", code=1)
        assert list(plan.pop("values")["tenants"]) == ["billing"]
        assert apply(db, text, "--unchecked") == plan
        assert not apply(reader, text)["changed"]
    assert names(db) == ["billing/b", "billing/c", "billing/close"]
    done = scheduler(db, "apply", "-", input=FILE)
    assert "~ tenant billing: allow, max_jobs" in done.stdout
    assert "Job 'billing/c' is not allowed" in done.stderr


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_a_file_is_all_or_nothing(db, options):
    db.put_sql("taken/j", "SELECT 1")
    for text, told in (
        (FILE + job("billing/b", "payroll.x"), "not among"),
        (FILE + job("billing/b") + job("billing/c"), "max_jobs"),
        (FILE + "[tenants.taken]\nallow = {}", "taken/"),
        (FILE.replace("max_jobs = 2", "max_job = 2"), "did you mean 'max_jobs'"),
        (FILE.replace("= 2", "= true"), "tenant 'billing': max_jobs: must be a whole number"),
        (FILE.replace("= 2", '= "2"'), "without quotes"),
        (FILE + "[tenants.other]", "allow: is required"),
        (FILE + "[tenants.other]\nallow.execute_sql = 'app'", "must be a table"),
        ("tenants = []\n[jobs]", "no table of tenants"),
    ):
        assert told in refusal(db, text, *options)
    assert names(db) == ["taken/j"] and not db.rows("TABLE scheduler.tenants")


def test_tenants_alone_prune_nothing(db):
    apply(db, FILE)
    alone = "[tenants.other]\nallow = {}"
    assert "no table of jobs" in refusal(db, alone, "--prune", "*")
    assert apply(db, alone)["added_tenants"] == ["other"]


def test_an_export_fits_a_new_database_and_a_member_can_apply_its_own(db, postgres):
    apply(db, FILE + job("plain") + "[tenants.idle]\nallow.own.x = 1.50", "--unchecked")
    exported = scheduler(db, "export").stdout
    with closing(Database(postgres)) as copy:
        apply(copy, exported, "--unchecked")
        assert scheduler(copy, "export").stdout == exported and "1.50" in exported
    member = new_role(db, "member", "manage --tenant billing")
    own = scheduler(member, "export").stdout
    assert [list(table) for table in json.loads(own).values()] == [["billing"], ["billing/close"]]
    assert apply(member, own.replace("@yearly", "@daily"))["modified"]
    assert "only the schema's owner" in refusal(member, own.replace("billing.>", ">"), code=1)


def test_a_members_file_has_short_names_and_prunes_its_own_to_make_room(db):
    apply(db, FILE + job("billing/old") + job("old") + job("close"))
    member = new_role(db, "member", "manage --tenant billing")
    assert "is short for 'billing/close'" in refusal(member, job("close") + job("billing/close"))
    plan = apply(member, job("close", "billing.close") + job("new"), "--prune", "o*")
    assert [plan[kind] for kind in ("added", "removed", "unchanged")] == [
        ["billing/new"],
        ["billing/old"],
        ["billing/close"],
    ]
    apply(member, "[jobs]", "--prune", "*")
    assert names(db) == ["close", "old"]


@pytest.mark.parametrize("also", ["read", "read --tenant other"])
def test_prune_passes_over_what_the_role_may_only_read(db, also):
    other = '[tenants.other]\nallow.nats_publish.subjects = [">"]'
    apply(db, FILE + job("plain") + job("other/j") + other)
    member = new_role(db, "member", "manage --tenant billing", also)
    for options in (["--dry-run"], []):
        assert apply(member, "[jobs]", "--prune", "*", *options)["removed"] == ["billing/close"]
    assert names(db) == ["other/j", "plain"]


def test_a_role_that_is_no_boundary_is_never_accepted_silently(db):
    def told(role, code=0):
        """By both commands, each of which meets a new tenant."""
        file = f'[tenants.b]\nallow.execute_sql.role = "{role}"'
        planned = refusal(db, file, "--dry-run", code=code)
        put = scheduler(db, "tenant", "put", "b", f"execute_sql.role={role}", code=code).stderr
        assert len(db.rows("TABLE scheduler.tenants")) == (0 if code else 1)
        if not code:
            assert refusal(db, file, code=0) == ""  # nothing changes, so nothing is told again
            scheduler(db, "tenant", "remove", "b")
        return planned, put

    plain, deputy, heir = (f"{db.name}_{name}" for name in ("plain", "deputy", "heir"))
    db.postgres.admin(f"CREATE ROLE {plain} LOGIN")
    db.postgres.admin(f"CREATE ROLE {deputy} LOGIN NOINHERIT IN ROLE postgres")
    db.postgres.admin(f"CREATE ROLE {heir} LOGIN IN ROLE {db.name}")
    assert all("owns the schema" in text for text in told(db.name, code=2))
    for role, words in (
        ("postgres", "Warning: role 'postgres' of tenant b is a superuser"),
        (deputy, "may become 'postgres'"),
        (heir, f"may become '{db.name}'"),
        (plain.upper(), "does not exist"),
    ):
        assert all(words in text for text in told(role))
    assert not any(plain in text for text in told(plain))
