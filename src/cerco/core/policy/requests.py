"""The methods and paths that a credential may be used for, such as "GET /repos/acme/**"."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from cerco.core.policy import globs

_UNRESERVED = re.compile(r"[A-Za-z0-9._~-]")
_SAFE_IN_PATH = "/%!$&'()*+,;=:@[]"


class RequestRule(NamedTuple):
    method: str  # or "*"
    path: str  # a pattern

    def __str__(self) -> str:
        return f"{self.method} {self.path}"

    def covers(self, method: str, path: str) -> bool:
        """`path` is normalised. Servers decode it further in many ways, and each must fit."""
        if self.method not in ("*", method) or (readings := _readings(path)) is None:
            return False
        patterns = _readings(self.path)
        return patterns is not None and all(map(_matches, patterns, readings))


def _readings(path: str) -> list[list[str]] | None:
    """The segments that servers may see in a path. None if one of them could lead elsewhere."""
    decoded = unquote(unquote(unquote(path)))
    if unquote(decoded) != decoded:
        return None
    strict = [unquote(part) for part in path.split("/") if part]
    loose = [part for part in re.split(r"[/\\]", decoded) if part]
    # Some servers drop what follows ";" or a NUL, and spaces, which can uncover a "..".
    cut = [re.split(r"[;\0?#]", part)[0] for part in loose]
    if any(re.fullmatch(r"[\s.]*", part) for part in cut):
        return None
    return [strict, loose, cut]


def _matches(pattern: list[str], segments: list[str]) -> bool:
    states = globs.start(tuple(map(globs.composed, pattern)))
    for segment in segments:
        states = globs.advance(states, segment)
    return () in states


def parse_request_rule(text: str) -> RequestRule:
    found = re.fullmatch(r"(\*|[A-Za-z]+) +(/[^\s?#]*)", text)
    if not found:
        raise ValueError('write a method or *, then a path without a query, as in "GET /repos/**"')
    method, path = found.groups()
    if "{" in path:
        raise ValueError("write * for any one segment, and an entry for each alternative")
    if re.search(r"%(25)*(2A|3F|5B)", path, re.IGNORECASE):
        raise ValueError("an encoded *, ? or [ would be read as a wildcard; write * in its place")
    if _readings(path) is None:
        raise ValueError('write the path without "." and ".." segments')
    return RequestRule(method.upper(), path)


def normalise_path(path: str) -> str:
    """RFC 3986's normal form, with repeated slashes merged. This is what gets forwarded."""

    def decode_unreserved(match: re.Match[str]) -> str:
        char = chr(int(match[1], 16))
        return char if _UNRESERVED.fullmatch(char) else match[0].upper()

    if not path.startswith("/") or re.search(r"%(?![0-9A-Fa-f]{2})", path):
        raise ValueError("the path is malformed")
    encoded = quote(path, _SAFE_IN_PATH)
    segments = re.sub(r"%([0-9A-Fa-f]{2})", decode_unreserved, encoded).split("/")
    kept: list[str] = []
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment not in ("", "."):
            kept.append(segment)
    return "/" + "/".join(kept) + ("/" if kept and segments[-1] in ("", ".", "..") else "")
