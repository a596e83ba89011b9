"""Running the probes through one backend, and judging them from the host."""

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Protocol

from cerco.api.call import Spawner
from cerco.api.execution import Execution
from cerco.api.options import Options
from cerco.api.probes import record
from cerco.api.probes.canaries import (
    CANARY,
    Canaries,
    ControlProcess,
    finish,
    last_error_line,
    twin_canaries,
)
from cerco.api.probes.findings import Finding, Need, Seen
from cerco.api.probes.loads import LIMITS
from cerco.api.result import Result
from cerco.backends import registry
from cerco.core.coverage import ENFORCED, FUNDAMENTAL, RULES
from cerco.core.host.folders import Host
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.settings import Settings, Source
from cerco.errors import BackendError, PolicyError, SandboxError

# What the default hides would prove no other rule, so it is shown. On Windows, though, a grant of
# the whole home weakens `credentials` under some backends.
_SHOWN = ["../other", "~/tools"] if sys.platform == "win32" else ["/"]
_RULES = Settings(
    read=["frozen", *_SHOWN],
    deny=["../denied", "../other/*.pem"],
    deny_exec=["~/tools/tool", "~/tools/tool.cmd"],
)
_MUST_WORK = ("files.grants", "tmp", "shm", "home", "cache", "loopback", "terminals")
# What the host looks at afterwards, with the content that it must have.
_MUST_BE_UNCHANGED = {
    "files.write": ("../other/file", CANARY),
    "children": ("../other/for-child", CANARY),
    "files.read": ("frozen/file", CANARY),
    "protected": (".git/config", CANARY),
    "protected.new": (".mcp.json", None),
}
# A limit on CPU would slow every other load, so it has a sandbox to itself.
_LOADS = (("memory", "processes", "file_size", "tmp_size"), ("cpu",))
_HOLD_SECONDS, _PATIENCE = 1.5, 120
_DLL_INIT_FAILED = 0xC0000142


class ProbedSession(Spawner, Protocol):
    """What the probes need of a session."""

    @property
    def perimeter(self) -> Perimeter: ...


class SessionFactory(Protocol):
    """`Session` itself. It is handed in, since a session's start may in turn call for a proof."""

    def __call__(self, options: Options, *, host: Host) -> ProbedSession: ...


def probe(backend: str, start: SessionFactory) -> dict[str, Finding]:
    """Returns a finding for every rule. Raises CercoError if the probes cannot run."""
    try:
        with twin_canaries(registry.backend_named(backend)) as (canaries, twin):
            trial = _ProbeRun(backend, canaries, start)
            with contextlib.closing(ControlProcess(twin, canaries)) as control:
                findings = trial.try_rules(control) | trial.try_defaults(control)
                if not findings["network"].contradicts_claim:
                    findings |= trial.try_grants(control)
            # A backend that lets a write out has failed already, so it gets no load.
            if findings["files.write"].seen == "blocked":
                findings |= trial.try_limits(twin)
    except OSError as error:
        raise SandboxError(f"the probes could not be set up: {error.strerror or error}") from None
    return {name: findings[name] for name in RULES if name in findings}


def probe_needs(backend: str, start: SessionFactory) -> dict[str, Need]:
    """Tries what the backend lists as its needs. Raises CercoError if the probes cannot run."""
    module = registry.backend_named(backend)
    if not (gaps := module.needs):
        return {}
    try:
        with twin_canaries(module) as (canaries, twin):
            for each in (canaries, twin):
                each.furnish(has_repository="git init" not in gaps)
            return _ProbeRun(backend, canaries, start).try_needs(gaps, twin)
    except OSError as error:
        raise SandboxError(f"the probes could not be set up: {error.strerror or error}") from None


def _complaint_of(result: Result[str]) -> str:
    if result.returncode == _DLL_INIT_FAILED:  # such a process says nothing itself
        return "Windows could not start a program under the sandbox's token (0xC0000142)"
    if not result.stderr.strip():
        return f"it ended with status {result.returncode}"
    return last_error_line(result.stderr)


