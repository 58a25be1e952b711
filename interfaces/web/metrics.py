"""The pages of --listen: /healthz, and /metrics in Prometheus's text format."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from itertools import accumulate
from time import monotonic

from handlers.framework.status import LoopStatus, Observer, Phase
from interfaces.web.job_metrics import JobMetrics
from interfaces.web.listener import Reply
from interfaces.web.prometheus import Sample, family, gauge, gauges
from scheduler import VERSION, Daemon
from sql.store.cycle import Outcome

STATUSES = "succeeded", "failed", "unknown", "skipped"
# One label for all the types that have no handler: they are free text, and so without number.
UNHANDLED = "(no handler)"
_BOUNDS = 0.005, 0.02, 0.1, 0.5, 1, 5, 15, 60, 300, 1800, 3600, 14400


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
            yield Sample({"action": action, "le": str(bound)}, total, "_bucket")
        yield Sample({"action": action}, self.sum, "_sum")
        yield Sample({"action": action}, totals[-1], "_count")


class Metrics(Observer):
    """Only the loop writes, and to keys that exist from the start, so it never waits for a lock."""

    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self.firings = {a: dict.fromkeys(STATUSES, 0) for a in (*daemon.handlers, UNHANDLED)}
        self.lateness = {action: Histogram() for action in daemon.handlers}
        self.duration = {action: Histogram() for action in daemon.handlers}
        self.jobs = JobMetrics(daemon.settings.database_url)
        self.status = LoopStatus(daemon.phase, connected=False, links={}, in_flight={})
        self.turned_at = monotonic()

    def turned(self, status: LoopStatus) -> None:
        self.status, self.turned_at = status, monotonic()

    def stored(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            action, lateness, duration = outcome.action, outcome.lateness, outcome.duration
            self.firings.get(action, self.firings[UNHANDLED])[outcome.status] += 1
            if lateness is not None and duration is not None:
                self.lateness[action].add(lateness)
                self.duration[action].add(duration)

    def health(self, query: str) -> Reply:
        if self.daemon.phase is not Phase.RUNNING:
            return Reply(HTTPStatus.SERVICE_UNAVAILABLE, "stopping\n")
        if not self.status.connected:
            return Reply(HTTPStatus.SERVICE_UNAVAILABLE, "waiting for the database\n")
        if monotonic() - self.turned_at > self.daemon.settings.intervals.silence:
            return Reply(HTTPStatus.SERVICE_UNAVAILABLE, "the loop is stalled\n")
        return Reply(HTTPStatus.OK, "ok\n")

    def scrape(self, query: str) -> Reply:
        of_jobs = self.jobs.text() if self.status.connected else None
        return Reply(HTTPStatus.OK, "".join(self._own(of_jobs is not None)) + (of_jobs or ""))

    def _own(self, answered: bool) -> Iterator[str]:
        yield gauges("build_info", "The daemon's version.", "version", {VERSION: 1})
        yield family(
            "firings_total",
            "counter",
            "Firings that this daemon recorded.",
            [
                Sample({"action": action, "status": status}, count)
                for action, counts in self.firings.items()
                for status, count in counts.items()
            ],
        )
        for name, help, histograms in (
            ("lateness", "From when it was due to the start of its action.", self.lateness),
            ("duration", "From the start of an action to its outcome.", self.duration),
        ):
            samples = [s for action, h in histograms.items() for s in h.samples(action)]
            yield family(f"firing_{name}_seconds", "histogram", help, samples)
        status = self.status
        counts = {action: status.in_flight.get(action, 0) for action in self.lateness}
        yield gauges("firings_in_flight", "Firings that have not ended.", "action", counts)
        links = {name.lower(): not why_down for name, why_down in status.links.items()}
        links["database"] = status.connected
        yield gauges("connection_up", "1 if connected to the server.", "server", links)
        yield gauge("job_metrics_up", "1 if the database gave the figures on jobs.", answered)
