"""Filling in a command's argv template. A value stays within its own word, and is no option."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cerco.gateway import jsontext
from cerco.gateway.config.agent import FILES_VARIABLE
from cerco.gateway.config.wording import PLACEHOLDER
from cerco.gateway.refusal import Json, Refusal

# Besides "-": pagers and editors take "+command", and compilers and curl "@file".
_OPTION_MARKS = ("-", "+", "@")
_FILES = f"${FILES_VARIABLE}"
_BLANK = re.compile(f"{re.escape(_FILES)}|{PLACEHOLDER.pattern}")


def with_files(argv: Sequence[str], files: Path) -> list[str]:
    return [word.replace(_FILES, str(files)) for word in argv]


def fill(template: Sequence[str], arguments: Json, files: Path) -> list[str]:
    argv: list[str] = []
    for word in template:
        names = PLACEHOLDER.findall(word)
        if any(name not in arguments for name in names):
            continue  # only --option={name} can be optional
        if PLACEHOLDER.fullmatch(word) and isinstance(arguments[names[0]], list):
            filled = [_text(names[0], each) for each in arguments[names[0]]]
        else:
            filled = [_BLANK.sub(lambda x: _value(x[1], arguments, files), word)]
        if not word.startswith(_OPTION_MARKS) and any(x.startswith(_OPTION_MARKS) for x in filled):
            reason = f'"{names[0]}" cannot start with -, + or @: it could be taken for an option.'
            raise Refusal("tool", "option_injection", reason, 422)
        argv += filled
    return argv


def _value(name: str | None, arguments: Json, files: Path) -> str:
    return str(files) if name is None else _text(name, arguments[name])


def _text(name: str, value: Any) -> str:
    if isinstance(value, bool | int | float):
        return jsontext.canonical(value)
    if not isinstance(value, str) or "\0" in value:
        reason = f'"{name}" must be a number, or text without a NUL character.'
        raise Refusal("tool", "invalid_arguments", reason, 422)
    return value
