"""The daemon's log."""

import json
import logging
import os
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from jobs.text import printable

log = logging.getLogger("scheduler")

_LINES_PER_BATCH = 20


class Outcome(NamedTuple):
    """A stored record, for the log and the metrics. The seconds are None if it never began."""

    id: int
    job: str
    action: str
    status: str
    error: str | None
    lateness: float | None = None
    duration: float | None = None


def log_outcomes(outcomes: Sequence[Outcome]) -> None:
    """A line each; for a burst, one line and its first troubles. The records have the rest."""
    if len(outcomes) > _LINES_PER_BATCH:
        counts = Counter([outcome.status for outcome in outcomes])
        log.info("firings: %s", ", ".join(f"{n} {status}" for status, n in counts.items()))
        outcomes = [o for o in outcomes if o.status != "succeeded"][:_LINES_PER_BATCH]
    for o in outcomes:
        log.log(
            logging.INFO if o.status == "succeeded" else logging.WARNING,
            "%s: firing %d %s%s",
            *(o.job, o.id, o.status, f": {o.error[:500]}" if o.error else ""),
            extra={
                "fields": {"job": o.job, "firing": o.id, "action": o.action, "status": o.status}
            },
        )


class Outage:
    """Logs an outage when it starts and when it ends, and in between only a cause not yet told."""

    def __init__(self, server: str) -> None:
        self.server = server
        self.causes: set[str] = set()

    def began(self, cause: str, *, retell: bool = False) -> None:
        cause = " ".join(cause.split())
        if not self.causes or (retell and cause not in self.causes):
            log.error("%s is unavailable, waiting for it: %s", self.server, cause)
            self.causes.add(cause)

    def ended(self) -> None:
        if self.causes:
            log.info("%s is available again", self.server)
            self.causes.clear()


class _Lines(logging.Formatter):
    def __init__(self, style: str) -> None:
        super().__init__()
        self.style = style

    def format(self, record: logging.LogRecord) -> str:
        message, level = super().format(record), record.levelname.lower()
        if self.style == "journal":  # it stamps the time itself, and reads <N> as the priority
            priority = {"critical": 2, "error": 3, "warning": 4}.get(level, 6)
            return f"<{priority}>{printable(message)}"
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        if self.style == "json":
            fields = getattr(record, "fields", {})
            return json.dumps({"time": time, "level": level, "message": message, **fields})
        return f"{time} {level} {printable(message)}"


def start_logging(style: str) -> None:
    """Log to stderr, one line per event. `style` is text or json."""
    stderr = os.fstat(2)
    if style == "text" and os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}":
        style = "journal"
    stream = logging.StreamHandler()
    stream.setFormatter(_Lines(style))
    logging.basicConfig(level=logging.INFO, handlers=[stream], force=True)
