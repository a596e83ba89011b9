"""The administrator's ceiling, and the floor of permissive mode, with no sandbox."""

import os
from ipaddress import ip_address

import pytest

from cerco.cli.parser import Parser, add_policy_flags, flags_of
from cerco.core.host.disk import Disk
from cerco.core.policy.addresses import Endpoint
from cerco.core.policy.decide import Access, decide
from cerco.core.policy.loader import ceiling as ceiling_file
from cerco.core.policy.loader import sources
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.model import Policy
from cerco.core.policy.network import decide_address, decide_connect, parse_host_rule
from cerco.core.policy.settings import Settings, Source
from cerco.errors import PolicyError, TrustError


@pytest.fixture
def ceiling(lab, monkeypatch):
    """`ceiling(text)` writes one."""
    path = lab.root / "etc/ceiling.toml"
    monkeypatch.setattr(sources, "CEILING_FILE", str(path))
    monkeypatch.setattr(ceiling_file, "ADMINISTRATOR", os.getuid())

    def write(text):
        lab.write(path, text).chmod(0o644)
        path.parent.chmod(0o755)
        return path

    return write


def floor(lab, extra=(), **flags):
    source = Source("the command line", Settings(**flags))
    return load_perimeter(str(lab.ws), None, source, lab.user, Disk(), permissive=True, extra=extra)


def levels(lab, perimeter, *paths):
    def level(path):
        allowed = (op for op in ("write", "read") if lab.decide(perimeter, op, path).allowed)
        return next(allowed, "deny")

    return " ".join(map(level, paths))


def connect(perimeter, target):
    return decide(perimeter, Access("connect", target))


@pytest.mark.parametrize(("which", "mode"), [(".", 0o664), ("..", 0o777), (".", 0o1666)])
def test_ceiling_that_others_can_write_is_refused(lab, ceiling, which, mode):
    os.chmod(os.path.normpath(ceiling("version = 1") / which), mode)
    with pytest.raises(PolicyError, match=r"ceiling.*chmod go-w"):
        lab.load()


def test_ceiling_of_another_owner_is_refused(lab, ceiling, monkeypatch):
    path = ceiling("version = 1")
    monkeypatch.setattr(ceiling_file, "ADMINISTRATOR", 0)
    if os.getuid() == 0:
        os.chown(path, 12345, -1)
    with pytest.raises(PolicyError, match="not owned by root"):
        lab.load()


def test_link_is_judged_by_where_it_leads(lab, ceiling):
    path = ceiling("version = 1")
    real = path.rename(lab.sibling / "real.toml")
    path.symlink_to(real)
    lab.sibling.chmod(0o777)
    with pytest.raises(PolicyError, match="chmod go-w"):
        lab.load()
    lab.sibling.chmod(0o755)
    real.unlink()
    with pytest.raises(PolicyError, match=r"ceiling.*cannot be read"):
        lab.load()


@pytest.mark.parametrize(
    "text", ["", "[files", "[files]\nwrte = []", 'forbid = ["learn"]', "forbid = 1"]
)
def test_invalid_ceiling_stops_the_run(lab, ceiling, text):
    ceiling(text)
    with pytest.raises(PolicyError, match="ceiling is not valid"):
        lab.load()


def test_forbid_is_valid_only_in_the_ceiling(lab, ceiling):
    ceiling('forbid = ["permissive", "accept-weaker"]')
    assert lab.load().forbidden == ("permissive", "accept-weaker")
    with pytest.raises(PolicyError, match="forbid"):
        Policy(forbid=["permissive"])


def test_sections_that_it_does_not_name_are_not_limited(lab, ceiling):
    ceiling('[process]\ntimeout = "1m"')
    perimeter = lab.load(write=["~/.ssh"], allow_hosts=["example.com"], env_set={"A": "1"})
    assert levels(lab, perimeter, "~/.ssh/key") == "write"
    assert connect(perimeter, "example.com").allowed
    assert (perimeter.env["A"], perimeter.timeout, perimeter.warnings) == ("1", 60, ())
    assert [lab.load(timeout=each).timeout for each in (5, 500)] == [5, 60]


def test_ceiling_itself_stays_read_only(lab, ceiling):
    path = ceiling("version = 1")
    assert lab.access(path, write=[str(lab.root)]) == "read"


