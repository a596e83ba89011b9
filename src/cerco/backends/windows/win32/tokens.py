"""This process's token, and write-restricted copies of it."""

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from cerco.backends.windows import acl
from cerco.backends.windows.entries import EVERYONE
from cerco.backends.windows.win32 import constants as c
from cerco.backends.windows.win32 import structures as s
from cerco.backends.windows.win32.calls import (
    THIS_PROCESS,
    buffer_of,
    call,
    closing,
    sized,
    with_size,
)

SYSTEM = "S-1-5-18"


def _own(access: int = c.TOKEN_QUERY) -> AbstractContextManager[int]:
    token = ctypes.c_void_p()
    call("OpenProcessToken", THIS_PROCESS, access, ctypes.byref(token))
    return closing(token.value or 0)


def sid_at(address: int) -> str:
    return acl.sid_text(ctypes.string_at(address, call("GetLengthSid", address)))


def sid_array(sids: Sequence[str], attributes: int = 0) -> Any:
    array = (s.SID_AND_ATTRIBUTES * len(sids))()
    array.kept_alive = [buffer_of(acl.sid_bytes(sid)) for sid in sids]
    for item, sid in zip(array, array.kept_alive, strict=True):
        item.Sid, item.Attributes = ctypes.addressof(sid), attributes
    return array


def user_sid() -> str:
    with _own() as token:
        user = sized("GetTokenInformation", token, c.TokenUser)
    return sid_at(s.SID_AND_ATTRIBUTES.from_buffer(user).Sid)


def is_elevated() -> bool:
    answer, size = ctypes.c_uint32(), ctypes.c_uint32()
    with _own() as token:
        call("GetTokenInformation", token, c.TokenElevation, *with_size(answer), ctypes.byref(size))
    return bool(answer.value)


def _logon_sids(token: int) -> list[str]:
    buffer = sized("GetTokenInformation", token, c.TokenGroups)
    count = s.TOKEN_GROUPS.from_buffer(buffer).GroupCount
    groups = (s.SID_AND_ATTRIBUTES * count).from_buffer(buffer, s.TOKEN_GROUPS.Groups.offset)
    mark = c.SE_GROUP_LOGON_ID
    return [sid_at(group.Sid) for group in groups if group.Attributes & mark == mark]


def write_restricted(sids: Sequence[str], owners: Sequence[str], *, keeps_logon: bool) -> int:
    """`owners` may use the pipes, processes and other objects that a command makes.

    A process started for another account gets its starter's logon SID, and with it the right to
    read the memory of that person's processes. So the dedicated account does not keep it.
    """
    access = c.TOKEN_QUERY | c.TOKEN_DUPLICATE | c.TOKEN_ASSIGN_PRIMARY | c.TOKEN_ADJUST_DEFAULT
    flags, new = c.DISABLE_MAX_PRIVILEGE | c.LUA_TOKEN | c.WRITE_RESTRICTED, ctypes.c_void_p()
    with _own(access) as token:
        logon = _logon_sids(token)
        # Without Everyone, NUL and the other ordinary devices cannot be opened.
        restricting = sid_array([*sids, EVERYONE, *(logon if keeps_logon else ())])
        disabled = sid_array([] if keeps_logon else logon)
        lists = (len(disabled), disabled, 0, None, len(restricting), restricting)
        call("CreateRestrictedToken", token, flags, *lists, ctypes.byref(new))
    dacl = buffer_of(acl.granting(c.GENERIC_ALL, SYSTEM, *owners))
    default = s.TOKEN_DEFAULT_DACL(ctypes.addressof(dacl))
    call("SetTokenInformation", new, c.TokenDefaultDacl, *with_size(default))
    return new.value or 0
