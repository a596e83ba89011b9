"""The guest's first file system: a part that is prepared once, and a part for each boot."""

import marshal
import os
import shlex
import stat
import struct
import sys
from collections.abc import Mapping

from cerco.backends.microvm.guest.boot import ORDERS_FD
from cerco.backends.microvm.guest.view import SHARE_OPTIONS
from cerco.backends.microvm.programs import find_program
from cerco.core.host import runtime
from cerco.core.linux import bundle
from cerco.errors import BackendError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_PARTS = "link view ports relay boot"
GUEST = (
    *bundle.SERVER,
    "cerco.backends.remote.frames",
    *(f"cerco.backends.microvm.guest.{name}" for name in _PARTS.split()),
)
_PT_INTERP = 3  # elf.h
_FOLDER, _PROGRAM, _FILE = stat.S_IFDIR | 0o755, stat.S_IFREG | 0o755, stat.S_IFREG | 0o644
# A busybox whose shell finds its own applets runs this one without an exec.
_INIT = """#!/busybox sh
set -e
command -v insmod > /found || insmod() {{ /busybox insmod "$@"; }}
for module in {modules}; do insmod /$module.ko; done
. /next
"""


def prepared(modules: Mapping[str, bytes]) -> bytes:
    files = {"view": (_FOLDER, b""), "busybox": (_PROGRAM, _static_busybox())}
    files["init"] = (_PROGRAM, _INIT.format(modules=" ".join(modules)).encode())
    return _archive(files | {f"{name}.ko": (_FILE, code) for name, code in modules.items()})


def for_script(script: str) -> bytes:
    """Returns an archive to append to the prepared one. Its script runs after the modules load."""
    return _archive({"next": (_FILE, os.fsencode(script))})


def for_sandbox(orders: object) -> bytes:
    """The host's own Python is started from the share, on code that is compiled already."""
    variables = (f"{name}={shlex.quote(text)}" for name, text in runtime.interpreter_env().items())
    script = (
        f"/busybox mount -t 9p -o {SHARE_OPTIONS},cache=loose,ro,nosuid,nodev cached /view\n"
        f"export {' '.join(variables)}\n"
        f"exec /busybox chroot /view {shlex.join(bundle.python_command())} "
        f"3</next {bundle.BUNDLE_FD}</code {ORDERS_FD}</orders\n"
    )
    values = {"code": bundle.compiled(GUEST), "orders": orders}
    files = {name: (_FILE, marshal.dumps(value)) for name, value in values.items()}  # type: ignore[arg-type, unused-ignore]
    return for_script(script) + _archive(files)


def _archive(files: Mapping[str, tuple[int, bytes]]) -> bytes:
    """Packs files in cpio's "newc" form. Linux unpacks several archives that follow one another."""
    archive = bytearray()
    for name, (mode, content) in {**files, "TRAILER!!!": (0, b"")}.items():
        fields = (0, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
        header = b"070701" + b"".join(b"%08X" % field for field in fields)
        for part in (header + name.encode() + b"\0", content):
            archive += part + bytes(-len(part) % 4)
    return bytes(archive)


def _static_busybox() -> bytes:
    if path := find_program("busybox"):
        with open(path, "rb") as file:
            program = file.read()
        table, size, count = struct.unpack_from("<Q14xHH", program, 32)
        kinds = [struct.unpack_from("<I", program, table + n * size)[0] for n in range(count)]
        if _PT_INTERP not in kinds:
            return program
    raise BackendError(
        "the guest needs a statically linked busybox. Install it: "
        "`sudo apt install busybox-static`."
    )
