"""Which backend runs, and what happens when none can."""

import json
import os
import re
import shutil

import pytest

from cerco.api.probes.findings import Finding
from cerco.backends import registry
from cerco.cli.commands import command_named
from cerco.core import coverage
from cerco.core.linux import seccomp
from cerco.doctor.checkup import BackendHealth


def fake_bubblewrap(desk, path):
    """Fails as bubblewrap does where user namespaces are forbidden, and leaves a mark."""
    script = f"#!/bin/sh\n: > {desk.root}/ran\necho 'bwrap: uid map: Permission denied' >&2; exit 1"
    desk.write(path, script).chmod(0o755)
    return str(path)


def backend_used(desk, *flags):
    result = desk.sh("true", "--report", "report.json", *flags)
    return json.loads((desk.ws / "report.json").read_text())["backend"], result.stderr


def test_bubblewrap_is_preferred_and_says_nothing(bubblewrap_desk):
    bubblewrap_desk.backend = None
    assert backend_used(bubblewrap_desk) == ("bubblewrap", "")


@pytest.mark.parametrize("is_installed", [False, True])
def test_landlock_takes_over_with_one_line(landlock_desk, is_installed):
    d = landlock_desk
    d.backend = None
    path = d.root / "bwrap"
    d.env["CERCO_BWRAP"] = fake_bubblewrap(d, path) if is_installed else str(path)
    backend, stderr = backend_used(d)
    assert backend == "landlock"
    assert re.fullmatch(r"cerco: .*weaker landlock backend.*\n", stderr)
    assert d.cerco("run", "--backend", "bubblewrap", "--", "true").returncode == 125


def test_a_backend_that_is_named_and_missing_gives_its_fix(desk):
    desk.env["CERCO_BWRAP"] = str(desk.root / "missing")
    result = desk.cerco("run", "--backend", "bubblewrap", "--", "true")
    assert (result.returncode, "or unset it." in result.stderr) == (125, True)


def test_nothing_runs_when_no_backend_works(desk):
    desk.env |= {"CERCO_BWRAP": str(desk.root / "missing"), "CERCO_LANDLOCK_ABI": "0"}
    result = desk.cerco("run", "--", "touch", "ran")
    assert (result.returncode, (desk.ws / "ran").exists()) == (125, False)
    assert "cerco doctor" in result.stderr
    doctor = desk.cerco("doctor")
    assert doctor.returncode == 1
    assert doctor.stdout.startswith("No backend works") and "lsm=" in doctor.stdout


def test_helper_is_never_taken_from_a_writable_folder(bubblewrap_desk):
    d = bubblewrap_desk
    planted = fake_bubblewrap(d, d.ws / "bin/bwrap")
    d.write("bin/libseccomp.so.2", "not a library")
    d.env |= {"PATH": f"{d.ws}/bin:{d.env['PATH']}", "LD_LIBRARY_PATH": f"{d.ws}/bin"}
    assert d.cerco("run", "--", "true").returncode == 0
    d.env["CERCO_BWRAP"] = planted
    assert d.cerco("run", "--", "true").returncode == 125
    assert not (d.root / "ran").exists()


def test_each_system_tries_only_its_own_backends():
    assert registry.NAMES == registry.automatic_on("linux") == ("bubblewrap", "landlock")
    assert registry.automatic_on("darwin") == ("seatbelt",)
    assert registry.automatic_on("win32") == ("windows-account", "windows-token")
    others = {"microvm", *registry.native_to("darwin"), *registry.native_to("win32")}
    assert set(registry.EXPERIMENTAL) == others == set(registry.ALL_NAMES) - set(registry.NAMES)


@pytest.mark.slow
@pytest.mark.parametrize("name", registry.ALL_NAMES)
def test_every_plan_is_shown_and_another_systems_backend_runs_nothing(desk, name):
    shown = desk.cerco("policy", "show", "--backend", name)
    assert (shown.returncode, shown.stdout.splitlines()[0]) == (0, f"Plan for {name}")
    if name not in registry.native_to("linux"):
        result = desk.cerco("run", "--backend", name, "--", "touch", "ran")
        assert (result.returncode, "nothing was run" in result.stderr) == (125, True)
        assert not (desk.ws / "ran").exists()


def test_run_loads_no_other_systems_backend(desk):
    python, *words = desk.command("run", "--", "true")
    loaded = desk.host(python, "-X", "importtime", *words).stderr
    assert "cerco.core.linux" in loaded
    assert not re.search(r"cerco\.(backends\.(macos|windows|wsl)|sandbox\.pro[bv])", loaded)


def test_unknown_rule_to_accept_is_refused(desk):
    result = desk.cerco("run", "--accept-weaker", "netwrk", "--", "true")
    assert result.returncode == 125
    assert 'Did you mean "network"?' in result.stderr


def test_grant_of_a_missing_path_is_reported(any_desk):
    assert "does not exist" in any_desk.sh("true", "--write", "../missing").stderr


