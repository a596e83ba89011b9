"""Reading the gateway's TOML files, with errors that name the file, line and key."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from cerco import CercoError, Policy, PolicyError
from cerco.core.host.files import read_small
from cerco.core.host.text import printable, quoted
from cerco.core.policy.document import decode, parse_document
from cerco.core.policy.shape import InvalidError, as_table, build

FORMAT_VERSION = 1
_LARGEST = 1 << 20
# A secret may have been pasted on any line and under any key, so these quotations are cut out.
_QUOTED_LINE = re.compile(r'(not valid TOML \(.*?\)) in ".*"(?=\. )', re.DOTALL)
_QUOTED_CHOICE = re.compile(r'^cannot be ".*"(?=\. )', re.DOTALL)

Model = TypeVar("Model")


class ConfigError(CercoError):
    """The data folder's configuration cannot be used."""


def read_text(path: Path) -> str:
    try:
        return decode(printable(str(path)), _read(path))
    except PolicyError as error:
        raise ConfigError(str(error)) from None


def load(path: Path, model: type[Model], check: Callable[[Model], None]) -> Model:
    """`check` raises InvalidError for what no single value shows."""
    label, content = printable(str(path)), _read(path)
    try:
        data, locate = parse_document(label, content)
    except PolicyError as error:
        if str(error).startswith(f"{label} is empty"):
            raise ConfigError(
                f"{label} is empty. `cerco gateway init` writes an example."
            ) from None
        raise _without_line(error) from None
    try:
        _take_version(data)
        built: Model = build(data, model)
        check(built)
    except InvalidError as error:
        key = f"{quoted('.'.join(error.key))} " if error.key else ""
        problem = _QUOTED_CHOICE.sub("has an unknown value", str(error))
        raise ConfigError(f"{locate(error.key)}: {key}{problem}") from None
    return built


def load_policy(path: Path) -> Policy:
    try:
        return Policy.load(path)
    except PolicyError as error:
        raise _without_line(error) from None


def _without_line(error: PolicyError) -> ConfigError:
    return ConfigError(_QUOTED_LINE.sub(r"\1", str(error)))


def _read(path: Path) -> bytes:
    try:
        return read_small(str(path), _LARGEST)
    except OSError as error:
        raise ConfigError(
            f"cannot read {printable(str(path))} ({error.strerror}). "
            "It must be a file of at most 1 MiB; `cerco gateway init` writes an example."
        ) from None


def _take_version(data: dict[str, Any]) -> None:
    version = as_table(data, ()).pop("version", None)
    if type(version) is int and version > FORMAT_VERSION:
        problem = f"is newer than this Cerco understands ({FORMAT_VERSION}). Upgrade Cerco."
        raise InvalidError(("version",), problem)
    if type(version) is not int or version != FORMAT_VERSION:
        problem = f"must be {FORMAT_VERSION}, without quotes, above the first [section]."
        raise InvalidError(("version",), problem)
