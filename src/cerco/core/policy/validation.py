"""Checking a parsed policy, with errors that name the key and the likely fix."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, TypeVar, get_args

import msgspec

from cerco.core.host.text import did_you_mean, quoted
from cerco.core.policy import globs, network_checks
from cerco.core.policy.settings import FORMAT_VERSION
from cerco.core.policy.value_checks import CHECKS, LONGEST_PATH, huge_number, too_large

Key = tuple[str, ...]
Model = TypeVar("Model", bound=msgspec.Struct)

_MOST_PATTERNS = 1000

# A wrong value here is often the secret itself, so it is not repeated.
_UNSPOKEN = {("credentials", name) for name in ("env", "header", "username")}
_HOST_KEYS = {("network", "allow"), ("network", "deny"), ("credentials", "host")}
_TYPE_NAMES = {
    "array": 'a list, such as ["a", "b"]',
    "object": "a table",
    "int": "a number without quotes",
    "array | null": 'a list, such as ["a", "b"]',
    "str | null": "text in quotes",
    "str": "text in quotes",
    "int | null": "a whole number without quotes",
    "int | str | null": 'a size, such as "2GiB"',
    "float | str | null": 'a duration, such as "30s"',
}


class InvalidError(Exception):
    def __init__(self, key: Key, message: str, entry: int | None = None) -> None:
        super().__init__(message)
        self.key = key
        self.entry = entry  # which table of a list, from 0


@contextlib.contextmanager
def _in_entry(index: int) -> Iterator[None]:
    try:
        yield
    except InvalidError as error:
        error.entry = index
        raise


def validate(data: Any, model: type[Model]) -> Model:
    if not isinstance(data, dict):
        raise InvalidError((), 'a policy is a table of keys, such as {"version": 1}.')
    if (key := huge_number(data)) is not None:
        raise InvalidError(key, too_large(key))
    _check_version(data.get("version", FORMAT_VERSION))
    _check_keys(data, model, model, ())
    try:
        msgspec.convert(data, model)
    except msgspec.ValidationError as error:
        raise _type_error(str(error)) from None
    return msgspec.convert(_clean(data, ()), model)


def _check_version(version: object) -> None:
    if type(version) is int and FORMAT_VERSION < version < 1 << 63:
        raise InvalidError(
            ("version",),
            f"version {version} is newer than this Cerco understands ({FORMAT_VERSION}). "
            "Upgrade Cerco.",
        )
    if type(version) is not int or version != FORMAT_VERSION:
        raise InvalidError(
            ("version",), f'"version" must be {FORMAT_VERSION}, with no quotes or decimals.'
        )


def _fields(model: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.encode_name: field.type for field in msgspec.structs.fields(model)}


def _is_section(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _check_keys(
    table: dict[str, Any], model: type[msgspec.Struct], root: type[msgspec.Struct], above: Key
) -> None:
    fields = _fields(model)
    for name, value in table.items():
        key = (*above, str(name))
        dotted = quoted(".".join(key))
        if name not in fields:
            raise InvalidError(key, f"unknown key {dotted}. {_hint(key, fields, root)}")
        if isinstance(value, dict) and _is_section(fields[name]):
            _check_keys(value, fields[name], root, key)
        elif _is_section(entry := next(iter(get_args(fields[name])), None)):
            if not isinstance(value, list | tuple):
                raise InvalidError(key, f"write each entry of {dotted} under [[{name}]].")
            for index, each in enumerate(value):
                if isinstance(each, dict):
                    with _in_entry(index):
                        _check_keys(each, entry, root, key)  # type: ignore[arg-type]


def _hint(key: Key, fields: dict[str, Any], root: type[msgspec.Struct]) -> str:
    if key[-1] in ("version", "extends"):
        return "Move it above the first [section]."
    if key[-1] == "mode":
        return "The mode is chosen with --mode, never by a file."
    if key[0] == "credentials" and key[-1] in ("token", "secret", "password", "key", "value"):
        return 'A policy holds no secrets: export it on the host, and name the variable in "env".'
    homes = [
        name
        for name, kind in _fields(root).items()
        if _is_section(kind) and key[-1] in _fields(kind)
    ]
    if homes:
        return f"It belongs under {' or '.join(f'[{name}]' for name in homes)}."
    return did_you_mean(key[-1], list(fields))


def _type_error(message: str) -> InvalidError:
    location = re.search(r"`\$\.([^`]*)`$", message)
    path = location[1] if location else ""
    key = tuple(re.sub(r"\[[^\]]*\]", "", path).split("."))
    index = re.match(r"credentials\[(\d+)\]", path)
    entry = int(index[1]) if index else None
    if missing := re.match(r"Object missing required field `(\w+)`", message):
        problem = f'each entry of {quoted(".".join(key))} needs "{missing[1]}".'
        return InvalidError(key, problem, entry)
    expected = re.match(r"Expected `([^`]*)`", message)
    wanted = _TYPE_NAMES.get(expected[1]) if expected else None
    subject = ("each value of " if path.endswith("]") else "") + quoted(".".join(key))
    problem = f"must be {wanted}" if wanted else f"is not valid ({message.partition(' - at ')[0]})"
    if key == ("network", "hosts"):
        problem += ', and a name needs quotes too: { "db.test" = "127.0.0.1" }'
    elif key == ("process", "cpu"):
        problem = "must be a number of cores, such as 0.5"
    elif key == ("network", "publish"):
        subject, problem = '"network.publish"', "must list ports without quotes, such as [3000]"
    return InvalidError(key, f"{subject} {problem}.", entry)


def _clean(value: Any, key: Key) -> Any:
    """The value in its normal form, once each entry has passed its key's check."""
    if key == ("credentials",):
        return [_credential(entry, index) for index, entry in enumerate(value)]
    check = CHECKS.get(key)
    if check is None:
        return _clean_table(value, key) if isinstance(value, dict) else value

    def checked(entry: Any, shown: object) -> Any:
        try:
            return check(entry)
        except ValueError as error:
            message = f"{'.'.join(key)} {_complaint(key, str(shown))}: {error}"
            raise InvalidError(key, message + ("" if message[-1] in ".?" else ".")) from None

    if isinstance(value, dict):
        return dict(checked(item, item[0]) for item in value.items())
    if key in (("files", "deny"), ("files", "read"), ("changes", "exclude")):
        _check_pattern_count(value, key)
    if isinstance(value, list | tuple):
        return [checked(entry, entry) for entry in value]
    return value if value is None else checked(value, value)


