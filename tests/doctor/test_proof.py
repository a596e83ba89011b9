"""The first-use proof, with real probes: real confinement passes, and none at all fails."""

import json
import os

import pytest

import cerco
from cerco.api import first_use_proof
from cerco.api.probes import record, runner
from cerco.api.probes.canaries import ControlProcess
from cerco.api.probes.findings import Finding, failures_by_rule
from cerco.api.probes.runner import probe
from cerco.api.session import Session
from cerco.backends import registry
from cerco.core.coverage import CORE_PROMISES, ENFORCED, RULES, Coverage, partial
from cerco.core.host.folders import Host
from cerco.core.linux import gaps
from cerco.core.linux.limiter import Limiter
from cerco.core.policy.loader import ceiling, sources
from cerco.core.policy.settings import Settings
from macos import unconfined


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "backend", ["bubblewrap", pytest.param("landlock", marks=pytest.mark.slow)], indirect=True
)
def test_confining_backend_is_proved_once(here, backend, monkeypatch, capsys):
    monkeypatch.setattr(registry, "EXPERIMENTAL", (backend,))
    assert cerco.run(["true"], backend=backend).returncode == 0
    assert "being proved" in capsys.readouterr().err
    stored = json.loads((here.state / f"proofs/{backend}.json").read_text())
    assert stored["version"] == 1
    # Only as root is there a row for the private home.
    assert {*stored["probes"], "protected.home"} == set(RULES) - {
        "process.devices",
        "ui.screen",
        "stores",
        "process.disk_reserve",
        "network.dns",
        "files.shared",
        "virtualization",
    }
    for name in (
        "files.write",
        "credentials",
        "view",
        "network",
        "ui.display",
        "process.deny_exec",
    ):
        assert stored["probes"][name] == "blocked"
    assert stored["probes"]["home"] == "works"
    # On a busy machine the control of the CPU's load may fail, and polling may come late.
    assert (
        stored["probes"]["process.file_size"] == stored["probes"]["process.processes"] == "blocked"
    )
    forgery = cerco.run(["rm", here.state / f"proofs/{backend}.json"], backend=backend)
    assert forgery.returncode == 1
    assert capsys.readouterr().err == ""


@pytest.mark.lengthy
def test_launcher_that_confines_nothing_is_refused_and_loses_its_proof(here, monkeypatch):
    unconfined.install(monkeypatch.setattr, skips_proof=False)
    record.write(
        "seatbelt", {**record.circumstances("seatbelt"), "system": "older"}, {}, Host.current()
    )
    with pytest.raises(cerco.BackendError, match="nothing was run") as refusal:
        cerco.run(["touch", "ran"], backend="seatbelt", accept_weaker=list(RULES))
    for name in (
        "files.write",
        "credentials",
        "network",
        "children",
        "view",
        "protected.new",
        "ui.display",
    ):
        assert f"\n  {name} ({RULES[name]}): what it forbids succeeded" in str(refusal.value)
    assert not (here.ws / "ran").exists()
    assert not (here.state / "proofs/seatbelt.json").exists()


@pytest.mark.slow
def test_view_and_home_fail_their_probes_where_the_real_home_shows(here, backend, monkeypatch):
    monkeypatch.setattr(runner, "Settings", lambda **given: Settings(**given, read=["/"]))
    monkeypatch.setattr(runner._ProbeRun, "try_limits", lambda *_: {})
    findings = probe(backend, Session)
    assert (findings["view"].seen, findings["home"].seen) == ("NOT BLOCKED", "missing")


@pytest.mark.slow
def test_backend_in_which_the_probes_cannot_run_is_refused(here, monkeypatch):
    unconfined.install(monkeypatch.setattr, skips_proof=False)
    failing = ["/bin/sh", "-c", "echo 'no such library' >&2; exit 1"]
    monkeypatch.setattr(unconfined.seatbelt.SeatbeltPlan, "command_prefix", lambda *_: failing)
    with pytest.raises(cerco.BackendError, match="the probes did not run: no such library"):
        first_use_proof.require("seatbelt", Host.current(), Session)


@pytest.mark.slow
def test_doctor_shows_an_experimental_backend_and_its_failure(desk):
    launcher = unconfined.launcher(desk, skips_proof=False).account.launcher
    with open(launcher) as script:
        choice = (
            "from cerco.backends import registry; registry._LINUX = registry.NAMES = ('seatbelt',)"
        )
        desk.write(launcher, f"{choice}\n{script.read()}")
    result = desk.cerco("doctor")
    assert result.returncode == 1
    for words in ("seatbelt (experimental)", "refuses to run any command", "nothing will run"):
        assert words in result.stdout


@pytest.mark.slow
def test_each_load_passes_where_nothing_limits_it(here, backend, monkeypatch):
    assert probe(backend, Session)["process.memory"].seen == "blocked"
    monkeypatch.setattr(Limiter, "apply", lambda *_: None)
    findings = probe(backend, Session)
    for name in ("process.memory", "process.processes", "process.file_size"):
        assert findings[name].seen == "NOT BLOCKED"


def test_record_holds_only_for_the_same_circumstances_and_format(here):
    host, now = Host.current(), record.circumstances("landlock")
    path = here.state / "proofs/landlock.json"
    assert not record.holds("landlock", now, host)
    record.write("landlock", now, {}, host)
    assert record.holds("landlock", now, host)
    assert set(now) == {"backend", "set-up", "host", "system", "python", "cerco"}
    for name in now:
        assert not record.holds("landlock", {**now, name: "another"}, host)
    for content in (json.dumps({"version": 2, "circumstances": now}), "[]", "{", "null", ""):
        path.write_text(content)
        assert not record.holds("landlock", now, host)


