"""Which named sandboxes there are.

Each has a folder in the state folder, with the socket `control` and `lock`, which its keeper
holds. A folder whose lock is free is a crashed one's.
"""

import contextlib
import fcntl
import os
import sys
from collections.abc import Iterator

from cerco.core.host.files import Descriptor, remove_tree
from cerco.core.host.folders import Host, make_own_folder
from cerco.core.host.locks import is_held
from cerco.core.host.text import quoted, say
from cerco.errors import SandboxError, UsageError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


LOCK, SOCKET = "lock", "control"

_LONGEST_NAME = 64


def outside_host() -> Host:
    host = Host.current()
    if host.is_sandboxed:
        raise SandboxError(
            "a named sandbox can be controlled only from outside any sandbox. Ask a person to."
        )
    return host


def folder_of(host: Host, name: str) -> str:
    if not _is_name(name):
        raise UsageError(
            f"{quoted(name)} cannot name a sandbox. Use up to {_LONGEST_NAME} letters, digits, "
            "dots, dashes and underscores, starting with a letter or digit."
        )
    return f"{_top(host)}/{name}"


def socket_path(folder: int) -> str:
    """A socket's whole path must fit in 108 bytes, which the state folder's may not."""
    return f"/proc/self/fd/{folder}/{SOCKET}"


def running(host: Host) -> list[str]:
    """Returns the names of the running sandboxes, after cleaning up the crashed ones."""
    if not os.path.isdir(_top(host)):
        return []
    with _registry_lock(host):
        names = sorted(filter(_is_name, os.listdir(_top(host))))
        crashed = [name for name in names if not is_held(f"{folder_of(host, name)}/{LOCK}")]
        for name in crashed:
            remove_tree(folder_of(host, name))
    if crashed:
        from cerco.api.session import finish_crashed_runs

        finish_crashed_runs(host)
    for name in crashed:
        say(f"the sandbox {name} had crashed, and has been cleaned up")
    return [name for name in names if name not in crashed]


@contextlib.contextmanager
def claim(host: Host, name: str) -> Iterator[int]:
    """Reserves the name for this process, and yields the descriptor of its lock."""
    folder = folder_of(host, name)
    make_own_folder(_top(host), "XDG_STATE_HOME")
    running(host)
    with _registry_lock(host):
        try:
            os.mkdir(folder, 0o700)
        except FileExistsError:
            raise UsageError(
                f"a sandbox named {name} is running already. Use it with `cerco exec {name}`, or "
                f"end it with `cerco stop {name}`."
            ) from None
        lock = os.open(f"{folder}/{LOCK}", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX)
    with Descriptor(lock):
        try:
            yield lock
        finally:
            with contextlib.suppress(FileNotFoundError), _registry_lock(host):
                if is_claimed_by(folder, lock):
                    remove_tree(folder)


def is_claimed_by(folder: str, lock: int) -> bool:
    """A claim is lost if the state folder has been deleted meanwhile."""
    try:
        return os.path.samestat(os.fstat(lock), os.stat(f"{folder}/{LOCK}"))
    except (FileNotFoundError, NotADirectoryError):
        return False


def _top(host: Host) -> str:
    return f"{host.state_folder}/sandboxes"


def _is_name(name: str) -> bool:
    plain = name.replace("-", "").replace("_", "").replace(".", "")
    return name.isascii() and plain.isalnum() and name[0].isalnum() and len(name) <= _LONGEST_NAME


@contextlib.contextmanager
def _registry_lock(host: Host) -> Iterator[None]:
    """Without this lock, a folder that is just being claimed would look like a crashed one's."""
    with Descriptor(os.open(_top(host), os.O_RDONLY | os.O_DIRECTORY)) as top:
        fcntl.flock(top, fcntl.LOCK_EX)
        yield
