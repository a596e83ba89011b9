"""Judging a connection by the ceiling's own network rules, apart from the policy's."""

from cerco.policy.addresses import Address, Endpoint
from cerco.policy.decision import Decision
from cerco.policy.network import Network, decide_address, decide_connect
from cerco.policy.rules import CEILING


def refuse_connect(network: Network, ceiling: Network, endpoint: Endpoint) -> Decision | None:
    if not (decision := decide_connect(ceiling, endpoint)).allowed:
        return as_refusal(decision, ceiling)
    fixed = network.fixed_addresses(endpoint.host)
    refusals = [refuse_address(network, ceiling, endpoint, address) for address in fixed]
    return refusals[0] if refusals and all(refusals) else None


def refuse_address(
    network: Network, ceiling: Network, endpoint: Endpoint, address: Address
) -> Decision | None:
    host, port = endpoint
    decisions = [decide_connect(ceiling, endpoint), decide_address(ceiling, endpoint, address)]
    # The policy's `hosts` could aim an allowed name anywhere, so that address is judged alone.
    if host in network.hosts and address not in ceiling.fixed_addresses(host):
        decisions.append(decide_connect(ceiling, Endpoint(address, port)))
    return next((as_refusal(each, ceiling) for each in decisions if not each.allowed), None)


def as_refusal(decision: Decision, ceiling: Network) -> Decision:
    reason = f"the ceiling, {ceiling.source}, does not allow it"
    if decision.rule == "network.deny":
        reason = f"{decision.reason.removesuffix(ceiling.source)}the ceiling, {ceiling.source}"
    elif decision.rule == "network.addresses":
        reason += f": {decision.reason}"
    return Decision(False, CEILING, ceiling.source, reason)
