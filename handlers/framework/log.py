"""The daemon's log."""

import json
import logging
import os
import sys
import syslog
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime

from handlers.framework.log_stream import LogStream
from jobs.text import one_line, printable, storable
from sql.store.cycle import Outcome

log = logging.getLogger("scheduler")

_STDERR = 2
_LINES_PER_BATCH = 20
_ERROR_CHARACTERS = 500
_LINE_BYTES = 32_768  # room for a long traceback
_PRIORITIES = {"critical": syslog.LOG_CRIT, "error": syslog.LOG_ERR, "warning": syslog.LOG_WARNING}


def log_outcomes(outcomes: Sequence[Outcome]) -> None:
    """A line each; for a burst, one line and its first troubles. The records have the rest."""
    if len(outcomes) > _LINES_PER_BATCH:
        counts = Counter([outcome.status for outcome in outcomes])
        log.info("firings: %s", ", ".join(f"{n} {status}" for status, n in counts.items()))
        outcomes = [o for o in outcomes if o.status != "succeeded"][:_LINES_PER_BATCH]
    for outcome in outcomes:
        level = logging.INFO if outcome.status == "succeeded" else logging.WARNING
        line = f"{outcome.job_name}: firing {outcome.id} {outcome.status}"
        if outcome.warnings:
            line += f", warnings: {outcome.warnings}"
        if outcome.error:
            line += f": {outcome.error[:_ERROR_CHARACTERS]}"
        fields = {
            "job": outcome.job_name,
            "firing": outcome.id,
            "action": outcome.action,
            "status": outcome.status,
        }
        log.log(level, "%s", line, extra={"fields": fields})


class Outage:
    """Logs an outage when it starts and when it ends, and in between only a cause not yet told."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._causes: set[str] = set()

    def began(self, cause: str, *, retell: bool = False, state: str = "is unavailable") -> None:
        cause = one_line(cause)
        if not self._causes or (retell and cause not in self._causes):
            log.error("%s %s, waiting for it: %s", self._server, state, cause)
            self._causes.add(cause)

    def ended(self) -> None:
        if self._causes:
            log.info("%s is available again", self._server)
            self._causes.clear()


class _Lines(logging.Formatter):
    def __init__(self, style: str) -> None:
        super().__init__()
        self.style = style

    def format(self, record: logging.LogRecord) -> str:
        message, level = storable(super().format(record), _LINE_BYTES), record.levelname.lower()
        if self.style == "journal":  # it stamps the time itself, and reads <N> as the priority
            return f"<{_PRIORITIES.get(level, syslog.LOG_INFO)}>{printable(message)}"
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        if self.style == "json":
            fields = getattr(record, "fields", {})
            return json.dumps({"time": time, "level": level, "message": message, **fields})
        return f"{time} {level} {printable(message)}"


def start_logging(style: str) -> None:
    """Log to stderr, one line per event. `style` is text or json."""
    # A standard stream that was closed would pass its number on to a server's connection.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    stderr = os.fstat(_STDERR)
    if style == "text" and os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}":
        style = "journal"
    stream = LogStream(_STDERR) if sys.stderr else logging.NullHandler()
    stream.setFormatter(_Lines(style))
    logging.basicConfig(level=logging.INFO, handlers=[stream], force=True)
