"""Bearer tokens. Only their hashes are stored."""

import hashlib
import re
import secrets
import sqlite3
import time
from collections.abc import Sequence

from cerco.gateway.config.settings import TOKEN_CHANNEL
from cerco.gateway.database import Database
from cerco.gateway.identity.caller import Caller, unauthenticated
from cerco.tenancy import NAME

TOKEN = re.compile(rf"cerco_({NAME})_[0-9a-f]{{64}}")


def hashed(secret: str) -> str:
    """A token holds 256 random bits, so a salt or a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class TokenStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def issue(self, tenant: str, account: str, lifetime: float | None) -> str:
        token, now = f"cerco_{tenant}_{secrets.token_hex(32)}", time.time()
        with self._database.transaction(synced=True):
            self._database.insert(
                "tokens",
                id=secrets.token_hex(6),
                hash=hashed(token),
                account=account,
                created=now,
                expires=lifetime and now + lifetime,
            )
        return token

    def revoke(self, id_or_token: str) -> bool:
        with self._database.transaction(synced=True):
            sql = "UPDATE tokens SET revoked = coalesce(revoked, ?) WHERE id = ? OR hash = ?"
            done = self._database.run(sql, time.time(), id_or_token, hashed(id_or_token))
        return done.rowcount > 0

    def listed(self) -> Sequence[sqlite3.Row]:
        return self._database.all("SELECT * FROM tokens ORDER BY created")

    def caller(self, token: str) -> Caller:
        return _holder(self._database.one("SELECT * FROM tokens WHERE hash = ?", hashed(token)))

    def check_still_valid(self, token_id: str) -> None:
        _holder(self._database.one("SELECT * FROM tokens WHERE id = ?", token_id))


def status_of(row: sqlite3.Row) -> str:
    if row["revoked"]:
        return "revoked"
    return "expired" if row["expires"] and row["expires"] <= time.time() else "valid"


def _holder(row: sqlite3.Row | None) -> Caller:
    state = "unknown" if row is None else status_of(row)
    if row is None or state != "valid":
        reason = f"this token is {state}. Get one with `cerco gateway token`."
        raise unauthenticated(f"token_{state}", reason)
    return Caller(row["account"], TOKEN_CHANNEL, row["account"], row["id"], row["expires"])
