"""status, show and history."""

import json
import re
import signal
from contextlib import closing

from sql import connect
from tests.support.command import in_background, in_terminal, scheduler, scheduler_json
from tests.support.database import Database
from tests.support.servers import Postgres, wait_for
from tests.support.staging import put_unchecked

GATE = "SELECT pg_advisory_xact_lock(1)"


def record(db, name, *statuses, error=None, ago="0"):
    for status in statuses:
        db.rows(
            "INSERT INTO scheduler.finished SELECT nextval('scheduler.firing_id'), t, NULL, t,"
            " t + '1 s', 1, false, %s, 'execute_sql', 'd', %s, %s"
            " FROM (SELECT now() - %s::interval) AS at(t)",
            *(name, status, error, ago),
        )


def test_status_puts_trouble_first_and_says_what_it_leaves_out(db):
    for name in "abcd":
        db.put_sql(name, "SELECT 1")
    record(db, "a", "failed", "succeeded")
    record(db, "c", "failed", *["succeeded"] * 17, "failed", "unknown", "skipped", ago="2 h")
    lines = scheduler(db, "status").stdout.splitlines()
    assert lines[0].startswith("No daemon is alive")
    assert [line[0] for line in lines[3:]] == list("cabd")
    assert re.search(r" \.{17}F\?s +skipped 2h ago$", lines[3])
    limited = scheduler(db, "status", "-n", 2, "--json")
    assert [job["name"] for job in json.loads(limited.stdout)["jobs"]] == ["c", "a"]
    assert "2 of 4 jobs" in limited.stderr


def test_status_with_a_daemon_and_a_freeze(db, start):
    start(db)
    db.put_sql("j", "SELECT 1", timezone="Asia/Tokyo")
    wait_for(lambda: db.status("j").state == "active")
    text = scheduler(db, "status").stdout
    assert text.startswith("1 job, 0 troubled, 0 running; 1 daemon")
    assert "2099-01-01 00:00:00 JST (in " in text
    with in_background(db, "status", "--watch") as watch:
        wait_for(watch.printed)
        scheduler(db, "freeze")
        wait_for(lambda: f"Frozen by {db.name}" in watch.printed())
        assert re.search(r"\nj .* frozen$", scheduler(db, "status").stdout)
        watch.send_signal(signal.SIGINT)
        assert watch.wait(30) == 130
        assert "Traceback" not in watch.printed()


def test_tables_fit_a_terminal_and_colour_only_there(db):
    name = "日本" * 60
    db.put_sql(name, "SELECT 1")
    record(db, name, *["failed"] * 20, error="long " * 100)
    for command in ("status", "history"):
        assert "\033[31m" in in_terminal(db, command)
        piped = scheduler(db, command).stdout
        assert "\033" not in piped
        assert name in piped
        for columns in (70, 120):
            text = in_terminal(db, command, columns=columns, NO_COLOR=1)
            assert "\033" not in text
            assert "F" * 20 in text or command == "history"
            assert (
                max(
                    len(line.encode("gbk", "replace"))
                    for line in text.replace("…", ".").split("\n")
                )
                <= columns
            )


def test_stored_text_never_drives_the_terminal(db):
    evil = "\033[2J\x9b1m\r\a\u202e"
    db.put("j", "own", {evil: evil}, description=evil)
    record(db, "j", "failed", error=evil)
    for args in (["show", "j"], ["history"], ["export"], ["show", evil], ["history", "--json"]):
        text = in_terminal(db, *args, NO_COLOR=1, columns=200)
        assert "[2J" in text
        assert not set(text) & set("\033\x9b\r\a\u202e")


def test_show(db, start):
    start(db)
    db.put_sql("j", "SELECT 1", "0 0 1 1 *")
    db.outcome(db.fire("j"))
    db.put_sql("j", "DO $$BEGIN RAISE 'first' USING HINT = repeat('x', 500); END$$", "0 0 2 1 *")
    failure = db.outcome(db.fire("j"))
    db.put_sql("j", GATE, "0 0 2 1 *")
    db.rows("SELECT pg_advisory_lock(1)")
    running = db.fire("j")
    backend = wait_for(lambda: db.value("SELECT pid FROM pg_locks WHERE NOT granted"))
    wait_for(lambda: db.firing(running).detail)
    text = scheduler(db, "show", "j").stdout
    assert GATE in text
    assert text.count("-01-02 00:00:00 UTC (in ") == 3
    assert re.search(r"durations +[▁-█]{2} ", text)
    assert all(line in text for line in failure.error.splitlines())
    assert re.search(rf"now +running.*\n +detail .*\b{backend}\b", text)
    assert re.search(rf"2 .* {db.name} +schedule 0 0 1 1 \* -> 0 0 2 1 \*, payload \(stat", text)
    shown = scheduler_json(db, "show", "j")
    assert shown["last_error"]["id"] == failure.id
    assert [change["version"] for change in shown["changes"]] == [3, 2, 1]


