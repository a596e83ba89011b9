"""Checks on keys' values. Each returns the normal form, or raises ValueError with the fix."""

import re
import sys
from collections.abc import Callable
from typing import Any

from cerco.core.host.paths import as_written, typed
from cerco.core.host.text import did_you_mean, quoted
from cerco.core.policy import globs, lists
from cerco.core.policy.limits import parse_size
from cerco.core.policy.presets import PRESETS
from cerco.core.policy.settings import DISPLAYS, TERMINAL_GRANTS

LONGEST_PATH = 4096


def huge_number(value: object) -> tuple[str, ...] | None:
    """The key of a number that no setting needs. Python refuses even to print a long one."""
    if isinstance(value, dict):
        for name, inner in value.items():
            if huge_number(name) is not None:
                return ()
            if (key := huge_number(inner)) is not None:
                return (str(name), *key)
    elif isinstance(value, list | tuple):
        return next((key for key in map(huge_number, value) if key is not None), None)
    return () if isinstance(value, int) and value.bit_length() > 64 else None


def too_large(key: tuple[str, ...]) -> str:
    subject = quoted(".".join(key)) if key else "this"
    return f"{subject} has a number that is far too large. Write a smaller one."


def preset(name: str) -> str:
    if name not in PRESETS:
        raise ValueError(f"there is no such preset. {did_you_mean(name, list(PRESETS))}")
    return name


def _text(text: str) -> str:
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("it holds a NUL or a broken character")
    return text


def _with_slashes(path: str) -> str:
    """Windows' own ways of writing a path are accepted there."""
    if sys.platform != "win32":
        return path
    meant = typed(path)
    return as_written(meant) if path[:4] in ("\\\\?\\", "//?/") else path.replace("\\", "/")


def _path(path: str) -> str:
    """Refuses the spellings that would quietly name some other file than the one meant."""
    if not (path := _with_slashes(_text(path))).strip():
        raise ValueError('a path cannot be empty; the workspace is "."')
    if path != path.strip():
        raise ValueError("remove the space around the path")
    if len(path) > LONGEST_PATH:
        raise ValueError(f"a path cannot be longer than {LONGEST_PATH} characters")
    if re.match(r"\$[A-Za-z_{]|%\w+%", path):
        raise ValueError("variables are not expanded; write ~ for the home folder")
    if re.match(r"~[^/]", path):
        raise ValueError("only ~/ is expanded; write the full path, or ./~name for a file")
    if re.search(r"[\n\t]", path):
        lists.check_word(path)
    if re.search(r"[\\\x00-\x1f]", path):
        raise ValueError("separate folders with /, not with a backslash")
    if path.startswith("!"):
        raise ValueError("rules cannot be negated; grant the deeper path instead")
    return path.rstrip("/") or "/"


def grant(path: str) -> str:
    if "*" in path or "?" in _with_slashes(path):
        raise ValueError("globs are allowed only under deny and read; name the folder instead")
    return _path(path)


def read_entry(path: str) -> str:
    return deny_entry(path) if "*" in path or "?" in _with_slashes(path) else _path(path)


def deny_entry(path: str) -> str:
    path = _path(path)
    lists.check_path(path, None, hides=True)
    for pattern in globs.alternatives(path):
        globs.split(pattern)
    return path


def variable(name: str) -> str:
    if not re.fullmatch(r"[^=*\s,;:]+\*?|\*", _text(name)):
        raise ValueError("write a variable's name, which may end in *")
    return name


def assignment(item: tuple[str, str]) -> tuple[str, str]:
    if not re.fullmatch(r"[^=*\s]+", _text(item[0])):
        raise ValueError("that is not a variable's name")
    return item[0], _text(item[1])


def parsed_by(parse: Callable[[Any], object]) -> Callable[[Any], Any]:
    """Makes a check that keeps the value as it was written, such as "2GiB"."""

    def checked(value: Any) -> Any:
        parse(value)
        return value

    return checked


def store_size(value: str | int) -> str | int:
    parse_size(value, 1 << 20)
    return value


def program(name: str) -> str:
    if "*" in name or "?" in name:
        raise ValueError("globs are not allowed here; name each program")
    if "/" not in _with_slashes(name) and re.search("[,;|]", name):
        lists.check_word(name)
    if "/" not in _with_slashes(name) and " " in name.strip():
        raise ValueError("name one program in each entry; its arguments cannot be judged")
    if name.endswith("/") or name in (".", "..", "~"):
        raise ValueError("name a program; to hide a folder, put it under files.deny")
    return _path(name)


def device(name: str) -> str:
    if name.lower() == "gpu":
        return "gpu"
    if not name.startswith("/dev/") or "*" in name or "?" in name or _path(name) == "/dev":
        raise ValueError('write "gpu", or the path of one device or folder under /dev')
    return _path(name)


def display(name: str) -> str:
    if name not in DISPLAYS:
        raise ValueError(f"there is no such display. {did_you_mean(name, list(DISPLAYS))}")
    return name


def terminal_grant(name: str) -> str:
    if name not in TERMINAL_GRANTS:
        raise ValueError(f"there is no such grant. Choose from: {', '.join(TERMINAL_GRANTS)}.")
    return name


def screen(size: str) -> str:
    found = re.fullmatch(r"([0-9]{3,4}) ?[xX\xd7] ?([0-9]{3,4})", size.strip())
    if not found or not all(100 <= int(side) <= 4096 for side in found.groups()):
        raise ValueError('write WIDTHxHEIGHT, each from 100 to 4096, such as "1280x800"')
    return f"{int(found[1])}x{int(found[2])}"


def exclusion(path: str) -> str:
    path = deny_entry(path)
    if typed(path).startswith(("/", "~/")) or path in ("~", ".") or ".." in path.split("/"):
        raise ValueError("write a path inside the workspace, relative to it")
    return path


def count(number: int) -> int:
    if not 1 <= number <= 100_000:
        raise ValueError("write a count from 1 to 100,000")
    return number


def word(check: Callable[[str], str]) -> Callable[[str], str]:
    """Makes a check that also refuses several words in one entry."""

    def checked(text: str) -> str:
        lists.check_word(text)
        return check(text)

    return checked
