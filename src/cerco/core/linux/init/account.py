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
_S_IFMT, _S_IFIFO = 0o170000, 0o010000
_LARGEST_TABLE = 1 << 22


class AccountError(Exception):
    """A command cannot run as the account that it named. The argument is the line to print."""


def become(name: bytes, env: dict[bytes, bytes]) -> None:
    """`name` may be a number. If it is empty, this stays the sandbox's own user.

    Adds the account's variables to `env`, where that lacks them.
    """
    kernel.drop_capabilities(ROOTS if name else ())
    if name:
        login, _, _, home = _change_user(name)
        for variable, value in ((b"HOME", home), (b"USER", login), (b"LOGNAME", login)):
            env.setdefault(variable, value)
    # Until an `exec`, its memory has the arguments and variables of other accounts' commands.
    kernel.become_untraceable()
    try:
        kernel.libc("chdir", posix.getcwdb(), kernel.UNWATCHED)  # the init could enter any folder
    except OSError:
        problem = b"cerco: this account may not enter the working folder. Pass another as cwd\n"
        raise AccountError(problem) from None


def _change_user(name: bytes) -> tuple[bytes, int, int, bytes]:
    try:
        login, uid, gid, _ = found = _look_up(name)
        others = [int(row[2]) for row in _rows(b"/etc/group", 4) if login in row[3].split(b",")]
        posix.setgroups([gid, *others])
        posix.setresgid(gid, gid, gid)
        for fd in range(3):
            # Or it could not open /dev/stdout. These are Cerco's making, never the caller's own.
            if posix.isatty(fd) or posix.fstat(fd).st_mode & _S_IFMT == _S_IFIFO:
                posix.fchown(fd, uid, -1)
        posix.setresuid(uid, uid, uid)
    except (OSError, ValueError, OverflowError):
        problem = b"cerco: the account %s has a user or group ID that is not from 0 to 65535\n"
        raise AccountError(problem % name) from None
    if uid:
        kernel.drop_capabilities(())  # the kernel does so only if the init was root
    return found


def _look_up(name: bytes) -> tuple[bytes, int, int, bytes]:
    """Its name, user ID, group ID and home. The C library would read the host's settings."""
    for row in _rows(b"/etc/passwd", 7):
        if name == row[2 if name.isdigit() else 0]:
            return row[0], int(row[2]), int(row[3]), row[5]
    if name == b"root":
        return name, 0, 0, b"/root"
    if name.isdigit():
        return name, int(name), int(name), b"/"
    raise AccountError(b"cerco: the sandbox has no account %s. Add it first, as root\n" % name)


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
