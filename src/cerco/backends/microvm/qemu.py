"""QEMU's command line. The machine has no network device, no disk and no monitor."""

import math
import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

from cerco.backends.microvm.image import BootImage

KVM = "/dev/kvm"
_KERNELS_SHARE = 160 << 20  # and a 32nd, for the tables that describe the rest
_USUAL_MEMORY, _MOST_USUAL_CPUS = 2 << 30, 4
# A panic resets the machine at once, which ends QEMU. The rest spares work at boot.
_KERNEL_OPTIONS = """
    console=ttyS0 quiet panic=-1 oops=panic reboot=t pci=off no_timer_check tsc=reliable
    cryptomgr.notests rcupdate.rcu_expedited=1 nowatchdog audit=0
"""
# Or an allocation larger than this small machine would fail, unused or not, and name no limit.
_OVERCOMMIT = "sysctl.vm.overcommit_memory=1"
# An emulator translates code anew at each new address, and pays dearly for these defences of the
# guest's kernel against its own processes, on which no rule rests.
_WHEN_EMULATED = "norandmaps mitigations=off init_on_alloc=0 rodata=off lsm=landlock"


class Size(NamedTuple):
    mebibytes: int
    cpus: int


def size_for(limits: Mapping[str, float], *, has_kvm: bool) -> Size:
    hosts_memory = hosts_cpus = sys.maxsize  # on another system, the plan is for any host
    if sys.platform == "linux":
        hosts_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        hosts_cpus = len(os.sched_getaffinity(0))
    memory = int(min(limits.get("memory", min(_USUAL_MEMORY, hosts_memory / 2)), hosts_memory))
    # Each emulated processor slows the boot.
    cpus = math.ceil(limits.get("cpu", _MOST_USUAL_CPUS if has_kvm else 1))
    total = memory + memory // 32 + _KERNELS_SHARE
    return Size(total >> 20, min(cpus, hosts_cpus))


def machine_arguments(image: BootImage, size: Size, kernel: str, initramfs: str) -> list[str]:
    """The console is the socket that is descriptor 1."""
    options = [*_KERNEL_OPTIONS.split(), _OVERCOMMIT]
    if image.without_kvm:
        processor = "-accel tcg -cpu max,la57=off,erms=off"  # both are slow to emulate
        options += _WHEN_EMULATED.split()
        # On a busy host the guest fails to measure its clock, and then never boots.
        options += [f"tsc_early_khz={image.tsc_khz}"] if image.tsc_khz else []
    else:
        processor = "-accel kvm -cpu host"
    fixed = f"""
        -machine microvm,rtc=on {processor} -m {size.mebibytes}M -smp {size.cpus}
        -nodefaults -no-user-config -display none -nic none -no-reboot
        -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny
        -chardev socket,id=console,fd=1 -serial chardev:console
    """
    return [*fixed.split(), "-kernel", kernel, "-initrd", initramfs, "-append", " ".join(options)]


def device_arguments() -> list[str]:
    """The link is the socket that is descriptor 0. Both shares are all that QEMU can see."""
    share = "local,path=/,security_model=none,multidevs=remap"
    return f"""
        -chardev socket,id=link,fd=0
        -device virtio-serial-device,max_ports=2 -device virtserialport,chardev=link
        -fsdev {share},id=live -device virtio-9p-device,fsdev=live,mount_tag=live
        -fsdev {share},id=cached,readonly=on -device virtio-9p-device,fsdev=cached,mount_tag=cached
    """.split()
