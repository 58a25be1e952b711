"""Reading an instant, wherever a user writes one."""

from datetime import datetime, tzinfo

from jobs.zones import clock_change, passes


def read_instant(text: str, zone: tzinfo | None) -> float | None:
    """Seconds since the epoch, or None if `text` is not an instant in ISO 8601.

    Without an offset it is in `zone`, or else in this machine's. A time that the clock skips is
    the end of the gap, and one that it repeats is the first pass.
    """
    try:
        at = datetime.fromisoformat(text.strip().upper())
        if at.tzinfo:
            return at.astimezone(zone).timestamp()
        shown = passes(at, zone)
    except (ValueError, OverflowError):
        return None
    if shown.in_gap:
        return clock_change(shown.second, shown.first, zone)
    return at.replace(tzinfo=zone).timestamp()
