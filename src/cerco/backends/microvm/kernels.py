"""Finding a distribution's kernel and the modules that the guest needs, without installing any."""

import gzip
import lzma
import os
import re
import struct
import subprocess
import zlib
from pathlib import Path
from typing import NamedTuple

from cerco.backends.microvm.programs import find_program
from cerco.core.host.text import printable
from cerco.errors import BackendError

NEEDED = ("virtio_mmio", "virtio_console", "9pnet_virtio", "9p")
HOW_TO_GET_ONE = (
    "Unpack a kernel package, without installing it, and name its folder: on Debian, "
    "`apt-get download linux-image-VERSION-amd64`, `dpkg -x linux-image-*.deb kernel`, "
    "then `cerco setup microvm --kernel kernel`."
)
_XZ, _GZIP, _ZSTD = b"\xfd7zXZ", b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_PVH_NOTE = re.compile(rb"\x04\0\0\0[\x04\x08]\0\0\0\x12\0\0\0Xen\0")  # XEN_ELFNOTE_PHYS32_ENTRY


class GuestKernel(NamedTuple):
    release: str
    image: Path
    modules: Path


def find_kernel(root: str | None) -> GuestKernel:
    """Searches an unpacked package or the host. It prefers the running kernel, then the newest."""
    top = Path(root or "/")
    found = []
    for modules in (*top.glob("lib/modules/*"), *top.glob("usr/lib/modules/*")):
        images = (top / f"boot/vmlinuz-{modules.name}", modules / "vmlinuz")
        found += [GuestKernel(modules.name, each, modules) for each in images if each.is_file()]
    if not found:
        where = f"in {printable(root)}" if root else "on this host"
        raise BackendError(
            f"there is no kernel {where}: no boot/vmlinuz-VERSION beside lib/modules/VERSION. "
            + HOW_TO_GET_ONE
        )

    def preference(kernel: GuestKernel) -> tuple[bool, list[int]]:
        is_running = kernel.release == os.uname().release  # type: ignore[attr-defined, unused-ignore]
        return is_running, [int(number) for number in re.findall("[0-9]+", kernel.release)]

    return max(found, key=preference)


def packed(kernel: GuestKernel) -> bytes:
    image = _read(kernel.image)
    if len(image) < 0x250 or image[0x202:0x206] != b"HdrS":  # Documentation/arch/x86/boot.rst
        raise BackendError(f"{printable(str(kernel.image))} is not an x86 kernel. {HOW_TO_GET_ONE}")
    return image


def for_emulation(image: bytes) -> bytes:
    """Unpacks the kernel if QEMU can boot it so. An emulated one takes seconds to unpack itself."""
    offset, length = struct.unpack_from("<II", image, 0x248)
    start = (image[0x1F1] + 1) * 512 + offset
    payload = image[start : start + length]
    # The build appends the size, which zstd would take for a second frame.
    inner = _unpacked(payload[:-4] if payload.startswith(_ZSTD) else payload)
    return inner if inner.startswith(b"\x7fELF") and _PVH_NOTE.search(inner) else image


def modules_for(kernel: GuestKernel) -> dict[str, bytes]:
    """Returns the modules by name, in the order to load them. A package has no modules.dep."""
    files = {_name_of(path.name): path for path in kernel.modules.rglob("*.ko*")}
    listed = kernel.modules / "modules.builtin"
    built_in = set(map(_name_of, _read(listed).decode().split())) if listed.exists() else set()
    ordered: dict[str, bytes] = {}
    seen = set(built_in)

    def add(name: str) -> None:
        if name in seen:
            return
        seen.add(name)
        if name not in files:
            raise BackendError(
                f"Linux {printable(kernel.release)} has no {printable(name)} module, which the "
                f"guest needs; a generic kernel has it, a cloud one may not. {HOW_TO_GET_ONE}"
            )
        if not (content := _unpacked(_read(files[name]))).startswith(b"\x7fELF"):
            raise BackendError(
                f"cannot unpack {printable(str(files[name]))}. If its name ends in .zst, install "
                "zstd; otherwise unpack the package again."
            )
        depends = re.search(rb"\0depends=([\w,-]+)", content)
        for other in depends[1].decode().split(",") if depends else ():
            add(_name_of(other))
        ordered[name] = content

    for name in NEEDED:
        add(name)
    return ordered


def _name_of(path: str) -> str:
    return path.rpartition("/")[2].partition(".ko")[0].replace("-", "_")


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BackendError(
            f"cannot read {printable(str(path))} ({error.strerror}). {HOW_TO_GET_ONE}"
        ) from None


def _unpacked(data: bytes) -> bytes:
    """Returns the data unchanged if it is not in a form that can be unpacked here."""
    try:
        if data.startswith(_XZ):
            return lzma.LZMADecompressor().decompress(data)
        if data.startswith(_GZIP):
            return gzip.decompress(data)
    except (lzma.LZMAError, zlib.error, OSError, EOFError):
        return data
    if data.startswith(_ZSTD) and (zstd := find_program("zstd")):
        done = subprocess.run([zstd, "-dc"], input=data, capture_output=True, env={})
        return data if done.returncode else done.stdout
    return data
