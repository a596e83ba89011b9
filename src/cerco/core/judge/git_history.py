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

Each list is a file that is only appended to, and is named by a digest of what it is about. Other
lists in the same folder hold fingerprints of the person's versions and of a sandbox's addresses.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections import deque

from cerco.core.git import gitconfig, refs
from cerco.core.git.checkouts import read_config
from cerco.core.git.index import STAT_SIZE, index_entries, mode_of_entry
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
# A line in a repository's list is one of these four letters, and then a commit's name.
_PERSON, _AGENT = b"p", b"a"
_STASH = b"s"  # one of the person's that has been covered by another
_LOGGED = b"l"  # first seen in the list of stashes after a sandbox, which may have written it there
_STASHES = "logs/refs/stash"
_MOST_LOGGED = 500  # commits taken from one reflog
_MOST_INDEXES = 8
_LARGEST_INDEX = 16 << 20  # of which a copy is kept
_UNFOLLOWED = ".unfollowed"  # the ending of the marker that `stop_following` puts beside a list
_LARGEST_LIST = 256 << 20
_LINK, _EXECUTABLE = 0o120000, 0o100755


def note_tips(state_folder: str, data: str, *, is_agents: bool) -> None:
    """Add the commits that references name now to the repository's list."""
    path = _list_of(state_folder, data)
    has_gap = fs.path.exists(path + _UNFOLLOWED)
    _note_as_used(state_folder, data)
    whose = _AGENT if is_agents or has_gap else _PERSON
    tips = refs.tips_of(data)
    stashes = refs.moves_in(f"{data}/{_STASHES}")
    if whose == _PERSON and not tips <= _commits_in(path):
        fetched, pushed = _exchanged_with_agents_remotes(state_folder, data)
        _note(path, pushed & tips, _PERSON)
        _note(path, fetched, _AGENT)
        _note_covered_stashes(path, stashes, tips)
    _note(path, tips, whose)
    if whose == _AGENT and stashes:  # `git stash pop` on the host makes a tip of the next one
        logged = {new for _, new in stashes} - _commits_in(path)
        _append(path, [_LOGGED + name for name in sorted(logged)])
    if has_gap and not is_agents:
        with contextlib.suppress(FileNotFoundError):
            fs.unlink(path + _UNFOLLOWED)


def _exchanged_with_agents_remotes(state_folder: str, data: str) -> tuple[set[bytes], set[bytes]]:
    """The commits that were fetched from the agent's remotes, and those that were pushed to them.

    A remote is the agent's if it lies within the work tree, or if a sandbox set its address and the
    person has not listed that under `cerco.push`.
    """
    config = f"{data}/config"
    top = data.partition("/.git/")[0].removesuffix("/.git")
    settings = read_config(config)
    own = {_source_fingerprint(each.value or "") for each in settings if each.name == "cerco.push"}
    sources = set(_lines(_list_of(state_folder, config, "sources"))) - own

    def is_agents(address: str) -> bool:
        folder = folder_named_by(address)
        is_inside = folder not in (None, ".") and is_within(real_path(join(top, address)), top)
        return is_inside or _source_fingerprint(address) in sources

    fetched = {commit for commit, address in refs.last_fetched(data) if is_agents(address)}
    pushed = set()
    urls = (each for each in settings if each.pattern == "remote.*.url")
    remotes = {each.subsection for each in urls if is_agents(each.value or "")}
    for each in settings:
        if each.pattern == "remote.*.fetch" and each.subsection in remotes:
            destination = _destination_of(each.value or "")
            fetched |= refs.tips_of(data, destination)
            pushed |= refs.pushed_to(data, destination)
    return set(filter(refs.is_object_name, fetched)), pushed


def _destination_of(refspec: str) -> str:
    """The reference, or the folder of references, to which a fetch writes."""
    destination, star, _ = refspec.partition(":")[2].partition("*")
    if star:
        destination = destination.rpartition("/")[0]
    return destination if destination.startswith("refs/") and ".." not in destination else "refs"


