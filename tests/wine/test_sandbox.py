"""The library and `cerco run` over a real Windows backend.

Under Wine it confines nothing, so these tests skip its proof, and show only the plumbing.
"""

import asyncio
import json
import signal
import subprocess
import sys

import pytest

import cerco
from cerco.api import first_use_proof
from servers import serving

BACKEND = "windows-token"
WEAKER = ["files.write", "credentials", "network", "children"]
UNPROVEN = (
    "from cerco.api import first_use_proof; first_use_proof.require = lambda *_: None\n"
    "from cerco.cli import main; main()"
)
ECHO = "import shutil, sys; shutil.copyfileobj(sys.stdin.buffer, sys.stdout.buffer)"
WAIT = "import time; print('started', flush=True); time.sleep(100)"


def python(code):
    return [sys.executable, "-I", "-S", "-c", code]


def run_flags(*flags):
    return ("run", "--backend", BACKEND, "--accept-weaker", ",".join(WEAKER), *flags, "--")


@pytest.fixture
def options(inside, monkeypatch):
    monkeypatch.setattr(first_use_proof, "require", lambda *_: None)
    return {"backend": BACKEND, "accept_weaker": WEAKER}


@pytest.fixture
def box(options):
    with cerco.Sandbox(**options) as sandbox:
        yield sandbox


def test_home_is_private_and_has_gits_settings_without_their_secrets(inside, options):
    more = inside.write(inside.home / "more", f"[alias]\nst = status\n[x]\ny = {inside.canary}\n")
    key = inside.write(inside.home / ".ssh/key", f"[user]\nemail = {inside.canary}\n")
    includes = "".join(f"[include]\npath = {path}\n" for path in (more.name, key.as_posix()))
    inside.write(inside.home / ".gitconfig", f"[user]\nname = Inés\n{includes}")
    code = """if True:
        import os, pathlib, sys
        home = pathlib.Path(os.environ["HOME"])
        (home / ".state").touch()
        sys.stdout.buffer.writelines(p.read_bytes() for p in home.rglob("*") if p.is_file())"""
    copied = cerco.run(python(code), check=True, **options).stdout.decode()
    assert "Inés" in copied and 'st = "status"' in copied and inside.canary not in copied
    assert not (inside.home / ".state").exists()


def test_input_and_output_larger_than_a_pipe_pass_unchanged(box):
    data = bytes(range(256)) * 12_000
    assert box.run(python(ECHO), input=data).stdout == data
    cut = box.run(python(ECHO), input=data, max_output=10)
    assert (cut.stdout, cut.truncated) == (data[:10], True)
    assert box.run(python("pass"), input=data).returncode == 0


def test_folder_and_variables_are_windows_own(box, inside):
    (inside.ws / "a" / "b").mkdir(parents=True)
    code = "import os; print(os.getcwd(), os.environ['PATHEXT'], 'APPDATA' in os.environ)"
    result = box.run(python(code), cwd="a\\b", env={"PathExt": ".X", "appdata": None}, text=True)
    assert result.stdout == f"{inside.ws}\\a\\b .X False\n"
    assert box.workspace == str(inside.ws)


def test_shell_is_cmd(box):
    result = box.run('echo "a  b"& exit 3', shell=True, text=True)
    assert (result.stdout, result.returncode) == ('"a  b"\n', 3)


def test_timeout_keeps_the_output_so_far(box):
    result = box.run(python(WAIT), timeout=3, text=True)
    assert (result.returncode, result.limit_hit, result.stdout) == (124, "timeout", "started\n")


def test_a_file_for_input_keeps_what_was_not_read(box, inside):
    with open(inside.write("input", b"abcdef"), "rb", buffering=0) as source:
        code = "import os; os.write(1, os.read(0, 2))"
        with open(inside.root / "output", "wb") as output:
            box.run(python(code), stdin=source, stdout=output)
        assert ((inside.root / "output").read_bytes(), source.read()) == (b"ab", b"cdef")