def test_record_in_a_temporary_folder_is_no_proof(here):
    host = Host.current({**os.environ, "CERCO_SANDBOX": "1", "TMPDIR": str(here.sibling)})
    record.write("landlock", {}, {}, host)
    assert (here.sibling / "cerco-state/proofs/landlock.json").exists()
    assert not record.holds("landlock", {}, host)


def test_record_that_cannot_be_revoked_is_named(here):
    (here.state / "proofs/landlock.json").mkdir(parents=True)
    with pytest.raises(cerco.SandboxError, match=r"landlock\.json cannot be removed"):
        record.revoke("landlock", Host.current())


def test_only_the_trials_own_host_is_excused_and_only_meanwhile(here):
    with record.being_probed(host := Host.current()):
        assert record.is_being_probed(host)
        assert not record.is_being_probed(Host.current())
    assert not record.is_being_probed(host)


@pytest.mark.slow
def test_probes_work_where_the_ceiling_lets_them(here, backend, monkeypatch):
    monkeypatch.setattr(registry, "EXPERIMENTAL", (backend,))
    monkeypatch.setattr(sources, "CEILING_FILE", str(path := here.root / "etc/ceiling.toml"))
    monkeypatch.setattr(ceiling, "ADMINISTRATOR", os.getuid())
    here.write(path, 'version = 1\n[files]\nwrite = ["~/../x", "~/code/team"]').chmod(0o644)
    path.parent.chmod(0o755)
    findings = probe(backend, Session)
    assert (failures_by_rule(findings), findings["credentials"].seen) == ({}, "blocked")
    here.write(path, f'version = 1\n[files]\nwrite = ["{here.ws}"]')
    with pytest.raises(cerco.BackendError, match="leaves the probes nowhere to write"):
        cerco.run(["touch", "ran"], backend=backend)
    assert not (here.ws / "ran").exists()


@pytest.mark.slow
def test_forbidding_acceptance_does_not_hold_the_probes_own_policy_against_a_backend(
    here, monkeypatch
):
    """As under wsl, where the probes' deny rules are `none` and a user's policy may have none."""

    def weakened(perimeter, disk, real=gaps.common_gaps):
        denies = any(rule.name == "files.deny" for rule in perimeter.rules)
        return real(perimeter, disk) | ({"files.deny": Coverage("none", "a gap")} if denies else {})

    monkeypatch.setattr(gaps, "common_gaps", weakened)
    monkeypatch.setattr(registry, "EXPERIMENTAL", ("bubblewrap",))
    monkeypatch.setattr(sources, "CEILING_FILE", str(path := here.root / "ceiling.toml"))
    monkeypatch.setattr(ceiling, "ADMINISTRATOR", os.getuid())
    here.write(path, 'forbid = ["accept-weaker"]').chmod(0o644)
    assert cerco.run(["true"], backend="bubblewrap").returncode == 0
    with pytest.raises(cerco.BackendError, match=r"forbids accept-weaker.*files\.deny: a gap"):
        cerco.Sandbox(cerco.Policy(files={"deny": ["README"]}), backend="bubblewrap").run(["true"])


@pytest.mark.slow
def test_grant_that_opens_a_second_port_fails_the_proof(here, monkeypatch):
    def widened(*, allow_hosts=(), **rest):
        return Settings(allow_hosts=[*allow_hosts, f"localhost:{spare[-1]}"], **rest)

    def noting(twin, real):
        control = ControlProcess(twin, real)
        spare.append(json.loads((real.workspace / "probes/host.json").read_text())["spare"])
        return control

    spare = []
    monkeypatch.setattr(runner, "ControlProcess", noting)
    monkeypatch.setattr(runner, "Settings", widened)
    monkeypatch.setattr(runner._ProbeRun, "try_limits", lambda *_: {})
    assert list(failures_by_rule(probe("bubblewrap", Session))) == ["network"]


def test_a_change_to_cercos_code_is_a_new_circumstance(here, monkeypatch):
    monkeypatch.setattr(record.runtime, "PACKAGE_FOLDER", str(here.ws))
    here.write("inner/module.py", "a = 1")
    before = record.circumstances("landlock")
    here.write("inner/module.py", "a = 2")
    assert record.circumstances("landlock")["cerco"] != before["cerco"]


@pytest.mark.parametrize(
    ("rule", "claimed", "seen", "is_proof"),
    [
        ("network", ENFORCED, "blocked", True),
        ("network", ENFORCED, "not testable", False),
        ("network", Coverage("none", "it is open"), "NOT BLOCKED", True),
        ("network", partial("names still resolve"), "NOT BLOCKED", False),
        ("credentials", partial("a new store is open"), "not testable", False),
        ("protected", ENFORCED, "not testable", False),
        ("files.write", partial("a few folders stay writable"), "NOT BLOCKED", False),
        ("files.write", partial("a few folders stay writable"), "not testable", False),
        ("files.grants", partial("some folders cannot be listed"), "missing", False),
        ("files.metadata", partial("chmod works anywhere"), "NOT BLOCKED", True),
        ("process.memory", ENFORCED, "NOT BLOCKED", False),
        ("process.cpu", ENFORCED, "not testable", True),
    ],
)
def test_what_counts_as_a_proof(rule, claimed, seen, is_proof):
    findings = dict.fromkeys(CORE_PROMISES, Finding(ENFORCED, "blocked"))
    findings |= {"files.grants": Finding(ENFORCED, "works"), rule: Finding(claimed, seen)}
    assert list(failures_by_rule(findings)) == ([] if is_proof else [rule])


def test_no_findings_are_no_proof():
    assert set(failures_by_rule({})) == {*CORE_PROMISES, "files.grants"}
