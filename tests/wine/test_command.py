import json
import os
import pkgutil
import tomllib

import pytest

import cerco
from cerco.backends.registry import ALL_NAMES
from cerco.cli.commands import COMMANDS
from cerco.core.policy.agents import AGENTS

LINUX_ONLY = ("start", "exec", "ps", "stop", "screenshot", "gateway", "cluster", "images")


def test_every_public_name_and_command_imports_without_another_systems_modules(profile):
    modules = [f"cerco.cli.{name}" for name in COMMANDS if name not in LINUX_ONLY]
    code = (
        f"import sys, cerco, {', '.join(modules)}\n"
        "for name in cerco.__all__: getattr(cerco, name)\n"
        "print([name for name in sys.modules if name.startswith('cerco.core.linux')])"
    )
    assert profile.python("-c", code).stdout == "[]\n"


@pytest.mark.parametrize(
    "package", ["audit", "learn", "requests", "undo", "proxy", "interchange", "core.policy"]
)
def test_every_shared_module_imports(package):
    folder = os.path.join(cerco.__path__[0], *package.split("."))
    found = list(pkgutil.walk_packages([folder], f"cerco.{package}."))
    found = [each for each in found if each.name != "cerco.undo.disposable"]  # only for Linux
    assert [__import__(each.name) for each in found] == [cerco] * len(found) != []


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("exec box -- cmd", "only on Linux"),
        ("cluster run jobs.jsonl", "only on Linux"),
        ("mcp", "Run it in WSL"),
        ("setup microvm", "needs Linux"),
        ("setup microvm --remove", "needs Linux"),
    ],
)
def test_a_command_that_windows_lacks_is_refused(profile, line, words):
    result = profile.cerco(*line.split())
    assert (result.returncode, result.stdout, words in result.stderr) == (125, "", True), result


def test_a_cluster_is_refused_in_python_too(profile):
    code = (
        "import cerco, cerco.cluster\n"
        "try: cerco.cluster.Cluster()\nexcept cerco.CercoError as error: print(error)"
    )
    assert "only on Linux" in profile.python("-c", code).stdout


def test_a_policy_is_exported_and_imported_again(profile):
    out, secret = (
        profile.write(profile.home / name / "f").parent for name in ("Out é", "Out é/private")
    )
    flags = ("--write", out, "--deny", secret, "--command", "cmd /c dir", "--lossy")
    exported = profile.cerco("policy", "export", "--to", "mxc", *flags)
    assert exported.returncode == 0, exported.stderr
    files = json.loads(exported.stdout)["filesystem"]
    assert {str(profile.ws), str(out)} <= {*files["readwritePaths"]}
    assert str(secret) in files["deniedPaths"]
    imported = profile.cerco("policy", "import", "--lossy", "-", input=exported.stdout)
    assert imported.returncode == 0, imported.stderr
    policy = ("--policy", profile.write(profile.root / "imported.toml", imported.stdout))
    for access, path, status in (("write", out, 0), ("read", secret, 1), ("write", out.parent, 1)):
        assert profile.cerco("explain", access, path / "f", *policy).returncode == status


def test_srts_settings_are_imported(profile):
    files = {"allowWrite": [".", "C:\\Build"], "denyRead": ["~\\notes"], "denyWrite": []}
    network = {"allowedDomains": ["example.com:443"], "deniedDomains": []}
    file = profile.write("srt.json", json.dumps({"filesystem": files, "network": network}))
    result = profile.cerco("policy", "import", file)
    assert result.returncode == 0, result.stderr
    policy = tomllib.loads(result.stdout)
    assert ("C:/Build" in policy["files"]["write"], policy["files"]["deny"]) == (True, ["~/notes"])
    missing = profile.cerco("policy", "import", "Q:\\srt.json")
    assert (missing.returncode, "does not exist" in missing.stderr) == (125, True)