def test_show_says_why_a_schedule_is_invalid(db):
    put_unchecked(db, "j", "@sometimes")
    assert "is no macro" in scheduler(db, "show", "j").stdout


def test_a_mistyped_name_among_many(db):
    db.rows(
        "SELECT scheduler.schedule('m' || n, '@daily', 'SELECT 1') FROM generate_series(1, 600) n"
    )
    db.put_sql("nightly-vacuum", "SELECT 1")
    for command in ("show", "history", "pause", "fire", "cancel"):
        assert "mean 'nightly-vacuum'" in scheduler(db, command, "nightly-vacum", code=2).stderr
    assert "mean 'nightly-vacuum'" in scheduler(db, "show", "ightly-vacuum", code=2).stderr


def test_history(db):
    def ids(*args):
        return [firing["id"] for firing in scheduler_json(db, "history", *args)]

    db.put_sql("a", "SELECT 1")
    db.put_sql("b", "SELECT 1")
    record(db, "a", "failed", "succeeded", ago="3 days")
    record(db, "b", "unknown", "succeeded")
    record(db, "a", "skipped")
    scheduler(db, "remove", "a")
    assert ids() == [5, 4, 3, 2, 1]
    assert ids("--failed") == [5, 3, 1]
    assert ids("--failed", "a") == [5, 1]
    assert ids("--since", "1d") == [5, 4, 3]
    assert ids("a", "--since", "2020-01-01") == [5, 2, 1]
    assert "removed it" in scheduler(db, "show", "a", code=2).stderr
    record(db, "b", *["succeeded"] * 50)
    assert "newest 50" in scheduler(db, "history").stderr
    assert (len(ids()), len(ids("--all"))) == (50, 55)


def test_a_long_firing_counts_from_its_end(db):
    db.put_sql("j", "SELECT 1")
    record(db, "j", "failed", ago="5 h")
    record(db, "j", *["skipped"] * 60, ago="4 h")
    db.rows("UPDATE scheduler.finished SET ended_at = now() WHERE id = 1")
    for args in ([], ["j"], ["--failed"], ["j", "--failed"], ["--all"]):
        assert [f["id"] for f in scheduler_json(db, "history", "--since", "1h", *args)] == [1]
    assert len(scheduler_json(db, "history", "--since", "1d")) == 50
    assert scheduler_json(db, "show", "j")["last_error"]["id"] == 1


def test_long_names_keep_both_ends(db):
    db.put_sql(f"reports.{'x' * 100}.emea", "SELECT 1")
    assert re.search(r"\nreports\.x+…x+\.emea ", in_terminal(db, "status", NO_COLOR=1))


def followed(process):
    lines = process.printed().split("\n")[:-1]
    return [json.loads(line)["id"] for line in lines if line.startswith("{")]


def test_follow_misses_no_record_that_ends_or_appears_late(db, start):
    start(db)
    for name in ("quick", "late"):
        db.put_sql(name, "SELECT 1")
    db.put_sql("slow", GATE)
    db.rows("SELECT pg_advisory_lock(1)")
    with closing(connect(db.url)) as other:
        other.execute("BEGIN")
        [late] = other.execute("SELECT scheduler.fire('late')").fetchone()
        slow = db.fire("slow")
        expected = [db.outcome(db.fire("quick")).id]
        with in_background(db, "history", "--follow", "--json") as process:
            for happen, firing in (
                (lambda: db.fire("quick"), None),
                (lambda: db.fire("quick"), None),
                (lambda: db.rows("SELECT pg_advisory_unlock(1)"), slow),
                (lambda: other.execute("COMMIT"), late),
            ):
                wait_for(lambda: followed(process) == expected)
                fired = happen()
                expected.append(firing or fired)
            wait_for(lambda: followed(process) == expected)


def test_follow_goes_on_after_a_restart_of_the_database():
    with Postgres() as postgres, closing(Database(postgres)) as db:
        record(db, "j", "failed")
        with in_background(db, "history", "--follow", "--json", "--failed") as process:
            wait_for(lambda: followed(process) == [1])
            db.close()
            postgres.stop()
            postgres.start()
            record(db, "j", "succeeded", "unknown")
            wait_for(lambda: followed(process) == [1, 3])
