"""One started sandbox, shared by the library and the command line."""

import contextlib
import os
import time
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from cerco.activity.denials import Denial
from cerco.backends import coverage, registry
from cerco.backends.protocol import Command, Extras, Instance, Plan, Request, UnavailableError
from cerco.errors import BackendError, SandboxError, UsageError
from cerco.host.disk import Disk
from cerco.host.folders import Host, make_own_folder
from cerco.host.text import did_you_mean, printable, quoted, say
from cerco.policy.loader.resolve import load_perimeter
from cerco.policy.loader.workspace import resolve_workspace
from cerco.policy.settings import Source

if TYPE_CHECKING:
    from cerco.sandbox.networking import Networking

MODES = ("enforce", "learn", "permissive")
TIMEOUT_STATUS = 124
# How long a killed command gets to be reported dead, before the whole sandbox is ended.
KILL_SECONDS = 5


class Options(NamedTuple):
    workspace: str = "."
    policy: Source | str | None = None
    flags: Source | None = None
    backend: str | None = None
    mode: str = "enforce"
    accept_weaker: Collection[str] = ()


def exit_status(number: int) -> int:
    """An "exited" event's number, as a shell would give it."""
    return number if number >= 0 else 128 - number


def finish_crashed_runs(host: Host) -> None:
    for denial in registry.recover(os.path.realpath(host.state_folder)):
        say(f"after a run that was cut short: {denial.describe(printable(denial.target))}")


class Session:
    def __init__(
        self, options: Options, *, terminal: bool = False, host: Host | None = None
    ) -> None:
        _check(options)
        host = host or Host.current()
        workspace = resolve_workspace(options.workspace, host, Disk())
        # These change the disk, so they come before the look at it that the plan rests on.
        finish_crashed_runs(host)
        make_own_folder(host.state_folder, "XDG_STATE_HOME")
        make_own_folder(host.private_cache(workspace), "XDG_CACHE_HOME")
        disk = Disk()
        self.perimeter = load_perimeter(workspace, options.policy, options.flags, host, disk)
        self.run_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
        self.warnings: list[str] = []
        self._networking: Networking | None = None
        self.backend, plan, self.instance = self._launch(options, host, disk, terminal)
        self.coverage = plan.coverage
        if warning := plan.warning:
            self.warnings.append(printable(warning))
        self._env = {
            os.fsencode(key): os.fsencode(value) for key, value in self.instance.env.items()
        }
        self._owner = os.getpid()

    def _launch(
        self, options: Options, host: Host, disk: Disk, terminal: bool
    ) -> tuple[str, Plan, Instance]:
        problems: list[str] = []
        for name in [options.backend] if options.backend else registry.NAMES:
            plan = registry.backend_named(name).compile_plan(self.perimeter, disk)
            try:
                coverage.require(name, plan.coverage, options.accept_weaker)
                instance = self._start(plan, host, terminal)
            except UnavailableError as error:
                problems.append(error.problem)
                continue
            except BackendError as error:
                raise BackendError(", and ".join([*problems, str(error)])) from None
            if problems:
                self.warnings.append(
                    f"{problems[0]}, so this uses the weaker {name} backend; see `cerco doctor`"
                )
            return name, plan, instance
        raise BackendError(
            f"nothing was run: {', and '.join(dict.fromkeys(problems))}. "
            "Run `cerco doctor` for the fix."
        )

    def _start(self, plan: Plan, host: Host, terminal: bool) -> Instance:
        if self.perimeter.network is None:
            return plan.launch(self.run_id, terminal=terminal, extras=Extras())
        from cerco.sandbox.networking import Networking

        with contextlib.ExitStack() as undo:
            networking = Networking(self.perimeter.network, host.environ, plan)
            undo.callback(networking.close)
            instance = plan.launch(self.run_id, terminal=terminal, extras=networking.extras)
            undo.callback(instance.close)
            for name, value in networking.attach(instance).items():
                is_list = name == "JAVA_TOOL_OPTIONS" and name in instance.env
                instance.env[name] = f"{instance.env[name]} {value}" if is_list else value
            undo.pop_all()
        self._networking = networking
        return instance

    def spawn(
        self,
        argv: Sequence[bytes],
        stdio: Sequence[int | None],
        *,
        cwd: str | None = None,
        env: Mapping[bytes, bytes | None] | None = None,
        foreground: bool = False,
        wants_pid: bool = False,
    ) -> Command:
        """`env` is laid over the policy's; None removes a variable."""
        if os.getpid() != self._owner:
            # The parent's guard would take this command's changes for the host's, and keep them.
            raise SandboxError("this sandbox belongs to the parent process. Start a new one.")
        workspace = self.perimeter.workspace
        folder = os.fsencode(os.path.join(workspace, cwd) if cwd else workspace)
        variables = {**self._env, b"PWD": os.path.normpath(folder)}
        for name, value in (env or {}).items():
            if value is None:
                variables.pop(name, None)
            else:
                variables[name] = value
        request = Request(argv, variables, folder, stdio, foreground, wants_pid)
        try:
            if networking := self._networking:
                return networking.observe(lambda: self.instance.spawn(request))
            return self.instance.spawn(request)
        except OSError as error:
            raise SandboxError(f"cannot start the command: {error.strerror}.") from None

    def close(self) -> Sequence[Denial]:
        # A forked child must not end its parent's sandbox on the way out.
        if os.getpid() != self._owner:
            return ()
        denials = self.instance.close()
        return [*denials, *self._networking.close()] if self._networking else denials


def _check(options: Options) -> None:
    if options.mode not in MODES:
        hint = did_you_mean(str(options.mode), list(MODES))
        raise UsageError(f"there is no mode {quoted(str(options.mode))}. {hint}")
    if options.mode != "enforce":
        raise UsageError(
            f"the {options.mode} mode is not supported by this version of Cerco. Use enforce."
        )
    coverage.check_names(options.accept_weaker)
