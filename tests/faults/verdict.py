"""The audit of a whole soak, one job at a time, and the tables of its report."""

from collections import Counter, defaultdict
from functools import cache
from typing import NamedTuple

from tests.faults.alert_audit import Reports, too_soon
from tests.faults.audit import KINDS, audit_effects, audit_occurrences, crowded, trespasses
from tests.faults.installation import BETWEEN_ALERTS
from tests.faults.workload import GROUP, MAX_RUNNING, SQL, TENANTS, role_of

_PRINTED_OF_A_KIND = 10
_STATUSES = ("succeeded", "failed", "skipped", "unknown")


class Span(NamedTuple):
    """The occurrences that must be accounted for."""

    first: int
    last: int


class Verdict:
    def __init__(self, site, excuses, span, last_id):
        """Alerts have had time to tell of the firings up to `last_id`."""
        self.site, self.span, self.last_id = site, span, last_id
        self.excused = cache(excuses.seconds)
        self.broken = Counter()
        self.statuses = defaultdict(Counter)
        self.occurrences, self.unexcused = Counter(), Counter()
        self.turns = []
        self.alerts = [
            Reports(job, site.records(job), site.reports(job))
            for job in site.jobs
            if job.is_alert and job.kind.action == SQL
        ]

    @property
    def total(self):
        return sum(self.statuses.values(), Counter())

    def reach(self, fired):
        """Find the broken promises, and print the first. `fired` has the manual firings' ids."""
        unfired = set(fired)
        for evidence in self.site.evidence():
            job, records = evidence.job, evidence.records
            self.statuses[job.label].update(record.status for record in records)
            unfired -= {record.id for record in records if record.manual}
            for kind, text in self._audit(evidence):
                self._note(kind, f"{job.name}: {text}")
        for firing_id in unfired:
            self._note("false", f"manual firing {firing_id} has no record")
        for limit in (GROUP, *TENANTS):
            self._audit_turns(limit)
        for line in self.site.server_log("ERROR:  deadlock detected"):
            self._note("deadlock", line)
        for line in self.site.server_log("was terminated by signal"):
            print(f"a crash that was not injected, and excuses nothing: {line}")

    def findings(self):
        return ", ".join(f"{self.broken[kind]} {kind}" for kind in KINDS)

    def print_tables(self):
        print(f"\n{'jobs':20}", *(f"{status:>10}" for status in _STATUSES), " no excuse")
        for label, counts in (self.statuses | {"all": self.total}).items():
            share = self._share(label) if self.occurrences[label] else ""
            print(f"{label:20}", *(f"{counts[status]:10,}" for status in _STATUSES), f"{share:>10}")
        print(
            f"\n{self.unexcused['all']:,} of {self.occurrences['all']:,} occurrences",
            f"({self._share('all')}) were outside any excuse for a gap",
        )
        print(*self.turns, sep="\n")
        for reports in self.alerts:
            print(
                f"{reports.alert.name}: {reports.spells['told']:,} spells told,",
                f"{reports.spells['excused']:,} excused",
                f"by {len(reports.incomplete)} reports that were lost or cut",
            )

    def _audit(self, evidence):
        job, records, effects, acted_as = evidence
        yield from audit_effects(records, effects)
        own = role_of(self.site.db, job.tenant) if job.kind.action == SQL else job.tenant
        for text in trespasses(job, effects, acted_as, own):
            yield "trespass", text
        for reports in self.alerts:
            for text in reports.audit(job, records, self.last_id):
                yield "misreported", f"by {reports.alert.name}: {text}"
        if job.is_alert:
            for text in too_soon(records, BETWEEN_ALERTS):
                yield "misreported", text
        else:
            excused = self.excused(job.uses_nats, job.needs_a_place)
            self._count_occurrences(job, excused)
            yield from audit_occurrences(records, excused, self.span)

    def _count_occurrences(self, job, excused):
        due = set(range(self.span.first, self.span.last + 1))
        for label in (job.label, "all"):
            self.occurrences[label] += len(due)
            self.unexcused[label] += len(due - excused)

    def _audit_turns(self, limit):
        turns = self.site.db.rows("SELECT began, ended FROM turn WHERE limited_by = %s", limit)
        for turn in crowded(turns, MAX_RUNNING):
            self._note("crowded", f"{limit}: the turn {turn} found no place free")
        filling = len(list(crowded(turns, MAX_RUNNING - 1)))
        self.turns.append(f"{limit}: {len(turns):,} turns; {filling:,} took its last place")

    def _note(self, kind, text):
        self.broken[kind] += 1
        if self.broken[kind] <= _PRINTED_OF_A_KIND:
            print(f"{kind}: {text}")

    def _share(self, label):
        return f"{self.unexcused[label] / max(1, self.occurrences[label]):.1%}"
