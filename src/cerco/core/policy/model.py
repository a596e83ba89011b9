"""`cerco.Policy`, and the way from a file's content to its `Settings`."""

import json
import os
import re
from typing import Any, Unpack

import msgspec

from cerco.core.policy import validation
from cerco.core.policy.document import Locator, decode, parse_document
from cerco.core.policy.keys import Sections
from cerco.core.policy.settings import FORMAT_VERSION, Settings, Source
from cerco.core.policy.shape import Location
from cerco.errors import PolicyError

# Left for validation to refuse: msgspec would turn them into base64, which names another file.
_BYTES = (bytes, bytearray, memoryview)
_PASTED_SECRET = re.compile(r"""(\benv["']?\s*[=:])(?!\s*\{).*"(?=\. )""")


class Policy:
    """A validated policy. Keyword arguments have the shape of `cerco.toml`:

    Policy(extends=["strict"], files={"deny": ["**/*.pem"]}, process={"timeout": "10m"})
    """

    __slots__ = ("_document", "_source")

    def __init__(self, /, **sections: Unpack[Sections]) -> None:
        try:
            plain = msgspec.to_builtins(sections, enc_hook=os.fspath, builtin_types=_BYTES)
        except (TypeError, ValueError, RecursionError) as error:
            raise PolicyError(f"Policy(): {error}. Use strings, lists and dicts.") from None
        source = Source("the Policy object", Settings())
        self._document = _validated(plain, source, lambda _: "Policy()")
        self._source = _with_settings(source, self._document)

    @classmethod
    def load(cls, path: "str | os.PathLike[str]") -> "Policy":
        """Read a TOML or JSON file. If it lies in a sandbox's workspace, it needs trust."""
        from cerco.core.policy.loader.policy_file import read_policy_file

        source = read_policy_file(os.fspath(path))
        policy = cls.__new__(cls)
        policy._document = _document_in(source)
        policy._source = _with_settings(source, policy._document)
        return policy

    def to_dict(self) -> dict[str, Any]:
        """The policy as plain data, which `Policy(**data)` accepts."""
        return {"version": FORMAT_VERSION, **json.loads(json.dumps(self._document))}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and self._document == other._document

    def __hash__(self) -> int:
        return hash(self._source.settings.write)

    def __repr__(self) -> str:
        return f"Policy({', '.join(f'{key}={value!r}' for key, value in self.to_dict().items())})"


def source_of(policy: Policy) -> Source:
    return policy._source


def parse(source: Source) -> Source:
    """A file's source, with the settings that its content holds."""
    return _with_settings(source, _document_in(source))


def from_document(data: Any, source: Source, locate: Locator) -> Source:
    """Like `parse`, for content that `parse_document` has read already."""
    return _with_settings(source, _validated(data, source, locate))


def _with_settings(source: Source, document: validation.Table) -> Source:
    return source._replace(settings=validation.settings_of(document))


def _document_in(source: Source) -> validation.Table:
    try:
        data, locate = parse_document(source.label, source.content)
    except PolicyError as error:
        # A syntax error quotes its line, where a secret may have been pasted.
        raise PolicyError(_PASTED_SECRET.sub(r'\1 ..."', str(error))) from None
    return _validated(data, source, locate)


def _validated(data: Any, source: Source, locate: Locator) -> validation.Table:
    try:
        return validation.validate(data)
    except validation.InvalidPolicyError as error:
        if error.credential is None:
            place = locate(error.key)
        else:
            entry = f"{locate(error.key[:1])}, entry {error.credential + 1}"
            place = _line_in_entry(source, error.key, error.credential) or entry
        raise PolicyError(f"{place}: {error}") from None


def _line_in_entry(source: Source, key: Location, entry: int) -> str | None:
    """Where a key stands in one of several [[tables]] of the same name, or else that table."""
    lines = decode(source.label, source.content).split("\n")
    starts = [n for n, line in enumerate(lines) if re.match(rf"\s*\[\[\s*{key[0]}\s*\]\]", line)]
    if entry >= len(starts):
        return None
    start, end = [*starts, len(lines)][entry : entry + 2]
    names = [line.partition("=")[0].strip(" \t\"'") for line in lines[start:end]]
    return f"{source.label}, line {start + 1 + (names.index(key[-1]) if key[-1] in names else 0)}"
