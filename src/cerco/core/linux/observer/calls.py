"""The system calls that are watched, and where each has its arguments."""

from __future__ import annotations

import os
import sys
from functools import cache

from cerco.core.host.light_typing import Literal, NamedTuple
from cerco.core.linux.init.kernel import AT_EMPTY_PATH, UNWATCHED
from cerco.core.linux.seccomp import SyscallRule, equal, masked, unequal

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

Kind = Literal[
    "open", "open_how", "creat", "stat", "exec", "write", "attributes", "create", "delete",
    "rmdir", "link", "rename", "connect", "bind", "sendto", "socket", "symlink", "chdir", "fchdir",
]  # fmt: skip


class CallLayout(NamedTuple):
    """Each number is an argument's position."""

    kind: Kind
    path: int = 0
    folder: int | None = None  # the descriptor from which a relative path starts
    flags: int | None = None
    second: tuple[int, int | None] | None = None  # a rename's or link's new path, and its folder
    follows: bool = True


_FILES = {
    "open": CallLayout("open", 0, None, 1),
    "openat": CallLayout("open", 1, 0, 2),
    "openat2": CallLayout("open_how", 1, 0, 2),
    "creat": CallLayout("creat"),
    "execve": CallLayout("exec"),
    "execveat": CallLayout("exec", 1, 0),
    "truncate": CallLayout("write"),
    "mkdir": CallLayout("create"),
    "mkdirat": CallLayout("create", 1, 0),
    "mknod": CallLayout("create"),
    "mknodat": CallLayout("create", 1, 0),
    "symlink": CallLayout("symlink", 1),
    "symlinkat": CallLayout("symlink", 2, 1),
    "link": CallLayout("link", second=(1, None)),
    "linkat": CallLayout("link", 1, 0, second=(3, 2)),
    "unlink": CallLayout("delete"),
    "rmdir": CallLayout("rmdir"),
    "unlinkat": CallLayout("delete", 1, 0, 2),
    "rename": CallLayout("rename", second=(1, None)),
    "renameat": CallLayout("rename", 1, 0, second=(3, 2)),
    "renameat2": CallLayout("rename", 1, 0, second=(3, 2)),
    "bind": CallLayout("bind", 1),
    "sendto": CallLayout("sendto", 4),
    # Where these are watched, the fast path can remember each caller's working folder.
    "chdir": CallLayout("chdir"),
    "fchdir": CallLayout("fchdir"),
}
# Mounts refuse these, and Landlock does not. Programs often look before they open, and give up.
_UNDER_MOUNTS = {
    "stat": CallLayout("stat"),
    "lstat": CallLayout("stat", follows=False),
    "newfstatat": CallLayout("stat", 1, 0, 3),
    "statx": CallLayout("stat", 1, 0, 2),
    "access": CallLayout("stat"),
    "faccessat": CallLayout("stat", 1, 0),
    "faccessat2": CallLayout("stat", 1, 0, 3),
    "chmod": CallLayout("attributes"),
    "fchmodat": CallLayout("attributes", 1, 0),
    "chown": CallLayout("attributes"),
    "lchown": CallLayout("attributes", follows=False),
    "fchownat": CallLayout("attributes", 1, 0, 4),
    "setxattr": CallLayout("attributes"),
    "removexattr": CallLayout("attributes"),
    "utimensat": CallLayout("attributes", 1, 0, 3),
}


# What only reads, or is too rarely refused to be worth a wait in every run. A signal can interrupt
# the wait, and dash does not try `cd` again: a background job that ended would make it fail.
_ONLY_WITH_READS = ("stat", "exec", "bind", "sendto", "chdir", "fchdir")
_WRITING_FLAGS = (os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_TRUNC)


@cache
def watched_calls(*, reads: bool, mounts: bool, decoys: bool) -> dict[str, CallLayout]:
    files = {**_FILES, **(_UNDER_MOUNTS if mounts else {})}
    calls = {"connect": CallLayout("connect", 1)}
    calls |= {name: c for name, c in files.items() if reads or c.kind not in _ONLY_WITH_READS}
    if decoys:
        calls |= {"socket": CallLayout("socket"), "bind": _FILES["bind"]}
    return calls


@cache
def notify_rules(*, reads: bool, mounts: bool, decoys: tuple[int, ...]) -> tuple[SyscallRule, ...]:
    """The rules of a filter that sends those calls, and as few others as it can, to the host."""
    rules = []
    for name, call in watched_calls(reads=reads, mounts=mounts, decoys=bool(decoys)).items():
        if call.kind == "socket":
            rules += [SyscallRule("", name, (equal(0, each),)) for each in decoys]
        elif call.kind == "chdir":
            rules.append(SyscallRule("", name, (unequal(1, UNWATCHED),)))
        elif call.kind == "sendto" or name == "utimensat":  # each is often given no path
            rules.append(SyscallRule("", name, (unequal(call.path, 0),)))
        elif call.kind == "stat" and call.flags is not None:
            is_not_fstat = masked(call.flags, AT_EMPTY_PATH, 0)
            rules.append(SyscallRule("", name, (is_not_fstat,)))
        elif call.kind == "open" and call.flags is not None and not reads:
            rules += [
                SyscallRule("", name, (masked(call.flags, each, each),)) for each in _WRITING_FLAGS
            ]
        else:
            rules.append(SyscallRule("", name))
    return tuple(rules)
