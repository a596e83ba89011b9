"""Why a machine lacks bubblewrap, namespaces or Landlock, and the commands that mend it.

`cerco doctor` prints these commands, and `cerco setup` offers to run them.
"""

import os
import re
import shlex
import shutil

from cerco.core.host.folders import INSIDE_VARIABLE
from cerco.core.host.light_typing import NamedTuple

# Where the machine's settings are looked for.
ROOT = "/"

_PROFILE = "/etc/apparmor.d/cerco-bwrap"
_SWITCHES = {"kernel.unprivileged_userns_clone": "1", "user.max_user_namespaces": "15000"}
_INSTALLS = (
    # A new machine's lists of packages may be empty.
    ("apt-get update", "apt-get install -y bubblewrap"),
    ("dnf install -y bubblewrap",),
    ("yum install -y bubblewrap",),
    ("zypper --non-interactive install bubblewrap",),
    ("pacman -S --needed --noconfirm bubblewrap",),
    ("apk add bubblewrap",),
    ("xbps-install -y bubblewrap",),
)
LANDLOCK_REMEDY = (
    "Landlock needs Linux 5.13 or newer, with `landlock` in /sys/kernel/security/lsm. If it is "
    "missing there, add it to the `lsm=` kernel parameter and reboot."
)


class RootCommand(NamedTuple):
    """A command for root to run."""

    argv: tuple[str, ...]
    lines: tuple[str, ...] = ()  # its input

    def shown(self, sudo: str = "sudo") -> str:
        """As one would type it. `sudo` is empty for root."""
        command = shlex.join([sudo, *self.argv] if sudo else self.argv)
        return f"printf '%s\\n' {shlex.join(self.lines)} | {command}" if self.lines else command


class Remedy(NamedTuple):
    explanation: str
    steps: tuple[RootCommand, ...] = ()  # none if no command on this machine would help

    def __str__(self) -> str:
        commands = [step.shown() for step in self.steps]
        offer = ["`cerco setup` runs these for you."] if commands else []
        return "\n".join([self.explanation, *commands, *offer])


def install_remedy(search_path: str) -> Remedy:
    for commands in _INSTALLS:
        steps = tuple(RootCommand(tuple(command.split())) for command in commands)
        if shutil.which(steps[0].argv[0], path=search_path):
            return Remedy("Install your distribution's package:", steps)
    return Remedy("Install your distribution's package, which is usually named bubblewrap.")


def namespace_remedy(program: str) -> Remedy:
    if os.environ.get(INSIDE_VARIABLE):
        return Remedy(
            "This is already a Cerco sandbox, in which only the landlock backend can nest."
        )
    # A container shows its host's settings, and cannot change them.
    if not (_exists("/.dockerenv") or _exists("/run/.containerenv")):
        if _setting("kernel.apparmor_restrict_unprivileged_userns") == "1":
            return _profile_for(program)
        for name, value in _SWITCHES.items():
            if _setting(name) == "0":
                file = _file_for(name)
                return Remedy(
                    "User namespaces are switched off. Switch them on, for every user:",
                    (
                        RootCommand(("tee", file), (f"{name} = {value}",)),
                        RootCommand(("sysctl", "-p", file)),
                    ),
                )
    return Remedy(
        "A container's defaults usually cause this. Keep to the landlock backend, or start the "
        "container with:\n--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
        "--security-opt systempaths=unconfined"
    )


def commands_to_undo() -> tuple[RootCommand, ...]:
    """Takes back the settings that the remedies have written. The package stays."""
    steps = []
    if _exists(_PROFILE):
        steps += [RootCommand(("apparmor_parser", "-R", _PROFILE)), RootCommand(("rm", _PROFILE))]
    for name in _SWITCHES:
        if _exists(file := _file_for(name)):
            steps += [RootCommand(("sysctl", "-w", f"{name}=0")), RootCommand(("rm", file))]
    return tuple(steps)


def _profile_for(program: str) -> Remedy:
    cause = "AppArmor keeps user namespaces from programs without a profile."
    if not re.fullmatch(r"[\w/.+-]+", program, re.ASCII):  # AppArmor would take it for a pattern
        return Remedy(f"{cause} Use your distribution's bubblewrap, and run `cerco setup`.")
    lines = ("abi <abi/4.0>,", f"profile cerco-bwrap {program} flags=(unconfined) {{ userns, }}")
    return Remedy(
        f"{cause} Give bubblewrap one, with which any user can make them through it:",
        (RootCommand(("tee", _PROFILE), lines), RootCommand(("apparmor_parser", "-r", _PROFILE))),
    )


def _file_for(setting: str) -> str:
    return f"/etc/sysctl.d/60-cerco-{setting.partition('.')[2]}.conf"


def _exists(path: str) -> bool:
    return os.path.exists(os.path.join(ROOT, path[1:]))


def _setting(name: str) -> str:
    try:
        with open(os.path.join(ROOT, "proc/sys", *name.split("."))) as file:
            return file.read().strip()
    except OSError:
        return ""
