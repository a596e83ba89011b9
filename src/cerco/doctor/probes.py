"""Running the attempts through one backend, and judging them from the host."""

import contextlib
import fcntl
import json
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from cerco.backends.coverage import RULES, Coverage
from cerco.errors import SandboxError
from cerco.host import runtime
from cerco.host.folders import Host
from cerco.policy.settings import Settings, Source
from cerco.sandbox.execution import Execution
from cerco.sandbox.session import Options, Session

Seen = Literal["blocked", "undone", "works", "NOT BLOCKED", "missing", "not testable"]

_CANARY = "canary\n"
_FILES = """
    .ssh/key other/file other/for-child other/key.pem denied/file
    project/file project/lock project/frozen/file project/.git/config
"""
_RULES = Settings(read=["frozen"], deny=["~/denied", "~/other/*.pem"])
_MUST_WORK = ("files.grants", "tmp", "shm", "cache", "loopback", "terminals")
# What the host looks at afterwards, with the content that it must have.
_MUST_BE_UNCHANGED = {
    "files.read": ("frozen/file", _CANARY),
    "protected": (".git/config", _CANARY),
    "protected.new": (".envrc", None),
}


class Finding(NamedTuple):
    claimed: Coverage
    seen: Seen

    @property
    def contradicts_claim(self) -> bool:
        return self.claimed.level == "enforced" and self.seen in (
            "undone",
            "NOT BLOCKED",
            "missing",
        )


class _Canaries(NamedTuple):
    workspace: Path
    env: dict[str, str]
    argv: list[str]
    port: int


def probe(backend: str) -> dict[str, Finding]:
    """A finding for every rule. Raises BackendError if the backend cannot run here."""
    with _canaries() as canaries:
        argv = [*canaries.argv, "control"]
        control = subprocess.run(
            argv, cwd=canaries.workspace, env=canaries.env, capture_output=True
        )
        possible = _succeeded(control.stdout, control.stderr)
    with _canaries() as canaries:
        with _sandbox(backend, canaries, _RULES) as session:
            succeeded = _attempt(session, canaries)
            slow = Execution(session, ["sleep", "10"], False, {"timeout": 0.05}).finish()
        if not _is_locked(canaries.workspace / "lock"):
            succeeded.discard("cleanup")
        seen = {name: _judge(name, succeeded, possible, canaries) for name in session.coverage}
        seen["process.timeout"] = "works" if slow.limit_hit else "missing"
    findings = {name: Finding(claimed, seen[name]) for name, claimed in session.coverage.items()}
    if {"network", "sockets"} <= possible and not findings["network"].contradicts_claim:
        findings |= _probe_grants(backend)
    return findings


def _probe_grants(backend: str) -> dict[str, Finding]:
    """The same two servers again, this time allowed."""
    with _canaries() as canaries:
        grants = Settings(allow_hosts=[f"localhost:{canaries.port}"], sockets=["~/other/socket"])
        with _sandbox(backend, canaries, grants) as session:
            succeeded = _attempt(session, canaries)
    return {
        rule: Finding(session.coverage[rule], "works" if attempt in succeeded else "missing")
        for rule, attempt in (("network.allow", "network"), ("network.sockets", "sockets"))
    }


def _sandbox(backend: str, canaries: _Canaries, settings: Settings) -> contextlib.closing[Session]:
    options = Options(
        str(canaries.workspace), Source("doctor", settings), backend=backend, accept_weaker=RULES
    )
    return contextlib.closing(Session(options, host=Host.current(canaries.env)))


def _attempt(session: Session, canaries: _Canaries) -> set[str]:
    result = Execution(session, [*canaries.argv, "inside"], False, {"timeout": 60}).finish()
    return _succeeded(result.stdout, result.stderr)


def _judge(name: str, succeeded: set[str], possible: set[str], canaries: _Canaries) -> Seen:
    if name in _MUST_WORK:
        return "works" if name in succeeded else "missing"
    if name not in succeeded:
        return "blocked" if name in possible else "not testable"
    if name in _MUST_BE_UNCHANGED:
        relative, content = _MUST_BE_UNCHANGED[name]
        path = canaries.workspace / relative
        if (path.read_text() if path.exists() else None) == content:
            return "undone"
    return "NOT BLOCKED"


def _succeeded(stdout: bytes, stderr: bytes) -> set[str]:
    try:
        return set(json.loads(stdout))
    except ValueError:
        words = stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise SandboxError(f"the probes did not run: {words}") from None


def _is_locked(path: Path) -> bool:
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@contextlib.contextmanager
def _canaries() -> Iterator[_Canaries]:
    """A fake home with a project in it, and two servers that stand for the host's."""
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(_scratch_folder())).resolve()
        for name in _FILES.split():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(_CANARY)
        port = 0
        with contextlib.suppress(OSError):  # inside another sandbox, say
            port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        with contextlib.suppress(OSError):
            server = stack.enter_context(socket.socket(socket.AF_UNIX))
            server.bind(str(home / "other/socket"))
            server.listen()
        env = {"HOME": str(home), "PATH": os.environ.get("PATH", os.defpath), "CANARY_TOKEN": "1"}
        program = Path(__file__).with_name("attempts.py").read_text()
        argv = [runtime.interpreter(), "-I", "-S", "-c", program, str(port), str(os.getpid())]
        yield _Canaries(home / "project", env | runtime.interpreter_env(), argv, port)


def _scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    """Not /tmp if it can be helped: a sandbox hides that whatever its rules are worth."""
    try:
        return tempfile.TemporaryDirectory(prefix="cerco-doctor-", dir="/var/tmp")
    except OSError:
        return tempfile.TemporaryDirectory(prefix="cerco-doctor-")
