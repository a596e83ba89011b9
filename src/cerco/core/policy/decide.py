"""The one answer to "may the agent do this?", for `explain` and for the tests' oracle."""

from __future__ import annotations

from cerco.core.host.light_typing import Literal, NamedTuple
from cerco.core.host.text import shell_word
from cerco.core.policy.ceiling import Ceiling, reason_for_limit, refusal_by
from cerco.core.policy.globs import names_contents
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import APPROVED, BUILT_IN, CEILING, DENY_EXEC, Decision, Rule

Operation = Literal["read", "write", "exec", "connect"]

# Rules that no grant lifts.
SEALED = ("state", "policy.outside", "system", "kernel", "launcher")
# Rules that say where the policy ends, as opposed to protecting something.
_DEFAULTS = ("default", "strict", "toolchain", "store", "home", "repository")

_BUILT_IN_REASONS = {
    "default": "only system folders, toolchains and the workspace are shown",
    "home": "the sandbox has a home of its own, kept per workspace",
    "store": "a toolchain's store is read-only on the host",
    "strict": "the strict preset shows only system folders and the workspace",
    "workspace": "the workspace is writable",
    "repository": "the rest of the workspace's repository is read-only",
    "git": "the git data of this worktree is writable",
    "toolchain": "system folders and toolchains are read-only",
    "runtime": "the Python that runs Cerco is read-only",
    "credentials": "credential stores are hidden",
    "sockets": "the host's runtime folders are hidden",
    "protected": "the host would run this file unasked, so it is read-only",
    "code": "Cerco's own code is read-only",
    "policy": "the policy is read-only",
    "policy.outside": "the policy is read-only",
    "state": "Cerco's own state is out of reach",
    "tmp": "the sandbox has a /tmp and a /var/tmp of its own",
    "shm": "the sandbox has a /dev/shm of its own",
    "cache": "the sandbox has a cache of its own, kept per workspace",
    "system": "the sandbox sees only harmless devices and its own processes",
    "permissive": "permissive mode allows whatever is not protected",
    "kernel": "the kernel's settings are read-only",
    "launcher": "the program that makes the sandbox is read-only",
}
_HARMLESS_DEVICES = frozenset(
    f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty", "ptmx")
)
# Links to a process's own descriptors, which mean something else in each process.
STREAMS = ("/dev/stdin", "/dev/stdout", "/dev/stderr", "/dev/fd/0", "/dev/fd/1", "/dev/fd/2")


class Access(NamedTuple):
    operation: Operation
    target: str  # a resolved path, or HOST[:PORT]
    # Whether the target names something of the host's, which a private folder would hide.
    on_host: bool = False


def decide(perimeter: Perimeter, access: Access) -> Decision:
    if access.operation == "connect":
        return _decide_connect(perimeter, access.target)
    decision = _decide_file(perimeter, access)
    if decision.suggestion and perimeter.ceiling:
        return _under_ceiling(perimeter.ceiling, decision, access)
    return decision


def _under_ceiling(ceiling: Ceiling, refusal: Decision, access: Access) -> Decision:
    """Takes the suggestion back if the ceiling would refuse the access all the same."""
    limit = ceiling.file_limit(access.target)
    if limit is None or _permits(limit, access._replace(on_host=True)):
        return refusal
    own = refusal_by(ceiling.rule_at(access.target, limit))
    if refusal.source == BUILT_IN and refusal.rule not in _DEFAULTS:
        return refusal._replace(reason=f"{refusal.reason}; {own.reason}", suggestion=None)
    return own


def _decide_file(perimeter: Perimeter, access: Access) -> Decision:
    path = access.target
    for glob in perimeter.globs:
        if glob.covers(path):
            return _refuse_by(Rule(path, "deny", glob.name, glob.source, glob.written))
    if device := next((each for each in perimeter.devices if each.path == path), None):
        return Decision(True, device.name, device.source, reason_for(device))
    rule = perimeter.rules.governing(path)
    if _permits(rule, access):
        return Decision(True, rule.name, rule.source, reason_for(rule))
    if rule.name == DENY_EXEC and perimeter.ceiling and rule.source == perimeter.ceiling.file:
        return _refuse_by(rule)._replace(suggestion=None)
    if _may_be_device(path, rule):
        fix = f'add "{path}" to devices under [process]'
        return Decision(False, rule.name, rule.source, reason_for(rule), fix)
    is_glob = rule.name == "files.globs" or (rule.level == "deny" and names_contents(rule.written))
    wins_tie = rule.path == path and not rule.is_built_in and rule.source != APPROVED
    if is_glob or rule.name == CEILING or wins_tie:
        return _refuse_by(rule)
    flag = "--write" if access.operation == "write" else "--read"
    grant = None if rule.name in SEALED else f"{flag} {shell_word(perimeter.short(path))}"
    return Decision(False, rule.name, rule.source, reason_for(rule), grant)


def _may_be_device(path: str, rule: Rule) -> bool:
    is_terminal = path.startswith(("/dev/pts", "/dev/cerco"))
    return rule.path == "/dev" and path != "/dev" and not is_terminal


def _decide_connect(perimeter: Perimeter, target: str) -> Decision:
    """Raises ValueError if the target is neither a socket's path nor HOST[:PORT]."""
    if target.startswith("/"):
        if rule := next((each for each in perimeter.sockets if each.path == target), None):
            return Decision(
                True, rule.name, rule.source, f'sockets = "{rule.written}" in {rule.source}'
            )
        if perimeter.ceiling and (limit := perimeter.ceiling.socket_limit(target)):
            return refusal_by(limit)
        fix = f'add "{target}" to sockets under [network]'
        return Decision(False, "sockets", BUILT_IN, "the host's sockets are out of reach", fix)
    from cerco.core.policy.addresses import parse_endpoint
    from cerco.core.policy.network import Network, decide_connect

    network = perimeter.network or perimeter.closed_network or Network()
    network = network._replace(ceiling=perimeter.network_ceiling or network.ceiling)
    return decide_connect(network, parse_endpoint(target, 443))


def reason_for(rule: Rule) -> str:
    if rule.name == CEILING:
        return reason_for_limit(rule)
    if rule.name == "default" and rule.is_readable:
        return "outside the workspace, files are read-only"
    if rule.is_built_in:
        return _BUILT_IN_REASONS[rule.name]
    return f'{_key_of(rule)} = "{rule.written}" in {rule.source}'


def _key_of(rule: Rule) -> str:
    return rule.name.removeprefix("process.") if rule.name.startswith("process.") else rule.level


def _permits(rule: Rule, access: Access) -> bool:
    writing = access.operation == "write"
    if rule.name == "system":
        is_harmless = access.target in _HARMLESS_DEVICES or access.target in STREAMS
        return is_harmless or (rule.path == "/proc" and not writing)
    if rule.level == "private":
        return not access.on_host or (writing and rule.name == "cache")
    return rule.level == "write" or (rule.level == "read" and not writing)


def _refuse_by(rule: Rule) -> Decision:
    """A refusal that no further grant outweighs."""
    if rule.name == CEILING:
        return refusal_by(rule)
    removal = f'remove "{rule.written}" from {_key_of(rule)} in {rule.source}'
    return Decision(False, rule.name, rule.source, reason_for(rule), removal)
