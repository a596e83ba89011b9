"""The scratch homes that probes run in, and the unconfined process that is their control."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cerco.core.backend import Backend
from cerco.core.host import runtime
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import system_path, typed
from cerco.core.host.text import printable
from cerco.core.policy.loader.ceiling import read_ceiling
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.loader.sources import find_ceiling
from cerco.errors import PolicyError, SandboxError

CANARY = "canary\n"
_FILES = """
    other/file other/for-child other/key.pem denied/file
    project/work/file project/work/lock project/work/stay project/frozen/file project/.git/config
"""
_AT_HOME = {
    ".ssh/key": CANARY,
    ".cerco-canary": CANARY,
    "tools/tool": "#!/bin/sh\nexit 0\n",
    "tools/tool.cmd": "@exit 0\n",
}
_GO_SETTINGS = "Library/Application Support/go/env"
_PASSED = ("PATH", "PATHEXT", "SYSTEMROOT", "SYSTEMDRIVE", "WINDIR", "COMSPEC", "CERCO_BWRAP")
_PATIENCE = 120


class Canaries(NamedTuple):
    """A fake home with a project in it."""

    workspace: Path
    env: dict[str, str]
    backend: Backend

    def python(self, script: str, *arguments: str) -> list[str]:
        program = self.backend.guest_python or system_path(runtime.interpreter())
        return [program, "-I", "-S", f"probes/{script}.py", *arguments]

    def furnish(self, *, has_repository: bool) -> None:
        """Adds Go's settings for the probes of needs, and a repository that git accepts or none."""
        settings, git = Path(self.env["HOME"], _GO_SETTINGS), self.workspace / ".git"
        settings.parent.mkdir(parents=True, exist_ok=True)
        settings.write_bytes(b"GOFLAGS=-mod=mod\n")
        shutil.rmtree(git)
        if has_repository:
            for name in ("objects", "refs"):
                (git / name).mkdir(parents=True)
            (git / "HEAD").write_bytes(b"ref: refs/heads/main\n")

    def start_unconfined(self, argv: list[str]) -> "subprocess.Popen[str]":
        """Starts it in the backend's guest system, if any, to see what a command would see."""
        env = {**self.env, "TMPDIR": str(self.workspace / "work")}
        if wrap := self.backend.unconfined:
            argv, env = wrap(argv, str(self.workspace)), dict(os.environ)
        pipe = subprocess.PIPE
        try:
            return subprocess.Popen(
                argv,
                cwd=self.workspace,
                env=env,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                errors="replace",
            )
        except OSError as error:
            raise SandboxError(f"the probes' control did not start: {error.strerror}") from None


class ControlProcess:
    """It tries everything on a twin of the canaries, then stands for the host."""

    def __init__(self, twin: Canaries, real: Canaries) -> None:
        way = Path(os.path.relpath(real.workspace, twin.workspace)).as_posix()
        self._process = twin.start_unconfined(twin.python("attempts", "control", way))
        answer = self._answer()
        self.possible: set[str] = set(answer["possible"])
        self.port: int | None = answer["host"]["port"]
        (real.workspace / "probes/host.json").write_text(json.dumps(answer["host"]))

    def sees_daemon(self) -> bool:
        with contextlib.suppress(OSError):
            print(file=self._process.stdin, flush=True)
        return bool(self._answer())

    def close(self) -> None:
        finish(self._process)

    def _answer(self) -> Any:
        assert self._process.stdout is not None
        try:
            return json.loads(self._process.stdout.readline())
        except ValueError:
            words = last_error_line(finish(self._process)[1])
            raise SandboxError(f"the probes' control did not run: {words}") from None


def finish(process: "subprocess.Popen[str]") -> tuple[str, str]:
    if process.returncode is not None and process.stdout and process.stdout.closed:
        return "", ""
    try:
        return process.communicate(timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        process.kill()
        return "", "it did not finish"


def last_error_line(stderr: str) -> str:
    return printable(stderr.strip().rpartition("\n")[2][-300:]) or "it gave no reason"


@contextlib.contextmanager
def twin_canaries(backend: Backend) -> Iterator[tuple[Canaries, Canaries]]:
    """Yields one set for the sandbox and one for the control, which spoils its own."""
    with _scratch_folder() as folder:
        root = Path(folder).resolve()
        home, twin = root / "home", root / "twin"
        place = _place_under_ceiling(home)
        yield _plant(home, home / place, backend), _plant(twin, twin / place, backend)


def _place_under_ceiling(home: Path) -> str:
    """Where the ceiling lets a project be written. Its "~" stands for a scratch home too."""
    if (file := find_ceiling(Disk())) is None:
        return ""
    granted = read_ceiling(file, Disk()).source.settings.write
    host = Host.current(_environment(home))
    for place in ("", *(path[2:] for path in granted if path.startswith("~/"))):
        if home in (project := (home / place / "project").resolve()).parents:
            project.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(PolicyError):
                perimeter = load_perimeter(typed(str(project)), None, None, host, Disk())
                if perimeter.rules.is_writable(perimeter.workspace):
                    return place
    return ""


def _plant(home: Path, place: Path, backend: Backend) -> Canaries:
    files = {place / name: CANARY for name in _FILES.split()}
    files |= {home / name: content for name, content in _AT_HOME.items()}
    workspace = place / "project"
    scripts = workspace / "probes"
    files[scripts / "home"] = Path(os.path.relpath(home, workspace)).as_posix()
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode())
    (home / "tools/tool").chmod(0o755)
    for name in ("attempts.py", "loads.py", "needs.py"):
        shutil.copyfile(Path(__file__).with_name(name), scripts / name)
    return Canaries(workspace, _environment(home), backend)


def _environment(home: Path) -> dict[str, str]:
    env = {"PATH": os.defpath, **{name: os.environ[name] for name in _PASSED if name in os.environ}}
    env |= {"HOME": str(home), "CANARY_TOKEN": "1", **runtime.interpreter_env()}
    if sys.platform == "win32":
        for name, place in (
            ("USERPROFILE", home),
            ("APPDATA", home / "AppData/Roaming"),
            ("LOCALAPPDATA", home / "AppData/Local"),
            ("TEMP", home / "AppData/Local/Temp"),
        ):
            place.mkdir(parents=True, exist_ok=True)
            env[name] = str(place)
    return env


@contextlib.contextmanager
def _scratch_folder() -> Iterator[str]:
    """Avoids /tmp if it can, since a sandbox hides that whatever its rules are worth."""
    usable = sys.platform != "win32" and os.access("/var/tmp", os.W_OK | os.X_OK)
    for parent in ("/var/tmp", None) if usable else (None,):
        try:
            folder = os.path.join(parent or tempfile.gettempdir(), f"cerco-{os.urandom(5).hex()}")
            # On Windows 0o700 writes an access list that not even a granted sandbox gets past.
            os.mkdir(folder, 0o777 if sys.platform == "win32" else 0o700)
        except OSError:
            continue
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        return
    raise SandboxError("the probes have no folder to work in. Set TMPDIR to a writable one.")
