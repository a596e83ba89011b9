"""Finding QEMU and the other programs that this backend needs."""

import os
import sys

from cerco.core.backend import UnavailableError
from cerco.core.host.runtime import SYSTEM_FOLDERS
from cerco.core.host.text import printable

QEMU_VARIABLE = "CERCO_QEMU"


def find_program(name: str) -> str | None:
    return next(filter(_is_program, (f"{folder}/{name}" for folder in SYSTEM_FOLDERS)), None)


def find_qemu() -> str:
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        raise UnavailableError("the microvm backend needs Linux on x86-64", "Use another backend.")
    if named := os.environ.get(QEMU_VARIABLE):
        if not named.startswith("/") or not _is_program(named):
            raise UnavailableError(
                f"{QEMU_VARIABLE} names {printable(named)}, which is not a program",
                f"Set {QEMU_VARIABLE} to the absolute path of qemu-system-x86_64, or unset it.",
            )
        return named
    if found := find_program("qemu-system-x86_64"):
        return found
    raise UnavailableError(
        "QEMU is not installed",
        "Install it: `sudo apt install qemu-system-x86 busybox-static`. "
        "Then run `cerco setup microvm`.",
    )


def _is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)
