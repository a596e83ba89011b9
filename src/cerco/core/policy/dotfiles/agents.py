"""The files that a coding agent starts with inside: Cerco's settings, and the person's own.

Each agent has a function here that fills in an `AgentSetup`. Of the person's settings it keeps only
those that an allowlist names, and that hold no secret. `agent_files` writes the result, and
keeps what the agent has changed inside. To give an agent one more setting or file, call
`AgentSetup.set` or add to `AgentSetup.files` in its function.
"""

import base64
import json
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from cerco.core.host.disk import Disk
from cerco.core.host.files import read_small
from cerco.core.host.folders import digest
from cerco.core.host.paths import ancestors, is_within, name_of, parent_of
from cerco.core.host.text import decoded
from cerco.core.judge.editors import read_jsonc
from cerco.core.policy.agents import AGENTS, placeholder_of
from cerco.core.policy.dotfiles import secrets
from cerco.core.policy.dotfiles.copying import Table, is_listed, parse_toml, parse_yaml, table_of
from cerco.core.policy.loader.view import may_take
from cerco.core.policy.logins import claims_of, read_login, token_at
from cerco.core.policy.perimeter import Perimeter

_LARGEST_SETTINGS = 1 << 25  # ~/.claude.json grows with every project
_MOST_ENTRIES = 5000  # of one folder, at any depth
_LARGEST_TEXT = 1 << 20
_MOST_IMPORTS = 100
_IMPORT = re.compile(r"(?<!\S)@((?:\\ |[^\s\0]){1,500}\.(?:md|txt))\b")
_CODE = re.compile(r"(?s)```.*?(```|\Z)|`[^`\n]*`")  # in which an @ imports nothing
_MOST_VALUES = 1_000_000  # YAML's aliases can make a small file hold billions
_NEVER_COPIED = re.compile(
    r"(?i)\..*|node_modules|__pycache__|venv|id_(rsa|ecdsa|ed25519).*|.*\.(env|pem|key|p12|pfx)"
    r"|(.*(credential|secret|token|cookie|service.?account).*|auth|keys?)(\.(json|ya?ml|txt|pickle))"
    r"|credentials?|secrets?|token"
)
_SWITCH = re.compile(
    r"(?i)\d{0,5}|true|false|debug|info|warn(ing)?|error|production|development|[~/][\w./-]*"
)
# These only take permissions away, or are prose, so they stay unless a token is plainly in them.
_LENIENT = """
    permissions.deny permissions.ask tools.exclude permission permission.* developer_instructions
    attribution.* agent.* command.*
"""
# In an MCP server's entry, the fields that are no place for a secret.
_SERVER_FIELDS = """
    type command args cwd url httpUrl enabled disabled trust description required *imeout* *_tools
    *Tools
"""


class Copied(NamedTuple):
    """A file whose content is to be taken from the host."""

    source: str


