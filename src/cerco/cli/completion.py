"""Print the script that makes a shell complete Cerco's commands, flags and names.

bash, in ~/.bashrc:                    eval "$(cerco completion bash)"
zsh, in ~/.zshrc, after compinit:      eval "$(cerco completion zsh)"
fish, in ~/.config/fish/config.fish:   cerco completion fish | source"""

import argparse
import importlib.resources
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from cerco.cli import printing
from cerco.cli.commands import COMMANDS, command_named
from cerco.cli.parser import Parser
from cerco.core.policy.presets import PRESETS
from cerco.core.policy.settings import REGISTRIES
from cerco.errors import CercoError


class Candidates(NamedTuple):
    kind: Literal["words", "files", "folders", "command"]
    words: Mapping[str, str] = {}  # each with its meaning
    start: int = 0  # for a command of the user's, how many words come before it


def configure(parser: Parser) -> None:
    parser.usage = "cerco completion bash|zsh|fish"
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell that you use")
    # The scripts ask on every Tab, so one that was saved never goes out of date.
    parser.add_argument("--words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def execute(arguments: argparse.Namespace) -> int:
    if not arguments.words:
        script = importlib.resources.files("cerco.cli") / "completions" / f"cerco.{arguments.shell}"
        print(script.read_text("utf-8"), end="")
        return 0
    # Each comes after a colon, since argparse would take a bare `--` for its own.
    found = candidates_for([word.removeprefix(":") for word in arguments.words])
    printing.line(f"{found.kind} {found.start}")
    for word, meaning in found.words.items():
        printing.line(f"{word} {meaning}")
    return 0


def candidates_for(words: Sequence[str]) -> Candidates:
    """Reads the commands' own parsers. `words` follow `cerco`, and the last is being typed.

    File names are left to the shell, which knows how to quote what an agent may have chosen.
    """
    *typed, current = words
    try:
        found = _after(typed, current) if typed else Candidates("words", COMMANDS)
    except (CercoError, OSError):  # a prompt is no place for it; the command itself will say why
        return Candidates("words")
    return found._replace(
        words={word: meaning for word, meaning in found.words.items() if word.startswith(current)}
    )


def _after(typed: Sequence[str], current: str) -> Candidates:
    _, parser = command_named(typed[0])
    places = parser.positionals()
    flag = waiting = None  # the last flag, and the same while its value is still to come
    for index, word in enumerate(typed[1:], 1):
        if word in ("=", ":"):  # bash splits a value at these
            waiting = flag
        elif waiting:
            waiting = None
        elif word.startswith("-") and word != "--":
            flag = parser.flag_named(word)
            waiting = flag if flag and flag.nargs != 0 else None
        elif not places:
            continue
        elif places[0].nargs == argparse.REMAINDER:
            return Candidates("command", start=index + (word == "--"))
        elif isinstance(places[0].choices, dict) and word in places[0].choices:
            parser = places[0].choices[word]
            places = parser.positionals()
        elif places[0].nargs not in ("*", "+"):
            del places[0]
    if waiting:
        return _values(typed[0], waiting, current)
    name, sign, value = current.partition("=")
    if sign and (flag := parser.flag_named(name)):
        found = _values(typed[0], flag, value)
        return found._replace(words={f"{name}={word}": "" for word in found.words})
    if current.startswith("-") or not places:
        return Candidates("words", parser.shown_flags())
    if places[0].nargs == argparse.REMAINDER:
        return Candidates("command", start=len(typed))
    return _values(typed[0], places[0], current)


def _values(command: str, action: argparse.Action, current: str) -> Candidates:
    if isinstance(action.choices, dict):
        return Candidates(
            "words", {name: each.description for name, each in action.choices.items()}
        )
    if (names := action.choices or _names(command, action.dest)) is not None:
        earlier = current[: current.rfind(",") + 1] if "," in str(action.metavar) else ""
        return Candidates("words", {earlier + name: "" for name in names})
    label = str(action.metavar or action.dest).upper()
    if "DIR" in label:
        return Candidates("folders")
    is_path = any(word in label for word in ("FILE", "PATH", "REPORT", "TARGET", ".JSON"))
    return Candidates("files" if is_path else "words")


def _names(command: str, argument: str) -> Iterable[str] | None:
    if argument == "backend":
        from cerco.backends.registry import ALL_NAMES

        return ALL_NAMES
    if argument == "accept_weaker":
        from cerco.core.coverage import RULES

        return RULES
    if argument == "preset":
        return PRESETS
    if argument == "registry":
        return REGISTRIES
    if argument == "env":
        return sorted(name for name in os.environ if name.isidentifier())
    if argument == "mode":
        from cerco.api.options import MODES

        return MODES
    if argument == "id" and command in ("approve", "reject"):
        from cerco.cli.requests import find

        return [request.id for request in find(status="pending")]
    if sys.platform == "linux" and argument in ("name", "names") and command != "start":
        from cerco.api.named import registry

        return registry.running(registry.outside_host())
    return None
