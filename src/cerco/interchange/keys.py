"""Checking a foreign file against a table that says what becomes of each of its keys."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from cerco.core.host.text import quoted
from cerco.errors import PolicyError
from cerco.interchange.findings import Findings

Table = dict[str, Any]
# A type, the values that are allowed, or [TYPE] for a list.
Shape = type | range | tuple[str, ...] | list[type]

STRINGS: Shape = [str]
PORT = range(1, 65536)
NOT_A_RULE = "not a rule"
UNKNOWN = "unknown keys"

_TYPE_NAMES = {
    str: "text in quotes",
    bool: "true or false",
    int: "a whole number",
    dict: "an object",
    list: "a list",
}


class ForeignKey(NamedTuple):
    """With neither `note` nor `loss`, the format's importer converts it."""

    shape: Shape
    note: str = ""
    loss: str = ""
    harmless: object = None  # the value, besides an empty one, that asks for nothing
    required: bool = False


class ForeignKeys:
    """Names are dotted, with [] after a list of objects: "egress.allow[].to[].cidr"."""

    def __init__(self, keys: Mapping[str, ForeignKey]) -> None:
        self.keys = keys
        self._children: dict[str, dict[str, str]] = {}
        for name in keys:
            above = ""
            for part in name.split("."):
                self._children.setdefault(above, {})[part.removesuffix("[]")] = above + part
                above += part + "."

    def recognises(self, table: Table, above: str = "") -> int:
        """How many of the keys are this format's."""
        count = 0
        for name, value in table.items():
            if known := self._children.get(above, {}).get(name):
                count += 1 + (self.recognises(value, known + ".") if type(value) is dict else 0)
        return count

    def check(self, table: Table, findings: Findings, above: str = "", at: str = "") -> Table:
        """The table without its nulls and unknown keys. UNKNOWN marks where the latter were."""
        children, kept = self._children[above], Table()
        for name, value in table.items():
            if (known := children.get(name)) is None:
                near = difflib.get_close_matches(name[:80], children, 1)
                guess = f'. Did you mean "{near[0]}"?' if near else ""
                findings.lose(at + quoted(name)[1:-1], f"Cerco does not know this key{guess}")
                kept[UNKNOWN] = True
            elif value is not None:
                kept[name] = self._checked(value, findings, known, at + name)
        for name, known in children.items():
            if name not in kept and known in self.keys and self.keys[known].required:
                raise PolicyError(f'{at.rstrip(".")} needs "{name}".')
        return kept

    def _checked(self, value: Any, findings: Findings, known: str, at: str) -> Any:
        if key := self.keys.get(known):
            _require(value, key.shape, at)
            if key.note == NOT_A_RULE:
                findings.note("not rules", "left out", at)
            elif key.note:
                findings.note(at, key.note)
            elif key.loss and value not in (key.harmless, []):
                findings.lose(at, key.loss)
            return value
        if not known.endswith("[]"):
            _require(value, dict, at)
            return self.check(value, findings, known + ".", at + ".")
        _require(value, [dict], at)
        return [
            self.check(each, findings, known + ".", f"{key}.") for key, each in each_of(at, value)
        ]


def has_unknown_keys(value: object) -> bool:
    if isinstance(value, dict):
        return UNKNOWN in value or any(map(has_unknown_keys, value.values()))
    return isinstance(value, list) and any(map(has_unknown_keys, value))


def each_of(key: str, entries: list[Table]) -> Iterator[tuple[str, Table]]:
    return ((f"{key}[{index}]", entry) for index, entry in enumerate(entries))


def _require(value: Any, shape: Shape, at: str) -> None:
    if isinstance(shape, list):
        fits = type(value) is list and all(type(each) is shape[0] for each in value)
        wanted = f"a list, with {_TYPE_NAMES[shape[0]]} for each entry"
    elif isinstance(shape, range):
        fits = type(value) is int and value in shape
        wanted = f"a whole number from {shape[0]} to {shape[-1]}"
    elif isinstance(shape, tuple):
        fits, wanted = value in shape, f"one of {', '.join(map(quoted, shape))}"
    else:
        fits, wanted = shape in (object, type(value)), _TYPE_NAMES.get(shape, "")
    if not fits:
        raise PolicyError(f"{at} must be {wanted}.")
