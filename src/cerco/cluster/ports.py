"""Which of the ports that a job may connect to could lead to Ray.

Ray's workers and agents take whatever port is free, so no list of numbers would do. A port of this
machine stays open only while a program other than Ray listens there.
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from ipaddress import ip_address

from cerco.core.policy.addresses import Endpoint, bracketed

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


def _listeners(ports: Collection[int]) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for fields in map(str.split, (*_table("tcp"), *_table("tcp6"))):
        if fields[3] == _LISTENING and (port := int(fields[1][-4:], 16)) in ports:
            found.setdefault(port, []).append(f"socket:[{fields[9]}]")
    return found


def _table(name: str) -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError), open(f"/proc/self/net/{name}") as rows:
        yield from rows


def _sockets_of_ray() -> set[str]:
    """Of every process that has Ray's compiled code in memory, as far as this account can see."""
    sockets = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
            for fd in os.listdir(f"/proc/{pid}/fd") if _RAY_PROGRAM.search(maps.read()) else ():
                with contextlib.suppress(OSError):
                    sockets.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return sockets
