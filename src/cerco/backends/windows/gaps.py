"""What each Windows backend leaves open, rule by rule."""

from collections.abc import Sequence

from cerco.backends.windows.grants import hides_profile, is_system, lies_in_write, present
from cerco.core.coverage import ENFORCED, Coverage, partial
from cerco.core.host.disk import Disk
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import CEILING, DENY_EXEC, Rule

_HIDING = ("files.deny", "files.globs", DENY_EXEC)
_LIMITS = {
    "memory": ENFORCED,
    "cpu": ENFORCED,
    "processes": partial("threads are not counted, and each console's host is"),
    "file_size": Coverage("none", "Windows has no limit on a file's size"),
    "tmp_size": Coverage("none", "the private %TEMP% is an ordinary folder"),
    "disk_reserve": Coverage("none", "nothing watches the free space here"),
}
ACCOUNT_SIDE_DOORS = {
    "network.dns": "Windows resolves names outside the firewall, so any name can be looked up, "
    "and a look-up can carry data out; a program written for it is also reported to connect past "
    "the firewall, by changing its own token",
    "files.shared": "a folder that Everyone may write stays writable unless `cerco setup` has "
    "closed it, and so does such a file or share; files can be deleted where all users have full "
    "control",
}
# A pipe's default ACL lets only its owner write, and that SID among the restricting ones would open
# every file that the owner may write. Codex and srt do make their account a restricting SID, but
# here that would let each sandbox write what any other may.
_PIPES = (
    "a program cannot write to a named pipe that it has made, so Node's children with piped "
    "streams, Python's process pools and Ninja fail"
)
CONTAINED_PIPES = r"a container may name pipes only under \\.\pipe\LOCAL, which few programs use"
_SCHANNEL = "Schannel refuses a restricted token, so curl.exe, PowerShell, .NET and cargo lack TLS"
_NEW_CONSOLE = "a child that asks for a console of its own may end with 0xC0000142"
_SHARED_CONSOLE = partial(
    f"commands get pipes and share a hidden console, not your terminal; {_NEW_CONSOLE}"
)
# What `api.probes.needs` tries under a restricted token, each with the reason if it may fail.
RESTRICTED_NEEDS = {
    "user32": "",
    "git": "",
    "named pipes": _PIPES,
    "process pools": _PIPES,
    "Schannel": _SCHANNEL,
    "new consoles": _NEW_CONSOLE,
    "private folders": "from 3.12.4, Python gives them an ACL that names only their owner",
}


def none(gap: str) -> Coverage:
    return Coverage("none", gap)


def first_of(perimeter: Perimeter, rules: Sequence[Rule]) -> str:
    others = len(rules) - 1
    return perimeter.short(rules[0].path) + (f" (and {others} more)" if others else "")


def _common(perimeter: Perimeter, disk: Disk) -> dict[str, Coverage]:
    rules = perimeter.rules
    found = {
        "protected.home": partial("a commit made by hand can lead it into the private cache"),
        "protected.new": partial(
            "a new protected name or nested repository is judged when a command ends, but not "
            "after a crash; a file that the host makes or replaces is open until the next sandbox"
        ),
        "syscalls": partial("no system call is filtered"),
        "tmp": partial("only %TEMP% is private and writable"),
        "shm": partial("named shared memory is not private"),
        "cache": partial("only the folders that the cache variables name are writable"),
        "terminals": partial("commands get pipes and a hidden console, not your terminal"),
    }
    found |= {f"process.{name}": _LIMITS[name] for name in perimeter.limits}
    if hides_profile(perimeter):
        found["home"] = partial(
            "only HOME names it, and it lasts for one sandbox; USERPROFILE cannot be written"
        )
    if any(rule.name == "store" for rule in rules):
        found["stores"] = partial(
            "the host's take no new entries; some tools use the private cache"
        )
    if perimeter.read_globs:
        found["files.read"] = partial("a glob covers the files that were there at the start")
    if perimeter.globs:
        found["files.globs"] = partial("a glob covers the files that were there at the start")
    if perimeter.deny_exec:
        found[DENY_EXEC] = partial("it covers the programs found at the start, and not a copy")
    for name in ("files.read", "files.deny"):
        absent = [r for r in rules if r.name == name and not disk.entry(r.path).exists]
        if late := [r for r in absent if r.level == "deny" or lies_in_write(r.path, rules)]:
            found[name] = partial(f"{first_of(perimeter, late)} does not exist, so has no ACL")
    if "git-config" in perimeter.presets:
        found["protected"] = none("what the git-config preset lets git write is not checked")
    if perimeter.devices:
        found["process.devices"] = none("Windows has no device files to grant")
    if perimeter.sockets:
        found["network.sockets"] = none("Unix sockets cannot be granted on Windows")
    if perimeter.display == "private":
        found["ui.display"] = partial("it has a desktop of its own, but no screenshot or size")
        if perimeter.is_screen_set:
            found["ui.screen"] = none("a desktop has the size of your own screen")
    elif perimeter.display == "host":
        found["ui.display"] = partial("the policy grants them: it can read and drive any window")
    return found


