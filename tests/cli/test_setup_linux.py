"""`cerco setup` on a made-up machine: scratch settings, and stand-ins for root's programs."""

import io
import os
import shutil
import subprocess

import pytest

from cerco.api.probes import runner
from cerco.cli import setup_linux
from cerco.cli.commands import command_named
from cerco.core.linux import bwrap_program, remedies
from cerco.errors import BackendError, UsageError

APPARMOR = "proc/sys/kernel/apparmor_restrict_unprivileged_userns"
PROFILE = "/etc/apparmor.d/cerco-bwrap"


class Keyboard(io.StringIO):
    def isatty(self):
        return True


class Machine:
    """Its bubblewrap fails until a setting has been loaded, and is then the real one."""

    def __init__(self, desk, monkeypatch, capsys):
        self.desk, self.monkeypatch, self.capsys = desk, monkeypatch, capsys
        self.root, self.bin = desk.root / "machine", desk.root / "machine/bin"
        real = installed(os.environ.get("CERCO_BWRAP") or "bwrap")
        cat, cp, rm = map(installed, ("cat", "cp", "rm"))
        refusal = "echo 'bwrap: uid map: Permission denied' >&2; exit 1"
        script = f'#!/bin/sh\n[ -e {self.root}/loaded ] && exec {real} "$@"\n{refusal}\n'
        desk.write(self.root / "package", script).chmod(0o755)
        for folder in ("etc/apparmor.d", "etc/sysctl.d"):
            (self.root / folder).mkdir(parents=True)
        self.program("sudo", 'exec "$@"')
        self.program("apt-get", f'[ "$1" = update ] || {cp} {self.root}/package {self.bin}/bwrap')
        self.program("tee", f"{cat} > {self.root}$1")
        self.program("rm", f"{rm} {self.root}$1")
        for name in ("apparmor_parser", "sysctl"):
            self.program(name, f": > {self.root}/loaded")
        monkeypatch.setenv("PATH", str(self.bin))
        monkeypatch.delenv("CERCO_BWRAP", raising=False)
        monkeypatch.setattr(remedies, "ROOT", str(self.root))
        monkeypatch.setattr(bwrap_program, "SYSTEM_FOLDERS", [str(self.bin)])
        monkeypatch.setattr(setup_linux, "probe", lambda *_: {})

    def program(self, name, script):
        note = "" if name == "sudo" else f'echo {name} "$@" >> {self.root}/log\n'
        self.desk.write(self.bin / name, f"#!/bin/sh\n{note}{script}\n").chmod(0o755)

    def has(self, setting, value):
        self.desk.write(self.root / setting, f"{value}\n")

    def has_bubblewrap(self):
        shutil.copy(self.root / "package", self.bin / "bwrap")

    def setup(self, *flags, typed=None):
        self.monkeypatch.setattr("sys.stdin", Keyboard(typed) if typed else io.StringIO("y\n"))
        module, parser = command_named("setup")
        return module.execute(parser.parse_args(flags)), self.capsys.readouterr().out

    @property
    def ran(self):
        log = self.root / "log"
        return log.read_text().splitlines() if log.exists() else []


def installed(program):
    return shutil.which(program, path=os.defpath)


@pytest.fixture
def machine(here, need, capsys):
    need("bwrap")
    with pytest.MonkeyPatch.context() as patches:  # PATH must be back before the desk is cleared
        yield Machine(here, patches, capsys)


@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
def test_stock_ubuntu_gets_the_package_then_the_profile_and_is_proved(backend, machine):
    machine.has(APPARMOR, 1)
    status, said = machine.setup(typed="y\nyes\n")
    assert machine.ran == [
        "apt-get update",
        "apt-get install -y bubblewrap",
        f"tee {PROFILE}",
        f"apparmor_parser -r {PROFILE}",
    ]
    assert all(command in said for command in machine.ran)
    profile = (machine.root / PROFILE[1:]).read_text()
    assert f"profile cerco-bwrap {machine.bin}/bwrap flags=(unconfined) {{ userns, }}" in profile
    assert (status, said.count("[y/N]"), "passed its probes" in said) == (0, 2, True)

    assert "nothing to set up" in machine.setup()[1]
    assert machine.setup("--remove", "--yes")[0] == 0
    assert machine.ran[4:] == [f"apparmor_parser -R {PROFILE}", f"rm {PROFILE}"]
    assert machine.setup("--remove") == (0, "There is nothing to remove.\n")


