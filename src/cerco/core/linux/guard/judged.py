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
from cerco.core.judge.inventory import Item, Role, UserSettings, exempting_paths, inventory_of_all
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
from cerco.core.linux.guard.sites import JudgedScope, Site, Sites, StampingTree
from cerco.core.policy.loader import displaced
from cerco.core.policy.loader.trust import is_vouched_for
from cerco.errors import CercoError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

if TYPE_CHECKING:
    from cerco.core.held import Held
    from cerco.core.judge.indirect import TakeInventory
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
_SIGURG = 23  # which is ignored by default
_NOT_RECORDED = "Cerco could not record the change"
_ONLY_ON_DISK = "Git has the new version all the same; only the file on your disk is as before"

Pause = Callable[[], AbstractContextManager[object]]
PathTest = Callable[[str], bool]


def _never(path: str) -> bool:
    return False


class NewVersion(NamedTuple):
    """A version on the disk that differs from the known one."""

    items: list[Item]  # one for each site that leads to it
    sites: list[str]
    version: Version


class RejectedVersion(NamedTuple):
    item: Item
    version: Version | None  # None for a file that is gone and must come back
    verdict: Verdict = PASSES
    was_cut_short: bool = False  # whether the search of the history ran out of time


class PassedAs(NamedTuple):
    """How a sandbox's version passed as inert. That holds only while its file keeps this role."""

    role: Role
    persons_version: Version | None


