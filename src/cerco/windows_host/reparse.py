"""The data of a junction or a symbolic link: REPARSE_DATA_BUFFER, in ntifs.h."""

import struct

IO_REPARSE_TAG_MOUNT_POINT = 0xA0000003
IO_REPARSE_TAG_SYMLINK = 0xA000000C
SYMLINK_FLAG_RELATIVE = 1
MAXIMUM_REPARSE_DATA_BUFFER_SIZE = 16384

_NAME_SURROGATE = 0x20000000
_HEADER = struct.Struct("<IHH")
_NAMES = struct.Struct("<HHHH")  # offset and length, of the target and of its printed form
_NT_PREFIX = "\\??\\"


def is_link(tag: int) -> bool:
    """Other reparse points, such as OneDrive's, are a file's own content kept elsewhere."""
    return bool(tag & _NAME_SURROGATE)


def target_in(data: bytes) -> str | None:
    """The path that the kernel follows, whatever the link prints. None for other kinds of link."""
    tag = _HEADER.unpack_from(data)[0]
    if tag not in (IO_REPARSE_TAG_MOUNT_POINT, IO_REPARSE_TAG_SYMLINK):
        return None
    offset, length, _, _ = _NAMES.unpack_from(data, _HEADER.size)
    start = _HEADER.size + _NAMES.size + 4 * (tag == IO_REPARSE_TAG_SYMLINK) + offset
    return data[start : start + length].decode("utf-16-le", "surrogatepass")


def link_to(target: str, tag: int) -> bytes:
    """`target` is as `target_in` gives it."""
    printed = target.replace(_NT_PREFIX + "UNC", "\\").removeprefix(_NT_PREFIX)
    real, shown = (text.encode("utf-16-le", "surrogatepass") for text in (target, printed))
    body = _NAMES.pack(0, len(real), len(real) + 2, len(shown))
    if tag == IO_REPARSE_TAG_SYMLINK:
        body += struct.pack("<I", 0 if target.startswith(_NT_PREFIX) else SYMLINK_FLAG_RELATIVE)
    body += real + bytes(2) + shown + bytes(2)
    return _HEADER.pack(tag, len(body), 0) + body
