"""Judging what an alert reported against the records of the jobs that it watches."""

from bisect import bisect_right
from collections import Counter, defaultdict
from fnmatch import fnmatchcase
from itertools import groupby, pairwise
from math import inf
from typing import NamedTuple


class Told(NamedTuple):
    """One change in a report. They sort as they happened: a success may correct an `unknown`."""

    firing_id: int
    recovered: bool
    status: str
    report_id: int


def too_soon(records, spacing):
    """Yields a text for each firing of an alert that came too soon after the one before."""
    for earlier, later in pairwise(sorted(records, key=lambda record: record.occurrence)):
        if later.occurrence - earlier.occurrence < spacing:
            yield f"{later} is too soon after {earlier}"


class Reports:
    """What one alert told. `bodies` has the reports that arrived, by their firing's id."""

    def __init__(self, alert, records, bodies):
        self.alert = alert
        self.spells = Counter()  # how many were "told", and how many "excused"
        self.told = defaultdict(list)
        for report_id, body in bodies.items():
            for change in body["troubled"] + body["recovered"]:
                status = change["status"]
                told = Told(change["firing_id"], status == "succeeded", status, report_id)
                self.told[change["job_name"]].append(told)
        # The firings that may have taken changes with them untold.
        lost = [r.id for r in records if r.began and r.id not in bodies]
        cut = [report_id for report_id, body in bodies.items() if body["more"]]
        self.incomplete = sorted(lost + cut)

    def watches(self, job):
        pattern = self.alert.kind.schedule.partition(" ")[2] or "*"
        in_sight = self.alert.tenant in (None, job.tenant)
        return in_sight and not job.is_alert and fnmatchcase(job.name, pattern)

    def audit(self, job, records, last_id):
        """Yields a text for each broken promise. Changes up to `last_id` had time to be told."""
        told = sorted(self.told.get(job.name, ()))
        if self.watches(job):
            yield from _untrue(told, records)
            yield from self._untold(told, records, last_id)
        elif told:
            yield f"it does not watch this job, but has {told[0]}"

    def _untold(self, told, records, last_id):
        """By the end of each spell of trouble or of success, the last word must be true."""
        for succeeded, group in groupby(sorted(records), lambda r: r.status == "succeeded"):
            spell = list(group)
            # The skips that a long success causes may be told first, and then it is no recovery.
            if spell[0].id > last_id or (succeeded and len(spell) == 1):
                continue
            count = bisect_right(told, spell[-1].id, key=lambda change: change.firing_id)
            last_word = told[count - 1] if count else Told(0, True, "succeeded", 0)
            next_report = told[count].report_id if count < len(told) else inf
            if last_word.recovered == succeeded:
                self.spells["told"] += bool(count)
            elif self._is_incomplete(after=last_word.firing_id, until=next_report):
                self.spells["excused"] += 1
            else:
                yield f"nothing tells of {spell[0]} to {spell[-1]}; the last word is {last_word}"

    def _is_incomplete(self, after, until):
        return bisect_right(self.incomplete, after) < bisect_right(self.incomplete, until)


def _untrue(told, records):
    statuses = {record.id: record.status for record in records} if told else {}
    for change in told:
        status = statuses.get(change.firing_id)
        # The true outcome may since have taken the place of `unknown`.
        if status is None or change.status not in (status, "unknown"):
            yield f"{change} is of a firing whose status is {status}"
    for earlier, later in pairwise(told):
        if earlier.firing_id == later.firing_id and not later.recovered:
            yield f"{later} repeats {earlier}"
