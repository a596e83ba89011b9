"""Every key of MXC's schemas from 0.6 to 1.0, and what an import does with it."""

from cerco.core.policy.rules import Level
from cerco.interchange.keys import NOT_A_RULE, PORT, STRINGS, ForeignKey, ForeignKeys

# The stricter comes later, and wins on the same path.
FILE_LISTS: dict[Level, str] = {
    "write": "readwritePaths",
    "read": "readonlyPaths",
    "deny": "deniedPaths",
}

_ACTION = ForeignKey(("allow", "deny"))
_COUNT = range(1 << 32)
_TEXT, _FLAG = ForeignKey(str, NOT_A_RULE), ForeignKey(bool, NOT_A_RULE)
_IMAGE = ForeignKey(str, "Cerco runs the host's programs, not an image's")
_RECORDING = "to record denials, use `cerco run --mode learn --report FILE`"
_NO_DESKTOP_GRANT = "Cerco grants no single part of the desktop; see ui.display"
_INBOUND = "Cerco takes inbound connections only on the ports in network.publish"

_RULE = {
    "to[].cidr": ForeignKey(str, required=True),
    "to[].except": ForeignKey(STRINGS),
    "ports[].protocol": ForeignKey(("tcp", "udp", "icmp", "any")),
    "ports[].port": ForeignKey(PORT),
    "ports[].endPort": ForeignKey(PORT),
}
_PROCESS_CONTAINER = {
    "capabilities": ForeignKey(STRINGS),
    "leastPrivilege": ForeignKey(bool, loss="Cerco has no such AppContainer", harmless=False),
    "learningMode": ForeignKey(bool, _RECORDING),
    "captureDenials.mode": ForeignKey(("block", "allow")),
    "captureDenials.outputPath": ForeignKey(str, _RECORDING),
    "captureDenials.retainEtl": _FLAG,
    "filesystem.enumeratePaths": ForeignKey(
        STRINGS, loss="Cerco cannot grant a folder's names without its contents"
    ),
    "network.allowedProxyPeer": ForeignKey(
        str, loss="Cerco opens loopback by port, not by package"
    ),
    "ui.isolation": ForeignKey(("container", "desktop", "handles", "atoms")),
    "ui.desktopSystemControl": ForeignKey(bool, loss=_NO_DESKTOP_GRANT, harmless=False),
    "ui.ime": ForeignKey(bool, loss=_NO_DESKTOP_GRANT, harmless=False),
    "ui.systemSettings": ForeignKey(str, loss=_NO_DESKTOP_GRANT, harmless="none"),
}
_SEATBELT = {
    "profileOverride": ForeignKey(str),
    "guiAccess": ForeignKey(bool, loss=_NO_DESKTOP_GRANT, harmless=False),
    "keychainAccess": ForeignKey(bool, loss="Cerco does not open the keychain", harmless=False),
    "nestedPty": ForeignKey(bool, loss="Cerco cannot forbid new terminals", harmless=True),
    "extraMachLookups": ForeignKey(STRINGS),
    "launchMethod": ForeignKey(("exec", "open"), NOT_A_RULE),
}
# Before 1.0, each of these sections also had an older name.
PROCESS_CONTAINER = ("processContainer", "appContainer")
SEATBELT = ("seatbelt", "macos_sandbox")


def _under(sections: tuple[str, ...], keys: dict[str, ForeignKey]) -> dict[str, ForeignKey]:
    return {f"{section}.{name}": key for section in sections for name, key in keys.items()}


MXC_KEYS = ForeignKeys(
    {
        "$schema": _TEXT,
        "_comment": ForeignKey(object, NOT_A_RULE),
        "version": ForeignKey(str),
        "containerId": _TEXT,
        "sandboxId": _TEXT,
        "phase": ForeignKey(("provision", "start", "exec", "stop", "deprovision")),
        "containment": ForeignKey(str),
        "lifecycle.destroyOnExit": _FLAG,
        "lifecycle.preservePolicy": _FLAG,
        "telemetry.enabled": _FLAG,
        "process.commandLine": _TEXT,
        "process.cwd": ForeignKey(str),
        "process.env": ForeignKey(STRINGS),
        "process.inheritDefaultEnv": ForeignKey(bool),
        "process.timeout": ForeignKey(_COUNT),
        **{f"filesystem.{name}": ForeignKey(STRINGS) for name in FILE_LISTS.values()},
        "fallback.allowDaclMutation": ForeignKey(
            bool, loss="on Windows, Cerco changes the ACLs of the paths in its rules", harmless=True
        ),
        "network.defaultPolicy": ForeignKey(("allow", "block")),
        "network.enforcementMode": ForeignKey(("capabilities", "firewall", "both"), NOT_A_RULE),
        "network.allowedHosts": ForeignKey(STRINGS),
        "network.blockedHosts": ForeignKey(STRINGS),
        "network.allowLocalNetwork": ForeignKey(bool, loss=_INBOUND, harmless=False),
        "network.proxy.localhost": ForeignKey(PORT),
        "network.proxy.builtinTestServer": ForeignKey(bool),
        "network.proxy.url": ForeignKey(str),
        "network.egress.default": _ACTION,
        **_under(("network.egress.allow[]", "network.egress.deny[]"), _RULE),
        "network.ingress.default": _ACTION._replace(loss=_INBOUND, harmless="deny"),
        "network.ingress.hostLoopback": _ACTION._replace(
            loss="Cerco opens loopback port by port: allow localhost:PORT, or publish it",
            harmless="deny",
        ),
        "runtimeConfig.networkProxy": ForeignKey(str),
        "ui.disable": ForeignKey(bool),
        "ui.clipboard": ForeignKey(("none", "read", "write", "all")),
        "ui.injection": ForeignKey(bool),
        **_under(PROCESS_CONTAINER, _PROCESS_CONTAINER),
        **_under(SEATBELT, _SEATBELT),
        "lxc.distribution": _IMAGE,
        "lxc.release": _TEXT,
        "isolationSession.provision.appId": _TEXT,
        **_under(("wslc", "wslc.provision"), {"image": _IMAGE, "imageTarPath": _IMAGE}),
        "wslc.storagePath": _TEXT,
        "wslc.targetOs": _TEXT,
        "wslc.cpuCount": ForeignKey(_COUNT),
        "wslc.memoryMb": ForeignKey(_COUNT),
        "wslc.gpu": ForeignKey(bool),
        "wslc.portMappings[].windowsPort": ForeignKey(PORT, required=True),
        "wslc.portMappings[].containerPort": ForeignKey(PORT, required=True),
        "wslc.portMappings[].protocol": ForeignKey(("tcp",)),
    }
)
