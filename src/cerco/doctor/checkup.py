"""Everything that `cerco doctor` finds out."""

import os
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cerco.api import first_use_proof
from cerco.api.probes.findings import Finding, Need, failures_by_rule
from cerco.api.probes.runner import probe
from cerco.api.session import Session
from cerco.backends.registry import EXPERIMENTAL, backend_named, native_to
from cerco.core.backend import UnavailableError
from cerco.core.host import runtime
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.loader.workspace import resolve_workspace
from cerco.errors import CercoError, UsageError


class BackendHealth(NamedTuple):
    name: str
    detail: str  # what was found, or what is wrong
    fix: str | None
    findings: Mapping[str, Finding]  # empty if it cannot run
    is_broken: bool = False  # it is there but fails, so `cerco run` tries no other in its place
    needs: Mapping[str, Need] = {}

    @property
    def is_experimental(self) -> bool:
        return self.name in EXPERIMENTAL

    @property
    def failures(self) -> list[str]:
        """The rules whose probes failed. An experimental backend must also prove its promises."""
        if self.is_experimental and self.findings:
            return list(failures_by_rule(self.findings))
        return [name for name, finding in self.findings.items() if finding.contradicts_claim]

    @property
    def is_sound(self) -> bool:
        return not self.failures

    @property
    def will_run(self) -> bool:
        return bool(self.findings) and (self.is_sound or not self.is_experimental)


def examine_backends() -> Iterator[BackendHealth]:
    for name in native_to(sys.platform):
        try:
            detail = backend_named(name).examine()
            findings = (
                first_use_proof.prove(name, Host.current(), Session)
                if name in EXPERIMENTAL
                else probe(name, Session)
            )
            health = BackendHealth(name, detail, None, findings)
            yield (
                health._replace(needs=first_use_proof.needs_of(name, Session))
                if health.will_run
                else health
            )
        except UnavailableError as error:
            yield BackendHealth(name, error.problem, error.fix, {})
        except CercoError as error:
            yield BackendHealth(name, str(error), None, {}, is_broken=True)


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
