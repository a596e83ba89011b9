"""Layer 2: account, channel, chat and sender come from a credential, and choose the agent.

Nothing here ever sees a body or a message. Webhooks prove their sender in `channels`.
"""

import itertools
import time

from cerco.gateway.config.settings import TOKEN_CHANNEL, GatewaySettings, Oidc, Route
from cerco.gateway.database import Database
from cerco.gateway.identity import oidc
from cerco.gateway.identity.caller import Caller, account_on, unauthenticated
from cerco.gateway.identity.tokens import TOKEN, TokenStore
from cerco.gateway.refusal import Refusal


async def authenticate(
    credential: str, tokens: TokenStore, providers: list[oidc.Provider]
) -> Caller:
    if not credential:
        raise unauthenticated("no_credential", 'send the header "Authorization: Bearer TOKEN".')
    if TOKEN.fullmatch(credential):
        return tokens.caller(credential)
    return await oidc.caller_of(credential, providers)


class Router:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._names = {
            (route.account, route.channel, chat, sender): name
            for name, route in settings.routes.items()
            for chat in route.chats or (None,)
            for sender in route.senders or (None,)
        }

    def match(self, caller: Caller) -> tuple[str, Route]:
        """A route that lists the chat comes first, and then one that lists the sender."""
        for chat, sender in itertools.product((caller.chat, None), (caller.sender, None)):
            if name := self._names.get((caller.account, caller.channel, chat, sender)):
                return name, self._settings.routes[name]
        raise Refusal(
            "route",
            "no_route",
            f'no route takes this sender of the account "{caller.account}" on the channel '
            f'"{caller.channel}". Add one under [routes] in gateway.toml.',
        )

    def agent_for(self, caller: Caller) -> str:
        self._check_account(caller)
        return self.match(caller)[1].agent

    def approved_by(self, caller: Caller) -> tuple[str, ...]:
        """The agents whose requests this caller may decide."""
        self._check_account(caller)
        account = self._settings.accounts.get(caller.account)
        if account is None or not account.approves:
            reason = f'the account "{caller.account}" is not an approver; see its key "approves".'
            raise Refusal("route", "not_an_approver", reason)
        return account.approves

    def _check_account(self, caller: Caller) -> None:
        """A waiting turn or a console login can be older than the configuration."""
        if caller.channel == TOKEN_CHANNEL:
            return
        channel = self._settings.channels.get(caller.channel)
        if isinstance(channel, Oidc) and channel.account_claim:
            # The claim is not kept, so only an account that nobody gets any more shows.
            is_current = caller.account in (channel.account, *channel.accounts.values())
        else:
            is_current = bool(channel and account_on(channel, [caller.sender]) == caller.account)
        if not is_current:
            reason = f'the channel "{caller.channel}" no longer gives this sender that account.'
            raise Refusal("route", "no_account", reason)


class PausedAgents:
    """The agents that an operator has stopped for now."""

    def __init__(self, database: Database) -> None:
        self._database = database
        # Every call looks here, and only the serving gateway writes the table.
        self.operators = {x["agent"]: x["operator"] for x in database.all("SELECT * FROM pauses")}

    def check(self, agent: str) -> None:
        if agent in self.operators:
            reason = "an operator has paused this agent, so nothing ran. Try again later."
            raise Refusal("route", "agent_paused", reason, 503, retry_after=60)

    def pause(self, agent: str, operator: str) -> None:
        with self._database.transaction(synced=True):
            self._database.run("REPLACE INTO pauses VALUES (?, ?, ?)", agent, operator, time.time())
        self.operators[agent] = operator

    def resume(self, agent: str) -> None:
        with self._database.transaction(synced=True):
            self._database.run("DELETE FROM pauses WHERE agent = ?", agent)
        self.operators.pop(agent, None)
