"""How much of each rule a backend really enforces, and whether that is enough to run."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from cerco.core.host.light_typing import Literal, NamedTuple
from cerco.core.host.text import did_you_mean, quoted
from cerco.errors import BackendError, UsageError

DEFAULT_LIMITS = "process.defaults"
# A backend that says nothing of one of these claims to enforce it. One that says nothing of a
# plain key, which is not listed here, is taken not to enforce that.
_ALWAYS = {
    "files.write": "file contents and names change only where granted",
    "credentials": "credential stores are hidden",
    "network": "only allowed hosts can be reached",
    "children": "child processes inherit every rule",
    "files.read": "read rules",
    "files.deny": "deny rules",
    "files.globs": "globs under deny",
    "files.grants": "what is granted can be used",
    "files.metadata": "modes and times change only where granted",
    "protected": "git hooks, git config and start-up files are read-only",
    "protected.new": "no new protected file survives",
    "sockets": "the host's Unix sockets are out of reach",
    "network.allow": "every TCP client can reach an allowed host",
    "network.sockets": "granted Unix sockets can be reached, and no others",
    "signals": "the host's processes are out of reach",
    "syscalls": "dangerous system calls are closed",
    "cleanup": "no process outlives the sandbox",
    "env": "only allowed variables are passed",
    "process.timeout": "a command ends at its timeout",
    DEFAULT_LIMITS: "memory, processes and the use of disks are bounded with no setting",
    "tmp": "a private /tmp",
    "shm": "a private /dev/shm",
    "cache": "a private ~/.cache",
    "loopback": "servers started inside can be reached inside",
    "terminals": "programs can open terminals of their own",
    "ui.display": "the host's screen, clipboard and input are out of reach",
}
# These have a row only when the policy sets them.
_WHEN_SET = {
    "process.memory": "all the processes together stay within it",
    "process.processes": "no more processes and threads than that",
    "process.cpu": "all the processes together get no more CPU than that",
    "process.file_size": "no file grows past it",
    "process.tmp_size": "the private /tmp holds no more than that",
    "process.disk_reserve": "that much of each disk stays free",
    "process.deny_exec": "these programs cannot be run",
    "process.devices": "these devices can be used, and no others",
    "ui.screen": "the private desktop has this size",
}
# Known ways round a core promise. These have a row only from a backend that leaves one open.
_WAYS_ROUND = {
    "network.dns": "no name look-up leaves the sandbox",
    "files.shared": "places that anyone may write are closed too",
}
# These have a row only from a backend that falls short of them.
_WHEN_UNMET = {
    "view": "other projects, and the rest of the home, are hidden with no rule",
    "home": "a private home and /var/tmp, at their usual paths",
    "protected.home": "the host's git cannot enter a repository in the private home",
    "stores": "toolchains' stores show the host's entries and take new ones",
}
_ONLY_IN_A_VM = {"virtualization": "the processor keeps the guest apart from the host's kernel"}
RULES = {**_ALWAYS, **_WHEN_SET, **_WAYS_ROUND, **_WHEN_UNMET, **_ONLY_IN_A_VM}
CORE_PROMISES = ("files.write", "credentials", "network", "children")
# A way round must be accepted, as its promise must. Accepting the promise accepts it too.
_PROMISE_OF_WAY_ROUND = {"network.dns": "network", "files.shared": "files.write"}
# Where one of these is weak, that is the backend's doing, whatever the policy.
FUNDAMENTAL = (*CORE_PROMISES, *_PROMISE_OF_WAY_ROUND, *_ONLY_IN_A_VM)


class Coverage(NamedTuple):
    level: Literal["enforced", "partial", "none"]
    gap: str = ""


ENFORCED = Coverage("enforced")


def partial(gap: str) -> Coverage:
    return Coverage("partial", gap)


def complete(gaps: Mapping[str, Coverage], plain_keys: Iterable[str]) -> dict[str, Coverage]:
    """A row for every rule, and for each plain key that the policy sets."""
    gaps = {DEFAULT_LIMITS: Coverage("none", "only the limits that a policy sets hold"), **gaps}
    rows = {name: gaps.get(name, ENFORCED) for name in RULES if name in _ALWAYS or name in gaps}
    unknown = Coverage("none", "this backend does not apply that key")
    return rows | {name: gaps.get(name, unknown) for name in plain_keys}


def check_names(accepted: Collection[str]) -> None:
    for name in accepted:
        if name not in RULES and not _is_plain_key(name):
            hint = did_you_mean(name, list(RULES))
            raise UsageError(f"--accept-weaker: there is no rule {quoted(name)}. {hint}")


def _is_plain_key(name: str) -> bool:
    from cerco.core.policy.keys import PLAIN_KEYS

    return name in PLAIN_KEYS


def refused(coverage: Mapping[str, Coverage], accepted: Collection[str]) -> list[str]:
    """The rules that stop a run. A backend reports `none` only where it holds nothing of a rule.

    Nobody asked for the default limits or the default view, so a backend runs without them.
    """
    weaker = [
        name
        for name, (level, _) in coverage.items()
        if (level == "none" and name not in (DEFAULT_LIMITS, "view"))
        or (level == "partial" and name in (*CORE_PROMISES, *_PROMISE_OF_WAY_ROUND))
    ]
    weak_or_accepted = {*weaker, *accepted}
    return [
        name
        for name in weaker
        if name not in accepted and _PROMISE_OF_WAY_ROUND.get(name) not in weak_or_accepted
    ]


def require(
    backend: str,
    coverage: Mapping[str, Coverage],
    accepted: Collection[str],
    once: Collection[str] | None = None,
) -> None:
    """Refuse gaps that are neither `accepted` nor, by `cerco setup`, accepted `once`."""
    names = refused(coverage, [*accepted, *(once or ())])
    if not names:
        return
    gaps = "; ".join(f"{name}: {coverage[name].gap}" for name in names)
    way = f", or pass --accept-weaker {','.join(names)} to run without it."
    if once is not None and not _PROMISE_OF_WAY_ROUND.keys().isdisjoint(names):
        both = ",".join(_PROMISE_OF_WAY_ROUND)
        way += f" `cerco setup --accept-weaker {both}` accepts those two for every run."
    raise BackendError(
        f"the {backend} backend cannot enforce {gaps}. Run `cerco doctor` for how to get a "
        f"stronger backend{way}"
    )
