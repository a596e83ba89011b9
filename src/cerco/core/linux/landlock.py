"""The built-in Linux backend, for hosts without bubblewrap or user namespaces."""

import os
import sys
from collections.abc import Callable, Mapping

from cerco.core import coverage
from cerco.core.backend import Backend, Instance, LaunchOptions, Overlay, UnavailableError
from cerco.core.coverage import Coverage, partial
from cerco.core.host.disk import Disk
from cerco.core.host.light_typing import TYPE_CHECKING, NamedTuple
from cerco.core.host.paths import ancestors, is_within
from cerco.core.host.text import printable
from cerco.core.linux import gaps, run_files, seccomp
from cerco.core.linux.emulation import plan as emulating
from cerco.core.linux.emulation.plan import Emulation
from cerco.core.linux.grants import LandlockGrant, folders_above, grant_around, hidden_within_grants
from cerco.core.linux.remedies import LANDLOCK_REMEDY
from cerco.core.linux.ruleset import NEWEST_ABI, LandlockRules, PortRules, probe_abi
from cerco.core.policy.loader.tool_settings import harmless_above_workspace
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import CEILING, DENY_EXEC, Rule
from cerco.core.posix import plan_notes, run_setup
from cerco.core.posix.home import PrivateHome
from cerco.errors import BackendError, SandboxError

if TYPE_CHECKING:
    from cerco.core.linux.limiter import Limiter


_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_FIRST_WITH_PORTS = 4  # of Landlock's ABIs


