"""An MXC configuration as a policy."""

import re

from cerco.core.policy.keys import KEYS
from cerco.errors import PolicyError
from cerco.interchange.draft import ImportedPolicy
from cerco.interchange.hosts import convert_services
from cerco.interchange.keys import Table, each_of
from cerco.interchange.mxc import baseline
from cerco.interchange.mxc.files import convert_files
from cerco.interchange.mxc.keys import PROCESS_CONTAINER, SEATBELT
from cerco.interchange.mxc.network import convert_network
from cerco.interchange.places import ForeignPaths

_VERSIONS = re.compile(r"(0\.[6-9]|1\.0)\.[0-9]+(-\w+)?")
_WITH_DESKTOP = ("processcontainer", "appcontainer", "seatbelt", "macos_sandbox")
_CONTAINMENTS = (*_WITH_DESKTOP, "process", "bubblewrap", "lxc", "wslc", "isolation_session")
_NETWORK_CAPABILITY = "internetClient"


def convert(config: Table, places: ForeignPaths, draft: ImportedPolicy) -> None:
    if (phase := config.get("phase", "provision")) != "provision":
        raise PolicyError(
            f'a "{phase}" request does not hold the rules. Import the "provision" request.'
        )
    if "version" in config and not _VERSIONS.fullmatch(config["version"]):
        reason = "Cerco knows 0.6 to 1.0, and read this as one of them"
        draft.lose("version", reason, config["version"])
    containment = config.get("containment", "process")
    if containment not in _CONTAINMENTS:
        draft.lose("containment", "Cerco has no such backend", containment)
    elif "containment" in config:
        draft.note("not rules", "left out", "containment")
    config = _without_replaced_rules(config, draft)
    convert_files(config.get("filesystem", {}), containment, places, draft)
    convert_network(config, draft)
    _process(config.get("process", {}), places, draft)
    if "/usr/local" in draft.lists.get("files.deny", ()):
        draft.variables.setdefault("PATH", baseline.PATH)  # the host's leads to hidden folders
    _desktop(config.get("ui", {}), containment, draft)
    _wsl_container(config.get("wslc", {}), draft)
    for name in PROCESS_CONTAINER:
        _process_container(name, config.get(name, {}), config.get("network", {}), draft)
    for name in SEATBELT:
        services = config.get(name, {}).get("extraMachLookups", ())
        convert_services(f"{name}.extraMachLookups", services, draft)


def _process(process: Table, places: ForeignPaths, draft: ImportedPolicy) -> None:
    if timeout := process.get("timeout"):
        draft.values["process.timeout"] = (
            f"{timeout}ms" if timeout % 1000 else f"{timeout // 1000}s"
        )
    for index, entry in enumerate(process.get("env", ())):
        name, equals, value = entry.partition("=")
        try:
            KEYS["env", "set"].check((name if equals else "", value))
            draft.variables[name] = value
        except ValueError as error:  # the entry may be a secret, so it is not shown
            draft.lose(f"process.env[{index}]", f"write it as NAME=VALUE ({error})")
    draft.note(
        "process.env",
        "Cerco also passes HOME, and the host's locale, terminal, certificate and git identity",
    )
    if (cwd := process.get("cwd")) and not _is_workspace(cwd, places):
        reason = "Cerco runs in the workspace. To make this it, import with --workspace"
        draft.note("process.cwd", reason, cwd)


def _is_workspace(text: str, places: ForeignPaths) -> bool:
    try:
        return places.at(places.spelled(text)).path == places.workspace
    except ValueError:
        return False


def _desktop(ui: Table, containment: str, draft: ImportedPolicy) -> None:
    wanted = {
        "ui.disable": ui.get("disable") is False,
        "ui.clipboard": ui.get("clipboard", "none") != "none",
        "ui.injection": ui.get("injection", False),
    }
    if all(wanted.values()) and ui["clipboard"] == "all" and containment in _WITH_DESKTOP:
        draft.values["ui.display"] = "host"
        return
    for key in (key for key, is_wanted in wanted.items() if is_wanted):
        draft.lose(
            key,
            'Cerco grants windows, clipboard and input together, as ui.display = "host" or '
            '"private", so there is no display',
        )


def _process_container(name: str, section: Table, network: Table, draft: ImportedPolicy) -> None:
    for capability in section.get("capabilities", ()):
        if capability == _NETWORK_CAPABILITY and network:
            draft.note(f"{name}.capabilities", "the network section decides instead", capability)
        elif capability == _NETWORK_CAPABILITY:
            reason = "it opens every host and port, which Cerco cannot. List them in network.allow"
            draft.lose(f"{name}.capabilities", f"{reason}; until then none is allowed", capability)
        else:
            draft.lose(f"{name}.capabilities", "Cerco grants no capabilities", capability)
    if "captureDenials" in section:
        if section["captureDenials"].get("mode") == "allow":
            reason = "a policy cannot stop enforcing; use `cerco run --mode permissive`"
            draft.lose(f"{name}.captureDenials.mode", reason)
        else:
            draft.note(f"{name}.captureDenials", "to record denials, use `cerco run --mode learn`")
    if section.get("ui", {}).get("isolation", "container") != "container":
        draft.lose(f"{name}.ui.isolation", "Cerco shares all of the desktop or none of it")


def _without_replaced_rules(config: Table, draft: ImportedPolicy) -> Table:
    for name in SEATBELT:
        if config.get(name, {}).get("profileOverride"):
            reason = "Cerco cannot read a profile. It replaces the other grants, so none is kept"
            draft.lose(f"{name}.profileOverride", reason)
            denied = {"deniedPaths": config.get("filesystem", {}).get("deniedPaths", [])}
            return {"process": config.get("process", {}), "filesystem": denied}
    return config


def _wsl_container(section: Table, draft: ImportedPolicy) -> None:
    limits = {"cpuCount": ("cpu", "{}"), "memoryMb": ("memory", "{}MiB")}
    for key, (name, form) in limits.items():
        if count := section.get(key):
            try:
                draft.values[f"process.{name}"] = KEYS["process", name].check(form.format(count))
            except ValueError as error:
                raise PolicyError(f"wslc.{key} is no limit that Cerco can set: {error}.") from None
    if section.get("gpu"):
        draft.add("process.devices", "gpu")
    for key, mapping in each_of("wslc.portMappings", section.get("portMappings", [])):
        if mapping["windowsPort"] == mapping["containerPort"]:
            draft.add("network.publish", mapping["windowsPort"])
        else:
            draft.lose(key, "Cerco publishes a port only under its own number, so it is left out")
