"""Making anyone's text fit for a record, a log line or a terminal."""

import json
import re
from contextlib import suppress

RECORD_BYTES = 8192
_CUT = " [cut]"
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
# Control characters, line separators, and the marks that reverse the direction of text.
_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def storable(text: str, most_bytes: int = RECORD_BYTES) -> str:
    """Text that PostgreSQL can store."""
    if len(text) <= most_bytes and text.isascii() and "\0" not in text:
        return text
    data = _UNSTORABLE.sub("\ufffd", text[: most_bytes + 1]).encode()
    if len(data) <= most_bytes:
        return data.decode()
    return data[: most_bytes - len(_CUT)].decode(errors="ignore") + _CUT


def printable(text: str) -> str:
    """One line that a terminal shows and does not obey."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(value: object) -> str:
    return " ".join(str(value).split())


def text_of(value: object) -> str:
    try:
        return str(value)
    except Exception:  # what a user's handler hands us may not even print
        return f"<{type(value).__name__}>"


def exception_text(error: BaseException) -> str:
    return f"{type(error).__name__}: {text_of(error)}".removesuffix(": ")


def detail_text(result: object) -> str | None:
    """What a handler returned. Its work is done, so this must not fail, whatever that is."""
    if result is None or isinstance(result, str):
        return result
    with suppress(Exception):
        if isinstance(result, dict | list):
            return json.dumps(result, ensure_ascii=False, default=str)
    return text_of(result)
