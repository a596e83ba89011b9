"""A session's policy: the agent's own, made strict and shut out of the data folder."""

from cerco.errors import PolicyError
from cerco.gateway.config.agent import FILES_VARIABLE
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.layers.workspace import Workspace
from cerco.host.disk import Disk
from cerco.host.folders import Host
from cerco.host.paths import is_within
from cerco.host.text import printable, quoted
from cerco.policy.loader.resolve import load_perimeter
from cerco.policy.model import Policy, source_of
from cerco.policy.perimeter import Perimeter

_DEFAULT_TIMEOUT = "60s"
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"


def policy_for(workspace: Workspace, secrets: Secrets) -> Policy:
    """Raises PolicyError if what is granted would let a session out of its workspace."""
    agent = workspace.agent
    sections = agent.policy.to_dict()
    sections["extends"] = ["strict", *sections.get("extends", ())]
    files, env = sections.setdefault("files", {}), sections.setdefault("env", {})
    # `strict` alone shows /opt and /etc, where the data folder may lie.
    files["deny"] = [*files.get("deny", ()), workspace.data_folder, *secrets.files]
    files["read"] = [*files.get("read", ()), agent.files]
    env["set"] = {"PATH": _SYSTEM_PATH, **env.get("set", {}), FILES_VARIABLE: agent.files}
    sections.setdefault("process", {}).setdefault("timeout", _DEFAULT_TIMEOUT)
    policy = Policy(**sections)
    label = printable(str(agent.folder / "policy.toml"))
    source = source_of(policy)._replace(label=label)
    # The resolved rules are judged, because the account's own cerco.toml adds to them.
    perimeter = load_perimeter(str(workspace.folder), source, None, Host.current(), Disk())
    _check_files(perimeter, workspace)
    if perimeter.network and perimeter.network.publish:
        raise PolicyError(f'{label}: "network.publish" would open a session to others. Remove it.')
    if "host" in (perimeter.display, source.settings.display):
        raise PolicyError(f'{label}: "ui.display" would share one desktop. Write "private".')
    for name, value in perimeter.env.items():
        if secrets.redact(value) != value:
            raise PolicyError(
                f'{label}: "env" gives the agent {quoted(name)}, which holds one of the '
                "gateway's secrets. Remove it."
            )
    return policy


def _check_files(perimeter: Perimeter, workspace: Workspace) -> None:
    for rule in perimeter.rules:
        if not rule.is_readable or is_within(rule.path, str(workspace.folder)):
            continue
        if rule.level == "write":
            raise PolicyError(
                f"{printable(str(rule))} lies outside the session's folder, so sessions could "
                "reach each other through it. Remove it."
            )
        is_shown = rule.name == "runtime" or is_within(rule.path, str(workspace.agent.files))
        if is_within(rule.path, str(workspace.data_folder)) and not is_shown:
            raise PolicyError(
                f"{printable(str(rule))} opens the gateway's data folder. Remove it, and put "
                "what the agent needs in its own folder files."
            )
