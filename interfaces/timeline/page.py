"""The timeline as one page of HTML and SVG, with no script. Details are tooltips."""

import html
from collections.abc import Iterator
from itertools import groupby

from interfaces.commands.output import counted
from interfaces.commands.status import hindrances
from interfaces.timeline import findings
from interfaces.timeline.axis import clock, share, ticks
from interfaces.timeline.chart import TROUBLE, Chart, Level, Row, is_solid
from interfaces.timeline.findings import length
from interfaces.timeline.forecast import EXPECTED
from interfaces.timeline.style import POLICY, STYLE
from jobs.text import one_line, printable
from sql.store.timeline import Bar, Window

MOST_BYTES = 950_000
_MOST_BARS_OF_A_KIND = (300, 100, 40, 20, 10, 5, 2)  # in a row; tried in turn until the page fits
_MOST_TICKS = 12
_SHADED = 2  # slow firings whose time is shaded across all rows
# Shares of the axis.
_VISIBLE = 0.002
_CROWDED = 0.005
_LABEL_ROOM = 0.06
_LOAD_HEIGHT, _LOAD_LABEL = 46, 13  # pixels
_SYMBOLS = {"failed": "✕", "unknown": "?", "skipped": "s", "warned": "!", "running": "►"}
_HATCHING = (
    '<svg class="defs"><pattern id="over" width="5" height="5" patternUnits="userSpaceOnUse" '
    'patternTransform="rotate(45)"><rect width="5" height="5"/><path d="M1 0v5"/></pattern></svg>'
)


def render(chart: Chart, navigation: str = "") -> str:
    """Within MOST_BYTES: bars are merged, and then the least telling jobs are left out."""
    while True:
        top = _top(chart, navigation)
        for most in _MOST_BARS_OF_A_KIND:
            if rows := _rows_within(chart, most, MOST_BYTES - len(top.encode())):
                return f"{top}{rows}</body></html>\n"
        chart = chart._replace(most_rows=len(chart.rows) // 2)


def _rows_within(chart: Chart, most_bars: int, room: int) -> str | None:
    rows = []
    for row in chart.rows:
        rows.append(_row(row, chart.window, most_bars))
        room -= len(rows[-1].encode())
        if room < 0:
            return None
    return "".join(rows) + "</main>"


def _text(text: str) -> str:
    return html.escape(printable(text))


def _title(*lines: str) -> str:
    return "<title>" + "\n".join(_text(line) for line in lines if line) + "</title>"


def _x(at: float, window: Window) -> str:
    return f"{share(at, window):.2%}"


def _extent(start: float, end: float, window: Window) -> str:
    """A rectangle with no width would not be drawn."""
    width = max(0.0001, share(end, window) - share(start, window))
    return f'x="{_x(start, window)}" width="{width:.2%}"'


def _top(chart: Chart, navigation: str) -> str:
    notes = " ".join([f"{findings.heading(chart)}.", *findings.omissions(chart)])
    alarms = "".join(f'<p class="alarm">{_text(h.text)}</p>' for h in hindrances(chart.situation))
    found = "".join(
        f'<li class="{kind}"><i>{kind}</i> <b><bdi>{_text(subject)}</bdi></b> {_text(text)}</li>'
        for kind, subject, text in findings.findings(chart)
    )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Timeline</title><style>{STYLE}</style></head><body>{_HATCHING}\n"
        f"{navigation}<h1>Timeline</h1><p>{_text(notes)}</p>{alarms}<ul>{found}</ul>\n"
        f'<p class="legend">{"".join(_legend(chart))}</p>\n'
        f'<main><svg class="behind">{"".join(_background(chart))}</svg>\n<header>'
        '<div class="row"><span>Running at once <small>pale: briefly</small></span><span></span>'
        f'<svg class="load">{"".join(_load(chart))}</svg></div>\n'
        '<div class="row"><span>Job</span>'
        '<span class="figures"><span>longest</span><span>usual</span></span>'
        f"<svg>{''.join(_axis(chart.window))}</svg></div></header>\n"
    )