def _clean_table(table: dict[str, Any], key: Key) -> dict[str, Any]:
    return {name: _clean(inner, (*key, name)) for name, inner in table.items()}


def _complaint(key: Key, value: str) -> str:
    if key in _UNSPOKEN:
        return "is not valid"
    return f"has {quoted(network_checks.without_login(value) if key in _HOST_KEYS else value)}"


def _credential(entry: dict[str, Any], index: int) -> dict[str, Any]:
    if entry.get("header") is not None and entry.get("username") is not None:
        message = 'a credential takes "header" or "username", not both. Remove one.'
        raise InvalidError(("credentials", "header"), message, index)
    if entry.get("allow") is not None and not entry["allow"]:
        message = (
            'a credential with an empty "allow" could never be used. List requests, or remove it.'
        )
        raise InvalidError(("credentials", "allow"), message, index)
    with _in_entry(index):
        return _clean_table(entry, ("credentials",))


def _check_pattern_count(paths: list[str], key: Key) -> None:
    """Braces multiply, so a small file could otherwise take minutes to load."""
    count = 0
    for path in paths:
        if globs.is_pattern(path) or "{" in path:
            try:
                count += len(globs.alternatives(path[:LONGEST_PATH]))
            except ValueError:
                return  # the entry's own check says what is wrong
        if count > _MOST_PATTERNS:
            raise InvalidError(
                key, f"{'.'.join(key)} has more than {_MOST_PATTERNS} globs. Use fewer, wider ones."
            )
