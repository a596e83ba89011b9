"""Resolving what a sandbox may use of the desktop: [ui], and the named services of macOS.

The host's display is granted as the sockets and variables that reach it.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.text import quoted
from cerco.core.policy.ceiling import cut_warning
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.settings import DISPLAYS, Settings, Source

if TYPE_CHECKING:
    from cerco.core.policy.loader.ceiling import CeilingFile

HOST_EXPOSURE = (
    "programs can see your windows, read your clipboard and keys, and type into any window, "
    "including a terminal outside the sandbox"
)
_FIRST_X_PORT = 6000


class Display(NamedTuple):
    kind: str
    grants: list[Source]
    warnings: list[str]


def choose_display(
    sources: Sequence[Source], ceiling: CeilingFile | None, host: Host, disk: Disk
) -> Display:
    source = next(each for each in reversed(sources) if each.settings.display)
    kind, warnings = source.settings.display or "none", []
    if ceiling and "ui" in ceiling.named:
        most = ceiling.source.settings.display or "none"
        if DISPLAYS.index(kind) > DISPLAYS.index(most):
            grant = f'ui.display "{kind}" ({source.label})'
            warnings.append(cut_warning(grant, ceiling.source.label, f'it is "{most}"'))
            kind = most
    if kind != "host":
        return Display(kind, [], warnings)
    label = f'display = "host" in {source.label}'
    if sys.platform != "linux":  # no socket or variable leads there, so the backend grants it
        return Display(kind, [], [f"{label}: {HOST_EXPOSURE}"])
    settings = _host_settings(host, disk)
    if not settings.env_set:
        problem = "neither DISPLAY nor WAYLAND_DISPLAY leads to a display on this machine"
        return Display("none", [], [f'ui.display "host" grants nothing: {problem}'])
    return Display(kind, [Source(label, settings)], [f"{label}: {HOST_EXPOSURE}"])


def with_terminal(
    perimeter: Perimeter, sources: Sequence[Source], ceiling: CeilingFile | None
) -> Perimeter:
    wanted = {name: source.label for source in sources for name in source.settings.terminal}
    kept, warnings = set(wanted), list(perimeter.warnings)
    if ceiling and "ui" in ceiling.named and "all" not in ceiling.source.settings.terminal:
        most = set(ceiling.source.settings.terminal)
        kept = most if "all" in wanted else kept & most
        for name in sorted(wanted.keys() - kept):
            grant = f'ui.terminal "{name}" ({wanted[name]})'
            warnings.append(cut_warning(grant, ceiling.source.label, "it is left out"))
    return perimeter._replace(terminal=tuple(sorted(kept)), warnings=tuple(warnings))


def _host_settings(host: Host, disk: Disk) -> Settings:
    """Grants X11 and Wayland, but not D-Bus, through which a program can start one unconfined."""
    environ = host.environ
    sockets, hosts, read, env = [], [], [], {}

    def kind_of(path: str) -> str:
        return disk.entry(disk.resolve(path).path).kind if path.startswith("/") else "missing"

    machine, _, screen = environ.get("DISPLAY", "").rpartition(":")
    number = screen.partition(".")[0]
    if number.isdecimal() and len(number) < 5:
        path = f"/tmp/.X11-unix/X{int(number)}"
        if machine in ("", "unix") and kind_of(path) == "special":
            sockets.append(path)
        elif machine == "localhost":  # forwarded by ssh
            hosts.append(f"localhost:{_FIRST_X_PORT + int(number)}")
    if sockets or hosts:
        env["DISPLAY"] = environ["DISPLAY"]
        cookies = environ.get("XAUTHORITY") or f"{host.folders.home}/.Xauthority"
        if kind_of(cookies) == "file":
            read.append(cookies)
            env["XAUTHORITY"] = cookies
    if name := environ.get("WAYLAND_DISPLAY"):
        path = name if name.startswith("/") else f"{environ.get('XDG_RUNTIME_DIR', '.')}/{name}"
        if kind_of(path) == "special":
            sockets.append(path)
            env["WAYLAND_DISPLAY"] = path
    return Settings(read=read, sockets=sockets, allow_hosts=hosts, env_set=env)


def with_services(
    perimeter: Perimeter, sources: Sequence[Source], ceiling: CeilingFile | None
) -> Perimeter:
    wanted = {name: source.label for source in sources for name in source.settings.services}
    kept, warnings = [], list(perimeter.warnings)
    for name, label in wanted.items():
        if ceiling and "network" in ceiling.named and name not in ceiling.source.settings.services:
            grant = f"network.services {quoted(name)} ({label})"
            warnings.append(cut_warning(grant, ceiling.source.label, "it is left out"))
        else:
            kept.append(name)
    return perimeter._replace(services=tuple(kept), warnings=tuple(warnings))
