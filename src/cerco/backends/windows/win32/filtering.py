"""Putting `firewall.FILTERS` into the Windows Filtering Platform, and reading them back."""

import ctypes
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cerco.backends.windows import acl
from cerco.backends.windows.entries import SEAL, AccessEntry
from cerco.backends.windows.firewall import FILTERS, FirewallFilter, sublayer_key
from cerco.backends.windows.win32 import constants as c
from cerco.backends.windows.win32 import structures as s
from cerco.backends.windows.win32.calls import buffer_of, call
from cerco.backends.windows.win32.tokens import SYSTEM

# From the Windows SDK's fwpmu.h and fwpmtypes.h. mingw's lack them, so no test checks these.
_LAYERS = {
    "connect IPv4": uuid.UUID("c38d57d1-05a7-4c33-904f-7fbceee60e82"),  # ALE_AUTH_CONNECT_V4
    "connect IPv6": uuid.UUID("4a72393b-319f-44bc-84c3-ba54dcb3b6b4"),
    "accept IPv4": uuid.UUID("e1cd9fe7-f4b5-4273-96c0-592e487b8650"),  # ALE_AUTH_RECV_ACCEPT_V4
    "accept IPv6": uuid.UUID("a3b42c97-9f04-4672-b87e-cee9c483257f"),
}
_ALE_USER_ID = uuid.UUID("af043a0a-b34d-4f86-979c-c90371af6e66")
_IP_PROTOCOL = uuid.UUID("3971ef2b-623e-4f9a-8cb1-6e79b806b9a7")
_IP_REMOTE_ADDRESS = uuid.UUID("b235ae9a-1d64-49b8-a44c-5ff3d9095045")
_IP_REMOTE_PORT = uuid.UUID("c35a604d-d22b-4e1a-91b4-68f674ee674b")
_PERSISTENT = 1  # for filters and sublayers alike
_DISABLED = 0x20
_FWPM_ACTRL_READ = 0x80

_ACTIONS = {"permit": c.FWP_ACTION_PERMIT, "block": c.FWP_ACTION_BLOCK}
_ADMINISTRATORS = "S-1-5-32-544"
_TCP, _LOOPBACK = 6, 0x7F000001


def _guid(key: uuid.UUID) -> Any:
    return s.GUID.from_buffer_copy(key.bytes_le)


@contextmanager
def _engine() -> Iterator[ctypes.c_void_p]:
    """Closing it, as a crash does too, drops a transaction that was not committed."""
    engine = ctypes.c_void_p()
    call("FwpmEngineOpen0", None, c.RPC_C_AUTHN_WINNT, None, None, ctypes.byref(engine))
    try:
        yield engine
    finally:
        call("FwpmEngineClose0", engine)


def native_filter(planned: FirewallFilter, name: str, sid: str) -> Any:
    # The match is an access check, and a restricted token may have to pass it twice.
    # A descriptor with no owner and group may be refused for one.
    rights = acl.granting(c.FWP_ACTRL_MATCH_FILTER, sid, SEAL)
    who = buffer_of(acl.descriptor_of(rights, owner=SYSTEM))
    blob, span = s.FWP_BYTE_BLOB(len(who), ctypes.addressof(who)), s.FWP_RANGE0()
    rows = [
        (_ALE_USER_ID, c.FWP_MATCH_EQUAL, c.FWP_SECURITY_DESCRIPTOR_TYPE, ctypes.addressof(blob))
    ]
    if ports := planned.ports:
        span.valueLow, span.valueHigh = (c.FWP_UINT16, ports[0]), (c.FWP_UINT16, ports[-1])
        rows += [
            (_IP_PROTOCOL, c.FWP_MATCH_EQUAL, c.FWP_UINT8, _TCP),
            (_IP_REMOTE_ADDRESS, c.FWP_MATCH_EQUAL, c.FWP_UINT32, _LOOPBACK),
            (_IP_REMOTE_PORT, c.FWP_MATCH_RANGE, c.FWP_RANGE_TYPE, ctypes.addressof(span)),
        ]
    conditions = (s.FWPM_FILTER_CONDITION0 * len(rows))(
        *((_guid(field), match, (kind, value)) for field, match, kind, value in rows)
    )
    found = s.FWPM_FILTER0(
        filterKey=_guid(planned.key(name)),
        displayData=(f"{name}: {planned.action} {planned.layer}", None),
        flags=_PERSISTENT,
        layerKey=_guid(_LAYERS[planned.layer]),
        subLayerKey=_guid(sublayer_key(name)),
        weight=(c.FWP_UINT8, planned.weight),
        numFilterConditions=len(rows),
        filterCondition=ctypes.addressof(conditions),
        action=(_ACTIONS[planned.action],),
    )
    found.kept_alive = (who, blob, span, conditions)
    return found


