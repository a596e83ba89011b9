"""Compiling a backend's plan, and refusing one that enforces less than the policy asks."""

import sys

from cerco.api.options import Options
from cerco.backends import registry
from cerco.core import coverage
from cerco.core.backend import Overlay, Plan
from cerco.core.host.disk import Disk
from cerco.core.policy.perimeter import Perimeter


def accepted_plan(
    name: str, options: Options, enforced: Perimeter, disk: Disk, overlay: Overlay | None = None
) -> tuple[Plan, Perimeter]:
    """The backend's plan, and the perimeter that it enforces, which may have gained a proxy."""
    backend, accepted = registry.backend_named(name), set(options.accept_weaker)
    # Without a network of its own, a proxy weakens the sandbox, which must have been accepted.
    is_open = options.mode == "permissive" and not (
        enforced.network_ceiling or "accept-weaker" in enforced.forbidden
    )
    accepted |= {"network"} if is_open else set()
    wants_proxy = options.ask or (
        (options.mode != "enforce" or options.on_request)
        and (backend.has_own_network or "network" in accepted or backend.confines_to_proxy())
    )
    if enforced.network is None and wants_proxy:
        from cerco.api.networking import without_allowed_hosts

        enforced = enforced._replace(network=without_allowed_hosts(enforced))
    plan: Plan
    if enforced.disposable and sys.platform == "linux":
        from cerco.core.linux.disposable.plan import compile_plan

        plan = compile_plan(enforced, disk)
    else:
        plan = backend.compile_plan(enforced, disk, overlay)
    if enforced.ceiling:
        from cerco.backends import ceiling

        ceiling.require(name, plan.coverage, enforced, options.waived)
    once = backend.accepted_once()
    coverage.require(name, plan.coverage, {*accepted, *options.waived}, once)
    return plan, enforced