class AgentSetup:
    """Collects one agent's files. They go into the private cache, or with `~/` into the home."""

    def __init__(self, perimeter: Perimeter, own: str) -> None:
        """`own` is the person's folder for this agent."""
        self.perimeter, self.own = perimeter, own
        self.files: dict[str, Table | bytes | Copied] = {}  # a table is a file of settings
        self.folder = ""  # what stands for `own` inside
        self.notices: list[str] = []  # said when they are new
        self._disk = Disk()

    def set(self, path: str, settings: Table) -> None:
        """Tables are merged and lists are joined; otherwise the later value wins."""
        self.files[path] = joined(self.files.get(path), settings)

    def login_file(self, login: str) -> str:
        """The file of that log-in; empty unless it is in use."""
        credentials = self.perimeter.network.credentials if self.perimeter.network else ()
        return next((each.login_file for each in credentials if each.login == login), "")

    def read(self, path: str, parse: Callable[[str], Any]) -> Table:
        """One of the person's files of settings, secrets and all."""
        if not self._may_bring(path):
            return {}
        try:
            text = decoded(read_small(path, _LARGEST_SETTINGS), "replace")
            table = parse(text) if text.strip() else {}
            if isinstance(table, dict) and list(_words(table)):  # which checks its size
                return table
            problem = "" if table in ({}, None) else "it holds no table of settings"
        except OSError as error:
            problem = error.strerror or "it cannot be read"
        except (ValueError, RecursionError) as error:
            # The parser's own message may quote a secret.
            line = re.search(r"line \d+", str(error))
            problem = f"it is not valid near {line[0]}" if line else "it is not valid"
        if problem:
            self.notices.append(f"{self.perimeter.short(path)} stays outside: {problem}")
        return {}

    def harmless(self, table: Table, allowlist: str, path: tuple[str, ...] = ()) -> Table:
        """The settings that are listed, each whole. A list loses only its entries with a secret."""
        kept: Table = {}
        for key, value in table.items():
            place = (*path, str(key))
            if is_listed(place, allowlist) and secrets.redacted(place[-1]) == key:
                is_lenient, is_list = is_listed(place, _LENIENT), isinstance(value, list)
                parts = value if is_list else [value]
                plain = [each for each in parts if not _holds_secret(each, is_lenient)]
                if plain or is_list:
                    kept[key] = plain if is_list else value
                if len(plain) < len(parts):
                    what = f"{len(parts) - len(plain)} of the entries in " if is_list else ""
                    name = ".".join(place)[:80]
                    self.notices.append(f"left out {what}your setting {name}: it may hold a secret")
            elif is_listed(place, allowlist, or_above=True):
                inner = self.harmless(table_of(value), allowlist, place)
                kept |= {key: inner} if inner else {}
        return kept

    def bring(self, target: str, source: str) -> None:
        """Copies a file, or all that is in a folder. An earlier call for the same path wins."""
        if not self._may_bring(source):
            return
        top = self._disk.resolve(source).path
        pending = [(target, top, top, 0)]
        for _ in range(_MOST_ENTRIES):
            if not pending:
                return
            target, path, within, depth = pending.pop()
            if self._disk.entry(path).kind == "file":
                self.files.setdefault(target, Copied(path))
            elif self._disk.entry(path).kind == "folder":
                for name in self._disk.names(path):
                    real = self._disk.resolve(f"{path}/{name}").path
                    # People link a whole skill in. A link within one may be a stranger's work.
                    is_linked = depth == 0 and self._may_link_to(real)
                    is_inner = is_within(real, within) and not is_within(path, real)
                    is_wanted = (is_linked or is_inner) and not _NEVER_COPIED.fullmatch(name)
                    if is_wanted and self._is_personal(real, top):
                        inner = real if depth == 0 else within
                        pending.append((f"{target}/{name}", real, inner, depth + 1))
        self.notices.append(
            f"only a part of {self.perimeter.short(source)} is inside: it has over "
            f"{_MOST_ENTRIES} entries"
        )

    def bring_own(self, names: str) -> None:
        """Copies these entries of the agent's folder, and the texts and scripts at its top."""
        loose = (n for n in self._disk.names(self.own) if n.endswith((".md", ".sh", ".py", ".js")))
        for name in (*names.split(), *loose):
            if not _NEVER_COPIED.fullmatch(name):
                self.bring(f"{self.folder}/{name}", f"{self.own}/{name}")

    def bring_imports(self, name: str) -> list[str]:
        """Copies the texts that this file of instructions imports with `@PATH`, at any depth.

        Returns the ones outside the agent's folder, which have no place of their own inside.
        """
        found = [f"{self.own}/{name}"]
        for path in found:  # which grows meanwhile
            for each in self._imports_of(path):
                if each not in found and len(found) <= _MOST_IMPORTS:
                    found.append(each)
        for path in (each for each in found if is_within(each, self.own)):
            self.bring(self.folder + path[len(self.own) :], path)
        return [each for each in found if not is_within(each, self.own)]

    def _imports_of(self, path: str) -> Iterator[str]:
        try:
            content = read_small(path, _LARGEST_TEXT) if self._may_bring(path) else b""
            text = decoded(content, "replace")
        except (OSError, ValueError):
            return
        folders = (parent_of(path), parent_of(self._disk.resolve(path).path))
        for written in _IMPORT.findall(_CODE.sub("", text))[:_MOST_IMPORTS]:
            name = re.sub("^~(?=/)", lambda _: self.perimeter.home, written.replace("\\ ", " "))
            for each in (posixpath.normpath(posixpath.join(folder, name)) for folder in folders):
                real = self._disk.resolve(each).path
                is_text = real.endswith((".md", ".txt")) and self._disk.entry(real).kind == "file"
                is_wanted = is_text and not _NEVER_COPIED.fullmatch(name_of(real))
                if is_wanted and self._is_personal(real, self._disk.resolve(self.own).path):
                    yield each
                    break

    def servers(self, table: Table, key: str) -> Table:
        """The MCP servers under `key` that can work inside with no secret."""
        kept = {}
        for name, server in table_of(table.get(key)).items():
            if problem := self._reason_to_keep_out(table_of(server)):
                self.notices.append(f'the MCP server "{name[:60]}" stays outside: {problem}')
            elif table_of(server):
                fields = f"{_SERVER_FIELDS} env environment"
                kept[name] = {k: v for k, v in server.items() if is_listed([k], fields)}
        return {key: kept} if kept else {}

    def _reason_to_keep_out(self, server: Table) -> str:
        from cerco.core.policy.addresses import parse_endpoint
        from cerco.core.policy.network import decide_connect

        plain = {k: v for k, v in server.items() if is_listed([k], _SERVER_FIELDS)}
        variables = {**table_of(server.get("env")), **table_of(server.get("environment"))}
        others = (v for k, v in server.items() if k not in (*plain, "env", "environment"))
        if any(others) or _holds_secret(plain) or not all(map(_is_switch, variables.items())):
            return "its settings may hold a secret"
        if not (url := server.get("url") or server.get("httpUrl")):
            return ""
        try:
            parts = urlsplit(str(url))
            endpoint = parse_endpoint(parts.netloc, 80 if parts.scheme == "http" else 443)
        except ValueError:
            return "its address is not valid"
        network = self.perimeter.network
        is_allowed = network is not None and decide_connect(network, endpoint).allowed
        return "" if is_allowed else f"no rule allows {endpoint}"

    def _may_bring(self, path: str) -> bool:
        is_there = self._disk.entry(self._disk.resolve(path).path).exists
        is_strict = "strict" in self.perimeter.presets
        return is_there and not is_strict and may_take(self.perimeter, path)

    def _may_link_to(self, real: str) -> bool:
        if self._disk.entry(real).kind == "folder":
            return any(name.endswith((".md", ".toml")) for name in self._disk.names(real)) and (
                not is_within(self._disk.resolve(self.own).path, real)
            )
        return real.endswith((".md", ".toml", ".rules", ".sh", ".py", ".js", ".ts"))

    def _is_personal(self, real: str, top: str) -> bool:
        """Whether it is in no credential store, but for the one that the whole folder is in."""
        rules = self.perimeter.rules
        rule = rules.governing(real)
        is_store = rule.name == "credentials" and rule != rules.governing(top)
        return not is_store and may_take(self.perimeter, real)


