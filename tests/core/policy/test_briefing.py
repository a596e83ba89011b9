"""What a preset tells the model. `tests/agents/test_asking.py` shows that it arrives."""

import json
import tomllib

import pytest


@pytest.fixture
def inside(desk, need):
    """`inside(preset, file, *flags)` is one of the agent's files, as a command sees it."""
    need("bwrap")
    desk.env |= {"ANTHROPIC_API_KEY": desk.canary, "OPENAI_API_KEY": desk.canary}
    return lambda preset, file, *flags: desk.sh(f"cat {file}", "--preset", preset, *flags).stdout


def test_the_lines_follow_the_policy_and_name_nothing_hidden(desk, inside):
    rules, odd = "$CLAUDE_CONFIG_DIR/rules/cerco.md", desk.write(desk.root / "a`\n# b/file").parent
    desk.write("private/plan")
    flags = (
        "--write",
        desk.sibling,
        "--read",
        odd,
        "--deny",
        "private",
        "--allow-host",
        "svc.test",
    )
    text = inside("claude-code", rules, *flags)
    assert f"write to: `{desk.ws}`, `{desk.sibling}`." in text
    assert f"`{desk.root}/a?\\n# b`" in text and "connect to: `svc.test`." in text
    assert "project/private" not in text and desk.canary not in text
    assert f"write to: `{desk.ws}`." in inside("claude-code", rules)
    assert sorted(path.name for path in desk.ws.iterdir()) == ["README", "private"]


def test_the_persons_own_hooks_stay_beside_cercos_and_their_file_is_untouched(desk, inside):
    own = json.dumps({"hooks": {"PostToolUse": [{"hooks": [{"command": "true"}]}]}})
    file = desk.write(desk.home / ".claude/settings.json", own)
    for _ in range(2):
        hooks = json.loads(inside("claude-code", "$CLAUDE_CONFIG_DIR/settings.json"))["hooks"]
        commands = [group["hooks"][0]["command"] for group in hooks["PostToolUse"]]
        assert commands == ["true", '"$CERCO_SHARED/cerco" hook']
    assert file.read_text() == own


def test_the_persons_own_instructions_for_codex_come_first(desk, inside):
    desk.write(desk.home / ".codex/config.toml", 'developer_instructions = "Be brief."')
    text = tomllib.loads(inside("codex", "$CODEX_HOME/config.toml"))["developer_instructions"]
    assert text.startswith("Be brief.\n\nYou are running in a Cerco sandbox.")
