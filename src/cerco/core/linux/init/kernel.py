"""The kernel calls that the standard library lacks.

Names and numbers are those of include/uapi/linux: fcntl.h, landlock.h, prctl.h, capability.h,
openat2.h, seccomp.h and asm-generic/unistd.h. Calls from 424 up have one number everywhere.
"""

import _ctypes  # `ctypes` itself would add a quarter to the init's start-up
import posix
import sys

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


SYS_OPEN_TREE = 428
SYS_MOVE_MOUNT = 429
SYS_FSOPEN = 430
SYS_FSCONFIG = 431
SYS_FSMOUNT = 432
SYS_PIDFD_OPEN = 434
SYS_CLOSE_RANGE = 436
SYS_OPENAT2 = 437
SYS_MOUNT_SETATTR = 442
SYS_LANDLOCK_CREATE_RULESET = 444
SYS_LANDLOCK_ADD_RULE = 445
SYS_LANDLOCK_RESTRICT_SELF = 446

AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_EMPTY_PATH, AT_RECURSIVE = 0x100, 0x200, 0x1000, 0x8000
RESOLVE_NO_XDEV, RESOLVE_NO_MAGICLINKS, RESOLVE_NO_SYMLINKS, RESOLVE_IN_ROOT = 1, 2, 4, 0x10

LANDLOCK_CREATE_RULESET_VERSION = 1
LANDLOCK_RULE_PATH_BENEATH = 1
LANDLOCK_RULE_NET_PORT = 2

PR_SET_DUMPABLE = 4
PR_SET_NAME = 15
PR_SET_SECCOMP = 22
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

SECCOMP_MODE_FILTER = 2
SECCOMP_SET_MODE_FILTER = 1
SECCOMP_FILTER_FLAG_NEW_LISTENER = 8
SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV = 32
SECCOMP_FILTER_FLAG_RESTART_BEFORE_RECV = 64
LINUX_CAPABILITY_VERSION_3 = 0x20080522
RLIMIT_FSIZE, RLIMIT_NPROC, RLIMIT_LOCKS = 1, 6, 10
TIOCSCTTY = 0x540E
CLOCK_MONOTONIC = 1
MFD_CLOEXEC = 1
# As a second argument of `chdir`, which the kernel ignores, it spares the call the observer. The
# init's own would otherwise delay every command.
UNWATCHED = 0x636572636F


class Word(_ctypes._SimpleCData):  # type: ignore[type-arg, unused-ignore]
    _type_ = "l"


class _Int(_ctypes._SimpleCData):  # type: ignore[type-arg, unused-ignore]
    _type_ = "i"


class _Pointer(_ctypes._SimpleCData):  # type: ignore[type-arg, unused-ignore]
    _type_ = "z"


class _Function(_ctypes.CFuncPtr):
    _flags_ = _ctypes.FUNCFLAG_CDECL | _ctypes.FUNCFLAG_USE_ERRNO
    _restype_ = _Int


class Library:
    """A shared library whose functions return an int. None is the C library."""

    def __init__(self, path: str | None) -> None:
        self._handle = _ctypes.dlopen(path, posix.RTLD_NOW)  # type: ignore[arg-type, unused-ignore]
        self._functions: dict[str, _Function] = {}

    def function(self, name: str) -> _Function:
        if name not in self._functions:
            self._functions[name] = _Function(_ctypes.dlsym(self._handle, name))
        return self._functions[name]

    def call(self, name: str, *arguments: int | bytes | bytearray | None) -> int:
        converted: list[object] = []
        for each in arguments:
            if isinstance(each, int):
                converted.append(Word(each))
            elif isinstance(each, bytearray):
                converted.append(_ctypes.byref(Word.from_buffer(each)))
            else:
                converted.append(each)
        result: int = self.function(name)(*converted)
        return result


_LIBC = Library(None)
_UNWATCHED_WORD = Word(UNWATCHED)


def libc(name: str, *arguments: int | bytes | bytearray | None) -> int:
    """Call the C library, and raise OSError for -1."""
    result = _LIBC.call(name, *arguments)
    if result == -1:
        raise _last_error(name)
    return result


def _last_error(name: str) -> OSError:
    number = _ctypes.get_errno()
    return OSError(number, f"{posix.strerror(number)} ({name})")


def words(*values: int, size: int = 8) -> bytes:
    """A C structure of unsigned integers. Both supported architectures are little-endian."""
    return b"".join([value.to_bytes(size, "little") for value in values])


def prctl(option: int, value: int | bytes, second: bytes | None = None) -> None:
    libc("prctl", option, value, second, 0, 0)


def become_untraceable() -> None:
    """`UNWATCHED` makes this work within another sandbox, whose filter only feigns the call."""
    libc("prctl", PR_SET_DUMPABLE, 0, UNWATCHED, 0, 0)


def chdir_unwatched(path: bytes) -> None:
    """This bypasses `libc`, whose conversions every command would wait for."""
    if _LIBC.function("chdir")(path, _UNWATCHED_WORD) == -1:
        raise _last_error("chdir")


