"""Edits as a patch that `git apply` accepts, written without git."""

import base64
import hashlib
import re
import stat
import zlib
from collections.abc import Iterable, Iterator
from typing import Protocol

from cerco.core.git.checkouts import data_of, git_folder_of, read_config
from cerco.core.host.disk import Disk
from cerco.core.host.paths import ancestors
from cerco.undo.boundary import Boundary
from cerco.undo.change import Change
from cerco.undo.entries import Edit, Entry, has_same_content, is_link
from cerco.undo.lines import hunks, split_lines

_LARGEST_TEXT = 4 << 20
_PLAIN = re.compile(rb'[^\x00-\x20"\\\x7f-\xff]*')
# What git takes for its own folder on some file system, and so refuses to write.
_GITS_OWN = re.compile(rb"(^|[/\\])(\.git|git~1)[. ]*([/\\:]|\Z)", re.IGNORECASE)
_MODULES = re.compile(rb"(^|[/\\])(\.gitmodules|gitmod~[1-4])[. ]*([/:]|\Z)", re.IGNORECASE)
# A patch often ends up on a terminal, so text that could control one is written as binary.
_CONTROL = re.compile(rb"[\x01-\x08\x0b\x0e-\x1f]|\r(?!\n)|\xc2[\x80-\x9f]")
_BINARY_LINE = 52


class Contents(Protocol):
    def chunks(self, entry: Entry) -> Iterator[bytes]: ...


def content_of(entry: Entry | None) -> Entry | None:
    return entry if entry and entry.has_content else None


def texts_of(edit: Edit, objects: Contents) -> tuple[list[bytes], list[bytes]] | None:
    """The lines before and after. None if either side is binary, or too large to compare."""
    sides = [content_of(edit.before), content_of(edit.after)]
    if any(side and side.size > _LARGEST_TEXT for side in sides):
        return None
    old, new = (b"".join(objects.chunks(side)) if side else b"" for side in sides)
    return None if b"\0" in old or b"\0" in new else (split_lines(old), split_lines(new))


def is_in_patch(edit: Edit, change: Change, boundary: Boundary) -> bool:
    """Git knows only files and links, and of a file's mode only whether its owner may run it."""
    if change.protected or boundary.is_secret(edit.path):
        return False
    has_link = is_link(edit.before) or is_link(edit.after)
    return is_for_git(edit.path, is_link=has_link) and differs_for_git(edit)


def is_for_git(path: bytes, *, is_link: bool) -> bool:
    return not (_GITS_OWN.search(path) or (is_link and _MODULES.search(path)))


def differs_for_git(edit: Edit) -> bool:
    return _as_git_sees(content_of(edit.before)) != _as_git_sees(content_of(edit.after))


def _as_git_sees(entry: Entry | None) -> tuple[bytes, int, bytes] | None:
    return entry and (_mode(entry), entry.size, entry.digest)


def _mode(entry: Entry) -> bytes:
    if stat.S_ISLNK(entry.mode):
        return b"120000"
    return b"100755" if entry.mode & stat.S_IXUSR else b"100644"


def hash_function_of(workspace: str) -> str:
    """Git applies a binary patch only if it names the blobs as the repository around it does."""
    disk = Disk()
    for top in (workspace, *ancestors(workspace)):
        if folder := git_folder_of(top, disk):
            settings = read_config(f"{data_of(folder)}/config")
            formats = [each.value for each in settings if each.name == "extensions.objectformat"]
            return "sha256" if formats[-1:] == ["sha256"] else "sha1"
    return "sha1"


def patch_of(
    pairs: Iterable[tuple[Edit, Change]], boundary: Boundary, objects: Contents
) -> Iterator[bytes]:
    hash_function = hash_function_of(boundary.workspace)
    for edit, change in pairs:
        if is_in_patch(edit, change, boundary):
            yield from patch_of_edit(edit, objects, hash_function)


def patch_of_edit(edit: Edit, objects: Contents, hash_function: str) -> Iterator[bytes]:
    path, before, after = edit.path, content_of(edit.before), content_of(edit.after)
    if before and after and is_link(before) != is_link(after):
        yield from _one_file(Edit(path, before, None), objects, hash_function)
        before = None
    yield from _one_file(Edit(path, before, after), objects, hash_function)


def patch_of_rename(old: bytes, new: bytes) -> bytes:
    """Returns the patch for a file that has moved, and is otherwise the same."""
    names = (_quote(b"a/" + old), _quote(b"b/" + new), _quote(old), _quote(new))
    return b"diff --git %s %s\nsimilarity index 100%%\nrename from %s\nrename to %s\n" % names


def _one_file(edit: Edit, objects: Contents, hash_function: str) -> Iterator[bytes]:
    path, before, after, _ = edit
    old_name, new_name = _quote(b"a/" + path), _quote(b"b/" + path)
    yield b"diff --git %s %s\n" % (old_name, new_name)
    same_mode = b""
    if before and after:
        if _mode(before) == _mode(after):
            same_mode = b" " + _mode(after)
        else:
            yield b"old mode %s\nnew mode %s\n" % (_mode(before), _mode(after))
        if has_same_content(before, after):
            return
    elif after:
        yield b"new file mode %s\n" % _mode(after)
    elif before:
        yield b"deleted file mode %s\n" % _mode(before)
    old_id, new_id = (_blob_id(side, objects, hash_function) for side in (before, after))
    yield b"index %s..%s%s\n" % (old_id, new_id, same_mode)
    texts = texts_of(edit, objects)
    if texts is None or any(_CONTROL.search(b"".join(lines)) for lines in texts):
        yield b"GIT binary patch\n"
        yield from _literal(after, objects)
        yield from _literal(before, objects)  # for `git apply --reverse`
    elif any(texts):
        yield b"--- %s\n" % (old_name if before else b"/dev/null")
        yield b"+++ %s\n" % (new_name if after else b"/dev/null")
        yield from hunks(*texts)


def _quote(name: bytes) -> bytes:
    if _PLAIN.fullmatch(name):
        return name
    spelled = (
        b"%c" % byte if byte == 32 or _PLAIN.fullmatch(b"%c" % byte) else b"\\%03o" % byte
        for byte in name
    )
    return b'"' + b"".join(spelled) + b'"'


def _blob_id(entry: Entry | None, objects: Contents, hash_function: str) -> bytes:
    state = hashlib.new(hash_function, usedforsecurity=False)
    if entry is None:
        return b"00" * state.digest_size
    state.update(b"blob %d\0" % entry.size)
    for chunk in objects.chunks(entry):
        state.update(chunk)
    return state.hexdigest().encode()


def _literal(entry: Entry | None, objects: Contents) -> Iterator[bytes]:
    yield b"literal %d\n" % (entry.size if entry else 0)
    deflater, rest = zlib.compressobj(1), b""
    for chunk in objects.chunks(entry) if entry else ():
        rest += deflater.compress(chunk)
        whole = len(rest) - len(rest) % _BINARY_LINE
        yield _base85_lines(rest[:whole])
        rest = rest[whole:]
    yield _base85_lines(rest + deflater.flush()) + b"\n"


def _base85_lines(data: bytes) -> bytes:
    """Each starts with its length: A to Z for 1 to 26, then a to z."""
    text, lines = base64.b85encode(data, pad=True), []
    for at in range(0, len(data), _BINARY_LINE):
        length, start = min(_BINARY_LINE, len(data) - at), at // 4 * 5
        letter = ord("A") + length - 1 if length <= 26 else ord("a") + length - 27
        lines.append(b"%c%s\n" % (letter, text[start : start + _BINARY_LINE // 4 * 5]))
    return b"".join(lines)
