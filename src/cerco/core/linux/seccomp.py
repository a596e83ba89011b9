"""The system calls that a sandbox may not make, as a table, and its compilation by libseccomp."""

from __future__ import annotations

import errno
import os
from functools import cache

from cerco.core.backend import UnavailableError
from cerco.core.host.light_typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from cerco.core.linux.init.kernel import Library

ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # AUDIT_ARCH_*, linux/audit.h

# From seccomp.h.
SCMP_ACT_ALLOW = 0x7FFF0000
SCMP_ACT_ERRNO = 0x00050000
SCMP_ACT_NOTIFY = 0x7FC00000
SCMP_ACT_KILL_PROCESS = 0x80000000
SCMP_FLTATR_ACT_BADARCH = 2
SCMP_CMP_NE, SCMP_CMP_EQ, SCMP_CMP_GT, SCMP_CMP_MASKED_EQ = 1, 4, 6, 7

SECCOMP_FILTER_FLAG_NEW_LISTENER = 8
CLONE_NEWUSER = 0x10000000
TIOCSTI, TIOCLINUX, TIOCSETD = 0x5412, 0x541C, 0x5423
AF_UNIX, AF_INET, AF_INET6, AF_NETLINK = 1, 2, 10, 16
SOCK_STREAM, SOCK_SEQPACKET = 1, 5
SOL_IP, SOL_IPV6 = 0, 41
IPPROTO_TCP, MSG_FASTOPEN, TCP_FASTOPEN_CONNECT = 6, 0x20000000, 30
_INT = 0xFFFFFFFF  # the kernel ignores the upper half of an int argument, so the filter must too

_KERNEL_SURFACE = """
    acct add_key bpf clock_adjtime clock_settime delete_module fanotify_init finit_module
    init_module ioperm iopl kexec_file_load kexec_load keyctl lookup_dcookie modify_ldt
    open_by_handle_at perf_event_open quotactl reboot request_key settimeofday swapoff swapon
    syslog uselib userfaultfd vhangup
"""
_MOUNTS = """
    chroot fsconfig fsmount fsopen fspick mount move_mount open_tree pivot_root setns umount2
"""
_HOST_IPC = """
    mq_open mq_unlink msgctl msgget msgrcv msgsnd semctl semget semop semtimedop shmat shmctl shmget
"""
# Newer than some libseccomp in use. Their numbers are the same on every architecture.
_BY_NUMBER = {
    "mount_setattr": 442,
    "quotactl_fd": 443,
    "open_tree_attr": 467,
    "openat2": 437,
    "faccessat2": 439,
    "fchmodat2": 452,
    "setxattrat": 463,
    "removexattrat": 466,
    "file_setattr": 469,
}
_LIBRARY_FOLDERS = ("/usr/lib/{}-linux-gnu", "/lib/{}-linux-gnu", "/usr/lib64", "/usr/lib", "/lib")

IpSockets = Literal["none", "emulated", "tcp", "any"]
Test = tuple[int, int, int, int]  # argument, comparison, and its two operands


class SyscallRule(NamedTuple):
    """Matches a call if all the tests hold. With an `error` of 0, the call feigns success."""

    reason: str
    syscall: str
    tests: tuple[Test, ...] = ()
    error: int = errno.EPERM


def equal(argument: int, value: int) -> Test:
    return (argument, SCMP_CMP_EQ, value, 0)


def unequal(argument: int, value: int) -> Test:
    return (argument, SCMP_CMP_NE, value, 0)


def greater(argument: int, value: int) -> Test:
    return (argument, SCMP_CMP_GT, value, 0)


def masked(argument: int, mask: int, value: int) -> Test:
    return (argument, SCMP_CMP_MASKED_EQ, mask, value)