def test_writes_are_the_intersection(lab, ceiling):
    path = ceiling('[files]\nwrite = [".", "~/code/other/out", "~/unasked"]')
    perimeter = lab.load(read=["/"], write=["~/code/other"])
    assert levels(lab, perimeter, "a", "../other/out/a", "../other/a", "~/unasked") == (
        "write write read read"
    )
    (warning,) = perimeter.warnings
    assert "~/code/other" in warning and str(path) in warning
    for target in ("../other/a", "~/elsewhere"):
        refusal = lab.decide(perimeter, "write", target)
        assert (refusal.rule, refusal.suggestion) == ("ceiling", None)
        assert str(path) in refusal.reason
    assert lab.decide(perimeter, "write", "~/unasked").suggestion == "--write ~/unasked"


@pytest.mark.parametrize("rules", ["write = []", 'read = ["~/code"]\nwrite = ["."]'])
def test_workspace_is_read_only_where_the_ceiling_says(lab, ceiling, rules):
    ceiling(f"[files]\n{rules}")
    perimeter = lab.load()
    assert (levels(lab, perimeter, "README"), len(perimeter.warnings)) == ("read", 1)


def test_deny_holds_over_a_deeper_grant_and_limits_nothing_else(lab, ceiling):
    ceiling('[files]\ndeny = ["~/code/other", "**/*.pem"]')
    lab.write("key.pem")
    perimeter = lab.load(write=["../other/notes.txt", "key.pem", "~/out", "/tmp/out"])
    assert levels(lab, perimeter, "../other/notes.txt", "key.pem", "~/out", "/tmp/out") == (
        "deny deny write write"
    )
    assert lab.decide(perimeter, "read", "new.pem").rule == "ceiling"
    assert len(perimeter.warnings) == 2


def test_workspace_in_a_denied_folder_is_refused(lab, ceiling):
    ceiling('[files]\nwrite = ["."]\ndeny = ["~/code"]')
    with pytest.raises(PolicyError, match=r"cannot be a workspace.*ceiling"):
        lab.load()


def test_protection_is_lifted_only_if_the_ceiling_grants_it(lab, ceiling):
    ceiling('[files]\nread = ["~/.aws"]')
    perimeter = lab.load(read=["~/.ssh"], write=["~/.aws", ".mcp.json", "/tmp"])
    assert levels(lab, perimeter, "~/.ssh/a", "~/.aws/a", ".mcp.json", "/tmp/a") == (
        "deny read read deny"
    )
    assert lab.decide(lab.load(), "read", "~/.ssh/a").suggestion is None
    assert lab.access("~/.aws/a") == "deny"


def test_strict_ceiling_hides_the_rest_whatever_variables_say(lab, ceiling):
    ceiling('extends = ["strict", "python"]')
    lab.env["VIRTUAL_ENV"] = str(lab.sibling)
    assert levels(lab, lab.load(), "a", "/usr/bin/env", "../other/notes.txt") == "write read deny"


def test_link_cannot_aim_a_grant(lab, ceiling):
    ceiling('[files]\nwrite = [".", "out"]')
    (lab.ws / "out").symlink_to(lab.sibling)
    assert lab.access(lab.sibling, write=[str(lab.sibling)]) == "read"


def test_hosts_are_the_intersection(lab, ceiling):
    path = ceiling('[network]\nallow = ["*.example.com"]\ndeny = ["admin.example.com"]')
    perimeter = lab.load(allow_hosts=["api.example.com", "other.test"], publish=[3000])
    assert connect(perimeter, "api.example.com").allowed
    assert connect(perimeter, "www.example.com").suggestion
    assert (perimeter.network.publish, len(perimeter.warnings)) == ((), 2)
    widened = perimeter.network._replace(allow=(parse_host_rule("*"),))
    for host in ("other.test", "admin.example.com"):
        refusal = decide_connect(widened, Endpoint(host, 443))
        assert (refusal.allowed, refusal.rule, refusal.suggestion) == (False, "ceiling", None)
        assert str(path) in refusal.reason


def test_network_ceiling_is_known_without_a_network(lab, ceiling):
    ceiling("[network]")
    perimeter = lab.load()
    assert perimeter.network is None and perimeter.network_ceiling is not None
    assert connect(perimeter, "example.com").rule == "ceiling"


@pytest.mark.parametrize("address", ["127.0.0.1", "198.51.100.7"])
def test_hosts_entry_cannot_aim_an_allowed_name(lab, ceiling, address):
    flags = {"allow_hosts": ["db.test"], "hosts": {"db.test": address}}
    ceiling('[network]\nallow = ["db.test"]')
    network = lab.load(**flags).network
    assert decide_connect(network, Endpoint("db.test", 443)).rule == "ceiling"
    assert decide_address(network, Endpoint("db.test", 443), ip_address(address)).rule == "ceiling"
    ceiling(f'[network]\nallow = ["db.test"]\nhosts = {{ "db.test" = "{address}" }}')
    assert connect(lab.load(**flags), "db.test").allowed


