"""Many jobs due at one instant."""

import random
import subprocess
import sys
import tempfile
import zoneinfo
from datetime import datetime

from tests.bench import noop, peers
from tests.bench.testbed import WORK, last_release, seconds, show
from tests.support.command import build_single


def against_peers(testbed):
    cron = {mode: peers.pg_cron_rate(testbed, mode) for mode in (False, True)}
    show(
        "pg_cron, statements", f"{cron[False]:,.0f}/s; with background workers {cron[True]:,.0f}/s"
    )
    inserting = peers.apscheduler_rate(testbed, peers.insert)
    publishing = peers.apscheduler_rate(testbed, peers.publish)
    show("APScheduler", f"{inserting:,.0f} statements/s, {publishing:,.0f} notifications/s")
    publishes, requests = peers.bare_nats_rates(testbed)
    show("Limit: pgbench, 32 clients", f"{peers.pgbench_rate(testbed):,.0f}/s")
    show("Limit: bare nats-py", f"{publishes:,.0f} publishes/s, {requests:,.0f} requests/s")

    rate, best = testbed.baseline("statements")[0], max(cron.values())
    show(
        f"{testbed.jobs:,} statements",
        f"{rate:,.0f}/s: {rate / best:.1f} x pg_cron, {rate / inserting:.1f} x APScheduler",
        "25 x and 7 x",
        rate >= 25 * best and rate >= 7 * inserting,
    )
    for work, times in zip(list(WORK)[1:], (35, 35, 21, 21), strict=True):
        rate = testbed.baseline(work)[0]
        figure = f"{rate:,.0f}/s: {rate / publishing:.1f} x APScheduler"
        show(f"{testbed.jobs:,} {work}", figure, f"{times} x", rate >= times * publishing)


def against_release(testbed):
    with last_release() as release:
        for work, kind in WORK.items():
            before, rate = testbed.against(release, kind)
            share = rate / before
            figure = f"{rate:,.0f}/s: {share:.0%} of the last release"
            show(f"{testbed.jobs:,} {work}", figure, "95%", share >= 0.95)


def all_different(instant, jobs):
    """Schedules that agree on `instant` alone, in every zone that both sides know."""
    zones = sorted(z for z in zoneinfo.available_timezones() if z.startswith(("A", "E", "P")))
    chance, schedules = random.Random(1), set()
    while len(schedules) < jobs:
        zone = chance.choice(zones)
        at = datetime.fromtimestamp(instant, zoneinfo.ZoneInfo(zone))
        hours, days = f"{at.hour},{chance.randrange(24)}", f"{at.day},{chance.randint(1, 28)}"
        schedules.add((f"{at.second} {at.minute} {hours} {days} * *", zone))
    return sorted(schedules)


def variety(testbed):
    """What is easy to leave slow."""

    def row(what, kinds, **options):
        rate, memory = testbed.fresh_rate(kinds, **options)
        show(what, f"{rate:,.0f}/s in {memory:.0f} MB")

    statement, notification = WORK["statements"], WORK["notifications"]
    rate, memory = testbed.fresh_rate([notification], schedules=all_different)
    share = rate / testbed.baseline("notifications")[0]
    figure = f"{rate:,.0f}/s in {memory:.0f} MB: {share:.0%} of the plain rate"
    show("Notifications, all schedules and zones different", figure, "70%", share >= 0.7)
    row("All five kinds mixed", list(WORK.values()))
    for work in ("notifications", "queue messages"):
        action, payload = WORK[work]
        large = payload | {"body": random.Random(1).randbytes(50_000).hex()}
        row(f"{testbed.jobs // 10:,} {work} of 100 KB", [(action, large)], jobs=testbed.jobs // 10)
    row("Failing statements", [("execute_sql", {"statement": "SELECT 1/0"})], status="failed")
    own = {"SCHEDULER_HANDLERS": noop.__file__}
    row("A user's handler that does nothing", [(noop.ACTION, {})], env=own, effects=False)
    row("Statements, two daemons", [statement], daemons=2)
    row("Notifications, two daemons", [notification], daemons=2)


def single_file(testbed):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-I", "-S", build_single(f"{folder}/scheduler.pyz")]
        took = seconds(lambda: subprocess.check_output([*command, "next", "@daily"]))
        show("Single file: `next`", f"{took:.2f} s", "0.3 s", took < 0.3)
        for work, kind in WORK.items():
            rate = testbed.fresh_rate([kind], env={"command": [*command, "run"]})[0]
            share = rate / testbed.baseline(work)[0]
            show(f"Single file: {work}", f"{rate:,.0f}/s: {share:.0%}", "80%", share >= 0.8)
