"""The daemon's settings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from jobs.durations import parse_duration
from jobs.errors import BadInput
from sql import connecting
from sql.clock import Intervals

_MOST_WORKERS = 1000


@dataclass(frozen=True)
class Settings:
    env: Mapping[str, str]  # for the handlers' own settings
    database_url: str
    workers: int
    drain: float
    retention: float | None  # None: as it is stored
    log_format: str
    service_name: str
    intervals: Intervals

    @classmethod
    def read(cls, env: Mapping[str, str], intervals: Intervals | None = None) -> Self:
        """From SCHEDULER_* variables; the command line passes its options as such."""

        def given(name: str) -> str:
            return env.get(f"SCHEDULER_{name}", "").strip()

        connecting.parameters(given("DATABASE_URL"))
        return cls(
            env=env,
            database_url=given("DATABASE_URL"),
            workers=_workers(given("WORKERS") or "32"),
            drain=_drain(given("DRAIN") or "30s"),
            retention=_retention(given("RETENTION")) if given("RETENTION") else None,
            log_format=_log_format(given("LOG_FORMAT") or "text"),
            service_name=env.get("SCHEDULER_SERVICE_NAME") or "scheduler",
            intervals=intervals or Intervals(),
        )


def read_switch(env: Mapping[str, str], variable: str) -> bool:
    given = env.get(variable, "").strip().lower()
    if given not in ("", "true", "1", "false", "0"):
        raise BadInput("must be true, false, 1 or 0", field=variable)
    return given in ("true", "1")


def _workers(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,4}", text) or not 1 <= int(text) <= _MOST_WORKERS:
        raise BadInput(f"must be a number from 1 to {_MOST_WORKERS}", field="workers")
    return int(text)


def _drain(text: str) -> float:
    return parse_duration("drain", f"{text}s" if text[-1].isdigit() else text)


def _retention(text: str) -> float:
    # No bare number here: 30, meant as days and read as seconds, would delete the history.
    seconds = parse_duration("retention", text)
    if seconds < 1:
        raise BadInput("must be 1s or more", field="retention")
    return seconds


def _log_format(text: str) -> str:
    if text not in ("text", "json"):
        raise BadInput("must be text or json", field="log-format")
    return text
