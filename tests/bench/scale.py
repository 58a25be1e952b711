"""Large tables: an idle daemon, the commands, bursts, and a full queue."""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from psycopg.conninfo import make_conninfo

from tests.bench.testbed import (
    INSERT,
    PLAIN,
    WORK,
    cpu_seconds,
    peak_megabytes,
    seconds,
    show,
)
from tests.support.command import COMMAND, command_env, scheduler
from tests.support.database import NEVER
from tests.support.tenants import new_role, put_tenant

HOURS = ["--since 1h", "--since 73h --until 72h", "--since 167h --until 166h"]
DAYS = ["--since 24h", "--since 96h --until 72h", "--since 167h --until 143h"]
PATTERNS = ["*", "job-7*", "*-777"]  # all jobs, a range of names, and one that no index finds
NARROWED = ["", "--failed", *PATTERNS]
# The target in seconds, and the command lines.
SEARCHES = {
    "`history` of an hour": (
        0.5,
        [f"history {only} {hour}" for only in NARROWED for hour in HOURS],
    ),
    "`history` of a day": (1, [f"history {only} {day}" for only in NARROWED for day in DAYS]),
    **{
        f"`{command} PATTERN`": (0.5, [f"{command} {pattern}" for pattern in PATTERNS])
        for command in ("history", "status", "check")
    },
}


def grow(db, jobs, firings, name=PLAIN, days=0, took="0"):
    """To `jobs` jobs, by `firings` more firings, one in 199 failed. Straight in, to be quick.

    They start evenly over the last `days`. `took` is the seconds of firing i of job n, in SQL.
    """
    db.rows(
        f"""WITH new AS (
               INSERT INTO scheduler.job
                   (name, tenant_id, schedule, action, payload, pending, next_at)
               SELECT {name}, scheduler.tenant_named_in({name}), %s, 'execute_sql', %s, false,
                      '2099-01-01Z'
               FROM generate_series((SELECT count(*) FROM scheduler.job), %s - 1) n RETURNING job)
           SELECT count(scheduler.keep_version(job, false)) FROM new""",
        *(NEVER, json.dumps({"statement": INSERT}), jobs),
    )
    db.rows(
        f"""INSERT INTO scheduler.finished (id, scheduled_for, started_at, ended_at, job_version,
                manual, job_name, tenant_id, action, daemon, status, error, detail)
           SELECT nextval('scheduler.firing_id'), at, at,
                  least(now(), at + ({took}) * interval '1 second'), 1, false, {name},
                  (SELECT id FROM scheduler.tenant WHERE name = split_part({name}, '/', 1)),
                  'execute_sql', '0123456789ab',
                  CASE WHEN i %% 199 = 0 THEN 'failed' ELSE 'succeeded' END,
                  CASE WHEN i %% 199 = 0 THEN '22012: division by zero' END, 'INSERT 0 1'
           FROM (SELECT i, i %% %s AS n, now() - %s * (1 - i::float8 / %s) * interval '1 day' AS at
                 FROM generate_series(1, %s) i) AS numbers""",
        *(jobs, days, firings, firings),
    )
    # What autovacuum and the checkpointer would have done over the weeks that this stands for.
    db.postgres.admin("VACUUM ANALYZE", database=db.name)
    db.postgres.admin("CHECKPOINT")


def large_tables(testbed):
    with testbed.database() as db:
        grow(db, testbed.jobs * 10, testbed.jobs * 500)
        _idle(testbed, db)
        _commands(testbed, db)
        grow(db, testbed.jobs * 100, testbed.jobs * 500)
        stored = f"with {testbed.jobs * 100:,} jobs and {testbed.jobs * 1000:,} firings stored"
        _idle_memory(testbed, db)
        for work in WORK:
            _beside_plain(testbed, db, work, stored)
    for work in ("statements", "notifications"):
        result = testbed.fresh_rate([WORK[work]], jobs=testbed.jobs * 10)
        _compare(work, f"in a burst of {testbed.jobs * 10:,}", result, testbed.baseline(work))


