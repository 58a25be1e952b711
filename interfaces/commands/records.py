"""How the record of a firing is printed."""

from datetime import datetime

from interfaces.commands import output
from interfaces.commands.output import Styled, counted
from interfaces.commands.times import span, when
from sql.store.firings import FiringRecord

WARNED = "warned"  # a success with warnings
_COLOURS = {
    "succeeded": "green",
    WARNED: "yellow",
    "failed": "red",
    "unknown": "red",
    "skipped": "yellow",
    "running": "cyan",
}


def kind_of(status: str, warnings: int | None) -> str:
    return WARNED if status == "succeeded" and warnings else status


def painted(kind: str, text: str) -> Styled:
    return Styled(text, _COLOURS.get(kind, ""))


def outcome(status: str, warnings: int | None) -> Styled:
    text = f"{status} with {counted(warnings, 'warning')}" if warnings else status
    return painted(kind_of(status, warnings), text)


def took(firing: FiringRecord) -> float | None:
    if not firing.started_at or not firing.ended_at:
        return None
    elapsed = datetime.fromisoformat(firing.ended_at) - datetime.fromisoformat(firing.started_at)
    return max(0, elapsed.total_seconds())


def instant(firing: FiringRecord) -> str:
    """When it started or, if it never did, when that was recorded."""
    return str(firing.started_at or firing.ended_at)


def print_record(label: str, firing: FiringRecord) -> None:
    seconds = took(firing)
    output.labelled(
        label,
        [
            outcome(firing.status, firing.warnings),
            Styled("" if seconds is None else f" after {span(seconds)}"),
            Styled(f", firing {firing.id}, {when(instant(firing))}"),
        ],
    )
    if firing.error:
        output.labelled("  error", firing.error)
    if firing.detail:
        output.labelled("  detail", firing.detail)
