"""The process that stands by to run `recovery`, should Cerco be killed."""

import contextlib
import os
import sys

from cerco.core.host.files import Descriptor
from cerco.core.linux import bundle

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_SHELL = "/bin/sh"
_WAIT = 'cd /; read -r word <&3 || exec "$@"'


class Successor:
    def __init__(self, state_folder: str, run: str) -> None:
        recovery = bundle.command_for("cerco.core.linux.guard.recovery")
        argv = [_SHELL, "-c", _WAIT, "cerco-successor", *recovery, state_folder, run]
        waited_on, self._held = os.pipe()
        self._pid: int | None = None
        # If it cannot start, the job is left to the next start.
        with Descriptor(waited_on), contextlib.suppress(OSError), open(os.devnull, "wb") as null:
            self._pid = bundle.start_program(argv, [null.fileno(), null.fileno(), waited_on])

    def dismiss(self) -> None:
        if self._pid is not None:
            with contextlib.suppress(OSError):
                os.write(self._held, b"\n")
            bundle.reap(self._pid)
        os.close(self._held)
