"""Decides whether each new version of a git or start-up file stays, or is held for the person.

Every such file has a known version: the last that was the person's, or that passed the judge. One
that differs from it is the person's if no sandbox is busy, if a mount keeps the sandbox from
writing the file, or if `authorship` knows that it was made outside. Any other goes before the
judge. If it does not pass, the known version is put back, and the agent's is held for the person.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager

from cerco.core.denials import Denial
from cerco.core.git.index import LARGEST_INDEX
from cerco.core.host.files import open_regular
from cerco.core.host.folders import PROJECT_FILE, kept_folder_in
from cerco.core.host.light_typing import TYPE_CHECKING, NamedTuple
from cerco.core.host.paths import ancestors, is_within, parent_of
from cerco.core.judge import git_history
from cerco.core.judge.inputs import DiskTree, RecordedScope
from cerco.core.judge.inventory import Item, Role, UserSettings
from cerco.core.judge.verdict import PASSES, Verdict, Version, target_of, verdict
from cerco.core.linux.guard.baseline import Baseline
from cerco.core.linux.guard.discovery import MISSING, Stamp, stamp_of
from cerco.core.linux.guard.histories import (
    AT_THE_END,
    Histories,
    is_from_git,
    is_in_work_tree,
    may_yet_be_stored,
)
from cerco.core.linux.guard.sites import JudgedScope, Sites, StampingTree
from cerco.core.policy.loader import displaced
from cerco.core.policy.loader.trust import is_vouched_for
from cerco.errors import CercoError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

if TYPE_CHECKING:
    from cerco.core.held import Held
    from cerco.core.linux.guard.holding import Holder
    from cerco.core.linux.guard.marks import Marks
    from cerco.core.linux.guard.moves import Moves


# Git creates a file and then fills it. For this long, a half-written one gets no verdict.
_WRITING_SECONDS = 0.015
# Git also replaces a file by removing it first. For this long, it counts as what was there before.
_REPLACING_SECONDS = 2
# The host can see a file while its history is searched, so a long search waits until it is held.
_QUICK_SEARCH, _LONG_SEARCH = 0.015, 10.0
# Git on the host writes these anew from what it has read, which a command may just have changed.
_REWRITTEN = ("config", "include", "pointer", "remote", *AT_THE_END)
_MOST_TRIES = 8  # to repair one file while the sandbox is paused
_SIGURG = 23
_ONLY_ON_DISK = "Git has the new version all the same; only the file on your disk is as before"

Pause = Callable[[], AbstractContextManager[object]]


class NewVersion(NamedTuple):
    items: list[Item]  # one for each site that leads to it
    sites: list[str]
    version: Version


class RejectedVersion(NamedTuple):
    item: Item
    version: Version | None  # None for a file that is gone and must come back
    verdict: Verdict = PASSES
    was_cut_short: bool = False  # the search of the history


class JudgedFiles:
    def __init__(
        self, judged_scope: JudgedScope, baseline: Baseline, state_folder: str, quarantine: str
    ) -> None:
        self.judged_scope, self.baseline = judged_scope, baseline
        self.sites = Sites(judged_scope, state_folder)
        self.known: dict[str, Version] = {}
        # The config, hooks and pointer of the workspace's own repository, which must not go.
        self.anchored: set[str] = set()
        self.released: set[str] = set()  # from their mounts, since the sandbox was last idle
        # Mounts a held version over its stand-in. None if nothing can.
        self.show: Callable[[Held], None] | None = None
        self.is_made_outside: Callable[[str], bool] = lambda _: False
        self.has_news = False  # for the journal
        self._state, self._quarantine = state_folder, quarantine
        self._held_folder = f"{kept_folder_in(state_folder, judged_scope.workspace)}/held"
        self._records = RecordedScope(state_folder, self._is_writable, judged_scope.cercos_own)
        self._records.denied = judged_scope.denied
        self._holder: Holder | None = None
        self._marks: Marks | None = None
        self._to_show: dict[str, Held] = {}
        self._moves: Moves | None = None
        self._has_accepted = False
        self._items: dict[str, Item] = {}
        self._gone: dict[str, tuple[Version, float]] = {}
        self._writing_since: dict[str, float] = {}
        self._postponed: set[str] = set()  # sites with something to do once a command has ended
        # For a sandbox's version that passed as inert: its role then, and the person's version.
        self._passed: dict[str, tuple[Role, Version | None]] = {}
        self._histories = Histories(state_folder, self.sites, judged_scope.tops, self._is_writable)
        self._began = time.time()
        self._policy_since: dict[str, float] = {}  # when each one's known version became that

    def begin(self, inherited: dict[str, Version] | None, *, is_shared: bool) -> None:
        """`inherited` is what a busy neighbour knows. `is_shared`: one is using this repository."""
        git_history.first_run(self._state, self.judged_scope.workspace)
        self.sites.begin()
        self.sites.refresh(StampingTree(is_contested=False))
        for site in self.sites.by_folder.values():
            self.known |= site.versions
            self._items |= site.items
        if inherited is not None:
            ours = {path: self.known[path] for path in self.known if not self._is_judged(path)}
            self.known = {**ours, **inherited}
            self._items = {path: item for path, item in self._items.items() if path in self.known}
            self.sites.doubt(self.sites.by_folder)
        for folder in self.sites.by_folder:
            self._take_as_persons(folder)
        if self._has_held:
            self.holder.changes.follow_moves(self.sites.by_folder, may_drop=inherited is None)
        for data in () if is_shared else self._records.outer.values():
            git_history.note_initial_state(self._state, data, self.judged_scope.workspace)
        self._histories.follow(self.sites.by_folder, is_agents=is_shared)
        self.note_tips(is_agents=is_shared)

    def item_at(self, path: str) -> list[Item]:
        sites = self.sites.by_folder.values() if path in self.known else ()
        return [site.items[path] for site in sites if path in site.items]

    def still_to_show(self) -> list[Held]:
        """The versions that earlier sandboxes held, if the host's files are as those left them."""
        if not self._has_held:
            return []
        for held in self.holder.changes.all():
            if self._is_judged(held.path) and (blank := self.holder.blank_again(held)):
                self.known[held.path], self.has_news = blank, True
        return [
            held
            for held in self.holder.changes.all()
            if held.is_shown
            and (version := self.known.get(held.path))
            and version.kind != "other"
            and os.fsdecode(version.content) == held.left
            and self._is_judged(held.path)
        ]

    def work_trees_with_mounts(self) -> set[str]:
        return {item.top for path, item in self._items.items() if self._is_mounted(path)}

    def unmounted(self) -> list[str]:
        """The files that should have a mount, such as one that a checkout has replaced."""
        ruled = set(self.baseline.judged)
        return [
            path
            for path, item in self._items.items()
            if item.role not in ("pointer", "link", "remote", *AT_THE_END)
            and (item.top in self.judged_scope.tops or not ruled.isdisjoint((path, item.grant)))
            and self._is_judged(path, item.grant)
            and self.known[path].kind == "file"
            and not self._is_mounted(path)
        ]

    def adopt(self, is_neighbour_busy: Callable[[], bool]) -> bool:
        """No process is alive, so a change is the person's. Returns whether mounts may be due."""
        self.sites.person_has_changed()
        self.sites.doubt(self._postponed)
        tree = StampingTree(is_contested=False)
        done = self.sites.refresh(tree)
        changes = self._changes(done)
        if changes and is_neighbour_busy():  # its own guard will judge them
            self.sites.doubt(done)
            return False
        has_changed = bool(changes or self.released or self._has_accepted)
        self._has_accepted = False
        self._postponed, self.released = set(), set()
        for path, change in changes.items():
            self._know(path, change.version, change.items[0], is_persons=True)
        self._forget_gone(done, is_persons=True)
        for folder in done:
            self._take_as_persons(folder)
        if changes and self._has_held:
            self.holder.changes.follow_moves(self.sites.by_folder)
        self._histories.follow(done, is_agents=bool(done) and is_neighbour_busy())
        return has_changed

    def judge(
        self, pause: Pause, *, is_final: bool, is_hosts: Callable[[str], bool] | None = None
    ) -> list[Denial]:
        """Until `is_final`, git may be in the middle of something."""
        if (marks := self.marks if is_final else self._marks) and marks.stand_ins.put_back():
            self.sites.poll()
            self.has_news = True
        denials = self._judge(pause, is_final, is_hosts)
        passed_over = marks.not_committed(int(self._began * 1e9)) if marks else []
        return [*denials, *(self.holder.not_committed(path) for path in passed_over)]

    def _judge(
        self, pause: Pause, is_final: bool, is_hosts: Callable[[str], bool] | None
    ) -> list[Denial]:
        person = self.sites.person
        self.sites.person_has_changed()
        if is_final:
            self.sites.finder.look_into_closed()
            self.sites.doubt(self._postponed)
            self._postponed = set()
        refused = self._look(is_final, person, is_hosts, _QUICK_SEARCH)
        # Pausing takes longer than a repair, so it comes first only if git may be at work there.
        urgent = [each for each in refused if not self._may_be_gits(each)]
        denials = [denial for each in urgent for denial in self._repair(each)]
        if len(urgent) == len(refused) and not self._to_show and not (is_final and refused):
            return denials
        with pause():
            # The first look raced with the command. One repair can also uncover another.
            tries: Counter[str] = Counter()
            while True:
                self.sites.poll()
                refused = self._look(is_final, self.sites.person, is_hosts, 0)
                tries.update(each.item.path for each in refused)
                if all(tries[each.item.path] > _MOST_TRIES for each in refused):
                    break
                denials += [denial for each in refused for denial in self._repair(each)]
            while self._to_show and self.show:
                self.show(self._to_show.popitem()[1])
        return denials

    def offer(self, path: str, version: Version) -> tuple[Verdict, list[Denial]]:
        """Judge a version that has not reached its place yet, and hold it if it does not pass."""
        self._records.patience = _LONG_SEARCH
        items = self.item_at(path)
        if not items or not self._is_judged(path, items[0].grant):
            return PASSES, []
        found = self._verdict(items, version, DiskTree())
        if not found.reason:
            return found, []
        if self._edits_stand_in(items[0], version):
            return found, [self.holder.refuse_edit(items[0])]
        return found, [self.holder.keep(items[0], version, found.reason, self.known[path])]

    def will_replace(self, path: str, version: Version | None) -> None:
        """The supervisor is about to write this version, or to remove the file."""
        if items := self.item_at(path):
            if version:
                self._know(path, version, items[0], is_persons=False)
            else:
                self._retire(items[0], None)

    def will_move(self, source: str, target: str) -> None:
        """A folder is about to be renamed. What git brought to a work tree in it must go along."""
        brought = self._marks.brought if self._marks else {}
        if any(is_within(path, source) for path in brought):
            paths = self.known.keys() & self._items.keys() & brought.keys()
            self.moves.expect(source, target, {p: (self._items[p], self.known[p]) for p in paths})

    def _follow_moves(self, changes: dict[str, NewVersion]) -> None:
        """A stand-in that has arrived is no new version, and stands for the same one as before."""
        if not changes or not (self._moves or self._has_held):
            return
        changed = {path: (each.items, each.version) for path, each in changes.items()}
        arrived = self.moves.arrived(changed)
        if new := {path: each for path, each in changed.items() if not self._before(path)}:
            known = {path: version for path, (version, _) in self._gone.items()} | self.known
            arrived += self.moves.moved_outside(new, known, self.sites.by_folder)
        for held in arrived:
            if change := changes.pop(held.path, None):
                self._know(held.path, change.version, change.items[0], is_persons=False)
                if held.is_shown and self.show:
                    self._to_show[held.path] = held

    def keeps_inside(self, item: Item, version: Version) -> bool:
        """Whether this is Claude Code saving an answer, which has now gone to its own settings."""
        is_its_file = item.path.endswith("/.claude/settings.local.json")
        if not is_its_file or ".claude" not in self.judged_scope.startup.split():
            return False
        if not self._is_judged(item.path, item.grant) or is_from_git(item, version):
            return False
        from cerco.core.linux.guard.claude_permissions import keep_inside

        return keep_inside(
            self._state, self.judged_scope.workspace, self._before(item.path), version
        )

    def note_tips(self, *, is_agents: bool, everywhere: bool = False) -> None:
        """Call as the sandbox becomes busy or idle, to tell whose the new commits are."""
        for data in self._histories.unnoted if is_agents else ():
            self._records.origins_of(data, parent_of(data))  # a clone's commits were there first
        self._histories.note_tips(is_agents=is_agents, everywhere=everywhere)

    @property
    def has_unnoted_tips(self) -> bool:
        return bool(self._histories.unnoted or self.sites.finder.touched)

    @property
    def is_at_rest(self) -> bool:
        """Whether there is nothing to judge or adopt until the watch stirs."""
        is_due = self._postponed or self.released or self._has_accepted or self.has_unnoted_tips
        return self.sites.is_at_rest and not is_due

    @property
    def holder(self) -> Holder:
        if self._holder is None:
            from cerco.core.linux.guard.holding import Holder

            self._holder = Holder(self._state, self.judged_scope.workspace, self._quarantine)
        return self._holder

    @property
    def marks(self) -> Marks | None:
        """None while no index needs any."""
        if self._marks is None and (self.judged_scope.denied or self._has_held):
            from cerco.core.linux.guard.marks import Marks

            self._marks = Marks(self.holder.changes, self.judged_scope.denied, self._is_writable)
            self._marks.known_at = lambda path: self.known.get(path)
        return self._marks

    @property
    def moves(self) -> Moves:
        if self._moves is None:
            from cerco.core.linux.guard.moves import Moves

            self._moves = Moves(self.holder.changes)
        return self._moves

    @property
    def held_stamp(self) -> Stamp:
        """It changes with each record of a held version."""
        return stamp_of(self._held_folder) if self._holder else MISSING

    @property
    def _has_held(self) -> bool:
        return os.path.isdir(self._held_folder)

    def _is_writable(self, path: str) -> bool:
        return self.baseline.is_writable(path)

    def _is_judged(self, path: str, grant: str = "") -> bool:
        """A grant of the path lifts that, as does one of any folder up to `grant`."""
        lifted = self.baseline.lifted
        is_within_lifted = grant and any(is_within(path, e) and is_within(e, grant) for e in lifted)
        is_lifted = path in lifted or grant in lifted or is_within_lifted
        return self._is_writable(path) and not is_lifted

    def _is_mounted(self, path: str) -> bool:
        expected = self.baseline.expected
        found = (expected.get(each) for each in (path, *ancestors(path)))
        return path not in self.released and any(e and e.kind == "mounted" for e in found)

    def _changes(self, folders: Collection[str]) -> dict[str, NewVersion]:
        changes: dict[str, NewVersion] = {}
        for folder in folders:
            site = self.sites.by_folder.get(folder)
            for path, version in site.versions.items() if site else ():
                if site and self.known.get(path) != version:
                    change = changes.setdefault(path, NewVersion([], [], version))
                    change.items.append(site.items[path])
                    change.sites.append(folder)
        return changes

    def _look(
        self,
        is_final: bool,
        earlier_person: UserSettings,
        is_hosts: Callable[[str], bool] | None,
        patience: float,
    ) -> list[RejectedVersion]:
        """Accepts what passes. Returns the rest."""
        tree = StampingTree(is_contested=True, may_unlock=self._is_writable)
        disk, done = tree.disk, self.sites.refresh(tree)
        self._doubt_new_roles(done)
        changes = self._changes(done)
        self._follow_moves(changes)
        hosts = {
            path
            for path, change in changes.items()
            if not self._is_judged(path, change.items[0].grant)
            or self._is_mounted(path)
            or (is_hosts and is_hosts(path))
            or (change.items[0].role not in _REWRITTEN and self.is_made_outside(path))
            or (change.items[0].role == "policy" and self._is_newly_trusted(path, change.version))
        }
        named = self._named_by_host(changes, hosts, earlier_person, tree)
        if tree.disk is disk:  # or the two inventories were not of the same files
            hosts |= named
        refused = []
        for path, change in changes.items():
            item, version = change.items[0], change.version
            if path in hosts or all(map(self._was_always_there, change.items)):
                self._know(path, version, item, is_persons=True)
            elif item.role in AT_THE_END and not is_final:
                self._postponed.update(change.sites)
            else:
                self._records.patience, self._records.ran_out_of_time = patience, False
                found = self._verdict(change.items, version, tree)
                if not found.reason:
                    try:
                        self._know(path, version, item, is_persons=False)
                        continue
                    except (OSError, CercoError):
                        found = Verdict("Cerco could not record the change", self._before(path))
                self.sites.doubt(change.sites)
                if is_final or not self._is_unfinished(item, version, tree):
                    refused.append(
                        RejectedVersion(item, version, found, self._records.ran_out_of_time)
                    )
        self._look_after_open_files(done, tree, is_final)
        self._histories.follow(done, is_agents=True)
        missing = self._forget_gone(done, is_persons=False, is_hosts=is_hosts)
        if missing and is_final:
            self.sites.doubt(self.judged_scope.tops)
        return [*refused, *(RejectedVersion(item, None) for item in missing if is_final)]

    def _doubt_new_roles(self, folders: Collection[str]) -> None:
        """Text that passed as an inert config may yet be a script, if it turns up as a hook."""
        sites = filter(None, map(self.sites.by_folder.get, folders if self._passed else ()))
        for site in sites:
            for path in self._passed.keys() & site.items.keys():
                if site.items[path].role != self._passed[path][0]:
                    persons = self._passed.pop(path)[1]
                    self._gone.pop(path, None)
                    if self.known.pop(path, None) and persons:
                        self.known[path] = persons

    def _named_by_host(
        self,
        changes: dict[str, NewVersion],
        hosts: set[str],
        person: UserSettings,
        tree: StampingTree,
    ) -> set[str]:
        """The files that a change of the host's has just made git use. `person` is from before."""
        earlier = {
            path: self.known.get(path)
            for path in hosts
            if changes[path].items[0].role in ("config", "include", "link")
            and not self._records.is_private(path)
            and (path in self.known or self._is_recent(path))  # or a sandbox has only named it
        }
        others = {path: change for path, change in changes.items() if path not in hosts}
        if not others or not (earlier or person != self.sites.person):
            return set()
        from cerco.core.linux.guard.newly_named import EarlierTree, newly_named_files

        tree.stamps = {}  # the last site keeps the ones that it had
        found, view = others.keys() - self.known.keys(), EarlierTree(tree, earlier)
        for site in {site for path in found for site in others[path].sites}:
            items = self.sites.by_folder[site].items
            changed = {path: items[path] for path in others.keys() & items.keys()}
            is_opened = site == self.judged_scope.workspace
            found -= changed.keys() - newly_named_files(
                site, changed, view, person, is_opened=is_opened
            )
        return found

    def _is_recent(self, path: str) -> bool:
        stamp = stamp_of(path)
        return stamp is None or stamp[1] > self._began * 1e9

    def _verdict(self, items: list[Item], version: Version, tree: DiskTree) -> Verdict:
        self._records.person = self.sites.person
        if self._edits_stand_in(items[0], version):
            return Verdict("a version that git brought is held there", self.known[items[0].path])
        for item in items:
            path = item.path
            before = None if item.role == "index" else self._before(path)
            if item.role == "index":
                version = DiskTree().version(path, LARGEST_INDEX) or Version("file")
            elif item.role == "policy" and self._is_trusted(path, version):
                continue
            for each in self._histories.with_data(item, version):
                if not (found := verdict(each, before, version, tree, self._records)).reason:
                    break
            is_fixed = path in self.anchored and item.role != "config" and before != version
            if is_fixed and not found.reason and not self._records.was_there(path, version):
                found = Verdict("it belongs to the repository as you set it up", before)
            if found.reason:
                return found
        return PASSES

    def _edits_stand_in(self, item: Item, version: Version) -> bool:
        """Committing that would revert the held version. Git itself may bring another."""
        is_stand_in = self._marks and item.path in self._marks.brought and item.path in self.known
        return bool(is_stand_in) and not is_from_git(item, version)

    def _was_always_there(self, item: Item) -> bool:
        is_new = item.path not in self.known
        return is_new and git_history.was_always_there(
            self._state, self.judged_scope.workspace, item
        )

    def _is_trusted(self, path: str, version: Version) -> bool:
        return is_vouched_for(self._state, self.judged_scope.workspace, path, version.content)

    def _is_newly_trusted(self, path: str, version: Version) -> bool:
        """A person saved it, as `cerco approve --save` does. A sandbox can only bring back a
        version that was trusted before the one that it replaces."""
        since = self._policy_since.get(path, self._began)
        return is_vouched_for(
            self._state, self.judged_scope.workspace, path, version.content, since=since
        )

    def _before(self, path: str) -> Version | None:
        version, since = self._gone.get(path, (None, 0.0))
        is_recent = time.monotonic() - since < _REPLACING_SECONDS
        before = self.known.get(path) or (version if is_recent else None)
        if before is None and self._marks:
            return self._marks.stand_ins.last_at(path, _REPLACING_SECONDS)
        return before

    def _is_unfinished(self, item: Item, version: Version, tree: DiskTree) -> bool:
        """Whether it does no harm as it is, and git is about to complete it."""
        is_patched = self._marks and self._marks.stand_ins.is_being_patched(item.path, version)
        if is_patched or may_yet_be_stored(item, version):
            since = self._writing_since.setdefault(item.path, time.monotonic())
            if time.monotonic() - since < _WRITING_SECONDS:
                return True
        if version.kind != "file":
            return False
        is_new_policy = item.role == "policy" and self._before(item.path) is None
        if is_new_policy and not is_from_git(item, version):
            # Nothing runs it, and `cerco init` trusts it a moment after writing it.
            since = self._writing_since.setdefault(item.path, time.monotonic())
            return time.monotonic() - since < _REPLACING_SECONDS
        if item.role == "pointer":
            target = target_of(item, version, tree)
            if target is None or tree.kind(f"{target}/HEAD") == "missing":
                return True
        # Its writer may also have finished since this version was read.
        if not has_writer(item.path) and DiskTree().version(item.path) == version:
            return False
        since = self._writing_since.setdefault(item.path, time.monotonic())
        return not version.content or time.monotonic() - since < _WRITING_SECONDS

    def _look_after_open_files(self, done: list[str], tree: DiskTree, is_final: bool) -> None:
        """A file that has passed can still change through a mapping, or under a second name."""
        for folder in done:
            site = self.sites.by_folder.get(folder)
            for path, item in site.items.items() if site else ():
                is_open = item.role != "index" and self._is_judged(path, item.grant)
                if not is_open or self._is_mounted(path) or not site:
                    continue
                if site.versions[path].kind == "file" and has_writer(path):
                    self.sites.doubt([folder])
                elif path in tree.has_other_names and self.known.get(path) == site.versions[path]:
                    self._postponed.add(folder)
                    if is_final:
                        self.holder.give_own_inode(path, site.versions[path])

    def _may_be_gits(self, refusal: RejectedVersion) -> bool:
        item, version = refusal.item, refusal.version
        if version is None or refusal.was_cut_short or item.role == "pointer":
            return True
        # Beside a repair, `git add` could stumble over a file that goes, or pass over one that has
        # yet to get its mount. Without mounts a pause must read all of the host's processes.
        if self.show and item.data and is_in_work_tree(item):
            return True
        return is_from_git(item, version)

    def _repair(self, refusal: RejectedVersion) -> list[Denial]:
        item, version, found, was_cut_short = refusal
        path = item.path
        if version is None:
            return [self.holder.put_back(item, self.known[path])]
        if self._edits_stand_in(item, version):
            return [self.holder.put_back(item, self.known[path], is_stand_in=True)]
        instead = found.instead if found.instead and found.instead.kind != "other" else None
        # On a busy machine git may be slower to store the blob than the guard can wait.
        is_coming = may_yet_be_stored(item, version)
        is_stored = is_from_git(item, version)
        if is_brought := is_stored or is_coming:
            instead = self.holder.stand_in(item, version, instead)
            if instead != self.known.get(path):
                self._retire(item, instead)
        can_show = (self.show is not None or is_brought) and is_in_work_tree(item)
        kinds = ("file", "link") if is_brought else ("file",)
        can_show = can_show and instead is not None and {instead.kind, version.kind} <= {*kinds}
        is_kept_inside = self.keeps_inside(item, version)
        can_show = can_show and not is_kept_inside
        held, denial = self.holder.hold(
            item, version, found.reason, instead, is_shown=can_show, is_in_use=has_writer(path)
        )
        if held and was_cut_short:
            self._records.patience = _LONG_SEARCH
            if any(
                self._records.is_persons(i, version)
                for i in self._histories.with_data(item, version)
            ):
                self.holder.give_back(held, version)
                self._know(path, version, item, is_persons=False)
                return []
        with contextlib.suppress(OSError, CercoError):  # it is held, though the disk be full
            git_history.note_held(self._state, item, version)
        if held and instead:
            self._note_addresses(item, instead)
            self._note_passed(item)
            self.known[path], self._items[path] = instead, item
        if held and held.is_shown and self.show:
            self._to_show[path] = held
        self._writing_since.pop(path, None)
        self.has_news = True
        if held and is_kept_inside:
            self.holder.changes.drop(path)
            return []
        if is_stored and denial.blocked:
            return [denial._replace(suggestion=f"{denial.suggestion}. {_ONLY_ON_DISK}")]
        return [denial]

    def _know(self, path: str, version: Version, item: Item, *, is_persons: bool) -> None:
        if not is_persons:
            self._retire(item, version)
            self._note_addresses(item, version)
            self._note_passed(item)
            self._has_accepted = self._has_accepted or item.role != "index"
        else:
            self._passed.pop(path, None)
            if self._holder:
                self._holder.new_paths.discard(path)
            if item.role == "policy":
                displaced.in_force(self._state, path, version.content)  # which forgets a stale copy
        if item.role == "policy":
            self._policy_since[path] = time.time()
        self.known[path], self._items[path] = version, item
        self._gone.pop(path, None)
        self._writing_since.pop(path, None)
        self.has_news = self.has_news or item.role != "index"
        if item.role != "index" and (is_persons or item.role == "config"):
            self._records.remember(item, version)

    def _note_passed(self, item: Item) -> None:
        """Call before a sandbox's version becomes the known one."""
        if item.role in ("config", "include", "pointer", "todo"):
            _, persons = self._passed.get(item.path) or (None, self._before(item.path))
            self._passed[item.path] = (item.role, persons)

    def _note_addresses(self, item: Item, version: Version) -> None:
        if item.role in ("config", "include"):
            git_history.note_addresses(self._state, item.path, self._before(item.path), version)

    def _retire(self, item: Item, successor: Version | None) -> None:
        """The sandbox replaces or removes a version, which may have to come back in a later run."""
        old = self.known.get(item.path)
        # What passed by its content alone would do so again, and must not in another role.
        is_agents_own = item.path in self._passed and self._passed[item.path][1] is None
        if is_in_work_tree(item) and not is_agents_own:
            self.holder.retire(item, old, successor)

    def _forget_gone(
        self, done: list[str], *, is_persons: bool, is_hosts: Callable[[str], bool] | None = None
    ) -> list[Item]:
        """Returns those that must come back."""
        if not done:
            return []
        live = {path for site in self.sites.by_folder.values() for path in site.items}
        missing = []
        for path in sorted(self.known.keys() - live):
            role: Role = "policy" if path.endswith(f"/{PROJECT_FILE}") else "program"
            item = self._items.get(path) or Item(path, role, path, self.judged_scope.workspace, "")
            is_theirs = is_persons or self._is_mounted(path) or bool(is_hosts and is_hosts(path))
            if path in self.anchored and not is_theirs:
                if not os.path.lexists(path) or os.path.isdir(path):
                    missing.append(item)
                self._postponed.update(self.judged_scope.tops)
                continue
            if not is_theirs:
                self._retire(item, None)
                self._gone[path] = (self.known[path], time.monotonic())
            else:
                self._passed.pop(path, None)
            del self.known[path]
            self.anchored.discard(path)
            self._items.pop(path, None)
            self.has_news = True
        now = time.monotonic()
        for path in [p for p, gone in self._gone.items() if now - gone[1] >= _REPLACING_SECONDS]:
            del self._gone[path]
            if path not in self.known:
                self._passed.pop(path, None)
        return missing

    def _take_as_persons(self, folder: str) -> None:
        site = self.sites.by_folder.get(folder)
        for path, item in site.items.items() if site else ():
            if item.role == "index" or (version := self.known.get(path)) is None:
                continue
            self._records.remember(item, version)
            # If this fails, the version would only be held on its return.
            with contextlib.suppress(OSError, CercoError):
                if item.role == "startup" and version.kind != "other":
                    git_history.note_version(self._state, path, version)
                elif item.role in ("hook", "program", "policy") and version.kind != "other":
                    git_history.note_judged(self._state, path, version)
            if item.data and item.top == folder and folder in self.judged_scope.tops:
                self._records.outer[folder] = item.data
            is_own = folder in self.judged_scope.tops and item.top == folder
            is_setup = item.role != "todo" and not is_in_work_tree(item)
            if is_own and is_setup and self._is_judged(path, item.grant):
                self.anchored.add(path)


def has_writer(path: str) -> bool:
    """The kernel refuses a read lease on a file that anyone has open, or mapped, for writing."""
    try:
        with open_regular(path) as fd:
            # Should somebody open it meanwhile, the default signal would end this process.
            fcntl.fcntl(fd, fcntl.F_SETSIG, _SIGURG)
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            with contextlib.suppress(OSError):
                fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
