"""No key of a policy, and no flag, is accepted and then ignored by an experimental backend.

A new flag, or a key that is not plain, fails here until it has a row. This shows that the plan
answers to a setting, or that the run is refused or warned; it shows nothing of what a system then
enforces.
"""

import os

import pytest

import cerco
from cerco.backends import registry
from cerco.backends.windows import run_files
from cerco.backends.windows.plan import refuse_observing
from cerco.cli import run
from cerco.cli.parser import Parser
from cerco.core import coverage
from cerco.core.backend import LaunchOptions, Observation, Overlay
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.policy.keys import KEYS, PLAIN_KEYS
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.model import source_of
from cerco.core.posix.environment import environment

BACKENDS = ("windows-account", "windows-token", "appcontainer", "wsl", "seatbelt", "microvm")

# Each key with a value, and one letter a backend. p: the plan changes. r: the run is refused until
# the rule is accepted. x: it goes through the proxy, which the plan lets commands reach.
# =: the backend does so anyway.
BY_BACKEND = {
    "extends": (["strict"], "prpppp"),
    "files.write": (["~/data"], "pppppp"),
    "files.read": (["src"], "ppprpp"),
    "files.deny": (["src"], "prprpp"),
    "network.allow": (["api.example.com"], "xxrxxx"),
    "network.registries": (["npm"], "xxrxxx"),
    "network.publish": ([3000], "rxrrrx"),
    "network.sockets": (["~/data/socket"], "rrrrpr"),
    "credentials": ([{"env": "A_TOKEN", "host": "api.example.com"}], "xxrxxx"),
    "process.memory": ("1GiB", "pppppp"),
    "process.processes": (50, "pppppp"),
    "process.cpu": (1, "pppprp"),
    "process.file_size": ("1MiB", "rrrppp"),
    "process.tmp_size": ("8MiB", "rrrppp"),
    "process.disk_reserve": ("2GiB", "rrrprr"),
    "process.deny_exec": (["src/file"], "prpppp"),
    "process.devices": (["/dev/null"], "rrrrpr"),
    "env.pass": (["A_TOKEN"], "pppppp"),
    "env.set": ({"A": "b"}, "pppppp"),
    "ui.display": ("private", "===rrr"),
    "ui.screen": ("1280x800", "rrrrrr"),
}
# The same code serves these whatever the backend.
ABOVE_BACKENDS = {
    "version": "the loader",
    "network.deny": "the proxy",
    "network.hosts": "the proxy",
    "network.services": "seatbelt's profile; under any other backend the launch warns",
    "process.timeout": "the execution, which kills the command",
    **{f"changes.{key}": "the checkpoint" for key in ("exclude", "keep", "max_size")},
    "changes.checkpoint": "the session",
    "ui.terminal": "the relay of output to the terminal",
}
FLAGS = {
    "a key of the policy": "preset read write deny allow_host registry publish env timeout",
    "above the backends": "workspace policy backend accept_weaker report agent checkpoint",
    "a network with no host allowed yet": "ask",
    "refused or honoured, as tested below and in tests/microvm": "mode review",
}


def test_every_key_and_flag_has_a_row():
    keys = {".".join(key) for key in KEYS if key[0] != "credentials"} - {*PLAIN_KEYS}
    assert {*keys, "version", "credentials"} == {*BY_BACKEND, *ABOVE_BACKENDS}
    run.add_run_flags(parser := Parser())
    assert set(vars(parser.parse_args([]))) == set(" ".join(FLAGS.values()).split())


@pytest.fixture
def plan_for(here, monkeypatch):
    for name in ("src/file", here.home / "data/file"):
        here.write(name)
    os.mknod(here.home / "data/socket", 0o140600)
    monkeypatch.setenv("A_TOKEN", "a token")
    monkeypatch.setenv("npm_config_registry", "https://npm.example.com/")

    def compile_plan(backend, overlay=None, **sections):
        source, disk = source_of(cerco.Policy(**sections)), Disk()
        perimeter = load_perimeter(str(here.ws), source, None, Host.current(), disk)
        return registry.backend_named(backend).compile_plan(perimeter, disk, overlay)

    return compile_plan


def variables(backend, plan):
    if backend in ("seatbelt", "microvm"):
        return environment(plan.perimeter, "run", "/scratch" * (backend == "seatbelt"), "/shared")
    return plan.env() if backend == "wsl" else run_files.environment(plan, "run", "/C:/run", {})


def outcome(backend, plan, plain):
    def steps(each):
        order = each.order(LaunchOptions(print)) if backend == "wsl" else None
        return each.describe(), variables(backend, each), order

    if set(coverage.refused(plan.coverage, ())) - set(coverage.refused(plain.coverage, ())):
        return "r"
    if plan.perimeter.network:
        return "x" if plan.coverage["network.allow"].level != "none" else "ignored"
    if plan.perimeter.display == "private" and plan.has_own_desktop:
        return "="
    return "p" if steps(plan) != steps(plain) else "ignored"


@pytest.mark.lengthy
def test_every_key_changes_the_plan_or_stops_the_run(plan_for):
    plain, found = {name: plan_for(name) for name in BACKENDS}, {}
    for key, (value, _) in BY_BACKEND.items():
        section, _, name = key.partition(".")
        policy = {section: {name: value} if name else value}
        if key == "ui.screen":
            policy["ui"]["display"] = "private"
        found[key] = "".join(outcome(b, plan_for(b, **policy), plain[b]) for b in BACKENDS)
    assert found == {key: letters for key, (_, letters) in BY_BACKEND.items()}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_variable_that_the_backend_has_a_default_for_can_still_be_set(plan_for, backend):
    written = dict.fromkeys(("TEMP", "TMP", "TMPDIR", "HOME", "SHELL", "XDG_CACHE_HOME"), "/mine")
    assert variables(backend, plan_for(backend, env={"set": written})).items() >= written.items()


def test_wsl_says_that_a_registrys_settings_stay_behind(plan_for):
    assert "(npmrc) stay on Windows" in plan_for("wsl", network={"registries": ["npm"]}).warning
    assert plan_for("wsl", network={"allow": ["api.example.com"]}).warning is None


def test_a_review_is_refused_or_changes_the_plan(plan_for):
    overlay = Overlay("/upper", "/work")
    for backend in set(BACKENDS) - {"microvm"}:
        with pytest.raises(cerco.BackendError, match="--checkpoint"):
            plan_for(backend, overlay)
    assert plan_for("microvm", overlay).describe() != plan_for("microvm").describe()


def test_watching_is_refused_by_the_backends_of_windows():
    watching = LaunchOptions(print, observation=Observation(None, True, print, print))
    for launch_options in (watching, LaunchOptions(print, opens_network=True)):
        with pytest.raises(cerco.BackendError, match="--mode enforce"):
            refuse_observing("windows-token", launch_options)
