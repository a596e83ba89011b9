"""Deny globs as Seatbelt's regular expressions, which also hold for files that appear later.

Reports differ on whether these ignore case, so each letter is spelled both ways. Where the
dialect is in doubt, the expression matches more than the glob does.
"""

import re
from fnmatch import fnmatchcase
from string import ascii_letters, digits

from cerco.core.policy.globs import ANY_DEPTH, Glob

_SPECIAL = frozenset(r".^$*+?()[]{}|\\")
_PLAIN = ascii_letters + digits + "._"
# As in fnmatch: a "]" straight after the opening is a member, and an unclosed "[" is itself.
_PIECE = re.compile(r"\[!?+\]?+[^\]]*\]|.", re.DOTALL)
_PLAIN_SET = re.compile(r"\[!?(?:[a-z]-[a-z]|[A-Z]-[A-Z]|[0-9]-[0-9]|[\w.])+\]", re.ASCII)


def expression(glob: Glob) -> str:
    """It matches what `glob.covers`: a match, and everything beneath one."""
    parts = ("(/[^/]+)*" if part == ANY_DEPTH else f"/{_name(part)}" for part in glob.parts)
    return f"^{_literal(glob.base.rstrip('/'))}{''.join(parts)}(/|$)"


def _name(pattern: str) -> str:
    pieces = _PIECE.findall(pattern)
    translated = "".join(map(_piece, pieces))
    # A name such as "[id].key" is also matched as it stands.
    has_set = any(len(piece) > 1 for piece in pieces)
    return f"({translated}|{_literal(pattern)})" if has_set else translated


def _piece(piece: str) -> str:
    if len(piece) == 1:
        return {"*": "[^/]*", "?": "[^/]"}.get(piece) or _literal(piece)
    if not _PLAIN_SET.fullmatch(piece):
        return "[^/]"
    is_negated = piece[1] == "!"
    listed = [char for char in _PLAIN if fnmatchcase(char, piece) != is_negated]
    if is_negated:
        return f"[^/{''.join(listed)}]"
    both = dict.fromkeys(case for char in listed for case in (char.lower(), char.upper()))
    return f"[{''.join(both)}]" if both else "[^/]"


def _literal(text: str) -> str:
    return "".join(map(_character, text))


def _character(char: str) -> str:
    if char in ascii_letters:
        return f"[{char.lower()}{char.upper()}]"
    return f"\\{char}" if char in _SPECIAL else char
