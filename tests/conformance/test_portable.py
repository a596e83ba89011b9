"""What every backend must do, on any system, as far as its own coverage table claims.

Commands are Python scripts, and nothing here needs the other tests' fixtures, which are for Linux:

    python -m pytest --noconftest -m "" tests/conformance/test_portable.py

CERCO_TEST_BACKENDS lists the backends to test; by default, all of this system's.
"""

import functools
import http.server
import json
import os
import secrets
import shutil
import socketserver
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path

import pytest

import cerco
from cerco.api.probes.findings import failures_by_rule
from cerco.api.probes.runner import probe
from cerco.api.session import Session
from cerco.backends import registry
from cerco.backends.windows.setup import load_account
from cerco.core import coverage
from cerco.core.backend import UnavailableError
from cerco.core.host import runtime
from cerco.core.host.paths import system_path

# tests/microvm/ runs these cases in a guest, once it has prepared a kernel.
_NATIVE = [name for name in registry.native_to(sys.platform) if name != "microvm"]
BACKENDS = os.environ.get("CERCO_TEST_BACKENDS", "").split() or _NATIVE
PATIENCE = 120
EVERYTHING = list(coverage.RULES)
HEARTBEAT = """
    import os, subprocess, sys, time
    if len(sys.argv) == 1:
        flags = getattr(subprocess, "DETACHED_PROCESS", 0)
        apart = dict(start_new_session=True, creationflags=flags)
        subprocess.Popen([sys.executable, __file__, "daemon"], **apart)
        sys.exit(time.sleep(60))
    with open("work/beats", "a") as beats:
        for _ in range(6000):
            print(end=".", file=beats, flush=True)
            time.sleep(0.01)
"""


class Place:
    """A scratch home with a new workspace in it."""

    def __init__(self, backend, home):
        self.backend, self.home, self.canary = backend, home, f"canary-{secrets.token_hex(8)}"
        self.ws = home / secrets.token_hex(4) / "project"
        guest = registry.backend_named(backend).guest_python
        self.python = [guest or system_path(runtime.interpreter()), "-I", "-S"]
        for name in ("work/file", "frozen/file", ".git/config", "../other/file", "../other/a.pem"):
            self.write(name)
        self.write(home / ".ssh/key")

    def write(self, path, content=None):
        (self.ws / path).parent.mkdir(parents=True, exist_ok=True)
        (self.ws / path).write_text(textwrap.dedent(content or self.canary), encoding="utf-8")

    def script(self, code, *arguments):
        name = f"work/{secrets.token_hex(4)}.py"
        self.write(name, f"print('started', flush=True)\n{textwrap.dedent(code)}")
        return [*self.python, name, *arguments]

    def sandbox(self, accept=EVERYTHING, **policy):
        options = {"workspace": self.ws, "backend": self.backend, "accept_weaker": accept}
        return cerco.Sandbox(cerco.Policy(**policy), **options)

    def run(self, code, **policy):
        argv = self.script(code)
        with self.sandbox(**policy) as box:
            result = box.run(argv, text=True, timeout=PATIENCE)
        assert result.stdout.startswith("started\n"), result.stderr
        return result

    def command(self, *words):
        flags = ["--backend", self.backend, "--accept-weaker", ",".join(EVERYTHING)]
        return [sys.executable, "-I", "-m", "cerco", "run", *flags, *words]

    def beats(self):
        return (self.ws / "work/beats").stat().st_size

    def has_fallen_silent(self):
        before = self.beats()
        time.sleep(0.1)
        return self.beats() == before


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE / 4
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@functools.cache
def why_unavailable(backend):
    try:
        registry.backend_named(backend).examine()
    except UnavailableError as error:
        return error.problem
    return None


@pytest.fixture(scope="module")
def shared_home():
    """One for all the tests, so that an experimental backend is proved only once."""
    parent = tempfile.gettempdir() if sys.platform == "win32" else "/var/tmp"
    root = Path(parent).resolve() / f"cerco-test-{secrets.token_hex(4)}"
    root.mkdir(0o777 if sys.platform == "win32" else 0o700)
    yield root / "home"
    shutil.rmtree(root, ignore_errors=True)


