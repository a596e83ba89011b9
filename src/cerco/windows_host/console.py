"""The console, which shows escape sequences as text until it is asked to obey them."""

import ctypes
import msvcrt
import sys

from cerco.windows_host.nt import kernel32

if sys.platform != "win32":
    raise ImportError("this module needs Windows")

_ENABLE_VIRTUAL_TERMINAL_PROCESSING = 0x4


def mode_of(fd: int) -> int | None:
    """None unless it is a console."""
    handle, mode = ctypes.c_void_p(msvcrt.get_osfhandle(fd)), ctypes.c_ulong()
    return mode.value if kernel32.GetConsoleMode(handle, ctypes.byref(mode)) else None


def allow_colours() -> None:
    for fd in (1, 2):
        if (mode := mode_of(fd)) is not None:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(fd))
            kernel32.SetConsoleMode(handle, mode | _ENABLE_VIRTUAL_TERMINAL_PROCESSING)
