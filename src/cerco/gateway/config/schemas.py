"""JSON Schemas that a person wrote. A keyword that would be ignored is an error."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, validators
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from cerco.core.host.text import did_you_mean, quoted
from cerco.gateway.config.values import require_json
from cerco.gateway.refusal import Json

_FORMATS = Draft202012Validator.FORMAT_CHECKER
_KEYWORDS = [
    *(name for name in Draft202012Validator.VALIDATORS if name != "$dynamicRef"),
    *("then", "else", "minContains", "maxContains", "$defs"),
    *("title", "description", "default", "examples", "$comment"),
]
# The keywords that `_plainly_fits` understands, for each type.
_PLAIN = {
    "string": {"type", "minLength", "maxLength"},
    "array": {"type", "items", "minItems", "maxItems"},
    "object": {"type", "properties", "required", "additionalProperties"},
}


class Schema:
    def __init__(self, document: Any, *, is_foreign: bool = False) -> None:
        """Raises ValueError. An MCP server's schema may have its own draft and keywords."""
        if not isinstance(document, dict):
            raise ValueError("write a JSON Schema as a table")
        require_json(document)
        draft: Any = Draft202012Validator
        if is_foreign:
            draft = validators.validator_for(document, draft)
        try:
            draft.check_schema(document)
        except SchemaError as error:
            raise ValueError(f"at {error.json_path}, {quoted(error.message)}") from None
        for part in _parts(document):
            if not is_foreign:
                _check_enforced(part)
            list(_in_place(part, document))
        self.document: Json = document
        self._is_foreign = is_foreign
        # An empty registry, so that no reference is ever fetched.
        self._validator = draft(document, registry=Registry(), format_checker=_FORMATS)

    @property
    def properties(self) -> Json:
        return dict(self.document.get("properties", {}))

    @property
    def required(self) -> list[str]:
        return list(self.document.get("required", []))

    def names_mentioned(self) -> Iterator[str]:
        """Yields the top-level properties that any branch of the schema names."""
        for part in _in_place(self.document, self.document):
            yield from (*part.get("properties", ()), *part.get("required", ()))

    def problem_with(self, value: Any) -> str | None:
        if not self._is_foreign and _plainly_fits(value, self.document):
            return None
        error = best_match(itertools.islice(self._validator.iter_errors(value), 10))
        if error is None:
            return None
        message = error.message
        # It starts with the value, which may be as long as the request.
        shown = message if len(message) < 300 else "..." + message[-200:]
        return f"{error.json_path[:200]}: {shown}"


def arguments_schema(document: Any) -> Schema:
    """A tool takes an object, and unless its schema says otherwise, only the listed properties."""
    if not isinstance(document, dict) or document.get("type", "object") != "object":
        raise ValueError('write a JSON Schema of type "object", as a table')
    return Schema({"type": "object", "properties": {}, "additionalProperties": False, **document})


def _plainly_fits(value: Any, schema: Any) -> bool:
    """A quick yes for text, lists and objects. Whatever gets no yes goes to the validator.

    The validator would take a tenth of the time of a call to a built-in tool.
    """
    kind = schema.get("type") if isinstance(schema, dict) else None
    if not isinstance(kind, str) or not schema.keys() <= _PLAIN.get(kind, set()):
        return False
    if kind == "string" and isinstance(value, str):
        return bool(schema.get("minLength", 0) <= len(value) <= schema.get("maxLength", math.inf))
    if kind == "array" and isinstance(value, list):
        has_length = schema.get("minItems", 0) <= len(value) <= schema.get("maxItems", math.inf)
        return has_length and all(_plainly_fits(each, schema.get("items")) for each in value)
    if kind == "object" and isinstance(value, dict):
        properties = schema.get("properties", {})
        is_whole = all(name in value for name in schema.get("required", ()))
        return is_whole and all(_plainly_fits(x, properties.get(name)) for name, x in value.items())
    return False


def _parts(schema: Any) -> Iterator[Json]:
    if isinstance(schema, dict):
        yield schema
        for inner in DRAFT202012.subresources_of(schema):
            yield from _parts(inner)


def _check_enforced(part: Json) -> None:
    for keyword in part:
        if keyword not in _KEYWORDS:
            hint = did_you_mean(keyword, _KEYWORDS).rstrip(".")
            raise ValueError(f"{quoted(keyword)} is not a JSON Schema keyword. {hint}")
    if "format" in part and part["format"] not in _FORMATS.checkers:
        raise ValueError(f'the format {quoted(part["format"])} is not checked; use "pattern"')


def _in_place(part: Any, root: Json, followed: tuple[str, ...] = ()) -> Iterator[Json]:
    """The schemas that apply to the same value as `part`. Raises ValueError for a bad $ref."""
    if not isinstance(part, dict):
        return
    yield part
    branches = [each for key in ("allOf", "anyOf", "oneOf") for each in part.get(key, ())]
    for inner in (*branches, *map(part.get, ("not", "if", "then", "else"))):
        yield from _in_place(inner, root, followed)
    if (reference := part.get("$ref")) is not None:
        if reference in followed:
            raise ValueError(f"{quoted(reference)} leads back to itself")
        resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
        try:
            found = resolver.lookup(reference)
        except Unresolvable:
            raise ValueError(f"{quoted(reference)} is not defined in this schema") from None
        yield from _in_place(found.contents, root, (*followed, reference))


def _taking(*required: str, **properties: Json) -> Schema:
    return arguments_schema({"properties": properties, "required": list(required)})


_TEXT = {"type": "string"}
_PATH = {**_TEXT, "minLength": 1, "maxLength": 4096}
_KEY = {**_TEXT, "minLength": 1, "maxLength": 200}
_ARGV = {"type": "array", "items": _TEXT, "minItems": 1, "maxItems": 1024}

BUILT_IN_SCHEMAS = {
    "run": _taking("argv", argv=_ARGV, stdin=_TEXT),
    "read_file": _taking("path", path=_PATH),
    "write_file": _taking("path", "content", path=_PATH, content=_TEXT),
    "send_file": _taking("path", path=_PATH),
    "read_memory": _taking(key=_KEY),
    "write_memory": _taking("key", "text", key=_KEY, text={**_TEXT, "maxLength": 4000}),
}
