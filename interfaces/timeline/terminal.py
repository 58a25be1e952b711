"""The timeline in characters. Each mark can be told from the others without its colour."""

import shutil
import textwrap
from itertools import groupby
from typing import NamedTuple

from interfaces.commands import output, records
from interfaces.commands.output import Styled, Text
from interfaces.commands.status import MARKS, painted_state, print_hindrances
from interfaces.timeline import findings
from interfaces.timeline.axis import share, ticks
from interfaces.timeline.chart import Chart, Row, is_solid
from interfaces.timeline.findings import SLOW, length
from interfaces.timeline.forecast import EXPECTED
from sql.store.timeline import Bar, Window

_RAN, _BRIEF, _SLOW, _TO_COME, _WAITED, _NOW = "━", "·", "█", "░", "_", "│"
_MEANINGS = {
    _RAN: "ran",
    _BRIEF: "brief",
    _SLOW: "over twice its usual time",
    _WAITED: "waited",
    **{mark: kind for kind, mark in MARKS.items() if kind != "succeeded"},
    _TO_COME: "expected",
}
# Where several fall into one column, the later of these shows.
_PRECEDENCE = " " + _NOW + _WAITED + _BRIEF + _TO_COME + _RAN + _SLOW + "ws>?F"
_HEIGHTS = "▁▂▃▄▅▆▇█"
_LARGEST_DIGIT = 9
_BRIEF_BELOW_COLUMNS = 0.2
_COLUMNS_OF_A_PIPE = 120
_COLUMNS_PER_TICK = 8
_FEWEST_COLUMNS = 12  # for the names, and for the bars
_NAMES_SHARE = 0.25
_GAPS = 6  # between four columns


class _Scale(NamedTuple):
    window: Window
    columns: int

    def column(self, at: float) -> int:
        return min(self.columns - 1, int(share(at, self.window) * self.columns))

    def between(self, start: float, end: float) -> range:
        """An end on the very edge of a column does not reach into it."""
        return range(self.column(start), self.column(max(start, end - 0.001)) + 1)

    def blank(self) -> list[Styled]:
        cells = [Styled(" ")] * self.columns
        if self.window.ahead_until > self.window.until:
            cells[self.column(self.window.until)] = Styled(_NOW, "dim")
        return cells


def draw(chart: Chart) -> None:
    width = shutil.get_terminal_size((_COLUMNS_OF_A_PIPE, 0)).columns
    print_hindrances(chart.situation)
    _paragraph([Styled(findings.heading(chart), "bold")], width)
    if not chart.telling:
        output.say("Define a job with `scheduler add` or `scheduler apply`.")
        return
    output.line()
    drawn = _table(chart, width)
    legend = [f"{mark}\xa0{text}" for mark, text in _MEANINGS.items() if mark in drawn]
    for line in textwrap.wrap("   ".join(legend), width):
        output.line(Styled(line.replace("\xa0", " "), "dim"))
    if found := findings.findings(chart):
        output.line()
    for kind, subject, text in found:
        name = Styled(subject, "yellow") if kind == SLOW else records.painted(kind, subject)
        _paragraph([name, Styled(f" {text}")], width)
    if notes := findings.omissions(chart):
        output.say(" ".join([*notes, "A PATTERN or -n N shows others."]))


def _paragraph(parts: list[Styled], width: int) -> None:
    """Broken between words, unless it goes to a pipe."""
    line: list[Styled] = []
    for text, style in parts:
        for word in text.split():
            used = sum(output.width_of(part.text) for part in line)
            if line and output.is_terminal() and used + output.width_of(word) > width:
                output.line(_joined(line))
                line = [Styled("  ")]
            line.append(Styled(f"{word} ", style))
    output.line(_joined(line))


