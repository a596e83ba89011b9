"""What a request really asks for, and whether an approval could grant it."""

import sys
from typing import Literal, NamedTuple

from cerco.core.denials import NAMING, Denial
from cerco.core.host.disk import Disk
from cerco.core.host.paths import ancestors, is_within, search_path
from cerco.core.policy.addresses import (
    Endpoint,
    bracketed,
    class_of,
    parse_host,
    split_port,
    split_url,
)
from cerco.core.policy.decide import SEALED, Access, decide
from cerco.core.policy.loader.access import is_on_host
from cerco.core.policy.network import WEB_PORTS, Network
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import DENY_EXEC, Decision
from cerco.requests.grant import Operation

LONGEST_TARGET = 1000  # that is shown to an agent
# Writing the policy or Cerco's code would let the agent answer its own requests.
_FINAL = (*SEALED, "ceiling", "policy", "code", "files.globs", "network.deny")
_ONLY_INSIDE = "that folder is the sandbox's own, so the person will not see the file"
_WARNINGS = {
    "credentials": "OPENS A CREDENTIAL STORE",
    "protected": "LIFTS A PROTECTION: the host runs this file unasked",
    "sockets": "OPENS THE HOST'S RUNTIME FOLDERS",
    "files.deny": "OVERRIDES A DENY in the policy",
    "files.read": "OVERRIDES A READ-ONLY RULE in the policy",
}


class Assessment(NamedTuple):
    outcome: Literal["allowed", "askable", "refused"]
    target: str
    reason: str = ""  # of a refusal, or what to know of an access that is allowed
    warnings: tuple[str, ...] = ()
    is_missing: bool = False  # a file or folder that the host does not have


def assess(perimeter: Perimeter, operation: Operation, asked: str) -> Assessment:
    try:
        if operation == "connect" and not asked.startswith("/"):
            return _assess_host(perimeter, asked)
        return _assess_path(perimeter, operation, asked)
    except ValueError as error:
        return Assessment("refused", asked, str(error))


def has_moved(target: str) -> bool:
    """Whether a path that was real now passes through a link."""
    return target.startswith("/") and bool(Disk().resolve(target).links)


def _is_final(decision: Decision) -> bool:
    # A rule written for this very path wins a tie, so the only fix is to remove it.
    fix = decision.suggestion
    return not decision.allowed and (decision.rule in _FINAL or not fix or fix.startswith("remove"))


def _refusal(target: str, decision: Decision) -> Assessment:
    return Assessment("refused", target, f"rule {decision.rule}: {decision.reason}")


def _resolved(asked: str, perimeter: Perimeter, disk: Disk) -> str:
    """Raises ValueError, with the reason to give, unless `asked` names exactly one path."""
    if not asked.startswith("/") or "\0" in asked:
        raise ValueError("that is not an absolute path")
    if sys.platform == "win32":
        asked = _as_windows_reads(asked, perimeter)
    path, links = disk.resolve(perimeter.in_real_home(asked))
    if "*" in path:
        raise ValueError("a request names one file or folder, not a glob")
    if any(is_within(link, "/proc") for link in links):
        raise ValueError("a path through /proc means something else outside; name the file itself")
    if has_moved(path):
        raise ValueError("its links form a loop")
    return path


def _assess_path(perimeter: Perimeter, operation: Operation, asked: str) -> Assessment:
    disk = Disk()
    path = _resolved(asked, perimeter, disk)
    kind, on_host = disk.entry(path).kind, is_on_host(path, perimeter, disk)
    decision = decide(perimeter, Access(operation, path, on_host))
    if decision.allowed:
        is_private = operation == "write" and perimeter.rules.governing(path).level == "private"
        return Assessment("allowed", path, _ONLY_INSIDE if is_private else "")
    if _is_final(decision):
        return _refusal(path, decision)
    warnings = []
    if operation == "connect":
        # A granted socket is also shown, so what hides its path for good holds here too.
        decision = decide(perimeter, Access("read", path, on_host))
        if _is_final(decision):
            return _refusal(path, decision)
        if kind in ("file", "folder"):
            raise ValueError("that is not a socket")
        warnings.append("A HOST SOCKET: whatever listens there acts outside the sandbox")
    if is_within(perimeter.home, path):
        if operation == "write":
            raise ValueError("that would make the whole home folder writable; name a folder in it")
        warnings.append("OPENS THE WHOLE HOME FOLDER")
    if warning := _WARNINGS.get(decision.rule):
        warnings.append(warning)
    elif operation == "write" and _host_may_run(perimeter, path):
        warnings.append("THE HOST MAY RUN what is written here: it holds settings or programs")
    if kind == "missing":
        warnings.append("it does not exist, and a grant does not create it")
    is_missing = kind == "missing" and operation != "connect"
    return Assessment("askable", path, warnings=tuple(warnings), is_missing=is_missing)


