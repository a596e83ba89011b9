"""Which versions of a file the person's own commits hold.

A commit's author proves nothing, and the agent's commits outlast its run. So Cerco keeps a list
for each repository: every commit that a reference has named, in the order of first sight, marked
as the agent's if it turned up while a sandbox was busy. A walk from one of the person's commits
stops at any of the agent's that was seen earlier. Earlier is what matters: a checkout of an old
commit marks that as the agent's too, but the walk from the tip that was seen before still finds it.

What the person fetches counts as theirs, unless a sandbox chose the source or can write to it.

A sandbox can write the reflogs and the index, and git on the host builds its next commit from that
index. So they count in full only as they were before the first sandbox. Of a later stash that was
never seen on top, only what git read from the disk counts.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections import deque

from cerco.core.git import gitconfig
from cerco.core.git.checkouts import read_config
from cerco.core.git.index import index_entries
from cerco.core.git.refs import (
    git_folders_of,
    is_object_name,
    last_fetched,
    moves_in,
    pushed_to,
    tips_of,
)
from cerco.core.host import fs
from cerco.core.host.disk import real_path
from cerco.core.host.files import Descriptor, read_small, write_all
from cerco.core.host.folders import digest, fingerprint, kept_folder_in, make_own_folder
from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.core.host.paths import ancestors, is_within
from cerco.core.judge.inventory import Item, join
from cerco.core.judge.settings import addresses_in, folder_named_by
from cerco.core.judge.verdict import Version

if TYPE_CHECKING:
    from cerco.core.git.objects import GitObjects

_FOLDER = "git-1"  # the number is the version of the format
_PERSON, _AGENT = b"p", b"a"
_STASH = b"s"  # one of the person's that has been covered by another
_LOGGED = b"l"  # first seen in the list of stashes after a sandbox, which may have written it there
_STASHES = "logs/refs/stash"
_MOST_LOGGED = 500  # commits taken from one reflog
_MOST_INDEXES = 8
_LARGEST_INDEX = 16 << 20  # that is kept
_UNFOLLOWED = ".unfollowed"  # the ending of a marker beside a list
_LARGEST_LIST = 256 << 20
_LINK, _EXECUTABLE = 0o120000, 0o100755


def note_tips(state_folder: str, data: str, *, is_agents: bool) -> None:
    path = _list_of(state_folder, data)
    has_gap = fs.path.exists(path + _UNFOLLOWED)
    _note_as_used(state_folder, data)
    whose, tips = _AGENT if is_agents or has_gap else _PERSON, tips_of(data)
    stashes = moves_in(f"{data}/{_STASHES}")
    if whose == _PERSON and not tips <= {line[1:] for line in _lines(path)}:
        fetched, pushed = _exchanged_with_agents_remotes(state_folder, data)
        _note(path, pushed & tips, _PERSON)
        _note(path, fetched, _AGENT)
        _note_covered_stashes(path, stashes, tips)
    _note(path, tips, whose)
    if whose == _AGENT and stashes:  # `git stash pop` on the host makes a tip of the next one
        logged = {new for _, new in stashes} - {line[1:] for line in _lines(path)}
        _append(path, [_LOGGED + name for name in sorted(logged)])
    if has_gap and not is_agents:
        with contextlib.suppress(FileNotFoundError):
            fs.unlink(path + _UNFOLLOWED)


def _exchanged_with_agents_remotes(state_folder: str, data: str) -> tuple[set[bytes], set[bytes]]:
    """The commits that came from, and those that were pushed to, an address that a sandbox set or
    that lies within the work tree. The person can make one their own, under `cerco.push`."""
    config, top = f"{data}/config", data.partition("/.git/")[0].removesuffix("/.git")
    settings, pushed = read_config(config), set()
    own = {_mark_of_source(each.value or "") for each in settings if each.name == "cerco.push"}
    marks = set(_lines(_list_of(state_folder, config, "sources"))) - own

    def is_agents(address: str) -> bool:
        folder = folder_named_by(address)
        is_inside = folder not in (None, ".") and is_within(real_path(join(top, address)), top)
        return is_inside or _mark_of_source(address) in marks

    found = {commit for commit, address in last_fetched(data) if is_agents(address)}
    urls = (each for each in settings if each.pattern == "remote.*.url")
    remotes = {each.subsection for each in urls if is_agents(each.value or "")}
    for each in settings:
        if each.pattern == "remote.*.fetch" and each.subsection in remotes:
            target, star, _ = (each.value or "").partition(":")[2].partition("*")
            target = target.rpartition("/")[0] if star else target
            target = target if target.startswith("refs/") and ".." not in target else "refs"
            found |= tips_of(data, target)
            pushed |= pushed_to(data, target)
    return set(filter(is_object_name, found)), pushed


def _mark_of_source(address: str) -> bytes:
    """Git leaves a user's name and the ending ".git" out of FETCH_HEAD."""
    place = address.rpartition("://")[2].rpartition("@")[2].rstrip("/").removesuffix(".git")
    return fingerprint(os.fsencode(place.rstrip("/"))).encode()


