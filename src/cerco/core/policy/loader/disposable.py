"""The perimeter of a disposable sandbox."""

from collections.abc import Sequence

from cerco.core.git.gitconfig import as_variables
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import is_within
from cerco.core.host.text import printable
from cerco.core.policy.disposable import IMAGE, DisposableSpec
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.settings import Settings, Source
from cerco.errors import PolicyError

_UNSIGNED = {"commit.gpgsign": "false", "tag.gpgsign": "false"}


def load_disposable(
    workspace: str,
    policy: Source | str | None,
    flags: Source | None,
    asked: DisposableSpec,
    host: Host,
    disk: Disk,
    extra: Sequence[Source],
) -> Perimeter:
    """The workspace is a task's, so its own policy file is not read."""
    folder = asked.image.root if asked.image and not asked.image.is_stored else ""
    if folder and any(is_within(each, folder) for each in (workspace, host.folders.home)):
        raise PolicyError(
            f"{printable(folder)} cannot be the image, since it holds the workspace or your home. "
            "Name a folder that holds only a root file system."
        )
    # As a grant, an image that is a folder meets the ceiling, the denies and the sealed folders.
    extra = [Source(IMAGE, Settings(read=[folder])), *extra] if folder else extra
    given = Source("no policy", Settings()) if policy is None else policy
    perimeter = load_perimeter(workspace, given, flags, host, disk, extra=extra, stands_alone=True)
    if folder and not perimeter.rules.governing(folder).is_readable:
        rule = perimeter.rules.governing(folder)
        raise PolicyError(f"{printable(str(rule))} hides the image. Keep it in another folder.")
    if preset := next((name for name in ("git-sign", "git-push") if name in perimeter.presets), ""):
        raise PolicyError(
            f"the {preset} preset acts on the host's repository, which a disposable sandbox never "
            "changes. Remove it, and apply the sandbox's patch instead."
        )
    if asked.image and perimeter.deny_exec:
        raise PolicyError(
            "process.deny_exec covers the host's programs, and an image has its own. Remove it, "
            "or leave those programs out of the image."
        )
    # The person's key stays outside, so git could make no commit that is to be signed.
    unsigned = as_variables(perimeter.env, _UNSIGNED) if perimeter.signs_commits else {}
    env = {**perimeter.env, **unsigned}
    return perimeter._replace(disposable=asked, signs_commits=False, env=env)