@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
def test_both_switches_are_set_in_turn_and_can_be_taken_back(backend, machine):
    machine.has_bubblewrap()
    clone, most = "kernel/unprivileged_userns_clone", "user/max_user_namespaces"
    for setting in (clone, most):
        machine.has(f"proc/sys/{setting}", 0)
    first, loaded = machine.root / "proc/sys" / clone, machine.root / "loaded"
    machine.program("sysctl", f"case $2 in *clone*) echo 1 > {first};; *) : > {loaded};; esac")
    assert machine.setup("--yes")[0] == 0
    assert {file.read_text() for file in (machine.root / "etc/sysctl.d").iterdir()} == {
        "kernel.unprivileged_userns_clone = 1\n",
        "user.max_user_namespaces = 15000\n",
    }
    machine.setup("--remove", "--yes")
    assert "sysctl -w user.max_user_namespaces=0" in machine.ran
    assert not list((machine.root / "etc/sysctl.d").iterdir())


@pytest.mark.parametrize("typed", ["\n", "no\n", None], ids=["enter", "no", "no terminal"])
def test_nothing_runs_without_agreement(machine, typed):
    status, said = machine.setup(typed=typed)
    assert (status, machine.ran) == (1, [])
    assert "apt-get install -y bubblewrap" in said and "Nothing was run" in said


def test_what_is_shown_can_be_pasted_into_a_shell(machine):
    machine.has(APPARMOR, 1)
    remedy = remedies.namespace_remedy("/usr/bin/bwrap")
    for line in str(remedy).splitlines()[1:-1]:
        subprocess.run(["/bin/sh", "-c", line], check=True)
    assert (machine.root / PROFILE[1:]).read_text().splitlines() == list(remedy.steps[0].lines)
    assert machine.ran[-1] == f"apparmor_parser -r {PROFILE}"
    assert remedies.namespace_remedy("/opt/my {tools}/bwrap").steps == ()


@pytest.mark.parametrize("manager", ["dnf", "zypper", "pacman", "apk", None])
def test_the_package_comes_from_the_manager_that_is_there(machine, manager):
    (machine.bin / "apt-get").unlink()
    if manager:
        machine.program(manager, "")
    status, said = machine.setup()
    assert (status, f"{manager} " in said if manager else "usually named" in said) == (1, True)


@pytest.mark.parametrize("marker", [".dockerenv", "run/.containerenv"])
def test_a_container_is_not_offered_its_hosts_settings(machine, marker):
    machine.has_bubblewrap()
    machine.has(APPARMOR, 1)
    machine.has(marker, "")
    status, said = machine.setup("--yes")
    assert (status, machine.ran, "seccomp=unconfined" in said) == (1, [], True)


def test_a_command_that_fails_stops_the_rest(machine):
    machine.program("apt-get", "exit 100")
    with pytest.raises(BackendError, match="apt-get update` ended with status 100"):
        machine.setup("--yes")
    assert machine.ran == ["apt-get update"]


def test_commands_that_do_not_help_are_not_run_again(machine):
    machine.has_bubblewrap()
    machine.has(APPARMOR, 1)
    machine.program("apparmor_parser", "")
    with pytest.raises(BackendError, match="those commands ran, but bubblewrap cannot"):
        machine.setup("--yes")
    assert len(machine.ran) == 2


def test_an_ordinary_user_goes_through_sudo_but_never_the_projects(machine):
    planted = machine.desk.write(".venv/bin/sudo", f"#!/bin/sh\n: > {machine.root}/planted\n")
    planted.chmod(0o755)
    machine.monkeypatch.setenv("PATH", f".venv/bin:{planted.parent}:{machine.bin}")
    machine.monkeypatch.setattr(os, "geteuid", lambda: 1500)
    assert f"  {machine.bin}/sudo apt-get update\n" in machine.setup("--yes")[1]
    assert (len(machine.ran), (machine.root / "planted").exists()) == (2, False)
    for name in ("sudo", "bwrap"):
        (machine.bin / name).unlink()
    status, said = machine.setup("--yes")
    assert (status, len(machine.ran), "Have root run them" in said) == (1, 2, True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
def test_a_bubblewrap_that_fails_a_probe_is_no_success(here, backend, monkeypatch):
    monkeypatch.setattr(runner, "_RULES", runner.Settings(read=["/"]))  # which hides no canary
    monkeypatch.setattr(runner._ProbeRun, "try_limits", lambda *_: {})
    module, parser = command_named("setup")
    with pytest.raises(BackendError, match=r"failed the probe of .*files\.deny"):
        module.execute(parser.parse_args([]))


@pytest.mark.slow
def test_a_machine_that_lacks_nothing_is_proved(bubblewrap_desk):
    result = bubblewrap_desk.cerco("setup")
    assert (result.returncode, "passed its probes" in result.stdout) == (0, True), result.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--accept-weaker", "network"], "only on Windows"), (["microvm", "--yes"], "--yes goes")],
)
def test_flags_of_other_targets_are_refused(machine, flags, words):
    with pytest.raises(UsageError, match=words):
        machine.setup(*flags)