def joined(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: joined(earlier.get(key), value) for key, value in later.items()}
    if isinstance(earlier, list) and isinstance(later, list):
        return earlier + [each for each in later if each not in earlier]
    return later


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return read_jsonc(text.encode(errors="replace"))


def _words(value: object) -> Iterator[tuple[bool, str]]:
    """Each key and each plain value, with whether it is a key."""
    pending = [(value, 0)]
    for _ in range(_MOST_VALUES):
        if not pending:
            return
        each, depth = pending.pop()
        if depth > 40:
            break
        if isinstance(each, dict):
            yield from ((True, str(key)) for key in each)
            pending += ((inner, depth + 1) for inner in reversed(each.values()))
        elif isinstance(each, list):
            pending += ((inner, depth + 1) for inner in reversed(each))
        else:
            yield False, str(each)
    raise ValueError("too large or too deep")


def _holds_secret(value: object, is_lenient: bool = False) -> bool:
    words = list(_words(value))
    keys = " ".join(word for is_key, word in words if is_key)
    values = " ".join(word for is_key, word in words if not is_key)
    text = f"{keys} {values}"
    if secrets.redacted(text) != text:
        return True
    has_secret_field = re.search(r"(?i)(api_?key|secret|password|headers|\btoken)\b", keys)
    if is_lenient:
        return bool(re.search(r"(?i)\b(api_?key|headers)\b", keys))
    return bool(has_secret_field) or secrets.may_hold_secret(values)