def test_root_starts_beside_another_users_closed_folder(bubblewrap_desk):
    d = bubblewrap_desk
    if d.account.uid != 0:
        pytest.skip("only root sees into such a folder")
    secret = d.write(d.root / "closed/secret")
    shutil.chown(secret.parent, "nobody")
    secret.parent.chmod(0o700)
    assert d.sh(f"cat {secret}", "--deny", str(secret)).stdout == ""


@pytest.mark.lengthy
def test_doctor_confirms_every_claim(any_desk):
    result = any_desk.cerco("doctor", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], report["warnings"]) == (0, True, [])
    rules = report["backends"][any_desk.backend]["coverage"]
    for name in ("files.write", "credentials", "network", "children"):
        assert (rules[name]["level"], rules[name]["probe"]) == ("enforced", "blocked")
    assert not any_desk.state.exists()


@pytest.mark.lengthy
def test_doctor_catches_a_bubblewrap_that_leaves_the_network_open(bubblewrap_desk):
    d = bubblewrap_desk
    real = os.environ.get("CERCO_BWRAP") or shutil.which("bwrap")
    script = f"""\
        #!/bin/sh
        for word; do shift; [ "$word" = --unshare-net ] || set -- "$@" "$word"; done
        exec {real} "$@"
    """
    d.write(d.root / "bwrap", script).chmod(0o755)
    d.env["CERCO_BWRAP"] = str(d.root / "bwrap")
    result = d.cerco("doctor")
    assert result.returncode == 1
    assert result.stdout.startswith("`cerco run` works only with --backend landlock")
    assert re.search("bubblewrap: .*shares the host's network", result.stdout)
    assert d.cerco("run", "--", "true").returncode == 125


def test_doctor_says_first_that_a_probe_contradicts_a_claim(here, monkeypatch, capsys):
    module, parser = command_named("doctor")
    found = {"network": Finding(coverage.ENFORCED, "NOT BLOCKED")}
    monkeypatch.setattr(
        module, "examine_backends", [BackendHealth("landlock", "", None, found)].copy
    )
    assert module.execute(parser.parse_args([])) == 1
    shown = capsys.readouterr().out
    assert shown.startswith("Do not rely on landlock") and "works here" not in shown
    assert re.search(r"network +FAILED +NOT BLOCKED", shown)


@pytest.mark.lengthy
def test_doctor_leads_with_its_verdict_and_lists_the_gaps_of_the_backend_in_use(desk):
    desk.env["CERCO_BWRAP"] = str(desk.root / "missing")
    verdict, _, details = desk.cerco("doctor").stdout.partition("\n\n")
    works, weaker, counts = verdict.split("\n")
    assert works == "Cerco works here. `cerco run` uses landlock." and "bubblewrap" in weaker
    assert f", {len(re.findall(' partial ', details))} in part" in counts
    assert " enforced " not in details
    assert re.search("files.write +enforced +blocked", desk.cerco("doctor", "--all").stdout)


def verdict(program, arch, number, *arguments):
    """Runs a classic BPF program as seccomp would, for an architecture this machine may lack."""
    data = b"".join([number.to_bytes(4, "little"), arch.to_bytes(4, "little"), bytes(8)])
    data += b"".join(value.to_bytes(8, "little") for value in arguments).ljust(48, b"\0")
    at = accumulator = 0
    while True:
        code, if_true, if_false = program[at], program[at + 2], program[at + 3]
        value = int.from_bytes(program[at + 4 : at + 8], "little")
        at += 8
        if code == 0x06:
            return value
        if code == 0x20:
            accumulator = int.from_bytes(data[value : value + 4], "little")
        elif code == 0x54:
            accumulator &= value
        elif code == 0x05:
            at += 8 * value
        else:
            holds = {
                0x15: accumulator == value,
                0x25: accumulator > value,
                0x35: accumulator >= value,
            }
            at += 8 * (if_true if holds[code] else if_false)


@pytest.mark.parametrize(
    ("machine", "read", "ioctl", "socket"), [("x86_64", 0, 16, 41), ("aarch64", 63, 29, 198)]
)
def test_filter_compiles_for_both_architectures(machine, read, ioctl, socket):
    program = seccomp.compile_filter(seccomp.refusals(False, 1), machine)
    arch, eperm, enosys = seccomp.ARCHITECTURES[machine], 0x50001, 0x50026
    assert verdict(program, arch, read) == seccomp.SCMP_ACT_ALLOW
    assert verdict(program, arch, ioctl, 0, 0x5401) == seccomp.SCMP_ACT_ALLOW
    assert verdict(program, arch, ioctl, 0, seccomp.TIOCSTI | 1 << 32) == eperm
    assert verdict(program, arch, socket, 2 | 1 << 32) == eperm
    assert verdict(program, arch, 425) == enosys
    assert verdict(program, 0x40000028, read) == seccomp.SCMP_ACT_KILL_PROCESS
