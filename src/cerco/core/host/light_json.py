"""`json.dumps` and `json.loads` for the small records that every run reads and writes.

The `json` package brings `re` and `enum` with it, which would add a twelfth to `cerco run`. Its
work is done by a C module, and this calls that directly. A test holds the two to the same results.
It is no public interface, though, so a Python that has not been tested gets the package itself.
"""

from __future__ import annotations

import _json
import sys
from types import SimpleNamespace

from cerco.core.host.light_typing import Any

_IS_KNOWN = sys.version_info < (3, 16)
_SETTINGS: Any = SimpleNamespace(
    strict=True,
    object_hook=None,
    object_pairs_hook=None,
    array_hook=None,
    parse_float=float,
    parse_int=int,
    parse_constant=float,
)


def dumps(value: object) -> bytes:
    if not _IS_KNOWN:
        import json

        return json.dumps(value).encode()
    quote = _json.encode_basestring_ascii
    encode = _json.make_encoder({}, _refuse, quote, None, ": ", ", ", False, False, True)
    return "".join(encode(value, 0)).encode()


def loads(data: bytes) -> Any:
    """Raises ValueError if it is not JSON."""
    text = data.decode().removeprefix("\ufeff").strip(" \t\r\n")
    if not _IS_KNOWN:
        import json

        return json.loads(text)
    try:
        value, end = _json.make_scanner(_SETTINGS)(text, 0)
    except (StopIteration, SystemError):  # its own error is in the package that was not imported
        end = -1
    if end != len(text):
        raise ValueError("it is not JSON")
    return value


def _refuse(value: object) -> None:
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")
