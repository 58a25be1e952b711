"""Three daemons under random faults; then every record is audited against its effects."""

import argparse
import os
import sys
import time
from collections import Counter
from contextlib import suppress
from math import ceil
from pathlib import Path
from random import Random
from statistics import median

import psycopg

from tests.faults.chaos import Chaos
from tests.faults.excuses import Excuses
from tests.faults.installation import Installation
from tests.faults.verdict import Span, Verdict
from tests.support.servers import wait_for

# The first claims move no job on, so the same occurrence is claimed again.
BROKEN_CLAIM = """
import itertools
plan, turns = scheduler.plan, itertools.count()
def broken(group, now):
    planned = plan(group, now)
    if planned.get("occurrence") and next(turns) < 20:
        planned["next_at"] = planned["occurrence"]
    return planned
scheduler.plan = broken
"""
_SURPLUS = 1.05  # of jobs, to make up for the occurrences that outages cost
_BETWEEN_STEPS, _BETWEEN_PROGRESS_LINES = 0.3, 30
_LONGEST_SETTLING = 60


def parse(arguments):
    parser = argparse.ArgumentParser(
        "python -m tests.faults.soak",
        description=__doc__,
        epilog="It runs until duration, firings and faults are all reached. Exit 1 if the audit "
        "finds anything, or if they are not reached in twice the duration plus a minute.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--duration", type=float, default=600, help="seconds")
    add("--firings", type=int, default=300_000, help="sets the number of jobs too")
    add("--faults", type=int, default=100, help="in volleys, spread over the duration")
    add("--volley", type=int, default=10, help="faults that strike one after another")
    add("--quiet", type=float, default=15, help="the fewest seconds with no fault after a volley")
    add("--seed", type=int, default=1, help="chooses the faults, their order and their lengths")
    add("--silence", type=float, default=3, help="seconds, in place of the daemon's 15")
    add("--recovery", type=float, default=2, help="seconds after a fault that still explain a gap")
    add("--break-claim", action="store_true", help="to see the audit fail")
    options = parser.parse_args(arguments)
    if options.duration <= 0:
        parser.error("--duration must be more than 0")
    if options.volley <= 0:
        parser.error("--volley must be more than 0")
    return options


def usage(pid):
    """Megabytes resident, threads and sockets."""
    status = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    sockets = 0
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            sockets += os.readlink(descriptor).startswith("socket:")
    return int(status["VmRSS"].split()[0]) / 1024, int(status["Threads"]), sockets


