"""How a sandbox is confined. Start reading Cerco's core here, at `confine`.

Every command is a child of the init, and inherits whatever holds the init. So the init confines
itself once, before it takes any command. It decides nothing: the host has compiled the policy into
a list of mounts, a Landlock ruleset and seccomp filters (`mounts.py`, `ruleset.py` and `seccomp.py`
in the folder above).

Under the bubblewrap backend the init is born in new user, PID, network, IPC and UTS namespaces
(`bwrap_arguments.py`). Its root is then an empty read-only folder, in which only what the policy
shows is mounted. A write outside the workspace therefore meets a read-only mount, and the kernel
answers EROFS. In a folder that is not shown it is ENOENT. Only /tmp, /var/tmp and the home take
other writes, and those are the sandbox's own. The landlock backend has no namespaces and no mounts.
There the ruleset (`grants.py`) allows writes only beneath the writable folders, and the kernel
answers EACCES. Landlock cannot restrict `chmod` and its like, so the host does (`emulation/`).

A step that fails raises an error, so the init ends without having run anything.
"""

import _socket
import marshal
import posix
import sys

from cerco.core.linux.init import kernel, mount, wire

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

_S_IFMT, _S_IFDIR = 0o170000, 0o040000
_READ_DIR = 1 << 3

Confinement = tuple[
    list[tuple[str, int]],  # Landlock grants for the paths that exist only inside
    bytes,  # the seccomp filter that refuses calls
    bytes,  # the one that sends calls to the host's listener
    bytes | None,  # the one in its place if no listener can be had; None if that is fatal
    int | None,  # Landlock's rights on the sandbox's terminal, if it is to have one
    tuple[int, ...],  # the capabilities to keep
]
# The descriptors that go to the host, the terminal's slave side, and the init's OOM score.
Confined = tuple[list[int], int | None, int | None]


class Mounting:
    """The making of the init's root. It takes longest, so it is done while the host is still
    preparing the other steps. A microvm has no `steps`, since its guest has its mounts already."""

    def __init__(self, control: _socket.socket, steps: list[mount.Step]) -> None:
        self._control, self._is_done = control, not steps
        # Where AppArmor leaves the init no capability, a helper of the host's makes the mounts.
        self._is_left_to_host = bool(steps) and not _unshare_mounts()
        self.namespace = posix.open("/proc/self/ns/mnt", posix.O_RDONLY)
        if self._is_left_to_host:
            wire.send(control, b"mount", [self.namespace])
        elif steps:
            outcome, stores = mount.mount_all(steps, self.namespace, is_init=True)
            wire.send(control, marshal.dumps(outcome), stores)
            # Among what that has opened are the host's files, which the init must not keep.
            kernel.close_all_but(control.fileno(), self.namespace)
            self._is_done = outcome[0] == 0

    def has_succeeded(self) -> bool:
        """Waits for the host's helper, if there is one."""
        if self._is_left_to_host:
            return wire.receive(self._control)[0] == b"mounted"
        return self._is_done


def confine(mounting: Mounting | None, ruleset: int | None, setup: Confinement) -> Confined | None:
    """The whole of confinement, in order. Returns None if a mount has failed.

    `mounting` is None without namespaces.
    """
    grants, seccomp, for_listener, without_listener, terminal_rights, capabilities = setup
    for_host: list[int] = []

    # 1. Go on only if `mounting` has moved this process to a root with just what the policy shows.
    if mounting is not None:
        if not mounting.has_succeeded():
            return None
        for_host += [posix.open("/", posix.O_PATH), mounting.namespace]

    # 2. Leave the person's terminal, into which a command could type, and open a private one.
    if posix.getsid(0) != posix.getpid():
        posix.setsid()
    terminal = None
    if terminal_rights is not None:
        master, terminal = posix.openpty()
        kernel.libc("ioctl", terminal, kernel.TIOCSCTTY, 0)
        for_host.append(master)
        grants = [*grants, (f"/proc/self/fd/{terminal}", terminal_rights)]
    oom_score = _open_oom_score()

    # 3. No program may gain a privilege from here on. Landlock and seccomp both require that.
    kernel.prctl(kernel.PR_SET_NO_NEW_PRIVS, 1)

    # 4. Landlock refuses the files, sockets and signals that the ruleset does not grant. Where
    # there are mounts, those decide about files, and the ruleset grants them all.
    if ruleset is not None:
        _enforce_ruleset(ruleset, grants)

    # 5. Without capabilities, nothing inside can undo a mount.
    kernel.drop_capabilities(capabilities)

    # 6. Commands can neither trace the init nor take its descriptors.
    kernel.become_untraceable()

    # 7. One filter sends some calls to the host, which explains them or performs them itself.
    if for_listener:
        for_host.append(_listener(for_listener, without_listener))

    # 8. The other refuses the calls that would get round the steps above.
    kernel.load_seccomp(seccomp)
    return for_host, terminal, oom_score


def _unshare_mounts() -> bool:
    try:
        kernel.libc("unshare", mount.CLONE_NEWNS)
    except OSError:
        return False
    return True


def _enforce_ruleset(ruleset: int, grants: list[tuple[str, int]]) -> None:
    """`grants` are for the paths that exist only inside, which the host could not open."""
    for path, rights in grants:
        fd = posix.open(path, posix.O_PATH)
        is_folder = posix.fstat(fd).st_mode & _S_IFMT == _S_IFDIR
        kernel.landlock_add_rule(ruleset, fd, rights if is_folder else rights & ~_READ_DIR)
        posix.close(fd)
    kernel.landlock_restrict_self(ruleset)
    posix.close(ruleset)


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
