"""Follows each repository's commits, to tell whether a version of a file came from git.

`git_history` keeps the lists of whose commits are whose. This decides which repositories have one,
and when each is looked at.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection

from cerco.core.git.checkouts import git_folder_of
from cerco.core.host.disk import Disk
from cerco.core.host.paths import ancestors
from cerco.core.judge import git_history
from cerco.core.judge.inventory import Item
from cerco.core.judge.verdict import Version
from cerco.core.linux.guard.sites import Sites
from cerco.core.policy.loader.git import MOST_WITH_RULES

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


# The roles of git's own files that are judged only once a command has ended.
AT_THE_END = ("todo", "index", "deep")


class Histories:
    def __init__(
        self,
        state_folder: str,
        sites: Sites,
        tops: Collection[str],
        is_writable: Callable[[str], bool],
    ) -> None:
        self._state, self._sites, self._tops = state_folder, sites, tops
        self._is_writable = is_writable
        self._with_history: set[str] = set()
        self._without_history: set[str] = set()
        self.unnoted: set[str] = set()  # followed, but not looked at yet

    def follow(self, folders: Collection[str], *, is_agents: bool) -> None:
        """Begin to follow these sites' repositories. Each costs a look at its references, so
        beyond a limit only those are followed that have judged files in their work tree.
        """
        is_needed: dict[str, bool] = {}
        for folder, site in self._sites.among(sorted(folders)):
            if site.stamps and not site.items and os.path.isdir(f"{folder}/objects"):
                is_needed.setdefault(folder, False)
            for item in site.items.values():
                if item.data and item.data not in self._with_history:
                    needs_it = folder in self._tops or is_in_work_tree(item)
                    is_needed[item.data] = is_needed.get(item.data) or needs_it
        for data in filter(self._is_writable, is_needed):
            if is_needed[data] or len(self._with_history) < MOST_WITH_RULES:
                self._with_history.add(data)
                self.unnoted.add(data)
                for name in ("refs", "reftable"):
                    self._sites.finder.add(f"{data}/{name}")
            elif data not in self._without_history:
                self._without_history.add(data)
                git_history.stop_following(self._state, data, is_agents=is_agents)

    def note_tips(self, *, is_agents: bool, everywhere: bool) -> None:
        touched, self._sites.finder.touched = self._sites.finder.touched, set()
        in_use = {each for path in touched for each in (path, *ancestors(path))}
        for data in self._with_history:
            if everywhere or data in in_use or data in self.unnoted:
                git_history.note_tips(self._state, data, is_agents=is_agents)
        self.unnoted = set()

    def with_data(self, item: Item, version: Version) -> list[Item]:
        """The item, once for each git folder whose commits may speak for it.

        As git moves or repairs a work tree, its `.git` file leads nowhere for a moment. Any
        repository that is followed and has the version then counts.
        """
        if item.data or not is_in_work_tree(item) or not os.path.isfile(f"{item.top}/.git"):
            return [item]
        stores = (data for data in self._with_history if git_history.is_stored(data, version))
        return [item._replace(data=data) for data in stores] or [item]


def is_in_work_tree(item: Item) -> bool:
    """Whether a checkout may be what changes it."""
    is_gits_own = item.role in ("config", "pointer", "remote", *AT_THE_END)
    return not is_gits_own and "/.git/" not in f"{item.path}/" and item.top != item.data


def may_yet_be_stored(item: Item, version: Version) -> bool:
    """`git am` and `git apply --index` write a file before its blob, with the index locked."""
    folder = git_folder_of(item.top, Disk()) if item.data and is_in_work_tree(item) else None
    is_locked = folder is not None and os.path.lexists(f"{folder}/index.lock")
    return is_locked and not is_from_git(item, version)


def is_from_git(item: Item, version: Version) -> bool:
    is_tracked = is_in_work_tree(item) and bool(item.data)
    return is_tracked and git_history.is_stored(item.data, version)
