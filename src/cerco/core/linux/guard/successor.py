"""The process that stands by to run `recovery`, should Cerco be killed."""

import contextlib
import os
import sys

from cerco.core.host import runtime
from cerco.core.host.files import Descriptor
from cerco.core.linux import bundle

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_SHELL = "/bin/sh"
_WAIT = 'cd /; read -r word <&3 || exec "$@"'
# The folder above the package may be writable, so it must not get onto the import path.
_RECOVER = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("cerco", sys.argv[1] + "/__init__.py")
spec.loader.exec_module(sys.modules.setdefault("cerco", importlib.util.module_from_spec(spec)))
from cerco.core.linux.guard.recovery import main
main(*sys.argv[2:])
"""


class Successor:
    def __init__(self, state_folder: str, run: str) -> None:
        python = [runtime.interpreter(), "-I", "-S", "-B", "-Xutf8", "-c", _RECOVER]
        argv = [_SHELL, "-c", _WAIT, "cerco-successor", *python]
        argv += [runtime.PACKAGE_FOLDER, state_folder, run]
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
