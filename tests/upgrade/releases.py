"""The released versions, and databases that their own code has filled.

To add a release, add it to RELEASES, and let `fill` store whatever is new in it.
"""

import io
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.command import command_env
from tests.support.nats_client import NatsClient
from tests.support.servers import ROOT, Daemon, Nats, wait_for
from tests.support.staging import AT_THE_GATE, blocked, gate, soon, until_state

# Each release's commit, its schema version, and the package that runs its commands.
RELEASES = [("5dd73af", 5, "cli")]
LEVELS = ("read", "manage", "queue")


@dataclass
class Release:
    commit: str
    version: int
    commands: str
    folder: Path

    def unpack(self):
        archive = subprocess.check_output(["git", "archive", self.commit], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(self.folder)

    def run(self, db, *args):
        command = [sys.executable, "-m", self.commands, *args]
        env = command_env(db, PYTHONPATH=self.folder)
        subprocess.run(command, cwd=self.folder, env=env, check=True, timeout=120)

    def daemon(self, db, **env):
        return Daemon(db.url, command=[sys.executable, self.folder / "scheduler.py"], **env)


def add_users_own(db, roles):
    """What users put in the catalogs. The roles are named `roles`_read and so on."""
    for level in LEVELS:
        db.rows("SELECT scheduler.grant_access(%s, %s)", f"{roles}_{level}", level)
    db.rows(f"""
        GRANT USAGE ON SCHEMA scheduler TO {roles}_by_hand;
        GRANT SELECT ON scheduler.firings TO {roles}_by_hand WITH GRANT OPTION;
        GRANT SELECT (name) ON scheduler.jobs TO {roles}_by_hand;
        GRANT EXECUTE ON FUNCTION scheduler.put_job, scheduler.job_faults TO {roles}_by_hand;
        CREATE VIEW public.report AS
            SELECT j.name, s.state, f.status FROM scheduler.jobs j
            JOIN scheduler.job_status s USING (name)
            JOIN scheduler.firings f ON f.job_name = j.name;
        CREATE FUNCTION public.tidy() RETURNS integer LANGUAGE sql
            AS $$ SELECT scheduler.put_job('tidy', '@daily', 'execute_sql') $$;
        -- Where the default search_path puts them, if the role is named "scheduler".
        CREATE TABLE scheduler.notes (note text);
        CREATE VIEW scheduler.noted AS SELECT note FROM scheduler.notes;
        CREATE FUNCTION scheduler.answer() RETURNS integer LANGUAGE sql RETURN 42;
        GRANT SELECT ON scheduler.notes TO PUBLIC;
    """)


def fill(release, db):
    """Jobs of each type and state, versions, firings of each status, messages, keys and grants."""
    release.run(db, "init")
    for role in (*LEVELS, "by_hand"):
        db.postgres.admin(f"CREATE ROLE {db.name}_{role} LOGIN")
    add_users_own(db, db.name)
    release.run(db, "queue", "create", "orders")
    release.run(db, "receiver-key", "reporting")

    with (
        Nats() as nats,
        NatsClient(nats) as client,
        release.daemon(db, NATS_URL=nats.url) as daemon,
        gate(db),
    ):
        client.respond("reports")
        wait_for(lambda: db.has_daemon(daemon))
        db.put_sql("done", "SELECT 1", soon(db)[1])
        db.put_sql("invalid", "SELECT 1", "0 0 30 2 *")
        for statement in ("SELECT 1", "SELECT 1/0"):
            db.once("execute_sql", {"statement": statement}, "größe", description="it's 100%")
        db.once("execute_sql", {"statement": "SELECT pg_terminate_backend(pg_backend_pid())"})
        db.rows("SELECT scheduler.remove_job('job')")
        for body in ("first", {"n": 1.5}):
            message = {"queue": "orders", "message_type": "order", "body": body}
            db.once("send_mq_message", message, "queued", timeout=9, grace=None, overlap=True)
        db.rows("SELECT scheduler_mq.read('orders', '0'), scheduler_mq.scrape_metrics()")
        request = {"subject": "reports", "receiver": "reporting"}
        db.once("nats_publish", request, "signed", timezone="Europe/Berlin")
        db.put_sql("paused", "SELECT 1", "@daily", active=False)

        db.put_sql("long", AT_THE_GATE)
        running = db.fire("long")
        wait_for(lambda: blocked(db) and db.firing(running).detail)
        db.outcome(db.fire("long"))
        until_state(db, "done", "done")
        wait_for(lambda: db.firings("done", "succeeded"))
        daemon.process.kill()
        wait_for(lambda: not db.value("SELECT alive FROM scheduler.daemons") and not blocked(db))

    db.put_sql("pending", "SELECT 1")
    db.fire("pending")
    # What a new key or index could trip over: rows that are equal, and the longest names.
    db.rows("SELECT scheduler.cancel('long'), scheduler_mq.scrape_metrics(); " * 2)
    longest = "".join(chr(0x1F300 + number) for number in range(200))
    db.put(longest, longest, {})
    db.rows("SELECT scheduler.freeze()")
