"""The init's entry: take the set-up from the host, confine itself, then serve."""

import _socket
import posix
import select
import sys

from cerco.core.linux.init import kernel, mount, tree, wire
from cerco.core.linux.init.jobs import send_with_pidfd
from cerco.core.linux.init.serve import Server

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


CONTROL_FD = 3
_SIG_BLOCK = 0
_S_IFMT, _S_IFDIR = 0o170000, 0o040000
_READ_DIR = 1 << 3

# Landlock grants to add inside, the filter, the listener's filter, the one to load in its place if
# no listener can be had (None if the sandbox is then useless), the terminal's rights, and the
# capabilities to keep.
Setup = tuple[list[tuple[str, int]], bytes, bytes, bytes | None, int | None, tuple[int, ...]]


def main() -> None:
    posix.closerange(CONTROL_FD + 1, 1 << 20)
    posix.set_inheritable(CONTROL_FD, False)
    # No signal from inside can end or interrupt it; SIGCHLD is read from a descriptor.
    kernel.libc("sigprocmask", _SIG_BLOCK, b"\xff" * 128, None)
    kernel.prctl(kernel.PR_SET_NAME, b"cerco-init")
    control = wire.adopt(CONTROL_FD)
    message, fds = wire.receive(control)
    if not message:
        return
    names: list[str]
    setup: Setup
    scratch: str
    steps: list[mount.Step]
    names, setup, scratch, steps = wire.unpack(fds[0])  # type: ignore[misc, unused-ignore]
    given = dict(zip(names, fds[1:], strict=True))
    try:
        if scratch:
            _supervise(control, given, setup)
        else:
            # A guest of the microvm has made its own mounts.
            namespace = _mount(control, steps) if steps else _own_namespace()
            if namespace is not None:
                _serve(control, given, setup, [posix.open("/", posix.O_PATH), namespace])
    finally:
        tree.end_all()
        # The file's time now tells a later start which changes could be this sandbox's.
        posix.write(given["alive"], b"ended")
        if scratch:
            from cerco.core.host.files import remove_tree

            remove_tree(scratch)


def _mount(control: _socket.socket, steps: list[mount.Step]) -> int | None:
    """Returns the mount namespace once the init has its own root; until then it has the host's.

    Where AppArmor leaves it no capability, it asks the host for a helper. Either way it goes on
    only when the host has seen the outcome, and says so.
    """
    try:
        is_able = kernel.libc("unshare", mount.CLONE_NEWNS) == 0
    except OSError:
        is_able = False
    namespace = _own_namespace()
    if not is_able:
        wire.send(control, b"mount", [namespace])
    elif helper := posix.fork():
        if posix.waitpid(helper, 0)[1]:
            return None
    else:
        status = 1
        try:
            wire.send(control, mount.mount_all(steps, namespace, is_init=True))
            status = 0
        finally:
            posix._exit(status)
    return namespace if wire.receive(control)[0] == b"go on" else None


def _own_namespace() -> int:
    return posix.open("/proc/self/ns/mnt", posix.O_RDONLY)


def _supervise(
    control: _socket.socket,
    given: dict[str, int],
    setup: Setup,
) -> None:
    """Without a PID namespace, a process outside the Landlock domain must do the clearing up."""
    kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
    gone, held = posix.pipe()
    if not posix.fork():
        status = 1
        try:
            posix.close(gone)
            posix.close(given["alive"])
            kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
            _serve(control, given, setup, [])
            status = 0
        except OSError as error:
            posix.write(2, f"{error}\n".encode())
        finally:
            posix._exit(status)
    kernel.become_untraceable()
    posix.close(held)
    poll = select.poll()
    poll.register(gone, select.POLLIN)
    poll.register(control.fileno(), select.POLLRDHUP)
    if "host" in given:
        poll.register(given["host"], select.POLLIN)
    poll.poll()


def _serve(
    control: _socket.socket,
    given: dict[str, int],
    setup: Setup,
    view: list[int],
) -> None:
    grants, seccomp, listened, unlistened, terminal_rights, capabilities = setup
    ruleset = given.get("ruleset")
    if posix.getsid(0) != posix.getpid():
        posix.setsid()
    handed_over, terminal = view, None
    if terminal_rights is not None:
        master, terminal = posix.openpty()
        kernel.libc("ioctl", terminal, kernel.TIOCSCTTY, 0)
        handed_over = [*view, master]
        grants = [*grants, (f"/proc/self/fd/{terminal}", terminal_rights)]

    oom_score = _open_oom_score()
    kernel.prctl(kernel.PR_SET_NO_NEW_PRIVS, 1)
    if ruleset is not None:
        for path, rights in grants:
            fd = posix.open(path, posix.O_PATH)
            is_folder = posix.fstat(fd).st_mode & _S_IFMT == _S_IFDIR
            kernel.landlock_add_rule(ruleset, fd, rights if is_folder else rights & ~_READ_DIR)
            posix.close(fd)
        kernel.landlock_restrict_self(ruleset)
        posix.close(ruleset)
    kernel.drop_capabilities(capabilities)
    # Commands can then neither trace it nor take its descriptors.
    kernel.become_untraceable()
    if listened:
        handed_over = [*handed_over, _listener(listened, unlistened)]
    kernel.load_seccomp(seccomp)

    send_with_pidfd(control, b"ready", posix.getpid(), handed_over)
    for fd in handed_over:
        posix.close(fd)
    Server(control, given.get("host"), terminal, oom_score).serve()


def _listener(program: bytes, instead: bytes | None) -> int:
    """A container may have taken the only one. Mounted files then simply stay read-only."""
    try:
        return kernel.load_listened_seccomp(program)
    except OSError:
        if instead is None:
            raise
    if instead:
        kernel.load_seccomp(instead)
    silent, other_end = posix.pipe()
    posix.close(other_end)
    return silent


def _open_oom_score() -> int | None:
    """It can be opened only while this process is dumpable. For root, the host opens it."""
    try:
        return posix.open("/proc/self/oom_score_adj", posix.O_RDWR)
    except OSError:
        return None
