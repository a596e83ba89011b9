"""The backends by name, and each system's order of preference."""

from __future__ import annotations

import os
import sys

from cerco.core.backend import Backend
from cerco.core.denials import Denial
from cerco.core.host.text import did_you_mean, printable, quoted
from cerco.errors import SandboxError, UsageError

_MODULES = {
    "bubblewrap": "core.linux.bubblewrap",
    "landlock": "core.linux.landlock",
    "microvm": "backends.microvm.backend",
    "seatbelt": "backends.macos.seatbelt",
    "windows-account": "backends.windows.account",
    "windows-token": "backends.windows.token",
    "appcontainer": "backends.windows.appcontainer",
    "wsl": "backends.wsl.backend",
}
_LINUX = ("bubblewrap", "landlock")
_AUTOMATIC = {"darwin": ("seatbelt",), "win32": ("windows-account", "windows-token")}
# Never chosen unasked: they suit only a bounded program, run Linux programs, or boot a machine.
_ON_REQUEST = {"linux": ("microvm",), "win32": ("appcontainer", "wsl")}

ALL_NAMES = tuple(_MODULES)
# Their conformance suite has not passed on the real system, or with KVM, so each host proves them.
EXPERIMENTAL = tuple(name for name in ALL_NAMES if name not in _LINUX)


def automatic_on(platform: str) -> tuple[str, ...]:
    """What is tried, in order, when no backend is named."""
    return _AUTOMATIC.get(platform, _LINUX)


def native_to(platform: str) -> tuple[str, ...]:
    return (*automatic_on(platform), *_ON_REQUEST.get(platform, ()))


NAMES = automatic_on(sys.platform)


def backend_named(name: str) -> Backend:
    if name not in _MODULES:
        hint = did_you_mean(name, list(ALL_NAMES))
        raise UsageError(f"there is no backend {quoted(name)}. {hint}")
    # Not importlib, which `cerco run` would have to load for this alone.
    module = __import__(f"cerco.{_MODULES[name]}", fromlist=["BACKEND"])
    backend: Backend = module.BACKEND
    return backend


def recover(state_folder: str) -> list[Denial]:
    """Undo what a sandbox did to protected files before its host process died."""
    try:
        runs = os.listdir(f"{state_folder}/runs") if sys.platform == "linux" else []
        if not runs:
            return []
        from cerco.core.linux.guard import recovery

        return recovery.recover(state_folder, runs)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise SandboxError(
            f"cannot read Cerco's state in {printable(state_folder)} ({error.strerror}). Check the "
            "owner and mode of its folders, or set XDG_STATE_HOME to a folder of your own."
        ) from None
