"""Importing srt's settings."""

import pytest

from cerco.core.host.runtime import PACKAGE_FOLDER


def files(bench, **lists):
    return bench.srt(filesystem=lists)


def test_everything_is_readable_and_nothing_writable_by_default(bench):
    result = files(bench)
    assert bench.levels(result.policy, "README", "../other/notes.txt") == ["read", "read"]
    assert (result["env.pass"], result["files.read"]) == (["*"], ["/", "."])
    assert not result.losses


def test_a_deny_of_everything_is_not_undone_by_the_broad_read(bench):
    policy = files(bench, denyRead=["/"], allowRead=["."]).policy
    assert bench.levels(policy, "README", "../other/notes.txt") == ["read", "deny"]


@pytest.mark.parametrize(
    ("lists", "level"),
    [
        ({"allowWrite": ["a/**"]}, "write"),
        ({"allowWrite": ["a/b"], "denyWrite": ["a"]}, "read"),
        ({"allowWrite": ["."], "allowRead": ["a/b"]}, "write"),
        ({"denyRead": ["a"], "allowRead": ["a"]}, "read"),
        ({"denyRead": ["a/**"], "allowRead": ["a/b"]}, "read"),
        ({"denyRead": ["a/b"], "allowRead": ["a"]}, "deny"),
        ({"denyRead": ["a"], "denyWrite": ["a/b"]}, "deny"),
        ({"denyRead": ["a"], "allowWrite": ["a/b"]}, "write"),
        ({"denyRead": ["a"], "allowRead": ["a/b"], "allowWrite": ["."]}, "read"),
        ({"denyRead": ["~"], "allowRead": ["."], "allowWrite": ["a"]}, "read"),
        ({"denyRead": ["~"], "allowRead": ["."], "allowWrite": ["."]}, "write"),
        ({"denyRead": ["a"], "disabled": True}, "write"),
    ],
)
def test_srts_precedence_is_kept(bench, lists, level):
    bench.write("a/b/file")
    result = files(bench, **lists)
    assert bench.levels(result.policy, "a/b/file") == [level]
    assert not result.losses


def test_srts_own_read_only_names_are_kept(bench):
    bench.write("web/.vscode/extensions.json"), bench.write("vendor/lib/.git/hooks/pre-commit")
    policy = files(bench, allowWrite=[".", ".git/hooks", ".idea/run"]).policy
    guarded = (".bashrc", ".idea/run/x", ".git/hooks/x", "web/.vscode/x", "vendor/lib/.git/hooks/x")
    assert bench.levels(policy, *guarded, "web/x") == [*["read"] * 5, "write"]


@pytest.mark.parametrize("writable", [[], ["~"]])
def test_a_write_deny_does_not_open_a_credential_store(bench, writable):
    policy = files(bench, allowWrite=writable, denyWrite=["~/.ssh", "~/.aws/config", "/run"]).policy
    assert bench.levels(policy, "~/.ssh/key", "~/.aws/config", "/run/x") == ["deny"] * 3


def test_a_grant_in_a_credential_store_opens_just_that(bench):
    policy = files(bench, denyRead=["~/.ssh"], allowRead=["~/.ssh/known_hosts"]).policy
    assert bench.levels(policy, "~/.ssh/key", "~/.ssh/known_hosts") == ["deny", "read"]


@pytest.mark.parametrize(
    ("pattern", "hidden", "shown"),
    [
        ("**/.env", "a/b/.env", "a/b/env"),
        ("**.pem", "a/b/k.pem", "a/pem"),
        ("a**z", "ab/c/yz", "ba/z"),
        ("a**/z", "ab/c/z", "ab/c/yz"),
        ("*.{a,b}", "x.{a,b}", "x.a"),
        ("[!a]x", "ax", "bx"),
    ],
)
def test_globs_mean_what_they_do_in_srt(bench, pattern, hidden, shown):
    result = files(bench, denyRead=[pattern])
    assert bench.levels(result.policy, hidden, shown) == ["deny", "read"]
    assert not result.losses


