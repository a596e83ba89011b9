"""Taking the steps that `mount_steps.py` sends, at a sandbox's start or while it runs.

This runs as the owner of the sandbox's mount namespace: at the start usually in the init, before
that gives up its capabilities, and otherwise in a short-lived process of the host's. The kernel
clones a mount only for a process in that mount's own namespace, and attaches one only for a process
in the target's. So it goes back and forth: it clones a batch in its own copy of the host's mounts,
and then attaches that batch inside.

Nothing runs in the sandbox meanwhile. Another sandbox may be at work in the same folders, though,
so no link is ever followed, and a file that matters must still be the one that was planned.
Constants are from include/uapi/linux: mount.h, nsfs.h, sched.h and stat.h.
"""

import errno
import marshal
import posix
import sys

from cerco.core.linux.init import kernel, wire
from cerco.core.linux.init.kernel import AT_EMPTY_PATH, AT_FDCWD, AT_RECURSIVE, libc, words

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


# A step's operation is one of these, with its details in brackets:
#   read, write, device  mount a file or folder of the host's [its path]
#   cover                the same as `read`, but either side may be a link, which is mounted itself
#   text, link, tmpfs    make a read-only file [its text], a link [its target] or a tmpfs [options]
#   overlay, store       mount an overlay [its work folder, and its layers from the top down]
#   layer, whiteouts     the same with a layer in memory; see `_layer` and `_with_whiteouts`
#   blank, hide          mount an empty folder or /dev/null; `hide` also pins the folders above
#   freeze               mount a path on itself, read-only, and pin the folders above
#   carry, move          bring a mount over from bubblewrap's root, or on top of a new mount
#   detach, unprotect    take away every mount at a path, or only the read-only ones
#   remove               take away a mount point of Cerco's making
#   seal                 make a mount read-only, but not those in it, once all the others are made
#
# A step has its operation; its path; its details; whether the path is a folder; the device and
# inode that the host's file must have, if that matters; and the mount of Cerco's own in which the
# mount point may be made, if it lies in one.
Step = tuple[str, str, tuple[str, ...], bool, tuple[int, int] | None, str]
# An errno with its words and its path; or 0, with the stores that the kernel gave no overlay.
Outcome = tuple[int | None, str | None, str | list[str] | None]

NS_GET_USERNS = 0xB701
CLONE_NEWNS = 0x20000
OPEN_TREE_CLONE = 1
MOVE_MOUNT_EMPTY_PATHS = 0x04 | 0x40
MOUNT_ATTR_RDONLY, MOUNT_ATTR_NOSUID, MOUNT_ATTR_NODEV = 1, 2, 4
MS_REC, MS_PRIVATE, MS_SLAVE = 1 << 14, 1 << 18, 1 << 19
MNT_DETACH, UMOUNT_NOFOLLOW = 2, 8
FSCONFIG_SET_FLAG, FSCONFIG_SET_STRING, FSCONFIG_CMD_CREATE = 0, 1, 6
STATX_ATTR_MOUNT_ROOT = 0x2000
S_IFMT, S_IFDIR, S_IFREG, S_IFLNK = 0o170000, 0o040000, 0o100000, 0o120000
S_IFCHR, S_ISVTX = 0o020000, 0o1000

_PLAIN = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV
# A disk that the host mounts later would arrive writable, so a read-only tree hears of none.
_READ_ONLY = words(_PLAIN | MOUNT_ATTR_RDONLY, 0, MS_PRIVATE, 0)
_ATTRIBUTES = {
    "read": _READ_ONLY,
    "cover": _READ_ONLY,
    "write": words(_PLAIN, 0, 0, 0),
    "device": words(MOUNT_ATTR_NOSUID, 0, 0, 0),
}
_SEAL, _UNSEAL = words(MOUNT_ATTR_RDONLY, 0, 0, 0), words(0, MOUNT_ATTR_RDONLY, 0, 0)
_PATH_ONLY = posix.O_PATH | posix.O_NOFOLLOW
_SHARED = ("/tmp", "/var/tmp", "/dev/shm")
_CHANNEL_FD = 3
_MOST_STORES = 64  # as many descriptors as a packet takes
_BATCH = 200  # each clone holds a descriptor
_NO_TREE = -1


