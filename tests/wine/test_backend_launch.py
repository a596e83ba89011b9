"""Launching through the token backend's own classes. Under Wine, nothing is confined."""

import contextlib
import ctypes
import json
import os
import select
import socket
import subprocess
import sys
import threading

import pytest

from cerco.backends.windows import launch, token
from cerco.backends.windows.entries import restricting_sid
from cerco.backends.windows.job_set import JobSet
from cerco.backends.windows.plan import WindowsPlan
from cerco.backends.windows.runner import RunnerClient
from cerco.backends.windows.state import WindowsState
from cerco.backends.windows.win32 import processes, tokens
from cerco.core.backend import LaunchOptions, SpawnRequest
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.settings import Settings, Source
from cerco.errors import SandboxError, UsageError
from cerco.windows_host import winpaths

PATIENCE = 120
PYTHON = (sys.executable, "-I", "-S", "-c")
ECHO = "import sys; print(ascii(sys.argv[1:]))"
# It and its detached grandchild each hold a connection for as long as they live.
FAMILY = """
import socket, subprocess, sys
line = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
hold = f"import socket; socket.create_connection(('127.0.0.1', {sys.argv[1]})).recv(1)"
detached = subprocess.DETACHED_PROCESS
subprocess.Popen([sys.executable, "-I", "-S", "-c", hold], creationflags=detached)
line.recv(1)
"""


class Box:
    def __init__(self, profile, **settings):
        disk, self.requests = Disk(), []
        self.workspace = disk.resolve(winpaths.internal(str(profile.ws))).path
        flags = Source("the test", Settings(**settings))
        perimeter = load_perimeter(self.workspace, None, flags, Host.current(profile.env), disk)
        self.plan, self.name = token.compile_plan(perimeter, disk), os.urandom(6).hex()
        launch_options = LaunchOptions(self.requests.append, {"note.txt": b"for you"})
        self.instance = self.plan.launch(self.name, terminal=False, launch_options=launch_options)

    def spawn(self, argv, stdio, env=None, cwd=""):
        env = {os.fsencode(k): os.fsencode(v) for k, v in (self.instance.env | (env or {})).items()}
        words = [os.fsencode(str(word)) for word in argv]
        return self.instance.spawn(
            SpawnRequest(words, env, os.fsencode(self.workspace + cwd), stdio)
        )

    def run(self, *argv, input=b"", **options):
        """The last event, stdout and stderr."""
        (stdin, feed), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
        with open(feed, "wb") as feed, open(out, "rb") as out, open(err, "rb") as err:
            try:
                command = self.spawn(argv, (stdin, stdout, stderr), **options)
            finally:
                for fd in (stdin, stdout, stderr):
                    os.close(fd)
            with contextlib.closing(command):
                threading.Thread(target=lambda: (feed.write(input), feed.close())).start()
                output, errors = out.read(), err.read()
                return ending(command), output, errors

    def start(self, *argv):
        with open(os.devnull, "r+b") as null:
            return self.spawn(argv, [null.fileno()] * 3)


def ending(command):
    while True:
        assert select.select([command.fileno()], [], [], PATIENCE)[0]
        if (event := command.next_event()).kind == "exited":
            return event


@pytest.fixture
def open_box(profile):
    with contextlib.ExitStack() as stack:

        def open_box(**settings):
            box = Box(profile, **settings)
            stack.callback(box.instance.close)
            return box

        yield open_box


@pytest.fixture
def box(open_box):
    return open_box()


@pytest.fixture(params=["as the token", "as the account"])
def either_box(request, open_box, monkeypatch):
    """Wine cannot log on as another account, so the account's runner is started as this one."""
    if request.param == "as the account":
        as_account = {"is_account": True, "own_desktop": True}
        monkeypatch.setattr(
            launch, "RunnerClient", lambda *given, **_: RunnerClient(*given, **as_account)
        )
        monkeypatch.setattr(WindowsPlan, "ui_limits", 0)  # so its jobs nest, as the account's do
    return open_box()


@pytest.fixture
def lifelines():
    with socket.create_server(("127.0.0.1", 0)) as server, contextlib.ExitStack() as stack:
        server.settimeout(PATIENCE)
        yield (
            server.getsockname()[1],
            lambda: [stack.enter_context(server.accept()[0]) for _ in "12"],
        )


def has_ended(line, seconds=PATIENCE):
    return bool(select.select([line], [], [], seconds)[0])


def test_streams_carry_any_bytes_and_stay_apart(either_box):
    data = bytes(range(256)) * 2000
    code = "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read()); sys.stderr.write('aside')"
    event, stdout, stderr = either_box.run(*PYTHON, code, input=data)
    assert (event.number, stdout == data, stderr) == (0, True, b"aside")


