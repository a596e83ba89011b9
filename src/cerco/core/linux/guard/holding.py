"""Acts on the judge's verdicts: quarantines a version, writes its stand-in, and reports that."""

import contextlib
import os
import sys

from cerco.core.denials import Denial
from cerco.core.held import (
    Held,
    HeldChanges,
    fingerprint_of,
    install,
    version_of,
    with_earlier_settings,
)
from cerco.core.host.files import open_folder, replace_file, unlock
from cerco.core.host.folders import digest, kept_folder_in, make_own_folder
from cerco.core.host.paths import abbreviate, name_of, parent_of
from cerco.core.host.text import shell_word
from cerco.core.judge import git_history
from cerco.core.judge.inputs import DiskTree
from cerco.core.judge.inventory import Item
from cerco.core.judge.verdict import HELD_CONFLICT, Version
from cerco.core.linux.guard.repair import move_to_quarantine, name_in_quarantine, protection_denial
from cerco.core.policy.loader import displaced
from cerco.errors import CercoError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_NO_POLICY = b"# Git brought a policy here, which is held. See `cerco diff --held`.\nversion = 1\n"
_NO_KEYS, _NO_LINES, _NOWHERE = b"{}\n", b"\n", b"/dev/null/held-by-cerco"
BLANKS = (_NO_POLICY, _NO_KEYS, _NO_LINES, _NOWHERE)  # the stand-ins for new files


