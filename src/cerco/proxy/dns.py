"""The sandbox's DNS responder. It gives each allowed name its own address, and asks nobody."""

import socket
from collections.abc import Callable
from ipaddress import IPv4Address

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import dns.rrset

from cerco.core.denials import Denial
from cerco.core.policy.addresses import Endpoint, parse_host
from cerco.core.policy.network import HostRule, Network, decide_connect
from cerco.proxy.refusal import blocked

MOST_NAMES = 4096
# Far from 127.0.0.x and 127.0.1.1, which programs and distributions use.
_FIRST = IPv4Address("127.77.0.1")
_LOOPBACK = IPv4Address("127.0.0.1")
_TTL = 60


class DnsResponder:
    def __init__(
        self,
        network: Network,
        listen: Callable[[IPv4Address, int], None],
        record: Callable[[Denial], None],
        *,
        answers_every_name: bool = False,
    ) -> None:
        """`listen` makes sure that something answers at an address and port. Where connections
        are observed, every name gets an address, so that the refusal can come with the port."""
        self.network, self._listen, self._record = network, listen, record
        self._answers_every_name = answers_every_name
        self.expected: list[HostRule] = []  # approved for one connection
        self._addresses: dict[str, IPv4Address] = {}
        self._names: dict[IPv4Address, str] = {}

    def name_at(self, address: object) -> str | None:
        return self._names.get(address) if isinstance(address, IPv4Address) else None

    def answer(self, packet: bytes) -> bytes | None:
        """Returns the response, or None if the packet is not a query."""
        try:
            query = dns.message.from_wire(packet, question_only=True, ignore_trailing=True)
            response = dns.message.make_response(query, recursion_available=True)
        except dns.exception.DNSException:
            return None
        if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
            response.question = []
            response.set_rcode(dns.rcode.FORMERR)
            return response.to_wire()
        (question,) = query.question
        wants_address = (question.rdtype, question.rdclass) == (dns.rdatatype.A, dns.rdataclass.IN)
        try:
            address = self._address_of(question.name.to_text(), wants_address=wants_address)
        except OSError:
            response.set_rcode(dns.rcode.SERVFAIL)
            return response.to_wire()
        if address is None:
            response.set_rcode(dns.rcode.NXDOMAIN)
        elif wants_address:
            response.answer.append(
                dns.rrset.from_text(question.name, _TTL, "IN", "A", str(address))
            )
        return response.to_wire()

    def _address_of(self, written: str, *, wants_address: bool) -> IPv4Address | None:
        try:
            name = parse_host(written)
        except ValueError:
            return None
        if not isinstance(name, str):
            return None
        ports = self.network.open_ports(name)
        ports += [port for rule in self.expected if rule.covers(name) for port in rule.ports]
        if name in ("localhost", socket.gethostname().lower()):
            return _LOOPBACK
        if not ports and name.endswith(".localhost"):
            return _LOOPBACK
        if not ports and not self._answers_every_name:
            if wants_address:
                self._refuse(name)
            return None
        if name not in self._addresses:
            if len(self._addresses) >= MOST_NAMES:
                raise OSError("too many names")
            self._addresses[name] = address = _FIRST + len(self._addresses)
            self._names[address] = name
        for port in ports:
            self._listen(self._addresses[name], port)
        return self._addresses[name]

    def _refuse(self, name: str) -> None:
        ports = [port for rule in self.network.allow if rule.covers(name) for port in rule.ports]
        decision = decide_connect(self.network, Endpoint(name, ports[0] if ports else 443))
        if decision.rule == "network":  # a look-up does not tell the port
            hint = f"{decision.suggestion} (add :PORT, unless it is 80 or 443)"
            decision = decision._replace(suggestion=hint)
        if denial := blocked(name, decision, "resolve").denial:
            self._record(denial)
