"""A `Sandbox` among threads, forks and the garbage collector."""

import gc
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE

import pytest

import cerco
from desk import wait_until
from lifelines import await_family, daemon, family, is_alive, is_family_gone


@pytest.mark.lengthy
def test_each_of_many_threads_gets_its_own_result(box):
    def echo(number):
        result = box.run(f"cat; exit {number % 100}", shell=True, input=str(number), text=True)
        return result.stdout, result.returncode

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(echo, range(300))) == [(str(n), n % 100) for n in range(300)]


def test_commands_run_at_the_same_time(box):
    box.run(["mkfifo", "meeting"])
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(box.run, ["cat", "meeting"], timeout=30)
        box.run("echo met > meeting", shell=True, timeout=30)
        assert reader.result().stdout == b"met\n"


def test_many_threads_can_each_start_a_sandbox(here, backend):
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: cerco.run(["echo", str(n)], backend=backend), range(8))
        assert [int(result.stdout) for result in results] == list(range(8))


def test_closed_sandbox_refuses_commands(box):
    box.close()
    box.close()
    for start in (box.run, box.popen):
        with pytest.raises(cerco.SandboxError, match="closed"):
            start(["true"])


def test_closing_ends_running_commands(box, here):
    process = box.popen(family("a"), shell=True)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(box.run, family("b"), shell=True)
        await_family(here, "a")
        await_family(here, "b")
        box.close()
        assert is_family_gone(here, "a") and is_family_gone(here, "b")
        with pytest.raises(cerco.SandboxError, match="closed"):
            running.result()
    assert process.wait() == 137


def test_closing_amid_many_commands_gives_only_sandbox_errors(box):
    done = []

    def keep_running():
        while True:
            done.append(box.run(["true"]))

    with ThreadPoolExecutor(8) as pool:
        workers = [pool.submit(keep_running) for _ in range(8)]
        wait_until(lambda: len(done) > 50)
        box.close()
    assert {type(worker.exception()) for worker in workers} == {cerco.SandboxClosedError}


def test_sandbox_outlives_the_thread_that_made_it(here, backend):
    made = []
    thread = threading.Thread(target=lambda: made.append(cerco.Sandbox(backend=backend)))
    thread.start()
    thread.join()
    assert wait_until(lambda: not os.path.exists(f"/proc/self/task/{thread.native_id}"))
    with made[0] as box:
        assert box.run(["true"]).returncode == 0


@pytest.mark.parametrize("on_main_thread", [True, False])
def test_collected_sandbox_is_closed(here, backend, on_main_thread):
    boxes = [cerco.Sandbox(backend=backend)]
    boxes[0].run(daemon("a"), shell=True)
    assert is_alive(here, "a")
    boxes.clear() if on_main_thread else threading.Thread(target=boxes.clear).start()
    assert wait_until(lambda: not is_alive(here, "a"))


def test_process_keeps_its_sandbox_alive(here, backend):
    process = cerco.Sandbox(backend=backend).popen(["cat"], stdin=PIPE, stdout=PIPE)
    gc.collect()
    assert process.communicate(b"alive")[0] == b"alive"


def run_program(desk, backend, code):
    desk.write("host.py", code)
    result = desk.host(desk.account.python, "-W", "ignore::DeprecationWarning", "host.py", backend)
    assert result.stderr == ""
    return result.stdout


def test_forked_child_can_neither_use_nor_close_its_parents_sandbox(desk, backend):
    code = """
        import os, sys, cerco
        with cerco.Sandbox(backend=sys.argv[1]) as box:
            if not os.fork():
                try:
                    box.run(["true"])
                except cerco.SandboxError:
                    print("refused", cerco.run(["true"], backend=box.backend).returncode)
                sys.exit()
            os.wait()
            print("parent", box.run(["true"]).returncode)
    """
    assert run_program(desk, backend, code) == "refused 0\nparent 0\n"


def test_host_that_ignores_sigchld_gets_exit_statuses(desk, backend):
    code = """
        import signal, sys, cerco
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        print(cerco.run("exit 3", shell=True, backend=sys.argv[1], timeout=10).returncode)
    """
    assert run_program(desk, backend, code) == "3\n"


