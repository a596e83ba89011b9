"""Having git in a sandbox ignore the files that the policy denies.

`git add -A` and `git stash -u` give up on an untracked file that they cannot read. So each
repository that holds one gets, for the sandbox alone, a `core.excludesFile` with the person's own
patterns and those files. Tracked ones are left to `guard.marks`.
"""

import os
import re
from collections.abc import Sequence

from cerco.core.git import gitconfig
from cerco.core.git.checkouts import git_folder_of
from cerco.core.git.gitconfig import Setting
from cerco.core.host.disk import Disk
from cerco.core.host.files import open_folder, replace_file
from cerco.core.host.folders import Host
from cerco.core.host.paths import ancestors
from cerco.core.policy.loader.git_ignores import own_ignore_patterns
from cerco.core.policy.perimeter import Perimeter

_MOST_REPOSITORIES = 200
# Without this, git in a sparse checkout takes the skip-worktree flag off a denied file it sees.
_KEEPS_FLAGS = Setting("sparse", None, "expectFilesOutsideOfPatterns", "true")


def provide(
    denied: Sequence[str], perimeter: Perimeter, disk: Disk, on_host: str, inside: str
) -> dict[str, str]:
    """Writes the lists to the run's folder, `on_host`, which commands see as `inside`.

    Returns the settings that make git read them.
    """
    settings, host = {}, Host.current()
    by_top = sorted(_patterns_by_top(denied, perimeter.workspace, disk).items())
    with open_folder(on_host) as folder:
        for number, (top, patterns) in enumerate(by_top[:_MOST_REPOSITORIES]):
            own = own_ignore_patterns(top, perimeter, host, disk)
            lines = (own, *map(os.fsencode, patterns), b"")
            replace_file(f"git-ignore-{number}", b"\n".join(lines), dir_fd=folder, mode=0o400)
            setting = Setting("core", None, "excludesfile", f"{inside}/git-ignore-{number}")
            config = os.fsencode(gitconfig.rewrite("", (), [setting, _KEEPS_FLAGS]))
            replace_file(f"git-config-{number}", config, dir_fd=folder, mode=0o400)
            condition = _literal(git_folder_of(top, disk) or f"{top}/.git")
            settings[f"includeIf.gitdir:{condition}.path"] = f"{inside}/git-config-{number}"
    return settings


def _patterns_by_top(denied: Sequence[str], workspace: str, disk: Disk) -> dict[str, list[str]]:
    by_top: dict[str, list[str]] = {}
    for path in denied:
        tops = (top for top in ancestors(path) if disk.entry(f"{top}/.git").exists)
        # The agent may yet run `git init` in the workspace.
        for top in {next(tops, workspace), workspace}:
            if path.startswith(f"{top}/"):
                by_top.setdefault(top, []).append(_literal(path[len(top) :]))
    return by_top


def _literal(path: str) -> str:
    """Escapes a path for an ignore file. That cannot hold a newline, so `?` stands for one."""
    return re.sub(r"[\n\r]", "?", re.sub(r"[][*?\\ ]", r"\\\g<0>", path))
