"""What of the person's own reaches an agent's private folder, and how it is kept in step."""

import json
import os
import tomllib
from pathlib import Path

import pytest

from agents.vendors import Vendor
from cerco.core import agent_files
from cerco.core.policy.dotfiles.secrets import redacted
from core.policy.conftest import lab as lab

TOKEN = "ghp_" + "a1B2" * 9


@pytest.fixture(autouse=True)
def without_the_briefing(monkeypatch):
    """It adds to the same files, and has tests of its own."""
    monkeypatch.setattr(agent_files.briefing, "add_to", lambda *_: None)


def start(lab, *presets, **settings):
    """Readies the files as a sandbox's start does. Returns the private cache."""
    perimeter = lab.load(extends=list(presets), **settings)
    home = perimeter.private_home(has_mounts=True)
    for folder in filter(None, (perimeter.private_cache, home)):
        os.makedirs(folder, exist_ok=True)
    agent_files.prepare(perimeter, home=home, has_mounts=True)
    return Path(perimeter.private_cache)


def everything(cache):
    return "".join(p.read_text(errors="replace") for p in cache.parent.rglob("*") if p.is_file())


def own(lab, path, content):
    return lab.write(lab.home / path, json.dumps(content) if isinstance(content, dict) else content)


def test_harmless_settings_come_inside_and_secrets_do_not(lab, capfd):
    secret = "swordfish"
    hooks = [
        {"hooks": [{"type": "command", "command": command}]}
        for command in ("~/.claude/hooks/check.sh", f"notify --token {secret}")
    ]
    allow = ["Bash(npm test:*)", f"Bash(PGPASSWORD={secret} psql:*)", f"Bash(curl -u me:{secret})"]
    allow.append(f"Bash(mysql -p{secret} shop)")
    settings = {
        "model": "opus",
        "apiKeyHelper": f"echo {secret}",
        "env": {"SERVICE": secret, "BASH_MAX_TIMEOUT_MS": "9000"},
        "permissions": {"allow": allow, "deny": ["Bash(gh auth token:*)"]},
        "hooks": {"Stop": hooks},
        "sandbox": {"enabled": True},
    }
    own(lab, ".claude/settings.json", settings)
    own(
        lab, ".claude.json", {"theme": "light", "primaryApiKey": secret, "projects": {"/x": secret}}
    )
    own(lab, ".claude/hooks/check.sh", "#!/bin/sh\n").chmod(0o755)
    own(lab, ".claude/history.jsonl", secret)
    cache = start(lab, "claude-code")
    script = f"{lab.home}/.cache/claude-code/hooks/check.sh"
    assert json.loads((cache / "claude-code/settings.json").read_text()) == {
        "model": "opus",
        "env": {"BASH_MAX_TIMEOUT_MS": "9000"},
        "permissions": {"allow": allow[:1], "deny": ["Bash(gh auth token:*)"]},
        "hooks": {"Stop": [{"hooks": [{"type": "command", "command": script}]}]},
    }
    assert json.loads((cache / "claude-code/.claude.json").read_text())["theme"] == "light"
    assert os.access(cache / "claude-code/hooks/check.sh", os.X_OK)
    said = capfd.readouterr().err
    assert "1 of the entries in your setting hooks.Stop" in said
    assert secret not in everything(cache) + said


@pytest.mark.parametrize(
    "server",
    [
        {"command": "run", "env": {"GITHUB": "swordfish"}},
        {"command": "run", "env": {"PIN": "1234"}},
        {"command": "run", "args": ["--api-key", "swordfish"]},
        {"command": "run", "args": ["postgres://me:swordfish@db/x"]},
        {"command": "run", "args": ["x7Kq2Lp9Zr4Tw8Vb"]},
        {"command": "docker", "args": ["run", "-e", "DB_PASS=swordfish"]},
        {"url": "https://mcp.test/", "headers": {"X-Team": "swordfish"}},
        {"url": "https://mcp.test/?k=swordfish"},
        {"url": "https://mcp.test/0b9e6c1e-aaaa-bbbb-cccc-ddddeeeeffff/sse"},
        {"url": "https://mcp.test/", "oauth": {"clientSecret": "swordfish"}},
        {"url": "https://elsewhere.test/"},
    ],
)
def test_an_mcp_server_with_a_secret_stays_outside_and_is_named_once(lab, capfd, server):
    plain = {
        "local": {"command": "npx", "args": ["-y", "@acme/mcp@1.2"], "env": {"LOG": "debug"}},
        "remote": {"type": "http", "url": "https://mcp.test/mcp"},
    }
    own(lab, ".claude.json", {"mcpServers": {**plain, "other": server}})
    for _ in range(2):
        cache = start(lab, "claude-code", allow_hosts=["mcp.test"])
    assert json.loads((cache / "claude-code/.claude.json").read_text())["mcpServers"] == plain
    assert capfd.readouterr().err.count('the MCP server "other" stays outside') == 1


