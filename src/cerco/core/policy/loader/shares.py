"""On Windows, keeping a workspace's files from sending Cerco to a server of their choosing.

Resolving a path on a share logs in there, so it must be refused before anything looks at it.
"""

from cerco.core.host import winpaths
from cerco.core.host.text import quoted
from cerco.core.policy import globs
from cerco.core.policy.settings import Source
from cerco.errors import PolicyError


def refuse_other_shares(source: Source, workspace: str) -> None:
    """Trust makes no difference, since `cerco trust` resolves a policy in order to show it."""
    settings = source.settings
    denied = [choice for pattern in settings.deny for choice in globs.alternatives(pattern)]
    for path in (*settings.write, *settings.read, *settings.sockets, *settings.deny_exec, *denied):
        if _is_elsewhere(path, workspace):
            raise PolicyError(
                f"{source.label} names {quoted(path)}, and a policy inside the workspace may not "
                "name a network share. Pass it as a flag, or put it in your own policy."
            )


def refuse_for_git(path: str, folder: str) -> None:
    if _is_elsewhere(path, folder):
        raise PolicyError(
            f"git's files in {quoted(folder)} lead to {quoted(path)}, a network share. If you know "
            "that server, give the share a drive letter and name it by that."
        )


def _is_elsewhere(path: str, folder: str) -> bool:
    try:
        return winpaths.is_another_share(winpaths.internal(path), folder)
    except ValueError:
        return False  # it names no file, so nothing will look at it
