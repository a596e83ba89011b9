"""`cerco gateway check`: what start-up would refuse, and where a caller's route leads."""

import contextlib
from pathlib import Path

from cerco.cli.printing import line, table
from cerco.errors import UsageError
from cerco.gateway.config.agent import Http
from cerco.gateway.config.folder import Config, load_config
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.config.settings import TOKEN_CHANNEL
from cerco.gateway.confinement import policy_for
from cerco.gateway.database import Database
from cerco.gateway.identity.caller import Caller, account_on
from cerco.gateway.layers.external import check_scopes
from cerco.gateway.layers.route import Router
from cerco.gateway.layers.tenant import Tenant, TenantError, claim_folder
from cerco.gateway.layers.tool import Tool, Toolbox
from cerco.gateway.layers.workspace import Workspace
from cerco.gateway.refusal import Refusal
from cerco.host.text import did_you_mean, quoted, say


def check(folder: Path, account: str | None, channel: str | None, sender: str | None) -> int:
    config = load_config(folder)
    settings, secrets = config.settings, Secrets(folder, config.settings)
    for agent in config.agents:
        policy_for(Workspace(config, agent, "trial"), secrets)
    if (folder / "state").exists():
        with contextlib.closing(Database(folder)) as database:
            claim_folder(database, settings.tenant)
    try:
        Tenant(settings.tenant).check_host()
    except TenantError as error:
        say(f"it would not start here: {error}")
    if (account, channel, sender) != (None, None, None):
        return _explain(config, account, channel or TOKEN_CHANNEL, sender)
    line(f"The configuration of {settings.tenant} is valid.")
    line()
    line("Routes")
    table(
        (
            name,
            f"{x.account} on {x.channel}",
            ", ".join(x.senders or ["any sender"]),
            f"-> {x.agent}",
        )
        for name, x in settings.routes.items()
    )
    for agent in config.agents:
        _show_tools(config, agent)
    if settings.model is None:
        line()
        line("There is no [model], so tool calls and MCP work, and messages are refused.")
    return 0


def _explain(config: Config, account: str | None, channel: str, sender: str | None) -> int:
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
        caller = Caller(account, channel, sender or (account if channel == TOKEN_CHANNEL else ""))
        name, route = Router(config.settings).match(caller)
    except Refusal as refusal:
        line(f"Refused at the layer {refusal.layer} ({refusal.code}): {refusal.reason}")
        return 1
    why = f"lists the sender {caller.sender}" if route.senders else "takes any sender"
    line(f"The account {account} on the channel {channel} reaches the agent {route.agent}.")
    line(f'The route "{name}" decides: it {why}.')
    _show_tools(config, route.agent)
    return 0


def _show_tools(config: Config, agent: str) -> None:
    def remark(tool: Tool) -> str:
        try:
            if isinstance(action := tool.action, Http):
                check_scopes(action, config.settings.connections[action.connection], agent)
        except Refusal as refusal:
            return f"always refused: {refusal.reason}"
        return f"approval: {tool.approval_rule}" if tool.approval else ""

    tools = Toolbox(config.agents[agent].settings).tools.values()
    line()
    line(f"Tools of {agent}")
    table((tool.name, tool.action.kind, tool.effect, remark(tool)) for tool in tools)
    has_approver = any(agent in each.approves for each in config.settings.accounts.values())
    if not has_approver and any(tool.approval for tool in tools):
        line(f'  No account has {agent} under "approves", so its requests can only expire.')