def _source_fingerprint(address: str) -> bytes:
    """Git leaves a user's name and the ending ".git" out of FETCH_HEAD."""
    place = address.rpartition("://")[2].rpartition("@")[2].rstrip("/").removesuffix(".git")
    return _address_fingerprint(place.rstrip("/"))


def _address_fingerprint(address: str) -> bytes:
    return fingerprint(os.fsencode(address)).encode()


def _note_covered_stashes(path: str, stashes: list[tuple[bytes, bytes]], tips: set[bytes]) -> None:
    """Note the stashes that the person has pushed since the last look, beneath the top one.

    A sandbox cannot foresee the name of the person's stash, so git wrote the line that has it, with
    the value that the reference had before. If that is new too, the same holds for its line.
    """
    if len(stashes) < 2 or stashes[-1][1] not in tips:
        return
    seen = _commits_in(path)
    found = []
    expected = stashes[-1][1]
    for old, new in reversed(stashes[-_MOST_LOGGED:]):
        if new != expected or new in seen:
            break
        found.append(_STASH + new)
        expected = old
    _append(path, found[1:])


def note_initial_state(state_folder: str, data: str, workspace: str) -> None:
    """Keep what the reflogs and the index have, if no sandbox can have written to them yet.

    `data` belongs to the workspace's own repository, which each start there marks as used. A review
    in a folder further up marks nothing, so no sandbox may ever have run in such a folder.
    """
    path = _list_of(state_folder, data)
    if fs.path.exists(path) or not _note_as_used(state_folder, data):
        return
    if any(fs.path.exists(kept_folder_in(state_folder, each)) for each in ancestors(workspace)):
        return
    folders = refs.git_folders_of(data)[:_MOST_INDEXES]
    logs = [f"{data}/{_STASHES}", *(f"{folder}/logs/HEAD" for folder in folders)]
    _note(path, {new for log in logs for _, new in refs.moves_in(log)[-_MOST_LOGGED:]}, _PERSON)
    for number, folder in enumerate(folders):
        with contextlib.suppress(OSError):  # without a copy, its versions are merely held
            index = read_small(f"{folder}/index", _LARGEST_INDEX)
            _append_bytes(_list_of(state_folder, data, f"index {number}"), index)


def _note_as_used(state_folder: str, data: str) -> bool:
    """Mark a repository by its inode, which outlasts a rename. Returns whether the mark is new."""
    try:
        marker = _list_of(state_folder, str(fs.lstat(data).st_ino), "used")
    except OSError:
        return False
    is_news = not fs.path.exists(marker)
    if is_news:
        _append(marker, [b""])
    return is_news


def stop_following(state_folder: str, data: str, *, is_agents: bool) -> None:
    """Stop looking as commands begin and end. What is new at the next look is then the agent's."""
    marker = _list_of(state_folder, data) + _UNFOLLOWED
    if not fs.path.exists(marker):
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
    """Note a version as the person's, so that `git stash pop` can bring it back uncommitted."""
    if not was_there(state_folder, path, version):
        _append(_list_of(state_folder, path, "versions"), [_version_fingerprint(version)])


def was_there(state_folder: str, path: str, version: Version) -> bool:
    return _version_fingerprint(version) in _lines(_list_of(state_folder, path, "versions"))


def note_judged(state_folder: str, path: str, version: Version) -> None:
    """Note what the host would run as a run or checkpoint begins. An undo may bring that back."""
    if not was_judged(state_folder, path, version):
        _append(_list_of(state_folder, path, "judged"), [_version_fingerprint(version)])


def was_judged(state_folder: str, path: str, version: Version) -> bool:
    return _version_fingerprint(version) in _lines(_list_of(state_folder, path, "judged"))


def note_held(state_folder: str, item: Item, version: Version) -> None:
    """Note how long the list was when this version was first held.

    The index may have the version, and so would the person's next commit or stash. That is no
    consent, so only the commits that have been seen by now can make it theirs.
    """
    file = _list_of_held(state_folder, item.data, item.path.removeprefix(f"{item.top}/"), version)
    if item.data and not _lines(file):
        _append(file, [b"%064d" % len(_lines(_list_of(state_folder, item.data)))])


