"""The differing lines of two texts, in time that no input can make quadratic.

Lines that occur once in each text anchor the comparison. `difflib` settles small gaps.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

_CONTEXT = 3
_SMALL = 10_000  # the most pairs of lines to hand to difflib
_PASSES = 20

Span = tuple[int, int, int, int]  # from and to in the old text, then in the new one


def split_lines(text: bytes) -> list[bytes]:
    """Splits at newlines only, as git does."""
    *whole, last = text.split(b"\n")
    return [line + b"\n" for line in whole] + ([last] if last else [])


def differences(old: Sequence[bytes], new: Sequence[bytes]) -> list[Span]:
    found: list[Span] = []
    pending = [(0, len(old), 0, len(new))]
    budget = _PASSES * (len(old) + len(new)) + 100 * _SMALL
    while pending:
        a, a_end, b, b_end = pending.pop()
        while a < a_end and b < b_end and old[a] == new[b]:
            a, b = a + 1, b + 1
        while a < a_end and b < b_end and old[a_end - 1] == new[b_end - 1]:
            a_end, b_end = a_end - 1, b_end - 1
        if a == a_end and b == b_end:
            continue
        left, right = old[a:a_end], new[b:b_end]
        budget -= len(left) + len(right)
        pairs = len(left) * len(right)
        if budget > 0 and pairs and (anchors := _anchors(left, right)):
            starts = [(a, b), *((a + i + 1, b + j + 1) for i, j in anchors)]
            ends = [*((a + i, b + j) for i, j in anchors), (a_end, b_end)]
            pending += [(s[0], e[0], s[1], e[1]) for s, e in zip(starts, ends, strict=True)]
        elif budget > 0 and 1 < pairs <= _SMALL:
            budget -= pairs
            codes = SequenceMatcher(None, left, right, autojunk=False).get_opcodes()
            found += [(a + i, a + k, b + j, b + m) for tag, i, k, j, m in codes if tag != "equal"]
        else:
            found.append((a, a_end, b, b_end))
    return sorted(found)


def _anchors(left: Sequence[bytes], right: Sequence[bytes]) -> list[tuple[int, int]]:
    """The longest series of unique lines that has the same order on both sides."""
    in_left, in_right = Counter(left), Counter(right)
    places = {line: j for j, line in enumerate(right) if in_right[line] == 1 == in_left[line]}
    pairs = [(i, places[line]) for i, line in enumerate(left) if line in places]
    tails: list[int] = []
    lengths = []
    for _, j in pairs:
        lengths.append(length := bisect_left(tails, j))
        tails[length : length + 1] = [j]
    series: list[tuple[int, int]] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(tails) - len(series) - 1:
            series.append(pair)
    return series[::-1]


def hunks(old: Sequence[bytes], new: Sequence[bytes]) -> Iterator[bytes]:
    """The lines of a unified diff."""
    groups: list[list[Span]] = []
    for span in differences(old, new):
        if groups and span[0] - groups[-1][-1][1] <= 2 * _CONTEXT:
            groups[-1].append(span)
        else:
            groups.append([span])
    for group in groups:
        lead, trail = min(_CONTEXT, group[0][0]), min(_CONTEXT, len(old) - group[-1][1])
        at, end = group[0][0] - lead, group[-1][1] + trail
        yield b"@@ -%s +%s @@\n" % (
            _range(at, end),
            _range(group[0][2] - lead, group[-1][3] + trail),
        )
        for a, a_end, b, b_end in group:
            yield from _marked(b" ", old[at:a])
            yield from _marked(b"-", old[a:a_end])
            yield from _marked(b"+", new[b:b_end])
            at = a_end
        yield from _marked(b" ", old[at:end])


def _range(start: int, end: int) -> bytes:
    return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


def _marked(mark: bytes, lines: Sequence[bytes]) -> Iterator[bytes]:
    for line in lines:
        if line.endswith(b"\n"):
            yield mark + line
        else:
            yield mark + line + b"\n"
            yield b"\\ No newline at end of file\n"
