"""Importing MXC's configurations."""

import pytest

from cerco import PolicyError


def tcp(port, last=None):
    return {"protocol": "tcp", "port": port, "endPort": last}


def egress(bench, **rules):
    return bench.mxc(network={"egress": rules})


def test_nothing_is_readable_that_is_not_granted(bench):
    result = bench.mxc()
    paths = ("README", "../other/notes.txt", "/opt/x", "/usr/local/x", "/sys/x", "/usr/bin/env")
    assert bench.levels(result.policy, *paths) == [*["deny"] * 5, "read"]
    assert not result.losses
    assert "process.commandLine" in result.notes


@pytest.mark.parametrize(
    ("name", "level"), [("readwritePaths", "write"), ("readonlyPaths", "read")]
)
@pytest.mark.parametrize("folder", ["code", "code/project"])
def test_the_workspace_has_the_access_that_the_source_gives_it(bench, name, level, folder):
    result = bench.mxc(filesystem={name: [str(bench.home / folder)]})
    assert bench.levels(result.policy, "README") == [level]


def test_a_grant_in_the_workspace_does_not_open_the_rest_of_it(bench):
    for name in ("out/a", "src/lib/b", "src/c", "[id]/d"):
        bench.write(name)
    grants = {"readwritePaths": [f"{bench.ws}/out"], "readonlyPaths": [f"{bench.ws}/src/lib"]}
    policy = bench.mxc(filesystem=grants).policy
    assert bench.levels(policy, "out/a", "src/lib/b") == ["write", "read"]
    assert bench.levels(policy, "src/c", "README", "[id]/d") == ["deny"] * 3


def test_hiding_the_workspace_does_not_hide_what_its_links_lead_to(bench):
    (bench.ws / "link").symlink_to(bench.sibling)
    policy = bench.mxc(filesystem={"readonlyPaths": [str(bench.sibling)]}).policy
    assert bench.levels(policy, "README", "../other/notes.txt") == ["deny", "read"]


def test_a_worktrees_git_data_is_not_granted_with_it(bench):
    bench.make_repository()
    main, bench.ws = bench.ws, bench.home / "code/linked"
    bench.git("worktree", "add", "-q", str(bench.ws), cwd=main)
    policy = bench.mxc(filesystem={"readwritePaths": [str(bench.ws)]}).policy
    assert bench.levels(None, main / ".git/HEAD") == ["write"]
    assert bench.levels(policy, main / ".git/HEAD", "README") == ["deny", "write"]


def test_the_repository_around_the_workspace_is_not_granted_with_it(bench):
    bench.make_repository()
    top, bench.ws = bench.ws, bench.write("web/page").parent
    policy = bench.mxc(filesystem={"readwritePaths": [str(bench.ws)]}).policy
    bench.git("add", ".")
    paths = (top / "README", top / ".git/HEAD", "page")
    assert bench.levels(None, *paths) == ["read", "write", "write"]
    assert bench.levels(policy, *paths) == ["deny", "deny", "write"]


@pytest.mark.parametrize(("containment", "level"), [("bubblewrap", "write"), ("seatbelt", "deny")])
def test_a_grant_beneath_a_deny_follows_the_backend(bench, containment, level):
    lists = {"readwritePaths": [f"{bench.sibling}/out"], "deniedPaths": [str(bench.sibling)]}
    result = bench.mxc(containment=containment, filesystem=lists)
    assert bench.levels(result.policy, "../other/out/x") == [level]


def test_windows_paths_convert_on_any_host(bench):
    lists = {
        "readwritePaths": ["C:\\Work\\app\\", "c:\\work\\KEYS", "D:\\", "\\\\?\\E:\\long"],
        "readonlyPaths": ["\\\\files.test\\share\\docs"],
        "deniedPaths": ["C:\\Work\\keys"],
    }
    result = bench.convert(
        {"version": "0.6.0-alpha", "filesystem": lists}, workspace="/C:/work/app"
    )
    assert result["files.write"] == ["C:/Work/app", "E:/long"]
    assert result["files.read"] == ["//files.test/share/docs"]
    assert result["files.deny"] == ["C:/Work/keys"]
    assert result.losses.startswith('filesystem.readwritePaths "D:\\": MXC grants a drive')


