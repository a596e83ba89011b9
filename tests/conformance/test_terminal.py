"""Interactive use, through real terminals.

Markers are computed, as in `$((6*7))`, so that the echo of a typed line cannot pass for its output.
"""

import os
import shlex
import signal
import termios
from pathlib import Path

import pytest

from desk import Desk, wait_until
from kept import ExecDesk
from lifelines import await_family, family, is_alive, is_family_gone
from screen import PROMPT, Screen

READER = "sh -c 'echo up-$((6*7)); while read line; do echo got-$line; done'"


@pytest.fixture(params=[Desk, pytest.param(ExecDesk, marks=pytest.mark.slow)], ids=["run", "exec"])
def d(request, desk, backend):
    with request.param(desk.account, backend) as on_backend:
        yield on_backend


@pytest.fixture
def open_screen(d):
    screens = []

    def start(argv):
        screens.append(Screen(d, argv))
        return screens[-1]

    yield start
    for screen in screens:
        screen.close()


@pytest.fixture
def run(d, open_screen):
    """`cerco run ARGS`, alone on a terminal."""
    return lambda *args: open_screen(d.command("run", *args))


@pytest.fixture
def bash(d, open_screen):
    """An interactive shell on the host, in which `run` stands for `cerco run --`."""
    rc = d.write(d.home / "rc", f"set -b; PS1='{PROMPT}'\n")
    rc.write_text(f"{rc.read_text()}alias run={shlex.quote(shlex.join(d.command('run', '--')))}\n")
    screen = open_screen(["bash", "--rcfile", str(rc), "-i"])
    screen.expect(PROMPT)
    return screen


def last_status(bash):
    bash.expect(PROMPT)
    bash.type("echo status-$((6*7))=$?.\n")
    bash.expect("status-42=")
    return int(bash.expect("."))


def test_shell_is_confined_and_has_job_control(d, open_screen):
    d.sh("""echo "PS1='inner> '" > ~/.bashrc""")
    screen = open_screen(d.command("shell"))
    screen.expect("inner> ")
    screen.type(f"echo x > ../other/new; {READER}\n")
    screen.expect("up-42")
    screen.type("\x1a")
    screen.expect("Stopped")
    screen.type("fg\n")
    screen.expect("while read")
    screen.type("one\n")
    screen.expect("got-one")
    screen.type("\x03")
    screen.expect("inner> ")
    screen.type("exit 7\n")
    assert screen.status() == 7
    assert not (d.sibling / "new").exists()
    assert screen.settings() == screen.first_settings


def test_vim_edits_a_file_across_a_suspension(d, bash, need):
    bash.type(f"run {need('vim')} -u NONE -i NONE -n README\n")
    bash.expect("hello")
    bash.type("\x1a")
    bash.expect("Stopped")
    bash.type("fg\n")
    bash.expect("hello")
    bash.type("A, world\x1b:wq\r")
    assert last_status(bash) == 0
    assert (d.ws / "README").read_text() == "hello, world\n"


def test_ctrl_c_interrupts_a_repl_without_ending_it(run):
    screen = run("--", "/usr/bin/python3", "-q")
    screen.expect(">>> ")
    screen.type("import time; print(6 * 7); [time.sleep(0.01) for _ in range(6000)]\r")
    screen.expect("42")
    screen.type("\x03")
    screen.expect("KeyboardInterrupt")
    screen.expect(">>> ")
    screen.type("exit(3)\r")
    assert screen.status() == 3


def test_ctrl_c_gives_130_and_ctrl_d_ends_the_input(run):
    for key, status in (("\x03", 130), ("\x04", 0)):
        screen = run("--", "sh", "-c", "echo up; exec cat")
        screen.expect("up")
        screen.type(key)
        assert screen.status() == status
        assert screen.settings() == screen.first_settings


@pytest.mark.parametrize("redirection", ["", "< /dev/null"])
def test_ctrl_c_breaks_a_loop_in_the_outer_shell(bash, redirection):
    bash.type(f"for i in 1 2; do run sh -c 'echo up-$((6*7)); exec sleep 60' {redirection}; done\n")
    bash.expect("up-42")
    bash.type("\x03")
    assert last_status(bash) == 130


def test_ctrl_z_stops_everything_inside_until_fg(d, bash):
    bash.type(f"run sh -c 'setsid sleep 60 & exec \"$@\"' - {READER}\n")
    bash.expect("up-42")
    top = d.box.status()["pid"] if isinstance(d, ExecDesk) else bash.process.pid
    assert wait_until(lambda: states_beneath(top, "sleep") == ["S"])
    bash.type("\x1a")
    bash.expect("Stopped")
    assert wait_until(lambda: states_beneath(top, "sleep") == ["T"])
    bash.type("fg\n")
    bash.await_raw()
    bash.type("one\n")
    bash.expect("got-one")
    assert states_beneath(top, "sleep") != ["T"]
    bash.type("\x04")
    assert last_status(bash) == 0


def states_beneath(pid, name):
    found = []
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        _, comm, state, *_ = Path(f"/proc/{child}/stat").read_text().split()
        found += [state] if comm == f"({name})" else states_beneath(child, name)
    return found


