"""However a run ends, nothing that it started lives on."""

import os
import signal
import textwrap

import pytest

from desk import PATIENCE, wait_until
from lifelines import await_family, daemon, family, is_alive, is_family_gone


def start_program(d, code):
    """A program on the host that uses the library. Its `pause()` waits for a line of input."""
    preamble = (
        f"import asyncio, os, runpy, signal\nrunpy.run_path({d.account.launcher!r})\nimport cerco\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"BACKEND, FAMILY = {d.backend!r}, {family('a')!r}\n"
        "def pause(): print('paused', flush=True); input()\n"
    )
    return d.start([d.account.python, "-I", "-c", preamble + textwrap.dedent(code)])


def await_pause(process):
    assert process.stdout.readline() == "paused\n", process.communicate()[1]


def test_daemon_ends_with_the_command(any_desk):
    assert any_desk.sh(daemon("a")).returncode == 0
    assert not is_alive(any_desk, "a")


@pytest.mark.lengthy
def test_timeout_leaves_no_process(any_desk):
    result = any_desk.sh(family("a"), "--timeout", "1s")
    assert (result.returncode, "--timeout" in result.stderr) == (124, True)
    assert is_family_gone(any_desk, "a")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])
def test_ending_cerco_leaves_no_process(any_desk, number):
    process = any_desk.background(family("a"))
    await_family(any_desk, "a")
    process.send_signal(number)
    assert process.wait(PATIENCE) == (143 if number == signal.SIGTERM else -number)
    assert wait_until(lambda: is_family_gone(any_desk, "a"))


def test_killing_cercos_whole_group_leaves_no_process(any_desk):
    process = any_desk.background(family("a"))
    await_family(any_desk, "a")
    os.killpg(process.pid, signal.SIGKILL)
    assert wait_until(lambda: is_family_gone(any_desk, "a"))


def test_command_may_tidy_up_after_sigterm(any_desk):
    process = any_desk.background("trap 'exit 7' TERM; echo set; while :; do sleep 0.01; done")
    process.stdout.readline()
    process.terminate()
    assert process.wait(PATIENCE) == 7


@pytest.mark.lengthy
def test_command_that_ignores_sigterm_is_killed(desk):
    process = desk.background("trap '' TERM; " + family("a"))
    await_family(desk, "a")
    process.terminate()
    assert process.wait(PATIENCE) == 137
    assert is_family_gone(desk, "a")


def test_keyboard_interrupt_ends_the_command_and_spares_the_sandbox(any_desk):
    code = """
        with cerco.Sandbox(backend=BACKEND) as box:
            try:
                box.run(FAMILY, shell=True)
            except KeyboardInterrupt:
                box.run(["true"], check=True)
                pause()
    """
    process = start_program(any_desk, code)
    await_family(any_desk, "a")
    os.killpg(process.pid, signal.SIGINT)
    await_pause(process)
    assert is_family_gone(any_desk, "a")


def test_cancellation_leaves_no_process(any_desk):
    code = """
        async def main():
            async with cerco.AsyncSandbox(backend=BACKEND) as box:
                task = asyncio.create_task(box.run(FAMILY, shell=True))
                await asyncio.to_thread(input)
                task.cancel()
                await asyncio.wait([task])
                pause()
        asyncio.run(main())
    """
    process = start_program(any_desk, code)
    await_family(any_desk, "a")
    print(file=process.stdin, flush=True)
    await_pause(process)
    assert is_family_gone(any_desk, "a")


@pytest.mark.lengthy
def test_timeout_spares_other_commands_and_their_daemons(any_desk):
    d = any_desk
    code = f"""
        with cerco.Sandbox(backend=BACKEND) as box:
            box.run({daemon("earlier")!r}, shell=True)
            box.popen({family("other")!r}, shell=True)
            assert box.run(FAMILY, shell=True, timeout=1).returncode == 124
            pause()
    """
    process = start_program(d, code)
    await_pause(process)
    assert is_family_gone(d, "a")
    await_family(d, "other")
    assert is_alive(d, "earlier")
    process.communicate("\n", PATIENCE)
    assert is_family_gone(d, "other") and not is_alive(d, "earlier")


def test_forked_copy_of_a_killed_host_does_not_keep_the_sandbox_alive(any_desk):
    code = """
        box = cerco.Sandbox(backend=BACKEND)
        box.popen(FAMILY, shell=True)
        os.fork() and pause()
        input()
    """
    process = start_program(any_desk, code)
    await_pause(process)
    await_family(any_desk, "a")
    process.kill()
    assert wait_until(lambda: is_family_gone(any_desk, "a"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])
def test_private_tmpdir_is_removed(landlock_desk, number):
    script = 'mkdir -p "$TMPDIR/a/b" && chmod 0 "$TMPDIR/a" && echo "$TMPDIR" && sleep 60'
    process = landlock_desk.background(script)
    folder = process.stdout.readline().strip()
    assert os.path.isdir(folder)
    process.send_signal(number)
    assert wait_until(lambda: not os.path.exists(folder))