def _per_command(perimeter: Perimeter) -> dict[str, Coverage]:
    """Jobs with UI limits cannot nest, so under those backends each command is limited alone."""
    gap = "it holds for each command and all that it starts, not for several commands together"
    return {
        f"process.{name}": partial("; ".join(filter(None, (gap, _LIMITS[name].gap))))
        for name in perimeter.limits
        if _LIMITS[name].level != "none"
    }


def for_token(perimeter: Perimeter, disk: Disk) -> dict[str, Coverage]:
    is_open = "a write-restricted token does not restrict reading"
    found = _common(perimeter, disk) | {
        "files.write": partial(
            "your files can be deleted anywhere; shares, and what Everyone may write, stay writable"
        ),
        "files.metadata": partial("folders open to Everyone stay writable"),
        "files.shared": partial("whatever Everyone may write, and any share, stays writable"),
        "credentials": none(is_open),
        "view": none(is_open),
        "network.dns": partial("any name can be looked up, and a look-up can carry data out"),
        "network": none("closing it needs a firewall rule, and so `cerco setup`"),
        "sockets": partial("your services can be reached, and some start programs outside"),
        "signals": partial("your processes can be read and ended"),
        "env": partial("the variables of your other processes can be read"),
        "cleanup": partial("a process that a service starts for it is outside the job"),
        "loopback": partial(f"it is the host's; {_PIPES}"),
        "terminals": _SHARED_CONSOLE,
    }
    found |= _per_command(perimeter)
    if perimeter.display != "host":
        found["ui.display"] = partial(
            "it has a desktop of its own, with no screenshot or size, but can start a program on "
            "yours, where only the job's UI limits hold"
        )
    deletable = partial("a read-only file cannot be changed, but may be deleted and made anew")
    found.setdefault("protected", deletable)
    if any(
        r.name == "files.read" and lies_in_write(r.path, perimeter.rules) for r in perimeter.rules
    ):
        found["files.read"] = deletable
    hiding = {rule.name for rule in perimeter.rules if not rule.is_readable}
    hiding |= {"files.deny"} if hiding & {"strict", CEILING} else set()
    hiding |= {"files.globs"} if perimeter.globs else set()
    hiding |= {DENY_EXEC} if perimeter.deny_exec else set()
    found |= {name: none(is_open) for name in _HIDING if name in hiding}
    if perimeter.network:
        found["network.allow"] = partial(
            f"only programs that obey proxy variables are held to it; {_SCHANNEL}"
        )
    return found