class LandlockPlan(NamedTuple):
    perimeter: Perimeter
    disk: Disk
    abi: int
    grants: list[LandlockGrant]
    coverage: Mapping[str, Coverage]
    limiter: "Limiter | None"
    emulation: Emulation | None

    @property
    def warning(self) -> str | None:
        workspace = self.perimeter.workspace
        if self.perimeter.rules.is_writable(workspace) and not any(
            right == "write" and is_within(workspace, path) for path, right in self.grants
        ):
            return "a secret is hidden in the workspace, so landlock allows no new file beside it"
        return plan_notes.grant_problem(self.perimeter, self.disk)

    def ip_sockets(self, opens_network: bool = False) -> seccomp.IpSockets:
        if opens_network:
            return "any"
        if self.emulation and self.emulation.loopback:
            return "emulated"
        return "tcp" if self.perimeter.network else "none"

    def refusals(
        self, opens_network: bool = False, decoys: tuple[int, ...] = ()
    ) -> tuple[seccomp.SyscallRule, ...]:
        ip, unix = self.ip_sockets(opens_network), bool(self.perimeter.sockets)
        common = seccomp.refusals(False, self.abi, ip=ip, unix=unix, decoys=decoys)
        return common + (emulating.refusals() if self.emulation else ())

    def decoys(self, launch_options: LaunchOptions) -> tuple[int, ...]:
        """The refused socket families, for which the observer hands out dead sockets instead."""
        if launch_options.observation is None:
            return ()
        has_unix = self.abi >= 9 or self.perimeter.sockets
        has_ip = self.ip_sockets(launch_options.opens_network) in ("tcp", "any")
        return (
            *(() if has_ip else (seccomp.AF_INET, seccomp.AF_INET6)),
            *(() if has_unix else (seccomp.AF_UNIX,)),
        )

    def ports(self, *proxy: int) -> PortRules | None:
        """The host's loopback is reached directly, and all else through the proxy."""
        if self.ip_sockets() == "emulated":
            return PortRules((), ())
        if (network := self.perimeter.network) is None:
            return None
        return PortRules(network.publish, [*proxy, *network.publish, *network.loopback_ports()])

    def describe(self) -> list[tuple[str, str]]:
        grants = [(f"grant {right}", path) for path, right in self.grants]
        grants.append(("grant write", "a private $TMPDIR"))
        if emulation := self.emulation:
            grants += [("emulate", what) for what in emulation.described()]
        if self.ip_sockets() == "tcp" and (ports := self.ports()):
            grants.append(
                ("grant connect", ", ".join(["the proxy's port", *map(str, ports.connect)]))
            )
            grants += [("grant bind", str(port)) for port in ports.bind]
        return [
            *grants,
            *plan_notes.described_limits(self.perimeter),
            *seccomp.describe(self.refusals()),
        ]

    def launch(self, run: str, *, terminal: bool, launch_options: LaunchOptions) -> Instance:
        _require_landlock()
        from cerco.core.linux import bundle
        from cerco.core.linux.instance import HostServices, LinuxInstance, Restrictions

        if self.perimeter.network_ceiling or "accept-weaker" in self.perimeter.forbidden:
            launch_options = launch_options._replace(
                opens_network=False
            )  # not even in permissive mode
        tmpdir = _tmpdir_path()
        grants = [*self.grants, LandlockGrant(tmpdir, "write")]
        run_setup.prepare_cache(self.perimeter)
        grants += run_files.grants(run_files.write(self.perimeter, run, launch_options.files))
        home = PrivateHome(self.perimeter, has_mounts=False)
        try:
            home.prepare()
            init = bundle.Helper(bundle.LANDLOCK_SERVER)
        except OSError as error:
            home.close()
            raise SandboxError(f"the sandbox could not start: {printable(str(error))}") from None
        instance = LinuxInstance(
            self.perimeter, run, init, launch_options, terminal=terminal, tmpdir=tmpdir
        )
        instance.at_close.append(home.close)
        if launch_options.opens_terminals:
            from cerco.core.linux.terminals import SpareTerminals

            with instance.closing_on_failure():  # type: ignore[has-type, unused-ignore]
                instance.spare_terminals = SpareTerminals()
            grants += instance.spare_terminals.grants()
        writable = {path for path, right in grants if right == "write"}

        def is_writable(path: str) -> bool:
            return path in writable or not writable.isdisjoint(ancestors(path))

        ports = (
            None
            if launch_options.opens_network
            else self.ports(*filter(None, [launch_options.proxy_port]))
        )
        is_open = _has_hosts_x(self.perimeter)
        rules = LandlockRules(self.abi, grants, ports=ports, opens_abstract=is_open)
        decoys = self.decoys(launch_options)
        restrictions = Restrictions(
            rules, self.refusals(launch_options.opens_network, decoys), is_writable
        )
        emulation = self._launched_emulation(launch_options, tmpdir, is_writable)
        services = HostServices(self.perimeter, self.limiter, decoys=decoys, emulation=emulation)
        instance.set_up(restrictions, services, self.disk)
        return instance

    def _launched_emulation(
        self, launch_options: LaunchOptions, tmpdir: str, is_granted: Callable[[str], bool]
    ) -> Emulation | None:
        if self.emulation is None:
            return None
        assert launch_options.observation is not None, "the emulator shares the observer's listener"
        perimeter, network = self.perimeter, self.perimeter.network

        def reaches_host(address: str, port: int) -> bool:
            if network is None:
                return False
            from cerco.core.policy.addresses import Endpoint, parse_host
            from cerco.core.policy.network import decide_connect

            is_proxy = (address, port) == ("127.0.0.1", launch_options.proxy_port)
            return is_proxy or decide_connect(network, Endpoint(parse_host(address), port)).allowed

        repository = f"{perimeter.workspace}/.git"
        is_protected = repository in perimeter.git_roots and not all(
            perimeter.rules.is_writable(f"{repository}/{name}") for name in ("config", "hooks")
        )
        return self.emulation._replace(
            loopback=self.ip_sockets(launch_options.opens_network) == "emulated",
            tmpdir=tmpdir,
            # A writable folder that holds something hidden has no grant of its own.
            may_change=lambda path: is_granted(path) or perimeter.rules.is_writable(path),
            repository=repository if is_protected and self.disk.entry(repository).exists else "",
            published=network.publish if network else (),
            reaches_host=reaches_host,
        )


