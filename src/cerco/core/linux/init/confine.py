"""How a sandbox is confined. Start reading Cerco's core here, at `confine`.

Every command is a child of the init, and inherits whatever holds the init. So the init confines
itself once, before it takes any command. It decides nothing: the host has compiled the policy into
a list of mounts, a Landlock ruleset and seccomp filters (`mounts.py`, `ruleset.py` and `seccomp.py`
in the folder above).

Under the bubblewrap backend the init is born in new user, PID, network, IPC and UTS namespaces
(`bwrap_arguments.py`). Its root is then an empty read-only folder, in which only what the policy
shows is mounted. A write outside the workspace therefore meets a read-only mount, and the kernel
answers EROFS. The landlock backend has no namespaces and no mounts. There the ruleset grants writes
only beneath the writable folders, and the kernel answers EACCES.

A step that fails raises an error, so the init ends without having run anything.
"""

import _socket
import posix
import sys

from cerco.core.linux.init import kernel, mount, wire

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

_S_IFMT, _S_IFDIR = 0o170000, 0o040000
_READ_DIR = 1 << 3

# Landlock grants to add inside, the filter, the listener's filter, the one to load in its place if
# no listener can be had (None if the sandbox is then useless), the terminal's rights, and the
# capabilities to keep.
Setup = tuple[list[tuple[str, int]], bytes, bytes, bytes | None, int | None, tuple[int, ...]]
# The descriptors that go to the host, the terminal's slave side, and the init's OOM score.
Confined = tuple[list[int], int | None, int | None]


def confine(
    control: _socket.socket, steps: list[mount.Step] | None, ruleset: int | None, setup: Setup
) -> Confined | None:
    """The whole of confinement, in order. Returns None if the host has refused the mounts.

    `steps` is None without namespaces, and empty in a microvm, whose guest has its mounts already.
    """
    grants, seccomp, listened, unlistened, terminal_rights, capabilities = setup
    for_host: list[int] = []

    # 1. Move to a root that has only what the policy shows.
    if steps is not None:
        namespace = _mount(control, steps) if steps else _own_namespace()
        if namespace is None:
            return None
        for_host += [posix.open("/", posix.O_PATH), namespace]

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

    # 4. Landlock refuses the files, sockets and signals that the ruleset does not grant.
    if ruleset is not None:
        _enforce_ruleset(ruleset, grants)

    # 5. Without capabilities, nothing inside can undo a mount.
    kernel.drop_capabilities(capabilities)

    # 6. Commands can neither trace the init nor take its descriptors.
    kernel.become_untraceable()

    # 7. One filter sends some calls to the host, which explains them or performs them itself.
    if listened:
        for_host.append(_listener(listened, unlistened))

    # 8. The other refuses the calls that would get round the steps above.
    kernel.load_seccomp(seccomp)
    return for_host, terminal, oom_score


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
