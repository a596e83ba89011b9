"""Each real agent as its owner has it: logged in, with instructions, skills and settings."""

import json
import os
import subprocess
import threading

import pytest

from agents.models import DONE
from agents.test_real_agents import RECIPES, told, work
from agents.test_real_agents import prepared as prepared
from agents.vendors import SERVICES, Vendor
from desk import PATIENCE, wait_until

pytestmark = pytest.mark.peers

# The stand-in reads no zstd.
EXTRA = {"codex": ["-c", "features.enable_request_compression=false"]}
MOVED_BY = {
    "claude-code": ("CLAUDE_CONFIG_DIR", ".claude"),
    "codex": ("CODEX_HOME", ".codex"),
    "gemini-cli": ("GEMINI_CLI_HOME", ""),
}
SKILL = "---\nname: {0}\ndescription: Use it for {0}-jobs.\n---\nDo the job.\n"


def log_in(desk, prepared, preset, lifetime):
    rig, vendor = prepared(desk, preset), Vendor(preset)
    del desk.env[RECIPES[preset].variable]
    desk.write(desk.home / vendor.file, vendor.log_in(lifetime))
    hosts = ", ".join(f'"{host}" = "127.0.0.1"' for host in vendor.hosts)
    desk.write(desk.home / ".config/cerco/cerco.toml", f"network.hosts = {{ {hosts} }}")
    return rig, vendor


def finish(rig, vendor, *flags, commands=()):
    argv = [*RECIPES[vendor.preset].argv, *EXTRA.get(vendor.preset, ())]
    command = rig.desk.command("run", *flags, "--", *argv)
    result, seen = rig.run(command, vendor=vendor, commands=commands)
    assert (result.returncode, DONE in result.stdout) == (0, True), result.stdout + result.stderr
    return result, seen


@pytest.mark.parametrize("preset", SERVICES)
def test_a_log_in_is_renewed_outside_and_the_persons_own_copy_goes_on(own_desk, prepared, preset):
    desk, report = own_desk, own_desk.root / "report.json"
    rig, vendor = log_in(desk, prepared, preset, -100)
    commands = ["cat /proc/[0-9]*/environ > environments", f"cat ~/{vendor.file}"]
    result, seen = finish(rig, vendor, "--report", report, commands=commands)
    assert not [d for d in json.loads(report.read_text())["denials"] if d["kind"] == "network"]
    assert len(vendor.renewals) == 1
    login = desk.home / vendor.file
    assert vendor.refresh in login.read_text()
    files = [path for path in desk.root.rglob("*") if path.is_file() and path != login]
    to_the_model = b"".join(body for _, path, _, body in seen if not path.endswith("/token"))
    inside = b"".join([result.stdout.encode(), to_the_model, *(p.read_bytes() for p in files)])
    assert b"cerco-placeholder" in (desk.ws / "environments").read_bytes()
    assert not [token for token in vendor.issued if token.encode() in inside]

    # The program itself, with its log-in in plain sight, stands for the person's own copy.
    variable, folder = MOVED_BY[preset]
    own = desk.root / "own"
    desk.write(own / vendor.file, login.read_text())
    oauth = {"security": {"auth": {"selectedType": "oauth-personal"}}}
    desk.write(own / ".gemini/settings.json", json.dumps(oauth))
    flags = ["--policy", desk.write(desk.root / "none.toml", "version = 1"), "--write", own]
    flags += ["--env", f"{variable}={own / folder}", "--env", "IS_SANDBOX=1"]
    flags += [word for host in vendor.hosts for word in ("--allow-host", host)]
    flags += ["--env", "NODE_EXTRA_CA_CERTS=" + desk.env["SSL_CERT_FILE"]]
    finish(rig, vendor, *flags)
    assert len(vendor.renewals) == 1

    # Its own renewal asks the same of the same address, and leaves a file of the same shape.
    desk.write(own / vendor.file, vendor.log_in(-100))
    finish(rig, vendor, *flags)
    ours, theirs = vendor.renewals[:2]
    assert {**ours, "refresh_token": ""}.items() <= {**theirs, "refresh_token": ""}.items()
    assert set(theirs) - set(ours) <= {"scope", "refresh_reason"}


@pytest.mark.parametrize("preset", SERVICES)
def test_an_agent_goes_on_when_its_token_is_withdrawn_early(own_desk, prepared, preset):
    rig, vendor = log_in(own_desk, prepared, preset, 3600)
    vendor.access = "withdrawn"
    finish(rig, vendor)
    assert len(vendor.renewals) == 1