@pytest.mark.parametrize(
    ("lists", "key", "level"),
    [
        ({"allowWrite": ["a/*.txt"]}, "allowWrite", "read"),
        ({"allowWrite": ["."], "denyWrite": ["a/[b].txt"]}, "denyWrite", "deny"),
        ({"denyRead": ["a"], "allowRead": ["a/*.txt"]}, "allowRead", "deny"),
        ({"denyRead": ["**/*.txt"], "allowRead": ["a/b.txt"]}, "denyRead", "deny"),
        ({"denyRead": ["~/*"], "allowWrite": ["."]}, "denyRead", "deny"),
        ({"allowWrite": ["link"]}, "allowWrite", "read"),
    ],
)
def test_a_file_rule_that_cannot_be_kept_leaves_less_access(bench, lists, key, level):
    bench.write("a/b.txt")
    (bench.ws / "link").symlink_to("a")
    result = files(bench, **lists)
    assert result.losses.startswith(f"filesystem.{key}")
    assert bench.levels(result.policy, "a/b.txt") == [level]


def test_backslashes_separate_folders_in_a_file_from_windows(bench):
    result = files(bench, allowWrite=["C:\\temp", "src\\gen\\**"], denyRead=["keys\\*.pem"])
    assert result["files.write"] == ["C:/temp", "src/gen"]
    assert result["files.deny"] == ["keys/*.pem"]
    assert not result.losses


def test_a_doubtful_backslash_is_denied_both_ways(bench):
    result = files(bench, denyRead=["keys\\a"])
    assert bench.levels(result.policy, "keys/a", "keys\\a", "keys/b") == ["deny", "deny", "read"]
    assert result.losses


def test_domains_keep_their_ports_wildcards_and_denies(bench):
    network = {
        "allowedDomains": ["*.example.com:443", "example.org:22", "[::1]:8080"],
        "deniedDomains": ["admin.example.com", "*:22"],
        "deniedResolvedAddresses": ["10.0.0.0/8"],
    }
    result = bench.srt(network=network)
    allowed = ["a.b.example.com", "[::1]:8080"]
    refused = ["example.com", "a.example.com:80", "admin.example.com", "example.org:22"]
    assert bench.reachable(result.policy, *allowed, *refused) == allowed
    assert "10.0.0.0/8" in result["network.deny"]
    assert not result.losses


def test_a_domain_without_a_port_is_narrowed_to_the_web(bench):
    result = bench.srt(network={"allowedDomains": ["example.com"]})
    assert not result.losses
    assert 'network.allowedDomains "example.com": narrowed from every port' in result.notes
    web = ["example.com:80", "example.com:443"]
    assert bench.reachable(result.policy, *web, "example.com:22") == web


def test_a_denied_domain_without_a_port_is_denied_on_every_port(bench):
    network = {"allowedDomains": ["*.example.com:22"], "deniedDomains": ["a.example.com"]}
    policy = bench.srt(network=network).policy
    assert bench.reachable(policy, "a.example.com:22", "b.example.com:22") == ["b.example.com:22"]


@pytest.mark.parametrize("folder", ["~", "."])
def test_a_deny_of_the_workspace_is_a_loss_since_its_names_still_show(bench, folder):
    result = files(bench, denyRead=[folder])
    assert result.losses.startswith(f'filesystem.denyRead "{folder}": the workspace is within it')
    assert bench.levels(result.policy, "README") == ["deny"]


def test_a_deny_of_cercos_own_code_says_that_it_stays_readable(bench):
    assert "stay readable" in files(bench, denyRead=[PACKAGE_FOLDER]).notes
    assert "stay readable" not in files(bench, denyRead=["../other"]).notes


