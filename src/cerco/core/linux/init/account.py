"""Becoming one of the accounts of a disposable sandbox that has several.

The init of such a sandbox keeps the capabilities to change its user, and to measure and end other
users' processes. Each command is a fork of it, which gives up here whatever is not its due. No
`exec` brings a capability back, because the init has set no_new_privs.
"""

import posix
import sys

from cerco.core.linux.init import kernel

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


# From linux/capability.h. Each reaches only the users that are mapped in the sandbox.
CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER, CAP_FSETID = 0, 1, 3, 4
CAP_KILL, CAP_SETGID, CAP_SETUID, CAP_SYS_PTRACE, CAP_SYS_RESOURCE = 5, 6, 7, 19, 24
ROOTS = (CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER, CAP_FSETID, CAP_KILL, CAP_SETGID, CAP_SETUID)
INITS = (*ROOTS, CAP_SYS_PTRACE, CAP_SYS_RESOURCE)

REFUSED = 125
_LARGEST_TABLE = 1 << 22


class NoAccountError(Exception):
    """Its argument is the line to print."""


def become(name: bytes, env: dict[bytes, bytes]) -> None:
    """`name` may be a number. If it is empty, this stays the sandbox's own user.

    Adds the account's variables to `env`, where that lacks them.
    """
    kernel.drop_capabilities(ROOTS if name else ())
    if not name:
        return
    try:
        login, uid, gid, home = _look_up(name)
        others = [int(row[2]) for row in _rows(b"/etc/group", 4) if login in row[3].split(b",")]
        posix.setgroups([gid, *others])
        posix.setresgid(gid, gid, gid)
        posix.setresuid(uid, uid, uid)  # for any but root, this clears the capabilities
    except (OSError, ValueError, OverflowError):
        problem = b"cerco: the account %s has a user or group ID that is not from 0 to 65535\n"
        raise NoAccountError(problem % name) from None
    if uid:
        kernel.drop_capabilities(())  # the kernel leaves them if the init was not root either
    for variable, value in ((b"HOME", home), (b"USER", login), (b"LOGNAME", login)):
        env.setdefault(variable, value)


def _look_up(name: bytes) -> tuple[bytes, int, int, bytes]:
    """Its name, user ID, group ID and home. The C library would read the host's settings."""
    for row in _rows(b"/etc/passwd", 7):
        if name == row[2 if name.isdigit() else 0]:
            return row[0], int(row[2]), int(row[3]), row[5]
    if name == b"root":
        return name, 0, 0, b"/root"
    if name.isdigit():
        return name, int(name), int(name), b"/"
    raise NoAccountError(b"cerco: the sandbox has no account %s. Add it first, as root\n" % name)


def _rows(path: bytes, width: int) -> list[list[bytes]]:
    try:
        # A command may have put a named pipe there, and the init waits for this process.
        fd = posix.open(path, posix.O_RDONLY | posix.O_NONBLOCK | posix.O_NOCTTY)
        text = posix.read(fd, _LARGEST_TABLE)
        posix.close(fd)
    except OSError:
        return []
    rows = [line.split(b":") for line in text.splitlines() if b"\0" not in line]
    return [row for row in rows if len(row) == width]
