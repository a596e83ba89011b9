"""Exporting to MXC, and importing the result again."""

import os
import socket
from ipaddress import ip_address, ip_network

import pytest

from cerco.core.policy.agents import AGENTS
from cerco.core.policy.presets import PRESETS


def test_the_default_policy_exports_without_loss(bench):
    bench.make_repository()
    bench.write(bench.home / ".ssh/key")
    config, losses = bench.export()
    lists = config["filesystem"]
    assert not losses
    # .git is a mount of its own, so that it cannot be moved aside with its hooks.
    assert lists["readwritePaths"] == [str(bench.ws), f"{bench.ws}/.git"]
    assert {"/usr", f"{bench.ws}/.git/hooks"} <= set(lists["readonlyPaths"])
    assert not {"/", "/dev", "/proc", "/tmp", "/run"} & set(lists["readonlyPaths"])
    granted = (*lists["readonlyPaths"], *lists["readwritePaths"])
    assert not any(bench.home.is_relative_to(path) for path in granted)
    assert all(os.path.exists(path) for each in lists.values() for path in each)
    assert config["network"]["egress"] == {"default": "deny"}


def test_a_broad_read_exports_without_the_credential_stores(bench):
    bench.write(bench.home / ".ssh/key")
    back = bench.convert(bench.export(files={"read": ["/"]})[0]).policy
    assert bench.levels(back, "../other/notes.txt", "~/.ssh/key") == ["read", "deny"]


@pytest.mark.parametrize(
    ("sections", "key"),
    [
        ({"files": {"deny": ["*.pem"]}}, "files.deny"),
        ({"files": {"read": ["missing"]}}, "files.read"),
        ({"network": {"allow": ["example.com", "*"]}}, "network.allow"),
        ({"network": {"allow": ["localhost:5432", "127.0.0.1"]}}, "network.allow"),
        ({"network": {"allow": ["192.0.2.1"], "deny": ["example.com"]}}, "network.deny"),
        ({"network": {"publish": [3000]}}, "network.publish"),
        ({"credentials": [{"env": "TOKEN", "host": "192.0.2.1"}]}, "credentials"),
        ({"process": {"memory": "1GiB"}}, "process.memory"),
        ({"process": {"timeout": "60d"}}, "process.timeout"),
        ({"ui": {"display": "private"}}, "ui.display"),
        ({"env": {"pass": ["*"]}}, "env.pass"),
        ({"extends": ["git-config"]}, "extends"),
    ],
)
def test_a_loss_is_listed_by_its_key_and_opens_nothing(bench, sections, key):
    bench.env["TOKEN"] = bench.canary
    config, losses = bench.export(**sections)
    assert losses.startswith(key)
    assert config["_comment"] == {"not kept": losses.split("\n")}
    assert "allow" not in config["network"]["egress"]
    assert bench.canary not in str(config)


@pytest.mark.parametrize("name", AGENTS)
def test_an_agents_preset_exports_its_protections_but_no_key_host_or_state(bench, name):
    bench.env[AGENTS[name].keys[0].env] = bench.canary
    hidden = PRESETS[name].hides.split()[0].replace("$config", "~/.config")
    own = bench.write(bench.home / hidden[2:] / "settings").parent
    projects = bench.write(PRESETS[name].protects.split()[0])
    config, losses = bench.export(extends=[name], files={"read": ["~"]})
    assert [line.split()[0] for line in losses.splitlines()] == ["credentials", "extends"]
    assert str(own) in config["filesystem"]["deniedPaths"]
    assert str(projects) in config["filesystem"]["readonlyPaths"]
    assert config["network"]["egress"] == {"default": "deny"}
    assert bench.canary not in str(config)


def test_gits_config_is_read_only_where_cerco_would_judge_its_keys(bench):
    bench.make_repository()
    config, _ = bench.export(extends=["git-config"])
    assert f"{bench.ws}/.git/config" in config["filesystem"]["readonlyPaths"]


def test_sockets_are_shown_and_banned_programs_hidden(bench):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path := str(bench.root / "own.sock"))
        sections = {"network": {"sockets": [path]}, "process": {"deny_exec": ["env"]}}
        config, losses = bench.export(extends=["strict"], **sections)
    assert path in config["filesystem"]["readonlyPaths"]
    assert "/usr/bin/env" in config["filesystem"]["deniedPaths"]
    assert not losses


def test_a_name_that_json_cannot_spell_is_denied_with_its_folder(bench):
    bench.write(os.fsdecode(b"keys/\xff.pem")), bench.write("keys/other")
    config, losses = bench.export(files={"deny": ["**/*.pem"]})
    assert f"{bench.ws}/keys" in config["filesystem"]["deniedPaths"]
    assert "JSON cannot spell it" in losses


def test_a_range_leaves_out_denies_and_metadata_addresses(bench):
    config, _ = bench.export(network={"allow": ["0.0.0.0/0:443"], "deny": ["192.0.2.0/24"]})
    (rule,) = config["network"]["egress"]["allow"]
    ranges = [ip_network(each["cidr"]) for each in rule["to"]]
    addresses = ("198.51.100.1", "192.0.2.1", "169.254.169.254", "127.0.0.1")
    covered = [each for each in addresses if any(ip_address(each) in block for block in ranges)]
    assert (covered, rule["ports"]) == (["198.51.100.1"], [{"protocol": "tcp", "port": 443}])


def test_a_deny_of_one_port_leaves_another_open(bench):
    allow = ["192.0.2.0/24:8001", "192.0.2.9:8002", "[2001:db8::]/32:8001"]
    config, _ = bench.export(network={"allow": allow, "deny": ["192.0.2.9:8001"]})
    hosts = ("127.0.0.1", "192.0.2.7", "192.0.2.9")
    targets = [f"{host}:{port}" for host in hosts for port in (8001, 8002)]
    reached = bench.reachable(bench.convert(config).policy, *targets)
    assert reached == ["192.0.2.7:8001", "192.0.2.9:8002"]


def test_variables_timeout_and_addresses_survive_a_round_trip(bench):
    config, losses = bench.export(
        network={"allow": ["192.0.2.0/24", "[2001:db8::1]:22"], "deny": ["192.0.2.9:80"]},
        process={"timeout": "1.5s"},
        env={"set": {"A": "b=c"}},
    )
    back = bench.convert(config)
    allowed = ["192.0.2.1:80", "192.0.2.9:443", "[2001:db8::1]:22"]
    assert bench.reachable(back.policy, *allowed, "192.0.2.9:80", "192.0.2.1:22") == allowed
    assert (back["process.timeout"], back["env.set"]["A"]) == ("1500ms", "b=c")
    assert not losses + back.losses
