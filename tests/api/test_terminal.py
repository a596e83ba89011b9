"""The filter on every way from a command to a real terminal."""

import re
import shlex

import pyte
import pytest

from screen import Screen

COPY = "\x1b]52;c;aGk=\a"
PRINT = r"printf 'a\033[1m\033]52;c;aGk=\007b-%s\n' $((6*7))"
GRANT = 'ui.terminal = ["clipboard-write"]'
LIBRARY = """
import runpy, sys
runpy.run_path(sys.argv[1])
import cerco
with cerco.Sandbox() as box:
    box.run(["sh", "-c", sys.argv[2]], stdout=None, stderr=None)
"""
WAYS = {
    "run": "{run} -- sh -c {print}",
    "stdout alone": "{run} -- sh -c {print} 2>/dev/null </dev/null",
    "stderr alone": "{run} -- sh -c {print}'>&2' >/dev/null </dev/null",
    "/dev/tty": "{run} -- sh -c {print}'>/dev/tty' >/dev/null 2>&1",
    "shell": "echo {print} | {shell}",
    "exec": "{cerco} start box; {cerco} exec box -- sh -c {print}; {cerco} stop box",
    "library": "{library} {print}",
}


@pytest.fixture
def on_terminal(desk):
    screens = []

    def start(script):
        library = [desk.account.python, "-I", "-c", LIBRARY, desk.account.launcher]
        words = {name: shlex.join(desk.command(name)) for name in ("run", "shell")}
        words |= {"cerco": shlex.join(desk.command()), "library": shlex.join(library)}
        script = script.format(print=shlex.quote(PRINT), **words)
        screens.append(Screen(desk, ["sh", "-c", f"{script}; echo the-end; exec cat"]))
        return screens[-1]

    yield start
    for screen in screens:
        screen.close()


@pytest.mark.lengthy
@pytest.mark.parametrize("way", WAYS)
def test_the_clipboard_is_set_only_when_granted(desk, on_terminal, way):
    assert "a\x1b[1mb-42" in on_terminal(WAYS[way]).expect("the-end")
    desk.write(desk.home / ".config/cerco/cerco.toml", GRANT)
    output = on_terminal(WAYS[way]).expect("the-end")
    assert f"a\x1b[1m{COPY}b-42" in output and "blocked" not in output


def test_the_person_hears_what_would_allow_it(on_terminal):
    output = on_terminal(WAYS["run"]).expect("the-end")
    assert "set your clipboard" in output and GRANT.removeprefix("ui.") in output


def test_a_file_or_pipe_gets_every_byte(desk, on_terminal):
    on_terminal("{run} -- sh -c {print} >a; {run} -- sh -c {print} | cat >b").expect("the-end")
    assert {(desk.ws / name).read_text() for name in "ab"} == {f"a\x1b[1m{COPY}b-42\n"}


def test_a_last_cat_inside_filters_a_pipeline(on_terminal):
    script = "{run} -- sh -c {print} | cat | {run} --no-checkpoint -- cat"
    assert "a\x1b[1mb-42" in on_terminal(script).expect("the-end")


def test_two_streams_or_two_runs_cannot_make_one_sequence(on_terminal):
    halves = r"""'printf "\033]5"; printf "2;c;aGk=\007" >&2; printf "\033"'"""
    script = f"{{library}} {halves} 2>/dev/tty; {{run}} -- printf '\\033'; {{run}} -- echo ']52;'"
    output = on_terminal(script).expect("the-end")
    assert "]52;" in output and "\x1b" not in output


def test_output_after_much_that_is_dropped_is_still_shown(on_terminal):
    flood = r"""'printf "\033]52;c;%0200000d\007" 0; echo last-$((6*7))'"""
    assert on_terminal(f"{{run}} -- sh -c {flood}").expect("last-42") == ""


INTERJECTING = """
import os, runpy, sys, threading
runpy.run_path({launcher!r})
from cerco.cli import main
from cerco.terminal import send_sequence

def on_cue():
    open({cue!r}).read()
    send_sequence(b"\\x1b]9;own\\a")

threading.Thread(target=on_cue, daemon=True).start()
main()
"""


def test_cercos_own_sequence_comes_between_the_commands(desk, on_terminal):
    desk.host("mkfifo", cue := desk.root / "cue")
    code = INTERJECTING.format(launcher=desk.account.launcher, cue=str(cue))
    desk.account = desk.account._replace(launcher=str(desk.write(desk.root / "launch.py", code)))
    script = r"""'stty -echo; printf "up\033]0;ti"; read _; printf "tle\007"'"""
    screen = on_terminal(f"{{run}} --no-checkpoint -- sh -c {script}")
    screen.expect("up")
    cue.write_text("")
    assert screen.expect("\x1b]9;own\a") == ""
    screen.type("\n")
    assert screen.expect("the-end") == "\x1b]0;title\a"


# Each with its keys, and what shows that it has drawn its answer to them.
FULL_SCREEN = {
    "vim": (
        "-n -u DEFAULTS -c 'vsplit | set number cursorline' a.py",
        ":$|redraw|echo 6*7000\r",
        "42000",
    ),
    "less": ("-N a.py", "/line_90\r", "line_99"),
}


@pytest.mark.lengthy
@pytest.mark.parametrize("program", FULL_SCREEN)
def test_a_full_screen_program_looks_as_it_does_unfiltered(desk, on_terminal, need, program):
    flags, keys, sign = FULL_SCREEN[program]
    desk.write(
        "a.py", "".join(f'line_{n} = "caf\u00e9 \u201d"  # \u045d\n' for n in range(60, 140))
    )

    def picture(policy):
        desk.write(desk.home / ".config/cerco/cerco.toml", policy)
        screen = on_terminal(f"{{run}} -- {need(program)} {flags}")
        drawn = screen.expect("line_61") + "line_61"
        screen.type(keys)
        drawn += screen.expect(sign) + sign
        # These draw nothing, but this emulator does not know them.
        pyte.Stream(cells := pyte.Screen(80, 24)).feed(
            re.sub(r"\x1bP.*?\x1b\\|\x1b\[(0%|[?>][0-9;]*)m", "", drawn)
        )
        return [[cells.buffer[y][x] for x in range(80)] for y in range(24)]

    filtered = picture("version = 1")
    assert filtered == picture('ui.terminal = ["all"]')
    assert any(cell.reverse for row in filtered for cell in row)
