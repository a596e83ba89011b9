"""Editing an access control list as bytes, in the layout of MS-DTYP 2.4.

Entries that are not Cerco's are never interpreted or reordered, so removal restores the list.
"""

import struct
from collections.abc import Callable

from cerco.backends.windows.entries import CHANGE, EVERYONE, SEAL, AccessEntry
from cerco.backends.windows.win32 import constants as c

_LIST = struct.Struct("<BxHH2x")  # revision, size, count
_ACE = struct.Struct("<BBHI")  # type, flags, size, mask
_DESCRIPTOR = struct.Struct("<BxH4I")  # revision, control; offsets of owner, group, SACL, DACL


def sid_bytes(sid: str) -> bytes:
    revision, authority, *parts = map(int, sid.split("-")[1:])
    head = bytes([revision, len(parts)]) + authority.to_bytes(6, "big")
    return head + struct.pack(f"<{len(parts)}I", *parts)


def sid_text(data: bytes) -> str:
    parts = struct.unpack_from(f"<{data[1]}I", data, 8)
    return "-".join(map(str, ("S", data[0], int.from_bytes(data[2:8], "big"), *parts)))


def ace_for(entry: AccessEntry) -> bytes:
    kind = c.ACCESS_ALLOWED_ACE_TYPE if entry.effect == "allow" else c.ACCESS_DENIED_ACE_TYPE
    flags = c.OBJECT_INHERIT_ACE | c.CONTAINER_INHERIT_ACE if entry.inherits else 0
    sid = sid_bytes(entry.sid)
    return _ACE.pack(kind, flags, _ACE.size + len(sid), entry.mask) + sid


def split(acl: bytes) -> list[bytes]:
    aces, at = [], _LIST.size
    for _ in range(_LIST.unpack_from(acl)[2]):
        size = _ACE.unpack_from(acl, at)[2]
        aces.append(acl[at : at + size])
        at += size
    return aces


def join(aces: list[bytes], revision: int = c.ACL_REVISION) -> bytes:
    size = _LIST.size + sum(map(len, aces))
    if size > 0xFFFF:
        raise OSError(0, "its access control list is full")
    return _LIST.pack(revision, size, len(aces)) + b"".join(aces)


def with_entry(acl: bytes, entry: AccessEntry) -> bytes:
    """Keeps the canonical order: a path's own denials, its own grants, then what it inherits."""
    aces, new = split(acl), ace_for(entry)
    if new in aces:
        return acl
    own = next((at for at, ace in enumerate(aces) if ace[1] & c.INHERITED_ACE), len(aces))
    aces.insert(0 if entry.effect == "deny" else own, new)
    return join(aces, acl[0])


def without_entry(acl: bytes, entry: AccessEntry) -> bytes:
    aces, old = split(acl), ace_for(entry)
    return join([ace for ace in aces if ace != old], acl[0]) if old in aces else acl


def without_sids(acl: bytes, is_unwanted: Callable[[bytes], bool]) -> bytes:
    """Inherited entries go too: a file that was moved has them from a folder that it has left."""
    aces, plain = split(acl), (c.ACCESS_ALLOWED_ACE_TYPE, c.ACCESS_DENIED_ACE_TYPE)
    kept = [ace for ace in aces if ace[0] not in plain or not is_unwanted(ace[_ACE.size :])]
    return acl if kept == aces else join(kept, acl[0])


def lets_everyone_write(acl: bytes) -> bool:
    """A grant after a seal does not count, as the first entry that mentions a right decides it."""
    everyone, writing = sid_bytes(EVERYONE), CHANGE | c.GENERIC_WRITE | c.GENERIC_ALL
    seal = (c.ACCESS_DENIED_ACE_TYPE, CHANGE, sid_bytes(SEAL))
    for ace in split(acl):
        (kind, _, _, mask), sid = _ACE.unpack_from(ace), ace[_ACE.size :]
        if (kind, mask, sid) == seal:
            return False
        if kind == c.ACCESS_ALLOWED_ACE_TYPE and mask & writing and sid == everyone:
            return True
    return False


def granting(mask: int, *sids: str) -> bytes:
    return join([ace_for(AccessEntry("", sid, "allow", mask, False)) for sid in sids])


def descriptor_of(acl: bytes, control: int = 0, owner: str | None = None) -> bytes:
    """A self-relative security descriptor. `owner` is its group too."""
    control |= c.SE_SELF_RELATIVE | c.SE_DACL_PRESENT
    at, sid = (_DESCRIPTOR.size + len(acl), sid_bytes(owner)) if owner else (0, b"")
    return _DESCRIPTOR.pack(1, control, at, at, 0, _DESCRIPTOR.size) + acl + sid


def list_in(descriptor: bytes) -> tuple[bytes | None, int]:
    """Its DACL and its control bits. With no DACL, everyone may do anything."""
    _, control, _, _, _, at = _DESCRIPTOR.unpack_from(descriptor)
    if not at or not control & c.SE_DACL_PRESENT:
        return None, control
    return descriptor[at : at + _LIST.unpack_from(descriptor, at)[1]], control
