"""Files that the host puts where a sandbox will find them."""

import contextlib
import os
from collections.abc import Iterable, Mapping

from cerco.backends.linux import inbox
from cerco.backends.linux.grants import Grant
from cerco.host.disk import look_at
from cerco.host.files import (
    Descriptor,
    open_folder,
    read_small,
    remove_tree,
    replace_file,
    write_all,
)
from cerco.host.folders import make_own_folder
from cerco.host.paths import ancestors, name_of, parent_of
from cerco.policy.perimeter import Perimeter
from cerco.policy.protections import STAND_INS

# Under bubblewrap, /dev is the one folder that is the sandbox's own whatever the policy.
INSIDE = "/dev/cerco"


def host_folder(perimeter: Perimeter, run: str) -> str:
    """It goes with the run's journal."""
    return f"{perimeter.state_folder}/runs/{run}/shared"


def write(perimeter: Perimeter, run: str, files: Mapping[str, bytes]) -> str:
    path = host_folder(perimeter, run)
    make_own_folder(path, "XDG_STATE_HOME")
    with open_folder(path) as folder:
        os.mkfifo(inbox.PIPE_NAME, 0o600, dir_fd=folder)  # type: ignore[attr-defined, unused-ignore]
        for name, content in {**files, inbox.LAUNCHER_NAME: inbox.launcher()}.items():
            mode = 0o500 if content.startswith(b"#!") else 0o400
            with Descriptor(os.open(name, os.O_WRONLY | os.O_CREAT, mode, dir_fd=folder)) as fd:
                write_all(fd, content)
    return path


def grants(folder: str) -> list[Grant]:
    return [Grant(folder, "read"), Grant(f"{folder}/{inbox.PIPE_NAME}", "send")]


def write_stand_ins(paths: Iterable[str]) -> None:
    for path in paths:
        if not os.path.exists(path):
            make_own_folder(parent_of(path), "XDG_STATE_HOME")
            with open_folder(parent_of(path)) as folder:
                content = STAND_INS[name_of(path)]
                mode = 0o555 if content.startswith(b"#!") else 0o444
                replace_file(name_of(path), content, dir_fd=folder, mode=mode)


def name_settings() -> dict[str, bytes]:
    """Of the host's own names only those for loopback stay; the proxy resolves the others."""
    lines = [b"127.0.0.1 localhost"]
    with contextlib.suppress(OSError):
        hosts = read_small("/etc/hosts", 1 << 20).splitlines()
        lines = [line for line in hosts if line.lstrip().startswith((b"127.", b"::1"))] or lines
    return {"resolv.conf": b"nameserver 127.0.0.1\n", "hosts": b"\n".join(lines) + b"\n"}


def prepare_cache(perimeter: Perimeter) -> None:
    for relative, content in perimeter.cache_files.items():
        clear_way(perimeter.private_cache, f"/{relative}", is_folder=False)
        with open_folder(parent_of(f"{perimeter.private_cache}/{relative}"), create=True) as folder:
            replace_file(os.path.basename(relative), content, dir_fd=folder)


def clear_way(cache: str, relative: str, *, is_folder: bool) -> None:
    """Remove whatever an earlier run left where a file or folder is to go: a link, above all."""
    for step in [*reversed(list(ancestors(relative))[:-1]), relative]:
        kind = look_at(cache + step).kind
        if kind != "missing" and kind != ("folder" if is_folder or step != relative else "file"):
            with open_folder(parent_of(cache + step)) as folder:
                remove_tree(name_of(step), dir_fd=folder)