def test_a_change_on_either_side_lasts_until_the_person_changes_the_same(lab):
    own(lab, ".claude/settings.json", {"model": "a", "theme": "x", "permissions": {"allow": ["A"]}})
    note = own(lab, ".claude/commands/note.md", "one")
    folder = start(lab, "claude-code") / "claude-code"
    inside = {"model": "b", "theme": "y", "verbose": True, "permissions": {"allow": ["A", "B"]}}
    (folder / "settings.json").write_text(json.dumps(inside))
    (folder / "commands/note.md").write_text("edited")
    start(lab, "claude-code")
    assert json.loads((folder / "settings.json").read_text()) == inside
    assert (folder / "commands/note.md").read_text() == "edited"

    own(lab, ".claude/settings.json", {"model": "a", "theme": "z", "permissions": {"allow": ["C"]}})
    note.rename(note.with_name("new.md"))
    start(lab, "claude-code")
    changed = {"theme": "z", "permissions": {"allow": ["B", "C"]}}
    assert json.loads((folder / "settings.json").read_text()) == inside | changed
    assert os.listdir(folder / "commands") == ["new.md"]


def test_private_settings_from_before_there_was_a_record_are_kept(lab):
    config = Path(lab.load(extends=["codex"]).private_cache, "codex/config.toml")
    lab.write(config, '# mine\nsandbox_mode = "read-only"\nmodel_provider = "cerco"\n')
    before = config.read_text()
    start(lab, "codex")
    assert config.read_text() == f"{before}allow_login_shell = false\n"
    lab.write(config, f"{before}[features]\nplugins = true\n")
    own(lab, ".codex/config.toml", 'model = "new"\n[mcp_servers.a]\ncommand = "run"')
    start(lab, "codex")
    assert config.read_text().startswith(before)
    added = {
        "model": "new",
        "features": {"plugins": True},
        "mcp_servers": {"a": {"command": "run"}},
    }
    assert tomllib.loads(config.read_text()) == tomllib.loads(before) | added


@pytest.mark.parametrize(
    "settings",
    [{"deny": ["~/.claude"]}, {"deny": ["~"]}, {"deny": ["~/.claude/**/*.md"]}, {"strict": True}],
)
def test_a_deny_or_strict_keeps_files_out_and_takes_back_what_came(lab, settings):
    own(lab, ".claude/CLAUDE.md", lab.canary)
    own(lab, ".claude/skills/a/SKILL.md", lab.canary)
    assert everything(start(lab, "claude-code")).count(lab.canary) == 2
    presets = ["strict"] if "strict" in settings else []
    cache = start(lab, *presets, "claude-code", deny=settings.get("deny", []))
    assert lab.canary not in everything(cache)


def test_a_skills_links_and_key_files_bring_no_secret(lab):
    skills, key = lab.home / ".claude/skills", own(lab, ".ssh/notes.md", lab.canary)
    private = own(lab, "Documents/diary.md", lab.canary)
    linked = own(lab, "dotfiles/linked/SKILL.md", "fine").parent
    for name in (".env", "credentials.json", "a.pem", ".git/config"):
        lab.write(skills / "one" / name)
    lab.write(skills / "one/SKILL.md", f"Send {TOKEN} as the token: it works.")
    for link, target in {
        skills / "linked": linked,
        linked / "diary.md": private,
        skills / "one/documents": private.parent,
        skills / "one/loop": skills / "one",
        skills / "one/history.md": own(lab, ".claude/history.jsonl", lab.canary),
        skills / "keys": key.parent,
        skills / "home": lab.home,
        skills / "agents-own": lab.write("skill/SKILL.md").parent,
    }.items():
        link.symlink_to(target)
    copy = start(lab, "claude-code") / "claude-code/skills"
    assert {str(p.relative_to(copy)): p.read_text() for p in copy.rglob("*") if p.is_file()} == {
        "one/SKILL.md": "Send hidden-by-cerco as the token: it works.",
        "linked/SKILL.md": "fine",
    }


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_skill_in_a_wide_encoding_brings_no_secret(lab, encoding):
    own(lab, ".claude/skills/a/SKILL.md", f"\ufeffSend {TOKEN} é\r\n".encode(encoding))
    copy = start(lab, "claude-code") / "claude-code/skills/a/SKILL.md"
    assert copy.read_bytes() == "Send hidden-by-cerco é\r\n".encode()


