"""Showing people's text as it was written, while marking whatever could disguise it."""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

# Characters that count as printable and show nothing: fillers, selectors and a blank pattern.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)
_PICTURE = (
    "[\u00a9\u00ae\u203c\u2049\u2122\u2139\u2194-\u27bf\u2934-\u2b55\u3030\u303d\u3297\u3299"
    "\U0001f000-\U0001faff]"
)
_JOINING_LETTER = "[\u0620-\u06ff\u0900-\u0dff]"
# Emoji, Persian and the scripts of India are spelled with invisible characters.
_SPELLING = re.compile(
    f"\U0001f3f4\U000e0067\U000e0062[\U000e0061-\U000e007a]{{3}}\U000e007f"
    f"|[0-9#*]\ufe0f\u20e3"
    f"|{_PICTURE}[\ufe0e\ufe0f]?(?:\u200d{_PICTURE}[\ufe0e\ufe0f]?)*"
    f"|(?<={_JOINING_LETTER})[\u200c\u200d](?={_JOINING_LETTER})"
)
_HARMLESS_IN_PROSE = "\n\t\u00a0\u202f\u3000\u200e\u200f\u061c"
_LOOKALIKE_SCRIPTS = ("CYRILLIC", "GREEK")


def runs(text: str, *, is_exact: bool) -> Iterator[tuple[str, bool]]:
    """The text in pieces, each with whether it is a mark in place of a character.

    `is_exact` is for a tool's arguments. There, direction marks, unusual spaces and Cyrillic or
    Greek letters within a Latin word are marked too.
    """
    if text.isascii() and text.isprintable():
        yield text, False
        return
    spelling = {at for found in _SPELLING.finditer(text) for at in range(*found.span())}
    lookalikes = set(_lookalikes(text)) if is_exact else set()
    harmless, start = "\n" if is_exact else _HARMLESS_IN_PROSE, 0
    for at, char in enumerate(text):
        if char in harmless or at in spelling:
            continue
        is_new_emoji = "\U0001f000" <= char <= "\U0001faff"  # than this Python's tables
        if at in lookalikes or _BLANK.match(char) or not (char.isprintable() or is_new_emoji):
            yield text[start:at], False
            yield char.encode("unicode_escape").decode(), True
            start = at + 1
    yield text[start:], False


def exactly(value: Any) -> str:
    """An argument as one line of plain text, for a chat."""
    return isolated(one_line(value))


def one_line(value: Any) -> str:
    written = json.dumps(value, ensure_ascii=False)
    return "".join(piece for piece, _ in runs(written, is_exact=True))


def isolated(line: str) -> str:
    """Wraps a line so that its right-to-left letters cannot rearrange what stands around it."""
    return f"\u2068{line}\u2069" if has_right_to_left(line) else line


def has_right_to_left(text: str) -> bool:
    return not text.isascii() and any(unicodedata.bidirectional(x) in ("R", "AL") for x in text)


def _lookalikes(text: str) -> Iterator[int]:
    for word in re.finditer(r"\w+", text):
        if not word[0].isascii() and re.search("[A-Za-z]", word[0]):
            for at, char in enumerate(word[0], word.start()):
                if unicodedata.name(char, "").startswith(_LOOKALIKE_SCRIPTS):
                    yield at
