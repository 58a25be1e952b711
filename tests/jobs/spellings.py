"""Schedules as people write them: model-labelled cases, and seeded ones by the thousand."""

import csv
from pathlib import Path

from jobs.schedule import LOOKALIKES


def _table(name):
    text = Path(__file__).with_name(name).read_text("utf-8").replace("<NBSP>", "\xa0")
    lines = [line for line in text.splitlines() if not line.startswith("#")]
    return list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))


TYPED = _table("typed.tsv") + _table("pasted.tsv")
KNOWN = [case["schedule"] for case in TYPED + _table("schedules.tsv")]
_PIECES = [
    *"0123456789*,-/#?$LlWwMm.:+TZ@~_'\"\\%( \t\n\v\x1f\x85\xe9\u0663\u0130\u212a\U0001f552",
    *"".join(LOOKALIKES.values()),
    *["", "", "", "00", "sun", "jul", "-7", " *", " ?", "9" * 30, " " * 985],
]


def generated(rng):
    """Mostly sound, leaning to the days that few months have."""

    def field(low, high, *special):
        a, b, step = rng.randint(low, high), rng.randint(low, high), rng.randint(1, high + 1)
        forms = ["*", f"*/{step}", f"{a}", f"{a}-{b}", f"{a}-{b}/{step}", f"{a}/{step}", *special]
        return ",".join(rng.choices(forms, k=rng.choice([1, 1, 1, 2])))

    def part():
        number = rng.choice(["0", "1", "5", "90", "1.5", "0.0000005", "2000", "36525", "40000"])
        unit = rng.choice(["s", "m", "M", "h", "H", "d", "w", "ms", "MS", "Min", "hours", "Second"])
        return number + rng.choice(["", " "]) + unit

    if rng.random() < 0.15:
        return rng.choice(["@every ", "@EVERY ", "Every ", ""]) + rng.choice(["", part()]) + part()
    if rng.random() < 0.05:
        pattern = rng.choice(["", " ", " *", " Reports.*", "  a/[!b-d]?", " a b", " 'a'", "s"])
        return rng.choice(["@trouble", " @Trouble"]) + pattern + rng.choice(["", "", "x" * 200])
    if rng.random() < 0.1:
        day = rng.choice(["2090-03-01", "2090-02-29", "2020-01-01", "0001-01-01", "9998-12-31"])
        time = rng.choice(["", "T03:00", " 23:59:59.5", "t24:00", "T03:00:60"])
        return f"@at {day}{time}{rng.choice(['', '', 'z', '+01', '-1430', '+05:45'])}"
    late, nth = rng.randint(26, 31), rng.randint(1, 5)
    fields = [
        *rng.choice([[], [], [field(0, 59)]]),
        field(0, 59),
        field(0, 23),
        field(1, 31, "L", "LW", "?", "1-7", "22-28", f"{late}", f"{late}W", f"L-{late}", "1W"),
        field(1, 12, "2", "feb", "FEB", "2", "apr"),
        field(0, 7, "*", "*/7", "?", "MON", "friday", f"sun#{nth}", f"2#{nth}", "5L", "sat-tue"),
    ]
    return " ".join(fields)


def mutated(rng):
    """Near the edge of what is allowed: with up to two pieces changed."""
    text = rng.choice(KNOWN) if rng.random() < 0.4 else generated(rng)
    for _ in range(rng.choice([0, 0, 1, 1, 2])):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(_PIECES) + text[at + rng.randint(0, 1) :]
    return text
