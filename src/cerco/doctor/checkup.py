"""Everything that `cerco doctor` finds out."""

import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from cerco.backends.protocol import UnavailableError
from cerco.backends.registry import NAMES, backend_named
from cerco.doctor.probes import Finding, probe
from cerco.errors import CercoError, UsageError
from cerco.host import runtime
from cerco.host.disk import Disk
from cerco.host.folders import Host
from cerco.policy.loader.resolve import load_perimeter
from cerco.policy.loader.workspace import resolve_workspace


class BackendHealth(NamedTuple):
    name: str
    detail: str  # what was found, or what is wrong
    fix: str | None
    findings: dict[str, Finding]  # empty if it cannot run

    @property
    def is_sound(self) -> bool:
        return not any(finding.contradicts_claim for finding in self.findings.values())


def examine_backends() -> Iterator[BackendHealth]:
    for name in NAMES:
        try:
            yield BackendHealth(name, backend_named(name).examine(), None, probe(name))
        except UnavailableError as error:
            yield BackendHealth(name, error.problem, error.fix, {})
        except CercoError as error:
            yield BackendHealth(name, str(error), None, {})


def workspace_warnings(named: str, policy: str | None) -> list[str]:
    host, disk = Host.current(), Disk()
    try:
        workspace = resolve_workspace(named, host, disk)
        perimeter = load_perimeter(workspace, policy, None, host, disk)
    except UsageError:
        if named == ".":
            return []  # the home folder, say: there is no policy to judge here
        raise
    except CercoError as error:
        return [f"No command will run here: {error}"]
    own = [sys.prefix, runtime.interpreter(), os.path.dirname(runtime.PACKAGE_FOLDER), *sys.path]
    for path in (sys.argv[0], *own):
        real, links = disk.resolve(os.path.abspath(path))
        if path and any(map(perimeter.rules.is_writable, (real, *links))):
            return [
                f"Cerco's own environment lies in a writable path ({os.path.abspath(path)}). An "
                "agent could leave code there that the next `cerco` runs unconfined. Install "
                "Cerco outside the workspace, with `pipx install` or `uv tool install`."
            ]
    return []
