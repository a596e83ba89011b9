"""Host names and addresses in one spelling each, and which addresses are public."""

import re
from ipaddress import IPv4Address, IPv6Address, ip_network
from typing import Literal, NamedTuple

Address = IPv4Address | IPv6Address
HostName = str | Address
AddressClass = Literal["public", "loopback", "private", "link-local", "metadata", "reserved"]

# From IANA's special-purpose registries, as `is_global` differs between Python releases.
# The first class that holds an address is its class.
_RANGES: dict[AddressClass, str] = {
    "metadata": """169.254.169.254/32 169.254.170.2/32 168.63.129.16/32 100.100.100.200/32
        192.0.0.192/32 fd00:ec2::/32 fd20:ce::254/128""",
    "loopback": "127.0.0.0/8 ::1/128",
    "link-local": "169.254.0.0/16 fe80::/10",
    "private": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 198.18.0.0/15 fc00::/7",
    "reserved": """0.0.0.0/8 192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 198.51.100.0/24
        203.0.113.0/24 224.0.0.0/3 2001::/23 2001:db8::/32 3fff::/20""",
    "public": "0.0.0.0/0 2000::/3",
}
SCHEME_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443, "ssh": 22, "git": 9418}
_CLASSES = [(ip_network(text), name) for name, texts in _RANGES.items() for text in texts.split()]
METADATA = [network for network, name in _CLASSES if name == "metadata"]
_DOCUMENTATION = [*map(ip_network, ("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24"))]
_NAT64 = ip_network("64:ff9b::/96")
_NUMBER = re.compile(r"0x[0-9a-f]*|[0-9]+")
_LABEL = re.compile(r"[a-z0-9_][a-z0-9_-]{0,62}")


class Endpoint(NamedTuple):
    host: HostName
    port: int

    def __str__(self) -> str:
        return f"{bracketed(self.host)}:{self.port}"


def bracketed(host: HostName) -> str:
    return f"[{host}]" if isinstance(host, IPv6Address) else str(host)


def embedded(address: Address) -> Address:
    """The IPv4 address to which a translated IPv6 one leads, or the address itself."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[12:])
    return address.ipv4_mapped or address.sixtofour or address


def class_of(address: Address) -> AddressClass:
    address = embedded(address)
    return next((name for network, name in _CLASSES if address in network), "reserved")


def may_hold_a_mirror(address: Address) -> bool:
    """Companies use private addresses, and transparent caches borrow the documentation ranges."""
    is_borrowed = any(address in network for network in _DOCUMENTATION)
    return is_borrowed or class_of(address) in ("private", "loopback")


def parse_host(text: str) -> HostName:
    """Raises ValueError for anything that another program could read differently."""
    if len(text) > 300:
        raise ValueError("that is too long for a host name")
    if ":" in text or text.startswith("["):
        return _ipv6(text)
    labels = _ascii(text).lower().removesuffix(".").split(".")
    if _NUMBER.fullmatch(labels[-1]):
        return _ipv4(labels)
    name = ".".join(labels)
    if len(name) > 253 or not all(map(_LABEL.fullmatch, labels)):
        raise ValueError("that is not a host name, such as api.example.com")
    return name


def parse_endpoint(text: str, default_port: int) -> Endpoint:
    host, port = split_port(text)
    return Endpoint(parse_host(host), port or default_port)


def split_port(text: str) -> tuple[str, int | None]:
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]") or (":" in host and "]" not in host and "/" not in host):
        return text, None
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise ValueError("a port is one number from 1 to 65535")
    return host, int(port)


def split_url(url: str) -> tuple[str, int]:
    """Raises ValueError if it names no port, and its scheme has none."""
    from urllib.parse import urlsplit

    parts = urlsplit(url)
    host, port = split_port(parts.netloc.rpartition("@")[2])
    if not (port := port or SCHEME_PORTS.get(parts.scheme)):
        raise ValueError("that URL names no port; write HOST:PORT")
    return host, port


def _ascii(name: str) -> str:
    if name.isascii():
        return name
    import idna

    try:
        return idna.encode(name, uts46=True).decode()
    except ValueError:
        raise ValueError("that is not an international host name; retype it") from None


def _ipv6(text: str) -> Address:
    inner = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    try:
        if not re.fullmatch(r"[0-9a-fA-F:.]+", inner):  # the class would accept a zone
            raise ValueError
        address = IPv6Address(inner)
    except ValueError:
        raise ValueError("that is neither HOST:PORT nor an IPv6 address, such as [::1]") from None
    return address.ipv4_mapped or address


def _ipv4(parts: list[str]) -> IPv4Address:
    """As inet_aton reads it: 127.1, 0x7f.0.0.1, 0177.0.0.1 and 2130706433 are one address."""
    try:
        if len(parts) > 4 or not all(map(_NUMBER.fullmatch, parts)):
            raise ValueError
        *first, last = [int(p, 16 if p[:2] == "0x" else 8 if p[0] == "0" else 10) for p in parts]
        return IPv4Address(bytes(first) + last.to_bytes(4 - len(first), "big"))
    except (ValueError, OverflowError):
        raise ValueError("that is neither a host name nor an IPv4 address") from None
