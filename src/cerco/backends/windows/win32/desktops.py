"""Desktops that nobody sees, so that a command cannot read or drive the person's windows."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cerco.backends.windows.win32 import constants as c
from cerco.backends.windows.win32 import structures as s
from cerco.backends.windows.win32.calls import call

# Neither hooks, nor recording input, nor switching to it.
_USE = (
    c.DESKTOP_READOBJECTS
    | c.DESKTOP_WRITEOBJECTS
    | c.DESKTOP_CREATEWINDOW
    | c.DESKTOP_CREATEMENU
    | c.DESKTOP_ENUMERATE
    | c.READ_CONTROL
)
_LOW_INTEGRITY = "S:(ML;;NW;;;LW)"


@contextmanager
def _open_to(sids: Sequence[str], mask: int, label: str = "") -> Iterator[Any]:
    text = "D:P(A;;GA;;;SY)" + "".join(f"(A;;{mask:#x};;;{sid})" for sid in sids) + label
    descriptor = ctypes.c_void_p()
    call(
        "ConvertStringSecurityDescriptorToSecurityDescriptorW",
        text,
        1,
        ctypes.byref(descriptor),
        None,
    )
    try:
        size = ctypes.sizeof(s.SECURITY_ATTRIBUTES)
        yield ctypes.byref(s.SECURITY_ATTRIBUTES(size, descriptor, False))
    finally:
        call("LocalFree", descriptor)


def enter_new_station(sids: Sequence[str]) -> None:
    """It has a clipboard of its own. Only an administrator may name one."""
    access = c.WINSTA_ALL_ACCESS & ~c.WINSTA_EXITWINDOWS | c.READ_CONTROL
    with _open_to(sids, access) as security:
        call("SetProcessWindowStation", call("CreateWindowStationW", None, 0, access, security))


class HiddenDesktop:
    def __init__(self, sids: Sequence[str], *, is_low: bool = False) -> None:
        name, station = f"cerco-{os.urandom(8).hex()}", ctypes.create_unicode_buffer(256)
        current = call("GetProcessWindowStation")
        call(
            "GetUserObjectInformationW", current, c.UOI_NAME, station, ctypes.sizeof(station), None
        )
        with _open_to(sids, _USE, _LOW_INTEGRITY if is_low else "") as security:
            self._handle = call("CreateDesktopW", name, None, None, 0, _USE, security)
        self.name = f"{station.value}\\{name}"

    def close(self) -> None:
        call("CloseDesktop", self._handle)