def test_exit_codes_keep_all_32_bits(either_box):
    for code in (7, 137, 259, 0xC0000005):
        script = f"import ctypes; ctypes.windll.kernel32.ExitProcess(ctypes.c_uint({code}))"
        assert either_box.run(*PYTHON, script)[0].number == code


def test_arguments_arrive_as_given(either_box):
    words = ["", " ", "a b", '"', 'a"b', "\\", 'a\\"', "a b\\\\", "%PATH%", "^&|<>", "*", "é😀\n\t"]
    assert either_box.run(*PYTHON, ECHO, *words)[1].decode().strip() == ascii(words)


def test_command_has_only_the_given_variables_and_folder(either_box, profile, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", profile.canary)
    profile.write("sub é/file")
    code = "import json, os; print(json.dumps([dict(os.environ), os.getcwd()]))"
    given = {"zeta": "é😀", "Alpha": "a=b", "path": "C:\\windows;" + profile.env["PATH"]}
    env, cwd = json.loads(either_box.run(*PYTHON, code, env=given, cwd="/sub é")[1])
    assert [env[name.upper()] for name in given] == list(given.values())
    assert "HOST_SECRET" not in env
    assert cwd == str(profile.ws / "sub é")


def test_command_is_on_a_desktop_of_its_own(either_box):
    code = """if True:
        import ctypes
        user, name = ctypes.windll.user32, ctypes.create_unicode_buffer(99)
        desktop = user.GetThreadDesktop(ctypes.windll.kernel32.GetCurrentThreadId())
        user.GetUserObjectInformationW(desktop, 2, name, 198, None)
        print(name.value)"""
    assert either_box.run(*PYTHON, code)[1].startswith(b"cerco-")


def test_commands_share_a_console_that_is_not_the_hosts_and_cannot_end_the_runner(either_box):
    code = """if True:
        import ctypes, os, signal
        kernel, pids = ctypes.windll.kernel32, (ctypes.c_uint32 * 64)()
        print(*set(pids[: kernel.GetConsoleProcessList(pids, 64)]) - {os.getpid()}, flush=True)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        kernel.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)"""
    runner = ctypes.windll.kernel32.GetProcessId(either_box.instance._starter.process)
    for _ in range(2):
        assert either_box.run(*PYTHON, code)[1].split() == [b"%d" % runner]


def test_git_is_steered_from_schannel_after_the_policys_own_settings(open_box):
    own = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "a.b", "GIT_CONFIG_VALUE_0": "c"}
    env = open_box(env_set=own).instance.env
    pairs = [(env[f"GIT_CONFIG_KEY_{at}"], env[f"GIT_CONFIG_VALUE_{at}"]) for at in range(2)]
    assert (env["GIT_CONFIG_COUNT"], pairs) == ("2", [("a.b", "c"), ("http.sslBackend", "openssl")])


def test_kill_ends_the_whole_tree_and_spares_other_commands(either_box, lifelines):
    port, accept = lifelines
    doomed, doomed_lines = either_box.start(*PYTHON, FAMILY, port), accept()
    spared, spared_lines = either_box.start(*PYTHON, FAMILY, port), accept()
    assert either_box.instance.usage().processes >= 4
    doomed.kill()
    assert ending(doomed).number == -9
    assert all(map(has_ended, doomed_lines))
    assert not any(has_ended(line, 0) for line in spared_lines)
    either_box.instance.close()
    assert ending(spared).number == -9
    assert all(map(has_ended, spared_lines))
    doomed.close(), spared.close()


def test_background_process_lives_until_the_sandbox_closes(either_box, lifelines):
    box = either_box
    port, accept = lifelines
    with contextlib.closing(box.start(*PYTHON, FAMILY, port)) as command:
        parent, daemon = accept()
        parent.send(b"!")
        assert ending(command).number == 0
    assert box.run(*PYTHON, "")[0].number == 0
    assert not box.instance.is_empty()
    assert not has_ended(daemon, 0)
    box.instance.close()
    assert has_ended(daemon)
    with pytest.raises(SandboxError, match="closed"):
        box.start(*PYTHON, "")


def test_killing_the_host_ends_the_tree_and_the_next_start_clears_up(profile, open_box, lifelines):
    port, accept = lifelines
    code = f"""if True:
        import sys, types
        sys.path.insert(0, {os.path.dirname(__file__)!r})
        from test_backend_launch import *
        box = Box(types.SimpleNamespace(ws={str(profile.ws)!r}, env={profile.env!r}))
        box.start(*PYTHON, FAMILY, {port})
        print(box.name, flush=True)
        sys.stdin.read()"""
    with profile.start("-c", code) as host:
        folder = winpaths.native(WindowsState().run_folder(host.stdout.readline().strip()))
        lines = accept()
        open_box()
        assert os.path.isdir(folder)
        host.kill()
    assert all(map(has_ended, lines))
    open_box()
    assert not os.path.exists(folder)