def confines_to_proxy() -> bool:
    """Whether a sandbox can have a proxy here and still reach nothing else."""
    abi = probe_abi()
    return abi >= _FIRST_WITH_PORTS and not emulating.obstacle(abi)


def _has_hosts_x(perimeter: Perimeter) -> bool:
    """X clients try the server's abstract socket first, and give up if they are refused."""
    sockets = (rule.written for rule in perimeter.sockets)
    return perimeter.display == "host" and any(".X11-unix/" in path for path in sockets)


def _require_landlock() -> None:
    if sys.platform != "linux" or not probe_abi():
        raise UnavailableError("this system has no Landlock", LANDLOCK_REMEDY)


def examine() -> str:
    _require_landlock()
    seccomp.compile_filter(seccomp.refusals(False, probe_abi()))
    return f"Landlock ABI {probe_abi()}"


def compile_plan(perimeter: Perimeter, disk: Disk, overlay: Overlay | None = None) -> LandlockPlan:
    if overlay:
        from cerco.core.linux.review import INSTEAD

        raise BackendError(f"the landlock backend has no mounts, which --review needs. {INSTEAD}")
    abi = probe_abi() or NEWEST_ABI
    holes, frozen = _holes(perimeter, disk), _frozen(perimeter)
    split = folders_above([*holes, *frozen])  # the folders that are granted entry by entry
    grants = grant_around(perimeter.rules, [*holes, *frozen], disk)
    rule_gaps = _rule_gaps(perimeter, grants)
    grants += _grants_to_list(perimeter, disk, split, holes) + _private_grants(perimeter)
    if found_above := harmless_above_workspace(perimeter):
        grants += [LandlockGrant(disk.resolve(path).path, "read") for path in found_above]
        # Cargo would read both the file and its copy, and double each list.
        copied = (
            d for d in perimeter.dotfiles if d.kind != "cargo" or d.sources[-1] not in found_above
        )
        perimeter = perimeter._replace(dotfiles=tuple(copied))
    grants += _device_and_socket_grants(perimeter)

    obstacle, emulation = emulating.obstacle(abi), None
    if not obstacle:
        emulation = Emulation(
            loopback=abi >= _FIRST_WITH_PORTS,
            shm=not perimeter.rules.is_writable("/dev/shm"),
            terminals=not perimeter.rules.is_writable("/dev/pts"),
        )

    found = gaps.common_gaps(perimeter, disk) | _platform_gaps(perimeter, abi)
    found |= _device_gaps(perimeter, obstacle) | _network_gaps(perimeter, abi, obstacle) | rule_gaps
    found["files.grants"] = _grant_gaps(perimeter, split, abi, found.get("files.grants"))
    is_open = abi < 9 and perimeter.sockets
    found |= gaps.display_gap(perimeter, found["sockets"] if is_open else None)
    if perimeter.display == "private":
        found["ui.display"] = Coverage("none", "a private desktop needs a /tmp of its own")
    limiter = None
    if perimeter.limits and sys.platform == "linux":
        from cerco.core.linux.limiter import Limiter

        limiter = Limiter(perimeter, has_mounts=False)
        found |= limiter.coverage()
    return LandlockPlan(
        perimeter, disk, abi, grants, coverage.complete(found, perimeter.plain), limiter, emulation
    )


def _holes(perimeter: Perimeter, disk: Disk) -> list[Rule]:
    """Hiding a path in a writable folder takes away the right to create files beside it. That is
    too high a price for a person's own rule, which is reported as unenforced instead."""
    hidden = hidden_within_grants(perimeter.rules, disk)
    return [rule for rule in hidden if rule.is_built_in or not _is_in_write(rule, perimeter)]


