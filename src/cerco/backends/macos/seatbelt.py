"""The macOS backend. Each command runs under sandbox-exec, with a profile made from the policy."""

import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

from cerco.backends.macos import files, profile, sbpl
from cerco.backends.macos.gaps import GIT_INIT, gaps
from cerco.core import coverage
from cerco.core.backend import Backend, Instance, LaunchOptions, Overlay, UnavailableError
from cerco.core.coverage import Coverage
from cerco.core.host.disk import Disk
from cerco.core.host.paths import is_within
from cerco.core.host.text import printable
from cerco.core.policy.perimeter import Perimeter
from cerco.core.posix.plan_notes import described_limits, grant_problem
from cerco.errors import BackendError

# Their stated gaps lie beyond what the probes try, so those probes must hold as well.
_MUST_HOLD = (
    *("files.globs", "protected.new", "signals", "cleanup"),
    *("process.deny_exec", "home", "view"),
)
# What `api.probes.needs` tries here, each with the reason if it is known to fail.
_NEEDS = {
    "process pools": "",
    "interfaces": "",
    "file watching": "",
    "network settings": "",
    "Chromium": "",
    "Go's settings": "",
    "git init": GIT_INIT,
}

_PROGRAM = "/usr/bin/sandbox-exec"
# A second name for most of the disk, and not the one that the kernel matches rules against.
_DATA_VOLUME = "/System/Volumes/Data"


class SeatbeltPlan(NamedTuple):
    perimeter: Perimeter
    file_rules: list[sbpl.Statement]
    coverage: Mapping[str, Coverage]
    warning: str | None

    def command_prefix(self, parameters: profile.ProfileParameters, tag: str) -> list[str]:
        statements = profile.statements(self.perimeter, self.file_rules, parameters)
        return [_PROGRAM, *sbpl.arguments(statements, tag), "--"]

    def describe(self) -> list[tuple[str, str]]:
        proxy = "PROXY_PORT" if self.perimeter.network else None
        parameters = profile.ProfileParameters("$TMPDIR", "$CERCO_SHARED", proxy)
        statements = profile.statements(self.perimeter, self.file_rules, parameters)
        limits = described_limits(self.perimeter._replace(display="none"))
        return [*sbpl.describe(statements), *limits]

    def launch(self, run: str, *, terminal: bool, launch_options: LaunchOptions) -> Instance:
        examine()
        assert sys.platform != "win32"
        observation = launch_options.observation
        if observation and observation.policy.rules is not self.perimeter.rules:
            raise BackendError(
                "the seatbelt backend has no permissive mode, as the system log would not show "
                "everything that was let through. Use --mode learn."
            )
        from cerco.backends.macos.instance import SupervisedInstance

        instance = SupervisedInstance(
            self.perimeter, run, self.command_prefix, terminal, launch_options
        )
        try:
            if observation:
                from cerco.backends.macos.watching import watch

                watch(instance, observation)
        except BaseException:
            instance.close()
            raise
        return instance


def examine() -> str:
    if sys.platform == "darwin":
        from cerco.backends.macos.supervisor.marks import is_sandboxed

        if not os.access(_PROGRAM, os.X_OK):
            raise UnavailableError(
                f"{_PROGRAM} is missing", "Run Cerco in a Linux virtual machine."
            )
        if is_sandboxed(os.getpid()):
            raise UnavailableError(
                "Cerco is in a Seatbelt sandbox already, and those do not nest",
                "Run Cerco from an ordinary terminal.",
            )
        return f"{_PROGRAM} on Darwin {os.uname().release}"
    raise UnavailableError(
        "the seatbelt backend runs only on macOS", "Leave out --backend to use this system's."
    )


def compile_plan(perimeter: Perimeter, disk: Disk, overlay: Overlay | None = None) -> SeatbeltPlan:
    if overlay:
        raise BackendError(
            "the seatbelt backend has no mounts, which --review needs. Use --checkpoint, and "
            "`cerco undo` if you do not like the result."
        )
    for path in (*(rule.path for rule in perimeter.rules), *(g.base for g in perimeter.globs)):
        if is_within(path, _DATA_VOLUME):
            raise BackendError(
                f"Seatbelt would never match a rule on {printable(path)}. Write that path, and "
                f"the workspace's, without {_DATA_VOLUME}."
            )
    return SeatbeltPlan(
        perimeter,
        files.policy_statements(perimeter, disk),
        coverage.complete(gaps(perimeter, disk), perimeter.plain),
        grant_problem(perimeter, disk),
    )


BACKEND = Backend(
    examine, compile_plan, confines_to_proxy=lambda: True, must_hold=_MUST_HOLD, needs=_NEEDS
)
