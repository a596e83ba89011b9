import json
import os
import pkgutil

import pytest

import cerco
from cerco.backends.registry import ALL_NAMES
from cerco.cli import COMMANDS

LINUX_ONLY = ("start", "exec", "ps", "stop", "screenshot", "gateway")


def test_every_public_name_and_command_imports_without_another_systems_modules(profile):
    modules = [f"cerco.cli.{name}" for name in COMMANDS if name not in LINUX_ONLY]
    code = (
        f"import sys, cerco, {', '.join(modules)}\n"
        "for name in cerco.__all__: getattr(cerco, name)\n"
        "print([name for name in sys.modules if name.startswith('cerco.backends.linux')])"
    )
    assert profile.python("-c", code).stdout == "[]\n"


@pytest.mark.parametrize("package", ["activity", "approvals", "changes", "egress", "policy"])
def test_every_shared_module_imports(package):
    folder = os.path.join(cerco.__path__[0], package)
    found = list(pkgutil.walk_packages([folder], f"cerco.{package}."))
    assert [__import__(each.name) for each in found] == [cerco] * len(found) != []


def test_a_linux_only_command_is_refused(profile):
    result = profile.cerco("exec", "box", "--", "cmd")
    assert (result.returncode, "only on Linux" in result.stderr) == (125, True)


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


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_a_linux_backend_is_refused_and_that_is_logged(profile, backend):
    result = profile.cerco("run", "--backend", backend, "--", "cmd", "/c", "echo ran> ran.txt")
    assert (result.returncode, "nothing was run" in result.stderr) == (125, True), result.stderr
    assert not (profile.ws / "ran.txt").exists()
    assert "refusal" in profile.cerco("log").stdout


def test_a_review_is_refused(profile):
    result = profile.cerco("run", "--review", "--", "cmd")
    assert (result.returncode, "Use a checkpoint" in result.stderr) == (125, True)


def test_the_audit_log_keeps_its_chain_under_several_writers(profile):
    code = (
        "from cerco.activity import audit\nfrom cerco.host.folders import Host\n"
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
