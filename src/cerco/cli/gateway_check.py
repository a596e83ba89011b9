"""`cerco gateway check`: what start-up would refuse, and where a caller's route leads."""

import argparse
import asyncio

from cerco.cli.printing import line, table
from cerco.core.host.text import did_you_mean, quoted
from cerco.errors import UsageError
from cerco.gateway import startup
from cerco.gateway.config.agent import Http, Mcp
from cerco.gateway.config.current import CurrentConfig
from cerco.gateway.config.folder import POLICY_FILE, Config
from cerco.gateway.config.settings import TOKEN_CHANNEL
from cerco.gateway.confinement import guarded_tools
from cerco.gateway.identity.caller import Caller, account_on
from cerco.gateway.layers.execution import SandboxPool
from cerco.gateway.layers.external import check_grant
from cerco.gateway.layers.route import Router
from cerco.gateway.layers.tool import AgentTool, Toolbox
from cerco.gateway.refusal import Refusal


def check(asked: argparse.Namespace) -> int:
    """It changes nothing, so it may run beside a gateway, before a reload or an upgrade."""
    current = startup.load(asked.folder)
    config, settings = current.config, current.settings
    if (asked.account, asked.channel, asked.sender, asked.chat) != (None,) * 4:
        return _explain(
            config, asked.account, asked.channel or TOKEN_CHANNEL, asked.sender, asked.chat
        )
    startup.try_state(config)
    asyncio.run(_try_sandboxes(current, asked.backend))
    if asked.port is not None or asked.host is not None:
        startup.listen(asked.host or "127.0.0.1", asked.port or 0).close()
    line(f"The configuration of {settings.tenant} is valid.")
    line()
    line("Routes")
    table(
        (
            name,
            f"{x.account} on {x.channel}",
            ", ".join(x.senders or ["any sender"]),
            f"in {', '.join(x.chats)}" if x.chats else "",
            f"-> {x.agent}",
        )
        for name, x in settings.routes.items()
    )
    for agent in config.agents:
        _show_tools(config, agent)
    without = [x.name for x in config.agents.values() if not (x.settings.model or settings.model)]
    if without:
        line()
        line(f"There is no [model] for {', '.join(without)}, so only tool calls and MCP work.")
    return 0


async def _try_sandboxes(current: CurrentConfig, backend: str | None) -> None:
    sandboxes = SandboxPool(current, backend)
    await startup.try_sandboxes(sandboxes, current, current.config.agents)
    startup.warn_of_gaps(sandboxes)


def _explain(
    config: Config, account: str | None, channel: str, sender: str | None, chat: str | None
) -> int:
    """Exits 1 if the caller is refused."""
    channels = config.settings.channels
    if channel != TOKEN_CHANNEL and channel not in channels:
        hint = did_you_mean(channel, [TOKEN_CHANNEL, *channels])
        raise UsageError(f"there is no channel {quoted(channel)}. {hint}")
    try:
        if account is None:
            if channel == TOKEN_CHANNEL:
                raise UsageError("a token's route depends on its account. Add --account NAME.")
            account = account_on(channels[channel], [sender or ""])
        sender = sender or (account if channel == TOKEN_CHANNEL else "")
        caller = Caller(account, channel, sender, chat=chat)
        name, route = Router(config.settings).match(caller)
    except Refusal as refusal:
        line(f"Refused at the layer {refusal.layer} ({refusal.code}): {refusal.reason}")
        return 1
    why = f"lists the sender {caller.sender}" if route.senders else "takes any sender"
    why += f" in the chat {chat}" if route.chats else ""
    line(f"The account {account} on the channel {channel} reaches the agent {route.agent}.")
    line(f'The route "{name}" decides: it {why}.')
    _show_tools(config, route.agent)
    return 0


def _show_tools(config: Config, agent: str) -> None:
    own, connections = config.agents[agent], config.settings.connections

    def remark(tool: AgentTool) -> str:
        action = tool.action
        try:
            if isinstance(action, Http):
                check_grant(action.connection, connections[action.connection], agent, action.scopes)
            if isinstance(action, Mcp) and (name := own.settings.servers[action.server].connection):
                check_grant(name, connections[name], agent)
        except Refusal as refusal:
            return f"always refused: {refusal.reason}"
        remarks = [f"approval: {tool.approval_rule}"] if tool.approval else []
        if isinstance(action, Mcp):
            pinned = own.pins.get(action.server, ())
            if (action.tool or tool.name) not in pinned:
                remarks.append("not pinned")
        return "; ".join(remarks)

    tools = Toolbox(own.settings).tools.values()
    line()
    line(f"Tools of {agent}")
    table((tool.name, tool.action.kind, tool.effect, remark(tool)) for tool in tools)
    shared = own.policies[POLICY_FILE].to_dict()
    if (guarded := guarded_tools(own.settings)) and {"network", "credentials"} & set(shared):
        line(
            f"  run gets no network from {POLICY_FILE}, because {guarded[0]} needs approval for it."
        )
    has_approver = any(agent in each.approves for each in config.settings.accounts.values())
    if not has_approver and any(tool.approval for tool in tools):
        line(f'  No account has {agent} under "approves", so its requests can only expire.')
