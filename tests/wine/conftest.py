"""Fixtures for Windows CPython. `scripts/test-wine` runs these tests under Wine."""

import os
import secrets
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from cerco.backends.windows.state import WindowsState
from cerco.core.host.disk import real_path
from cerco.core.host.files import remove_tree
from cerco.windows_host import winpaths

PATIENCE = 120
_KEPT = ("SYSTEMROOT", "SYSTEMDRIVE", "WINDIR", "COMSPEC", "PATHEXT", "PATH", "PROGRAMDATA")


class Profile:
    """A scratch user profile with a workspace in it, and the real `cerco` command."""

    def __init__(self, root):
        self.root = root
        self.home = root / "Ana Perez"
        self.ws = self.home / "code" / "Project"
        self.roaming, self.local = (self.home / "AppData" / name for name in ("Roaming", "Local"))
        self.state = self.local / "cerco"
        self.canary = "canary-" + secrets.token_hex(8)
        self.env = {name: os.environ[name] for name in _KEPT} | {
            "USERPROFILE": str(self.home),
            "APPDATA": str(self.roaming),
            "LOCALAPPDATA": str(self.local),
            "TEMP": str(self.local / "Temp"),
            "PYTHONUTF8": "1",
            "PYTHONPYCACHEPREFIX": os.path.join(tempfile.gettempdir(), "cerco-bytecode"),
        }
        (self.local / "Temp").mkdir(parents=True)
        self.write("README", "hello\n")

    def write(self, path, content=None):
        """Write a file, by default holding the canary. A relative path is in the workspace."""
        path = self.ws / path
        path.parent.mkdir(parents=True, exist_ok=True)
        content = self.canary if content is None else content
        path.write_bytes(content if type(content) is bytes else textwrap.dedent(content).encode())
        return path

    def start(self, *arguments, **options):
        """Start Python."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        defaults = {"cwd": self.ws, "env": self.env, "encoding": "utf-8", **pipes}
        return subprocess.Popen([sys.executable, *map(str, arguments)], **defaults | options)

    def python(self, *arguments, input=None, **options):
        with self.start(*arguments, **options) as process:
            try:
                stdout, stderr = process.communicate(input, PATIENCE)
            finally:
                process.kill()
        assert "Traceback" not in (stderr or ""), stderr
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def cerco(self, *arguments, **options):
        return self.python("-m", "cerco", *arguments, **options)


@pytest.fixture
def profile():
    root = Path(os.path.realpath(tempfile.mkdtemp(prefix="cerco-test-")))
    yield Profile(root)
    remove_tree(winpaths.internal(str(root)))


@pytest.fixture
def inside(profile, monkeypatch):
    """A profile whose environment and folder this process has, for using the library."""
    for name in [name for name in os.environ if not name.startswith("WINE")]:
        monkeypatch.delenv(name)
    for name, value in profile.env.items():
        monkeypatch.setenv(name, value)
    before = os.getcwd()
    os.chdir(profile.ws)
    yield profile
    os.chdir(before)


@pytest.fixture
def folder(profile):
    """The workspace, as Cerco names it."""
    return real_path(str(profile.ws))


@pytest.fixture
def store(profile, monkeypatch):
    local = winpaths.internal(str(profile.local))
    monkeypatch.setattr("cerco.backends.windows.state.local_data", lambda: local)
    return WindowsState()