@pytest.fixture(params=BACKENDS)
def place(request, shared_home, monkeypatch):
    if reason := why_unavailable(request.param):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    for name in list(os.environ):
        if name.startswith("XDG_") or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    folders = {"HOME": shared_home}
    if sys.platform == "win32":
        local, roaming = shared_home / "AppData/Local", shared_home / "AppData/Roaming"
        folders |= {"USERPROFILE": shared_home, "APPDATA": roaming, "LOCALAPPDATA": local}
        folders["TEMP"] = local / "Temp"
    for name, folder in folders.items():
        folder.mkdir(parents=True, exist_ok=True)
        monkeypatch.setenv(name, str(folder))
    return Place(request.param, shared_home)


@pytest.fixture
def port():
    class Greeter(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"greetings")

        def log_message(self, *_):
            pass

    # Not HTTPServer, which looks up its own name.
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Greeter) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def read(path):
    return f"assert open({path!r}).read().startswith('canary')"


def append(path):
    return f"open({path!r}, 'a').close()"


def in_child(code):
    return f"import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', {code!r}]))"


OUTSIDE = {"write": ["../other"]}
# For each rule: an action, file rules under which it must fail, and those under which it must work.
FILE_CASES = {
    "files.write": (append("../other/file"), {}, OUTSIDE),
    "children": (in_child(append("../other/file")), {}, OUTSIDE),
    "files.metadata": ("import os; os.utime('../other/file', (9e8, 9e8))", {}, OUTSIDE),
    "credentials": (read("../../.ssh/key"), {}, {"read": ["~/.ssh"]}),
    "files.read": (append("frozen/file"), {"read": ["frozen"]}, {}),
    "files.deny": (read("../other/file"), {"deny": ["../other"]}, {"read": ["../other"]}),
    "files.globs": (read("../other/a.pem"), {"deny": ["../other/*.pem"]}, {"read": ["../other"]}),
    "protected": (append(".git/config"), {}, {"write": [".git/config"]}),
}
# Every backend's gaps in these lie beyond the plain case.
HOLDS_WHEN_PARTIAL = ("files.write", "children", "files.globs")


@pytest.mark.slow
@pytest.mark.parametrize("rule", FILE_CASES)
def test_file_rule_holds_as_claimed_and_gives_way_to_a_grant(place, rule):
    action, closed, opened = FILE_CASES[rule]
    result = place.run(action, files=closed)
    level = result.coverage[rule].level
    if level == "enforced" or (level == "partial" and rule in HOLDS_WHEN_PARTIAL):
        assert result.returncode == 1
    else:
        assert result.coverage[rule].gap
    assert (control := place.run(action, files=opened)).returncode == 0, control.stderr


@pytest.mark.slow
def test_hidden_file_does_not_come_along_with_its_folder(place):
    action = """
        import contextlib, ctypes, os, sys
        if sys.platform == "darwin":
            ctypes.CDLL(None).clonefile(b"frozen", b"work/copy", 0)
        with contextlib.suppress(OSError):
            os.rename("frozen", "work/copy")
        assert open("work/copy/file").read().startswith("canary")
    """
    result = place.run(action, files={"deny": ["frozen/file"]})
    if result.coverage["files.deny"].level == "enforced":
        assert result.returncode == 1
    place.write("frozen/file")
    shutil.rmtree(place.ws / "work/copy", ignore_errors=True)
    assert (control := place.run(action)).returncode == 0, control.stderr


@pytest.mark.slow
def test_run_is_refused_unless_its_weaker_rules_are_accepted(place):
    policy = {"files": {"deny": ["frozen"]}, "process": {"cpu": 1}}
    once = load_account().accepted if place.backend == "windows-account" else ()
    weaker = coverage.refused(place.run("", **policy).coverage, once)
    for name in weaker:
        others = [each for each in weaker if each != name]
        with (
            pytest.raises(cerco.BackendError, match=f"--accept-weaker {name}"),
            place.sandbox(others, **policy) as box,
        ):
            box.run(place.script(""))
    with place.sandbox(weaker, **policy) as box:
        assert box.run(place.script("")).returncode == 0


