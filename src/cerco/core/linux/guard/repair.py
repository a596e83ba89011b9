"""Sweeping and repairing until the disk matches the baseline, and saying what was done.

Nothing is destroyed: what is taken away goes to quarantine.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Callable

from cerco.core.denials import Denial
from cerco.core.host.files import (
    Descriptor,
    list_folder,
    open_folder,
    open_regular,
    remove_tree,
    replace_file,
    unlock,
    write_all,
)
from cerco.core.host.folders import make_own_folder
from cerco.core.host.paths import abbreviate, name_of, parent_of
from cerco.core.host.text import shell_word
from cerco.core.linux.guard.baseline import Baseline, BaselineDifference, Expectation, Sweep
from cerco.errors import CercoError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


# One repair can uncover another, as when a link stood where a folder is to be restored.
_MOST_PASSES = 5
_LARGEST_COPY = 64 << 20
_DEEPEST_COPY = 32
_MOST_COPIED = 10_000


def sweep_and_repair(
    baseline: Baseline,
    store: int | None,
    quarantine: str,
    *,
    is_final: bool,
    is_hosts: Callable[[BaselineDifference], bool],
    hold_still: Callable[[], None] | None = None,
) -> tuple[list[Denial], Sweep]:
    """`is_hosts` picks the changes that a person made, which are left as they are.

    `hold_still` is called before the first repair, which would otherwise race with a git command.
    """
    denials: dict[str, Denial] = {}
    for _ in range(_MOST_PASSES):
        sweep = Sweep(baseline, store, is_final=is_final)
        try:
            differences = [each for each in sweep.differences() if not is_hosts(each)]
        except CercoError as error:
            denials[""] = protection_denial(baseline.workspace, "protected", False, str(error))
            break
        if not differences:
            break
        if hold_still:
            hold_still()
            hold_still = None
            continue
        for difference in differences:
            path = difference.path
            try:
                kept = repair(difference, quarantine, store)
            except FileNotFoundError:
                continue
            except OSError as error:
                if difference.remedy == "discard" and isinstance(error, PermissionError):
                    continue  # another user's, so not the agent's either
                advice = f"it could not be undone ({error.strerror}); check it before you use it"
                denials[path] = protection_denial(path, difference.expected.rule, False, advice)
                continue
            is_news = kept or path not in denials or not denials[path].blocked
            if difference.remedy != "discard" and is_news:
                advice = _advice(difference, kept, baseline.workspace)
                denials[path] = protection_denial(path, difference.expected.rule, True, advice)
    return list(denials.values()), sweep


def protection_denial(path: str, rule: str, is_undone: bool, advice: str) -> Denial:
    return Denial("file", "write", path, rule, is_undone, 1, None, advice)


def _advice(difference: BaselineDifference, kept: str | None, workspace: str) -> str:
    path = shell_word(abbreviate(difference.path, workspace, "/"))
    is_own = difference.expected.rule.startswith("files.")
    fix = "remove that rule" if is_own else f"--write {path}"
    if kept and os.path.isdir(kept):
        # The agent hears this too. It must not learn the path of a repository that nobody judges.
        return f"{fix} (the changed version is kept in {parent_of(kept)})"
    return f"{fix} (the changed version is kept as {kept})" if kept else fix


def repair(difference: BaselineDifference, quarantine: str, store: int | None) -> str | None:
    """Undo one difference. Returns where the agent's version is now, if there was one."""
    path, remedy, expected = difference
    name = name_of(path)
    with open_folder(parent_of(path), create=remedy == "restore") as folder:
        unlock(folder)
        if remedy == "discard":
            remove_tree(name, dir_fd=folder)
            return None
        try:
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            status = None
        is_folder = status is not None and stat.S_ISDIR(status.st_mode)
        if remedy == "restore" and expected.kind == "folder" and is_folder:
            with open_folder(name, root=folder) as fd:
                os.chmod(f"/proc/self/fd/{fd}", expected.mode)
            return None
        kept = _put_away(name, folder, path, quarantine, is_folder) if status else None
        if remedy == "restore":
            _restore(name, folder, expected, store)
        return kept