def test_bg_lets_a_stopped_command_finish(d, bash):
    """Not dash, which never stops if the key catches its child between vfork and exec."""
    bash.type("run bash -c 'echo up-$((6*7)); until [ -e go ]; do sleep 0.01; done; echo end-$?'\n")
    bash.expect("up-42")
    bash.type("\x1a")
    bash.expect("Stopped")
    bash.type("bg; touch go\n")
    bash.expect("end-0")
    bash.expect("Done")


def test_background_command_leaves_the_keyboard_to_the_shell(bash):
    bash.type("run sh -c 'echo up-$((6*7)); until [ -e go ]; do sleep 0.01; done' &\n")
    bash.expect("up-42")
    bash.type("touch go\n")
    bash.expect("Done")


def test_background_command_that_reads_stops_until_fg(bash):
    bash.type(f"run {READER} &\n")
    bash.expect("Stopped")
    bash.type("fg\n")
    bash.await_raw()
    bash.type("one\n")
    bash.expect("got-one")


def test_stopped_job_can_be_killed(bash):
    bash.type("run cat &\n")
    bash.expect("Stopped")
    bash.type("kill %1\n")
    bash.expect("Exit 143")


def test_command_sees_the_size_and_its_changes(run):
    screen = run(
        "--", "sh", "-c", "trap 'stty size' WINCH; stty size; while sleep 0.01; do :; done"
    )
    screen.expect("24 80")
    screen.resize(50, 132)
    screen.expect("50 132")


@pytest.mark.lengthy
@pytest.mark.parametrize(("ending", "status"), [("exit", 0), ("timeout", 124), ("signal", 143)])
def test_settings_are_restored_whatever_the_command_did(run, ending, status):
    script = "stty raw -echo; printf '\\033[?1049hup'; head -c 1"
    screen = run("--timeout", "1s" if ending == "timeout" else "1m", "--", "sh", "-c", script)
    screen.expect("up")
    if ending == "exit":
        screen.type("x")
    elif ending == "signal":
        screen.process.send_signal(signal.SIGTERM)
    assert screen.status() == status
    assert screen.settings() == screen.first_settings
    if status:
        screen.expect("\x1b[?1049l")


def test_overlapping_runs_leave_the_terminal_as_it_was(d, open_screen):
    cerco = shlex.join(d.command("run", "--", "sh", "-c"))
    after = "until [ -e {} ]; do sleep 0.01; done".format
    first = f"{cerco} 'touch first; {after('second')}' < /dev/tty; touch ended"
    second = f"{after('first')}; {cerco} 'touch second; {after('ended')}'"
    screen = open_screen(["sh", "-c", f"({first}) & {second}"])
    assert screen.status() == 0
    assert screen.settings() == screen.first_settings


def test_all_output_is_shown(run):
    screen = run("--", "seq", "50000")
    assert screen.expect("50000\r\n").split() == [str(n) for n in range(1, 50000)]


def test_pager_outside_keeps_the_keyboard(bash, need):
    bash.type(f"run seq 1000000 | {need('less')}\n")
    bash.expect("23\r\n")
    bash.type(" ")
    bash.expect("46\r\n")
    bash.type("q")
    assert last_status(bash) == 0


def test_pager_inside_gets_the_keyboard(bash, need):
    bash.type(f"seq 1000 | run {need('less')}\n")
    bash.expect("23\r\n")
    bash.type("G")
    bash.expect("1000\r\n")
    bash.type("q")
    assert last_status(bash) == 0


def test_prompt_works_while_the_output_is_piped(bash):
    bash.type(f"run {READER} | cat\n")
    bash.expect("up-42")
    bash.type("one\n")
    bash.expect("got-one")
    bash.type("\x04")
    assert last_status(bash) == 0


def test_closing_the_terminal_ends_everything(d, run):
    screen = run("--", "sh", "-c", family("a"))
    await_family(d, "a")
    screen.close()
    assert screen.process.wait(30) == 128 + signal.SIGHUP
    if isinstance(d, ExecDesk):
        assert wait_until(lambda: not is_alive(d, "a")) and is_alive(d, "a-daemon")
    else:
        assert is_family_gone(d, "a")


@pytest.mark.lengthy
def test_terminal_that_nobody_reads_does_not_delay_a_timeout(d, run):
    screen = run("--timeout", "500ms", "--", "flock", "a.lock", "sh", "-c", "touch up; yes")
    assert wait_until((d.ws / "up").exists)
    assert wait_until(lambda: not is_alive(d, "a"))
    assert screen.status() == 124


def test_keys_typed_ahead_reach_the_command_and_nothing_else_does(bash):
    bash.type(f"run {READER}\rone\r")
    bash.expect("got-one")
    bash.type("two\r")
    bash.expect("got-two")


def test_raw_mode_returns_after_a_stop_from_elsewhere(bash):
    bash.type(f"run {READER}\n")
    bash.expect("up-42")
    os.killpg(os.tcgetpgrp(bash.master), signal.SIGSTOP)
    bash.expect("Stopped")
    bash.type("fg\n")
    bash.await_raw()


def test_keys_cannot_be_pushed_into_the_terminal(d, run):
    code = f"""
        import fcntl
        try:
            fcntl.ioctl(0, {termios.TIOCSTI}, b"x")
        except PermissionError:
            print("refused")
    """
    d.write("push.py", code)
    run("--", "/usr/bin/python3", "push.py").expect("refused")
