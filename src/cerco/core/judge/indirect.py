"""Files that the host would act on only because a link, a setting or a hook leads to them.

Whatever becomes of that link or setting decides about those files too. To tell which they are, the
inventory is taken again as if it were as before. They are the ones that it then lacks.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

from cerco.core.host.disk import Resolved
from cerco.core.judge.inventory import Item
from cerco.core.judge.places import Tree
from cerco.core.judge.verdict import Verdict, Version

_NOWHERE = "/dev/null/none"
_MOST_ROUNDS = 3

TakeInventory = Callable[[Tree], Mapping[str, Item]]


class _EarlierTree:
    """A `Tree` in which some files are as they were, and some links lead nowhere."""

    def __init__(self, tree: Tree, earlier: Mapping[str, Version | None]) -> None:
        self._tree, self._earlier = tree, earlier
        self.met: set[str] = set()  # those of them that were read or followed

    def kind(self, path: str) -> str:
        return self._tree.kind(path)

    def names(self, folder: str) -> Sequence[str]:
        return self._tree.names(folder)

    def present(self, folder: str, names: frozenset[str]) -> Collection[str]:
        found, dot_git = self._tree.present(folder, names), f"{folder}/.git"
        # Without it the folder is no work tree, and so has no start-up files.
        if ".git" in found and dot_git in self._earlier and self._earlier[dot_git] is None:
            self.met.add(dot_git)
            return [name for name in found if name != ".git"]
        return found

    def resolve(self, path: str) -> Resolved:
        found = self._tree.resolve(path)
        for at, link in enumerate(found.links):
            if link in self._earlier:
                self.met.add(link)
                return Resolved(_NOWHERE, found.links[:at])
        return found

    def read(self, path: str) -> bytes | None:
        if path not in self._earlier:
            return self._tree.read(path)
        self.met.add(path)
        version = self._earlier[path]
        return version.content if version and version.kind == "file" else None


def first_to_undo(
    refused: Mapping[str, Item],
    judge: Callable[[Item], Verdict],
    tree: Tree,
    take_inventory: TakeInventory,
) -> set[str]:
    """Of the `refused` files, those that would not pass even if the others were undone.

    After `ln -s scripts .husky`, every script counts as a hook. Only the link is to be undone, for
    the scripts are then ordinary files again, and may be the person's. The caller looks once more
    afterwards, in case it could not be undone.
    """
    verdicts = {path: judge(item) for path, item in refused.items()}
    instead = {path: found.instead for path, found in verdicts.items() if found.reason}
    every = set(instead)
    if len(every) < 2:
        return every
    for _ in range(_MOST_ROUNDS):
        earlier = _EarlierTree(tree, instead)
        items = take_inventory(earlier)
        if not earlier.met:
            break
        # A file that is still listed may have another role now, in which it passes.
        listed = instead.keys() & items.keys()
        passing = {path for path in listed if not judge(items[path]).reason}
        if passing.isdisjoint(earlier.met):
            return earlier.met | (listed - passing)
        # Such a file is going to stay, so what it leads to must be looked at after all.
        instead = {path: each for path, each in instead.items() if path not in passing}
    return every


def newly_named_files(
    changed: Mapping[str, Item],
    before_host: Mapping[str, Version | None],
    tree: Tree,
    take_inventory: TakeInventory,
) -> set[str]:
    """Of the `changed` files, those that git uses only since the host changed a setting or a link.

    The person may set `core.hooksPath`, or link a hook to a script, at any time. What that names is
    taken as it is. But a sandbox may be writing hooks at the same moment, and can itself name files
    that are not its own. So there are none if it has changed a file that git used already, since
    the host's change may then be no more than a file that the sandbox has named.
    """
    before = take_inventory(_EarlierTree(tree, before_host))
    if any(item.role not in ("index", "todo") for path, item in changed.items() if path in before):
        return set()
    return changed.keys() - before.keys()
