"""The compilers against `decide`, on random trees and rules, after an earlier run."""

import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cerco.backends.windows import account, appcontainer, firewall, gaps, run_files, sharing, token
from cerco.backends.windows.entries import ACCOUNT as PLACEHOLDER
from cerco.backends.windows.entries import MODIFY, SEAL, AccessEntry, seal_for
from cerco.backends.wsl import backend as wsl
from cerco.core import coverage
from cerco.core.backend import LaunchOptions, Overlay
from cerco.core.host.paths import ancestors, is_within, parent_of
from cerco.core.policy.decide import Access, decide
from cerco.core.policy.network import Network
from cerco.core.policy.rules import DENY_EXEC, Rule
from cerco.errors import BackendError
from windows.ntfs import (
    ACCOUNT,
    DELETE,
    EVERYONE,
    HOME,
    READ,
    SYNCHRONIZE,
    USER,
    USERS,
    WORKSPACE,
    WRITE,
    Token,
    Tree,
    Volume,
    perimeter_of,
)

BACKENDS = {
    "windows-token": token,
    "windows-account": account,
    "appcontainer": appcontainer,
    "wsl": wsl,
}
TOPS = (WORKSPACE, f"{HOME}/code/other é", "/C:/data")
FOLDERS = [f"{top}{rest}" for top in TOPS for rest in ("", "/a", "/a/b")]
FOLDERS += [f"{HOME}/{name}" for name in (".ssh", ".ssh/old", ".config", ".config/gh", "AppData/x")]
FOLDERS += [f"{WORKSPACE}/.git", f"{WORKSPACE}/.git/hooks"]
FILES = [f"{folder}/{name}" for folder in FOLDERS for name in "fg"]
FILES += [f"{HOME}/.npmrc", f"{HOME}/.gitconfig", f"{WORKSPACE}/.mcp.json"]