class Holder:
    def __init__(self, state_folder: str, workspace: str, quarantine: str) -> None:
        self._state, self._workspace, self._quarantine = state_folder, workspace, quarantine
        self.changes = HeldChanges(state_folder, workspace, finds_moves=False)
        # Where the host had no file. A record goes as git removes a file to write its next version.
        self.new_paths = {held.path for held in self.changes.all() if held.is_new}

    def stand_in(self, item: Item, brought: Version, earlier: Version | None) -> Version:
        """What the host has for a version that git brought. A mount needs something to cover."""
        aside = f"{kept_folder_in(self._state, self._workspace)}/conflicts/{digest(item.path)}"
        if earlier and earlier.content == HELD_CONFLICT:
            earlier = DiskTree(is_contested=False).version(aside)
        if earlier is None:
            self.new_paths.add(item.path)
        elif earlier.content not in BLANKS:
            self.new_paths.discard(item.path)
        blank = blank_for(item.path, item.role, brought)
        if earlier is None and item.role != "policy":
            with contextlib.suppress(OSError, CercoError):  # so that an undo can take it away
                git_history.note_version(self._state, item.path, blank)
        if brought.kind == "link":
            return earlier or blank
        # The earlier version would look like a resolution, and drop the other side's change. But
        # git and Cerco would not start with their own settings broken.
        if has_conflict(brought) and item.role not in ("include", "policy"):
            with contextlib.suppress(OSError, CercoError):  # a commit has it too
                self._set_aside(
                    earlier or blank, os.path.realpath(parent_of(aside)), name_of(aside)
                )
            return Version("file", HELD_CONFLICT, brought.mode)
        return earlier or blank

    def blank_again(self, held: Held) -> Version | None:
        """Put back a blank that was withdrawn, so that a mount can show the held version."""
        is_withdrawn = held.is_new and held.left is None and not os.path.lexists(held.path)
        is_wanted = is_withdrawn and held.is_shown and os.path.isdir(parent_of(held.path))
        if not is_wanted or (version := version_of(held)) is None:
            return None
        blank = blank_for(held.path, held.role, version)
        with contextlib.suppress(OSError, CercoError):  # commands would only miss the file
            git_history.note_version(self._state, held.path, blank)  # for a neighbour's guard
            self.changes.add(held._replace(left=os.fsdecode(blank.content)))
            install(held.path, blank)
            return blank
        return None

    @staticmethod
    def _set_aside(version: Version, folder: str, name: str) -> None:
        """Keep the stand-in that is needed again once a conflict is over."""
        make_own_folder(folder, "XDG_STATE_HOME")
        install(f"{folder}/{name}", version)

    def keep(self, item: Item, version: Version, reason: str, left: Version) -> Denial:
        """Hold a version that never reached its place."""
        with contextlib.suppress(OSError, CercoError):  # it is refused all the same
            if version.kind == "file":
                kept = self.copy(item, version)
                reason = self._record(item, version, reason, kept, left, is_shown=False).reason
        return self._denial(item, reason)

    def hold(
        self,
        item: Item,
        version: Version,
        reason: str,
        instead: Version | None,
        *,
        is_shown: bool,
        is_in_use: bool,
    ) -> tuple[Held | None, Denial]:
        """Quarantine a version that is on the disk, and put `instead` in its place.

        Git must never find a config missing, so the one replaces the other at once.
        """
        try:
            if instead and version.kind == "file":
                kept = self._second_name(item, version, shares_inode=is_shown and not is_in_use)
            else:
                kept = move_to_quarantine(item.path, self._quarantine)
            try:
                if instead:
                    install(item.path, instead)
            except OSError:  # on a full disk it can still be renamed
                move_to_quarantine(item.path, self._quarantine)
                raise
        except FileNotFoundError:
            return None, self._denial(item, reason)
        except OSError as error:
            advice = f"it could not be undone ({error.strerror}); check it before you use it"
            return None, protection_denial(item.path, _rule_of(item), False, advice)
        held = Held(item.path, item.role, reason, kept, "", None)
        with contextlib.suppress(OSError, CercoError):  # the host is safe, though the disk be full
            if is_in_use and version.kind == "file" and not instead:
                kept = self.copy(item, version)
            is_shown = is_shown and bool(kept)
            held = self._record(item, version, reason, kept, instead, is_shown=is_shown)
        return held, self._denial(item, held.reason)

    def give_back(self, held: Held, version: Version) -> None:
        """Return a held version to its place, as it has turned out to be the person's."""
        try:
            with open_folder(parent_of(held.path)) as folder:
                os.rename(held.kept, name_of(held.path), dst_dir_fd=folder)
        except OSError:
            install(held.path, version)
        self.changes.drop(held.path)

    def put_back(self, item: Item, version: Version, *, is_stand_in: bool = False) -> Denial:
        """Restore a known version that a command has removed, or a stand-in that it has edited."""
        try:
            if is_stand_in and (edited := DiskTree().version(item.path)) and edited.kind == "file":
                self._second_name(item, edited, shares_inode=False)
            elif os.path.lexists(item.path):
                move_to_quarantine(item.path, self._quarantine)
            with open_folder(parent_of(item.path), create=True) as folder:
                unlock(folder)
            install(item.path, version)
        except OSError as error:
            advice = f"it could not be put back ({error.strerror}); check it before you use it"
            return protection_denial(item.path, _rule_of(item), False, advice)
        if is_stand_in:
            return self.refuse_edit(item)
        advice = f"--write {self._word(item.grant)}"
        return protection_denial(item.path, _rule_of(item), True, advice)

    def advice_for_stand_in(self, path: str) -> str:
        return f"first let in the version that is held: `cerco apply --held {self._word(path)}`"

    def refuse_edit(self, item: Item) -> Denial:
        """The denial for an edit of a held version or its stand-in."""
        advice = self.advice_for_stand_in(item.path)
        return protection_denial(item.path, _rule_of(item), True, advice)

    def not_committed(self, path: str) -> Denial:
        reason = "a change to it is held, so git did not see it and the commit lacks it"
        advice = f"run `cerco apply --held {self._word(path)}` outside, then commit again"
        return Denial("file", "read", path, "protected", True, 1, "git", advice, reason)

    def give_own_inode(self, path: str, version: Version) -> None:
        """Write the file anew, which parts it from its mount and from its other hard links."""
        with contextlib.suppress(OSError):
            install(path, version)

    def retire(self, item: Item, old: Version | None, successor: Version | None) -> None:
        """Record a version that is being replaced, so that it passes when it comes back."""
        if old and old.kind != "other":
            with contextlib.suppress(OSError, CercoError):  # it would only be held on its return
                git_history.note_version(self._state, item.path, old)
        is_policy = item.role == "policy" and item.path.endswith("/cerco.toml")
        if is_policy and _content(old) != _NO_POLICY:
            displaced.note(self._state, item.path, _content(old), _content(successor))

    def _second_name(self, item: Item, version: Version, *, shares_inode: bool) -> str:
        """Keep the version in the quarantine, and return its path there, or "" on failure.

        Git's index knows a file by its inode, so one that is to be shown keeps that.
        """
        with open_folder(parent_of(item.path)) as folder:
            unlock(folder)
            with contextlib.suppress(OSError, CercoError):
                if shares_inode:
                    kept = f"{self._quarantine}/{name_in_quarantine(self._quarantine, item.path)}"
                    os.link(name_of(item.path), kept, src_dir_fd=folder, follow_symlinks=False)
                    if DiskTree(is_contested=False).version(kept) == version:
                        return kept
        with contextlib.suppress(OSError, CercoError):
            return self.copy(item, version)
        return ""

    def copy(self, item: Item, version: Version) -> str:
        """Write the version to the quarantine, and return its path there."""
        name = name_in_quarantine(self._quarantine, item.path)
        replace_file(f"{self._quarantine}/{name}", version.content, mode=version.mode & 0o777)
        return f"{self._quarantine}/{name}"

    def _record(
        self,
        item: Item,
        version: Version,
        reason: str,
        kept: str,
        left: Version | None,
        *,
        is_shown: bool,
    ) -> Held:
        if item.role in ("config", "include") and left and not is_shown:
            # Each refused `git config` starts from the unchanged file, and would undo the last.
            earlier = next((each for each in self.changes.all() if each.path == item.path), None)
            if earlier and (both := with_earlier_settings(earlier, left, version)):
                version, reason = both
                kept = self.copy(item, version)
        text = left and os.fsdecode(left.content)
        is_new = item.path in self.new_paths and _is_cercos_own(left)
        held = Held(
            item.path, item.role, reason, kept, fingerprint_of(version), text, is_shown, is_new
        )
        self.changes.add_anew(held)
        return held

    def _denial(self, item: Item, reason: str) -> Denial:
        advice = (
            f"read it with `cerco diff`, then run `cerco apply --held {self._word(item.path)}`; or "
            f"pass --write {self._word(item.grant)}. It is held because {reason}"
        )
        return protection_denial(item.path, _rule_of(item), True, advice)

    def _word(self, path: str) -> str:
        return shell_word(abbreviate(path, self._workspace, "/"))


def blank_for(path: str, role: str, brought: Version) -> Version:
    if brought.kind == "link":
        return Version("link", _NOWHERE)
    text = _NO_KEYS if path.endswith(".json") else _NO_LINES
    return Version("file", _NO_POLICY if role == "policy" else text, brought.mode)


def _is_cercos_own(version: Version | None) -> bool:
    return version is not None and version.content in (*BLANKS, HELD_CONFLICT)


def is_blank(held: Held) -> bool:
    """Whether its stand-in is one that Cerco made up. The person may have a `{}` of their own."""
    return held.is_new and held.left is not None and not is_conflict(held)


def has_conflict(version: Version) -> bool:
    lines = b"\n" + version.content
    return b"\n<<<<<<< " in lines and b"\n>>>>>>> " in lines


def is_conflict(held: Held) -> bool:
    """Whether git has yet to be given a resolution."""
    return held.left == HELD_CONFLICT.decode()


def _rule_of(item: Item) -> str:
    return "policy" if item.role == "policy" else "protected"


def _content(version: Version | None) -> bytes | None:
    return version.content if version and version.kind == "file" else None
