"""The report that a `@trouble` job delivers. docs/alerts.md has its keys."""

from typing import NamedTuple, TypedDict

from jobs.payload import Payload
from jobs.text import one_line, printable, storable

_NAMED_IN_TEXT = 20  # changes of each kind
_ERROR_BYTES_IN_TEXT = 300


class Change(TypedDict):
    job_name: str
    firing_id: int
    status: str
    error: str | None


class News(NamedTuple):
    """What the database hands to one firing of an alert."""

    alert: str
    is_test: bool  # it was fired by hand
    listed: list[Change]  # oldest first
    troubled: int  # how many changes of this kind there were, listed or not
    recovered: int
    undelivered: int | None  # the alert's last firing, if that began and did not succeed


def report_of(news: News) -> Payload:
    # Not as jsonb orders the keys.
    listed = [
        Change(
            job_name=change["job_name"],
            firing_id=change["firing_id"],
            status=change["status"],
            error=change["error"],
        )
        for change in news.listed
    ]
    troubled = [change for change in listed if change["status"] != "succeeded"]
    recovered = [change for change in listed if change["status"] == "succeeded"]
    return {
        "text": "\n".join(map(printable, _lines(news, troubled, recovered))),
        "troubled": troubled,
        "recovered": recovered,
        "more": news.troubled + news.recovered - len(listed),
    }


def _lines(news: News, troubled: list[Change], recovered: list[Change]) -> list[str]:
    """The first can be a mail's subject. None starts with a user's text."""
    if news.is_test:
        return [f"test of the alert {news.alert}", "", "It was fired by hand."]
    told = [
        f"{_jobs(changes, count)} {verb}"
        for changes, count, verb in (
            (troubled, news.troubled, "had trouble"),
            (recovered, news.recovered, "recovered"),
        )
        if changes
    ]
    lines = [", ".join(told) or "no change", ""]
    named = _to_name(troubled) + _to_name(recovered)
    lines += [_line(change) for change in sorted(named, key=lambda change: change["firing_id"])]
    if unnamed := news.troubled + news.recovered - len(named):
        lines.append(f"Changes that are not shown here: {unnamed:,}. See `scheduler status`.")
    if news.undelivered is not None:
        lines.append(
            f"The alert before this one (firing {news.undelivered}) may not have arrived: "
            "see `scheduler status`."
        )
    return lines


def _jobs(listed: list[Change], count: int) -> str:
    """A job is listed twice only if every job is listed."""
    names = {change["job_name"] for change in listed}
    if len(names) == 1:
        return f"job {names.pop()}"
    return f"{len(names)}{' or more' if len(names) == len(listed) < count else ''} jobs"


def _to_name(changes: list[Change]) -> list[Change]:
    """Each job's latest comes first."""
    latest = {change["job_name"]: change for change in changes}
    ranked = sorted(changes, key=lambda change: change is not latest[change["job_name"]])
    return ranked[:_NAMED_IN_TEXT]


def _line(change: Change) -> str:
    kind = "recovered" if change["status"] == "succeeded" else "troubled"
    line = f"{kind}: {change['job_name']}, firing {change['firing_id']} {change['status']}"
    if change["error"]:
        line += f": {storable(one_line(change['error']), _ERROR_BYTES_IN_TEXT)}"
    return line
