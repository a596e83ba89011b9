"""The `read_file`, `write_file` and `edit_file` tools.

Each is a command in the sandbox, so the kernel decides. The policy is consulted only to explain a
failure, and to refuse what a backend would let happen and undo, or would answer with a stand-in.
"""

import base64
import errno
import re

from cerco import Denial, UsageError
from cerco.api import file_commands
from cerco.api.call import RunOptions
from cerco.core.host.disk import Disk
from cerco.core.host.paths import is_within
from cerco.core.host.text import quoted, without_split_end, without_split_start
from cerco.core.policy.decide import Operation
from cerco.core.policy.loader.access import explain, path_from
from cerco.core.policy.perimeter import Perimeter
from cerco.mcp import denials
from cerco.mcp.box import Box
from cerco.mcp.shapes import Edited, EditFile, Failed, Picture, Read, ReadFile, WriteFile, Written

_SECONDS = 60
_LONGEST_CHARACTER = 4
_LARGEST_EDITED = 16 << 20
_LARGEST_PICTURE = 3_750_000  # as base64, the 5 MB that models' APIs take
# How each kind of picture begins, by the end of its media type.
_PICTURES = re.compile(
    rb"(?s)(?P<png>\x89PNG\r\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)"
)
# For a path under these rules, the host has one file and the sandbox another.
_PRIVATE = ("tmp", "shm", "home", "cache", "system")
# Beneath a writable folder, where a backend may only undo a change, or miss a new name.
_GUARDED = ("protected", "policy", "files.globs", "files.read", "files.deny")


class _File:
    """A path that a tool names, with the policy's verdict on it."""

    def __init__(self, box: Box, operation: Operation, written: str, perimeter: Perimeter) -> None:
        if not written or "\0" in written:
            raise UsageError("the path is empty or holds a NUL character. Name a file.")
        self._box, self._operation, self._perimeter = box, operation, perimeter
        self.path = path_from(written, perimeter)
        disk = Disk()
        access, decision = explain(operation, self.path, perimeter, disk)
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
        is_shared = not self._box.enforces("tmp")
        if is_shared and failure.number == errno.EACCES and is_within(self.real_path, "/tmp"):
            return self.failed("this sandbox has no /tmp. Use the folder in $TMPDIR")
        return self.failed(failure.words)

    async def read(self, offset: int, count: int) -> tuple[int, bytes] | Failed:
        """The file's size, and the bytes."""
        options = RunOptions(timeout=self.timeout, max_output=count + file_commands.HEADER_BYTES)
        result = await self._box.run(file_commands.reading(self.path, offset, count), options)
        if failure := file_commands.failure_of(result):
            return self.failed_by(failure)
        if self.denial and self.denial.rule not in _PRIVATE:
            return self.refused(self.denial)
        return file_commands.read_from(result)


async def read_file(box: Box, asked: ReadFile) -> Read | Failed:
    file = _File(box, "read", asked.path, await box.perimeter())
    is_text = asked.encoding == "utf-8"
    # Text needs room for one character after the end of another, or paging would stand still.
    limit = max(asked.limit, 2 * _LONGEST_CHARACTER - 1) if is_text else asked.limit
    if isinstance(read := await file.read(asked.offset, limit + 1), Failed):
        return read
    size, data = read
    if is_text and not asked.offset and (picture := _PICTURES.match(data)) and not _as_text(data):
        return await _picture(file, f"image/{picture.lastgroup}")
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


async def _picture(file: _File, media_type: str) -> Picture | Failed:
    if isinstance(read := await file.read(0, _LARGEST_PICTURE + 1), Failed):
        return read
    size, data = read
    if len(data) > _LARGEST_PICTURE:
        return file.failed("a picture may have 3.75 MB. Make a smaller copy, and read that")
    return Picture("", "utf-8", size, 0, None).showing(data, media_type)


async def edit_file(box: Box, asked: EditFile) -> Edited | Failed:
    async with box.editing:  # models send several edits of one file at once
        file = _File(box, "read", asked.path, await box.perimeter())
        if isinstance(read := await file.read(0, _LARGEST_EDITED + 1), Failed):
            return read
        if len(read[1]) > _LARGEST_EDITED or (text := _as_text(read[1])) is None:
            return Failed("the file is not UTF-8 text of up to 16 MiB. Edit it with a command.")
        old, new = asked.old, asked.new
        if "\r" not in old + new and text.count("\n") == text.count("\r\n") > 0:
            old, new = old.replace("\n", "\r\n"), new.replace("\n", "\r\n")
        count = text.count(old)
        if count == 0:
            return Failed("that text is not in the file. Read it again, and copy the text exactly.")
        if count > 1 and not asked.replace_all:
            return Failed(f"that text occurs {count} times. Give more of it, or pass replace_all.")
        if len(text) + count * (len(new) - len(old)) > _LARGEST_EDITED:
            return Failed("the file would have more than 16 MiB. Edit it with a command.")
        written = await _write(box, WriteFile(asked.path, text.replace(old, new)))
    return written if isinstance(written, Failed) else Edited(count)


async def write_file(box: Box, asked: WriteFile) -> Written | Failed:
    async with box.editing:  # an edit that has read the file would write its old text back
        return await _write(box, asked)


async def _write(box: Box, asked: WriteFile) -> Written | Failed:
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
