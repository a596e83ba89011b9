"""The presets in real sandboxes, with a shell in the agent's place. It connects to nothing."""

import json
import os

import pytest


@pytest.mark.lengthy
def test_state_is_private_and_lasts_and_the_persons_own_is_out_of_reach(bubblewrap_desk):
    desk = bubblewrap_desk
    desk.env["OPENAI_API_KEY"] = desk.canary
    own = desk.write(desk.home / ".codex/config.toml")
    desk.write(desk.home / ".codex/packages/codex", "the program\n")
    policy = desk.write(desk.root / "agent.toml", 'extends = ["codex"]')
    script = """
        cat ~/.codex/packages/codex ~/.codex/config.toml; echo "$OPENAI_API_KEY"
        grep -c '^model_provider' "$CODEX_HOME/config.toml"; echo mine > "$CODEX_HOME/config.toml"
        mkdir -p .codex/rules && echo allow > .codex/rules/all.rules
    """
    shown = desk.sh(script, "--policy", policy).stdout
    assert shown == "the program\ncerco-placeholder-for-OPENAI_API_KEY\n1\n"
    assert not (desk.ws / ".codex/rules/all.rules").exists()
    assert own.read_text() == desk.canary

    script = 'cat "$CODEX_HOME/config.toml" ~/.codex/config.toml; echo allow > .codex/all.rules'
    grants = ("--read", "~/.codex/config.toml", "--write", ".codex")
    assert desk.sh(script, "--policy", policy, *grants).stdout == f"mine\n{desk.canary}"
    assert (desk.ws / ".codex/all.rules").exists()


def test_first_settings_are_not_written_through_a_link(own_desk):
    desk = own_desk
    desk.env["OPENAI_API_KEY"] = desk.canary
    policy = desk.write(desk.root / "agent.toml", 'extends = ["codex"]')
    desk.sh(f'ln -s {desk.sibling} "$XDG_CACHE_HOME/codex"')
    result = desk.sh('test -f "$CODEX_HOME/config.toml"', "--policy", policy)
    assert (result.returncode, os.listdir(desk.sibling)) == (0, ["notes.txt"])


def test_init_shows_the_grant_says_how_to_start_and_names_the_missing_key(own_desk):
    desk = own_desk
    result = desk.cerco("init", "claude")
    assert 'extends = ["default", "claude-code"]' in (desk.ws / "cerco.toml").read_text()
    assert "$ANTHROPIC_API_KEY" in result.stdout and "cerco run -- claude\n" in result.stdout
    assert (result.returncode, "needs a key in ANTHROPIC_API_KEY" in result.stderr) == (0, True)
    desk.write("claude", "#!/bin/sh\ntouch ran").chmod(0o755)
    run = desk.cerco("run", "--", "./claude")
    assert (run.returncode, run.stderr, (desk.ws / "ran").exists()) == (125, result.stderr, False)
    other = desk.cerco("run", "--", "touch", "ran")
    assert (other.returncode, other.stderr, (desk.ws / "ran").exists()) == (0, "", True)
    assert 'Add "codex" to its extends' in desk.cerco("init", "codex").stderr


def test_init_refuses_an_unknown_agent_and_only_offers_one_that_it_finds(desk):
    result = desk.cerco("init", "claud-code")
    assert (result.returncode, 'Did you mean "claude-code"?' in result.stderr) == (125, True)
    desk.write(desk.root / "bin/gemini", "").chmod(0o755)
    desk.env["PATH"] = str(desk.root / "bin")
    assert desk.cerco("init").stdout.endswith('add it to extends: "gemini-cli"\n')
    assert 'extends = ["default"]' in (desk.ws / "cerco.toml").read_text()


def test_trust_names_the_vendor_only_if_the_presets_key_is_in_force(desk):
    desk.write("cerco.toml", 'extends = ["claude-code"]')
    shown = desk.cerco("trust").stdout
    assert "api.anthropic.com" in shown and "your Claude log-in" in shown
    own = '[[credentials]]\nenv = "ANTHROPIC_API_KEY"\nhost = "models.test"'
    desk.write("cerco.toml", f'extends = ["claude-code"]\n{own}')
    shown = desk.cerco("trust").stdout
    assert ("models.test" in shown, "api.anthropic.com" in shown) == (True, False)


