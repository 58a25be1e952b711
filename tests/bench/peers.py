"""pg_cron and APScheduler on the same servers, and the limits: pgbench and bare nats-py."""

import asyncio
import json
import multiprocessing
import re
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from statistics import median

import nats
import psycopg

from tests.bench.sink import SUBJECT
from tests.bench.testbed import BODY, INSERT, sleep_until
from tests.support.servers import wait_for


@contextmanager
def pg_cron(db, background):
    """Puts pg_cron into the database. The server is restarted, as pg_cron requires."""
    server, before = db.postgres, db.postgres.settings
    db.close()
    server.stop()
    server.settings = before | {
        "shared_preload_libraries": "pg_cron",
        "cron.database_name": db.name,
        "cron.host": "127.0.0.1",
        "cron.max_running_jobs": 32,
        "cron.use_background_workers": "on" if background else "off",
    }
    server.start()
    grant = f"CREATE EXTENSION pg_cron; GRANT USAGE ON SCHEMA cron TO {db.name}"
    server.admin(grant, database=db.name)
    yield
    db.close()
    server.stop()
    server.settings = before
    server.start()


def pg_cron_rate(testbed, background):
    """Its jobs fire at the top of a minute. Any that it drops are left out of its count."""
    rates = []
    with testbed.database() as db, pg_cron(db, background):
        for _ in range(testbed.repeats):
            testbed.reset(db)
            due = int(time.time() + 3 + testbed.jobs / 3000) // 60 * 60 + 60
            schedule = f"{datetime.fromtimestamp(due, UTC):%M %H} * * *"
            put = "SELECT count(cron.schedule('job-' || n, %s, %s)) FROM generate_series(1, %s) n"
            db.rows(put, schedule, INSERT, testbed.jobs)
            assert time.time() < due
            sleep_until(due + 1)
            rates.append(_rate_when_quiet(testbed, db, due))
    return median(rates)


def _rate_when_quiet(testbed, db, due):
    count, last = 0, due
    while count < testbed.jobs and time.time() < last + 10:
        time.sleep(1)
        count, last = testbed.effects(db)
    return count / (last - due)


_worker = threading.local()
_shared = {}


def insert():
    if not hasattr(_worker, "conn"):
        _worker.conn = psycopg.connect(_shared["url"], autocommit=True)
    _worker.conn.execute(INSERT)


def publish():
    message = _shared["client"].publish(SUBJECT, json.dumps(BODY).encode())
    asyncio.run_coroutine_threadsafe(message, _shared["loop"]).result()


def _apscheduler(url, nats_url, action, jobs, pipe):
    from apscheduler.executors.pool import ThreadPoolExecutor
    from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
    from apscheduler.schedulers.background import BackgroundScheduler

    loop = asyncio.new_event_loop()
    _shared.update(url=url, loop=loop, client=loop.run_until_complete(nats.connect(nats_url)))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    scheduler = BackgroundScheduler(
        jobstores={"default": SQLAlchemyJobStore(url.replace("://", "+psycopg://"))},
        executors={"default": ThreadPoolExecutor(32)},
        job_defaults={"misfire_grace_time": 3600},
        timezone=UTC,
    )
    scheduler.start(paused=True)
    # Every job is overdue by the time it resumes, so that moment is their due instant.
    overdue = datetime.now(UTC)
    for _ in range(jobs):
        scheduler.add_job(action, "cron", hour=(overdue.hour + 12) % 24, next_run_time=overdue)
    pipe.send(time.time())
    scheduler.resume()
    time.sleep(3600)


def apscheduler_rate(testbed, action):
    rates = []
    for _ in range(testbed.repeats):
        with testbed.database() as db:
            testbed.reset(db)
            ours, theirs = multiprocessing.Pipe()
            args = db.url, testbed.nats.url, action, testbed.jobs, theirs
            process = multiprocessing.get_context("spawn").Process(target=_apscheduler, args=args)
            process.start()
            try:
                assert ours.poll(600)
                rates.append(_rate_when_quiet(testbed, db, ours.recv()))
            finally:
                process.kill()
                process.join()
    return median(rates)


def pgbench_rate(testbed):
    script = testbed.postgres.dir / "insert.sql"
    script.write_text(INSERT)
    with testbed.database() as db:
        output = testbed.postgres.run("pgbench", "-n", "-c32", "-j2", "-T3", "-f", script, db.url)
    return float(re.search(r"tps = ([\d.]+)", output)[1])


def bare_nats_rates(testbed):
    """Publishes, then requests, per second."""

    async def measure():
        client, body = await nats.connect(testbed.nats.url), json.dumps(BODY).encode()
        testbed.sink.reset()
        began = time.time()
        for _ in range(testbed.jobs):
            await client.publish(SUBJECT, body)
        await asyncio.to_thread(wait_for, lambda: testbed.sink.effects()[0] == testbed.jobs)
        publishes = testbed.jobs / (testbed.sink.effects()[1] - began)
        began = time.time()
        await asyncio.gather(*(client.request(SUBJECT, body, 30) for _ in range(testbed.jobs)))
        requests = testbed.jobs / (time.time() - began)
        await client.close()
        return publishes, requests

    return asyncio.run(measure())
