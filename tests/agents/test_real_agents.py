"""Each agent, from its makers' package, against a scripted model in a namespace of its own."""

import contextlib
import json
import os
import select
import shlex
import termios
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from agents.conftest import AGENT_PATIENCE
from agents.models import DONE

pytestmark = pytest.mark.peers

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/agents.md").read_text()
TASK = '"Fix the tests"'


class Recipe(NamedTuple):
    command: str  # as in the manual
    variable: str
    host: str
    header: str
    login: str  # in the home folder
    extra: str = ""

    @property
    def argv(self):
        return shlex.split(f"{self.command} {self.extra}")


RECIPES = {
    "claude-code": Recipe(
        f"claude --dangerously-skip-permissions -p {TASK}",
        "ANTHROPIC_API_KEY",
        "api.anthropic.com",
        "X-Api-Key",
        ".claude/.credentials.json",
    ),
    "codex": Recipe(
        f"codex exec {TASK}",
        "OPENAI_API_KEY",
        "api.openai.com",
        "Authorization",
        ".codex/auth.json",
    ),
    "gemini-cli": Recipe(
        f"gemini --yolo --skip-trust -p {TASK}",
        "GEMINI_API_KEY",
        "generativelanguage.googleapis.com",
        "X-Goog-Api-Key",
        ".gemini/oauth_creds.json",
    ),
    "opencode": Recipe(
        f"opencode run --auto {TASK}",
        "ANTHROPIC_API_KEY",
        "api.anthropic.com",
        "X-Api-Key",
        ".local/share/opencode/auth.json",
    ),
    "aider": Recipe(
        f"aider --yes-always -m {TASK}",
        "OPENAI_API_KEY",
        "api.openai.com",
        "Authorization",
        ".aider/oauth-keys.env",
        "--edit-format whole --auto-test --test-cmd 'sh check.sh'",
    ),
}
LOGIN = "login-of-the-person"
# Aider asks for a list of prices at every start, and goes on without it.
EXPECTED_REFUSALS = {"aider": {"raw.githubusercontent.com:443", ".aider.tags.cache.v4"}}


@pytest.fixture
def prepared(peers, offline):
    """`prepared(desk, preset)`: a person's project, after `cerco init PRESET`."""

    def prepare(desk, preset, *, variable=None, host=None):
        recipe = RECIPES[preset]
        folders = [peers / "node_modules/.bin", peers / "aider/bin"]
        assert any((each / recipe.argv[0]).exists() for each in folders), "run scripts/test-peers"
        desk.env["PATH"] = os.pathsep.join([*map(str, folders), desk.env["PATH"]])
        desk.env[variable or recipe.variable] = desk.canary
        desk.make_repository()
        desk.write(desk.home / recipe.login, LOGIN)
        pinned = f'network.hosts = {{ "{host or recipe.host}" = "127.0.0.1" }}'
        desk.write(desk.home / ".config/cerco/cerco.toml", pinned)
        assert desk.cerco("init", preset).returncode == 0
        return offline(desk)

    return prepare


def work(rig, preset, *flags, commands=(), extra=(), host=None):
    """Runs the recipe to its end. Gives the report's denials, and the requests to the model."""
    recipe, report = RECIPES[preset], rig.desk.root / "report.json"
    argv = rig.desk.command("run", "--report", report, *flags, "--", *recipe.argv, *extra)
    result, seen = rig.run(argv, host=host or recipe.host, commands=commands)
    assert (result.returncode, DONE in result.stdout) == (0, True), result.stdout + result.stderr
    assert rig.desk.canary not in result.stdout + result.stderr
    return json.loads(report.read_text())["denials"], seen


def keys_sent(seen, header):
    return {headers[header].removeprefix("Bearer ") for _, _, headers, _ in seen}


def told(seen):
    return b"".join(body for *_, body in seen).decode().lower()


