"""From a perimeter to a whole Seatbelt profile. Everything that is not named here is denied.

The services and sysctls that are opened come from the profiles of Codex and srt, and from their
users' reports. Cerco closes some services that they open; docs/backends.md gives the reasons.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cerco.backends.macos import files
from cerco.backends.macos.sbpl import SbplFilter, Statement, allow, constants, deny
from cerco.core.policy.perimeter import Perimeter

_SERVICES = (
    # Account look-ups, and the names of the user's own temporary folders.
    "com.apple.system.opendirectoryd.libinfo com.apple.system.opendirectoryd.membership "
    "com.apple.bsd.dirhelper "
    # File watching. Without it, Node's `fs.watch` fails with EMFILE.
    "com.apple.FSEvents "
    # The network's settings, which only root may change. Programs built with older versions of
    # Rust's reqwest, such as uv and pixi, crash if they cannot ask for the system's proxy.
    "com.apple.SystemConfiguration.configd"
)
# Those that a policy may name in network.services.
_NAMED_SERVICES = {"trustd": "com.apple.trustd com.apple.trustd.agent"}
# Not kern.procargs2, which holds another process's environment.
_SYSCTLS = """
    kern.argmax kern.bootargs kern.boottime kern.clockrate kern.hostname kern.iossupportversion
    kern.maxfiles kern.maxfilesperproc kern.maxproc kern.maxprocperuid kern.ngroups
    kern.secure_kernel kern.usrstack64 kern.version kern.ipc.somaxconn vm.loadavg
    kern.willshutdown security.mac.lockdown_mode_state
"""
# Python's process pools read kern.sysv, and `getifaddrs` reads net.routetable.
_SYSCTL_FAMILIES = """
    hw. machdep. kern.os kern.tcsm_ kern.proc.pid. kern.proc.pgrp. kern.sysv. net.routetable.
    sysctl.
"""
# The name under which Chromium waits for its own children. It ends with the browser's process id,
# which a profile cannot know; a browser of the host's answers only the children that it started.
_CHROMIUM_PORTS = [
    SbplFilter(rf'(global-name-regex #"^{bundle}\.MachPortRendezvousServer\.[0-9]+$")')
    for bundle in (
        r"org\.chromium\.Chromium",
        r"com\.google\.Chrome",
        r"com\.google\.chrome\.for\.testing",
    )
]
_SAME_SANDBOX = (SbplFilter("(target self)"), SbplFilter("(target same-sandbox)"))

_BASE = (
    Statement("deny", "default"),
    # Some of these are allowed in spite of the default, and the last two start programs outside.
    Statement("deny", "process-info* nvram* mach-priv* file-ioctl appleevent-send lsopen"),
    # A service in an app's bundle is started by launchd, and so outside.
    *deny("mach-lookup", [SbplFilter('(xpc-service-name-prefix "")')]),
    # F_MAKECOMPRESSED and F_TRANSFEREXTENTS change a file through a read-only descriptor.
    *deny("system-fcntl", [SbplFilter("(fcntl-command 80 110)")]),
    Statement("allow", "process-fork pseudo-tty ipc-posix-sem"),
    *allow("signal process-info*", _SAME_SANDBOX),
    *allow("sysctl-read", constants("sysctl-name", _SYSCTLS)),
    *allow("sysctl-read", constants("sysctl-name-prefix", _SYSCTL_FAMILIES)),
    # Java passes a query's argument as a write, and V8 sets a flag on its own threads.
    *allow("sysctl-write", constants("sysctl-name", "kern.grade_cputype kern.tcsm_enable")),
    # SQLite guards its files against stray writes.
    *allow("system-mac-syscall", constants("mac-policy-name", "vnguard")),
    # OpenMP gives up without its registration.
    *allow("ipc-posix-shm*", constants("ipc-posix-name-prefix", "/__KMP_REGISTERED_LIB_")),
    *allow("mach-lookup", constants("global-name", _SERVICES)),
    *allow("system-socket", [SbplFilter("(socket-domain AF_UNIX)")]),
)
_BROWSER = (
    *allow("mach-register mach-lookup", _CHROMIUM_PORTS),
    # It exits if it cannot ask to be told of sleep. This client can also put the Mac to sleep.
    *allow("iokit-open", constants("iokit-registry-entry-class", "RootDomainUserClient")),
    # Text cannot be drawn without the font server.
    *allow("mach-lookup", constants("global-name", "com.apple.fonts com.apple.FontObjectsServer")),
)


class ProfileParameters(NamedTuple):
    """What is known only once a sandbox, and a command in it, are starting."""

    tmpdir: str
    shared: str
    proxy_port: int | str | None = None
    terminal: str | None = None
    marks: Sequence[str] = ()  # services that nobody offers, by which its processes are told apart


def statements(
    perimeter: Perimeter, file_rules: Sequence[Statement], parameters: ProfileParameters
) -> list[Statement]:
    homes = perimeter.private_folders(has_mounts=False).values()
    writable = [parameters.tmpdir, perimeter.private_cache, *homes]
    named = " ".join(_NAMED_SERVICES[name] for name in perimeter.services)
    return [
        *_BASE,
        *allow("mach-lookup", constants("global-name", named)),
        *allow("mach-lookup", (SbplFilter("(global-name {})", mark) for mark in parameters.marks)),
        *(_BROWSER if "browser" in perimeter.presets else ()),
        *_network(perimeter, parameters),
        *file_rules,
        *files.own_statements(writable, parameters.shared, parameters.terminal),
    ]


def _network(perimeter: Perimeter, parameters: ProfileParameters) -> list[Statement]:
    """Seatbelt knows no address but "localhost", so every name is left to the proxy."""
    network = perimeter.network
    published = network.publish if network else ()
    reached = [parameters.proxy_port, *published, *(network.loopback_ports() if network else ())]
    return [
        *allow(
            "network-outbound",
            [
                *(SbplFilter("(remote tcp {})", f"localhost:{port}") for port in reached if port),
                SbplFilter("(remote unix-socket (subpath {}))", parameters.tmpdir),
                *(
                    SbplFilter("(remote unix-socket (path-literal {}))", s.path)
                    for s in perimeter.sockets
                ),
            ],
        ),
        *allow(
            "network-bind network-inbound",
            [
                *(SbplFilter("(local tcp {})", f"localhost:{port}") for port in published),
                SbplFilter("(local unix-socket (subpath {}))", parameters.tmpdir),
            ],
        ),
    ]