@pytest.mark.parametrize("name", ["[id]", "{a,b}", "tab\there", "space ", "back\\slash", "what?"])
def test_a_denied_name_is_hidden_however_it_is_spelled(bench, name):
    bench.write(f"{name}/secret"), bench.write("i"), bench.write("a")
    lists = {"readwritePaths": [str(bench.ws)], "deniedPaths": [f"{bench.ws}/{name}"]}
    policy = bench.mxc(filesystem=lists).policy
    assert bench.levels(policy, f"{name}/secret", "i", "a") == ["deny", "write", "write"]


@pytest.mark.parametrize("path", ["out", ".", "$HOME", "/dev/sda", "/proc/1", "/a/*", "", "/a\0"])
def test_a_grant_with_no_equivalent_is_left_out(bench, path):
    result = bench.mxc(filesystem={"readwritePaths": [path]})
    assert result.losses.startswith("filesystem.readwritePaths")
    assert not result["files.write"]


def test_ranges_keep_their_ports_exceptions_and_denies(bench):
    peers = [{"cidr": "192.0.2.0/24", "except": ["192.0.2.128/26"]}, {"cidr": "2001:db8::/32"}]
    result = egress(
        bench,
        allow=[
            {"to": peers, "ports": [tcp(8000, 8002)]},
            {"to": [{"cidr": "192.0.2.130/32"}], "ports": [tcp(22)]},
        ],
        deny=[
            {"to": [{"cidr": "192.0.2.9/32"}]},
            {"ports": [tcp(8002, 9000)]},
            {"ports": [{"protocol": "udp"}]},
        ],
    )
    allowed = ["192.0.2.1:8000", "192.0.2.200:8001", "[2001:db8::1]:8000", "192.0.2.130:22"]
    refused = ["192.0.2.1:443", "192.0.2.130:8000", "192.0.2.9:8000", "192.0.2.1:8002"]
    assert bench.reachable(result.policy, *allowed, *refused) == allowed
    assert not result.losses


def test_the_widest_range_keeps_its_exception_and_a_denied_port(bench):
    peers = [{"cidr": "0.0.0.0/0", "except": ["192.0.2.8/29"]}]
    allow = [{"to": peers, "ports": [tcp(8001, 8002)]}]
    policy = egress(bench, allow=allow, deny=[{"ports": [{"port": 8002}]}]).policy
    hosts = ("127.0.0.1", "192.0.2.7", "192.0.2.9")
    targets = [f"{host}:{port}" for host in hosts for port in (8001, 8002)]
    assert bench.reachable(policy, *targets) == ["192.0.2.7:8001"]


@pytest.mark.parametrize("rule", [{}, {"to": [{"cidr": "0.0.0.0/0"}, {"cidr": "::/0"}]}])
def test_a_wide_range_does_not_open_the_hosts_loopback(bench, rule):
    policy = egress(bench, allow=[{**rule, "ports": [tcp(443)]}]).policy
    own = ["127.0.0.1", "localhost", "[::1]", "0.0.0.0", "[::]", "[::ffff:127.0.0.1]"]
    assert bench.reachable(policy, "192.0.2.1", *own) == ["192.0.2.1"]


def test_host_lists_are_kept_on_the_web_ports(bench):
    lists = {"allowedHosts": ["example.com", "192.0.2.0/24"], "blockedHosts": ["192.0.2.9"]}
    result = bench.mxc(network=lists)
    targets = ("example.com", "192.0.2.1:80", "192.0.2.9", "example.com:22", "a.example.com")
    assert bench.reachable(result.policy, *targets) == ["example.com", "192.0.2.1:80"]
    assert "narrowed from every port" in result.notes
    assert not result.losses