class JudgedFiles:
    def __init__(
        self, judged_scope: JudgedScope, baseline: Baseline, state_folder: str, quarantine: str
    ) -> None:
        self.judged_scope, self.baseline = judged_scope, baseline
        self.sites = Sites(judged_scope, state_folder)
        self.known: dict[str, Version] = {}
        # The config, hooks and pointer of the workspace's own repository, which must not go.
        self.anchored: set[str] = set()
        # The files that lost their mounts since the last idle state.
        self.released: set[str] = set()
        # Mounts a held version over its stand-in. None if nothing can.
        self.show: Callable[[Held], None] | None = None
        self.is_made_outside: PathTest = _never
        self.has_news = False  # whether the journal is out of date
        self._state, self._quarantine = state_folder, quarantine
        self._held_folder = f"{kept_folder_in(state_folder, judged_scope.workspace)}/held"
        self._records = RecordedScope(state_folder, self._is_writable, judged_scope.cercos_own)
        self._records.denied = judged_scope.denied
        self._holder: Holder | None = None
        self._marks: Marks | None = None
        self._to_show: dict[str, Held] = {}
        self.uncovered: set[str] = set()  # for `git am`, and to be shown again if it leaves them
        self._moves: Moves | None = None
        self._has_accepted = False  # a version of the sandbox's, since it was last idle
        self._items: dict[str, Item] = {}
        self._known_by_grant: set[str] = set()  # unjudged, because their folder is granted
        self._gone: dict[str, tuple[Version, float]] = {}  # each with the time of its removal
        self._not_undone: set[str] = set()  # rejected, but could not be moved away
        self._put_off_since: dict[str, float] = {}  # rejected, but another is to be undone first
        self._writing_since: dict[str, float] = {}
        self._postponed: set[str] = set()  # sites with something to do once a command has ended
        self._passed: dict[str, PassedAs] = {}
        self._histories = Histories(state_folder, self.sites, judged_scope.tops, self._is_writable)
        self._began = time.time()
        self._policy_since: dict[str, float] = {}  # when each one's known version became that

    def begin(self, inherited: dict[str, Version] | None, *, is_shared: bool) -> None:
        """Learn the known versions: from the disk, or `inherited` from a busy neighbour.

        `is_shared` says that another sandbox is busy in this repository.
        """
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
            self.sites.invalidate(self.sites.by_folder)
        for folder, site in self.sites.by_folder.items():
            self._record_as_persons(folder, site)
        if self._has_held:
            self.holder.changes.follow_moves(self.sites.by_folder, may_drop=inherited is None)
        if not is_shared:
            for data in self._records.outer.values():
                git_history.note_initial_state(self._state, data, self.judged_scope.workspace)
        self._histories.follow(self.sites.by_folder, is_agents=is_shared)
        self.note_tips(is_agents=is_shared)

    def items_at(self, path: str) -> list[Item]:
        """A known file's item in each site that leads to it."""
        if path not in self.known:
            return []
        return [site.items[path] for site in self.sites.by_folder.values() if path in site.items]

    def still_to_show(self) -> list[Held]:
        """The versions that earlier sandboxes held, if the host's files are as those left them."""
        if not self._has_held:
            return []
        for held in self.holder.changes.all():
            if self._is_still_judged(held) and (blank := self.holder.blank_again(held)):
                self.known[held.path] = blank
                self.has_news = True
        return list(filter(self._is_fit_to_show, self.holder.changes.all()))

    def _is_fit_to_show(self, held: Held) -> bool:
        """Whether commands may be shown this version, and its stand-in is there to be covered."""
        version = self.known.get(held.path)
        if not held.is_shown or version is None or version.kind == "other":
            return False
        return os.fsdecode(version.content) == held.left and self._is_still_judged(held)

    def _is_still_judged(self, held: Held) -> bool:
        """This sandbox may have a grant that the one which held the version lacked."""
        item = self._items.get(held.path)
        return self._is_judged(held.path, item.grant if item else "")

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
        """Take every change as the person's, while idle. Returns whether mounts may be due."""
        self.sites.refresh_person()
        self.sites.invalidate(self._postponed)
        done = self.sites.refresh(StampingTree(is_contested=False))
        changes = self._changes(done)
        if changes and is_neighbour_busy():  # its own guard will judge them
            self.sites.invalidate(done)
            return False
        has_changed = bool(changes or self.released or self._has_accepted)
        self._has_accepted = False
        self._postponed, self.released = set(), set()
        for change in changes.values():
            self._accept(change.items[0], change.version, is_persons=True)
        self._forget_gone(done, is_hosts=lambda _: True)
        for folder, site in self.sites.among(done):
            self._record_as_persons(folder, site)
        if changes and self._has_held:
            self.holder.changes.follow_moves(self.sites.by_folder)
        self._histories.follow(done, is_agents=bool(done) and is_neighbour_busy())
        return has_changed

    def judge(self, pause: Pause, *, is_final: bool, is_hosts: PathTest = _never) -> list[Denial]:
        """Undo each change that does not pass, unless `is_hosts` says that the host made it.

        Until `is_final`, git may be in the middle of something.
        """
        marks = self.marks if is_final else self._marks
        if marks and marks.stand_ins.put_back():
            self.sites.poll()
            self.has_news = True
        denials = self._judge_and_repair(pause, is_final, is_hosts)
        passed_over = marks.not_committed(int(self._began * 1e9)) if marks else []
        return [*denials, *(self.holder.not_committed(path) for path in passed_over)]

    def _judge_and_repair(self, pause: Pause, is_final: bool, is_hosts: PathTest) -> list[Denial]:
        earlier_person = self.sites.person
        self.sites.refresh_person()
        if is_final:
            self.sites.finder.look_into_closed()
            self.sites.invalidate(self._postponed)
            self._postponed = set()
        rejected = self._look(is_final, earlier_person, is_hosts, patience=_QUICK_SEARCH)
        # Pausing takes longer than a repair, so it comes first only if git may be at work there.
        urgent = [each for each in rejected if not self._may_be_gits(each)]
        denials = [denial for each in urgent for denial in self._repair(each)]
        has_some_to_show = self._to_show or self._left_by_patches()
        # What was put off must be looked at again before a command can put it off once more.
        needs_second_look = rejected and (is_final or self._put_off_since)
        if len(urgent) < len(rejected) or has_some_to_show or needs_second_look:
            with pause():
                denials += self._repair_while_paused(is_final, is_hosts)
        return denials

    def _repair_while_paused(self, is_final: bool, is_hosts: PathTest) -> list[Denial]:
        """The first look raced with the command, and one repair can uncover another."""
        denials: list[Denial] = []
        tries: Counter[str] = Counter()
        while True:
            self.sites.poll()
            rejected = self._look(is_final, self.sites.person, is_hosts, patience=0)
            tries.update(each.item.path for each in rejected)
            if all(tries[each.item.path] > _MOST_TRIES for each in rejected):
                break
            for each in rejected:
                denials += self._repair(each)
        self._to_show |= self._left_by_patches()
        while self._to_show and self.show:
            path, held = self._to_show.popitem()
            self.uncovered.discard(path)
            self.show(held)
            self.has_news = True
        return denials

    def _left_by_patches(self) -> dict[str, Held]:
        """The uncovered versions that are still held, and whose stand-ins are back."""
        if not self.uncovered:
            return {}
        still_held = [held for held in self.holder.changes.all() if held.path in self.uncovered]
        self.uncovered = {held.path for held in still_held}
        back = (held for held in still_held if not held.away_mode)
        return {held.path: held for held in back if self._is_fit_to_show(held)}

    # What the supervisor asks and announces.

    def offer(self, path: str, version: Version) -> tuple[Verdict, list[Denial]]:
        """Judge a version that has not reached its place yet, and hold it if it does not pass."""
        self._records.patience = _LONG_SEARCH
        items = self.items_at(path)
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
        if items := self.items_at(path):
            if version:
                self._accept(items[0], version, is_persons=False)
            else:
                self._retire(items[0], None)

    def will_move(self, source: str, target: str) -> None:
        """A folder is about to be renamed. What git brought to a work tree in it must go along."""
        brought = self._marks.brought if self._marks else {}
        if any(is_within(path, source) for path in brought):
            paths = self.known.keys() & self._items.keys() & brought.keys()
            self.moves.expect(source, target, {p: (self._items[p], self.known[p]) for p in paths})

    def keeps_inside(self, item: Item, version: Version) -> bool:
        """Whether this is Claude Code saving an answer, which has now gone to its own settings."""
        is_its_file = item.path.endswith("/.claude/settings.local.json")
        if not is_its_file or ".claude" not in self.judged_scope.startup.split():
            return False
        if not self._is_judged(item.path, item.grant) or is_from_git(item, version):
            return False
        from cerco.core.linux.guard.claude_permissions import keep_inside

        return keep_inside(
            self._state, self.judged_scope.workspace, self._previous(item.path), version
        )

    # The state, and the parts that are loaded only when they are needed.

    def note_tips(self, *, is_agents: bool, everywhere: bool = False) -> None:
        """Call as the sandbox becomes busy or idle, to tell whose the new commits are."""
        if is_agents:
            for data in self._histories.unnoted:  # a clone's commits were there first
                self._records.origins_of(data, parent_of(data))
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
        """The indexes' marks, or None while no index needs any."""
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
        """A stamp that changes with each record of a held version."""
        return stamp_of(self._held_folder) if self._holder else MISSING

    @property
    def _has_held(self) -> bool:
        return os.path.isdir(self._held_folder)

    def _is_writable(self, path: str) -> bool:
        return self.baseline.is_writable(path)

    def _is_judged(self, path: str, grant: str = "") -> bool:
        """Whether it is writable, and neither it nor a folder up to `grant` is granted by name."""
        is_lifted = path in self.baseline.lifted or self._is_lifted_by_folder(path, grant)
        return self._is_writable(path) and not is_lifted

    def _is_lifted_by_folder(self, path: str, grant: str) -> bool:
        """Every site that leads to the file must agree, since an agent can make a repository whose
        hooks are any granted folder."""
        granted = [each for each in self.baseline.lifted if each != path and is_within(path, each)]
        if not granted:
            return False
        items = (site.items[path] for site in self.sites.by_folder.values() if path in site.items)
        grants = {grant, *(item.grant for item in items)}
        return all(set(granted).intersection(exempting_paths(path, each)) for each in grants)

    def _is_mounted(self, path: str) -> bool:
        expected = self.baseline.expected
        found = (expected.get(each) for each in (path, *ancestors(path)))
        return path not in self.released and any(e and e.kind == "mounted" for e in found)

    # Finding the changes, and judging each.

    def _changes(self, folders: Collection[str]) -> dict[str, NewVersion]:
        changes: dict[str, NewVersion] = {}
        for folder, site in self.sites.among(folders):
            for path, version in site.versions.items():
                if self.known.get(path) != version:
                    change = changes.setdefault(path, NewVersion([], [], version))
                    change.items.append(site.items[path])
                    change.sites.append(folder)
        return changes

    def _look(
        self, is_final: bool, earlier_person: UserSettings, is_hosts: PathTest, *, patience: float
    ) -> list[RejectedVersion]:
        """Accept each change that is the host's or that passes, and return the rest.

        `patience` is the time in seconds for a search of the history.
        """
        tree = StampingTree(is_contested=True, may_unlock=self._is_writable)
        disk = tree.disk
        done = self.sites.refresh(tree)
        self._forget_if_role_changed(done)
        self._forget_if_grant_ends(done)
        changes = self._changes(done)
        self._accept_granted(changes)
        self._follow_moves(changes)
        hosts = {path for path, each in changes.items() if self._is_by_host(path, each, is_hosts)}
        named = self._named_by_host(changes, hosts, earlier_person, tree)
        if tree.disk is disk:  # or the two inventories were not of the same files
            hosts |= named
        rejected = []
        for path, change in changes.items():
            item = change.items[0]
            if path in hosts or all(map(self._was_always_there, change.items)):
                self._accept(item, change.version, is_persons=True)
            elif item.role in AT_THE_END and not is_final:
                self._postponed.update(change.sites)
            elif rejection := self._accept_or_reject(change, tree, patience):
                self.sites.invalidate(change.sites)
                rejected.append(rejection)
        first = self._first_to_undo(rejected, changes, tree) if len(rejected) > 1 else rejected
        is_overdue = self._note_put_off(rejected, first)
        rejected = [e for e in first if is_final or is_overdue or not self._may_wait(e, tree)]
        self._look_after_open_files(done, tree, is_final)
        self._histories.follow(done, is_agents=True)
        missing = self._forget_gone(done, is_hosts)
        if missing and is_final:
            self.sites.invalidate(self.judged_scope.tops)
            rejected += [RejectedVersion(item, None) for item in missing]
        return rejected

    def _first_to_undo(
        self, rejected: list[RejectedVersion], changes: dict[str, NewVersion], tree: StampingTree
    ) -> list[RejectedVersion]:
        """Leave out the files that are judged only because another rejected one leads to them."""
        from cerco.core.judge.indirect import first_to_undo

        verdicts: dict[Item, Verdict] = {}
        by_site: dict[str, dict[str, Item]] = {}
        for each in rejected:
            change = changes[each.item.path]
            if len(change.items) == 1 and each.verdict.reason != _NOT_RECORDED:
                verdicts[each.item] = each.verdict
            for site, item in zip(change.sites, change.items, strict=True):
                by_site.setdefault(site, {})[item.path] = item

        def judge(item: Item) -> Verdict:
            if item not in verdicts:
                verdicts[item] = self._verdict([item], changes[item.path].version, tree)
            return verdicts[item]

        disk, first = tree.disk, set()
        tree.stamps = {}  # the last site keeps the ones that it had
        for site, items in by_site.items():
            if self._not_undone.isdisjoint(items):
                take_inventory = self._inventory_of(site, self.sites.person)
                first |= first_to_undo(items, judge, tree, take_inventory)
            else:
                first.update(items)
        if tree.disk is not disk:  # the two inventories were not of the same files
            return rejected
        # One that the judge does not refuse was rejected for a reason of its own.
        put_off = {item.path for item, found in verdicts.items() if found.reason} - first
        return [each for each in rejected if each.item.path not in put_off]

    def _note_put_off(self, rejected: list[RejectedVersion], first: list[RejectedVersion]) -> bool:
        """Returns whether a file has waited too long for the `first` ones to be undone.

        It may be a hook, and a command can keep making new links that lead to it.
        """
        now, earlier = time.monotonic(), self._put_off_since
        paths = {each.item.path for each in rejected} - {each.item.path for each in first}
        self._put_off_since = {path: earlier.get(path, now) for path in paths}
        return now - min(self._put_off_since.values(), default=now) >= _WRITING_SECONDS

    def _inventory_of(self, site: str, person: UserSettings) -> TakeInventory:
        return lambda tree: inventory_of_all([site], tree, person, self.judged_scope.workspace)

    def _accept_granted(self, changes: dict[str, NewVersion]) -> None:
        """Take the changes that a folder's grant exempts out of `changes`, and accept them."""
        for path, change in list(changes.items()):
            if self._is_lifted_by_folder(path, change.items[0].grant):
                self._accept(change.items[0], change.version, is_persons=True)
                del changes[path]

    def _forget_if_grant_ends(self, folders: Collection[str]) -> None:
        """A file that was let in as a hook must be judged if it turns up as a config, say."""
        if not self._known_by_grant:
            return
        for _, site in self.sites.among(folders):
            for path in self._known_by_grant & site.items.keys():
                if self._is_lifted_by_folder(path, site.items[path].grant):
                    continue
                self._known_by_grant.discard(path)
                # It stays if the person took the grant back, or gave the file its new use.
                is_granted = any(is_within(path, each) for each in self.baseline.lifted)
                if is_granted and not self._has_new_config_from_host(site):
                    self.known.pop(path, None)

    def _has_new_config_from_host(self, site: Site) -> bool:
        configs = (path for path, item in site.items.items() if item.role == "config")
        mounted = (path for path in configs if path in self.known and self._is_mounted(path))
        return any(self.known[path] != site.versions[path] for path in mounted)

    def _follow_moves(self, changes: dict[str, NewVersion]) -> None:
        """A stand-in that has arrived is no new version, and stands for the same one as before."""
        if not changes or not (self._moves or self._has_held):
            return
        changed = {path: (each.items, each.version) for path, each in changes.items()}
        arrived = self.moves.arrived(changed)
        if new := {path: each for path, each in changed.items() if not self._previous(path)}:
            known = {path: version for path, (version, _) in self._gone.items()} | self.known
            arrived += self.moves.moved_outside(new, known, self.sites.by_folder)
        for held in arrived:
            if change := changes.pop(held.path, None):
                self._accept(change.items[0], change.version, is_persons=False)
                if held.is_shown and self.show:
                    self._to_show[held.path] = held

    def _is_by_host(self, path: str, change: NewVersion, is_hosts: PathTest) -> bool:
        """Whether the change counts as the host's, although a sandbox is busy."""
        item = change.items[0]
        return (
            not self._is_judged(path, item.grant)
            or self._is_mounted(path)
            or is_hosts(path)
            or (item.role not in _REWRITTEN and self.is_made_outside(path))
            or (item.role == "policy" and self._is_newly_trusted(path, change.version))
        )

    def _accept_or_reject(
        self, change: NewVersion, tree: DiskTree, patience: float
    ) -> RejectedVersion | None:
        item, version = change.items[0], change.version
        self._records.patience = patience
        self._records.ran_out_of_time = False
        found = self._verdict(change.items, version, tree)
        if not found.reason:
            try:
                self._accept(item, version, is_persons=False)
                return None
            except (OSError, CercoError):
                found = Verdict(_NOT_RECORDED, self._previous(item.path))
        return RejectedVersion(item, version, found, self._records.ran_out_of_time)

    def _forget_if_role_changed(self, folders: Collection[str]) -> None:
        """Text that passed as an inert config may yet be a script, if it turns up as a hook."""
        for _, site in self.sites.among(folders):
            for path in self._passed.keys() & site.items.keys():
                if site.items[path].role != self._passed[path].role:
                    persons_version = self._passed.pop(path).persons_version
                    self._gone.pop(path, None)
                    if self.known.pop(path, None) and persons_version:
                        self.known[path] = persons_version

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
        from cerco.core.judge.indirect import newly_named_files

        tree.stamps = {}  # the last site keeps the ones that it had
        found = others.keys() - self.known.keys()
        for site in {site for path in found for site in others[path].sites}:
            items = self.sites.by_folder[site].items
            changed = {path: items[path] for path in others.keys() & items.keys()}
            named = newly_named_files(changed, earlier, tree, self._inventory_of(site, person))
            found -= changed.keys() - named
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
            before = None if item.role == "index" else self._previous(path)
            if item.role == "index":
                version = DiskTree().version(path, LARGEST_INDEX) or Version("file")
            elif item.role == "policy" and self._is_trusted(path, version):
                continue
            for each in self._histories.with_data(item, version):
                if not (found := verdict(each, before, version, tree, self._records)).reason:
                    break
            must_stay = path in self.anchored and item.role != "config" and before != version
            if must_stay and not found.reason and not self._records.was_there(path, version):
                found = Verdict("it belongs to the repository as you set it up", before)
            if found.reason:
                return found
        return PASSES

    def _edits_stand_in(self, item: Item, version: Version) -> bool:
        """Whether a command changed a stand-in, whose commit would revert the held version."""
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
        """Whether a person has just saved it, as `cerco approve --save` does. A sandbox can only
        bring back a version that was trusted before the one that it replaces.
        """
        since = self._policy_since.get(path, self._began)
        return is_vouched_for(
            self._state, self.judged_scope.workspace, path, version.content, since=since
        )

    def _previous(self, path: str) -> Version | None:
        """The version that a new one replaces: the known one, or one that has only just gone."""
        version, since = self._gone.get(path, (None, 0.0))
        is_recent = time.monotonic() - since < _REPLACING_SECONDS
        before = self.known.get(path) or (version if is_recent else None)
        if before is None and self._marks:
            return self._marks.stand_ins.last_at(path, _REPLACING_SECONDS)
        return before

    def _may_wait(self, rejected: RejectedVersion, tree: DiskTree) -> bool:
        version = rejected.version
        return version is not None and self._is_unfinished(rejected.item, version, tree)

    def _is_unfinished(self, item: Item, version: Version, tree: DiskTree) -> bool:
        """Whether it does no harm as it is, and git is about to complete it."""
        is_patched = self._marks and self._marks.stand_ins.is_being_patched(item.path, version)
        is_in_progress = is_patched or may_yet_be_stored(item, version)
        if is_in_progress and self._seconds_unfinished(item) < _WRITING_SECONDS:
            return True
        if version.kind != "file":
            return False
        is_new_policy = item.role == "policy" and self._previous(item.path) is None
        if is_new_policy and not is_from_git(item, version):
            # Nothing runs it, and `cerco init` trusts it a moment after writing it.
            return self._seconds_unfinished(item) < _REPLACING_SECONDS
        if item.role == "pointer":
            target = target_of(item, version, tree)
            needs_head = not item.path.endswith("/commondir")
            if target is None or (needs_head and tree.kind(f"{target}/HEAD") == "missing"):
                return True
        # Its writer may also have finished since this version was read.
        if not has_writer(item.path) and DiskTree().version(item.path) == version:
            return False
        return self._seconds_unfinished(item) < _WRITING_SECONDS or not version.content

    def _seconds_unfinished(self, item: Item) -> float:
        """The first call for a file starts its clock."""
        since = self._writing_since.setdefault(item.path, time.monotonic())
        return time.monotonic() - since

    def _look_after_open_files(self, done: list[str], tree: DiskTree, is_final: bool) -> None:
        """A file that has passed can still change through a mapping, or under a second name."""
        for folder, site in self.sites.among(done):
            for path, item in site.items.items():
                is_judged = item.role != "index" and self._is_judged(path, item.grant)
                if not is_judged or self._is_mounted(path):
                    continue
                version = site.versions[path]
                if version.kind == "file" and has_writer(path):
                    self.sites.invalidate([folder])
                elif path in tree.has_other_names and self.known.get(path) == version:
                    self._postponed.add(folder)
                    if is_final:
                        self.holder.give_own_inode(path, version)

    # Undoing a version that did not pass.

    def _may_be_gits(self, rejected: RejectedVersion) -> bool:
        """Whether git may be at work on this file, so that a repair must wait for a pause."""
        item, version = rejected.item, rejected.version
        if version is None or rejected.was_cut_short or item.role == "pointer":
            return True
        # Beside a repair, `git add` could stumble over a file that goes, or pass over one that has
        # yet to get its mount. Without mounts a pause must read all of the host's processes.
        if self.show and item.data and is_in_work_tree(item):
            return True
        return is_from_git(item, version)

    def _repair(self, rejected: RejectedVersion) -> list[Denial]:
        item, version = rejected.item, rejected.version
        if version is None:
            return [self.holder.put_back(item, self.known[item.path])]
        if self._edits_stand_in(item, version):
            return [self.holder.put_back(item, self.known[item.path], is_stand_in=True)]
        return self._hold(item, version, rejected.verdict, rejected.was_cut_short)

    def _hold(
        self, item: Item, version: Version, found: Verdict, was_cut_short: bool
    ) -> list[Denial]:
        """Put this version in the quarantine, and its stand-in in its place."""
        path = item.path
        stand_in = found.instead if found.instead and found.instead.kind != "other" else None
        # On a busy machine git may be slower to store the blob than the guard can wait.
        is_coming = may_yet_be_stored(item, version)
        is_stored = is_from_git(item, version)
        is_brought = is_stored or is_coming
        if is_brought:
            stand_in = self.holder.stand_in(item, version, stand_in)
            if stand_in != self.known.get(path):
                self._retire(item, stand_in)
        reason = found.reason
        if stand_in is None and is_in_work_tree(item) and not self._is_recent(path):
            reason += ". It was there already, but is judged now that a repository leads to it"
        is_kept_inside = self.keeps_inside(item, version)
        is_shown = not is_kept_inside and self._can_show(item, version, stand_in, is_brought)
        held, denial = self.holder.hold(
            item, version, reason, stand_in, is_shown=is_shown, is_in_use=has_writer(path)
        )
        if denial.blocked:
            self._not_undone.discard(path)
        else:
            self._not_undone.add(path)
        if held and was_cut_short and self._is_in_persons_history(item, version):
            self.holder.give_back(held, version)
            self._accept(item, version, is_persons=False)
            return []
        with contextlib.suppress(OSError, CercoError):  # it is held, though the disk be full
            git_history.note_held(self._state, item, version)
        if held and stand_in:
            self._note_addresses(item, stand_in)
            self._note_passed(item)
            self.known[path], self._items[path] = stand_in, item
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

    def _can_show(
        self, item: Item, version: Version, stand_in: Version | None, is_brought: bool
    ) -> bool:
        """Whether a mount is to show commands the held version, in this sandbox or a later one."""
        if stand_in is None or not is_in_work_tree(item):
            return False
        kinds = {stand_in.kind, version.kind}
        if is_brought:
            return kinds <= {"file", "link"}
        return self.show is not None and kinds == {"file"}

    def _is_in_persons_history(self, item: Item, version: Version) -> bool:
        self._records.patience = _LONG_SEARCH
        items = self._histories.with_data(item, version)
        return any(self._records.is_persons(each, version) for each in items)

    # Keeping the known versions.

    def _accept(self, item: Item, version: Version, *, is_persons: bool) -> None:
        """Make this the known version."""
        path = item.path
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
                # This forgets a stale copy.
                displaced.persons_version(self._state, path, version.content)
        if item.role == "policy":
            self._policy_since[path] = time.time()
        self.known[path], self._items[path] = version, item
        self._gone.pop(path, None)
        self._writing_since.pop(path, None)
        self.has_news = self.has_news or item.role != "index"
        if item.role != "index" and (is_persons or item.role == "config"):
            self._remember(item, version)

    def _remember(self, item: Item, version: Version) -> None:
        """What is remembered passes at the same place in any repository. A grant gives less."""
        self._known_by_grant.discard(item.path)
        if self._is_judged(item.path, item.grant) or not self._is_writable(item.path):
            self._records.remember(item, version)
        elif item.path not in self.baseline.lifted:
            self._known_by_grant.add(item.path)

    def _note_passed(self, item: Item) -> None:
        """Call before a sandbox's version becomes the known one."""
        if item.role in ("config", "include", "pointer", "todo"):
            earlier = self._passed.get(item.path)
            persons_version = earlier.persons_version if earlier else self._previous(item.path)
            self._passed[item.path] = PassedAs(item.role, persons_version)

    def _note_addresses(self, item: Item, version: Version) -> None:
        if item.role in ("config", "include"):
            git_history.note_addresses(self._state, item.path, self._previous(item.path), version)

    def _retire(self, item: Item, successor: Version | None) -> None:
        """Record a version that the sandbox replaces or removes, so that it may come back."""
        old = self.known.get(item.path)
        # What passed by its content alone would do so again, and must not in another role.
        is_agents_own = (
            item.path in self._passed and self._passed[item.path].persons_version is None
        )
        if is_in_work_tree(item) and not is_agents_own:
            self.holder.retire(item, old, successor)

    def _forget_gone(self, done: list[str], is_hosts: PathTest) -> list[Item]:
        """Forget the known files that no site lists any more. Returns those that must come back."""
        if not done:
            return []
        live = {path for site in self.sites.by_folder.values() for path in site.items}
        missing = []
        for path in sorted(self.known.keys() - live):
            role: Role = "policy" if path.endswith(f"/{PROJECT_FILE}") else "program"
            item = self._items.get(path) or Item(path, role, path, self.judged_scope.workspace, "")
            # A version that only a grant let in must get no right to come back.
            is_by_host = self._is_mounted(path) or is_hosts(path) or path in self._known_by_grant
            self._known_by_grant.discard(path)
            if path in self.anchored and not is_by_host:
                if not os.path.lexists(path) or os.path.isdir(path):
                    missing.append(item)
                self._postponed.update(self.judged_scope.tops)
                continue
            if not is_by_host:
                self._retire(item, None)
                self._gone[path] = (self.known[path], time.monotonic())
            else:
                self._passed.pop(path, None)
            del self.known[path]
            self.anchored.discard(path)
            self._items.pop(path, None)
            self.has_news = True
        now = time.monotonic()
        for path, (_, since) in list(self._gone.items()):
            if now - since >= _REPLACING_SECONDS:
                del self._gone[path]
                if path not in self.known:
                    self._passed.pop(path, None)
        return missing

    def _record_as_persons(self, folder: str, site: Site) -> None:
        """Record the site's known versions as the person's, and anchor those that must not go."""
        for path, item in site.items.items():
            version = self.known.get(path)
            if item.role == "index" or version is None:
                continue
            self._remember(item, version)
            if path in self._known_by_grant:
                continue
            # If this fails, the version would only be held on its return.
            with contextlib.suppress(OSError, CercoError):
                if item.role == "startup" and version.kind != "other":
                    git_history.note_version(self._state, path, version)
                elif item.role in ("hook", "program", "policy") and version.kind != "other":
                    git_history.note_judged(self._state, path, version)
            if item.top != folder or folder not in self.judged_scope.tops:
                continue
            if item.data:
                self._records.outer[folder] = item.data
            is_setup = item.role != "todo" and not is_in_work_tree(item)
            if is_setup and self._is_judged(path, item.grant):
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