def test_sockets_are_the_intersection(lab, ceiling):
    ceiling('[files]\nwrite = ["."]\n[network]\nsockets = ["/run/a.sock"]')
    perimeter = lab.load(sockets=["/run/a.sock", "/run/b.sock"])
    assert [rule.path for rule in perimeter.sockets] == ["/run/a.sock"]
    assert connect(perimeter, "/run/b.sock").rule == "ceiling"


def test_credentials_are_narrowed_and_a_cut_one_stays_outside(lab, ceiling):
    ceiling('[[credentials]]\nenv = "A"\nhost = "example.com"\nallow = ["GET /a/**"]')
    lab.env["B"] = lab.canary
    wanted = [{"env": "A", "host": "example.com"}, {"env": "B", "host": "other.test"}]
    perimeter = lab.load(Policy(credentials=wanted, env={"pass": ["B"]}))
    (kept,) = perimeter.network.credentials
    assert (kept.env, [*map(str, kept.requests)]) == ("A", ["GET /a/**"])
    assert "B" not in perimeter.env


def test_variables_are_the_intersection(lab, ceiling):
    ceiling('[env]\npass = ["CI_*"]\nset = { MODE = "test", LEVEL = "1" }')
    lab.env |= {"CI_JOB": "1", "TOKEN": lab.canary}
    perimeter = lab.load(env_pass=["CI_JOB", "TOKEN"], env_set={"MODE": "test", "LEVEL": "2"})
    assert set(perimeter.env) - {"PATH", "HOME", "LANG"} == {"CI_JOB", "MODE"}
    assert len(perimeter.warnings) == 2


def test_floor_drops_a_persons_limits_and_keeps_the_protections(lab):
    lab.write("key.pem")
    perimeter = floor(lab, extends=["strict"], read=["README"], deny=["../other", "*.pem"])
    assert levels(lab, perimeter, "README", "../other/a", "key.pem") == "write write write"
    assert levels(lab, perimeter, "~/.ssh/a", lab.state, "/run/a", "/tmp/a") == (
        "deny deny deny deny"
    )
    assert levels(lab, perimeter, ".mcp.json", "cerco.toml", "/sys/a", "/usr/bin/bwrap") == (
        "read read read read"
    )


def test_floor_lifts_a_store_only_as_far_as_the_policy_does(lab):
    perimeter = floor(lab, read=["~/.ssh"], deny=["~/.ssh/key"])
    assert levels(lab, perimeter, "~/.ssh/config", "~/.ssh/key") == "read deny"


def test_floor_needs_trust_as_usual(lab):
    lab.write("cerco.toml", '[files]\nread = ["~/.ssh"]')
    with pytest.raises(TrustError):
        floor(lab)


def test_ceiling_caps_the_floor_and_extra_sources(lab, ceiling):
    extra = [Source("an approval", Settings(read=["~/.ssh"]))]
    assert levels(lab, floor(lab, extra), "~/.ssh/a") == "read"
    ceiling('[files]\nwrite = ["~/code"]')
    assert levels(lab, floor(lab, extra), "../other/a", "~/a", "~/.ssh/a") == "write read deny"


def test_flags_stay_under_the_ceiling(lab, ceiling):
    ceiling('network.publish = [3000]\nenv.pass = ["CI"]')
    lab.user.environ.update(CI="1", TOKEN="a", ANTHROPIC_API_KEY="b")
    add_policy_flags(parser := Parser())
    words = "--publish 3000,4000 --env CI --env TOKEN --env A=b --preset claude-code"
    perimeter = load_perimeter(
        str(lab.ws), None, flags_of(parser.parse_args(words.split())), lab.user, Disk()
    )
    network = perimeter.network
    assert (network.publish, network.allow, network.credentials) == ((3000,), (), ())
    assert {"CI", "TOKEN", "A"} & perimeter.env.keys() == {"CI"}


def test_a_plain_key_is_refused_if_the_ceiling_has_its_section_and_not_its_value(lab, ceiling):
    ceiling("[ui]")
    assert floor(lab, plain={"process.example": 0}).plain == {"process.example": 0}
    ceiling("[process]\nprocesses = 99")
    with pytest.raises(PolicyError, match="allows no value for it"):
        floor(lab, plain={"process.example": 0})


def test_relative_deny_holds_in_the_rest_of_the_repository(lab, ceiling, monkeypatch):
    lab.make_repository()
    secret = lab.write(".env")
    lab.ws = lab.write("src/main.py").parent
    monkeypatch.chdir(lab.ws)
    assert levels(lab, lab.load(), secret) == "read"
    ceiling('[files]\ndeny = [".env"]')
    assert levels(lab, lab.load(), secret, "../README") == "deny read"
