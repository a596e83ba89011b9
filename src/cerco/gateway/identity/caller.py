"""An authenticated caller."""

from collections.abc import Collection
from dataclasses import dataclass, field

from cerco.gateway.config.settings import Channel
from cerco.gateway.refusal import Refusal


@dataclass(frozen=True)
class Caller:
    account: str
    channel: str
    sender: str
    # The credential's ID and end, so that a console login lasts no longer than it does.
    token: str | None = field(default=None, compare=False)
    expires: float | None = field(default=None, compare=False)
    chat: str | None = field(default=None, compare=False)  # as the chat service vouches for it


def account_on(channel: Channel, proven: Collection[str]) -> str:
    """`proven` is what the channel vouches for: the sender's ID, or the values of a claim."""
    listed = (account for value, account in channel.accounts.items() if value in proven)
    if account := next(listed, channel.account):
        return account
    raise Refusal(
        "route", "no_account", 'this sender has no account. Add one to the channel\'s "accounts".'
    )


def unauthenticated(code: str, reason: str) -> Refusal:
    return Refusal("route", code, reason, 401)
