"""Whether this machine allows emulation, and which calls a sandbox then sends to the host."""

import _thread
import errno
import os
import sys
from collections.abc import Callable
from functools import cache

from cerco.core.host.light_typing import NamedTuple
from cerco.core.linux.seccomp import SyscallRule, equal, masked, unequal

PR_SET_DUMPABLE, PR_GET_SECCOMP = 4, 21
TIOCGPTPEER = 0x5441
_INT = 0xFFFFFFFF
_UNWATCHED = 0x636572636F  # `kernel.UNWATCHED`, which only Linux can import
_FS_IOC_SETFLAGS, _FS_IOC_FSSETXATTR = 0x40086602, 0x401C5820
_ALLOW_ALL = bytes.fromhex("060000000000ff7f")  # BPF_RET | BPF_K, SECCOMP_RET_ALLOW
# The flags of a read-only `shm_open`, less those that only some C libraries add.
_O_NOFOLLOW, _O_CLOEXEC, _O_NONBLOCK = getattr(os, "O_NOFOLLOW", 0), 0o2000000, 0o4000
_O_LARGEFILE = 0o400000 if _O_NOFOLLOW == 0o100000 else 0o100000  # arm64 swaps the two

_METADATA = """
    chmod fchmod fchmodat fchmodat2 chown lchown fchown fchownat utime utimes futimesat utimensat
    setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr
"""
METADATA_CALLS = tuple(_METADATA.split())
SOCKET_CALLS = ("socket", "bind", "listen", "connect", "getsockname", "getpeername")


class Emulation(NamedTuple):
    """Says which groups of calls are emulated. Those that change a file's metadata always are."""

    loopback: bool
    shm: bool
    terminals: bool
    # These are known only at the launch.
    tmpdir: str = ""
    may_change: Callable[[str], bool] = lambda _: False
    repository: str = ""  # the workspace's git folder, if it has one
    published: tuple[int, ...] = ()
    reaches_host: Callable[[str, int], bool] = lambda *_: False  # at this loopback address and port

    def described(self) -> list[str]:
        parts = {
            "modes, owners, times and extended attributes, only where files are writable": True,
            "TCP, to the sandbox's own servers, its proxy and allowed local ports": self.loopback,
            "a private /dev/shm": self.shm,
            "terminals of its own": self.terminals,
        }
        return [what for what, is_emulated in parts.items() if is_emulated]

    def notify_rules(self) -> tuple[SyscallRule, ...]:
        """These add to the observer's, which have `socket` and all that writes or makes a name."""
        names = [*METADATA_CALLS, *(SOCKET_CALLS[1:] if self.loopback else ())]
        rules = [SyscallRule("", name) for name in names]
        if self.shm:
            mask = _INT & ~(_O_NONBLOCK | _O_LARGEFILE)
            for name, flags in (("open", 1), ("openat", 2)):
                is_shm_open = masked(flags, mask, _O_NOFOLLOW | _O_CLOEXEC)
                rules.append(SyscallRule("", name, (is_shm_open,)))
        if self.terminals:
            rules.append(SyscallRule("", "ioctl", (masked(1, _INT, TIOCGPTPEER),)))
        return tuple(rules)


@cache
def refusals() -> tuple[SyscallRule, ...]:
    """Close the other ways to change metadata, and the way to hide arguments from the host."""
    newer = ("setxattrat", "removexattrat", "file_setattr")
    rules = [SyscallRule("file attributes", name, error=errno.ENOSYS) for name in newer]
    for request in (_FS_IOC_SETFLAGS, _FS_IOC_FSSETXATTR):
        tests = (masked(1, _INT, request),)
        rules.append(SyscallRule("file attributes", "ioctl", tests, errno.EOPNOTSUPP))
    # Programs that harden themselves with PR_SET_DUMPABLE, such as Codex, exit if it fails.
    hides = (equal(0, PR_SET_DUMPABLE), equal(1, 0), unequal(2, _UNWATCHED))
    return (*rules, SyscallRule("hiding from the host", "prctl", hides, error=0))


def obstacle(abi: int) -> str | None:
    """Why nothing can be emulated here."""
    if abi < 2:
        # Before Linux 5.19 a signal makes a caller repeat a call that the host has performed.
        return "before ABI 2"
    return _obstacle_in_process()


@cache
def _obstacle_in_process() -> str | None:
    if sys.platform != "linux":
        return None
    from cerco.core.linux.init import kernel

    try:
        with open("/proc/sys/kernel/yama/ptrace_scope", "rb", buffering=0) as scope:
            if int(scope.read()) > 1:
                return "with kernel.yama.ptrace_scope above 1"
    except OSError:
        pass  # there is no Yama
    try:
        for name in ("process_vm_readv", "process_vm_writev"):
            kernel.libc(name, os.getpid(), None, 0, None, 0, 0)
        os.close(kernel.openat2(-1, b"/", os.O_PATH | os.O_CLOEXEC, 0))
    except OSError:
        return "where process_vm_readv or openat2 is refused"
    if kernel.libc("prctl", PR_GET_SECCOMP, 0, 0, 0, 0) and not _can_have_listener():
        return "where the only seccomp listener is taken"
    return None


def _can_have_listener() -> bool:
    """A filter belongs to the thread that loads it, so a thread that then ends can try."""
    if sys.platform != "linux":
        return False
    from cerco.core.linux.init import kernel

    listeners, done = [], _thread.allocate_lock()

    def attempt() -> None:
        try:
            kernel.prctl(kernel.PR_SET_NO_NEW_PRIVS, 1)
            listeners.append(kernel.load_listened_seccomp(_ALLOW_ALL))
            os.close(listeners[0])
        except OSError:
            pass
        finally:
            done.release()

    done.acquire()
    _thread.start_new_thread(attempt, ())
    done.acquire()
    return bool(listeners)
