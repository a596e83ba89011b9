"""Writing an approved rule into the policy."""

from cerco.core.host.disk import real_path
from cerco.core.host.folders import Host
from cerco.core.host.paths import abbreviate
from cerco.core.host.text import printable
from cerco.errors import PolicyError
from cerco.requests.judge import has_moved
from cerco.requests.request import Request


def save(host: Host, request: Request) -> None:
    from cerco.learn.saving import save_rules

    if request.policy_file is None:
        raise PolicyError(
            "that sandbox's policy was built in code, so there is no file to save into. "
            "Approve it once, or for the sandbox."
        )
    if has_moved(request.target):
        raise PolicyError(f"{printable(request.target)} has become a link. Check it.")
    grant, home = request.grant, real_path(host.folders.home)
    value = grant.target if grant.is_network else abbreviate(grant.target, request.workspace, home)
    comment = printable(f"request {request.id}: {request.why[:100] or 'it was blocked'}")
    save_rules(request.policy_file, [(grant.policy_key, value, comment)], request.workspace, host)
