"""The paths that a failed command's error messages name, and which of them the sandbox hid.

Watching every read would slow a search or a `git status` several times over. A program that fails
for want of a file nearly always says which, so its last output is read instead. The words prove
nothing by themselves: a path counts only if the host has it and the policy hides it.
"""

import os
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from cerco.core.denials import Denial
from cerco.core.host.disk import Disk
from cerco.core.policy.decide import Access, decide
from cerco.core.policy.loader.access import path_from
from cerco.core.policy.perimeter import Perimeter

_LONGEST_LINE = 2000
_MOST_PATHS = 500

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_ERRORS = {
    # A hidden folder seems not to exist, also to a program that would make something in it.
    "unwritable": r"read-only file system|erofs"
    r"|cannot (create|touch)\b.*(no such file|nonexistent)",
    "denied": r"permission denied|eacces",
    "missing": r"no such file|enoent|not found|does(n't| not) exist",
    "unexplained": r"(can't|cannot|could not|couldn't|unable to|failed to) "
    r"(access|cd|find|load|open|read)",
}
# Whatever is in quotes, or else a word. Languages differ in their quotation marks.
_NAME = re.compile(
    r"""(?<!\w)['"`\u2018\u201c]([^'"`\u2019\u201d\0]+)['"`\u2019\u201d]|([^\s:,;()'"`\0]+)"""
)
# Coreutils put no quotes around a name with a space in "cat: NAME: reason".
_BETWEEN_COLONS = re.compile(r"(?<=: )[/~.][^:\0]*(?=: )")

Error = Literal["unwritable", "denied", "missing", "unexplained"]


class Complaint(NamedTuple):
    error: Error
    name: str  # as it was printed; it may be no path at all


def complaints_in(output: str) -> list[Complaint]:
    """The last line's first, since that is where a failure is usually told."""
    found: dict[Complaint, None] = {}
    for line in dict.fromkeys(reversed(_COLOURS.sub("", output).splitlines())):
        found |= dict.fromkeys(_complaints_on(line[:_LONGEST_LINE]))
        if len(found) >= _MOST_PATHS:
            break
    return list(found)[:_MOST_PATHS]


def _complaints_on(line: str) -> Iterator[Complaint]:
    lower = line.lower()
    error = next((name for name, words in _ERRORS.items() if re.search(words, lower)), None)
    if error is None:
        return
    names = [quoted or word for quoted, word in _NAME.findall(line)]
    for name in (*_BETWEEN_COLONS.findall(line), *names):
        name = name if name.endswith("..") else name.rstrip(".")
        is_programs_own = line.startswith(f"{name}: ") and line.count(": ") > 1
        # Only a masked file can be hidden in the current folder, and that is "denied".
        if name and not is_programs_own and ("/" in name or error != "missing"):
            yield Complaint(error, name)  # type: ignore[arg-type]


def hidden_paths(
    output: str, folder: str, perimeter: Perimeter, *, has_mounts: bool
) -> list[Denial]:
    """Relative paths start at `folder`, or beneath it."""
    disk, found = Disk(), {}
    for error, name in complaints_in(output):
        named = path_from(name if name[0] in "/~" else _from_within(folder, name), perimeter)
        meant = perimeter.in_real_home(named)
        path = disk.resolve(meant).path
        if error == "unwritable" or path.startswith("/proc/") or not os.access(path, os.R_OK):
            continue
        decision = decide(perimeter, Access("read", path, on_host=True))
        if decision.allowed or (has_mounts and perimeter.rules.granted_within(path)):
            continue
        if error in ("unexplained", *_errors_for(path, perimeter, has_mounts, meant != named)):
            fix, reason = decision.suggestion, decision.reason
            found[path] = Denial("file", "read", path, decision.rule, True, 1, None, fix, reason)
    return list(found.values())


def _from_within(folder: str, name: str) -> str:
    """After `cd sub`, a name climbs further than it would have to from the first folder."""
    rest = name
    while rest.startswith("../"):
        if os.path.lexists(f"{folder}/{rest}"):
            return f"{folder}/{rest}"
        rest = rest.removeprefix("../")
    return f"{folder}/{name}"


def _errors_for(
    path: str, perimeter: Perimeter, has_mounts: bool, is_moved: bool
) -> tuple[Error, ...]:
    """What a program that wanted this hidden path can really have been told."""
    if not has_mounts:
        return ("missing",) if is_moved else ("denied",)
    rule = perimeter.rules.at(path)
    if rule and rule.level == "private":
        return ()  # the sandbox has its own
    is_masked = rule and perimeter.rules.above(path).is_readable and os.path.isfile(path)
    return ("missing", "denied") if is_masked else ("missing",)
