"""What a policy comes to on Windows: access entries, a token, a job and a desktop."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from cerco.backends.windows import firewall
from cerco.backends.windows.entries import ACCOUNT, AccessEntry
from cerco.backends.windows.win32 import constants as c
from cerco.core.coverage import Coverage
from cerco.core.policy.limits import shown_limit
from cerco.core.policy.perimeter import Perimeter

Kind = Literal["windows-token", "windows-account", "appcontainer"]

JOB_LIMITS = ("memory", "processes", "cpu")
_TOKENS = {
    "windows-token": "yours, write-restricted to {} SIDs, your logon SID and Everyone",
    "windows-account": "the dedicated account's, write-restricted to {} SIDs and Everyone",
    "appcontainer": "an AppContainer's, with {} capabilities and none for the network",
}
_SYSTEM_SETTINGS = (
    c.JOB_OBJECT_UILIMIT_SYSTEMPARAMETERS
    | c.JOB_OBJECT_UILIMIT_DISPLAYSETTINGS
    | c.JOB_OBJECT_UILIMIT_EXITWINDOWS
)


class WindowsLayout(NamedTuple):
    """All of a `WindowsPlan` but its `launch`, so that the code which launches can import it."""

    kind: Kind
    perimeter: Perimeter
    entries: Sequence[AccessEntry]
    coverage: Mapping[str, Coverage]
    warning: str | None

    @property
    def sids(self) -> list[str]:
        """What the token carries. Entries left by other policies name other SIDs."""
        return list(dict.fromkeys(each.sid for each in self.entries if each.sid != ACCOUNT))

    @property
    def has_own_desktop(self) -> bool:
        return self.perimeter.display != "host" or self.kind == "windows-account"

    @property
    def ui_limits(self) -> int:
        """The account needs none, in a window station of its own, and its jobs must nest."""
        if self.kind == "windows-account":
            return 0
        return c.JOB_OBJECT_UILIMIT_ALL if self.has_own_desktop else _SYSTEM_SETTINGS

    def describe(self) -> list[tuple[str, str]]:
        steps = [each.describe() for each in self.entries]
        steps.append(("allow write", "a private %TEMP% and cache"))
        steps.append(("token", _TOKENS[self.kind].format(len(self.sids))))
        steps.append(("job", "ends every process when Cerco ends; none may leave it"))
        limits = self.perimeter.limits
        steps += [
            ("limit", f"{name} to {shown_limit(name, limits[name])}")
            for name in JOB_LIMITS
            if name in limits
        ]
        if self.kind == "windows-account":
            steps.append(("desktop", "its own, with its own clipboard"))
            steps.append(("allow (account)", "naming events and shared memory, until you sign out"))
            return steps + [each.describe() for each in firewall.FILTERS]
        desktop = "its own, with no clipboard" if self.has_own_desktop else "yours"
        return [*steps, ("desktop", desktop)]
