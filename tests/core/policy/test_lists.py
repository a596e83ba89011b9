"""Several entries typed in one string, and numbers that no setting needs, in every key."""

import json

import pytest

from cerco import Policy, PolicyError
from cerco.core.policy.keys import KEYS

PATH_LISTS = ["files.deny", "files.read", "files.write", "network.sockets", "changes.exclude"]
WORD_LISTS = {
    "extends": ("strict", "python"),
    "network.registries": ("pip", "npm"),
    "network.services": ("trustd", "trustd"),
    "process.deny_exec": ("docker", "kubectl"),
    "process.devices": ("/dev/fuse", "gpu"),
    "env.pass": ("CI", "TERM"),
}
SEPARATORS = [", ", ",", ";", " ; ", "\n", '", "', "', '", "\uff0c", " | "]
HUGE = {"hex": "0x" + "f" * 5000, "octal": "0o" + "7" * 6000, "decimal": "9" * 5000}


def nested(key, value):
    if key.startswith("credentials."):
        return {"credentials": [{"env": "TOKEN", "host": "a.test", key[12:]: value}]}
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


@pytest.mark.parametrize("separator", SEPARATORS)
@pytest.mark.parametrize("key", [*PATH_LISTS, *WORD_LISTS])
def test_two_entries_in_one_string_are_refused_with_the_list_that_was_meant(lab, key, separator):
    pair = WORD_LISTS.get(key, ("secrets", "keys/id"))
    with pytest.raises(PolicyError, match="several entries") as caught:
        lab.load(Policy(**nested(key, [separator.join(pair)])))
    assert json.dumps(pair) in str(caught.value) and key in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        ".env *.pem",
        "~/.ssh ~/.aws",
        "README .git",
        "~/.ssh:~/.aws",
        "*.{pem,key}, .env",
        "a/b, c/*",
    ],
)
def test_denied_paths_in_one_string_are_refused_in_a_flag_too(lab, text):
    with pytest.raises(PolicyError, match="several entries"):
        lab.load(deny=[text])


@pytest.mark.parametrize("separator", [*SEPARATORS, " "])
@pytest.mark.parametrize("key", ["network.allow", "network.deny"])
def test_two_hosts_in_one_string_are_refused(key, separator):
    with pytest.raises(PolicyError, match=f"{key} has"):
        Policy(**nested(key, [f"a.test{separator}b.test"]))


def test_list_with_a_glob_is_refused_at_its_line(tmp_path):
    (tmp_path / "p.toml").write_text('[files]\ndeny = [".env, *.pem"]')
    with pytest.raises(PolicyError, match=r'line 2: .*\[".env", "\*.pem"\]'):
        Policy.load(tmp_path / "p.toml")


def test_comma_left_inside_the_quotes_is_refused(lab):
    with pytest.raises(PolicyError, match=r'remove the punctuation around "\.env"'):
        lab.load(Policy(files={"deny": [".env,", "*.pem"]}))


@pytest.mark.parametrize("text", ["GET /a, POST /b", "GET /a,/b", "GET /a;* /b"])
def test_requests_in_one_string_are_refused(text):
    with pytest.raises(PolicyError, match="several entries"):
        Policy(**nested("credentials.allow", [text]))


@pytest.mark.parametrize(
    ("written", "file"),
    [
        ("Acme, Inc.", "Acme, Inc./a"),
        ("Acme, Inc/*.pem", "Acme, Inc/a.pem"),
        ("*[,]v", "old,v"),
        ("*.{pem,key}", "a.key"),
        ("Screenshot *.png", "Screenshot 1.png"),
        ("v1.2 notes.txt", "v1.2 notes.txt"),
    ],
)
def test_real_name_with_a_comma_or_a_space_is_still_hidden(lab, written, file):
    lab.write(file, "secret")
    assert lab.access(file, Policy(files={"deny": [written]})) == "deny"


def test_name_that_is_plainly_one_need_not_exist(lab):
    absent = ["~/Library/Application Support/app.db", "My Secrets", "backup 10:30"]
    policy = Policy(files={"deny": absent, "read": ["~/Clients/Acme, Inc"]})
    assert lab.access("My Secrets", policy) == "deny"


@pytest.mark.parametrize("key", [*map(".".join, KEYS), "version", "forbid", "unknown"])
def test_huge_number_is_refused_in_plain_words(tmp_path, key):
    for number in HUGE.values():
        for value in (number, f"[{number}]", f"{{ a = {number} }}"):
            (tmp_path / "p.toml").write_text(f"\n{key} = {value}")
            with pytest.raises(PolicyError, match=r"line 2: .* far too large"):
                Policy.load(tmp_path / "p.toml")
    digits = HUGE["decimal"]
    texts = [digits, f"{digits}s", f"a.test:{digits}", f"10.0.0.0/{digits}", f"{digits}x{digits}"]
    for value in (16**5000, -(16**5000), 2**63, 1e308, float("inf"), float("nan"), *texts):
        for shape in (value, [value], {"a": value}, {value: "a"}):
            try:
                Policy(**nested(key, shape))
            except PolicyError as error:
                assert len(str(error)) < 700 and "sys.set_int" not in str(error)
            else:
                assert value in texts or shape == {value: "a"}  # as a name, it may be valid


def test_policy_check_refuses_a_list_that_a_run_would(desk):
    desk.write("cerco.toml", 'files.deny = ["secrets, keys"]')
    assert "several entries" in desk.cerco("policy", "check").stderr
    desk.write("secrets, keys")
    assert desk.cerco("policy", "check").returncode == 0
