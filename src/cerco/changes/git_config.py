"""Which settings of a repository's config may reach the workspace."""

from collections.abc import Callable

from cerco.host.disk import Disk
from cerco.host.paths import is_within
from cerco.policy import gitconfig
from cerco.policy.gitconfig import Setting

# These may go, but a setting that keeps hooks or filters in check must not.
_REMOVABLE = ("remote", "branch", "submodule")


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

    def is_active(setting: Setting, remotes: set[str]) -> bool:
        if setting.name == "core.worktree":
            return not is_checkout(setting.value or "")
        return not gitconfig.is_inert(setting, remotes, is_out_of_reach)

    try:
        old, new = gitconfig.parse(before), set(gitconfig.parse(after))
        urls = (each for each in new if (each.family, each.key) == ("remote.*", "url"))
        remotes = {url.subsection or "" for url in urls if url in old or not is_active(url, set())}
        drop = {each for each in new.difference(old) if is_active(each, remotes)}
        gone = (each for each in old if each not in new and each.section not in _REMOVABLE)
        back = [each for each in gone if is_active(each, remotes)]
        text = gitconfig.rewrite(after, drop, back) if drop or back else after
        return text if drop.isdisjoint(gitconfig.parse(text)) else None
    except ValueError:
        return None
