"""`Sandbox.popen`."""

import os
import signal
import subprocess
from pathlib import Path
from subprocess import PIPE

import pytest

import cerco
from lifelines import await_family, family, is_family_gone


def test_process_holds_a_conversation(box):
    with box.popen(["cat"], stdin=PIPE, stdout=PIPE, text=True, bufsize=1) as process:
        for line in ("one\n", "two\n"):
            process.stdin.write(line)
            assert process.stdout.readline() == line
        assert process.poll() is None
        assert Path(f"/proc/{process.pid}/comm").read_text() == "cat\n"
    assert process.returncode == 0


def test_communicate_sends_input_and_can_be_repeated(box):
    data = os.urandom(1 << 20)
    process = box.popen(["cat"], stdin=PIPE, stdout=PIPE)
    assert process.communicate(data) == process.communicate() == (data, None)


@pytest.mark.parametrize("text", [False, True])
def test_communicate_returns_what_readline_left(box, text):
    process = box.popen(["printf", "a\\nb\\n"], stdout=PIPE, text=text)
    process.stdout.readline()
    assert process.communicate()[0] == ("b\n" if text else b"b\n")


def test_waiting_can_time_out_without_ending_the_process_or_leaking(box):
    process = box.popen(["sleep", "60"], stdout=PIPE)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.01)
    for _ in range(100):
        with pytest.raises(cerco.TimeoutExpired):
            process.communicate(timeout=0)
    held = len(os.listdir("/proc/self/fd"))
    process.terminate()
    assert process.communicate() == (b"", None)
    assert process.returncode == 128 + signal.SIGTERM
    assert held - len(os.listdir("/proc/self/fd")) < 20


def test_signal_reaches_the_command(box):
    script = "trap 'exit 7' USR1; echo ready; while sleep 0.01; do :; done"
    with box.popen(script, shell=True, stdout=PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGUSR1)
    assert process.returncode == 7
    process.kill()


def test_error_in_the_block_ends_everything_the_command_started(box, here):
    with pytest.raises(KeyError), box.popen(family("a"), shell=True) as process:
        await_family(here, "a")
        raise KeyError
    assert process.returncode == 137
    assert is_family_gone(here, "a")


def test_timeout_ends_a_process_that_nobody_waits_for(box):
    with box.popen(["sleep", "60"], timeout=0.05, stdout=PIPE) as process:
        assert process.stdout.read() == b""
    assert (process.returncode, process.limit_hit) == (124, "timeout")


def test_processes_can_be_joined_in_a_pipeline(box):
    with box.popen(["yes"], stdout=PIPE) as source:
        assert box.run(["head", "-1"], stdin=source.stdout).stdout == b"y\n"
    assert source.returncode == 128 + signal.SIGPIPE


def test_output_goes_to_the_callers_streams_by_default(box, capfd):
    box.popen("echo out; echo err >&2", shell=True).wait()
    assert capfd.readouterr() == ("out\n", "err\n")


@pytest.mark.parametrize(
    ("name", "status"),
    [("no-such-program", 127), ("/" + "x" * 99_999, 126)],
    ids=["missing", "long"],
)
def test_command_that_cannot_start_gives_a_finished_process(box, name, status):
    with box.popen([name], stderr=PIPE) as process:
        assert (process.wait(), process.pid) == (status, None)


@pytest.mark.parametrize(
    ("encoding", "middle"), [("utf-8", "日本語"), ("utf-8", "\r\n"), ("utf-16", "𝄞")]
)
def test_communicate_goes_on_where_readline_stopped_within_a_character(box, here, encoding, middle):
    here.write("text", ("starts\n" + middle * 5000).encode(encoding))
    process = box.popen(["cat", "text"], stdout=subprocess.PIPE, encoding=encoding, errors="strict")
    process.wait()
    assert process.stdout.readline() == "starts\n"
    assert process.communicate()[0] == middle.replace("\r", "") * 5000
