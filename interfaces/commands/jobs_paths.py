"""Which jobs files a command's arguments stand for."""

import os
import stat
from collections import deque
from dataclasses import dataclass, field

from jobs.errors import BadInput

STANDARD_INPUT = "-"

_ENDINGS = (".toml", ".json")
_MOST_ENTRIES = 10_000  # so that a slip such as `apply /` ends quickly


@dataclass
class Found:
    files: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)  # in a folder, and not hidden


def find(arguments: list[str]) -> Found:
    """A file that is reached in two ways counts once."""
    found = Found()
    for argument in arguments:
        if argument == STANDARD_INPUT or not os.path.isdir(argument):
            found.files.append(argument)
            continue
        try:
            inside = _search(argument)
        except OSError as error:  # with --prune, to pass it over would remove its jobs
            raise BadInput(str(error.strerror), field=error.filename) from None
        if not inside.files:
            raise BadInput("has no .toml or .json file", field=argument)
        found.files += inside.files
        found.passed_over += inside.passed_over
    by_target: dict[str, str] = {}
    for path in found.files:
        by_target.setdefault(path if path == STANDARD_INPUT else os.path.realpath(path), path)
    return Found(list(by_target.values()), found.passed_over)


def _search(top: str) -> Found:
    found, folders, entries = Found(), deque([top]), 0
    searched = set()  # links may lead in a circle
    while folders:
        folder = folders.popleft()
        if (target := os.path.realpath(folder)) in searched:
            continue
        searched.add(target)
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
        entries += len(names)
        if entries > _MOST_ENTRIES:
            raise BadInput(f"has more than {_MOST_ENTRIES:,} files and folders", field=top)
        for name in names:
            path = os.path.join(folder, name)
            mode = os.stat(path).st_mode
            if stat.S_ISDIR(mode):
                folders.append(path)
            elif not name.lower().endswith(_ENDINGS):
                found.passed_over.append(path)
            elif stat.S_ISREG(mode):
                found.files.append(path)
            else:  # reading a pipe could wait for ever
                raise BadInput("is not a regular file", field=path)
    return found