def _is_switch(variable: tuple[str, object]) -> bool:
    """Whether a server's variable is a number, a path or a well-known word."""
    name, value = variable
    is_named_secret = re.search(r"(?i)key|token|pass|pw|pin|secret|auth|cred", name)
    return not is_named_secret and not _holds_secret(value) and bool(_SWITCH.fullmatch(f"{value}"))


# What each agent needs to start in a sandbox. Earlier versions of Cerco wrote just these.
FIRST_SETTINGS: dict[str, Table] = {
    "claude-code/.claude.json": {
        # Its first-run screens are for logging in, and stop when that host is out of reach.
        "hasCompletedOnboarding": True,
        "customApiKeyResponses": {
            "approved": [placeholder_of("ANTHROPIC_API_KEY")[-20:]],
            "rejected": [],
        },
    },
    "codex/config.toml": {
        # Codex's own sandbox needs user namespaces, which no command in Cerco may create.
        "sandbox_mode": "danger-full-access",
        "check_for_update_on_startup": False,
        # Unlike the built-in provider, this one takes its key from the environment in every mode.
        "model_provider": "cerco",
        "model_providers": {
            "cerco": {
                "name": "OpenAI",
                "base_url": "https://api.openai.com/v1",
                "env_key": "OPENAI_API_KEY",
            }
        },
        # Its daemon would end with the sandbox, and plugins come from hosts that are not allowed.
        "features": {"daemon_auto_start": False, "plugins": False},
        "analytics": {"enabled": False},
        "feedback": {"enabled": False},
    },
    "gemini-cli/.gemini/settings.json": {
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "privacy": {"usageStatisticsEnabled": False},
        "security": {"auth": {"selectedType": "gemini-api-key"}},
    },
}

CLAUDE_SETTINGS = "claude-code/settings.json"
_OF_CLAUDE = """
    model effortLevel alwaysThinkingEnabled outputStyle language theme editorMode verbose tui
    attribution.* includeCoAuthoredBy includeGitInstructions cleanupPeriodDays respectGitignore
    spinner* show* prefersReducedMotion syntaxHighlightingDisabled autoMemoryEnabled worktree.*
    skipDangerousModePermissionPrompt statusLine hooks.* disableAllHooks *McpjsonServers
    permissions.allow permissions.ask permissions.deny permissions.defaultMode permissions.disable*
    env.BASH_* env.MAX_* env.MCP_*TIMEOUT env.CLAUDE_CODE_MAX_* env.CLAUDE_CODE_EXPERIMENTAL_*
"""
_OF_CLAUDES_STATE = "theme editorMode verbose autoCompactEnabled preferredNotifChannel"


def _claude_code(setup: AgentSetup) -> None:
    setup.folder, own = "claude-code", setup.own
    settings = setup.read(f"{own}/settings.json", parse_json)
    setup.set(CLAUDE_SETTINGS, setup.harmless(settings, _OF_CLAUDE))
    # This file lies beside the folder, unless a variable has moved that.
    is_moved = name_of(own) != ".claude" or Disk().entry(f"{own}/.claude.json").exists
    state = setup.read(f"{own if is_moved else parent_of(own)}/.claude.json", parse_json)
    kept = setup.harmless(state, _OF_CLAUDES_STATE) | setup.servers(state, "mcpServers")
    workspace = setup.perimeter.workspace
    project = table_of(table_of(state.get("projects")).get(workspace))
    answers = setup.harmless(project, "hasTrustDialogAccepted allowedTools *McpjsonServers")
    if answers := answers | setup.servers(project, "mcpServers"):
        kept["projects"] = {workspace: answers}
    setup.set("claude-code/.claude.json", kept)
    setup.bring_own("rules skills commands agents output-styles hooks scripts keybindings.json")
    _bring_plugins(setup, table_of(settings.get("enabledPlugins")))
    # It would read these where they lie, which is hidden. It reads all that is in `rules`.
    home, rules = setup.perimeter.home, setup.perimeter.rules
    above = [f"{each}/CLAUDE.md" for each in ancestors(workspace) if is_within(each, home)]
    hidden = [path for path in above if not rules.governing(path).is_readable]
    for path in (*setup.bring_imports("CLAUDE.md"), *hidden):
        setup.bring(f"claude-code/rules/outside/{digest(path)[:8]}-{name_of(path)}.md", path)


