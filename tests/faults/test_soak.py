"""A short soak, and proof that its audit can fail."""

import re
import subprocess
import sys

import pytest

from tests.faults.alert_audit import Reports, too_soon
from tests.faults.audit import (
    Record,
    attribute,
    audit_effects,
    audit_occurrences,
    crowded,
    trespasses,
)
from tests.faults.chaos import FAULTS
from tests.faults.excuses import Excuses, Outage
from tests.faults.workload import jobs_of
from tests.support.servers import ROOT


def soak(options):
    """Its exit code, the figures of its last line, and its whole report."""
    command = [sys.executable, "-m", "tests.faults.soak", *options.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    print(done.stdout, done.stderr)
    figures = re.findall(r"([\d,]+) ([a-z ]+)", done.stdout.splitlines()[-1])
    found = {name: int(number.replace(",", "")) for number, name in figures}
    return done.returncode, found, done.stdout


def test_one_fault_of_each_kind():
    # A loaded machine may be slow to recover, and speed is not under test here.
    faults = f"--faults {len(FAULTS)} --volley {len(FAULTS)} --quiet 1 --recovery 20"
    code, found, text = soak(f"--duration 20 --firings 2000 {faults}")
    assert code == 0
    assert found["firings"] >= 2000 and found["faults"] == len(FAULTS)
    # An audit of nothing would pass too.
    for action in ("statement", "queue", "stream", "notification", "request", "alert"):
        assert re.search(rf"^tenant/{action} +[1-9]", text, re.MULTILINE), action
    assert re.search(r"^narrow-alert.0: [1-9][\d,]* spells told", text, re.MULTILINE)


def test_a_broken_claim_fails_the_audit():
    code, found, _ = soak("--duration 3 --firings 20 --faults 0 --break-claim")
    assert code == 1 and found["doubled"] > 0


def history(*statuses):
    """Firing n is for second n."""
    return [Record(n, status, n, n) for n, status in enumerate(statuses, 1)]


CAUGHT_UP = [Record(1, "failed", 1, 1), Record(2, "failed", 5, 2)]


@pytest.mark.parametrize(
    ("records", "effects", "excused", "last", "found"),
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
        (CAUGHT_UP, {}, [2, 3, 4], 5, []),
        (CAUGHT_UP, {}, [2, 3], 5, ["unexplained gap"]),
        ([*history("failed"), Record(2, "failed", 5, 5)], {}, range(9), 5, ["unexplained gap"]),
        (history("failed"), {}, range(9), 2, ["unexplained gap"]),
        ([], {}, [], 1, ["unexplained gap"]),
    ],
)
def test_the_audit_knows_each_broken_promise(records, effects, excused, last, found):
    broken = [*audit_effects(records, effects), *audit_occurrences(records, excused, (1, last))]
    assert [kind for kind, _ in broken] == found


def test_a_fault_excuses_only_the_jobs_that_it_holds_up():
    excuses = Excuses(silence=3, recovery=1)
    excuses.silenced += [10.1, 30.1]
    excuses.outages.append(Outage(12.1, 13.1))
    excuses.nats_outages.append(Outage(20.1, 20.5))
    assert excuses.seconds() == {12, 13, 14}
    assert excuses.seconds(uses_nats=True) == {12, 13, 14, 20, 21}
    assert excuses.seconds(needs_a_place=True) == {*range(10, 18), *range(30, 35)}


JOBS = {job.name: job for job in jobs_of(1)}


@pytest.mark.parametrize(
    ("name", "effects", "acted_as", "found"),
    [
        ("red/notification.0", {1: 1}, {"red"}, 0),
        ("red/notification.0", {1: 1}, {"red", "blue", None}, 2),
        ("red/no-subject.0", {}, set(), 0),
        ("red/no-subject.0", {1: 1}, {"red"}, 1),
    ],
)
def test_the_audit_finds_a_tenant_beyond_its_bounds(name, effects, acted_as, found):
    assert len(list(trespasses(JOBS[name], effects, acted_as, "red"))) == found


def report(job_name, changes):
    listed = [
        {"job_name": job_name, "firing_id": firing_id, "status": status}
        for firing_id, status in changes.items()
    ]
    return {"troubled": listed, "recovered": [], "more": 0}


TROUBLE, RECOVERY = {2: "failed"}, {4: "succeeded"}


@pytest.mark.parametrize(
    ("name", "reports", "found"),
    [
        ("red/queue.0", [TROUBLE, RECOVERY], []),
        ("red/queue.0", [{2: "unknown"}, RECOVERY], []),
        ("red/queue.0", [None, RECOVERY], []),
        ("red/queue.0", [RECOVERY, None], ["nothing tells"]),
        ("red/queue.0", [], ["nothing tells"]),
        ("red/queue.0", [TROUBLE], ["nothing tells"]),
        ("red/queue.0", [TROUBLE, TROUBLE, RECOVERY], ["repeats"]),
        ("red/queue.0", [{2: "skipped"}, RECOVERY], ["status is failed"]),
        ("red/queue.0", [TROUBLE, RECOVERY, {9: "unknown"}], ["status is None"]),
        ("blue/queue.0", [], []),
        ("blue/queue.0", [TROUBLE], ["does not watch"]),
        ("red/alert.0", [TROUBLE], ["does not watch"]),
    ],
)
def test_the_audit_finds_what_an_alert_got_wrong(name, reports, found):
    """None stands for a report that was lost."""
    numbered = dict(enumerate(reports, 10))
    firings = [Record(n, "unknown", n, n) for n in numbered]
    bodies = {n: report(name, changes) for n, changes in numbered.items() if changes}
    records = history("succeeded", "failed", "skipped", "succeeded", "succeeded")
    texts = Reports(JOBS["red/alert.0"], firings, bodies).audit(JOBS[name], records, last_id=5)
    for words, text in zip(found, texts, strict=True):
        assert words in text


def test_the_audit_finds_an_alert_that_fires_too_often():
    firings = history("succeeded", "failed")
    assert (len(list(too_soon(firings, 2))), len(list(too_soon(firings, 1)))) == (1, 0)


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
