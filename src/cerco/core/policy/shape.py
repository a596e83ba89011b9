"""Checks parsed data against a type, and builds its value, for policies and gateway settings.

A shape is a `TypedDict` or a dataclass. A field of type `Annotated[T, function]` takes what the
function makes of the written value. A union of dataclasses is told apart by the key `kind`.
"""

import dataclasses
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import MISSING
from typing import Annotated, Any, Literal

from cerco.core.host.text import did_you_mean, quoted

Location = tuple[str, ...]  # a key, after those of the tables that it lies in

_LIST = 'a list, such as ["a", "b"]'
_SCALARS: dict[frozenset[type], str] = {
    frozenset([str]): "text in quotes",
    frozenset([bool]): "true or false, without quotes",
    frozenset([int]): "a whole number without quotes",
    frozenset([str, int]): 'a size, such as "2GiB"',
    frozenset([str, float]): 'a duration, such as "30s"',
}


class InvalidError(Exception):
    """The message is to follow the key, as in `must be a table.`"""

    def __init__(self, key: Location, message: str) -> None:
        super().__init__(message)
        self.key = key
        # For each list or table of values that it lies in, outermost first: which entry, from 0.
        self.entries: list[int] = []


class UnknownKeyError(InvalidError):
    def __init__(self, key: Location, known: list[str]) -> None:
        self.hint = did_you_mean(key[-1], known)
        super().__init__(key, f"is not a key. {self.hint}")


class MissingKeyError(InvalidError):
    def __init__(self, key: Location, missing: str) -> None:
        super().__init__(key, f'needs the key "{missing}".')
        self.missing = missing


def build(value: Any, kind: Any, key: Location = ()) -> Any:
    """`value` as that type, with tuples for lists. Raises InvalidError."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated and callable(parts[1]):
        try:
            return parts[1](value)
        except ValueError as error:
            raise InvalidError(key, f"is not valid: {error}.") from None
    if origin in (Annotated, typing.Required):
        return build(value, parts[0], key)
    if origin is Literal:
        return _choose(value, list(parts), key)
    if origin in (tuple, Sequence):
        if not isinstance(value, list | tuple):
            raise InvalidError(key, f"must be {_LIST}.")
        return tuple(_entry(each, parts[0], key, index) for index, each in enumerate(value))
    if origin in (dict, Mapping):
        return {
            _entry(name, parts[0], (*key, str(name)), index): _entry(
                each, parts[1], (*key, str(name)), index
            )
            for index, (name, each) in enumerate(as_table(value, key).items())
        }
    if typing.is_typeddict(kind) or dataclasses.is_dataclass(kind):
        return _build_table(as_table(value, key), kind, key)
    return _build_one_of(value, alternatives(kind), key)


def alternatives(kind: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(kind) in (types.UnionType, typing.Union)
    return typing.get_args(kind) if is_union else (kind,)


def fields_of(shape: Any) -> dict[str, Any]:
    return typing.get_type_hints(shape, include_extras=True)


def as_table(value: Any, key: Location) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidError(key, "must be a table.")
    return value


def _entry(value: Any, kind: Any, key: Location, index: int) -> Any:
    try:
        return build(value, kind, key)
    except InvalidError as error:
        error.entries.insert(0, index)
        raise


def _build_one_of(value: Any, kinds: Sequence[Any], key: Location) -> Any:
    if type(value) in kinds or (type(value) is int and float in kinds):
        return value
    if wanted := _SCALARS.get(frozenset(kinds) & {str, bool, int, float}):
        raise InvalidError(key, f"must be {wanted}.")
    others = [each for each in kinds if each is not types.NoneType]
    if len(others) == 1:
        return build(value, others[0], key)
    by_kind = {each.kind: each for each in others}
    if "kind" not in as_table(value, key):
        raise InvalidError(key, f'needs "kind": one of {", ".join(by_kind)}.')
    return build(value, by_kind[_choose(value["kind"], list(by_kind), (*key, "kind"))], key)


def _choose(value: Any, choices: list[Any], key: Location) -> Any:
    if value not in choices:
        hint = did_you_mean(str(value), list(map(str, choices)))
        raise InvalidError(key, f"cannot be {quoted(str(value))}. {hint}")
    return value


def _build_table(table: dict[str, Any], shape: Any, key: Location) -> Any:
    fields, is_dataclass = fields_of(shape), dataclasses.is_dataclass(shape)
    for name in table:
        if name not in fields:
            raise UnknownKeyError((*key, str(name)), list(fields))
        if is_dataclass and table[name] == "":
            raise InvalidError((*key, name), "is empty. Give it a value.")
    for name in _required(shape):
        if name not in table:
            raise MissingKeyError(key, name)
    return shape(**{name: build(each, fields[name], (*key, name)) for name, each in table.items()})


def _required(shape: Any) -> list[str]:
    if typing.is_typeddict(shape):
        return sorted(shape.__required_keys__)
    fields = dataclasses.fields(shape)
    return [f.name for f in fields if f.default is MISSING and f.default_factory is MISSING]
