"""Which of the ports that a job may connect to could lead to Ray.

Ray's workers and agents take whatever port is free, so no list of numbers would do. A port of this
machine stays open only while a program other than Ray listens there.
"""

import contextlib
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from ipaddress import IPv6Address, ip_address

from cerco.core.policy.addresses import Address, Endpoint, bracketed

_RAY_PROGRAM = re.compile(rb"/ray/(_raylet\.|core/src/ray/)")
_LISTENING = "0A"


def closed_to_jobs(ports: Collection[int], known: Collection[Endpoint]) -> list[str]:
    """Rules for `network.deny`: every other node as a whole, and this machine port by port."""
    own, listeners = _own_addresses(), _listeners(ports)
    nodes = {bracketed(each.host) for each in known}
    rules = sorted(node for node in nodes - own if not node.startswith("127."))
    rays = _sockets_of_ray() if listeners else set()
    others = {port for port, sockets in listeners.items() if rays.isdisjoint(sockets)}
    places = ["127.0.0.0/8", "0.0.0.0", "[::]", *sorted(own)]
    for port in sorted(ports):
        if port not in others or any(each.port == port for each in known):
            rules += [f"{place}:{port}" for place in places]
    return rules


def _own_addresses() -> set[str]:
    found = re.findall(r"([0-9.]+)\n\s+/32 host LOCAL", "".join(_table("fib_trie")))
    found += [bracketed(ip_address(bytes.fromhex(row.split()[0]))) for row in _table("if_inet6")]
    return {"[::1]", *found}


def beyond_loopback(pids: Iterable[int]) -> set[int]:
    """The ports on which these processes listen for other machines."""
    held = _descriptors_of(pids)
    return {
        port for address, port, name in _listening() if name in held and not address.is_loopback
    }


def _listeners(ports: Collection[int]) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for _, port, name in _listening():
        if port in ports:
            found.setdefault(port, []).append(name)
    return found


def _listening() -> Iterator[tuple[Address, int, str]]:
    """Each listening socket's address, its port, and its name under /proc/PID/fd."""
    for fields in map(str.split, (*_table("tcp"), *_table("tcp6"))):
        if fields[3] == _LISTENING:
            digits, port = fields[1].split(":")
            # The kernel prints an address as 32-bit words in the machine's own byte order.
            words = (
                int(word, 16).to_bytes(4, sys.byteorder) for word in re.findall(".{8}", digits)
            )
            address = ip_address(b"".join(words))
            if isinstance(address, IPv6Address):
                address = address.ipv4_mapped or address
            yield address, int(port, 16), f"socket:[{fields[9]}]"


def _table(name: str) -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError), open(f"/proc/self/net/{name}") as rows:
        yield from rows


def is_ray(pid: int) -> bool:
    """Whether the process has Ray's compiled code in memory, as far as this account can see."""
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            return _RAY_PROGRAM.search(maps.read()) is not None
    except OSError:
        return False


def _sockets_of_ray() -> set[str]:
    return _descriptors_of(filter(is_ray, map(int, filter(str.isdigit, os.listdir("/proc")))))


def _descriptors_of(pids: Iterable[int]) -> set[str]:
    found = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    found.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return found
