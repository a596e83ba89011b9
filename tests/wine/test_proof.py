"""Wine reports success for calls that enforce nothing, so no backend may run a command there."""

import json
import sys

import pytest

from cerco.api.probes.runner import probe_needs
from cerco.api.session import Session
from cerco.backends import registry
from cerco.core.coverage import RULES


def attempt(profile, *flags):
    marking = [sys.executable, "-c", "open('ran', 'w')"]
    result = profile.cerco("run", *flags, "--accept-weaker", ",".join(RULES), "--", *marking)
    assert (result.returncode, (profile.ws / "ran").exists()) == (125, False), result.stderr
    assert not list(profile.state.glob("proofs/*"))
    return result.stderr


def test_probes_run_and_show_that_a_restricted_token_restricts_nothing(profile):
    refusal = attempt(profile)
    assert "the windows-token backend has not proved" in refusal
    for rule in ("files.write", "children"):
        assert f"{rule} ({RULES[rule]}): what it forbids succeeded" in refusal


@pytest.mark.parametrize("backend", sorted(set(registry.EXPERIMENTAL) - {"windows-token"}))
def test_no_other_backend_runs_anything(profile, backend):
    assert "nothing was run" in attempt(profile, "--backend", backend)


def test_doctor_finds_no_backend_to_use(profile):
    result = profile.cerco("doctor", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], report["backend"]) == (1, False, None)
    assert all(each["experimental"] for each in report["backends"].values())
    assert "files.write" in report["backends"]["windows-token"]["failed"]


def test_seatbelts_plan_can_be_shown_here(profile):
    result = profile.cerco("policy", "show", "--backend", "seatbelt")
    assert (result.returncode, "deny default" in result.stdout) == (0, True), result.stderr


def test_probes_of_needs_run_and_find_nothing_missing_where_nothing_is_restricted(inside):
    found = probe_needs("windows-token", Session)
    assert found.pop("git").seen != "missing"  # it is not installed here
    assert {name: need for name, need in found.items() if need.seen != "works"} == {}
    assert {"named pipes", "Schannel", "new consoles", "user32"} <= found.keys()
