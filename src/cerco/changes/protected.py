"""Which edits are never made, because the host would run the result unasked.

New git data is judged by content, so that what `git init` and `git worktree add` write passes.
"""

import os
from collections.abc import Collection, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from cerco.changes.blocks import BLOCK, digest_of
from cerco.changes.boundary import FROZEN, HIDDEN, LIFTED, VACANT, WRITABLE, Boundary
from cerco.changes.edits import by_path
from cerco.changes.entries import (
    Edit,
    Entry,
    folder_of,
    folders_above,
    is_file,
    is_folder,
    is_link,
    joined,
)
from cerco.changes.git_config import made_inert
from cerco.changes.live_git import LiveGit, live_git
from cerco.changes.objects import Objects
from cerco.host import fs
from cerco.host.disk import Disk
from cerco.host.files import read_small
from cerco.host.paths import IGNORES_CASE, caseless
from cerco.policy.loader.git import CONFIG_NAMES, GUARDED_NAMES, LARGEST_CONFIG

_GUARDED = tuple(map(os.fsencode, GUARDED_NAMES))
_CONFIGS = tuple(map(os.fsencode, CONFIG_NAMES))
_NESTING = (b"modules", b"worktrees")
_BARE_SIGNS = (b"objects", b"commondir")
_OPEN = (WRITABLE, LIFTED)


class Origin(NamedTuple):
    """What is known of where some edits come from."""

    is_original: bool = False  # they lead back to the workspace as it was before any command ran
    vouched: Collection[str] = ()  # the `mark_of` each version that is the person's own
    whole: Sequence[Edit] = ()  # all of the run's edits, of which these may be a part


def mark_of(path: bytes, entry: Entry) -> str:
    return digest_of(b"%o %b %b" % (entry.mode, entry.digest, path)).hex()


def held_back(
    edits: Sequence[Edit], boundary: Boundary, objects: Objects, origin: Origin
) -> dict[bytes, bytes | None]:
    """The paths of edits that must not be made. A git config has what may be written instead."""
    judge = _Judge(edits, boundary, objects, origin)
    held: dict[bytes, bytes | None] = {}
    unmade: set[bytes] = set()
    for edit in edits:
        if edit.path.rpartition(b"/")[0] in unmade or not judge.allows(edit):
            held[edit.path] = judge.milder.get(edit.path)
            if edit.makes_folder:
                unmade.add(edit.path)
    return held


