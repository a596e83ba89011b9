"""Terminals, Ctrl-C and output limits, for a command of the library."""

import asyncio
import subprocess

import pytest

import cerco


@pytest.fixture
def box(here, backend):
    with cerco.Sandbox(backend=backend) as box:
        yield box


def read_until(process, words):
    seen = b""
    while words not in seen:
        byte = process.stdout.read(1)
        assert byte, seen
        seen += byte
    return seen


def type_in(process, keys):
    process.stdin.write(keys)
    process.stdin.flush()


def test_a_command_gets_a_terminal_only_if_it_asks(box):
    script = "test -t 0 && test -t 2 && stty size >&2 && cat; exit 3"
    result = box.run(script, shell=True, tty=True, tty_size=(30, 100), input="typed\n", text=True)
    assert (result.returncode, sorted(result.stdout.split())) == (3, ["100", "30", *["typed"] * 2])
    assert box.run(script, shell=True).stderr == b""


def test_a_terminal_is_resized_and_ctrl_c_ends_only_the_foreground_job(box):
    with box.popen(["sh", "-i"], tty=True) as shell:
        shell.resize(40, 120)
        type_in(shell, b"stty size; sh -c 'echo $((6 * 7)); exec sleep 600'\n")
        assert b"40 120" in read_until(shell, b"42")
        shell.interrupt()
        type_in(shell, b"exit $?\n")
        assert shell.wait(30) == 130


def test_ctrl_c_reaches_a_whole_process_group(box):
    script = "trap : INT; sh -c 'echo ready; exec sleep 600'; echo $?"
    with box.popen(script, shell=True, stdout=subprocess.PIPE) as process:
        read_until(process, b"ready\n")
        process.interrupt()
        assert process.communicate(timeout=30)[0] == b"130\n"


def test_an_output_limit_keeps_the_head_and_the_tail(box):
    result = box.run(["seq", "100000"], max_output=13, keep_tail=7)
    assert result.stdout == b"1\n2\n3\n\n[... %d bytes cut ...]\n100000\n" % result.stdout_cut
    assert (result.truncated, result.stdout_cut) == (True, 588_895 - 13)
    assert box.run(["seq", "3"], max_output=6, keep_tail=3).stdout == b"1\n2\n3\n"


def test_an_async_command_has_a_terminal_too(here):
    async def main():
        async with cerco.AsyncSandbox(disposable=True) as box:
            process = await box.popen("read _; stty size", shell=True, tty=True)
            process.resize(7, 9)
            return (await process.communicate(b"\n"))[0]

    assert asyncio.run(main()).split() == [b"7", b"9"]


@pytest.mark.parametrize(
    "options",
    [
        {"tty_size": (1, 1)},
        {"tty": True, "tty_size": (0, 80)},
        {"tty": True, "stderr": subprocess.PIPE},
        {"max_output": 5, "keep_tail": 6},
    ],
)
def test_options_that_cannot_hold_are_refused(here, options):
    with pytest.raises(cerco.UsageError):
        cerco.run(["true"], **options)
