"""The KEY=TEXT and KEY:=JSON words of a command line."""

from typing import Any

from interfaces.commands.jobs_file import parse_json
from jobs.errors import QUOTED_VALUE, BadInput


def read_words(field: str, words: list[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for word in words:
        left, equals, text = word.partition("=")
        key = left.removesuffix(":")
        if not key or not equals:
            problem = f"{word[:QUOTED_VALUE]!r} is not KEY=TEXT or KEY:=JSON"
            raise BadInput(problem, "quote what has spaces or *", field=field)
        if key in values:
            raise BadInput(f"{key!r} is given twice", field=field)
        try:
            values[key] = text if key == left else parse_json(text)
        except (ValueError, RecursionError) as error:
            problem = f"{key}:= needs JSON ({error})"
            raise BadInput(problem, f"for text, use {key}=", field=field) from None
    return values