@pytest.mark.parametrize("agent", AGENTS)
def test_init_names_an_agent_whose_key_stays_outside(profile, agent):
    key = AGENTS[agent].keys[0]
    profile.env[key.env] = profile.canary
    result = profile.cerco("init", agent)
    assert (result.returncode, result.stderr) == (0, "")
    assert f"cerco run -- {AGENTS[agent].command}" in result.stdout
    shown = profile.cerco("policy", "show", "--json").stdout
    assert key.host.removesuffix(":443") in shown and profile.canary not in shown
    assert key.env not in json.loads(shown)["env"]


def test_explain_answers_in_windows_paths(profile):
    key = profile.write(profile.home / ".ssh" / "key")
    denied = profile.cerco("explain", "read", str(key).upper(), "--json")
    decision = json.loads(denied.stdout)
    assert (denied.returncode, decision["rule"]) == (1, "credentials")
    assert decision["target"] == key.as_posix()
    (profile.ws / "sub").mkdir()
    options = {"cwd": str(profile.ws / "sub").lower()}
    flags = ("--workspace", "..", "--deny", "a\\b.")
    assert profile.cerco("explain", "write", "A\\B", *flags, **options).returncode == 1
    allowed = profile.cerco("explain", "write", "..\\readme", *flags, **options)
    assert allowed.stdout.startswith(f"allowed: write {profile.ws.as_posix()}/README\n")
    assert "/cmd.exe" in profile.cerco("explain", "exec", "cmd").stdout


def test_trust_follows_the_file_however_it_is_spelt(profile):
    shared = profile.home / "Shared Build"
    shared.mkdir()
    policy = profile.write("cerco.toml", f"[files]\r\nwrite = ['{shared}']\r\n")
    assert "is not trusted" in profile.cerco("explain", "write", shared).stderr
    named = ("--policy", str(policy).upper() + ".")
    assert "is not trusted" in profile.cerco("explain", "write", shared, *named).stderr
    assert shared.as_posix() in profile.cerco("trust", "--yes").stdout
    assert len(list((profile.state / "trust").iterdir())) == 1
    assert profile.cerco("explain", "write", shared, *named).returncode == 0
    policy.write_text("version = 1")
    assert "has changed" in profile.cerco("explain", "write", shared).stderr


def test_init_writes_a_policy_that_show_prints(profile):
    profile.write("package.json", "{}")
    assert "node" in profile.cerco("init").stdout
    shown = profile.cerco("policy", "show").stdout
    assert profile.ws.as_posix() in shown
    assert "/C:" not in shown


@pytest.mark.parametrize("backend", ALL_NAMES)
def test_every_backends_plan_is_shown(profile, backend):
    profile.write("cerco.toml", "[process]\nmemory = '1GiB'\n")
    result = profile.cerco("policy", "show", "--backend", backend, "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["plan"]


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock", "microvm", "seatbelt"])
def test_another_systems_backend_is_refused_and_that_is_logged(profile, backend):
    result = profile.cerco("run", "--backend", backend, "--", "cmd", "/c", "echo ran> ran.txt")
    assert (result.returncode, "nothing was run" in result.stderr) == (125, True), result.stderr
    assert not (profile.ws / "ran.txt").exists()
    assert "refusal" in profile.cerco("log").stdout


def test_a_review_is_refused(profile):
    result = profile.cerco("run", "--review", "--", "cmd")
    assert (result.returncode, "Use a checkpoint" in result.stderr) == (125, True)


def test_the_audit_log_keeps_its_chain_under_several_writers(profile):
    code = (
        "from cerco.audit import log as audit\nfrom cerco.core.host.folders import Host\n"
        "audit.SEGMENT_BYTES = 8000\nlog = audit.AuditLog(Host.current().state_folder)\n"
        "for number in range(40): log.append('exit', exit_code=number)"
    )
    writers = [profile.start("-c", code) for _ in range(3)]
    assert [writer.communicate()[1] for writer in writers] == [""] * 3
    verdict = profile.cerco("log", "verify")
    assert (verdict.returncode, "120" in verdict.stdout) == (0, True), verdict
    first, *later = sorted((profile.state / "log").glob("*.jsonl"))
    assert later
    first.write_bytes(first.read_bytes().replace(b"exit", b"edit", 1))
    assert profile.cerco("log", "verify").returncode != 0
