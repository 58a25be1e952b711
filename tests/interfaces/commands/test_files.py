"""apply and export."""

import json
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from interfaces.commands import jobs_file
from jobs.errors import BadInput
from jobs.fields import FIELDS
from tests.support.command import in_terminal, scheduler, scheduler_json
from tests.support.database import Database
from tests.support.servers import wait_for
from tests.support.staging import now, put_unchecked, soon, until_state

PASSED = "@at 2020-01-01T00:00"


def toml(name, schedule="@daily", more=""):
    return (
        f'[jobs."{name}"]\nschedule = "{schedule}"\naction = "execute_sql"\n'
        f'payload.statement = "SELECT 1"\n{more}\n'
    )


def apply(db, text, *args):
    return scheduler_json(db, "apply", "-", *args, input=text)


def versions(db):
    return dict(db.rows("SELECT name, version FROM scheduler.jobs"))


def test_the_plan_and_pruning(db):
    apply(db, "".join(map(toml, ["app.same", "app.other", "app.gone", "App.kept", "app_kept"])))
    before = versions(db)
    text = toml("app.same") + toml("app.other", "@hourly", "overlap = true") + toml("app.new")
    assert apply(db, text, "--dry-run")["removed"] == []
    plan = apply(db, text, "--prune", "app.*", "--dry-run")
    assert plan.pop("values")["jobs"].keys() == {"app.new", "app.other"}
    assert plan == {
        "added_groups": [],
        "modified_groups": {},
        "added_tenants": [],
        "modified_tenants": {},
        "changed": True,
        "added": ["app.new"],
        "modified": {"app.other": ["schedule", "overlap"]},
        "removed": ["app.gone"],
        "unchanged": ["app.same"],
    }
    assert versions(db) == before
    assert scheduler(db, "apply", "-", "--prune", "app.*", input=text).stdout.splitlines() == [
        "+ app.new",
        "~ app.other: schedule, overlap",
        "- app.gone",
        "1 added, 1 changed, 1 removed, 1 unchanged",
    ]
    assert apply(db, text, "--prune", "app.*")["changed"] is False
    assert versions(db) == {
        **{"app.same": 1, "app.other": 2, "app.new": 1, "App.kept": 1, "app_kept": 1}
    }
    assert apply(db, "[jobs]", "--prune", "App*")["changed"] is True


def test_every_fault_is_told_and_nothing_is_written(db):
    db.put_sql("old", "SELECT 1")
    text = (
        toml("fine")
        + toml("a", "61 * * * *", 'timezone = "Mars/Base"\ntimout = "1s"\ngrace = "0s"')
        + toml("b", more='active = "yes"\npayload.databse = "x"\ntimeout = 30')
        + toml("c", more="payload.settings.x = nan")
        + toml("d", more="payload.settings.x = 2030-01-01")
        + toml("e", more='description = "a\\u0000b"')
        + toml("f", more=f'payload.settings.x = "{"x" * (1 << 20)}"')
        + toml("g", more="payload.settings.x = 1e999999")
        + toml("n" * 201)
        + "[jobs.empty]\n[jobs.with.dots]\n"
    )
    told = scheduler(db, "apply", "-", "--prune", "*", input=text, code=2).stderr
    for name, fields in {
        "a": ["schedule", "timezone", "timout", "grace"],
        "b": ["active", "payload", "timeout"],
        **{name: ["payload"] for name in "cdfg"},
        "e": ["description"],
        "n" * 200: ["name"],
        "empty": ["schedule", "action"],
        "with": ["dots"],
    }.items():
        for field in fields:
            assert told.count(f"job '{name}': {field}:") == 1, (name, field)
    assert "did you mean 'timeout'?" in told
    assert '[jobs."with.dots"]' in told
    assert versions(db) == {"old": 1}


def test_a_job_with_one_field_missing_or_of_a_wrong_type_has_that_fault_alone(db):
    fine = {"schedule": "@daily", "action": "execute_sql", "payload": {"statement": "SELECT 1"}}
    jobs = {f"{field} wrong": fine | {field: []} for field in FIELDS}
    for field in fine:
        jobs[f"{field} missing"] = {key: fine[key] for key in fine if key != field}
    told = scheduler(db, "apply", "-", input=json.dumps({"jobs": jobs}), code=2).stderr
    for name, line in zip(jobs, told.splitlines()[:-1], strict=True):
        assert f"job '{name}': {name.split()[0]}: " in line


