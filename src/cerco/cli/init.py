"""Write a short cerco.toml for this project's toolchains, and trust it.

To run a whole coding agent inside, name it: cerco init claude-code"""

import argparse
import shutil
from collections.abc import Iterable

from cerco.cli import printing
from cerco.cli.parser import add_workspace
from cerco.cli.trust import outside_host, trust_file
from cerco.errors import UsageError
from cerco.host import fs
from cerco.host.disk import Disk
from cerco.host.folders import Host
from cerco.host.paths import system_path
from cerco.host.text import did_you_mean, quoted, say, shell_word
from cerco.policy.agents import AGENTS
from cerco.policy.loader.agents import chosen_credentials
from cerco.policy.loader.sources import gather
from cerco.policy.loader.trust import TrustStore
from cerco.policy.loader.workspace import is_current_folder, resolve_workspace
from cerco.policy.presets import PRESETS, TOOLCHAINS
from cerco.policy.settings import FORMAT_VERSION, PROJECT_FILE

_REGISTRY_OF = {"python": "pip", "node": "npm", "rust": "cargo", "go": "go", "java": "maven"}
_TEMPLATE = """\
# What an agent may do in this project. After a change, run `cerco trust`.
version = {version}

# "default" writes this folder, and reads system folders, toolchains and your settings without
# their secrets. "strict" in its place leaves out the settings, and any toolchain not named here.
# To run a whole coding agent inside, name it too: {agents}.
extends = [{presets}]

[files]                         # relative to this folder; the deepest rule wins
# write = ["../shared-build"]
# read = ["deploy"]             # read-only, although it is in the workspace
# deny = [".env", "**/*.pem"]   # hidden

[network]                       # nothing is allowed until it is listed
# registries = [{registries}]
# allow = ["api.example.com", "localhost:5432"]

[env]                           # other variables stay outside
# pass = ["CI"]
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("agents", nargs="*", metavar="AGENT", help=", ".join(AGENTS))
    add_workspace(parser)


def execute(arguments: argparse.Namespace) -> int:
    agents = list(dict.fromkeys(map(_preset_of, arguments.agents)))
    host = outside_host()
    workspace = resolve_workspace(arguments.workspace, host, Disk())
    present = set(fs.listdir(workspace))
    detected = [name for name in TOOLCHAINS if present.intersection(PRESETS[name].markers.split())]
    text = _TEMPLATE.format(
        version=FORMAT_VERSION,
        presets=_listed(["default", *detected, *agents]),
        agents=_listed(AGENTS),
        registries=_listed(_REGISTRY_OF[name] for name in detected if name in _REGISTRY_OF),
    )
    path = f"{workspace}/{PROJECT_FILE}"
    try:
        with open(system_path(path), "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        edit = f"Add {_listed(agents)} to its extends" if agents else "Edit it"
        raise UsageError(
            f"{PROJECT_FILE} is already there, and was left alone. {edit}, then run `cerco trust`."
        ) from None
    printing.line(f"Wrote {PROJECT_FILE}. Toolchains found: {', '.join(detected) or 'none'}.")
    trust_file(path, PROJECT_FILE, workspace, host, asks=False)
    if agents:
        _say_how_to_start(agents, workspace, host)
    elif installed := [name for name, agent in AGENTS.items() if shutil.which(agent.command)]:
        printing.line(f"To run a coding agent inside, add it to extends: {_listed(installed)}")
    return 0


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def _preset_of(word: str) -> str:
    """People know an agent by its command, too."""
    for name, agent in AGENTS.items():
        if word in (name, agent.command):
            return name
    raise UsageError(
        f"there is no preset for the agent {quoted(word)}. {did_you_mean(word, list(AGENTS))}"
    )


def _say_how_to_start(agents: list[str], workspace: str, host: Host) -> None:
    where = "" if is_current_folder(workspace) else f" --workspace {shell_word(workspace)}"
    for name in agents:
        printing.line(f"To start it: cerco run{where} -- {AGENTS[name].command}")
    disk = Disk()
    sources = gather(workspace, None, host, disk, TrustStore(workspace, host, disk))
    for credential in chosen_credentials(sources, host.environ):
        if credential.problem:
            say(credential.problem)
