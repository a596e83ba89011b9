"""How coding agents save a log-in, and how they renew it.

None of this is documented by their makers. It is what the versions in tests/agents/pins do, and
the tests compare it with them.
"""

import base64
import json
import re
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cerco.core.host.files import read_small

Table = dict[str, Any]

_LARGEST_FILE = 1 << 20


class Renewal(NamedTuple):
    """OAuth's refresh grant. Fields are named by their paths in the saved file."""

    host: str
    path: str
    refresh: str
    # The client's fields in the request. None if they are to be read from the installed program.
    client: Mapping[str, str] | None
    expiry: str = ""  # in milliseconds; without one, the access token is a JWT that tells it
    identity: str = ""
    time_renewed: str = ""
    is_form: bool = False  # otherwise the request is JSON
    # The agent's own locks, beside its file: those for a whole renewal, and those for the write.
    locks: tuple[str, ...] = ()
    write_locks: tuple[str, ...] = ()
    locks_are_folders: bool = False  # otherwise they are files, held with flock


class Login(NamedTuple):
    label: str
    file: str  # written as `presets` describes; `$own` is the agent's folder
    access: str
    renewal: Renewal | None = None
    # Files in which the person may have named another server for the key.
    settings: str = ""
    # What tells the agent inside to use its placeholder as this kind of log-in.
    variables: Callable[[Table], dict[str, str]] = lambda _: {}
    is_in_use: Callable[[Table], bool] = lambda _: True

    def access_token(self, saved: Table) -> str:
        return token_at(saved, self.access) if self.is_in_use(saved) else ""

    def secrets(self, saved: Table) -> list[str]:
        others = (self.renewal.refresh, self.renewal.identity) if self.renewal else ()
        return list(filter(None, (token_at(saved, path) for path in (self.access, *others))))

    def seconds_left(self, saved: Table) -> float:
        """The access token's remaining life, which is infinite if the file does not say."""
        if self.renewal and self.renewal.expiry:
            expiry, unit = value_at(saved, self.renewal.expiry), 1000
        else:
            expiry, unit = claims_of(self.access_token(saved)).get("exp"), 1
        is_known = isinstance(expiry, int | float) and 0 <= expiry < 1e18
        return expiry / unit - time.time() if is_known else float("inf")


def _claude_plan(saved: Table) -> dict[str, str]:
    """The plan decides which model Claude Code starts with."""
    fields = {"SUBSCRIPTION_TYPE": "subscriptionType", "RATE_LIMIT_TIER": "rateLimitTier"}
    found = {name: token_at(saved, f"claudeAiOauth.{field}") for name, field in fields.items()}
    return {f"CLAUDE_CODE_{name}": value for name, value in found.items() if value}


LOGINS = {
    "claude": Login(
        "your Claude log-in",
        "$own/.credentials.json",
        "claudeAiOauth.accessToken",
        Renewal(
            "platform.claude.com",
            "/v1/oauth/token",
            "claudeAiOauth.refreshToken",
            {"client_id": "9d1c250a-e61b-44d9-88ed-5944d1962f5e"},
            expiry="claudeAiOauth.expiresAt",
            locks=("/.oauth_refresh.lock", ".lock"),
            write_locks=("/.storage-write.lock",),
            locks_are_folders=True,
        ),
        variables=_claude_plan,
    ),
    "chatgpt": Login(
        "your ChatGPT log-in",
        "$own/auth.json",
        "tokens.access_token",
        Renewal(
            "auth.openai.com",
            "/oauth/token",
            "tokens.refresh_token",
            {"client_id": "app_EMoamEEZ73f0CkXaXp7hrann"},
            identity="tokens.id_token",
            time_renewed="last_refresh",
            locks=("/auth.lock",),
            write_locks=("/auth.json.lock",),
        ),
        is_in_use=lambda saved: saved.get("auth_mode") in (None, "chatgpt"),
    ),
    "google": Login(
        "your Google log-in",
        "$own/oauth_creds.json",
        "access_token",
        Renewal(
            "oauth2.googleapis.com",
            "/token",
            "refresh_token",
            None,
            expiry="expiry_date",
            identity="id_token",
            is_form=True,
            locks=("/oauth_creds.json.lock",),  # only Cerco's; Gemini CLI has none
            locks_are_folders=True,
        ),
        variables=lambda _: {"GOOGLE_GENAI_USE_GCA": "true"},
    ),
    "codex-key": Login(
        "Codex's saved key", "$own/auth.json", "OPENAI_API_KEY", settings="$own/config.toml"
    ),
    **{
        f"opencode-{name}": Login(
            "OpenCode's saved key",
            "$data/opencode/auth.json",
            f"{name}.key",
            settings="$own/opencode.json $own/opencode.jsonc $own/config.json",
        )
        for name in ("anthropic", "openai", "google", "openrouter", "deepseek", "opencode")
    },
}


def read_login(file: str) -> Table:
    """A missing or broken file gives {}. So does any on Windows, where the locks are unknown."""
    try:
        saved = json.loads(read_small(file, _LARGEST_FILE))
    except (OSError, ValueError, RecursionError):
        return {}
    return saved if isinstance(saved, dict) and sys.platform != "win32" else {}


def value_at(table: Table, path: str) -> Any:
    value: Any = table
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def token_at(table: Table, path: str) -> str:
    """The value at `path` if a header can carry it, and otherwise an empty string."""
    value = value_at(table, path)
    return value if isinstance(value, str) and re.fullmatch(r"[!-~]+", value) else ""


def claims_of(jwt: str) -> Table:
    try:
        claims = json.loads(base64.urlsafe_b64decode(jwt.split(".")[1] + "=="))
    except (IndexError, ValueError, RecursionError):
        return {}
    return claims if isinstance(claims, dict) else {}


def with_answer(login: Login, saved: Table, answer: Table) -> Table:
    """The saved file as the agent would leave it after this answer to a renewal."""
    renewal, lifetime = login.renewal, answer.get("expires_in")
    assert renewal is not None
    if not isinstance(lifetime, int | float) or not 0 < lifetime < 1e9:
        lifetime = 3600
    changes = {
        login.access: token_at(answer, "access_token"),
        renewal.refresh: token_at(answer, "refresh_token"),
        renewal.identity: token_at(answer, "id_token"),
        renewal.expiry: int((time.time() + lifetime) * 1000),
        renewal.time_renewed: time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
    }
    renewed: Table = json.loads(json.dumps(saved))
    for path, value in changes.items():
        if path and value:
            above, _, name = path.rpartition(".")
            (value_at(renewed, above) if above else renewed)[name] = value
    return renewed