def _note_covered_stashes(path: str, stashes: list[tuple[bytes, bytes]], tips: set[bytes]) -> None:
    """Those that the person has pushed since the last look, beneath the one that is on top.

    A sandbox cannot foresee the name of the person's stash, so git wrote the line that has it, with
    the value that the reference had before. If that is new too, the same holds for its line.
    """
    if len(stashes) < 2 or stashes[-1][1] not in tips:
        return
    seen, found = {line[1:] for line in _lines(path)}, []
    expected = stashes[-1][1]
    for old, new in reversed(stashes[-_MOST_LOGGED:]):
        if new != expected or new in seen:
            break
        found.append(_STASH + new)
        expected = old
    _append(path, found[1:])


def note_initial_state(state_folder: str, data: str, workspace: str) -> None:
    """Keep what the reflogs and the index have, if no sandbox can have written to them yet.

    `data` is of the workspace's own repository, which each start there marks as used. A review in a
    folder further up marks nothing, so there must have been no sandbox in one.
    """
    path = _list_of(state_folder, data)
    homes = (kept_folder_in(state_folder, each) for each in ancestors(workspace))
    if fs.path.exists(path) or not _note_as_used(state_folder, data):
        return
    if any(map(fs.path.exists, homes)):
        return
    folders = git_folders_of(data)[:_MOST_INDEXES]
    logs = [f"{data}/{_STASHES}", *(f"{folder}/logs/HEAD" for folder in folders)]
    _note(path, {new for log in logs for _, new in moves_in(log)[-_MOST_LOGGED:]}, _PERSON)
    for number, folder in enumerate(folders):
        with contextlib.suppress(OSError):  # its versions would only be held
            index = read_small(f"{folder}/index", _LARGEST_INDEX)
            _write(_list_of(state_folder, data, f"index {number}"), index)


def _note_as_used(state_folder: str, data: str) -> bool:
    """By its inode, which stays when a project is renamed. Returns whether that is news."""
    try:
        marker = _list_of(state_folder, str(fs.lstat(data).st_ino), "used")
    except OSError:
        return False
    is_news = not fs.path.exists(marker)
    if is_news:
        _append(marker, [b""])
    return is_news


def stop_following(state_folder: str, data: str, *, is_agents: bool) -> None:
    """Nobody will look as commands begin and end, so whatever is new at the next look may be the
    agent's."""
    if not fs.path.exists(marker := _list_of(state_folder, data) + _UNFOLLOWED):
        note_tips(state_folder, data, is_agents=is_agents)
        _append(marker, [b""])


def note_agents_commits(state_folder: str, data: str, commits: set[bytes]) -> None:
    _note_as_used(state_folder, data)
    _note(_list_of(state_folder, data), commits, _AGENT)


def share_agents_commits(state_folder: str, data: str, other: str) -> None:
    """The agent's commits stay its own in another repository that has not had them so far."""
    lines = _lines(_list_of(state_folder, data))
    _note(_list_of(state_folder, other), {line[1:] for line in lines if line[:1] == _AGENT}, _AGENT)


def _note(path: str, tips: set[bytes], whose: bytes) -> None:
    if tips:
        tips = tips - {line[1:] for line in _lines(path) if line[:1] != _STASH}
        _append(path, [whose + tip for tip in sorted(tips)])


def note_version(state_folder: str, path: str, version: Version) -> None:
    """One of the person's that no commit need hold, so that `git stash pop` can bring it back."""
    if not was_there(state_folder, path, version):
        _append(_list_of(state_folder, path, "versions"), [_mark(version)])


