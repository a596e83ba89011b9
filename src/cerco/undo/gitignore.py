"""The paths that git ignores, by the rules of gitignore(5), decided without git.

A command may have written the patterns, so no pattern can make the matching backtrack.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_CLASSES = {
    b"alnum": rb"0-9A-Za-z",
    b"alpha": rb"A-Za-z",
    b"blank": rb" \t",
    b"cntrl": rb"\x00-\x1f\x7f",
    b"digit": rb"0-9",
    b"graph": rb"!-~",
    b"lower": rb"a-z",
    b"print": rb" -~",
    b"punct": rb"!-/:-@\[-`{-~",
    b"space": rb" \t\n\r",
    b"upper": rb"A-Z",
    b"xdigit": rb"0-9A-Fa-f",
}
_LONGEST_LINE = 4096


class Pattern(NamedTuple):
    depth: int  # of the folder that holds its file
    names: Sequence[re.Pattern[bytes] | None]  # None stands for any number of folders
    is_negated: bool
    is_for_folders: bool


def parse(content: bytes, depth: int) -> list[Pattern]:
    patterns = []
    for line in content.removeprefix(b"\xef\xbb\xbf").split(b"\n"):
        line = line.removesuffix(b"\r")
        text = line.rstrip(b" ")
        if (len(text) - len(text.rstrip(b"\\"))) % 2:
            text = line[: len(text) + 1]  # that space is escaped
        if not text or text.startswith(b"#") or len(text) > _LONGEST_LINE:
            continue
        body = text.removeprefix(b"!").removesuffix(b"/")
        try:
            names = list(_names(body.removeprefix(b"/") if b"/" in body else b"**/" + body))
        except ValueError:
            continue  # git lets a malformed pattern match nothing
        patterns.append(Pattern(depth, names, text.startswith(b"!"), text.endswith(b"/")))
    return patterns


def is_ignored(patterns: Sequence[Pattern], path: bytes, *, is_folder: bool) -> bool:
    """The last pattern that matches decides. The caller sees to the folders above the path."""
    names = path.split(b"/")
    for each in reversed(patterns):
        if (is_folder or not each.is_for_folders) and _matches(each.names, names[each.depth :]):
            return not each.is_negated
    return False


def _matches(wanted: Sequence[re.Pattern[bytes] | None], names: list[bytes]) -> bool:
    if not (wanted[-1] and wanted[-1].fullmatch(names[-1])):
        return False
    reached = {0}  # how many names the pattern so far can have taken
    for each in wanted:
        if each is None:
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and each.fullmatch(names[at])}
        if not reached:
            return False
    return len(names) in reached


def _names(text: bytes) -> Iterator[re.Pattern[bytes] | None]:
    pieces, at = [b""], 0  # of one name, what lies between the stars
    while at <= len(text):
        letter, at = text[at : at + 1], at + 1
        if letter in (b"/", b""):
            is_many = len(pieces) > 2 and not any(pieces)
            if is_many:
                yield None
            if not (is_many and letter):  # at the end, "**" takes at least one name
                yield _name(pieces)
            pieces = [b""]
        elif letter == b"*":
            pieces.append(b"")
        elif letter == b"?":
            pieces[-1] += b"."
        elif letter == b"[":
            choice, at = _choice(text, at)
            pieces[-1] += choice
        else:
            letter, at = _letter(text, at - 1)
            pieces[-1] += re.escape(letter)


def _name(pieces: list[bytes]) -> re.Pattern[bytes]:
    # The first place that fits a middle piece is as good as any, so the match never comes back.
    middle = b"".join(b"(?>.*?%s)" % piece for piece in pieces[1:-1] if piece)
    return re.compile(pieces[0] + middle + (b".*" + pieces[-1] if pieces[1:] else b""), re.DOTALL)


def _letter(text: bytes, at: int) -> tuple[bytes, int]:
    if text[at : at + 1] == b"\\":
        at += 1
    if at >= len(text):
        raise ValueError
    return text[at : at + 1], at + 1


def _choice(text: bytes, at: int) -> tuple[bytes, int]:
    """Translates the bracket expression whose "[" is before `at`. Also returns where it ends."""
    is_negated = text[at : at + 1] in (b"!", b"^")
    first = at = at + is_negated
    members = b""
    while at == first or text[at : at + 1] != b"]":
        if named := re.match(rb"\[:([^]]*):\]", text[at:]):
            if named[1] not in _CLASSES:
                raise ValueError
            members, at = members + _CLASSES[named[1]], at + named.end()
            continue
        low, at = _letter(text, at)
        high = low
        if text[at : at + 1] == b"-" and text[at + 1 : at + 2] not in (b"]", b""):
            high, at = _letter(text, at + 1)
        members += b"\\x%02x-\\x%02x" % (low[0], max(low, high)[0])
    return b"[%s%s]" % (b"^" if is_negated else b"", members), at + 1