def _bring_plugins(setup: AgentSetup, enabled: Table) -> None:
    """Claude Code takes a folder in `skills` for a plugin, if it has a manifest. A plugin's hooks
    and servers stay outside, since they need its libraries, and often a log-in."""
    listing = setup.read(f"{setup.own}/plugins/installed_plugins.json", parse_json)
    for identifier, copies in table_of(listing.get("plugins")).items():
        name = identifier.partition("@")[0]
        target = f"claude-code/skills/{name}"
        if enabled.get(identifier) is not True or not re.fullmatch(r"\w[\w.-]{0,99}", name):
            continue
        copies = map(table_of, copies if isinstance(copies, list) else [copies])
        source = next((c.get("installPath") for c in copies if c.get("scope", "user") == "user"), 0)
        is_taken = any(is_within(path, target) for path in setup.files)
        if is_taken or not isinstance(source, str) or not is_within(source, setup.own):
            continue
        count = len(setup.files)
        for part in ("skills", "commands", "agents", "output-styles", "scripts"):
            setup.bring(f"{target}/{part}", f"{source}/{part}")
        if len(setup.files) > count:
            manifest = json.dumps({"name": name}).encode()
            setup.files[f"{target}/.claude-plugin/plugin.json"] = manifest


_OF_CODEX = """
    model_reasoning_* model_verbosity plan_mode_reasoning_effort personality approval_policy
    developer_instructions project_doc_* hide_agent_reasoning show_raw_agent_reasoning file_opener
    web_search service_tier tui.* history.* notice.*
"""


def _codex(setup: AgentSetup) -> None:
    setup.folder, config = "codex", "codex/config.toml"
    own = setup.read(f"{setup.own}/config.toml", parse_toml)
    models = "model review_model" if own.get("model_provider", "openai") == "openai" else ""
    kept = setup.harmless(own, f"{_OF_CODEX} {models}") | setup.servers(own, "mcp_servers")
    setup.set(config, kept)
    workspace = setup.perimeter.workspace
    project = table_of(table_of(own.get("projects")).get(workspace))
    if trust := setup.harmless(project, "trust_level"):
        setup.set(config, {"projects": {workspace: trust}})
    # A login shell sets PATH anew, which loses `cerco` and the person's toolchains.
    setup.set(config, {"allow_login_shell": False})
    setup.bring_own("skills prompts rules")
    setup.bring("codex/skills", f"{setup.perimeter.home}/.agents/skills")
    _make_room(setup, "codex/rules", "default.rules")
    if file := setup.login_file("chatgpt"):
        # The built-in provider would open a WebSocket, in which the proxy could mask nothing.
        provider = {"cerco-chatgpt": {"name": "OpenAI", "requires_openai_auth": True}}
        setup.set(config, {"model_provider": "cerco-chatgpt", "model_providers": provider})
        setup.set(config, {"features": {"apps": False}})  # they act on the person's other accounts
        setup.files["codex/auth.json"] = _chatgpt_stand_in(read_login(file))


def _chatgpt_stand_in(saved: Table) -> bytes:
    """A log-in with the account's name and plan, no token, and no need to be renewed."""
    section = "https://api.openai.com/auth"
    real = claims_of(token_at(saved, "tokens.id_token"))
    names = "chatgpt_plan_type chatgpt_account_id chatgpt_user_id chatgpt_account_is_fedramp"
    account = {k: v for k, v in table_of(real.get(section)).items() if k in names.split()}
    claims = json.dumps({"email": real.get("email"), section: account}).encode()
    tokens = {
        "id_token": f"e30.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.unsigned",
        "access_token": placeholder_of("CERCO_CHATGPT_LOGIN"),
        "refresh_token": "",
        "account_id": token_at(saved, "tokens.account_id") or None,
    }
    login = {"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": "2200-01-01T00:00:00Z"}
    return json.dumps(login).encode()


_OF_GEMINI = """
    general.vimMode general.preferredEditor general.defaultApprovalMode general.checkpointing
    general.sessionRetention ui.* model.* context.fileName context.fileFiltering tools.allowed
    tools.exclude tools.core hooks.* skills.* experimental.worktrees mcp.allowed mcp.excluded
    security.disable*
"""


