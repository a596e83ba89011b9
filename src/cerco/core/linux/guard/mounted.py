"""Seeing a sandbox's mounts from the host, and keeping protected paths mounted.

The kernel drops a mount when the host replaces its file.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence

from cerco.core.denials import DenialCounts
from cerco.core.host.disk import look_at
from cerco.core.host.files import Descriptor, open_folder
from cerco.core.host.light_typing import Protocol
from cerco.core.host.paths import name_of, parent_of
from cerco.core.host.text import printable
from cerco.core.linux import mount_steps
from cerco.core.linux.guard.baseline import Baseline
from cerco.core.linux.guard.journal import GuardJournal
from cerco.core.linux.guard.repair import protection_denial
from cerco.core.linux.guard.watch import IN_CLOSE_WRITE, IN_MOVED_TO, Events
from cerco.core.linux.init.kernel import SYS_FSCONFIG, libc
from cerco.errors import SandboxError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


FSCONFIG_CMD_RECONFIGURE = 7  # linux/mount.h
# An editor that saves a file removes it for less long than this.
_GONE_SECONDS = 0.2
_MOST_ATTEMPTS = 10  # the host may replace a file again while it is being mounted
# Between two refreshes of the stores. A command that runs would be slowed by frequent ones.
_URGENT_SECONDS, _STORE_SECONDS = 0.1, 1


class MountView:
    """The host's handle on a sandbox's mount namespace, to look into it and to change it."""

    def __init__(self, root: int, namespace: int, stores: list[int]) -> None:
        """`stores` are the file system contexts of the stores' overlays."""
        self.root, self._namespace, self._stores = root, namespace, stores
        self._refreshed = time.monotonic()

    def refresh_stores(self, *, is_urgent: bool) -> None:
        """An overlay remembers each name that was looked up, and so would miss what the host has
        installed since. Reconfiguring it, with no change, makes the kernel forget those."""
        if time.monotonic() - self._refreshed < (_URGENT_SECONDS if is_urgent else _STORE_SECONDS):
            return
        self._refreshed = time.monotonic()
        for context in self._stores:
            with contextlib.suppress(OSError):
                libc("syscall", SYS_FSCONFIG, context, FSCONFIG_CMD_RECONFIGURE, None, None, 0)

    def identity_at(self, path: str) -> tuple[int, int] | None:
        """The device and inode that a command finds there."""
        try:
            status = os.lstat(path[1:], dir_fd=self.root)
        except OSError:
            return None
        return status.st_dev, status.st_ino

    def is_exposed(self, path: str) -> bool:
        """Whether something is there that the sandbox could write."""
        try:
            with open_folder(parent_of(path), root=self.root) as folder:
                fd = os.open(name_of(path), os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        except OSError:
            return False
        with Descriptor(fd):
            return not os.fstatvfs(fd).f_flag & os.ST_RDONLY

    def protect(self, levels: Mapping[str, str]) -> None:
        """Mount each path again, as "read" or "deny"."""
        for attempts_left in reversed(range(_MOST_ATTEMPTS)):
            try:
                self.change(mount_steps.steps_to_protect(levels))
                return
            except mount_steps.MountError as error:
                if not (error.is_stale and attempts_left):
                    raise

    def cover(self, path: str, file: str, *, is_writable: bool) -> None:
        """Show a file of the host's in this path's place."""
        self.change([mount_steps.new_step("write" if is_writable else "cover", path, file)])

    def change(self, steps: Sequence[mount_steps.Step]) -> None:
        mount_steps.perform(steps, self._namespace, self._stores)

    def close(self) -> None:
        for fd in (self.root, self._namespace, *self._stores):
            os.close(fd)


class SandboxControls(Protocol):
    """What the guard needs of its sandbox: to pause and resume it, query it and stop it."""

    def ask(self, verb: bytes) -> object: ...

    def is_empty(self) -> bool: ...

    def end(self, reason: str) -> None: ...


class MountedPaths:
    """Mounts each protected path again when the host has replaced its file."""

    def __init__(
        self,
        view: MountView,
        controls: SandboxControls,
        baseline: Baseline,
        journal: GuardJournal,
        denials: DenialCounts,
    ) -> None:
        self._view, self._controls = view, controls
        self.baseline, self._journal, self._denials = baseline, journal, denials
        self._missing_since: dict[str, float] = {}

    def check(
        self, events: Events, read_more: Callable[[], Events], *, is_busy: bool
    ) -> float | None:
        """Returns when to check again, if that cannot wait for the next event."""
        levels = {
            p: each.level for p, each in self.baseline.expected.items() if each.kind == "mounted"
        }
        exposed = {
            path: level
            for path, level in levels.items()
            if self._view.is_exposed(path) and look_at(path).kind != "link"
        }
        if exposed:
            self._protect(exposed, events, read_more, is_busy)
        self._forget_removed(list(levels), is_busy)
        if exposed:
            return time.monotonic()  # the events taken meanwhile may have told of more
        return min(self._missing_since.values()) + _GONE_SECONDS if self._missing_since else None

    def close(self) -> None:
        self._view.close()

    def _protect(
        self,
        exposed: dict[str, str],
        events: Events,
        read_more: Callable[[], Events],
        is_busy: bool,
    ) -> None:
        try:
            self._controls.ask(b"pause")
            self._view.protect(exposed)
            events = events + read_more()
            if is_busy and (written := _written_after_replacement(events, exposed)):
                advice = "it was written just as the host replaced it; check it before you use it"
                self._denials.add([protection_denial(written, "protected", False, advice)])
                raise SandboxError("it was written before it could be protected again")
            self._controls.ask(b"resume")
        except (SandboxError, OSError) as error:
            which = printable(next(iter(exposed)))
            reason = mount_steps.as_clause(error)
            self._controls.end(
                f"the sandbox was stopped, because the host replaced {which}: {reason}"
            )

    def _forget_removed(self, mounted: list[str], is_busy: bool) -> None:
        """A file that the host removed must not be made anew."""
        now, expected = time.monotonic(), self.baseline.expected
        judged = set(self.baseline.judged)
        kinds = {path: look_at(path).kind for path in mounted}
        missing = [
            path
            for path, kind in kinds.items()
            if kind in ("missing", "locked") or (kind == "link" and path in judged)
        ]
        self._missing_since = {path: self._missing_since.get(path, now) for path in missing}
        for path in missing:
            if now - self._missing_since[path] >= _GONE_SECONDS or not is_busy:
                expected[path] = expected[path]._replace(kind="absent")
                if path in judged:
                    del expected[path]
                self._journal.write(self.baseline)
                del self._missing_since[path]


def _written_after_replacement(events: Events, exposed: dict[str, str]) -> str | None:
    """Whoever renames a finished file into place does not write to it straight afterwards."""
    replaced = set()
    for path, mask in events:
        if path in exposed and mask & IN_MOVED_TO:
            replaced.add(path)
        elif path in replaced and mask & IN_CLOSE_WRITE:
            return path
    return None
