"""Which edits are never made: those that the policy forbids, and those that the judge holds."""

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from cerco.core.git.index import LARGEST_INDEX
from cerco.core.git.refs import LARGEST_TABLE, objects_named_in
from cerco.core.host import fs
from cerco.core.host.disk import real_path
from cerco.core.host.folders import Host
from cerco.core.host.paths import ancestors, is_within, parent_of
from cerco.core.judge import git_history
from cerco.core.judge.editors import STARTUP_FILES
from cerco.core.judge.indirect import first_to_undo
from cerco.core.judge.inputs import (
    DiskTree,
    RecordedScope,
    own_configs,
    read_user_settings,
    repositories_in,
)
from cerco.core.judge.inventory import SIGNS_OF_REPOSITORY, Item, exempting_paths, inventory_of_all
from cerco.core.judge.places import SearchedFolders, Tree, folders_that_would_read, leaves_refs
from cerco.core.judge.verdict import HELD_CONFLICT, LARGEST_JUDGED, Verdict, Version, verdict
from cerco.core.policy.presets import PRESETS
from cerco.errors import CercoError
from cerco.undo.blocks import BLOCK, digest_of
from cerco.undo.boundary import FROZEN, HIDDEN, LIFTED, VACANT, Boundary
from cerco.undo.edited_tree import EditedTree, EditsByPath
from cerco.undo.edits import Edits
from cerco.undo.entries import Edit, Entry, basename, folder_of, folders_above, in_order, is_link
from cerco.undo.objects import Objects

_SETUP = (b"config", b"hooks")  # among git's own files, these are judged before there is a HEAD
_NAMES_A_COMMIT = re.compile(  # a path from a git folder, which may have any name
    rb"(?s)(?:worktrees/[^/]+/)?(?:HEAD|refs/.+|(?P<list>reftable/.+|packed-refs|logs/refs/stash))"
)
_AGENTS_FOLDERS = {os.fsencode(name) for each in PRESETS.values() for name in each.protects.split()}
_PASS_ONLY_AS_PERSONS = ("startup", "hook", "program", "policy")
_MOST_ROUNDS = 20

# The paths whose edits must not be made. A git config has what may be written instead, if anything.
HeldBack = dict[bytes, bytes | None]


class EditOrigin(NamedTuple):
    """What is known of where some edits come from."""

    is_original: bool = False  # they lead back to the workspace as it was before any command ran
    vouched: Collection[str] = ()  # the fingerprints of versions that are the person's own
    whole: Sequence[Edit] = ()  # all of the run's edits, of which these may be a part
    is_review: bool = False  # they are a review's, and are being applied
    named: Collection[bytes] = ()  # the paths by which that part was chosen, if any
    notes_judged: bool = False  # as in the run's record
    is_only_listed: bool = False  # they are in place already, and nothing is going to be written


class RefusedEdit(NamedTuple):
    item: Item
    version: Version
    verdict: Verdict


def fingerprint_of_entry(path: bytes, entry: Entry) -> str:
    return digest_of(b"%o %b %b" % (entry.mode, entry.digest, path)).hex()


def held_back(
    edits: Sequence[Edit], boundary: Boundary, objects: Objects, origin: EditOrigin
) -> HeldBack:
    if not edits:
        return {}
    edits = edits if isinstance(edits, Edits) else Edits(in_order(edits))
    return EditJudge(edits, boundary, objects, origin).held_back()


def _forbidden(edits: Sequence[Edit], boundary: Boundary, origin: EditOrigin) -> Iterator[bytes]:
    guarded = (p for p, level in boundary.levels.items() if level in (FROZEN, VACANT, HIDDEN))
    fixed = (path for path in guarded if path not in boundary.judged)
    above_fixed = {folder for path in fixed for folder in folders_above(path)}
    for path, _, after, _ in edits:
        level = boundary.level(path)
        if level == HIDDEN or (level in (FROZEN, VACANT) and not boundary.is_judged(path)):
            yield path
        elif after and is_link(after) and path in above_fixed and not origin.is_original:
            is_granted = boundary.levels.get(path) == LIFTED
            if not is_granted and fingerprint_of_entry(path, after) not in origin.vouched:
                yield path


