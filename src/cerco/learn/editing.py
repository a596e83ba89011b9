"""Changing one thing in a policy's text, and nothing else."""

import contextlib
import json
import re
import tomllib
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from cerco.core.host.text import printable, quoted
from cerco.core.policy.document import STRING_OR_COMMENT
from cerco.core.policy.settings import FORMAT_VERSION
from cerco.errors import PolicyError

KEYS = ("files.read", "files.write", "network.allow", "network.sockets")

_LONGEST_COMMENT = 200


def add_rule(text: str, key: str, value: str, comment: str) -> str:
    """TOML `text` with `value` in the list at `key`, which is one of `KEYS`."""
    _check(key, value)
    return add_entry(text, key, value, comment)


def add_entry(text: str, key: str, value: str | int, comment: str) -> str:
    """The same for any list of strings or numbers."""
    text = text if text.strip() else f"version = {FORMAT_VERSION}\n"
    section, _, name = key.rpartition(".")
    change = f"add {quoted(str(value))} to {key}"
    entry = toml_string(value) if isinstance(value, str) else str(value)
    try:
        expected = tomllib.loads(text)
        if not _append(expected, key, value):
            return text
        document = tomlkit.parse(text if text.endswith("\n") else text + "\n")
        table = document.setdefault(section, tomlkit.table()) if section else document
        before = table[name].as_string() if name in table else "[]"
        table[name] = tomlkit.array(_extended(before, entry, comment))
        edited = tomlkit.dumps(document)
    except (ValueError, TOMLKitError):
        raise _refusal(change) from None
    return _checked(edited, expected, change)


def add_json_rule(text: str, key: str, value: str) -> str:
    """`text` is a valid policy, or empty. JSON has no place for a comment."""
    _check(key, value)
    data = json.loads(text) if text.strip() else {"version": FORMAT_VERSION}
    return _as_json(data, text) if _append(data, key, value) else text


def remove_read(text: str, value: str, *, as_json: bool = False) -> str:
    """A valid policy without this entry of files.read, which would outweigh a write rule."""
    expected = json.loads(text) if as_json else tomllib.loads(text)
    entries = expected.get("files", {}).get("read", [])
    if value not in entries:
        return text
    entries.remove(value)
    if as_json:
        return _as_json(expected, text)
    document: Any = tomlkit.parse(text)
    document["files"]["read"].remove(value)
    return _checked(tomlkit.dumps(document), expected, f"remove {quoted(value)} from files.read")


def set_timeout(text: str, seconds: float) -> str:
    expected, document = tomllib.loads(text), tomlkit.parse(text)
    expected.setdefault("process", {})["timeout"] = seconds
    document.setdefault("process", tomlkit.table())["timeout"] = seconds
    return _checked(tomlkit.dumps(document), expected, "set process.timeout")


def as_toml(policy: dict[str, Any]) -> str:
    """A valid policy's data as TOML."""

    def spell(value: Any) -> str:
        if isinstance(value, dict):
            pairs = (f"{toml_string(key)} = {spell(each)}" for key, each in value.items())
            return "{ " + ", ".join(pairs) + " }"
        if isinstance(value, list):
            return "[" + ", ".join(map(spell, value)) + "]"
        return toml_string(value) if isinstance(value, str) else str(value)

    lines = [f"{key} = {spell(each)}" for key, each in policy.items() if not isinstance(each, dict)]
    for name, section in policy.items():
        if isinstance(section, dict):
            lines += [f"\n[{name}]", *(f"{key} = {spell(each)}" for key, each in section.items())]
    return "\n".join(lines) + "\n"


def toml_string(value: str) -> str:
    """A TOML 1.0 string that is also safe to show on a terminal."""

    def spell(char: str) -> str:
        if char in '"\\':
            return "\\" + char
        if char.isprintable():
            return char
        return f"\\u{ord(char):04X}" if ord(char) <= 0xFFFF else f"\\U{ord(char):08X}"

    return '"' + "".join(map(spell, value)) + '"'


def _checked(edited: str, expected: dict[str, Any], change: str) -> str:
    """The parser that enforces the policy has the last word on what an edit means."""
    with contextlib.suppress(ValueError):
        if tomllib.loads(edited) == expected:
            return edited
    raise _refusal(change)


def _refusal(change: str) -> PolicyError:
    return PolicyError(
        f"cannot {change} and keep the rest of the policy as it is. "
        "Check the file with `cerco policy check`, and make the change in an editor."
    )


def _as_json(data: dict[str, Any], before: str) -> str:
    indent = re.search(r'\n([ \t]+)"', before)
    return json.dumps(data, indent=indent[1] if indent else 2, ensure_ascii=False) + "\n"


def _check(key: str, value: str) -> None:
    if key not in KEYS:
        raise PolicyError(f"cannot add a rule to {quoted(key)}. Choose from: {', '.join(KEYS)}.")
    if re.search("[\ud800-\udfff]", value):
        raise PolicyError(
            f"{quoted(value)} is not UTF-8, so a policy cannot name it. Grant its folder instead."
        )


def _append(data: dict[str, Any], key: str, value: str | int) -> bool:
    """False if it was there already."""
    section, _, name = key.rpartition(".")
    table = data.setdefault(section, {}) if section else data
    entries = table.setdefault(name, []) if isinstance(table, dict) else None
    if not isinstance(entries, list):
        raise PolicyError(f"{key} is not a list. Check the file with `cerco policy check`.")
    if value in entries:
        return False
    entries.append(value)
    return True


def _extended(array: str, entry: str, comment: str) -> str:
    """An array's text with one more entry, on a line of its own."""
    inside = array[1:-1].rstrip()
    if inside and "\n" not in array:
        inside = "\n    " + inside.lstrip()
    masked = STRING_OR_COMMENT.sub(
        lambda match: (" " if match[0][0] == "#" else "x") * len(match[0]), inside
    ).rstrip()
    if masked and not masked.endswith(","):
        inside = f"{inside[: len(masked)]},{inside[len(masked) :]}"
    indent = re.search(r"\n([ \t]*)x", masked)
    remark = f"  # {printable(comment)[:_LONGEST_COMMENT]}".rstrip() if comment.strip() else ""
    return f"[{inside}\n{indent[1] if indent else '    '}{entry},{remark}\n]"
