"""The keys and log-ins that the presets for coding agents use, and the requests that they serve.

Their folders and variables are in `presets`, their files in `dotfiles.agents`, and the formats of
their log-ins in `logins`. An ordinary start does not import this.
"""

from typing import NamedTuple


class ApiKey(NamedTuple):
    """A secret that an agent may have, and the one host to which the proxy sends it."""

    env: str
    host: str
    requests: tuple[str, ...]  # those that run a model; not files, billing or other keys
    header: str | None = None
    # Variables that point a client at another server, in which case the key is that server's.
    redirects: tuple[str, ...] = ()
    # The name in `logins.LOGINS` of where the agent has saved it. `env` then exists only inside.
    login: str = ""


class CodingAgent(NamedTuple):
    command: str
    folders: str  # the person's own, written as `presets` describes; the first with a value counts
    keys: tuple[ApiKey, ...]  # for each host, the first that is set is used
    # A log-in, with an entry for each host that it needs. It is used if no key is set.
    subscription: tuple[ApiKey, ...] = ()
    saved_keys: tuple[ApiKey, ...] = ()  # failing that, for each host that has no key yet
    login_command: str = ""
    other_variables: tuple[str, ...] = ()  # in which a policy may give it a key of its own
    # Hosts that the program itself tries at each start, and does without. No setting stops it.
    unneeded_hosts: tuple[str, ...] = ()

    @property
    def variables(self) -> set[str]:
        return {*(key.env for key in self.keys), *self.other_variables}


def placeholder_of(variable: str) -> str:
    """It is the same in every run, because Claude Code asks about each key that is new to it."""
    return f"cerco-placeholder-for-{variable}"


_ANTHROPIC = ApiKey(
    "ANTHROPIC_API_KEY",
    "api.anthropic.com:443",
    ("POST /v1/messages", "POST /v1/messages/count_tokens", "GET /v1/models/**"),
    "X-Api-Key",
    ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
)
# It also fetches the rules that the key's organisation has set for it, and asks whether a site is
# safe before it fetches any page.
_CLAUDE = _ANTHROPIC._replace(
    requests=(
        *_ANTHROPIC.requests,
        "GET /api/claude_code/settings",
        "GET /api/claude_code/policy_limits",
        "GET /api/web/domain_info",
    )
)
_CLAUDE_SUBSCRIPTION = _CLAUDE._replace(env="CLAUDE_CODE_OAUTH_TOKEN", header=None)
_OPENAI = ApiKey(
    "OPENAI_API_KEY",
    "api.openai.com:443",
    (
        "POST /v1/responses",
        "POST /v1/responses/compact",
        "POST /v1/chat/completions",
        "GET /v1/models/**",
    ),
    redirects=("OPENAI_BASE_URL", "OPENAI_API_BASE", "AIDER_OPENAI_API_BASE"),
)
_GEMINI = ApiKey(
    "GEMINI_API_KEY",
    "generativelanguage.googleapis.com:443",
    ("POST /*/models/*", "GET /*/models/**"),
    "X-Goog-Api-Key",
    ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_BASE"),
)
_OPENROUTER = ApiKey(
    "OPENROUTER_API_KEY",
    "openrouter.ai:443",
    ("POST /api/v1/chat/completions", "GET /api/v1/models", "GET /api/v1/auth/key"),
    redirects=("OPENROUTER_API_BASE",),
)
_DEEPSEEK = ApiKey(
    "DEEPSEEK_API_KEY",
    "api.deepseek.com:443",
    ("POST /chat/completions", "POST /*/chat/completions"),
    redirects=("DEEPSEEK_API_BASE",),
)
_GOOGLE = _GEMINI._replace(env="GOOGLE_GENERATIVE_AI_API_KEY", redirects=())
_ZEN = ApiKey("OPENCODE_API_KEY", "opencode.ai:443", ("POST /zen/**", "GET /zen/**"))
_OPENCODE = {
    "anthropic": _ANTHROPIC,
    "openai": _OPENAI,
    "google": _GOOGLE,
    "openrouter": _OPENROUTER,
    "deepseek": _DEEPSEEK,
    "opencode": _ZEN,
}

# A log-in opens a whole account, so these lists leave out conversations, files and new keys.
_CHATGPT = ApiKey(
    "CERCO_CHATGPT_LOGIN",
    "chatgpt.com:443",
    (
        "POST /backend-api/codex/responses",
        "POST /backend-api/codex/responses/compact",
        "GET /backend-api/codex/models",
        "GET /backend-api/wham/accounts/check",
        "GET /backend-api/wham/settings/user",
        "GET /backend-api/wham/usage",
        "GET /backend-api/wham/rate-limit-reset-credits",
        "GET /backend-api/wham/config/*",  # the rules that an organisation has set
    ),
    login="chatgpt",
)
_CODE_ASSIST_CALLS = """
    generateContent streamGenerateContent countTokens loadCodeAssist retrieveUserQuota
    listExperiments fetchAdminControls recordCodeAssistMetrics
"""
_CODE_ASSIST = ApiKey(
    "GOOGLE_CLOUD_ACCESS_TOKEN",
    "cloudcode-pa.googleapis.com:443",
    tuple(f"POST /v1internal:{call}" for call in _CODE_ASSIST_CALLS.split()),
    redirects=("CODE_ASSIST_ENDPOINT",),
    login="google",
)
_GOOGLE_ACCOUNT = _CODE_ASSIST._replace(
    host="www.googleapis.com:443", requests=("GET /oauth2/v2/userinfo",), redirects=()
)

AGENTS = {
    "claude-code": CodingAgent(
        "claude",
        "$CLAUDE_CONFIG_DIR ~/.claude",
        keys=(_CLAUDE, _CLAUDE_SUBSCRIPTION),
        subscription=(_CLAUDE_SUBSCRIPTION._replace(login="claude"),),
        login_command="claude auth login",
        other_variables=("ANTHROPIC_AUTH_TOKEN",),
    ),
    "codex": CodingAgent(
        "codex",
        "$CODEX_HOME ~/.codex",
        keys=(_OPENAI,),
        subscription=(_CHATGPT,),
        saved_keys=(_OPENAI._replace(login="codex-key"),),
        login_command="codex login",
        unneeded_hosts=("raw.githubusercontent.com:443",),  # for an announcement
    ),
    "gemini-cli": CodingAgent(
        "gemini",
        "$GEMINI_CLI_HOME/.gemini ~/.gemini",
        keys=(_GEMINI,),
        subscription=(_CODE_ASSIST, _GOOGLE_ACCOUNT),
        login_command="gemini",
    ),
    "opencode": CodingAgent(
        "opencode",
        "$config/opencode",
        keys=tuple(_OPENCODE.values()),
        saved_keys=tuple(
            # Under the usual name, Claude Code would take the key in place of its subscription.
            key._replace(env=f"CERCO_OPENCODE_{name.upper()}", login=f"opencode-{name}")
            for name, key in _OPENCODE.items()
        ),
        login_command="opencode auth login",
    ),
    "aider": CodingAgent("aider", "~", (_ANTHROPIC, _OPENAI, _GEMINI, _OPENROUTER, _DEEPSEEK)),
}


def is_unneeded(program: str | None, target: str) -> bool:
    """Whether a blocked connection is one that neither the person nor the model need act on."""
    name = (program or "").rpartition("/")[2]
    return any(name == each.command and target in each.unneeded_hosts for each in AGENTS.values())