def close_all_but(*kept: int) -> None:
    """The three standard descriptors stay too."""
    first = 3
    for fd in (*sorted(kept), 1 << 20):
        # A Python that was built for an old C library, as conda's is, would close each in turn.
        if first < fd and _LIBC.call("syscall", SYS_CLOSE_RANGE, first, fd - 1, 0) == -1:
            posix.closerange(first, fd)
        first = fd + 1


def openat2(folder: int, path: bytes, flags: int, resolve: int) -> int:
    how = words(flags, 0, resolve)
    return libc("syscall", SYS_OPENAT2, folder, path, how, len(how))


def open_inside(root: int, path: bytes) -> int:
    """An O_PATH descriptor, with each link followed as in the sandbox that has this root."""
    return openat2(root, path, posix.O_PATH | posix.O_CLOEXEC, RESOLVE_IN_ROOT)


def pivot_root_number() -> int:
    return {"x86_64": 155, "aarch64": 41}[posix.uname().machine]


def landlock_abi() -> int:
    """Returns 0 if the kernel has no Landlock, or has it switched off."""
    try:
        return libc(
            "syscall", SYS_LANDLOCK_CREATE_RULESET, None, 0, LANDLOCK_CREATE_RULESET_VERSION
        )
    except OSError:
        return 0


def landlock_create_ruleset(handled_access_fs: int, handled_access_net: int, scoped: int) -> int:
    attributes = words(handled_access_fs, handled_access_net, scoped)
    return libc("syscall", SYS_LANDLOCK_CREATE_RULESET, attributes, len(attributes), 0)


def landlock_add_rule(ruleset: int, fd: int, rights: int) -> None:
    """This bypasses `libc`, whose conversions cost more than the call. A start adds hundreds."""
    beneath, call = (rights | fd << 64).to_bytes(16, "little"), _LIBC.function("syscall")
    if call(SYS_LANDLOCK_ADD_RULE, ruleset, LANDLOCK_RULE_PATH_BENEATH, beneath, 0) == -1:
        raise _last_error("landlock_add_rule")


def landlock_add_port(ruleset: int, port: int, rights: int) -> None:
    libc("syscall", SYS_LANDLOCK_ADD_RULE, ruleset, LANDLOCK_RULE_NET_PORT, words(rights, port), 0)


def landlock_restrict_self(ruleset: int) -> None:
    libc("syscall", SYS_LANDLOCK_RESTRICT_SELF, ruleset, 0)


def load_seccomp(program: bytes) -> None:
    address = bytes(_Pointer(program))
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, words(len(program) // 8) + address)


def load_listened_seccomp(program: bytes) -> int:
    """Returns the listener. Fails with EBUSY where there is one already."""
    number = {"x86_64": 317, "aarch64": 277}[posix.uname().machine]
    described = words(len(program) // 8) + bytes(_Pointer(program))
    listening = SECCOMP_FILTER_FLAG_NEW_LISTENER
    # A signal could make a waiting call fail with EINTR. Linux 5.19 can prevent that once the
    # listener has received the call, and kernels after 7.3 can also do so until then.
    killable = listening | SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
    for flags in (killable | SECCOMP_FILTER_FLAG_RESTART_BEFORE_RECV, killable):
        try:
            return libc("syscall", number, SECCOMP_SET_MODE_FILTER, flags, described)
        except OSError:
            continue
    return libc("syscall", number, SECCOMP_SET_MODE_FILTER, listening, described)


def drop_capabilities(kept: tuple[int, ...]) -> None:
    """With no_new_privs set, not even root's `exec` brings them back."""
    try:
        for capability in range(64):
            if capability not in kept:
                prctl(PR_CAPBSET_DROP, capability)
    except OSError:
        pass  # past the last one, or there were none to drop
    mask = sum([1 << capability for capability in kept])
    sets = words(mask, mask, 0, 0, 0, 0, size=4)  # effective, permitted and inheritable, twice
    libc("capset", words(LINUX_CAPABILITY_VERSION_3, 0, size=4), sets)


def memfd_create(name: bytes) -> int:
    """Pythons that are built for an old C library, as conda's are, lack this and `pidfd_open`."""
    return libc("memfd_create", name, MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    return libc("syscall", SYS_PIDFD_OPEN, pid, 0)


def signalfd(number: int) -> int:
    mask = words(1 << (number - 1)) + bytes(120)
    return libc("signalfd", -1, mask, posix.O_CLOEXEC | posix.O_NONBLOCK)


def timerfd() -> int:
    return libc("timerfd_create", CLOCK_MONOTONIC, posix.O_CLOEXEC)


def set_timer(fd: int, seconds: float) -> None:
    whole, nanoseconds = divmod(int(seconds * 1e9), 1_000_000_000)
    libc("timerfd_settime", fd, 0, words(0, 0, whole, nanoseconds), None)