def test_a_refusal_while_writing_undoes_the_earlier_batches(db):
    db.rows("ALTER TABLE scheduler.job ADD CHECK (name <> 'j1100')")
    text = "".join(toml(f"j{n:04}") for n in range(1200))
    scheduler(db, "apply", "-", input=text, code=1)
    assert versions(db) == {}


def test_a_long_run_shows_progress_on_a_terminal_only(db, tmp_path):
    (tmp_path / "f").write_text("".join(toml(f"j{n}") for n in range(1200)))
    assert "checking" not in scheduler(db, "apply", tmp_path / "f", "--dry-run").stderr
    assert "writing 1,000 of 1,200 jobs" in in_terminal(db, "apply", tmp_path / "f")


def test_applying_again_after_an_at_has_passed(db):
    def passed():
        return datetime.now(UTC) > at

    at = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=3)
    db.put_sql("once", "SELECT 1", f"@at {at.isoformat()}")
    wait_for(passed)
    assert apply(db, toml("once", f"@at {at.isoformat()}"))["changed"] is False
    assert apply(db, toml("once", f"@at {at.isoformat()}", 'description = "x"'))["changed"] is True
    scheduler(db, "apply", "-", input=toml("new", f"@at {at.isoformat()}"), code=2)


def test_a_pause_outlives_apply_unless_the_file_says_active(db):
    apply(db, toml("j"))
    exported = scheduler(db, "export").stdout
    scheduler(db, "pause", "j")
    assert apply(db, exported)["changed"] is False
    apply(db, toml("j", "@hourly"))
    assert db.status("j").state == "paused"
    assert apply(db, toml("j", "@hourly", "active = true"))["modified"] == {"j": ["active"]}
    assert db.status("j").state == "pending"


def test_export_then_apply_loses_nothing(db, postgres):
    body = '{"a": [1.10, 1e-30, 123456789012345678901234567890, null, {}], "\\u009b": "\\u202e😀"}'
    db.put("ü.\"x' %s", "nats_publish", f'{{"subject": "s", "body": {body}}}', "0 9 * * fri#2")
    db.put_sql("b", "a\r\n\\", timezone="Asia/Tokyo", timeout=90061.001, grace=None, overlap=True)
    db.put("c", "own", {}, active=False, description="", grace=0.5)
    exported = scheduler(db, "export").stdout
    assert apply(db, exported)["changed"] is False
    copy = Database(postgres)
    apply(copy, exported, "--unchecked")
    everything = "SELECT *, payload::text AS text FROM scheduler.jobs ORDER BY name"
    assert copy.rows(everything) == db.rows(everything)
    assert scheduler(copy, "export").stdout == exported
    copy.close()


def test_export_names_the_jobs_that_another_database_would_refuse(db):
    db.put_sql("fine", "SELECT 1")
    put_unchecked(db, "invalid", "@sometimes")
    put_unchecked(db, "over", PASSED)
    done = scheduler(db, "export")
    assert list(json.loads(done.stdout)["jobs"]) == ["fine", "invalid", "over"]
    assert [line.split("'")[1] for line in done.stderr.splitlines()] == ["invalid"]


def test_one_time_jobs_that_have_passed_arrive_done(db, postgres, start):
    with closing(Database(postgres)) as source:
        put_unchecked(source, "over", PASSED)
        put_unchecked(source, "paused", PASSED)
        source.rows("SELECT scheduler.pause('paused')")
        source.put_sql("to come", "SELECT 1")
        instant, schedule = soon(source, 3)
        source.put_sql("passed since", "SELECT 1", schedule)
        exported = scheduler(source, "export").stdout
    start(db)
    wait_for(lambda: now(db) > instant)
    passed = ["over", "passed since", "paused"]
    told = scheduler(db, "apply", "-", input=exported).stderr
    assert [line.split("'")[1] for line in told.splitlines()] == passed
    assert [db.status(name).state for name in passed] == ["done", "done", "paused"]
    assert scheduler(db, "export").stdout == exported
    assert apply(db, exported)["changed"] is False
    for command in (["freeze"], ["pause", *passed], ["resume", *passed], ["thaw"]):
        scheduler(db, *command)
    for name in passed:
        until_state(db, name, "done")
    assert until_state(db, "to come", "active").next_at.year == 2099
    assert not db.rows("SELECT * FROM scheduler.firings")
    scheduler(db, "check")


