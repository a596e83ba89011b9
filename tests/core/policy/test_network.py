"""Network rules on the pure decision functions. Nothing here connects or looks a name up."""

import json
import socket
from ipaddress import IPv4Address, ip_address

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cerco import Policy, PolicyError, TrustError
from cerco.core.policy.addresses import class_of, parse_endpoint, parse_host
from cerco.core.policy.decide import Access, decide
from cerco.core.policy.loader.network import written_network
from cerco.core.policy.model import source_of
from cerco.core.policy.network import Network, decide_address, decide_connect, parse_host_rule
from cerco.interchange.schema import json_schema

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
PUBLIC = "1.2.3.4"
CREDENTIAL = '[[credentials]]\nenv = "EXAMPLE_TOKEN"\nhost = "api.example.com"\n'


def rules(**network):
    return written_network([source_of(Policy(network=network))])


def connect(target, **network):
    return decide_connect(rules(**network), parse_endpoint(target, 443))


def leads_to(address, **network):
    endpoint = parse_endpoint("api.example.com", 443)
    return decide_address(rules(**network), endpoint, ip_address(address))


@pytest.mark.parametrize(
    ("rule", "allowed", "denied"),
    [
        (
            "example.com",
            "example.com:80 example.com:443",
            "example.com:22 a.example.com example.com.test",
        ),
        ("example.com:22", "example.com:22", "example.com:443"),
        ("example.com/", "example.com", "example.org"),
        ("*.example.com", "a.example.com a.b.example.com", "example.com badexample.com"),
        ("*.example.com:8443", "a.example.com:8443", "a.example.com"),
        ("EXAMPLE.com.", "example.com Example.COM.", "example.org"),
        ("*.bücher.test", "a.xn--bcher-kva.test a.BÜCHER.test", "a.bucher.test"),
        ("faß.test", "xn--fa-hia.test", "fass.test"),
        ("10.0.0.5:5432", "10.0.0.5:5432 10.5:5432 [::ffff:a00:5]:5432", "10.0.0.6:5432 10.0.0.5"),
        ("10.1.0.0/16", "10.1.255.1:80", "10.2.0.1 10.1.0.1:22 example.com"),
        ("10.1.0.0/16:22", "10.1.0.1:22", "10.1.0.1"),
        ("::ffff:10.1.0.0/112", "10.1.2.3", "10.2.0.1"),
        ("2001:db8::1", "[2001:DB8:0::1]:80", "[2001:db8::2]"),
        ("[2001:db8::1]:22", "[2001:db8::1]:22", "[2001:db8::1]"),
        ("[fd12::]/16:22", "[fd12::9]:22", "[fd13::9]:22 10.0.0.1:22"),
        ("localhost:5432", "localhost:5432 127.1:5432 [::1]:5432", "localhost:5433 127.0.0.2:5432"),
        ("127.0.0.1:5432", "localhost:5432", "[::1]:5432"),
        ("*", f"example.com {PUBLIC}", "example.com:22 localhost a.localhost 10.0.0.1 [::1] 0"),
        ("*:22", "example.com:22", "example.com 127.0.0.1:22"),
    ],
)
def test_a_rule_allows_what_it_names_and_no_more(rule, allowed, denied):
    targets = [*allowed.split(), *denied.split()]
    assert [each for each in targets if connect(each, allow=[rule]).allowed] == allowed.split()


@pytest.mark.parametrize(
    ("deny", "target"),
    [
        ("admin.example.com", "ADMIN.example.com.:22"),
        ("*.example.com:22", "admin.example.com:22"),
        ("*", "admin.example.com:22"),
        ("10.0.0.0/8", "0xa000001:22"),
        ("10.0.0.1", "[::ffff:10.0.0.1]:22"),
        ("localhost", "127.0.0.1:22"),
    ],
)
def test_deny_beats_allow(deny, target):
    assert connect(target, allow=[target]).allowed
    decision = connect(target, allow=[target], deny=[deny])
    assert (decision.allowed, decision.rule) == (False, "network.deny")
    assert f'remove "{deny}"' in decision.suggestion


def test_a_deny_with_a_port_leaves_the_others_open():
    assert connect("example.com:443", allow=["example.com"], deny=["example.com:80"]).allowed


@pytest.mark.parametrize("address", [PUBLIC, "64:ff9b::102:304", "2002:102:304::1"])
def test_a_denied_address_cannot_be_reached_by_name_or_translation(address):
    assert leads_to(address, allow=["*"]).allowed
    assert not leads_to(address, allow=["*"], deny=["1.2.3.0/24"]).allowed


