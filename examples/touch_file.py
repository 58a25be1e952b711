"""A handler of your own: it touches a file, for a systemd path unit or a file-age check to see.

export SCHEDULER_HANDLERS=examples/touch_file.py
scheduler add heartbeat '@every 5m' touch_file path=/var/lib/scheduler/heartbeat
"""

from pathlib import Path

ACTION = "touch_file"


def check(payload):
    """Called when a job is added, and before each firing."""
    if unknown := sorted(payload.keys() - {"path"}):
        raise ValueError(f"unknown key {unknown[0]!r}; the only key is 'path'")
    if not isinstance(payload.get("path"), str) or not Path(payload["path"]).is_absolute():
        raise ValueError("'path' must be an absolute path")


def run(firing):
    """What it returns is the record's detail. Whatever it raises fails this firing only."""
    Path(firing.payload["path"]).touch()
    return f"touched {firing.payload['path']}"