def _frozen(perimeter: Perimeter) -> list[Rule]:
    """A path that the ceiling makes read-only is blocked, not left for the guard to put back."""
    read_only = (rule for rule in perimeter.rules if (rule.name, rule.level) == (CEILING, "read"))
    return [rule for rule in read_only if _is_in_write(rule, perimeter)]


def _grants_to_list(
    perimeter: Perimeter, disk: Disk, split: set[str], holes: list[Rule]
) -> list[LandlockGrant]:
    """The right to list a folder reaches all beneath it, so none is given above a secret one."""
    secret = [r for r in holes if r.name in ("credentials", CEILING) or not r.is_built_in]
    unlisted = folders_above([hole for hole in secret if disk.entry(hole.path).kind == "folder"])
    return [
        LandlockGrant(folder, "list")
        for folder in sorted(split - unlisted)
        if perimeter.rules.governing(folder).is_readable and disk.entry(folder).kind == "folder"
    ]


def _private_grants(perimeter: Perimeter) -> list[LandlockGrant]:
    own = (perimeter.private_cache, *perimeter.private_folders(has_mounts=False).values())
    return [LandlockGrant("/proc", "read"), *(LandlockGrant(path, "write") for path in own)]


def _device_and_socket_grants(perimeter: Perimeter) -> list[LandlockGrant]:
    grants = [LandlockGrant(f"/dev/{name}", "device") for name in _DEVICES]
    grants += [LandlockGrant(rule.path, "device") for rule in perimeter.devices]
    grants += [LandlockGrant(rule.path, "connect") for rule in perimeter.sockets]
    if perimeter.rules.is_writable("/dev/pts"):
        grants += [LandlockGrant("/dev/pts", "device"), LandlockGrant("/dev/ptmx", "device")]
    return grants


def _is_in_write(rule: Rule, perimeter: Perimeter) -> bool:
    above = map(perimeter.rules.at, ancestors(rule.path))
    return any(each and each.level == "write" for each in above)


def _rule_gaps(perimeter: Perimeter, grants: list[LandlockGrant]) -> dict[str, Coverage]:
    """The gaps of the rules that lie beneath a grant to write, which Landlock cannot narrow."""
    writable = {path for path, right in grants if right == "write"}
    narrower = (rule for rule in perimeter.rules if rule.level != "write")
    exposed = [rule for rule in narrower if not writable.isdisjoint(ancestors(rule.path))]
    found = {}
    for name in ("files.deny", "files.globs", "files.read", DENY_EXEC):
        if not (rules := [rule for rule in exposed if rule.name == name]):
            continue
        which = plan_notes.listed(perimeter, rules)
        if name == "files.read":
            gap = f"in a writable folder, changes to a read-only path ({which}) are only undone"
            found[name] = partial(gap)
        else:
            gap = f"{which} lies in a writable folder, where Landlock cannot hide it"
            found[name] = Coverage("none", gap)
    return found


def _grant_gaps(
    perimeter: Perimeter, split: set[str], abi: int, other: Coverage | None
) -> Coverage:
    notes = [other.gap] if other else []
    if fixed := sorted(folder for folder in split if perimeter.rules.is_writable(folder)):
        notes.append(
            f"nothing can be added or removed directly in {perimeter.short(fixed[0])}, "
            "because it holds something hidden"
        )
    if abi < 2:
        notes.append("files cannot be moved between folders, only copied")
    if abi < 3:
        notes.append("truncate(2) is refused everywhere")
    notes.append("a folder above a hidden one, such as ~, cannot be listed")
    return partial("; ".join(notes))


def _unless_shared(perimeter: Perimeter, path: str, gap: str) -> Coverage:
    if perimeter.rules.is_writable(path):
        return partial("the host's is shared, as the policy asks")
    return partial(f"{gap}; --write {perimeter.short(path)} shares the host's")