def was_there(state_folder: str, path: str, version: Version) -> bool:
    return _mark(version) in _lines(_list_of(state_folder, path, "versions"))


def note_judged(state_folder: str, path: str, version: Version) -> None:
    """The host would have run this as a run or checkpoint began, so an undo may bring it back."""
    if not was_judged(state_folder, path, version):
        _append(_list_of(state_folder, path, "judged"), [_mark(version)])


def was_judged(state_folder: str, path: str, version: Version) -> bool:
    return _mark(version) in _lines(_list_of(state_folder, path, "judged"))


def note_held(state_folder: str, item: Item, version: Version) -> None:
    """The index may have it, and so would the person's next commit or stash. That is no consent, so
    only the commits that have been seen by now can make this version theirs."""
    file = _file_on_held(state_folder, item.data, item.path.removeprefix(f"{item.top}/"), version)
    if item.data and not _lines(file):
        _append(file, [b"%064d" % len(_lines(_list_of(state_folder, item.data)))])


def _file_on_held(state_folder: str, data: str, path: str, version: Version) -> str:
    """It is the same for all versions that one entry of a commit can stand for."""
    text = Version(version.kind, version.content.replace(b"\r\n", b"\n"))
    return _list_of(state_folder, data, path, f"held {_mark(text).decode()}")


def note_addresses(state_folder: str, config: str, old: Version | None, new: Version) -> None:
    """Those that a sandbox has set. `git-push` must not serve them, and what they give is not the
    person's."""
    before, after = (
        gitconfig.parse_leniently(each.content if each else b"") for each in (old, new)
    )

    def of_origin(settings: list[gitconfig.Setting]) -> set[str]:
        names = ("remote.origin.url", "remote.origin.pushurl")
        return {each.value or "" for each in settings if each.name in names}

    added = of_origin(after) - of_origin(before)
    marks = [fingerprint(os.fsencode(each)).encode() for each in added]
    _append(_list_of(state_folder, config, "addresses"), marks)
    sources = set(addresses_in(after)).difference(addresses_in(before), ["."])
    _append(_list_of(state_folder, config, "sources"), list(map(_mark_of_source, sources)))


def is_agents_address(state_folder: str, config: str, address: str) -> bool:
    marks = _lines(_list_of(state_folder, config, "addresses"))
    return fingerprint(os.fsencode(address)).encode() in marks


def first_run(state_folder: str, workspace: str) -> int:
    """When a sandbox first started there, in nanoseconds. What is older is the person's."""
    path = f"{kept_folder_in(state_folder, workspace)}/first-run"
    if not fs.path.exists(path):
        _append(path, [b""])
    return fs.lstat(path).st_mtime_ns


def was_always_there(state_folder: str, workspace: str, item: Item) -> bool:
    """`git init` in a folder does not make its start-up files the agent's."""
    if item.role != "startup" or not is_within(item.path, item.top):
        return False
    since = first_run(state_folder, workspace)
    steps = (each for each in (item.path, *ancestors(item.path)) if len(each) > len(item.top))
    try:
        return all(fs.lstat(step).st_ctime_ns < since for step in steps)
    except OSError:
        return False


def is_stored(data: str, version: Version) -> bool:
    """Whether the repository has this content at all, in anybody's commit."""
    from cerco.core.git.objects import GitObjects

    objects = GitObjects(data)
    return any(objects.read(name) for name in blob_names(version))


def is_committed(state_folder: str, data: str, path: str, version: Version, seconds: float) -> bool:
    """`path` is relative to the work tree. Raises TimeoutError if it takes longer to tell."""
    from cerco.core.git.objects import GitObjects

    seen_when_held = _lines(_file_on_held(state_folder, data, path, version))
    count = int(seen_when_held[0]) if seen_when_held else None
    search = _Search(GitObjects(data), os.fsencode(path), version, time.monotonic() + seconds)
    indexes = (_list_of(state_folder, data, f"index {n}") for n in range(_MOST_INDEXES))
    return any(map(search.is_staged_in, indexes)) or search.run(
        _lines(_list_of(state_folder, data))[:count]
    )


