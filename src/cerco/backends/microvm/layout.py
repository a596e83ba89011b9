"""What the guest mounts and refuses. A plan shows these on any system."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cerco.core.host import runtime
from cerco.core.host.disk import Disk
from cerco.core.host.paths import is_within
from cerco.core.linux import run_files, seccomp
from cerco.core.linux.mounts import Mount
from cerco.core.linux.run_files import mount_size
from cerco.core.policy.perimeter import Perimeter

if TYPE_CHECKING:
    from cerco.backends.microvm.guest.view import Layout

_SYSTEM = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
_GUESTS_OWN = ("/dev", "/proc", "/sys")
REFUSALS = seccomp.refusals(True, 0)


def cached_folders(perimeter: Perimeter, disk: Disk) -> list[str]:
    """The system and Python's library, unless the work or a rule of the policy is in them."""
    libraries = [disk.resolve(path).path for path in runtime.interpreter_paths()[1:]]
    rules = perimeter.rules
    changing = [r.path for r in rules if r.level == "write" or r.name.startswith("files.")]
    return [
        folder
        for folder in dict.fromkeys((*_SYSTEM, *libraries))
        if disk.entry(folder).kind == "folder"
        and rules.governing(folder).level == "read"
        and not any(is_within(path, folder) for path in (perimeter.workspace, *changing))
        and not any(folder.startswith(f"{system}/") for system in _SYSTEM)
    ]


def layout_for(perimeter: Perimeter, disk: Disk, mounts: Sequence[Mount]) -> "Layout":
    def shown_in(folder: str) -> list[str]:
        beneath = (m.path[len(folder) + 1 :] for m in mounts if m.path.startswith(f"{folder}/"))
        return sorted({path.partition("/")[0] for path in beneath})

    private = {m.path: shown_in(m.path) for m in mounts if m.action == "tmpfs"}
    cached = cached_folders(perimeter, disk)
    names = shown_in("") if mounts[0].action == "empty" else disk.names("/")
    live = [f"/{name}" for name in names if name and disk.entry(f"/{name}").kind != "link"]
    live = [path for path in live if path not in (*_GUESTS_OWN, *cached, *private)]
    live += [] if "/dev/shm" in private else ["/dev/shm"]
    deeper = [folder for folder in cached if folder not in _SYSTEM]
    return live, deeper, private, int(mount_size(perimeter.limits)), run_files.INSIDE
