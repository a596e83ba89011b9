"""Makes untrusted text, such as a file's name, safe to print, and prints Cerco's messages."""

from __future__ import annotations

import contextlib
import os
import sys

if sys.platform == "win32":
    from cerco.core.host.paths import as_written

_CONTINUATIONS = bytes(range(0x80, 0xC0))


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes spelled out."""
    if sys.platform == "win32":
        text = as_written(text)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _spell(char) for char in text)


def _spell(char: str) -> str:
    if "\udc80" <= char <= "\udcff":
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char.encode("unicode_escape").decode()


def decoded(content: bytes, errors: str = "strict") -> str:
    """A file's text, with a line feed after each line. Stray bytes in UTF-8 become surrogates."""
    import json
    import re

    encoding = json.detect_encoding(content)  # any text that starts with a mark or with ASCII
    text = content.decode(encoding, "surrogateescape" if "utf-8" in encoding else errors)
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff"))


def native(text: str) -> str:
    """Text that system calls accept: what the locale cannot spell is passed as UTF-8."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode("utf-8", "surrogatepass"))
    return text


def quoted(text: str) -> str:
    """A value for an error message: in quotes, printable, and not too long."""
    return '"' + printable(text if len(text) <= 200 else text[:200] + "...") + '"'


def shell_word(text: str) -> str:
    """One word of a command line that a person may paste."""
    if sys.platform == "win32":
        # Neither cmd nor PowerShell has a quoting that holds for both, so what either would
        # expand is spelled out, and the word then names nothing.
        word = "".join(
            f"\\x{ord(c):02x}" if c in '"$`%!\u201c\u201d\u201e' else c for c in printable(text)
        )
        return word if word and all(c.isalnum() or c in "_-./:~" for c in word) else f'"{word}"'
    if text == "~" or (text.isascii() and text.isalnum()):
        return text
    import shlex  # which most runs are thus spared

    if text.startswith("~/"):
        return "~/" + printable(shlex.quote(text[2:]))
    return printable(shlex.quote(text))


def did_you_mean(word: str, choices: list[str]) -> str:
    """A sentence that offers the nearest choice, or lists them all."""
    import difflib

    near = difflib.get_close_matches(word.lower()[:80], choices, 1)
    return f'Did you mean "{near[0]}"?' if near else f"Choose from: {', '.join(choices)}."


def say(message: str) -> None:
    """Cerco's own words: on stderr, and never able to control the terminal."""
    lines = "\n".join(printable(line) for line in message.split("\n"))
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(f"cerco: {lines}", file=sys.stderr, flush=True)


def without_split_start(data: bytes) -> bytes:
    """Drops the rest of a UTF-8 character that began earlier."""
    return data[:3].lstrip(_CONTINUATIONS) + data[3:]


def without_split_end(data: bytes) -> bytes:
    """Drops the beginning of a UTF-8 character that ends later."""
    for back in range(1, min(3, len(data)) + 1):
        if (lead := data[-back]) not in _CONTINUATIONS:
            length = 1 + (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0)
            return data[:-back] if length > back else data
    return data
