"""The proxy in this process, with a made-up resolver and connections that stay on loopback."""

import http.client
import select
import socket
import ssl
import struct
import sys
from ipaddress import ip_address

from cerco.core.denials import DenialsByCommand
from cerco.core.policy.addresses import parse_endpoint
from cerco.core.policy.network import Credential, Network, parse_host_rule
from cerco.core.policy.requests import parse_request_rule
from cerco.proxy import stream
from cerco.proxy.authority import Authority
from cerco.proxy.certificates import Roots
from cerco.proxy.client_connection import ClientConnection
from cerco.proxy.company import CompanyProxies
from cerco.proxy.dialler import Dialler, connect
from cerco.proxy.listeners import Listeners
from cerco.proxy.services import ClientTimeouts, Services
from cerco.proxy.vault import Vault
from servers import company_ca

LOOPBACK = ip_address("127.0.0.1")
PUBLIC = "1.2.3.4"  # only ever given to the rig's connector
WAYS = ("connect", "socks", "direct")


def credential(env="TOKEN", host="svc.test", allow=None, header=None, username=None):
    requests = allow and tuple(map(parse_request_rule, allow))
    return Credential(env, parse_host_rule(host, "credentials", "test"), requests, header, username)


def network(allow=("svc.test",), deny=(), hosts=(), credentials=(), relayed=()):
    return Network(
        allow=(
            *(parse_host_rule(each, "network.allow", "test") for each in allow),
            *(each.host for each in credentials),
        ),
        deny=tuple(parse_host_rule(each, "network.deny", "test") for each in deny),
        hosts={name: ip_address(to) for name, to in dict(hosts).items()},
        credentials=tuple(credentials),
        relayed=tuple(parse_endpoint(each, 443) for each in relayed),
    )


class Rig:
    """Whatever is dialled leads to `server`, or to the one in `ports` for that port."""

    def __init__(self, server, environ, *, answers=(PUBLIC,), timeouts=None, **rules):
        self.server, self.ports, self.answers = server, {}, answers
        self.looked_up, self.dialled, self.ledger = [], [], DenialsByCommand()
        policy = network(**rules)
        self.services = Services(
            Dialler(policy, CompanyProxies(environ), Roots(environ), self._resolve, self._connect),
            Vault(policy.credentials, environ),
            Authority() if policy.credentials else None,
            None,
            self.ledger.record,
            timeouts or ClientTimeouts(),
        )
        self.listeners, self._clients, self._is_closed = Listeners(), [], False
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = listener.getsockname()
        self._serve(listener, None)
        self.listeners.start()

    def close(self):
        if not self._is_closed:
            self._is_closed = True
            self.listeners.close()
        for client in self._clients:
            client.close()

    def _resolve(self, name):
        self.looked_up.append(name)
        return [ip_address(each) for each in self.answers]

    def _connect(self, address, port, seconds):
        self.dialled.append((str(address), port))
        if (server := self.ports.get(port, self.server)) is None:
            raise ConnectionRefusedError
        return connect(LOOPBACK, server.port, seconds)

    def _serve(self, listener, endpoint):
        self.listeners.accept(
            listener, lambda each: ClientConnection(self.services, each, endpoint)
        )

    def refused(self):
        return [denial.rule for denial in self.ledger.rest()]

    def client(self, address=None):
        self._clients.append(client := socket.create_connection(address or self.address, 30))
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return client

    def tunnel(self, target="svc.test:443", way="connect"):
        endpoint = parse_endpoint(target, 443)
        if way == "direct":
            # The client connects first, or a prompt refusal could come as an error of `connect`.
            listener = socket.create_server(("127.0.0.1", 0))
            client = self.client(listener.getsockname())
            self._serve(listener, endpoint)
            return client
        client = self.client()
        if way == "socks":
            name, port = str(endpoint.host).encode(), endpoint.port.to_bytes(2, "big")
            client.sendall(b"\5\1\0\5\1\0\3" + bytes([len(name)]) + name + port)
            assert read_exactly(client, 12)[:4] == b"\5\0\5\0"
        else:
            client.sendall(request(target, "CONNECT", target))
            assert read_head(client).startswith(b"HTTP/1.1 200")
        return client

    def tls(self, target="svc.test:443", name="svc.test", way="connect", *, terminated=False):
        """Trusts one CA only, which shows who ends the TLS."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority = self.services.authority if terminated else company_ca()
        context.load_verify_locations(cadata=authority.pem.decode())
        context.check_hostname = False
        client = context.wrap_socket(self.tunnel(target, way), server_hostname=name)
        self._clients.append(client)
        return client

    def get(self, url="http://svc.test/", method="GET", **options):
        return ask(self.client(), url, method, url.split("/")[2], **options)


def request(target="/", method="GET", host="svc.test", headers=(), body=b""):
    headers = {"Host": host, **({"Content-Length": len(body)} if body else {}), **dict(headers)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{method} {target} HTTP/1.1\r\n{lines}\r\n".encode("latin-1") + body


def ask(client, target="/", method="GET", host="svc.test", **options):
    client.sendall(request(target, method, host, **options))
    return answer(client, method)


def answer(client, method="GET"):
    """The response, with its `body`."""
    with http.client.HTTPResponse(client, method=method) as response:
        response.begin()
        response.body = response.read()
    return response


def read_exactly(client, size):
    data = bytearray()
    while len(data) < size and (more := client.recv(size - len(data))):
        data += more
    return bytes(data)


def read_head(client):
    head = b""
    while not head.endswith(b"\r\n\r\n") and (more := client.recv(1)):
        head += more
    return head


def read_all(client):
    return b"".join(iter(lambda: client.recv(1 << 20), b""))


def end(connection, how):
    """Once everything has been sent."""
    if how == "reset":
        connection.setsockopt(socket.IPPROTO_TCP, stream._TCP_NOTSENT_LOWAT, 1)
        select.select([], [connection], [], 30)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


# Under Wine a reset arrives as a clean end.
BROKEN_OFF = ("reset", "clean") if sys.platform == "win32" else ("reset",)


def to_the_end(connection):
    data = bytearray()
    try:
        while more := connection.recv(1 << 20):
            data += more
    except ConnectionResetError:
        return bytes(data), "reset"
    return bytes(data), "clean"
