"""Detects the mistake of typing several entries in one string, such as `deny = [".env, *.pem"]`.

Such a rule names nothing, and so protects nothing. But commas and spaces also occur in the names
of real files, so a path is taken for a list only if no file has that name.
"""

import re
from collections.abc import Callable

from cerco.core.host.text import quoted

_MOST_SHOWN = 4
# What a glob's braces or brackets hold is skipped. A colon separates as it does in PATH.
_GROUP = r"\{[^}]*+\}|\[[^][]*+\]"
_PUNCTUATION = re.compile(rf"{_GROUP}|([,;|\uff0c\u3001\n\t]|(?<=..):(?=[~./*]))")
_SPACE = re.compile(rf"{_GROUP}|( )")
_LIKE_A_PATH = re.compile(r"[.*]|.*\.[A-Za-z*]")


def check_word(text: str) -> None:
    """For an entry that holds no separator of its own, such as a host. Raises ValueError."""
    pieces = re.findall(r"""[^\s,;|\uff0c\u3001"']+""", text)
    if len(pieces) > 1:
        raise ValueError(_advice(pieces))


def check_path(text: str, exists: Callable[[str], bool] | None, *, hides: bool) -> None:
    """Raises ValueError. Without `exists`, only what no disk could excuse is refused.

    A path that `hides` may be a glob, and is refused on less evidence than a grant.
    """

    def is_a_name(end: int) -> bool:
        """Whether the separator that ends here is part of a real file's name."""
        path = text[:end] + text[end:].partition("/")[0]
        if exists is None:
            return not (hides and "*" in path)
        return exists(path)

    def is_likely(piece: str) -> bool:
        return bool(_LIKE_A_PATH.match(piece.rpartition("/")[2]) or (exists and exists(piece)))

    def starts_anew(piece: str) -> bool:
        return piece[0] in "~/" or is_likely(piece)

    pieces = _split(text, _PUNCTUATION, is_a_name)
    is_list = len(pieces) > 1
    is_list = is_list and (hides or "/" not in pieces[0] or any(map(starts_anew, pieces[1:])))
    if hides and len(pieces) == 1 and pieces[0] != text:
        raise ValueError(f"remove the punctuation around {quoted(pieces[0])}")
    if not is_list:
        pieces = _split(text, _SPACE, is_a_name)
        # "~/Pictures/Screenshot *.png" is one glob, and "~/.ssh *.pem" is two.
        is_list = len(pieces) > 1 and is_likely(pieces[0]) and all(map(starts_anew, pieces[1:]))
    if is_list:
        way = "put the separator in brackets, as in a[,]b" if hides else "create it first"
        raise ValueError(f"{_advice(pieces)}. If it is one name, {way}")


def _split(text: str, separator: re.Pattern[str], is_a_name: Callable[[int], bool]) -> list[str]:
    pieces, start = [], 0
    for found in separator.finditer(text):
        if found[1] and not is_a_name(found.end()):
            pieces.append(text[start : found.start()])
            start = found.end()
    if not pieces:
        return [text]
    stripped = (piece.strip(" \"'") for piece in (*pieces, text[start:]))
    return [piece for piece in stripped if piece]


def _advice(pieces: list[str]) -> str:
    shown = [*map(quoted, pieces[:_MOST_SHOWN]), *(["..."] if len(pieces) > _MOST_SHOWN else [])]
    return f"that is several entries in one. Write each by itself: [{', '.join(shown)}]"