def _beside_plain(testbed, db, work, how):
    with (
        testbed.database() as plain,
        testbed.daemon(plain) as plain_daemon,
        testbed.daemon(db) as daemon,
    ):
        plain_rate, rate = testbed.in_turn(
            *(partial(testbed.burst, each, [WORK[work]]) for each in (plain, db))
        )
        result = rate, peak_megabytes(daemon)
        plain_result = plain_rate, peak_megabytes(plain_daemon)
    _compare(work, how, result, plain_result, target=0.85 if work == "queue messages" else 0.8)


def _compare(work, how, result, plain_result, target=0.8):
    (rate, memory), (plain_rate, plain_memory) = result, plain_result
    show(
        f"{work[0].upper()}{work[1:]} {how}",
        f"{rate:,.0f}/s: {rate / plain_rate:.0%}, in {memory:.0f} MB against {plain_memory:.0f}",
        f"{target:.0%}, same memory",
        rate >= target * plain_rate and memory <= 1.1 * plain_memory,
    )


def _idle_memory(testbed, db):
    with testbed.daemon(db) as daemon:
        time.sleep(10)
        memory = peak_megabytes(daemon)
    show(f"Idle with {testbed.jobs * 100:,} jobs", f"{memory:.0f} MB", "60 MB", memory <= 60)


def _idle(testbed, db):
    began = time.time()
    with testbed.daemon(db) as daemon:
        start_up = time.time() - began
        time.sleep(2)
        before = cpu_seconds(daemon)
        time.sleep(30)
        cpu, memory = (cpu_seconds(daemon) - before) / 30, peak_megabytes(daemon)
    show(
        f"Idle with {testbed.jobs * 10:,} jobs",
        f"{cpu:.2%} of a core, {memory:.0f} MB, start-up {start_up:.2f} s",
        "0.2%, 60 MB, 1 s",
        cpu <= 0.002 and memory <= 60 and start_up < 1,
    )


def _commands(testbed, db):
    stored = f"with {testbed.jobs * 10:,} jobs and {testbed.jobs * 500:,} firings"

    def timed(line, repeats=3, code=0):
        return seconds(lambda: scheduler(db, *line.split(), code=code), repeats)

    for line in ("status", "show job-7", "history", "history job-7", "history --failed"):
        took = timed(line)
        show(f"`{line}` {stored}", f"{took:.2f} s", "0.5 s", took < 0.5)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "jobs.toml")
        job = 'schedule = "{} {} 1 1 *"\naction = "execute_sql"\npayload.statement = "SELECT 1"\n'
        jobs = (f"[jobs.new-{n}]\n{job.format(n % 60, n % 23)}" for n in range(testbed.jobs))
        file.write_text("".join(jobs))
        took, again = timed(f"apply {file}", 1), timed(f"apply {file}", 1)
    show(f"`apply` of {testbed.jobs:,} jobs", f"{took:.2f} s; again {again:.2f} s", "3 s", took < 3)
    with testbed.daemon(db):
        others = [
            *("next @daily", "init", "add x @daily execute_sql statement=VACUUM"),
            *("edit x --timeout 1h", "pause x", "resume x", "fire job-7 --wait", "cancel x"),
            *("remove x", "freeze --wait", "thaw", "queue list", "receiver-key x"),
            "grant postgres read",
        ]
        times = {line.split()[0]: timed(line, 1) for line in others}
        slowest = max(times, key=times.get)
        figure = f"at most {times[slowest]:.2f} s (`{slowest}`)"
        show(", ".join(f"`{name}`" for name in times), figure)
        show(f"`check` {stored}", f"{timed('check', code=1):.2f} s")
        _export(db, testbed.jobs * 11)


def _export(db, jobs):
    # A process's peak includes its parent's at the fork, so a small one stands in between.
    measure = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    for words in (["export"], ["export", "*"]):
        began = time.time()
        command = [sys.executable, "-c", measure, *COMMAND, *words]
        memory = int(subprocess.check_output(command, env=command_env(db))) / 1024
        figure = f"{time.time() - began:.2f} s in {memory:.0f} MB"
        show(f"`{shlex.join(words)}` of {jobs:,} jobs", figure, "100 MB", memory < 100)


