"""Where pg_cron reads a schedule otherwise than we do."""

import re

_CRON_FIELDS = 5
# What pg_cron reads to its end. It passes over the rest of a field, such as the #2 of fri#2.
_ITEM = re.compile(
    r"(\*|(?P<first>[0-9]+|[a-z]{3})-(?P<last>[0-9]+|[a-z]{3}))(/[0-9]+)?|[0-9]+|[a-z]{3}|\$"
)
_WEEKDAYS = "sun mon tue wed thu fri sat"
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
_NUMBERS = {
    **{name: number for number, name in enumerate(_WEEKDAYS.split())},
    **{name: number for number, name in enumerate(_MONTHS.split(), start=1)},
}


def misread(schedule: str) -> str | None:
    """How a schedule that pg_cron accepts would mean something else here, if it would."""
    fields = schedule.lower().split()
    if len(fields) > _CRON_FIELDS:
        return "pg_cron ignores what follows five fields, and here six start with seconds"
    if len(fields) < _CRON_FIELDS:
        return None
    for item in ",".join(fields).split(","):
        if not (found := _ITEM.fullmatch(item)):
            return f"pg_cron reads only the start of {item!r}"
        if found["first"] and _number(found["first"]) > _number(found["last"]):
            return f"in pg_cron the range {item!r} does not wrap around"
    return None


def _number(word: str) -> int:
    return int(word) if word.isdigit() else _NUMBERS.get(word, 0)
