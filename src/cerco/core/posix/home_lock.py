"""Keeping the host's git out of the repositories in a private home.

Nothing judges those repositories, and an agent can read their path on the host from its own
`mountinfo`. A commit that it makes by hand can name that path as a submodule's. Git then enters
the repository on a plain `git fetch`, and obeys its config. So the path must lead nowhere:

- While no sandbox is using it, each folder that commands can write has a random ending. The next
  sandbox that needs the folder takes the ending off again.
- While one is open, a new name would show in `mountinfo` at once. So what is mounted lies beneath
  the folder `private`, which then has mode 0. The sandbox is not hindered, since it starts from the
  mount. Whoever makes the mounts has CAP_DAC_OVERRIDE in the sandbox's user namespace. Cerco
  itself goes through a descriptor, for which it opens `private` for a few calls as a session
  starts. If it is killed just then, the guard of any other sandbox closes the folder.

The mode does not stop root, and a sandbox without mounts needs the path itself, so it keeps
`private` open. In both cases the coverage says so.
"""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from _thread import allocate_lock
from collections.abc import Iterator

from cerco.core.host import locks
from cerco.core.host.files import BY_DESCRIPTOR, Descriptor, open_folder
from cerco.core.host.folders import BEHIND_PRIVATE, PRIVATE, make_own_folder
from cerco.core.host.paths import is_within
from cerco.core.host.text import printable, say

_IN_USE = "in-use"  # a lock that every open sandbox shares
_NEEDED_OPEN = "needed-open"  # a lock that is shared by all who go through `private` by its name
_ENDING_BYTES = 8
# A home's name may go on after a dash. It has "-linked" there if the sandbox has no mounts.
_HOMES = ("home", "strict")
_CACHES = ("cache", "stores")

# For each open session of this process, its kept folder's identity and its way past `private`.
_sessions: dict[HomeInUse, tuple[tuple[int, int], int]] = {}
_sessions_lock = allocate_lock()


class HomeInUse:
    """From now until `release`, the folders in `kept_folder` have their usual names."""

    def __init__(self, kept_folder: str) -> None:
        make_own_folder(kept_folder, "XDG_STATE_HOME")
        self._folder = kept_folder
        self._locks = [_open_lock(kept_folder, _IN_USE)]
        try:
            locks.flock(self._locks[0], locks.LOCK_SH)
            self._bring_all_back()
        except BaseException:
            self.release()
            raise

    def _bring_all_back(self) -> None:
        kept, names = self._folder, os.listdir(self._folder)
        for name in filter(_has_ending, names):
            if name.partition(".")[0] == PRIVATE:
                _close(kept, name)
                _bring_back(f"{kept}/{name}", f"{kept}/{PRIVATE}")
        way_in = _enter(kept, create=True)
        with _sessions_lock:
            _sessions[self] = (_identity(kept), way_in)
        for name in filter(_belongs_behind, names):
            usual = name.partition(".")[0] if _has_ending(name) else name
            with reachable(kept, f"{kept}/{BEHIND_PRIVATE}/{usual}") as place:
                _bring_back(f"{kept}/{name}", place)

    def release(self) -> None:
        """Call once every process has ended. Any thread may, and more than once."""
        with _sessions_lock:
            if self in _sessions:
                os.close(_sessions.pop(self)[1])
        with contextlib.suppress(IndexError), Descriptor(self._locks.pop()) as lock:
            locks.flock(lock, locks.LOCK_UN)  # a fork of this process may have the descriptor too
            secure(self._folder)


class KeptOpen:
    """From now until `release`, the paths through `private` work for everybody."""

    def __init__(self, kept_folder: str) -> None:
        self._folder, self._lock = kept_folder, _open_lock(kept_folder, _NEEDED_OPEN)
        locks.flock(self._lock, locks.LOCK_SH)
        with contextlib.suppress(FileNotFoundError):
            os.chmod(f"{kept_folder}/{PRIVATE}", 0o700)

    def bring_back_linked_homes(self) -> None:
        """Unhide the homes of sandboxes without mounts.

        Those lie outside `private`, which keeps their paths short.
        """
        hidden = []
        for name in filter(_has_ending, os.listdir(self._folder)):
            if _is_linked_home(usual := name.partition(".")[0]):
                with contextlib.suppress(FileNotFoundError):  # another sandbox was quicker
                    hidden.append((os.lstat(f"{self._folder}/{name}").st_ctime_ns, name, usual))
        for _, name, usual in sorted(hidden, reverse=True):  # of two, the later one counts
            _bring_back(f"{self._folder}/{name}", f"{self._folder}/{usual}")

    def release(self) -> None:
        with Descriptor(self._lock) as lock:
            locks.flock(lock, locks.LOCK_UN)
        _close(self._folder, PRIVATE)


