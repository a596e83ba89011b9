"""Where repositories are looked for, and which symbolic links git or a person must not follow.

Every folder of a workspace is searched, git's own too. Nothing judges the folders that a sandbox
writes to under another name, such as its private home.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Sequence

from cerco.core.host.disk import Resolved
from cerco.core.host.light_typing import NamedTuple, Protocol
from cerco.core.host.paths import ancestors, is_within, name_of, parent_of

# The folders of gitrepository-layout(5) in which git writes, and so would write through a link.
_GITS_FOLDERS = frozenset(
    """objects refs reftable logs info rr-cache rebase-merge rebase-apply sequencer lfs modules
    worktrees""".split()  # noqa: SIM905
)
# A link whose target has none of these names cannot lead into Cerco's folders.
_SIGNS_IN_TARGET = frozenset(("cerco", "proc", "fd"))
_TEXTS = ("MSG", "DESCRIPTION")  # how the names of the files end that git opens in an editor
LONGEST_REFERENCE = 4096  # bytes


class Tree(Protocol):
    """Files as they are, or as they would be after some edits. Paths are absolute."""

    def kind(self, path: str) -> str: ...

    def resolve(self, path: str) -> Resolved: ...

    def names(self, folder: str) -> Sequence[str]: ...

    def present(self, folder: str, names: frozenset[str]) -> Collection[str]:
        """Those of `names` that the folder has, in upper or lower case."""

    def read(self, path: str) -> bytes | None: ...


class SearchedFolders(NamedTuple):
    """Where the judge looks for repositories, and where a sandbox can write unseen."""

    searched: Sequence[str] = ()  # the workspace first
    cercos_own: Sequence[str] = ()  # the folders that hold private homes and caches
    is_home_moved: bool = False  # without mounts, commands know those by the host's paths


def is_private_place(path: str, cercos_own: Sequence[str]) -> bool:
    """Whether a sandbox can write there under another name, unless it is in the workspace."""
    is_scratch = "/cerco-" in path and any(map(_is_scratch_name, path.split("/")))
    return is_scratch or any(is_within(path, folder) for folder in ("/proc", *cercos_own))


def _is_scratch_name(name: str) -> bool:
    """Without mounts, each sandbox's temporary folder is the host's `cerco-` and 8 hex digits."""
    return len(name) == 14 and name.startswith("cerco-") and not name[6:].strip("0123456789abcdef")


def is_git_folder(folder: str, names: Collection[str]) -> bool:
    """Whether git could take a folder with these entries for a repository's data."""
    if name_of(folder).lower() == ".git":
        return True  # `git init` would keep what it holds
    # Logs, and a remote's branches, have a HEAD beside them too, and a branch can have any name.
    is_inner = _is_nested(folder) and "/refs/" not in folder and name_of(folder) != "logs"
    if "HEAD" not in names:
        # The person's own git may yet give it a HEAD.
        return is_inner and ("config" in names or "hooks" in names)
    # Among git's own files, the person's next fetch could add `refs` as the name of a branch.
    may_have_refs = "refs" in names or ".git/" in folder or "/refs/" in folder
    return ("objects" in names and may_have_refs) or "commondir" in names or is_inner


def may_become_git_folder(folder: str, tree: Tree) -> bool:
    """Whether it lies among git's own files, where a log or a reference can be its HEAD."""
    for each in (folder, *ancestors(folder)):
        if name_of(each).lower() == ".git" or _is_git_data(each, tree):
            return True
        if tree.kind(f"{each}/.git") != "missing" and "/.git/" not in each:
            return False
    return False


def holds_git_data(folder: str, names: Collection[str]) -> bool:
    """Unlike `is_git_folder`, this also counts data that worktrees share, which need no HEAD."""
    return is_git_folder(folder, names) or ("objects" in names and "refs" in names)


def _is_nested(path: str) -> bool:
    """Whether it is among the git folders of submodules and worktrees, which have any name."""
    return "/.git/modules/" in path or "/.git/worktrees/" in path


