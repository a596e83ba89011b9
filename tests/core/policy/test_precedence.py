"""Which rule wins, among sources, paths and the built-in protections."""

import itertools

import pytest

from cerco import Policy, PolicyError
from cerco.core.host.runtime import PACKAGE_FOLDER
from cerco.core.policy.decide import Access, decide


@pytest.mark.parametrize(
    ("path", "access"),
    [
        ("README", "write"),
        ("new/file", "write"),
        ("../other/notes.txt", "deny"),
        ("../project-2/file", "deny"),
        ("/etc/passwd", "read"),
        ("/etc/shadow", "deny"),
        ("~/.ssh/id_ed25519", "deny"),
        ("/run/user/1000/bus", "deny"),
        ("~/.local/state/cerco/trust", "deny"),
        ("cerco.toml", "read"),
        (".mcp.json", "read"),
        (".vscode/tasks.json", "read"),
        (".vscode/extensions.json", "write"),
        ("/dev/null", "write"),
        ("/dev/kmsg", "deny"),
    ],
)
def test_default_policy(lab, path, access):
    assert lab.access(path) == access


def test_there_is_no_network_by_default(lab):
    assert not decide(lab.load(), Access("connect", "example.com:443")).allowed


def test_lists_accumulate_across_sources(lab):
    lab.user_config('files.deny = ["a"]')
    lab.write("cerco.toml", 'files.deny = ["b"]')
    assert [lab.access(name, deny=["c"]) for name in "abcd"] == ["deny"] * 3 + ["write"]


def test_later_sources_override_scalars(lab):
    lab.user_config('process.timeout = "1m"\nenv.set = { A = "user", B = "user" }')
    assert lab.load().timeout == 60
    policy = Policy(process={"timeout": "2m"}, env={"set": {"A": "project"}})
    perimeter = lab.load(policy)
    assert (perimeter.timeout, perimeter.env["A"], perimeter.env["B"]) == (120, "project", "user")
    assert lab.load(policy, timeout=180).timeout == 180


def test_a_given_policy_replaces_the_projects_file_but_not_the_users(lab):
    lab.user_config('files.deny = ["a"]')
    lab.write("cerco.toml", 'files.deny = ["b"]')
    assert [lab.access(name, Policy()) for name in "ab"] == ["deny", "write"]


@pytest.mark.parametrize("levels", list(itertools.permutations(["write", "read", "deny"])))
def test_the_deepest_path_wins_whatever_its_source(lab, levels):
    deepest, middle, top = levels
    lab.user_config(f'files.{deepest} = ["a/b/c"]')
    policy, flags = Policy(files={middle: ["a/b"]}), {top: ["a"]}
    assert tuple(lab.access(p, policy, **flags) for p in ("a/b/c/f", "a/b/f", "a/f")) == levels


@pytest.mark.parametrize(
    ("winner", "loser"), list(itertools.combinations(["deny", "read", "write"], 2))
)
def test_on_a_tie_the_stricter_rule_wins(lab, winner, loser):
    (lab.ws / "alias").symlink_to("a")
    assert lab.access("a", Policy(files={winner: ["a"]}), **{loser: ["./b/../a/"]}) == winner
    assert lab.access("a", Policy(files={loser: ["a"]}), **{winner: ["alias"]}) == winner


def test_the_workspace_can_be_made_read_only(lab):
    assert lab.access("README", read=["."]) == "read"


@pytest.mark.parametrize("pattern", ["**/*.pem", "keys/*.pem", "k*", "keys/**", "keys/*"])
@pytest.mark.parametrize("grant", ["read", "write"])
def test_globs_beat_every_grant(lab, pattern, grant):
    key = lab.write("keys/a.pem")
    perimeter = lab.load(deny=[pattern], **{grant: ["keys/a.pem"]})
    decision = lab.decide(perimeter, "read", key)
    assert (decision.allowed, decision.suggestion[:6]) == (False, "remove")
    assert perimeter.rules.governing(str(key)).level == "deny"
    assert lab.access(key, deny=["keys"], **{grant: ["keys/a.pem"]}) == grant