@pytest.mark.parametrize(
    "network",
    [
        {"allowedDomains": ["*", "*.com", "192.0.2.0/24", "https://me:word@example.com"]},
        {"deniedDomains": ["https://example.com/admin"]},
        {"httpProxyPort": 3128},
        {"parentProxy": {"https": "http://me:word@proxy.test"}},
        {"mitmProxy": {"socketPath": "/run/proxy.sock", "domains": ["example.com"]}},
    ],
)
def test_a_network_rule_that_cannot_be_kept_leaves_less_access(bench, network):
    result = bench.srt(network={"allowedDomains": ["example.com:443"], **network})
    assert result.losses.startswith(f"network.{next(iter(network))}")
    assert not bench.reachable(result.policy, "example.com", "192.0.2.1")
    assert "me:word" not in result.text


def test_sockets_that_srt_ignores_on_linux_are_not_opened(bench):
    result = bench.srt(network={"allowUnixSockets": ["/run/example.sock"]})
    assert "network.allowUnixSockets" in result.notes
    assert (result.losses, result["network.sockets"]) == ("", None)


def test_glob_under_deny_write_is_read_only_and_a_literal_path_is_no_glob(bench):
    for name in (".env.example", "app/[id]/page", "app/i/page"):
        bench.write(name)
    frozen = [".env.*", "~/elsewhere/*.txt", {"path": "app/[id]", "literal": True}]
    result = files(bench, allowWrite=["."], denyWrite=frozen)
    levels = bench.levels(result.policy, ".env.example", "app/[id]/page", "app/i/page")
    assert (levels, result.losses) == (["read", "read", "write"], "")


def test_rules_on_requests_never_allow_more_than_in_srt(bench):
    network = {
        "allowedDomains": ["*.example.org"],
        "allowWrite": ["a.example.com/**", "b.example.com/api/**"],
        "allowRead": ["c.example.com"],
        "denyWrite": [{"path": ["d.example.org/admin"], "reason": "no"}],
        "askRead": ["e.example.org"],
    }
    result = bench.srt(network=network)
    hosts = [f"{name}.example.{'com' if name < 'd' else 'org'}:443" for name in "abcdef"]
    assert bench.reachable(result.policy, *hosts) == [hosts[0], hosts[-1]]
    assert len(result.losses.splitlines()) == 4


def with_secret(bench, **entry):
    network = {"allowedDomains": ["*.example.com:443", "example.org:443"], "tlsTerminate": {}}
    return bench.srt(network=network, credentials={"envVars": [{"name": "TOKEN", **entry}]})


def test_a_masked_variable_becomes_a_credential_for_its_hosts(bench):
    result = with_secret(bench, mode="mask", injectHosts=["api.example.com"])
    assert result.policy.to_dict()["credentials"] == [
        {"env": "TOKEN", "host": "api.example.com:443"}
    ]
    assert not result.losses


@pytest.mark.parametrize(
    "entry",
    [
        {"mode": "deny"},
        {"mode": "mask"},
        {"mode": "mask", "injectHosts": ["*.example.com"]},
        {"mode": "mask", "injectHosts": ["other.test"]},
        {"mode": "mask", "injectHosts": ["example.org"], "extract": "(.*)"},
    ],
)
def test_any_other_protected_variable_is_empty_inside(bench, entry):
    bench.env |= {"TOKEN": bench.canary, "OTHER": "passed"}
    result = with_secret(bench, **entry)
    perimeter = bench.load(result.policy)
    assert (perimeter.env["TOKEN"], perimeter.env["OTHER"]) == ("", "passed")
    assert not perimeter.network.credentials
    assert bool(result.losses) == (entry["mode"] == "mask")


def test_a_masked_file_is_hidden_whatever_else_grants_it(bench):
    entries = [{"path": "token", "mode": "mask"}, {"path": "key", "mode": "deny"}]
    result = bench.srt(filesystem={"allowRead": ["token"]}, credentials={"files": entries})
    assert bench.levels(result.policy, "token", "key") == ["deny", "deny"]
    assert result.losses.startswith('credentials.files[0] "token"')
