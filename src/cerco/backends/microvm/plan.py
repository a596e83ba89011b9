"""A bubblewrap plan for QEMU, and a machine to start in it."""

import contextlib
import functools
import sys
from collections.abc import Mapping
from typing import NamedTuple

from cerco.backends.microvm import image, qemu
from cerco.backends.microvm.image import BootImage
from cerco.backends.microvm.layout import REFUSALS, GuestLayout, cached_folders, layout_for
from cerco.backends.microvm.programs import find_qemu
from cerco.backends.microvm.qemu import KVM
from cerco.core import coverage
from cerco.core.backend import FileChanger, Instance, LaunchOptions, Overlay, Plan, UnavailableError
from cerco.core.coverage import ENFORCED, Coverage
from cerco.core.host import runtime
from cerco.core.host.disk import Disk
from cerco.core.host.paths import parent_of
from cerco.core.host.text import printable, shell_word
from cerco.core.linux import bubblewrap, seccomp
from cerco.core.linux.bubblewrap import BubblewrapPlan
from cerco.core.linux.run_files import mount_size
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import Rule
from cerco.core.posix import plan_notes
from cerco.core.posix.environment import environment
from cerco.errors import BackendError

_NOT_SET_UP = BootImage("", "", without_kvm="`cerco setup microvm` has not tried KVM yet")

# What the guest adds to the gaps of the sandbox around it.
_GAPS = {
    "files.grants": (
        "outside /tmp, /var/tmp and /dev/shm, 9p may refuse to make a named pipe or a Unix "
        "socket, and to truncate or examine an open file that has been deleted; the host's "
        "named pipes lead nowhere; Landlock, and so Cerco inside the guest, may refuse what it "
        "has granted"
    ),
    "process.deny_exec": "a run that denies QEMU or Cerco's own Python is refused",
}


class MicrovmPlan(NamedTuple):
    perimeter: Perimeter
    outer: BubblewrapPlan
    image: BootImage
    size: qemu.Size
    layout: GuestLayout
    coverage: Mapping[str, Coverage]

    @property
    def warning(self) -> str | None:
        return self.outer.warning

    def describe(self) -> list[tuple[str, str]]:
        how = "emulated" if self.image.without_kvm else "KVM"
        machine = f"{how}, {self.size.cpus} CPU, {self.size.mebibytes} MiB, no network device"
        cached = cached_folders(self.perimeter, self.outer.disk)
        guest = [
            ("share", "the view above, through 9p"),
            *(("cache", folder) for folder in cached),
            *(("tmpfs", folder) for folder in self.layout.private),
            *plan_notes.described_limits(self.perimeter._replace(display="none")),
            *seccomp.describe(REFUSALS),
        ]
        start = ("start", f"QEMU's microvm: {machine}")
        return [*self.outer.describe(), start, *((f"guest {verb}", what) for verb, what in guest)]

    def launch(self, run: str, *, terminal: bool, launch_options: LaunchOptions) -> Instance:
        if sys.platform != "linux":
            raise UnavailableError("the microvm backend needs Linux", "Use another backend.")
        from cerco.backends.microvm import initramfs, orders
        from cerco.backends.microvm.instance import MicrovmInstance
        from cerco.backends.microvm.machine import VirtualMachine

        program = self._checked_qemu()
        if image.load() != self.image:
            raise BackendError("the guest's kernel was changed just now. Try again.")
        per_boot = initramfs.for_sandbox(orders.for_guest(self.perimeter, self.layout))
        # With --ask, only what comes to the proxy is asked about.
        quiet = launch_options._replace(observation=None)
        with contextlib.ExitStack() as undo:
            outer = self.outer.launch(run, terminal=False, launch_options=quiet)
            undo.callback(outer.close)
            machine = VirtualMachine(outer, program, self.image, self.size, per_boot)
            env = environment(self.perimeter, run, "", outer.files_folder)
            instance = MicrovmInstance(machine, env, list(self.layout.private), terminal=terminal)
            undo.callback(instance.close)
            if outer.change_files:
                instance.change_files = functools.partial(self._follow, outer.change_files)
            instance.await_boot()
            undo.pop_all()
        return instance

    def _follow(self, change_outer: FileChanger, plan: Plan, policy: Perimeter) -> bool:
        """The guest asks the file server for each path anew, but its own mounts are fixed."""
        assert isinstance(plan, MicrovmPlan)
        return plan.layout == self.layout and change_outer(plan.outer, policy)

    def _checked_qemu(self) -> str:
        program, rules = find_qemu(), self.perimeter.rules
        for path in (program, image.folder()):
            real, links = Disk().resolve(path)
            if any(map(rules.is_writable, (real, *links))):
                raise BackendError(
                    f"{printable(path)} lies in a folder that the policy makes writable, so an "
                    "agent could replace it. Narrow that grant."
                )
        program = Disk().resolve(program).path
        for path in (program, runtime.interpreter()):
            if not (rule := rules.governing(path)).is_readable:
                folder = parent_of(path).removesuffix("/bin")
                fix = f"Add --read {shell_word(folder)}" if rule.is_built_in else "Remove that rule"
                raise BackendError(
                    f"the microvm backend runs {printable(path)} inside the policy's view, where "
                    f"{rule} hides it. {fix}, or use another backend."
                )
        return program


