"""Print the script that makes a shell complete Cerco's commands, flags and names.

bash, in ~/.bashrc:                    eval "$(cerco completion bash)"
zsh, in ~/.zshrc, after compinit:      eval "$(cerco completion zsh)"
fish, in ~/.config/fish/config.fish:   cerco completion fish | source"""

import argparse
import importlib.resources

from cerco.cli import printing
from cerco.cli.completion_candidates import candidates_for
from cerco.cli.parser import Parser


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