def test_host_with_closed_streams_can_run_commands(desk, backend):
    code = """
        import os, sys, cerco
        out = os.dup(1)
        os.closerange(0, 3)
        os.write(out, cerco.run(["cat"], input=b"fine", backend=sys.argv[1]).stdout)
    """
    assert run_program(desk, backend, code) == "fine"


@pytest.mark.lengthy
def test_many_runs_leave_nothing_in_the_host(here, backend):
    def use():
        with cerco.Sandbox(backend=backend) as box, open("README") as file:
            for _ in range(20):
                box.run(["cat"], input=b"x")
            box.run(["cat"], stdin=file, capture_output=False)
            box.run(["no-such-program"])
            box.run("sleep 60 &", shell=True)
            box.run(["sleep", "60"], timeout=0.01)
            box.popen(["cat"], stdin=PIPE, stdout=PIPE).communicate(b"x")
            box.popen(["sleep", "60"])
            with pytest.raises(cerco.SandboxError):
                box.popen(["true"], cwd="missing", stdout=PIPE)

    def holdings():
        tasks = set(os.listdir("/proc/self/task"))
        children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
        # A private home has a link to the root folder, which a glob would follow.
        found = os.walk(here.state)
        stored = {f"{top}/{name}" for top, folders, files in found for name in (*folders, *files)}
        stored = {re.sub(r"\.[0-9a-f]{16}\b", "", path) for path in stored}  # a home's ending
        return len(os.listdir("/proc/self/fd")), tasks, set(children), stored

    cerco.run(["true"], backend=backend)
    before = holdings()
    for _ in range(5):
        use()
    assert wait_until(
        lambda: all(now <= then for now, then in zip(holdings(), before, strict=True))
    )


def test_many_runs_leave_no_zombies_inside(box):
    for _ in range(20):
        box.run("true & true &", shell=True)
    script = "read pids < /proc/$PPID/task/$PPID/children; set -- $pids; echo $#"
    assert wait_until(lambda: box.run(script, shell=True).stdout == b"1\n")


def test_late_order_for_one_command_does_not_reach_the_next(box):
    """They follow each other on one channel."""
    for _ in range(50):
        first = box.popen(["true"])
        first.kill()
        first.wait()
        first.kill()
        assert box.run(["sleep", "0.002"]).returncode == 0
        assert box.run(["no-such-program"]).returncode == 127


def test_a_fork_of_the_host_does_not_keep_an_abandoned_command_running(desk, backend):
    code = """
        import os, sys, time, cerco
        from cerco.core.backend import SpawnRequest
        with cerco.Sandbox(backend=sys.argv[1]) as box:
            box.run(["true"])
            done, holding = os.pipe()
            if not (child := os.fork()):
                os.close(holding)
                os.read(done, 1)
                os._exit(0)
            session = box._session
            request = SpawnRequest([b"sleep", b"60"], {}, b"", [0, 1, 2], wants_pid=True)
            command = session.spawn(request)
            print(command.next_event().kind)
            command.close()
            deadline = time.monotonic() + 10
            while not session.instance.is_empty() and time.monotonic() < deadline:
                time.sleep(0.01)
            print(session.instance.is_empty())
            os.close(holding)
            os.waitpid(child, 0)
    """
    assert run_program(desk, backend, code) == "started\nTrue\n"


@pytest.mark.skipif(os.getuid() != 0, reason="only root can look into the init")
def test_init_keeps_no_folder_of_the_hosts_from_making_its_mounts(here):
    with cerco.Sandbox(backend="bubblewrap") as box, box.popen(["sleep", "60"]) as command:
        init = Path(f"/proc/{command.pid}/stat").read_text().rpartition(")")[2].split()[1]
        held = list(Path(f"/proc/{init}/fd").iterdir())
        kept = [fd for fd in held if fd.is_dir() or os.readlink(fd).startswith("mnt:")]
        command.kill()
    assert (len(held) > 3, kept) == (True, [])


def test_a_forks_handle_on_an_ended_command_does_not_reach_the_next(desk, backend):
    code = """
        import os, sys, cerco
        with cerco.Sandbox(backend=sys.argv[1]) as box:
            first, (read, write) = box.popen(["sleep", "0.1"]), os.pipe()
            if not os.fork():
                os.read(read, 1)
                first.kill()
                os._exit(0)
            first.wait()
            second = box.popen(["sleep", "0.3"])
            os.write(write, b".")
            print(second.wait())
    """
    assert run_program(desk, backend, code) == "0\n"
