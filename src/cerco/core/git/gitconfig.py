"""Reading and rewriting git's config without running git. `judge` says which settings are safe.

The grammar follows git-config(1). Whatever git might read differently is a ValueError.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping

from cerco.core.host.light_typing import NamedTuple

LARGEST_CONFIG = 4 << 20
_SPACE = " \t\n\r"
_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
_NAME = _LETTERS + "0123456789-"
_ESCAPES = {"\n": "", "n": "\n", "t": "\t", "b": "\b", "\\": "\\", '"': '"'}

# The settings that name a file of plain text, which git reads and never runs.
TEXT_FILES = (
    *("core.excludesfile", "core.attributesfile", "commit.template"),
    *("blame.ignorerevsfile", "diff.orderfile", "mailmap.file"),
)


class Setting(NamedTuple):
    section: str
    subsection: str | None
    key: str
    value: str | None  # None for a bare key, which git reads as true

    @property
    def name(self) -> str:
        parts = (self.section, self.subsection, self.key)
        return ".".join(part for part in parts if part is not None)

    @property
    def family(self) -> str:
        return self.section if self.subsection is None else f"{self.section}.*"

    @property
    def pattern(self) -> str:
        """Its name as git-config(1) lists it, with `*` for the subsection."""
        return f"{self.family}.{self.key}"


def file_named_by(value: str) -> str:
    """The path in a value, without the prefix that lets the file be missing."""
    return value.removeprefix(":(optional)")


def parse(text: str) -> list[Setting]:
    text = _normalised(text)
    return _parse_plain(text) or [setting for setting, _, _ in _scan(text)]


def parse_leniently(content: bytes) -> list[Setting]:
    """Also read what `parse` refuses and git accepts, in order to find what must be protected."""
    text = os.fsdecode(content).replace("\r\n", "\n").replace("\r", " ").replace("\0", "")
    try:
        return parse(text)
    except ValueError:
        return []  # git cannot use it either


def rewrite(text: str, drop: Collection[Setting], add: Collection[Setting]) -> str:
    """The text without some settings and with others. Comments and layout stay."""
    text = _normalised(text)
    kept, at = [], 0
    for setting, start, end in _scan(text):
        if setting in drop:
            before = text[at:start].rstrip(" \t")
            kept.append(before + "\n" if before.endswith("]") else before)
            at = end
    return "".join([*kept, text[at:], *map(_spell, add)])


def _normalised(text: str) -> str:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if "\0" in text or "\r" in text:
        raise ValueError("a NUL or a lone carriage return")
    if text.endswith(("\\", "\\\n")):
        return text + "\n\n"
    return text if text.endswith("\n") else text + "\n"


def _parse_plain(text: str) -> list[Setting] | None:
    """Quickly parse a text as git writes it, which may list hundreds of submodules; else None."""
    if "\\" in text or "#" in text or ";" in text:
        return None
    found = []
    section, subsection = "", None
    for line in text[:-1].split("\n"):
        if line[:1] == "\t":
            key, sign, value = line[1:].partition(" = ")
            if not (sign and key.isalpha() and key.isascii()) or '"' in value:
                return None
            found.append(Setting(section, subsection, key.lower(), value.strip(" \t")))
            continue
        name, space, quoted = line[1:-1].partition(" ")
        is_quoted = quoted[:1] == quoted[-1:] == '"' and quoted.count('"') == 2
        is_header = line[:1] + line[-1:] == "[]" and name.isalpha() and name.isascii()
        if not is_header or (space and not is_quoted):
            return None
        section, subsection = name.lower(), quoted[1:-1] if space else None
    return found


def _scan(text: str) -> list[tuple[Setting, int, int]]:
    """Each setting with its start and end. `text` ends with a newline."""
    found, at = [], 0
    section: tuple[str, str | None] = ("", None)
    while at < len(text):
        char = text[at]
        if char in _SPACE:
            at += 1
        elif char in "#;":
            at = text.index("\n", at)
        elif char == "[":
            section, at = _header(text, at + 1)
        elif char in _LETTERS:
            key_end = _skip(text, at, _NAME)
            sign = _skip(text, key_end, " \t")
            if text[sign] not in "=\n":
                raise ValueError("a key without =")
            value, end = _value(text, sign + 1) if text[sign] == "=" else (None, sign + 1)
            found.append((Setting(*section, text[at:key_end].lower(), value), at, end))
            at = end
        else:
            raise ValueError(f"unexpected {char!r}")
    return found


def _skip(text: str, at: int, chars: str) -> int:
    while text[at] in chars:
        at += 1
    return at


def _header(text: str, at: int) -> tuple[tuple[str, str | None], int]:
    end = _skip(text, at, _NAME + ".")
    section, dot, dotted = text[at:end].lower().partition(".")
    if text[end] == "]" and end > at:
        return (section, dotted if dot else None), end + 1
    at = _skip(text, end, " \t")
    if at == end or text[at] != '"':
        raise ValueError("a malformed section header")
    subsection = [dotted + "."] if dot else []
    at += 1
    while text[at] != '"':
        if text[at] == "\\":
            at += 1
        if text[at] == "\n":
            raise ValueError("an unfinished section header")
        subsection.append(text[at])
        at += 1
    if text[at + 1] != "]":
        raise ValueError("a malformed section header")
    return (section, "".join(subsection)), at + 2


def _value(text: str, at: int) -> tuple[str, int]:
    value, spaces, in_quotes = "", "", False
    while (char := text[at]) != "\n":
        at += 1
        if char in " \t" and not in_quotes:
            spaces += char if value else ""
        elif char in "#;" and not in_quotes:
            at = text.index("\n", at)
        else:
            value, spaces = value + spaces, ""
            if char == '"':
                in_quotes = not in_quotes
            elif char != "\\":
                value += char
            elif text[at] in _ESCAPES:
                value += _ESCAPES[text[at]]
                at += 1
            else:
                raise ValueError("an unknown escape")
    if in_quotes:
        raise ValueError("an unclosed quote")
    return value, at + 1


def _spell(setting: Setting) -> str:
    def quote(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    subsection = "" if setting.subsection is None else " " + quote(setting.subsection)
    value = "" if setting.value is None else " = " + quote(setting.value)
    return f"[{setting.section}{subsection}]\n\t{setting.key}{value}\n"


def as_variables(env: Mapping[str, str], settings: Mapping[str, str]) -> dict[str, str]:
    """The variables that add these to git's settings, where they outweigh those of every file."""
    count = env.get("GIT_CONFIG_COUNT", "")
    first = int(count) if count.isdecimal() else 0
    added = {"GIT_CONFIG_COUNT": str(first + len(settings))}
    for number, (name, value) in enumerate(settings.items(), first):
        added |= {f"GIT_CONFIG_KEY_{number}": name, f"GIT_CONFIG_VALUE_{number}": value}
    return added