@cache
def refusals(
    namespaces: bool,
    landlock_abi: int,
    *,
    ip: IpSockets = "none",
    unix: bool = False,
    decoys: tuple[int, ...] = (),
) -> tuple[SyscallRule, ...]:
    """Without namespaces, the filter must also close whatever this Landlock ABI leaves open.

    `ip` and `unix` leave those sockets open all the same. The families in `decoys` are left to
    the listener, which answers with a decoy: a dead socket, as `observer/__init__.py` explains.
    """
    rules = [SyscallRule("kernel attack surface", name) for name in _KERNEL_SURFACE.split()]
    rules.append(SyscallRule("kernel attack surface", "quotactl_fd"))
    mounts = [*_MOUNTS.split(), "mount_setattr", "open_tree_attr"]
    rules += [SyscallRule("mounts and namespaces", name) for name in mounts]
    new_user = (masked(0, CLONE_NEWUSER, CLONE_NEWUSER),)
    rules += [SyscallRule("mounts and namespaces", name, new_user) for name in ("clone", "unshare")]
    # A filter cannot read these calls' arguments. ENOSYS makes programs use the older ones.
    rules.append(SyscallRule("mounts and namespaces", "clone3", error=errno.ENOSYS))
    for name in ("io_uring_setup", "io_uring_enter", "io_uring_register"):
        rules.append(SyscallRule("io_uring", name, error=errno.ENOSYS))
    for request in (TIOCSTI, TIOCLINUX, TIOCSETD):
        rules.append(SyscallRule("terminal injection", "ioctl", (masked(1, _INT, request),)))

    families = {AF_NETLINK}
    if namespaces:
        families |= {AF_UNIX, AF_INET, AF_INET6}
    elif landlock_abi >= 9 or unix:
        families.add(AF_UNIX)
    if ip in ("tcp", "any"):
        families |= {AF_INET, AF_INET6}
    if ip == "tcp":
        rules += _refusals_beside_tcp()
    if ip in ("tcp", "emulated"):
        rules += _fast_open_refusals()
    if decoys:
        # If the observer's listener were closed, a command could install one of its own.
        listens = (masked(1, SECCOMP_FILTER_FLAG_NEW_LISTENER, SECCOMP_FILTER_FLAG_NEW_LISTENER),)
        rules.append(SyscallRule("a second observer", "seccomp", listens, errno.EBUSY))
    if AF_INET in decoys and ip != "emulated":
        # Clients give up on a socket that takes none of TCP's options, before they name the host.
        levels = ((equal(1, level),) for level in (SOL_IP, IPPROTO_TCP, SOL_IPV6))
        rules += [SyscallRule("options of a decoy", "setsockopt", each, error=0) for each in levels]
    rules += _socket_refusals(families, decoys)
    if not namespaces:
        rules += _refusals_without_namespaces(landlock_abi)
    return tuple(rules)


def _socket_refusals(families: set[int], decoys: tuple[int, ...]) -> list[SyscallRule]:
    passed = {*families, *decoys}
    closed = [(equal(0, family),) for family in range(AF_NETLINK) if family not in passed]
    beyond = (greater(0, AF_NETLINK),)
    # NETLINK_ROUTE, protocol 0, is how programs list interfaces.
    other_netlink = (equal(0, AF_NETLINK), unequal(2, 0))
    rules = [SyscallRule("sockets", "socket", tests) for tests in (*closed, beyond)]
    # With any other error, `useradd` and its kin stop because they cannot reach the audit log.
    rules.append(SyscallRule("sockets", "socket", other_netlink, errno.EPROTONOSUPPORT))
    rules.append(SyscallRule("sockets", "socketpair", (unequal(0, AF_UNIX),)))
    if AF_UNIX not in families:
        # One end of a datagram pair can still send to any address.
        kinds = [kind for kind in range(16) if kind not in (SOCK_STREAM, SOCK_SEQPACKET)]
        rules += [SyscallRule("sockets", "socketpair", (masked(1, 0xF, kind),)) for kind in kinds]
    return rules


def _refusals_beside_tcp() -> list[SyscallRule]:
    """Landlock's port rules see only plain TCP."""
    rules = []
    for family in (equal(0, AF_INET), equal(0, AF_INET6)):
        kinds = [masked(1, 0xF, kind) for kind in range(16) if kind != SOCK_STREAM]
        protocols = [equal(2, number) for number in range(1, IPPROTO_TCP)]
        others = (*kinds, *protocols, greater(2, IPPROTO_TCP))
        rules += [SyscallRule("sockets", "socket", (family, test)) for test in others]
    return rules


def _fast_open_refusals() -> list[SyscallRule]:
    """TCP Fast Open makes a connection without `connect`, or long after it."""
    deferred = (masked(1, _INT, IPPROTO_TCP), masked(2, _INT, TCP_FASTOPEN_CONNECT))
    rules = [SyscallRule("TCP Fast Open", "setsockopt", deferred, errno.EOPNOTSUPP)]
    for name, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
        connects = (masked(flags, MSG_FASTOPEN, MSG_FASTOPEN),)
        rules.append(SyscallRule("TCP Fast Open", name, connects, errno.EOPNOTSUPP))
    return rules