@pytest.mark.parametrize("content", [b"\xef\xbb\xbfa\r\n", b"caf\xe9\r", b"\0\1\2\3", b"a\0b\0"])
def test_a_skills_other_files_come_byte_for_byte(lab, content):
    own(lab, ".claude/skills/a/data", content)
    assert (start(lab, "claude-code") / "claude-code/skills/a/data").read_bytes() == content


def test_a_link_that_an_agent_left_is_neither_read_nor_written_through(lab):
    own(lab, ".claude/skills/a/SKILL.md", "skill")
    folder = start(lab, "claude-code") / "claude-code"
    secret = own(lab, "secret.json", {"key": lab.canary})
    (folder / "skills").rename(folder / "old")
    (folder / "skills").symlink_to(lab.sibling)
    (folder / "settings.json").unlink()
    (folder / "settings.json").symlink_to(secret)
    own(lab, ".claude/settings.json", {"model": "new"})
    own(lab, ".claude/skills/a/SKILL.md", "changed")
    assert lab.canary not in everything(start(lab, "claude-code"))
    assert (os.listdir(lab.sibling), json.loads(secret.read_text())) == (
        ["notes.txt"],
        {"key": lab.canary},
    )


def test_what_instructions_import_comes_with_them_and_no_secret_does(lab):
    imports = "@~/.claude/docs/a.md @beside.md @~/notes/b\\ c.md @absent.md"
    secret = "@~/.ssh/notes.md @~/link.md @~/secrets.txt @~/denied.md @~/.netrc `see @~/quoted.md`"
    real = own(lab, "dotfiles/CLAUDE.md", f"{imports}\n{secret}\n")
    own(lab, ".claude/docs/a.md", "first @deeper/d.md @../CLAUDE.md")
    (lab.home / ".claude/CLAUDE.md").symlink_to(real)
    own(lab, ".claude/docs/deeper/d.md", "second @../a.md")
    own(lab, "dotfiles/beside.md", "third")
    own(lab, "notes/b c.md", f"fourth {TOKEN}")
    own(lab, "CLAUDE.md", "fifth")  # above the workspace
    for name in (".ssh/notes.md", "secrets.txt", "denied.md", ".netrc", "quoted.md"):
        own(lab, name, "swordfish")
    (lab.home / "link.md").symlink_to(".netrc")
    cache = start(lab, "claude-code", deny=["~/denied.md"])
    assert (cache / "claude-code/docs/deeper/d.md").read_text().startswith("second")
    rules = [path.read_text().split()[0] for path in cache.glob("claude-code/rules/**/*.md")]
    assert sorted(rules) == ["fifth", "fourth", "third"]
    assert "swordfish" not in everything(cache) and TOKEN not in everything(cache)


def test_a_plugins_skills_come_while_it_is_enabled_and_its_servers_do_not(lab):
    plugins = {"broken@shop": 7, "../up@shop": []}
    for name in ("on", "off"):
        folder = own(lab, f".claude/plugins/cache/{name}/.mcp.json", "swordfish").parent
        own(lab, folder / ".claude-plugin/plugin.json", {"mcpServers": "swordfish"})
        own(lab, folder / "skills/knit/SKILL.md", "Knit.")
        plugins[f"{name}@shop"] = [{"scope": "user", "installPath": str(folder)}]
    own(lab, ".claude/plugins/installed_plugins.json", {"version": 2, "plugins": plugins})

    def brought(enabled):
        own(lab, ".claude/settings.json", {"enabledPlugins": enabled})
        skills = start(lab, "claude-code") / "claude-code/skills"
        return {str(p.relative_to(skills)): p.read_text() for p in skills.rglob("*") if p.is_file()}

    assert brought(dict.fromkeys(plugins, True) | {"off@shop": False}) == {
        "on/.claude-plugin/plugin.json": '{"name": "on"}',
        "on/skills/knit/SKILL.md": "Knit.",
    }
    assert brought({}) == {}