def _list_of_held(state_folder: str, data: str, path: str, version: Version) -> str:
    """Versions that differ only in mode or line endings share a list, as they may share a blob."""
    text = Version(version.kind, version.content.replace(b"\r\n", b"\n"))
    return _list_of(state_folder, data, path, f"held {_version_fingerprint(text).decode()}")


def note_addresses(state_folder: str, config: str, old: Version | None, new: Version) -> None:
    """Note the addresses that a sandbox has added to a config.

    The preset `git-push` must not serve them, and what is fetched from them is not the person's.
    """
    before, after = (
        gitconfig.parse_leniently(each.content if each else b"") for each in (old, new)
    )

    def of_origin(settings: list[gitconfig.Setting]) -> set[str]:
        names = ("remote.origin.url", "remote.origin.pushurl")
        return {each.value or "" for each in settings if each.name in names}

    added = of_origin(after) - of_origin(before)
    _append(_list_of(state_folder, config, "addresses"), list(map(_address_fingerprint, added)))
    sources = set(addresses_in(after)).difference(addresses_in(before), ["."])
    _append(_list_of(state_folder, config, "sources"), list(map(_source_fingerprint, sources)))


def is_agents_address(state_folder: str, config: str, address: str) -> bool:
    return _address_fingerprint(address) in _lines(_list_of(state_folder, config, "addresses"))


def first_run(state_folder: str, workspace: str) -> int:
    """When a sandbox first started there, in nanoseconds. What is older is the person's."""
    path = f"{kept_folder_in(state_folder, workspace)}/first-run"
    if not fs.path.exists(path):
        _append(path, [b""])
    return fs.lstat(path).st_mtime_ns


def was_always_there(state_folder: str, workspace: str, item: Item) -> bool:
    """Whether a start-up file predates the first run. `git init` does not make it the agent's."""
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
    """Whether the person has committed this version at `path`, which is relative to the work tree.

    Raises TimeoutError if it takes more than `seconds` to tell.
    """
    from cerco.core.git.objects import GitObjects

    seen_when_held = _lines(_list_of_held(state_folder, data, path, version))
    count = int(seen_when_held[0]) if seen_when_held else None
    deadline = time.monotonic() + seconds
    search = _CommitSearch(GitObjects(data), os.fsencode(path), version, deadline)
    for number in range(_MOST_INDEXES):
        if search.is_staged_in(_list_of(state_folder, data, f"index {number}")):
            return True
    return search.is_in_persons_commits(_lines(_list_of(state_folder, data))[:count])


