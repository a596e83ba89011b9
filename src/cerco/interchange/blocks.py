"""Arithmetic on ranges of addresses, and their spelling in a rule."""

from collections.abc import Iterable
from ipaddress import ip_network

from cerco.core.policy.addresses import bracketed
from cerco.core.policy.network import Block, parse_host_rule

# Dialling an unspecified address reaches this machine too.
THIS_MACHINE = [*map(ip_network, ("127.0.0.0/8", "0.0.0.0/32", "::1/128", "::/128"))]


def parse_block(text: str) -> Block:
    """An address or a range in its standard spelling. Raises ValueError."""
    block = parse_host_rule(str(ip_network(text, strict=False))).pattern
    assert not isinstance(block, str)
    return block


def overlap(one: Block, other: Block) -> bool:
    return one.version == other.version and one.overlaps(other)


def without(block: Block, holes: Iterable[Block]) -> list[Block]:
    """The fewest ranges that cover the rest of it, in order."""
    touching = [hole for hole in holes if overlap(block, hole)]
    if not touching:
        return [block]
    if any(hole.prefixlen <= block.prefixlen for hole in touching):
        return []
    return [each for half in block.subnets() for each in without(half, touching)]


def spelled(target: Block | str, port: int | None = None) -> str:
    if not isinstance(target, str):
        address = bracketed(target.network_address)
        target = address if target.num_addresses == 1 else f"{address}/{target.prefixlen}"
    return f"{target}:{port}" if port else target
