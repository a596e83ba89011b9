"""`cerco setup microvm`: preparing the guest's kernel, and removing it again."""

import os
import shutil
from collections.abc import Callable

from cerco.backends.microvm import accelerator, image, initramfs, kernels
from cerco.backends.microvm.image import BootImage
from cerco.backends.microvm.programs import find_qemu
from cerco.core.host.folders import fingerprint
from cerco.core.host.text import printable
from cerco.core.linux import bubblewrap
from cerco.errors import SandboxError


def prepare(root: str | None, begin: Callable[[str], None]) -> BootImage:
    """`root` is an unpacked kernel package, or None for the host. `begin` hears of each step."""
    program = find_qemu()
    bubblewrap.examine()
    kernel = kernels.find_kernel(root)
    begin(f"Unpacking Linux {kernel.release}")
    packed = kernels.packed(kernel)
    files = {image.PACKED_KERNEL: packed, image.KERNEL: kernels.for_emulation(packed)}
    begin("Building the initramfs")
    files[image.INITRAMFS] = initramfs.prepared(kernels.modules_for(kernel))
    made = BootImage(kernel.release, fingerprint(b"".join(files.values())))
    image.store(made, files)
    begin(f"Checking for KVM, for at most {accelerator.PROBE_SECONDS} s")
    return accelerator.up_to_date(made, program)


def remove() -> bool:
    """Whether there was anything to remove."""
    if not os.path.lexists(folder := image.folder()):
        return False
    try:
        shutil.rmtree(folder)
    except OSError as error:
        raise SandboxError(f"cannot remove {printable(folder)} ({error.strerror}).") from None
    return True
