"""Files that the host puts where a sandbox will find them."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from cerco.core.host.disk import Disk
from cerco.core.host.files import Descriptor, open_folder, read_small, write_all
from cerco.core.host.folders import make_own_folder
from cerco.core.host.paths import parent_of
from cerco.core.linux.grants import LandlockGrant
from cerco.core.linux.mounts import Mount
from cerco.core.policy.perimeter import Perimeter
from cerco.core.posix import run_setup

# Under bubblewrap, /dev is the one folder that is the sandbox's own whatever the policy.
INSIDE = "/dev/cerco"
_SSH_CONFIG = "/etc/ssh/ssh_config"
_RESOLVER = {"/etc/resolv.conf": "nameserver 127.0.0.1\n"}


def write(perimeter: Perimeter, run: str, files: Mapping[str, bytes]) -> str:
    path = run_setup.host_folder(perimeter, run)
    make_own_folder(path, "XDG_STATE_HOME")
    with open_folder(path) as folder:
        os.mkfifo(run_setup.PIPE_NAME, 0o600, dir_fd=folder)  # type: ignore[attr-defined, unused-ignore]
        for name, content in {**files, run_setup.LAUNCHER_NAME: run_setup.launcher()}.items():
            mode = 0o500 if content.startswith(b"#!") else 0o400
            with Descriptor(os.open(name, os.O_WRONLY | os.O_CREAT, mode, dir_fd=folder)) as fd:
                write_all(fd, content)
    return path


def open_to_all(path: str) -> None:
    """Open the files to all of a sandbox's accounts. The folder above keeps the host's out."""
    for each in (path, *(f"{path}/{name}" for name in os.listdir(path))):
        owners = os.stat(each).st_mode & 0o700
        os.chmod(each, owners | owners >> 3 | owners >> 6)


def grants(folder: str) -> list[LandlockGrant]:
    return [
        LandlockGrant(folder, "read"),
        LandlockGrant(f"{folder}/{run_setup.PIPE_NAME}", "send"),
    ]


def replaced_settings(perimeter: Perimeter, disk: Disk) -> list[Mount]:
    """System files of which a sandbox with mounts gets a version of its own."""
    texts = _name_settings() if perimeter.network else _RESOLVER.copy()
    if sys.platform == "linux" and os.geteuid() != 0:
        texts |= _ssh_includes(_SSH_CONFIG, disk, {})
    real = {disk.resolve(path).path: text for path, text in texts.items()}
    return [
        Mount("text", path, text)
        for path, text in real.items()
        if disk.entry(path).kind == "file" and perimeter.rules.governing(path).is_readable
    ]


def _name_settings() -> dict[str, str]:
    """Files that lead to the proxy's DNS responder, where the C library looks by default too.

    Of the host's own names only those for loopback stay; the proxy resolves the others.
    """
    hosts = text_of("/etc/hosts").splitlines()
    lines = [line for line in hosts if line.lstrip().startswith(("127.", "::1"))]
    return {**_RESOLVER, "/etc/hosts": "\n".join(lines or ["127.0.0.1 localhost"]) + "\n"}


def _ssh_includes(config: str, disk: Disk, found: dict[str, str]) -> dict[str, str]:
    """ssh refuses an included file that is neither root's nor the user's, and inside, root's files
    seem to be nobody's. A copy is the user's."""
    for line in (found.get(config) or text_of(config)).splitlines():
        keyword, *patterns = line.replace("=", " ", 1).replace('"', "").split() or [""]
        for pattern in patterns if keyword.lower() == "include" else ():
            folder, name = os.path.split(os.path.join(parent_of(_SSH_CONFIG), pattern))
            for each in disk.names(folder):
                from fnmatch import fnmatchcase

                path = f"{folder}/{each}"
                if path not in found and fnmatchcase(each, name) and (text := text_of(path)):
                    found[path] = text
                    _ssh_includes(path, disk, found)
    return found


def text_of(path: str, largest: int = 1 << 24) -> str:
    try:
        return read_small(path, largest).decode(errors="surrogateescape")
    except OSError:
        return ""


def mount_size(limits: Mapping[str, float]) -> float:
    """The size of /tmp, or 0 for any. It stays below the memory limit: killing frees no file."""
    sizes = (limits.get("tmp_size"), limits.get("memory", 0) * 3 // 4)
    return min(filter(None, sizes), default=0)


def memory_folders(perimeter: Perimeter) -> list[str]:
    """The private /tmp and /dev/shm, where there are mounts."""
    return [rule.path for rule in perimeter.rules if rule.name in ("tmp", "shm")]


def private_folders_on_host(perimeter: Perimeter, tmpdir: str) -> list[str]:
    """Without mounts, a sandbox uses its private TMPDIR, cache and home by their host paths."""
    folders = (tmpdir, perimeter.private_cache, perimeter.private_home(has_mounts=False))
    return [folder for folder in folders if folder]
