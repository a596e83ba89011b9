"""Reaching a WSL distribution through wsl.exe."""

import os
import subprocess
import sys
from collections.abc import Sequence

from cerco.core.backend import UnavailableError
from cerco.core.host.text import printable
from cerco.version import __version__

GREETING = f"cerco {__version__}"
FIX = (
    f"Install WSL2, and in the distribution bubblewrap and Cerco {__version__}. CERCO_WSL_PYTHON "
    "names the Python that has it, and CERCO_WSL_DISTRIBUTION the distribution."
)

_BOOT_SECONDS = 120


def name() -> str:
    return os.environ.get("CERCO_WSL_DISTRIBUTION", "")


def _program() -> str:
    if sys.platform == "win32":
        from cerco.backends.windows.win32.calls import known_folder
        from cerco.backends.windows.win32.constants import CSIDL_SYSTEM

        if os.path.isfile(path := known_folder(CSIDL_SYSTEM) + "\\wsl.exe"):
            return path
    raise UnavailableError("WSL is not installed", FIX)


def unconfined(argv: Sequence[str], cwd: str) -> list[str]:
    """The command that runs `argv` in the distribution, with no shell and no sandbox."""
    chosen = ["--distribution", name()] if name() else []
    return [_program(), *chosen, "--cd", cwd, "--exec", *argv]


def guest_command() -> list[str]:
    python = os.environ.get("CERCO_WSL_PYTHON", "/usr/bin/python3")
    if not python.startswith("/"):
        raise UnavailableError("CERCO_WSL_PYTHON is not an absolute Linux path", FIX)
    return unconfined([python, "-I", "-m", "cerco.api.wsl_guest"], "/")


def examine() -> str:
    try:
        done = subprocess.run(
            [*guest_command(), "examine"], input=b"", capture_output=True, timeout=_BOOT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        raise UnavailableError("wsl.exe does not answer", FIX) from None
    greeting, _, facts = done.stdout.partition(b"\n")
    if done.returncode or greeting != GREETING.encode():
        raise failure(greeting, done.stderr)
    return printable(facts.decode(errors="replace").strip())


def failure(greeting: bytes, complaints: bytes) -> UnavailableError:
    greeting = greeting.strip()
    if greeting.startswith(b"cerco ") and greeting != GREETING.encode():
        return UnavailableError(
            f"the distribution has {_last_line(greeting)}, not {__version__}", FIX
        )
    words = _last_line(complaints) or _last_line(greeting) or "it ended without a word"
    return UnavailableError(f"Cerco did not start in WSL ({words})", FIX)


def _last_line(output: bytes) -> str:
    """wsl.exe speaks UTF-16, and the programs that it runs UTF-8.

    `decoded` cannot tell them apart: there is no byte-order mark, and a translated message need not
    start with ASCII.
    """
    is_wide = b"\0" in output
    text = output.decode("utf-16-le" if is_wide else "utf-8", "ignore").strip()
    return printable(text.rpartition("\n")[2].strip().rstrip(".")[:300])
