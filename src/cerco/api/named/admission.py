"""Who may control a named sandbox: its owner, from outside any sandbox.

Every sandbox hides the state folder that it knows. These checks are for one that was started with
another, and can still reach the socket.
"""

import fcntl
import os
import sys

from cerco.api.named.keeper_socket import KeeperSocket
from cerco.core.host.files import read_small

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


def refusal(client: KeeperSocket, proof: list[int], lock: int) -> str | None:
    """Returns why the client is refused. `proof` must be the lock file, opened for writing."""
    pid, user = client.peer()
    if user != os.geteuid():
        return "it belongs to another user"
    could_write = (
        len(proof) == 1
        and os.path.samestat(os.fstat(proof[0]), os.fstat(lock))
        and fcntl.fcntl(proof[0], fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
    )
    try:
        is_freer = _filters(pid) <= _filters("self")
    except OSError:
        is_freer = False
    return None if could_write and is_freer else "it takes orders only from outside any sandbox"


def _filters(process: int | str) -> tuple[int, ...]:
    """Returns the seccomp mode and the number of filters. Each sandbox adds one for good."""
    rows = read_small(f"/proc/{process}/status", 1 << 20).splitlines()
    return tuple(int(row.split()[1]) for row in rows if row.startswith(b"Seccomp"))
