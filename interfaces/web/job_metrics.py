"""The metrics of the whole installation, which the database is asked for."""

import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from time import monotonic

import psycopg

import sql
from interfaces.web.prometheus import gauge, gauges
from sql.client import Client
from sql.store.health import HealthStore

# A name is 800 bytes at most, so these stay under 1 MB.
MAX_JOBS = 1000
_TIME_LIMIT_SECONDS = 3
_ANSWER_KEPT_SECONDS = 1


class JobMetrics:
    def __init__(self, database_url: str) -> None:
        self.database_url = database_url
        self.asking = threading.Lock()
        self.answer: str | None = None
        self.answered = 0.0

    def text(self) -> str | None:
        """Scrapes that come together share one answer, so a flood of them is no load."""
        if not self.asking.acquire(timeout=_TIME_LIMIT_SECONDS):
            return None
        try:
            if monotonic() - self.answered > _ANSWER_KEPT_SECONDS:
                self.answer = None
                with suppress(psycopg.Error):
                    self.answer = "".join(self._ask())
                self.answered = monotonic()
            return self.answer
        finally:
            self.asking.release()

    def _ask(self) -> Iterator[str]:
        with closing(sql.connect(self.database_url, "scheduler metrics")) as conn:
            client = Client(conn)
            store = HealthStore(client)
            with client.time_limit(_TIME_LIMIT_SECONDS):
                health = store.read(listed=0)
                successes = store.last_successes(MAX_JOBS)
        yield gauge("daemons_alive", "Live daemons on this database.", len(health.daemons))
        draining = sum(daemon.draining for daemon in health.daemons)
        yield gauge("daemons_draining", "Live daemons that are stopping.", draining)
        yield gauge("frozen", "1 during a freeze.", health.frozen_seconds is not None)
        yield gauge("jobs", "Jobs, in any state.", health.jobs)
        yield gauge(
            "jobs_overdue", "Jobs due for over a minute, not started.", health.overdue_count
        )
        yield gauge("jobs_invalid", "Jobs whose schedule was refused.", health.invalid_count)
        yield gauge("jobs_failing", "Troubled jobs, except the invalid ones.", health.failing_count)
        yield gauge(
            "jobs_warned", "Jobs whose latest firing succeeded with warnings.", health.warned_count
        )
        yield gauges(
            "job_last_success_timestamp_seconds",
            f"When a job last succeeded, 0 if never. At most {MAX_JOBS} jobs, troubled ones first.",
            "job_name",  # Prometheus keeps `job` for itself
            {success.name: success.epoch for success in successes},
        )
