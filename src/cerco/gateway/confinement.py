"""A session's policy: the agent's own, made strict and shut out of the data folder."""

from typing import Any

from cerco import Policy, PolicyError
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import is_within
from cerco.core.host.text import printable, quoted
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.model import source_of
from cerco.core.policy.perimeter import Perimeter
from cerco.gateway.config.agent import FILES_VARIABLE, AgentSettings, CommandTool, Mcp
from cerco.gateway.config.folder import POLICY_FILE
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.layers.workspace import Workspace

_DEFAULT_TIMEOUT = "60s"
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"


def guarded_tools(agent: AgentSettings) -> list[str]:
    """The tools that need approval, and get their network and credentials from policy.toml.

    While there is one, `run` gets neither from that file, or it could do the same unasked.
    """

    def is_guarded(tool: object) -> bool:
        if not isinstance(tool, CommandTool | Mcp):
            return False
        program = tool if isinstance(tool, CommandTool) else agent.servers[tool.server]
        may_ask = tool.effect == "write" if tool.approval is None else bool(tool.approval)
        return may_ask and bool(program.argv) and program.policy in (None, POLICY_FILE)

    return [name for name, tool in agent.tools.items() if is_guarded(tool)]


def policy_for(workspace: Workspace, secrets: Secrets, program: str = "") -> Policy:
    """Builds the policy of a tool's or a server's sandbox, or else of the built-in tools'.

    Raises PolicyError if what is granted would let a session out of its workspace.
    """
    agent = workspace.agent
    file = (agent.settings.confined[program].policy if program else None) or POLICY_FILE
    sections = agent.policies[file].to_dict()
    guarded = [] if program else guarded_tools(agent.settings)
    if guarded:
        sections.pop("network", None)
        sections.pop("credentials", None)
    _add_the_gateways_rules(sections, workspace, secrets)
    if program:
        sections["files"]["write"] = [*sections["files"].get("write", ()), workspace.folder]
    policy = Policy(**sections)
    label = printable(str(agent.folder / file))
    source = source_of(policy)._replace(label=label)
    # The resolved rules are judged, because the account's own cerco.toml adds to them.
    folder = str(workspace.own_folder(program))
    perimeter = load_perimeter(folder, source, None, Host.current(), Disk())
    _check_files(perimeter, workspace)
    if guarded and "run" in agent.settings.tools and (perimeter.network or perimeter.sockets):
        raise PolicyError(
            f"{label}: a preset or the account's cerco.toml opens the network, so run could do "
            f'what {guarded[0]} needs approval for. Give that tool a "policy" of its own.'
        )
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


def _add_the_gateways_rules(
    sections: dict[str, Any], workspace: Workspace, secrets: Secrets
) -> None:
    agent = workspace.agent
    sections["extends"] = ["strict", *sections.get("extends", ())]
    files, env = sections.setdefault("files", {}), sections.setdefault("env", {})
    for access, paths in files.items():
        # A relative path means the session's folder, whichever workspace the sandbox has.
        files[access] = [
            x if x.startswith(("/", "~")) else f"{workspace.folder}/{x}" for x in paths
        ]
    # `strict` alone shows /opt and /etc, where the data folder may lie.
    files["deny"] = [*files.get("deny", ()), workspace.data_folder, *secrets.files]
    files["read"] = [*files.get("read", ()), agent.files]
    env["set"] = {"PATH": _SYSTEM_PATH, **env.get("set", {}), FILES_VARIABLE: agent.files}
    sections.setdefault("process", {}).setdefault("timeout", _DEFAULT_TIMEOUT)


def _check_files(perimeter: Perimeter, workspace: Workspace) -> None:
    for rule in perimeter.rules:
        is_own = any(is_within(rule.path, x) for x in (str(workspace.folder), perimeter.workspace))
        if not rule.is_readable or is_own:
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
