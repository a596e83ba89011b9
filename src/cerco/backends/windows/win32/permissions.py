"""Reading and writing a file's ACL, through a handle that no link can have redirected."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cerco.backends.windows import acl
from cerco.backends.windows.win32 import constants as c
from cerco.backends.windows.win32.calls import Win32Error, buffer_of, call, closing, sized
from cerco.windows_host import winpaths

_SHARE_ALL = c.FILE_SHARE_READ | c.FILE_SHARE_WRITE | c.FILE_SHARE_DELETE
_AS_ITSELF = c.FILE_FLAG_BACKUP_SEMANTICS | c.FILE_FLAG_OPEN_REPARSE_POINT


@contextmanager
def _opened(path: str, access: int) -> Iterator[int]:
    literal = winpaths.literal(path)
    try:
        handle = call(
            "CreateFileW", literal, access, _SHARE_ALL, None, c.OPEN_EXISTING, _AS_ITSELF, None
        )
    except Win32Error as error:
        if error.code in (c.ERROR_FILE_NOT_FOUND, c.ERROR_PATH_NOT_FOUND):
            raise FileNotFoundError(0, "it is gone") from None
        raise
    with closing(handle):
        final = ctypes.create_unicode_buffer(1 << 15)
        call("GetFinalPathNameByHandleW", handle, final, len(final), 0)
        if final.value.rstrip("\\").lower() != literal.rstrip("\\").lower():
            raise FileNotFoundError(0, "a link now leads it elsewhere")
        yield handle


def list_of(handle: int) -> tuple[bytes | None, int]:
    return acl.list_in(sized("GetKernelObjectSecurity", handle, c.DACL_SECURITY_INFORMATION).raw)


def read(path: str) -> bytes | None:
    with _opened(path, c.READ_CONTROL) as handle:
        return list_of(handle)[0]


def is_closed(path: str) -> bool:
    """Whether even this user is refused its contents."""
    try:
        with _opened(path, c.FILE_READ_DATA):
            return False
    except Win32Error as error:
        return error.code == c.ERROR_ACCESS_DENIED


def can_edit(path: str) -> bool:
    try:
        with _opened(path, c.READ_CONTROL | c.WRITE_DAC) as handle:
            return list_of(handle)[0] is not None
    except OSError:
        return False


def edit(path: str, change: Callable[[bytes | None], bytes | None], *, spreads: bool) -> None:
    """With `spreads`, Windows rewrites all beneath it, even if the list is as it was."""
    with _opened(path, c.READ_CONTROL | c.WRITE_DAC | c.FILE_READ_ATTRIBUTES) as handle:
        old, control = list_of(handle)
        if (new := change(old)) is None:
            return
        what = c.DACL_SECURITY_INFORMATION
        if spreads:
            what |= c.PROTECTED_DACL_SECURITY_INFORMATION if control & c.SE_DACL_PROTECTED else 0
            call(
                "SetSecurityInfo", handle, c.SE_FILE_OBJECT, what, None, None, buffer_of(new), None
            )
        elif new != old:
            # SetSecurityInfo would walk the whole tree for an entry that nothing inherits.
            kept = control & (c.SE_DACL_PROTECTED | c.SE_DACL_AUTO_INHERITED)
            kept |= c.SE_DACL_AUTO_INHERIT_REQ if control & c.SE_DACL_AUTO_INHERITED else 0
            call("SetKernelObjectSecurity", handle, what, buffer_of(acl.descriptor_of(new, kept)))


def local_drives() -> dict[str, bool]:
    """Maps the root of each drive that can be written to whether it keeps ACLs."""
    drives, letters = {}, call("GetLogicalDrives")
    for root in (f"{chr(65 + bit)}:\\" for bit in range(26) if letters >> bit & 1):
        if call("GetDriveTypeW", root) in (c.DRIVE_FIXED, c.DRIVE_REMOVABLE, c.DRIVE_RAMDISK):
            flags, mode = ctypes.c_uint32(), ctypes.c_uint32()
            # Or Windows would ask for a disk, in a dialog, if the drive is empty.
            call("SetThreadErrorMode", c.SEM_FAILCRITICALERRORS, ctypes.byref(mode))
            try:
                call(
                    "GetVolumeInformationW", root, None, 0, None, None, ctypes.byref(flags), None, 0
                )
            except Win32Error:
                continue  # no medium, or locked
            finally:
                call("SetThreadErrorMode", mode, None)
            if not flags.value & c.FILE_READ_ONLY_VOLUME:
                drives[winpaths.internal(root)] = bool(flags.value & c.FILE_PERSISTENT_ACLS)
    return drives
