"""--listen, and the alerts that are written for it."""

import json
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import pytest

from interfaces.host.programs import find_program
from tests.support.command import COMMAND, scheduler
from tests.support.database import Database
from tests.support.manual import example, page
from tests.support.servers import ROOT, Postgres, free_port, listening, wait_for
from tests.support.staging import put_unchecked

ALERTS = ROOT / "examples" / "alerts.yml"
LAST_SUCCESS = "scheduler_job_last_success_timestamp_seconds"


def promtool(*args, input=""):
    command = [find_program("promtool"), *args]
    done = subprocess.run(command, input=input, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Site:
    def __init__(self, db, start, **env):
        self.port = free_port()
        self.daemon = start(db, command=[*COMMAND, "run", "--listen", str(self.port)], **env)
        wait_for(lambda: self.get("/healthz") == (200, "ok\n"))

    def get(self, path, method="GET"):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=30)) as http:
            http.request(method, path)
            response = http.getresponse()
            return response.status, response.read().decode()

    def shows(self, **expected):
        """Waits until the metrics that are named, less their prefix, have these values."""

        def matching():
            self.text = self.get("/metrics")[1]
            pairs = re.findall(r"^scheduler_(.*) (\S+)$", self.text, re.MULTILINE)
            values = {name: float(value) for name, value in pairs}
            return all(values.get(name) == value for name, value in expected.items()) and values

        return wait_for(matching, what=expected)


def test_lateness_counts_from_when_a_firing_was_due(db, start):
    site = Site(db, start)
    db.put_sql("j", "SELECT 1")
    scheduler(db, "fire", "j", "--for", "2020-01-01", "--wait")
    site.shows(**{'firing_lateness_seconds_bucket{action="execute_sql",le="60"}': 1})


def test_the_metrics_follow_the_firings(db, nats, start):
    site = Site(db, start, NATS_URL=nats.url.replace("//", "//me:hunter2@"))
    odd = 'a "quoted" \\ naïve name'
    success = db.once("execute_sql", {"statement": "SELECT pg_sleep(0.2), 'in-payload'"}, odd)
    db.once("execute_sql", {"statement": "SELECT 'in-error'::int"}, "broken")
    db.once("mistyped", {}, "unhandled")
    put_unchecked(db, "never", "0 0 30 2 *")
    db.put_sql("slow", "SELECT pg_sleep(600)")
    db.fire("slow")
    wait_for(lambda: db.firings("slow"))
    db.outcome(db.fire("slow"))
    values = site.shows(
        **{
            'firings_total{action="execute_sql",status="succeeded"}': 1,
            'firings_total{action="execute_sql",status="failed"}': 2,
            'firings_total{action="execute_sql",status="skipped"}': 1,
            'firings_total{action="nats_publish",status="unknown"}': 0,
            'firings_total{action="(no handler)",status="failed"}': 1,
            'firings_in_flight{action="execute_sql"}': 1,
            'firing_lateness_seconds_count{action="execute_sql"}': 2,
            'firing_duration_seconds_bucket{action="execute_sql",le="60"}': 2,
            'connection_up{server="database"}': 1,
            'connection_up{server="nats"}': 1,
            'job_last_success_timestamp_seconds{job_name="broken"}': 0,
        },
        **{"jobs": 5, "jobs_failing": 3, "jobs_invalid": 1, "jobs_overdue": 0, "daemons_alive": 1},
    )
    assert values['firing_duration_seconds_bucket{action="execute_sql",le="0.1"}'] < 2
    assert values['firing_duration_seconds_sum{action="execute_sql"}'] >= 0.2
    at = values[r'job_last_success_timestamp_seconds{job_name="a \"quoted\" \\ naïve name"}']
    assert at == pytest.approx(success.ended_at.timestamp(), abs=0.001)
    assert not re.search("in-payload|in-error|hunter2|mistyped", site.text)
    promtool("check", "metrics", input=site.text)

    families = set(re.findall(r"^# TYPE (\w+)", site.text, re.MULTILINE))
    assert families == set(re.findall(r"`(scheduler_\w+)`", page("monitoring")))
    used = set(re.findall(r"scheduler_\w+", ALERTS.read_text()))
    assert {name.removesuffix("_bucket") for name in used} <= families

    nats.stop()
    db.rows("SELECT scheduler.freeze()")
    site.shows(**{'connection_up{server="nats"}': 0, "frozen": 1})
    assert site.get("/healthz")[0] == 200
    site.daemon.process.terminate()
    wait_for(lambda: site.get("/healthz") == (503, "stopping\n"))


def test_it_answers_while_the_database_is_locked_or_down(start):
    with Postgres() as postgres, closing(Database(postgres)) as db:
        site = Site(db, start)
        with db.conn.transaction():
            db.rows("LOCK scheduler.trouble")
            site.shows(job_metrics_up=0, jobs=None)
        postgres.stop()
        wait_for(lambda: site.get("/healthz") == (503, "waiting for the database\n"))
        site.shows(**{'connection_up{server="database"}': 0, "job_metrics_up": 0})
        postgres.start()
        site.shows(job_metrics_up=1, jobs=0)
        assert site.get("/healthz")[0] == 200


