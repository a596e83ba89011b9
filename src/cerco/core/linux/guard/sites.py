"""The judge's inventory of each repository in a workspace, kept up to date at little cost.

A site is a folder that git or an editor may open, or a link or reference that may mislead git. Its
inventory is taken again only when one of the files or folders that the judge looked at for it has a
new stamp. That also holds between runs, so what a large workspace took to learn is saved.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from cerco.core.host.disk import Disk, Resolved
from cerco.core.host.files import open_folder, read_small, replace_file, unlock
from cerco.core.host.folders import Host, kept_folder_in, make_own_folder
from cerco.core.host.light_typing import NamedTuple
from cerco.core.host.paths import ancestors, is_within, name_of, parent_of
from cerco.core.judge import git_history
from cerco.core.judge.editors import STARTUP_FILES
from cerco.core.judge.inputs import DiskTree, own_configs, read_user_settings
from cerco.core.judge.inventory import Item, UserSettings, inventory, names_of_interest
from cerco.core.judge.places import SearchedFolders
from cerco.core.judge.verdict import LARGEST_JUDGED, Version
from cerco.core.linux.guard.discovery import (
    MISSING,
    RepositoryFinder,
    Stamp,
    fingerprint_of_deep_folder,
    have_changed,
    is_too_deep,
    stamp_of,
)
from cerco.core.linux.guard.watch import Events, Watch
from cerco.core.policy.loader.git import denied_in_work_tree
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.presets import PRESETS
from cerco.errors import CercoError
from cerco.version import __version__

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_WORTH_SAVING = 100  # folders
_STAMPS_A_TICK = 400


class JudgedScope(NamedTuple):
    """What is judged in a run, as plain data for its journal."""

    workspace: str
    roots: Sequence[str]  # searched for repositories
    tops: Sequence[str]  # sites whatever they hold: the workspace, and a work tree above it
    home: str
    configs: Sequence[str]  # the person's own
    startup: str  # the names of the start-up files, with spaces between them
    cercos_own: Sequence[str]  # the state folder, and the folder above the private cache
    denied: Sequence[str] = ()  # what exists in those tops, and cannot be read
    is_home_moved: bool = False


def judged_scope_of(perimeter: Perimeter, disk: Disk, *, has_mounts: bool) -> JudgedScope | None:
    """None if nothing is to be judged, as under --review."""
    workspace = perimeter.workspace
    is_judged = any(is_within(path, workspace) for path in perimeter.judged)
    roots = [root for root in perimeter.git_roots if not is_within(root, workspace)]
    if not is_judged and not roots:
        return None
    above = [top for top in ancestors(workspace) if disk.entry(f"{top}/.git").exists][:1]
    agents_own = [name for each in perimeter.presets for name in PRESETS[each].protects.split()]
    names = (*agents_own, *perimeter.shell_files)
    judged = [name for name in names if f"{workspace}/{name}" in perimeter.judged]
    return JudgedScope(
        workspace=workspace,
        roots=[workspace, *roots] if is_judged else roots,
        tops=[workspace, *above],
        home=perimeter.home,
        configs=own_configs(Host.current()),
        startup=" ".join([*STARTUP_FILES.split(), *judged]),
        cercos_own=[perimeter.state_folder, parent_of(perimeter.private_cache)],
        denied=denied_in_work_tree(perimeter, disk),
        is_home_moved=not has_mounts,
    )


class Site(NamedTuple):
    items: dict[str, Item]
    versions: dict[str, Version]
    stamps: dict[str, Stamp]


class StampingTree(DiskTree):
    """A view of the disk that records each path's stamp before it reads the path."""

    def __init__(self, *, is_contested: bool, may_unlock: Callable[[str], bool] = bool) -> None:
        super().__init__(is_contested=is_contested)
        self._may_unlock = may_unlock
        self.stamps: dict[str, Stamp] = {}
        self._taken: dict[str, Stamp] = {}

    def _stamp(self, path: str) -> None:
        if path not in self._taken:
            self._taken[path] = stamp_of(path)
        self.stamps[path] = self._taken[path]

    def resolve(self, path: str) -> Resolved:
        found = self.disk.resolve(path)
        for _ in range(found.path.count("/") if self._is_contested else 0):
            if self.disk.entry(found.path).kind != "locked":
                break
            self._unlock(
                next(each for each in ancestors(found.path) if self.disk.entry(each).exists)
            )
            found = self.disk.resolve(path)
        for link in found.links:  # one in a private folder can be aimed again without a verdict
            self._stamp(link)
        for step in {path, found.path}.difference(self.stamps):
            entry = self.disk.entry(found.path)
            if entry.kind == "folder" and (step == found.path or not found.links):
                self.stamps[step] = (entry.identity[1], 0)  # what it holds is another matter
            elif entry.exists or found.links:
                self._stamp(step)
            else:
                self.stamps[step] = MISSING
        return found

    def names(self, folder: str) -> Sequence[str]:
        self._stamp(folder)
        if self._is_contested and not self.disk.names(folder):
            self._unlock(folder)  # git runs a hook in a folder that nobody can list
        return self.disk.names(folder)

    def _unlock(self, top: str) -> None:
        """Open up a locked folder, which could hide a file until a later run adopts it."""
        if self._may_unlock(top) and not os.access(top, os.R_OK | os.X_OK):
            with contextlib.suppress(OSError), open_folder(top) as fd:
                unlock(fd)
                self.disk = Disk()
                self.stamps[top] = None

    def present(self, folder: str, names: frozenset[str]) -> Collection[str]:
        self._stamp(folder)
        return super().present(folder, names)

    def version(self, path: str, limit: int = LARGEST_JUDGED) -> Version | None:
        self._stamp(path)
        return super().version(path, limit)

    def version_for(self, item: Item) -> Version | None:
        if item.role != "index":
            return self.version(item.path)
        # It is large and changes often, so its stamp stands in for it until it is judged.
        self._stamp(item.path)
        # The config says how it is to be read.
        self._stamp(config := f"{item.data}/config")
        stamps = [self.stamps[path] or os.urandom(8) for path in (item.path, config)]
        return Version("other", repr(stamps).encode())