def main() -> None:
    """The entry of the host's helper, which gets the steps and the sandbox's mount namespace."""
    host = wire.adopt(_CHANNEL_FD)
    verb, fds = wire.receive(host)
    if verb:
        steps: list[Step] = wire.unpack(fds[0])  # type: ignore[assignment, unused-ignore]
        outcome, stores = mount_all(steps, fds[1], is_init=False)
        wire.send(host, marshal.dumps(outcome), stores)


def mount_all(steps: list[Step], namespace: int, *, is_init: bool) -> tuple[Outcome, list[int]]:
    """Take the steps. Returns the outcome, and each store's file system context for the host.

    It leaves descriptors of the host's files open. The caller must close them, or exit.
    """
    usual_mask = posix.umask(0)
    try:
        if not is_init:
            libc("setns", libc("ioctl", namespace, NS_GET_USERNS), 0)
        maker = _MountMaker(namespace, "/sys" if is_init else "/")
        maker.perform(steps)
    except OSError as error:
        return (error.errno, error.strerror, error.filename), []
    finally:
        posix.umask(usual_mask)
    return (0, "", maker.stores_left_out), maker.stores[:_MOST_STORES]


class _MountMaker:
    def __init__(self, sandbox: int, hosts_root: str) -> None:
        self.stores_left_out: list[str] = []  # the stores that the kernel gave no overlay
        self.stores: list[int] = []  # the context of each of the others
        libc("unshare", CLONE_NEWNS)
        libc("mount", None, b"/", None, MS_REC | MS_SLAVE, None)
        self._outside, self._inside = posix.open("/proc/self/ns/mnt", posix.O_RDONLY), sandbox
        self._host = _open(hosts_root)
        # Empty folders and files of Cerco's making are cut from this. It must be mounted somewhere
        # to be cloned, and no rule can name a path in /proc.
        self._blanks, self._blanks_made = _new_file_system("tmpfs", "mode=755"), 0
        _attach(self._blanks, _open("/proc/sys"))
        self._null = posix.open("/dev/null", posix.O_PATH)
        libc("setns", sandbox, 0)
        self._root = self._old_root = _open("/")
        self._to_seal: list[str] = []
        self._own_folder, self._own_fd = "", -1  # the last one in which a mount point was made

    def perform(self, steps: list[Step]) -> None:
        # A mount that is to move can no longer be found by name once another covers it.
        moving = {
            path: (_open(path), _open(path.rpartition("/")[0] or "/"))
            for operation, path, *_ in steps
            if operation == "move"
        }
        try:
            for first in range(0, len(steps), _BATCH):
                batch = steps[first : first + _BATCH]
                libc("setns", self._outside, 0)
                trees = [_naming(step[1], self._make, step) for step in batch]
                libc("setns", self._inside, 0)
                for step, tree in zip(batch, trees, strict=True):
                    if tree is not None:
                        _naming(step[1], self._put, step, tree, moving.get(step[1]))
        finally:  # a sandbox may go on after a source was replaced under a step
            libc("setns", self._inside, 0)
            for path in self._to_seal:
                _set(fd := self._find(path), _SEAL)
                posix.close(fd)
        if steps[0][1] == "/":
            # The kernel moves the processes whose root is the caller's, which the init's is.
            posix.fchdir(self._old_root)
            posix.chroot(".")
            posix.fchdir(self._root)
            libc("syscall", kernel.pivot_root_number(), b".", b".")
            libc("umount2", b".", MNT_DETACH)

    def _make(self, step: Step) -> int | None:
        """Outside: a mount that is attached nowhere yet, or None if the step is to be left out."""
        operation, path, details, is_folder, identity, _ = step
        if operation in _ATTRIBUTES:
            try:
                source = self._on_host(details[0])
            except OSError as error:
                if _is_harmless(error, step):
                    return None
                raise
            if operation != "cover":
                _check(source, identity)
            tree = _clone(source, _ATTRIBUTES[operation])
            posix.close(source)
            return tree
        if operation == "text":
            return self._blank(details[0])
        if operation == "whiteouts":
            return self._with_whiteouts(path, details)
        if operation == "layer":
            return self._layer(details, identity)
        if operation == "tmpfs":
            tree = _new_file_system("tmpfs", f"mode={1777 if path in _SHARED else 755}", *details)
            _give_to_root_if_shared(tree, ".")
            return tree
        if operation in ("overlay", "store"):
            try:
                fds = [self._on_host(each) for each in details]
                return _new_overlay(fds, identity, self.stores if operation == "store" else None)
            except OSError:
                if operation == "overlay":
                    raise
                self.stores_left_out.append(path)
                return None
        if operation in ("blank", "hide", "move"):
            return self._blank(None) if is_folder else _clone(self._null, _READ_ONLY)
        return _NO_TREE

    def _with_whiteouts(self, path: str, names: tuple[str, ...]) -> int:
        top = self._new_memory_layer([f"-\0{name}" for name in names])
        layers = f"lowerdir=/proc/self/fd/{top}:/proc/self/fd/{self._on_host(path)}"
        return _new_file_system("overlay", layers, "userxattr")

    def _layer(self, details: tuple[str, ...], identity: tuple[int, int] | None) -> int:
        work, upper, source, *in_memory = details
        fds = [self._on_host(work), self._on_host(upper)]
        fds += [self._new_memory_layer(in_memory)] if in_memory else []
        return _new_overlay([*fds, self._on_host(source)] if source else fds, identity)

    def _new_memory_layer(self, entries: list[str]) -> int:
        """A layer in memory. Each entry ends with NUL and a path, and starts with "d" and a mode
        for a folder, "f" and a text for a file, or "-" to take the name away."""
        self._blanks_made += 1
        top = _ensure(self._blanks, str(self._blanks_made), S_IFDIR)
        for entry in entries:
            kind, (detail, _, path) = entry[0], entry[1:].rpartition("\0")
            steps = path.split("/")
            for count in range(1, len(steps) + (kind == "d")):
                if not posix.access(folder := "/".join(steps[:count]), posix.F_OK, dir_fd=top):
                    posix.mkdir(folder, 0o755, dir_fd=top)
            if kind == "d":
                posix.chmod(path, int(detail, 8), dir_fd=top)
                _give_to_root_if_shared(top, path)
            elif kind == "f":
                mode = 0o755 if detail.startswith("#!") else 0o644
                fd = posix.open(path, posix.O_WRONLY | posix.O_CREAT, mode, dir_fd=top)
                posix.write(fd, _encoded(detail))
                posix.close(fd)
            else:
                posix.mknod(path, S_IFCHR, 0, dir_fd=top)  # numbered 0:0, which is a whiteout
        return top

    def _on_host(self, path: str) -> int:
        return _open(path[1:] or ".", self._host)

    def _blank(self, text: str | None) -> int:
        """A read-only file with this text, or an empty folder that is yet to be sealed."""
        self._blanks_made += 1
        name = str(self._blanks_made)
        if text is None:
            posix.mkdir(name, 0o755, dir_fd=self._blanks)
            fd = posix.open(name, _PATH_ONLY, dir_fd=self._blanks)
        else:
            mode = 0o555 if text.startswith("#!") else 0o444
            fd = posix.open(name, posix.O_WRONLY | posix.O_CREAT, mode, dir_fd=self._blanks)
            posix.write(fd, _encoded(text))
        tree = _clone(fd, _READ_ONLY)
        posix.close(fd)
        return tree

    def _put(self, step: Step, tree: int, moving: tuple[int, int] | None) -> None:
        """Inside: attach `tree`, or do what needs none."""
        operation, path = step[:2]
        if operation in ("unprotect", "detach"):
            self._unmount(path, only_read_only=operation == "unprotect")
            return
        if operation == "remove":
            self._remove(step)
            return
        try:
            target = self._mount_point(step)
        except OSError as error:
            if not _is_harmless(error, step) or operation in ("move", "carry"):
                raise
        else:
            if operation == "move" and moving:
                # A process may still stand in the mount that is now covered. It must not find
                # the host's files where this one was.
                _attach(moving[0], target)
                _attach(tree, posix.open(path.rpartition("/")[2], _PATH_ONLY, dir_fd=moving[1]))
            elif operation == "carry":
                tree = _clone(_open(path[1:], self._old_root), _ATTRIBUTES["device"])
                _attach(tree, target)
            elif operation == "seal":
                self._to_seal.append(path)
            elif operation == "freeze":
                tree = _clone(target, _READ_ONLY)
                _attach(tree, target)
            elif operation != "link":
                _attach(tree, target)
            posix.close(target)
            if operation in ("freeze", "hide"):
                self._pin_above(path)
        if path == "/" and operation != "seal":
            self._root = tree
        elif tree != _NO_TREE:
            posix.close(tree)

    def _unmount(self, path: str, *, only_read_only: bool) -> None:
        folder, _, name = path.rpartition("/")
        try:
            posix.fchdir(above := self._find(folder))
            posix.close(above)
            while not only_read_only or posix.statvfs(name).f_flag & posix.ST_RDONLY:
                libc("umount2", _encoded(name), MNT_DETACH | UMOUNT_NOFOLLOW)
        except OSError:
            return  # no mount is left there

    def _remove(self, step: Step) -> None:
        _, path, _, is_folder, _, own_folder = step
        self._open_own_folder(own_folder)
        remove = posix.rmdir if is_folder else posix.unlink
        try:
            remove(path[len(own_folder) :].lstrip("/"), dir_fd=self._own_fd)
        except OSError:
            return  # it is gone already, and no command can have put anything in its way

    def _find(self, path: str) -> int:
        return _open(path[1:] or ".", self._root)

    def _mount_point(self, step: Step) -> int:
        operation, path, details, is_folder, identity, own_folder = step
        if not own_folder:
            target = self._find(path)
            if operation != "cover":
                _check(target, None if operation in ("overlay", "store", "layer") else identity)
            return target
        if self._own_folder != own_folder:
            self._open_own_folder(own_folder)
        *between, name = path[len(own_folder) :].lstrip("/").split("/")
        folder = posix.dup(self._own_fd)
        try:
            for each in between:
                above, folder = folder, _ensure(folder, each, S_IFDIR)
                posix.close(above)
            if operation == "link":
                return _ensure_live(folder, name, S_IFLNK, details[0])
            return _ensure_live(folder, name, S_IFDIR if is_folder else S_IFREG)
        finally:
            posix.close(folder)

    def _open_own_folder(self, path: str) -> None:
        """Make it writable until all the steps are done."""
        if self._own_folder:
            posix.close(self._own_fd)
        self._own_folder, self._own_fd = path, self._find(path)
        if posix.fstatvfs(self._own_fd).f_flag & posix.ST_RDONLY:
            _set(self._own_fd, _UNSEAL)
            self._to_seal.append(path)

    def _pin_above(self, path: str) -> None:
        """Deepest first, so that a process already inside a folder sees the new mounts too."""
        status = bytearray(256)
        while path := path.rpartition("/")[0]:
            folder = self._find(path)
            libc("statx", folder, b"", AT_EMPTY_PATH, 0, status)
            is_mounted = int.from_bytes(status[8:16], "little") & STATX_ATTR_MOUNT_ROOT
            if not is_mounted:
                _attach(pin := _clone(folder, _ATTRIBUTES["write"]), folder)
                posix.close(pin)
            posix.close(folder)
            if is_mounted:
                return


