"""Judging one job's records against the effects that were counted without them."""

from bisect import bisect_right
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

# What each status promises about the number of effects.
PROMISED = {"succeeded": {1}, "failed": {0}, "skipped": {0}, "unknown": {0, 1}}
KINDS = (
    "doubled",
    "false",
    "left running",
    "unexplained gap",
    "deadlock",
    "crowded",
    "trespass",
    "misreported",
)


class Record(NamedTuple):
    """Instants are seconds. `due_since` is the first occurrence that this firing stands for."""

    id: int
    status: str
    occurrence: float
    due_since: float
    manual: bool = False
    began: bool = True  # whether its action may have started


def attribute(records, stamps):
    """Effects per firing id, for effects that cannot name their firing.

    Each is stamped with the highest id handed out when it happened. A job has one firing at work at
    a time, so that is the latest one not skipped. Only an `unknown` firing may take effect late,
    while the next one is at work.
    """
    started = sorted(record for record in records if record.status != "skipped")
    ids, effects = [None, *(record.id for record in started)], Counter()
    for stamp in stamps:
        effects[ids[bisect_right(started, stamp, key=lambda record: record.id)]] += 1
    for earlier, later in pairwise(started):
        surplus = effects[later.id] > max(PROMISED.get(later.status, {1}))
        if surplus and earlier.status == "unknown" and not effects[earlier.id]:
            effects.update({earlier.id: 1, later.id: -1})
    return effects


def crowded(turns, limit):
    """The turns, each (began, ended), that began while `limit` others were at work."""
    at_work = []
    for began, ended in sorted(turns):
        at_work = [other for other in at_work if other > began]
        if len(at_work) >= limit:
            yield began, ended
        at_work.append(ended)


def trespasses(job, effects, acted_as, own):
    """Yields a text for each way in which a job had more power than it was given.

    `acted_as` holds each role or tenant that its effects were made as, and `own` is the right one.
    """
    if job.kind.forbidden and effects:
        yield f"its tenant may not do this, but firings {list(effects)[:5]} took effect"
    for other in acted_as - {own}:
        yield f"it acted as {other}, not as {own}"


def audit_effects(records, effects):
    """Yields (kind, text) for each record that is not true. `effects` counts per firing id."""
    for record in records:
        count = effects.get(record.id, 0)
        if count > 1:
            yield "doubled", f"{record} has {count} effects"
        elif record.status == "running":
            yield "left running", str(record)
        elif count not in PROMISED[record.status]:
            yield "false", f"{record} has {count} effects"
    for stray in effects.keys() - {record.id for record in records}:
        yield "false", f"an effect of firing {stray} has no record"


def audit_occurrences(records, excused, span):
    """Yields (kind, text) for each broken promise of a job that is due every second.

    `excused` are the occurrences that may be missed, and `span` is the first and the last
    occurrence that must be accounted for.
    """
    scheduled = sorted((r for r in records if not r.manual), key=lambda r: r.occurrence)
    first, last = span
    expected = min(first, scheduled[0].due_since) if scheduled else first
    for record in scheduled:
        if record.due_since < expected:
            yield "doubled", f"{record} repeats an occurrence"
        elif record.due_since > expected:
            yield "unexplained gap", f"no record stands for {expected}, before {record}"
        elif record.occurrence > expected:
            missed = range(int(max(first, expected)), int(min(last + 1, record.occurrence)))
            if unexcused := [second for second in missed if second not in excused]:
                yield "unexplained gap", f"no outage explains {unexcused[0]}, before {record}"
        expected = record.occurrence + 1
    if expected <= last:
        yield "unexplained gap", f"no record from {expected} on"
