"""The pages of --listen: /healthz, and /metrics in Prometheus's text format."""

import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import accumulate
from time import monotonic

import psycopg

from cli.check import OVERDUE, ask
from handlers.report import Outcome
from scheduler import SILENCE, VERSION, Daemon
from sql.session import Session

# A name is 800 bytes at most, so these stay under 1 MB.
MAX_JOBS = 1000
STATUSES = "succeeded", "failed", "unknown", "skipped"
# One label for all the types that have no handler: they are free text, and so without number.
UNHANDLED = "(no handler)"
_BOUNDS = 0.005, 0.02, 0.1, 0.5, 1, 5, 15, 60, 300, 1800, 3600, 14400
_DATABASE_PATIENCE = 3

Sample = tuple[str, Mapping[str, str], float]  # the name's suffix, the labels, the value


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.sum = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS, seconds)] += 1
        if seconds > 0:  # two clocks are compared, and a sum must never fall
            self.sum += seconds

    def samples(self, action: str) -> Iterator[Sample]:
        totals = list(accumulate(self.counts.copy()))
        for bound, total in zip((*_BOUNDS, "+Inf"), totals, strict=True):
            yield "_bucket", {"action": action, "le": str(bound)}, total
        yield "_sum", {"action": action}, self.sum
        yield "_count", {"action": action}, totals[-1]


class Metrics:
    """Only the loop writes, and to keys that exist from the start, so it never waits for a lock."""

    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self.firings = {a: dict.fromkeys(STATUSES, 0) for a in (*daemon.lanes, UNHANDLED)}
        self.lateness = {action: Histogram() for action in daemon.lanes}
        self.duration = {action: Histogram() for action in daemon.lanes}
        self.turned = monotonic()
        self.asking = threading.Lock()
        self.answer: str | None = None
        self.answered = 0.0
        daemon.on_outcomes.append(self._count)
        daemon.on_turn.append(self._turn)

    def health(self) -> tuple[int, str]:
        if self.daemon.stopping:
            return 503, "stopping\n"
        if not self.daemon.connected:
            return 503, "waiting for the database\n"
        if monotonic() - self.turned > SILENCE:
            return 503, "the loop is stalled\n"
        return 200, "ok\n"

    def scrape(self) -> tuple[int, str]:
        installation = self._installation()
        return 200, "".join(self._own(installation is not None)) + (installation or "")

    def _turn(self) -> None:
        self.turned = monotonic()

    def _count(self, outcomes: list[Outcome]) -> None:
        for o in outcomes:
            self.firings.get(o.action, self.firings[UNHANDLED])[o.status] += 1
            if o.lateness is not None and o.duration is not None and o.action in self.lateness:
                self.lateness[o.action].add(o.lateness)
                self.duration[o.action].add(o.duration)

    def _own(self, answered: bool) -> Iterator[str]:
        daemon = self.daemon
        yield _gauges("build_info", "The daemon's version.", "version", {VERSION: 1})
        yield _family(
            "firings_total",
            "counter",
            "Firings that this daemon recorded.",
            [
                ("", {"action": action, "status": status}, count)
                for action, counts in self.firings.items()
                for status, count in counts.items()
            ],
        )
        for name, help, histograms in (
            ("lateness", "From the occurrence to the start of its action.", self.lateness),
            ("duration", "From the start of an action to its outcome.", self.duration),
        ):
            samples = [s for action, h in histograms.items() for s in h.samples(action)]
            yield _family(f"firing_{name}_seconds", "histogram", help, samples)
        flying = Counter(firing.claim.action for firing in daemon.in_flight())
        counts = {action: flying[action] for action in self.lateness}
        yield _gauges("firings_in_flight", "Firings that have not ended.", "action", counts)
        links = {name.lower(): not cause for name, cause in daemon.context.links.copy().items()}
        links["database"] = daemon.connected
        yield _gauges("connection_up", "1 if connected to the server.", "server", links)
        yield _gauge("job_metrics_up", "1 if the database gave the figures on jobs.", answered)

    def _installation(self) -> str | None:
        """Scrapes that come together share one answer, so a flood of them is no load."""
        if not self.daemon.connected or not self.asking.acquire(timeout=_DATABASE_PATIENCE):
            return None
        try:
            if monotonic() - self.answered > 1:
                self.answer = None
                with suppress(psycopg.Error):
                    self.answer = "".join(self._ask())
                self.answered = monotonic()
            return self.answer
        finally:
            self.asking.release()

    def _ask(self) -> Iterator[str]:
        with closing(Session(self.daemon.settings.database_url, "scheduler metrics")) as session:
            health, successes = ask(
                session, _DATABASE_PATIENCE, health=(OVERDUE, 0), last_successes=(MAX_JOBS,)
            )
        counts = health["counts"]
        yield _gauge("daemons_alive", "Live daemons on this database.", len(health["daemons"]))
        yield _gauge("frozen", "1 during a freeze.", bool(health["frozen"]))
        yield _gauge("jobs", "Jobs, in any state.", health["jobs"])
        yield _gauge("jobs_overdue", "Jobs due for over a minute, not started.", counts["overdue"])
        yield _gauge("jobs_invalid", "Jobs whose schedule was refused.", counts["invalid"])
        yield _gauge("jobs_failing", "Troubled jobs, except the invalid ones.", counts["failing"])
        yield _gauges(
            "job_last_success_timestamp_seconds",
            f"When a job last succeeded, 0 if never. At most {MAX_JOBS} jobs, troubled ones first.",
            "job_name",  # Prometheus keeps `job` for itself
            successes or {},
        )


def _gauge(name: str, help: str, value: float) -> str:
    return _family(name, "gauge", help, [("", {}, value)])


def _gauges(name: str, help: str, label: str, values: Mapping[str, float]) -> str:
    return _family(name, "gauge", help, [("", {label: key}, v) for key, v in values.items()])


def _family(name: str, kind: str, help: str, samples: Iterable[Sample]) -> str:
    lines = [f"# HELP scheduler_{name} {help}", f"# TYPE scheduler_{name} {kind}"]
    for suffix, labels, value in samples:
        pairs = ",".join(f'{label}="{_escape(text)}"' for label, text in labels.items())
        lines.append(f"scheduler_{name}{suffix}{pairs and f'{{{pairs}}}'} {value + 0}")
    return "\n".join(lines) + "\n"


def _escape(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
