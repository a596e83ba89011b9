"""File handles. Only the NT calls can open a name beneath a folder's handle, as `openat` does.

The names are those of winternl.h, ntifs.h and winnt.h.
"""

import ctypes
import errno
import os
import struct
import sys
from ctypes import byref, c_void_p, sizeof, wintypes
from typing import NamedTuple

if sys.platform != "win32":
    raise ImportError("this module needs Windows")

FILE_LIST_DIRECTORY = 0x1
FILE_WRITE_DATA = 0x2
FILE_READ_ATTRIBUTES = 0x80
FILE_WRITE_ATTRIBUTES = 0x100
DELETE = 0x10000
SYNCHRONIZE = 0x100000
FILE_GENERIC_READ = 0x120089
FILE_GENERIC_WRITE = 0x120116

FILE_OPEN, FILE_CREATE, FILE_OPEN_IF = 1, 2, 3
FILE_DIRECTORY_FILE = 0x1
FILE_SYNCHRONOUS_IO_NONALERT = 0x20
FILE_NON_DIRECTORY_FILE = 0x40
FILE_OPEN_REPARSE_POINT = 0x200000

FILE_ATTRIBUTE_READONLY = 0x1
FILE_ATTRIBUTE_DIRECTORY = 0x10
FILE_ATTRIBUTE_NORMAL = 0x80
FILE_ATTRIBUTE_REPARSE_POINT = 0x400

FSCTL_SET_REPARSE_POINT = 0x900A4
FSCTL_GET_REPARSE_POINT = 0x900A8

_SHARE_ALL = 0x7  # reading, writing and deleting, so that an open file holds nobody up
_OBJ_CASE_INSENSITIVE = 0x40
_FILE_BASIC_INFORMATION, _FILE_ATTRIBUTE_TAG_INFORMATION = 4, 35
_FILE_BOTH_DIRECTORY_INFORMATION = 3
_FILE_RENAME_INFORMATION, _FILE_RENAME_INFORMATION_EX = 10, 65
_FILE_DISPOSITION_INFORMATION, _FILE_DISPOSITION_INFORMATION_EX = 13, 64
_REPLACE_AS_POSIX = 0x43  # REPLACE_IF_EXISTS, POSIX_SEMANTICS, IGNORE_READONLY_ATTRIBUTE
_DELETE_AS_POSIX = 0x13  # DELETE, POSIX_SEMANTICS, IGNORE_READONLY_ATTRIBUTE

_STATUS_NO_MORE_FILES, _STATUS_NO_SUCH_FILE = 0x80000006, 0xC000000F
# NOT_IMPLEMENTED, INVALID_INFO_CLASS, INVALID_PARAMETER and NOT_SUPPORTED: FAT, say, or a share.
_UNSUPPORTED = (0xC0000002, 0xC0000003, 0xC000000D, 0xC00000BB)
_ERRNO_OF = {0xC00000BA: errno.EISDIR, 0xC0000103: errno.ENOTDIR}

_BASIC = struct.Struct("<qqqqI4x")  # created, read, written, changed; attributes
_BY_HANDLE = struct.Struct("<I24xIIIIII")  # attributes, volume, size, links, index
_RENAME = struct.Struct("@IPI")
_NAME_LENGTH_AT, _NAME_AT = 60, 94  # in FILE_BOTH_DIR_INFORMATION
_UNIX_EPOCH = 116_444_736_000_000_000  # in ticks of 100 ns

kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_ntdll = ctypes.WinDLL("ntdll")


class _UnicodeString(ctypes.Structure):
    _fields_ = (
        ("Length", wintypes.USHORT),
        ("MaximumLength", wintypes.USHORT),
        ("Buffer", ctypes.c_char_p),
    )


class _ObjectAttributes(ctypes.Structure):
    _fields_ = (
        ("Length", wintypes.ULONG),
        ("RootDirectory", wintypes.HANDLE),
        ("ObjectName", ctypes.POINTER(_UnicodeString)),
        ("Attributes", wintypes.ULONG),
        ("SecurityDescriptor", c_void_p),
        ("SecurityQualityOfService", c_void_p),
    )


_IoStatusBlock = c_void_p * 2


class FileInformation(NamedTuple):
    attributes: int
    tag: int  # of a reparse point
    volume: int
    number: int
    links: int
    size: int
    written: int  # in nanoseconds since 1970
    changed: int


def _check(status: int) -> None:
    if (code := _ERRNO_OF.get(status & 0xFFFFFFFF)) is not None:
        raise OSError(code, os.strerror(code))
    if status & 0x80000000:
        raise failure(_ntdll.RtlNtStatusToDosError(status))


def failure(code: int | None = None) -> OSError:
    """Of this Win32 code, or of the last call to `kernel32`."""
    code = ctypes.get_last_error() if code is None else code
    return ctypes.WinError(code, ctypes.FormatError(code).rstrip(". \r\n"))


def _wide(name: str) -> bytes:
    wide = name.encode("utf-16-le", "surrogatepass")
    if len(wide) > 0xFFFE:
        raise OSError(errno.ENAMETOOLONG, "File name too long")
    return wide


def create(root: int | None, name: str, access: int, disposition: int, options: int) -> int:
    """A handle that no child inherits. With a `root`, an empty name opens that again."""
    wide, handle = _wide(name), wintypes.HANDLE()
    text = _UnicodeString(len(wide), len(wide), wide)
    attributes = _ObjectAttributes(
        sizeof(_ObjectAttributes), root, ctypes.pointer(text), _OBJ_CASE_INSENSITIVE
    )
    status = _ntdll.NtCreateFile(
        byref(handle),
        access | SYNCHRONIZE | FILE_READ_ATTRIBUTES,
        byref(attributes),
        _IoStatusBlock(),
        None,
        FILE_ATTRIBUTE_NORMAL,
        _SHARE_ALL,
        disposition,
        options | FILE_SYNCHRONOUS_IO_NONALERT,
        None,
        0,
    )
    _check(status)
    return handle.value or 0


