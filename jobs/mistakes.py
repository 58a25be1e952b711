"""Schedules that come from other tools or from habit, and what to tell their writers.

The table only improves the words of a refusal, and never decides one. scheduler.known_mistakes() in
sql/api/14_mistakes.sql has the same rows, so the patterns keep to what both regex dialects share.
"""

from typing import NamedTuple


class Mistake(NamedTuple):
    pattern: str  # for the whole schedule, in lower case and with single spaces
    problem: str
    remedy: str  # may refer to the pattern's groups


# The first that matches is told.
MISTAKES = [
    Mistake(r"""["'`].*""", "it has quotes around it", "leave them out"),
    Mistake(
        r"(?:cron_)?tz ?=.*"
        r"|.* (?:utc|gmt|(?:africa|america|asia|australia|etc|europe|pacific)/\S+)",
        "it names a zone",
        "leave that out, and set the job's timezone",
    ),
    Mistake(
        r"cron ?\(.*|\S+ \S+ (?:\? \S+ \S+|\S+ \S+ \?) (?:\*|\d{4}\S*)",
        "it is in AWS's form, which ends in a year",
        "write only the five fields before the year, with weekdays by name",
    ),
    Mistake(
        r"(?:@?every |rate ?\(|\*/)?(?:\d+ ?)?(?:mo|months?|y|years?)\)?",
        "months and years have no fixed length",
        "use @monthly, @yearly, or five fields such as 0 0 1 */3 *",
    ),
    Mistake(
        r"(?:\*/|rate ?\()(\d{1,9}) ?([smhd])(?:ec|econd|in|inute|our|ay)?s?\)?",
        "an interval is not written that way",
        r"use @every \1\2",
    ),
    Mistake(
        r"(?:at ?\(?)?\d{4}-\d\d-\d\d.*",
        "an instant needs @at",
        "write it like @at 2030-03-01T03:00",
    ),
    Mistake(
        r"(hourly|daily|midnight|weekly|monthly|yearly|annually)", "a macro needs @", r"use @\1"
    ),
    Mistake(
        r"[a-z][a-z].*",
        "words are not understood",
        "write five fields (minute hour day month weekday), or an interval such as @every 90s",
    ),
    Mistake(
        r"@(?:hourly|daily|midnight|weekly|monthly|yearly|annually) .*"
        r"|[\d*]\S* (?:\S+ ){4}(?:[./~$#].*|\S+ .*[a-z].*)",
        "a command or other text follows it",
        "give the schedule alone; what to run is the job's action",
    ),
    Mistake(
        r"(?:\S+ ){2,3}\*/(?:3[2-9]|[4-9]\d|[1-9]\d\d+),\S+ \S+ [a-z\d]+",
        "day of month has a step larger than the field",
        "for a month's first Monday, write * as the day of month and mon#1 as the weekday",
    ),
]