def test_the_longest_names_stay_under_a_megabyte_and_failing_jobs_come_first(db, start):
    db.rows(
        "SELECT scheduler.schedule(repeat('😀', 196) || n, '@yearly', 'SELECT 1')"
        " FROM generate_series(1000, 2100) n"
    )
    db.put_sql("paused", "SELECT 1", active=False)
    site = Site(db, start)
    last = "😁" * 200
    db.once("execute_sql", {"statement": "SELECT 1/0"}, last)
    site.shows(jobs=1103, jobs_failing=1)
    listed = re.findall(rf'^{LAST_SUCCESS}{{job_name="(.*)"}}', site.text, re.MULTILINE)
    assert len(listed) == 1000 and last in listed and "paused" not in listed
    assert len(site.text.encode()) < 1_000_000


def test_idle_and_rude_clients_hold_up_nothing(db, start):
    site = Site(db, start)
    with ExitStack() as stack:
        for number in range(100):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", site.port)))
            with suppress(OSError):
                client.sendall([b"", b"GET /met", b"\0\xff\r\n\r\n"][number % 3])
        assert db.once("execute_sql", {"statement": "SELECT 1"}).status == "succeeded"
        assert site.get("/healthz?probe") == (200, "ok\n")
        status = f"/proc/{site.daemon.process.pid}/status"
        with open(status) as lines:
            assert int(re.search(r"Threads:\s*(\d+)", lines.read())[1]) < 60
    assert site.get("/healthz", "HEAD") == (200, "")
    assert site.get("/nothing")[0] == 404
    assert "Traceback" not in site.daemon.log


def test_a_bare_port_is_loopback_and_a_taken_one_is_refused(db, start):
    site = Site(db, start)
    assert f"on 127.0.0.1 port {site.port}" in site.daemon.log
    error = scheduler(db, "run", code=1, SCHEDULER_LISTEN=f"127.0.0.1:{site.port}").stderr
    assert "listen: cannot use" in error and "in use" in error
    assert site.daemon.stop() == 0 and not listening(site.port)


def test_the_manuals_prometheus_files_are_valid(tmp_path):
    shutil.copy(ALERTS, tmp_path)
    (tmp_path / "prometheus.yml").write_text(example("monitoring", "scrape_configs"))
    (tmp_path / "mine.yml").write_text(example("monitoring", "my-jobs"))
    promtool("check", "config", tmp_path / "prometheus.yml")
    promtool("check", "rules", ALERTS, tmp_path / "mine.yml")


def test_each_alert_fires_on_its_trouble_and_none_otherwise(tmp_path):
    bucket = 'scheduler_firing_lateness_seconds_bucket{{le="{}"}}'.format
    cases = {  # alert: the series, its values when well, and when not
        "SchedulerDown": ('up{job="scheduler"}', "1+0", "0+0"),
        "SchedulerConnectionDown": ("scheduler_connection_up", "1+0", "0+0"),
        "SchedulerJobsOverdue": ("scheduler_jobs_overdue", "0+0", "1+0"),
        "SchedulerJobMetricsMissing": ("scheduler_job_metrics_up", "1+0", "0+0"),
        "SchedulerJobsFailing": ("scheduler_jobs_failing", "0+0", "1+0"),
        "SchedulerJobsWarned": ("scheduler_jobs_warned", "0+0", "1+0"),
        "SchedulerDraining": ("scheduler_daemons_draining", "1+0", "2+0"),
        "SchedulerJobsInvalid": ("scheduler_jobs_invalid", "0+0", "1+0"),
        "SchedulerOutcomeUnknown": ('scheduler_firings_total{status="unknown"}', "5+0", "0+1"),
        "SchedulerFiringsLate": (bucket(15), "0+9", "0+1"),
        "SchedulerFrozen": ("scheduler_frozen", "0+0", "1+0"),
    }
    assert set(re.findall(r"alert: (\w+)", ALERTS.read_text())) == set(cases)

    def case(alert):
        series = {s: bad if name == alert else good for name, (s, good, bad) in cases.items()}
        series |= {bucket(60): "0+9", bucket("+Inf"): "0+9", "scheduler_daemons_alive": "2+0"}
        firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": s, "values": f"{v}x250"} for s, v in series.items()],
            "promql_expr_test": [{"expr": query, "eval_time": "245m", "exp_samples": firing}],
        }

    tests = {"rule_files": [str(ALERTS)], "evaluation_interval": "5m"}
    tests["tests"] = [case(alert) for alert in (None, *cases)]
    (tmp_path / "tests.yml").write_text(json.dumps(tests))
    promtool("test", "rules", tmp_path / "tests.yml")
