"""The event that is published for each record that ends."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import lru_cache
from json.encoder import encode_basestring as quoted

from handlers.transport.micro import Event
from jobs.durations import MICROSECONDS
from jobs.tenants import prefix_of
from sql.store.cycle import Outcome

_NO_TENANT = "_"


def events(prefix: str, outcomes: Iterable[Outcome]) -> Iterator[Event]:
    """Without the json module, which is slower: a burst has one for each firing."""
    for outcome in outcomes:
        if outcome.scheduled_for is None:  # its event comes from the table "unannounced"
            continue
        tenant = prefix_of(outcome.job_name) if outcome.has_tenant else _NO_TENANT
        body = (
            f'{{"firing_id":{outcome.id},"job_name":{quoted(outcome.job_name)},'
            f'"status":"{outcome.status}",'
            f'"scheduled_for":{_instant(round(outcome.scheduled_for * MICROSECONDS))},'
            f'"started_at":{_instant(outcome.started_us)},"ended_at":{_instant(outcome.ended_us)}}}'
        )
        yield Event(f"{prefix}events.{tenant}.{outcome.status}", body.encode())


def _instant(microseconds: int | None) -> str:
    if microseconds is None:
        return "null"
    seconds, fraction = divmod(microseconds, MICROSECONDS)
    if fraction:
        return f'"{_second(seconds)}.{fraction:06}+00:00"'
    return f'"{_second(seconds)}+00:00"'


@lru_cache
def _second(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S")