@contextlib.contextmanager
def reachable(kept_folder: str, path: str) -> Iterator[str]:
    """A spelling of `path` that works within the block, even if it leads through `private`."""
    behind = f"{kept_folder}/{BEHIND_PRIVATE}"
    if sys.platform != "linux" or not is_within(path, behind):
        yield path
        return
    identity = _identity(kept_folder)
    with _sessions_lock:
        # The agent can cause this call at will, so it must not open `private` each time.
        known = next((os.dup(fd) for each, fd in _sessions.values() if each == identity), None)
    with Descriptor(_enter(kept_folder) if known is None else known) as fd:
        yield f"{BY_DESCRIPTOR}{fd}{path[len(behind) :]}"


def closed_part(kept_folder: str, stack: contextlib.ExitStack) -> list[str]:
    """What a walk of `kept_folder` must add, by paths that work until `stack` is closed."""
    behind = f"{kept_folder}/{BEHIND_PRIVATE}"
    if os.path.isdir(f"{kept_folder}/{PRIVATE}"):
        with contextlib.suppress(OSError):  # its last sandbox has ended just now
            return [f"{stack.enter_context(reachable(kept_folder, behind))}/."]
    return []


def secure(kept_folder: str) -> None:
    """Give the folders new endings, or close `private` if a sandbox is still using them."""
    with contextlib.suppress(OSError), Descriptor(_open_lock(kept_folder, _IN_USE)) as lock:
        if not locks.try_lock(lock):
            _close(kept_folder, PRIVATE)
            return
        try:
            _hide_linked_homes(kept_folder)
            # The person may want a file from it, or want to delete it.
            os.chmod(_hide(f"{kept_folder}/{PRIVATE}"), 0o700)
        finally:
            locks.flock(lock, locks.LOCK_UN)


def close_if_left_open(kept_folder: str) -> None:
    with contextlib.suppress(OSError):
        if os.lstat(f"{kept_folder}/{PRIVATE}").st_mode & 0o777:
            _close(kept_folder, PRIVATE)


def present_path(kept_folder: str, usual: str) -> str:
    """Where the file with this usual path is now."""
    top, slash, rest = usual.removeprefix(f"{kept_folder}/").partition("/")
    with contextlib.suppress(OSError):
        for name in filter(_has_ending, os.listdir(kept_folder)):
            if name.partition(".")[0] == top:
                return f"{kept_folder}/{name}{slash}{rest}"
    return usual


def _enter(kept_folder: str, *, create: bool = False) -> int:
    """Open the folder behind `private`, which is left open for just these few calls."""
    behind = f"{kept_folder}/{BEHIND_PRIVATE}"
    opened = KeptOpen(kept_folder)
    try:
        if create:
            make_own_folder(behind, "XDG_STATE_HOME")
            # A capability applies only to a file whose group is mapped, and only this one is.
            with contextlib.suppress(OSError):
                os.chown(f"{kept_folder}/{PRIVATE}", -1, os.getegid())  # type: ignore[attr-defined, unused-ignore]
        with Descriptor(os.open(kept_folder, os.O_RDONLY)) as kept:
            inner = (behind if create else present_path(kept_folder, behind))[len(kept_folder) :]
            return open_folder(inner, root=kept).fd
    finally:
        opened.release()


def _close(kept_folder: str, name: str) -> None:
    """Give a folder mode 0, unless somebody needs it open. They then close it when done."""
    if sys.platform != "linux":
        return
    with contextlib.suppress(OSError), Descriptor(_open_lock(kept_folder, _NEEDED_OPEN)) as lock:
        if locks.try_lock(lock):
            try:
                _hide_linked_homes(kept_folder)
                os.chmod(f"{kept_folder}/{name}", 0)
            finally:
                locks.flock(lock, locks.LOCK_UN)


def _hide_linked_homes(kept_folder: str) -> None:
    for name in filter(_is_linked_home, os.listdir(kept_folder)):
        _hide(f"{kept_folder}/{name}")


def _hide(usual: str) -> str:
    hidden = f"{usual}.{os.urandom(_ENDING_BYTES).hex()}"
    os.rename(usual, hidden)
    return hidden


def _bring_back(hidden: str, usual: str) -> None:
    """Give a folder its usual name. If another has that, this one is set aside for good."""
    try:
        os.rename(hidden, usual)
    except FileNotFoundError:
        return  # another sandbox was quicker
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        aside = f"{hidden}-earlier"
        os.rename(hidden, aside)
        os.chmod(aside, 0o700)
        say(f"this workspace had two private homes. The earlier is now in {printable(aside)}")


def _open_lock(kept_folder: str, name: str) -> int:
    return os.open(f"{kept_folder}/{name}", os.O_RDWR | os.O_CREAT, 0o600)


def _identity(folder: str) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


def _has_ending(name: str) -> bool:
    return len(name.partition(".")[2]) == 2 * _ENDING_BYTES


def _is_linked_home(name: str) -> bool:
    """Whether it is the usual name of the home of a sandbox without mounts."""
    return name.partition("-")[0] in _HOMES and "-linked" in name and "." not in name


def _belongs_behind(name: str) -> bool:
    """An earlier layout had these directly in the kept folder."""
    is_ours = name.partition(".")[0].partition("-")[0] in (*_HOMES, *_CACHES)
    return is_ours and "-linked" not in name and not name.endswith("-earlier")