def _naming(path: str, work, *arguments: object) -> int | None:  # type: ignore[no-untyped-def, unused-ignore]
    """Call `work`, and name the path in its error. (`typing` is too slow to import here.)"""
    try:
        result: int | None = work(*arguments)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    return result


def _give_to_root_if_shared(folder: int, path: str) -> None:
    """The owner of a sticky folder can remove other users' files from it."""
    if posix.stat(path, dir_fd=folder).st_mode & S_ISVTX:
        try:
            posix.chown(path, 0, 0, dir_fd=folder)
        except OSError:
            return  # most sandboxes have one user, and no root


def _is_harmless(error: OSError, step: Step) -> bool:
    """Whether leaving the step out can only show less than was planned."""
    operation, _, _, _, identity, _ = step
    if error.errno == errno.EACCES:
        return (
            operation != "write"
        )  # the sandbox has fewer rights still, and cannot get there either
    return error.errno == errno.ENOENT and identity is None and operation != "write"


def _check(fd: int, identity: tuple[int, int] | None) -> None:
    status = posix.fstat(fd)
    if status.st_mode & S_IFMT == S_IFLNK or identity not in (None, (status.st_dev, status.st_ino)):
        raise OSError(errno.ESTALE, "it is not the file that was planned")


def _ensure_live(folder: int, name: str, kind: int, target: str = "") -> int:
    """Nothing can be mounted on a file that the host has deleted, nor a file on a folder. So the
    mount of such a one goes first."""
    while True:
        try:
            if posix.fstat(fd := _ensure(folder, name, kind, target)).st_nlink:
                return fd
            posix.close(fd)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
        posix.fchdir(folder)
        libc("umount2", _encoded(name), MNT_DETACH | UMOUNT_NOFOLLOW)


