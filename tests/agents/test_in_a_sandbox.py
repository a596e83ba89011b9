"""The presets in real sandboxes, with a shell in the agent's place. It connects to nothing."""

import os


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
    run = desk.cerco("run", "--", "touch", "ran")
    assert (run.returncode, run.stderr, (desk.ws / "ran").exists()) == (125, result.stderr, False)
    assert 'Add "codex" to its extends' in desk.cerco("init", "codex").stderr


def test_init_refuses_an_unknown_agent_and_only_offers_one_that_it_finds(desk):
    result = desk.cerco("init", "claud-code")
    assert (result.returncode, 'Did you mean "claude-code"?' in result.stderr) == (125, True)
    desk.write(desk.root / "bin/gemini", "").chmod(0o755)
    desk.env["PATH"] = str(desk.root / "bin")
    assert desk.cerco("init").stdout.endswith('add it to extends: "gemini-cli"\n')
    assert 'extends = ["default"]' in (desk.ws / "cerco.toml").read_text()
