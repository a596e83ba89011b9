"""The methods and paths that a credential may be used for, such as "GET /repos/acme/**"."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from cerco.policy import globs

_UNRESERVED = re.compile(r"[A-Za-z0-9._~-]")
_SAFE_IN_PATH = "/%!$&'()*+,;=:@[]"


class RequestRule(NamedTuple):
    method: str  # or "*"
    parts: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.method} /{'/'.join(self.parts)}"

    def covers(self, method: str, path: str) -> bool:
        """`path` is normalised. Servers decode it further in many ways, and each must fit."""
        if self.method not in ("*", method):
            return False
        decoded = unquote(unquote(unquote(path))).replace("\\", "/")
        # Some servers drop what follows ";" or a NUL, and spaces, which can uncover a "..".
        if any(
            re.fullmatch(r"\s*\.\.[\s.]*([;\0?#].*)?", part, re.DOTALL)
            for part in decoded.split("/")
        ):
            return False
        return self._matches([unquote(part) for part in path.split("/")]) and self._matches(
            decoded.split("/")
        )

    def _matches(self, segments: list[str]) -> bool:
        states = globs.start(self.parts)
        for segment in filter(None, segments):
            states = globs.advance(states, segment)
        return () in states


def parse_request_rule(text: str) -> RequestRule:
    found = re.fullmatch(r"(\*|[A-Za-z]+) +(/[^\s?#]*)", text)
    if not found or ".." in found[2].split("/"):
        raise ValueError('write a method or *, then a path without a query, as in "GET /repos/**"')
    parts = tuple(unquote(part) for part in found[2].split("/") if part)
    return RequestRule(found[1].upper(), parts)


def normalise_path(path: str) -> str:
    """RFC 3986's normal form, with repeated slashes merged. This is what gets forwarded."""

    def decode_unreserved(match: re.Match[str]) -> str:
        char = chr(int(match[1], 16))
        return char if _UNRESERVED.fullmatch(char) else match[0].upper()

    if not path.startswith("/") or re.search(r"%(?![0-9A-Fa-f]{2})", path):
        raise ValueError("the path is malformed")
    segments = re.sub(r"%([0-9A-Fa-f]{2})", decode_unreserved, quote(path, _SAFE_IN_PATH)).split(
        "/"
    )
    kept: list[str] = []
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment not in ("", "."):
            kept.append(segment)
    return "/" + "/".join(kept) + ("/" if kept and segments[-1] in ("", ".", "..") else "")