def _confined_reads(perimeter: Perimeter, disk: Disk) -> dict[str, Coverage]:
    """Returns the gaps that the two backends which hide files by ACL have in common."""
    rules, found = perimeter.rules, _common(perimeter, disk)
    fixed = [r for r in present(rules, disk) if not r.is_readable and is_system(r.path)]
    for name in (*_HIDING, CEILING):
        if stuck := [rule for rule in fixed if rule.name == name]:
            gap = f"{first_of(perimeter, stuck)} is in a system folder, whose ACL is not yours"
            found[name if name in _HIDING else "files.deny"] = none(gap)
    loose = [
        rule
        for rule in rules
        if rule.name == "credentials"
        and lies_in_write(rule.path, rules)
        and disk.entry(rule.path).kind != "folder"
    ]
    if loose:
        found["credentials"] = partial(
            f"{first_of(perimeter, loose)} lies in a writable folder, and is readable once the "
            "host makes or replaces it"
        )
    return found


def for_account(
    perimeter: Perimeter, disk: Disk, open_places: Sequence[str]
) -> dict[str, Coverage]:
    found = _confined_reads(perimeter, disk) | {
        "files.grants": partial(
            "AppData, and a folder that does not inherit its ACL, need a rule of their own"
        ),
        "view": partial(
            "outside your profile, what all users can read stays readable; so does what your "
            "other running sandboxes are granted"
        ),
        "sockets": partial(
            "services open to all users can be reached, and the firewall may not bind one that "
            "connects out for it, such as file sharing or BITS"
        ),
        **{name: partial(gap) for name, gap in ACCOUNT_SIDE_DOORS.items()},
        "signals": partial("your other sandboxes share the account, and can read its memory"),
        "cleanup": partial("a process that a service starts for it is outside the job"),
        "loopback": partial(
            "there is none: the firewall leaves only the proxy, so no server started inside can "
            f"be reached, and Python's asyncio cannot start; {_PIPES}"
        ),
        "terminals": _SHARED_CONSOLE,
        "tmp": partial("only %TEMP% is writable, and your other sandboxes can read it"),
        "network.allow": partial(f"it serves only programs that obey proxy variables; {_SCHANNEL}"),
    }
    if exposed := [path for path in open_places if not perimeter.rules.is_writable(path)]:
        gap = f"{perimeter.short(exposed[0])} keeps no ACLs, or is open to Everyone"
        gap += " until `cerco setup` closes it"
        found["files.write"] = found["files.metadata"] = partial(gap)
    if not (root := perimeter.rules.governing("/")).is_readable and root.name != "default":
        gap = "outside your profile, what all users can read stays readable"
        if root.name != "strict":
            found["files.deny"] = none(gap)
        found.setdefault("files.deny", partial(f"despite strict, {gap}"))
    denied = [rule for rule in perimeter.rules if rule.name == "files.deny"]
    if folders := [rule for rule in denied if disk.entry(rule.path).kind == "folder"]:
        where = first_of(perimeter, folders)
        gap = f"beneath {where}, a file whose own ACL lets all users read it stays readable"
        found.setdefault("files.deny", partial(gap))
    if perimeter.network and perimeter.network.publish:
        found["network.allow"] = none("the firewall lets nothing in, so no port can be published")
    if perimeter.display == "host":
        found["ui.display"] = none("the account cannot use your desktop")
    return found


def for_container(perimeter: Perimeter, disk: Disk, split: Sequence[str]) -> dict[str, Coverage]:
    reach = "only the workspace, Python, system folders and what a rule names can be read"
    if split:
        reach += f"; {split_problem(perimeter, split[0])}"
    found = _confined_reads(perimeter, disk) | {
        "files.grants": partial(reach),
        "sockets": partial("the services that Windows opens to every container can be reached"),
        "loopback": partial(
            f"it is shared with this workspace's other containers; {CONTAINED_PIPES}"
        ),
        "files.shared": partial(
            "its own profile folder, and whatever all application packages may write, stay writable"
        ),
    }
    found |= _per_command(perimeter)
    if perimeter.network:
        found["network.allow"] = none("a container cannot reach the proxy on loopback")
    return found


def split_problem(perimeter: Perimeter, folder: str) -> str:
    return (
        f"{perimeter.short(folder)} holds something protected, so a container cannot make folders "
        "in it, nor reopen a file that it adds there"
    )