def test_popen_converses_and_is_killed(box):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with box.popen(python("print('ready', flush=True); print(input()[::-1])"), **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        assert process.communicate("abc\n") == ("cba\n", None)
    with box.popen(python(WAIT), **pipes) as process:
        assert process.stdout.readline() == "started\n"
        with pytest.raises(cerco.TimeoutExpired):
            process.communicate(timeout=0.01)
        process.kill()
    assert process.returncode == 137


def test_asyncio_runs_and_streams(options):
    async def main():
        async with cerco.AsyncSandbox(**options) as box:
            results = await asyncio.gather(*(box.run(python(f"print({n})")) for n in range(3)))
            process = await box.popen(python(ECHO), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            echoed, _ = await process.communicate(b"x\n" * 200_000)
            return [int(each.stdout) for each in results], echoed

    assert asyncio.run(main()) == ([0, 1, 2], b"x\n" * 200_000)


def test_proxy_lets_through_only_what_is_allowed(options):
    code = """if True:
        import sys, urllib.error, urllib.request
        for host in ("svc.test", "other.test"):
            try:
                print(urllib.request.urlopen(f"http://{host}:{sys.argv[1]}/").read())
            except urllib.error.HTTPError as error:
                print(error.code)
    """
    with serving() as server:
        hosts = dict.fromkeys(("svc.test", "other.test"), "127.0.0.1")
        policy = cerco.Policy(network={"allow": [f"svc.test:{server.port}"], "hosts": hosts})
        result = cerco.run([*python(code), str(server.port)], policy=policy, text=True, **options)
    assert result.stdout == "b'hello'\n403\n", result.stderr
    assert [denial.target for denial in result.denials] == [f"other.test:{server.port}"]


def test_command_line_relays_streams_and_the_whole_exit_code(profile):
    code = "import os; os.write(1, os.read(0, 99).upper()); os.write(2, b'E'); os._exit(-5)"
    flags = run_flags("--report", "..\\report.json")
    result = profile.python("-c", UNPROVEN, *flags, *python(code), input="héllo\n")
    assert (result.returncode, result.stdout) == (2**32 - 5, "HéLLO\n"), result
    assert result.stderr.endswith("E")
    assert json.loads((profile.ws.parent / "report.json").read_text())["exit_code"] == 2**32 - 5


def test_command_line_ends_although_its_input_stays_open(profile):
    with profile.start("-c", UNPROVEN, *run_flags("--timeout", "1s"), *python(WAIT)) as process:
        assert process.wait(120) == 124


@pytest.mark.parametrize(("key", "status"), [(signal.SIGINT, 130), (signal.SIGBREAK, 137)])
def test_ctrl_c_and_ctrl_break_end_the_command(profile, key, status):
    """With no console here, the C runtime raises the signal, as it does for the key."""
    press = (
        "import os, signal, threading, time\n"
        "def press():\n"
        "    while not os.path.exists('running'): time.sleep(0.02)\n"
        f"    signal.raise_signal({int(key)})\n"
        "threading.Thread(target=press, daemon=True).start()\n"
    )
    command = python("import time; open('running', 'w'); time.sleep(100)")
    assert profile.python("-c", press + UNPROVEN, *run_flags(), *command).returncode == status


def test_checkpoint_undoes_a_real_command(profile):
    flags = run_flags("--checkpoint")
    assert "changed" in profile.python("-c", UNPROVEN, *flags, "cmd", "/c", "del README").stderr
    assert profile.cerco("undo").returncode == 0
    assert (profile.ws / "README").read_text() == "hello\n"


def ask(target, *flags):
    return [sys.executable, "-m", "cerco", "request", "write", str(target), "--why", "x", *flags]


def test_a_request_is_judged_by_its_real_path_and_saved_as_a_policy_writes_it(box, inside):
    shared = inside.root / "Shared Build"
    shared.mkdir()
    waiting = box.run(ask(str(shared).upper() + ".", "--wait", "0"), text=True)
    assert "no answer yet" in waiting.stdout, waiting
    (request,) = json.loads(inside.cerco("requests", "--json").stdout)
    assert request["target"] == shared.as_posix()
    approved = inside.cerco("approve", request["id"], "--save")
    assert approved.returncode == 0, approved.stderr
    assert f'"{shared.as_posix()}"' in (inside.ws / "cerco.toml").read_text()
    assert inside.cerco("explain", "write", shared / "new").returncode == 0


def test_a_callback_answers_a_request_but_never_for_cercos_state(options, inside):
    def agree(request):
        return request.target == inside.ws.parent.as_posix()

    with cerco.Sandbox(on_request=agree, **options) as box:
        assert box.run(ask(inside.root)).returncode == 1  # it holds the home folder
        assert "refused" in box.run(ask(str(inside.state).upper()), text=True).stdout
        assert "approved" in box.run(ask(inside.ws.parent), text=True).stdout