def _legend(chart: Chart) -> Iterator[str]:
    """Only of what is drawn."""
    bars = [bar for row in chart.rows for bar in row.bars]
    box = '<rect width="24" y="5" height="12"{}/>'
    stub = '<rect width="10" y="5" height="12"/>'
    samples = [
        (kind, stub + _symbol(kind, "75%") if kind in _SYMBOLS else box.format(""), kind)
        for kind in ("succeeded", *_SYMBOLS, EXPECTED)
        if any(bar.kind == kind for bar in bars)
    ]
    if any(bar.slow for bar in bars):
        samples.append(("slow", box.format(' class="over"'), "beyond its usual time"))
    if any(_waited(bar, chart.window) for bar in bars):
        samples.append(("", '<line x2="24" y1="11" y2="11"/>', "waited"))
    if any(row.firings > 1 for row in chart.rows):
        dots = '<line class="many" x2="24" y1="11" y2="11"/>'
        samples.append(("succeeded", dots, "many brief ones"))
    if chart.frozen_since is not None:
        samples.append(("running", box.format(' class="frozen"'), "frozen"))
    for kind, sample, meaning in samples:
        yield f'<span><svg><g class="{kind}">{sample}</g></svg>{meaning}</span>'


def _axis(window: Window) -> Iterator[str]:
    now = share(window.until, window) if window.ahead_until > window.until else None
    for number, (at, label) in enumerate(ticks(window, _MOST_TICKS)):
        place = share(at, window)
        from_now = 1 if now is None else abs(place - now)
        if min(2 * place, 2 * (1 - place), from_now) > _LABEL_ROOM:
            minor = ' class="minor"' if number % 2 or from_now < 1.5 * _LABEL_ROOM else ""
            yield f'<text x="{place:.2%}" y="15"{minor}>{label}</text>'
    if now is not None:
        yield f'<text class="now" x="{now:.2%}" y="15">now</text>'


def _background(chart: Chart) -> Iterator[str]:
    window = chart.window

    def shade(kind: str, start: float, end: float) -> str:
        return f'<rect class="{kind}" {_extent(start, end, window)} height="100%"/>'

    def rule(kind: str, at: float) -> str:
        return f'<line class="{kind}" x1="{_x(at, window)}" x2="{_x(at, window)}" y2="100%"/>'

    if window.ahead_until > window.until:
        yield shade("ahead", window.until, window.ahead_until)
    if chart.frozen_since is not None and chart.frozen_since < window.ahead_until:
        yield shade("frozen", chart.frozen_since, window.ahead_until)
    for bar in [bar for row in chart.rows if (bar := row.slowest)][:_SHADED]:
        yield shade("slow", bar.start, bar.end)
    for tick in ticks(window, _MOST_TICKS):
        yield rule("tick", tick.at)
    if window.ahead_until > window.until:
        yield rule("now", window.until)


def _load(chart: Chart) -> Iterator[str]:
    window, peak = chart.window, max((level.most for level in chart.at_once), default=0)

    def top(count: int) -> float:
        return round(_LOAD_HEIGHT - (_LOAD_HEIGHT - _LOAD_LABEL) * count / peak, 1)

    def column(level: Level, kind: str, count: int) -> str:
        told = _title(
            f"{clock(level.start, window)} to {clock(level.end, window)}",
            f"up to {level.most:,} at once, {level.throughout:,} throughout",
        )
        return (
            f'<rect class="{kind}{" expected" if level.expected else ""}" '
            f'{_extent(level.start, level.end, window)} y="{top(count)}" '
            f'height="{_LOAD_HEIGHT - top(count):.1f}">{told}</rect>'
        )

    for _, group in groupby(chart.at_once, key=lambda level: level.expected):
        levels = list(group)
        yield from (column(level, "peak", level.most) for level in levels)
        yield from (column(lv, "lasting", lv.throughout) for lv in levels if lv.throughout)
        highest = max(levels, key=lambda level: (level.most, level.throughout))
        middle = _x((highest.start + highest.end) / 2, window)
        yield f'<text x="{middle}" y="{top(highest.most) - 2:.1f}">{highest.most:,}</text>'


def _row(row: Row, window: Window, most_bars: int) -> str:
    about = [row.name]
    if row.plan:
        about.append(f"{row.plan.schedule} ({row.plan.timezone})")
    told = "\n".join(map(_text, [*about, counted(row.firings, "firing")]))
    note = row.note or (f"group {row.plan.group}" if row.plan and row.plan.group else "")
    trouble = next((f" {kind}" for kind in TROUBLE if row.count(kind)), "")
    longest = f"<b>{length(row.longest)}</b>" if row.slowest else length(row.longest)
    bars = _merged(row.bars, window, most_bars)
    bars.sort(key=lambda bar: (bar.slow, bar.kind in _SYMBOLS))  # so that these lie on top
    shapes = "".join(_bar(row, bar, window) for bar in bars)
    if (slowest := row.slowest) and slowest.end < window.ahead_until - _LABEL_ROOM * window.length:
        shapes += (
            f'<g class="slow"><text class="after" x="{_x(slowest.end, window)}" y="15" '
            f'dx="{16 if slowest.kind in _SYMBOLS else 5}">'
            f"{findings.times_usual(row, slowest)}</text></g>"
        )
    return (
        f'<div class="row"><span class="name{trouble}" title="{told}"><bdi>{_text(row.name)}</bdi>'
        f'<small>{_text(note)}</small></span><span class="figures"><span>{longest}</span>'
        f"<span>{length(row.usual)}</span></span><svg>{shapes}</svg></div>\n"
    )


