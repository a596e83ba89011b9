"""A launch's connections: its proxy, and what the observer sees of them.

A run in enforce mode with no network rules imports this only once it tries to connect.
"""

import contextlib
import re
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from cerco.core.backend import DNS_ADDRESS, ConnectAttempt, Instance, LaunchOptions
from cerco.core.denials import Denial
from cerco.core.linux.git_command import command_line_of
from cerco.core.policy.addresses import Address, Endpoint, class_of, parse_host
from cerco.core.policy.network import LOCALHOST, Network, decide_connect, parse_host_rule
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import Decision
from cerco.errors import SandboxError

if TYPE_CHECKING:
    from cerco.proxy.proxy import Proxy

_MOST_REMEMBERED = 1024
_APPROVED = "an approved request"
# The programs that each name under `network.registries` serves.
_PROGRAMS = {
    "npm": r"npm|npx|pnpm|pnpx|yarn|corepack|np[mx]-cli",
    "pip": r"pip[\d.]*|pipx|uv|uvx",
    "cargo": r"cargo",
    "go": r"go",
}
_INTERPRETER = re.compile(r"node|nodejs|python[\d.]*")
_MAVEN = b"org.codehaus.plexus.classworlds.launcher.Launcher"


class Networking:
    """Owns a launch's proxy, decides on the connections it refuses, and names their programs."""

    def __init__(
        self,
        policy: Perimeter,
        network: Network | None,
        environ: Mapping[str, str],
        record: Callable[[Denial], None],
        *,
        mode: str,
        ask: Callable[[str], bool] | None,
        hosts_for_once: list[str],
        has_own_network: bool,
    ) -> None:
        """Without a `network` there is no proxy, and connections are only observed."""
        self.network, self._policy = network, policy
        self._record, self._mode, self._ask = record, mode, ask
        self._has_own_network = has_own_network
        self._hosts_for_once = hosts_for_once
        # The attempts are kept by their socket's inode, to name the program behind a refusal.
        self._attempts: dict[int, ConnectAttempt] = {}
        self._last_look_up: ConnectAttempt | None = None
        self._first_close = threading.Lock()
        self._proxy: Proxy | None = None
        self._environ = environ
        if network is not None:
            self._proxy = self._new_proxy(network)

    def _new_proxy(self, network: Network) -> "Proxy":
        from cerco.proxy.proxy import Proxy

        return Proxy(network, self._environ, self._record_with_program, self._appeal)

    @property
    def _meets_every_connection(self) -> bool:
        """If so, `connect` succeeds wherever it leads, and a refusal comes from the proxy."""
        return self._mode != "enforce" or (self._ask is not None and self._has_own_network)

    def with_proxy(self, launch_options: LaunchOptions, ports: Sequence[int]) -> LaunchOptions:
        """Adds the proxy's files and port. On the host, it takes the first free of `ports`."""
        if self._proxy:
            port = None if self._has_own_network else self._proxy.listen_on_host(ports)
            is_open = self._mode == "permissive" and not self._has_own_network
            launch_options = launch_options._replace(
                files=self._proxy.files, proxy_port=port, opens_network=is_open
            )
        return launch_options

    def attach(self, instance: Instance, opened: Sequence[int] = ()) -> dict[str, str]:
        """Returns the variables that lead programs to the proxy. `opened` has the sockets of
        a `LazyProxy`, if the proxy takes over from one."""
        if self._proxy is None:
            return {}
        if self._has_own_network:
            adopt = instance.adopt_socket
            self._proxy.listen_inside(
                lambda family, kind: adopt(instance.make_socket(family, kind)),
                answers_every_name=self._meets_every_connection,
                opened=[adopt(fd) for fd in opened],
            )
        self._proxy.start()
        return self._proxy.variables(instance.files_folder)

    @property
    def moved_ports(self) -> Mapping[int, int]:
        return self._proxy.moved_ports if self._proxy else {}

    def take_over(self, instance: Instance, opened: Sequence[int]) -> None:
        """Start a proxy in a running sandbox, on the sockets of a `LazyProxy`."""
        network = without_allowed_hosts(self._policy)
        self.network, self._proxy = network, self._new_proxy(network)
        self.attach(instance, opened)

    def allow(self, target: str, *, once: bool) -> None:
        """With `once` this only listens; `hosts_for_once` says whether the connection may go on."""
        assert self._proxy is not None
        assert self.network is not None
        rule = parse_host_rule(target, "network.allow", _APPROVED)
        if not self._has_own_network and any(map(rule.covers, LOCALHOST)):
            raise SandboxError("this backend cannot open a port of the host's in a running sandbox")
        if not once:
            self.network = self.network._replace(allow=(*self.network.allow, rule))
        self._proxy.widen(self.network, rule)

    def replace(self, network: Network) -> None:
        """Take other rules. If they take anything away, every open connection is cut."""
        assert self._proxy is not None
        assert self.network is not None
        if not self._has_own_network and network.loopback_ports() != self.network.loopback_ports():
            raise SandboxError(
                "this backend cannot open or close a port of the host's loopback in a running "
                "sandbox, so nothing was changed. Use the bubblewrap backend."
            )
        self._hosts_for_once.clear()
        self.network = network
        self._proxy.replace(network)

    def publish(self, port: int, on_host: int = 0) -> int:
        """Returns the port on the host's loopback; by default a free one."""
        assert self._proxy is not None
        assert self.network is not None
        if port in self.network.publish:
            return self.moved_ports.get(port, port)
        if not self._has_own_network:
            raise SandboxError(
                "this backend cannot publish a port of a running sandbox. Put it in the policy, "
                f"as publish = [{port}] under [network], or use the bubblewrap backend."
            )
        proxy, loopback = self._proxy, LOCALHOST[0]
        if proxy.is_listening(loopback, port) or proxy.will_meet(loopback, port):
            raise SandboxError(
                f"port {port} inside leads out of the sandbox, so no server can have it. Use "
                "another."
            )
        return self._proxy.publish(port, on_host)

    def close(self) -> None:
        if self._first_close.acquire(blocking=False) and self._proxy:
            self._proxy.close()

    def _appeal(
        self, endpoint: Endpoint, refusal: Decision, address: Address | None
    ) -> Network | None:
        """Returns rules that let one refused connection through to `address`, or else None."""
        network = self.network
        assert network is not None
        if refusal.rule == "ceiling":
            return None
        for target in self._hosts_for_once.copy() if address is None else ():
            wider = network._replace(allow=(*network.allow, parse_host_rule(target)))
            if decide_connect(wider, endpoint).allowed:
                with contextlib.suppress(ValueError):  # another connection was quicker
                    self._hosts_for_once.remove(target)
                    return wider
        targets = [endpoint, *([] if address is None else [Endpoint(address, endpoint.port)])]
        allow = (*network.allow, *(parse_host_rule(str(each), "network.allow") for each in targets))
        if self._mode == "permissive":
            lenient = network._replace(allow=allow, deny=())
            places = [address] if address else lenient.fixed_addresses(endpoint.host)
            by_address = [parse_host_rule(str(Endpoint(each, endpoint.port))) for each in places]
            lenient = lenient._replace(allow=(*allow, *by_address))
            # A cloud's metadata service is a credential store.
            is_store = any(class_of(each) == "metadata" for each in places)
            if is_store or not all(decide_connect(lenient, each).allowed for each in targets):
                return None
            self._record_with_program(_denial(endpoint, refusal, is_blocked=False))
            return lenient
        if self._ask and refusal.rule != "network.deny" and self._ask(str(targets[-1])):
            return network._replace(allow=allow)
        return None

    def on_connect(self, attempt: ConnectAttempt) -> None:
        """Gets the proxy to meet the connection, or says what will become of it without one."""
        address, port, proxy = parse_host(attempt.address), attempt.port, self._proxy
        if isinstance(address, str) or not port:
            return
        if (attempt.address, port) == DNS_ADDRESS:
            self._last_look_up = attempt
            return
        self._attempts[attempt.inode] = attempt
        if len(self._attempts) > _MOST_REMEMBERED:
            del self._attempts[next(iter(self._attempts))]
        address = LOCALHOST[address.version == 6] if address.is_unspecified else address
        if proxy and proxy.is_listening(address, port):
            return
        name = proxy.name_at(address) if proxy else None
        network = self.network or without_allowed_hosts(self._policy)
        if (
            address.is_loopback
            and name is None
            and (port in network.publish or not attempt.only_host_listens())
        ):
            return
        if proxy and self._has_own_network and self._meets_every_connection:
            with contextlib.suppress(OSError, SandboxError):
                proxy.expect(address, port)
            return
        if proxy and proxy.will_meet(address, port):
            return
        endpoint = Endpoint(name or address, port)
        if not (decision := decide_connect(network, endpoint)).allowed:
            is_blocked = proxy is None or self._mode != "permissive"
            self._record_by(attempt, _denial(endpoint, decision, is_blocked=is_blocked))

    def refuse_client(self, fd: int, attempt: ConnectAttempt) -> None:
        """For a sandbox that can have no proxy: learn the host from a client, and refuse it."""
        from cerco.proxy.closed import refuse

        network = without_allowed_hosts(self._policy)
        refuse(socket.socket(fileno=fd), network, partial(self._record_by, attempt))

    def _record_with_program(self, denial: Denial) -> None:
        is_look_up = denial.operation == "resolve"
        self._record_by(self._last_look_up if is_look_up else self._served_attempt(), denial)

    def _record_by(self, attempt: ConnectAttempt | None, denial: Denial) -> None:
        if attempt is None:
            self._record(denial)
            return
        fix = denial.suggestion
        registry = _registry_of(attempt.pid) if fix and denial.rule == "network" else None
        if registry and registry not in self._policy.registries:
            fix = f"--registry {registry}, or for this host alone {fix}"
        elif fix and "git-push" not in self._policy.presets and _is_ssh_for_git(attempt.pid):
            fix = f"--preset git-push, if this is your origin; or without your key, {fix}"
        self._record(denial._replace(program=attempt.program, suggestion=fix))

    def _served_attempt(self) -> ConnectAttempt | None:
        """Finds the attempt behind the connection that this thread serves, by its client's port."""
        from cerco.proxy.listeners import served

        port = getattr(served, "client_port", None)
        if not port:
            return None
        attempts = self._attempts.copy()
        latest_pids = list(dict.fromkeys(each.pid for each in reversed(attempts.values())))
        # The processes share their tables, so the first one that is still alive will do.
        for pid in latest_pids[:4]:
            with contextlib.suppress(OSError):
                inodes = _sockets_at(port, pid)
                return next((attempts[inode] for inode in inodes if inode in attempts), None)
        return None


