"""The metrics of the whole installation, which the database is asked for."""

import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from time import monotonic

import psycopg

from interfaces.commands.check import OVERDUE, ask
from interfaces.web.prometheus import gauge, gauges
from sql.session import Session

# A name is 800 bytes at most, so these stay under 1 MB.
MAX_JOBS = 1000
_DATABASE_PATIENCE = 3


class JobMetrics:
    def __init__(self, database_url: str) -> None:
        self.database_url = database_url
        self.asking = threading.Lock()
        self.answer: str | None = None
        self.answered = 0.0

    def text(self) -> str | None:
        """Scrapes that come together share one answer, so a flood of them is no load."""
        if not self.asking.acquire(timeout=_DATABASE_PATIENCE):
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
        with closing(Session(self.database_url, "scheduler metrics")) as session:
            health, successes = ask(
                session, _DATABASE_PATIENCE, health=(OVERDUE, 0), last_successes=(MAX_JOBS,)
            )
        counts = health["counts"]
        yield gauge("daemons_alive", "Live daemons on this database.", len(health["daemons"]))
        yield gauge("frozen", "1 during a freeze.", bool(health["frozen"]))
        yield gauge("jobs", "Jobs, in any state.", health["jobs"])
        yield gauge("jobs_overdue", "Jobs due for over a minute, not started.", counts["overdue"])
        yield gauge("jobs_invalid", "Jobs whose schedule was refused.", counts["invalid"])
        yield gauge("jobs_failing", "Troubled jobs, except the invalid ones.", counts["failing"])
        yield gauges(
            "job_last_success_timestamp_seconds",
            f"When a job last succeeded, 0 if never. At most {MAX_JOBS} jobs, troubled ones first.",
            "job_name",  # Prometheus keeps `job` for itself
            successes or {},
        )