def searches(testbed):
    """Periods and patterns, before and after the first member makes barriers of the views."""
    jobs, firings = testbed.jobs * 10, testbed.jobs * 500
    with testbed.database() as db:
        put_tenant(db, "t", {})
        name = "CASE WHEN n / 100 = 7 THEN 't/' ELSE '' END || 'job-' || n"
        two_hours_now_and_then = "CASE WHEN i %% 997 = 0 THEN 7200 ELSE 0.02 END"
        grow(db, jobs, firings, name, days=7, took=two_hours_now_and_then)
        stored = f"with {jobs:,} jobs and {firings:,} firings"
        _searches(db.url, stored)
        member = make_conninfo(db.url, user=new_role(db, "member", "read", tenant="t"))
        _searches(db.url, f"{stored}, once there is a member")
        _searches(member, f"{stored}, as that member")


def _searches(url, how):
    def exit_code(line):
        return 2 if line.startswith("check") else 0  # no daemon is alive

    for what, (target, lines) in SEARCHES.items():
        times = {
            line: seconds(partial(scheduler, url, *line.split(), code=exit_code(line)), 3)
            for line in lines
        }
        slowest = max(times, key=times.get)
        figure = f"at most {times[slowest]:.2f} s (`{slowest}`)"
        show(f"{what} {how}", figure, f"{target:g} s", times[slowest] < target)


def full_queue(testbed):
    waiting, held = testbed.jobs * 100, testbed.jobs * 10
    with testbed.database() as db:
        _send(db, "bench", waiting)
        for size, rounds in ((1, 2000), (100, waiting // 1000)):
            rate = _consume(db, "bench", size, rounds)
            show(f"Queue of {waiting:,}: `read` and `ack`, {size} at a time", f"{rate:,.0f}/s")
        took = seconds(lambda: db.rows("SELECT scheduler_mq.scrape_metrics()"))
        show(f"Queue of {waiting:,}: `scrape_metrics`", f"{took:.2f} s")

        db.rows("VACUUM scheduler_mq.message")  # or what was consumed would slow the plain rate
        db.rows("SELECT scheduler_mq.create_queue('held')")
        _send(db, "held", held)
        db.rows("SELECT count(*) FROM scheduler_mq.read('held', '1 day', %s)", held)
        _behind_held(testbed, db, f"{held:,} unacknowledged messages, just read")
        db.rows("VACUUM scheduler_mq.message")  # as autovacuum does within a minute
        _behind_held(testbed, db, f"{held:,} unacknowledged messages, after a vacuum")


def _behind_held(testbed, db, what):
    # About a second each, so that a brief vacuum or checkpoint has less effect on the median.
    for size, rounds in ((1, 2000), (100, 400)):
        for queue in ("bench", "held"):
            _send(db, queue, size * rounds * testbed.repeats)
        plain, behind = testbed.in_turn(
            partial(_consume, db, "bench", size, rounds),
            partial(_consume, db, "held", size, rounds),
        )
        show(
            f"`read` and `ack`, {size} at a time, behind {what}",
            f"{behind:,.0f}/s: {behind / plain:.0%}",
            "80%",
            behind >= 0.8 * plain,
        )


def _send(db, queue, messages):
    send = "SELECT count(scheduler_mq.send(%s, 't', n::text)) FROM generate_series(1, %s) n"
    db.rows(send, queue, messages)


def _consume(db, queue, size, rounds):
    """Messages per second of one consumer, which commits after each read and each batch of acks."""
    read = "SELECT array_agg(id) FROM scheduler_mq.read(%s, '1 minute', %s)"
    ack = "SELECT bool_and(scheduler_mq.ack(%s, id)) FROM unnest(%s::bigint[]) id"
    began = time.time()
    for _ in range(rounds):
        assert db.value(ack, queue, db.value(read, queue, size))
    return size * rounds / (time.time() - began)
