"""The prepared kernel and initramfs. They are in Cerco's state, which no sandbox can reach."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from cerco.core.backend import UnavailableError
from cerco.core.host.disk import Disk, look_at
from cerco.core.host.files import open_folder, read_small, replace_file
from cerco.core.host.folders import Host, make_own_folder
from cerco.core.host.text import printable
from cerco.errors import SandboxError

FORMAT_VERSION = 1
KERNEL, PACKED_KERNEL, INITRAMFS, RECORD = "kernel", "vmlinuz", "initramfs", "image.json"
FILES = (KERNEL, PACKED_KERNEL, INITRAMFS)
_SET_UP = "Run `cerco setup microvm`."


class BootImage(NamedTuple):
    release: str
    digest: str
    probed_on: str = ""  # the host and the QEMU with which the next two fields were found
    without_kvm: str = "KVM has not been tried"  # why KVM is not used; empty if it boots the guest
    tsc_khz: int = 0


def folder() -> str:
    return Disk().resolve(f"{Host.current().state_folder}/microvm").path


def kernel_for(image: BootImage) -> str:
    """Only a packed kernel moves to a random address. Without KVM it unpacks too slowly."""
    return f"{folder()}/{KERNEL if image.without_kvm else PACKED_KERNEL}"


def load() -> BootImage:
    place = folder()
    try:
        stored = json.loads(read_small(f"{place}/{RECORD}", 1 << 16))
        image = BootImage(*(stored[name] for name in BootImage._fields))
        is_sound = stored["version"] == FORMAT_VERSION and all(
            isinstance(value, kind) for value, kind in zip(image, (str,) * 4 + (int,), strict=True)
        )
    except FileNotFoundError:
        raise UnavailableError("the microvm backend has no kernel yet", _SET_UP) from None
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        is_sound = False
    if not is_sound or any(look_at(f"{place}/{n}").kind != "file" for n in FILES):
        raise UnavailableError(
            f"the guest's kernel in {printable(place)} is incomplete, or of another version of "
            "Cerco",
            _SET_UP,
        )
    return image


def store(image: BootImage, files: Mapping[str, bytes] = {}) -> None:
    record = json.dumps({"version": FORMAT_VERSION, **image._asdict()}, indent=1).encode()
    make_own_folder(place := folder(), "XDG_STATE_HOME")
    try:
        with open_folder(place) as fd:
            if files:  # no run accepts an empty record, so none boots a half-written set
                replace_file(RECORD, b"", dir_fd=fd)
            for name, content in files.items():
                replace_file(name, content, dir_fd=fd)
            replace_file(RECORD, record, dir_fd=fd)
    except OSError as error:
        raise SandboxError(
            f"cannot write in {printable(place)} ({error.strerror}). Make room there, or set "
            "XDG_STATE_HOME to another folder."
        ) from None