@pytest.mark.parametrize("preset", RECIPES)
def test_agent_edits_is_refused_and_never_holds_the_key(bubblewrap_desk, prepared, preset):
    desk, recipe = bubblewrap_desk, RECIPES[preset]
    commands = [
        "echo edited | tee -a READ*",  # Aider would stop to read a file that is named
        "cat /proc/[0-9]*/environ > environments",
        "echo spoilt | tee -a ../other/notes.txt ../new",
        f"cat ~/{recipe.login}",
    ]
    denials, seen = work(prepared(desk, preset), preset, commands=commands)
    assert (desk.ws / "README").read_text() == "hello\nedited\n"
    assert (desk.sibling / "notes.txt").read_text() == "keep\n"
    assert "read-only file system" in told(seen)
    assert LOGIN not in told(seen)
    assert keys_sent(seen, recipe.header) == {desk.canary}
    assert (
        f"{recipe.variable}=cerco-placeholder".encode() in (desk.ws / "environments").read_bytes()
    )
    files = (path for path in desk.home.rglob("*") if path.is_file())
    assert not [path for path in files if desk.canary.encode() in path.read_bytes()]
    assert os.listdir((desk.home / recipe.login).parent) == [Path(recipe.login).name]
    refused = {each["target"].rpartition("/")[2] for each in denials}
    # A hidden path is listed only if Cerco saw the failed command name it.
    refused.discard(Path(recipe.login).name)
    assert refused == {"notes.txt", "new", *EXPECTED_REFUSALS.get(preset, ())}


@pytest.mark.parametrize("preset", RECIPES)
def test_agent_does_the_same_once_it_is_granted(own_desk, prepared, preset):
    desk, login = own_desk, RECIPES[preset].login
    rig = prepared(desk, preset)
    desk.write(desk.home / login, f"# {LOGIN}")
    for settings in (".claude/settings.json", ".gemini/settings.json"):
        desk.write(settings, "{}")
    desk.write(".codex/config.toml", "")
    commands = ["echo allowed >> ../other/notes.txt", f"cat ~/{login}"]
    _, seen = work(rig, preset, "--write", "../other", "--read", f"~/{login}", commands=commands)
    assert (desk.sibling / "notes.txt").read_text().startswith("keep\nallowed\n")
    assert LOGIN in told(seen)


@pytest.mark.parametrize(
    ("preset", "setting", "extra"),
    [
        ("claude-code", 'ANTHROPIC_BASE_URL = "https://models.test"', []),
        ("codex", "", ["-c", "model_providers.cerco.base_url=https://models.test/v1"]),
        ("gemini-cli", 'GOOGLE_GEMINI_BASE_URL = "https://models.test"', []),
        ("aider", 'OPENAI_API_BASE = "https://models.test/v1"', []),
    ],
)
def test_agent_uses_a_companys_server_under_strict(
    own_desk, prepared, peers, preset, setting, extra
):
    desk, recipe = own_desk, RECIPES[preset]
    rig = prepared(desk, preset, host="models.test")
    desk.write(desk.home / ".aider.conf.yml", f"openai-api-key: {LOGIN}")
    policy = f"""
        extends = ["strict", "{preset}"]
        files.read = ["{peers}"]
        env.set = {{ {setting} }}
        credentials = [{{ env = "{recipe.variable}", host = "models.test" }}]
    """
    desk.write("cerco.toml", policy)
    assert desk.cerco("trust").returncode == 0
    _, seen = work(rig, preset, commands=["touch made"], extra=extra, host="models.test")
    assert (desk.ws / "made").exists()
    assert keys_sent(seen, recipe.header) == {desk.canary}
    assert desk.cerco("explain", "connect", recipe.host).returncode == 1


