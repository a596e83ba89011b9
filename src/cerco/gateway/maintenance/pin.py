"""Asking each MCP server for its tools, to pin those that an agent uses."""

import contextlib
import secrets

from cerco import CercoError
from cerco.core.host.text import did_you_mean, quoted
from cerco.gateway.config.agent import Mcp
from cerco.gateway.config.current import CurrentConfig
from cerco.gateway.config.folder import AgentConfig
from cerco.gateway.config.pins import Pin, Pins
from cerco.gateway.identity.caller import Caller
from cerco.gateway.layers.execution import SandboxPool
from cerco.gateway.layers.external import Connections
from cerco.gateway.layers.workspace import Workspace, clear_session
from cerco.gateway.outbound import Outbound
from cerco.gateway.refusal import Refusal
from cerco.gateway.tools.upstream import Upstreams


class PinError(CercoError):
    """A server's tools cannot be pinned."""


async def offered_pins(current: CurrentConfig, agent: AgentConfig, backend: str | None) -> Pins:
    pins: Pins = {}
    offered: dict[str, dict[str, Pin]] = {}
    for name, tool in agent.settings.tools.items():
        if not isinstance(tool, Mcp):
            continue
        if tool.server not in offered:
            offered[tool.server] = await _ask(current, agent, tool.server, backend)
        theirs, wanted = offered[tool.server], tool.tool or name
        if wanted not in theirs:
            hint = did_you_mean(wanted, [quoted(each)[1:-1] for each in theirs])
            raise PinError(f"{agent.name}: {tool.server} has no tool {quoted(wanted)}. {hint}")
        pins.setdefault(tool.server, {})[wanted] = theirs[wanted]
    return pins


async def _ask(
    current: CurrentConfig, agent: AgentConfig, server: str, backend: str | None
) -> dict[str, Pin]:
    outbound, sandboxes = Outbound(current), SandboxPool(current, backend)
    upstreams = Upstreams(current, Connections(current, outbound), outbound)
    session, lease = f"trial-{secrets.token_hex(4)}", None
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(outbound.close)
        try:
            if agent.settings.servers[server].argv:
                (current.config.folder / "state").mkdir(0o700, exist_ok=True)
                stack.callback(clear_session, current.config, session)
                stack.push_async_callback(sandboxes.close)
                workspace = Workspace(current.config, agent.name, session)
                leasing = sandboxes.lease(workspace, f"server.{server}", Caller("", "", ""))
                lease = await stack.enter_async_context(leasing)
            return await upstreams.offered(upstreams.named(agent, server, lease))
        except Refusal as refusal:
            raise PinError(f"{agent.name}: {current.secrets.redact(refusal.reason)}") from None