class Sites:
    def __init__(self, judged_scope: JudgedScope, state_folder: str) -> None:
        self.finder = RepositoryFinder()
        self.person = UserSettings("", ())
        self.by_folder: dict[str, Site] = {}
        self._judged_scope = judged_scope
        self._saved = f"{kept_folder_in(state_folder, judged_scope.workspace)}/survey"
        self._own_stamps: dict[str, Stamp] = {"": None}
        self._stale: set[str] = set()
        self._round: list[str] = []
        self._has_news = False
        self._without_alarms: set[str] = set()  # sites, and "" for the person's own configs

    def begin(self) -> None:
        self._read_person()
        with contextlib.suppress(OSError, ValueError, EOFError, TypeError):
            self._load()
        self.poll()
        for root in self._judged_scope.roots:
            self.finder.add(root)

    def notice(self, events: Events) -> None:
        self.finder.notice(events)
        paths = {path for path, _ in events}
        of_interest = names_of_interest(self.person)
        for path in list(paths):
            # Most of what happens at the top of a work tree is of no interest.
            folder = parent_of(path)
            is_at_top = folder in self.by_folder and not _is_in_git(folder)
            if not is_at_top or name_of(path).lower() in of_interest:
                paths.add(folder)
        self._poll(
            f for f, site in self.by_folder.items() if not site.stamps.keys().isdisjoint(paths)
        )

    def poll(self) -> None:
        self.finder.poll()
        self.finder.poll_references()
        self._poll(self.by_folder)

    def set_alarms(self, watch: Watch) -> None:
        """Have any change to a site's files stir the watch. Then `poll` for earlier ones."""
        while self._without_alarms and not watch.is_full:
            folder = self._without_alarms.pop()
            site = self.by_folder.get(folder)
            # Every git on the host opens the person's own configs, and would wake every sandbox.
            paths = site.stamps if site else self._own_stamps
            alarms = (watch.add_alarm(path, counts_opening=bool(site)) for path in paths)
            if is_too_deep(folder) or not all(alarms):
                self._without_alarms.add(folder)
                return

    @property
    def is_at_rest(self) -> bool:
        """Whether all is known, and no stamp can change without stirring the watch."""
        finder = self.finder
        return finder.is_watched and not (self._stale or self._without_alarms or finder.closed)

    def poll_some(self) -> None:
        """Check the next few sites for changes that make no event, as a write to a mapping."""
        self._round = self._round or list(self.by_folder)
        chosen, count = [], 0
        while self._round and count < _STAMPS_A_TICK:
            if site := self.by_folder.get(folder := self._round.pop()):
                chosen.append(folder)
                count += len(site.stamps)
        self._poll(chosen)

    def _poll(self, folders: Iterable[str]) -> None:
        sites = self.by_folder
        self._stale.update([each for each in folders if have_changed(sites[each].stamps.items())])

    def among(self, folders: Iterable[str]) -> Iterator[tuple[str, Site]]:
        """Those of these folders that are still sites."""
        return ((folder, self.by_folder[folder]) for folder in folders if folder in self.by_folder)

    def invalidate(self, folders: Iterable[str]) -> None:
        """Have the next `refresh` take these inventories again."""
        self._stale.update(folders)

    def refresh_person(self) -> None:
        """Read the person's own configs again if they changed. They apply to every site."""
        if have_changed(self._own_stamps.items()):
            earlier = self.person
            self._read_person()
            if self.person != earlier:
                self._stale.update(self.by_folder)

    def _read_person(self) -> None:
        scope = self._judged_scope
        tree = StampingTree(is_contested=False)
        person = read_user_settings(scope.configs, scope.home, tree, scope.startup)
        places = SearchedFolders(scope.roots, scope.cercos_own, scope.is_home_moved)
        self.person = person._replace(places=places)
        self._own_stamps = tree.stamps
        self._without_alarms.add("")

    def refresh(self, tree: StampingTree) -> list[str]:
        """Take the new and stale inventories. Returns those sites, and the ones that are gone."""
        sites, wanted = self.by_folder, self.finder.sites.union(self._judged_scope.tops)
        if not self._stale and wanted == sites.keys():
            return []
        gone = sites.keys() - wanted
        todo = (wanted - sites.keys()) | (self._stale & wanted)
        self._stale = set()
        # A git folder that a work tree leads to has been seen with it.
        todo |= {folder for folder, site in sites.items() if not site.stamps} & wanted
        for folder in (*gone, *todo):
            sites.pop(folder, None)
        done = list(gone)
        for folder in (each for each in todo if not _is_in_git(each)):
            sites[folder] = self._take_inventory(folder, tree)
            done.append(folder)
        inner = [each for each in todo if _is_in_git(each)]
        seen = (
            {item.data for site in sites.values() for item in site.items.values()} if inner else ()
        )
        for folder in inner:
            if folder in seen and not os.path.lexists(f"{folder}/.git"):
                sites[folder] = Site({}, {}, {})
            else:
                sites[folder] = self._take_inventory(folder, tree)
                done.append(folder)
        self._has_news = True
        self._without_alarms = (self._without_alarms | todo) - gone
        return done

    def _take_inventory(self, folder: str, tree: StampingTree) -> Site:
        if is_too_deep(folder) and not os.path.islink(folder):
            return _deep_site(folder)
        tree.stamps = {}
        tree.resolve(folder)
        if tree.kind(folder) == "missing":  # a file, whose removal the finder does not follow
            self.finder.sites.discard(folder)
        items = inventory(
            folder, tree, self.person, is_opened=folder == self._judged_scope.workspace
        )
        versions = {item.path: version for item in items if (version := tree.version_for(item))}
        return Site(
            {item.path: item for item in items if item.path in versions}, versions, tree.stamps
        )

    def save(self) -> None:
        finder = self.finder
        if len(finder.stamps) < _WORTH_SAVING or not (self._has_news or finder.touched):
            return
        sites = {
            folder: (list(map(tuple, items.values())), list(map(tuple, versions.values())), stamps)
            for folder, (items, versions, stamps) in self.by_folder.items()
        }
        sets = (finder.sites, finder.git_data, finder.closed)
        data = (self._key(), finder.stamps, finder.subfolders, finder.references, sets, sites)
        with contextlib.suppress(OSError, CercoError):  # the next start would only take longer
            make_own_folder(parent_of(self._saved), "XDG_STATE_HOME")
            with open_folder(parent_of(self._saved)) as folder:
                replace_file("survey", marshal.dumps(data), dir_fd=folder)

    def _load(self) -> None:
        saved = marshal.loads(read_small(self._saved, 1 << 30))
        key, stamps, subfolders, references, sets, taken = saved
        if key != self._key():
            return
        self.finder.resume(stamps)
        self._without_alarms.update(taken)
        self.finder.subfolders, self.finder.references = subfolders, references
        self.finder.sites, self.finder.git_data, self.finder.closed = sets
        for folder, (items, versions, seen) in taken.items():
            by_path = {item[0]: Item._make(item) for item in items}
            self.by_folder[folder] = Site(
                by_path, dict(zip(by_path, map(Version._make, versions), strict=True)), seen
            )

    def _key(self) -> str:
        return repr((__version__, Item._fields, self._judged_scope, self.person))


def note_what_would_run(perimeter: Perimeter) -> None:
    """Record the hooks, scripts and start-up files, for a checkpoint that is taken with no guard.

    An undo brings back only such recorded versions without judging them.
    """
    if judged_scope := judged_scope_of(perimeter, Disk(), has_mounts=True):
        sites = Sites(judged_scope, perimeter.state_folder)
        sites.begin()
        sites.refresh(StampingTree(is_contested=False))
        for site in sites.by_folder.values():
            for path, version in site.versions.items():
                is_run = site.items[path].role in ("startup", "hook", "program", "policy")
                if is_run and version.kind != "other":
                    git_history.note_judged(perimeter.state_folder, path, version)


def _deep_site(folder: str) -> Site:
    """Nothing in it is watched, so its stamp has it looked at whenever a command ends."""
    if (fingerprint := fingerprint_of_deep_folder(folder)) is None:
        return Site({}, {}, {folder: None})
    item = Item(folder, "deep", folder, parent_of(folder), "")
    return Site({folder: item}, {folder: Version("other", fingerprint)}, {folder: None})


def _is_in_git(folder: str) -> bool:
    return "/.git/" in f"{folder}/"