def _device_gaps(perimeter: Perimeter, obstacle: str | None) -> dict[str, Coverage]:
    if not obstacle:
        shm = "it serves shm_open and sem_open, but cannot be listed or hold folders"
        found = {"shm": _unless_shared(perimeter, "/dev/shm", shm)}
        if perimeter.rules.is_writable("/dev/pts"):
            found["terminals"] = _unless_shared(perimeter, "/dev/pts", "")
        return found
    shm = f"{obstacle} there is none, so Python's multiprocessing fails"
    return {
        "files.metadata": partial(
            f"{obstacle}, chmod, touch and setfattr work on any file that you own"
        ),
        "shm": _unless_shared(perimeter, "/dev/shm", shm),
        "terminals": _unless_shared(perimeter, "/dev/pts", f"{obstacle} none can be opened"),
    }


def _network_gaps(perimeter: Perimeter, abi: int, obstacle: str | None) -> dict[str, Coverage]:
    obstacle = "before ABI 4" if abi < _FIRST_WITH_PORTS else obstacle
    only_proxy = "serves only programs that obey proxy variables"
    if not obstacle:
        return {
            "network.allow": partial(f"it {only_proxy}"),
            "loopback": partial(
                "it has only TCP, and a program on the host that finds a server's random port can "
                "connect to it"
            ),
        }
    found = {
        "network.allow": partial(f"{obstacle} it needs --accept-weaker network, and {only_proxy}"),
        "loopback": partial(f"{obstacle} no IP socket can be made, not even on loopback"),
    }
    if perimeter.network:
        found["loopback"] = partial("it is the host's, and only published ports can be bound")
        found["network"] = (
            partial(
                f"{obstacle}, the ports of the proxy and of localhost rules are open at every "
                "address, and a server on a random port can be reached from outside"
            )
            if abi >= _FIRST_WITH_PORTS
            else Coverage(
                "none", "before ABI 4, a program that ignores the proxy can reach any host"
            )
        )
    return found


def _platform_gaps(perimeter: Perimeter, abi: int) -> dict[str, Coverage]:
    signals = "their command lines can be read, and their priority lowered"
    tmp = "only $TMPDIR is private and writable, not /tmp itself"
    cache = "only $XDG_CACHE_HOME is writable, not ~/.cache itself"
    found = {
        "protected": partial("changes to them are undone moments later rather than blocked"),
        "signals": partial(
            signals if abi >= 6 else f"they can be signalled before ABI 6; {signals}"
        ),
        "tmp": _unless_shared(perimeter, "/tmp", tmp),
        "cache": _unless_shared(perimeter, perimeter.cache_path, cache),
    }
    found |= plan_notes.gaps_without_mounts(perimeter) | gaps.open_home("without mounts")
    if abi < 9 and perimeter.sockets:
        found["network.sockets"] = Coverage(
            "none", "before ABI 9, granting one opens all the host's"
        )
        found["sockets"] = partial("all are open, because network.sockets cannot be enforced")
    elif abi < 9:
        found["sockets"] = partial("before ABI 9 this closes Unix sockets made inside, too")
    elif _has_hosts_x(perimeter):
        opened = partial("the host's X server cannot be opened without all its abstract sockets")
        found["sockets"] = found["network.sockets"] = opened
    if abi < 6:
        found["cleanup"] = partial("before ABI 6 a command can kill the process that clears up")
    return found


def _tmpdir_path() -> str:
    """Short, because a Unix socket's whole path must fit in 108 bytes."""
    nested = os.environ.get("TMPDIR", "") if os.environ.get("CERCO_SANDBOX") else ""
    for folder in (nested, "/tmp", os.environ.get("TMPDIR", "")):
        if folder.startswith("/") and os.access(folder, os.W_OK | os.X_OK):
            return f"{os.path.realpath(folder)}/cerco-{os.urandom(4).hex()}"
    raise SandboxError("/tmp is not writable. Set TMPDIR to a folder that is.")


BACKEND = Backend(examine, compile_plan, confines_to_proxy=confines_to_proxy)