def _refusals_without_namespaces(abi: int) -> list[SyscallRule]:
    rules = [SyscallRule("the host's IPC", name) for name in _HOST_IPC.split()]
    sets_for_another = (unequal(0, 0), unequal(2, 0))
    rules.append(SyscallRule("the host's processes", "prlimit64", sets_for_another))
    if abi < 6:
        rules.append(SyscallRule("the host's processes", "kill", (masked(0, _INT, _INT),)))
    if abi < 3:
        rules += [
            SyscallRule("truncation", "truncate"),
            SyscallRule("truncation", "openat2", (), errno.ENOSYS),
        ]
        # O_TRUNC works even with the two access modes that Landlock does not see as writing.
        for name, flags in (("open", 1), ("openat", 2)):
            for mode in (os.O_RDONLY, 3):
                truncates = (masked(flags, os.O_TRUNC | 3, os.O_TRUNC | mode),)
                rules.append(SyscallRule("truncation", name, truncates, errno.EACCES))
    return rules


def describe(rules: tuple[SyscallRule, ...]) -> list[tuple[str, str]]:
    groups: dict[str, dict[str, None]] = {}
    for rule in rules:
        name = f"some {rule.syscall}" if rule.tests else rule.syscall
        groups.setdefault(rule.reason, {})[name] = None
    lines = [f"{reason}: {', '.join(names)}" for reason, names in groups.items()]
    return [("refuse", line) for line in (*lines, "every other system call ABI")]


@cache
def compile_filter(
    rules: tuple[SyscallRule, ...], machine: str = "", *, notify: bool = False
) -> bytes:
    """The BPF program, by default for this machine. A call by another ABI ends the process.

    With `notify`, the calls are not refused but sent to a listener.
    """
    from cerco.core.linux.init.kernel import Word, memfd_create, words

    native: str = os.uname().machine  # type: ignore[attr-defined, unused-ignore]
    machine = machine or native
    if machine not in ARCHITECTURES:
        raise UnavailableError(
            f"Cerco has no system call filter for {machine}", "Use an x86-64 or arm64 machine."
        )
    library = _library()

    def call(name: str, *arguments: int | bytes) -> None:
        if (result := library.call(name, *arguments)) < 0:
            raise UnavailableError(
                f"libseccomp failed in {name} ({os.strerror(-result)})",
                "Install libseccomp 2.5 or newer.",
            )

    create = library.function("seccomp_init")
    create.restype = Word
    context = create(Word(SCMP_ACT_ALLOW))
    output = memfd_create(b"cerco-filter")
    try:
        if machine != native:
            call("seccomp_arch_add", context, ARCHITECTURES[machine])
            call("seccomp_arch_remove", context, 0)
        call("seccomp_attr_set", context, SCMP_FLTATR_ACT_BADARCH, SCMP_ACT_KILL_PROCESS)
        for rule in rules:
            if machine != native and _resolve(rule.syscall) == -1:
                continue  # libseccomp can translate only the calls it knows
            number = number_of(rule.syscall)
            tests = b"".join(words(arg, op, size=4) + words(a, b) for arg, op, a, b in rule.tests)
            action = SCMP_ACT_NOTIFY if notify else SCMP_ACT_ERRNO | rule.error
            call("seccomp_rule_add_array", context, action, number, len(rule.tests), tests)
        call("seccomp_export_bpf", context, output)
        return os.pread(output, 1 << 16, 0)  # type: ignore[attr-defined, no-any-return, unused-ignore]
    finally:
        os.close(output)
        library.call("seccomp_release", context)


def number_of(syscall: str) -> int:
    """The call's number on this machine, which is negative if the architecture lacks it."""
    return _BY_NUMBER.get(syscall) or _resolve(syscall)


def _resolve(syscall: str) -> int:
    return _library().call("seccomp_syscall_resolve_name", syscall.encode())


@cache
def _library() -> Library:
    from cerco.core.linux.init.kernel import Library

    return Library(_find_library())


def _find_library() -> str:
    """By absolute path: the loader's own search obeys LD_LIBRARY_PATH, which may be writable."""
    for folder in (*_LIBRARY_FOLDERS, "/usr/local/lib", "/run/current-system/sw/lib"):
        path = f"{folder.format(os.uname().machine)}/libseccomp.so.2"  # type: ignore[attr-defined, unused-ignore]
        if os.path.exists(path):
            return path
    raise UnavailableError(
        "libseccomp is not installed",
        "Install it: `sudo apt install libseccomp2`, or `libseccomp` on other distributions.",
    )
