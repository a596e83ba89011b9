"""Write a short cerco.toml for this project's toolchains, and trust it."""

import argparse

from cerco.cli import printing
from cerco.cli.parser import add_workspace
from cerco.cli.trust import outside_host, trust_file
from cerco.errors import UsageError
from cerco.host import fs
from cerco.host.disk import Disk
from cerco.host.paths import system_path
from cerco.policy.loader.workspace import resolve_workspace
from cerco.policy.presets import PRESETS, TOOLCHAINS
from cerco.policy.settings import FORMAT_VERSION, PROJECT_FILE

_REGISTRY_OF = {"python": "pip", "node": "npm", "rust": "cargo", "go": "go"}
_TEMPLATE = """\
# What an agent may do in this project. After a change, run `cerco trust`.
version = {version}

# "default" writes this folder and reads all but credentials. "strict" in its place reads only
# system folders, this folder and the toolchains named here.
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
    add_workspace(parser)


def execute(arguments: argparse.Namespace) -> int:
    host = outside_host()
    workspace = resolve_workspace(arguments.workspace, host, Disk())
    present = set(fs.listdir(workspace))
    detected = [name for name in TOOLCHAINS if present.intersection(PRESETS[name].markers.split())]
    presets = ", ".join(f'"{name}"' for name in ("default", *detected))
    registries = ", ".join(f'"{_REGISTRY_OF[name]}"' for name in detected if name in _REGISTRY_OF)
    path = f"{workspace}/{PROJECT_FILE}"
    try:
        with open(system_path(path), "x", encoding="utf-8") as file:
            file.write(
                _TEMPLATE.format(version=FORMAT_VERSION, presets=presets, registries=registries)
            )
    except FileExistsError:
        raise UsageError(
            f"{PROJECT_FILE} is already there, and was left alone. Edit it, then run `cerco trust`."
        ) from None
    printing.line(f"Wrote {PROJECT_FILE}. Toolchains found: {', '.join(detected) or 'none'}.")
    trust_file(path, PROJECT_FILE, workspace, host, asks=False)
    return 0
