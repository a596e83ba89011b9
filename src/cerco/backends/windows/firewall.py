"""The filters that leave the dedicated account only Cerco's proxy.

They go straight into the Windows Filtering Platform, so they hold with Windows Firewall switched
off, and no rule of its own outweighs them. Changing them needs an administrator: hence fixed ports.

They leave two ways out, which together are the `network.dns` gap:

- Windows resolves names in a service that they do not bind. No documented way to stop that for one
  account was found: Microsoft describes the filtering layer for name resolution only as a way to
  query recent names.
- They identify a connection by its token. srt, whose filters are alike, reports that a program can
  connect anywhere by taking the anonymous token, or a copy of its own without the account's SID,
  and that only a machine-wide filter would stop it.
"""

import uuid
from typing import Literal, NamedTuple

# Below the range from which Windows and Hyper-V take ports.
PROXY_PORTS = range(47600, 47664)

Layer = Literal["connect IPv4", "connect IPv6", "accept IPv4", "accept IPv6"]

_NAMESPACE = uuid.UUID("5d1f0c0e-7a43-4b7e-9a55-0ce7c0f1e7a1")


class FirewallFilter(NamedTuple):
    layer: Layer
    action: Literal["permit", "block"]
    weight: int  # the heaviest that matches decides
    ports: range | None = None  # TCP, at 127.0.0.1

    def describe(self) -> tuple[str, str]:
        where = f", TCP to 127.0.0.1:{self.ports[0]}-{self.ports[-1]}" if self.ports else ""
        return f"firewall {self.action}", self.layer + where

    def key(self, account: str) -> uuid.UUID:
        return uuid.uuid5(_NAMESPACE, f"{account} {self.layer} {self.action}")


FILTERS = (
    FirewallFilter("connect IPv4", "block", 1),
    FirewallFilter("connect IPv6", "block", 1),
    FirewallFilter("accept IPv4", "block", 1),
    FirewallFilter("accept IPv6", "block", 1),
    FirewallFilter("connect IPv4", "permit", 2, PROXY_PORTS),
)


def sublayer_key(account: str) -> uuid.UUID:
    return uuid.uuid5(_NAMESPACE, account)