def _ensure(folder: int, name: str, kind: int, target: str = "") -> int:
    """Open an entry of this kind, making it if need be. What stands in its way is put aside."""
    try:
        fd = posix.open(name, _PATH_ONLY, dir_fd=folder)
    except FileNotFoundError:
        pass
    else:
        found = posix.fstat(fd).st_mode & S_IFMT
        if found == S_IFLNK:
            if kind == S_IFLNK and posix.readlink(name, dir_fd=folder) == target:
                return fd
            posix.unlink(name, dir_fd=folder)
        elif kind != S_IFLNK and (found == S_IFDIR) == (kind == S_IFDIR):
            return fd
        elif found == S_IFREG and not posix.fstat(fd).st_size:
            posix.unlink(name, dir_fd=folder)  # an earlier mount point, as is an empty folder
        elif found != S_IFDIR or not _removes_if_empty(folder, name):
            aside = f"{name[:100]}.moved-{posix.urandom(3).hex()}"
            posix.rename(name, aside, src_dir_fd=folder, dst_dir_fd=folder)
        posix.close(fd)
    try:
        if kind == S_IFDIR:
            posix.mkdir(name, 0o755, dir_fd=folder)
        elif kind == S_IFLNK:
            posix.symlink(target, name, dir_fd=folder)
        else:
            posix.mknod(name, S_IFREG | 0o644, dir_fd=folder)
    except FileExistsError:
        pass  # another sandbox with the same home is starting too
    return posix.open(name, _PATH_ONLY, dir_fd=folder)


