"""What the presets for coding agents grant, hide and protect. Nothing is connected to."""

import re
import tomllib
from pathlib import Path

import pytest

from agents.vendors import SERVICES, Vendor
from cerco import Policy
from cerco.core.policy.addresses import Endpoint
from cerco.core.policy.agents import AGENTS
from cerco.core.policy.decide import Access, decide
from cerco.core.policy.presets import AGENT_COMMANDS, AGENT_PRESETS, PRESETS
from cerco.core.policy.settings import Settings, Source
from cerco.errors import TrustError
from cerco.proxy.refusal import RefusedError
from cerco.proxy.vault import Vault
from core.policy.test_ceiling import ceiling as ceiling
from core.policy.test_ceiling import floor

ANTHROPIC, OPENAI = "api.anthropic.com", "api.openai.com"
MANUAL = (Path(__file__).parents[3] / "docs/agents.md").read_text()


def keys(perimeter):
    return [each.env for each in perimeter.network.credentials]


def may_reach(perimeter, host):
    return decide(perimeter, Access("connect", f"{host}:443")).allowed


def vault_of(lab, perimeter):
    return Vault(perimeter.network.credentials, lab.env)


def ask_for_a_model(lab, perimeter):
    credentials = perimeter.network.credentials
    path = credentials[0].requests[0].path.replace("*", "x")
    return vault_of(lab, perimeter).authorise(
        credentials, Endpoint("x.test", 443), "POST", path, []
    )


def test_every_agent_has_a_preset_and_its_keys_are_in_the_manual():
    assert tuple(AGENTS) == AGENT_PRESETS
    assert tuple(agent.command for agent in AGENTS.values()) == AGENT_COMMANDS
    for name, agent in AGENTS.items():
        row = next(line for line in MANUAL.splitlines() if line.startswith(f"| `{name}` |"))
        assert re.findall(r"`([A-Z_]+)`", row) == [key.env for key in agent.keys]


@pytest.mark.parametrize("name", AGENTS)
def test_the_key_stays_outside_and_only_its_host_is_allowed(lab, name):
    key = AGENTS[name].keys[0]
    lab.env[key.env] = lab.canary
    perimeter = lab.load(extends=[name], env_pass=["*"])
    assert keys(perimeter) == [key.env]
    assert [rule.written for rule in perimeter.network.allow] == [key.host]
    assert lab.canary not in perimeter.env.values()


@pytest.mark.parametrize("name", AGENTS)
def test_a_projects_preset_needs_trust(lab, name):
    lab.write("cerco.toml", f'extends = ["{name}"]')
    with pytest.raises(TrustError, match=f'grants extends "{name}"'):
        lab.load()
    lab.trust()
    assert lab.load().network.credentials


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.parametrize("value", [{}, dict.fromkeys(AGENTS["aider"].variables, " ")])
def test_a_missing_key_stops_a_request_and_names_every_variable(lab, name, value):
    lab.env |= value
    with pytest.raises(RefusedError, match=f"the {name} preset needs a key") as error:
        ask_for_a_model(lab, lab.load(extends=[name]))
    assert all(key.env in str(error.value) for key in AGENTS[name].keys)


def test_one_host_gets_one_key_and_the_other_is_not_passed(lab):
    lab.env["CLAUDE_CODE_OAUTH_TOKEN"] = lab.canary
    assert keys(lab.load(extends=["claude-code"])) == ["CLAUDE_CODE_OAUTH_TOKEN"]
    lab.env["ANTHROPIC_API_KEY"] = "key"
    perimeter = lab.load(extends=["claude-code"], env_pass=["CLAUDE_*"])
    assert keys(perimeter) == ["ANTHROPIC_API_KEY"]
    assert lab.canary not in perimeter.env.values()


def test_aider_reaches_only_the_providers_that_have_a_key(lab):
    lab.env |= {"OPENAI_API_KEY": "one", "DEEPSEEK_API_KEY": "two"}
    perimeter = lab.load(extends=["aider", "codex"])
    assert keys(perimeter) == ["OPENAI_API_KEY", "DEEPSEEK_API_KEY"]
    assert not may_reach(perimeter, ANTHROPIC)


