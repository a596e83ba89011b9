"""A job's result, and its form as a line of results.jsonl."""

import base64
import os
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct

from cerco import Denial

RESULT_VERSION = 1


class FileChange(Struct, frozen=True):
    """One changed path. Its first three fields are those of `cerco.Change`."""

    path: str  # relative to the workspace; the job chose it, so escape it before showing it
    status: Literal["added", "modified", "deleted"]
    kind: Literal["file", "link", "other"]
    size: int = 0
    mode: int = 0
    target: str | None = None  # of a link
    content: bytes | None = None  # of a file that fitted in `max_files`


class JobFault(Struct, frozen=True):
    """Why a job has no exit status."""

    code: Literal["refused", "no_node", "wrong_tenant", "lost", "failed"]
    message: str


class JobResult(Struct, frozen=True):
    """How one job ended. It has either a `returncode` or an `error`."""

    id: str
    returncode: int | None = None  # as in `cerco.Result`; None with an `error`
    error: JobFault | None = None
    limit_hit: str | None = None
    stdout: bytes = b""
    stderr: bytes = b""
    truncated: bool = False
    denials: tuple[Denial, ...] = ()
    changes: tuple[FileChange, ...] = ()
    changes_truncated: bool = False
    warnings: tuple[str, ...] = ()
    seconds: float = 0
    cpu_time: float = 0
    peak_memory: int = 0
    node: str | None = None
    attempts: int = 0
    resumed: bool = False  # it comes from the output folder, and did not run again
    value: Any = None  # what a function returned, as JSON data
    patch: bytes | None = None  # of a job in a disposable sandbox, if it fitted in `max_files`


_AS_THEY_ARE = (
    *("limit_hit", "truncated", "changes_truncated", "warnings", "seconds", "cpu_time"),
    *("peak_memory", "node", "attempts", "value"),
)


def to_record(result: JobResult) -> dict[str, Any]:
    """Plain JSON data, without the files' content."""
    return {
        "version": RESULT_VERSION,
        "id": result.id,
        "exit_code": result.returncode,
        "error": msgspec.to_builtins(result.error),
        **_spelled("stdout", result.stdout),
        **_spelled("stderr", result.stderr),
        **({"patch": None} if result.patch is None else _spelled("patch", result.patch)),
        "denials": [denial._asdict() for denial in result.denials],
        "changes": [_change_record(change) for change in result.changes],
        **{name: getattr(result, name) for name in _AS_THEY_ARE},
    }


def from_record(record: Mapping[str, Any]) -> JobResult:
    """Raises ValueError, KeyError or TypeError if it is not what `to_record` gave."""
    changes = [
        {
            **each,
            "path": os.fsdecode(_exact("path", each)),
            "mode": int(each["mode"], 8),
            "target": os.fsdecode(_exact("target", each)) if "target" in each else None,
        }
        for each in record["changes"]
    ]
    fields = {
        **record,
        "returncode": record["exit_code"],
        "stdout": _exact("stdout", record),
        "stderr": _exact("stderr", record),
        "patch": None if record.get("patch") is None else _exact("patch", record),
        "denials": [[each[name] for name in Denial._fields] for each in record["denials"]],
        "changes": changes,
    }
    try:
        return msgspec.convert(fields, JobResult)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def packed(result: JobResult) -> bytes:
    """Encodes a result, with its files' content, for the way back from a worker."""
    record = to_record(result)
    for each, change in zip(record["changes"], result.changes, strict=True):
        each["content"] = change.content
    return msgspec.msgpack.encode(record)


def _change_record(change: FileChange) -> dict[str, Any]:
    return {
        **_spelled("path", os.fsencode(change.path)),
        "status": change.status,
        "kind": change.kind,
        "size": change.size,
        "mode": f"{change.mode:o}",
        **({} if change.target is None else _spelled("target", os.fsencode(change.target))),
        "saved": change.content is not None,
    }


def _spelled(key: str, data: bytes) -> dict[str, str]:
    """Gives the data as text, and also in base64 if it is not UTF-8."""
    try:
        return {key: data.decode()}
    except UnicodeDecodeError:
        exact = base64.b64encode(data).decode()
        return {key: data.decode(errors="replace"), f"{key}_base64": exact}


def _exact(key: str, record: Mapping[str, Any]) -> bytes:
    exact = record.get(f"{key}_base64")
    return str.encode(record[key]) if exact is None else base64.b64decode(exact)