class _CommitSearch:
    """Looks for one version of one file in a repository's history."""

    def __init__(self, objects: GitObjects, path: bytes, version: Version, deadline: float) -> None:
        self._objects, self._path, self._version = objects, path, version
        self._deadline = deadline
        self._blobs = blob_names(version)

    def is_in_persons_commits(self, lines: list[bytes]) -> bool:
        """`lines` is the repository's list. A commit's place in it tells when it was first seen."""
        if not any(self._objects.read(blob) for blob in self._blobs):
            return False
        persons: deque[tuple[bytes, int]] = deque()
        agents: dict[bytes, int] = {}
        first_lost = len(lines)  # the place of the first of the agent's commits that is gone
        for place, line in enumerate(lines):
            whose, tip = line[:1], bytes.fromhex(line[1:].decode())
            if whose == _PERSON:
                persons.appendleft((tip, place))
            elif whose == _STASH:
                if self._was_stashed_from_disk(tip):
                    return True
            else:
                agents.setdefault(tip, place)
                has_it = False if whose == _LOGGED else self._has_it(tip)
                if has_it:
                    break  # whatever the person committed later may only have inherited it
                if has_it is None:
                    first_lost = min(first_lost, place)
        return self._walk(persons, agents, first_lost)

    def _walk(
        self, pending: deque[tuple[bytes, int]], agents: dict[bytes, int], first_lost: int
    ) -> bool:
        """Go back from the person's commits, as far as any of the agent's that was seen earlier."""
        reached: dict[bytes, int] = {}
        while pending:
            name, place = pending.popleft()
            if agents.get(name, place) < place or reached.get(name, place + 1) <= place:
                continue
            reached[name] = place
            parents = self._parents_of(name)
            # If one of the agent's commits is gone, only the commit that brings a version counts.
            if self._has_it(name) and (
                place < first_lost or all(self._has_it(each) is False for each in parents)
            ):
                return True
            pending += ((parent, place) for parent in parents)
        return False

    def _parents_of(self, name: bytes) -> list[bytes]:
        commit = self._objects.commit(name)
        return commit.parents if commit else []

    def is_staged_in(self, copy: str) -> bool:
        try:
            index = read_small(copy, _LARGEST_INDEX)
        except OSError:
            return False
        for blob in (each for each in self._blobs if each in index):
            with contextlib.suppress(ValueError, IndexError):
                for name, start, _ in index_entries(index, len(blob)):
                    if name == self._path and index.startswith(blob, start + STAT_SIZE):
                        return self._fits(mode_of_entry(index, start), blob)
        return False

    def _was_stashed_from_disk(self, stash: bytes) -> bool:
        """A stash's parents are HEAD, the index and the untracked files.

        What came from the index does not count, since a sandbox may have staged it.
        """
        parents = self._parents_of(stash)
        if len(parents) > 2 and self._has_it(parents[2]):
            return True
        return len(parents) > 1 and bool(self._has_it(stash)) and self._has_it(parents[1]) is False

    def _has_it(self, name: bytes) -> bool | None:
        """Whether a commit has the version at the path, or None if the commit cannot be read."""
        if time.monotonic() > self._deadline:
            raise TimeoutError
        try:
            commit = self._objects.commit(name)
            if commit is None:
                return None
            mode, blob = self._objects.entry(commit.tree, self._path) or (0, b"")
        except LookupError:
            return None
        return self._fits(mode, blob)

    def _fits(self, mode: int, blob: bytes) -> bool:
        is_link = self._version.kind == "link"
        adds_execute_bit = not is_link and self._version.mode & 0o100 and mode != _EXECUTABLE
        return blob in self._blobs and (mode == _LINK) == is_link and not adds_execute_bit


def blob_names(version: Version) -> set[bytes]:
    """Every name under which git may store this content."""
    from cerco.core.git.objects import object_name

    contents = {version.content}
    if version.content.count(b"\r\n") == version.content.count(b"\n"):
        contents.add(version.content.replace(b"\r\n", b"\n"))  # as `core.autocrlf` stores it
    return {object_name(b"blob", content, length) for content in contents for length in (20, 32)}


def _version_fingerprint(version: Version) -> bytes:
    is_executable = version.kind == "file" and bool(version.mode & 0o100)
    described = b"%b %d %b" % (version.kind.encode(), is_executable, version.content)
    return fingerprint(described).encode()


def _list_of(state_folder: str, *key: str) -> str:
    return f"{state_folder}/{_FOLDER}/{digest(*key)}"


def _lines(path: str) -> list[bytes]:
    try:
        lines = read_small(path, _LARGEST_LIST).split()
    except FileNotFoundError:
        return []
    # A power failure can leave a part of a line, or zeros.
    return [line for line in lines if len(line) in (41, 64, 65) and line.isalnum()]


def _commits_in(path: str) -> set[bytes]:
    return {line[1:] for line in _lines(path)}


def _append(path: str, lines: list[bytes]) -> None:
    if lines:
        _append_bytes(path, b"\n" + b"\n".join(lines))


def _append_bytes(path: str, content: bytes) -> None:
    make_own_folder(path.rpartition("/")[0], "XDG_STATE_HOME")
    with Descriptor(fs.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)) as fd:
        write_all(fd, content)
