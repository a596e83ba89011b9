"""Which settings of a repository's config may reach the workspace."""

from collections.abc import Callable

from cerco.host.disk import Disk
from cerco.host.paths import is_within
from cerco.policy import gitconfig


def made_inert(
    before: str, after: str, writable: list[str], is_checkout: Callable[[str], bool]
) -> str | None:
    """`after` without the changes that could run a program. None if git may read it otherwise.

    `is_checkout` says whether a value of `core.worktree` is a submodule's usual one.
    """
    disk = Disk()

    def is_out_of_reach(address: str) -> bool:
        places = (disk.resolve(address + suffix) for suffix in ("", ".git", "/.git"))
        steps = (step for real, links in places for step in (real, *links))
        return address[:1] == "/" and not any(is_within(s, w) for s in steps for w in writable)

    try:
        old = gitconfig.parse(before)
        return gitconfig.without_active_changes(old, after, is_out_of_reach, is_checkout)
    except ValueError:
        return None