def close(handle: int) -> None:
    kernel32.CloseHandle(c_void_p(handle))


def _query(handle: int, kind: int, size: int) -> bytes:
    data = ctypes.create_string_buffer(size)
    _check(_ntdll.NtQueryInformationFile(c_void_p(handle), _IoStatusBlock(), data, size, kind))
    return data.raw


def _set(handle: int, kind: int, data: bytes) -> int:
    aligned = ctypes.create_string_buffer(data, len(data) + 8)
    size = len(data)
    return int(_ntdll.NtSetInformationFile(c_void_p(handle), _IoStatusBlock(), aligned, size, kind))


def information_of(handle: int) -> FileInformation:
    data = ctypes.create_string_buffer(_BY_HANDLE.size)
    if not kernel32.GetFileInformationByHandle(c_void_p(handle), data):
        raise failure()
    attributes, volume, size_high, size_low, links, high, low = _BY_HANDLE.unpack(data.raw)
    times = _BASIC.unpack(_query(handle, _FILE_BASIC_INFORMATION, _BASIC.size))[2:4]
    written, changed = ((ticks - _UNIX_EPOCH) * 100 for ticks in times)
    tag = 0
    if attributes & FILE_ATTRIBUTE_REPARSE_POINT:
        tag = int.from_bytes(_query(handle, _FILE_ATTRIBUTE_TAG_INFORMATION, 8)[4:], "little")
    size = size_high << 32 | size_low
    return FileInformation(attributes, tag, volume, high << 32 | low, links, size, written, changed)


def set_written(handle: int, nanoseconds: int) -> None:
    ticks = max(1, nanoseconds // 100 + _UNIX_EPOCH)  # 0 and below are commands, not times
    _check(_set(handle, _FILE_BASIC_INFORMATION, _BASIC.pack(0, ticks, ticks, 0, 0)))


def set_read_only(handle: int, is_read_only: bool) -> None:
    now = information_of(handle).attributes
    wanted = now & ~FILE_ATTRIBUTE_READONLY | is_read_only
    if wanted != now:
        data = _BASIC.pack(0, 0, 0, 0, wanted or FILE_ATTRIBUTE_NORMAL)
        _check(_set(handle, _FILE_BASIC_INFORMATION, data))


def rename(handle: int, root: int | None, name: str, *, replaces: bool) -> None:
    def attempt(kind: int, flags: int) -> int:
        return _set(handle, kind, _RENAME.pack(flags, root or 0, len(wide)) + wide + bytes(4))

    wide = _wide(name)
    status = attempt(_FILE_RENAME_INFORMATION_EX, _REPLACE_AS_POSIX if replaces else 0)
    if status & 0xFFFFFFFF in _UNSUPPORTED:
        status = attempt(_FILE_RENAME_INFORMATION, replaces)
    _check(status)


def delete(handle: int) -> bool:
    """Free the name at once, even of an open or read-only file. False if the disk cannot."""
    status = _set(handle, _FILE_DISPOSITION_INFORMATION_EX, struct.pack("<I", _DELETE_AS_POSIX))
    if status & 0xFFFFFFFF in _UNSUPPORTED:
        return False
    _check(status)
    return True


def delete_when_closed(handle: int) -> None:
    _check(_set(handle, _FILE_DISPOSITION_INFORMATION, b"\1"))


def names_in(handle: int, only: str | None = None) -> list[str]:
    """Of a folder that was just opened. `only` may be in any case, or a short name."""
    data, names = ctypes.create_string_buffer(1 << 16), list[str]()
    wide = _wide(only or "")
    mask = byref(_UnicodeString(len(wide), len(wide), wide)) if only else None
    while True:
        status = _ntdll.NtQueryDirectoryFile(
            c_void_p(handle),
            *(None, None, None),
            _IoStatusBlock(),
            *(data, len(data), _FILE_BOTH_DIRECTORY_INFORMATION),
            *(False, mask, False),
        )
        if status & 0xFFFFFFFF in (_STATUS_NO_MORE_FILES, _STATUS_NO_SUCH_FILE):
            return [name for name in names if name not in (".", "..")]
        _check(status)
        raw, at, step = data.raw, 0, 1
        while step:
            (step,) = struct.unpack_from("<I", raw, at)
            (length,) = struct.unpack_from("<I", raw, at + _NAME_LENGTH_AT)
            name = raw[at + _NAME_AT : at + _NAME_AT + length]
            names.append(name.decode("utf-16-le", "surrogatepass"))
            at += step


def control(handle: int, code: int, given: bytes = b"", room: int = 0) -> bytes:
    answer, size = ctypes.create_string_buffer(room) if room else None, wintypes.DWORD()
    if not kernel32.DeviceIoControl(
        c_void_p(handle), code, given or None, len(given), answer, room, byref(size), None
    ):
        raise failure()
    return answer.raw[: size.value] if answer else b""


def final_path(handle: int) -> str:
    path = ctypes.create_unicode_buffer(1 << 15)
    if not kernel32.GetFinalPathNameByHandleW(c_void_p(handle), path, len(path), 0):
        raise failure()
    return path.value


def cancel_waits(handle: int) -> None:
    """Wake the threads of this process that are blocked on a pipe, a console or a socket."""
    kernel32.CancelIoEx(c_void_p(handle), None)
