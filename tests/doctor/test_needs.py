"""The probes of what everyday programs need, on a real backend. Linux can try only some of them."""

import json
import subprocess
import sys

import pytest

from cerco.api.probes import needs, runner
from cerco.api.probes.findings import Need
from cerco.api.session import Session
from cerco.backends import registry
from cerco.cli.commands import command_named
from cerco.core.linux import bubblewrap
from cerco.doctor import checkup

on_bubblewrap = pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)


def test_every_need_that_a_backend_lists_has_a_probe_and_the_reverse():
    modules = map(registry.backend_named, registry.ALL_NAMES)
    assert {name for each in modules for name in each.needs} == set(needs.NEEDS)


@pytest.mark.lengthy
@on_bubblewrap
def test_a_need_is_missing_only_if_its_control_works(here, backend, monkeypatch):
    listed = dict.fromkeys(("process pools", "git", "Go's settings", "Schannel"), "")
    monkeypatch.setattr(bubblewrap, "BACKEND", bubblewrap.BACKEND._replace(needs=listed))
    found = runner.probe_needs(backend, Session)
    assert {name: need.seen for name, need in found.items()} == {
        "process pools": "works",
        "git": "works",
        "Go's settings": "missing",  # only macOS copies them from there
        "Schannel": "not testable",
    }
    assert [name for name, need in found.items() if need.is_surprise] == ["Go's settings"]
    assert "No such file" in found["Go's settings"].complaint


def test_doctor_shows_needs_and_a_missing_one_fails_nothing(here, monkeypatch, capsys):
    module, parser = command_named("doctor")
    health = checkup.BackendHealth(
        "landlock",
        "here",
        None,
        {"network": runner.Finding(runner.ENFORCED, "blocked")},
        needs={"pipes": Need("missing", "the reason", "EPERM"), "tls": Need("missing", "", "0x5")},
    )
    monkeypatch.setattr(module, "examine_backends", lambda: [health])
    assert module.execute(parser.parse_args([])) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["pipes", "missing", "the", "reason"] in rows and ["tls", "missing", "0x5"] in rows
    module.execute(parser.parse_args(["--json"]))
    shown = json.loads(capsys.readouterr().out)["backends"]["landlock"]["needs"]
    assert shown["pipes"] == {"probe": "missing", "gap": "the reason", "error": "EPERM"}


@on_bubblewrap
def test_gos_settings_are_copied_from_where_macos_keeps_them(here, backend):
    """Only the table of settings is loaded as on macOS; the rest runs as it is."""
    code = f"""if True:
        import sys
        import cerco.core.policy
        sys.platform = "darwin"
        import cerco.core.policy.dotfiles
        sys.platform = "linux"
        from cerco.backends import registry
        from cerco.api.probes import canaries, runner
        from cerco.api.session import Session
        usual = canaries._environment
        def as_on_macos(home):
            return usual(home) | {{"XDG_STATE_HOME": f"{{home}}/Library/Application Support"}}
        canaries._environment = as_on_macos
        module = sys.modules[registry.backend_named({backend!r}).examine.__module__]
        module.BACKEND = module.BACKEND._replace(needs={{"Go's settings": ""}})
        print(*runner.probe_needs({backend!r}, Session)["Go's settings"])"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.split() == ["works"], result