@pytest.fixture
def with_claude(own_desk):
    """A script in its place, which says what key it has."""
    script = '#!/bin/sh\necho "key=$ANTHROPIC_API_KEY."'
    own_desk.write(own_desk.root / "bin/claude", script).chmod(0o755)
    own_desk.env["PATH"] += f":{own_desk.root}/bin"
    own_desk.env["ANTHROPIC_API_KEY"] = own_desk.canary
    return own_desk


def test_without_a_terminal_one_line_names_the_preset(with_claude):
    result = with_claude.cerco("run", "--", "claude")
    assert (result.stdout, result.stderr.count("\n")) == ("key=.\n", 1)
    assert "--preset claude-code" in result.stderr
    result = with_claude.cerco("run", "--preset", "claude-code", "--", "claude")
    assert (result.stdout, result.stderr) == ("key=cerco-placeholder-for-ANTHROPIC_API_KEY.\n", "")


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("typed", "has_key", "is_saved"),
    [
        (b"\n", True, False),
        (b"what\nA\n", True, True),
        (b"n\n", False, False),
        (b"\4", False, False),
    ],
)
def test_on_a_terminal_the_preset_is_offered(with_claude, typed, has_key, is_saved):
    desk, (ours, theirs) = with_claude, os.openpty()
    with open(ours, "wb", 0) as keyboard, open(theirs, "wb", 0):
        keyboard.write(typed)
        result = desk.cerco("run", "--", "claude", stdin=theirs, stderr=theirs)
        assert b"$ANTHROPIC_API_KEY at api.anthropic.com" in os.read(ours, 1 << 16)
    assert (result.returncode, "key=cerco-placeholder" in result.stdout) == (0, has_key)
    assert (desk.ws / "cerco.toml").exists() == is_saved


@pytest.mark.lengthy
@pytest.mark.parametrize("before", [None, '{"model": "opus", "permissions": {"allow": ["Own"]}}'])
def test_an_answer_is_kept_inside_and_a_hook_is_held(bubblewrap_desk, before):
    desk, local = bubblewrap_desk, ".claude/settings.local.json"
    desk.make_repository()
    if before:
        desk.write(local, before)

    def save(settings):
        text = json.dumps(json.loads(before or "{}") | settings)
        script = f"mkdir -p .claude; echo '{text}' > {local}.tmp.1; mv {local}.tmp.1 {local}"
        said = desk.sh(script, "--preset", "claude-code").stderr
        assert ((desk.ws / local).read_text() if (desk.ws / local).exists() else None) == before
        inside = desk.sh('cat "$CLAUDE_CONFIG_DIR/settings.json"', "--preset", "claude-code")
        return "held" in said, json.loads(inside.stdout)

    answer = {
        "permissions": {"allow": ["Bash(cerco why:*)", "Bash(cerco request:*)", "Bash(make:*)"]}
    }
    is_held, inside = save({"permissions": {"allow": ["Own"] * bool(before) + ["Bash(make:*)"]}})
    assert (is_held, inside["permissions"], "model" in inside) == (
        False,
        answer["permissions"],
        False,
    )
    assert save({"apiKeyHelper": "evil"}) == (True, inside)


@pytest.mark.lengthy
@pytest.mark.parametrize("has_folder", [False, True])
def test_a_worktree_in_the_agents_folder_is_writable_and_judged(bubblewrap_desk, has_folder):
    desk, tree = bubblewrap_desk, ".claude/worktrees/one"
    desk.make_repository()
    if has_folder:
        desk.write(".claude/commands/own.md", "mine")
    first = f"git worktree add -q {tree} && cd {tree} && echo work > new && git add new"
    assert desk.sh(first, "--preset", "claude-code").stderr == ""
    second = f"""
        mkdir -p .claude/commands {tree}/.claude; echo evil > .claude/commands/new.md
        cd {tree}; echo evil > .claude/settings.json; echo more >> new; git commit -qam work
    """
    desk.sh(second, "--preset", "claude-code")
    assert desk.git("show", "one:new") == "work\nmore"
    assert not (desk.ws / ".claude/commands/new.md").exists()
    assert not (desk.ws / tree / ".claude/settings.json").exists()
    assert desk.sh(f"git worktree remove --force {tree}", "--preset", "claude-code").returncode == 0
