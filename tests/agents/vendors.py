"""Stand-ins for the services behind three subscriptions, and the files that their log-ins leave.

They take what the real programs send, which test_real_logins checks. Each is as strict as a vendor
could be: a refresh token works once, a second use ends the log-in, and answers repeat the tokens.
"""

import base64
import json
import os
import threading
import time
from urllib.parse import parse_qsl

from agents.models import Model
from servers import Handler, company_ca

ANY_HOST = "any-host.test"
JSON = {"Content-Type": "application/json"}
CLAIMS = {
    "email": "person@example.com",
    "https://api.openai.com/auth": {"chatgpt_plan_type": "plus", "chatgpt_account_id": "account"},
}
# For each preset: the log-in's file, the hosts of its API, and where it is renewed.
SERVICES = {
    "claude-code": (
        ".claude/.credentials.json",
        ["api.anthropic.com"],
        "platform.claude.com/v1/oauth/token",
    ),
    "codex": (".codex/auth.json", ["chatgpt.com"], "auth.openai.com/oauth/token"),
    "gemini-cli": (
        ".gemini/oauth_creds.json",
        ["cloudcode-pa.googleapis.com", "www.googleapis.com"],
        "oauth2.googleapis.com/token",
    ),
}
_ACCOUNT = {
    "id": "account",
    "workspace_backend_origin": "https://chatgpt.com",
    "account_routing_override": "NO_CONSTRAINT",
}
_ABOUT_THE_ACCOUNT = {
    "/backend-api/wham/accounts/check": {"accounts": [_ACCOUNT]},
    "/v1internal:loadCodeAssist": {
        "currentTier": {"id": "standard-tier"},
        "cloudaicompanionProject": "project",
    },
    "/oauth2/v2/userinfo": {"email": CLAIMS["email"]},
    "/tokeninfo": {"expires_in": 3600, "scope": "all"},
}


def answer_as_any_host():
    def choose(connection, name, _):
        connection.context = company_ca().server_context(name)

    company_ca().server_context(ANY_HOST).sni_callback = choose


class Vendor:
    def __init__(self, preset):
        self.preset = preset
        self.file, self.api_hosts, self.renewal_url = SERVICES[preset]
        self.hosts = [*self.api_hosts, self.renewal_url.partition("/")[0]]
        self.issued, self.renewals, self.lock = [], [], threading.Lock()
        self.access = self.refresh = self.identity = None
        self.before_answering = lambda: None

    def _issue(self, lifetime):
        def jwt(**claims):
            text = json.dumps({"jti": os.urandom(8).hex(), **CLAIMS, **claims}).encode()
            body = base64.urlsafe_b64encode(text).decode().rstrip("=")
            return f"e30.{body}.{os.urandom(12).hex()}"

        self.expiry, self.identity = int(time.time() + lifetime), jwt()
        self.access = jwt(exp=self.expiry) if self.preset == "codex" else os.urandom(20).hex()
        self.refresh = os.urandom(20).hex()
        self.issued += [self.access, self.refresh, self.identity]

    def log_in(self, lifetime):
        """The file's content."""
        self._issue(lifetime)
        tokens = {
            "access_token": self.access,
            "refresh_token": self.refresh,
            "id_token": self.identity,
        }
        claude = {
            "accessToken": self.access,
            "refreshToken": self.refresh,
            "expiresAt": self.expiry * 1000,
            "scopes": ["user:inference", "user:profile"],
            "subscriptionType": "max",
        }
        saved = {
            "claude-code": {"claudeAiOauth": claude, "mcpOAuth": {}},
            "codex": {
                "auth_mode": "chatgpt",
                "OPENAI_API_KEY": None,
                "tokens": tokens | {"account_id": "account"},
                "last_refresh": "2026-01-01T00:00:00Z",
            },
            "gemini-cli": tokens | {"expiry_date": self.expiry * 1000, "token_type": "Bearer"},
        }
        return json.dumps(saved[self.preset])

    def renew(self, fields):
        with self.lock:
            self.renewals.append(fields)
            if (fields["grant_type"], fields["refresh_token"]) != ("refresh_token", self.refresh):
                self.access = self.refresh = None
                return 400, {"error": "invalid_grant", "error_description": fields["refresh_token"]}
            self._issue(3600)
        self.before_answering()
        tokens = {"access_token": self.access, "refresh_token": self.refresh}
        scope = "user:inference user:profile"
        return 200, tokens | {"id_token": self.identity, "expires_in": 3600, "scope": scope}

    def accepts(self, header):
        return header == f"Bearer {self.access}" and time.time() < self.expiry


class Subscription(Model):
    """`server.vendor` is the account."""

    def answer(self):
        self.server.routes[self.path.partition("?")[0]] = Subscription.reply
        Handler.answer(self)

    do_GET = do_POST = answer

    def reply(self):
        vendor, path = self.server.vendor, self.path.partition("?")[0]
        if self.headers["Host"] + path == vendor.renewal_url:
            is_json = "json" in self.headers["Content-Type"]
            fields = json.loads(self.body) if is_json else dict(parse_qsl(self.body.decode()))
            status, answer = vendor.renew(fields | {"is_json": is_json})
            self.send(json.dumps(answer).encode(), status, **JSON)
        elif not vendor.accepts(self.headers["Authorization"]):
            self.send(json.dumps({"error": self.headers["Authorization"]}).encode(), 401, **JSON)
        elif self.headers["Upgrade"]:
            self.send(b"{}", 426)
        elif self.path.endswith("?echo"):
            self.send(" ".join(vendor.issued[-3:-1]).encode(), Echo=vendor.access)
        elif path in _ABOUT_THE_ACCOUNT:
            self.send(json.dumps(_ABOUT_THE_ACCOUNT[path]).encode(), **JSON)
        else:
            super().reply()
