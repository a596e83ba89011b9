"""The guest's process 1: it makes the mounts, starts the init, and then relays."""

import _socket
import posix
import select
import sys
import time

from cerco.backends.microvm.guest.ports import raise_loopback
from cerco.backends.microvm.guest.relay import Relay
from cerco.backends.microvm.guest.view import Layout, build, mount, mount_proc, open_port, unmount
from cerco.core.linux.init import kernel, start, wire
from cerco.core.linux.init.confine import Confinement

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


ORDERS_FD = 5
_CLONE_NEWPID = 0x20000000
_RLIMIT_NOFILE, _MOST_FILES = 7, 1 << 20
_CGROUPS = "/proc"  # free until the init mounts its own

# The user, the group, the umask, the soft limit on open files, and the host's name.
Account = tuple[int, int, int, int, str]
# A cgroup's settings, the files that count its hits, and the init's "limit" request.
Limits = tuple[dict[str, str], list[str], bytes]


def main() -> None:
    layout: Layout
    account: Account
    limits: Limits
    seccomp: bytes
    requests: str
    layout, account, limits, seccomp, requests = wire.unpack(ORDERS_FD)  # type: ignore[misc, unused-ignore]
    posix.umask(0)
    kernel.libc("setrlimit", _RLIMIT_NOFILE, kernel.words(_MOST_FILES, _MOST_FILES))
    port = open_port()
    build(layout)
    raise_loopback()
    _socket.sethostname(account[4])
    settings, counted, limit_request = limits
    members, counters = _make_cgroup(settings, counted) if settings else (None, [])
    control = _start_init(account, members, seccomp)
    if limit_request:
        ours, theirs = wire.pair()
        wire.send(control, limit_request, [theirs.fileno(), *counters])
        theirs.close()
        _expect(ours, b"done")
    posix.nice(-20)  # a busy guest must not pass for one that hangs
    poll = select.poll()
    poll.register(port, 0)
    while poll.poll(0):  # it counts as hung up until the driver has heard that the host is there
        time.sleep(0.005)
    Relay(port, control, account[0], posix.open(requests, posix.O_RDWR), list(layout[2])).serve()


def _make_cgroup(settings: dict[str, str], counted: list[str]) -> tuple[int, list[int]]:
    """It is left unmounted, so that no command can change it."""
    mount("cgroup2", _CGROUPS)
    controllers = " ".join({"+" + name.partition(".")[0] for name in settings})
    posix.mkdir(folder := f"{_CGROUPS}/sandbox")
    for path, value in {"../cgroup.subtree_control": controllers, **settings}.items():
        with open(f"{folder}/{path}", "wb", buffering=0) as file:
            file.write(value.encode())
    members = posix.open(f"{folder}/cgroup.procs", posix.O_WRONLY)
    counters = [posix.open(f"{folder}/{name}", posix.O_RDONLY) for name in counted]
    unmount(_CGROUPS)
    return members, counters


def _start_init(account: Account, cgroup: int | None, seccomp: bytes) -> _socket.socket:
    user, group, umask, open_files, _ = account
    control, theirs = wire.pair()
    kernel.libc("unshare", _CLONE_NEWPID)
    if not posix.fork():
        if cgroup is not None:
            posix.write(cgroup, b"0")
        mount_proc()
        limit = kernel.words(min(open_files, _MOST_FILES), _MOST_FILES)
        kernel.libc("setrlimit", _RLIMIT_NOFILE, limit)
        posix.umask(umask)
        posix.setgid(group)
        posix.setuid(user)
        kernel.prctl(kernel.PR_SET_DUMPABLE, 1)  # until it has opened its own OOM score
        posix.dup2(theirs.fileno(), start.CONTROL_FD)
        start.main()
        posix._exit(0)
    theirs.close()
    confinement: Confinement = ([], seccomp, b"", b"", None, ())
    setup = wire.pack((["alive"], confinement, ""))
    wire.send(control, b"setup", [setup, posix.open("/dev/null", posix.O_WRONLY)])
    _expect(control, b"ready")
    return control


def _expect(channel: _socket.socket, word: bytes) -> None:
    if (answer := wire.receive(channel)[0]) != word:
        sys.exit(f"cerco: the init answered {answer!r}")
