"""Where Cerco's own code, its interpreter and the system's programs are."""

from __future__ import annotations

import os
import sys

from cerco.core.host.paths import system_path, typed

PACKAGE_FOLDER = typed(os.path.abspath(os.path.join(__file__, "../../..")))
# Where to look for a program that runs on the host. Never PATH: a virtual environment or
# node_modules on it is some agent's to write.
SYSTEM_FOLDERS = ("/usr/bin", "/bin", "/usr/local/bin", "/run/current-system/sw/bin")


def interpreter() -> str:
    """The real Python, not a virtual environment's link to it."""
    return typed(os.path.realpath(getattr(sys, "_base_executable", "") or sys.executable))


def loading_cerco(then: str) -> str:
    """A Python program that loads this package by its own path, and `then` runs.

    The folder above the package may be hidden, or writable, so it stays off the import path.
    """
    init = os.fsencode(system_path(f"{PACKAGE_FOLDER}/__init__.py"))
    return f"""\
import os, sys
from importlib import util
spec = util.spec_from_file_location("cerco", os.fsdecode({init!r}))
spec.loader.exec_module(sys.modules.setdefault("cerco", util.module_from_spec(spec)))
{then}
"""


def interpreter_paths() -> list[str]:
    """What `python -I -S` needs in order to start."""
    prefixes = dict.fromkeys((sys.base_prefix, sys.base_exec_prefix))
    if sys.platform == "win32":
        return [interpreter(), *map(typed, prefixes)]  # its DLLs lie beside it
    libraries = dict.fromkeys(("lib", sys.platlibdir))
    return [interpreter(), *(f"{prefix}/{name}" for prefix in prefixes for name in libraries)]


def interpreter_env() -> dict[str, str]:
    """Some builds find their own libpython only through LD_LIBRARY_PATH."""
    if sys.platform == "win32":
        return {"SYSTEMROOT": os.environ.get("SYSTEMROOT", ""), "PYTHONUTF8": "1"}
    own = f"{sys.base_prefix}/lib"
    is_needed = own in os.environ.get("LD_LIBRARY_PATH", "").split(":")
    # With LC_ALL set, Python uses UTF-8 without loading a locale.
    return {"LC_ALL": "C", **({"LD_LIBRARY_PATH": own} if is_needed else {})}
