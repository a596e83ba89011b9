"""The backend's entry. It imports on any system, so that it can say where it does not run."""

from collections.abc import Collection

from cerco.backends.microvm import image
from cerco.backends.microvm.programs import find_qemu
from cerco.core import coverage
from cerco.core.backend import Backend, Overlay, Plan
from cerco.core.host.disk import Disk
from cerco.core.policy.perimeter import Perimeter
from cerco.errors import BackendError


def examine() -> str:
    program = find_qemu()
    from cerco.core.linux import bubblewrap

    found, outer = _probed(program), bubblewrap.examine()
    how = f"emulated, as {found.without_kvm}" if found.without_kvm else "with KVM"
    return f"Linux {found.release} in {program} ({how}), inside {outer}"


def identity() -> str:
    return image.load().digest


def check_before_proof(mode: str, accepted: Collection[str]) -> None:
    """The proof takes several boots, which a run that will be refused need not wait for."""
    if mode != "enforce":
        raise BackendError(
            f"the microvm backend has no {mode} mode, because the host does not see the guest's "
            "system calls. Work the policy out under bubblewrap; it means the same here."
        )
    found = _probed(find_qemu())
    from cerco.backends.microvm.plan import virtualization

    coverage.require("microvm", {"virtualization": virtualization(found)}, accepted)


def compile_plan(perimeter: Perimeter, disk: Disk, overlay: Overlay | None = None) -> Plan:
    from cerco.backends.microvm.plan import plan_for

    return plan_for(perimeter, disk, overlay)


def _probed(program: str) -> image.BootImage:
    from cerco.backends.microvm.accelerator import up_to_date

    return up_to_date(image.load(), program)


BACKEND = Backend(
    examine,
    compile_plan,
    has_own_network=True,
    identity=identity,
    check_before_proof=check_before_proof,
    has_own_locks=True,
)
