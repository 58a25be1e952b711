"""The one printer. Data goes to stdout and messages to stderr; stored text is never obeyed."""

import os
import re
import shutil
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, TextIO

from jobs.payload import dumps
from jobs.text import printable

_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_GAP = "  "
_LABEL_WIDTH = 13
_ROOMY = 24  # a name or an error gets this much before a column that may be dropped gets any
_CRAMPED = 12  # and this much before any other column is cut
_NARROWEST = 2  # a character and the ellipsis
_NAMES = ("job", "queue")  # cut in the middle: long names tend to share their start
# JSON itself escapes only the controls below the space.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_SPOOL_BYTES = 4 * 1024 * 1024  # how much of a LongTable is in memory
_unread: set[TextIO] = set()


class Styled(NamedTuple):
    text: str
    style: str = ""


Text = str | Styled | list[Styled]


def _parts(text: Text) -> list[Styled]:
    if isinstance(text, str):
        return [Styled(printable(text))]
    parts = text if isinstance(text, list) else [text]
    return [Styled(printable(part.text), part.style) for part in parts]


def is_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


@contextmanager
def _writing(stream: TextIO) -> Iterator[None]:
    """If the reader has left, the command still runs to its end, and so to its true exit code."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        _unread.add(stream)


def verbatim(text: str) -> None:
    with _writing(sys.stdout):
        sys.stdout.write(text)


def flush() -> bool:
    """False once stdout is known to have no reader."""
    with _writing(sys.stdout):
        sys.stdout.flush()
    return sys.stdout not in _unread


def _write(parts: list[Styled], colour: bool) -> None:
    texts = [_painted(part) if colour else part.text for part in parts]
    verbatim("".join(texts).rstrip(" ") + "\n")


def _painted(part: Styled) -> str:
    if not part.style or not part.text.strip():
        return part.text
    return f"\033[{_STYLES[part.style]}m{part.text}\033[0m"


def _colour() -> bool:
    return is_terminal() and not os.environ.get("NO_COLOR")


def line(*texts: Text) -> None:
    """One line of data."""
    _write([part for text in texts for part in _parts(text)], _colour())


def labelled(label: str, text: Text) -> None:
    """One value of a record. Its further lines are aligned with its first."""
    lines = [text]
    if isinstance(text, str):
        lines = [each.expandtabs() for each in text.replace("\r\n", "\n").split("\n")]
    for each in lines:
        line(Styled(f"{label:<{_LABEL_WIDTH}} ", "bold"), each)
        label = ""


def say(*lines: str) -> None:
    """A message for the person, which a pipe does not carry."""
    flush()  # keeps the order where both go to one place
    with _writing(sys.stderr):
        print(*map(printable, lines), sep="\n", file=sys.stderr)


def progress(text: str) -> None:
    """Overwrite the last progress, on a terminal only. Empty text clears it."""
    if sys.stderr.isatty():
        print(f"\r{text}\033[K", end="", file=sys.stderr, flush=True)


def job_progress(doing: str) -> Callable[[int, int], None]:
    def tell(done: int, total: int) -> None:
        progress(f"{doing} {done:,} of {total:,} jobs" if done < total else "")

    return tell


def clear() -> None:
    print("\033[H\033[J", end="")


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    wide = sum(1 for character in text if unicodedata.east_asian_width(character) in ("W", "F"))
    combining = sum(1 for character in text if unicodedata.combining(character))
    return len(text) + wide - combining


def _head(text: str, room: int) -> str:
    head = text[:room]
    while width_of(head) > room:
        head = head[:-1]
    return head


def _fit(parts: list[Styled], width: int, keep_end: bool) -> list[Styled]:
    """Padded or cut to exactly `width` columns."""
    whole = "".join(part.text for part in parts)
    if (size := width_of(whole)) <= width:
        return [*parts, Styled(" " * (width - size))]
    end = _head(whole[::-1], width // 2)[::-1] if keep_end else ""
    kept, room = [], width - 1 - width_of(end)
    for text, style in parts:
        head = _head(text, room)
        kept.append(Styled(head, style))
        room -= width_of(head)
        if head != text:
            break
    return [*kept, Styled(f"…{end}" + " " * room)]


def table(
    headings: Sequence[str],
    rows: Iterable[Sequence[Text]],
    drop: Sequence[str] = (),
    cut: Sequence[str] = (),
) -> None:
    """Aligned columns. A pipe gets everything.

    To fit a terminal, the columns in `drop` go, in that order; then those in `cut` are shortened.
    """
    head = [Styled(heading.upper(), "bold") for heading in headings]
    cells = [dict(zip(headings, map(_parts, row), strict=True)) for row in (head, *rows)]
    widths = {h: max(width_of("".join(p.text for p in row[h])) for row in cells) for h in headings}
    if is_terminal():
        _squeeze(widths, drop, cut)
    colour = _colour()
    for row in cells:
        fitted = [[*_fit(row[h], width, h in _NAMES), Styled(_GAP)] for h, width in widths.items()]
        _write([part for cell in fitted for part in cell], colour)


def _squeeze(widths: dict[str, int], drop: Sequence[str], cut: Sequence[str]) -> None:
    columns = shutil.get_terminal_size().columns

    def excess(free_text: int | None = None) -> int:
        sizes = [min(w, free_text or w) if h in cut else w for h, w in widths.items()]
        return sum(sizes) + len(_GAP) * (len(sizes) - 1) - columns

    for heading in drop:
        if excess(_ROOMY) > 0:
            del widths[heading]
    for headings, narrowest in ((cut, _CRAMPED), (widths, _NARROWEST)):
        shrinkable = [heading for heading in headings if heading in widths]
        while shrinkable and excess() > 0:
            widest = max(shrinkable, key=widths.__getitem__)
            if widths[widest] <= narrowest:
                break
            widths[widest] -= 1


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def json(value: Any, depth: int = 1) -> None:
    """Print JSON with one member to a line, down to `depth` levels."""
    _write_bytes(_json_bytes(_indented(value, depth, "\n") + "\n"))


def _json_bytes(text: str) -> bytes:
    escaped = _UNSAFE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return escaped.encode(errors="backslashreplace")


def _write_bytes(data: bytes) -> None:
    flush()
    with _writing(sys.stdout):
        sys.stdout.buffer.write(data)


def _indented(value: Any, depth: int, margin: str) -> str:
    if not depth or not value or not isinstance(value, dict | list):
        return dumps(value)
    inner = margin + "  "
    if isinstance(value, list):
        members = [inner + _indented(member, depth - 1, inner) for member in value]
        return "[" + ",".join(members) + margin + "]"
    members = [
        f"{inner}{dumps(key)}: {_indented(member, depth - 1, inner)}"
        for key, member in value.items()
    ]
    return "{" + ",".join(members) + margin + "}"


class LongTable:
    """The last member of a JSON object, kept in a temporary file. It prints as json() would."""

    def __init__(self, key: str, depth: int) -> None:
        self._key, self._depth = key, depth

    def __enter__(self) -> Self:
        from tempfile import SpooledTemporaryFile

        self._spool = SpooledTemporaryFile(_SPOOL_BYTES)
        return self

    def __exit__(self, *exception: object) -> None:
        self._spool.close()

    def extend(self, members: Iterable[tuple[str, Any]]) -> None:
        margin, depth = "\n    ", self._depth - 2  # inside the object and this table
        for key, value in members:
            comma = "," if self._spool.tell() else ""
            text = f"{comma}{margin}{dumps(key)}: {_indented(value, depth, margin)}"
            self._spool.write(_json_bytes(text))

    def print_after(self, others: dict[str, Any]) -> None:
        frame = _indented(others | {self._key: {}}, self._depth, "\n")
        before, _, after = frame.rpartition("{}")
        margin = "\n  " if self._spool.tell() else ""
        _write_bytes(_json_bytes(before + "{"))
        self._spool.seek(0)
        while chunk := self._spool.read(_SPOOL_BYTES):
            _write_bytes(chunk)
        _write_bytes(_json_bytes(margin + "}" + after + "\n"))
