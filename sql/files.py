"""Reading the SQL files that come with the program."""

import re
from importlib.resources import files


def read_folder(name: str) -> dict[str, str]:
    entries = sorted(files("sql").joinpath(name).iterdir(), key=lambda entry: entry.name)
    return {e.name: e.read_text("utf-8") for e in entries if e.name.endswith(".sql")}


def _named(text: str) -> dict[str, str]:
    """Split a file at its `-- name:` lines. Comments stay behind: they mention parameters."""
    parts = re.split(r"^-- name: (\w+)\n", text, flags=re.MULTILINE)
    return {
        name: re.sub(r"^ *--.*\n", "", body, flags=re.MULTILINE).strip()
        for name, body in zip(parts[1::2], parts[2::2], strict=True)
    }


# Read at import: the single file may be replaced under a running daemon.
QUERY_FILES = {name: _named(text) for name, text in read_folder("queries").items()}
QUERIES = {name: query for file in QUERY_FILES.values() for name, query in file.items()}
