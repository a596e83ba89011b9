import json
import socket
import tomllib

import pytest

STRICT = '# mine\nextends = ["strict"]\n'


def report(desk, *denials, **more):
    """Each denial is an operation and a target, with a kind first unless that is "file"."""
    entries = [
        {"kind": kind, "operation": operation, "target": str(target), "program": "/usr/bin/cc"}
        for kind, operation, target in (("file", *each)[-3:] for each in denials)
    ]
    desk.write("r.json", json.dumps({"version": 1, "mode": "learn", "denials": entries} | more))


def suggested(desk, *flags):
    result = desk.cerco("policy", "suggest", "r.json", *flags)
    assert result.returncode == 0, result.stderr
    return tomllib.loads(result.stdout), result.stdout


def apply(desk, answers):
    return desk.cerco("policy", "suggest", "r.json", "--apply", input=answers)


def test_narrowest_rules_join_the_policy_in_force(desk):
    desk.write("cerco.toml", STRICT)
    header, log = desk.write(desk.home / "sdk/inc/a.h"), desk.write(desk.home / "logs/log")
    many = [desk.write(desk.home / f"lib/{n}.py") for n in range(6)]
    report(
        desk,
        ("stat", desk.home),
        ("stat", desk.home / "sdk"),
        ("read", header),
        ("read", desk.home / "missing"),
        ("read", desk.ws / "README"),
        *(("read", path) for path in many),
        ("read", log),
        ("write", log),
        ("create", desk.sibling / "new/deep"),
        ("network", "resolve", "api.example.com"),
        ("network", "connect", "api.example.com:8443"),
        ("network", "resolve", "example.test"),
    )
    policy, text = suggested(desk)
    assert policy == {
        "extends": ["strict"],
        "files": {"read": ["~/lib", "~/sdk/inc/a.h"], "write": ["~/code/other", "~/logs/log"]},
        "network": {"allow": ["api.example.com:8443", "example.test"]},
    }
    assert text.startswith("# mine\n") and "# needed by cc: reading a.h" in text
    assert "judgement" not in text


def test_what_is_risky_is_listed_and_never_proposed(desk):
    rules = '[files]\ndeny = ["../other", "**/*.pem"]\nread = ["deploy"]\n'
    desk.write("cerco.toml", f'{STRICT}{rules}[network]\ndeny = ["no.example.com"]\n')
    key = desk.write(desk.home / ".ssh/id")
    (desk.home / "innocent").symlink_to(key)
    risky = [
        ("read", "/"),
        ("read", desk.home),
        ("read", desk.root),
        ("create", desk.home / "new"),
        ("read", key),
        ("read", desk.home / "innocent"),
        ("read", desk.write(desk.home / ".config/gh/hosts.yml").parent.parent),
        ("create", desk.home / ".config/new"),
        ("write", desk.write(desk.home / ".bashrc")),
        ("write", desk.write(desk.home / ".gitconfig", "")),
        ("create", desk.write(desk.home / "repo/.git/hooks/x")),
        ("write", desk.ws / ".mcp.json"),
        ("write", desk.ws / "cerco.toml"),
        ("write", desk.write("deploy/x")),
        ("read", desk.write(desk.state / "x")),
        ("read", desk.sibling / "notes.txt"),
        ("read", desk.write("a.pem")),
        ("create", "/usr/lib/new"),
        ("read", desk.write(desk.home / "star*")),
        ("read", desk.write(desk.home / 'x\n[files]\nwrite = ["~"]\x1b')),
        ("read", "relative"),
        ("read", "/a\0\ud800"),
        ("socket", "connect", "@abstract"),
        ("socket", "connect", desk.home / "docker.sock"),
        *(
            ("network", "connect", host)
            for host in ("*", "*.com:443", "0.0.0.0/0", "0.0.0.0:80", "no.example.com:443")
        ),
    ]
    report(desk, *risky)
    policy, text = suggested(desk)
    assert policy == tomllib.loads((desk.ws / "cerco.toml").read_text())
    assert len(text.partition("judgement")[2].splitlines()) == 1 + len(risky)
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "host", ["169.254.169.254", "0xa9fea9fe", "[::ffff:a9fe:a9fe]", "metadata.google.internal"]
)
def test_metadata_service_is_left_to_a_person(host):
    from cerco.core.policy.addresses import parse_host
    from cerco.learn.caution import about_host

    assert about_host(parse_host(host)) and not about_host("metadata.example.com")