def _merged(bars: list[Bar], window: Window, most: int) -> list[Bar]:
    """Of each kind at most about `most`: those that start in one stretch of time become one."""
    kinds: dict[tuple[str, bool], list[Bar]] = {}
    for bar in bars:
        kinds.setdefault((bar.kind, bar.slow), []).append(bar)
    merged = []
    for alike in kinds.values():
        if len(alike) > most:
            stretches = groupby(alike, key=lambda bar: int(share(bar.start, window) * most))
            alike = [_as_one(list(stretch)) for _, stretch in stretches]
        merged += _crowds_joined(alike, window)
    return merged


def _crowds_joined(bars: list[Bar], window: Window) -> list[Bar]:
    """Brief firings side by side would look like one long one, so they become a dotted band."""
    crowds: list[list[Bar]] = []
    for bar in bars:
        last = crowds[-1][-1] if crowds else None
        is_close = last and bar.start - last.end < _CROWDED * window.length
        if last and is_close and _is_brief(last, window) and _is_brief(bar, window):
            crowds[-1].append(bar)
        else:
            crowds.append([bar])
    return [_as_one(crowd) for crowd in crowds]


def _is_brief(bar: Bar, window: Window) -> bool:
    return bar.longest < _VISIBLE * window.length


def _as_one(bars: list[Bar]) -> Bar:
    if len(bars) == 1:
        return bars[0]
    return bars[-1]._replace(
        start=bars[0].start,
        end=max(bar.end for bar in bars),
        due=bars[0].due,
        firings=sum(bar.firings or 0 for bar in bars) or None,
        busy=sum(bar.busy for bar in bars),
        longest=max(bar.longest for bar in bars),
    )


def _waited(bar: Bar, window: Window) -> bool:
    return bar.firings == 1 and bar.start - bar.due > _VISIBLE * window.length


def _symbol(kind: str, x: str, shift: int = 0) -> str:
    return f'<text x="{x}" dx="{shift}" y="15">{_SYMBOLS[kind]}</text>'


def _bar(row: Row, bar: Bar, window: Window) -> str:
    start, end = _x(bar.start, window), _x(bar.end, window)
    shapes = []
    if _waited(bar, window):
        shapes.append(f'<line x1="{_x(bar.due, window)}" x2="{start}" y1="11" y2="11"/>')
    if is_solid(bar) or bar.end - bar.start < _VISIBLE * window.length:
        shapes.append(f'<rect {_extent(bar.start, bar.end, window)} y="5" height="12"/>')
    else:
        shapes.append(f'<line class="many" x1="{start}" x2="{end}" y1="11" y2="11"/>')
    if bar.slow and bar.firings == 1:
        beyond = _extent(bar.start + (row.usual or 0), bar.end, window)
        shapes.append(f'<rect class="over" {beyond} y="5" height="12"/>')
    if bar.kind in _SYMBOLS:
        shapes.append(_symbol(bar.kind, end, 7))
    return f'<g class="{bar.kind}">{_details(row, bar, window)}{"".join(shapes)}</g>'


def _details(row: Row, bar: Bar, window: Window) -> str:
    if bar.firings == 1:
        what = f"{bar.kind}, {length(bar.longest)}" if bar.longest else bar.kind
        what = f"firing {bar.firing_id}: {what}" if bar.firing_id else what
    else:
        what = f"{bar.firings or 'many'} {bar.kind}, up to {length(bar.longest)} each"
    return _title(
        what,
        f"{clock(bar.start, window)} to {clock(bar.end, window)}",
        f"{findings.times_usual(row, bar)} its usual {length(row.usual)}" if bar.slow else "",
        f"after a wait of {length(bar.start - bar.due)}" if _waited(bar, window) else "",
        one_line(bar.error or ""),
    )
