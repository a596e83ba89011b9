"""Where Seatbelt and the supervisor fall short of a rule."""

from cerco.backends.macos.files import pinned_names
from cerco.core.coverage import ENFORCED, Coverage, partial
from cerco.core.host.disk import Disk
from cerco.core.host.paths import child_of, is_within, parent_of
from cerco.core.host.text import printable
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import DENY_EXEC
from cerco.core.posix.plan_notes import gaps_without_mounts, grant_problem

_RAW_DEVICES = ("/dev/disk", "/dev/rdisk", "/dev/mem", "/dev/kmem")
GIT_INIT = "`git init` fails at the workspace's root; run it on the host"
_ALWAYS = {
    "protected.new": "new submodules, worktrees and nested repositories are not guarded, nor a "
    "name that the disk takes for a protected one only by Unicode folding",
    "protected.home": "a commit made by hand can lead it there for as long as the sandbox is open",
    "network.allow": "it serves only programs that obey proxy variables; an allowed localhost "
    "port is open at every address of this Mac",
    "signals": "they can be sent SIGIO, and their names read; a command cannot signal what "
    "another command started",
    "syscalls": "Seatbelt closes operations such as mounts and services, not system calls",
    "cleanup": "processes are found by listing them, so one that keeps forking can outrun the "
    "search; none is ended if Cerco and its supervisor are killed together",
    # Apple documents only that FSEvents heeds the permissions of the files' owners.
    "view": "the service for file watching may tell the names of hidden files that change",
    "shm": "shared memory cannot be opened by name, and named semaphores are the host's",
    "loopback": "it is the host's, so only published ports can be bound, and Unix sockets only "
    "in $TMPDIR",
}
_LIMITS = {
    "memory": partial("it is polled, so it can be passed for a moment; shared pages count twice"),
    "processes": partial("it is polled, so it can be passed for a moment; threads do not count"),
    "cpu": Coverage("none", "macOS has no quota for a group of processes"),
    "file_size": ENFORCED,
    "disk_reserve": Coverage("none", "nothing watches the free space here"),
    "tmp_size": partial("it is polled, so it can be passed for a moment; that ends every process"),
}


def gaps(perimeter: Perimeter, disk: Disk) -> dict[str, Coverage]:
    found = {name: partial(gap) for name, gap in _ALWAYS.items()}
    found |= {f"process.{name}": _LIMITS[name] for name in perimeter.limits}
    found["files.grants"] = _grants(perimeter, disk)
    for name, path, gap in (
        ("tmp", disk.resolve("/tmp").path, "only $TMPDIR is private and writable, not /tmp itself"),
        ("cache", perimeter.cache_path, "only $XDG_CACHE_HOME is writable, not the usual folder"),
    ):
        is_shared = perimeter.rules.is_writable(path)
        found[name] = partial("the host's is shared, as the policy asks" if is_shared else gap)
        if name == "tmp" and is_shared and "tmp_size" in perimeter.limits:
            found["process.tmp_size"] = Coverage("none", "the policy shares the host's /tmp")
    if perimeter.read_globs:
        found["files.read"] = partial("a glob covers the files that were there at the start")
    if perimeter.globs:
        found["files.globs"] = partial(
            "a match that appears later can be moved away with its folder, or missed if its name "
            "is not ASCII"
        )
    if "git-config" in perimeter.presets:
        found["protected"] = Coverage(
            "none", "with the git-config preset, keys that run a program stay in git's config"
        )
    if perimeter.deny_exec:
        found[DENY_EXEC] = partial(
            "it covers the programs found at the start; a copy, or the Xcode tool behind a shim "
            "in /usr/bin, runs"
        )
    if perimeter.display != "none":
        found["ui.display"] = Coverage("none", "no desktop is granted, the host's or a private one")
    if ways_out := _ways_out(perimeter):
        found["network"] = partial("; ".join(ways_out))
    found |= gaps_without_mounts(perimeter)
    return found | _paths_in_other_case(perimeter, disk) | _devices(perimeter)


def _grants(perimeter: Perimeter, disk: Disk) -> Coverage:
    notes = [problem] if (problem := grant_problem(perimeter, disk)) else []
    pinned = pinned_names(perimeter, disk)
    if any(is_within(name, perimeter.workspace) for name in pinned - {perimeter.workspace}):
        notes.append(
            "a folder that holds or could hold a protected file, such as .git or .vscode, cannot "
            "be made, renamed or removed; make it on the host first"
        )
    dot_git = child_of(perimeter.workspace, ".git")
    if dot_git in pinned and not disk.entry(dot_git).exists:
        notes.append(GIT_INIT)
    return partial("; ".join(notes)) if notes else ENFORCED


def _ways_out(perimeter: Perimeter) -> list[str]:
    notes = []
    if perimeter.network and perimeter.network.publish:
        notes.append("a server on a published port can listen where other machines reach it")
    if "trustd" in perimeter.services:
        notes.append("trustd fetches whatever address a certificate names, past the proxy")
    return notes


def _paths_in_other_case(perimeter: Perimeter, disk: Disk) -> dict[str, Coverage]:
    """Seatbelt ignores case even on a volume that does not, so a grant reaches these as well."""
    rules = perimeter.rules
    for rule in rules:
        for other in _in_other_cases(rule.path, disk) if rule.level == "write" else ():
            if not rules.is_writable(parent_of(other)):
                gap = f"to Seatbelt, a grant of {rule.path} is also one of {other}"
                return {"files.write": partial(printable(gap))}
    return {}


def _in_other_cases(path: str, disk: Disk) -> list[str]:
    found = ["/"]
    for wanted in path.casefold().split("/")[1:]:
        found = [
            child_of(folder, name)
            for folder in found
            for name in disk.names(folder)
            if name.casefold() == wanted
        ]
    return [each for each in found if each != path]


def _devices(perimeter: Perimeter) -> dict[str, Coverage]:
    found = {"process.devices": ENFORCED} if perimeter.devices else {}
    for device in perimeter.devices:
        if device.path.startswith(_RAW_DEVICES):
            gap = partial(f"{device.path} leads past every file rule")
            found["files.write"] = found["credentials"] = gap
    return found
