"""Keeping a coding agent's private files in step with the person's own.

Both sides change: the person edits their settings outside, and the agent saves choices inside. A
record, out of the sandbox's reach, says what was brought last time. Only what differs from it is
applied, so a choice made inside lasts until the person changes that same setting or file. An agent
has written the folders, so no link there is followed.
"""

import contextlib
import json
import re
from typing import Any

from cerco.core.host import fs
from cerco.core.host.disk import look_at
from cerco.core.host.files import open_folder, read_small, remove_tree, replace_file
from cerco.core.host.folders import fingerprint
from cerco.core.host.homes import clear_way
from cerco.core.host.paths import as_written, name_of, parent_of
from cerco.core.host.text import printable, say
from cerco.core.policy.dotfiles import agents, briefing, secrets
from cerco.core.policy.dotfiles.agents import AgentSetup, Copied
from cerco.core.policy.dotfiles.copying import Table, parse_toml
from cerco.core.policy.perimeter import Perimeter

RECORD_VERSION = 1
_LARGEST_FILE = 1 << 22
_LARGEST_SETTINGS = 1 << 26
_MOST_BYTES = 1 << 27  # of one agent's copies
_ABSENT: Any = object()


def prepare(perimeter: Perimeter, *, home: str, has_mounts: bool) -> None:
    """Update each agent's files. `home` is the private home's path on the host, or empty."""
    record_file = f"{perimeter.private_cache}-agents.json"
    old = _read_table(record_file) or {}
    if old.get("version") != RECORD_VERSION:
        old = {}
    new = {**old, "version": RECORD_VERSION}
    for preset in perimeter.agents:
        setup = agents.setup_of(preset, perimeter)
        briefing.add_to(setup, preset)
        folder = _AgentFolder(setup, home, has_mounts)
        key = f"{preset} {name_of(home)}" if folder.uses_home else preset
        new[key] = folder.update(old.get(key))
    if new != old:
        replace_file(record_file, json.dumps(new).encode())


def change_settings(root: str, relative: str, before: Table, after: Table) -> bool:
    """Make the same change in a private file. False if that is not a file of settings."""
    present = _read_table(f"{root}/{relative}")
    if present is None:
        return False
    changed = merged(before, after, present)
    if changed != present or not look_at(f"{root}/{relative}").exists:
        if relative.endswith(".toml"):
            text = _edited_toml(_read_text(f"{root}/{relative}"), present, changed)
        else:
            text = json.dumps(changed, indent=2) + "\n"
        _write(root, relative, text.encode(errors="replace"))
    return True


def merged(before: Any, after: Any, present: Any) -> Any:
    """`present`, with the change from `before` to `after` made to it."""
    if before == after:
        return present
    sides = [each for each in (before, after) if each is not _ABSENT]
    if isinstance(present, dict) and all(isinstance(each, dict) for each in sides):
        old, new = (Table() if each is _ABSENT else each for each in (before, after))
        values = {
            key: merged(*(table.get(key, _ABSENT) for table in (old, new, present)))
            for key in (*present, *new)
        }
        kept = {key: value for key, value in values.items() if value is not _ABSENT}
        return _ABSENT if after is _ABSENT and not kept else kept
    # A list that is untouched inside is taken whole, since the order of a command's words counts.
    if isinstance(present, list) and present != before and all(isinstance(s, list) for s in sides):
        was, now = (list[Any]() if each is _ABSENT else each for each in (before, after))
        own = [each for each in present if each in now or each not in was]
        return own + [each for each in now if each not in was and each not in own]
    return after