def _sockets_at(port: int, pid: int) -> Iterator[int]:
    """Yields the inodes of the TCP sockets with this local port, in that process's network."""
    for table in ("tcp", "tcp6"):
        with open(f"/proc/{pid}/net/{table}") as rows:
            for fields in map(str.split, rows):
                if fields[1].endswith(f":{port:04X}"):
                    yield int(fields[9])


def without_allowed_hosts(perimeter: Perimeter) -> Network:
    """The rules for a proxy that a policy with no network rule gets all the same."""
    return (perimeter.closed_network or Network())._replace(ceiling=perimeter.network_ceiling)


def _denial(endpoint: Endpoint, decision: Decision, *, is_blocked: bool) -> Denial:
    fix, reason = decision.suggestion, decision.reason
    return Denial(
        "network", "connect", str(endpoint), decision.rule, is_blocked, 1, None, fix, reason
    )


def _is_ssh_for_git(pid: int) -> bool:
    return bool(re.search(rb"\0git-(receive|upload)-pack '", command_line_of(pid)))


def _registry_of(pid: int) -> str | None:
    command = command_line_of(pid)
    if _MAVEN in command:
        return "maven"
    words = command.decode(errors="replace").split("\0")
    if not any(words[1:]):
        words = words[0].split()  # npm makes its command line one title
    names = [re.sub(r"\.c?js$", "", word.rpartition("/")[2]) for word in words]
    names = [name for name in names if not name.startswith("-")]
    program = "".join(names[1:2] if names and _INTERPRETER.fullmatch(names[0]) else names[:1])
    return next((name for name, each in _PROGRAMS.items() if re.fullmatch(each, program)), None)
