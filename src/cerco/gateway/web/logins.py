"""Logins to the console and the chat. None outlasts a token that it was made with."""

import secrets
import time
from typing import NamedTuple

from cerco.gateway.database import Database
from cerco.gateway.identity.caller import Caller, unauthenticated
from cerco.gateway.identity.tokens import TokenStore, hashed

LIFETIME = 8 * 3600
LOGIN_COOKIE = "cerco_session"


class WebLogin(NamedTuple):
    caller: Caller
    csrf: str


class Logins:
    def __init__(self, database: Database, tokens: TokenStore) -> None:
        self._database, self._tokens = database, tokens

    def start(self, caller: Caller) -> str:
        """Starts a login, and gives its cookie's value."""
        cookie, now = secrets.token_hex(32), time.time()
        self._database.run("DELETE FROM logins WHERE expires <= ?", now)
        self._database.insert(
            "logins",
            hash=hashed(cookie),
            csrf=secrets.token_hex(32),
            token=caller.token,
            account=caller.account,
            channel=caller.channel,
            sender=caller.sender,
            expires=min(now + LIFETIME, caller.expires or now + LIFETIME),
        )
        return cookie

    def find(self, cookie: str) -> WebLogin:
        sql = "SELECT * FROM logins WHERE hash = ? AND expires > ?"
        if (row := self._database.one(sql, hashed(cookie), time.time())) is None:
            raise unauthenticated("not_signed_in", "you are not signed in.")
        if row["token"]:
            self._tokens.check_still_valid(row["token"])
        return WebLogin(Caller(row["account"], row["channel"], row["sender"]), row["csrf"])

    def end(self, cookie: str) -> None:
        self._database.run("DELETE FROM logins WHERE hash = ?", hashed(cookie))
