"""`cerco setup` on Linux: from whatever the machine lacks to a proved bubblewrap backend."""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence

from cerco.api.probes.runner import probe
from cerco.api.session import Session
from cerco.cli import printing
from cerco.core.backend import UnavailableError
from cerco.core.host.folders import Host
from cerco.core.host.paths import is_within
from cerco.core.host.runtime import SYSTEM_FOLDERS
from cerco.core.linux import bwrap_program, remedies
from cerco.core.linux.remedies import Remedy, RootCommand
from cerco.errors import BackendError, UsageError


def execute(arguments: argparse.Namespace) -> int:
    if arguments.accept_weaker:
        raise UsageError("an acceptance is recorded only on Windows. Give the flag to each run.")
    if Host.current().is_sandboxed:
        raise UsageError("this is a Cerco sandbox. Run `cerco setup` outside it.")
    if arguments.remove:
        return _remove(is_agreed=arguments.yes)
    # One remedy may uncover the next: on Ubuntu, AppArmor refuses the package just installed.
    tried: list[Remedy] = []
    while obstacle := _obstacle():
        problem, remedy = obstacle
        if remedy in tried:
            raise BackendError(
                f"those commands ran, but {problem}. Run `cerco doctor` to see what works here."
            )
        if not remedy.steps:
            printing.line(f"{problem}.")
            for line in remedy.explanation.split("\n"):
                printing.line(line)
            return 1
        printing.line(f"{problem}. {remedy.explanation}")
        if not _offer(remedy.steps, is_agreed=arguments.yes):
            return 1
        tried.append(remedy)
    findings = probe("bubblewrap", Session)
    if failed := [name for name, each in findings.items() if each.contradicts_claim]:
        raise BackendError(
            f"bubblewrap starts, but failed the probe of {', '.join(failed)}. Do not rely on it; "
            "`cerco doctor --all` shows every probe."
        )
    printing.line("The bubblewrap backend has passed its probes, and `cerco run` uses it.")
    if not tried:
        printing.line("There was nothing to set up.")
    return 0


def _remove(*, is_agreed: bool) -> int:
    if not (steps := remedies.commands_to_undo()):
        printing.line("There is nothing to remove.")
        return 0
    printing.line("These take back the settings that `cerco setup` made. The package stays.")
    return 0 if _offer(steps, is_agreed=is_agreed) else 1


def _obstacle() -> tuple[str, Remedy] | None:
    try:
        program = bwrap_program.find_bubblewrap()
    except UnavailableError as error:
        if os.environ.get("CERCO_BWRAP"):
            raise
        return error.problem, remedies.install_remedy(_search_path())
    try:
        bwrap_program.check_namespaces(program)
    except UnavailableError as error:
        return error.problem, remedies.namespace_remedy(program)
    return None


def _search_path() -> str:
    """Returns PATH without the project's folders, where an agent could leave a `sudo`."""
    project = os.path.realpath(".")
    return os.pathsep.join(
        folder
        for folder in os.get_exec_path()
        if folder.startswith("/")
        and (
            project == "/"
            or folder in SYSTEM_FOLDERS
            or not any(is_within(each, project) for each in (folder, os.path.realpath(folder)))
        )
    )


def _offer(steps: Sequence[RootCommand], *, is_agreed: bool) -> bool:
    """Shows the commands, and runs them if the person agrees. Returns whether they ran."""
    path, sudo = _search_path(), ""
    is_root = sys.platform != "win32" and os.geteuid() == 0
    if not is_root:
        sudo = shutil.which("sudo", path=path) or shutil.which("doas", path=path) or ""
    for step in steps:
        printing.line(f"  {step.shown(sudo)}")
    if not (is_root or sudo):
        printing.line("There is no sudo here. Have root run them, then run `cerco setup` again.")
        return False
    if not (is_agreed or _asks()):
        return False
    for step in steps:
        _run(step, sudo, path)
    return True


def _asks() -> bool:
    if not sys.stdin or not sys.stdin.isatty():
        printing.line("Nothing was run. To run them, use a terminal or pass --yes.")
        return False
    print("Run them as root? [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() in ("y", "yes"):
        return True
    printing.line("Nothing was run.")
    return False


def _run(step: RootCommand, sudo: str, path: str) -> None:
    sys.stdout.flush()
    try:
        status = subprocess.run(
            [sudo, *step.argv] if sudo else step.argv,
            input="".join(f"{line}\n" for line in step.lines).encode() or None,
            stdout=subprocess.DEVNULL if step.lines else None,  # `tee` would repeat them
            env={**os.environ, "PATH": path},
            cwd="/",
        ).returncode
        problem = f"ended with status {status}" if status else ""
    except OSError as error:
        problem = f"did not start ({error.strerror})"
    if problem:
        raise BackendError(
            f"`{step.shown(sudo)}` {problem}, so nothing after it was run. Mend that, and run the "
            "same `cerco setup` again."
        )
