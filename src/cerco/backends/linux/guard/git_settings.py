"""Taking out of a git config whatever the agent added that could run a program on the host."""

import os

from cerco.backends.linux.guard.baseline import Baseline
from cerco.host.disk import Disk
from cerco.host.paths import is_within, parent_of
from cerco.policy import gitconfig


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

    def is_checkout(worktree: str) -> bool:
        tree = disk.resolve(os.path.join(parent_of(path), worktree)).path
        return (
            is_submodules
            and tree != baseline.workspace
            and is_within(tree, baseline.workspace)
            and "/.git/" not in f"{tree}/"
        )

    try:
        old = gitconfig.parse(before)
    except ValueError:
        old = []
    try:
        if text is None:
            return before
        return gitconfig.without_active_changes(old, text, is_safe_folder, is_checkout)
    except ValueError:
        return before
