"""What turns a request into a confined process: one class for each kind of token."""

from collections.abc import Sequence
from typing import Protocol

from cerco.backends.windows.win32 import containers, processes, tokens
from cerco.backends.windows.win32.calls import THIS_PROCESS, close
from cerco.backends.windows.win32.desktops import HiddenDesktop
from cerco.backends.windows.win32.processes import ProcessSpec, StartedProcess


class ProcessStarter(Protocol):
    process: int  # The handles in a `ProcessSpec` must belong to this process, which closes them.

    def start(self, spec: ProcessSpec) -> StartedProcess: ...

    def close(self) -> None: ...


class _Local:
    process = THIS_PROCESS
    _desktop: HiddenDesktop | None = None
    _token: int | None = None
    _container: object = None

    def start(self, spec: ProcessSpec) -> StartedProcess:
        try:
            desktop = self._desktop.name if self._desktop else None
            return processes.create(spec, desktop, self._token, self._container)
        finally:
            for handle in (*spec.stdio, *spec.jobs):
                close(handle)

    def close(self) -> None:
        if self._token:
            close(self._token)
        if self._desktop:
            self._desktop.close()


class RestrictedStarter(_Local):
    """Only the runner uses this, as commands share the console of the process that starts them."""

    def __init__(
        self, sids: Sequence[str], owners: Sequence[str], *, own_desktop: bool, keeps_logon: bool
    ) -> None:
        """`owners` must include one of `sids`, or a command could not write to its own pipes."""
        self._token = tokens.write_restricted(sids, owners, keeps_logon=keeps_logon)
        self._desktop = HiddenDesktop(owners) if own_desktop else None


class AppContainerStarter(_Local):
    def __init__(self, name: str, sids: Sequence[str], *, own_desktop: bool) -> None:
        sid = containers.sid_of(name)
        self._container = containers.capabilities(sid, sids)
        self._desktop = (
            HiddenDesktop([tokens.user_sid(), sid], is_low=True) if own_desktop else None
        )
