"""Finds the files that git now uses because the host changed a setting or a link.

The person may set `core.hooksPath`, or link a hook to a script, at any time. What that names is
taken as it is. But the sandbox may be writing hooks at the same moment, and can itself name files
that are not its own. So a file counts only if the host's change is what makes git act on it: the
site's inventory is taken again as if that change had not happened, and must then lack the file.
"""

from collections.abc import Collection, Mapping, Sequence

from cerco.core.host.disk import Resolved
from cerco.core.judge.inventory import Item, UserSettings, inventory
from cerco.core.judge.places import Tree
from cerco.core.judge.verdict import Version

_NOWHERE = "/dev/null/none"


class EarlierTree:
    """A `Tree` in which some settings are as they were, and some links lead nowhere."""

    def __init__(self, tree: Tree, earlier: Mapping[str, Version | None]) -> None:
        self._tree, self._earlier = tree, earlier

    def kind(self, path: str) -> str:
        return self._tree.kind(path)

    def names(self, folder: str) -> Sequence[str]:
        return self._tree.names(folder)

    def present(self, folder: str, names: frozenset[str]) -> Collection[str]:
        return self._tree.present(folder, names)

    def resolve(self, path: str) -> Resolved:
        found = self._tree.resolve(path)
        for at, link in enumerate(found.links):
            if link in self._earlier:
                return Resolved(_NOWHERE, found.links[:at])
        return found

    def read(self, path: str) -> bytes | None:
        if path not in self._earlier:
            return self._tree.read(path)
        version = self._earlier[path]
        return version.content if version and version.kind == "file" else None


def newly_named_files(
    site: str,
    changed: Mapping[str, Item],
    tree: EarlierTree,
    person: UserSettings,
    *,
    is_opened: bool,
) -> set[str]:
    """Of the site's `changed` files that may be the sandbox's, those that git did not use before.

    There are none if the sandbox has changed a file there that git did use, since the host's change
    may then be no more than a file that the sandbox has named.
    """
    before = {item.path for item in inventory(site, tree, person, is_opened=is_opened)}
    if any(item.role not in ("index", "todo") for path, item in changed.items() if path in before):
        return set()
    return changed.keys() - before