def test_the_key_is_for_models_and_not_for_files(lab):
    lab.env["ANTHROPIC_API_KEY"] = lab.canary
    perimeter = lab.load(extends=["claude-code"])

    def send(method, path):
        credentials, endpoint = perimeter.network.credentials, Endpoint(ANTHROPIC, 443)
        return vault_of(lab, perimeter).authorise(credentials, endpoint, method, path, [])[1]

    assert (b"X-Api-Key", lab.canary.encode()) in send("POST", "/v1/messages?beta=true")
    assert send("GET", "/v1/models")
    with pytest.raises(RefusedError, match=r"write a \[\[credentials\]\] entry for ANTHROPIC"):
        send("POST", "/v1/files")


def test_a_placeholder_in_the_query_is_dropped_and_never_filled(lab):
    lab.env["GEMINI_API_KEY"] = lab.canary
    perimeter = lab.load(extends=["aider"])
    vault, credentials = vault_of(lab, perimeter), perimeter.network.credentials
    target = f"/v1/models/m:run?key={vault.placeholders['GEMINI_API_KEY']}&alt=sse"
    sent = vault.authorise(credentials, Endpoint("x.test", 443), "POST", target, [])
    assert sent[0] == "/v1/models/m:run?alt=sse"


def test_the_manuals_own_server_replaces_the_vendors(lab):
    lab.env |= {"ANTHROPIC_API_KEY": "key", "ANTHROPIC_BASE_URL": "https://models.example.com"}
    perimeter = lab.load(Policy(**tomllib.loads(re.search(r"(?s)```toml(.*?)```", MANUAL)[1])))
    assert (may_reach(perimeter, "models.example.com"), may_reach(perimeter, ANTHROPIC)) == (1, 0)
    # Claude Code would ask about a new one at every start.
    assert vault_of(lab, perimeter).placeholders == vault_of(lab, perimeter).placeholders


def test_setting_the_variable_turns_the_key_off(lab):
    perimeter = lab.load(extends=["aider"], env_set={"OPENAI_API_KEY": "none"})
    assert (perimeter.network, perimeter.env["OPENAI_API_KEY"]) == (None, "none")


@pytest.mark.parametrize(
    "url", ["https://models.test/v1", f"https://{OPENAI}.example.com", f"https://{OPENAI}@x.test"]
)
def test_another_servers_key_is_not_sent_to_the_vendor(lab, url):
    lab.env |= {"OPENAI_API_KEY": "key", "OPENAI_API_BASE": url}
    with pytest.raises(RefusedError, match="OPENAI_API_BASE names another server"):
        ask_for_a_model(lab, lab.load(extends=["aider"]))
    lab.env["OPENAI_API_BASE"] = f"https://{OPENAI}/v1"
    assert (b"Authorization", b"Bearer key") in ask_for_a_model(lab, lab.load(extends=["aider"]))[1]


def test_a_deny_beats_the_presets_host(lab):
    assert may_reach(lab.load(extends=["codex"]), OPENAI)
    assert not may_reach(lab.load(extends=["codex"], deny_hosts=[OPENAI]), OPENAI)


def test_a_guest_behind_another_proxy_needs_no_key(lab):
    perimeter = floor(lab, [Source("outside", Settings(extends=["codex"]), has_its_keys=True)])
    assert (perimeter.network, perimeter.cache_variables["CODEX_HOME"]) == (None, "codex")


@pytest.mark.parametrize("text", ["[network]", 'network.allow = ["*"]', "credentials = []"])
def test_the_ceiling_cuts_a_presets_key_unless_it_names_the_preset(lab, ceiling, text):
    ceiling(text)
    perimeter = lab.load(extends=["codex"])
    assert (keys(perimeter), may_reach(perimeter, OPENAI)) == ([], False)
    assert "OPENAI_API_KEY" in perimeter.warnings[0]
    ceiling(f'extends = ["codex"]\n{text}')
    perimeter = lab.load(extends=["codex"])
    assert (may_reach(perimeter, OPENAI), perimeter.warnings) == (True, ())