class _Judge:
    def __init__(
        self, edits: Sequence[Edit], boundary: Boundary, objects: Objects, origin: Origin
    ) -> None:
        self._boundary, self._objects, self._is_original = boundary, objects, origin.is_original
        self._vouched = set(origin.vouched)
        made = (_folded(edit.path) for edit in chain(origin.whole, edits) if edit.after)
        signs = tuple(map(_folded, (b"HEAD", *_BARE_SIGNS)))
        self._made_signs = {path for path in made if path.endswith(signs)}
        self._edits = by_path(edits)
        self._disk = Disk()
        self.milder: dict[bytes, bytes] = {}
        guarded = [path for path, level in boundary.levels.items() if level not in _OPEN]
        live = (
            live_git(boundary, self._disk) if edits and not self._is_original else LiveGit([], [])
        )
        self._git_roots = [*boundary.git_roots, *live.roots]
        self._executed = set(map(_folded, live.executed))
        guarded += live.executed
        self._above_guarded = {folder for path in guarded for folder in folders_above(path)}

    def allows(self, edit: Edit) -> bool:
        path, before, after, _ = edit
        level, in_git = self._boundary.level(path), self._within_git(path)
        if level == HIDDEN:
            return False
        if self._is_original and (in_git is not None or path.endswith(b"/.git")):
            # With its checkout, a run can remove what it could not have changed.
            is_gone = before is None and self._is_remade(path.rpartition(b"/")[0])
            if level in _OPEN or is_gone:
                return True
        if level == FROZEN or (level == VACANT and in_git is None):
            return False
        if after and self._vouched and mark_of(path, after) in self._vouched:
            return True
        if self._is_executed(path):
            return False
        if after is None or self._boundary.levels.get(path) == LIFTED:
            return True
        if is_link(after) and path in self._above_guarded:
            return False
        if in_git is not None:
            return self._allows_in_git(edit, in_git, after, level)
        return self._is_original or not self._makes_root_a_repository(edit)

    def _is_executed(self, path: bytes) -> bool:
        if not self._executed or self._boundary.levels.get(path) == LIFTED:
            return False
        return any(_folded(each) in self._executed for each in (path, *folders_above(path)))

    def _is_remade(self, folder: bytes) -> bool:
        return folder in self._edits and self._edits[folder].makes_folder

    def _within_git(self, path: bytes) -> list[bytes] | None:
        for root in self._git_roots:
            if path == root:
                return []
            if not root or path.startswith(root + b"/"):
                return path[len(root) :].lstrip(b"/").split(b"/")
        return None

    def _allows_in_git(self, edit: Edit, parts: list[bytes], after: Entry, level: str) -> bool:
        if not parts:
            return is_folder(after)
        if parts[0] in _NESTING:
            if is_link(after):
                return False
            if self._wakes_a_program(edit, parts):
                return False
            # A submodule's name may have slashes, so any folder down here may be a repository.
            folders = list(folders_above(edit.path))
            starts = (n for n in range(2, len(parts)) if parts[n] in _GUARDED)
            guarded = (n for n in starts if self._is_git(folders[len(parts) - 1 - n], parts[:n]))
            own = next((parts[n:] for n in guarded), None)
        else:
            own = parts if parts[0] in _GUARDED else None
        if own is None:
            return level in _OPEN
        if level == LIFTED and self._is_lifted(parts, own):
            return True
        if is_folder(after):
            return own == [b"hooks"] or (parts[0] in _NESTING and own[0] != b"hooks")
        if not is_file(after) or after.size > LARGEST_CONFIG:
            return False
        if own[0] == b"hooks":
            return len(own) == 2 and own[1].endswith(b".sample")
        if own == [b"commondir"]:
            return _is_usual_commondir(parts, self._text(after))
        return len(own) == 1 and own[0] in _CONFIGS and self._is_inert(edit, parts, after)

    def _is_git(self, folder: bytes, parts: list[bytes]) -> bool:
        """Whether this folder beneath `modules` or `worktrees` is, or will be, a repository's."""
        if parts[0] == b"worktrees" and len(parts) == 2:
            return True
        if not self._will_exist(joined(folder, b"HEAD")):
            return False
        # A remote's branches have a HEAD beside them too.
        is_of_refs = b"refs" in parts[2:-1]
        return not is_of_refs or any(self._will_exist(joined(folder, n)) for n in _BARE_SIGNS)

    def _wakes_a_program(self, edit: Edit, parts: list[bytes]) -> bool:
        """Whether it makes a repository of a folder that holds names which were never judged."""
        folder, signs = folder_of(edit.path), map(_folded, (b"HEAD", *_BARE_SIGNS))
        if (
            len(parts) < 3
            or _folded(parts[-1]) not in signs
            or not self._is_git(folder, parts[:-1])
        ):
            return False
        if edit.before and is_folder(edit.before) == is_folder(edit.after):
            return False
        return not all(self._is_harmless(joined(folder, n), [*parts[:-1], n]) for n in _GUARDED)

    def _is_harmless(self, path: bytes, parts: list[bytes]) -> bool:
        """Of a guarded name, as it is in the workspace."""
        place = self._absolute(path)
        kind = self._disk.entry(place).kind
        if kind == "missing" or self._boundary.levels.get(path) in (FROZEN, LIFTED):
            return True
        try:
            if kind == "folder":
                names = fs.listdir(place) if parts[-1] == b"hooks" else []
                return all(name.endswith(".sample") for name in names)
            if kind != "file":
                return False
            text = os.fsdecode(read_small(place, LARGEST_CONFIG))
        except OSError:
            return False
        if parts[-1] == b"commondir":
            return _is_usual_commondir(parts, text)
        is_checkout = partial(self._is_checkout, parts)
        return made_inert("", text, self._boundary.writable, is_checkout) == text

    def _is_lifted(self, parts: list[bytes], own: list[bytes]) -> bool:
        guarded = b"/".join(parts[: len(parts) - len(own) + 1])
        levels = self._boundary.levels
        paths = ((root + b"/" + guarded).lstrip(b"/") for root in self._git_roots)
        return any(levels.get(path) == LIFTED for path in paths)

    def _makes_root_a_repository(self, edit: Edit) -> bool:
        """With .git spoilt, git would take a HEAD and a config at the root as the repository."""
        if edit.path == b"HEAD":
            signs = (self._edits.get(name) for name in _BARE_SIGNS)
            is_there = any(self._disk.entry(self._absolute(name)).exists for name in _BARE_SIGNS)
            return not is_folder(edit.after) and (is_there or any(e and e.after for e in signs))
        is_new_sign = edit.path in _BARE_SIGNS and edit.before is None
        head = self._disk.entry(f"{self._boundary.workspace}/HEAD")
        return is_new_sign and head.kind in ("file", "link")

    def _will_exist(self, path: bytes) -> bool:
        """Of one of the names by which git knows a repository."""
        is_there = self._disk.entry(self._absolute(path)).kind != "missing"
        return is_there or _folded(path) in self._made_signs

    def _absolute(self, path: bytes) -> str:
        return f"{self._boundary.workspace}/{os.fsdecode(path)}"

    def _text(self, entry: Entry) -> str:
        return os.fsdecode(b"".join(self._objects.chunks(entry)))

    def _is_inert(self, edit: Edit, parts: list[bytes], after: Entry) -> bool:
        before, text = edit.before, self._text(after)
        is_known = before is not None and is_file(before) and before.size <= LARGEST_CONFIG
        old = self._text(before) if before and is_known else ""
        safe = made_inert(old, text, self._boundary.writable, partial(self._is_checkout, parts))
        if safe not in (None, text, old) and len(content := os.fsencode(safe or "")) < BLOCK:
            self.milder[edit.path] = content
        return safe == text

    def _is_checkout(self, parts: list[bytes], worktree: str) -> bool:
        """As git writes it for a submodule: up to the workspace, then down through no link."""
        steps = os.fsencode(worktree).split(b"/")
        up, down = steps[: len(parts)], steps[len(parts) :]
        if parts[0] != b"modules" or set(up) != {b".."} or not down:
            return False
        ways = (b"/".join(down[: end + 1]) for end in range(len(down)))
        has_link = any(way in self._edits and is_link(self._edits[way].after) for way in ways)
        checkout = f"{self._boundary.workspace}/{os.fsdecode(b'/'.join(down))}"
        return (
            not has_link and b".git" not in down and self._disk.resolve(checkout).path == checkout
        )


def _is_usual_commondir(parts: list[bytes], text: str) -> bool:
    # With four parts it would lead to `modules` itself, whose names are not judged.
    is_worktree = parts[-3:-2] == [b"worktrees"] and len(parts) != 4
    return is_worktree and text in ("../..\n", "../..")


def _folded(path: bytes) -> bytes:
    return os.fsencode(caseless(os.fsdecode(path))) if IGNORES_CASE else path
