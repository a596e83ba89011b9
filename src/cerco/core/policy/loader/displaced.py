"""Keeps the project's policy in force when a checkout in a sandbox has replaced or removed it.

Git must be able to replace or remove `cerco.toml`, and the agent must not choose the policy of its
next run that way. So the person's version is kept, and stays in force for as long as the file is as
a sandbox left it.
"""

from __future__ import annotations

import contextlib

from cerco.core.host import fs, light_json
from cerco.core.host.disk import real_path
from cerco.core.host.files import read_small, replace_file
from cerco.core.host.folders import digest, fingerprint, make_own_folder
from cerco.core.host.text import printable
from cerco.errors import TrustError

RECORD_VERSION = 1
_ABSENT = "absent"
_LARGEST_RECORD = 64 << 20


def note(state_folder: str, path: str, old: bytes | None, new: bytes | None) -> None:
    """Records that a sandbox replaces `old` with `new`. None stands for no file."""
    original, left = _read(state_folder, path) or (old, [])
    if original is None:
        return
    if new == original:
        forget(state_folder, path)
        return
    left = list({*left, _mark(new)})
    record = {"version": RECORD_VERSION, "content": original.decode("latin-1"), "left": left}
    make_own_folder(f"{state_folder}/displaced", "XDG_STATE_HOME")
    folder = real_path(f"{state_folder}/displaced")
    replace_file(f"{folder}/{digest(path)}", light_json.dumps(record))


def is_noted(state_folder: str, path: str) -> bool:
    return fs.path.exists(f"{state_folder}/displaced/{digest(path)}")


def persons_version(state_folder: str, path: str, on_disk: bytes | None) -> bytes | None:
    """The person's version, if a sandbox is why the disk has another."""
    record = _read(state_folder, path)
    if record is None:
        return None
    original, left = record
    if _mark(on_disk) in left:
        return original
    forget(state_folder, path)
    return None


def forget(state_folder: str, path: str) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        fs.unlink(f"{state_folder}/displaced/{digest(path)}")


def _read(state_folder: str, path: str) -> tuple[bytes, list[str]] | None:
    """The person's version, and a mark for each version that a sandbox has left in its place."""
    try:
        content = read_small(f"{state_folder}/displaced/{digest(path)}", _LARGEST_RECORD)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        record = light_json.loads(content)
        return record["content"].encode("latin-1"), list(record["left"])
    except (ValueError, TypeError, KeyError, AttributeError):
        raise TrustError(
            f"the kept copy of {printable(path)} is damaged. Read the file, and run `cerco trust`."
        ) from None


def _mark(content: bytes | None) -> str:
    return _ABSENT if content is None else fingerprint(content)
