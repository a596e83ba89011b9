"""On Windows, keeping a workspace's policy from sending Cerco to a server of its choosing.

Resolving a path on a share logs in there, so it must be refused before anything looks at it.
"""

from cerco.core.host.text import quoted
from cerco.core.policy import globs
from cerco.core.policy.settings import Source
from cerco.errors import PolicyError
from cerco.windows_host import winpaths


def refuse_other_shares(source: Source, workspace: str) -> None:
    """Trust makes no difference, since `cerco trust` resolves a policy in order to show it."""
    settings = source.settings
    denied = [choice for pattern in settings.deny for choice in globs.alternatives(pattern)]
    for path in (*settings.write, *settings.read, *settings.sockets, *settings.deny_exec, *denied):
        if winpaths.names_another_share(path, workspace):
            raise PolicyError(
                f"{source.label} names {quoted(path)}, and a policy inside the workspace may not "
                "name a network share. Pass it as a flag, or put it in your own policy."
            )
