"""The shape of gateway.toml."""

import itertools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cerco.core.host.text import did_you_mean, quoted
from cerco.core.policy.shape import InvalidError, Location
from cerco.gateway.config import reading, wording
from cerco.gateway.config.values import (
    Amount,
    Count,
    Header,
    Name,
    Parameters,
    ProxyUrl,
    Retention,
    Seconds,
    Secret,
    Size,
    Url,
    UrlWithQuery,
    url,
)

SETTINGS_FILE = "gateway.toml"
TOKEN_CHANNEL = "api"
# How each chat service writes the IDs of people and chats.
_ID_FORMS = {
    "slack": (r"[A-Z0-9]+", 'an ID such as "U024BE7LH" or "C0123ABCD", and not a name'),
    "telegram": (r"-?[0-9]+", 'a number such as "12345678", and not a name'),
    "whatsapp": (
        r"[1-9][0-9]*|[A-Z]{2}\.[A-Za-z0-9.]+",
        'a number such as "34600123456", with its country and no + or spaces, or a user ID',
    ),
}


@dataclass(frozen=True, kw_only=True)
class GatewayLimits:
    body: Size = 1 << 20
    output: Size = 1 << 20
    requests_per_second: Count = 1000
    sessions_per_sender: Count = 1000
    session_size: Size = 1 << 30
    session_expiry: Seconds = 24 * 3600
    approval_expiry: Seconds = 3600
    approvals_per_sender: Count = 40
    sandboxes: Count = 256
    sandboxes_per_sender: Count | None = None
    sandbox_idle: Seconds = 300
    sandbox_wait: Seconds = 10
    turns_per_sender: Count = 48
    steps: Count = 8
    history_turns: Count = 20
    file_size: Size = 20 << 20
    retention: Retention = 90 * 24 * 3600


@dataclass(frozen=True, kw_only=True)
class Price:
    """For a million tokens, in any one currency."""

    input: Amount
    output: Amount
    cached_input: Amount | None = None


@dataclass(frozen=True, kw_only=True)
class Model:
    url: Url
    name: str
    api: Literal["chat", "responses", "anthropic"] | None = None
    key: Secret | None = None
    timeout: Seconds = 120
    context: Count | None = None  # in tokens
    parameters: Parameters = field(default_factory=dict)
    price: Price | None = None


@dataclass(frozen=True, kw_only=True)
class BudgetSettings:
    per: Literal["day", "month"]
    agent: Name | None = None
    account: Name | None = None
    tokens: Count | None = None
    cost: Amount | None = None


@dataclass(frozen=True, kw_only=True)
class ProxySettings:
    url: ProxyUrl
    login: Secret | None = None  # USER:PASSWORD
    bypass: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Account:
    approves: tuple[Name, ...] = ()
    notify: dict[Name, str] = field(default_factory=dict)  # for a channel, the chat to ask in