@pytest.mark.parametrize(
    ("path", "above", "usual"),
    [
        ("~/.aws", "~", "deny"),
        ("~/.config/gh", "~/.config", "deny"),
        (".mcp.json", ".", "read"),
        (".vscode/tasks.json", ".vscode", "read"),
        (".git/hooks", ".git", "read"),
        (".git/config", ".git", "read"),
    ],
)
def test_a_protection_is_lifted_only_by_its_exact_path(lab, path, above, usual):
    lab.write(".git/HEAD", "ref: refs/heads/main\n")
    assert lab.access(path, write=[above]) == usual
    assert lab.access(path, write=[path]) == "write"


@pytest.mark.parametrize(
    "flags",
    [
        {"read": ["~/.local/state/cerco"]},
        {"write": ["~/.local/state/cerco/trust"]},
        {"write": ["~/.cache/cerco"]},
        {"write": ["~/.config/cerco/cerco.toml"]},
    ],
)
def test_cercos_state_and_config_cannot_be_granted(lab, flags):
    with pytest.raises(PolicyError, match="cannot be granted"):
        lab.load(**flags)


def test_cercos_state_config_and_code_hold_beneath_a_wide_grant(lab):
    paths = ("~/.local/state/cerco/x", "~/.config/cerco/cerco.toml", PACKAGE_FOLDER, "~/x")
    wide = ["~", PACKAGE_FOLDER + "/.."]
    assert [lab.access(path, write=wide) for path in paths] == ["deny", "read", "read", "write"]


def test_a_policy_outside_the_workspace_is_read_only(lab):
    file = lab.write(lab.sibling / "policy.toml", 'files.write = ["../other"]')
    assert lab.access("../other/notes.txt", file) == "write"
    assert lab.access(file, file) == "read"


def test_a_grant_through_a_link_that_an_agent_could_have_made_is_refused(lab):
    (lab.ws / "out").symlink_to(lab.sibling)
    with pytest.raises(PolicyError, match="a link that an agent could have made"):
        lab.load(write=["out"])
    (lab.home / "out").symlink_to(lab.sibling)
    assert lab.access(lab.sibling, write=["~/out"]) == "write"


def test_both_ends_of_a_linked_start_up_file_are_protected(lab):
    lab.write("scripts/env")
    (lab.ws / ".mcp.json").symlink_to("scripts/env")
    assert lab.access("scripts/env") == "read"
    assert str(lab.ws / ".mcp.json") in lab.load().protected_links


def test_a_link_named_like_a_protected_file_reveals_nothing(lab):
    (lab.ws / ".mcp.json").symlink_to(lab.write(lab.home / ".ssh/id_ed25519"))
    assert lab.access(".mcp.json") == "deny"


@pytest.mark.parametrize("path", [".", "**", "~/**"])
def test_hiding_the_whole_workspace_is_refused(lab, path):
    with pytest.raises(PolicyError, match="hides the whole workspace"):
        lab.load(deny=[path])


@pytest.mark.parametrize("path", ["/proc/sys", "/dev/kmsg", "/proc/none/dev/shm/x"])
def test_rules_for_devices_and_processes_are_refused(lab, path):
    with pytest.raises(PolicyError, match="/dev and /proc"):
        lab.load(write=[path])


@pytest.mark.parametrize("operation", ["read", "write"])
@pytest.mark.parametrize("path", ["~/.ssh/known_hosts", "~/.netrc", "private/a", "/tmp/some/file"])
def test_following_a_suggestion_allows_the_access(lab, operation, path):
    decision = lab.decide(lab.load(deny=["private"]), operation, path)
    assert decision.suggestion == f"--{operation} {path}"
    assert lab.access(path, deny=["private"], **{operation: [path]}) == operation
