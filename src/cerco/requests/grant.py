"""What an approval gives, and for how long."""

from typing import Literal, NamedTuple

Operation = Literal["read", "write", "connect"]
Scope = Literal["once", "sandbox", "policy"]

OPERATIONS: tuple[Operation, ...] = ("read", "write", "connect")
SCOPES: tuple[Scope, ...] = ("once", "sandbox", "policy")


class Grant(NamedTuple):
    operation: Operation
    target: str  # a real path, HOST:PORT, or HOST for ports 80 and 443
    scope: Scope

    @property
    def is_network(self) -> bool:
        return not self.target.startswith("/")

    @property
    def policy_key(self) -> str:
        if self.operation != "connect":
            return f"files.{self.operation}"
        return "network.allow" if self.is_network else "network.sockets"