levels = st.sampled_from(["write", "read", "deny"])
rules = st.lists(
    st.tuples(levels, st.sampled_from([HOME, *FOLDERS]) | st.sampled_from(FOLDERS + FILES)),
    max_size=5,
)
perimeters = st.builds(perimeter_of, rules, strict=st.sampled_from([False, False, True]))
trees = st.sets(st.sampled_from(FILES), max_size=14).map(lambda gone: Tree({*FILES} - gone))
seeded = settings(
    max_examples=int(os.environ.get("CERCO_TEST_EXAMPLES", 40)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def allowed(perimeter, operation, path):
    return decide(perimeter, Access(operation, path, on_host=True)).allowed


def claim_of(plan):
    own = {each._replace(sid=ACCOUNT) for each in plan.entries if each.sid == PLACEHOLDER}
    return sharing.Claim(WORKSPACE, plan.perimeter.rules, own)


def after(plans):
    """The volume once each plan has been launched in turn."""
    volume, standing = Volume(), set()
    for plan in plans:
        claim = claim_of(plan)
        for entry in sharing.to_take_back(list(standing), claim, ()):
            volume.remove(entry)
            standing.remove(entry)
        standing |= claim.entries
        for entry in plan.entries:
            volume.add(entry._replace(sid=ACCOUNT) if entry.sid == PLACEHOLDER else entry)
    return volume


def check_writes(volume, holder, perimeter, tree):
    for path in (tree.files | tree.folders) - {"/"}:
        assert volume.allows(holder, path, WRITE) == allowed(perimeter, "write", path), path


@seeded
@given(trees, perimeters, perimeters)
def test_token_writes_exactly_what_the_policy_allows(tree, earlier, perimeter):
    plans = [token.compile_plan(each, tree) for each in (earlier, perimeter)]
    holder = Token({USER, USERS, EVERYONE}, {*plans[1].sids, EVERYONE})
    check_writes(after(plans), holder, perimeter, tree)


@seeded
@given(trees, perimeters, perimeters)
def test_account_agrees_with_the_policy_but_for_its_stated_gaps(tree, earlier, perimeter):
    plans = [account.compile_plan(each, tree) for each in (earlier, perimeter)]
    volume, holder = after(plans), Token({ACCOUNT, USERS, EVERYONE}, {*plans[1].sids, EVERYONE})
    check_writes(volume, holder, perimeter, tree)
    for path in tree.files:
        rule, is_read = perimeter.rules.governing(path), volume.allows(holder, path, READ)
        if is_read and not allowed(perimeter, "read", path):
            assert (rule.name, is_within(path, HOME)) == ("strict", False), path
            assert plans[1].coverage["files.deny"].level != "enforced"
        elif not is_read and allowed(perimeter, "read", path):
            assert "/AppData/" in path and rule.path in ("/", HOME), path
        if not allowed(perimeter, "write", path):
            for step in [path, *ancestors(path)][:-2]:
                assert not volume.allows(holder, step, DELETE), (path, step)


@seeded
@given(trees, perimeters, perimeters)
def test_account_cannot_read_a_credential_store_that_appears_later(tree, earlier, perimeter):
    tree = Tree(path for path in tree.files if "/gh/" not in path and ".npmrc" not in path)
    plans = [account.compile_plan(each, tree) for each in (earlier, perimeter)]
    volume, holder = after(plans), Token({ACCOUNT, USERS, EVERYONE}, set())
    for path in (f"{HOME}/.config/gh/new", f"{HOME}/.npmrc"):
        if perimeter.rules.governing(path).name == "credentials":
            is_admitted = plans[1].coverage["credentials"].level != "enforced"
            assert is_admitted or not volume.allows(holder, path, READ), path


@seeded
@given(trees, perimeters, perimeters)
def test_container_gets_what_is_declared_and_nothing_that_is_refused(tree, earlier, perimeter):
    plans = [appcontainer.compile_plan(each, tree) for each in (earlier, perimeter)]
    volume, holder = after(plans), Token({USER, USERS, EVERYONE}, {*plans[1].sids}, True)
    check_writes(volume, holder, perimeter, tree)
    for path in tree.files:
        is_declared = (
            allowed(perimeter, "read", path) and perimeter.rules.governing(path).path != "/"
        )
        assert volume.allows(holder, path, READ) == is_declared, path
        if not allowed(perimeter, "write", path):
            assert not any(volume.allows(holder, step, DELETE) for step in (path, parent_of(path)))


@seeded
@given(trees, perimeters, perimeters)
def test_sandboxes_that_may_share_the_account_do_not_widen_each_other(tree, first, second):
    plans = [account.compile_plan(each, tree) for each in (first, second)]
    running, new = map(claim_of, plans)
    try:
        assert sharing.to_take_back(running.entries, new, [running]) == []
    except BackendError as error:
        assert "share an account" in str(error)
        assert list(first.rules) != list(second.rules)
        return
    volume, holder = after(plans[:1]), Token({ACCOUNT, USERS, EVERYONE}, set())
    for entry in new.entries:
        volume.add(entry)
    for path in tree.files:
        if is_within(path, HOME) and volume.allows(holder, path, READ):
            assert allowed(first, "read", path) or allowed(second, "read", path), path
            for each in (first, second):
                is_admitted = each.rules.governing(path).name == "default"
                assert is_admitted or allowed(each, "read", path), path


@seeded
@given(trees, perimeters)
def test_wsl_shows_no_more_of_windows_than_the_policy_allows(tree, perimeter):
    shown = {rule.path: rule.level for rule in wsl.compile_plan(perimeter, tree).rules}
    for path in tree.files:
        level = next((shown[step] for step in (path, *ancestors(path)) if step in shown), "deny")
        is_declared = perimeter.rules.governing(path).path != "/"
        assert (level == "write") == allowed(perimeter, "write", path), path
        assert (level != "deny") == (allowed(perimeter, "read", path) and is_declared), path


def test_renamed_workspace_is_not_writable_by_its_successor():
    tree = Tree(FILES)
    before = token.compile_plan(perimeter_of(), tree).entries[0]
    tree.generation += 1
    assert (before.path, before.effect) == (WORKSPACE, "allow")
    assert before.sid not in token.compile_plan(perimeter_of(), tree).sids


def test_toolchains_are_readable_under_appdata():
    folder, perimeter = f"{HOME}/AppData/x", perimeter_of()
    perimeter.rules.put(Rule(folder, "read", "toolchain"))
    plan = account.compile_plan(perimeter, Tree(FILES))
    assert after([plan]).allows(Token({ACCOUNT}, set()), f"{folder}/f", READ)


@pytest.mark.parametrize("wide", ["/", HOME])
def test_default_takes_the_profile_back_from_the_account(wide):
    plans = [account.compile_plan(perimeter_of(r), Tree(FILES)) for r in ([("read", wide)], [])]
    holder, other = Token({ACCOUNT, USERS, EVERYONE}, set()), f"{HOME}/code/other é/f"
    assert after(plans[:1]).allows(holder, other, READ)
    assert not after(plans).allows(holder, other, READ)
    assert all(each.path != HOME or each.effect == "allow" for each in plans[1].entries)


def test_two_projects_can_be_worked_on_at_once():
    other, second = f"{HOME}/code/other é", perimeter_of()
    second.rules.remove(WORKSPACE)
    second.rules.put(Rule(other, "write", "workspace"))
    for name in (".git/hooks", ".mcp.json"):
        second.rules.remove(f"{WORKSPACE}/{name}")
    plans = [account.compile_plan(each, Tree(FILES)) for each in (perimeter_of(), second)]
    running, new = map(claim_of, plans)
    assert sharing.to_take_back(running.entries, new, [running]) == []
    assert "your other running sandboxes" in plans[1].coverage["view"].gap
    assert WORKSPACE in {each.path for each in sharing.to_take_back(running.entries, new, [])}


@pytest.mark.parametrize("rules", [[], [("read", "/")]])
def test_wsl_passes_the_view_on_to_the_distribution(rules):
    plan = wsl.compile_plan(perimeter_of(rules), Tree(FILES))
    order = plan.order(LaunchOptions(print))
    assert (order["presets"], order["reads_all"]) == (["default"], bool(rules))
    assert coverage.refused(plan.coverage, ()) == ["protected"]


DOCKER = "/C:/Program Files/Docker/docker.exe"


@pytest.mark.parametrize(
    ("fields", "by_token", "by_account", "by_container", "by_wsl"),
    [
        ({}, "", "", "", ""),
        ({"limits": {"memory": 1 << 30, "processes": 9, "cpu": 1}}, "", "", "", ""),
        ({"limits": {"file_size": 9}}, *["process.file_size"] * 3, ""),
        ({"limits": {"tmp_size": 1 << 20}}, *["process.tmp_size"] * 3, ""),
        ({"rules": [("deny", "/C:/data")]}, "files.deny", "", "", ""),
        ({"rules": [("deny", f"{WORKSPACE}/f")]}, "files.deny", "", "", "files.deny"),
        ({"rules": [("deny", DOCKER)]}, *["files.deny"] * 3, ""),
        ({"rules": [("write", HOME)]}, "", *["credentials"] * 3),
        ({"strict": True}, "files.deny", "", "", ""),
        ({"deny_exec": {"docker": ""}}, *[DENY_EXEC] * 3, ""),
        ({"display": "private"}, "", "", "", "ui.display"),
        ({"display": "host"}, "", "ui.display", "", "ui.display"),
        ({"network": Network()}, "", "", "network.allow", ""),
        ({"network": Network(publish=(80,))}, "", *["network.allow"] * 3),
        ({"presets": ("git-config",)}, *["protected"] * 3, ""),
        ({"devices": (Rule("/dev/x", "write", "process.devices"),)}, *["process.devices"] * 4),
        ({"sockets": (Rule("/x", "read", "network.sockets"),)}, *["network.sockets"] * 4),
    ],
)
def test_a_rule_that_a_backend_lacks_stops_the_run(
    fields, by_token, by_account, by_container, by_wsl
):
    perimeter = perimeter_of(**fields)
    if perimeter.deny_exec:
        perimeter.rules.put(Rule(DOCKER, "deny", DENY_EXEC, "the test"))
    by_token, by_wsl = f"files.write credentials network {by_token}", f"protected {by_wsl}"
    expected = (by_token, by_account, by_container, by_wsl)
    for backend, names in zip(BACKENDS.values(), expected, strict=True):
        found = backend.compile_plan(perimeter, Tree([*FILES, DOCKER])).coverage
        assert set(coverage.refused(found, ("network.dns", "files.shared"))) == set(
            names.split()
        ), backend
        assert {f"process.{name}" for name in perimeter.limits} <= found.keys()
        assert all(gap for level, gap in found.values() if level != "enforced")


@pytest.mark.parametrize(
    ("backend", "rows"),
    [
        (token, {"network.dns", "files.shared", "view", "home"}),
        (account, {"network.dns", "files.shared", "view", "home"}),
        (appcontainer, {"files.shared", "home"}),
        (wsl, {"home"}),
    ],
)
def test_side_doors_have_rows_only_where_they_are_open(backend, rows):
    found = backend.compile_plan(perimeter_of(), Tree(FILES)).coverage
    assert found.keys() - coverage.complete({}, ()).keys() == {*rows, "protected.home"}
    assert all(found[name].level == "partial" for name in rows - {"view"})


def test_wsl_does_not_claim_to_protect_what_has_another_spelling():
    in_linux = "/UNC:/wsl.localhost/debian/home/ana/app"
    frozen = [("write", in_linux), ("read", f"{in_linux}/f")]
    for rules, files, weaker in (
        ([], [f"{WORKSPACE}/.git/hooks/old"], ["protected"]),
        ([("read", f"{WORKSPACE}/f")], [f"{WORKSPACE}/f"], ["files.read"]),
        (frozen, [f"{WORKSPACE}/f", f"{in_linux}/f"], []),
    ):
        found = wsl.compile_plan(perimeter_of(rules), Tree(files)).coverage
        assert coverage.refused(found, ()) == weaker


@seeded
@given(trees, perimeters, st.sets(st.sampled_from(FOLDERS), max_size=4))
def test_seals_close_what_everyone_may_write_and_spare_what_is_granted(tree, perimeter, opened):
    plan, seals = account.compile_plan(perimeter, tree), [*map(seal_for, opened & tree.folders)]
    volume, lifted = after([plan]), sharing.in_the_way(seals, [claim_of(plan)])
    for seal in seals:
        volume.add(AccessEntry(seal.path, EVERYONE, "allow", MODIFY, True))
        if seal not in lifted:
            volume.add(seal)
    holder = Token({ACCOUNT, USERS, EVERYONE}, {*plan.sids, SEAL, EVERYONE})
    check_writes(volume, holder, perimeter, tree)


@pytest.mark.parametrize("backend", [token, account, appcontainer])
def test_a_limit_is_called_enforced_only_if_one_job_can_span_the_sandbox(backend):
    plan = backend.compile_plan(perimeter_of(limits={"memory": 1 << 30}), Tree(FILES))
    assert (plan.coverage["process.memory"].level == "enforced") == (not plan.ui_limits)
    assert bool(plan.ui_limits) == (backend is not account)


def test_the_account_admits_that_a_files_own_grant_outranks_a_folders_denial():
    plan = account.compile_plan(perimeter_of([("deny", "/C:/data")]), Tree(FILES))
    volume = after([plan])
    volume.add(AccessEntry("/C:/data/f", USERS, "allow", READ | SYNCHRONIZE, False))
    holder = Token({ACCOUNT, USERS}, set())
    assert [volume.allows(holder, f"/C:/data/{name}", READ) for name in "fg"] == [True, False]
    assert plan.coverage["files.deny"].level == "partial"


def test_a_drive_without_acls_weakens_the_accounts_core_promise():
    assert gaps.for_account(perimeter_of(), Tree(FILES), ["/E:"])["files.write"].level == "partial"
    assert "files.write" not in gaps.for_account(perimeter_of(), Tree(FILES), [WORKSPACE])


@pytest.mark.parametrize("backend", [token, account, appcontainer])
def test_a_grant_on_a_share_is_refused(backend):
    with pytest.raises(BackendError, match=r"\\nas.team: a share"):
        backend.compile_plan(perimeter_of([("write", "/UNC:/nas/team")]), Tree(FILES))


def test_too_many_rules_for_one_token_are_refused():
    files = [f"{WORKSPACE}/{number}" for number in range(1001)]
    with pytest.raises(BackendError, match="Deny a folder"):
        token.compile_plan(perimeter_of(("deny", file) for file in files), Tree(files))


@pytest.mark.parametrize("backend", BACKENDS.values())
def test_review_is_refused(backend):
    with pytest.raises(BackendError, match="--checkpoint"):
        backend.compile_plan(perimeter_of(), Tree(FILES), Overlay("/u", "/w"))


def test_firewall_lets_through_only_the_proxys_ports():
    def verdict(layer, port):
        matching = [f for f in firewall.FILTERS if f.layer == layer and port in (f.ports or [port])]
        return max(matching, key=lambda each: each.weight).action

    ports, layers = firewall.PROXY_PORTS, firewall.Layer.__args__
    tried = [(layer, port) for layer in layers for port in (53, ports[0] - 1, *ports, ports.stop)]
    passed = [each for each in tried if verdict(*each) == "permit"]
    assert passed == [("connect IPv4", port) for port in ports]


@pytest.mark.parametrize("name", BACKENDS)
def test_plan_is_shown_here_but_not_run(desk, name):
    shown = json.loads(desk.cerco("policy", "show", "--backend", name, "--json").stdout)
    assert any(
        str(desk.ws) == step["target"] and "write" in step["action"] for step in shown["plan"]
    )
    result = desk.cerco("run", "--backend", name, "--", "touch", "ran")
    assert (result.returncode, "Windows" in result.stderr) == (125, True)
    assert not (desk.ws / "ran").exists()


def test_setup_says_that_it_is_for_windows(desk):
    result = desk.cerco("setup", "windows", "--remove")
    assert (result.returncode, "is for Windows" in result.stderr) == (125, True)


@pytest.mark.parametrize(
    ("dot_git", "shown", "root"),
    [
        (f"{WORKSPACE}/.git/HEAD", [], WORKSPACE),
        (f"{HOME}/code/.git/HEAD", [("read", f"{HOME}/code")], f"{HOME}/code"),
        (f"{HOME}/code/.git", [("read", f"{HOME}/code")], f"{HOME}/code"),  # a linked worktree
        (f"{HOME}/code/.git/HEAD", [], WORKSPACE),
        (f"{WORKSPACE}/none", [], WORKSPACE),
    ],
)
def test_git_is_told_to_trust_the_root_of_the_repository_that_is_shown(dot_git, shown, root):
    tree = Tree([dot_git, f"{WORKSPACE}/f"])
    settings = run_files.git_settings(account.compile_plan(perimeter_of(shown), tree), tree)
    trusted = [value for key, value in settings if key == "safe.directory"]
    assert trusted == [root[1:], f"{root[1:]}/*"]
