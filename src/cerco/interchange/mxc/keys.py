"""Every key of MXC's schemas from 0.6 to 1.0, and what an import does with it."""

from cerco.core.policy.rules import Level
from cerco.interchange.keys import NOT_A_RULE, PORT, STRINGS, Key, Keys

# The stricter comes later, and wins on the same path.
FILE_LISTS: dict[Level, str] = {
    "write": "readwritePaths",
    "read": "readonlyPaths",
    "deny": "deniedPaths",
}

_ACTION = Key(("allow", "deny"))
_COUNT = range(1 << 32)
_TEXT, _FLAG = Key(str, NOT_A_RULE), Key(bool, NOT_A_RULE)
_IMAGE = Key(str, "Cerco runs the host's programs, not an image's")
_RECORDING = "to record denials, use `cerco run --mode learn --report FILE`"
_NO_DESKTOP_GRANT = "Cerco grants no single part of the desktop; see ui.display"
_INBOUND = "Cerco takes inbound connections only on the ports in network.publish"

_RULE = {
    "to[].cidr": Key(str, required=True),
    "to[].except": Key(STRINGS),
    "ports[].protocol": Key(("tcp", "udp", "icmp", "any")),
    "ports[].port": Key(PORT),
    "ports[].endPort": Key(PORT),
}
_PROCESS_CONTAINER = {
    "capabilities": Key(STRINGS),
    "leastPrivilege": Key(bool, loss="Cerco has no such AppContainer", harmless=False),
    "learningMode": Key(bool, _RECORDING),
    "captureDenials.mode": Key(("block", "allow")),
    "captureDenials.outputPath": Key(str, _RECORDING),
    "captureDenials.retainEtl": _FLAG,
    "filesystem.enumeratePaths": Key(
        STRINGS, loss="Cerco cannot grant a folder's names without its contents"
    ),
    "network.allowedProxyPeer": Key(str, loss="Cerco opens loopback by port, not by package"),
    "ui.isolation": Key(("container", "desktop", "handles", "atoms")),
    "ui.desktopSystemControl": Key(bool, loss=_NO_DESKTOP_GRANT, harmless=False),
    "ui.ime": Key(bool, loss=_NO_DESKTOP_GRANT, harmless=False),
    "ui.systemSettings": Key(str, loss=_NO_DESKTOP_GRANT, harmless="none"),
}
_SEATBELT = {
    "profileOverride": Key(str),
    "guiAccess": Key(bool, loss=_NO_DESKTOP_GRANT, harmless=False),
    "keychainAccess": Key(bool, loss="Cerco does not open the keychain", harmless=False),
    "nestedPty": Key(bool, loss="Cerco cannot forbid new terminals", harmless=True),
    "extraMachLookups": Key(STRINGS),
    "launchMethod": Key(("exec", "open"), NOT_A_RULE),
}
# Before 1.0, each of these sections also had an older name.
PROCESS_CONTAINER = ("processContainer", "appContainer")
SEATBELT = ("seatbelt", "macos_sandbox")


def _under(sections: tuple[str, ...], keys: dict[str, Key]) -> dict[str, Key]:
    return {f"{section}.{name}": key for section in sections for name, key in keys.items()}


MXC_KEYS = Keys(
    {
        "$schema": _TEXT,
        "_comment": Key(object, NOT_A_RULE),
        "version": Key(str),
        "containerId": _TEXT,
        "sandboxId": _TEXT,
        "phase": Key(("provision", "start", "exec", "stop", "deprovision")),
        "containment": Key(str),
        "lifecycle.destroyOnExit": _FLAG,
        "lifecycle.preservePolicy": _FLAG,
        "telemetry.enabled": _FLAG,
        "process.commandLine": _TEXT,
        "process.cwd": Key(str),
        "process.env": Key(STRINGS),
        "process.inheritDefaultEnv": Key(bool),
        "process.timeout": Key(_COUNT),
        **{f"filesystem.{name}": Key(STRINGS) for name in FILE_LISTS.values()},
        "fallback.allowDaclMutation": Key(
            bool, loss="on Windows, Cerco changes the ACLs of the paths in its rules", harmless=True
        ),
        "network.defaultPolicy": Key(("allow", "block")),
        "network.enforcementMode": Key(("capabilities", "firewall", "both"), NOT_A_RULE),
        "network.allowedHosts": Key(STRINGS),
        "network.blockedHosts": Key(STRINGS),
        "network.allowLocalNetwork": Key(bool, loss=_INBOUND, harmless=False),
        "network.proxy.localhost": Key(PORT),
        "network.proxy.builtinTestServer": Key(bool),
        "network.proxy.url": Key(str),
        "network.egress.default": _ACTION,
        **_under(("network.egress.allow[]", "network.egress.deny[]"), _RULE),
        "network.ingress.default": _ACTION._replace(loss=_INBOUND, harmless="deny"),
        "network.ingress.hostLoopback": _ACTION._replace(
            loss="Cerco opens loopback port by port: allow localhost:PORT, or publish it",
            harmless="deny",
        ),
        "runtimeConfig.networkProxy": Key(str),
        "ui.disable": Key(bool),
        "ui.clipboard": Key(("none", "read", "write", "all")),
        "ui.injection": Key(bool),
        **_under(PROCESS_CONTAINER, _PROCESS_CONTAINER),
        **_under(SEATBELT, _SEATBELT),
        "lxc.distribution": _IMAGE,
        "lxc.release": _TEXT,
        "isolationSession.provision.appId": _TEXT,
        **_under(("wslc", "wslc.provision"), {"image": _IMAGE, "imageTarPath": _IMAGE}),
        "wslc.storagePath": _TEXT,
        "wslc.targetOs": _TEXT,
        "wslc.cpuCount": Key(_COUNT),
        "wslc.memoryMb": Key(_COUNT),
        "wslc.gpu": Key(bool),
        "wslc.portMappings[].windowsPort": Key(PORT, required=True),
        "wslc.portMappings[].containerPort": Key(PORT, required=True),
        "wslc.portMappings[].protocol": Key(("tcp",)),
    }
)
