"""Landlock's rights per ABI, and building a ruleset on the host for the init to apply.

The constants are those of include/uapi/linux/landlock.h.
"""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Sequence

from cerco.core.host.disk import Disk
from cerco.core.host.light_typing import NamedTuple
from cerco.core.host.text import printable
from cerco.core.linux.grants import LandlockGrant, Right
from cerco.errors import SandboxError

NEWEST_ABI = 9  # the newest whose additions Cerco uses

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, REMOVE_DIR, REMOVE_FILE = (1 << n for n in range(6))
MAKE_CHAR, MAKE_DIR, MAKE_REG, MAKE_SOCK, MAKE_FIFO, MAKE_BLOCK = (1 << n for n in range(6, 12))
MAKE_SYM, REFER, TRUNCATE, IOCTL_DEV, RESOLVE_UNIX = (1 << n for n in range(12, 17))
SCOPE_ABSTRACT_UNIX_SOCKET, SCOPE_SIGNAL = 1, 2
BIND_TCP, CONNECT_TCP = 1, 2

_FIRST_ABI_RIGHTS = (MAKE_SYM << 1) - 1
_ADDED_IN = {2: REFER, 3: TRUNCATE, 5: IOCTL_DEV, 9: RESOLVE_UNIX}
_FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV | RESOLVE_UNIX
# Sockets made inside the sandbox need no RESOLVE_UNIX, so a writable folder does not bring it.
_RIGHTS: dict[Right, int] = {
    "list": READ_DIR,
    "read": EXECUTE | READ_FILE | READ_DIR,
    "write": _FIRST_ABI_RIGHTS & ~(MAKE_CHAR | MAKE_BLOCK) | REFER | TRUNCATE,
    "device": READ_FILE | WRITE_FILE | READ_DIR | TRUNCATE | IOCTL_DEV,
    "connect": RESOLVE_UNIX,
    "send": WRITE_FILE | TRUNCATE,
}


class PortRules(NamedTuple):
    bind: Sequence[int]
    connect: Sequence[int]


class LandlockRules(NamedTuple):
    abi: int  # 0 where Landlock is not used
    grants: Sequence[LandlockGrant]
    grants_inside: Sequence[LandlockGrant] = ()  # for paths that only the init can open
    ports: PortRules | None = None  # the only TCP ports, where the network is the host's
    opens_abstract: bool = False  # whether the host's abstract sockets can be reached


def probe_abi() -> int:
    """This kernel's ABI, or 0. Off Linux it is the newest, so that plans can still be shown.

    CERCO_LANDLOCK_ABI lowers it, to try a policy as an older kernel would enforce it.
    """
    if sys.platform != "linux":
        return NEWEST_ABI
    from cerco.core.linux.init.kernel import landlock_abi

    limit = os.environ.get("CERCO_LANDLOCK_ABI", "")
    return min(landlock_abi(), int(limit)) if limit.isdecimal() else landlock_abi()


def handled_rights(abi: int) -> int:
    return _FIRST_ABI_RIGHTS | sum(right for since, right in _ADDED_IN.items() if abi >= since)


def rights_for(right: Right, abi: int, *, is_folder: bool = True) -> int:
    return _RIGHTS[right] & handled_rights(abi) & (-1 if is_folder else _FILE_RIGHTS)


def build_ruleset(rules: LandlockRules, disk: Disk) -> int:
    from cerco.core.linux.init import kernel

    abi = rules.abi
    scopes = SCOPE_SIGNAL | (0 if rules.opens_abstract else SCOPE_ABSTRACT_UNIX_SOCKET)
    scopes = scopes if abi >= 6 else 0
    ports = rules.ports if abi >= 4 else None
    net = BIND_TCP | CONNECT_TCP if ports else 0
    ruleset = kernel.landlock_create_ruleset(handled_rights(abi), net, scopes)
    masks = {
        (right, is_folder): rights_for(right, abi, is_folder=is_folder)
        for right in _RIGHTS
        for is_folder in (False, True)
    }
    try:
        for access, numbers in zip((BIND_TCP, CONNECT_TCP), ports or ((), ()), strict=True):
            for port in numbers:
                kernel.landlock_add_port(ruleset, port, access)
        for path, right in rules.grants:
            try:
                fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)  # type: ignore[attr-defined, unused-ignore]
            except OSError:
                continue  # gone or unreachable; leaving it out only takes access away
            try:
                status = os.fstat(fd)
                if stat.S_ISLNK(status.st_mode):
                    continue
                _check_unchanged(path, status, disk)
                if rights := masks[right, stat.S_ISDIR(status.st_mode)]:
                    kernel.landlock_add_rule(ruleset, fd, rights)
            finally:
                os.close(fd)
    except BaseException:
        os.close(ruleset)
        raise
    return ruleset


def _check_unchanged(path: str, status: os.stat_result, disk: Disk) -> None:
    """Another sandbox may be running here, and could swap a folder on the way for a link."""
    if disk.was_seen_as_other(path, (status.st_dev, status.st_ino)):
        raise SandboxError(f"{printable(path)} changed while the sandbox was starting. Try again.")