class _AgentFolder:
    def __init__(self, setup: AgentSetup, home: str, has_mounts: bool) -> None:
        self._setup, self._home = setup, home
        self._copied_bytes = 0
        self._perimeter = perimeter = setup.perimeter
        self._redacted: list[str] = []
        self.uses_home = not setup.folder or setup.folder.startswith("~/")
        is_mounted = has_mounts or perimeter.rules.governing(perimeter.cache_path).name != "cache"
        cache = perimeter.cache_path if is_mounted else perimeter.private_cache
        self._seen_at = "" if self.uses_home else as_written(f"{cache}/{setup.folder}")

    def update(self, record: Table | None) -> Table:
        """Apply what has changed outside since `record` was made. Returns the next record."""
        setup = self._setup
        first = {path: each for path, each in agents.FIRST_SETTINGS.items() if path in setup.files}
        before: Table = record["files"] if record else first
        files = {}
        # What is no longer wanted goes first, since a new file may need its place.
        for path in sorted({*before, *setup.files}, key=setup.files.__contains__):
            root, relative = self._perimeter.private_cache, path
            if path.startswith("~/"):
                root, relative = self._home, path[2:]
            # The agent may have locked its own folder or spoilt a file, and then goes without.
            with contextlib.suppress(OSError, ValueError, RecursionError):
                if root and (state := self._update_file(root, relative, path, before.get(path))):
                    files[path] = state
        for notice in setup.notices:
            if not record or notice not in record["notices"]:
                say(printable(notice))
        if self._redacted:
            more = f" and {len(self._redacted) - 3} more" if len(self._redacted) > 3 else ""
            names = printable(", ".join(self._redacted[:3]))
            say(f"what looks like a secret was taken out of the sandbox's copy of {names}{more}")
        return {"files": files, "notices": setup.notices}

    def _update_file(self, root: str, relative: str, path: str, before: Any) -> Any:
        """Returns what to record: a table of settings, or whatever tells a file's version."""
        wanted, place = self._setup.files.get(path), f"{root}/{relative}"
        if isinstance(wanted, dict) or (wanted is None and isinstance(before, dict)):
            table = json.loads(self._repointed(json.dumps(wanted or {}, default=str), is_json=True))
            is_there = look_at(place).kind == "file"
            is_done = change_settings(root, relative, before if before and is_there else {}, table)
            return table if is_done else before
        if wanted is None:
            with open_folder(parent_of(place)) as folder:
                remove_tree(name_of(place), dir_fd=folder)
            return None
        if isinstance(wanted, Copied):
            return self._copy(root, relative, wanted.source, before)
        # A file that is wanted empty only has to exist.
        is_there = look_at(place).kind == "file"
        if not is_there or (wanted and before != fingerprint(wanted)):
            _write(root, relative, wanted)
        return fingerprint(wanted)

    def _copy(self, root: str, relative: str, source: str, before: object) -> list[object] | None:
        status, short = fs.stat(source), self._perimeter.short(source)
        if status.st_size > _LARGEST_FILE:
            self._add_notice(f"{short} stays outside: it is over 4 MiB")
            return None
        self._copied_bytes += status.st_size
        if self._copied_bytes > _MOST_BYTES:
            self._add_notice("some skills stay outside: together they are over 128 MiB")
            return None
        stamp = [source, self._seen_at, status.st_ino, status.st_ctime_ns, status.st_size]
        if stamp == before and look_at(f"{root}/{relative}").kind == "file":
            return stamp
        content = read_small(source, _LARGEST_FILE)
        if (text := _as_text(content)) is not None:
            plain = secrets.redacted(text)
            if plain != text:
                self._redacted.append(short)
            content = self._repointed(plain).encode(errors="surrogateescape")
        _write(root, relative, content, 0o700 if status.st_mode & 0o100 else 0o600)
        return stamp

    def _add_notice(self, notice: str) -> None:
        if notice not in self._setup.notices:
            self._setup.notices.append(notice)

    def _repointed(self, text: str, *, is_json: bool = False) -> str:
        """Hooks and skills name their scripts by the person's folder, which is hidden inside."""
        own, home = self._setup.own, self._perimeter.home
        if not self._seen_at:
            return text
        starts = [re.escape(own)]
        if own.startswith(f"{home}/"):
            starts.append(r"(~|\$HOME|\$\{HOME\})" + re.escape(own[len(home) :]))
        seen_at = json.dumps(self._seen_at)[1:-1] if is_json else self._seen_at
        return re.sub(rf"(?<![\w./])({'|'.join(starts)})(?=/)", lambda _: seen_at, text)


def _as_text(content: bytes) -> str | None:
    """Returns None for a binary file: one with a zero byte and no byte-order mark."""
    encoding = json.detect_encoding(content)
    if encoding in ("utf-16", "utf-32"):  # only a byte-order mark gives these names
        return content.decode(encoding, "replace")
    return None if b"\0" in content else content.decode(errors="surrogateescape")


def _edited_toml(text: str, present: Table, changed: Table) -> str:
    """The parts that stay the same keep their comments."""
    import tomlkit

    document = tomlkit.parse(text)
    for key in (key for key in present if present[key] != changed.get(key)):
        del document[key]
    document.update({key: value for key, value in changed.items() if value != present.get(key)})
    return tomlkit.dumps(document)


def _read_text(path: str) -> str:
    """Returns an empty text if no file is there."""
    try:
        with open_folder(parent_of(path)) as folder:
            return read_small(name_of(path), _LARGEST_SETTINGS, dir_fd=folder).decode("utf-8-sig")
    except OSError:
        return ""


def _read_table(path: str) -> Table | None:
    """Returns an empty table if no file is there, and None if the file is broken."""
    try:
        text = _read_text(path)
        table = parse_toml(text) if path.endswith(".toml") else agents.parse_json(text or "{}")
    except (ValueError, RecursionError):
        return None
    return table if isinstance(table, dict) else None


def _write(root: str, relative: str, content: bytes, mode: int = 0o600) -> None:
    clear_way(root, f"/{relative}", is_folder=False)
    with open_folder(parent_of(f"{root}/{relative}"), create=True) as folder:
        replace_file(name_of(relative), content, dir_fd=folder, mode=mode)
