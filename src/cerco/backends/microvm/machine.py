"""The QEMU process, which runs as the one command of a bubblewrap sandbox.

The guard takes a change for the host's only while nothing can run inside, and the guest's word
for that is not enough. So an empty machine is stopped, and the guard is told only then.
"""

import contextlib
import os
import shutil
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from cerco.backends.microvm import image, qemu
from cerco.backends.microvm.image import BootImage
from cerco.core.backend import SpawnRequest
from cerco.core.denials import Denial
from cerco.core.host.text import printable
from cerco.core.linux.instance import LinuxInstance
from cerco.errors import SandboxError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_CONSOLE_BYTES, _CONSOLE_LINES = 1 << 14, 15
_STOPPING_SECONDS = 5


class VirtualMachine:
    def __init__(
        self, outer: LinuxInstance, program: str, found: BootImage, size: qemu.Size, per_boot: bytes
    ) -> None:
        self.outer = outer
        self._lock = threading.Lock()
        self._console_tail = b""
        self.commands_begun = self._running = self._pauses = 0
        self._late: list[Denial] = []
        # The time for which the machine is awake is one period to the guard. This ends it.
        self._end_of_waking: Callable[[], Sequence[Denial]] | None = None
        self._is_stopped = False
        files = (f"{outer.files_folder}/{name}" for name in (image.KERNEL, image.INITRAMFS))
        argv = [program, *qemu.machine_arguments(found, size, *files), *qemu.device_arguments()]
        self.link, port = socket.socketpair()
        self.console, serial = socket.socketpair()
        self.console.setblocking(False)
        try:
            with port, serial:
                self._lend_boot_files(image.kernel_for(found), per_boot)
                stdio = [port.fileno(), serial.fileno(), serial.fileno()]
                request = SpawnRequest([*map(os.fsencode, argv)], {}, b"/", stdio, wants_pid=True)
                self._qemu = outer.spawn_unguarded(request)
            self._qemu.next_event()
        except BaseException as error:
            self.link.close()
            self.console.close()
            if isinstance(error, OSError):
                raise SandboxError(f"the machine could not start: {error.strerror}.") from None
            raise

    @property
    def is_asleep(self) -> bool:
        return self._end_of_waking is None

    @property
    def is_running(self) -> bool:
        return not self._is_stopped and not self._pauses

    @property
    def has_only_leftovers(self) -> bool:
        """Whether it is awake only for processes that ended commands may have left behind."""
        return not self.is_asleep and not self._running

    def booted(self) -> None:
        for name in (image.KERNEL, image.INITRAMFS):
            os.unlink(f"{self.outer.files_on_host}/{name}")

    def command_begins(self) -> Callable[[bool], Sequence[Denial]]:
        """Returns what to call at its end, with whether the guest says that others remain."""
        with self._lock:
            if self._end_of_waking is None:
                self._end_of_waking = self.outer.guarded_period()
            if self._is_stopped:
                self._is_stopped = False
                self.outer.ask(b"resume")
            self._running += 1
            self.commands_begun += 1
            begun, end_period = self.commands_begun, self.outer.guarded_period()

        def end(others_remain: bool) -> Sequence[Denial]:
            denials = end_period()
            with self._lock:
                self._running -= 1
            if not others_remain:
                self.sleep_if_empty(begun)
            with self._lock:
                late, self._late = self._late, []
            return [*denials, *late]

        return end

    def sleep_if_empty(self, begun: int) -> None:
        """Stops QEMU, unless a command has started since the guest said that it was empty.

        `begun` is what `commands_begun` was when the guest was asked.
        """
        with self._lock, contextlib.suppress(SandboxError):
            if self._end_of_waking is None or self._running or begun != self.commands_begun:
                return
            self.outer.ask(b"pause")
            self._is_stopped = True
            if self._has_come_to_rest():
                end, self._end_of_waking = self._end_of_waking, None
                self._late += end()
            else:
                self._is_stopped = False
                self.outer.ask(b"resume")

    def pause(self) -> None:
        self._pauses += 1
        self.outer.pause()

    def resume(self) -> None:
        self.outer.resume()
        self._pauses -= 1

    def read_console(self) -> bool:
        """Returns whether there may be more to come."""
        try:
            data = self.console.recv(1 << 16)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        self._console_tail = (self._console_tail + data)[-_CONSOLE_BYTES:]
        return bool(data)

    def explain(self, cause: str) -> str:
        """Returns the cause, followed by the end of the console log."""
        self.read_console()
        lines = [
            line
            for line in self._console_tail.decode(errors="replace").splitlines()
            if line.strip()
        ]
        if panics := [n for n, line in enumerate(lines) if "Kernel panic" in line]:
            cause, lines = "the guest's kernel panicked", lines[: panics[0] + 1]  # not its stack
        shown = "".join(f"\n  {printable(line[:200])}" for line in lines[-_CONSOLE_LINES:])
        return f"{cause}. Its console ended with:{shown}" if shown else f"{cause}, in silence."

    def kill(self) -> None:
        self._qemu.kill()

    def close(self) -> Sequence[Denial]:
        denials = self.outer.close()
        self._qemu.close()
        self.link.close()
        self.console.close()
        late, self._late = self._late, []
        return [*late, *denials]

    def _lend_boot_files(self, kernel: str, per_boot: bytes) -> None:
        """Puts the kernel and the initramfs in the run's own folder, which QEMU can only read."""
        source, target = Path(image.folder()), Path(self.outer.files_on_host)
        try:
            os.link(kernel, target / image.KERNEL)
        except OSError:
            shutil.copyfile(kernel, target / image.KERNEL)
        (target / image.INITRAMFS).write_bytes((source / image.INITRAMFS).read_bytes() + per_boot)

    def _has_come_to_rest(self) -> bool:
        """A thread of the file server finishes its call before it stops."""
        deadline, tasks = time.monotonic() + _STOPPING_SECONDS, Path(f"/proc/{self._qemu.pid}/task")
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                states = [(each / "stat").read_bytes() for each in tasks.iterdir()]
                if all(state.rpartition(b") ")[2][:1] == b"T" for state in states):
                    return True
            if not tasks.exists():
                break
            time.sleep(0.0005)
        return False
