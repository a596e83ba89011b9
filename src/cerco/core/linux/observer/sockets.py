"""Socket addresses, and what /proc says about who listens."""

import os
import socket
import stat
import sys
import time

from cerco.core.denials import Denial
from cerco.core.host.disk import Disk
from cerco.core.linux.init.tree import snapshot
from cerco.core.linux.notices import is_init
from cerco.core.policy.decide import Access, decide
from cerco.core.policy.perimeter import Perimeter

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


LONGEST_ADDRESS = 128
_LISTEN = "0A"
_REMEMBER_SECONDS = 0.5


def parse_address(raw: bytes) -> str | tuple[str, int] | None:
    """A Unix socket's path, which starts with a NUL if it is abstract; or an address and port."""
    family, port = int.from_bytes(raw[:2], "little"), int.from_bytes(raw[2:4], "big")
    if family == socket.AF_UNIX and len(raw) > 2:
        return os.fsdecode(raw[2:] if raw[2] == 0 else raw[2:].partition(b"\0")[0])
    if family == socket.AF_INET and len(raw) >= 8:
        return socket.inet_ntop(family, raw[4:8]), port
    if family == socket.AF_INET6 and len(raw) >= 24:
        return socket.inet_ntop(family, raw[8:24]).removeprefix("::ffff:"), port
    return None


def protocol_of(pid: int, fd: int) -> bytes:
    """The socket's protocol, such as b"TCP", b"UDPv6" or b"UNIX-STREAM"."""
    return os.getxattr(f"/proc/{pid}/fd/{fd}", "system.sockprotoname").rstrip(b"\0")


def flags_of(pid: int, fd: int) -> int:
    with open(f"/proc/{pid}/fdinfo/{fd}") as rows:
        return next((int(row.split()[1], 8) for row in rows if row.startswith("flags:")), 0)


class ListeningPorts:
    def __init__(self) -> None:
        self._on_host: tuple[float, set[int]] = (0, set())

    def only_host_has(self, port: int, inside: int | None) -> bool:
        """`inside` is a process in the sandbox's own network, if it has one."""
        read_at, ports = self._on_host
        if time.monotonic() - read_at > _REMEMBER_SECONDS:
            read_at, ports = time.monotonic(), _listening("self")
            self._on_host = (read_at, ports)
        return port in ports and (inside is None or port not in _listening(str(inside)))


def _listening(process: str) -> set[int]:
    ports = set()
    for table in ("tcp", "tcp6"):
        try:
            with open(f"/proc/{process}/net/{table}") as rows:
                next(rows)
                for fields in map(str.split, rows):
                    if fields[3] != _LISTEN:
                        break  # listeners come first
                    ports.add(int(fields[1][-4:], 16))
        except OSError:
            continue
    return ports


def unix_denial(policy: Perimeter, pid: int, path: str, *, has_own_network: bool) -> Denial | None:
    """Raises OSError if the host has no such socket."""
    if path.startswith("\0"):
        target, fix = "@" + path[1:].replace("\0", "@"), None
        reason = "the host's abstract sockets are out of reach"
        if target not in _unix_names("self"):
            return None
        is_inside = (
            target in _unix_names(str(pid))
            if has_own_network
            else _is_free_or_held_inside(target, pid)
        )
    else:
        target = Disk().resolve(path).path
        if not stat.S_ISSOCK(os.stat(target).st_mode) or not os.access(target, os.W_OK):
            return None
        decision = decide(policy, Access("connect", target))
        if decision.allowed:
            return None
        reason, fix = decision.reason, decision.suggestion
        # A server inside can only have made its socket where it may write.
        level = policy.rules.governing(target).level
        if has_own_network:
            is_inside = level in ("write", "private") and not _bound_as(target)
        else:
            is_inside = level != "read" and _is_free_or_held_inside(target, pid)
    if is_inside:
        return None
    return Denial("socket", "connect", target, "sockets", True, 1, None, fix, reason)


def _unix_names(process: str) -> dict[str, str]:
    """Each bound name, with the inode of a socket that has it."""
    with open(f"/proc/{process}/net/unix", errors="surrogateescape") as table:
        rows = [row.rstrip("\n").split(None, 7) for row in table][1:]
    return {row[7]: row[6] for row in sorted(rows, key=lambda row: row[3:4]) if len(row) == 8}


def _bound_as(target: str) -> list[str]:
    """The inodes of the host's sockets with this name. It may have been bound as relative."""
    names = _unix_names("self")
    found = (n for n in names if n == target or target.endswith("/" + n.removeprefix("./")))
    return [names[name] for name in found]


def _is_free_or_held_inside(target: str, pid: int) -> bool:
    """Whether nobody holds it, or a process beneath the same init does."""
    wanted = {f"socket:[{inode}]" for inode in _bound_as(target)}
    children = snapshot()
    parents = {child: parent for parent, each in children.items() for child, _ in each}
    while pid in parents and not is_init(pid):
        pid = parents[pid]
    kin = [pid]
    for each in kin:
        kin += [child for child, _ in children.get(each, [])]
        try:
            fds = os.listdir(f"/proc/{each}/fd")
            if any(os.readlink(f"/proc/{each}/fd/{fd}") in wanted for fd in fds):
                return True
        except OSError:
            continue
    return not wanted
