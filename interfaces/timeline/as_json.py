"""The timeline for programs: instants in ISO 8601, and durations in seconds."""

from typing import Any

from interfaces.timeline.axis import iso
from interfaces.timeline.chart import Chart, Row
from sql.store.timeline import Bar

_DIGITS = 6  # PostgreSQL's times are no finer


def as_json(chart: Chart) -> dict[str, Any]:
    collision = chart.collision
    return {
        **{name: iso(at) for name, at in chart.window._asdict().items()},
        "frozen_at": chart.situation.frozen_at,
        "daemons": chart.situation.daemons,
        "total_jobs": chart.total_jobs,
        "total_firings": chart.total_firings,
        "left_out": chart.left_out,
        "all_compared": chart.all_compared,
        "slow": [
            {
                "name": row.name,
                "seconds": _seconds(bar.longest),
                "usual": _seconds(row.usual),
                "start": iso(bar.start),
                "overlapped": chart.overlapping(row, bar),
            }
            for row in chart.rows
            if (bar := row.slowest)
        ],
        "collision": collision and {"start": iso(collision.start), "jobs": collision.names},
        "jobs": [_row(row) for row in chart.rows],
        "at_once": [
            {**level._asdict(), "start": iso(level.start), "end": iso(level.end)}
            for level in chart.at_once
        ],
    }


def _seconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, _DIGITS)


def _row(row: Row) -> dict[str, Any]:
    return {
        "name": row.name,
        "state": row.state,
        "group": row.plan.group if row.plan else None,
        "firings": row.firings,
        "longest": _seconds(row.longest),
        "usual": _seconds(row.usual),
        "bars": [_bar(bar) for bar in row.bars],
    }


def _bar(bar: Bar) -> dict[str, Any]:
    return {
        **bar._asdict(),
        "start": iso(bar.start),
        "end": iso(bar.end),
        "due": iso(bar.due),
        "busy": _seconds(bar.busy),
        "longest": _seconds(bar.longest),
    }
