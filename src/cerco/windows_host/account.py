"""What the system itself says of the user and its own folders. A variable could say anything."""

import ctypes
import sys
from ctypes import byref, wintypes

from cerco.windows_host import winpaths
from cerco.windows_host.nt import failure, kernel32

if sys.platform != "win32":
    raise ImportError("this module needs Windows")

advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)

_TOKEN_QUERY = 0x8
_THIS_PROCESS = wintypes.HANDLE(-1)
_LONGEST = 1024


def user_name() -> str:
    name, size = ctypes.create_unicode_buffer(_LONGEST), wintypes.DWORD(_LONGEST)
    return name.value if advapi32.GetUserNameW(name, byref(size)) else "unknown"


def profile_folder() -> str | None:
    token = wintypes.HANDLE()
    if not advapi32.OpenProcessToken(_THIS_PROCESS, _TOKEN_QUERY, byref(token)):
        return None
    path, size = ctypes.create_unicode_buffer(_LONGEST), wintypes.DWORD(_LONGEST)
    is_found = ctypes.WinDLL("userenv").GetUserProfileDirectoryW(token, path, byref(size))
    kernel32.CloseHandle(token)
    return winpaths.internal(path.value) if is_found else None


def windows_folder() -> str:
    path = ctypes.create_unicode_buffer(_LONGEST)
    if not kernel32.GetSystemWindowsDirectoryW(path, _LONGEST):
        raise failure()
    return winpaths.internal(path.value)


def system_drive() -> str:
    return winpaths.root_of(windows_folder())
