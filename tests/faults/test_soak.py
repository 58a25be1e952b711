"""A short soak, and proof that its audit can fail."""

import re
import subprocess
import sys

import pytest

from tests.faults.audit import Record, attribute, audit, crowded
from tests.faults.chaos import FAULTS
from tests.support.servers import ROOT


def soak(options):
    """Its exit code, and the figures of its last line."""
    command = [sys.executable, "-m", "tests.faults.soak", *options.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    print(done.stdout, done.stderr)
    figures = re.findall(r"([\d,]+) ([a-z ]+)", done.stdout.splitlines()[-1])
    return done.returncode, {name: int(number.replace(",", "")) for number, name in figures}


def test_one_fault_of_each_kind():
    # A loaded machine may be slow to recover, and speed is not under test here.
    code, found = soak(f"--duration 20 --firings 2000 --faults {len(FAULTS)} --recovery 20")
    assert code == 0
    assert found["firings"] >= 2000 and found["faults"] == len(FAULTS)


def test_a_broken_claim_fails_the_audit():
    code, found = soak("--duration 3 --firings 20 --faults 0 --break-claim")
    assert code == 1 and found["doubled"] > 0


def history(*statuses):
    """Firing n is for second n."""
    return [Record(n, status, n, n) for n, status in enumerate(statuses, 1)]


CAUGHT_UP = [Record(1, "failed", 1, 1), Record(2, "failed", 5, 2)]


@pytest.mark.parametrize(
    ("records", "effects", "outages", "last", "found"),
    [
        (history("succeeded", "failed", "skipped", "unknown", "unknown"), {1: 1, 4: 1}, [], 5, []),
        (history("succeeded"), {1: 2}, [], 1, ["doubled"]),
        (history("unknown"), {1: 2}, [], 1, ["doubled"]),
        ([*history("failed"), Record(2, "failed", 1, 1)], {}, [], 1, ["doubled"]),
        ([*history("failed"), Record(2, "failed", 1, 1, manual=True)], {}, [], 1, []),
        (history("succeeded"), {}, [], 1, ["false"]),
        (history("failed", "skipped"), {1: 1, 2: 1}, [], 2, ["false", "false"]),
        (history("failed"), {7: 1}, [], 1, ["false"]),
        (history("running"), {}, [], 1, ["left running"]),
        (CAUGHT_UP, {}, [(2, 4)], 5, []),
        (CAUGHT_UP, {}, [(2, 3)], 5, ["unexplained gap"]),
        ([*history("failed"), Record(2, "failed", 5, 5)], {}, [(0, 9)], 5, ["unexplained gap"]),
        (history("failed"), {}, [(0, 9)], 2, ["unexplained gap"]),
        ([], {}, [], 1, ["unexplained gap"]),
    ],
)
def test_the_audit_knows_each_broken_promise(records, effects, outages, last, found):
    assert [kind for kind, _ in audit(records, effects, outages, (1, last))] == found


def test_the_audit_finds_a_turn_beyond_the_limit():
    turns = [(1, 4), (2, 7), (5, 9), (6, 8), (10, 11)]
    assert (list(crowded(turns, 2)), list(crowded(turns, 3))) == ([(6, 8)], [])


@pytest.mark.parametrize(
    ("statuses", "stamps", "effects"),
    [
        (["succeeded", "skipped", "succeeded"], [2, 9], {1: 1, 3: 1}),
        (["succeeded", "skipped"], [1, 2], {1: 2}),
        (["succeeded", "failed"], [2], {2: 1}),
        (["unknown", "succeeded"], [2, 2], {1: 1, 2: 1}),
        (["unknown", "succeeded"], [1, 2, 2], {1: 1, 2: 2}),
        (["succeeded"], [0], {None: 1}),
    ],
)
def test_a_stamped_effect_belongs_to_the_firing_at_work(statuses, stamps, effects):
    assert +attribute(history(*statuses), stamps) == effects