class Soak:
    def __init__(self, site, options):
        self.site, self.options = site, options
        self.excuses = Excuses(options.silence, options.recovery)
        self.chaos = Chaos(site, Random(options.seed), self.excuses)
        self.faults, self.samples, self.fired = Counter(), [], []

    def run(self):
        """Returns whether it reached its targets."""
        options = self.options
        self.first = ceil(self.site.postgres.now()) + 1
        self.began = self.told = time.monotonic()
        self.deadline = self.began + options.duration * 2 + 60
        while (left := options.faults - self.faults.total()) and time.monotonic() < self.deadline:
            for _ in range(min(left, options.volley)):
                self.faults[self.chaos.strike()] += 1
                self._fire_by_hand()
                self._watch(_BETWEEN_STEPS)
            next_volley = self.began + options.duration * self.faults.total() / options.faults
            self._watch(max(options.quiet, next_volley - time.monotonic()))
        self._watch(self.began + options.duration - time.monotonic())
        while True:
            # Noted first: counting millions of records takes the daemons' processor.
            self.last = int(self.site.postgres.now())
            fired = self.site.db.value("SELECT count(*) FROM scheduler.firings")
            if fired >= options.firings or time.monotonic() > self.deadline:
                return fired >= options.firings and not left
            self._watch(1 + (options.firings - fired) / len(self.site.jobs) * _SURPLUS)

    def settle(self):
        """Let jobs catch up, alerts tell and records close. The audit reports what does not."""
        db = self.site.db
        self.last_id = db.value("SELECT stamp()")
        self._wait_for_none(
            "SELECT true FROM scheduler.job_status WHERE next_at <= to_timestamp(%s)", self.last
        )
        self._wait_for_none("SELECT true FROM scheduler.running WHERE id <= %s", self.last_id)
        self._wait_for_none(
            "SELECT true FROM (SELECT noted_at FROM scheduler.alert_outcome UNION ALL"
            " SELECT since FROM scheduler.alert_changes) AS untold WHERE noted_at <= %s",
            db.value("SELECT now()"),
        )
        db.rows("SELECT scheduler.freeze()")
        self._wait_for_none(
            "SELECT true FROM scheduler.overview WHERE running > 0"
            " UNION SELECT true FROM scheduler.fire_requests"
        )
        for daemon in self.site.daemons:
            wait_for(lambda daemon=daemon: db.has_daemon(daemon))
            assert daemon.stop() == 0, daemon.log[-5000:]

    def judge(self):
        """Print the report, and return how many promises were broken."""
        verdict = Verdict(self.site, self.excuses, Span(self.first, self.last), self.last_id)
        verdict.reach(self.fired)
        verdict.print_tables()
        print("\nfaults:", ", ".join(f"{n} {name}" for name, n in sorted(self.faults.items())))
        self._print_usage()
        print(
            f"\nseed {self.options.seed}, {len(self.site.jobs):,} jobs:",
            f"{verdict.total.total():,} firings, {self.faults.total()} faults:",
            verdict.findings(),
        )
        return verdict.broken.total()

    def _fire_by_hand(self):
        try:
            self.fired.append(self.site.db.fire("notification.0"))
        except psycopg.OperationalError as error:
            # No fault ends this session. The audit tells if the server crashed, so go on to it.
            print(f"the soak lost its own session: {error}", file=sys.stderr)
            wait_for(self.site.postgres.ready, _LONGEST_SETTLING)

    def _watch(self, seconds):
        until = time.monotonic() + seconds
        while (now := time.monotonic()) < until:
            self._sample()
            if now - self.told > _BETWEEN_PROGRESS_LINES:
                self.told = now
                print(f"{now - self.began:.0f} s: {self.faults.total()} faults", file=sys.stderr)
            time.sleep(_BETWEEN_STEPS)

    def _wait_for_none(self, query, *params):
        with suppress(AssertionError):
            wait_for(lambda: not self.site.db.value(f"{query} LIMIT 1", *params), _LONGEST_SETTLING)

    def _sample(self):
        for daemon in self.site.daemons:
            assert daemon.process.poll() is None, daemon.log[-5000:]
        self.samples.append([usage(daemon.process.pid) for daemon in self.site.daemons])

    def _print_usage(self):
        print("\nmedian/most in each fifth of the run; daemon 1 is one process throughout")
        size = len(self.samples)
        fifths = [self.samples[size * n // 5 : ceil(size * (n + 1) / 5)] for n in range(5)]
        for index, measure in enumerate(("memory, MB", "threads", "sockets")):
            for daemon in range(3):
                parts = [[sample[daemon][index] for sample in fifth] for fifth in fifths]
                cells = [f"{median(part):.0f}/{max(part):.0f}".rjust(8) for part in parts]
                print(f"{measure:11} daemon {daemon + 1}", *cells)


def main(arguments=None):
    options = parse(arguments)
    with Installation(options.silence, BROKEN_CLAIM if options.break_claim else "") as site:
        site.start(ceil(options.firings / options.duration * _SURPLUS))  # each is due every second
        soak, began = Soak(site, options), time.monotonic()
        reached = soak.run()
        print(
            f"ran for {time.monotonic() - began:.0f} s" + ", short of its targets" * (not reached)
        )
        soak.settle()
        return int(bool(soak.judge()) or not reached)


if __name__ == "__main__":
    sys.exit(main())
