"""Taking each emulated call to the part that performs it. Each part is loaded on first use."""

import errno
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from cerco.core.backend import Observation
from cerco.core.denials import Denial
from cerco.core.host.paths import name_of, parent_of
from cerco.core.linux import seccomp
from cerco.core.linux.emulation.call import EmulatedCall, failure
from cerco.core.linux.emulation.devices import SharedMemory, Terminals
from cerco.core.linux.emulation.plan import METADATA_CALLS, SOCKET_CALLS, Emulation
from cerco.core.linux.init.kernel import AT_FDCWD
from cerco.core.linux.notices import Notices, ProcessMemory, absolute, program_of
from cerco.core.linux.supervisor import RENAMING

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

if TYPE_CHECKING:
    from cerco.core.linux.emulation.loopback import Loopback
    from cerco.core.linux.emulation.metadata import Metadata

_FILE_CALLS = ("open", "openat", "link", "linkat", "unlink", "unlinkat", "ioctl")


class Emulator:
    """Only one thread may use it."""

    def __init__(
        self,
        emulation: Emulation,
        notices: Notices,
        observation: Observation,
        on_refused_change: Callable[[int, str], None],
    ) -> None:
        self._emulation, self._notices, self._memory = emulation, notices, ProcessMemory()
        self._observation, self._on_refused_change = observation, on_refused_change
        names = (*METADATA_CALLS, *_FILE_CALLS, *RENAMING)
        names += SOCKET_CALLS if emulation.loopback else ()
        self._names = {seccomp.number_of(name): name for name in names}
        #: No rule of the kernel's stands behind these calls, so none of them may continue.
        self.exclusive = frozenset(map(seccomp.number_of, METADATA_CALLS))
        self._shm = SharedMemory(emulation.tmpdir) if emulation.shm else None
        self._terminals = Terminals() if emulation.terminals else None
        self._loopback: Loopback | None = None
        self._metadata: Metadata | None = None

    def goes_first(self, notice: tuple[int, ...]) -> bool:
        """Whether to ask before the fast path, which passes even an emulated /dev/stderr."""
        if notice[2] in self.exclusive:
            return True
        return self._terminals is not None and self._terminals.are_in_use()

    def answer(self, notice: tuple[int, ...]) -> bool:
        """Returns whether the call has been answered."""
        if (name := self._names.get(notice[2])) is None:
            return False
        try:
            return self._perform(EmulatedCall(self._notices, self._memory, name, notice))
        except OSError as error:
            self._notices.fail(notice[0], error.errno or errno.EPERM)
            return True

    def close(self) -> None:
        for part in (self._shm, self._terminals, self._loopback):
            if part:
                part.close()

    def _perform(self, call: EmulatedCall) -> bool:
        if call.name in _FILE_CALLS:
            return any(part.perform(call) for part in (self._shm, self._terminals) if part)
        if call.name in RENAMING:
            return self._keep_repository(call)
        if call.name in SOCKET_CALLS:
            if self._loopback is None:
                from cerco.core.linux.emulation.loopback import Loopback

                self._loopback = Loopback(self._emulation, self._observation)
            return self._loopback.perform(call)
        if self._metadata is None:
            from cerco.core.linux.emulation.metadata import Metadata

            self._metadata = Metadata(self._may_change, self._on_refused_change)
        return self._metadata.perform(call)

    def _keep_repository(self, call: EmulatedCall) -> bool:
        """Refuses to move the workspace's git folder, as a mount would.

        That only stops a mistake. The guard judges whatever stands there afterwards in any case.
        """
        kept, is_plain = self._emulation.repository, call.name == "rename"
        source = os.fsdecode(call.hint(0 if is_plain else 1)).rstrip("/")
        if not kept or name_of(source) != name_of(kept):
            return False
        folder = parent_of(absolute(call.pid, source, AT_FDCWD if is_plain else call.arguments[0]))
        if os.path.realpath(folder) != parent_of(kept):
            return False
        reason = "the repository's own folder stays where it is"
        program = program_of(call.pid)
        self._observation.record(
            Denial("file", "rename", kept, "protected", True, 1, program, None, reason)
        )
        raise failure(errno.EBUSY)

    def _may_change(self, path: str) -> bool:
        is_own_terminal = self._terminals is not None and self._terminals.owns(path)
        return is_own_terminal or self._emulation.may_change(path)