@pytest.mark.parametrize("ports", [{}, {"ports": [{"protocol": "tcp"}]}, {"ports": [{"port": 80}]}])
def test_a_range_without_a_port_or_a_protocol_is_narrowed_with_a_note(bench, ports):
    result = egress(bench, allow=[{"to": [{"cidr": "192.0.2.0/24"}], **ports}])
    assert bench.reachable(result.policy, "192.0.2.1:80", "192.0.2.1:22") == ["192.0.2.1:80"]
    assert "narrowed from every" in result.notes
    assert not result.losses


def test_a_rule_with_neither_hosts_nor_ports_is_a_loss(bench):
    assert egress(bench, allow=[{}]).losses.startswith("network.egress.allow[0]")


def test_a_denied_span_holds_for_ports_that_no_rule_opens_yet(bench):
    result = egress(bench, deny=[{"ports": [tcp(20, 22)]}])
    assert result["network.deny"] == ["*:20", "*:21", "*:22"]


@pytest.mark.parametrize(
    ("denied", "is_lost"), [("192.0.2.0/25", True), ("198.51.100.0/24", False)]
)
def test_a_denied_span_too_long_to_list_denies_every_port(bench, denied, is_lost):
    result = egress(
        bench,
        allow=[{"to": [{"cidr": "192.0.2.0/24"}], "ports": [tcp(443)]}],
        deny=[{"to": [{"cidr": denied}], "ports": [tcp(1024, 65535)]}],
    )
    assert result["network.deny"] == [denied]
    assert "denies every port" in (result.losses if is_lost else result.notes)
    assert bool(result.losses) == is_lost


@pytest.mark.parametrize(
    ("grants", "kept"),
    [
        ({"allowedHosts": ["example.org", "192.0.2.0/24"]}, ["example.org"]),
        ({"defaultPolicy": "allow"}, None),
    ],
)
def test_a_blocked_name_cannot_be_reached_by_its_address(bench, grants, kept):
    result = bench.mxc(network={"blockedHosts": ["example.com"], **grants})
    assert 'network.blockedHosts "example.com"' in result.losses
    assert (result["network.allow"], result["network.deny"]) == (kept, ["example.com"])


def test_a_blocked_name_beside_allowed_names_is_no_loss(bench):
    lists = {"allowedHosts": ["example.org"], "blockedHosts": ["example.com"]}
    assert not bench.mxc(network=lists).losses


@pytest.mark.parametrize(
    "sections",
    [
        {"network": {"defaultPolicy": "allow", "blockedHosts": ["not a host"]}},
        {"network": {"defaultPolicy": "allow", "proxy": {"localhost": 3128}}},
        {"network": {"defaultPolicy": "block", "egress": {"default": "allow"}}},
        {"network": {"allowedHosts": ["*", "*.example.com", "localhost"]}},
        {"network": {"egress": {"allow": [{"too": [{"cidr": "192.0.2.0/24"}]}]}}},
        {"network": {"egress": {"allow": [{"ports": [{"protocol": "udp", "port": 443}]}]}}},
        {"network": {"egress": {"allow": [{"ports": [tcp(1000, 9000)]}]}}},
        {"network": {"egress": {"default": "allow"}}, "seatbelt": {"profileOverride": "(deny)"}},
    ],
)
def test_what_cannot_be_kept_leaves_the_network_closed(bench, sections):
    result = bench.mxc(**sections)
    assert result.losses
    assert not result["network.allow"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("version", "2.0.0"),
        ("containment", "microvm"),
        ("network.defaultPolicy", "allow"),
        ("network.allowLocalNetwork", True),
        ("network.egress.default", "allow"),
        ("network.ingress.default", "allow"),
        ("network.ingress.hostLoopback", "allow"),
        ("runtimeConfig.networkProxy", "http://localhost:3128"),
        ("fallback.allowDaclMutation", False),
        ("ui.disable", False),
        ("ui.clipboard", "read"),
        ("ui.injection", True),
        ("appContainer.capabilities", ["registryRead"]),
        ("processContainer.capabilities", ["internetClient"]),
        ("processContainer.leastPrivilege", True),
        ("processContainer.captureDenials.mode", "allow"),
        ("processContainer.filesystem.enumeratePaths", ["C:\\tools"]),
        ("processContainer.ui.isolation", "atoms"),
        ("seatbelt.keychainAccess", True),
        ("seatbelt.nestedPty", False),
        ("macos_sandbox.extraMachLookups", ["com.example.service"]),
        ("experimental", {}),
    ],
)
def test_a_loss_is_listed_by_its_key(bench, key, value):
    for part in reversed(key.split(".")):
        value = {part: value}
    result = bench.mxc(**value)
    assert result.losses.startswith(key)
    assert f"# - {key}" in result.text