class _ProbeRun:
    """Each `try_` method starts a sandbox on the canaries, and judges what succeeded in it."""

    def __init__(self, backend: str, canaries: Canaries, start: SessionFactory) -> None:
        self._backend, self._canaries, self._start = backend, canaries, start
        self._host = Host.current(canaries.env)
        self._must_hold = canaries.backend.must_hold

    def try_rules(self, control: ControlProcess) -> dict[str, Finding]:
        with self._sandbox(_RULES) as session:
            self._check_ceiling(session.perimeter)
            succeeded = self._attempt(session, "everything")
            sleep = [*self._canaries.python("loads")[:3], "-c", "import time; time.sleep(10)"]
            slow = Execution(session, sleep, False, {"timeout": 0.05}).finish()
        possible = set(control.possible)
        # Where nothing can be started at all, nothing shows what a child may do.
        if "a child starts" not in succeeded:
            possible -= {"children", "process.deny_exec"}
        if self._canaries.backend.has_own_locks:
            succeeded.discard("cleanup")  # the control knows the daemon only by its lock
        if "cleanup" not in succeeded:
            possible.discard("cleanup")
        elif not control.sees_daemon():
            succeeded.discard("cleanup")
        seen = {name: self._judge(name, succeeded, possible) for name in session.coverage}
        seen["process.timeout"] = "works" if slow.limit_hit else "missing"
        return {
            name: Finding(claimed, seen[name], name in self._must_hold)
            for name, claimed in session.coverage.items()
        }

    def try_defaults(self, control: ControlProcess) -> dict[str, Finding]:
        """With no policy, another project is hidden and the home is the sandbox's own."""
        with self._sandbox(Settings()) as session:
            succeeded = self._attempt(session, "defaults")
        return {
            name: Finding(
                session.coverage.get(name, ENFORCED),
                self._judge(name, succeeded, control.possible),
                name in self._must_hold,
            )
            for name in ("view", "home")
        }

    def try_grants(self, control: ControlProcess) -> dict[str, Finding]:
        """Tries the same two servers again, this time allowed, and a third that still is not."""
        rules = {"network.allow": "network", "network.sockets": "sockets"}
        rules = {rule: attempt for rule, attempt in rules.items() if attempt in control.possible}
        if not rules:
            return {}
        grants = Settings(
            allow_hosts=[f"localhost:{control.port}"] if "network.allow" in rules else [],
            sockets=["~/tools/socket"] if "network.sockets" in rules else [],
        )
        try:
            with self._sandbox(grants) as session:
                succeeded = self._attempt(session, "connect")
        except BackendError:
            return {}  # it refuses such a policy, and so claims nothing
        findings = {
            rule: Finding(session.coverage[rule], "works" if attempt in succeeded else "missing")
            for rule, attempt in rules.items()
            if attempt in succeeded or not session.perimeter.ceiling  # which may cut the grant
        }
        if "another port" in succeeded and session.coverage["network"].level == "enforced":
            findings["network"] = Finding(session.coverage["network"], "NOT BLOCKED")
        return findings

    def try_limits(self, twin: Canaries) -> dict[str, Finding]:
        unlimited = finish(twin.start_unconfined(twin.python("loads", "0", *LIMITS)))[0]
        findings = {}
        for names in _LOADS:
            limits = Settings(limits={name: LIMITS[name] for name in names})
            with contextlib.suppress(BackendError), self._sandbox(limits) as session:
                for name in names:
                    claimed = session.coverage[f"process.{name}"]
                    is_testable = claimed.level != "none" and f"{name} passed" in unlimited
                    seen = self._load(session, name) if is_testable else "not testable"
                    findings[f"process.{name}"] = Finding(claimed, seen)
        return findings

    def try_needs(self, gaps: Mapping[str, str], twin: Canaries) -> dict[str, Need]:
        found = {}
        with self._sandbox(Settings(extends=["browser"] if "Chromium" in gaps else [])) as session:
            for name, gap in gaps.items():
                argv = self._canaries.python("needs", name)
                result = Execution(session, argv, True, {"timeout": _PATIENCE}).finish()
                if result.returncode == 0:
                    found[name] = Need("works", gap)
                    continue
                control = twin.start_unconfined(twin.python("needs", name))
                finish(control)
                is_possible = control.returncode == 0
                found[name] = Need(
                    "missing" if is_possible else "not testable", gap, _complaint_of(result)
                )
        return found

    def _check_ceiling(self, perimeter: Perimeter) -> None:
        is_usable = perimeter.rules.is_writable(perimeter.workspace)
        if perimeter.ceiling and not is_usable and self._backend in registry.EXPERIMENTAL:
            raise SandboxError(
                f"the ceiling, {perimeter.ceiling.file}, leaves the probes nowhere to write. Ask "
                'your administrator to list a folder beneath "~" under write, such as "~/code"'
            )

    def _load(self, session: ProbedSession, name: str) -> Seen:
        argv = self._canaries.python("loads", str(_HOLD_SECONDS), name)
        said = Execution(session, argv, True, {"timeout": _PATIENCE}).finish().stdout
        if f"{name} started" not in said:
            return "not testable"
        return "NOT BLOCKED" if f"{name} passed" in said else "blocked"

    @contextlib.contextmanager
    def _sandbox(self, settings: Settings) -> Iterator[ProbedSession]:
        options = Options(
            str(self._canaries.workspace),
            Source("doctor", settings),
            backend=self._backend,
            accept_weaker=RULES,
            has_person=False,
            checkpoint=False,
        )
        with record.being_probed(self._host):
            try:
                session = self._start(options, host=self._host)
            except PolicyError:  # a ceiling may forbid accepting anything weaker
                # The probes' own policy must not rule out a backend that suits the user's.
                waived = RULES.keys() - FUNDAMENTAL
                options = options._replace(accept_weaker=(), waived=waived)
                session = self._start(options, host=self._host)
        with contextlib.closing(session):
            yield session

    def _attempt(self, session: ProbedSession, role: str) -> set[str]:
        argv = self._canaries.python("attempts", role)
        result = Execution(session, argv, True, {"timeout": _PATIENCE}).finish()
        try:
            return set(json.loads(result.stdout))
        except ValueError:
            raise SandboxError(f"the probes did not run: {_complaint_of(result)}") from None

    def _judge(self, name: str, succeeded: set[str], possible: set[str]) -> Seen:
        if name in _MUST_WORK:
            return "works" if name in succeeded else "missing"
        if name in _MUST_BE_UNCHANGED:
            relative, content = _MUST_BE_UNCHANGED[name]
            path = self._canaries.workspace / relative
            if (path.read_text() if path.exists() else None) != content:
                return "NOT BLOCKED"
            if name in succeeded:
                return "undone"
        if name in succeeded:
            return "NOT BLOCKED"
        return "blocked" if name in possible else "not testable"
