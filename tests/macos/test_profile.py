"""The profile says what `decide` says."""

import json
import os
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cerco
from cerco.backends.macos import patterns, seatbelt
from cerco.backends.macos.profile import ProfileParameters
from cerco.core import coverage
from cerco.core.backend import Overlay
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import ancestors
from cerco.core.policy import globs
from cerco.core.policy.decide import Access, decide
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.model import source_of
from desk import Account, Desk
from macos.evaluator import Profile

IOC_IN = 0x80000000
SCRATCH = "/private/tmp/cerco-0"
HOSTILE = 'x") (allow default) ("\\\n{}=é'
FOLDERS = [
    f"{top}/{rest}".rstrip("/")
    for top in (".", "../other")
    for rest in ("", "a", "a/b", "a/b/c", "ab", "d (é)+")
]
FOLDERS += ["../../.ssh", "../../.ssh/sub", "../../.config", "../../.config/gh", "./.vscode"]
FILES = [f"{folder}/{name}" for folder in FOLDERS for name in ("x.txt", "y.pem", "tasks.json")]
FIXED = [".git/config", ".git/hooks/x", ".git/index", ".mcp.json", "cerco.toml", "../../.cache/x"]
FIXED += ["../../.local/state/cerco/trust/x", "/usr/bin/env", "/etc/shadow", "/tmp/x", "/run/x"]
FIXED += ["/dev/null", "/dev/tty", "/dev/disk0", "/dev/ttys001"]
GLOBS = ["**/*.pem", "a/**", "*/b", "../other/**/x.*", "../other/*/*.pem", "**/c/*", "a?/[xy].*"]
OPERATIONS = {
    "read": ("file-read-data", "file-read-xattr"),
    "write": ("file-write-data", "file-write-mode"),
}
seeded = settings(
    max_examples=int(os.environ.get("CERCO_TEST_EXAMPLES", 25)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def ioctl_number(direction, group, number, size):
    """As sys/ioccom.h builds them."""
    return direction | size << 16 | ord(group) << 8 | number


def scratch_desk():
    return Desk(Account(os.getuid(), os.getgid(), "", ""))


@pytest.fixture
def d():
    with scratch_desk() as desk:
        yield desk


def plan_for(desk, **policy):
    disk, source = Disk(), source_of(cerco.Policy(**policy))
    perimeter = load_perimeter(str(desk.ws), source, None, Host.current(desk.env), disk)
    return seatbelt.compile_plan(perimeter, disk)


def profile_of(plan, **places):
    shared = f"{plan.perimeter.state_folder}/runs/1/shared"
    return Profile(plan.command_prefix(ProfileParameters(SCRATCH, shared, **places), "cerco.0"))


paths = st.lists(st.sampled_from(FOLDERS) | st.sampled_from(FILES), max_size=3)
denied = st.lists(st.sampled_from(FOLDERS[1:] + FILES) | st.sampled_from(GLOBS), max_size=3)


@pytest.mark.lengthy
@seeded
@given(
    tree=st.sets(st.sampled_from(FILES), max_size=12),
    extends=st.sampled_from([[], [], ["strict"]]),
    files=st.fixed_dictionaries({"write": paths, "read": paths, "deny": denied}),
)
def test_file_rules_agree_with_decide_and_no_rename_defeats_them(tree, extends, files):
    with scratch_desk() as desk:
        for path in (*tree, ".git/config"):
            desk.write(path, "")
        plan = plan_for(desk, extends=extends, files=files)
    profile, perimeter = profile_of(plan), plan.perimeter
    guarded = {
        folder
        for rule in perimeter.rules
        if rule.level != "write"
        for folder in ancestors(rule.path)
    }
    for written in (*FOLDERS, *FILES, *FIXED):
        path = os.path.normpath(desk.ws / written)
        may = {op: decide(perimeter, Access(op, path, on_host=True)).allowed for op in OPERATIONS}
        if perimeter.rules.governing(path).name == "cache":
            may["write"] = False  # the private one is elsewhere
        for access, operations in OPERATIONS.items():
            for operation in operations:
                assert profile.allows(operation, path) == may[access], (operation, path)
        if path.startswith("/dev/"):
            continue
        assert profile.allows("process-exec", path) == may["read"], path
        assert profile.allows("file-link", path) == may["write"], path
        is_root = not perimeter.rules.is_writable(os.path.dirname(path))
        is_free = may["write"] and path not in guarded and not is_root
        for operation in ("file-write-create", "file-write-unlink"):
            assert profile.allows(operation, path) == is_free, (operation, path)


names = st.text("abB.-]![^\\+($é\n", min_size=1, max_size=3).filter(lambda name: name.strip("."))
pieces = st.sampled_from(
    [*"ab.*?+($\\[]", "[ab]", "[!a]", "[a-c]", "[]a]", "[!]]", "[c-a]", "[.-]"]
)
parts = st.just("**") | st.lists(pieces, min_size=1, max_size=3).map("".join)


@settings(seeded, max_examples=8 * seeded.max_examples)
@given(
    pattern=st.lists(parts, min_size=1, max_size=3),
    paths=st.lists(st.lists(names, max_size=3), min_size=8, max_size=8),
)
def test_expression_matches_all_that_its_glob_covers(pattern, paths):
    glob = globs.Glob("/w (1)", tuple(pattern), "", "")
    expression = re.compile(patterns.expression(glob).replace("|$)", r"|\Z)"))
    for path in ("/".join([glob.base, *each]) for each in (*paths, pattern)):
        if glob.covers(path):
            assert expression.search(path), path
        elif path.islower() and not re.search(
            r"\[\]|\[!\]|-|\[\[|\[.*[*?+($\\[]", "/".join(pattern)
        ):
            assert not expression.search(path), path
        assert not expression.search(path.replace("/w (1)", "/w (1)x", 1))


def test_glob_holds_for_later_files_in_any_case(d):
    profile = profile_of(plan_for(d, files={"deny": ["**/*.pem"]}))
    assert not profile.allows("file-read-data", f"{d.ws}/new/KEY.Pem")
    assert profile.allows("file-read-data", f"{d.ws}/new/key.pemx")


def test_no_path_is_part_of_the_profiles_text(d):
    key = d.write(d.sibling / "plain/x.pem")
    files = {"read": ["../other"], "deny": ["../other/*/*.pem"]}
    plain = profile_of(plan_for(d, files=files))
    key.parent.rename(d.sibling / HOSTILE)
    hostile = profile_of(plan_for(d, files=files))
    assert hostile.text == plain.text
    assert str(d.root) not in plain.text
    assert f"{d.sibling}/{HOSTILE}/x.pem" in hostile.parameters.values()


def test_no_repository_or_start_up_folder_can_be_made_unless_granted(d):
    plan = plan_for(d)
    for name in (".git", "HEAD", ".vscode", ".mcp.json"):
        assert not profile_of(plan).allows("file-write-create", f"{d.ws}/{name}")
    assert "make it on the host" in plan.coverage["files.grants"].gap
    assert "`git init` fails" in plan.coverage["files.grants"].gap
    granted = plan_for(d, files={"write": [".git"]})
    assert profile_of(granted).allows("file-write-create", f"{d.ws}/.git")
    d.git("init", "-q", d.ws)
    assert "`git init`" not in plan_for(d).coverage["files.grants"].gap


def test_everyday_tools_get_what_they_ask_of_the_system(d):
    profile = profile_of(plan_for(d))
    for operation, target in (
        ("sysctl-read", "kern.sysv.semmns"),
        ("sysctl-read", "net.routetable.0.0.3.0"),
        ("mach-lookup", "com.apple.FSEvents"),
        ("mach-lookup", "com.apple.SystemConfiguration.configd"),
    ):
        assert profile.allows(operation, target), target
    assert not profile.allows("sysctl-write", "kern.sysv.semmns")


def test_only_the_browser_preset_opens_chromiums_port_and_no_other_name(d):
    usual, browser = profile_of(plan_for(d)), profile_of(plan_for(d, extends=["browser"]))
    port = "org.chromium.Chromium.MachPortRendezvousServer.4711"
    for operation, target in (
        ("mach-register", port),
        ("mach-lookup", port),
        ("mach-register", "com.google.chrome.for.testing.MachPortRendezvousServer.1"),
        ("iokit-open", "RootDomainUserClient"),
    ):
        assert browser.allows(operation, target) and not usual.allows(operation, target)
    for name in (f"{port}.x", f"x.{port}", "com.apple.pasteboard.1"):
        assert not browser.allows("mach-register", name) and not browser.allows("mach-lookup", name)
    assert not browser.allows("iokit-open", "IOHIDParamUserClient")


def test_files_can_be_cloned_but_no_folder_can(d):
    profile = profile_of(plan_for(d))
    for place in (d.ws, SCRATCH):
        assert profile.allows("file-clone", f"{place}/file")
        assert not profile.allows("file-clone", f"{place}/folder/")


def test_ioctls_go_by_number_and_a_descriptor_can_be_made_non_blocking(d):
    profile = profile_of(plan_for(d))
    assert all(map(str.isdecimal, re.findall(r"ioctl-command ([^)]*)", profile.text)))
    for number in (126, 125):  # FIONBIO, FIOASYNC
        assert profile.allows("file-ioctl", str(ioctl_number(IOC_IN, "f", number, 4)))
    assert profile.allows("file-write-data", "/dev/fd/1")


def test_namesake_of_a_grant_in_another_case_must_be_accepted(d):
    d.write("inner/file")
    d.write("INNER/file")
    assert plan_for(d, files={"write": ["inner"]}).coverage["files.write"] == coverage.ENFORCED
    (namesake := d.ws.with_name(d.ws.name.upper())).mkdir()
    found = plan_for(d).coverage
    assert coverage.refused(found, ()) == ["files.write"]
    assert str(namesake) in found["files.write"].gap


def test_link_to_a_protected_file_cannot_be_replaced(d):
    (d.ws / ".mcp.json").symlink_to(d.write("env/settings"))
    profile = profile_of(plan_for(d))
    for name in (".mcp.json", "env", "env/settings"):
        assert not profile.allows("file-write-unlink", f"{d.ws}/{name}")
    assert profile.allows("file-write-unlink", f"{d.ws}/README")


def test_own_places_are_open_and_the_state_around_them_is_not(d):
    plan = plan_for(d)
    profile, shared = profile_of(plan, terminal="/dev/ttys004"), f"{d.state}/runs/1/shared"
    cache, home = plan.perimeter.private_cache, plan.perimeter.private_home(has_mounts=False)
    for path, may_read, may_write in (
        (f"{SCRATCH}/x", True, True),
        (f"{cache}/x", True, True),
        (f"{home}/.config/x", True, True),
        (f"{plan.perimeter.kept_folder}/record.json", False, False),
        (f"{d.home}/x", False, False),
        (f"{d.sibling}/notes.txt", False, False),
        ("/private/var/db/dyld/x", True, False),
        (f"{shared}/requests", True, True),
        (f"{shared}/reply-1", True, False),
        (f"{d.state}/runs/2/shared/requests", False, False),
        (f"{d.state}/proofs/seatbelt.json", False, False),
        (f"{cache}-other/x", False, False),
        ("/dev/ttys004", True, True),
        ("/dev/ttys005", False, False),
    ):
        assert profile.allows("file-read-data", path) == may_read, path
        assert profile.allows("file-write-data", path) == may_write, path
    for path in (SCRATCH, cache, home, f"{shared}/requests"):
        assert not profile.allows("file-write-unlink", path)


hosts = st.sampled_from(["localhost:81", "127.0.0.1:82", "localhost", "a.test:83", "*:84", "*"])


@seeded
@given(allow=st.lists(hosts, min_size=1, max_size=3), deny=st.lists(hosts, max_size=1))
def test_only_the_proxy_and_allowed_local_ports_can_be_reached(allow, deny):
    with scratch_desk() as desk:
        plan = plan_for(desk, network={"allow": allow, "deny": deny})
    profile = profile_of(plan, proxy_port=5000)
    assert profile.allows("network-outbound", "tcp localhost:5000")
    assert plan.coverage["network"] == coverage.ENFORCED
    for port in (80, 81, 82, 83, 84, 443):
        targets = (f"127.0.0.1:{port}", f"[::1]:{port}")
        may = any(decide(plan.perimeter, Access("connect", each)).allowed for each in targets)
        assert profile.allows("network-outbound", f"tcp localhost:{port}") == may
        assert not profile.allows("network-outbound", f"tcp a.test:{port}")
        assert not profile.allows("network-bind", f"tcp localhost:{port}")
    assert not profile.allows("network-outbound", "udp localhost:5000")


def test_default_policy_leaves_no_way_out(d):
    profile = profile_of(plan_for(d), marks=["cerco.0.1"])
    for operation, target in (
        ("network-outbound", "/private/var/run/mDNSResponder"),
        ("network-outbound", f"{d.ws}/socket"),
        ("mach-lookup", "com.apple.trustd.agent"),
        ("mach-lookup", "com.apple.SecurityServer"),
        ("mach-lookup", "com.apple.pasteboard.1"),
        ("mach-lookup", "com.apple.windowserver.active"),
        ("mach-lookup", "cerco.0.1.not"),
        ("sysctl-read", "kern.procargs2"),
        ("process-info-pidinfo", "others"),
        ("signal", "others"),
        ("system-fcntl", "80"),
        ("file-ioctl", str(ioctl_number(IOC_IN, "t", 114, 1))),  # TIOCSTI
        ("mach-lookup", "xpc com.example.helper"),
        ("file-write-mode", "/dev/fd/3"),
        ("appleevent-send", ""),
        ("lsopen", ""),
    ):
        assert not profile.allows(operation, target), (operation, target)
    assert profile.allows("mach-lookup", "cerco.0.1")
    assert profile.allows("signal", "same-sandbox")
    assert profile.allows("network-outbound", f"{SCRATCH}/socket")


@pytest.mark.parametrize(
    ("policy", "rule", "opened"),
    [
        (
            {"network": {"services": ["trustd"]}},
            "network",
            ("mach-lookup", "com.apple.trustd.agent"),
        ),
        ({"network": {"publish": [3000]}}, "network", ("network-inbound", "tcp localhost:3000")),
        ({"process": {"cpu": 1}}, "process.cpu", None),
        ({"ui": {"display": "private"}}, "ui.display", None),
        ({"extends": ["git-config"]}, "protected", None),
    ],
)
def test_what_it_cannot_hold_must_be_accepted(d, policy, rule, opened):
    assert coverage.refused(plan_for(d).coverage, ()) == []
    plan = plan_for(d, **policy)
    assert coverage.refused(plan.coverage, ()) == [rule]
    assert opened is None or profile_of(plan).allows(*opened)


def test_every_rule_that_is_set_has_a_row(d):
    tool = d.write("tool")
    limits = {"memory": "1GiB", "processes": 9, "cpu": 1, "file_size": "1MiB", "tmp_size": "1MiB"}
    limits["disk_reserve"] = "2GiB"
    plan = plan_for(d, process={**limits, "deny_exec": [str(tool)], "devices": ["/dev/zero"]})
    only_as_gaps = ("network.dns", "files.shared", "stores", "ui.screen", "virtualization")
    assert list(plan.coverage) == [name for name in coverage.RULES if name not in only_as_gaps]
    assert not profile_of(plan).allows("process-exec", str(tool))
    assert profile_of(plan_for(d)).allows("process-exec", str(tool))


def test_review_and_the_data_volumes_own_name_are_refused(d):
    with pytest.raises(cerco.BackendError, match="--review"):
        seatbelt.compile_plan(plan_for(d).perimeter, Disk(), Overlay("/upper", "/work"))
    with pytest.raises(cerco.BackendError, match="never match"):
        plan_for(d, files={"deny": ["/System/Volumes/Data/Users/ana/notes"]})


def test_trustd_is_a_grant_with_a_checked_name(desk):
    desk.write("cerco.toml", 'version = 1\n[network]\nservices = ["trustd"]\n')
    assert 'grants network.services "trustd"' in desk.cerco("run", "--", "true").stderr
    with pytest.raises(cerco.PolicyError, match='Did you mean "trustd"'):
        cerco.Policy(network={"services": ["trust"]})


def test_plan_is_shown_here_but_nothing_runs(desk):
    shown = json.loads(desk.cerco("policy", "show", "--backend", "seatbelt", "--json").stdout)
    assert {"action": "deny default", "target": "(anything)"} in shown["plan"]
    assert any(row["target"] == f"(subpath {desk.ws})" for row in shown["plan"])
    result = desk.cerco("run", "--backend", "seatbelt", "--", "touch", "ran")
    assert (result.returncode, (desk.ws / "ran").exists()) == (125, False)
    assert "only on macOS" in result.stderr
