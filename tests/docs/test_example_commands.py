"""examples/commands/ and the manual's page on them, with servers and programs of the test's own."""

import email
import email.policy
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from interfaces.host.programs import find_program
from tests.support.command import command_env, scheduler
from tests.support.manual import example, follow
from tests.support.scripts import put_script
from tests.support.servers import ROOT

# Commands get a report in the same way whichever job has one, so these daemons give each job this.
REPORT = {"text": "é failed\r\nBcc: other@example.org\n.\n$(x)", "troubled": ["x" * 200_000]}
WITH_REPORT = f"""import handlers
handlers.Firing.report = {{"text": {REPORT["text"]!r}, "troubled": ["x" * 200_000]}}"""


@pytest.fixture
def folder(tmp_path, db):
    """The examples, with their paths and their server changed to the test's."""
    (folder := tmp_path / "commands").mkdir()
    programs = Path(find_program("pg_dump")).parent
    ours = f"export PGHOST=127.0.0.1 PGPORT={db.postgres.port} PGUSER={db.name} no_proxy='*'"
    for source in (ROOT / "examples/commands").iterdir():
        text = source.read_text()
        for path in ("/var/lib/scheduler", "/etc/scheduler/webhooks", "/usr/sbin"):
            text = text.replace(f"={path}", f"={tmp_path}")
        put_script(folder, source.name, f"{ours} PATH={programs}:$PATH\n{text}")
    return folder


def run(db, command, *args):
    return db.once("run_command", {"command": command, "args": list(args)})


def refuses(db, command, *bad):
    for args in [[], [""], ["a", "b"], *([each] for each in bad)]:
        assert run(db, command, *args).error.startswith("exit status 2: usage")


def test_the_first_example(db, start, tmp_path):
    follow(example("shell-commands", "greeting"), tmp_path, command_env(db))
    start(db, SCHEDULER_COMMANDS=tmp_path / "commands")
    assert db.outcome(db.fire("greeting")).detail == "hello world, from greeting"


def test_the_dump_recipe(db, start, folder, tmp_path):
    db.rows("CREATE TABLE orders AS SELECT 'an order' AS note")
    start(db, SCHEDULER_COMMANDS=folder)
    recipe = example("recipes", "nightly-dump").replace('"app"', f'"{db.name}"')
    scheduler(db, "apply", "-", input=recipe, SCHEDULER_COMMANDS=folder)
    record = db.outcome(db.fire("nightly-dump"))
    assert record.status == "succeeded", record.error
    assert "does not exist" in run(db, "dump", "missing").error
    refuses(db, "dump", "--help", "../x", "dbname=x")
    [file] = tmp_path.glob("*.dump*")
    assert record.detail == f"wrote {file}"
    restore = [find_program("pg_restore"), "--table=orders", "--file=-", file]
    assert b"an order" in subprocess.check_output(restore)


def test_a_mail(db, start, folder, tmp_path):
    sent = tmp_path / "sent"
    put_script(tmp_path, "sendmail", f'echo "$@"; cat > {sent}')
    start(db, first=WITH_REPORT, SCHEDULER_COMMANDS=folder)
    assert run(db, "mail", "dba@example.org").detail == "-i -- dba@example.org"
    message = email.message_from_bytes(sent.read_bytes(), policy=email.policy.default)
    assert message["To"] == "dba@example.org" and "Bcc" not in message
    assert message["Subject"] == "[scheduler] ?? failed?"
    text, _, report = message.get_content().rpartition("\n\n")
    assert (text, json.loads(report)) == (REPORT["text"], REPORT)
    refuses(db, "mail", "-C/x", "a\nBcc: b", "|program", "/file")
    put_script(tmp_path, "sendmail", "echo no route; exit 75")
    assert run(db, "mail", "dba").error.startswith("exit status 75")


def test_a_webhook(db, start, folder, tmp_path):
    posted = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(int(self.path[1:]))
            self.end_headers()

    start(db, first=WITH_REPORT, SCHEDULER_COMMANDS=folder)
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        for status, outcome in ((204, "succeeded"), (302, "failed"), (500, "failed")):
            threading.Thread(target=server.handle_request, daemon=True).start()
            (tmp_path / "chat").write_text(f"http://127.0.0.1:{server.server_port}/{status}\n")
            record = run(db, "webhook", "chat")
            assert (record.status, record.detail) == (outcome, f"HTTP {status}")
    assert posted == [REPORT] * 3
    assert "curl" in run(db, "webhook", "chat").error
    assert "No such file" in run(db, "webhook", "missing").error
    refuses(db, "webhook", "../chat")
