"""From a TOML file to frozen dataclasses, with errors that name the file, line and key.

A field of type `Annotated[T, check]` takes what `check` makes of the written value. A union of
dataclasses is told apart by the key `kind`.
"""

import dataclasses
import re
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from cerco.core.host.files import read_small
from cerco.core.host.text import did_you_mean, printable, quoted
from cerco.core.policy.document import decode, parse_document
from cerco.core.policy.validation import InvalidError, Key
from cerco.errors import CercoError, PolicyError

FORMAT_VERSION = 1
_LARGEST = 1 << 20
_WANTED: dict[type, str] = {
    str: "text in quotes",
    bool: "true or false, without quotes",
    dict: "a table",
    list: 'a list, such as ["a", "b"]',
}
_PASTED_SECRET = re.compile(r'(?i)(in ".*?(?:token|secret|key|url)\w*\W).*"(?=\. )')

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
        # A syntax error quotes its line, where a secret may have been pasted.
        raise ConfigError(_PASTED_SECRET.sub(r'\1..."', str(error))) from None
    try:
        _take_version(data)
        built: Model = _build(data, model, ())
        check(built)
    except InvalidError as error:
        key = f"{quoted('.'.join(error.key))} " if error.key else ""
        raise ConfigError(f"{locate(error.key)}: {key}{error}") from None
    return built


def _read(path: Path) -> bytes:
    try:
        return read_small(str(path), _LARGEST)
    except OSError as error:
        raise ConfigError(
            f"cannot read {printable(str(path))} ({error.strerror}). "
            "It must be a file of at most 1 MiB; `cerco gateway init` writes an example."
        ) from None


def _take_version(data: dict[str, Any]) -> None:
    version = _expect(data, dict, ()).pop("version", None)
    if type(version) is int and version > FORMAT_VERSION:
        problem = f"is newer than this Cerco understands ({FORMAT_VERSION}). Upgrade Cerco."
        raise InvalidError(("version",), problem)
    if type(version) is not int or version != FORMAT_VERSION:
        problem = f"must be {FORMAT_VERSION}, without quotes, above the first [section]."
        raise InvalidError(("version",), problem)


def _expect(value: Any, kind: type, key: Key) -> Any:
    if not isinstance(value, kind):
        raise InvalidError(key, f"must be {_WANTED[kind]}.")
    return value


def _build(value: Any, kind: Any, key: Key) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        try:
            return parts[1](value)
        except ValueError as error:
            raise InvalidError(key, f"is not valid: {error}.") from None
    if origin in (types.UnionType, typing.Union):
        options = [each for each in parts if each is not types.NoneType]
        return _build(value, _by_kind(value, options, key) if options[1:] else options[0], key)
    if origin is Literal:
        return _choose(value, list(parts), key)
    if origin is tuple:
        return tuple(_build(each, parts[0], key) for each in _expect(value, list, key))
    if origin is dict:
        return {
            _build(name, parts[0], (*key, name)): _build(each, parts[1], (*key, name))
            for name, each in _expect(value, dict, key).items()
        }
    if dataclasses.is_dataclass(kind):
        return _build_table(_expect(value, dict, key), kind, key)
    return _expect(value, kind, key)


def _choose(value: Any, choices: list[str], key: Key) -> str:
    if value not in choices:
        raise InvalidError(
            key, f"cannot be {quoted(str(value))}. {did_you_mean(str(value), choices)}"
        )
    return str(value)


def _by_kind(table: Any, options: list[Any], key: Key) -> Any:
    kinds = {each.kind: each for each in options}
    if "kind" not in _expect(table, dict, key):
        raise InvalidError(key, f'needs "kind": one of {", ".join(kinds)}.')
    return kinds[_choose(table["kind"], list(kinds), (*key, "kind"))]


def _build_table(table: dict[str, Any], model: Any, key: Key) -> Any:
    hints = typing.get_type_hints(model, include_extras=True)
    for name in table:
        if name not in hints:
            raise InvalidError((*key, name), f"is not a key. {did_you_mean(name, list(hints))}")
        if table[name] == "":
            raise InvalidError((*key, name), "is empty. Give it a value.")
    for field in dataclasses.fields(model):
        is_required = field.default is field.default_factory is dataclasses.MISSING
        if is_required and field.name not in table:
            raise InvalidError(key, f'needs the key "{field.name}".')
    return model(**{name: _build(each, hints[name], (*key, name)) for name, each in table.items()})