@pytest.mark.parametrize(
    ("kind", "addresses"),
    [
        ("loopback", "127.0.0.1 127.255.0.9 ::1 ::ffff:127.0.0.1 64:ff9b::7f00:1 2002:7f00:1::"),
        ("private", "10.0.0.1 172.16.0.0 172.31.255.255 192.168.1.1 100.64.0.1 fd12::1"),
        ("link-local", "169.254.1.1 fe80::1"),
        ("metadata", "169.254.169.254 168.63.129.16 100.100.100.200 fd00:ec2::254"),
        ("metadata", "64:ff9b::a9fe:a9fe"),
        ("reserved", "0.0.0.0 192.0.2.1 224.0.0.1 255.255.255.255 :: ::7f00:1 ff02::1 2001::1"),
        ("public", f"{PUBLIC} 172.15.255.255 172.32.0.0 100.128.0.0 2a00::1 64:ff9b::102:304"),
    ],
)
def test_a_name_leads_only_to_public_addresses_unless_the_address_is_granted(kind, addresses):
    for address in addresses.split():
        assert class_of(ip_address(address)) == kind
        assert leads_to(address, allow=["api.example.com", "*"]).allowed is (kind == "public")
        address = str(parse_host(address))
        assert leads_to(address, allow=["api.example.com", address]).allowed
        assert leads_to(address, hosts={"API.example.com.": address}).allowed


def test_an_address_granted_for_another_port_or_name_does_not_count():
    decision = leads_to("10.0.0.1", allow=["10.0.0.1:22"], hosts={"db.test": "10.0.0.1"})
    assert (decision.allowed, decision.suggestion) == (False, "--allow-host 10.0.0.1")


def test_a_fixed_name_still_needs_a_rule_and_yields_to_a_deny():
    hosts = {"db.test": "127.0.0.1"}
    assert connect("db.test", hosts=hosts, allow=["db.test"]).allowed
    assert not connect("db.test", hosts=hosts).allowed
    assert not connect("127.0.0.1", hosts=hosts, allow=["db.test"]).allowed
    assert not connect("db.test", hosts=hosts, allow=["db.test"], deny=["127.0.0.0/8"]).allowed


@pytest.mark.parametrize(
    "text",
    [
        "127.1",
        "0x7F.0.0.1",
        "0177.0.0.1",
        "2130706433",
        "127.0.0.1.",
        "[::ffff:7f00:1]",
        "\uff11\uff12\uff17\u30021",
    ],
)
def test_odd_spellings_of_an_address_are_that_address(text):
    assert parse_host(text) == IPv4Address("127.0.0.1")


@pytest.mark.parametrize(
    "text",
    [
        "",
        ".",
        "a..test",
        "a b",
        "a\n",
        "a\0.test",
        "a@b",
        "a.1",
        "[a.test]",
        "[::1",
        "fe80::1%lo",
        "a" * 64,
        "a." * 130,
        "\udc80",
    ],
)
def test_a_host_that_programs_could_read_differently_is_refused(text):
    with pytest.raises(ValueError):
        parse_host(text)


numbers = st.builds(
    str.format,
    st.sampled_from(["{}", "0{:o}", "0x{:x}", "0X{:X}", "0{}", "0x00{:x}"]),
    st.integers(0, 260) | st.sampled_from([65535, 65536, 2**24 - 1, 2**24, 2**32 - 1, 2**32]),
)


@pytest.mark.lengthy
@seeded
@given(st.lists(numbers, min_size=1, max_size=5).map(".".join))
def test_numbers_are_read_as_inet_aton_reads_them(text):
    try:
        expected = IPv4Address(socket.inet_aton(text))
    except OSError:
        with pytest.raises(ValueError):
            parse_host(text)
    else:
        assert parse_host(text) == expected


@seeded
@given(st.text("aZx0179.-_:[]fé\u00df\u3002\uff11 ", max_size=12))
def test_a_normalised_host_stays_as_it_is(text):
    try:
        host = parse_host(text)
    except ValueError:
        return
    assert parse_host(str(host)) == host


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('network.allow = ["example.com"]', "network.allow"),
        ('network.registries = ["npm"]', "network.registries"),
        ('network.hosts = { "db.test" = "127.0.0.1" }', "network.hosts"),
        ("network.publish = [3000]", "network.publish"),
        ('network.sockets = ["app.sock"]', "network.sockets"),
        (CREDENTIAL, "EXAMPLE_TOKEN"),
    ],
)
def test_every_network_grant_needs_trust(lab, text, named):
    lab.env["npm_config_registry"] = "https://mirror.test"
    lab.write("cerco.toml", text)
    with pytest.raises(TrustError, match=f"not trusted.*{named}"):
        lab.load()
    lab.trust()
    lab.load()


