"""One sandbox's proxy: what it is given at the start, and the listeners that serve it."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence

from cerco.core.denials import Denial
from cerco.core.host.paths import as_written, system_path
from cerco.core.policy.addresses import Address
from cerco.core.policy.network import LOCALHOST, HostRule, Network
from cerco.errors import SandboxError
from cerco.proxy.certificates import CA_VARIABLES, Roots
from cerco.proxy.client_connection import ClientConnection
from cerco.proxy.company import CompanyProxies
from cerco.proxy.dialler import Appeal, Dialler
from cerco.proxy.listeners import Listeners, MakeSocket, bound
from cerco.proxy.published import publish_port
from cerco.proxy.sandbox_listeners import SandboxListeners
from cerco.proxy.services import PROXY_USER, Services
from cerco.proxy.vault import Vault

_BUNDLE, _JAVA_STORE = "ca-bundle.pem", "truststore.p12"
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


class Proxy:
    def __init__(
        self,
        network: Network,
        environ: Mapping[str, str],
        record: Callable[[Denial], None],
        appeal: Appeal = lambda *_: None,
    ) -> None:
        self._network = network
        roots, vault = Roots(environ), Vault(network.credentials, environ)
        #: The backend makes these readable inside the sandbox. None of them holds a secret.
        self.files: dict[str, bytes] = {}
        authority = None
        if network.credentials or network.java_roots is not None:
            from cerco.proxy.authority import Authority, java_trust_store

            trusted = roots.certificates()
            if network.credentials:
                authority = Authority()
                trusted.insert(0, authority.pem)
                self.files[_BUNDLE] = b"\n".join(trusted) + b"\n"
            self.files[_JAVA_STORE] = java_trust_store([*trusted, *(network.java_roots or ())])
        dialler = Dialler(network, CompanyProxies(environ), roots, appeal=appeal)
        self._services = Services(dialler, vault, authority, password=None, record=record)
        self._listeners = Listeners()
        #: Maps each published port that was taken on the host to the port that is used instead.
        self.moved_ports: dict[int, int] = {}
        self._port: int | None = None
        self._sandbox_listeners: SandboxListeners | None = None

    def listen_on_host(self, ports: Sequence[int] = (0,)) -> int:
        """Listens on the first free port. Other users can reach it too, so it has a password."""
        self._services = self._services._replace(password=os.urandom(16).hex())
        problem: object = None
        for port in ports:
            try:
                return self._listen_as_proxy(bound(socket.socket(), LOCALHOST[0], port))
            except OSError as error:
                problem = error.strerror
        raise SandboxError(
            f"the proxy found no free port ({problem}). Close another sandbox, and try again."
        )

    def listen_inside(
        self,
        make_socket: MakeSocket,
        *,
        answers_every_name: bool = False,
        opened: Sequence[socket.socket] = (),
    ) -> None:
        """Listens in the sandbox's own network namespace. `opened` has the proxy's socket and the
        resolver's, if they are bound already."""
        listener, resolver = opened or (None, None)
        try:
            self._sandbox_listeners = SandboxListeners(
                self._services, self._listeners, make_socket, answers_every_name=answers_every_name
            )
            self._sandbox_listeners.open(resolver)
            if listener is None:
                listener = bound(make_socket(socket.AF_INET, socket.SOCK_STREAM), LOCALHOST[0], 0)
            self._listen_as_proxy(listener)
        except OSError as error:
            raise SandboxError(f"cannot set up the sandbox's network: {error.strerror}.") from None
        self._make_socket = make_socket
        for port in self._network.publish:
            if (on_host := self.publish(port, port)) != port:
                self.moved_ports[port] = on_host

    def publish(self, port: int, wanted: int) -> int:
        return publish_port(self._listeners, self._make_socket, port, wanted)

    def replace(self, network: Network) -> None:
        """Take other rules while running. If they take anything away, connections are cut."""
        dialler = self._services.dialler
        old, dialler.network = dialler.network, network
        if _reach(old.allow) - _reach(network.allow) or _reach(network.deny) - _reach(old.deny):
            self._listeners.abort_each(ClientConnection)
        try:
            if self._sandbox_listeners:
                self._sandbox_listeners.replace(network)
        except OSError as error:
            raise SandboxError(f"cannot listen for a host inside: {error.strerror}.") from None

    def widen(self, network: Network, rule: HostRule) -> None:
        """Take new rules while running, and listen for what `rule` names."""
        self._services.dialler.network = network
        try:
            if self._sandbox_listeners:
                self._sandbox_listeners.widen(network, rule)
        except OSError as error:
            raise SandboxError(
                f"cannot listen for {rule.written} inside: {error.strerror}."
            ) from None

    def is_listening(self, address: Address, port: int) -> bool:
        if (address, port) == (LOCALHOST[0], self._port):
            return True
        return bool(self._sandbox_listeners and self._sandbox_listeners.is_listening(address, port))

    def will_meet(self, address: Address, port: int) -> bool:
        return bool(self._sandbox_listeners and self._sandbox_listeners.will_meet(address, port))

    def name_at(self, address: Address) -> str | None:
        return self._sandbox_listeners.name_at(address) if self._sandbox_listeners else None

    def expect(self, address: Address, port: int) -> None:
        if self._sandbox_listeners:
            self._sandbox_listeners.expect(address, port)

    def start(self) -> None:
        self._listeners.start()

    def variables(self, files_folder: str) -> dict[str, str]:
        """Leads programs to the proxy, and to its `files`, which lie in `files_folder` inside."""
        password = self._services.password
        login = f"{PROXY_USER}:{password}@" if password else ""
        env = dict.fromkeys(_PROXY_VARIABLES, f"http://{login}127.0.0.1:{self._port}")
        # Where loopback is the host's, only the proxy can add a credential to a request there.
        has_local_credential = any(
            each.host.covers(LOCALHOST[0]) for each in self._network.credentials
        )
        if not (password and has_local_credential):
            env["no_proxy"] = "localhost,127.0.0.1,::1"
        env |= {name.upper(): value for name, value in env.items()}
        if password:
            env["NODE_USE_ENV_PROXY"] = "1"
        if _BUNDLE in self.files:
            env |= dict.fromkeys(CA_VARIABLES, system_path(f"{files_folder}/{_BUNDLE}"))
        if _JAVA_STORE in self.files:
            env["JAVA_TOOL_OPTIONS"] = self._java_options(f"{files_folder}/{_JAVA_STORE}")
        return env | self._services.vault.placeholders

    def _java_options(self, trust_store: str) -> str:
        """The JVM reads neither the proxy variables nor those that name certificates."""
        password = self._services.password
        options = []
        if password and self._network.java_roots is not None:
            parts = {"Host": "127.0.0.1", "Port": self._port, "User": PROXY_USER}
            for part, value in {**parts, "Password": password}.items():
                options += [f"-D{scheme}.proxy{part}={value}" for scheme in ("http", "https")]
        return " ".join([*options, f'"-Djavax.net.ssl.trustStore={as_written(trust_store)}"'])

    def close(self) -> None:
        self._listeners.close()
        self._services.vault.close()

    def _listen_as_proxy(self, listener: socket.socket) -> int:
        services = self._services
        self._listeners.accept(listener, lambda client: ClientConnection(services, client, None))
        self._port = int(listener.getsockname()[1])
        return self._port


def _reach(rules: Sequence[HostRule]) -> set[object]:
    return {(rule.pattern, rule.port) for rule in rules}
