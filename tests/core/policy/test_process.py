"""[process], [ui] and [changes]: their values, trust and the ceiling, with no sandbox."""

import os

import pytest

from cerco.core.policy.limits import defaults
from cerco.core.policy.loader import ceiling, sources
from cerco.core.policy.model import Policy
from cerco.errors import PolicyError, TrustError


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("memory", "2GiB", 2 << 30),
        ("memory", " 512 mib", 512 << 20),
        ("memory", "512M", 512 << 20),
        ("memory", "1.5GB", 1_500_000_000),
        ("file_size", 4096, 4096),
        ("cpu", "50%", 0.5),
        ("cpu", 2, 2),
    ],
)
def test_limit_is_read_in_its_unit(lab, key, written, meant):
    assert lab.load(Policy(process={key: written})).limits == {key: meant}


@pytest.mark.parametrize(
    ("section", "key", "value", "fix"),
    [
        ("process", "memory", 512, "at least 16 MiB, with its unit"),
        ("process", "memory", "1,5GB", "with its unit"),
        ("process", "memory", 1.5, "must be a size"),
        ("process", "processes", 0, "from 1 to"),
        ("process", "processes", "512", "whole number"),
        ("process", "processes", True, "whole number"),
        ("process", "cpu", "nan", "number of cores"),
        ("process", "cpu", 0, "number of cores"),
        ("process", "deny_exec", ["git push"], "arguments cannot be judged"),
        ("process", "deny_exec", ["docker*"], "name each program"),
        ("process", "devices", ["/dev"], "one device"),
        ("process", "devices", ["webcam"], "one device"),
        ("ui", "display", "Private", 'Did you mean "private"'),
        ("ui", "screen", "99999x2", "WIDTHxHEIGHT"),
        ("changes", "exclude", ["../up"], "inside the workspace"),
        ("changes", "keep", 0, "from 1"),
    ],
)
def test_bad_value_is_refused_with_the_fix(section, key, value, fix):
    with pytest.raises(PolicyError, match=f"{section}.{key}.*{fix}"):
        Policy(**{section: {key: value}})


@pytest.mark.parametrize(
    "process",
    [{"devices": ["/dev/pts"]}, {"devices": ["/dev/../etc/passwd"]}, {"deny_exec": ["/usr"]}],
)
def test_path_of_the_wrong_kind_is_refused(lab, process):
    with pytest.raises(PolicyError, match="Name "):
        lab.load(Policy(process=process))


@pytest.mark.parametrize(
    "grant",
    [
        'process.memory = "2GiB"',
        "process.processes = 4000000",
        "process.disk_reserve = 0",
        'process.devices = ["gpu"]',
        'ui.display = "private"',
        'ui.display = "host"',
        'ui.terminal = ["clipboard-write"]',
        'changes.exclude = ["src"]',
        "changes.keep = 1",
        'extends = ["browser"]',
    ],
)
def test_untrusted_file_may_lower_a_limit_but_not_grant(lab, grant):
    lab.user_config('process.memory = "1GiB"')
    lab.write("cerco.toml", 'ui.display = "none"\nprocess = { memory = "64M", deny_exec = ["id"] }')
    assert lab.load().limits == {"memory": 64 << 20}
    lab.write("cerco.toml", grant)
    with pytest.raises(TrustError, match="is not trusted"):
        lab.load()
    lab.trust()
    assert "cerco.toml" in lab.load().sources


@pytest.mark.parametrize(
    ("most", "asked", "expected"),
    [
        ([], ["notifications"], ()),
        (["notifications"], ["notifications", "clipboard-read"], ("notifications",)),
        (["notifications"], ["all"], ("notifications",)),
        (["all"], ["notifications"], ("notifications",)),
    ],
)
def test_ceiling_cuts_what_a_terminal_may_do(lab, monkeypatch, most, asked, expected):
    file = lab.write(lab.root / "etc/ceiling.toml", f"ui.terminal = {most}")
    file.chmod(0o644)
    file.parent.chmod(0o755)
    monkeypatch.setattr(sources, "CEILING_FILE", str(file))
    monkeypatch.setattr(ceiling, "ADMINISTRATOR", os.getuid())
    perimeter = lab.load(Policy(ui={"terminal": asked}))
    assert (perimeter.terminal, len(perimeter.warnings)) == (expected, int(most != ["all"]))


def test_ceiling_cuts_limits_devices_and_display_and_adds_its_bans(lab, monkeypatch):
    text = 'ui.display = "private"\nprocess = { memory = "1GiB", cpu = 2, deny_exec = ["id"] }'
    file = lab.write(lab.root / "etc/ceiling.toml", text)
    file.chmod(0o644)
    file.parent.chmod(0o755)
    monkeypatch.setattr(sources, "CEILING_FILE", str(file))
    monkeypatch.setattr(ceiling, "ADMINISTRATOR", os.getuid())
    asked = {"memory": "4GiB", "processes": 9, "devices": ["/dev/zero"]}
    perimeter = lab.load(Policy(process=asked, ui={"display": "host"}))
    assert perimeter.limits == {"memory": 1 << 30, "processes": 9, "cpu": 2}
    assert (perimeter.devices, perimeter.display, len(perimeter.warnings)) == ((), "private", 3)
    decision = lab.decide(perimeter, "exec", "/usr/bin/id")
    assert (decision.allowed, decision.suggestion) == (False, None)


def test_ceiling_holds_the_reserve_up_and_lifts_no_default(lab, monkeypatch):
    text = 'process = { memory = "900TiB", disk_reserve = "5GiB" }'
    file = lab.write(lab.root / "etc/ceiling.toml", text)
    file.chmod(0o644)
    file.parent.chmod(0o755)
    monkeypatch.setattr(sources, "CEILING_FILE", str(file))
    monkeypatch.setattr(ceiling, "ADMINISTRATOR", os.getuid())
    for asked, held in ((0, 5 << 30), ("9GiB", 9 << 30)):
        limits = lab.load(Policy(process={"disk_reserve": asked})).limits
        assert limits == {"disk_reserve": held, "memory": defaults()["memory"]}


def test_device_is_refused_with_the_grant_that_allows_it(lab):
    assert "devices under [process]" in lab.decide(lab.load(), "read", "/dev/fuse").suggestion
    granted = lab.load(Policy(process={"devices": ["/dev/zero", "/dev/absent"]}))
    assert lab.decide(granted, "write", "/dev/zero").rule == "process.devices"
    assert "no such device" in granted.warnings[0]