def test_an_untrusted_deny_beats_the_users_config_and_flags(lab):
    lab.user_config('network.allow = ["*.example.com"]')
    lab.write("cerco.toml", 'network.deny = ["admin.example.com"]')
    perimeter = lab.load(allow_hosts=["admin.example.com"])
    assert decide(perimeter, Access("connect", "api.example.com")).allowed
    assert not decide(perimeter, Access("connect", "admin.example.com")).allowed


def test_denies_alone_do_not_start_a_network(lab):
    assert lab.load(Policy(network={"deny": ["example.com"]})).network is None


def test_a_trusted_socket_cannot_be_aimed_elsewhere_by_a_link(lab):
    lab.write("cerco.toml", 'network.sockets = ["app.sock"]')
    lab.trust()
    assert decide(lab.load(), Access("connect", f"{lab.ws}/app.sock")).allowed
    (lab.ws / "app.sock").symlink_to(lab.home / "daemon.sock")
    with pytest.raises(TrustError, match="now leads to"):
        lab.load()


def test_a_socket_granted_from_outside_is_refused_through_a_link_in_the_workspace(lab):
    (lab.ws / "app.sock").symlink_to(lab.home / "daemon.sock")
    with pytest.raises(PolicyError, match="a link that an agent could have made"):
        lab.load(Policy(network={"sockets": ["app.sock"]}))
    assert lab.load(Policy(network={"sockets": ["~/daemon.sock"]})).sockets


def test_a_port_cannot_be_both_published_and_led_to_the_host(lab):
    with pytest.raises(PolicyError, match="port 3000 is published"):
        lab.load(Policy(network={"publish": [3000], "allow": ["localhost:3000"]}))


def test_a_credential_allows_its_host_and_its_variable_is_never_passed(lab):
    lab.env["EXAMPLE_TOKEN"] = lab.canary
    perimeter = lab.load(lab.write(lab.home / "p.toml", 'env.pass = ["*"]\n' + CREDENTIAL))
    assert decide(perimeter, Access("connect", "api.example.com")).allowed
    assert lab.canary not in perimeter.env.values()


def error_in(tmp_path, text):
    (file := tmp_path / "p.toml").write_text(text)
    with pytest.raises(PolicyError) as error:
        Policy.load(file)
    return str(error.value).removeprefix(f"{file}, ")


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ('allow = ["https://example.com"]', "not a URL"),
        ('allow = ["example.com/api"]', "without a path"),
        ('allow = ["a.test, b.test"]', "each host on its own"),
        ('allow = ["api.*.test"]', "as in *.example.com"),
        ('allow = [".example.com"]', "as in *.example.com"),
        ('allow = ["example.com:80-90"]', "one number from 1 to 65535"),
        ('allow = ["example.com:0"]', "one number from 1 to 65535"),
        ('allow = ["3000"]', "localhost:3000"),
        ('allow = "example.com"', "must be a list"),
        ('alow = ["example.com"]', 'Did you mean "allow"?'),
        ('deny = ["10/8"]', "a range in full"),
        ('deny = ["010.0.0.0/8"]', "a range in full"),
        ('deny = ["10.0.0.0/33"]', "a range in full"),
        ('deny = ["1::2::3"]', "such as [::1]"),
        ('deny = [""]', "not a host name"),
        ('registries = ["pipp"]', 'Did you mean "pip"?'),
        ('hosts = { "db.test" = "127.0.0.1:5432" }', "with no ports"),
        ('hosts = { "db.test" = "other.test" }', "to an address"),
        ('hosts = { db.test = "127.0.0.1" }', "a name needs quotes"),
        ("publish = [70000]", "from 1 to 65535"),
        ("publish = 3000", "such as [3000]"),
        ('publish = ["3000"]', "without quotes"),
        ('sockets = ["/run/*.sock"]', "globs"),
    ],
)
def test_a_mistake_under_network_is_placed_and_its_fix_given(tmp_path, line, fix):
    message = error_in(tmp_path, f"version = 1\n[network]\n{line}\n")
    assert message.startswith("line 3: ") and fix in message, message


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ('host = "*.example.com"', "one host"),
        ('host = "10.0.0.0/8"', "one host"),
        ('env = "$EXAMPLE_TOKEN"', "no $"),
        ('env = "PATH"', "one of its own"),
        ('allow = ["/repos/**"]', '"GET /repos/**"'),
        ('allow = ["GET /search?q=a"]', "without a query"),
        ('allow = ["GET /a/../b"]', '".." segments'),
        ('allow = ["GET /repos/{owner}"]', "write * for"),
        ('allow = ["GET /a/%2A"]', "wildcard"),
        ('allow = "GET /"', "must be a list"),
        ("allow = []", "could never be used"),
        ('header = "Host"', '"X-Api-Key"'),
        ('header = "X-Key"\nusername = "dev"', "not both"),
        ('hedaer = "X-Key"', 'Did you mean "header"?'),
    ],
)
def test_a_mistake_in_a_later_credential_is_placed_in_that_one(tmp_path, line, fix):
    rest = [each for each in CREDENTIAL.splitlines()[1:] if each.split()[0] != line.split()[0]]
    message = error_in(tmp_path, "\n".join([CREDENTIAL + "[[credentials]]", line, *rest]))
    assert message.startswith("line 5: ") and fix in message, message