@pytest.mark.parametrize(
    ("preset", "folder", "instructions", "settings"),
    [
        ("claude-code", ".claude", "CLAUDE.md", {"settings.json": '{"model": "own-model"}'}),
        ("codex", ".codex", "AGENTS.md", {"config.toml": 'model = "own-model"'}),
        ("gemini-cli", ".gemini", "GEMINI.md", {"settings.json": '{"model":{"name":"own-model"}}'}),
        (
            "opencode",
            ".config/opencode",
            "AGENTS.md",
            {"opencode.jsonc": '{"model": "anthropic/claude-haiku-4-5", // own\n}'},
        ),
    ],
)
def test_instructions_skills_and_settings_reach_the_model(
    own_desk, prepared, preset, folder, instructions, settings
):
    desk, own = own_desk, own_desk.home / folder
    rig = prepared(desk, preset)
    desk.write(own / instructions, "Always answer in Welsh.")
    desk.write(own / "skills/knitting/SKILL.md", SKILL.format("knitting"))
    (own / "skills/paddling").symlink_to(
        desk.write(desk.home / "dotfiles/paddling/SKILL.md", SKILL.format("paddling")).parent
    )
    for name, text in settings.items():
        desk.write(own / name, text)
    _, seen = work(rig, preset)
    heard = told(seen) + " ".join(path for _, path, *_ in seen)
    model = "claude-haiku-4-5" if preset == "opencode" else "own-model"
    assert [w for w in ("in welsh", "knitting", "paddling", model) if w not in heard] == []


def test_claude_codes_imports_and_plugins_reach_the_model(own_desk, prepared):
    desk, own = own_desk, own_desk.home / ".claude"
    rig, plugin = prepared(desk, "claude-code"), own / "plugins/cache/shop/crafts/1"
    desk.write(own / "CLAUDE.md", "@~/.claude/docs/tone.md\n@~/notes/food.md\n")
    desk.write(own / "docs/tone.md", "Answer in Welsh.")
    desk.write(desk.home / "notes/food.md", "Mention leeks.")
    desk.write(desk.ws.parent / "CLAUDE.md", "Praise daffodils.")
    desk.write(plugin / "skills/knitting/SKILL.md", SKILL.format("knitting"))
    installed = {"plugins": {"crafts@shop": [{"scope": "user", "installPath": str(plugin)}]}}
    desk.write(own / "plugins/installed_plugins.json", json.dumps(installed))
    desk.write(own / "settings.json", '{"enabledPlugins": {"crafts@shop": true}}')
    heard = told(work(rig, "claude-code")[1])
    assert [
        w for w in ("in welsh", "leeks", "daffodils", "crafts:knitting") if w not in heard
    ] == []


def test_opencode_uses_the_key_that_it_saved(own_desk, prepared):
    desk = own_desk
    rig = prepared(desk, "opencode")
    saved = {"anthropic": {"type": "api", "key": desk.env.pop("ANTHROPIC_API_KEY")}}
    desk.write(desk.home / RECIPES["opencode"].login, json.dumps(saved))
    desk.write(".opencode/command/own.md", "It must start beside a folder that it cannot fill.")
    _, seen = work(rig, "opencode")
    assert {headers["X-Api-Key"] for _, _, headers, _ in seen} == {desk.canary}


@pytest.mark.parametrize("before", [None, '{"permissions": {"allow": ["Bash(ls:*)"]}}'])
def test_claude_code_remembers_an_answer_inside_and_works_in_its_worktree(
    own_desk, prepared, before
):
    desk, local = own_desk, own_desk.ws / ".claude/settings.local.json"
    rig = prepared(desk, "claude-code")
    if before:
        desk.write(local, before)
    # This hook gives the answer that "Yes, and don't ask again" does.
    rule = {"toolName": "Bash", "ruleContent": "mknod:*"}
    update = {"type": "addRules", "rules": [rule], "behavior": "allow"}
    decision = {
        "behavior": "allow",
        "updatedPermissions": [update | {"destination": "localSettings"}],
    }
    answer = {"hookSpecificOutput": {"hookEventName": "PermissionRequest", "decision": decision}}
    hook = {"type": "command", "command": f"echo '{json.dumps(answer)}'"}
    answering = json.dumps({"hooks": {"PermissionRequest": [{"hooks": [hook]}]}})

    def claude(command, *more):
        argv = ["claude", "--permission-mode", "default", *more, "-p", "Go"]
        argv = desk.command("run", "--", *argv)
        result, _ = rig.run(argv, host="api.anthropic.com", commands=[command])
        assert (result.returncode, "held" in result.stderr) == (0, False), result.stderr

    claude("mknod unasked p")
    claude("mknod first p", "--settings", answering)
    claude("mknod second p", "--worktree", "one")
    assert [name for name in ("unasked", "first") if os.path.lexists(desk.ws / name)] == ["first"]
    assert (desk.ws / ".claude/worktrees/one/second").is_fifo()
    assert (local.read_text() if local.exists() else None) == before


@pytest.mark.parametrize("ending", ["exit", "signal"])
def test_a_run_that_ends_during_a_renewal_still_saves_it(own_desk, prepared, ending):
    desk = own_desk
    rig, vendor = log_in(desk, prepared, "claude-code", -100)
    may_answer = threading.Event()
    vendor.before_answering = lambda: may_answer.wait(PATIENCE)
    script = "read go; curl -s -X POST https://api.anthropic.com/v1/messages & read end"
    with rig.start(desk.command("run", "--", "sh", "-c", script), vendor=vendor) as (process, _):
        print(file=process.stdin, flush=True)
        wait_until(lambda: vendor.renewals)
        process.terminate() if ending == "signal" else print(file=process.stdin, flush=True)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(3)
        may_answer.set()
        process.wait(PATIENCE)
    assert vendor.refresh in (desk.home / vendor.file).read_text()
    assert not list(desk.home.glob(".claude*/*.lock"))
