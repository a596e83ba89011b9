"""A policy inside the workspace may only tighten, until a person trusts it."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from cerco import Policy, PolicyError, TrustError

GRANT = 'files.write = ["../other"]\n'


def record_of(lab):
    (record,) = (lab.state / "trust").iterdir()
    return record


@pytest.mark.parametrize(
    ("text", "path", "access"),
    [
        ('files.deny = ["secrets", "**/*.pem"]', "a/b.pem", "deny"),
        ('files.deny = ["~/Documents"]', "~/Documents/a", "deny"),
        ('files.read = ["deploy"]', "deploy/a", "read"),
        ('files.read = [".mcp.json"]', ".mcp.json", "read"),
        ('extends = ["strict"]', "../other", "deny"),
        ('extends = ["default"]\nprocess.timeout = 5', "README", "write"),
    ],
)
def test_an_untrusted_file_may_tighten(lab, text, path, access):
    lab.write("cerco.toml", text)
    assert lab.access(path) == access


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (GRANT, 'files.write "../other"'),
        ('files.write = [".mcp.json"]', "files.write"),
        ('files.read = ["~/.ssh"]', 'files.read "~/.ssh"'),
        ('files.read = ["keys"]', 'files.read "keys"'),
        ('files.read = ["/tmp"]', "files.read"),
        ('files.read = ["private/a"]', "files.read"),
        ('extends = ["strict"]\nfiles.read = ["../other"]', "files.read"),
        ('extends = ["git-config"]', 'extends "git-config"'),
        ('extends = ["strict", "rust"]', 'extends "rust"'),
        ('env.pass = ["API_TOKEN"]', 'env.pass "API_TOKEN"'),
        ('env.set = { LD_PRELOAD = "x" }', 'env.set "LD_PRELOAD"'),
        ('process.timeout = "2m"', "a longer process.timeout"),
    ],
)
def test_any_grant_stops_the_run_until_it_is_trusted(lab, text, named):
    lab.user_config('process.timeout = "1m"\nfiles.deny = ["private"]')
    (lab.ws / "keys").symlink_to(lab.home / ".ssh")
    lab.write("cerco.toml", text)
    with pytest.raises(TrustError, match=r"not trusted.*`cerco trust`") as error:
        lab.load()
    assert named in str(error.value)
    lab.trust()
    lab.load()


def test_an_untrusted_file_may_lower_a_limit(lab):
    lab.user_config('process.timeout = "1m"')
    lab.write("cerco.toml", "process.timeout = 5")
    assert lab.load().timeout == 5


@pytest.mark.parametrize("text", [GRANT + "# a comment", "version = 1"])
def test_any_change_to_a_trusted_file_stops_the_run(lab, text):
    lab.write("cerco.toml", GRANT)
    lab.trust()
    lab.write("cerco.toml", text)
    with pytest.raises(TrustError, match="has changed"):
        lab.load()
    lab.write("cerco.toml", GRANT)
    assert lab.access(lab.sibling) == "write"


def test_a_trusted_file_that_is_gone_stops_the_run(lab):
    file = lab.write("cerco.toml", 'files.deny = ["secrets"]')
    lab.trust()
    file.unlink()
    with pytest.raises(TrustError, match=r"is gone.*`cerco trust --revoke`"):
        lab.load()


@pytest.mark.parametrize("was_link", [False, True])
def test_a_grant_aimed_elsewhere_by_a_link_stops_the_run(lab, was_link):
    lab.write("cerco.toml", 'files.write = ["out/build"]')
    if was_link:
        (lab.ws / "out").symlink_to(lab.sibling)
    lab.trust()
    assert lab.access("out/build") == "write"
    (lab.ws / "out").unlink(missing_ok=True)
    (lab.ws / "out").symlink_to(lab.home)
    with pytest.raises(TrustError, match="now leads to"):
        lab.load()


@pytest.mark.parametrize("swapped", ["conf", "conf/agent.toml"])
def test_a_link_in_place_of_a_trusted_file_or_its_folder_counts_as_a_change(lab, swapped):
    lab.write("conf/agent.toml", 'files.deny = ["secrets"]')
    lab.trust("conf/agent.toml")
    lab.write("decoy/conf/agent.toml", "version = 1")
    (lab.ws / swapped).rename(lab.ws / "aside")
    (lab.ws / swapped).symlink_to(lab.ws / "decoy" / swapped)
    with pytest.raises(TrustError, match="has changed"):
        lab.load("conf/agent.toml")


@pytest.mark.parametrize("load", [str, Policy.load])
@pytest.mark.parametrize(
    "name", ["conf/a.txt", "./conf/../conf//a.txt", "../alias.toml", "../linked/conf/a.txt"]
)
def test_trust_follows_the_file_however_it_is_named_or_loaded(lab, name, load):
    file = lab.write("conf/a.txt", GRANT)
    (lab.ws / "../alias.toml").symlink_to(file)
    (lab.ws / "../linked").symlink_to(lab.ws)
    with pytest.raises(TrustError, match="not trusted"):
        lab.load(load(name))
    lab.trust(file)
    assert lab.access(lab.sibling, load(name)) == "write"
    assert lab.access(file, load(name)) == "read"
    file.write_text("version = 1")
    with pytest.raises(TrustError, match="has changed"):
        lab.load(load(name))


def test_an_outside_file_reached_by_a_link_in_the_workspace_needs_trust(lab):
    file = lab.write(lab.home / "policy.toml", GRANT)
    (lab.ws / "cerco.toml").symlink_to(file)
    with pytest.raises(TrustError):
        lab.load()
    assert lab.access(lab.sibling, file) == "write"


def test_a_loaded_policy_is_judged_by_what_was_read(lab):
    policy = Policy.load(lab.write("cerco.toml", GRANT))
    lab.write("cerco.toml", "version = 1")
    lab.trust()
    with pytest.raises(TrustError, match="has changed"):
        lab.load(policy)


def test_trust_is_for_one_workspace(lab):
    lab.write("cerco.toml", GRANT)
    lab.trust()
    lab.ws = shutil.copytree(lab.ws, lab.home / "code/copy")
    with pytest.raises(TrustError, match=f"`cerco trust --workspace {lab.ws}`"):
        lab.load()


def test_the_users_config_needs_trust_only_where_it_lies_in_the_workspace(lab):
    file = lab.write("cerco/cerco.toml", 'files.write = ["~/code/other"]')
    (lab.home / ".config").symlink_to(lab.ws)
    with pytest.raises(TrustError, match=r"trust --policy ~/\.config/cerco/cerco\.toml"):
        lab.load()
    lab.trust(file)
    assert (lab.access(lab.sibling), lab.access(file)) == ("write", "read")
    lab.ws = lab.write(lab.home / "elsewhere/README").parent
    assert lab.access(lab.sibling) == "write"


@pytest.mark.parametrize(
    "damage",
    [b"", b"\xff", b"[]", b"null", b"{}", b"[" * 100_000, {"grants": 3}, {"grants": [[[]]]}],
    ids=lambda damage: str(damage)[:20],
)
def test_a_damaged_record_stops_the_run_until_trust_is_given_again(lab, damage):
    lab.write("cerco.toml", GRANT)
    lab.trust()
    record = record_of(lab)
    if isinstance(damage, dict):
        damage = json.dumps(json.loads(record.read_text()) | damage).encode()
    record.write_bytes(damage)
    with pytest.raises(TrustError, match=r"is damaged.*`cerco trust`"):
        lab.load()
    lab.trust()
    assert lab.access(lab.sibling) == "write"


@pytest.mark.parametrize("settings", [None, 3, {"unknown": 1}, {"deny": []}])
def test_damaged_settings_in_a_record_give_way_to_the_file(lab, settings):
    lab.write("cerco.toml", 'files.deny = ["secrets"]')
    lab.trust()
    record = record_of(lab)
    record.write_text(json.dumps(json.loads(record.read_text()) | {"settings": settings}))
    assert lab.access("secrets") == "deny"


def test_a_newer_record_stops_the_run(lab):
    lab.write("cerco.toml", GRANT)
    lab.trust()
    record_of(lab).write_text('{"version": 2}')
    with pytest.raises(TrustError, match="newer Cerco"):
        lab.load()


def test_a_version_1_record_keeps_opening(lab):
    lab.write("cerco.toml", GRANT)
    text = (Path(__file__).parent / "trust-record-v1.json").read_text()
    name = hashlib.blake2b(f"{lab.ws}\0{lab.ws}/cerco.toml".encode(), digest_size=16).hexdigest()
    lab.write(lab.state / f"trust/{name}.json", text.replace("/home/dev", str(lab.home)))
    assert lab.access(lab.sibling) == "write"


def test_records_are_private_to_the_user(lab):
    lab.write("cerco.toml", GRANT)
    lab.trust()
    assert not any(path.stat().st_mode & 0o077 for path in (lab.state, record_of(lab)))


def test_a_dangling_policy_link_is_an_error_not_an_absence(lab):
    (lab.ws / "cerco.toml").symlink_to("moved.toml")
    with pytest.raises(PolicyError, match="link that leads nowhere"):
        lab.load()
