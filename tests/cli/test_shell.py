"""The prompt of `cerco shell` shows that it is confined."""

import contextlib

import pytest

from screen import Screen

# A start-up file that sets the prompt anew each time, as themes do, and shows the last status.
THEMES = {
    "bash": (".bashrc", "PROMPT_COMMAND='PS1=\"theme-$?> \"'"),
    "zsh": (".zshrc", 'theme() { PS1="theme-%?> " }; precmd_functions+=(theme)'),
    "fish": (".config/fish/config.fish", 'function fish_prompt; printf "theme-$status> "; end'),
}


def shell(desk, path):
    # fish would otherwise start to read every manual page.
    desk.sh("mkdir -p ~/.local/share/fish/generated_completions")
    return contextlib.closing(Screen(desk, ["env", f"SHELL={path}", *desk.command("shell")]))


@pytest.mark.lengthy
@pytest.mark.parametrize("name", ["bash", "zsh", "fish", "sh"])
def test_the_first_prompt_is_marked(desk, backend, need, name):
    desk.backend = backend
    with shell(desk, need(name)) as screen:
        assert "denied" not in screen.expect("[cerco] ").partition("leaves it")[2]
        screen.type("exit 7\n")
        assert screen.status() == 7


@pytest.mark.lengthy
@pytest.mark.parametrize("name", THEMES)
def test_a_prompt_of_ones_own_is_kept_and_marked_once(desk, need, name):
    file, text = THEMES[name]
    desk.write("theme", text)
    desk.sh(f"install -D theme ~/{file}")
    with shell(desk, need(name)) as screen:
        screen.expect("[cerco] theme-0> ")
        screen.type("sh -c 'exit 3'\n")
        assert not screen.expect("[cerco] theme-3> ").endswith("[cerco] ")


def test_a_script_on_its_input_gets_no_mark(desk):
    desk.env["SHELL"] = "/bin/bash"
    result = desk.cerco("shell", input="echo ${PS1-none}")
    assert (result.stdout, result.stderr) == ("none\n", "")