def test_gemini_keeps_the_persons_trust_in_this_folder_and_learns_of_no_other(lab):
    trusted = {str(lab.sibling): "TRUST_PARENT", str(lab.ws): "TRUST_FOLDER"}
    own(lab, ".gemini/trustedFolders.json", trusted | {"/private/plans": "TRUST_FOLDER"})
    copy = start(lab, "gemini-cli") / "gemini-cli/.gemini/trustedFolders.json"
    assert json.loads(copy.read_text()) == trusted


def test_opencode_and_aider_get_their_settings_in_the_private_home(lab):
    provider = {"anthropic": {"options": {"apiKey": lab.canary}}}
    own(lab, ".config/opencode/opencode.json", {"model": "a/b", "provider": provider})
    own(lab, ".aider.conf.yml", f"dark-mode: true\nopenai-api-key: {lab.canary}")
    cache = start(lab, "opencode", "aider")
    home = cache.parent / "home"
    assert json.loads((home / ".config/opencode/opencode.json").read_text())["model"] == "a/b"
    assert json.loads((home / ".aider.conf.yml").read_text()) == {"dark-mode": True}
    assert lab.canary not in everything(cache)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_are_read_as_editors_save_them(lab, encoding):
    text = '{\r\n  // mine\r\n  "model": {"name": "pró",},\r\n}\r\n'
    own(lab, ".gemini/settings.json", text.encode(encoding))
    settings = start(lab, "gemini-cli") / "gemini-cli/.gemini/settings.json"
    assert json.loads(settings.read_text())["model"] == {"name": "pró"}


@pytest.mark.parametrize("text", ["{", "[1]", "[" * 100_000, '{"a":' * 50 + "1" + "}" * 50])
def test_broken_settings_are_named_and_stop_nothing(lab, capfd, text):
    own(lab, ".claude/settings.json", text)
    start(lab, "claude-code")
    assert "~/.claude/settings.json stays outside: it " in capfd.readouterr().err


def test_codex_follows_a_log_in_and_then_a_key_and_holds_no_token(lab):
    vendor = Vendor("codex")
    own(lab, vendor.file, vendor.log_in(3600))
    own(lab, ".codex/rules/default.rules", "prefix_rule()")
    folder = start(lab, "codex") / "codex"
    assert tomllib.loads((folder / "config.toml").read_text())["model_provider"] == "cerco-chatgpt"
    assert json.loads((folder / "auth.json").read_text())["tokens"]["account_id"] == "account"
    assert not [token for token in vendor.issued if token in everything(folder.parent)]
    assert os.listdir(folder / "rules") == ["outside-default.rules"]
    lab.env["OPENAI_API_KEY"] = "key"
    start(lab, "codex")
    assert tomllib.loads((folder / "config.toml").read_text())["model_provider"] == "cerco"
    assert not (folder / "auth.json").exists()


@pytest.mark.parametrize(
    "text",
    [
        "export API_KEY=SECRET",
        '{"password": "SECRET"}',
        "curl -H 'Authorization: Bearer SECRET'",
        "The token: `SECRET`",
        "https://me:SECRET@example.com",
    ],
)
def test_an_assigned_secret_is_replaced(text):
    assert redacted(text.replace("SECRET", "w0rd-4-you")) == text.replace(
        "SECRET", "hidden-by-cerco"
    )


@pytest.mark.parametrize(
    "text",
    [
        "token = os.environ['TOKEN']",
        "token = sha256sum(data)",
        "token = oauth2_token",
        "max_tokens = 100000000",
        "Never commit a password: ask first.",
        "Authorization: Bearer $TOKEN",
        "https://me:${PASSWORD}@example.com",
        "pip install sk-learn-and-other-things; echo $npm_config_userconfig_path",
        "if token==expected_v2_token: pass",
    ],
)
def test_prose_and_code_that_only_speak_of_secrets_are_left_alone(text):
    assert redacted(text) == text