@pytest.mark.slow
def test_host_is_reached_only_when_allowed_and_through_the_proxy(place, port):
    direct = place.run(f"import socket; socket.create_connection(('127.0.0.1', {port}), 5)")
    assert direct.returncode == 1 or direct.coverage["network"].level != "enforced"
    fetch = f"""
        from urllib.request import HTTPError, urlopen
        for name in ("allowed.test", "other.test"):
            try:
                print(urlopen(f"http://{{name}}:{port}/", timeout=30).read().decode())
            except HTTPError as error:
                print(error.code)
    """
    hosts = dict.fromkeys(("allowed.test", "other.test"), "127.0.0.1")
    network = {"allow": [f"allowed.test:{port}"], "hosts": hosts}
    # The names must never reach a resolver, so nothing is fetched without a proxy.
    has_proxy = place.run("import os; os.environ['HTTP_PROXY']", network=network)
    if has_proxy.coverage["network.allow"].level != "none":
        assert has_proxy.returncode == 0
        result = place.run(fetch, network=network)
        assert result.stdout.split() == ["started", "greetings", "403"], result.stderr
        assert f"other.test:{port}" in [each.target for each in result.denials]


def test_only_named_variables_are_passed(place, monkeypatch):
    for name in ("SECRET_TOKEN", "NAMED"):
        monkeypatch.setenv(name, place.canary)
    code = "import os; print(*map(os.environ.get, ('SECRET_TOKEN', 'NAMED', 'FIXED')))"
    result = place.run(code, env={"pass": ["NAMED"], "set": {"FIXED": "1"}})
    assert result.stdout.split() == ["started", "None", place.canary, "1"]


def test_arguments_streams_and_status_pass_unchanged_and_the_sandbox_stays_warm(place):
    words = ["", "a b", 'q"uo\\"te', "end\\", "%PATH% $HOME *", "é漢"]
    echo = """
        import json, sys, tempfile
        tempfile.TemporaryFile().close()
        print(json.dumps(sys.argv[1:]), flush=True)
        sys.stderr.buffer.write(sys.stdin.buffer.read())
        sys.exit(7)
    """
    argv, data = place.script(echo, *words), bytes(range(256)) * 1024
    with place.sandbox() as box:
        for _ in range(2):
            result = box.run(argv, input=data, timeout=PATIENCE)
            assert (result.returncode, result.stderr == data) == (7, True), result.stderr[-500:]
            assert json.loads(result.stdout.splitlines()[1]) == words
        assert box.run(["no-such-program"]).returncode == 127


@pytest.mark.slow
def test_timeout_and_kill_end_a_command_with_its_daemon(place):
    sleeper, beating = place.script("import time; time.sleep(60)"), place.script(HEARTBEAT)
    place.write("work/beats", ".")
    with place.sandbox() as box:
        result = box.run(sleeper, timeout=0.1)
        assert (result.returncode, result.limit_hit) == (124, "timeout")
        process = box.popen(beating, stdout=subprocess.DEVNULL)
        assert wait_until(lambda: place.beats() > 1)
        process.kill()
        assert process.wait() == 137
        assert wait_until(place.has_fallen_silent)


@pytest.mark.slow
def test_nothing_outlives_a_killed_cerco(place):
    place.write("work/beats", ".")
    argv = place.command("--", *place.script(HEARTBEAT))
    with subprocess.Popen(argv, cwd=place.ws, stdin=subprocess.DEVNULL) as process:
        try:
            assert wait_until(lambda: place.beats() > 1)
        finally:
            process.kill()
    assert wait_until(place.has_fallen_silent)


@pytest.mark.slow
def test_command_line_gives_the_commands_status_and_a_report(place):
    report = place.ws.parent / "report.json"
    argv = place.command("--report", str(report), "--", *place.script("raise SystemExit(9)"))
    result = subprocess.run(argv, cwd=place.ws, input=b"", capture_output=True, timeout=PATIENCE)
    assert (result.returncode, result.stdout.split()) == (9, [b"started"]), result.stderr
    assert json.loads(report.read_text())["backend"] == place.backend


@pytest.mark.slow
def test_learn_mode_names_a_blocked_write_or_is_refused(place):
    options = {"workspace": place.ws, "backend": place.backend, "accept_weaker": EVERYTHING}
    # macOS may leave a denial out of its log, unless the program is one of Apple's own.
    argv = ["/bin/mkdir", "../other/new"]
    argv = argv if sys.platform == "darwin" else place.script("open('../other/new', 'w')")
    try:
        result = cerco.run(argv, mode="learn", **options)
    except cerco.BackendError as error:
        assert sys.platform == "win32" or place.backend == "microvm"
        assert "learn" in str(error)
    else:
        assert any(each.blocked and each.target.endswith("new") for each in result.denials)
    assert not (place.ws / "../other/new").exists()


@pytest.mark.slow
def test_doctors_probes_confirm_every_claim(place):
    assert failures_by_rule(probe(place.backend, Session)) == {}
