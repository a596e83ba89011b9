"""Write a short cerco.toml for this project's toolchains, and trust it.

It offers the registries from which the project's package managers download. To run a whole
coding agent inside, name it: cerco init claude-code"""

import argparse
import itertools
import os
import shutil
import sys
from collections.abc import Iterable

from cerco.cli import printing
from cerco.cli.parser import Parser, add_workspace, chosen_names
from cerco.cli.trust import outside_host, trust_file
from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.folders import PROJECT_FILE, Host
from cerco.core.host.paths import system_path
from cerco.core.host.text import did_you_mean, quoted, say, shell_word
from cerco.core.policy.agents import AGENTS
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.loader.workspace import is_current_folder, resolve_workspace
from cerco.core.policy.presets import PRESETS, TOOLCHAINS
from cerco.core.policy.settings import FORMAT_VERSION, REGISTRIES, Settings, Source
from cerco.errors import PolicyError, UsageError

_REGISTRY_OF = {"python": "pip", "node": "npm", "rust": "cargo", "go": "go", "java": "maven"}
# A repository with several parts keeps their manifests in folders such as web/ or services/api/.
_DEEPEST, _MOST_FOLDERS = 2, 500
_NOT_THE_PROJECTS = ("node_modules", "vendor", "third_party", "venv", "target", "build", "dist")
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
{registries}
# allow = ["api.example.com", "localhost:5432"]

[env]                           # other variables stay outside
# pass = ["CI"]
"""


def configure(parser: Parser) -> None:
    parser.add_argument("agents", nargs="*", metavar="AGENT", help=", ".join(AGENTS))
    parser.add_argument(
        "--registry",
        metavar="NAME",
        action="append",
        default=[],
        help=f"allow this tool's downloads, without asking: {', '.join(REGISTRIES)}",
    )
    add_workspace(parser)


def execute(arguments: argparse.Namespace) -> int:
    agents = list(dict.fromkeys(map(_preset_of, arguments.agents)))
    host = outside_host()
    workspace = resolve_workspace(arguments.workspace, host, Disk())
    path = f"{workspace}/{PROJECT_FILE}"
    if fs.path.lexists(path):
        raise _already_there(agents)
    present = _names_near_the_top(workspace)
    detected = [name for name in TOOLCHAINS if present.intersection(PRESETS[name].markers.split())]
    used = [_REGISTRY_OF[name] for name in detected if name in _REGISTRY_OF]
    allowed = chosen_names("registry", arguments.registry, REGISTRIES)
    for name in allowed:
        _hosts_of(name, workspace, host)  # a policy with a registry that is not found stops runs
    asks = not allowed and os.isatty(0) and os.isatty(1)
    if asks:
        allowed = [name for name in used if _is_accepted(name, workspace, host)]
    text = _TEMPLATE.format(
        version=FORMAT_VERSION,
        presets=_listed(["default", *detected, *agents]),
        agents=_listed(AGENTS),
        registries=f"{'' if allowed else '# '}registries = [{_listed(allowed or used)}]",
    )
    try:
        with open(system_path(path), "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise _already_there(agents) from None
    printing.line(f"Wrote {PROJECT_FILE}. Toolchains found: {', '.join(detected) or 'none'}.")
    trust_file(path, PROJECT_FILE, workspace, host, asks=False)
    if closed := [name for name in used if name not in allowed]:
        printing.line(
            f"Downloads by {', '.join(closed)} are blocked. To allow them for one run: "
            f"cerco run --registry {','.join(closed)} -- COMMAND"
        )
        printing.line(
            f"For good: list them under registries in {PROJECT_FILE}, then `cerco trust`."
        )
    if agents:
        _say_how_to_start(agents, workspace, host)
    elif installed := [name for name, agent in AGENTS.items() if shutil.which(agent.command)]:
        printing.line(f"To run a coding agent inside, add it to extends: {_listed(installed)}")
    return 0


def _already_there(agents: list[str]) -> UsageError:
    edit = f"Add {_listed(agents)} to its extends" if agents else "Edit it"
    return UsageError(
        f"{PROJECT_FILE} is already there, and was left alone. {edit}, then run `cerco trust`."
    )


def _names_near_the_top(workspace: str) -> set[str]:
    disk, found, folders = Disk(), set[str](), [workspace]
    for _ in range(_DEEPEST + 1):
        paths = [(folder, name) for folder in folders for name in sorted(disk.names(folder))]
        found.update(name for _, name in paths)
        inner = (
            f"{folder}/{name}"
            for folder, name in paths
            if not name.startswith(".") and name not in _NOT_THE_PROJECTS
        )
        is_folder = (path for path in inner if disk.entry(path).kind == "folder")
        folders = list(itertools.islice(is_folder, _MOST_FOLDERS))
    return found


def _hosts_of(registry: str, workspace: str, host: Host) -> list[str]:
    source = Source("cerco init", Settings(registries=[registry]))
    network = load_perimeter(workspace, source, None, host, Disk()).network
    rules = network.allow if network else ()
    return list(dict.fromkeys(rule.written for rule in rules if rule.source == source.label))


def _is_accepted(registry: str, workspace: str, host: Host) -> bool:
    try:
        hosts = _hosts_of(registry, workspace, host)
    except PolicyError:
        printing.line(f"This project uses {registry}, but its registry was not found here.")
        return False
    printing.line(f"This project uses {registry}, which downloads from: {', '.join(hosts)}")
    print("Allow that? [y/N] ", end="", flush=True)
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")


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
    network = load_perimeter(workspace, None, None, host, Disk()).network
    for credential in network.credentials if network else ():
        if credential.problem:
            say(credential.problem)
