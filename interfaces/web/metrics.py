"""The pages of --listen: /healthz, and /metrics in Prometheus's text format."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from time import monotonic

from handlers.framework.log import Outcome
from interfaces.web.job_metrics import JobMetrics
from interfaces.web.prometheus import Sample, family, gauge, gauges
from scheduler import SILENCE, VERSION, Daemon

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


class Metrics:
    """Only the loop writes, and to keys that exist from the start, so it never waits for a lock."""

    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self.firings = {a: dict.fromkeys(STATUSES, 0) for a in (*daemon.lanes, UNHANDLED)}
        self.lateness = {action: Histogram() for action in daemon.lanes}
        self.duration = {action: Histogram() for action in daemon.lanes}
        self.turned = monotonic()
        self.jobs = JobMetrics(daemon.settings.database_url)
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
        installation = self.jobs.text() if self.daemon.connected else None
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
            ("lateness", "From the occurrence to the start of its action.", self.lateness),
            ("duration", "From the start of an action to its outcome.", self.duration),
        ):
            samples = [s for action, h in histograms.items() for s in h.samples(action)]
            yield family(f"firing_{name}_seconds", "histogram", help, samples)
        flying = Counter(firing.claim.action for firing in daemon.in_flight())
        counts = {action: flying[action] for action in self.lateness}
        yield gauges("firings_in_flight", "Firings that have not ended.", "action", counts)
        links = {name.lower(): not cause for name, cause in daemon.context.links.copy().items()}
        links["database"] = daemon.connected
        yield gauges("connection_up", "1 if connected to the server.", "server", links)
        yield gauge("job_metrics_up", "1 if the database gave the figures on jobs.", answered)
