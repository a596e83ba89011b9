"""The `read_file` and `write_file` tools.

Each is a command in the sandbox, so the kernel decides. The policy is consulted only to explain a
failure, and to refuse what a backend would let happen and undo, or would answer with a stand-in.
"""

import base64
import errno

from cerco.activity.denials import Denial
from cerco.errors import UsageError
from cerco.host.disk import Disk
from cerco.host.paths import is_within
from cerco.host.text import quoted
from cerco.mcp import denials
from cerco.mcp.box import Box
from cerco.mcp.shapes import Failed, Read, ReadFile, WriteFile, Written
from cerco.policy.decide import Operation
from cerco.policy.loader.access import explain, path_from
from cerco.policy.perimeter import Perimeter
from cerco.sandbox import file_commands
from cerco.sandbox.call import RunOptions
from cerco.sandbox.exchange import without_split_end, without_split_start

_SECONDS = 60
_LONGEST_CHARACTER = 4
# For a path under these rules, the host has one file and the sandbox another.
_PRIVATE = ("tmp", "shm", "home", "cache", "system")
# Beneath a writable folder, where a backend may only undo a change, or miss a new name.
_GUARDED = ("protected", "policy", "files.globs", "files.read", "files.deny")


class _File:
    def __init__(self, box: Box, operation: Operation, written: str, perimeter: Perimeter) -> None:
        if not written or "\0" in written:
            raise UsageError("the path is empty or holds a NUL character. Name a file.")
        self._box, self._operation, self._perimeter = box, operation, perimeter
        self.path = path_from(written, perimeter)
        access, decision = explain(operation, self.path, perimeter, disk := Disk())
        self.real_path = access.target
        name = denials.name_for(self.path, perimeter, disk)
        self.denial = None if decision.allowed else denials.denial_from(operation, name, decision)
        self.timeout = min(_SECONDS, perimeter.timeout or _SECONDS)

    def failed(self, cause: str, denial: Denial | None = None) -> Failed:
        shown, _ = denials.present([denial] if denial else [], self._perimeter)
        return Failed(f"cannot {self._operation} {quoted(self.path)}: {cause}.", denials=shown)

    def refused(self, denial: Denial) -> Failed:
        self._box.record(denial)
        return self.failed("the policy denies it", denial)

    def failed_by(self, failure: file_commands.Failure) -> Failed:
        if self.denial:
            return self.failed(failure.words, self.denial)
        is_shared = self._box.session.coverage["tmp"].level != "enforced"
        if is_shared and failure.number == errno.EACCES and is_within(self.real_path, "/tmp"):
            return self.failed("this sandbox has no /tmp. Use the folder in $TMPDIR")
        return self.failed(failure.words)


async def read_file(box: Box, asked: ReadFile) -> Read | Failed:
    file = _File(box, "read", asked.path, await box.perimeter())
    is_text = asked.encoding == "utf-8"
    # Text needs room for one character after the end of another, or paging would stand still.
    limit = max(asked.limit, 2 * _LONGEST_CHARACTER - 1) if is_text else asked.limit
    options = RunOptions(timeout=file.timeout, max_output=limit + 1 + file_commands.HEADER_BYTES)
    result = await box.run(file_commands.reading(file.path, asked.offset, limit + 1), options)
    if failure := file_commands.failure_of(result):
        return file.failed_by(failure)
    if file.denial and file.denial.rule not in _PRIVATE:
        return file.refused(file.denial)
    size, data = file_commands.read_from(result)
    start = asked.offset if asked.offset >= 0 else max(0, size + asked.offset)
    has_more, data = len(data) > limit, data[:limit]
    if is_text:
        whole = without_split_start(data) if start else data
        start += len(data) - len(whole)
        data = without_split_end(whole) if has_more else whole
    content = _as_text(data) if is_text else base64.b64encode(data).decode()
    if content is None:
        return file.failed(f'its {size} bytes are not UTF-8 text. Pass "encoding": "base64"')
    end = start + len(data)
    answer = Read(content, asked.encoding, size, start, end if has_more else None)
    if has_more:
        answer.notes.append(f'Bytes {start} to {end} of {size}. For more, pass "offset": {end}.')
    elif not data:
        answer.notes.append(f"Nothing is there: the file has {size} bytes.")
    return answer


async def write_file(box: Box, asked: WriteFile) -> Written | Failed:
    content = _content_of(asked)
    file = _File(box, "write", asked.path, await box.perimeter())
    if file.denial and file.denial.rule in _GUARDED:
        return file.refused(file.denial)
    options = RunOptions(input=content, timeout=file.timeout)
    # Ending it half-way would leave its draft behind.
    result = await box.run(file_commands.writing(file.path, content), options, must_finish=True)
    if failure := file_commands.failure_of(result):
        return file.failed_by(failure)
    for denial in result.denials:
        if denial.is_from_guard and denial.blocked and is_within(file.real_path, denial.target):
            return file.failed("the name is protected", denial)
    return Written(len(content))


def _as_text(data: bytes) -> str | None:
    """Replacing what cannot be decoded would damage the file once the model wrote it back."""
    try:
        return None if b"\0" in data else data.decode()
    except UnicodeDecodeError:
        return None


def _content_of(asked: WriteFile) -> bytes:
    try:
        if asked.encoding == "base64":
            return base64.b64decode("".join(asked.content.split()), validate=True)
        return asked.content.encode()
    except ValueError:
        raise UsageError(
            f"the content is not valid {asked.encoding}. Nothing was written."
        ) from None
