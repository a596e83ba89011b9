"""The details of a sandbox that are reported after a command, as plain data for another process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from cerco.core.host.disk import working_folder
from cerco.core.host.light_typing import Any, NamedTuple
from cerco.core.host.paths import abbreviate, is_within

_LIMIT_TEXTS = {
    "memory": "the sandbox, with the files in its /tmp, reached its {default}memory limit{of}",
    "processes": "the sandbox reached its {default}limit{of} processes and threads",
    "file_size": "a file reached the size limit{of}",
    "tmp_size": "the sandbox's /tmp, /var/tmp or /dev/shm reached its size limit{of}",
    "disk_reserve": "the sandbox was filling a disk, and reached the {default}reserve{of}",
}


class SandboxFacts(NamedTuple):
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
    terminal_grants: Sequence[str] = ()
    folder: str = ""  # where commands start, as they name it, if that is not the workspace

    def short(self, path: str) -> str:
        return abbreviate(path, self.workspace, self.home)

    def about_limit(self, name: str | None) -> str | None:
        """Says which limit was reached, and how to allow more."""
        if name is None:
            return None
        from cerco.core.policy.limits import defaults, shown_limit

        value, is_default = self.limits.get(name), name not in self.limits
        if name == "timeout":
            if value is None:
                return None  # it was the caller's own
            what, advice = f"the command was ended after {value:g} s", "--timeout"
        else:
            value = defaults().get(name) if is_default else value
            # A small disk has a smaller default reserve. Under WSL, only the guest has the figures.
            up_to = "up to " if is_default and name == "disk_reserve" else ""
            figure = "" if value is None else f" of {up_to}{shown_limit(name, value)}"
            what = _LIMIT_TEXTS[name].format(of=figure, default="default " if is_default else "")
            advice = f"raise {name} under [process]"
            if name == "disk_reserve":
                advice = f"free some space, or lower {name} under [process]"
        is_ceilings = not is_default and self.ceilings_limits.get(name) == value
        return f"{what}. " + (
            "That is the ceiling's limit." if is_ceilings else f"To allow more: {advice}"
        )

    def start_folder(self) -> str:
        """A command starts in the current folder, if that is in the workspace."""
        if self.folder:
            return self.folder
        try:
            here = working_folder()
        except OSError:
            return self.workspace
        return here if is_within(here, self.workspace) else self.workspace
