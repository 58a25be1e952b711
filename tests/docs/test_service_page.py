"""docs/nats-service.md, and the reporting service of examples/."""

import asyncio
import signal
import sys
from contextlib import contextmanager

import nats
import pytest

from tests.support.command import command_env
from tests.support.manual import example, follow
from tests.support.nats_client import NatsClient
from tests.support.servers import ROOT, Daemon, Nats, wait_for
from tests.support.service import SERVING, Service, instances

TENANTS = "sales", "billing"
TRIGGERS = "SELECT name, schedule FROM scheduler.jobs"


def test_the_page_with_its_permissions(db, start, tmp_path):
    follow(example("nats-service", "tenant put"), tmp_path, command_env(db))
    key, manual = (tmp_path / "sales.key").read_text().strip(), {}
    exec(example("nats-service", "import jwt"), manual)
    passwords = "SCHEDULER_PASSWORD: first\nSALES_PASSWORD: second\n"

    async def as_sales(url):
        client = await nats.connect(
            url, user="sales", password="second", inbox_prefix="_INBOX_sales"
        )
        events = await client.subscribe("scheduler.v1.events.sales.*")

        async def acknowledge(message):
            await message.respond(b"{}")

        async def ask(endpoint, **request):
            return await manual["ask"](client, "sales", key, endpoint, **request)

        await client.subscribe("reports.sales.run", cb=acknowledge)
        payload = {"subject": "reports.sales.run", "receiver": "reports"}
        await ask("jobs.put", name="a", schedule="@yearly", action="nats_publish", payload=payload)
        await ask("jobs.fire", name="a")
        event = await events.next_msg(30)
        with pytest.raises(RuntimeError, match="no job named 'sales/b'"):
            await ask("jobs.get", name="b")
        await client.close()
        return event.subject

    with Nats(passwords + example("nats-service", "authorization {")) as server:
        login = {"NATS_USER": "scheduler", "NATS_PASSWORD": "first"}
        start(db, command=SERVING, NATS_URL=server.url, **login)
        links = {"NATS": None, "NATS service": None}
        wait_for(lambda: db.value("SELECT links FROM scheduler.daemons") == links)
        wait_for(lambda: db.rows("SELECT FROM pg_stat_activity WHERE query ~ 'take_unannounce[d]'"))
        assert asyncio.run(as_sales(server.url)) == "scheduler.v1.events.sales.succeeded"
        assert "Violation" not in server.log


def save(folder, tenant, reports):
    lines = [f'{name} = {{ schedule = "{schedule}" }}\n' for name, schedule in reports.items()]
    (folder / "saving").write_text("[reports]\n" + "".join(lines))
    (folder / "saving").rename(folder / f"{tenant}.toml")


@contextmanager
def reporting(db, nats, folder, **env):
    for tenant in TENANTS:
        allow = {"nats_publish": {"subjects": ["reports.>"]}}
        (folder / f"{tenant}.key").write_text(Service(db, None, tenant, allow).key + "\n")
    (folder / "receiver.key").write_text(db.value("SELECT scheduler.key_for('reports')"))
    command = [sys.executable, ROOT / "examples" / "reporting.py", folder]
    with Daemon("", command=command, **{"NATS_URL": nats.url} | env) as process:
        yield process
        assert "Traceback" not in process.log


def test_it_shows_the_next_run_or_the_error_and_trusts_only_its_tenant(db, nats, start, tmp_path):
    start(db, command=SERVING, NATS_URL=nats.url)
    save(tmp_path, "sales", {"good": "@at 2090-01-01T06:00", "bad": "61 * * * *"})
    with reporting(db, nats, tmp_path) as service:
        wait_for(lambda: "'good' is saved; next run: 2090-01-01T06:00:00+00:00" in service.log)
        wait_for(lambda: "'bad' is not saved: schedule: minute" in service.log)
        firing = db.fire("sales/report.good")
        wait_for(lambda: f"firing {firing} of 'sales/report.good': succeeded" in service.log)
        payload = {"subject": "reports.sales.run", "receiver": "reports"}
        for name in ("billing/report.good", "report.good"):
            assert db.once("nats_publish", payload, name).error == "it is not this tenant's"


def test_it_works_with_the_pages_permissions(db, start, tmp_path):
    passwords = "SCHEDULER_PASSWORD: first\nSALES_PASSWORD: second\n"
    save(tmp_path, "sales", {'"eu/daily"': "@yearly"})
    with Nats(passwords + example("nats-service", "authorization {")) as server:
        start(db, command=SERVING, NATS_URL=server.url.replace("//", "//scheduler:first@"))
        url = server.url.replace("//", "//sales:second@")
        with reporting(db, server, tmp_path, NATS_URL=url, NATS_INBOX_PREFIX="_INBOX_sales") as it:
            wait_for(lambda: "'eu/daily' is saved" in it.log)
            assert db.outcome(db.fire("sales/report.eu/daily")).status == "succeeded"


def test_it_keeps_1000_triggers_right_through_a_kill_and_a_restart(db, nats, start, tmp_path):
    def save_all(first, day):
        wanted = {"sales/by-hand": "@yearly"}
        for tenant in TENANTS:
            reports = {f"r{n}": f"{n % 60} 6 {day} 1 *" for n in range(first, first + 500)}
            save(tmp_path, tenant, reports)
            wanted |= {f"{tenant}/report.{name}": each for name, each in reports.items()}
        return wanted

    def amid_the_changes():
        versions = "SELECT count(*) FROM scheduler.job_versions"
        before = db.value(versions)
        wait_for(lambda: db.value(versions) > before + 50, 120)

    daemons = [start(db, command=SERVING, NATS_URL=nats.url) for _ in range(2)]
    with NatsClient(nats) as client:
        instances(client, 2)
    wanted = save_all(0, day=1)
    with reporting(db, nats, tmp_path) as service:
        db.put("sales/by-hand", "nats_publish", {"subject": "reports.x"}, "@yearly")
        amid_the_changes()
        daemons[0].process.kill()
        wait_for(lambda: dict(db.rows(TRIGGERS)) == wanted, 120)
        wanted = save_all(100, day=2)
        amid_the_changes()
        nats.stop(signal.SIGKILL)
        nats.start()
        wait_for(lambda: dict(db.rows(TRIGGERS)) == wanted, 120)
        assert "will try again" in service.log
    # Each was made once and changed once, or else only made.
    assert db.value("SELECT count(*) FROM scheduler.job_versions") == 1 + 2 * (500 + 600)
