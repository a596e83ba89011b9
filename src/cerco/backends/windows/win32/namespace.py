"""The folder of a sign-in session's named events, mutexes and shared memory.

Programs reach it by their logon SID, which the dedicated account's commands do not keep. Without
an entry of their own there, nothing that names such an object could run.
"""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from cerco.backends.windows import acl
from cerco.backends.windows.entries import AccessEntry
from cerco.backends.windows.win32 import constants as c
from cerco.backends.windows.win32 import permissions
from cerco.backends.windows.win32 import structures as s
from cerco.backends.windows.win32.calls import buffer_of, call, closing

_ADD_OBJECTS = 0xF  # query, traverse, create an object, create a folder; nothing is inherited


def _entries(sids: Sequence[str]) -> list[AccessEntry]:
    return [AccessEntry("", sid, "allow", _ADD_OBJECTS, False) for sid in sids]


@contextmanager
def opened(access: int) -> Iterator[int]:
    session, handle = ctypes.c_uint32(), ctypes.c_void_p()
    call("ProcessIdToSessionId", os.getpid(), ctypes.byref(session))
    if not session.value:
        raise FileNotFoundError(0, "a service has no such folder of its own")
    path = f"\\Sessions\\{session.value}\\BaseNamedObjects"
    name = s.UNICODE_STRING(2 * len(path), 2 * len(path), path)
    where = s.OBJECT_ATTRIBUTES(ctypes.sizeof(s.OBJECT_ATTRIBUTES), None, ctypes.addressof(name))
    call("NtOpenDirectoryObject", ctypes.byref(handle), access, ctypes.byref(where))
    with closing(handle.value or 0) as folder:
        yield folder


def admits(sids: Sequence[str]) -> bool:
    with opened(c.READ_CONTROL) as folder:
        current = permissions.list_of(folder)[0]
    return current is None or {*map(acl.ace_for, _entries(sids))} <= {*acl.split(current)}


def admit(sids: Sequence[str]) -> None:
    """Until the person signs out."""
    _edit(sids, acl.with_entry)


def shut_out(sids: Sequence[str]) -> None:
    _edit(sids, acl.without_entry)


def _edit(sids: Sequence[str], change: Callable[[bytes, AccessEntry], bytes]) -> None:
    with opened(c.READ_CONTROL | c.WRITE_DAC) as folder:
        current, control = permissions.list_of(folder)
        if current is not None:
            for entry in _entries(sids):
                current = change(current, entry)
            descriptor = buffer_of(acl.descriptor_of(current, control & c.SE_DACL_PROTECTED))
            call("SetKernelObjectSecurity", folder, c.DACL_SECURITY_INFORMATION, descriptor)
