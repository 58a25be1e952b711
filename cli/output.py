"""The one printer. Data goes to stdout and messages to stderr; stored text is never obeyed."""

import os
import re
import shutil
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from handlers.payload import dumps
from handlers.report import printable

_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "magenta": 35, "cyan": 36}
_GAP = "  "
_NARROWEST = 10


class Styled(NamedTuple):
    text: str
    style: str = ""


Text = str | Styled | list[Styled]


def _parts(text: Text) -> list[Styled]:
    parts = [Styled(text)] if isinstance(text, str) else text if isinstance(text, list) else [text]
    return [Styled(printable(part.text), part.style) for part in parts]


def is_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def _write(parts: list[Styled], colour: bool) -> None:
    painted = (f"\033[{_STYLES[s]}m{text}\033[0m" if colour and s else text for text, s in parts)
    print("".join(painted).rstrip(" "))


def _colour() -> bool:
    return is_terminal() and not os.environ.get("NO_COLOR")


def line(*texts: Text) -> None:
    """One line of data."""
    _write([part for text in texts for part in _parts(text)], _colour())


def say(*lines: str) -> None:
    """A message for the person, which a pipe does not carry."""
    print(*map(printable, lines), sep="\n", file=sys.stderr)


def progress(text: str) -> None:
    """Overwrite the last progress, on a terminal only. Empty text clears it."""
    if sys.stderr.isatty():
        print(f"\r{text}\033[K", end="", file=sys.stderr, flush=True)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        (unicodedata.east_asian_width(c) in "WF") + (not unicodedata.combining(c)) for c in text
    )


def _fit(parts: list[Styled], width: int) -> list[Styled]:
    """Padded or cut to exactly `width` columns."""
    size = _width("".join(part.text for part in parts))
    if size <= width:
        return [*parts, Styled(" " * (width - size))]
    kept, room = [], width - 1
    for text, style in parts:
        head = text[:room]
        while _width(head) > room:
            head = head[:-1]
        kept.append(Styled(head, style))
        room -= _width(head)
        if head != text:
            break
    return [*kept, Styled("…" + " " * room)]


def table(headings: Sequence[str], rows: Iterable[Sequence[Text]]) -> None:
    """Aligned columns. On a terminal the widest are cut to fit; a pipe gets everything."""
    head = [Styled(heading.upper(), "bold") for heading in headings]
    cells = [[_parts(cell) for cell in row] for row in (head, *rows)]
    widths = [
        max(_width("".join(part.text for part in cell)) for cell in column)
        for column in zip(*cells, strict=True)
    ]
    if is_terminal():
        room = shutil.get_terminal_size().columns - len(_GAP) * (len(widths) - 1)
        while sum(widths) > room and max(widths) > _NARROWEST:
            widths[widths.index(max(widths))] -= 1
    colour = _colour()
    for row in cells:
        fitted = [[*_fit(cell, w), Styled(_GAP)] for cell, w in zip(row, widths, strict=True)]
        _write([part for cell in fitted for part in cell], colour)


def json(value: Any, depth: int = 1) -> None:
    """Print JSON with one member to a line, down to `depth` levels."""
    # JSON itself escapes only the controls below the space.
    unsafe = "[\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
    text = re.sub(unsafe, lambda found: f"\\u{ord(found[0]):04x}", _indented(value, depth, "\n"))
    sys.stdout.flush()
    sys.stdout.buffer.write(f"{text}\n".encode(errors="backslashreplace"))


def _indented(value: Any, depth: int, margin: str) -> str:
    if not depth or not value or not isinstance(value, dict | list):
        return dumps(value)
    inner = margin + "  "
    if isinstance(value, list):
        return f"[{','.join(inner + _indented(v, depth - 1, inner) for v in value)}{margin}]"
    members = (f"{inner}{dumps(k)}: {_indented(v, depth - 1, inner)}" for k, v in value.items())
    return f"{{{','.join(members)}{margin}}}"