@pytest.mark.parametrize(
    "login",
    [
        ".claude/backups/.claude.json.backup.1",
        ".codex/.credentials.json",
        ".gemini/.env",
        ".gemini/gemini-credentials.json",
        ".aider/oauth-keys.env",
        ".local/share/opencode/auth.json",
        "moved/.credentials.json",
        "moved/auth.json",
        "moved/.gemini/oauth_creds.json",
    ],
)
def test_logins_are_hidden_with_no_preset(lab, login):
    moved = str(lab.home / "moved")
    lab.env |= dict.fromkeys(("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME"), moved)
    assert lab.access(lab.write(lab.home / login)) == "deny"


@pytest.mark.parametrize(
    ("name", "own", "projects"),
    [
        ("claude-code", ".claude/settings.json", ".claude/skills/x/SKILL.md"),
        ("codex", ".codex/config.toml", ".codex/rules/x.rules"),
        ("gemini-cli", ".gemini/settings.json", ".gemini/commands/x.toml"),
        ("opencode", ".config/opencode/opencode.json", ".opencode/plugins/x.js"),
        ("aider", ".aider.conf.yml", ".env"),
    ],
)
def test_settings_that_the_persons_own_copy_obeys_are_out_of_reach(lab, name, own, projects):
    own = lab.write(lab.home / own)
    assert (lab.access(own, read=["~"]), lab.access(projects)) == ("read", "write")
    assert lab.access(own, extends=[name], write=["~"]) == "deny"
    assert lab.access(projects, extends=[name]) == "read"
    assert lab.access(projects, extends=[name], write=[projects.partition("/")[0]]) == "write"
    permissive = floor(lab, extends=[name])
    assert not any(lab.decide(permissive, "write", path).allowed for path in (own, projects))


def test_a_moved_folder_is_hidden_and_its_variable_is_replaced(lab):
    lab.env["CODEX_HOME"] = str(lab.sibling)
    assert lab.access("../other/notes.txt", extends=["codex"]) == "deny"
    assert "CODEX_HOME" not in lab.load(extends=["codex"], env_pass=["*"]).env


@pytest.mark.parametrize("base", ["default", "strict"])
def test_the_program_is_shown_among_the_hidden_settings(lab, base):
    program = lab.write(lab.home / ".codex/packages/standalone/codex")
    assert lab.access(program, extends=[base, "codex"]) == "read"
    for denied in ("~", "~/.codex", "~/.codex/packages"):
        assert lab.access(program, extends=[base, "codex"], deny=[denied]) == "deny"


@pytest.mark.parametrize("base", ["default", "strict"])
@pytest.mark.parametrize("name", AGENTS)
def test_a_preset_makes_nothing_writable_and_opens_no_credential_store(lab, base, name):
    preset = PRESETS[name]
    for path in f"{preset.shows} {preset.programs}".replace("$data", "~/.local/share").split():
        lab.write(f"{path}/file".replace("~", str(lab.home)).replace("$", ""))
    plain, with_agent = (lab.load(extends=[base, *more]).rules for more in ([], [name]))
    for path in {rule.path for rule in (*plain, *with_agent)}:
        before, after = plain.governing(path), with_agent.governing(path)
        assert after.level != "write" or before.level == "write", path
        assert not after.is_readable or before.name not in ("credentials", "state"), path


def test_a_link_in_place_of_the_program_opens_no_other_store(lab):
    key = lab.write(lab.home / ".ssh/keys/id")
    (lab.home / ".codex").mkdir()
    (lab.home / ".codex/packages").symlink_to(key.parent)
    assert lab.access(key, extends=["codex"]) == "deny"


def test_an_agents_state_lies_in_the_presets_own_folder():
    for name in AGENTS:
        assert all(folder.startswith(name) for _, folder in PRESETS[name].caches)


@pytest.mark.parametrize(
    ("text", "warns"),
    [
        ("OPENAI_API_KEY=x", True),
        ('\ufeffexport OPENAI_API_KEY = "x"\r\n', True),
        ('# OPENAI_API_KEY=x\nOPENAI_API_KEY=\nOPENAI_API_KEY=""\nOTHER=x', False),
    ],
)
def test_a_key_in_the_projects_dotenv_is_warned_of(lab, text, warns):
    lab.write(".env", text)
    assert bool(lab.load(extends=["aider"]).warnings) == warns
    assert not lab.load(extends=["aider"], deny=[".env"]).warnings


def logins(perimeter):
    return [(each.login, each.host.written) for each in perimeter.network.credentials]