def matches(found: Any, planned: FirewallFilter, sid: str) -> bool:
    """Whether a filter does what was planned, and to this account rather than an earlier one."""
    conditions = (s.FWPM_FILTER_CONDITION0 * found.numFilterConditions).from_address(
        found.filterCondition or 0
    )
    blobs = [
        s.FWP_BYTE_BLOB.from_address(each.conditionValue.uint64)
        for each in conditions
        if bytes(each.fieldKey) == _ALE_USER_ID.bytes_le
    ]
    return (
        bytes(found.layerKey) == _LAYERS[planned.layer].bytes_le
        and not found.flags & _DISABLED
        and found.action.type == _ACTIONS[planned.action]
        and len(conditions) == (4 if planned.ports else 1)
        and any(acl.sid_bytes(sid) in ctypes.string_at(blob.data, blob.size) for blob in blobs)
    )


def install(name: str, sid: str, reader: str) -> None:
    """`reader` may read them back without being an administrator."""
    rights = acl.granting(c.GENERIC_ALL, SYSTEM, _ADMINISTRATORS)
    rights = acl.with_entry(rights, AccessEntry("", reader, "allow", _FWPM_ACTRL_READ, False))
    security = buffer_of(acl.descriptor_of(rights))
    sublayer = s.FWPM_SUBLAYER0(_guid(sublayer_key(name)), (name, None), _PERSISTENT, weight=0xFFFF)
    with _engine() as engine:
        call("FwpmTransactionBegin0", engine, 0)
        _delete(engine, name)
        call("FwpmSubLayerAdd0", engine, ctypes.byref(sublayer), security)
        for planned in FILTERS:
            native = native_filter(planned, name, sid)
            call("FwpmFilterAdd0", engine, ctypes.byref(native), security, None)
        call("FwpmTransactionCommit0", engine)
    if not is_installed(name, sid):
        raise OSError(0, "the system reported success, but does not have the filters")


def is_installed(name: str, sid: str) -> bool:
    with _engine() as engine:
        for planned in FILTERS:
            found, key = ctypes.c_void_p(), ctypes.byref(_guid(planned.key(name)))
            missing = (c.FWP_E_FILTER_NOT_FOUND,)
            call("FwpmFilterGetByKey0", engine, key, ctypes.byref(found), unless=missing)
            if not found.value:
                return False
            try:
                if not matches(s.FWPM_FILTER0.from_address(found.value), planned, sid):
                    return False
            finally:
                call("FwpmFreeMemory0", ctypes.byref(found))
    return True


def remove(name: str) -> None:
    with _engine() as engine:
        _delete(engine, name)


def _delete(engine: ctypes.c_void_p, name: str) -> None:
    for planned in reversed(FILTERS):
        key = ctypes.byref(_guid(planned.key(name)))
        call("FwpmFilterDeleteByKey0", engine, key, unless=(c.FWP_E_FILTER_NOT_FOUND,))
    key = ctypes.byref(_guid(sublayer_key(name)))
    call("FwpmSubLayerDeleteByKey0", engine, key, unless=(c.FWP_E_SUBLAYER_NOT_FOUND,))
