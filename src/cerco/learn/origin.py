"""Which policy a run had, sealed so that an agent who rewrites the report cannot choose another."""

import contextlib
import hmac
import json
import os
from typing import NamedTuple

from cerco.core.host import fs, locks
from cerco.core.host.disk import real_path
from cerco.core.host.files import open_folder, read_small, replace_file
from cerco.core.host.folders import Host
from cerco.core.policy.settings import Settings

_KEY_FILE = "report-key"
_KEY_BYTES = 32
_FLAGS = ("read", "write", "deny", "allow_hosts", "timeout")
_FLAGS_IF_USED = ("extends", "registries", "publish", "env_pass")


class PolicyOrigin(NamedTuple):
    workspace: str
    file: str | None  # what --policy named
    flags: Settings


def sealed(origin: PolicyOrigin, host: Host) -> dict[str, object]:
    """Holds nothing from the policy's content or the environment, and no variable's value."""
    names = (*_FLAGS, *(name for name in _FLAGS_IF_USED if getattr(origin.flags, name)))
    flags = {name: getattr(origin.flags, name) for name in names}
    data = {"workspace": origin.workspace, "file": origin.file, "flags": flags}
    key = _read_key(host) or _make_key(host)
    return {**data, "seal": _seal(data, key) if key else None}


def unsealed(data: object, host: Host) -> PolicyOrigin | None:
    """None unless this user's Cerco wrote exactly this."""
    if not isinstance(data, dict) or not (key := _read_key(host)):
        return None
    rest = {name: value for name, value in data.items() if name != "seal"}
    if not hmac.compare_digest(ascii(data.get("seal")), ascii(_seal(rest, key))):
        return None
    return PolicyOrigin(data["workspace"], data["file"], Settings(**data["flags"]))


def _seal(data: object, key: bytes) -> str:
    return hmac.digest(key, json.dumps(data, sort_keys=True).encode(), "sha256").hex()


def _read_key(host: Host) -> bytes | None:
    try:
        key = read_small(f"{host.state_folder}/{_KEY_FILE}", _KEY_BYTES)
    except OSError:
        return None
    return key if len(key) == _KEY_BYTES else None


def _make_key(host: Host) -> bytes | None:
    """A report without a seal is better than none, so a failure is not an error."""
    with contextlib.suppress(OSError), open_folder(real_path(host.state_folder)) as folder:
        lock = fs.open(f"{_KEY_FILE}.lock", os.O_CREAT | os.O_RDWR, 0o600, dir_fd=folder)
        with open(lock, "rb", opener=fs.open):
            locks.flock(lock, locks.LOCK_EX)
            if not _read_key(host):
                replace_file(_KEY_FILE, os.urandom(_KEY_BYTES), dir_fd=folder)
    return _read_key(host)