def virtualization(found: BootImage) -> Coverage:
    if not found.without_kvm:
        return ENFORCED
    return Coverage(
        "none",
        f"{found.without_kvm}, so the machine is emulated, which QEMU does not treat as a "
        "security boundary",
    )


def plan_for(perimeter: Perimeter, disk: Disk, overlay: Overlay | None) -> MicrovmPlan:
    try:
        found = image.load()
    except UnavailableError:
        found = _NOT_SET_UP
    size = qemu.size_for(perimeter.limits, has_kvm=not found.without_kvm)
    # Commands have the guest's /tmp. Root there could still fill QEMU's, which is host memory.
    tmp_size = mount_size(perimeter.limits)
    around = perimeter._replace(
        limits={"tmp_size": tmp_size} if tmp_size else {},
        has_default_limits=False,  # the only process that they could end is the whole machine
        sockets=(),
        devices=() if found.without_kvm else (Rule(KVM, "write", "process.devices", "microvm"),),
        display="none",
        plain={},  # what bubblewrap does with those would not reach the guest
    )
    outer = bubblewrap.compile_plan(around, disk, overlay)._replace(seals_proc=True)
    layout = layout_for(perimeter, disk, outer.mounts)
    return MicrovmPlan(perimeter, outer, found, size, layout, _coverage(perimeter, outer, found))


def _coverage(
    perimeter: Perimeter, outer: BubblewrapPlan, found: BootImage
) -> Mapping[str, Coverage]:
    rows = {**outer.coverage, **_guests_rows(perimeter), "virtualization": virtualization(found)}
    for name in _GAPS.keys() & rows.keys():
        level, gap = rows[name]
        if level != "none":
            rows[name] = coverage.partial(f"{gap}; {_GAPS[name]}" if gap else _GAPS[name])
    if "tmp_size" not in perimeter.limits:
        rows.pop("process.tmp_size", None)
    if not perimeter.devices:
        rows.pop("process.devices", None)
    return coverage.complete(rows, perimeter.plain)


def _guests_rows(perimeter: Perimeter) -> dict[str, Coverage]:
    """Where the guest does better than bubblewrap alone, or worse."""
    rows = {f"process.{name}": ENFORCED for name in perimeter.limits if name != "tmp_size"}
    rows |= dict.fromkeys(("sockets", "ui.display"), ENFORCED)
    rows[coverage.DEFAULT_LIMITS] = coverage.partial(
        "the machine's size bounds memory and processes; nothing stops it from filling a disk"
    )
    if "disk_reserve" in perimeter.limits:
        rows["process.disk_reserve"] = Coverage("none", "nothing watches the free space here")
    if perimeter.sockets:
        rows["network.sockets"] = Coverage("none", "a Unix socket does not lead out of a guest")
    if perimeter.devices:
        rows["process.devices"] = Coverage("none", "the guest has none of the host's devices")
    if perimeter.display != "none":
        rows["ui.display"] = Coverage("none", "the guest gets no display")
    return rows