def _gemini_cli(setup: AgentSetup) -> None:
    setup.folder = "gemini-cli/.gemini"
    settings = f"{setup.folder}/settings.json"
    own = setup.read(f"{setup.own}/settings.json", parse_json)
    setup.set(settings, setup.harmless(own, _OF_GEMINI) | setup.servers(own, "mcpServers"))
    trusted = {}
    for path, level in setup.read(f"{setup.own}/trustedFolders.json", parse_json).items():
        folder = parent_of(path) if level == "TRUST_PARENT" else path
        if is_within(setup.perimeter.workspace, folder):
            trusted[path] = level
    if trusted:
        setup.set(f"{setup.folder}/trustedFolders.json", trusted)
    setup.bring_own("skills commands agents policies hooks keybindings.json")
    setup.bring_imports("GEMINI.md")
    setup.bring(f"{setup.folder}/skills", f"{setup.perimeter.home}/.agents/skills")
    _make_room(setup, f"{setup.folder}/policies", "auto-saved.toml")
    if setup.login_file("google"):
        setup.set(settings, {"security": {"auth": {"selectedType": "oauth-personal"}}})


def _make_room(setup: AgentSetup, folder: str, name: str) -> None:
    """The agent saves "don't ask again" in this file, so the person's goes beside it."""
    if persons := setup.files.pop(f"{folder}/{name}", None):
        setup.files[f"{folder}/outside-{name}"] = persons


_OF_OPENCODE = """
    model small_model default_agent username theme keybinds.* tui.* permission tools.* agent.*
    command.* instructions compaction.* formatter.* watcher.* snapshot
"""


def _opencode(setup: AgentSetup) -> None:
    home, own = setup.perimeter.home, setup.own
    folder = "~" + own[len(home) :] if is_within(own, home) else "~/.config/opencode"
    setup.folder = folder
    # Without "$schema" it would rewrite the file.
    settings = {"$schema": "https://opencode.ai/config.json", "share": "disabled"}
    setup.set(f"{folder}/opencode.json", settings)
    for name in ("config.json", "opencode.json", "opencode.jsonc"):
        table = setup.read(f"{own}/{name}", parse_json)
        kept = setup.harmless(table, _OF_OPENCODE) | setup.servers(table, "mcp")
        setup.set(f"{folder}/opencode.json", kept)
    tui = setup.read(f"{own}/tui.json", parse_json)
    if looks := setup.harmless(tui, "theme keybinds.* scroll* diff*"):
        setup.set(f"{folder}/tui.json", looks)
    for key in AGENTS["opencode"].saved_keys:
        if setup.login_file(key.login):
            provider = {"options": {"apiKey": placeholder_of(key.env)}}
            setup.set(f"{folder}/opencode.json", {"provider": {key.login.split("-")[1]: provider}})
    setup.bring_own("skill skills command commands agent agents themes")
    # It reads these too.
    setup.bring(f"{folder}/AGENTS.md", f"{home}/.claude/CLAUDE.md")
    for other in (".agents", ".claude"):
        setup.bring(f"{folder}/skills", f"{home}/{other}/skills")
    # It would fetch its library for plugins at every start, unless that seems to be there.
    lock = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
    setup.set(f"{folder}/package-lock.json", lock)
    setup.files[f"{folder}/node_modules/.keep"] = b""


_OF_AIDER = """
    model weak-model editor-model edit-format editor-edit-format architect reasoning-effort
    thinking-tokens map-tokens cache-prompts *-mode *-color code-theme pretty stream vim multiline
    auto-commits dirty-commits attribute-* auto-lint auto-test lint-cmd test-cmd *-language
"""


def _aider(setup: AgentSetup) -> None:
    setup.files["aider/input.history"] = b""
    if kept := setup.harmless(setup.read(f"{setup.own}/.aider.conf.yml", parse_yaml), _OF_AIDER):
        setup.set("~/.aider.conf.yml", kept)


_FILLERS = {
    "claude-code": _claude_code,
    "codex": _codex,
    "gemini-cli": _gemini_cli,
    "opencode": _opencode,
    "aider": _aider,
}


def setup_of(preset: str, perimeter: Perimeter) -> AgentSetup:
    setup = AgentSetup(perimeter, perimeter.agents[preset])
    setup.files |= {p: table for p, table in FIRST_SETTINGS.items() if p.startswith(f"{preset}/")}
    _FILLERS[preset](setup)
    return setup
