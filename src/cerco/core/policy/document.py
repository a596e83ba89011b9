"""From a policy file's bytes to plain data, however the file was saved."""

import json
import re
import tomllib
from collections.abc import Callable
from typing import Any

from cerco.core.host.text import decoded, quoted
from cerco.core.policy.shape import Location
from cerco.core.policy.value_checks import huge_number, too_large
from cerco.errors import PolicyError

_DEEPEST = 16
_LONGEST_KEY = 200  # searching for a longer one would take seconds
# Closing quotes are optional, which keeps the scan linear on broken files.
STRING_OR_COMMENT = re.compile(
    r'''"""(?:[^"\\]|\\.|"(?!""))*+"*|\'\'\'(?:[^']|'(?!''))*+'*'''
    r"""|"(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|#[^\n]*+""",
    re.DOTALL,
)

Locator = Callable[[Location], str]


def parse_document(label: str, content: bytes) -> tuple[Any, Locator]:
    """The file's data, and a function that says where in the file a key stands."""
    text = decode(label, content)
    skeleton = STRING_OR_COMMENT.sub(lambda match: "" if match[0][0] == "#" else '""', text)
    if not skeleton.strip():
        raise PolicyError(
            f"{label} is empty. Write `version = 1` in it for the default policy, or delete it."
        )
    if fence := re.match(r"\s*```", text):
        line = fence[0].count("\n") + 1
        raise PolicyError(f"{label}, line {line}: this is a Markdown fence. Remove the ``` lines.")
    _check_nesting(label, skeleton)
    is_json = label.lower().endswith(".json") or skeleton.lstrip().startswith("{")
    data = _parse_json(label, text) if is_json else _parse_toml(label, text)
    if (key := huge_number(data)) is not None:
        raise PolicyError(f"{_locate(label, text, key)}: {too_large(key)}")
    return data, lambda key: _locate(label, text, key)


def decode(label: str, content: bytes) -> str:
    try:
        text = decoded(content)
    except UnicodeDecodeError:
        raise PolicyError(f"{label} is not a text file. Save it as UTF-8.") from None
    if not re.search("[\udc80-\udcff]", text):
        return text
    # A legacy code page does no harm in a comment. In a path, a guess could miss the file.
    text = STRING_OR_COMMENT.sub(lambda match: "" if match[0][0] == "#" else match[0], text)
    if stray := re.search("[\udc80-\udcff]", text):
        line = text.count("\n", 0, stray.start()) + 1
        raise PolicyError(f"{label}, line {line}: this is not UTF-8. Save the file as UTF-8.")
    return text


def _check_nesting(label: str, skeleton: str) -> None:
    """The parsers recurse on brackets, and take quadratic time on long dotted keys."""
    depth = dots = 0
    for match in re.finditer(r"[][{}.,=\n]", skeleton):
        char = match[0]
        depth = max(0, depth + (char in "[{") - (char in "]}"))
        dots = dots + 1 if char == "." else 0
        if max(depth, dots) > _DEEPEST:
            raise PolicyError(
                f"{label} is nested more than {_DEEPEST} levels deep, which no policy needs. "
                "See `cerco policy schema` for the shape."
            )


def _parse_toml(label: str, text: str) -> Any:
    try:
        return tomllib.loads(text)
    except ValueError as error:
        problem, _, position = str(error).partition(" (at ")
        if not position and (digits := re.search(r"[0-9_]{600}", text)):
            number = text.count("\n", 0, digits.start()) + 1
            raise PolicyError(f"{label}, line {number}: {too_large(())}") from None
        lines = text.rstrip("\n").split("\n")
        found = re.match(r"line (\d+)", position)
        number = min(int(found[1]), len(lines)) if found else len(lines)
        line = lines[number - 1].strip()
        raise PolicyError(
            f"{label}, line {number}: not valid TOML ({problem[:100]}) in {quoted(line)}. "
            f"{_syntax_hint(problem, line)}"
        ) from None


def _syntax_hint(problem: str, line: str) -> str:
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return "Use straight quotes."
    if re.search("[\u00a0\u200b\ufeff]", line):
        return "Retype the line: it holds an invisible character."
    if re.match(r"[\w.-]+\s*:", line):
        return "Write = between a key and its value."
    if "\\" in line:
        return "Separate folders with /, not with a backslash."
    if "twice" in problem or "overwrite" in problem:
        return "Each key and section may appear once; merge them."
    return 'Write entries as key = ["text", "text"], with quotes, commas and closing brackets.'


def _parse_json(label: str, text: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if key in table:
                raise PolicyError(f"{label}: the key {quoted(key)} appears twice. Merge them.")
            table[key] = value
        return table

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except ValueError as error:
        where = f"{label}, line {error.lineno}" if hasattr(error, "lineno") else label
        raise PolicyError(
            f"{where}: not valid JSON ({getattr(error, 'msg', 'a number is too long')}). "
            "Check the double quotes and commas; JSON allows neither comments nor a comma after "
            "the last entry."
        ) from None


def _locate(label: str, text: str, key: Location) -> str:
    """Finds each part of the key after the one before it. The parsers keep no positions."""
    at, line = 0, None
    for part in key:
        if len(part) > _LONGEST_KEY:
            break
        name = re.escape(part)
        pattern = rf"""^(?:[^#\n]*?[\[{{,.\s])??["']?({name})["']?[ \t]*[=:.\]]"""
        if found := re.compile(pattern, re.MULTILINE).search(text, text.rfind("\n", 0, at) + 1):
            at = found.start(1)
            line = text.count("\n", 0, at) + 1
    return f"{label}, line {line}" if line else label
