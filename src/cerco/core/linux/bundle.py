"""Starting a fresh Python on Cerco's own code, with no import from the disk.

The code travels compiled, in a memfd. So it starts under `strict` wherever Cerco is installed,
needs no writable bytecode cache, and is read before any agent has run.
"""

from __future__ import annotations

import fcntl
import os
import sys
from collections.abc import Sequence
from functools import cache, partial

from cerco.core.host import bytecode, runtime
from cerco.core.linux.init import kernel, wire

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_INIT = "cerco.core.linux.init"
_PARTS = "kernel wire mount tree account spawn meter space limits leader jobs serve confine start"
SERVER = tuple(f"{_INIT}.{name}" for name in _PARTS.split())
LANDLOCK_SERVER: tuple[str, ...] = ("cerco.core.host.files", *SERVER)
WIRE = (kernel.__name__, wire.__name__)  # what every helper needs
MOUNT_HELPER = (*WIRE, f"{_INIT}.mount")

BUNDLE_FD = 4
_LOADER = f"""# cerco
import marshal, posix, sys
package = sys.modules["{_INIT}"] = type(sys)("{_INIT}")
for name, code in marshal.loads(posix.pread({BUNDLE_FD}, 1 << 20, 0)):
    module = sys.modules[name] = type(sys)(name)
    setattr(package, name.rpartition(".")[2], module)
    exec(marshal.loads(code), module.__dict__)
module.main()
posix._exit(0)"""
# A signal that the caller ignores, under nohup say, would stay ignored in every command.
_ORDINARY_SIGNALS = [number for number in range(1, 32) if number not in (9, 19)]


@cache
def _compiled(module: str) -> bytes:
    path = module.removeprefix("cerco.").replace(".", "/")
    return bytecode.marshalled(f"{runtime.PACKAGE_FOLDER}/{path}.py")


def compiled(modules: Sequence[str]) -> list[tuple[str, bytes]]:
    return [(module, _compiled(module)) for module in modules]


def python_command() -> list[str]:
    """The command that runs a bundle: what `compiled` gave, marshalled, on `BUNDLE_FD`."""
    return [runtime.interpreter(), "-I", "-S", "-B", "-Xutf8", "-c", _LOADER]


def command_for(module: str) -> list[str]:
    """The command for a rare helper that needs more of Cerco than a bundle holds, and imports it
    from the disk. It runs the module's `main`, with the arguments that follow."""
    program = runtime.loading_cerco(f"from {module} import main\nmain(*sys.argv[1:])")
    return [*python_command()[:-1], program]


class Helper:
    """A Python process of Cerco's that takes orders on `channel`, and ends when that closes."""

    def __init__(
        self, modules: Sequence[str], *, wrapper: Sequence[str] = (), more: Sequence[int] = ()
    ) -> None:
        """It runs the last module's `main`, with the channel as descriptor 3 and `more` from 5."""
        self.log = error_log()
        self.channel, theirs = wire.pair()
        try:
            bundle = wire.pack(compiled(modules))
            try:
                fds = [self.log, self.log, theirs.fileno(), bundle, *more]
                self.pid = start_program([*wrapper, *python_command()], fds)
            finally:
                os.close(bundle)
        except OSError:
            os.close(self.log)
            self.channel.close()
            raise
        finally:
            theirs.close()

    def close(self) -> None:
        wire.hang_up(self.channel)
        reap(self.pid)
        os.close(self.log)


def start_program(argv: Sequence[str], fds: Sequence[int]) -> int:
    """Start a helper, away from the terminal, with `fds` as its descriptors from 1 up."""
    # Copies above the targets, or one dup2 could overwrite the source of the next.
    copies = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, len(fds) + 1) for fd in fds]
    spawn = partial(
        os.posix_spawn,
        argv[0],
        list(argv),
        runtime.interpreter_env(),
        file_actions=[
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            *((os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(copies, 1)),
        ],
        setsigdef=_ORDINARY_SIGNALS,
    )
    try:
        return spawn(setsid=True)
    except NotImplementedError:
        # Conda's Python cannot. A group keeps the terminal's signals away too, and the init
        # leaves the session by itself before any command starts.
        return spawn(setpgroup=0)
    finally:
        for fd in copies:
            os.close(fd)


def reap(pid: int) -> int:
    """Returns the exit status, or 0 if the embedding program ignores SIGCHLD or reaped it first."""
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:
        return 0


def error_log() -> int:
    """A file for a helper's complaints. Unlike a pipe, it never blocks the helper."""
    return kernel.memfd_create(b"cerco-errors")


def last_error_line(log: int) -> str:
    lines = os.pread(log, 1 << 16, 0).decode(errors="replace").strip().splitlines()
    return lines[-1] if lines else "it gave no reason"
