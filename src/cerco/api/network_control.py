"""Changing a running sandbox's network, on the word of whoever started it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cerco.api.approved import ApprovedAccess
from cerco.api.launch import Launch
from cerco.core.host.text import quoted
from cerco.core.policy.network import HostRule, Network, parse_host_rule
from cerco.core.policy.network_checks import with_login_hidden
from cerco.errors import PolicyError, SandboxError, UsageError

if TYPE_CHECKING:
    from cerco.api.networking import Networking

_SOURCE = "set_network"


class NetworkControl:
    """Carries out `publish` and `set_network`. Call its methods with `access.lock` held."""

    def __init__(self, access: ApprovedAccess, mode: str) -> None:
        self._access, self._mode = access, mode
        self._first: Network | None = None  # the rules before any change
        self._published: dict[int, int] = {}  # the host's port for each one inside
        access.on_restart = self._carry_over

    def publish(self, port: int) -> int:
        if type(port) is not int or not 0 < port < 1 << 16:
            raise UsageError(f"{port!r} is not a port. Pass a number from 1 to 65535.")
        ceiling = self._access.launch.policy.network_ceiling
        if ceiling is not None and port not in ceiling.publish:
            raise PolicyError(
                f"the ceiling, {ceiling.source}, does not let port {port} be published. Ask your "
                "administrator."
            )
        if port not in self._published:
            networking = _networking_of(self._access.launch, "publish a port")
            self._published[port] = networking.publish(port)
        return self._published[port]

    def set_rules(self, allow: Sequence[str] | None, deny: Sequence[str]) -> None:
        allowed = None if allow is None else _rules(allow, "allow")
        denied = _rules(deny, "deny")
        launch = self._access.launch
        if self._mode == "permissive":
            raise SandboxError("permissive mode lets every connection through. Use another mode.")
        if not allowed and not launch.has_proxy and launch.backend != "wsl":
            return  # it reaches nothing, and no host can be approved for it
        networking = _networking_of(launch, "change the network")
        first = self._first = self._first or networking.network or Network()
        rules = first.allow if allowed is None else allowed
        _apply(launch, networking, first._replace(allow=rules, deny=(*first.deny, *denied)))

    def _carry_over(self, old: Launch, new: Launch) -> None:
        """Repeats the changes in a new launch, which would otherwise have the policy's network."""
        if self._first and (network := old.policy.network):
            _apply(new, _networking_of(new, "keep the network's rules"), network)
        for port, on_host in self._published.items():
            _networking_of(new, "publish a port").publish(port, on_host)


def _networking_of(launch: Launch, purpose: str) -> "Networking":
    if launch.backend == "wsl" or (networking := launch.running_networking()) is None:
        raise SandboxError(
            f"the {launch.backend} backend cannot {purpose} once this sandbox has started. Put it "
            "under [network] in the policy, or use the bubblewrap backend."
        )
    return networking


def _apply(launch: Launch, networking: "Networking", network: Network) -> None:
    networking.replace(network)
    launch.set_policy(launch.policy._replace(network=network))


def _rules(hosts: Sequence[str], name: str) -> tuple[HostRule, ...]:
    if not isinstance(hosts, list | tuple) or not all(isinstance(each, str) for each in hosts):
        raise UsageError(f'{name} must be a list of hosts, such as ["example.com"].')
    rules = []
    for host in hosts:
        try:
            rules.append(parse_host_rule(host, f"network.{name}", _SOURCE))
        except ValueError as error:
            raise UsageError(f"cannot {name} {quoted(with_login_hidden(host))}: {error}.") from None
    return tuple(rules)