def test_an_at_in_the_past_is_a_slip_unless_a_new_job_allows_it(db):
    refused = scheduler(db, "apply", "-", input=toml("j", PASSED), code=2).stderr
    assert "in the past" in refused and "--may-have-passed" in refused
    assert "in the past" in scheduler(db, "add", "j", PASSED, "own", "--unchecked", code=2).stderr
    allowed = "may_have_passed = true"
    scheduler(db, "apply", "-", input=toml("j", "0 0 30 2 *", allowed), code=2)
    assert not versions(db)

    assert apply(db, toml("j", PASSED), "--may-have-passed")["added"] == ["j"]
    assert db.status("j").state == "done"
    apply(db, toml("working"))
    refused = scheduler(db, "apply", "-", input=toml("working", PASSED, allowed), code=2).stderr
    assert "in the past" in refused and "--may-have-passed" not in refused


def test_a_change_to_an_invalid_job_names_it_and_its_schedule(db):
    put_unchecked(db, "j", "@sometimes")
    assert apply(db, toml("j", "@sometimes"))["changed"] is False
    changed = toml("j", "@sometimes", "overlap = true")
    assert "job 'j': schedule: " in scheduler(db, "apply", "-", input=changed, code=2).stderr


@pytest.mark.parametrize(
    ("text", "pasted"),
    [
        (toml("j").replace("= ", "=\xa0"), True),
        (toml("j", more="description = \u201cx\u201d"), True),
        ('{"jobs":\xa0{}}', True),
        (toml("j", more='description = "it\u2019s"\nslip'), False),
    ],
)
def test_a_syntax_error_names_pasted_characters_if_they_are_its_cause(tmp_path, text, pasted):
    (tmp_path / "jobs").write_text(text, "utf-8")
    with pytest.raises(BadInput, match="not valid") as refusal:
        jobs_file.load(str(tmp_path / "jobs"))
    assert ("pasted" in refusal.value.remedy) == pasted


def test_toml_numbers_are_not_rounded(db):
    apply(db, toml("j", more="payload.settings.x = +1_000.000_000_000_000_000_000_1"))
    stored = db.value("SELECT payload #>> '{settings,x}' FROM scheduler.jobs")
    assert stored == "1000.0000000000000000001"


@pytest.mark.parametrize(
    "text",
    [
        toml("größe-日本", more='description = """a\nb"""'),
        json.dumps({"jobs": {"größe-日本": {"schedule": "@daily", "action": "a"}}}, indent=1),
    ],
)
def test_a_file_from_windows_reads_like_a_clean_one(tmp_path, text):
    (tmp_path / "clean").write_text(text, "utf-8")
    (tmp_path / "windows").write_text(text, "utf-8-sig", newline="\r\n")
    [job] = jobs_file.load(str(tmp_path / "windows")).jobs
    assert (job.name, job.faults) == ("größe-日本", [])
    assert [job] == jobs_file.load(str(tmp_path / "clean")).jobs


@pytest.mark.parametrize(
    ("data", "told"),
    [
        (toml("a").encode() * 2, "twice"),
        (b'{"jobs": {"a": {}, "a": {}}}', "'a' is given twice"),
        (b"", "no table of jobs"),
        (b"[[jobs]]", "no table of jobs"),
        (b"[job.a]", "unknown key 'job'"),
        (b"[jobs]\n\nx = ", "not valid TOML"),
        (b"[jobs]\n# gr\xf6\xdfe", "line 2 is not UTF-8"),
        (b'{"jobs": ' + b"[" * 100_000, "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_refused_whole(tmp_path, data, told):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(BadInput, match=told):
        jobs_file.load(str(tmp_path / "f"))


def test_the_size_limit(tmp_path):
    (tmp_path / "f").write_bytes(b'{"jobs": {}}'.ljust(64 << 20))
    assert jobs_file.load(str(tmp_path / "f")).jobs == []
    with open(tmp_path / "f", "ab") as file:
        file.write(b" ")
    with pytest.raises(BadInput, match="64 MiB"):
        jobs_file.load(str(tmp_path / "f"))
    (tmp_path / "f").unlink()
