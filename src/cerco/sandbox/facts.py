"""What is told about a sandbox after a command, as plain data that another process can be sent."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cerco.host import fs
from cerco.host.paths import abbreviate, is_within


class Facts(NamedTuple):
    run: str
    backend: str
    mode: str
    coverage: Mapping[str, Sequence[str]]
    observed: Sequence[str]
    workspace: str
    home: str
    limits: Mapping[str, float]  # with "timeout"
    ceilings_limits: Mapping[str, float]
    policy_file: str | None  # what --policy named
    flags: Mapping[str, Any]  # as settings

    def short(self, path: str) -> str:
        return abbreviate(path, self.workspace, self.home)

    def start_folder(self) -> str:
        """The current folder, if it is in the workspace."""
        try:
            here = fs.getcwd()
        except OSError:
            return self.workspace
        return here if is_within(here, self.workspace) else self.workspace