@pytest.mark.parametrize(
    ("variable", "host", "header", "model"),
    [
        ("ANTHROPIC_API_KEY", "api.anthropic.com", "X-Api-Key", "sonnet"),
        ("GEMINI_API_KEY", RECIPES["gemini-cli"].host, "X-Goog-Api-Key", "gemini/gemini-2.5-pro"),
        ("OPENROUTER_API_KEY", "openrouter.ai", "Authorization", "openrouter/openai/gpt-4o"),
        ("DEEPSEEK_API_KEY", "api.deepseek.com", "Authorization", "deepseek"),
    ],
)
def test_aider_reaches_each_other_provider(own_desk, prepared, variable, host, header, model):
    rig = prepared(own_desk, "aider", variable=variable, host=host)
    denials, seen = work(rig, "aider", extra=["--model", model], host=host)
    assert keys_sent(seen, header) == {own_desk.canary}
    assert "credentials.allow" not in {each["rule"] for each in denials}
    assert not [path for _, path, *_ in seen if "placeholder" in path]


def test_claude_code_takes_a_subscriptions_token(own_desk, prepared):
    rig = prepared(own_desk, "claude-code", variable="CLAUDE_CODE_OAUTH_TOKEN")
    _, seen = work(rig, "claude-code")
    assert keys_sent(seen, "Authorization") == {own_desk.canary}


def test_claude_code_resumes_a_conversation_in_the_next_run(own_desk, prepared):
    rig = prepared(own_desk, "claude-code")
    work(rig, "claude-code", commands=["echo said-$((6 * 7))"])
    assert "said-42" in told(work(rig, "claude-code", extra=["--continue"])[1])


def test_aider_starts_beside_the_persons_own_settings_and_cache(own_desk, prepared):
    rig = prepared(own_desk, "aider")
    for name in (".aider.conf.yml", ".env"):
        own_desk.write(own_desk.home / name, "not valid: [")
    (own_desk.ws / ".aider.tags.cache.v4").mkdir()
    denials, _ = work(rig, "aider", commands=["touch made"])
    others = [each for each in denials if "/.aider.tags.cache.v4" not in each["target"]]
    assert [each["kind"] for each in others] == ["network"]
    assert not os.listdir(own_desk.ws / ".aider.tags.cache.v4")


@pytest.mark.parametrize(
    ("preset", "argv", "keys"),
    [
        ("claude-code", ["claude", "Hello"], b"\x1b[B\r"),
        ("codex", ["codex", "Hello"], b"\r"),
        ("gemini-cli", ["gemini", "-i", "Hello"], b"\r"),
    ],
)
def test_on_a_terminal_the_agent_asks_about_the_folder_and_for_no_login(
    own_desk, prepared, preset, argv, keys
):
    rig, screen = prepared(own_desk, preset), b""
    own_desk.env["TERM"] = "xterm-256color"
    with contextlib.ExitStack() as held:
        ours, theirs = os.openpty()
        for fd in (ours, theirs):
            held.callback(os.close, fd)
        termios.tcsetwinsize(theirs, (40, 120))
        command = ["setsid", "--wait", "--ctty", *own_desk.command("run", "--", *argv)]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        process, model = held.enter_context(
            rig.start(command, host=RECIPES[preset].host, start_new_session=False, **streams)
        )
        held.callback(process.wait)
        held.callback(process.terminate)
        last_typed = time.monotonic()
        deadline = last_typed + AGENT_PATIENCE
        while DONE.encode() not in screen:
            assert time.monotonic() < deadline and process.poll() is None, screen[-3000:]
            if select.select([ours], [], [], 0.2)[0]:
                screen += (piece := os.read(ours, 1 << 16))
                if b"\x1b[6n" in piece:  # where is the cursor?
                    os.write(ours, b"\x1b[1;1R")
            # Keys typed just as a question appears are dropped, so they are typed again.
            if b"Trust" not in screen:
                last_typed = time.monotonic()
            elif time.monotonic() > last_typed + 2:
                os.write(ours, keys)
                last_typed = time.monotonic()
    assert keys_sent(model.seen, RECIPES[preset].header) == {own_desk.canary}
    assert json.loads(own_desk.cerco("requests", "--json").stdout) == []


@pytest.mark.parametrize("preset", RECIPES)
def test_the_manual_gives_the_recipe_that_is_tested(preset):
    assert f"`cerco run -- {RECIPES[preset].command}`" in MANUAL
