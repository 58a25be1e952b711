"""The recipes of docs/alerts.md, with a mail program and servers of the test's own."""

import email
import email.policy
import json
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.docs.test_example_commands import folder  # noqa: F401
from tests.support.command import command_env, scheduler
from tests.support.manual import example, follow
from tests.support.scripts import put_script
from tests.support.servers import ROOT, Daemon, wait_for
from tests.support.staging import backdate

QUICK = {"alert_delay": 0, "between_alerts": 1}


@pytest.fixture
def recipe(db, start, nats, folder, tmp_path):  # noqa: F811
    """Follows the one that holds some text, beside a daemon."""
    start(db, SCHEDULER_COMMANDS=folder, NATS_URL=nats.url, **QUICK)
    env = command_env(db, SCHEDULER_COMMANDS=folder)
    return lambda holding: follow(example("alerts", holding), tmp_path, env)


@pytest.fixture
def posted(tmp_path):
    """The bodies that each webhook has got."""
    bodies = defaultdict(list)

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies[self.path[1:]].append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        for name in ("chat", "monitor"):
            (tmp_path / name).write_text(f"http://127.0.0.1:{server.server_port}/{name}\n")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield bodies
        server.shutdown()


def fail_the_load(db):
    """Returns the page's report of that."""
    db.rows("SELECT setval('scheduler.firing_id', 40)")
    db.once("execute_sql", {"statement": "SELECT 1/0"}, "nightly-load")
    return json.loads(example("alerts", '"recovered"'))


def test_by_mail(db, recipe, tmp_path):
    sent = tmp_path / "sent"
    put_script(tmp_path, "sendmail", f"cat > {sent}")

    def mail(number):
        wait_for(lambda: len(db.firings("mail-dba", "succeeded")) == number, what="the mail")
        return email.message_from_bytes(sent.read_bytes(), policy=email.policy.default)

    recipe("mail-dba")
    assert mail(1)["Subject"] == "[scheduler] test of the alert mail-dba"

    report = fail_the_load(db)
    message = mail(2)
    assert message["To"] == "dba@example.org"
    assert message["Subject"] == "[scheduler] job nightly-load had trouble"
    text, _, rest = message.get_content().rpartition("\n\n")
    assert text + "\n" == example("alerts", "had trouble\n") and json.loads(rest) == report

    odd = "$(exit 1) '; `é`"
    statement = r"DO $$ BEGIN RAISE '%', E'\x1b[2J\r\nBcc: other@example.org\n.\n'; END $$"
    failure = db.once("execute_sql", {"statement": statement}, odd)
    message = mail(3)
    text, _, rest = message.get_content().rpartition("\n\n")
    assert "Bcc" not in message and odd in text
    assert [line.isprintable() for line in text.split("\n")] == [True] * 3
    assert json.loads(rest)["troubled"][0]["error"] == failure.error


def test_by_webhook(db, recipe, posted):
    recipe("tell-chat")
    db.once("execute_sql", {"statement": "SELECT 1/0"}, "not-watched")
    report = fail_the_load(db)
    wait_for(lambda: db.firings("tell-chat", "succeeded"))
    assert [json.loads(body) for body in posted["chat"]] == [report]


def test_by_nats(db, recipe, nats):
    command = [sys.executable, ROOT / "examples/alert_listener.py"]
    with Daemon("", command=command, NATS_URL=nats.url) as listener:
        wait_for(lambda: "listening" in listener.log)
        recipe("tell-ops")
        line = fail_the_load(db)["text"].splitlines()[-1]
        wait_for(lambda: f"ALERT: {line}\n" in listener.log)
        db.once("execute_sql", {"statement": "SELECT 1"}, "nightly-load")
        wait_for(lambda: "ALERT: job nightly-load recovered\n" in listener.log)


def test_into_a_table(db, start):
    start(db, **QUICK)
    db.rows(example("alerts", "CREATE TABLE"))
    scheduler(db, "apply", "-", input=example("alerts", "note-incidents"))
    report = fail_the_load(db)
    assert [row._asdict() for row in wait_for(lambda: db.rows("TABLE incidents"))] == (
        report["troubled"]
    )


def test_the_heartbeat(db, start, folder, posted, tmp_path):  # noqa: F811
    env = command_env(db, SCHEDULER_COMMANDS=folder)
    follow(example("alerts", "add heartbeat"), tmp_path, env)
    backdate(db, "heartbeat", "1 minute")
    start(db, SCHEDULER_COMMANDS=folder)
    assert wait_for(lambda: db.firings("heartbeat", "succeeded"))[0].detail == "HTTP 204"
    assert posted["monitor"][0] == b""