def _removes_if_empty(folder: int, name: str) -> bool:
    try:
        posix.rmdir(name, dir_fd=folder)
    except OSError:
        return False
    return True


def _open(path: str, folder: int = AT_FDCWD) -> int:
    return kernel.openat2(folder, _encoded(path), _PATH_ONLY, kernel.RESOLVE_NO_SYMLINKS)


def _clone(fd: int, attributes: bytes) -> int:
    flags = OPEN_TREE_CLONE | AT_EMPTY_PATH | AT_RECURSIVE
    tree = libc("syscall", kernel.SYS_OPEN_TREE, fd, b"", flags)
    _set(tree, attributes, AT_RECURSIVE)
    return tree


def _set(fd: int, attributes: bytes, flags: int = 0) -> None:
    flags |= AT_EMPTY_PATH
    libc("syscall", kernel.SYS_MOUNT_SETATTR, fd, b"", flags, attributes, len(attributes))


def _attach(tree: int, target: int) -> None:
    libc("syscall", kernel.SYS_MOVE_MOUNT, tree, b"", target, b"", MOVE_MOUNT_EMPTY_PATHS)


def _new_file_system(kind: str, *options: str, contexts: list[int] | None = None) -> int:
    context = libc("syscall", kernel.SYS_FSOPEN, kind.encode(), 0)
    try:
        for option in (f"source={kind}", *options):
            key, _, value = option.encode().partition(b"=")
            command = FSCONFIG_SET_STRING if value else FSCONFIG_SET_FLAG
            libc("syscall", kernel.SYS_FSCONFIG, context, command, key, value or None, 0)
        libc("syscall", kernel.SYS_FSCONFIG, context, FSCONFIG_CMD_CREATE, None, None, 0)
        tree = libc("syscall", kernel.SYS_FSMOUNT, context, 0, _PLAIN)
        if contexts is not None:
            contexts.append(posix.dup(context))
        return tree
    finally:
        posix.close(context)


def _new_overlay(
    fds: list[int], identity: tuple[int, int] | None, contexts: list[int] | None = None
) -> int:
    """`fds` are the work folder, and then each layer from the top down.

    Without `volatile`, unmounting it would wait for every unwritten byte on the same disk.
    """
    try:
        _check(fds[-1], identity)
        posix.chdir("/proc/self/fd")  # since an option can have only 255 bytes
        work, upper, *lower = map(str, fds)
        folders = (f"workdir={work}", f"upperdir={upper}", f"lowerdir={':'.join(lower)}")
        return _new_file_system("overlay", *folders, "userxattr", "volatile", contexts=contexts)
    finally:
        for fd in fds:
            posix.close(fd)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