class _Search:
    def __init__(self, objects: GitObjects, path: bytes, version: Version, deadline: float) -> None:
        self._objects, self._path, self._version = objects, path, version
        self._deadline = deadline
        self._blobs = blob_names(version)

    def run(self, lines: list[bytes]) -> bool:
        if not any(self._objects.read(blob) for blob in self._blobs):
            return False
        pending: deque[tuple[bytes, int]] = deque()
        agents: dict[bytes, int] = {}
        first_lost = len(lines)
        for place, line in enumerate(lines):
            tip = bytes.fromhex(line[1:].decode())
            if line[:1] == _PERSON:
                pending.appendleft((tip, place))
                continue
            if line[:1] == _STASH:
                if self._was_stashed_from_disk(tip):
                    return True
                continue
            agents.setdefault(tip, place)
            if line[:1] == _LOGGED:
                continue
            has_it = self._has_it(tip)
            if has_it:
                break  # whatever the person committed later may only have inherited it
            first_lost = min(first_lost, place) if has_it is None else first_lost
        reached: dict[bytes, int] = {}
        while pending:
            name, place = pending.popleft()
            if agents.get(name, place) < place or reached.get(name, place + 1) <= place:
                continue
            reached[name] = place
            parents = (self._objects.commit(name) or (b"", []))[1]
            # If one of the agent's commits is gone, only the commit that brings a version counts.
            if self._has_it(name) and (
                place < first_lost or all(self._has_it(each) is False for each in parents)
            ):
                return True
            pending += ((parent, place) for parent in parents)
        return False

    def is_staged_in(self, copy: str) -> bool:
        try:
            index = read_small(copy, _LARGEST_INDEX)
        except OSError:
            return False
        for blob in (each for each in self._blobs if each in index):
            with contextlib.suppress(ValueError, IndexError):
                for name, start, _ in index_entries(index, len(blob)):
                    if name == self._path and index.startswith(blob, start + 40):
                        return self._fits(int.from_bytes(index[start + 24 : start + 28]), blob)
        return False

    def _was_stashed_from_disk(self, stash: bytes) -> bool:
        """Its parents are HEAD, the index and the untracked files. A sandbox may have staged."""
        parents = (self._objects.commit(stash) or (b"", []))[1]
        if len(parents) > 2 and self._has_it(parents[2]):
            return True
        return len(parents) > 1 and bool(self._has_it(stash)) and self._has_it(parents[1]) is False

    def _has_it(self, name: bytes) -> bool | None:
        """None if the commit cannot be read."""
        if time.monotonic() > self._deadline:
            raise TimeoutError
        try:
            if (commit := self._objects.commit(name)) is None:
                return None
            mode, blob = self._objects.entry(commit[0], self._path) or (0, b"")
        except LookupError:
            return None
        return self._fits(mode, blob)

    def _fits(self, mode: int, blob: bytes) -> bool:
        is_link = self._version.kind == "link"
        gains_power = not is_link and self._version.mode & 0o100 and mode != _EXECUTABLE
        return blob in self._blobs and (mode == _LINK) == is_link and not gains_power


def blob_names(version: Version) -> set[bytes]:
    from cerco.core.git.objects import object_name

    contents = {version.content}
    if version.content.count(b"\r\n") == version.content.count(b"\n"):
        contents.add(version.content.replace(b"\r\n", b"\n"))  # as `core.autocrlf` stores it
    return {object_name(b"blob", content, length) for content in contents for length in (20, 32)}


def _mark(version: Version) -> bytes:
    is_executable = version.kind == "file" and bool(version.mode & 0o100)
    return fingerprint(
        b"%b %d %b" % (version.kind.encode(), is_executable, version.content)
    ).encode()


def _list_of(state_folder: str, *key: str) -> str:
    return f"{state_folder}/{_FOLDER}/{digest(*key)}"


def _lines(path: str) -> list[bytes]:
    try:
        lines = read_small(path, _LARGEST_LIST).split()
    except FileNotFoundError:
        return []
    # A power failure can leave a part of a line, or zeros.
    return [line for line in lines if len(line) in (41, 64, 65) and line.isalnum()]


def _append(path: str, lines: list[bytes]) -> None:
    if lines:
        _write(path, b"\n" + b"\n".join(lines))


def _write(path: str, content: bytes) -> None:
    """At the end of the file, which is made if need be."""
    make_own_folder(path.rpartition("/")[0], "XDG_STATE_HOME")
    with Descriptor(fs.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)) as fd:
        write_all(fd, content)