def move_to_quarantine(path: str, quarantine: str) -> str:
    """Returns where it is now."""
    difference = BaselineDifference(path, "quarantine", Expectation("absent", ""))
    kept = repair(difference, quarantine, None)
    if kept is None:
        raise FileNotFoundError(errno.ENOENT, "it is gone", path)
    return kept


def name_in_quarantine(quarantine: str, path: str) -> str:
    make_own_folder(quarantine, "XDG_STATE_HOME")
    return f"{os.urandom(6).hex()}-{name_of(path)[:100]}"


def _restore(name: str, folder: int, expected: Expectation, store: int | None) -> None:
    if expected.kind == "link":
        os.symlink(expected.text, name, dir_fd=folder)
    elif expected.kind == "folder":
        os.mkdir(name, expected.mode, dir_fd=folder)
    elif expected.kind == "file":
        assert store is not None
        content = os.pread(store, expected.size, expected.offset)
        replace_file(name, content, dir_fd=folder, mode=expected.mode)


def _put_away(name: str, folder: int, path: str, quarantine: str, is_folder: bool) -> str:
    if is_folder:
        with open_folder(name, root=folder) as fd:
            unlock(fd)  # moving a folder rewrites its ".."
    # Renamed where it stands first: that cannot fail for want of space, or cross a file system.
    harmless = f".cerco-quarantined-{os.urandom(4).hex()}"
    _rename(folder, name, folder, harmless)
    try:
        kept = name_in_quarantine(quarantine, path)
        with open_folder(quarantine) as destination:
            try:
                _rename(folder, harmless, destination, kept)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                _Copy().copy(harmless, folder, kept, destination, _DEEPEST_COPY)
                remove_tree(harmless, dir_fd=folder)
    except (OSError, CercoError):
        return f"{parent_of(path)}/{harmless}"
    return f"{quarantine}/{kept}"


def _rename(folder: int, name: str, new_folder: int, new_name: str) -> None:
    """A command that is still running may have made the folder read-only just now."""
    try:
        os.rename(name, new_name, src_dir_fd=folder, dst_dir_fd=new_folder)
    except PermissionError:
        unlock(folder)
        os.rename(name, new_name, src_dir_fd=folder, dst_dir_fd=new_folder)


class _Copy:
    """A bounded copy that follows no link and opens no pipe."""

    def __init__(self) -> None:
        self._bytes_left, self._entries_left = _LARGEST_COPY, _MOST_COPIED

    def copy(self, name: str, source: int, new_name: str, destination: int, depth: int) -> None:
        status = os.stat(name, dir_fd=source, follow_symlinks=False)
        self._spend(depth, 0)
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(name, dir_fd=source), new_name, dir_fd=destination)
        elif stat.S_ISDIR(status.st_mode):
            os.mkdir(new_name, 0o700, dir_fd=destination)
            with (
                open_folder(name, root=source) as old,
                open_folder(new_name, root=destination) as new,
            ):
                for child in list_folder(old):
                    self.copy(child, old, child, new, depth - 1)
        elif stat.S_ISREG(status.st_mode):
            flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, status.st_mode & 0o777
            with (
                open_regular(name, dir_fd=source) as old,
                Descriptor(os.open(new_name, flags, mode, dir_fd=destination)) as new,
            ):
                while chunk := os.read(old, 1 << 20):
                    self._spend(depth, len(chunk))
                    write_all(new, chunk)

    def _spend(self, depth: int, size: int) -> None:
        self._entries_left -= 1
        self._bytes_left -= size
        if min(depth, self._entries_left, self._bytes_left) < 0:
            raise OSError(errno.EFBIG, "too large to copy")