@dataclass(frozen=True, kw_only=True)
class Route:
    account: Name
    channel: Name
    agent: Name
    senders: tuple[str, ...] | None = None
    chats: tuple[str, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Channel:
    account: Name | None = None  # of whoever `accounts` does not list
    accounts: dict[str, Name] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Oidc(Channel):
    kind: Literal["oidc"] = "oidc"
    issuer: str
    audience: str
    jwks: UrlWithQuery | None = None
    sender_claim: str = "sub"
    account_claim: str | None = None
    client_id: str | None = None
    client_secret: Secret | None = None
    scopes: tuple[str, ...] = ("openid", "profile", "email")
    graph: Url | None = None


@dataclass(frozen=True, kw_only=True)
class Chat(Channel):
    api: Url
    token: Secret
    answers: Literal["addressed", "mentioned", "all"] = "addressed"  # in a group


@dataclass(frozen=True, kw_only=True)
class Slack(Chat):
    kind: Literal["slack"] = "slack"
    team: str
    signing_secret: Secret | None = None
    app_token: Secret | None = None  # for Socket Mode


@dataclass(frozen=True, kw_only=True)
class Telegram(Chat):
    kind: Literal["telegram"] = "telegram"
    secret_token: Secret | None = None
    polling: bool = False


@dataclass(frozen=True, kw_only=True)
class WhatsApp(Chat):
    kind: Literal["whatsapp"] = "whatsapp"
    phone_number_id: Name
    app_secret: Secret
    verify_token: Secret


@dataclass(frozen=True, kw_only=True)
class ConnectionSettings:
    url: Url
    scopes: tuple[str, ...]
    agents: tuple[Name, ...]
    token: Secret | None = None
    header: Header | None = None
    idempotency_header: Header = "Idempotency-Key"
    timeout: Seconds = 20


@dataclass(frozen=True, kw_only=True)
class GatewaySettings:
    tenant: Name
    url: Url | None = None  # at which people reach the gateway
    language: Name = "en"
    phrases: dict[Name, dict[str, str]] = field(default_factory=dict)
    limits: GatewayLimits = GatewayLimits()
    proxy: ProxySettings | None = None
    model: Model | None = None
    models: dict[Name, Model] = field(default_factory=dict)
    budgets: dict[Name, BudgetSettings] = field(default_factory=dict)
    accounts: dict[Name, Account] = field(default_factory=dict)
    channels: dict[Name, Oidc | Slack | Telegram | WhatsApp] = field(default_factory=dict)
    routes: dict[Name, Route] = field(default_factory=dict)
    connections: dict[Name, ConnectionSettings] = field(default_factory=dict)


def load_settings(folder: Path) -> GatewaySettings:
    return reading.load(
        folder / SETTINGS_FILE,
        GatewaySettings,
        lambda settings: _check(settings, agent_names(folder)),
    )


def agent_names(folder: Path) -> list[str]:
    found = (folder / "agents").glob("*/")
    return sorted(each.name for each in found if not each.name.startswith("."))


def require_known(name: str, known: Collection[str], what: str, key: Location) -> None:
    if name not in known:
        hint = did_you_mean(name, sorted(known)) if known else "Define it first."
        raise InvalidError(key, f"names {quoted(name)}, which is not {what}. {hint}")


def _check(settings: GatewaySettings, agents: list[str]) -> None:
    named_agents = [
        *((("accounts", n, "approves"), each.approves) for n, each in settings.accounts.items()),
        *((("connections", n, "agents"), each.agents) for n, each in settings.connections.items()),
        *((("routes", n, "agent"), (each.agent,)) for n, each in settings.routes.items()),
        *((("budgets", n, "agent"), (x.agent,)) for n, x in settings.budgets.items() if x.agent),
    ]
    for key, names in named_agents:
        for agent in names:
            require_known(agent, agents, "a folder in agents", key)
    for name, connection in settings.connections.items():
        if connection.header and not connection.token:
            raise InvalidError(("connections", name, "header"), 'needs a "token" to carry.')
    for name, account in settings.accounts.items():
        chats = [each for each, channel in settings.channels.items() if isinstance(channel, Chat)]
        for channel in account.notify:
            require_known(channel, chats, "a chat channel", ("accounts", name, "notify"))
        if account.notify and not account.approves:
            raise InvalidError(("accounts", name, "notify"), 'needs "approves" beside it.')
    wording.check_phrases(settings.phrases)
    wording.check_language(settings.language, settings.phrases)
    _check_budgets(settings)
    _check_channels(settings)
    _check_routes(settings)


def _check_budgets(settings: GatewaySettings) -> None:
    models = [*settings.models.values(), *filter(None, [settings.model])]
    for name, budget in settings.budgets.items():
        key = ("budgets", name)
        if budget.account:
            require_known(budget.account, settings.accounts, "an account", (*key, "account"))
        if budget.tokens is None and budget.cost is None:
            raise InvalidError(key, 'needs "tokens", "cost" or both.')
        if budget.cost is not None and not all(model.price for model in models):
            raise InvalidError((*key, "cost"), 'cannot be counted until every model has a "price".')


def _check_channels(settings: GatewaySettings) -> None:
    audiences = set()
    for name, channel in settings.channels.items():
        key = ("channels", name)
        if name == TOKEN_CHANNEL:
            raise InvalidError(key, "is the channel of bearer tokens. Choose another name.")
        if not channel.account and not channel.accounts:
            raise InvalidError(key, 'needs "account" or "accounts", to say who its senders are.')
        if channel.account:
            require_known(channel.account, settings.accounts, "an account", (*key, "account"))
        for account in channel.accounts.values():
            require_known(account, settings.accounts, "an account", (*key, "accounts"))
        _check_ids(channel, channel.accounts, (*key, "accounts"))
        if isinstance(channel, Oidc):
            if (channel.issuer, channel.audience) in audiences:
                raise InvalidError(key, "has another channel's issuer and audience. Merge them.")
            audiences.add((channel.issuer, channel.audience))
            _check_provider(channel, key)
        if isinstance(channel, Slack) and not (channel.signing_secret or channel.app_token):
            problem = 'needs "signing_secret" for a webhook, or "app_token" for Socket Mode.'
            raise InvalidError(key, problem)
        if isinstance(channel, Telegram) and not (channel.secret_token or channel.polling):
            raise InvalidError(key, 'needs "secret_token" for a webhook, or polling = true.')


def _check_ids(
    channel: Oidc | Slack | Telegram | WhatsApp, ids: Iterable[str], key: Location
) -> None:
    """An ID in another form would never match, so its person would get another account or agent."""
    if channel.kind in _ID_FORMS:
        pattern, wanted = _ID_FORMS[channel.kind]
        for each in ids:
            if not re.fullmatch(pattern, each):
                raise InvalidError(
                    key, f"has {quoted(each)}, which can never match. Write {wanted}."
                )


def _check_provider(channel: Oidc, key: Location) -> None:
    if channel.client_secret and not channel.client_id:
        raise InvalidError((*key, "client_secret"), 'needs "client_id" beside it.')
    if channel.graph and not channel.client_secret:
        raise InvalidError((*key, "graph"), 'needs "client_id" and "client_secret" beside it.')
    if channel.client_id or not channel.jwks:
        try:
            url(channel.issuer)
        except ValueError as error:
            problem = f"is where the provider describes itself, so {error}."
            raise InvalidError((*key, "issuer"), problem) from None


def _check_routes(settings: GatewaySettings) -> None:
    taken: dict[tuple[str, str, str | None, str | None], str] = {}
    channels = [TOKEN_CHANNEL, *settings.channels]
    for name, route in settings.routes.items():
        key = ("routes", name)
        require_known(route.account, settings.accounts, "an account", (*key, "account"))
        require_known(route.channel, channels, "a channel", (*key, "channel"))
        if route.senders == ():
            raise InvalidError((*key, "senders"), "is empty. List senders, or remove the key.")
        if route.chats == ():
            raise InvalidError((*key, "chats"), "is empty. List chats, or remove the key.")
        if route.chats and not isinstance(settings.channels.get(route.channel), Chat):
            raise InvalidError((*key, "chats"), "is only for Slack, Telegram and WhatsApp.")
        if channel := settings.channels.get(route.channel):
            _check_ids(channel, route.senders or (), (*key, "senders"))
            _check_ids(channel, route.chats or (), (*key, "chats"))
        for chat, sender in itertools.product(route.chats or (None,), route.senders or (None,)):
            other = taken.setdefault((route.account, route.channel, chat, sender), name)
            if other != name:
                raise InvalidError(
                    key, f'matches the same callers as "{other}". Remove one, or narrow it.'
                )
