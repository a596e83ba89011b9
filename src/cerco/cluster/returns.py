"""Checks the result that a worker sends back, which is not trusted since it ran beside the job."""

import math
import os

import msgspec
from msgspec.structs import replace

from cerco import Denial
from cerco.cluster.inputs import is_beneath
from cerco.cluster.result import FileChange, JobFault, JobResult, from_record
from cerco.cluster.wire import BatchSettings
from cerco.cluster.workspace import MOST_CHANGES
from cerco.core.host.text import printable, quoted


def accepted(data: bytes, settings: BatchSettings) -> JobResult:
    """Decodes a result and makes its words printable. An impossible one becomes a fault."""
    try:
        result = from_record(msgspec.msgpack.decode(data))
        _check(result, settings)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = printable(str(error)[:300])
        message = f"its node's answer cannot be used ({cause}). Check that node's Cerco."
        return JobResult("", error=JobFault("failed", message))
    fault = result.error
    return replace(
        result,
        error=fault and JobFault(fault.code, printable(fault.message)),
        limit_hit=result.limit_hit and printable(result.limit_hit),
        denials=tuple(map(_as_text, result.denials)),
        warnings=tuple(map(printable, result.warnings)),
        node=result.node and printable(result.node),
        resumed=False,
    )


def _check(result: JobResult, settings: BatchSettings) -> None:
    if (result.returncode is None) == (result.error is None):
        raise ValueError("it must have either an exit status or an error")
    if not math.isfinite(result.seconds + result.cpu_time):
        raise ValueError("its times are not numbers")
    if max(len(result.stdout), len(result.stderr)) > settings.max_output:
        raise ValueError("it has more output than was asked for")
    if len(msgspec.json.encode(result.value)) > max(settings.max_output, len("null")):
        raise ValueError("its value is larger than was asked for")
    size = sum(len(change.content or b"") for change in result.changes)
    size += len(result.patch or b"")
    if size > settings.max_files or len(result.changes) > MOST_CHANGES:
        raise ValueError("it has more files than were asked for")
    for change in result.changes:
        if not _is_possible(change):
            raise ValueError(f"no workspace could hold its file {quoted(change.path)}")


def _is_possible(change: FileChange) -> bool:
    is_true = change.content is None or (change.kind, change.size) == ("file", len(change.content))
    return is_true and is_beneath(os.fsencode(change.path))


def _as_text(denial: Denial) -> Denial:
    return Denial._make(printable(each) if isinstance(each, str) else each for each in denial)
