"""AppContainer profiles."""

import ctypes
from collections.abc import Sequence
from typing import Any

from cerco.backends.windows.win32 import constants as c
from cerco.backends.windows.win32 import structures as s
from cerco.backends.windows.win32.calls import call, function
from cerco.backends.windows.win32.tokens import sid_array, sid_at
from cerco.core.backend import UnavailableError


def require_containers() -> None:
    try:
        function("DeriveAppContainerSidFromAppContainerName")
    except OSError:
        fix = "Use Windows 10 or later, or another backend."
        raise UnavailableError("this system has no AppContainer", fix) from None


def create_profile(name: str) -> None:
    sid = ctypes.c_void_p()
    arguments = (name, "Cerco", "A sandbox of Cerco's", None, 0, ctypes.byref(sid))
    call("CreateAppContainerProfile", *arguments, unless=(c.ERROR_ALREADY_EXISTS,))
    if sid:
        call("FreeSid", sid)


def delete_profile(name: str) -> None:
    call("DeleteAppContainerProfile", name, unless=(c.ERROR_FILE_NOT_FOUND,))


def sid_of(name: str) -> str:
    sid = ctypes.c_void_p()
    call("DeriveAppContainerSidFromAppContainerName", name, ctypes.byref(sid))
    try:
        return sid_at(sid.value or 0)
    finally:
        call("FreeSid", sid)


def capabilities(container: str, sids: Sequence[str]) -> Any:
    own, held = sid_array([container]), sid_array(sids, c.SE_GROUP_ENABLED)
    found = s.SECURITY_CAPABILITIES(own[0].Sid, ctypes.addressof(held), len(held))
    found.kept_alive = (own, held)
    return found
