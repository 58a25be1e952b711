"""apply with several files, folders and defaults."""

import json
import os

import pytest

from interfaces.commands import jobs_file, jobs_paths
from jobs.errors import BadInput
from tests.interfaces.commands.test_files import apply, toml, versions
from tests.support.command import scheduler, scheduler_json

TENANT = "[tenants.billing]\nallow.nats_publish.subjects = ['billing.>']\n"
GROUP = "[groups.heavy]\nmax_running = 2\n"
DEFAULTS = """
[defaults]
action = "execute_sql"
schedule = "@daily"
timeout = "1h"
concurrency_group = "heavy"
payload.database = "app"
payload.settings.lock_timeout = "5s"
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def found(folder, *more):
    files = jobs_paths.find([str(folder), *map(str, more)]).files
    return [os.path.relpath(path, folder) for path in files]


def test_files_and_folders_are_one_plan(db, tmp_path):
    db.put_sql("gone", "SELECT 1")
    close = {"schedule": "@daily", "action": "nats_publish", "payload": {"subject": "billing.x"}}
    write(
        tmp_path,
        {
            "d/a.json": json.dumps({"jobs": {"billing/close": close}}),
            "d/sub/z.toml": TENANT + GROUP,
            "d/old.toml.txt": toml("gone"),
            "extra.conf": toml("extra"),
        },
    )
    words = "apply", "d", "-", "--prune", "*", "extra.conf"
    done = scheduler(db, *words, cwd=tmp_path, input=toml("piped"))
    assert done.stderr == "Not read, being neither .toml nor .json: d/old.toml.txt\n"
    assert versions(db) == {"billing/close": 1, "piped": 1, "extra": 1}
    assert not scheduler_json(db, *words, cwd=tmp_path, input=toml("piped"))["changed"]


def test_which_files_of_a_folder_count(tmp_path):
    leftovers = ["a.toml~", "#a.toml#", "a.toml.bak", "a.toml.orig", "a.toml.rpmnew", "README.md"]
    hidden = [".a.toml.swp", "._a.toml", ".git/x.json", "..data/mounted.toml"]
    write(tmp_path, dict.fromkeys(["b.JSON", "a.toml", "sub/c.toml", *leftovers, *hidden], ""))
    (tmp_path / ".#a.toml").symlink_to("an editor's lock")
    (tmp_path / "mounted.toml").symlink_to("..data/mounted.toml")
    (tmp_path / "same.toml").symlink_to("a.toml")
    (tmp_path / "sub/circle").symlink_to("..")
    expected = ["a.toml", "b.JSON", "mounted.toml", "sub/c.toml"]
    assert found(tmp_path) == found(tmp_path, tmp_path / "sub", tmp_path / "a.toml") == expected


def test_a_folder_with_what_cannot_be_read_is_refused(tmp_path):
    write(tmp_path, {"a.toml": toml("a")})
    (tmp_path / "team").symlink_to("not mounted")
    with pytest.raises(BadInput, match="team: No such file"):
        found(tmp_path)
    (tmp_path / "team").unlink()
    os.mkfifo(tmp_path / "pipe.toml")
    with pytest.raises(BadInput, match=r"pipe\.toml: is not a regular file"):
        found(tmp_path)


@pytest.mark.parametrize(
    ("files", "told"),
    [
        ({"d/.gitkeep": "", "d/jobs.yml": ""}, "d: has no .toml or .json file"),
        ({"d/a.toml": toml("a"), "d/b.toml": ""}, "d/b.toml: has no table of jobs"),
        ({"d/a.toml": TENANT, "d/b.toml": GROUP}, "the files have no table of jobs"),
        ({"d/a.toml": toml("a"), "d/b.toml": DEFAULTS}, "only for the jobs of the same file"),
    ],
)
def test_what_looks_emptied_or_misplaced_prunes_nothing(db, tmp_path, files, told):
    db.put_sql("kept", "SELECT 1")
    write(tmp_path, files)
    assert told in scheduler(db, "apply", "d", "--prune", "*", cwd=tmp_path, code=2).stderr
    assert versions(db) == {"kept": 1}


def test_each_fault_names_its_file_and_no_file_is_applied(db, tmp_path):
    shared = TENANT + GROUP + toml("twice")
    write(tmp_path, {"a.toml": shared + toml("fine"), "b\x1b.toml": shared + toml("bad", "61")})
    told = scheduler(db, "apply", ".", cwd=tmp_path, code=2).stderr.splitlines()
    assert told[:3] == [
        f"./b\\x1b.toml: {what}: is also in ./a.toml; keep one"
        for what in ("tenant 'billing'", "group 'heavy'", "job 'twice'")
    ]
    assert told[3].startswith("./b\\x1b.toml: job 'bad': schedule: ")
    assert told[4:] == ["scheduler: 4 faults; nothing changed"]
    assert not versions(db) and not db.rows("TABLE scheduler.tenants")

    write(tmp_path, {"c.toml": "[jobs", "d.json": "{"})
    told = scheduler(db, "apply", ".", cwd=tmp_path, code=2).stderr
    assert "c.toml: not valid TOML" in told and "d.json: not valid JSON" in told


def test_the_limits_hold_for_all_files_together(tmp_path):
    for name in "ab":
        with open(tmp_path / name, "wb") as file:
            file.truncate(33 << 20)
    with pytest.raises(BadInput, match="b: with the other files, larger than 64 MiB"):
        jobs_file.load(str(tmp_path / "a"), str(tmp_path / "b"))
    large = {"defaults": {"description": "x" * (1 << 20)}, "jobs": {n: {} for n in range(64)}}
    write(tmp_path, {"c.json": json.dumps(large)})
    with pytest.raises(BadInput, match="with its defaults in each job, larger than 64 MiB"):
        jobs_file.load(str(tmp_path / "c.json"))
    for number in range(10_000 - 3):
        (tmp_path / str(number)).touch()
    assert found(tmp_path) == ["c.json"]
    (tmp_path / "one more").touch()
    with pytest.raises(BadInput, match="more than 10,000 files"):
        found(tmp_path)


def test_defaults_fill_in_what_the_jobs_of_their_own_file_leave_out(db, tmp_path):
    jobs = """
        [jobs.plain]
        payload.statement = "SELECT 1"
        [jobs.own]
        timeout = "none"
        concurrency_group = ""
        payload = { statement = "SELECT 2", database = "other", settings.work_mem = "1GB" }
        [jobs.message]
        action = "nats_publish"
        payload.subject = "s"
    """
    write(tmp_path, {"a.toml": DEFAULTS + jobs, "b.toml": toml("elsewhere")})
    scheduler(db, "apply", tmp_path)
    stored = {
        name: (job.get("timeout"), job.get("concurrency_group"), job["payload"])
        for name, job in scheduler_json(db, "export")["jobs"].items()
    }
    lock = {"lock_timeout": "5s"}
    both = lock | {"work_mem": "1GB"}
    assert stored == {
        "plain": ("1h", "heavy", {"statement": "SELECT 1", "database": "app", "settings": lock}),
        "own": (None, None, {"statement": "SELECT 2", "database": "other", "settings": both}),
        "message": ("1h", "heavy", {"subject": "s"}),
        "elsewhere": (None, None, {"statement": "SELECT 1"}),
    }
    changed = apply(db, DEFAULTS.replace("1h", "2h") + jobs)["modified"]
    assert changed == {"plain": ["timeout"], "message": ["timeout"]}


@pytest.mark.parametrize(
    ("defaults", "told"),
    [
        ("defaults.timout = '1h'", "defaults: timout: unknown field; did you mean 'timeout'"),
        ("defaults.overlap = 'yes'", "defaults: overlap: must be true or false"),
        ("defaults.payload.day = 2030-01-01", "defaults: payload: JSON has no dates"),
        ("defaults.name = 'a'", "defaults: name: each job has its own"),
        ("defaults.jobs.grace = '1h'", "defaults: jobs: unknown field; the fields are"),
        ("defaults = 1", "defaults: must be a table"),
        ("default.grace = '1h'", "did you mean 'defaults'"),
    ],
)
def test_a_fault_in_the_defaults_is_told_once(tmp_path, defaults, told):
    write(tmp_path, {"f": f"{defaults}\n{toml('a')}{toml('b')}"})
    with pytest.raises(BadInput) as refusal:
        jobs_file.load(str(tmp_path / "f"))
    [line] = str(refusal.value).splitlines()
    assert line.startswith(f"{tmp_path}/f: ") and told in line
