"""Which processes a process has started, as /proc tells."""

from contextlib import suppress
from pathlib import Path


def children(pid):
    """Their names, by process id."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        if (status := _status(folder.name)).get("PPid") == str(pid):
            found[int(folder.name)] = status["Name"]
    return found


def descendants(pid):
    return [each for child in children(pid) for each in (child, *descendants(child))]


def alive(pids):
    return [pid for pid in pids if _status(pid).get("State", "Z")[0] not in "ZX"]


def _status(pid):
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    return {}
