"""The JSON Schema of a policy, for editors."""

import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from cerco.core.policy.keys import Sections, declared
from cerco.core.policy.shape import alternatives, fields_of

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}

Json = dict[str, Any]


def json_schema() -> Json:
    tables: Json = {}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **_table(Sections, tables),
        "title": "Cerco policy",
        "$defs": tables,
    }


def _table(shape: Any, tables: Json) -> Json:
    """`tables` gathers the tables within it, by name."""
    properties = {}
    for name, field in fields_of(shape).items():
        kind, key = declared(field)
        described = {"description": key.description} if key else {}
        properties[name] = described | _schema(kind, key.schema if key else {}, tables)
    return {
        "title": shape.__name__,
        "description": shape.__doc__,
        "type": "object",
        "properties": properties,
        "required": sorted(shape.__required_keys__),
        "additionalProperties": False,
    }


def _schema(kind: Any, of_values: Mapping[str, Any], tables: Json) -> Json:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if typing.is_typeddict(kind):
        tables[kind.__name__] = _table(kind, tables)
        return {"$ref": f"#/$defs/{kind.__name__}"}
    if origin is Literal:
        return {"enum": list(parts)}
    if origin is Sequence:
        return {"type": "array", "items": _schema(parts[0], of_values, tables)}
    if origin is Mapping:
        return {"type": "object", "additionalProperties": _schema(parts[1], of_values, tables)}
    if kind in _TYPES:
        return {"type": _TYPES[kind], **({} if kind is type(None) else of_values)}
    # Only Python has path objects.
    written = [each for each in alternatives(kind) if each in _TYPES or each == Sequence[str]]
    choices = [_schema(each, of_values, tables) for each in written]
    return choices[0] if len(choices) == 1 else {"anyOf": choices}
