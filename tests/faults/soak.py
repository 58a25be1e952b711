"""Three daemons under random faults; then every record is audited against its effects."""

import argparse
import os
import sys
import time
from collections import Counter
from contextlib import suppress
from math import ceil, inf
from pathlib import Path
from random import Random
from statistics import median

from tests.faults.audit import KINDS, audit, crowded
from tests.faults.chaos import Chaos
from tests.faults.installation import GROUP_LIMIT, Installation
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
    add("--faults", type=int, default=100, help="spread over the duration")
    add("--seed", type=int, default=1, help="chooses the faults, their order and their lengths")
    add("--silence", type=float, default=3, help="seconds, in place of the daemon's 15")
    add("--recovery", type=float, default=2, help="seconds after a fault that still explain a gap")
    add("--break-claim", action="store_true", help="to see the audit fail")
    options = parser.parse_args(arguments)
    if options.duration <= 0:
        parser.error("--duration must be more than 0")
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
        self.chaos = Chaos(site, Random(options.seed))
        self.faults, self.samples, self.fired = Counter(), [], []

    def run(self):
        """Returns whether it reached its targets."""
        site, options = self.site, self.options
        self.first = ceil(site.postgres.now()) + 1
        began = told = time.monotonic()
        while (elapsed := time.monotonic() - began) < options.duration * 2 + 60:
            self._sample()
            faults = self.faults.total()
            if faults < min(options.faults, options.faults * elapsed / options.duration):
                self.faults[self.chaos.strike()] += 1
                self.fired.append(site.db.fire("notification.0"))
            elif elapsed >= options.duration and self._firings() >= options.firings:
                return True
            time.sleep(0.3)
            if time.monotonic() - told > 30:
                told = time.monotonic()
                print(f"{elapsed:.0f} s: {faults} faults", file=sys.stderr)
        return False

    def settle(self):
        """Let every job catch up and every record close. Whatever does not, the audit reports."""
        db, self.last = self.site.db, int(self.site.postgres.now())
        behind = "SELECT true FROM scheduler.job_status WHERE next_at <= to_timestamp(%s) LIMIT 1"
        busy = (
            "SELECT true FROM scheduler.overview WHERE running > 0"
            " UNION SELECT true FROM scheduler.fire_requests"
        )
        with suppress(AssertionError):
            wait_for(lambda: not db.value(behind, self.last), 60)
        db.rows("SELECT scheduler.freeze()")
        with suppress(AssertionError):
            wait_for(lambda: not db.value(busy), 60)
        for daemon in self.site.daemons:
            wait_for(lambda daemon=daemon: db.has_daemon(daemon))
            assert daemon.stop() == 0, daemon.log[-5000:]

    def judge(self):
        """Print the report, and return how many promises were broken."""
        # An occurrence is missed if it is still unclaimed when the next one comes, a second later.
        outages = [(a - 1.5, b + self.options.recovery) for a, b in self.chaos.outages]
        statuses, broken, unfired = {}, Counter(), set(self.fired)
        for name, records, effects in self.site.evidence():
            statuses.setdefault(name.partition(".")[0], Counter()).update(r.status for r in records)
            unfired -= {record.id for record in records}
            # A dead daemon keeps its places for a while, and so holds up the whole group.
            excuses = [(-inf, inf)] if name.startswith("grouped.") else outages
            for kind, text in audit(records, effects, excuses, (self.first, self.last)):
                broken[kind] += 1
                if broken[kind] <= 10:
                    print(f"{kind}: {name}: {text}")
        broken["false"] += len(unfired)
        turns = self.site.db.rows("SELECT began, ended FROM turn")
        broken["crowded"] = len(list(crowded(turns, GROUP_LIMIT)))
        beside_another = len(list(crowded(turns, GROUP_LIMIT - 1)))
        print(f"{len(turns):,} turns in a group of {GROUP_LIMIT}; {beside_another:,} filled it")
        broken["deadlock"] = self.site.server_errors("deadlock detected")

        columns = ("succeeded", "failed", "skipped", "unknown")
        total = sum(statuses.values(), Counter())
        print(f"\n{'jobs':14}", *(f"{column:>10}" for column in columns))
        for kind, counts in (statuses | {"all": total}).items():
            print(f"{kind:14}", *(f"{counts[column]:10,}" for column in columns))
        print("\nfaults:", ", ".join(f"{n} {name}" for name, n in sorted(self.faults.items())))
        self._print_usage()
        print(
            f"\nseed {self.options.seed}, {len(self.site.jobs):,} jobs: {total.total():,} firings,",
            f"{self.faults.total()} faults:",
            ", ".join(f"{broken[kind]} {kind}" for kind in KINDS),
        )
        return broken.total()

    def _firings(self):
        return self.site.db.value("SELECT count(*) FROM scheduler.firings")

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
        # Each job is due every second. The surplus makes up for the occurrences that outages cost.
        site.start(ceil(options.firings / options.duration * 1.3))
        soak, began = Soak(site, options), time.monotonic()
        reached = soak.run()
        print(
            f"ran for {time.monotonic() - began:.0f} s" + ", short of its targets" * (not reached)
        )
        soak.settle()
        return int(bool(soak.judge()) or not reached)


if __name__ == "__main__":
    sys.exit(main())
