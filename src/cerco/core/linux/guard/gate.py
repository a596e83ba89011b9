"""Makes each git command wait for the guard, where a container has the only seccomp listener.

No supervisor then sees an index before the next git command reads it. That command could commit a
stand-in that has no mark yet, or a read-only file that a checkout has left behind.

So git in the sandbox includes a named pipe in its config, and waits there as it starts until the
guard has caught up. A checkout that has left a file behind cannot be stopped any more, but commits
can: the config then also names a hook that refuses them and says why. A command could unset all
this, which would only spoil its own commits.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from cerco.core.denials import Denial
from cerco.core.git import gitconfig
from cerco.core.git.checkouts import git_folder_of
from cerco.core.git.gitconfig import Setting
from cerco.core.host.disk import Disk
from cerco.core.host.files import open_folder, replace_file
from cerco.core.host.text import printable, shell_word
from cerco.core.linux.guard import partial_checkout
from cerco.core.linux.guard.baseline import inode_and_ctime

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


CONFIG = "git-gate"
_PIPE, _REFUSAL = "git-gate-pipe", "git-gate-refusal"
_HOOK = "prepare-commit-msg"  # `--no-verify` does not skip it, and merges run it too
_REASON = "a checkout could not change it, and a commit would revert that change"
# Git finds the end of the pipe only while nobody has it open for writing.
_CLOSED_SECONDS = 0.001


class LeftBehind(NamedTuple):
    """A file that a checkout could not change."""

    top: str  # its work tree
    blob: bytes | None  # what it still holds
    stamp: tuple[int, ...] | None


class Gate:
    def __init__(
        self, on_host: str, inside: str, tops: Collection[str], can_write: Callable[[str], bool]
    ) -> None:
        """The run's folder has these two paths. `tops` are the work trees with read-only files."""
        self._folder, self._inside, self._can_write = on_host, inside, can_write
        disk = Disk()
        self._git_folders = {top: found for top in tops if (found := git_folder_of(top, disk))}
        self._seen = {
            top: partial_checkout.snapshot_of(each) for top, each in self._git_folders.items()
        }
        self._behind: dict[str, LeftBehind] = {}
        self._refused: str | None = None
        self._is_closing = False
        self._running = threading.Lock()
        os.mkfifo(f"{on_host}/{_PIPE}", 0o600)
        self._write(CONFIG, f"[include]\npath = {_PIPE}\npath = {_REFUSAL}\n")

    def start(self, catch_up: Callable[[], None]) -> None:
        self._running.acquire()
        threading.Thread(target=self._serve, args=[catch_up], daemon=True).start()

    def close(self) -> None:
        self._is_closing = True
        reader = os.open(f"{self._folder}/{_PIPE}", os.O_RDONLY | os.O_NONBLOCK)
        with self._running:
            os.close(reader)

    def check(self, undone: set[str]) -> list[Denial]:
        """Refuse commits while a checkout has left a file behind, and return any new denial.

        The paths that this has dealt with are taken out of `undone`.
        """
        for top, folder in self._git_folders.items():
            before, now = self._seen[top], partial_checkout.snapshot_of(folder)
            self._seen[top] = now
            if now.index_file != before.index_file:
                for path in partial_checkout.unwritten_files(
                    top, folder, before, now.index_file, self._can_write, undone
                ):
                    blob = partial_checkout.committed(folder, before.head, _name_in(top, path))
                    self._behind.setdefault(path, LeftBehind(top, blob, _stamp(path)))
                    undone.discard(path)
        earlier = self._refused
        self._refused = next(filter(self._is_behind, self._behind), None)
        if self._refused == earlier:
            return []
        if self._refused is None:
            self._write(_REFUSAL, "")
            return []
        fix = f"run `git checkout HEAD -- {shell_word(self._refused)}` outside"
        self._refuse_commits(f"cerco: {printable(self._refused)}: {_REASON}. Go back, or {fix}.")
        return [Denial("file", "write", self._refused, "protected", True, 1, "git", fix, _REASON)]

    def _is_behind(self, path: str) -> bool:
        top, blob, stamp = self._behind[path]
        wanted = partial_checkout.committed(
            self._git_folders[top], self._seen[top].head, _name_in(top, path)
        )
        return _stamp(path) == stamp and (wanted != blob or wanted == partial_checkout.UNKNOWN)

    def _refuse_commits(self, message: str) -> None:
        self._write(_HOOK, f"#!/bin/sh\nprintf '%s\\n' {shell_word(message)} >&2\nexit 1\n")
        setting = Setting("core", None, "hookspath", self._inside)
        self._write(_REFUSAL, gitconfig.rewrite("", (), [setting]))

    def _write(self, name: str, text: str) -> None:
        with open_folder(self._folder) as folder:
            mode = 0o500 if name == _HOOK else 0o400
            replace_file(name, os.fsencode(text), dir_fd=folder, mode=mode)

    def _serve(self, catch_up: Callable[[], None]) -> None:
        try:
            while not self._is_closing:
                with open(os.open(f"{self._folder}/{_PIPE}", os.O_WRONLY), "wb"):
                    catch_up()
                time.sleep(_CLOSED_SECONDS)
        finally:
            self._running.release()


def _name_in(top: str, path: str) -> bytes:
    return os.fsencode(path[len(top) + 1 :])


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        return inode_and_ctime(os.lstat(path))
    except OSError:
        return None
