"""Whether KVM really boots the guest.

In a nested machine /dev/kvm may open although the processor offers no virtualisation. A guest
started there may hang, or bring the machine down, so the device is left alone unless asked for.
"""

import os
import socket
import sys
import time
from pathlib import Path

from cerco.backends.microvm import image, initramfs, qemu
from cerco.backends.microvm.image import BootImage
from cerco.backends.microvm.qemu import KVM
from cerco.core.host.text import printable, quoted
from cerco.core.host.waiting import is_ready
from cerco.core.linux.bwrap_arguments import NAMESPACES
from cerco.core.linux.bwrap_program import find_bubblewrap
from cerco.errors import UsageError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


PROBE_SECONDS = 10
CPU_INFO = "/proc/cpuinfo"
_BOOTED = "cerco-guest-booted"
_RDTSC = bytes.fromhex("0f31 48c1e220 4809d0 c3")  # rdtsc; shl rdx, 32; or rax, rdx; ret


def up_to_date(found: BootImage, program: str) -> BootImage:
    """Probes only if the host, QEMU or the access to KVM has changed since the last time."""
    status, system, reason = os.stat(program), os.uname(), _why_not_try()
    now = f"{system.nodename} {system.release} {program} {status.st_mtime_ns} {reason}"
    if found.probed_on != now:
        if not reason:
            problem = why_no_boot(found._replace(without_kvm=""), program, PROBE_SECONDS)
            reason = problem and f"with KVM {problem}"
        found = found._replace(probed_on=now, without_kvm=reason, tsc_khz=_tsc_khz())
        image.store(found)
    return found


def _why_not_try() -> str:
    """Returns "" if a guest may be started with KVM. This does not open the device."""
    asked = os.environ.get("CERCO_KVM", "")
    if asked not in ("", "0", "1"):
        raise UsageError(
            f"CERCO_KVM is {quoted(asked)}. Set it to 1 to try KVM or 0 never to, or unset it."
        )
    if asked == "0":
        return "CERCO_KVM=0 turns KVM off"
    if not os.path.exists(KVM):
        return f"there is no {KVM}"
    if not os.access(KVM, os.R_OK | os.W_OK):
        return f"this user cannot open {KVM}"
    if not asked and not _processor_virtualises():
        return "the processor shows neither vmx nor svm (CERCO_KVM=1 tries KVM all the same)"
    return ""


def _processor_virtualises() -> bool:
    with open(CPU_INFO, "rb") as lines:
        flags = next((line.split() for line in lines if line.startswith(b"flags")), [])
    return b"vmx" in flags or b"svm" in flags


def why_no_boot(found: BootImage, program: str, seconds: float) -> str:
    """Boots a guest that has no share, and returns "" if it loads its modules in time."""
    import subprocess  # not for every run
    import tempfile

    folder = image.folder()
    ours, theirs = socket.socketpair()
    with ours, theirs, tempfile.NamedTemporaryFile(dir=folder) as first:
        first.write(Path(folder, image.INITRAMFS).read_bytes())
        first.write(initramfs.for_script(f"echo {_BOOTED}"))
        first.flush()
        wrapper = [find_bubblewrap(), *NAMESPACES, "--cap-drop", "ALL", "--die-with-parent"]
        wrapper += ["--ro-bind", "/", "/", "--dev", "/dev"]
        if not found.without_kvm:
            wrapper += ["--dev-bind", KVM, KVM]
        size = qemu.Size(256, 1)
        arguments = qemu.machine_arguments(found, size, image.kernel_for(found), first.name)
        argv, fd = [*wrapper, "--", program, *arguments], theirs.fileno()
        with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=fd, stderr=fd, env={}) as run:
            theirs.close()
            try:
                return _watch(ours, seconds)
            finally:
                run.kill()


def _watch(console: socket.socket, seconds: float) -> str:
    deadline, said = time.monotonic() + seconds, ""
    while _BOOTED not in said:
        if (left := deadline - time.monotonic()) <= 0 or not is_ready(console.fileno(), left):
            return f"the guest did not boot within {seconds:g} s"
        if not (data := console.recv(4096)):
            last = printable(said.strip().rpartition("\n")[2][-200:])
            return f"the guest did not boot ({last or 'QEMU gave no reason'})"
        said = said[-4096:] + data.decode(errors="replace")
    return ""


def _tsc_khz() -> int:
    """The rate of the time stamp counter, which an emulated guest shares. Linux hides it."""
    import ctypes
    import mmap

    try:
        page = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    except OSError:
        return 0
    page.write(_RDTSC)
    read = ctypes.CFUNCTYPE(ctypes.c_uint64)(ctypes.addressof(ctypes.c_char.from_buffer(page)))

    def sample() -> tuple[int, int]:
        """Reads the clock and the counter many times, and returns the pair closest together."""
        tries = [(time.monotonic_ns(), read(), time.monotonic_ns()) for _ in range(50)]
        return min(tries, key=lambda each: each[2] - each[0])[:2]

    began, first = sample()
    time.sleep(0.05)
    ended, last = sample()
    return round((last - first) * 1e6 / (ended - began))
