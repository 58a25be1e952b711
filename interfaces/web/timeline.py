"""The page at /. However often it is loaded, it takes a bounded share of the database."""

import threading
from contextlib import suppress
from http import HTTPStatus
from time import monotonic
from typing import NamedTuple

import psycopg

import sql
from interfaces.timeline import page
from interfaces.timeline.chart import USUAL_JOBS, gather, usual_ahead
from interfaces.timeline.style import POLICY
from interfaces.web.listener import Reply
from jobs.durations import parse_duration
from jobs.selection import EVERY_JOB
from sql.store.database import Database
from sql.store.timeline import Window

# A few fixed periods, since each has a page to keep.
_PERIODS = {"since=10m": "10m", "since=1h": "1h", "since=6h": "6h", "since=24h": "24h"}
_USUAL_PERIOD = "24h"
_TIME_LIMIT_SECONDS = 5
_KEPT_SECONDS = 5
_KEPT_TIMES_ITS_COST = 20
_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}
_NO_ANSWER = Reply(HTTPStatus.SERVICE_UNAVAILABLE, "the database gave no timeline; try again\n")


class _Kept(NamedTuple):
    reply: Reply
    until: float


class TimelinePage:
    def __init__(self, database_url: str) -> None:
        self._database_url = database_url
        self._drawing = threading.Lock()
        self._kept: dict[str, _Kept] = {}

    def reply(self, query: str) -> Reply:
        period = _PERIODS.get(query) if query else _USUAL_PERIOD
        if period is None:
            return Reply(HTTPStatus.BAD_REQUEST, f"try /?{' or /?'.join(_PERIODS)}\n")
        if not self._drawing.acquire(timeout=_TIME_LIMIT_SECONDS):
            return _NO_ANSWER
        try:
            if period not in self._kept or monotonic() > self._kept[period].until:
                began, reply = monotonic(), _NO_ANSWER
                with suppress(psycopg.Error):
                    reply = Reply(HTTPStatus.OK, self._draw(period), _HEADERS)
                kept = max(_KEPT_SECONDS, _KEPT_TIMES_ITS_COST * (monotonic() - began))
                self._kept[period] = _Kept(reply, monotonic() + kept)
            return self._kept[period].reply
        finally:
            self._drawing.release()

    def _draw(self, period: str) -> str:
        seconds = parse_duration("since", period)
        with (
            Database(sql.connect(self._database_url, "scheduler timeline")) as db,
            db.client.time_limit(_TIME_LIMIT_SECONDS),
        ):
            now = db.status.now()
            window = Window(now - seconds, now, now + usual_ahead(seconds))
            chart = gather(db, EVERY_JOB, window, most_rows=USUAL_JOBS, with_errors=False)
        links = (
            f"<b>{each}</b>" if each == period else f'<a href="?{query}">{each}</a>'
            for query, each in _PERIODS.items()
        )
        return page.render(chart, f"<nav>{''.join(links)}</nav>")