def test_values_that_ask_for_nothing_are_no_loss(bench):
    result = bench.mxc(
        ui={"disable": True, "clipboard": "none", "injection": False},
        network={"ingress": {"default": "deny"}, "allowLocalNetwork": False, "proxy": None},
        seatbelt={"nestedPty": True, "guiAccess": False, "extraMachLookups": []},
    )
    assert not result.losses


def test_environment_timeout_and_limits_are_kept(bench):
    mappings = [{"windowsPort": 3000, "containerPort": 3000}]
    result = bench.mxc(
        process={"env": ["A=b=c", "PATH=/bin", "EMPTY=", "secret-without-name"], "timeout": 1500},
        wslc={"cpuCount": 2, "memoryMb": 512, "gpu": True, "portMappings": mappings},
    )
    assert result["env.set"] == {"A": "b=c", "PATH": "/bin", "EMPTY": ""}
    limits = {"timeout": "1500ms", "cpu": "2", "memory": "512MiB", "devices": ["gpu"]}
    assert result.policy.to_dict()["process"] == limits
    assert result["network.publish"] == [3000]
    assert result.losses.startswith("process.env[3]")
    assert "secret-without-name" not in result.text


def test_the_whole_desktop_is_granted_only_where_mxc_grants_it(bench):
    ui = {"disable": False, "clipboard": "all", "injection": True}
    assert bench.mxc(containment="seatbelt", ui=ui)["ui.display"] == "host"
    assert not bench.mxc(containment="bubblewrap", ui=ui)["ui.display"]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"filesystem": {"deniedPaths": ["/a"] * 2001}}, "more than 2,000 paths"),
        ({"phase": "exec"}, 'Import the "provision" request'),
        ({"process": {"timeout": True}}, "process.timeout must be a whole number"),
        ({"filesystem": {"deniedPaths": "/a"}}, "filesystem.deniedPaths must be a list"),
        ({"network": {"defaultPolicy": "deny"}}, 'one of "allow", "block"'),
        ({"network": {"egress": {"allow": [{"to": []}]}}}, "allow[0].to is empty"),
        ({"network": {"egress": {"deny": [{"to": [{}]}]}}}, 'deny[0].to[0] needs "cidr"'),
        ({"network": {"egress": {"deny": [{"to": [{"cidr": "10/8"}]}]}}}, 'cidr has "10/8"'),
        ({"network": {"egress": {"allow": [{"ports": [tcp(9, 8)]}]}}}, "no higher than"),
        ({"network": {"egress": {"allow": [{"ports": [tcp(1, 64)]}] * 60}}}, "more than 10,000"),
    ],
)
def test_what_mxc_would_refuse_is_an_error(bench, sections, message):
    with pytest.raises(PolicyError) as refusal:
        bench.mxc(**sections)
    assert message in str(refusal.value)
