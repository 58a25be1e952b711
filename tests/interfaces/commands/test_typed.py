"""Schedules and zones as people type them, through every way of setting one."""

import gc
import json
from contextlib import closing
from itertools import islice

import psycopg
import pytest

from interfaces.commands.main import run
from jobs.schedule import schedule_spelling
from scheduler import Schedule
from tests.jobs.spellings import TYPED
from tests.jobs.test_schedules import occurrences, seconds
from tests.support.command import scheduler
from tests.support.database import Database

NOON = "2027-01-01T12:00Z"
SQL_JOB = {"action": "execute_sql", "payload": {"statement": "SELECT 1"}}
OLD = {"schedule": "@yearly", "timezone": "Asia/Tokyo"}


class Refused(Exception):
    pass


class User:
    """Each way sets the schedule and the zone of the job "j"."""

    def __init__(self, db, capfd, folder):
        self.db, self.capfd, self.folder = db, capfd, folder

    def run(self, *args):
        """In this process: there are hundreds of calls."""
        code = run(list(args))
        printed = self.capfd.readouterr()
        if code == 2:
            raise Refused(printed.err)
        assert not code, printed.err
        return printed.out

    def add(self, text, zone):
        self.run("add", "j", text, "execute_sql", "statement=SELECT 1", "--timezone", zone)

    def edit(self, text, zone):
        self.run("edit", "j", "--schedule", text, "--timezone", zone)

    def toml_file(self, text, zone):
        self.apply(
            f"[jobs.j]\nschedule = {json.dumps(text, ensure_ascii=False)}\ntimezone = '{zone}'\n"
            "action = 'execute_sql'\npayload.statement = 'SELECT 1'\n"
        )

    def json_file(self, text, zone):
        self.apply(json.dumps({"jobs": {"j": {"schedule": text, "timezone": zone, **SQL_JOB}}}))

    def apply(self, content):
        file = self.folder / "jobs"
        file.write_text(content, "utf-8")
        assert "1 changed" in self.run("apply", str(file))
        assert "1 unchanged" in self.run("apply", str(file))

    def put_job(self, text, zone):
        self.db.put_sql("j", "SELECT 1", text, timezone=zone)

    def schedule(self, text, zone):
        with self.db.conn.transaction():
            self.put_job(OLD["schedule"], zone)  # it has no argument for the zone
            self.db.rows("SELECT scheduler.schedule('j', %s, 'SELECT 1')", text)


@pytest.fixture(scope="module")
def shared_db(postgres):
    with closing(Database(postgres)) as db:
        yield db


@pytest.fixture
def user(shared_db, capfd, tmp_path, monkeypatch):
    monkeypatch.setenv("SCHEDULER_DATABASE_URL", shared_db.url)
    yield User(shared_db, capfd, tmp_path)
    gc.enable()  # apply turns it off


def first_five(text, zone):
    return list(islice(occurrences(Schedule(text, zone), seconds(NOON)), 5))


def assert_meaning(case, found):
    kind, _, rest = case["result"].partition(" ")
    if kind == "=":
        plain, _, zone = rest.removesuffix(", and stored with that spelling").partition(" in ")
        assert found == first_five(plain, zone or "UTC"), case
    else:
        assert found[0] == seconds(kind), case


def assert_refused(case, way):
    with pytest.raises((Refused, psycopg.errors.InvalidParameterValue)) as refusal:
        way(case["schedule"], case["timezone"])
    words = case["result"].removeprefix("! ").split(", ")
    assert all(word in str(refusal.value) for word in words), (case, refusal.value)


@pytest.mark.parametrize("way", ["add", "edit", "toml_file", "json_file", "put_job", "schedule"])
def test_setting_a_schedule(user, way):
    def stored():
        return user.db.rows("SELECT schedule, timezone FROM scheduler.jobs")

    for case in TYPED:
        user.db.rows("SELECT scheduler.remove_job('j', if_exists => true)")
        if way != "add":
            user.put_job(OLD["schedule"], OLD["timezone"])
        before = stored()
        if case["result"].startswith("!"):
            assert_refused(case, getattr(user, way))
            assert stored() == before, case
            continue
        getattr(user, way)(case["schedule"], case["timezone"])
        [(text, zone)] = stored()
        assert text == schedule_spelling(case["schedule"]) and text.isascii()
        assert user.db.rows("SELECT 1 FROM scheduler.time_zone WHERE name = %s", zone), case
        assert_meaning(case, first_five(text, zone))


def test_next(user):
    def listed(text, zone):
        return json.loads(user.run("next", text, "--timezone", zone, "--after", NOON, "--json"))

    for case in TYPED:
        if case["result"].startswith("!"):
            assert_refused(case, listed)
        else:
            instants = listed(case["schedule"], case["timezone"])
            assert_meaning(case, [seconds(instant) for instant in instants])


def test_commands_say_when_either_day_is_enough(db):
    for args in (
        ["next", "0 0 13 * fri"],
        ["add", "j", "0 0 13 * fri", "execute_sql", "statement=SELECT 1"],
        ["edit", "j", "--schedule", "0 0 14 * fri"],
    ):
        assert "either" in scheduler(db, *args).stderr
    assert "either" not in scheduler(db, "edit", "j", "--schedule", "0 0 * * fri").stderr
