"""Taking out of a git config whatever the agent added that could run a program on the host."""

import os

from cerco.backends.linux.guard.baseline import Baseline
from cerco.host.disk import Disk
from cerco.host.paths import is_within, parent_of
from cerco.policy import gitconfig
from cerco.policy.gitconfig import Setting


def inert_version(path: str, text: str | None, before: str, baseline: Baseline, disk: Disk) -> str:
    """`text` with its inert changes kept and the others undone. None is an unreadable file."""

    is_submodules = any(
        "/modules/" in path.removeprefix(root)
        for root in baseline.git_roots
        if is_within(path, root)
    )

    def is_safe_folder(address: str) -> bool:
        if not address.startswith("/"):
            return False  # git resolves it from wherever it is run
        places = [disk.resolve(address + suffix) for suffix in ("", ".git", "/.git")]
        return not any(
            baseline.is_writable(step) for real, links in places for step in (real, *links)
        )

    def is_harmless(setting: Setting) -> bool:
        if setting.name == "core.worktree" and is_submodules:
            tree = disk.resolve(os.path.join(parent_of(path), setting.value or "")).path
            return (
                tree != baseline.workspace
                and is_within(tree, baseline.workspace)
                and "/.git/" not in f"{tree}/"
            )
        return gitconfig.is_inert(setting, remotes, is_safe_folder)

    try:
        old = gitconfig.parse(before)
    except ValueError:
        old = []
    try:
        if text is None:
            return before
        new = gitconfig.parse(text)
        remotes = {
            each.subsection or ""
            for each in new
            if (each.family, each.key) == ("remote.*", "url")
            and (each in old or gitconfig.is_inert(each, (), is_safe_folder))
        }
        added = {each for each in new if each not in old and not is_harmless(each)}
        # A remote may go, but a setting that keeps hooks or filters in check must not.
        removed = [
            each
            for each in old
            if each not in new
            and each.section not in ("remote", "branch", "submodule")
            and not is_harmless(each)
        ]
        if not added and not removed:
            return text
        safe = gitconfig.rewrite(text, added, removed)
        return before if added & set(gitconfig.parse(safe)) else safe
    except ValueError:
        return before
