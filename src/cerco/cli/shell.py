"""Open your shell inside the perimeter. Its prompt starts with [cerco]. Leave it with `exit`."""

import argparse
import os

from cerco.api.session import Session
from cerco.cli.parser import Parser
from cerco.cli.run import add_run_flags, options_of
from cerco.cli.run_main import run
from cerco.core.host.text import say

# Each reads the usual start-up files first. Themes and virtual environments set the prompt again
# later, so the mark is put back before every prompt.
_BASHRC = r"""
[ -f ~/.bashrc ] && . ~/.bashrc
_cerco_mark() {
    local status=$?
    case $PS1 in *'[cerco] '*) ;; *) PS1="[cerco] $PS1" ;; esac
    return $status
}
PROMPT_COMMAND+=$'\n_cerco_mark'
"""
# zsh takes all its start-up files from $ZDOTDIR, which leads to these two until it has read them.
_ZSHENV = r"""
_cerco_folder=$ZDOTDIR ZDOTDIR=${CERCO_ZDOTDIR:-$HOME}
unset CERCO_ZDOTDIR
[[ -f $ZDOTDIR/.zshenv ]] && . $ZDOTDIR/.zshenv
_cerco_usual=${ZDOTDIR:-$HOME} ZDOTDIR=$_cerco_folder
"""
_ZSHRC = r"""
ZDOTDIR=$_cerco_usual
[[ $HISTFILE == $_cerco_folder/* ]] && HISTFILE=$ZDOTDIR/${HISTFILE:t}
unset _cerco_folder _cerco_usual
[[ -f $ZDOTDIR/.zshrc ]] && . $ZDOTDIR/.zshrc
_cerco_mark() { [[ $PS1 == *'[cerco] '* ]] || PS1="[cerco] $PS1" }
precmd_functions+=(_cerco_mark)
"""
# The usual prompt runs first, so that it still sees the last command's status.
_FISH = r"""
functions --copy fish_prompt _cerco_usual_prompt
function fish_prompt
    set --local lines (_cerco_usual_prompt)
    printf '[cerco] '
    string join -- \n $lines
end
"""
_CMD = ("/k", "prompt", "[cerco]", "$P$G")
_FILES = {"bash": {"bashrc": _BASHRC}, "zsh": {".zshenv": _ZSHENV, ".zshrc": _ZSHRC}}


def configure(parser: Parser) -> None:
    parser.usage = "cerco shell [OPTIONS]"
    add_run_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    variable, usual = ("COMSPEC", "cmd.exe") if os.name == "nt" else ("SHELL", "/bin/sh")
    shell, options = os.environ.get(variable) or usual, options_of(arguments)
    if not (os.isatty(0) and os.isatty(2)):
        return run([shell], options, arguments.report)
    say("starting a confined shell; `exit` leaves it")
    if os.name == "nt":
        is_cmd = os.path.basename(shell).lower() == "cmd.exe"
        return run([shell, *(_CMD if is_cmd else ())], options, arguments.report)
    files = {name: text.encode() for name, text in _FILES.get(_kind_of(shell), {}).items()}
    return run([shell], options._replace(files=files), arguments.report, _with_marked_prompt)


def _kind_of(shell: str) -> str:
    return os.path.basename(shell).partition("-")[0]  # as in zsh-5.9


def _with_marked_prompt(command: list[str], session: Session) -> list[str]:
    kind, folder, env = _kind_of(command[0]), session.instance.files_folder, session.perimeter.env
    if kind == "bash":
        return [*command, "--rcfile", f"{folder}/bashrc"]
    if kind == "fish":
        return [*command, "--init-command", _FISH]
    variables = [f"PS1=[cerco] {env.get('PS1', '$ ')}"]
    if kind == "zsh":
        variables = [f"ZDOTDIR={folder}", f"CERCO_ZDOTDIR={env.get('ZDOTDIR', '')}"]
    return ["/usr/bin/env", *variables, *command]