@pytest.mark.parametrize("name", SERVICES)
def test_a_log_in_is_used_unless_there_is_a_key_or_it_is_denied(lab, name):
    vendor = Vendor(name)
    file = lab.write(lab.home / vendor.file, vendor.log_in(3600))
    perimeter = lab.load(extends=[name])
    assert [host for login, host in logins(perimeter) if login] == [
        f"{host}:443" for host in vendor.api_hosts
    ]
    assert not may_reach(perimeter, vendor.hosts[-1])
    assert not [token for token in vendor.issued if token in repr(perimeter)]
    assert lab.access(file, extends=[name]) == "deny"
    for denied in (file, file.parent, lab.home):
        assert lab.load(extends=[name], deny=[str(denied)]).network.credentials[0].problem
    lab.env[AGENTS[name].keys[0].env] = "key"
    assert logins(lab.load(extends=[name])) == [("", AGENTS[name].keys[0].host)]


@pytest.mark.parametrize(
    ("name", "method", "path"),
    [
        ("claude-code", "POST", "/api/oauth/claude_cli/create_api_key"),
        ("codex", "GET", "/backend-api/conversations"),
        ("codex", "GET", "/api/auth/session"),
        ("gemini-cli", "GET", "/storage/v1/b"),
    ],
)
def test_a_log_in_serves_the_model_and_not_the_rest_of_the_account(lab, name, method, path):
    vendor = Vendor(name)
    lab.write(lab.home / vendor.file, vendor.log_in(3600))
    perimeter = lab.load(extends=[name])
    credentials, endpoint = perimeter.network.credentials, Endpoint("x.test", 443)
    with pytest.raises(RefusedError, match="a log-in serves only the model"):
        vault_of(lab, perimeter).authorise(credentials, endpoint, method, path, [])


@pytest.mark.parametrize("text", ["", "{", "[]", '{"claudeAiOauth": {"accessToken": "a\\r\\nb"}}'])
def test_a_broken_log_in_counts_as_none(lab, text):
    lab.write(lab.home / ".claude/.credentials.json", text)
    assert "claude auth login" in lab.load(extends=["claude-code"]).network.credentials[0].problem


def test_a_log_in_that_the_sandbox_could_replace_is_not_used(lab):
    (lab.home / ".claude").mkdir()
    (lab.home / ".claude/.credentials.json").symlink_to(lab.ws / "link")
    (lab.ws / "link").symlink_to(lab.write(lab.home / "other", Vendor("claude-code").log_in(99)))
    assert lab.load(extends=["claude-code"]).network.credentials[0].problem


def test_another_agents_missing_key_does_not_outweigh_a_log_in(lab):
    lab.write(lab.home / ".claude/.credentials.json", Vendor("claude-code").log_in(3600))
    assert keys(lab.load(extends=["claude-code", "aider"])) == ["CLAUDE_CODE_OAUTH_TOKEN"]


def test_a_saved_key_is_used_unless_it_may_be_another_servers(lab):
    lab.write(lab.home / ".codex/auth.json", '{"auth_mode": "apikey", "OPENAI_API_KEY": "key"}')
    assert logins(lab.load(extends=["codex"])) == [("codex-key", f"{OPENAI}:443")]
    lab.write(lab.home / ".codex/config.toml", 'openai_base_url = "https://models.test"')
    assert lab.load(extends=["codex"]).network.credentials[0].problem


def test_the_ceiling_cuts_a_log_in_unless_it_names_the_preset(lab, ceiling):
    lab.write(lab.home / ".codex/auth.json", Vendor("codex").log_in(3600))
    ceiling("[network]")
    assert logins(lab.load(extends=["codex"])) == []
    ceiling('extends = ["codex"]\n[network]')
    assert logins(lab.load(extends=["codex"])) == [("chatgpt", "chatgpt.com:443")]


def test_only_real_worktrees_are_spared_in_the_agents_folder(lab):
    path = ".claude/worktrees/one/a.py"
    assert lab.access(path, extends=["claude-code"]) == "write"
    for folder in (".", ".claude"):
        assert lab.access(path, extends=["claude-code"], read=[folder]) == "read"
    lab.write(".claude/skills/a.md")
    (lab.ws / ".claude/worktrees").symlink_to("skills")
    assert lab.access(path, extends=["claude-code"]) == "read"