def _as_windows_reads(asked: str, perimeter: Perimeter) -> str:
    from cerco.windows_host import winpaths

    path = winpaths.internal(winpaths.written(asked))
    if not winpaths.is_internal(path):
        raise ValueError("that path names no drive")
    if winpaths.is_another_share(path, perimeter.workspace):
        raise ValueError("a network share cannot be requested")
    return path


def _host_may_run(perimeter: Perimeter, path: str) -> bool:
    settings = {"win32": "AppData", "darwin": "Library"}.get(sys.platform)
    folders = [*search_path(perimeter.env), "/etc", "/usr"]
    folders += [f"{perimeter.home}/{settings}"] if settings else []
    return path.startswith(f"{perimeter.home}/.") or any(
        is_within(path, folder) or is_within(folder, path) for folder in folders
    )


def _assess_host(perimeter: Perimeter, asked: str) -> Assessment:
    name, port = split_url(asked) if "://" in asked else split_port(asked)
    if "*" in name or "/" in name:
        raise ValueError("a request names one host, not a wildcard or a range")
    host = parse_host(name)
    target = str(Endpoint(host, port)) if port else bracketed(host)
    decisions = [
        decide(perimeter, Access("connect", str(Endpoint(host, each))))
        for each in ([port] if port else WEB_PORTS)
    ]
    if all(decision.allowed for decision in decisions):
        return Assessment("allowed", target)
    for decision in decisions:
        if _is_final(decision) or (decision.rule == "network.addresses" and isinstance(host, str)):
            return _refusal(target, decision)
    kinds = {class_of(each) for each in (perimeter.network or Network()).fixed_addresses(host)}
    if "metadata" in kinds:
        raise ValueError("a cloud's metadata service hands out credentials")
    warnings = [
        "REACHES THIS MACHINE" if kind == "loopback" else f"REACHES A {kind.upper()} ADDRESS"
        for kind in sorted(kinds - {"public"})
    ]
    if isinstance(host, str) and "xn--" in host:
        warnings.append("AN INTERNATIONAL NAME, which may imitate another")
    return Assessment("askable", target, warnings=tuple(warnings))


def request_for(
    denial: Denial, members: list[Denial], perimeter: Perimeter, disk: Disk
) -> tuple[Operation, str] | None:
    """What to request in order to lift a denial, which may stand for several `members`."""
    flag = (denial.suggestion or "").partition(" ")[0]
    # A group's folder, unless that is too wide or would not help: then its first member.
    if len(members) > 1 and flag in ("--read", "--write"):
        denial = denial._replace(operation=flag.removeprefix("--"))
    else:
        denial = members[0]
    target = denial.target
    if not target.isprintable() or len(target) > LONGEST_TARGET:
        return None
    if denial.kind != "file":
        is_reachable = denial.operation in ("connect", "resolve") and not target.startswith("@")
        return ("connect", target) if is_reachable else None
    if denial.operation not in ("write", *NAMING):
        return ("read", target) if denial.rule != DENY_EXEC else None
    is_name = denial.operation in NAMING or not disk.entry(target).exists
    if is_name and not denial.is_from_guard and perimeter.rules.at(target) is None:
        # A name belongs to its folder, and a grant creates nothing.
        folder = next((each for each in ancestors(target) if disk.entry(each).exists), target)
        if perimeter.rules.governing(folder).level != "write":
            target = folder
    return "write", target
