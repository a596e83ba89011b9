"""MXC's file rules: nothing is readable but system folders and what is granted."""

import sys

from cerco.core.policy.rules import Level
from cerco.interchange.draft import ImportedPolicy
from cerco.interchange.files import FileRules, deepest
from cerco.interchange.keys import Table
from cerco.interchange.mxc import baseline
from cerco.interchange.mxc.keys import FILE_LISTS
from cerco.interchange.places import ForeignPath, ForeignPaths, is_windows_path
from cerco.windows_host import winpaths

_ON_LINUX = ("bubblewrap", "lxc", "wslc")


def convert_files(
    section: Table, containment: str, places: ForeignPaths, draft: ImportedPolicy
) -> None:
    draft.add("extends", "strict")
    rules = FileRules(draft, places)
    named: dict[Level, list[ForeignPath]] = {level: [] for level in FILE_LISTS}
    for level, name in FILE_LISTS.items():
        key = f"filesystem.{name}"
        for text in section.get(name, ()):
            if level == "deny":
                place = _deny(key, text, rules, places, draft)
            else:
                place = _grant(key, text, rules, draft)
            if place:
                named[level].append(place)
    folders = {level: {place.path for place in each} for level, each in named.items()}
    is_windows = places.on_windows or containment in ("processcontainer", "appcontainer")
    is_windows |= any(map(winpaths.is_internal, set().union(*folders.values())))
    # Mounts nest. Seatbelt and Windows put every deny first.
    nests = containment in _ON_LINUX or (
        containment == "process" and sys.platform == "linux" and not is_windows
    )
    system = set() if is_windows else {places.at(each).path for each in baseline.READABLE}

    def level_at(path: str) -> Level:
        depths = {level: deepest(path, folders[level]) for level in reversed(FILE_LISTS)}
        if depths["deny"] and not nests:
            return "deny"
        if any(depths.values()):
            return max(depths, key=lambda level: depths[level])
        return "read" if deepest(path, system) else "deny"

    for level in ("write", "read"):
        for place in named[level]:
            if level_at(place.path) != level:
                reason = "a stricter rule outweighs it, as in MXC"
                draft.note(f"filesystem.{FILE_LISTS[level]}", reason, place.written)
    for path in () if is_windows else baseline.ONLY_IN_STRICT:
        if level_at(places.at(path).path) == "deny":
            rules.limit("filesystem", path, "Shown by the strict preset, but not by MXC:")
    rules.write(level_at)
    draft.note("files", "the system's folders and the Python that runs Cerco stay readable")
    if not is_windows:
        draft.note("files", "unless a rule covers them, the home and /var/tmp are private")


def _is_rooted(text: str) -> bool:
    return text.startswith(("/", "~/")) or text == "~" or (is_windows_path(text) and text[0] != ".")


def _grant(key: str, text: str, rules: FileRules, draft: ImportedPolicy) -> ForeignPath | None:
    if not _is_rooted(text):
        draft.lose(key, "MXC gives a relative path no fixed meaning, so it is left out", text)
    elif _is_drive(text):
        draft.lose(key, "MXC grants a drive's top without its folders, so it is left out", text)
    else:
        return rules.grant(key, text)
    return None


def _is_drive(text: str) -> bool:
    try:
        path = winpaths.internal(text) if is_windows_path(text) else ""
    except ValueError:
        return False
    return path.count("/") == 1 and winpaths.is_internal(path)


def _deny(
    key: str, text: str, rules: FileRules, places: ForeignPaths, draft: ImportedPolicy
) -> ForeignPath | None:
    if not _is_rooted(text):
        reason = "MXC gives a relative path no fixed meaning, so it is denied in the workspace"
        draft.lose(key, reason, text)
    if "*" not in text:
        return rules.limit(key, text)
    try:
        rules.hide(key, text, places.spelled(text))
        draft.lose(key, "MXC has no globs, but all that this matches is hidden", text)
    except ValueError as error:
        draft.lose(key, f"a policy cannot name it ({error})", text)
    return None