def test_siblings_do_not_collapse_into_the_home_folder(desk):
    desk.write("cerco.toml", STRICT)
    report(desk, *(("read", desk.write(desk.home / f"{n}.txt")) for n in range(6)))
    assert suggested(desk)[0]["files"] == {"read": [f"~/{n}.txt" for n in range(6)]}


def test_hidden_link_is_granted_unless_it_leads_to_credentials(desk):
    desk.write("cerco.toml", STRICT)
    (desk.home / "current").symlink_to(desk.sibling)
    (desk.home / "keys").symlink_to(desk.write(desk.home / ".ssh/id").parent)
    report(desk, ("stat", desk.home / "current"), ("stat", desk.home / "keys"))
    assert suggested(desk)[0]["files"] == {"read": ["~/current"]}
    apply(desk, "y\n")
    assert desk.sh("cat ~/current/notes.txt").stdout == "keep\n"


def test_socket_is_proposed_by_its_path(desk):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(desk.sibling / "db"))
        report(desk, ("socket", "connect", desk.sibling / "db"))
        assert suggested(desk)[0]["network"] == {"sockets": ["~/code/other/db"]}


def test_flags_and_policy_of_the_run_are_included_unless_the_report_was_altered(desk):
    file = desk.write(desk.root / "p.json", '{"env": {"set": {"A": "b"}}}')
    flags = ["--policy", str(file), "--write", "../other", "--deny", "*.pem", "--timeout", "1m"]
    desk.sh("true", *flags, "--report", "r.json")
    assert suggested(desk)[0] == {
        "env": {"set": {"A": "b"}},
        "files": {"write": ["../other"], "deny": ["*.pem"]},
        "process": {"timeout": 60},
    }
    desk.write("r.json", (desk.ws / "r.json").read_text().replace("../other", "/"))
    result = desk.cerco("policy", "suggest", "r.json")
    assert (result.stdout, "altered" in result.stderr) == ("version = 1\n", True)


def test_apply_saves_only_what_was_accepted_and_keeps_comments_and_trust(desk):
    file = desk.write("cerco.toml", STRICT)
    report(desk, *(("network", "connect", f"{name}.test:443") for name in "abc"))
    assert apply(desk, "").returncode == 0 and file.read_text() == STRICT
    assert apply(desk, "n\ny\n").returncode == 0
    assert file.read_text().startswith(STRICT)
    assert [desk.cerco("explain", "connect", f"{n}.test").returncode for n in "abc"] == [1, 0, 1]


def test_write_takes_the_place_of_an_earlier_rounds_read(desk):
    desk.write("cerco.toml", STRICT)
    for denial in (("stat", desk.sibling), ("create", desk.sibling / "new")):
        report(desk, denial)
        apply(desk, "y\n")
    assert desk.cerco("explain", "write", "../other/new").returncode == 0


def test_untrusted_policy_is_neither_printed_nor_saved(desk):
    desk.write("cerco.toml", '[files]\nwrite = ["../other"]\n')
    report(desk, ("network", "connect", "a.test:443"))
    for result in (desk.cerco("policy", "suggest", "r.json"), apply(desk, "y\n")):
        assert (result.returncode, result.stdout) == (125, "") and "not trusted" in result.stderr


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "does not exist"),
        ("", "damaged"),
        ("[]", "damaged"),
        pytest.param("[" * 100_000, "damaged", id="deep"),
        ('{"version": 1, "denials": [{"kind": 1}]}', "damaged"),
        ("<!doctype html>", "HTML"),
        ('{"version": 2}', "newer"),
    ],
)
def test_bad_report_is_refused_with_the_cause(desk, content, words):
    if content is not None:
        desk.write("r.json", content)
    result = desk.cerco("policy", "suggest", "r.json")
    assert (result.returncode, result.stdout) == (125, "") and words in result.stderr