def test_a_credential_without_a_host_is_placed_in_toml_and_counted_in_json(tmp_path):
    message = error_in(tmp_path, CREDENTIAL + '[[credentials]]\nenv = "A"')
    assert message == 'line 4: each entry of "credentials" needs "host".'
    entries = [{"env": "A", "host": "a.test"}, {"env": "B"}]
    assert error_in(tmp_path, json.dumps({"credentials": entries})).startswith("line 1, entry 2:")


@pytest.mark.parametrize(
    "entry",
    [
        'host = "a.test"\nenv = "sk-SECRET"',
        'host = "a.test"\nenv = "tok_SECRET"',
        'host = "a.test"\nenv = "SECRET"',
        'host = "a.test"\nenv = "TOKEN=SECRET"',
        'host = "a.test"\nenv = tok_SECRET',
        'host = "a.test"\nenv = "tok_SECRET',
        'host = "a.test"\nenv = ["SECRET"]',
        'host = "a.test"\nenv = "A"\ntoken = "SECRET"',
        'host = "a.test"\nenv = "A"\nheader = "Authorization: Bearer SECRET"',
        'host = "a.test"\nenv = "A"\nusername = "dev:SECRET"',
        'env = "A"\nhost = "https://dev:SECRET@a.test"',
    ],
)
def test_a_secret_pasted_into_a_credential_is_not_repeated(tmp_path, entry):
    secret = "Canary0canary1CANARY"
    assert secret not in error_in(tmp_path, "[[credentials]]\n" + entry.replace("SECRET", secret))


@pytest.mark.parametrize(
    "name", ["token", "S3_KEY", "EXAMPLE_PERSONAL_ACCESS_TOKEN_2", "exampleServiceAccessToken"]
)
def test_ordinary_names_are_not_taken_for_secrets(name):
    Policy(credentials=[{"env": name, "host": "a.test"}])


def test_the_schema_and_the_loader_accept_every_network_key():
    data = {
        "version": 1,
        "network": {
            "allow": ["*.example.com:443"],
            "deny": ["10.0.0.0/8"],
            "registries": ["pip", "npm", "cargo", "go"],
            "hosts": {"db.test": "127.0.0.1"},
            "publish": [3000],
            "sockets": ["~/app.sock"],
        },
        "credentials": [
            {"env": "A", "host": "a.test", "allow": ["GET /**"], "header": "X-Key"},
            {"env": "B", "host": "b.test:8443", "username": "dev"},
        ],
    }
    jsonschema.validate(data, json_schema())
    assert Policy(**data).to_dict() == data


@pytest.mark.parametrize(
    "data",
    [
        {"network": {"registries": ["gem"]}},
        {"network": {"publish": [0]}},
        {"network": {"publish": [True]}},
        {"network": {"hosts": ["db.test"]}},
        {"credentials": {"env": "A", "host": "a.test"}},
        {"credentials": ["A"]},
        {"credentials": [{"env": "A"}]},
        {"credentials": [{"env": "A", "host": "a.test", "value": "b"}]},
    ],
)
def test_the_schema_and_the_loader_refuse_the_same_network_shapes(data):
    assert not jsonschema.Draft202012Validator(json_schema()).is_valid(data)
    with pytest.raises(PolicyError):
        Policy(**data)


def test_only_its_own_address_grants_the_metadata_service():
    endpoint = parse_endpoint("169.254.169.254", 80)
    for rule, is_allowed in (
        ("0.0.0.0/0", False),
        ("169.254.0.0/16", False),
        ("169.254.169.254", True),
    ):
        network = Network(allow=(parse_host_rule(rule),))
        assert decide_connect(network, endpoint).allowed == is_allowed
