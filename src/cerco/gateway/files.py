"""Files that people send to a session, and files that an agent sends back."""

import contextlib
import errno
import mimetypes
import os
import re
import secrets
from typing import NamedTuple

from cerco.core.host.files import list_folder, open_folder, read_small, replace_file
from cerco.core.host.text import native, quoted
from cerco.gateway.config.current import CurrentConfig
from cerco.gateway.database import Database
from cerco.gateway.layers.workspace import Workspace
from cerco.gateway.refusal import Json, Refusal

INBOX = "inbox"
MOST_FILES = 10  # with one message or one reply
_MOST_IN_INBOX = 1000
_PICTURES = {
    b"\x89PNG\r\n\x1a\n": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
}


class File(NamedTuple):
    name: str
    content: bytes

    @property
    def picture_type(self) -> str | None:
        """A picture's media type is told by its content, since a name proves nothing."""
        if self.content[:4] == b"RIFF" and self.content[8:12] == b"WEBP":
            return "image/webp"
        return next((x for start, x in _PICTURES.items() if self.content.startswith(start)), None)

    @property
    def media_type(self) -> str:
        guessed = mimetypes.guess_type(self.name)[0]
        return self.picture_type or guessed or "application/octet-stream"


def plain_name(name: str) -> str:
    """One harmless segment of a path, which no program takes for an option or for its settings."""
    leaf = re.sub(r"[^\w.()+ -]", "_", re.split(r"[/\\]", name)[-1]).lstrip(".- ").rstrip()
    return leaf.encode()[-150:].decode(errors="ignore").lstrip(".- ") or "file"


def too_large(limit: int) -> Refusal:
    reason = f"a file may have {limit} bytes at most (limits.file_size)."
    return Refusal("workspace", "file_too_large", reason, 413)


class SessionFiles:
    """Stores uploads and sent files. The agent writes their folder, so no link is followed."""

    def __init__(self, database: Database, current: CurrentConfig) -> None:
        self._database, self._current = database, current

    def receive(self, workspace: Workspace, file: File) -> str:
        """Stores an upload, and gives its path in the session's folder. It replaces no file."""
        name = native(plain_name(file.name))
        try:
            workspace.prepare()
            with open_folder(f"{workspace.folder}/{INBOX}", create=True) as inbox:
                taken = list_folder(inbox)
                used = sum(os.lstat(each, dir_fd=inbox).st_size for each in taken)
                self._check_room(used + len(file.content))
                if len(taken) >= _MOST_IN_INBOX:
                    raise OSError(errno.EDQUOT, f"it holds {_MOST_IN_INBOX} files")
                while name in taken:
                    name = f"{secrets.token_hex(2)}-{native(plain_name(file.name))}"
                replace_file(name, file.content, dir_fd=inbox)
        except OSError as error:
            reason = f"the session's folder {INBOX} cannot take the file ({error.strerror})."
            raise Refusal("workspace", "file_not_stored", reason, 409) from None
        return f"{INBOX}/{name}"

    def received(self, workspace: Workspace, path: str) -> File:
        folder, _, name = path.partition("/")
        if folder == INBOX and name == plain_name(name):
            with contextlib.suppress(OSError), open_folder(f"{workspace.folder}/{INBOX}") as inbox:
                limit = self._current.limits.file_size
                return File(name, read_small(native(name), limit, dir_fd=inbox))
        reason = f"{quoted(path)} is not a file that was uploaded to this session."
        raise Refusal("workspace", "no_such_file", reason, 404)

    def offer(self, session: str, turn: int | None, file: File) -> Json:
        """Keeps a copy for the person, which the agent can no longer change."""
        in_turn, used = self._database.one(
            "SELECT total(turn = ?), total(size) FROM files WHERE session = ?", turn, session
        )
        if in_turn >= MOST_FILES:
            reason = f"a reply can carry {MOST_FILES} files at most."
            raise Refusal("workspace", "too_many_files", reason, 429)
        self._check_room(used + len(file.content))
        # Secrets are ASCII, and Latin-1 leaves every other byte as it is.
        content = self._current.secrets.redact(file.content.decode("latin-1")).encode("latin-1")
        shown = {"id": secrets.token_hex(8), "name": plain_name(file.name), "size": len(content)}
        self._database.insert("files", **shown, session=session, turn=turn, content=content)
        return shown

    def offered_in(self, session: str, turn: int) -> list[Json]:
        sql = "SELECT id, name, size FROM files WHERE (session, turn) = (?, ?) ORDER BY rowid"
        return [dict(row) for row in self._database.all(sql, session, turn)]

    def offered(self, session: str, file_id: str) -> File:
        sql = "SELECT name, content FROM files WHERE (session, id) = (?, ?)"
        if (row := self._database.one(sql, session, file_id)) is None:
            raise Refusal("workspace", "no_such_file", "this session has no such file.", 404)
        return File(*row)

    def _check_room(self, size: float) -> None:
        if size > (limit := self._current.limits.session_size):
            reason = (
                f"this session's files would take more than {limit} bytes (limits.session_size)."
            )
            raise Refusal("workspace", "session_too_large", reason, 413)