def _with_contents(held: HeldBack, edits: Sequence[Edit]) -> HeldBack:
    """What lies in a folder that is not made cannot be made either."""
    unmade: set[bytes] = set()
    for edit in edits if held else ():
        if folder_of(edit.path) in unmade:
            held[edit.path] = None
        if edit.path in held and edit.makes_folder:
            unmade.add(edit.path)
    return held


class EditJudge:
    """Asks the judge about a list of edits, to find those that must not be made."""

    def __init__(
        self, edits: Edits, boundary: Boundary, objects: Objects, origin: EditOrigin
    ) -> None:
        self._boundary, self._objects, self._origin = boundary, objects, origin
        self._vouched = set(origin.vouched)
        # `held_back` fills the next four. These are the versions that did not pass,
        self.refused: dict[bytes, RefusedEdit] = {}
        # and the judged files that exist now and have an edit.
        self.edited_items: dict[bytes, Item] = {}
        # For a review, the files that a command may have left, and that the edits would have the
        # host run: a start-up file, hook or config in a folder that becomes a repository.
        self.woken: list[bytes] = []
        # For an undo, the fingerprints of the versions that it takes away and that had passed. What
        # let one pass may go too, as a clone's commits do, and it must still be able to come back.
        self.passed: list[str] = []
        self._workspace, self._in_order = boundary.workspace, edits
        self._edits = EditsByPath(edits, self._workspace)
        self._whole = EditsByPath(Edits.of(origin.whole or edits), self._workspace)
        self._at_start: dict[str, Item] = {}  # for an undo, what was judged before the run
        host = Host.current()
        self._state = objects.state_folder
        own = [self._state, parent_of(real_path(host.plain_cache(self._workspace)))]
        self.records = RecordedScope(self._state, self._is_writable, own)
        hidden = (path for path, level in boundary.levels.items() if level == HIDDEN)
        self.records.denied = list(map(self._absolute, hidden))
        # The rules also name the files of the agents in the run's policy, and of the shells.
        named = map(os.fsdecode, boundary.judged & (_AGENTS_FOLDERS | boundary.shell_files))
        startup = " ".join([STARTUP_FILES, *named])
        person = read_user_settings(own_configs(host), host.folders.home, DiskTree(), startup)
        self.records.person = person._replace(places=SearchedFolders([self._workspace], own))
        self.before = EditedTree(self._edits, lambda edit: edit.before, objects)

    def held_back(self) -> HeldBack:
        forbidden = _forbidden(self._in_order, self._boundary, self._origin)
        held: HeldBack = dict.fromkeys(forbidden)
        if self._origin.is_original:
            held |= dict.fromkeys(self._persons_own())
        if self._in_order:
            self._hold_what_would_run(held)
        return _with_contents(held, self._in_order)

    def _persons_own(self) -> Iterator[bytes]:
        """Yields the protected files whose change no command could have made, for an undo."""
        edits = {
            self._absolute(edit.path): edit
            for edit in self._in_order
            if self._boundary.level(edit.path) in (FROZEN, VACANT)
            and self._boundary.is_judged(edit.path)
            and not self._goes_with_repository(edit)
        }
        if not edits:
            return
        original = self.after({})
        sites = self._sites(edits.values())
        items = self._inventory(self.before, sites) | self._inventory(original, sites)
        for path, edit in edits.items():
            if (item := items.get(path)) is None:
                continue
            left, old = self.before.version(path), original.version(path)
            if left is None:
                is_persons = self._is_own_setup(item)
            elif left.content == HELD_CONFLICT:
                is_persons = False
            else:
                is_persons = bool(verdict(item, old, left, self.before, self.records).reason)
                if not is_persons and edit.before and item.role in _PASS_ONLY_AS_PERSONS:
                    self.passed.append(fingerprint_of_entry(edit.path, edit.before))
            if is_persons:
                yield edit.path

    def _goes_with_repository(self, edit: Edit) -> bool:
        """Undoing `git init` takes all that the folder holds; undoing a removal brings it back."""
        above = (self._edits.get(each) for each in ancestors(self._absolute(edit.path)))
        in_git = b"/.git/" in b"/" + edit.path
        is_new = self._boundary.level(edit.path) == VACANT
        return in_git and (is_new or any(each and each.makes_folder for each in above))

    def _hold_what_would_run(self, held: HeldBack) -> None:
        """Leaving an edit out changes what the others mean, so this asks until nothing is added."""
        git_history.first_run(self._state, self._workspace)  # so that no edit can be older
        sites = self._sites(self._in_order)
        # A repository that no edit touches may still run an edited file, by a link or a setting.
        # Finding those takes a walk, which a mere list of a run's changes is not worth.
        if not self._origin.is_only_listed:
            sites = sorted({*sites, *repositories_in(self._workspace)})
        if self._origin.is_original:
            self._at_start = self._inventory(self.after_whole(), sites)
        else:
            self._note_new_commits()
        known = self._inventory(self.before, sites)
        self._take_stock(known, held)
        for _ in range(_MOST_ROUNDS):
            tree = self.after(_with_contents(held, self._in_order))
            items = self._inventory(tree, sites)
            count = len(held)
            self._judge_round(tree, sites, items, known, held)
            if len(held) > count:
                continue
            if not self._origin.is_original:
                held |= dict.fromkeys(self._unplaced(items))
            if self._origin.is_review:
                new = (item for path, item in items.items() if path not in known)
                self.woken += [self._relative(e.path) for e in new if self._is_woken(e, tree)]
            return
        held |= dict.fromkeys(edit.path for edit in self._in_order)

    def _take_stock(self, known: dict[str, Item], held: HeldBack) -> None:
        """Notes the judged files that exist now, and keeps the repository's own set-up in place."""
        for path, item in known.items():
            # What a grant let in at one place must not come to pass in every repository.
            is_persons = item.role != "index" and not self.is_lifted(item)
            if is_persons and (version := self.before.version(path)):
                self.records.remember(item, version)
            if edit := self._edits.get(path):
                self.edited_items[edit.path] = item
            is_removed = edit and edit.after is None and self._boundary.level(edit.path) == FROZEN
            if is_removed and not self._origin.is_original and self._is_own_setup(item):
                held[self._relative(path)] = None

    def _judge_round(
        self,
        tree: EditedTree,
        sites: list[str],
        items: dict[str, Item],
        known: dict[str, Item],
        held: HeldBack,
    ) -> None:
        @cache
        def judge(item: Item) -> Verdict:
            # A file that a grant has exempted so far is new to the judge once that ends.
            was = known.get(item.path)
            is_known = was is not None and (self.is_lifted(item) or not self.is_lifted(was))
            if not self._needs_verdict(item, is_known, held):
                return Verdict()
            if self._is_as_at_start(item, held, tree):
                return Verdict()
            return self._verdict(item, is_known, tree)

        refused = [item for item in items.values() if judge(item).reason]
        edits = {item.path: edit for item in refused if (edit := self._edits.get(item.path))}
        edited = {path: items[path] for path, edit in edits.items() if edit.path not in held}
        first = first_to_undo(edited, judge, tree, lambda view: self._inventory(view, sites))
        for item in (item for path, item in edited.items() if path in first):
            self._hold(item, judge(item), held)
            if version := tree.version(item.path):
                self.refused[edits[item.path].path] = RefusedEdit(item, version, judge(item))
        if first:
            return
        # What is still refused is on the disk already, and some edit would wake it.
        for item in refused:
            wakers = self._wakers(item, items, held)
            held |= dict.fromkeys(wakers)
            if wakers and self._origin.is_review:
                self.woken.append(self._relative(item.path))

    def _is_as_at_start(self, item: Item, held: Collection[bytes], tree: EditedTree) -> bool:
        """Whether an undo only brings back what the host would have run before the run, too.

        Any other file may be an earlier run's, which nobody judged because nothing ran it then.
        """
        then = self._at_start.get(item.path)
        if then is None or then.role != item.role:
            return False
        made, whole = self._edits.get(item.path), self._whole.get(item.path)
        if (made and made.path in held) or (made and made.after) != (whole and whole.after):
            return False
        if item.role not in _PASS_ONLY_AS_PERSONS or not self._origin.notes_judged:
            return True
        # That inventory goes by the present settings, links and hooks, which may be newer. So this
        # gets a verdict, which passes what was noted then. What is too large was never noted.
        version = tree.version(item.path)
        return version is None or version.kind == "other"

    def after_whole(self) -> EditedTree:
        """The workspace with all of the run's edits made, and not just those that were chosen."""
        return EditedTree(self._whole, lambda edit: edit.after, self._objects)

    def _needs_verdict(self, item: Item, is_known: bool, held: HeldBack) -> bool:
        """Where an edit is not made the old file stays, which other edits may be about to wake."""
        path = self._relative(item.path)
        return path not in held or (held[path] is None and not is_known and item.role != "startup")

    def _is_woken(self, item: Item, tree: EditedTree) -> bool:
        """Tells whether this unchanged file, new to the inventory, would now run unapproved."""
        if item.role != "startup" or not self._is_writable(item.path) or self.is_lifted(item):
            return False
        version = tree.version(item.path)
        if version is None or version != self.before.version(item.path):
            return False
        is_old = git_history.was_always_there(self._state, self._workspace, item)
        return not is_old and bool(verdict(item, None, version, tree, self.records).reason)

    def _unplaced(self, items: Collection[str]) -> Iterator[bytes]:
        """Yields changed, protected files whose repository is not there to say what they are."""
        for path, before, after, _ in self._in_order:
            is_changed = before and after and after.has_content and not path.endswith(b".sample")
            is_protected = is_changed and self._boundary.level(path) == FROZEN
            is_unplaced = is_protected and self._absolute(path) not in items
            if after and is_unplaced and fingerprint_of_entry(path, after) not in self._vouched:
                yield path

    def _verdict(self, item: Item, is_known: bool, tree: EditedTree) -> Verdict:
        path, edit = item.path, self._edits.get(item.path)
        if edit is None and (is_known or item.role == "startup" or not self._is_writable(path)):
            return Verdict()
        if self.is_lifted(item):
            return Verdict()
        if edit and edit.after and fingerprint_of_entry(edit.path, edit.after) in self._vouched:
            return Verdict()
        is_index = item.role == "index"
        after = tree.version(path, LARGEST_INDEX if is_index else LARGEST_JUDGED)
        before = self.before.version(path) if is_known and not is_index else None
        if after is None or (after.content == HELD_CONFLICT and not self._origin.is_review):
            return Verdict()
        if not self._origin.is_review and git_history.was_judged(self._state, path, after):
            return Verdict()  # it was the person's at the start of some sandbox
        return verdict(item, before, after, tree, self.records)

    def _hold(self, item: Item, found: Verdict, held: HeldBack) -> None:
        milder = found.instead if found.instead != self.before.version(item.path) else None
        is_usable = milder is not None and len(milder.content) < BLOCK
        held[self._relative(item.path)] = milder.content if milder and is_usable else None
        folder = self._edits.get(item.grant)
        if folder and folder.makes_folder and item.role != "hook":
            held[folder.path] = None

    def _wakers(self, item: Item, items: dict[str, Item], held: Collection[bytes]) -> list[bytes]:
        """Returns the paths of the edits that may make the host act on `item`."""

        def still_made(paths: Iterable[str]) -> list[Edit]:
            edits = filter(None, map(self._edits.get, paths))
            return [edit for edit in edits if edit.after and edit.path not in held]

        for folder in ancestors(item.path):
            signs = still_made(f"{folder}/{name}" for name in SIGNS_OF_REPOSITORY)
            if new := [edit.path for edit in signs if edit.before is None]:
                return new
        leading = ("pointer", "link", "config", "include", "hook")
        return [e.path for e in still_made(p for p, each in items.items() if each.role in leading)]

    def after(self, held: HeldBack) -> EditedTree:
        """The workspace with the edits made, apart from those that are `held`."""
        unmade = {path for path, content in held.items() if content is None}
        tree = EditedTree(
            self._edits, lambda e: e.before if e.path in unmade else e.after, self._objects
        )
        for path, content in held.items():
            if content is not None:
                tree.take(self._absolute(path), content)
        return tree

    def _sites(self, edits: Iterable[Edit]) -> list[str]:
        """The folders around these edits that git or an editor may open, before or after them."""
        sites, seen = {self._workspace}, set()
        signs = {name.lower().encode() for name in SIGNS_OF_REPOSITORY}.union(_SETUP)
        for edit in edits:
            folder, _, name = edit.path.rpartition(b"/")
            if name.lower() in signs:
                sites.add(self._absolute(folder))
            if is_link(edit.after) or self._may_leave_refs(edit):
                sites.add(self._absolute(edit.path))
            for above in folders_above(edit.path):
                if above in seen:
                    break
                seen.add(above)
                place = self._absolute(above)
                if any(fs.path.lexists(f"{place}/{sign}") for sign in (".git", "HEAD")):
                    sites.add(place)
                if basename(above).lower() in _SETUP:
                    sites.add(parent_of(place))
        outer = (top for top in ancestors(self._workspace) if fs.path.lexists(f"{top}/.git"))
        return sorted(sites.union(islice(outer, 1)))

    def _may_leave_refs(self, edit: Edit) -> bool:
        if not (edit.after and folders_that_would_read(f"/{os.fsdecode(edit.path)}")):
            return False
        return leaves_refs(self._start_of(edit.after))

    def _start_of(self, entry: Entry) -> bytes:
        """Returns its first block, or nothing if it was not kept and so cannot be written."""
        with contextlib.suppress(OSError, CercoError):
            return next(iter(self._objects.chunks(entry)), b"") if entry.has_content else b""
        return b""

    def _inventory(self, tree: Tree, sites: list[str]) -> dict[str, Item]:
        return inventory_of_all(sites, tree, self.records.person, self._workspace)

    def _note_new_commits(self) -> None:
        """Records them as the agent's, or the next sandbox would take them for the person's."""
        commits: dict[bytes, set[bytes]] = {}
        for path, _, after, _ in self._in_order:
            if not (b"HEAD" in path or b"ref" in path) or not after or not after.has_content:
                continue
            for data in {b"", *folders_above(path)} if after.size <= LARGEST_TABLE else ():
                if found := _NAMES_A_COMMIT.fullmatch(path[len(data) :].lstrip(b"/")):
                    chunks = self._objects.chunks(after)
                    content = b"".join(chunks) if found["list"] else self._start_of(after)[:65]
                    commits.setdefault(data, set()).update(objects_named_in(content))
        for data in filter(commits.get, commits):
            git_history.note_agents_commits(self._state, self._absolute(data), commits[data])

    def _is_own_setup(self, item: Item) -> bool:
        is_setup = item.role in ("config", "hook", "pointer") and "/.git/" in f"{item.path}/"
        return is_setup and item.top == self._workspace

    def is_lifted(self, item: Item) -> bool:
        covering = exempting_paths(item.path, item.grant)
        inside = (path for path in covering if is_within(path, self._workspace))
        return any(self._boundary.levels.get(self._relative(path)) == LIFTED for path in inside)

    def _is_writable(self, path: str) -> bool:
        return any(is_within(path, root) for root in self._boundary.writable)

    def _absolute(self, path: bytes) -> str:
        return f"{self._workspace}/{os.fsdecode(path)}".rstrip("/")

    def _relative(self, path: str) -> bytes:
        return os.fsencode(path.removeprefix(f"{self._workspace}/"))
