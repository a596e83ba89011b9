"""What the connections of one sandbox share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from cerco.core.denials import Denial
from cerco.proxy.dialler import Dialler
from cerco.proxy.vault import Vault

if TYPE_CHECKING:
    from cerco.proxy.authority import Authority

PROXY_USER = "cerco"


class ClientTimeouts(NamedTuple):
    """How many seconds a client may take. A server may take as long as its client will wait."""

    head: float = 15  # for the whole of a request's head or a handshake
    idle: float = 120  # before a request, and between the parts of its body


class Services(NamedTuple):
    dialler: Dialler
    vault: Vault
    authority: "Authority | None"
    password: str | None  # needed where other programs can reach the proxy's port
    record: Callable[[Denial], None]
    timeouts: ClientTimeouts = ClientTimeouts()
