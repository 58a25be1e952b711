"""The demo, the receiver and the handler of examples/, and the manual's page on receivers."""

import hashlib
import json
import os
import re
import signal
import sys
import time
from types import SimpleNamespace

import jwt
import pytest

from tests.support.command import command_env, scheduler
from tests.support.manual import example, follow, terminal
from tests.support.nats_client import NatsClient
from tests.support.processes import alive, descendants
from tests.support.servers import ROOT, Daemon, wait_for

EXAMPLES = ROOT / "examples"
SUBJECT = "reporting.v1.trigger"
BODY = b'{"report_definition_id": "daily_risk"}'
KEY = "k" * 64


@pytest.fixture
def receiver(nats, tmp_path):
    (tmp_path / "reporting.key").write_text(f"\n{KEY}\n")
    command = [sys.executable, EXAMPLES / "receiver.py", tmp_path / "reporting.key"]
    with Daemon("", command=command, NATS_URL=nats.url) as process:
        wait_for(lambda: "listening" in process.log)
        yield process


def signed(key=KEY, body=BODY, **changes):
    claims = {
        "sub": "billing",
        "aud": "reporting",
        "exp": time.time() + 60,
        "nats_subject": SUBJECT,
        "body_sha256": hashlib.sha256(body).hexdigest(),
    }
    token = jwt.encode(claims | changes, jwt.Key.load(key, "HS256"))
    return {"Authorization": f"Bearer {token}"}


def test_the_demo_shows_every_kind_of_firing_and_ctrl_c_stops_it_all(tmp_path):
    path = tmp_path / "output"
    expected = (
        r"ores.mq.metrics_scrape: firing \d+ succeeded",
        r"orders.reconcile: firing \d+ succeeded",
        r"compute.v1.reap.stale_results: firing \d+ succeeded",
        r"reporting.daily_risk: firing \d+ succeeded",
        r"reporting.retired_report: firing \d+ failed: no report definition",
        "receiver: 'scheduler' asked for report 'daily_risk': accepted",
        r"ALERT: troubled: reporting.retired_report, firing \d+ failed: no report definition",
        "reporting: sales: 'forecast' is not saved: schedule: .*fry",
        "reporting: sales: running 'pipeline'",
        r"reporting: sales: firing \d+ of 'sales/report.pipeline': succeeded",
        "Ctrl-C stops everything",
    )
    # A shell's background job ignores SIGINT, and the tests may be run as one.
    script = f"exec env --default-signal=INT '{sys.executable}' '{EXAMPLES}/demo.py' demo"
    for _ in ("a new folder", "the same again"):
        with (
            open(path, "w") as out,
            terminal(script, tmp_path, command_env(), stdout=out, stderr=out) as demo,
        ):
            for pattern in expected:
                wait_for(lambda: re.search(pattern, path.read_text()), 120, pattern)  # noqa: B023
            processes = descendants(demo.pid)
            os.killpg(demo.pid, signal.SIGINT)
            assert demo.wait(60) == 0
            assert len(processes) > 4 and not alive(processes)
        assert "Traceback" not in path.read_text()


def test_both_verifiers_name_the_caller_and_refuse_each_kind_of_bad_token(receiver, nats):
    claims = signed()["Authorization"].split(".")[1]
    unsigned = {"Authorization": f"Bearer eyJhbGciOiJub25lIn0.{claims}."}  # {"alg":"none"}
    manual = {}
    exec(example("receivers", "import jwt"), manual)

    def by_the_manual(headers):
        return manual["caller"](SimpleNamespace(headers=headers, subject=SUBJECT, data=BODY), KEY)

    with NatsClient(nats) as client:

        def ask(headers, body=BODY):
            return json.loads(client.request(SUBJECT, body, headers)[0].body)

        for headers, reason in (
            (None, "no token"),
            ({"Authorization": "Bearer é.é.é"}, "wrong signature"),
            (signed("x" * 64), "wrong signature"),
            (unsigned, "wrong signature"),
            (signed(aud="billing"), "another receiver"),
            (signed(exp=time.time() - 1), "expired"),
            (signed(nats_subject="other"), "another subject"),
            (signed(body=b"other"), "another body"),
        ):
            assert reason in ask(headers)["error"]
            with pytest.raises(jwt.InvalidTokenError):
                by_the_manual(headers)
        assert "must be JSON" in ask(signed(body=b"[]"), b"[]")["error"]
        assert "accepted" not in receiver.log
        assert ask(signed()) == {"accepted": "daily_risk"}
    assert "'billing' asked for" in receiver.log
    assert by_the_manual(signed()) == "billing"


def test_the_manuals_way_to_give_and_replace_a_key(db, nats, start, receiver, tmp_path):
    start(db, NATS_URL=nats.url)
    scheduler(db, "apply", EXAMPLES / "jobs.toml")
    db.rows("SELECT scheduler.freeze()")

    def outcome():
        return db.outcome(db.fire("reporting.daily_risk"))

    assert "wrong signature" in outcome().error
    follow(example("receivers", "umask"), tmp_path, command_env(db))
    assert outcome().status == "succeeded"
    follow(example("receivers", "--set"), tmp_path, command_env(db))
    _, new = (tmp_path / "reporting.key").read_text().split()
    (tmp_path / "reporting.key").write_text(new)
    assert outcome().status == "succeeded"


def test_a_users_handler_adds_a_type_with_no_other_change(db, start, tmp_path):
    env = {"SCHEDULER_HANDLERS": "examples/touch_file.py"}
    add = "add", "heartbeat", "@yearly", "touch_file"
    assert "cannot perform" in scheduler(db, *add, "path=/x", code=2).stderr
    assert "unknown key 'pth'" in scheduler(db, *add, "pth=/x", code=2, **env).stderr
    assert "absolute" in scheduler(db, *add, "path=x", code=2, **env).stderr
    path = tmp_path / "folder" / "heartbeat"
    scheduler(db, *add, f"path={path}", **env)

    start(db, **env)
    assert "FileNotFoundError" in db.outcome(db.fire("heartbeat")).error
    path.parent.mkdir()
    firing = db.outcome(db.fire("heartbeat"))
    assert (firing.status, firing.detail, path.exists()) == ("succeeded", f"touched {path}", True)
