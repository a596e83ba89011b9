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
        return self._tree.present(folder, names)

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
    if len(instead) < 2:
        return set(instead)
    earlier = _EarlierTree(tree, instead)
    items = take_inventory(earlier)
    if not earlier.met:
        return set(instead)
    # Those that are still listed may have another role now, in which they pass.
    others = (instead.keys() & items.keys()) - earlier.met
    return earlier.met | {path for path in others if judge(items[path]).reason}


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
