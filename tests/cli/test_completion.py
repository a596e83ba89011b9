"""What Tab offers, and that real shells take it."""

import shlex

import pytest

from cerco.cli.commands import COMMANDS
from cerco.cli.completion import candidates_for
from screen import PROMPT, Screen


def offered(line):
    found = candidates_for(line.split(" "))
    return list(found.words) if found.kind == "words" else f"{found.kind} {found.start}"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ex", ["exec", "explain"]),
        ("policy s", ["show", "schema", "suggest"]),
        ("policy show --ba", ["--backend"]),
        ("run --backend l", ["landlock"]),
        ("run --backend=l", ["--backend=landlock"]),
        ("run --backend = l", ["landlock"]),
        ("run --mode le", ["learn"]),
        ("run --accept-weaker network,cre", ["network,credentials"]),
        ("run --preset git-p", ["git-push"]),
        ("explain --registry n", ["npm"]),
        ("shell --env HOM", ["HOME"]),
        ("run --timeout ", []),
        ("run --workspace ", "folders 0"),
        ("run --ask --policy=", "files 0"),
        ("run --allow-host a.test : 443 --rev", ["--review"]),
        ("run -- ", "command 2"),
        ("run --mode learn -- git --ver", "command 4"),
        ("run make ", "command 1"),
        ("exec dev -- ", "command 3"),
        ("explain w", ["write"]),
        ("explain read ", "files 0"),
        ("undo a b ", "files 0"),
        ("gateway serve ", "folders 0"),
        ("nonsense ", []),
    ],
)
def test_offers_follow_the_parsers(line, expected):
    assert offered(line) == expected


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_offers_its_flags(command):
    assert "--help" in offered(f"{command} -")


def test_waiting_requests_are_offered(desk):
    desk.sh("cerco request write ../other --why a --wait 0")
    waiting = desk.cerco("requests").stdout.split()[0]
    answer = desk.cerco("completion", "fish", "--words", ":approve", ":").stdout
    assert waiting in answer.split()


SHELLS = {
    "bash": (".bashrc", f"PS1='{PROMPT}'\neval \"$(cerco completion bash)\""),
    "zsh": (
        ".zshrc",
        f"PS1='{PROMPT}'; autoload -U compinit; compinit -u\neval \"$(cerco completion zsh)\"",
    ),
    "fish": (
        ".config/fish/config.fish",
        f"function fish_prompt; printf '{PROMPT}'; end\ncerco completion fish | source",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("shell", SHELLS)
def test_a_shell_completes_on_tab(desk, need, shell):
    # It prints the arguments that it was given, but for the calls that completion makes.
    real = shlex.join(desk.command())
    script = f'#!/bin/sh\n[ "$1" = completion ] && exec {real} "$@"\nprintf "<%s>" "$@"; echo END\n'
    desk.write(desk.root / "bin/cerco", script).chmod(0o755)
    desk.env["PATH"] = f"{desk.root}/bin:{desk.env['PATH']}"
    desk.write(desk.home / SHELLS[shell][0], SHELLS[shell][1])
    desk.write(desk.home / ".local/share/fish/generated_completions/none", "")
    desk.write("odd $(touch ran).toml", "")
    desk.write("outer/file", "")
    assert desk.cerco("start", "devbox").returncode == 0
    screen = Screen(desk, [need(shell), "-i"])
    try:
        for keys, arguments in (
            ("poli\tsche\t", "<policy><schema>"),
            ("run --backe\tlandl\t", "<run><--backend><landlock>"),
            ("run --mode=le\t", "<run><--mode=learn>"),
            ("run --policy od\t", "<run><--policy><odd $(touch ran).toml>"),
            ("run --workspace=o\t", "<run><--workspace=outer"),
            ("run --allow-host a.test:443 -- whoam\t", "<a.test:443><--><whoami>"),
            ("exec dev\t-- cat REA\t", "<exec><devbox><--><cat><README>"),
        ):
            screen.expect(PROMPT.strip())
            screen.type(f"cerco {keys}\n")
            assert arguments in screen.expect("END")
    finally:
        screen.close()
        desk.cerco("stop", "devbox")
    assert not (desk.ws / "ran").exists()
