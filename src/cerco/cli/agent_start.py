"""What `cerco run` does first when its command is a coding agent that has a preset."""

import argparse
import os
import shutil
import sys

from cerco.api.options import Options
from cerco.api.session import finish_crashed_runs
from cerco.cli.commands import command_named
from cerco.core.host.disk import Disk
from cerco.core.host.folders import PROJECT_FILE, Host
from cerco.core.host.text import say
from cerco.core.policy.agents import AGENTS
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.loader.workspace import resolve_workspace
from cerco.core.policy.logins import LOGINS
from cerco.core.policy.network import Credential
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.settings import Settings, Source
from cerco.errors import PolicyError

_NEED_NO_MODEL = ("--version", "-v", "-V", "--help", "-h")


def prepared(command: list[str], options: Options) -> Options:
    """Offers the preset if it is missing, and stops here if the agent would have no key."""
    program, ending = os.path.splitext(os.path.basename(command[0]).lower())
    name = next((name for name, agent in AGENTS.items() if agent.command == program), None)
    is_question = len(command) == 2 and command[1] in _NEED_NO_MODEL
    host = Host.current()
    if not name or ending not in ("", ".exe", ".cmd") or is_question or host.is_sandboxed:
        return options
    finish_crashed_runs(host)
    workspace = resolve_workspace(options.workspace, host, Disk())

    def load(options: Options) -> Perimeter:
        return load_perimeter(workspace, options.policy, options.flags, host, Disk())

    perimeter = load(options)
    if name not in perimeter.agents:
        # With a credential of its own, a policy was written for this agent by hand.
        if (perimeter.network and perimeter.network.credentials) or not shutil.which(command[0]):
            return options
        has_file = options.policy is not None or os.path.lexists(f"{workspace}/{PROJECT_FILE}")
        if not (os.isatty(0) and os.isatty(2)) or has_file or perimeter.network:
            keep = f'add "{name}" to extends' if has_file else f"run `cerco init {name}`"
            say(f"to give {program} its model and your settings, pass --preset {name}, or {keep}.")
            return options
        with_preset = _with_preset(options, name)
        perimeter = load(with_preset)
        _check_keys(perimeter, name)
        answer = _ask(name, _credentials(perimeter, name))
        if answer == "always":
            module, parser = command_named("init")
            arguments: argparse.Namespace = parser.parse_args([name, "--workspace", workspace])
            module.execute(arguments)
            sys.stdout.flush()
        return with_preset if answer == "yes" else options
    _check_keys(perimeter, name)
    return options


def _with_preset(options: Options, name: str) -> Options:
    flags = options.flags or Source("the command line", Settings())
    settings = flags.settings._replace(extends=[*flags.settings.extends, name])
    return options._replace(flags=flags._replace(settings=settings))


def _credentials(perimeter: Perimeter, name: str) -> list[Credential]:
    """Two presets may share a credential, which then bears the first preset's name."""
    found = perimeter.network.credentials if perimeter.network else ()
    own = [each for each in found if each.preset == name]
    return own or [each for each in found if each.env in AGENTS[name].variables]


def _check_keys(perimeter: Perimeter, name: str) -> None:
    for credential in _credentials(perimeter, name):
        if credential.problem:
            raise PolicyError(credential.problem)


def _ask(name: str, credentials: list[Credential]) -> str:
    """Asks whether to use the preset. Returns "yes", "always" or "no"."""
    hosts = dict.fromkeys(each.host.written.removesuffix(":443") for each in credentials)
    keys = dict.fromkeys(LOGINS[c.login].label if c.login else f"${c.env}" for c in credentials)
    if not credentials:
        say(
            f"the {name} preset would give it no key here; see `cerco policy show --preset {name}`."
        )
        return "no"
    say(
        f"{AGENTS[name].command} cannot reach its model without the {name} preset. That brings in "
        f"your instructions, skills and settings, and lets this sandbox use {', '.join(keys)} at "
        f"{', '.join(hosts)}. The secret stays outside."
    )
    while True:
        question = f"Use it? [Y]es, this time / [a]lways here, in a new {PROJECT_FILE} / [n]o: "
        print(question, end="", file=sys.stderr, flush=True)
        # Unbuffered, so that what is typed after the answer reaches the agent.
        line = os.read(0, 1024)
        typed = line.decode(errors="replace").strip().lower() if line else "no"
        for answer in ("yes", "always", "no"):
            if answer.startswith(typed):
                return answer