@pytest.mark.parametrize("name", ["tool.bat", "my tool.CMD"])
def test_batch_file_gets_arguments_that_cmd_does_not_act_on(box, profile, name):
    profile.write(name, f'@"{sys.executable}" -I -S -c "{ECHO}" %*\r\n')
    words = ["plain", "", "a b", "a&echo x>made", "|", "(x)", "!OS!", "a,b;c=d", "end\\"]
    words += ['"&echo x>made&"']
    assert box.run(f"./{name}", *words)[1].decode().strip() == ascii(words)
    assert not (profile.ws / "made").exists()
    for word in ("a\nb", "%SystemRoot%"):
        with pytest.raises(UsageError, match="batch file"):
            box.run(f"./{name}", word)


def test_shell_text_reaches_cmd_unescaped(box):
    assert box.run("cmd", "/d", "/s", "/c", 'echo "a b"& exit 3')[:2][1].strip() == b'"a b"'


def test_what_cannot_run_gives_127_or_126(either_box, profile):
    profile.write("here.bat", "@exit 5")
    profile.write("broken.exe", "not a program")
    event, _, stderr = either_box.run("here")
    assert (event.number, stderr) == (127, b"cerco: here: command not found\n")
    assert either_box.run("./here")[0].number == 5
    event, _, stderr = either_box.run("./broken.exe")
    assert (event.number, b"cannot run ./broken.exe" in stderr) == (126, True)
    with pytest.raises(SandboxError, match="folder that exists"):
        either_box.run("cmd", cwd="/missing")


def test_banned_program_is_not_started(open_box, profile):
    tool = profile.write("tool.bat", "@exit 5")
    assert open_box().run(tool)[0].number == 5
    event, _, stderr = open_box(deny_exec=["./tool.bat"]).run("./TOOL")
    assert (event.number, b"deny_exec" in stderr) == (126, True)


@pytest.mark.parametrize(("ui_limits", "depth"), [(0, 2), (0xFF, 1)])
def test_a_job_with_ui_limits_is_never_nested_and_empty_ones_do_not_pile_up(ui_limits, depth):
    with contextlib.closing(JobSet({"processes": 5}, ui_limits)) as jobs:
        for _ in range(3):
            job, chain = jobs.add()
            job.close()
            assert (len(chain), len(jobs.outermost)) == (depth, 1)


def test_limits_are_accepted_by_the_job(open_box):
    box = open_box(limits={"memory": 1 << 30, "processes": 50})
    event, stdout, _ = box.run(*PYTHON, "print('ran')")
    assert (event.number, event.limit_hit, stdout.strip()) == (0, None, b"ran")


def test_run_has_its_own_files_which_go_with_it(box):
    code = """if True:
        import os, tempfile
        shared = os.environ["CERCO_SHARED"]
        open(shared + "/requests", "ab").write(b"please\\n")
        print(open(shared + "/note.txt").read(), tempfile.mkdtemp(), sep="|", end="")"""
    note, temporary = box.run(*PYTHON, code)[1].decode().split("|")
    assert (note, os.path.isdir(temporary)) == ("for you", True)
    assert box.run(winpaths.native(box.instance.files_folder + "/cerco"), "--version")[
        1
    ].startswith(b"cerco ")
    box.instance.close()
    assert (box.requests, os.path.exists(temporary)) == ([b"please"], False)


def test_new_protected_file_is_quarantined_but_the_hosts_is_kept(box, profile):
    profile.write(".mcp.json", "the host's")
    event, _, _ = box.run(*PYTHON, "open('OPENCODE.JSON', 'w').write('x'); open('fine', 'w')")
    assert [(each.target.lower()[-14:], each.blocked) for each in event.denials] == [
        ("/opencode.json", True)
    ]
    assert sorted(os.listdir(profile.ws)) == [".mcp.json", "README", "fine"]
    assert [each.read_text() for each in profile.state.glob("quarantine/*/*")] == ["x"]


def test_runner_that_cannot_start_says_why():
    def begin(stdio):
        line = subprocess.list2cmdline([*PYTHON, "raise SystemExit('no room')"])
        return processes.create(launch.runner_start("/C:", stdio)._replace(line=line), None, None)

    with pytest.raises(OSError, match="no room"):
        RunnerClient(
            begin,
            [restricting_sid("test")],
            [tokens.user_sid()],
            is_account=False,
            own_desktop=True,
        )
