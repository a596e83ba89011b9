"""ACLs and extended attributes, as one string of bytes for each path. Only Linux has any here."""

import contextlib
import errno
import os
import stat
import struct
import sys
from collections.abc import Iterator

_ACCESS_ACL = "system.posix_acl_access"
_RECORDED = ("user.", "system.posix_acl_", "security.capability")
_OF_OVERLAYS = "user.overlay."
_LENGTHS = struct.Struct("<HI")  # of the name and of the value, which follow
_UNSUPPORTED = (errno.EOPNOTSUPP, errno.ENOSYS)

# From linux/posix_acl.h and linux/posix_acl_xattr.h.
_ACL_HEADER = 4
_ACL_ENTRY = struct.Struct("<HHI")
ACL_USER_OBJ, ACL_MASK, ACL_OTHER = 0x01, 0x10, 0x20
_SET_BY_THE_MODE = {ACL_USER_OBJ: 7, ACL_MASK: 0, ACL_OTHER: 0}

# A descriptor, or a path whose last part is not followed.
Target = int | bytes


def in_folder(folder: int, name: bytes) -> Target:
    """Names something that cannot be opened, such as a socket, by way of its folder."""
    return b"/proc/self/fd/%d/%b" % (folder, name)


def read(target: Target) -> bytes:
    """Raises PermissionError if it has attributes that its mode keeps from being read."""
    packed = b""
    if sys.platform == "linux":
        for name in sorted(_names(target)):
            try:
                value = os.getxattr(target, name, follow_symlinks=isinstance(target, int))
            except OSError as error:
                if error.errno != errno.ENODATA:
                    raise
                continue
            value = _without_the_mode(value) if name == _ACCESS_ACL else value
            packed += _LENGTHS.pack(len(os.fsencode(name)), len(value)) + os.fsencode(name) + value
    return packed


def write(target: Target, packed: bytes) -> int:
    """Gives it exactly these. Returns the bits to leave out of the mode that the caller then sets.

    With an ACL, the group's bits are the most that any entry may grant. Were the ACL lost, the
    same bits would grant that much to the whole group.
    """
    if sys.platform != "linux":
        return 0
    wanted = dict(_unpack(packed))
    follows = isinstance(target, int)
    unsafe = 0
    # A new file inherits its folder's default ACL, which the recorded one may not have had.
    for name in set(_names(target)).difference(wanted):
        with contextlib.suppress(PermissionError):
            os.removexattr(target, name, follow_symlinks=follows)
    for name, value in wanted.items():
        try:
            os.setxattr(target, name, value, follow_symlinks=follows)
        except OSError as error:
            if error.errno not in (*_UNSUPPORTED, errno.EPERM, errno.EINVAL):
                raise
            if name == _ACCESS_ACL:
                unsafe = 0o077
    return unsafe


def _names(target: Target) -> list[str]:
    if sys.platform != "linux":
        return []
    try:
        names = os.listxattr(target, follow_symlinks=isinstance(target, int))
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.ENOENT):
            raise
        return []
    return [n for n in names if n.startswith(_RECORDED) and not n.startswith(_OF_OVERLAYS)]


def _without_the_mode(acl: bytes) -> bytes:
    """Three entries repeat the mode, which is recorded apart, and lent while a path is read."""
    entries = (
        _ACL_ENTRY.pack(tag, _SET_BY_THE_MODE.get(tag, rights), who)
        for tag, rights, who in _ACL_ENTRY.iter_unpack(acl[_ACL_HEADER:])
    )
    return acl[:_ACL_HEADER] + b"".join(entries)


def _unpack(packed: bytes) -> Iterator[tuple[str, bytes]]:
    at = 0
    while at < len(packed):
        name_length, value_length = _LENGTHS.unpack_from(packed, at)
        split = at + _LENGTHS.size + name_length
        yield os.fsdecode(packed[at + _LENGTHS.size : split]), packed[split : split + value_length]
        at = split + value_length


def make_like(real: str, copy: str) -> None:
    """An overlay shows a folder with the mode, group and attributes of its topmost layer's copy."""
    status = os.stat(real)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.chown(copy, -1, status.st_gid)
        write(os.fsencode(copy), read(os.fsencode(real)))
    os.chmod(copy, stat.S_IMODE(status.st_mode))
