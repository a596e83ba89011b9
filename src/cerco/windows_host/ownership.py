"""Reading who owns a file, and who may change it."""

import ctypes
import stat
import sys
from ctypes import byref, c_void_p

from cerco.windows_host import handles, nt, sddl
from cerco.windows_host.account import advapi32
from cerco.windows_host.aliases import is_above_shares

if sys.platform != "win32":
    raise ImportError("this module needs Windows")

_READ_CONTROL = 0x20000
_SE_FILE_OBJECT = _SDDL_REVISION_1 = 1
_OWNER_AND_DACL = 0x1 | 0x4


def flaw_of(path: str) -> str | None:
    """Why somebody other than an administrator could change it, if they could."""
    if is_above_shares(path):
        return None
    descriptor, text = c_void_p(), ctypes.c_wchar_p()
    with handles.opened(path, None, _READ_CONTROL) as handle:
        is_folder = stat.S_ISDIR(handles.mode_of(nt.information_of(handle)))
        if code := advapi32.GetSecurityInfo(
            c_void_p(handle), _SE_FILE_OBJECT, _OWNER_AND_DACL, *[None] * 4, byref(descriptor)
        ):
            raise nt.failure(code)
    try:
        if not advapi32.ConvertSecurityDescriptorToStringSecurityDescriptorW(
            descriptor, _SDDL_REVISION_1, _OWNER_AND_DACL, byref(text), None
        ):
            raise nt.failure()
        return sddl.flaw_in(text.value or "", is_folder=is_folder)
    finally:
        nt.kernel32.LocalFree(text)
        nt.kernel32.LocalFree(descriptor)