def _table(chart: Chart, width: int) -> set[str]:
    """Returns the marks that it used."""
    rows = chart.rows
    longest, usual = [_longest(row) for row in rows], [length(row.usual) for row in rows]
    names = max(len("at once"), *(output.width_of(row.name) for row in rows))
    room = width - _GAPS - min(names, max(_FEWEST_COLUMNS, int(width * _NAMES_SHARE)))
    peak = max((level.most for level in chart.at_once), default=0)
    room -= max(len("longest"), len(f"up to {peak:,}"), *(len(cell.text) for cell in longest))
    room -= max(len("usual"), *map(len, usual))
    scale = _Scale(chart.window, max(_FEWEST_COLUMNS, room))
    tracks = [_track(row, scale) for row in rows]
    lines: list[list[Text]] = [
        [row.name, took, Styled(usually, "dim"), _joined(track)]
        for row, took, usually, track in zip(rows, longest, usual, tracks, strict=True)
    ]
    lines.append(
        [Styled("at once", "bold"), f"up to {peak:,}", "", _joined(_at_once(chart, scale, peak))]
    )
    output.table(("job", "longest", "usual", _axis(scale)), lines, cut=("job",))
    return {cell.text for track in tracks for cell in track}


def _longest(row: Row) -> Styled:
    if row.slowest:
        return Styled(f"{length(row.longest)} {findings.times_usual(row, row.slowest)}", "yellow")
    return Styled(length(row.longest))


def _axis(scale: _Scale) -> str:
    window, text = scale.window, " " * scale.columns
    labels = ticks(window, max(2, scale.columns // _COLUMNS_PER_TICK))
    placed = [(scale.column(at), f"╷{label}") for at, label in labels]
    if window.ahead_until > window.until:
        placed.insert(0, (scale.column(window.until), "╷now"))
    for column, label in placed:
        end = column + len(label)
        if end <= scale.columns and text[max(0, column - 1) : end + 1].isspace():
            text = text[:column] + label + text[end:]
    return text


def _track(row: Row, scale: _Scale) -> list[Styled]:
    cells = scale.blank()
    for bar in row.bars:
        for column, mark in _marks(bar, scale):
            if _PRECEDENCE.index(mark.text) > _PRECEDENCE.index(cells[column].text):
                cells[column] = mark
    if note := row.note:
        start = scale.columns - len(note)
        if start > 0 and all(cell.text in (" ", _NOW) for cell in cells[start - 1 :]):
            cells[start:] = [painted_state(note) if note == row.state else Styled(note, "dim")]
    return cells


def _marks(bar: Bar, scale: _Scale) -> list[tuple[int, Styled]]:
    brief = _BRIEF_BELOW_COLUMNS * scale.window.length / scale.columns
    body = _TO_COME if bar.kind == EXPECTED else _RAN
    if bar.end - bar.start < brief or not is_solid(bar):
        body = _BRIEF
    mark = records.painted(bar.kind, _SLOW if bar.slow else body)
    if bar.kind == EXPECTED:
        mark = Styled(body, "dim")
    columns = scale.between(bar.start, bar.end)
    marks = [(column, mark) for column in columns]
    if bar.firings == 1 and bar.start - bar.due >= brief:
        marks += [(column, Styled(_WAITED, "dim")) for column in scale.between(bar.due, bar.start)]
    if bar.kind not in ("succeeded", EXPECTED):
        marks.append((columns[-1], records.painted(bar.kind, MARKS[bar.kind])))
    return marks


def _at_once(chart: Chart, scale: _Scale, peak: int) -> list[Styled]:
    """Digits while they suffice, and otherwise heights."""
    cells, most = scale.blank(), [0] * scale.columns
    for level in chart.at_once:
        mark = str(level.most)
        if peak > _LARGEST_DIGIT:
            mark = _HEIGHTS[(len(_HEIGHTS) * level.most - 1) // peak]
        for column in scale.between(level.start, level.end):
            if level.most > most[column]:
                most[column] = level.most
                cells[column] = Styled(mark, "bold" if level.throughout > 1 else "dim")
    return cells


def _joined(cells: list[Styled]) -> list[Styled]:
    """Neighbours of one style are painted in one piece."""
    runs = groupby(cells, key=lambda cell: cell.style)
    return [Styled("".join(cell.text for cell in run), style) for style, run in runs]
