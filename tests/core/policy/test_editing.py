import json
import tomllib

import pytest

import cerco
from cerco.core.host.folders import Host
from cerco.learn.editing import add_rule
from cerco.learn.saving import save_rules

RULE = ("network.allow", "api.example.com", "curl needed it")
LAYOUTS = [
    "",
    "# only a remark",
    "version = 1 # one",
    '[files] # two\nread = ["a", "b#"] # three\n\n# four\n[env]\npass = ["CI"]\n',
    "[files]\nread = [\n  # one\n  'a' # two, [x]\n]\n",
    '[files]\nread = [ # one\n]\nwrite = ["w",]\n',
    '[files] # one\n# read = ["deploy"]\n\n[network] # two\n',
    'files.write = ["w"] # one\n[env]\npass = ["CI"]\n',
    'files = { write = ["w"] } # one\n',
    'files = { read = ["a"] } # one\n',
    '[[credentials]] # one\nenv = "A"\nhost = "example.com"\n',
]


@pytest.mark.parametrize("text", LAYOUTS)
def test_rule_is_added_and_every_comment_is_kept(text):
    edited = add_rule(add_rule(text, "files.read", "new", "why"), "files.read", "last", "")
    before = tomllib.loads(text).get("files", {}).get("read", [])
    assert tomllib.loads(edited)["files"]["read"] == [*before, "new", "last"]
    assert '"new",  # why\n' in edited
    for line in text.splitlines():
        assert line.partition("# ")[2] in edited
    assert add_rule(edited, "files.read", "new", "again") == edited


@pytest.mark.parametrize(
    "hostile", ['"]\nwrite = ["/', "\x1b[2J\x7f", "a\\", "\u202e\U000e0001", "\r"]
)
def test_hostile_values_and_comments_stay_data(hostile):
    edited = add_rule("", "files.read", hostile, hostile)
    assert tomllib.loads(edited) == {"version": 1, "files": {"read": [hostile]}}
    assert edited.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ("", "env.pass", "A"),
        ("", "files.read", "\udcff"),
        ("files = 1", "files.read", "a"),
        ("[files", "files.read", "a"),
    ],
)
def test_edit_that_cannot_be_made_is_refused(text, key, value):
    with pytest.raises(cerco.PolicyError):
        add_rule(text, key, value, "")


def save(desk, name="cerco.toml", rule=RULE):
    save_rules(str(desk.ws / name), [rule], str(desk.ws), Host.current(desk.env))


def is_allowed(desk, *flags):
    return desk.cerco("explain", "connect", "api.example.com", *flags).returncode == 0


def test_missing_policy_is_created_and_stays_trusted(desk):
    save(desk)
    save(desk, rule=("files.write", "../other", ""))
    assert is_allowed(desk)


def test_json_policy_stays_json(desk):
    file = desk.write("p.json", '{"files": {"deny": ["é"]}}'.encode("utf-16"))
    save(desk, "p.json")
    assert json.loads(file.read_bytes())["files"] == {"deny": ["é"]}
    assert is_allowed(desk, "--policy", "p.json")


def test_line_endings_legacy_comments_and_mode_are_kept(desk):
    file = desk.write("cerco.toml", b"# caf\xe9\r\nversion = 1\r\n")
    file.chmod(0o600)
    save(desk)
    assert file.read_bytes().startswith(b"# caf\xe9\r\nversion = 1\r\n")
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("was_trusted", [False, True])
def test_unreviewed_grant_is_not_laundered_into_trust(desk, was_trusted):
    if was_trusted:
        save(desk)
    file = desk.write("cerco.toml", text := '[files]\nwrite = ["../other"]\n')
    with pytest.raises(cerco.TrustError):
        save(desk)
    assert file.read_text() == text


def test_trusted_policy_that_is_gone_is_not_replaced(desk):
    save(desk)
    (desk.ws / "cerco.toml").unlink()
    with pytest.raises(cerco.TrustError, match="is gone"):
        save(desk)


def test_planted_links_are_not_followed(desk):
    victim = desk.write(desk.sibling / "p.toml", "version = 1\n")
    (desk.ws / "p.toml").symlink_to(victim)
    (desk.ws / "linked").symlink_to(desk.sibling)
    for arguments in (["p.toml"], ["linked/p.toml"], ["cerco.toml", ("files.write", "linked", "")]):
        with pytest.raises(cerco.PolicyError, match="link"):
            save(desk, *arguments)
    assert victim.read_text() == "version = 1\n"
