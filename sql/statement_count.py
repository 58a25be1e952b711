"""Finding the statements in a text, to tell whether the server had finished all of them."""

import re

_TOKEN = re.compile(
    rb"""  (?P<blank>        \s+ | --[^\r\n]* )
         | (?P<comment>      /\* )
         | (?P<escaped>      [eE]'(?:[^'\\]|\\.|'')*+' )
         | (?P<string>       '[^']*' )
         | (?P<dollars>      \$(?:[A-Za-z_\x80-\xff][\w\x80-\xff]*)?\$ )
         | (?P<word>         [A-Za-z_\x80-\xff][\w$\x80-\xff]* )
         | "[^"]*" | . """,
    re.VERBOSE | re.DOTALL,
)
_COMMENT_MARK = re.compile(rb"/\*|\*/")


def first_words(text: bytes) -> list[bytes] | None:
    """Of each statement that the server has parsed. None where only the server could tell."""
    words = []
    position = depth = 0
    in_statement = False
    while token := _TOKEN.match(text, position):
        kind, value, position = token.lastgroup, token[0], token.end()
        if kind == "comment":
            position = _end_of_comment(text, position)
        elif value == b";" and not depth:
            in_statement = False
        elif kind != "blank" and not in_statement:
            words.append(value.upper())
            in_statement = True
        if kind == "dollars":
            position = text.index(value, position) + len(value)
        elif value in (b"(", b")"):  # a rule's actions have semicolons between parentheses
            depth += 1 if value == b"(" else -1
        elif _is_ambiguous(kind, value):
            return None
    return words


def _is_ambiguous(kind: str | None, value: bytes) -> bool:
    if kind == "string":  # whether it ends here depends on standard_conforming_strings
        return value.endswith(b"\\'")
    return kind == "word" and value.lower() == b"atomic"  # a body with semicolons may follow


def _end_of_comment(text: bytes, position: int) -> int:
    depth = 1
    for mark in _COMMENT_MARK.finditer(text, position):
        depth += 1 if mark[0] == b"/*" else -1
        if not depth:
            return mark.end()
    return len(text)
