"""Reading policies: encodings, the Python API, validation and the JSON Schema."""

import codecs
import json
import tomllib
from pathlib import Path

import jsonschema
import pytest

from cerco import Policy, PolicyError
from cerco.core.policy.settings import parse_duration
from cerco.interchange.schema import json_schema

CLEAN = """\
# Política
version = 1
extends = ["strict", "python"]
[files]
write = ["../other"]
read = ["deploy"]
deny = ["café", "**/*.pem"]
[process]
timeout = "10m"
[env]
pass = ["CI"]
set = { NODE_ENV = "test" }
"""
DATA = tomllib.loads(CLEAN)
SAVED = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "slashes": lambda text: text.replace("deploy", "deploy/").replace("é", "é//").encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    "text", [CLEAN, json.dumps(DATA, indent=1, ensure_ascii=False)], ids=["toml", "json"]
)
def test_a_policy_means_the_same_however_it_was_saved(tmp_path, saved, text):
    (tmp_path / "policy").write_bytes(SAVED[saved](text))
    assert Policy.load(tmp_path / "policy").to_dict() == DATA


def test_a_legacy_code_page_is_accepted_in_comments_but_not_guessed_in_paths(tmp_path):
    file = tmp_path / "p.toml"
    file.write_bytes(CLEAN.replace("café", "cafe").encode("cp1252"))
    Policy.load(file)
    file.write_bytes(CLEAN.encode("cp1252"))
    with pytest.raises(PolicyError, match="line 7: this is not UTF-8"):
        Policy.load(file)


def test_brackets_in_text_and_comments_are_not_nesting(tmp_path):
    (tmp_path / "p.toml").write_text(f"# {'[' * 99}\nenv.set.A = '{'{.' * 99}'")
    Policy.load(tmp_path / "p.toml")


def test_a_policy_in_code_is_a_value():
    policy = Policy(**DATA)
    assert {policy, Policy(**policy.to_dict())} == {policy}
    assert Policy(files={"deny": (Path("a"),)}) == Policy(files={"deny": ["a"]}) != Policy()


@pytest.mark.parametrize("value", ["a", [b"a"], [1], [object()], None])
def test_a_policy_in_code_refuses_what_is_not_a_list_of_paths(value):
    with pytest.raises(PolicyError, match=r"^Policy\(\)"):
        Policy(files={"deny": value})


@pytest.mark.parametrize(
    ("key", "path", "fix"),
    [
        ("deny", "", "cannot be empty"),
        ("deny", " a", "remove the space"),
        ("deny", "$HOME/a", "write ~"),
        ("deny", "%USERPROFILE%/a", "write ~"),
        ("deny", "~dev/a", "full path"),
        ("deny", "a\\b", "with /"),
        ("deny", "a\0", "NUL"),
        ("deny", "!a", "negated"),
        ("deny", "*/../a", "cannot follow a wildcard"),
        ("deny", "{a,b}" * 20, "alternatives"),
        ("write", "*.log", "only under deny"),
        ("read", "*/../a", "cannot follow a wildcard"),
    ],
)
def test_a_path_that_would_miss_its_file_is_refused(key, path, fix):
    with pytest.raises(PolicyError, match=f"files.{key} has .*{fix}"):
        Policy(files={key: [path]})


@pytest.mark.parametrize(
    ("text", "seconds"), [("30", 30), (0.5, 0.5), ("250ms", 0.25), ("1h30m", 5400), ("1 W", 604800)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "value", ["", "0s", "-1", "1,5s", "soon", "400d", "1M", "1mo", float("nan"), True]
)
def test_bad_durations_are_refused(value):
    with pytest.raises(PolicyError, match=r"process\.timeout"):
        Policy(process={"timeout": value})


def test_the_schema_is_valid_and_accepts_policies():
    jsonschema.Draft202012Validator.check_schema(json_schema())
    for data in (DATA, {}, {"process": {"timeout": 5}}):
        jsonschema.validate(data, json_schema())


@pytest.mark.parametrize(
    "data",
    [
        {"version": 2},
        {"mode": "permissive"},
        {"extends": ["ruby"]},
        {"files": {"wrte": []}},
        {"files": {"write": "."}},
        {"env": {"passed": []}},
        {"env": {"set": {"A": 1}}},
    ],
)
def test_the_schema_and_the_loader_refuse_the_same_shapes(data):
    assert not jsonschema.Draft202012Validator(json_schema()).is_valid(data)
    with pytest.raises(PolicyError):
        Policy(**data)
