"""What the guest mounts and refuses. A plan shows these on any system."""

from collections.abc import Sequence
from typing import NamedTuple

from cerco.core.host import runtime
from cerco.core.host.disk import Disk
from cerco.core.host.paths import is_within
from cerco.core.linux import run_files, seccomp
from cerco.core.linux.mounts import Mount
from cerco.core.linux.run_files import mount_size
from cerco.core.policy.perimeter import Perimeter

_SYSTEM = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
_GUESTS_OWN = ("/dev", "/proc", "/sys")
REFUSALS = seccomp.refusals(True, 0)


class GuestLayout(NamedTuple):
    """The guest gets this as a plain tuple, which `guest.view.build` mounts."""

    live: list[str]  # the paths to take from the share that caches nothing
    cached: list[str]  # the folders within those to take from the cached share
    private: dict[str, list[str]]  # each tmpfs, with the names that the policy shows in it
    private_size: int  # of each tmpfs, in bytes; 0 for the kernel's default
    files_folder: str  # Cerco's own files for this run


def cached_folders(perimeter: Perimeter, disk: Disk) -> list[str]:
    """Lists the system's and Python's folders, except where the work or a file rule is in one."""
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


def layout_for(perimeter: Perimeter, disk: Disk, mounts: Sequence[Mount]) -> GuestLayout:
    def shown_in(folder: str) -> list[str]:
        beneath = (m.path[len(folder) + 1 :] for m in mounts if m.path.startswith(f"{folder}/"))
        return sorted({path.partition("/")[0] for path in beneath})

    private = {m.path: shown_in(m.path) for m in mounts if m.action == "tmpfs"}
    cached = cached_folders(perimeter, disk)
    names = shown_in("") if mounts[0].action == "empty" else disk.names("/")
    live = [f"/{name}" for name in names if name and disk.entry(f"/{name}").kind != "link"]
    live = [path for path in live if path not in (*_GUESTS_OWN, *cached, *private)]
    if "/dev/shm" not in private:
        live.append("/dev/shm")
    deeper = [folder for folder in cached if folder not in _SYSTEM]
    return GuestLayout(live, deeper, private, int(mount_size(perimeter.limits)), run_files.INSIDE)