def _possible_git_folders(link: str) -> list[str]:
    """The folders for which this link would be one of git's own files, were they git folders."""
    inner = (each for each in ancestors(link) if name_of(each) in _GITS_FOLDERS)
    return [parent_of(each) for each in (link, *inner)]


def needs_inventory(link: str, target: str, git_data: Container[str]) -> bool:
    """A quick test that spares most links of a workspace the slower `is_risky_link`."""
    names = target.lower().split("/")
    has_sign = not _SIGNS_IN_TARGET.isdisjoint(names) or any(map(_is_scratch_name, names))
    in_git = "/.git/" in link or any(each in git_data for each in _possible_git_folders(link))
    return has_sign or in_git


def is_risky_link(link: str, tree: Tree, places: SearchedFolders) -> bool:
    """Whether git would write through this link, or it leads to where nothing is judged."""
    in_git = "/.git/" in link.removeprefix(places.searched[0] if places.searched else "")
    if not in_git and not any(_is_git_data(each, tree) for each in _possible_git_folders(link)):
        return _leads_out_of_sight(link, tree, places)
    # It is among git's own files. A log that led to ~/.bashrc would get a commit's subject.
    folder, path = parent_of(link), tree.resolve(link).path
    is_probe = path == f"{folder}/testing"  # `git init` tries whether links work
    is_branch = name_of(link) == "HEAD" and path.startswith(f"{folder}/refs/")
    return tree.kind(path) == "folder" or not (is_probe or is_branch)


def folders_that_would_read(path: str) -> list[str]:
    """The folders that would take this file for a reference, were they git folders."""
    name = name_of(path)
    # A commit's message, too, may begin with "ref:".
    is_special = name.isupper() and name.isidentifier() and not name.endswith(_TEXTS)
    above = ancestors(path) if "/refs/" in path else ()
    folders = [parent_of(each) for each in above if name_of(each) == "refs"]
    return [parent_of(path), *folders] if is_special else folders


def leaves_refs(content: bytes) -> bool:
    """Whether a symbolic reference names some other file, such as `commondir`.

    A fetch or a reset on the host would write a commit's name there.
    """
    if not content.startswith(b"ref:"):
        return False
    target = content[4:].partition(b"\0")[0].strip()
    is_prose = len(target.split()) > 1 and b"/" not in target  # no file of git's has such a name
    is_inside = target == b"HEAD" or (target.startswith(b"refs/") and b".." not in target)
    return len(content) >= LONGEST_REFERENCE or not (is_inside or is_prose)


def is_risky_reference(path: str, tree: Tree) -> bool:
    if not any(_is_git_data(each, tree) for each in folders_that_would_read(path)):
        return False
    content = tree.read(path)
    return content is None or leaves_refs(content)


def _is_git_data(folder: str, tree: Tree) -> bool:
    names = []
    for name in ("HEAD", "objects", "refs", "commondir"):
        path, links = tree.resolve(f"{folder}/{name}")
        if links or tree.kind(path) != "missing":
            names.append(name)
    return holds_git_data(folder, names)


def _leads_out_of_sight(link: str, tree: Tree, places: SearchedFolders) -> bool:
    """Whether a person who steps through it could reach a repository that nobody judges."""
    path, links = tree.resolve(link)
    if in_proc := [step for step in (path, *links) if step.startswith("/proc/")]:
        # Where these lead depends on a process. /dev/stdout and its like are nobody's folder.
        ways = {"cwd", "root"} if "/proc/self" in links else {"cwd", "root", "fd"}
        return any(ways.intersection(step.split("/")) for step in in_proc)

    def is_private(step: str) -> bool:
        is_searched = any(is_within(step, root) for root in places.searched)
        return is_private_place(step, places.cercos_own) and not is_searched

    if not places.is_home_moved:
        return any(map(is_private, (path, *links)))
    if tree.kind(path) != "folder":
        return False
    # Without mounts, honest tools link to their private caches, so only a repository there counts.
    around = filter(is_private, (path, *ancestors(path)))
    return any(
        tree.kind(f"{each}/{sign}") != "missing" for each in around for sign in (".git", "HEAD")
    )
