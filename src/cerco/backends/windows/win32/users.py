"""Local accounts, and keeping a password for the user who set one up."""

import contextlib
import ctypes
import os
import sys
from typing import Any

from cerco.backends.windows import acl
from cerco.backends.windows.entries import USERS
from cerco.backends.windows.win32 import constants as c
from cerco.backends.windows.win32 import structures as s
from cerco.backends.windows.win32.calls import Win32Error, buffer_of, call

if sys.platform == "win32":
    import winreg
else:
    winreg: Any = None

_UNLISTED = r"SOFTWARE\Microsoft\Windows NT\CurrentVersion\Winlogon\SpecialAccounts\UserList"
_LONGEST = 256


def sid_of(name: str) -> str | None:
    sid, domain = ctypes.create_string_buffer(_LONGEST), ctypes.create_unicode_buffer(_LONGEST)
    size, length, use = (ctypes.byref(ctypes.c_uint32(_LONGEST)) for _ in range(3))
    outputs = (sid, size, domain, length, use)
    is_found = call("LookupAccountNameW", None, name, *outputs, unless=(c.ERROR_NONE_MAPPED,))
    return acl.sid_text(sid.raw) if is_found else None


def _name_of(sid: str) -> str:
    """The built-in groups have another name in each language."""
    name, domain = (ctypes.create_unicode_buffer(_LONGEST) for _ in range(2))
    size, length, use = (ctypes.byref(ctypes.c_uint32(_LONGEST)) for _ in range(3))
    call("LookupAccountSidW", None, buffer_of(acl.sid_bytes(sid)), name, size, domain, length, use)
    return name.value


def is_somebodys(sid: str) -> bool:
    """The SIDs that Cerco makes up name no account or group. Raises OSError if nobody can tell."""
    try:
        _name_of(sid)
    except Win32Error as error:
        if error.code == c.ERROR_NONE_MAPPED:
            return False
        raise
    return True


def create(name: str) -> tuple[str, str]:
    """Returns the account's SID and new password. If it exists already, its password is reset."""
    password = os.urandom(24).hex() + "-Aa1"  # every class that a password policy may demand
    if sid_of(name):
        call("NetUserSetInfo", None, name, 1003, ctypes.byref(s.USER_INFO_1003(password)), None)
    else:
        user = s.USER_INFO_1(name, password, usri1_priv=c.USER_PRIV_USER)
        user.usri1_comment = "Runs sandboxed commands. Remove it with: cerco setup --remove"
        user.usri1_flags = c.UF_SCRIPT | c.UF_DONT_EXPIRE_PASSWD | c.UF_PASSWD_CANT_CHANGE
        call("NetUserAdd", None, 1, ctypes.byref(user), None)
    if (sid := sid_of(name)) is None:
        raise OSError(0, "the system reported success, but has no such account")
    raw = buffer_of(acl.sid_bytes(sid))
    member = ctypes.byref(s.LOCALGROUP_MEMBERS_INFO_0(ctypes.addressof(raw)))
    group = _name_of(USERS)
    call("NetLocalGroupAddMembers", None, group, 0, member, 1, unless=(c.ERROR_MEMBER_IN_ALIAS,))
    with winreg.CreateKey(winreg.HKEY_LOCAL_MACHINE, _UNLISTED) as key:  # on the sign-in screen
        winreg.SetValueEx(key, name, 0, winreg.REG_DWORD, 0)
    return sid, password


def delete(name: str) -> None:
    if sid := sid_of(name):
        call("DeleteProfileW", sid, None, None, unless=(c.ERROR_FILE_NOT_FOUND,))
    call("NetUserDel", None, name, unless=(c.NERR_UserNotFound,))
    with (
        contextlib.suppress(FileNotFoundError),
        winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _UNLISTED, 0, winreg.KEY_SET_VALUE) as key,
    ):
        winreg.DeleteValue(key, name)


def seal(secret: str) -> bytes:
    """Only this Windows user can unseal it."""
    return _crypt("CryptProtectData", secret.encode())


def unseal(sealed: bytes) -> str:
    return _crypt("CryptUnprotectData", sealed).decode()


def _crypt(function: str, data: bytes) -> bytes:
    buffer, result = buffer_of(data), s.DATA_BLOB()
    given = ctypes.byref(s.DATA_BLOB(len(data), ctypes.addressof(buffer)))
    call(function, given, None, None, None, None, c.CRYPTPROTECT_UI_FORBIDDEN, ctypes.byref(result))
    try:
        return ctypes.string_at(result.pbData, result.cbData)
    finally:
        call("LocalFree", result.pbData)
